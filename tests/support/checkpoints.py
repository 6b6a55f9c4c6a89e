"""Tiny checkpoints with random weights, in the tensor layouts that the real releases have. Needs no torch."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.quantizers import QUANTIZERS

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 256 + len(SPECIAL_TOKENS),
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "dtype": "bfloat16",
}
_QWEN = {"num_experts": 4, "moe_intermediate_size": 32, "intermediate_size": 96, "norm_topk_prob": True}
_LOCAL = {"num_local_experts": 4, "intermediate_size": 32}
_FAMILIES = {
    "qwen3_moe": ("Qwen3Moe", {**_QWEN, "head_dim": 32}),
    "qwen2_moe": ("Qwen2Moe", {**_QWEN, "shared_expert_intermediate_size": 64, "norm_topk_prob": False}),
    "olmoe": ("Olmoe", {"num_experts": 4, "intermediate_size": 32, "norm_topk_prob": False}),
    "mixtral": ("Mixtral", {**_LOCAL, "sliding_window": None}),
    "granitemoe": (
        "GraniteMoe",
        {
            **_LOCAL,
            "tie_word_embeddings": True,
            "attention_multiplier": 0.125,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
    ),
    "gpt_oss": ("GptOss", {**_LOCAL, "head_dim": 16, "attention_bias": True, "sliding_window": 8}),
}
FAMILIES = tuple(_FAMILIES)


def tiny_config(family="qwen3_moe", **overrides):
    architecture, own = _FAMILIES[family]
    config = {
        "model_type": family,
        "architectures": [f"{architecture}ForCausalLM"],
        **_COMMON,
        **own,
        **overrides,
    }
    if family == "gpt_oss":
        kinds = ["sliding_attention", "full_attention"]
        config.setdefault("layer_types", [kinds[layer % 2] for layer in range(config["num_hidden_layers"])])
    return config


def write_checkpoint(folder, family="qwen3_moe", *, quantization=None, shards=1, seed=0, **overrides):
    """`quantization` is a key of `QUANTIZERS`; `overrides` are config keys."""
    config = tiny_config(family, **overrides)
    tensors = random_tensors(config, seed)
    if quantization:
        config["quantization_config"], tensors, _ = quantize(tensors, quantization)
    save_checkpoint(folder, config, tensors, shards)
    write_tokenizer(folder)
    return folder


def save_checkpoint(folder, config, tensors, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[number * shards // len(tensors)] for number, name in enumerate(tensors)}
    for file in files:
        held = {name: np.asarray(tensors[name], order="C") for name in tensors if places[name] == file}
        save_file(held, folder / file, metadata={"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": places})
        )
    return folder


def write_tokenizer(folder):
    """One token a byte, after the special ones, with a ChatML template."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def quantize(tensors, quantization):
    """The quantization_config, the tensors to store, and the float32 values that they stand for."""
    settings, quantizer, covers_attention = QUANTIZERS[quantization]
    stored, exact = {}, {}
    for name, tensor in tensors.items():
        covered = ".experts." in name or "_linear." in name or (covers_attention and "_proj.weight" in name)
        if covered and not name.endswith("bias"):
            parts, exact[name] = quantizer(name, tensor.astype(np.float32))
            stored |= parts
        else:
            stored[name], exact[name] = tensor, tensor.astype(np.float32)
    return settings, stored, exact


def random_tensors(config, seed=0):
    random = np.random.default_rng(seed)
    dtype = ml_dtypes.bfloat16 if config["dtype"] == "bfloat16" else config["dtype"]
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        values = random.standard_normal(shape, np.float32)
        if name.endswith("norm.weight"):
            values = 1 + values / 8
        else:
            values /= 8 if len(shape) == 1 else np.sqrt(shape[-1])
        tensors[name] = values.astype(dtype)
    return tensors


def tensor_shapes(config):
    hidden = config["hidden_size"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for layer in range(config["num_hidden_layers"]):
        own = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        own |= {f"self_attn.{name}": shape for name, shape in _attention(config).items()}
        own |= _feed_forward(config, layer)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    shapes["model.norm.weight"] = (hidden,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def _attention(config):
    family, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * dim, config["num_key_value_heads"] * dim
    matrices = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    shapes = {f"{name}_proj.weight": shape for name, shape in matrices.items()}
    biased = "qkvo" if config.get("attention_bias") else "qkv" * config.get("qkv_bias", family == "qwen2_moe")
    shapes |= {f"{name}_proj.bias": matrices[name][:1] for name in biased}
    if family == "qwen3_moe":
        shapes |= {"q_norm.weight": (dim,), "k_norm.weight": (dim,)}
    if family == "olmoe":
        shapes |= {"q_norm.weight": (queries,), "k_norm.weight": (keys,)}
    if family == "gpt_oss":
        shapes["sinks"] = (heads,)
    return shapes


def _feed_forward(config, layer):
    family, hidden = config["model_type"], config["hidden_size"]
    experts = config.get("num_experts") or config["num_local_experts"]
    width = config.get("moe_intermediate_size") or config["intermediate_size"]

    def mlp(prefix, width, names=("gate_proj", "up_proj", "down_proj")):
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return {f"{prefix}.{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}

    if layer in config.get("mlp_only_layers", ()) or (layer + 1) % config.get("decoder_sparse_step", 1):
        return mlp("mlp", config["intermediate_size"])
    if family == "granitemoe":
        return {
            "block_sparse_moe.router.layer.weight": (experts, hidden),
            "block_sparse_moe.input_linear.weight": (experts, 2 * width, hidden),
            "block_sparse_moe.output_linear.weight": (experts, hidden, width),
        }
    if family == "gpt_oss":
        return {
            "mlp.router.weight": (experts, hidden),
            "mlp.router.bias": (experts,),
            "mlp.experts.gate_up_proj": (experts, hidden, 2 * width),
            "mlp.experts.gate_up_proj_bias": (experts, 2 * width),
            "mlp.experts.down_proj": (experts, width, hidden),
            "mlp.experts.down_proj_bias": (experts, hidden),
        }
    block, names = ("block_sparse_moe", [("w1", "w3", "w2")]) if family == "mixtral" else ("mlp", [])
    shapes = {f"{block}.gate.weight": (experts, hidden)}
    for expert in range(experts):
        shapes |= mlp(f"{block}.experts.{expert}", width, *names)
    if shared := config.get("shared_expert_intermediate_size"):
        shapes |= mlp("mlp.shared_expert", shared) | {"mlp.shared_expert_gate.weight": (1, hidden)}
    return shapes
