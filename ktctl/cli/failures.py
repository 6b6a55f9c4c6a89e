"""Findings for the failures that any command can meet."""

import errno
import os
import traceback

from ktctl.findings import Finding, Kind, Rule

WRONG_USAGE = Rule(
    "wrong-usage", Kind.BAD_ARGUMENT, "The command line is not valid.", "Add --help to see the usage."
)
INTERRUPTED = Rule(
    "interrupted",
    Kind.DEPLOYMENT,
    "The command was interrupted.",
    "Run it again: downloads and conversions carry on where they stopped.",
)
OS_NO_SPACE = Rule(
    "os-no-space",
    Kind.DISK_SHM,
    "A file could not be written because its disk or quota is full.",
    "Free some space, or point KTCTL_HOME (ktctl's data) or HF_HOME (downloads) at a larger disk. "
    "Then run the command again: finished work is kept.",
)
OS_PERMISSION = Rule(
    "os-permission",
    Kind.PERMISSION,
    "The system refused access to a file.",
    "Check its owner and mode, and that its disk is not read-only. KTCTL_HOME moves ktctl's own data.",
)
OS_NO_MEMORY = Rule(
    "os-no-memory",
    Kind.HOST_OOM,
    "ktctl itself ran out of memory.",
    "Stop other programs, or raise the limit of this shell or container.",
)
OS_FAILURE = Rule(
    "os-failure",
    Kind.SYSTEM_LIBRARY,
    "The operating system reported an error.",
    "Check the path that is named, then run the command again. `ktctl doctor` checks the machine.",
)
INTERNAL_ERROR = Rule(
    "internal-error",
    Kind.UNKNOWN,
    "ktctl met a fault in its own code.",
    "Please report it, with these lines and the file that `ktctl doctor --report` writes.",
)

_RULES_BY_ERRNO: dict[int | None, Rule] = {
    errno.ENOSPC: OS_NO_SPACE,
    errno.EDQUOT: OS_NO_SPACE,
    errno.EFBIG: OS_NO_SPACE,
    errno.EACCES: OS_PERMISSION,
    errno.EPERM: OS_PERMISSION,
    errno.EROFS: OS_PERMISSION,
    errno.ENOMEM: OS_NO_MEMORY,
}


def explain(error: Exception) -> Finding:
    """The finding for an exception that no layer below had a rule for."""
    if isinstance(error, MemoryError):
        return OS_NO_MEMORY.finding()
    if isinstance(error, OSError):
        place = f": {os.fsdecode(error.filename)}" if isinstance(error.filename, str | bytes) else ""
        return _RULES_BY_ERRNO.get(error.errno, OS_FAILURE).finding(f"{error.strerror or error}{place}")
    trace = "".join(traceback.format_exception(error, limit=-8)).splitlines()
    return INTERNAL_ERROR.finding(f"Unexpected {type(error).__name__}: {error}", evidence=trace)
