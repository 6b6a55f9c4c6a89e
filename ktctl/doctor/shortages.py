"""What the system can deny any process: ktctl itself, or the backend whose log is read."""

from ktctl.findings import Kind, Rule

HOST_MEMORY = Rule(
    "host-out-of-memory",
    Kind.HOST_OOM,
    "RAM ran out, on the machine, on one NUMA node or under a container's limit.",
    "Stop other programs or raise the limit. For a server, use a smaller method or context, or spread the "
    "pools over every NUMA node: `ktctl plan` adds up what it needs.",
)
DISK_FULL = Rule(
    "no-space-left",
    Kind.DISK_SHM,
    "A disk or quota is full.",
    "Free space, or name a larger disk: HF_HOME for downloads, KTCTL_HOME for ktctl's data, TMPDIR for "
    "builds. Then run the command again: ktctl keeps finished work.",
)
ACCESS_DENIED = Rule(
    "file-access-denied",
    Kind.PERMISSION,
    "The process may not read or write a file.",
    "Check its owner and mode (kt-kernel's converter writes 0600), a container's user and mounts, and that "
    "the disk is not read-only. KTCTL_HOME moves ktctl's own data.",
)
