"""Matrix products straight from the packed format of docs/weight-format.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ktctl.engine.runners.torch.kernels.launch import Kernel, ceil_div, launcher
from ktctl.engine.runners.torch.spec import GEMV_TOKENS
from ktctl.engine.spec import ENCODINGS, PANEL_ROWS
from ktctl.model.decoder import Activation

GEMV_WARPS = 16
_CHUNK_COLUMNS = 128
# Beyond both of these, `gemv` decodes the weights too often, and cuBLAS repays dequantizing them.
_MAX_GEMV_TOKENS, _MAX_GEMV_WORK = 32, 1 << 28
_NARROW_BITS = 6  # wider weights need more registers than two resident blocks of `gemv` leave
_TILES = (16, 32, 64)
_MIN_OWN_KERNEL_WEIGHTS = 1 << 18  # a smaller matrix does not repay compiling `gemv` for its shape

_gemv, _gemm = Kernel("gemv.cu", "gemv"), Kernel("gemm.cu", "gemm")
_dequantize = Kernel("dequantize.cu", "dequantize")


@dataclass(frozen=True)
class PackedMatrices:
    """Packed matrices of one shape."""

    method: str
    data: torch.Tensor  # uint8 [count, panels, bytes a panel]
    rows: int  # of a product; for gate and up together, of what the activation leaves
    columns: int
    bias: torch.Tensor | None = None  # float32 [count, rows as packed]
    activation: Activation | None = None  # for gate and up together
    slots: torch.Tensor | None = None  # where in `data` each matrix is, or -1; otherwise they are in order

    @cached_property
    def arguments(self) -> dict[str, Any]:
        count, _, panel_bytes = self.data.shape
        return {
            "weights": self.data.data_ptr(),
            "count": count if self.slots is None else len(self.slots),
            "slots_of": self.slots,
            "matrix_bytes": self.data.stride(0),
            "panel_bytes": panel_bytes,
            "rows": self.rows,
            "columns": self.columns,
            "bias": self.bias,
            "bias_rows": 0 if self.bias is None else self.bias.shape[1],
        } | (
            {key: getattr(self.activation, key) for key in ("alpha", "limit", "up_offset")}
            if self.activation
            else {}
        )

    @property
    def macros(self) -> dict[str, object]:
        return {"CUBIC": f"{self.activation.cubic}f"} if self.activation and self.activation.cubic else {}


@dataclass(frozen=True)
class Activations:
    """Rows in bfloat16. With `squares`, they are a norm's but for the division, which the product does."""

    values: torch.Tensor
    squares: torch.Tensor | None = None  # each row's sum of squares, in parts
    epsilon: float = 0.0

    @property
    def divided(self) -> torch.Tensor:
        """For a product that cannot do the division."""
        if self.squares is None:
            return self.values
        inverse = (self.squares.sum(1, keepdim=True) / self.values.shape[1] + self.epsilon).rsqrt()
        return (self.values * inverse).to(self.values.dtype)

    @property
    def norm_arguments(self) -> dict[str, Any]:
        if self.squares is None:
            return {}
        return {"squares": self.squares, "num_squares": self.squares.shape[1], "epsilon": self.epsilon}


def joined_linear(parts: Sequence[PackedMatrices], inputs: Activations) -> torch.Tensor:
    """The products of matrices in several encodings, side by side. A lone token's need no copy."""
    if len(parts) == 1:
        return linear(parts[0], inputs)
    if len(inputs.values) > 1:
        return torch.cat([linear(part, inputs) for part in parts], dim=1)
    widths = [part.rows for part in parts]
    outputs = inputs.values.new_empty((1, sum(widths)))
    for part, own in zip(parts, outputs.split(widths, dim=1), strict=True):
        gemv(part, inputs, "kDense", "kBf16", (1, 1), outputs=own, scale=1.0, tokens=1)
    return outputs


def linear(
    weights: PackedMatrices, inputs: Activations, *, wide: bool = False, scale: float = 1.0
) -> torch.Tensor:
    """In float32 if `wide`. Several matrices take and give [tokens, matrices, columns]."""
    values = inputs.values
    tokens, count = len(values), len(weights.data)
    is_small = tokens <= _MAX_GEMV_TOKENS or tokens * count * weights.rows * weights.columns <= _MAX_GEMV_WORK
    if not (is_small or wide or weights.activation or values.dim() == 3) and scale == 1:
        bias = None if weights.bias is None else weights.bias[0].to(values.dtype)
        return torch.nn.functional.linear(values, dequantize(weights), bias)
    outputs = values.new_empty((*values.shape[:-1], weights.rows), dtype=torch.float32 if wide else None)
    output = "kGated" if weights.activation else "kFloat" if wide else "kBf16"
    common = {"outputs": outputs, "scale": scale, "tokens": tokens}
    common["input_matrix_stride"] = values.stride(1) if values.dim() == 3 else 0
    if is_small:
        gemv(weights, inputs, "kDense", output, (ceil_div(tokens, GEMV_TOKENS), count), **common)
    else:
        gemm(weights, values, _TILES[-1], output, (ceil_div(tokens, _TILES[-1]), count), **common)
    return outputs


