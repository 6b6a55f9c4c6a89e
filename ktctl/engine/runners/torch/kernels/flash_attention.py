# ruff: noqa: N803, N806  (Triton's compile-time values are upper case)
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Flash attention over the KV cache. Lengths are read on the GPU, so one graph serves them all."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ktctl.engine.runners.torch.kernels.attention import KvStore, Scoring
from ktctl.engine.runners.torch.kernels.launch import launcher
from ktctl.engine.runners.torch.spec import NO_WINDOW

_MAX_SPLITS = 16
_LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a block in which a query sees no key gives zeros and not NaN.
_UNSEEN = tl.constexpr(-1e30)


@dataclass(frozen=True)
class Lookup:
    """Where each query finds its keys."""

    table: torch.Tensor  # each sequence's pages
    page_tokens: int
    positions: torch.Tensor  # of each query
    sequences: torch.Tensor | None = None  # rows that begin with a start and a count; else equal shares


@triton.jit
def _load_rows(base, rows, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(base + rows[:, None] + columns, mask=live[:, None] & (columns < WIDTH), other=0)


@triton.jit
def _decode(stored, KV: tl.constexpr):
    """Still without its scale. The fields of E4M3 fit those of a float16, so this needs no FP8 units."""
    if KV == "int8":
        stored = (stored.to(tl.float32) - 128).to(tl.bfloat16)
    elif KV == "fp8":
        codes = stored.to(tl.uint16)
        halves = (((codes & 0x7F) << 7) | ((codes & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
        stored = (halves.to(tl.float32) * 256).to(tl.bfloat16)
    return stored


@triton.jit
def _fold(
    peak, total, mixed, query, query_latent, position, keys, values, key_scales, value_scales, pages, kv_head,
    first, stop, end, window, scale, KV: tl.constexpr, PAGE: tl.constexpr, KV_HEADS: tl.constexpr,
    LATENT: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr, BLOCK_N: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """The keys from `first` to `stop`. Unless MASKED, every query sees them all."""
    for start in range(first, stop, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        present = columns < end if MASKED else tl.full([BLOCK_N], True, tl.int1)
        slots = tl.load(pages + columns // PAGE, mask=present, other=0).to(tl.int64) * PAGE + columns % PAGE
        heads = slots * KV_HEADS + kv_head
        key = _decode(_load_rows(keys, heads * KEY, present, KEY, BLOCK_KEY), KV)
        value = _decode(_load_rows(values, heads * VALUE, present, VALUE, BLOCK_VALUE), KV)
        scores = tl.dot(query, tl.trans(key))
        if KV != "bf16":
            value_scale = tl.load(value_scales + heads, mask=present, other=0.0)[None, :]
            scores *= tl.load(key_scales + heads, mask=present, other=0.0)[None, :]
            if LATENT:
                scores += tl.dot(query_latent, tl.trans(value)) * value_scale
        elif LATENT:
            scores = tl.dot(query_latent, tl.trans(value), scores)
        if MASKED:
            distance = position[:, None] - columns[None, :]
            scores = tl.where((distance >= 0) & (distance < window) & present[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        if KV != "bf16":
            weights *= value_scale
        mixed = tl.dot(weights.to(tl.bfloat16), value, mixed * fade[:, None])
        peak = new_peak
    return peak, total, mixed


@triton.jit(do_not_specialize=["table", "table_stride", "positions", "position_stride", "count", "window"])
def _attend(
    queries, latent_queries, keys, values, key_scales, value_scales, sinks, gates, table, positions,
    sequences,
    outputs, log_sums, token_stride, head_stride, latent_token_stride, latent_head_stride, gate_stride,
    table_stride, position_stride, count, window, scale, SEQUENCE_FIELDS: tl.constexpr, KV: tl.constexpr,
    PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    WINDOWED: tl.constexpr,
):  # fmt: skip
    """A row is one token's query for one of the heads that share a key head."""
    LATENT: tl.constexpr = latent_queries is not None
    tiles = tl.cdiv(count * GROUP, BLOCK_M)
    kv_head, sequence = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS // tiles
    tile = tiles - 1 - tl.program_id(0) // KV_HEADS % tiles  # the longest first
    split, splits = tl.program_id(1), tl.num_programs(1)
    first_token = sequence * count
    if sequences is not None:
        first_token = tl.load(sequences + sequence * SEQUENCE_FIELDS)
        count = tl.load(sequences + sequence * SEQUENCE_FIELDS + 1)
    if tile * BLOCK_M >= count * GROUP:
        return

    rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    live = rows < count * GROUP
    token = (first_token + tl.minimum(rows // GROUP, count - 1)).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    position = tl.load(positions + token * position_stride).to(tl.int32)
    query = _load_rows(queries, token * token_stride + head * head_stride, live, KEY, BLOCK_KEY)
    query_latent = query  # unused
    if LATENT:
        latent_rows = token * latent_token_stride + head * latent_head_stride
        query_latent = _load_rows(latent_queries, latent_rows, live, VALUE, BLOCK_VALUE)

    first = tl.maximum(tl.min(position) - window + 1, 0)
    end = tl.max(position) + 1
    share = tl.cdiv(end - first, splits * BLOCK_N) * BLOCK_N
    first += split * share
    end = tl.minimum(end, first + share)

    peak = tl.full([BLOCK_M], _UNSEEN, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros([BLOCK_M, BLOCK_VALUE], tl.float32)
    pages = table + sequence * table_stride
    if not WINDOWED:
        seen_by_all = (
            first + tl.maximum(tl.minimum(end, tl.min(position) + 1) - first, 0) // BLOCK_N * BLOCK_N
        )
        peak, total, mixed = _fold(
            peak, total, mixed, query, query_latent, position, keys, values, key_scales, value_scales, pages,
            kv_head, first, seen_by_all, end, window, scale * _LOG2_E, KV, PAGE, KV_HEADS, LATENT, KEY, VALUE,
            BLOCK_KEY, BLOCK_VALUE, BLOCK_N, False,
        )  # fmt: skip
        first = seen_by_all
    peak, total, mixed = _fold(
        peak, total, mixed, query, query_latent, position, keys, values, key_scales, value_scales, pages,
        kv_head, first, end, end, window, scale * _LOG2_E, KV, PAGE, KV_HEADS, LATENT, KEY, VALUE,
        BLOCK_KEY, BLOCK_VALUE, BLOCK_N, True,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    mixed /= total[:, None]
    if gates is not None:
        mixed *= tl.sigmoid(
            _load_rows(gates, token * gate_stride + head * VALUE, live, VALUE, BLOCK_VALUE).to(tl.float32)
        )
    output_rows = (token * (KV_HEADS * GROUP) + head) * splits + split
    lanes = tl.arange(0, BLOCK_VALUE)[None, :]
    tl.store(outputs + output_rows[:, None] * VALUE + lanes, mixed, mask=live[:, None] & (lanes < VALUE))
    if splits > 1:
        tl.store(log_sums + output_rows, peak + tl.log2(total), mask=live)


@triton.jit(do_not_specialize=["splits", "num_rows"])
def _merge(
    parts,
    log_sums,
    outputs,
    splits,
    num_rows,
    VALUE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < num_rows
    peak, total = tl.full([ROWS], _UNSEEN, tl.float32), tl.zeros([ROWS], tl.float32)
    merged = tl.zeros([ROWS, BLOCK_VALUE], tl.float32)
    for split in range(splits):
        own = rows * splits + split
        log_sum = tl.load(log_sums + own, mask=live, other=0.0)
        new_peak = tl.maximum(peak, log_sum)
        fade, weight = tl.exp2(peak - new_peak), tl.exp2(log_sum - new_peak)
        part = _load_rows(parts, own * VALUE, live, VALUE, BLOCK_VALUE).to(tl.float32)
        merged = merged * fade[:, None] + part * weight[:, None]
        peak, total = new_peak, total * fade + weight
    lanes = tl.arange(0, BLOCK_VALUE)[None, :]
    tl.store(
        outputs + rows[:, None] * VALUE + lanes, merged / total[:, None], mask=live[:, None] & (lanes < VALUE)
    )


def flash_attend(
    queries: torch.Tensor,
    latent_queries: torch.Tensor | None,
    store: KvStore,
    lookup: Lookup,
    scoring: Scoring,
    gates: torch.Tensor | None = None,
    as_if_alone: bool = False,
) -> torch.Tensor:
    """Queries are [tokens, heads, width]. Rows that belong to no sequence are left unset.

    With `as_if_alone`, a query that has a table of its own gets the sums that it would get in a batch of one.
    """
    tokens, heads, _ = queries.shape
    _, kv_heads, key_width = store.keys.shape
    value_width, group, ragged = store.values.shape[-1], heads // kv_heads, lookup.sequences is not None
    count = tokens if ragged else tokens // len(lookup.table)
    block_key, block_value = (max(16, triton.next_power_of_2(width)) for width in (key_width, value_width))
    block_m, block_n, warps, stages = _tile(count, max(block_key, block_value))
    tiles = triton.cdiv(count * group, block_m) * kv_heads
    # A few queries cannot fill a GPU, so their keys are split.
    busy = tiles if ragged or as_if_alone else tiles * len(lookup.table)
    splits = max(1, min(_MAX_SPLITS, 2 * launcher().multiprocessors // busy))

    parts = outputs = queries.new_empty((tokens, heads, value_width))
    if splits > 1:
        parts = queries.new_empty((tokens, heads, splits, value_width))
    log_sums = parts.new_empty((tokens, heads, splits), dtype=torch.float32)
    _attend[tiles * len(lookup.table), splits](
        queries, latent_queries, store.keys, store.values, store.key_scales, store.value_scales,
        scoring.sinks,
        gates, lookup.table, lookup.positions, lookup.sequences, parts, log_sums, *queries.stride()[:2],
        *(queries if latent_queries is None else latent_queries).stride()[:2],
        0 if gates is None else gates.stride(0), lookup.table.stride(0), lookup.positions.stride(0), count,
        scoring.window, scoring.scale, 0 if lookup.sequences is None else lookup.sequences.stride(0),
        store.kind, lookup.page_tokens, kv_heads, group, key_width, value_width, block_key, block_value,
        block_m, block_n, scoring.window != NO_WINDOW, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        rows = max(1, 1024 // block_value)
        _merge[(triton.cdiv(tokens * heads, rows),)](
            parts, log_sums, outputs, splits, tokens * heads, value_width, block_value, rows
        )
    return outputs


def _tile(count: int, width: int) -> tuple[int, int, int, int]:
    """Queries, keys, warps and pipeline stages, within the card's shared memory."""
    is_large = launcher().has_large_shared_memory
    keys = 64 if width <= 128 or (is_large and width == 256) else 32
    stages = 3 if width <= 128 else 2
    if count == 1:
        return 16, keys, 4, stages
    if is_large and width <= 128:
        keys = 128
    return min(128, (32768 if is_large else 16384) // width), keys, 8, stages
