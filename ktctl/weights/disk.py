"""Checking for room before writing, and explaining a write that fails."""

import errno
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ktctl.findings import KtctlError
from ktctl.units import MIB, format_bytes
from ktctl.weights.rules import NOT_ENOUGH_DISK, NOT_WRITABLE

_RESERVE = 64 * MIB  # left for manifests and logs


def require_space(needs: Mapping[Path, int]) -> None:
    """Folders on one filesystem are added up. They need not exist yet."""
    by_filesystem: dict[int, list[Path]] = defaultdict(list)
    for path, size in needs.items():
        if size > 0:
            by_filesystem[_nearest_existing(path).stat().st_dev].append(path)
    for paths in by_filesystem.values():
        needed, free = sum(needs[path] for path in paths), shutil.disk_usage(_nearest_existing(paths[0])).free
        if needed + _RESERVE > free:
            message = f"{format_bytes(needed)} must be written, but the disk has {format_bytes(free)} free."
            evidence = [f"{path}: {format_bytes(needs[path])}" for path in paths]
            raise KtctlError(NOT_ENOUGH_DISK.finding(message, evidence=evidence))


@contextmanager
def explaining_writes(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot write to {folder}: {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise KtctlError(NOT_ENOUGH_DISK.finding(message)) from error
        elsewhere = isinstance(error.filename, str) and not _related(Path(error.filename), folder)
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST) and not elsewhere:
            raise KtctlError(NOT_WRITABLE.finding(message)) from error
        raise


def _related(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder) or folder.is_relative_to(path)


def _nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
