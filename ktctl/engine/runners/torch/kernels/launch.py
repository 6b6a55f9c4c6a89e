"""Compiles the CUDA C++ of `cuda/` with NVRTC, which torch brings, and launches it on torch's stream."""

import ctypes
import hashlib
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from ktctl import paths
from ktctl.files import replacing
from ktctl.units import KIB

SOURCES = Path(__file__).with_name("cuda")

Macros = tuple[tuple[str, object], ...]
Grid = tuple[int, int, int]

# Each argument has eight bytes, whatever its type.
_FORMATS = {"int": "i4x", "float": "f4x"}


def check(result: tuple[Any, ...]) -> Any:
    """What a call of cuda-bindings returns beside its status."""
    status, *values = result
    if status:
        raise RuntimeError(f"CUDA reported {status.name}")
    return values[0] if values else None


def compile_source(file: str, macros: Macros, capability: int) -> bytes:
    program = check(nvrtc.nvrtcCreateProgram((SOURCES / file).read_bytes(), file.encode(), 0, [], []))
    options = [f"-arch=sm_{capability}", "-std=c++17", f"-I{SOURCES}", *(f"-D{k}={v}" for k, v in macros)]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = b" " * check(nvrtc.nvrtcGetProgramLogSize(program))
            check(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{file} did not compile for sm_{capability}:\n{log.decode()}")
        binary: bytes = b" " * check(nvrtc.nvrtcGetCUBINSize(program))
        check(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Launcher:
    """For torch's current GPU. Compiled kernels are kept on disk, for the next start."""

    def __init__(self) -> None:
        torch.cuda.synchronize()  # makes torch's context current
        properties = torch.cuda.get_device_properties()
        self.multiprocessors: int = properties.multi_processor_count
        # Data-centre cards from the H100 on have 227 KiB a block, and consumer cards 99.
        self.has_large_shared_memory: bool = properties.shared_memory_per_block_optin >= 200 * KIB
        self._capability = 10 * properties.major + properties.minor
        self._functions: dict[tuple[str, Macros], Any] = {}
        self._config = driver.CUlaunchConfig()
        self._config.blockDimY = self._config.blockDimZ = 1
        if self._capability >= 90:  # see `await_previous_kernel`
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            self._config.attrs = [overlap]

    def launch(self, kernel: "Kernel", macros: Macros, grid: Grid, threads: int, arguments: int) -> None:
        """`arguments` is the address of an array of their addresses."""
        if (key := (kernel.name, macros)) not in self._functions:
            module = check(driver.cuModuleLoadData(self._binary(kernel.file, macros)))
            self._functions[key] = check(driver.cuModuleGetFunction(module, kernel.name.encode()))
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.hStream = threads, torch.cuda.current_stream().cuda_stream
        config.numAttrs = int(kernel.overlaps and self._capability >= 90)
        check(driver.cuLaunchKernelEx(config, self._functions[key], arguments, 0))

    def _binary(self, file: str, macros: Macros) -> bytes:
        identity = repr((file, macros, self._capability, nvrtc.nvrtcVersion()[1:], sources_digest()))
        path = paths.cache_dir() / "kernels" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.cubin"
        with suppress(OSError):
            return path.read_bytes()
        binary = compile_source(file, macros, self._capability)
        with suppress(OSError), replacing(path) as temporary:  # a container's disk may be read-only
            temporary.write_bytes(binary)
        return binary


@cache
def sources_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))).hexdigest()


@cache
def launcher() -> Launcher:
    return Launcher()


class Kernel:
    """Called with the names of its C++ parameters. Those left out are zero or null."""

    def __init__(self, file: str, name: str, overlaps: bool = True) -> None:
        self.file = file
        self.name = name
        self.overlaps = overlaps  # with the end of the kernel before it

    def __call__(self, grid: Grid, threads: int, macros: Mapping[str, object], /, **arguments: Any) -> None:
        places, layout, buffer, addresses = self._signature
        values: list[Any] = [0] * len(places)
        for name, value in arguments.items():
            if value is not None:
                values[places[name]] = value.data_ptr() if isinstance(value, torch.Tensor) else value
        layout.pack_into(buffer, 0, *values)
        launcher().launch(self, tuple(macros.items()), grid, threads, ctypes.addressof(addresses))

    @cached_property
    def _signature(self) -> tuple[dict[str, int], struct.Struct, Any, Any]:
        (declared,) = re.findall(rf"\s{self.name}\(([^)]*)\) {{", (SOURCES / self.file).read_text())
        parameters = [parameter.rsplit(maxsplit=1) for parameter in declared.split(",")]
        layout = struct.Struct("<" + "".join(_FORMATS.get(kind.strip(), "Q") for kind, _ in parameters))
        buffer = ctypes.create_string_buffer(layout.size)
        start = ctypes.addressof(buffer)
        addresses = (ctypes.c_void_p * len(parameters))(*range(start, start + layout.size, 8))
        return {name: place for place, (_, name) in enumerate(parameters)}, layout, buffer, addresses


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
