"""What differs between running the dense layers on a CPU and on a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from ktctl.engine.runners.torch.fallback.attend import Attend
from ktctl.engine.runners.torch.fallback.moe import ExpertLayers
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.weights.matrices import Matrix

if TYPE_CHECKING:  # a CPU does without CUDA's bindings
    from ktctl.engine.runners.torch.experts.hybrid import HybridExperts

Replay = Callable[[], NDArray[np.float32]]
# Records a decoding pass, and returns how to repeat it on whatever its input buffers then hold.
Capture = Callable[[Callable[[], torch.Tensor]], Replay]


class Device(Protocol):
    place: torch.device
    dtype: torch.dtype
    attend: Attend
    capture: Capture | None

    @property
    def hybrid(self) -> "HybridExperts | None": ...

    def make_linear(self, matrix: Matrix, bias: torch.Tensor | None) -> torch.nn.Module: ...

    def make_head(self, matrix: Matrix, bias: torch.Tensor | None) -> torch.nn.Module:
        """Like `make_linear`, with float32 results."""

    def load_experts(self, counts: RoutingCounts) -> ExpertLayers: ...

    def passing(self, tokens: int) -> AbstractContextManager[Callable[[], None]]:
        """As `HybridExperts.passing`. A pass of padding alone has 0 tokens."""

    def tune(self, model: Any) -> None:
        """Make a loaded model faster without changing what it computes."""

    def close(self) -> None: ...