def dequantize(weights: PackedMatrices) -> torch.Tensor:
    """The first matrix, in bfloat16."""
    matrix = weights.data.new_empty((weights.rows, weights.columns), dtype=torch.bfloat16)
    _dequantize(
        (ceil_div(weights.rows, PANEL_ROWS), ceil_div(weights.columns, 4 * _CHUNK_COLUMNS), 1), 128,
        {"ENCODING": weights.method.title()}, weights=weights.data, panel_bytes=weights.data.shape[2],
        rows=weights.rows, columns=weights.columns, outputs=matrix,
    )  # fmt: skip
    return matrix


def gemv(
    weights: PackedMatrices,
    inputs: Activations,
    indexing: str,
    output: str,
    passes: tuple[int, int],
    **arguments: Any,
) -> None:
    blocks = ceil_div(weights.rows, PANEL_ROWS)
    slots = arguments["top_k"] if indexing == "kChoices" else 2 if output == "kGated" else 1
    tokens = GEMV_TOKENS if indexing != "kChoices" and len(inputs.values) > 1 else 1
    # The parts order the sums. A token's must not depend on the few others beside it.
    alone = {"kPair": arguments.get("top_k"), "kChoices": 1}.get(indexing) or passes[0]
    parts = _divide_columns(weights, slots, blocks * alone * passes[1]).warps
    unroll, warps, resident_blocks = _divide_columns(weights, slots, blocks * passes[0] * passes[1])
    if tokens > 1:  # their inputs take registers, and more warps hide a wait better than more chunks for each
        unroll = 1 if indexing == "kPair" else unroll
        resident_blocks = 2 if unroll == 1 and ENCODINGS[weights.method].bits <= _NARROW_BITS else 1
    shape = {"columns": weights.columns, "parts": parts, "own_parts": ceil_div(parts, warps)}
    # Not for prompts, whose many lengths would keep requests waiting for the compiler.
    is_decoding = indexing != "kDense" or passes[0] == 1
    constants = {}
    if is_decoding and weights.rows * weights.columns >= _MIN_OWN_KERNEL_WEIGHTS:
        constants = {key.upper(): value for key, value in shape.items()} | {
            "TOP_K": arguments.get("top_k", 0)
        }
    _gemv(
        (blocks, *passes), 32 * max(4, slots * ceil_div(parts, shape["own_parts"])),
        {"ENCODING": weights.method.title(), "INDEXING": indexing, "OUTPUT": output, "UNROLL": unroll,
         "TOKENS": tokens, "BLOCKS": resident_blocks, **constants, **weights.macros},
        inputs=inputs.values, input_stride=inputs.values.stride(0),
        **(weights.arguments | shape), **inputs.norm_arguments, **arguments,
    )  # fmt: skip


class _Division(NamedTuple):
    unroll: int  # the chunks that a warp has in flight
    warps: int  # that share a panel
    resident_blocks: int  # of the largest size on a multiprocessor, which limits the registers


def _divide_columns(weights: PackedMatrices, slots: int, blocks: int) -> _Division:
    chunks, bits = ceil_div(weights.columns, _CHUNK_COLUMNS), ENCODINGS[weights.method].bits
    fill = blocks / launcher().multiprocessors
    # With all its blocks resident, down has its weights by the time that gate and up end.
    if slots > 2 and fill <= (2 if bits <= _NARROW_BITS else 1):
        own = ceil_div(chunks, GEMV_WARPS // slots)
        return _Division(1 if bits >= 16 else min(own, 3), ceil_div(chunks, own), math.ceil(fill))
    # The larger the grid, the fewer warps share a panel: a block's last steps keep most of them idle.
    warps = GEMV_WARPS if fill <= 1 else GEMV_WARPS // 2 if fill <= 6 or slots == 1 else GEMV_WARPS // 4
    unroll = 1 if bits >= 16 or (slots == 1 and fill > 4) else 2
    return _Division(unroll, ceil_div(chunks, max(unroll, ceil_div(chunks, max(1, warps // slots)))), 2)


def tile_size(pairs_per_expert: float) -> int:
    return next((tile for tile in _TILES if pairs_per_expert <= tile), _TILES[-1])


def gemm(
    weights: PackedMatrices,
    inputs: torch.Tensor,
    tile: int,
    output: str,
    passes: tuple[int, int],
    pairs_per_input: int = 1,
    **arguments: Any,
) -> None:
    warps, blocks = 4, 3 if ENCODINGS[weights.method].bits <= 4 else 2
    _gemm(
        (ceil_div(weights.data.shape[1], 2 * warps), *passes), 32 * warps,
        {"ENCODING": weights.method.title(), "OUTPUT": output, "TILE": tile, "WARPS": warps,
         "BLOCKS": blocks, **weights.macros},
        panels=weights.data.shape[1], inputs=inputs, input_stride=inputs.stride(0),
        pairs_per_input=pairs_per_input, **weights.arguments, **arguments,
    )  # fmt: skip
