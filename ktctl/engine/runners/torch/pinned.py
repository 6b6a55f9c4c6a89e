"""Large host buffers that the GPU reads in place."""

import ctypes
import logging
import math
import weakref

import torch
from cuda.bindings import driver

from ktctl.engine.runners.torch.kernels.launch import check

_log = logging.getLogger(__name__)


class PinnedMemory:
    """Lets the GPU read memory where it lies.

    Unlike the CUDA runtime, the driver leaves no error behind for the next kernel launch to trip over.
    """

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._addresses: list[int] = []

    def add(self, address: int, size: int) -> int | None:
        """The address by which the GPU knows it, unless the driver refuses."""
        if self._place.type != "cuda":
            return address
        (status,) = driver.cuMemHostRegister(address, size, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        if status:
            _log.warning("Could not pin %d bytes of RAM (%s).", size, status.name)
            return None
        self._addresses.append(address)
        return int(check(driver.cuMemHostGetDevicePointer(address, 0)))

    def close(self) -> None:
        while self._addresses:
            driver.cuMemHostUnregister(self._addresses.pop())


def pinned_tensor(shape: tuple[int, ...], dtype: torch.dtype, place: torch.device) -> torch.Tensor:
    """torch's own `pin_memory` would round the size up to a power of two."""
    if place.type != "cuda":
        return torch.empty(shape, dtype=dtype)
    size = math.prod(shape) * dtype.itemsize
    address = int(check(driver.cuMemAllocHost(size)))
    buffer = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(buffer, driver.cuMemFreeHost, address)
    return torch.frombuffer(buffer, dtype=dtype).view(shape)
