"""Writing files so that a crash leaves the old content or the new, and reading them back by version."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ktctl.findings import Kind, KtctlError, Rule

NEWER_FORMAT = Rule(
    "newer-format",
    Kind.BAD_FILE,
    "A file was written by a newer ktctl.",
    "Upgrade ktctl. The file was left as it is.",
)
DAMAGED_RECORD = Rule(
    "damaged-record",
    Kind.BAD_FILE,
    "A file that ktctl wrote can no longer be read.",
    "Restore the file, or delete it so that ktctl makes it again.",
)


def sync(path: Path) -> None:
    """Flush a file or a folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that durably takes `path`'s place if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    except OSError as error:
        if error.filename in (None, str(temporary)):  # a full disk names no file
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_record(path: Path, version: int, fields: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": version, **fields}, indent=2) + "\n")


def read_record(path: Path, newest_version: int) -> dict[str, Any]:
    """Read what `write_record` wrote, `format_version` included. A missing file is the caller's to handle."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise KtctlError(DAMAGED_RECORD.finding(f"{path} is damaged ({error}).")) from error
    if version > newest_version:
        raise KtctlError(
            NEWER_FORMAT.finding(f"{path} has format {version}; this ktctl reads up to {newest_version}.")
        )
    return record
