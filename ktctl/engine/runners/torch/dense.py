"""Reading a dense matrix, a few rows at a time: as a tensor, or in the packed format."""

import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ktctl import _kernels
from ktctl.engine.arrangement import Arrangement, Stacked
from ktctl.engine.convert import pack_rows
from ktctl.engine.spec import ENCODINGS, FP8_GROUP, GGUF_ENCODINGS, PANEL_ROWS, PackedShape
from ktctl.model import ModelFacts
from ktctl.model.threads import map_in_threads
from ktctl.weights.matrices import Fp8Rows, Matrix

_ROWS_AT_ONCE = 256
_MAX_THREADS = min(16, len(os.sched_getaffinity(0)))


def read_matrix(matrix: Matrix, target: torch.Tensor) -> torch.Tensor:
    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def read(start: int) -> None:
        rows = _read_rows(matrix, start, min(start + _ROWS_AT_ONCE, len(target)))
        if rows.dtype.name == "bfloat16":  # numpy's is not a type that torch knows
            target[start : start + _ROWS_AT_ONCE] = torch.tensor(rows.view(np.int16)).view(torch.bfloat16)
        else:
            target[start : start + _ROWS_AT_ONCE] = torch.tensor(rows)

    starts = range(0, len(target), _ROWS_AT_ONCE)
    if target.is_cpu:  # dequantizing a vocabulary's embeddings takes one thread seconds
        map_in_threads(read, starts, _MAX_THREADS)
    else:  # other threads have other streams
        for start in starts:
            read(start)
    return target


def _read_rows(matrix: Matrix, start: int, stop: int) -> NDArray[Any]:
    """The kernels dequantize a GGUF's blocks without the GIL."""
    method = GGUF_ENCODINGS.get((matrix.encoding or "").upper())
    if not method or ENCODINGS[method].bits >= 16:
        return matrix.read_uncast(start, stop)
    return _kernels.unpack(
        method, pack_rows(method, Stacked(matrix), start, stop), stop - start, matrix.shape[1]
    )


def kept_encoding(model: ModelFacts, matrix: Matrix) -> str | None:
    """A GGUF's dense matrices stay as they are, whatever the method for other checkpoints' is."""
    return matrix.encoding if model.gguf_only else None


def pack_matrix(arrangement: Arrangement, method: str) -> NDArray[np.uint8]:
    packed = np.empty(PackedShape(method, *arrangement.shape).shape[1:], np.uint8)

    def pack(start: int) -> None:
        stop = start + _ROWS_AT_ONCE
        pack_rows(method, arrangement, start, stop, packed[start // PANEL_ROWS : stop // PANEL_ROWS])

    map_in_threads(pack, range(0, arrangement.shape[0], _ROWS_AT_ONCE), _MAX_THREADS)
    return packed


class Transposed(Matrix):
    """Of a small matrix. FP8 codes survive where each scale covers a whole group of its rows."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self.shape = matrix.shape[1], matrix.shape[0]

    def _values(self, start: int, stop: int) -> NDArray[Any]:
        return self._matrix.read_uncast().T[start:stop]

    def _codes(self, start: int, stop: int) -> Fp8Rows | None:
        if (rows := self._matrix.fp8()) is None:
            return None
        scales = rows.scales[::FP8_GROUP]
        if not np.array_equal(scales.repeat(FP8_GROUP, axis=0)[: len(rows.scales)], rows.scales):
            return None
        return Fp8Rows(
            rows.codes.T[start:stop], scales.T[np.arange(start, stop) // rows.group_columns], FP8_GROUP
        )
