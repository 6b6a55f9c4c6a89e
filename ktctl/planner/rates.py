"""What the hardware under a placement can do at best, with estimates for what a machine leaves unsaid."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ktctl.engine.config import Pool
from ktctl.machine import Gpu, Machine
from ktctl.units import GIB

GIGA = 1e9

_SUSTAINED_SHARE = 0.75  # what reads reach of the modules' rating
_DESKTOP_CORES, _DESKTOP_RAM = 24, 200 * GIB
_CORE_READ_GB_S = 15  # holds down the estimate for a small virtual machine
# A socket's usual rating in GB/s, by the newest instruction set that dates it.
_SERVER_GB_S = {"amx_tile": 307, "avx512_bf16": 400, "avx512f": 180}
_DESKTOP_GB_S = {"avx512_bf16": 85, "avx_vnni": 80}
_OLDER_SERVER_GB_S, _OLDER_DESKTOP_GB_S = 150, 50
# Matrix throughput of a core, against one with AVX-512 VNNI.
_VECTOR_SHARE = {"avx512_vnni": 1.0, "avx_vnni": 0.7, "avx512bw": 0.6, "avx2": 0.5, "asimd": 0.3}
_SCALAR_SHARE = 0.1
_EFFICIENCY_CORE, _SMT_SIBLING = 0.5, 0.15  # against a performance core

# Against a Xeon's core, one of AMD's or a desktop's has a shorter way to memory and a higher clock.
_FAST_CORE_NAMES = re.compile(r"amd|epyc|ryzen|threadripper|\bcore\b.{0,8}(i[3579]|ultra)", re.IGNORECASE)
_FAST_CORE_READS, _FAST_CORE_ARITHMETIC = 2.5, 1.5

_HBM_GB_S = {8.0: 1900, 9.0: 3350, 10.0: 8000}  # by compute capability
_GDDR_GB_S_PER_GIB, _GDDR_LIMIT_GB_S, _GDDR7_LIMIT_GB_S = 40, 950, 1790
_PCIE3_LANE_GB_S = 0.985
_NVLINK_GB_S = 150  # taken to join the cards that have HBM
_PEER_SHARE = 0.5  # the others exchange data through the host


@dataclass(frozen=True)
class CpuRates:
    memory_bytes_s: float  # sustained, of the nodes in use
    reading_cores: float  # the workers' worth in Xeon cores with AVX-512 VNNI, on one token
    multiplying_cores: float  # the same on many
    sockets: int
    has_amx: bool
    has_fast_bf16: bool  # AMD's AVX-512 BF16 dot product has several times the throughput of Intel's
    has_wide_vectors: bool  # Zen 5 runs 512 bits at once, and Zen 4 in two halves


@dataclass(frozen=True)
class GpuRates:
    """Of one GPU, averaged over those in use."""

    memory_bytes_s: float
    link_bytes_s: float
    peer_bytes_s: float  # to the other GPUs


def memory_gb_s(machine: Machine) -> float:
    """The sustained read bandwidth of the whole machine."""
    memory, isa = machine.memory, machine.cpu.isa
    if memory.measured_gb_s:
        return memory.measured_gb_s
    if memory.peak_gb_s:
        return memory.peak_gb_s * _SUSTAINED_SHARE
    if (
        machine.sockets == 1
        and machine.physical_cores <= _DESKTOP_CORES
        and memory.total_bytes < _DESKTOP_RAM
    ):
        rating = _by_isa(_DESKTOP_GB_S, isa, _OLDER_DESKTOP_GB_S)
    else:
        rating = machine.sockets * _by_isa(_SERVER_GB_S, isa, _OLDER_SERVER_GB_S)
    return min(rating * _SUSTAINED_SHARE, machine.physical_cores * _CORE_READ_GB_S)


def cpu_rates(machine: Machine, pools: Sequence[Pool]) -> CpuRates:
    workers = {cpu for pool in pools for cpu in pool.cpus}
    cores, busy_cores, cores_of_nodes, sockets = 0.0, 0, 0, set()
    for node in machine.nodes:
        busy = [(core, count) for core in node.cores if (count := len(workers.intersection(core.cpus)))]
        for core, count in busy:
            cores += (_EFFICIENCY_CORE if core.kind == "efficiency" else 1) + _SMT_SIBLING * (count - 1)
            sockets.add(core.socket)
        busy_cores += len(busy)
        cores_of_nodes += len(node.cores) if busy else 0
    # Workers that take turns on a CPU wait for each other at every barrier. A machine file may omit SMT.
    slots = max(len(workers), 2 * busy_cores)
    pace = min(1, slots / sum(len(pool.cpus) for pool in pools))
    cores = min(cores, machine.cpu.quota or cores) * pace
    vector_share = _by_isa(_VECTOR_SHARE, machine.cpu.isa, _SCALAR_SHARE)
    is_fast = _FAST_CORE_NAMES.search(machine.cpu.model)
    return CpuRates(
        memory_bytes_s=memory_gb_s(machine) * GIGA * pace * cores_of_nodes / machine.physical_cores,
        # One token's time is about half waiting for memory, which narrower vectors do not lengthen.
        reading_cores=cores * 2 / (1 + 1 / vector_share) * (_FAST_CORE_READS if is_fast else 1),
        multiplying_cores=cores * vector_share * (_FAST_CORE_ARITHMETIC if is_fast else 1),
        sockets=len(sockets),
        has_amx="amx_int8" in machine.cpu.isa,
        has_fast_bf16=bool(is_fast) and "avx512_bf16" in machine.cpu.isa,
        has_wide_vectors={"avx512_bf16", "avx512_vp2intersect"} <= machine.cpu.isa,
    )


def gpu_rates(gpus: Sequence[Gpu]) -> GpuRates:
    link = _link_gb_s(gpus[0])
    return GpuRates(
        memory_bytes_s=GIGA * len(gpus) / sum(1 / _vram_gb_s(gpu) for gpu in gpus),
        link_bytes_s=GIGA * link,
        peer_bytes_s=GIGA * (_NVLINK_GB_S if gpus[0].compute_capability in _HBM_GB_S else link * _PEER_SHARE),
    )


def _vram_gb_s(gpu: Gpu) -> float:
    capability = gpu.compute_capability or 0
    limit = _GDDR7_LIMIT_GB_S if capability >= 12 else _GDDR_LIMIT_GB_S
    by_size = min(limit, _GDDR_GB_S_PER_GIB * max(1, gpu.memory_bytes / GIB))
    return gpu.bandwidth_gb_s or _HBM_GB_S.get(capability, by_size)


def _link_gb_s(gpu: Gpu) -> float:
    capability = gpu.compute_capability or 8
    generation = gpu.pcie_generation or (5 if capability >= 9 else 4 if capability >= 8 else 3)
    return _PCIE3_LANE_GB_S * 2.0 ** (min(generation, 8) - 3) * (gpu.pcie_width or 16)


def _by_isa(table: dict[str, float] | dict[str, int], isa: frozenset[str], default: float) -> float:
    return next((value for flag, value in table.items() if flag in isa), default)
