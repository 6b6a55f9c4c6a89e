"""How much RAM there is and how much can be had, in all and on each node."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ktctl.machine import sysfs
from ktctl.machine.cgroups import Limits
from ktctl.machine.hardware import Core, Memory, NumaNode
from ktctl.machine.topology import NODE_FOLDER, online_nodes


def read_ram(
    root: Path, cores: Mapping[int, Sequence[Core]], limits: Limits
) -> tuple[Memory, tuple[NumaNode, ...]]:
    whole = sysfs.read_sizes(root / "proc/meminfo")
    parts = {node: sysfs.read_sizes(root / NODE_FOLDER / f"node{node}/meminfo") for node in cores}
    if not any(part.get("MemTotal") for part in parts.values()):
        share = max(len(online_nodes(root)), 1)
        parts = {node: {name: size // share for name, size in whole.items()} for node in cores}
    in_nodes = sum(part.get("MemTotal", 0) for part in parts.values())
    installed = whole.get("MemTotal") or in_nodes
    # ZFS's cache shrinks on demand, but the kernel counts it as used and does not say where it lies.
    zfs_fraction = _reclaimable_zfs_bytes(root) / max(installed, 1)
    nodes = tuple(
        NumaNode(node, tuple(cores[node]), part.get("MemTotal", 0), _available(part, zfs_fraction))
        for node, part in parts.items()
    )
    total = _least(installed, in_nodes, limits.memory_bytes)
    available = _least(
        total,
        sum(node.available_bytes for node in nodes),
        _available(whole, zfs_fraction) if whole else None,
        limits.memory_room_bytes,
    )
    return Memory(total, available, limits.memory_bytes, whole.get("SwapTotal")), nodes


def _available(sizes: Mapping[str, int], zfs_fraction: float) -> int:
    reclaimable = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
    available = sizes.get("MemAvailable", sum(sizes.get(name, 0) for name in reclaimable))
    total = sizes.get("MemTotal", 0)
    return min(total, available + round(zfs_fraction * total))


def _reclaimable_zfs_bytes(root: Path) -> int:
    stats = sysfs.read_sizes(root / "proc/spl/kstat/zfs/arcstats")
    return max(0, stats.get("size", 0) - stats.get("c_min", 0))


def _least(*sizes: int | None) -> int:
    return min(size for size in sizes if size is not None)
