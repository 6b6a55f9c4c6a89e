"""The instruction sets that matter to a backend, by the names of /proc/cpuinfo."""

import re
from collections.abc import Iterable

# Each with those that every CPU which has it also has, so that a machine file may name only the newest.
_IMPLIED: dict[str, tuple[str, ...]] = {
    "sse4_2": (),
    "avx": ("sse4_2",),
    "f16c": ("avx",),
    "fma": ("avx",),
    "avx2": ("fma", "f16c"),
    "avx_vnni": ("avx2",),
    "avx512f": ("avx2",),
    "avx512dq": ("avx512f",),
    "avx512vl": ("avx512f",),
    "avx512bw": ("avx512dq", "avx512vl"),
    "avx512vbmi": ("avx512bw",),
    "avx512_vnni": ("avx512bw",),
    "avx512_bf16": ("avx512_vnni",),
    "avx512_fp16": ("avx512_vnni",),
    "avx512_vp2intersect": ("avx512_vnni",),  # on AMD, the mark of Zen 5
    "amx_tile": ("avx512_vnni",),
    "amx_int8": ("amx_tile",),
    "amx_bf16": ("amx_tile",),
    "asimd": (),
    "asimddp": ("asimd",),
    "i8mm": ("asimddp",),
    "bf16": (),
    "sve": ("asimd",),
    "sve2": ("sve",),
}
_COMMON_NAMES = {
    "amx": ("amx_int8", "amx_bf16", "avx512_bf16", "avx512vbmi"),
    "avx512": ("avx512bw",),
    "neon": ("asimd",),
    "dotprod": ("asimddp",),
}

KNOWN = tuple(_IMPLIED)
AMX = frozenset(name for name in KNOWN if name.startswith("amx"))


def _bare(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


_SPELLINGS = {_bare(name): (name,) for name in KNOWN} | _COMMON_NAMES


def spell(name: str) -> tuple[str, ...]:
    """The flags that a person means by `AVX-512 VNNI` or `amx`; none for a name that is not known."""
    return _SPELLINGS.get(_bare(name), ())


def with_implied(flags: Iterable[str]) -> frozenset[str]:
    return frozenset(each for flag in flags for each in (flag, *with_implied(_IMPLIED[flag])))


def in_order(flags: frozenset[str]) -> list[str]:
    return [name for name in KNOWN if name in flags]
