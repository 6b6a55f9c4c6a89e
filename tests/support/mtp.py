"""Tiny checkpoints with an MTP layer, and its guesses by transformers' own layers."""

import json
import re

import ml_dtypes
import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from ktctl.model import read_facts
from tests.support.families import write_family
from tests.support.torch_runner import reference_model

_QWEN = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"
_OTHERS = "enorm", "hnorm", "shared_head.norm", "eh_proj"


def _excess(name, is_qwen):
    """With their offset Qwen's random norms are near 2, and each would amplify the rounding."""
    return int(is_qwen and name.endswith("norm.weight"))


def add_mtp_layer(folder):
    """It is the last layer with attention, with its rows rolled. Returns what `MtpReference` takes."""
    facts, tensors, random = (
        read_facts(folder),
        load_file(folder / "model.safetensors"),
        np.random.default_rng(1),
    )
    hidden, is_qwen = facts.hidden_size, facts.text_model_type.startswith("qwen")
    layer = "mtp.layers.0." if is_qwen else f"model.layers.{facts.num_layers}."
    source = max(index for index, each in enumerate(facts.layers) if each.kv_bytes)
    for name, tensor in list(tensors.items()):
        if (match := re.search(rf"\.layers\.{source}\.(.*)", name)) and not match[1].startswith("ple."):
            tensors[layer + match[1]] = (np.roll(tensor, 1, -1) - _excess(name, is_qwen)).astype(tensor.dtype)
        elif match := re.search(r"\.(hyper_connection_mixer\..*)", name):
            tensors[f"mtp.{match[1]}"] = np.roll(tensor, 1, -1)
    names = _QWEN if is_qwen else [layer + name for name in _OTHERS]
    shapes = dict(
        zip(names, [hidden, facts.residual_streams * hidden, hidden, (hidden, 2 * hidden)], strict=True)
    )
    if facts.stream_rank:
        shapes = {name: shapes[name] for name in names[:2]}
        shapes |= dict.fromkeys(("mtp.fc_embedding", "mtp.fc_hidden"), (hidden, hidden))
    own = [random.standard_normal(shape, np.float32) for shape in shapes.values()]
    own = [
        ((not is_qwen) + each / 4 if each.ndim == 1 else each / 16).astype(ml_dtypes.bfloat16) for each in own
    ]
    tensors |= {f"{name}.weight": each for name, each in zip(shapes, own, strict=True)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return source, *(torch.tensor(each.astype(np.float32)) + (is_qwen and each.ndim == 1) for each in own)


def write_with_mtp(folder, family, **overrides):
    weights = add_mtp_layer(write_family(folder, family, **overrides))
    return folder, MtpReference(write_family(folder.with_name("plain"), family, **overrides), *weights)


class MtpReference:
    def __init__(self, plain, source, *weights):
        self._model, self._layer = reference_model(plain), reference_model(plain).model
        self._weights = weights
        self._layer.layers, self._layer.norm = self._layer.layers[source : source + 1], torch.nn.Identity()
        config = self._layer.config
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[source : source + 1]
        for name, tensor in self._layer.layers.state_dict().items():
            tensor.copy_(tensor.roll(1, -1) - _excess(name, config.model_type.startswith("qwen")))

    @torch.inference_mode()
    def hidden_states(self, tokens, guesses):
        """What gives each of the guesses that follow `tokens`."""
        embedding_gain, hidden_gain, final_gain, projection = self._weights

        def norm(values, gain):
            return torch.nn.functional.rms_norm(values, gain.shape, gain, self._layer.config.rms_norm_eps)

        states = self._model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(guesses)):
            following = self._layer.embed_tokens(torch.tensor([tokens[1:] + guesses[:count]]))
            joined = torch.cat([norm(following, embedding_gain), norm(states, hidden_gain)], -1)
            last = self._layer(inputs_embeds=joined @ projection.T, use_cache=False).last_hidden_state[:, -1:]
            states = torch.cat([states, norm(last, final_gain)], 1)
        return states[0, -len(guesses) :]

    def logits(self, hidden_states):
        with torch.inference_mode():
            return self._model.lm_head(hidden_states)
