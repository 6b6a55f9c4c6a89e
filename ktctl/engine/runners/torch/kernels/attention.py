"""One layer's KV cache, the kernel that writes it, and attention for a few tokens."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.kernels.launch import Kernel, ceil_div, launcher
from ktctl.engine.runners.torch.spec import GEMV_TOKENS, NO_WINDOW
from ktctl.engine.spec import PAGE_TOKENS

_HEADS_PER_BLOCK = 8
_MAX_SPLITS = 64
_SHORTEST_SPLIT = 128  # below this, merging costs more than a split saves

_rope_and_store, _attend = Kernel("rope.cu", "rope_and_store"), Kernel("attention.cu", "attend")


@dataclass(frozen=True)
class KvStore:
    """For latent attention, the values are the latent vectors and the keys only their rotary part."""

    keys: torch.Tensor  # [slots, heads, width]
    values: torch.Tensor
    kind: str = "bf16"
    key_scales: torch.Tensor | None = None  # [slots, heads], for 8 bits
    value_scales: torch.Tensor | None = None

    @classmethod
    def allocate(
        cls, kind: str, pages: int, heads: int, widths: tuple[int, int], place: torch.device
    ) -> "KvStore":
        shape, dtype = (pages * PAGE_TOKENS, heads), torch.bfloat16 if kind == "bf16" else torch.uint8
        keys, values = (torch.zeros((*shape, width), dtype=dtype, device=place) for width in widths)
        return cls(keys, values, kind, *([] if kind == "bf16" else torch.zeros((2, *shape), device=place)))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [
            each for each in (self.keys, self.values, self.key_scales, self.value_scales) if each is not None
        ]

    @property
    def macros(self) -> dict[str, object]:
        return {"KV": f"Kv{self.kind.title()}", "PAGE_TOKENS": PAGE_TOKENS}

    @property
    def arguments(self) -> dict[str, Any]:
        caches = {"key_cache": self.keys, "value_cache": self.values, "kv_heads": self.keys.shape[1]}
        return caches | {"key_scales": self.key_scales, "value_scales": self.value_scales}


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int = NO_WINDOW
    sinks: torch.Tensor | None = None  # a logit for each head that takes weight and adds nothing


@dataclass(frozen=True)
class HeadNorms:
    """What happens to queries, keys and values before RoPE: a norm where there is a gain, then a clamp."""

    epsilon: float
    query_gain: torch.Tensor | None = None
    key_gain: torch.Tensor | None = None
    value_gain: torch.Tensor | None = None
    across_heads: bool = False
    limit: float = math.inf


def rope_and_store(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    norms: HeadNorms,
    interleaved: bool,
    store: KvStore,
    batch: Batch,
    pages: torch.Tensor,
) -> torch.Tensor:
    """Returns the rotated queries. Keys and values are columns of one product."""
    tokens, heads, key_width = queries.shape
    _, kv_heads, value_width = store.values.shape
    rotated = queries.new_empty(queries.shape)
    _rope_and_store(
        (tokens, ceil_div(heads + 2 * kv_heads, 4), 1), 128,
        store.macros | {"QUADS": ceil_div(max(key_width, value_width), 128)},
        tokens=batch.tokens, pages=pages, pages_stride=pages.stride(0), rotations=batch.rotations,
        num_frequencies=batch.rotations.shape[1], interleaved=interleaved, queries=queries,
        query_stride=queries.stride(0), query_head_stride=queries.stride(1), keys=keys, values=values,
        kv_stride=keys.stride(0), heads=heads, key_width=key_width, value_width=value_width, rotated=rotated,
        **vars(norms), **store.arguments,
    )  # fmt: skip
    return rotated


def attend(
    queries: torch.Tensor,
    latent_queries: torch.Tensor | None,
    store: KvStore,
    batch: Batch,
    pages: torch.Tensor,
    scoring: Scoring,
    gates: torch.Tensor | None,
) -> torch.Tensor:
    """Each token reads its context on its own. `gates` are logits, whose sigmoids scale the results."""
    tokens, heads, key_width = queries.shape
    _, kv_heads, value_width = store.values.shape
    tiles = kv_heads * ceil_div(heads // kv_heads, _HEADS_PER_BLOCK)
    longest = min(scoring.window, pages.shape[1] * PAGE_TOKENS)
    busy = tiles if batch.has_guesses else tiles * tokens  # a guess gets the sums that it would get alone
    splits = max(1, min(_MAX_SPLITS, launcher().multiprocessors // busy, ceil_div(longest, _SHORTEST_SPLIT)))
    warps = 8 if value_width <= 256 else 4
    outputs = queries.new_empty((tokens, heads, value_width))
    _attend(
        (tokens, tiles, splits), 32 * warps,
        store.macros | {"KEY": key_width, "VALUE": value_width, "LATENT": int(latent_queries is not None),
        "WARPS": warps},
        tokens=batch.tokens, pages=pages, pages_stride=pages.stride(0), queries=queries,
        latent_queries=latent_queries, heads=heads, gates=gates,
        gate_stride=0 if gates is None else gates.stride(0), shortest_split=_SHORTEST_SPLIT,
        parts=queries.new_empty((tokens, heads, splits, value_width)),
        part_logs=queries.new_empty((tokens, heads, splits), dtype=torch.float32),
        arrivals=_arrivals(launcher().multiprocessors, queries.device), outputs=outputs,
        **vars(scoring), **store.arguments,
    )  # fmt: skip
    return outputs


@cache
def _arrivals(multiprocessors: int, place: torch.device) -> torch.Tensor:
    """Only fewer tiles than multiprocessors are split, for each token. A launch leaves these zero again."""
    return torch.zeros(GEMV_TOKENS * multiprocessors, dtype=torch.int32, device=place)
