"""What the two ways of sharing the routed experts between the GPU and the CPU have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ktctl import _kernels
from ktctl.engine.config import EngineConfig
from ktctl.engine.experts import CpuExperts, load_experts, open_experts, open_weights
from ktctl.engine.packed import PackedPart
from ktctl.engine.runner import ExpertHits, SlotCheck
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.experts.offload import CpuOffload
from ktctl.engine.runners.torch.kernels.products import Activations
from ktctl.engine.runners.torch.kernels.residual import Residual
from ktctl.engine.runners.torch.kernels.routing import Routing
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.model.decoder import activation_of
from ktctl.weights.checkpoint import Checkpoint

_log = logging.getLogger(__name__)


class HybridExperts(ABC):
    """A layer's experts are ranked by use. The first ranks live in VRAM, and RAM holds the rest in order."""

    looks_ahead = False  # whether it takes `Routing.guesses`

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, counts: RoutingCounts, place: torch.device
    ) -> None:
        self._facts = facts = checkpoint.facts
        self._config, self._counts, self._place = config, counts, place
        self._activation = activation_of(facts)
        self._orders = [counts.busiest_first(index) for index in range(len(facts.moe_layers))]
        self.ranks = torch.tensor(self._orders).argsort().int().to(place)  # by layer and expert id
        weights = open_weights(config)
        self._parts = [open_experts(weights, facts, layer) for layer in facts.moe_layers]
        self.methods = [(part.stack("gate_up").method, part.stack("down").method) for part in self._parts]
        self._may_stream = spec.streams(facts, config)
        self.streaming = False  # in the pass that is being launched
        self.offload: CpuOffload | None = None

    @property
    @abstractmethod
    def hits(self) -> ExpertHits | None: ...

    @abstractmethod
    def start(self, layer: int, inputs: Activations, routing: Routing) -> None:
        """Set the CPU to work. Whatever is launched before `finish` runs meanwhile."""

    @abstractmethod
    def finish(
        self, layer: int, inputs: Activations, routing: Routing, residual: Residual, gain: torch.Tensor | None
    ) -> Activations:
        """Add the weighted sum of each token's experts to the residual stream."""

    def check_slots(self) -> SlotCheck | None:
        return None

    def streams(self, tokens: int) -> bool:
        """Whether a pass of this size leaves nothing to the CPU."""
        return self._may_stream and tokens >= spec.streaming_threshold(self._config)

    @contextmanager
    def passing(self, tokens: int, may_stream: bool = True) -> Iterator[Callable[[], None]]:
        """Launch one pass inside the block. Yields a function that waits until the CPU has done its part."""
        self.streaming = may_stream and self.streams(tokens)
        if not self.offload or self.streaming:
            yield lambda: None
        else:
            with self.offload.serving(tokens) as wait:
                yield wait

    @contextmanager
    def warming_up(self, streaming: bool) -> Iterator[Callable[[], None]]:
        """For passes of padding alone, which the GPU does not wait for, and for captures."""
        self.streaming = streaming
        yield lambda: None
        if self.offload:
            self.offload.reset()

    def close(self) -> None:
        torch.get_device_module(self._place).synchronize()
        if self.offload:
            self.offload.close()

    def _each_layer(self) -> Iterator[tuple[PackedPart, Sequence[int]]]:
        """With its experts' ids by rank."""
        for layer, order in zip(self._facts.moe_layers, self._orders, strict=True):
            _log.info("Loading the experts of layer %d of %d", layer + 1, self._facts.num_layers)
            yield self._parts.pop(0), order

    def _load_on_cpu(self, workers: _kernels.Workers, part: PackedPart, ids: Sequence[int]) -> CpuExperts:
        return load_experts(workers, part, self._activation, ids)

    def _offload(self, layers: Sequence[CpuExperts]) -> CpuOffload:
        facts = self._facts
        shape = spec.cpu_batch_tokens(facts, self._config), facts.hidden_size, facts.experts_per_token
        return CpuOffload([layer.kernel for layer in layers], *shape, self._place)
