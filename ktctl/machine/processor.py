"""The CPU's name and the instruction sets that this process may use."""

import ctypes
import os
import platform
import re
from dataclasses import replace
from pathlib import Path

from ktctl.findings import Finding
from ktctl.machine import isa, rules, sysfs
from ktctl.machine.hardware import Cpu

_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18


def read_cpu(root: Path) -> Cpu:
    fields = sysfs.read_fields(root / "proc/cpuinfo")
    is_arm = "CPU implementer" in fields
    unnamed = f"Arm CPU {fields['CPU implementer']}:{fields.get('CPU part')}" if is_arm else "unknown CPU"
    return Cpu(
        model=_tidy(fields.get("model name", "")) or unnamed,
        isa=_known((fields.get("flags") or fields.get("Features", "")).split()),
        architecture="aarch64" if is_arm else "x86_64" if "flags" in fields else "unknown",
    )


def confirm_locally(cpu: Cpu) -> tuple[Cpu, list[Finding]]:
    """What only the running system can say about the CPU that `read_cpu` found."""
    cpu = replace(cpu, architecture=platform.machine())
    if not cpu.isa and cpu.architecture in ("x86_64", "aarch64"):
        import cpuinfo  # takes over a second, so only where /proc does not answer

        info = cpuinfo.get_cpu_info()
        cpu = replace(cpu, model=_tidy(info.get("brand_raw", cpu.model)), isa=_known(info.get("flags", [])))
    if cpu.isa & isa.AMX and (reason := request_amx()):
        message = f"The CPU has AMX, but the kernel does not grant it to processes ({reason})."
        return replace(cpu, isa=cpu.isa - isa.AMX), [rules.AMX_NOT_GRANTED.finding(message)]
    return cpu, []


def request_amx() -> str | None:
    """Ask Linux for the tile registers. Returns why it refused, if it did."""
    libc = ctypes.CDLL(None, use_errno=True)
    arguments = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return os.strerror(ctypes.get_errno()) if libc.syscall(*arguments) else None


def _known(flags: list[str]) -> frozenset[str]:
    return frozenset(flags).intersection(isa.KNOWN)


def _tidy(model: str) -> str:
    return " ".join(re.sub(r"\((R|TM)\)|( CPU)? @.*| \d+-Cores?( Processor)?", "", model, flags=re.I).split())
