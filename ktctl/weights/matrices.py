"""A weight matrix as [out, in], read by rows, for each way that checkpoints store one."""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ktctl.findings import KtctlError
from ktctl.weights.rules import WRONG_SHAPE
from ktctl.weights.tensors import Tensor, dtype_of

Floats = NDArray[np.float32]

_READ_BYTES = 8 << 20
_BYTES = np.arange(256, dtype=np.uint8)


class Fp8Rows(NamedTuple):
    """Weight [r, c] is e4m3(codes[r, c]) * scales[r, c // group_columns]."""

    codes: NDArray[np.uint8]
    scales: Floats
    group_columns: int


class Blocks(NamedTuple):
    """Rows in one of ggml's types, or in another that kernels/src/source_blocks.h lists."""

    type: str
    data: NDArray[np.uint8]  # [rows, bytes a row]
    factor: float = 1.0  # NVFP4's scale for the whole tensor
    codebook: NDArray[np.uint8] | None = None


class Matrix(ABC):
    """Every method may be called from several threads."""

    shape: tuple[int, int]
    encoding: str | None = None  # the packed encoding that keeps its `blocks`, if it has any

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        return self.read_uncast(start, stop).astype(np.float32, copy=False)

    def read_uncast(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Contiguous rows in their stored floating-point type, or in float32 if they are quantized."""
        return np.ascontiguousarray(self._values(*self._range(start, stop)))

    def fp8(self, start: int = 0, stop: int | None = None) -> Fp8Rows | None:
        """The rows exactly as they are stored, if that is E4M3."""
        return self._codes(*self._range(start, stop))

    def blocks(self, start: int = 0, stop: int | None = None) -> Blocks:
        """The rows with their values as they are stored. Only for a matrix that has an `encoding`."""
        return self._blocks(*self._range(start, stop))

    def _range(self, start: int, stop: int | None) -> tuple[int, int]:
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        if start < 0:
            raise IndexError(f"row {start}")
        return min(start, stop), stop

    @abstractmethod
    def _values(self, start: int, stop: int) -> NDArray[Any]: ...

    def _codes(self, start: int, stop: int) -> Fp8Rows | None:
        return None

    def _blocks(self, start: int, stop: int) -> Blocks:
        raise TypeError("this matrix is not stored in blocks")


class GgufMatrix(Matrix):
    """`blocks` is uint8 [rows, bytes a row] of a ggml type. `factor` is NVFP4's scale for the tensor."""

    def __init__(self, blocks: NDArray[np.uint8], type: str, columns: int, factor: float = 1.0) -> None:
        self._data, self._type, self._factor = np.asarray(blocks), type, factor
        self.shape, self.encoding = (len(blocks), columns), type.lower()

    def _values(self, start: int, stop: int) -> NDArray[Any]:
        rows = self._data[start:stop]
        if self._type in ("F32", "F16", "BF16", "I32"):
            return rows.view(dtype_of(self._type))
        if not len(rows):
            return np.empty((0, self.shape[1]), np.float32)
        import gguf

        values: Floats = gguf.dequantize(rows, gguf.GGMLQuantizationType[self._type])
        return values if self._factor == 1 else values * np.float32(self._factor)

    def _blocks(self, start: int, stop: int) -> Blocks:
        codebook = _codebook(self._type) if self._type.startswith("IQ3") else None
        return Blocks(self._type, self._data[start:stop], self._factor, codebook)


class Plain(Matrix):
    def __init__(self, weight: Tensor, transposed: bool = False) -> None:
        self._weight, self._transposed = weight, transposed
        self.shape = matrix_shape(weight, transposed)

    def _values(self, start: int, stop: int) -> NDArray[Any]:
        return (
            read_columns(self._weight, start, stop).T if self._transposed else self._weight.rows(start, stop)
        )


class Fp8(Matrix):
    """With a scale for each block, for each row, or for the whole."""

    def __init__(
        self, weight: Tensor, scales: Tensor, block: tuple[int, int] | None, transposed: bool
    ) -> None:
        self._stored = Plain(weight, transposed)
        self._dtype = weight.dtype
        self.shape = rows, columns = self._stored.shape
        grid = decode_scales(scales.read())
        self._grid = (grid.T if transposed else grid) if grid.ndim == 2 else grid.reshape(-1, 1)
        blocks = (block or (128, 128), (rows, columns), (1, columns), (-(-rows // 2), columns), (1, 32))
        fitting = (b for b in blocks if (-(-rows // b[0]), -(-columns // b[1])) == self._grid.shape)
        if not (found := next(fitting, None)):
            raise mismatch(scales, weight)
        self._block = found

    def _scaled_codes(self, start: int, stop: int) -> Fp8Rows:
        codes = self._stored.read_uncast(start, stop).view(np.uint8)
        return Fp8Rows(codes, self._grid[np.arange(start, stop) // self._block[0]], self._block[1])

    def _values(self, start: int, stop: int) -> Floats:
        codes, scales, group = self._scaled_codes(start, stop)
        return apply_scales(_BYTES.view(self._dtype).astype(np.float32).take(codes), scales, group)

    def _codes(self, start: int, stop: int) -> Fp8Rows | None:
        return self._scaled_codes(start, stop) if self._dtype == dtype_of("F8_E4M3") else None


class RowSlice(Matrix):
    """The gate or the up half of a fused matrix: `count` rows from `first`, `step` apart."""

    def __init__(self, whole: Matrix, first: int, count: int, step: int) -> None:
        self._whole, self._first, self._step = whole, first, step
        self.shape, self.encoding = (count, whole.shape[1]), whole.encoding

    def _span(self, start: int, stop: int) -> tuple[int, int]:
        return self._first + start * self._step, self._first + stop * self._step

    def _values(self, start: int, stop: int) -> NDArray[Any]:
        return self._whole._values(*self._whole._range(*self._span(start, stop)))[:: self._step]

    def _codes(self, start: int, stop: int) -> Fp8Rows | None:
        if rows := self._whole.fp8(*self._span(start, stop)):
            codes, scales = rows.codes[:: self._step], rows.scales[:: self._step]
            return Fp8Rows(np.ascontiguousarray(codes), np.ascontiguousarray(scales), rows.group_columns)
        return None

    def _blocks(self, start: int, stop: int) -> Blocks:
        blocks = self._whole.blocks(*self._span(start, stop))
        return blocks._replace(data=blocks.data[:: self._step])


class RowGather(Matrix):
    """Rows in any order. It reads all that lie between those asked for, so they should be near each other."""

    def __init__(self, whole: Matrix, rows: NDArray[np.intp]) -> None:
        self._whole, self._rows = whole, rows
        self.shape, self.encoding = (len(rows), whole.shape[1]), whole.encoding

    def _span(self, start: int, stop: int) -> tuple[int, int]:
        rows = self._rows[start:stop]
        return (int(rows.min()), int(rows.max()) + 1) if len(rows) else (0, 0)

    def _values(self, start: int, stop: int) -> NDArray[Any]:
        first, last = self._span(start, stop)
        return self._whole._values(first, last)[self._rows[start:stop] - first]

    def _blocks(self, start: int, stop: int) -> Blocks:
        first, last = self._span(start, stop)
        blocks = self._whole.blocks(first, last)
        return blocks._replace(data=blocks.data[self._rows[start:stop] - first])


@cache
def _codebook(type: str) -> NDArray[np.uint8]:
    """Each entry's four magnitudes, as their ranks among the type's eight."""
    import gguf

    quant = getattr(gguf.quants, type)
    quant.init_grid()
    return np.asarray(np.searchsorted(quant.grid_map, quant.grid.reshape(-1, 4)).astype(np.uint8))


def matrix_shape(tensor: Tensor, transposed: bool = False) -> tuple[int, int]:
    if len(tensor.shape) != 2 or 0 in tensor.shape:
        raise KtctlError(WRONG_SHAPE.finding(f"{tensor.name} has the shape {tensor.shape}, not a matrix's."))
    rows, columns = tensor.shape
    return (columns, rows) if transposed else (rows, columns)


def mismatch(part: Tensor, weight: Tensor) -> KtctlError:
    return KtctlError(
        WRONG_SHAPE.finding(f"{part.name} {part.shape} does not fit {weight.name} {weight.shape}.")
    )


def read_columns(tensor: Tensor, start: int, stop: int) -> NDArray[Any]:
    """Some columns, without ever holding all of the others."""
    rows, width = tensor.shape
    step = max(1, _READ_BYTES // (width * tensor.dtype.itemsize))
    result = np.empty((rows, stop - start), tensor.dtype)
    for row in range(0, rows, step):
        result[row : row + step] = tensor.rows(row, min(row + step, rows))[:, start:stop]
    return result


def decode_scales(scales: NDArray[Any]) -> Floats:
    """Scales that are stored as bytes are exponents."""
    return (scales.view(dtype_of("F8_E8M0")) if scales.dtype == np.uint8 else scales).astype(np.float32)


def apply_scales(values: Floats, scales: Floats, group: int) -> Floats:
    """In place. A short last group takes the last scale."""
    whole, short = divmod(values.shape[1], group)
    grouped = values[:, : whole * group].reshape(len(values), whole, group)
    grouped *= scales[:, :whole, None]
    if short:
        values[:, -short:] *= scales[:, -1:]
    return values
