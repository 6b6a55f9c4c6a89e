"""Writing a safetensors file piece by piece, in any order and from several threads."""

import json
import math
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ktctl.model.safetensors import LENGTH_BYTES
from ktctl.weights.tensors import TYPE_NAMES

ALIGNMENT = 64
_DTYPE_NAMES = {numpy_name: name for name, numpy_name in TYPE_NAMES.items()}


class TensorWriter:
    """Declare every tensor, then fill each exactly once.

    The format allows no gaps, so tensors whose size is a multiple of `ALIGNMENT` go first: each of those is
    aligned to it, and every other to its element size.
    """

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, tuple[DTypeLike, Sequence[int]]],
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        dtypes = {name: np.dtype(dtype) for name, (dtype, _) in tensors.items()}
        self._sizes = {name: math.prod(shape) * dtypes[name].itemsize for name, (_, shape) in tensors.items()}
        self._offsets: dict[str, int] = {}
        header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
        end = 0
        for name in sorted(tensors, key=lambda name: -math.gcd(self._sizes[name], ALIGNMENT)):
            self._offsets[name], end = end, end + self._sizes[name]
            header[name] = {
                "dtype": _DTYPE_NAMES[dtypes[name].name],
                "shape": [int(size) for size in tensors[name][1]],
                "data_offsets": [self._offsets[name], end],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(LENGTH_BYTES + len(text)) % ALIGNMENT)
        self._head = len(text).to_bytes(LENGTH_BYTES, "little") + text
        self._unwritten = dict(self._sizes)
        self._counting = threading.Lock()
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)

    def write(self, name: str, array: NDArray[Any], byte_offset: int = 0) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if not 0 <= byte_offset <= self._sizes[name] - data.size:
            raise ValueError(f"{data.size} bytes at {byte_offset} do not fit {name}, of {self._sizes[name]}")
        self._write(data.data, len(self._head) + self._offsets[name] + byte_offset)
        with self._counting:
            self._unwritten[name] -= data.size

    def _write(self, data: memoryview, offset: int) -> None:
        while data:
            count = os.pwrite(self._descriptor, data, offset)
            data, offset = data[count:], offset + count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                if wrong := [name for name, left in self._unwritten.items() if left]:
                    raise ValueError(f"not written exactly once: {', '.join(wrong[:5])}")
                # Last, so that no reader accepts a file with holes.
                self._write(memoryview(self._head), 0)
        finally:
            os.close(self._descriptor)
