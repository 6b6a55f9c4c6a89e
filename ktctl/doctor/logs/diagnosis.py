"""From a log to findings, the root cause first."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ktctl.findings import Finding, Kind, Rule

UNRECOGNISED = Rule(
    "unrecognised-failure",
    Kind.UNKNOWN,
    "The log shows a failure that ktctl does not know.",
    "Start from the lines shown. `ktctl doctor --report` writes a file to attach to a bug report.",
)


def diagnose_log(
    log: Path | BinaryIO, exit_status: int | None = None, settings: Mapping[str, Any] | None = None
) -> list[Finding]:
    """Explain a log. With a non-zero `exit_status` the result holds at least one error.

    `exit_status` is as `subprocess` gives it (-9) or as a shell does (137). `settings` holds what the
    process ran with, by the profile's dotted keys, so that a finding can propose a changed value.
    """
    if isinstance(log, Path):
        with log.open("rb") as stream:
            return diagnose_log(stream, exit_status, settings)
    tail = [line.decode(errors="replace").rstrip() for line in deque(log, maxlen=8)]
    return [UNRECOGNISED.finding(evidence=tail)] if exit_status else []
