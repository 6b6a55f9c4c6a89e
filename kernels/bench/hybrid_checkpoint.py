"""Checkpoints of real models' shapes with random weights, written at the speed of memory."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ktctl.model import facts_from_config
from ktctl.weights.writer import TensorWriter
from tests.support import checkpoints

QWEN3_30B = {
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
QWEN3_5_35B = QWEN3_30B | {
    "model_type": "qwen3_5_moe_text",
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 248320,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
SHAPES = {"qwen3-30b": QWEN3_30B, "qwen3.5-35b": QWEN3_5_35B}
LLAMA_CACHE_MIB = {"qwen3-30b": 6500, "qwen3.5-35b": 8000}  # what fits in 12 GiB
REHEARSAL_SIZE = {
    "num_hidden_layers": 3,
    "num_experts": 8,
    "vocab_size": 512,
    "max_position_embeddings": 40960,
}

_POOL = 1 << 23  # each tensor starts at its own place in one pool of normal values
_BLOCK = 128
_FP8_SPREAD = 64


class _Values:
    def __init__(self) -> None:
        self.normal = np.random.default_rng(0).standard_normal(_POOL, np.float32)
        self.fp8 = np.clip(self.normal * _FP8_SPREAD, -448, 448).astype(ml_dtypes.float8_e4m3fn)
        self._scaled: dict[float, Any] = {}

    def tensors(self, name: str, shape: tuple[int, ...], as_fp8: bool) -> dict[str, Any]:
        if len(shape) == 1:
            mean = -2 if name.endswith("A_log") else 1
            return {name: (mean + self._window(self.normal, name, shape) / 8).astype(ml_dtypes.bfloat16)}
        # Layers add little to the embedding, which keeps the routing even and dependent on the token.
        adds = any(part in name for part in ("o_proj", "out_proj", "down_proj"))
        scale = 1.0 if "embed_tokens" in name else shape[-1] ** -0.5 * (0.1 if adds else 1)
        if not as_fp8:
            return {name: self._window(self._halves(scale), name, shape)}
        scales = np.full([-(-size // _BLOCK) for size in shape], scale / _FP8_SPREAD, np.float32)
        return {name: self._window(self.fp8, name, shape), f"{name}_scale_inv": scales}

    def _halves(self, scale: float) -> Any:
        if scale not in self._scaled:
            self._scaled[scale] = (self.normal * scale).astype(ml_dtypes.bfloat16)
        return self._scaled[scale]

    @staticmethod
    def _window(pool: Any, name: str, shape: tuple[int, ...]) -> Any:
        size, start = int(np.prod(shape)), zlib.crc32(name.encode())
        if size < _POOL:
            return pool[start % (_POOL - size) :][:size].reshape(shape)
        # An odd length, so that no two rows come out the same.
        return np.resize(pool[start % 1024 * 2 + 1 :], shape)


def write(folder: Path, settings: dict[str, Any], fp8_attention: bool = False) -> Path:
    """The experts are block-scaled FP8, which halves the files."""
    config = checkpoints.tiny_config("qwen3_moe", **settings)
    spared = ["lm_head"] if fp8_attention else ["lm_head", "self_attn", "linear_attn", "shared_expert"]
    config["quantization_config"] = {
        "quant_method": "fp8",
        "weight_block_size": [_BLOCK, _BLOCK],
        "modules_to_not_convert": spared,
    }
    shards: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, shape in _tensor_shapes(config).items():
        part = name.split(".")[2] if ".layers." in name else name.split(".")[-2]
        shards.setdefault(f"model-{part}.safetensors", {})[name] = shape
    values = _Values()

    def write_shard(file: str) -> dict[str, str]:
        tensors = {}
        for name, shape in shards[file].items():
            tensors |= values.tensors(name, shape, ".experts." in name or (fp8_attention and "_proj" in name))
        with TensorWriter(folder / file, {name: (t.dtype, t.shape) for name, t in tensors.items()}) as writer:
            for name, tensor in tensors.items():
                writer.write(name, tensor)
        return dict.fromkeys(tensors, file)

    folder.mkdir(parents=True)
    with ThreadPoolExecutor(16) as pool:
        places = {name: file for shard in pool.map(write_shard, shards) for name, file in shard.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    _write_tokenizer(folder, config["vocab_size"])
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    shapes = checkpoints.tensor_shapes(config | {"model_type": "qwen3_moe"})
    if not (delta := facts_from_config(config).delta_net):
        return shapes
    hidden, heads, values = config["hidden_size"], delta.value_heads, delta.value_channels
    linear = {
        "in_proj_qkv.weight": (delta.channels, hidden),
        "in_proj_z.weight": (values, hidden),
        "in_proj_b.weight": (heads, hidden),
        "in_proj_a.weight": (heads, hidden),
        "conv1d.weight": (delta.channels, 1, delta.conv_kernel),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (delta.value_dim,),
        "out_proj.weight": (hidden, values),
    }
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}."
        if (layer + 1) % config["full_attention_interval"]:
            shapes = {
                name: shape for name, shape in shapes.items() if not name.startswith(prefix + "self_attn")
            }
            shapes |= {f"{prefix}linear_attn.{name}": shape for name, shape in linear.items()}
        else:  # each query has a gate
            shapes[prefix + "self_attn.q_proj.weight"] = (
                2 * config["num_attention_heads"] * config["head_dim"],
                hidden,
            )
    return shapes


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """A prompt has a token for each byte; the rest of the vocabulary only ever comes out."""
    checkpoints.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{number}": number for number in range(len(vocabulary), vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
