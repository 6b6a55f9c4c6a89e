"""What can be wrong or surprising about a machine itself."""

from ktctl.findings import Kind, Rule, Severity

NOT_A_SNAPSHOT = Rule(
    "not-a-snapshot",
    Kind.BAD_ARGUMENT,
    "The folder given to `probe --root` does not describe a machine.",
    "Give the folder that holds the copies of `sys` and `proc`.",
)
AMX_NOT_GRANTED = Rule(
    "amx-not-granted",
    Kind.CPU_ISA,
    "The CPU has AMX, but the kernel does not grant it to processes.",
    "Use Linux 5.16 or later, and let containers and virtual machines call arch_prctl. "
    "Until then, plans do without AMX.",
    Severity.WARNING,
    source="https://docs.kernel.org/arch/x86/xstate.html",
)
NO_VECTOR_UNITS = Rule(
    "no-vector-units",
    Kind.CPU_ISA,
    "The CPU shows no AVX2, so only slow portable kernels can run.",
    "In a virtual machine, pass the host's CPU type through.",
    Severity.WARNING,
)
GPU_UNREADABLE = Rule(
    "gpu-unreadable",
    Kind.DRIVER_CUDA,
    "An NVIDIA driver is installed, but it or one of its GPUs does not answer.",
    "Run nvidia-smi to see why. After a driver upgrade, reboot.",
    Severity.WARNING,
)
GPUS_HIDDEN = Rule(
    "gpus-hidden",
    Kind.DRIVER_CUDA,
    "CUDA_VISIBLE_DEVICES hides some GPUs.",
    "Unset it to plan with all of them.",
    Severity.NOTE,
)
GPU_BUSY = Rule(
    "gpu-busy",
    Kind.GPU_OOM,
    "Other processes hold much of a GPU's memory.",
    "Plans use only what is free. nvidia-smi lists the processes.",
    Severity.WARNING,
)
NARROW_GPU_LINK = Rule(
    "narrow-gpu-link",
    Kind.PERFORMANCE,
    "A GPU has few PCIe lanes, which slows loading and GPU prefill.",
    "Move the card to a slot with 16 lanes.",
    Severity.NOTE,
)
CPU_QUOTA = Rule(
    "cpu-quota",
    Kind.NUMA_THREADS,
    "A cgroup allows less CPU time than the cores could give.",
    "Raise the limit (docker --cpus, systemd's CPUQuota) to use them all.",
    Severity.NOTE,
)
MEMORY_LIMIT = Rule(
    "memory-limit",
    Kind.HOST_OOM,
    "A cgroup allows less RAM than the machine has.",
    "Raise the limit (docker --memory, systemd's MemoryMax) to use it all.",
    Severity.NOTE,
)
MEMORY_BUSY = Rule(
    "memory-busy",
    Kind.HOST_OOM,
    "Other processes hold most of the RAM.",
    "Plans use only what is available. Stop what is not needed.",
    Severity.NOTE,
)
MEMORY_UNKNOWN = Rule(
    "memory-unknown",
    Kind.HOST_OOM,
    "The amount of RAM is not known, so no model can fit.",
    "Set memory.total_gib in the machine file.",
    Severity.WARNING,
)
UNEVEN_NODES = Rule(
    "uneven-nodes",
    Kind.NUMA_THREADS,
    "NUMA nodes differ much in memory, so the smallest limits an even split of the experts.",
    "Fit the same modules to every socket and channel.",
    Severity.WARNING,
)
CPUS_WITHOUT_MEMORY = Rule(
    "cpus-without-memory",
    Kind.NUMA_THREADS,
    "Some CPUs have no usable memory of their own, so all that they read crosses nodes.",
    "Allow their nodes in the cpuset, or fit memory to their socket.",
    Severity.NOTE,
)
BANDWIDTH_NOT_MEASURED = Rule(
    "bandwidth-not-measured",
    Kind.PERFORMANCE,
    "Memory bandwidth could not be measured, so predicted speeds rest on an estimate.",
    "Reinstall ktctl if its kernels do not load, then run `ktctl probe --remeasure`.",
    Severity.NOTE,
)
