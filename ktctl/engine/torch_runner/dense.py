"""Dense matrices in the packed format, which both the CPU's and the GPU's kernels read."""

import numpy as np
from numpy.typing import NDArray

from ktctl import _kernels
from ktctl.engine.layout import FP8_GROUP
from ktctl.weights.matrices import Matrix

_ROWS_AT_ONCE = 1024


def stays_fp8(matrix: Matrix) -> bool:
    first = matrix.fp8(0, 1)
    return first is not None and (first.group_columns % FP8_GROUP == 0 or first.scales.shape[1] == 1)


def pack_matrix(matrix: Matrix, method: str) -> NDArray[np.uint8]:
    rows, columns = matrix.shape
    packed = np.empty(_kernels.packed_shape(method, rows, columns), np.uint8)
    for start in range(0, rows, _ROWS_AT_ONCE):
        panels = pack_rows(matrix, method, start, start + _ROWS_AT_ONCE)
        packed[start // 16 :][: len(panels)] = panels
    return packed


def pack_rows(matrix: Matrix, method: str, start: int, stop: int) -> NDArray[np.uint8]:
    if method == "fp8" and (exact := matrix.fp8(start, stop)):
        groups = np.arange(0, matrix.shape[1], FP8_GROUP) // exact.group_columns
        return _kernels.pack_fp8(exact.codes, np.ascontiguousarray(exact.scales[:, groups]))
    return _kernels.pack(method, matrix.read(start, stop))
