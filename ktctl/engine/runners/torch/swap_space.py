"""The RAM that takes parked pages and checkpoints."""

import os
import weakref

import numpy as np
import torch
from numpy.typing import NDArray

from ktctl.model.threads import map_in_threads
from ktctl.units import MIB

_TOUCHED_AT_ONCE = 64 * MIB


class SwapSpace:
    """One buffer, used again and again. A request waits for the copy, which page faults would slow."""

    def __init__(self, size: int) -> None:
        self._data = np.empty(size, np.uint8)
        self._taken: weakref.WeakValueDictionary[int, NDArray[np.uint8]] = weakref.WeakValueDictionary()

    def pin(self, place: torch.device) -> None:
        from ktctl.engine.runners.torch.pinned import PinnedMemory  # a CPU's runtime lacks the driver

        if not (data := self._data).size:
            return
        pieces = np.array_split(data, range(_TOUCHED_AT_ONCE, data.size, _TOUCHED_AT_ONCE))
        map_in_threads(lambda piece: piece.fill(0), pieces, len(os.sched_getaffinity(0)))
        pinned = PinnedMemory(place)
        pinned.add(data.ctypes.data, data.size)
        weakref.finalize(data, pinned.close).atexit = False

    def take(self, size: int) -> torch.Tensor:
        """Bytes that are free again when the last view of them is gone."""
        start = 0
        for first, taken in sorted(self._taken.items(), key=lambda item: item[0]):
            if first - start >= size:
                break
            start = first + taken.size
        if not 0 < size <= self._data.size - start:  # as for a copy that is only on its way to a file
            return torch.empty(size, dtype=torch.uint8)
        self._taken[start] = block = self._data[start : start + size]
        return torch.from_numpy(block)
