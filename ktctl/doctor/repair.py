"""Turning the changes that findings propose into one edit of a profile."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ktctl.findings import Finding, Severity
from ktctl.profile.editing import Edit, propose


def propose_repair(path: Path, findings: Iterable[Finding]) -> Edit | None:
    """Where two findings would set one key, the earlier, which is nearer the root cause, decides."""
    changes: dict[str, Any] = {}
    for finding in findings:
        if finding.severity is not Severity.NOTE and not changes.keys() & finding.changes.keys():
            changes |= finding.changes
    edit = propose(path, changes)
    return edit if edit.after != edit.before else None
