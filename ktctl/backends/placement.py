"""The choices that make up a plan, and what a backend lets the planner choose among."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# The profile's `placement` keys, in the order that a plan shows them.
PLACEMENT_KEYS = (
    "method",
    "threads",
    "threadpools",
    "gpu_experts",
    "gpu_expert_layers",
    "chunk_size",
    "tensor_parallel",
    "gpu_prefill_threshold",
    "kv_cache",
)


@dataclass(frozen=True)
class Placement:
    """Every `auto` resolved. A key that a backend has no use for keeps its default here."""

    method: str
    threads: int
    threadpools: int
    chunk_size: int
    kv_cache: str
    context: int
    on_gpu: bool  # whether attention and the dense layers run on GPUs
    gpu_experts: int = 0
    gpu_expert_layers: int = 0
    tensor_parallel: int = 1
    gpu_prefill_threshold: int = 0

    def settings(self) -> dict[str, int | str]:
        """The values as a profile would pin them."""
        return {key: getattr(self, key) for key in PLACEMENT_KEYS}


@dataclass(frozen=True)
class Method:
    """One way to hold a given model's weights."""

    name: str
    expert_bytes: float  # for each routed expert weight in RAM
    gpu_expert_bytes: float  # for each routed expert weight in VRAM
    dense_bytes: float  # for each other weight that a token reads
    # What it adds to the checkpoint's own rounding: one expert layer's relative error. 0 is native.
    error: float
    arithmetic: Literal["int8", "float"]  # what the CPU kernels multiply in
    note: str = ""  # a sentence on what it costs or needs
    amx: bool = False  # whether they use AMX tiles where the CPU has them


@dataclass(frozen=True)
class Choices:
    """What the search may try where the profile says `auto`, the preferred value first.

    A value that breaks a rule may be listed: `Backend.check` weeds it out.
    """

    on_gpu: bool
    threadpools: Sequence[int]
    chunk_sizes: Sequence[int]
    kv_caches: Sequence[str]
    tensor_parallel: Sequence[int] = (1,)
    gpu_prefill_thresholds: Sequence[int] = (0,)
    # The key that the search raises until VRAM is full.
    gpu_fill: Literal["gpu_experts", "gpu_expert_layers"] | None = None
