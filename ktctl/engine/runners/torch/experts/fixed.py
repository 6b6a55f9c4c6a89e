"""Each expert lives on the GPU or in RAM, from the start and for good."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch

from ktctl.engine.config import EngineConfig
from ktctl.engine.experts import start_workers
from ktctl.engine.runner import ExpertHits
from ktctl.engine.runners.torch.experts.gpu import (
    STACKS,
    ExpertGroup,
    add_experts,
    upload_bias,
    upload_group,
)
from ktctl.engine.runners.torch.experts.hybrid import HybridExperts
from ktctl.engine.runners.torch.experts.prefetch import make_prefetchers
from ktctl.engine.runners.torch.experts.streaming import ExpertStream, HostMatrices
from ktctl.engine.runners.torch.kernels.products import Activations
from ktctl.engine.runners.torch.kernels.residual import Residual
from ktctl.engine.runners.torch.kernels.routing import Routing
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.weights.checkpoint import Checkpoint


class FixedExperts(HybridExperts):
    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, counts: RoutingCounts, place: torch.device
    ) -> None:
        super().__init__(config, checkpoint, counts, place)
        facts = self._facts
        self._num_resident = count = min(config.gpu_experts, facts.num_experts)
        counts.tallies = count > 0
        self._resident: list[ExpertGroup] = []
        self.stream: ExpertStream | None = None
        workers = start_workers(config) if count < facts.num_experts else None
        on_cpu, stacks = [], []
        for part, order in self._each_layer():
            self._resident.append(upload_group(part, order[:count], facts, place))
            if workers:
                on_cpu.append(loaded := self._load_on_cpu(workers, part, order[count:]))
            if workers and self._may_stream:
                biases = (upload_bias(part, name, order[count:], place) for name in STACKS)
                stacks.append(tuple(map(HostMatrices.of, (loaded.gate_up, loaded.down), biases)))
        if workers:
            self.offload = self._offload(on_cpu)
            if facts.family.tested and facts.family.plain_router:
                indices = (self.ranks - count).clamp(min=-1).tolist()
                self.offload.prefetchers = make_prefetchers(workers, checkpoint, indices)
        if stacks:
            self.stream = ExpertStream(stacks, self._resident)

    @property
    def hits(self) -> ExpertHits | None:
        return self._counts.tally(self._num_resident) if self._num_resident else None

    def start(self, layer: int, inputs: Activations, routing: Routing) -> None:
        if self.offload and not self.streaming:
            self.offload.request(layer, inputs, routing, self._num_resident)

    def finish(
        self, layer: int, inputs: Activations, routing: Routing, residual: Residual, gain: torch.Tensor | None
    ) -> Activations:
        groups: Iterable[ExpertGroup] = [self._resident[layer]] if self._num_resident else []
        terms: dict[str, Any] = {}
        if self.stream and self.streaming:
            groups = chain(groups, self.stream.groups(layer))
        elif self.offload:
            terms = self.offload.results(layer) | {"num_ranks": self._num_resident}
        return add_experts(groups, self._facts.num_experts, inputs, routing, residual, gain, **terms)

    def close(self) -> None:
        super().close()
        if self.stream:
            self.stream.close()
