"""Tensors in safetensors files, read by rows. Nothing is mapped, so memory does not grow with the model."""

import math
import os
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ktctl.findings import KtctlError
from ktctl.model.reading import damaged
from ktctl.model.safetensors import TensorInfo
from ktctl.weights.rules import UNREADABLE_FORMAT

_NARROW_FLOATS = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
# Safetensors' name for each type, and numpy's.
TYPE_NAMES = {
    "BOOL": "bool",
    **_NARROW_FLOATS,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


@cache
def dtype_of(type_name: str) -> np.dtype[Any]:
    if type_name not in _NARROW_FLOATS:
        return np.dtype(TYPE_NAMES[type_name])
    import ml_dtypes  # slow to import, and loading a finished conversion does not need it

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, TYPE_NAMES[type_name]))
    return dtype


@dataclass(frozen=True)
class Tensor:
    """A stored tensor, or one entry along its first axis."""

    name: str
    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    @classmethod
    def locate(cls, name: str, path: Path, info: TensorInfo) -> "Tensor":
        if info.dtype not in TYPE_NAMES:
            raise KtctlError(UNREADABLE_FORMAT.finding(f"{name} in {path} has the type {info.dtype}."))
        return cls(name, path, dtype_of(info.dtype), info.shape, info.offset)

    def entry(self, index: int) -> "Tensor":
        if not self.shape or not 0 <= index < self.shape[0]:
            raise damaged(self.path, f"has no entry {index} in {self.name}, of shape {self.shape}")
        return replace(self, shape=self.shape[1:], offset=self.offset + index * self._row_bytes)

    def reshaped(self, *shape: int) -> "Tensor":
        if math.prod(shape) != math.prod(self.shape):
            raise damaged(self.path, f"has {self.name} of shape {self.shape}, which does not make {shape}")
        return replace(self, shape=shape)

    def read(self) -> NDArray[Any]:
        return self._read(self.offset, self.shape)

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        if not 0 <= start <= stop <= self.shape[0]:
            raise IndexError(f"rows {start}:{stop} of {self.name}, which has {self.shape[0]}")
        return self._read(self.offset + start * self._row_bytes, (stop - start, *self.shape[1:]))

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def _read(self, offset: int, shape: tuple[int, ...]) -> NDArray[Any]:
        data = np.empty(math.prod(shape) * self.dtype.itemsize, np.uint8)
        # Opening each time costs microseconds, and thousands of shards need no descriptors.
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            done = 0
            while done < data.size:
                count = os.preadv(descriptor, [data.data[done:]], offset + done)
                if not count:
                    raise damaged(self.path, f"was cut short while {self.name} was being read")
                done += count
        finally:
            os.close(descriptor)
        return data.view(self.dtype).reshape(shape)
