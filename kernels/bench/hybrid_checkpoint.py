"""A checkpoint of Qwen3-30B-A3B's shape with random weights, written at the speed of memory."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ktctl.weights.writer import TensorWriter
from tests.support import checkpoints

FULL_SIZE = {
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

    def tensors(self, name: str, shape: tuple[int, ...], as_fp8: bool) -> dict[str, Any]:
        if len(shape) == 1:
            return {name: (1 + self._window(self.normal, name, shape) / 8).astype(ml_dtypes.bfloat16)}
        # Large embeddings keep the routing dependent on the token, as it is in a trained model.
        scale = 1.0 if "embed_tokens" in name else shape[1] ** -0.5
        if not as_fp8:
            return {name: self._window((self.normal * scale).astype(ml_dtypes.bfloat16), name, shape)}
        scales = np.full([-(-size // _BLOCK) for size in shape], scale / _FP8_SPREAD, np.float32)
        return {name: self._window(self.fp8, name, shape), f"{name}_scale_inv": scales}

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
    spared = ["lm_head"] if fp8_attention else ["lm_head", "self_attn"]
    config["quantization_config"] = {
        "quant_method": "fp8",
        "weight_block_size": [_BLOCK, _BLOCK],
        "modules_to_not_convert": spared,
    }
    shards: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, shape in checkpoints.tensor_shapes(config).items():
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


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """A prompt has a token for each byte; the rest of the vocabulary only ever comes out."""
    checkpoints.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{number}": number for number in range(len(vocabulary), vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
