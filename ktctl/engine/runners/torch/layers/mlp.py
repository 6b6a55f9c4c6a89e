"""What follows attention in a layer: a dense MLP, or routed experts with perhaps a shared one."""

from functools import partial

import torch

from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.experts.gpu import ResidentExperts
from ktctl.engine.runners.torch.experts.hybrid import HybridExperts
from ktctl.engine.runners.torch.kernels.products import Activations, linear
from ktctl.engine.runners.torch.kernels.residual import Residual
from ktctl.engine.runners.torch.kernels.routing import route
from ktctl.engine.runners.torch.layers.router import Routers
from ktctl.engine.runners.torch.layers.weights import Weights


class DenseMlp:
    def __init__(self, weights: Weights, width: int, prefix: str = "") -> None:
        self._gate_up = weights.gate_up(prefix, width)
        self._down = weights.linear(width, None, **{f"{prefix}down": weights.facts.hidden_size})

    def __call__(
        self,
        hidden: Activations,
        batch: Batch,
        residual: Residual,
        gain: torch.Tensor | None,
        gates: torch.Tensor | None = None,
    ) -> Activations:
        return residual.add_product(self._down, linear(self._gate_up, hidden), gain, gates)


class SparseMlp:
    """`index` is its place in `routers` and `experts`, and `counts` its row of the routing counts."""

    def __init__(
        self,
        weights: Weights,
        routers: Routers,
        experts: HybridExperts | ResidentExperts,
        index: int,
        counts: torch.Tensor,
    ) -> None:
        facts = weights.facts
        self._experts, self._index = experts, index
        looks_ahead = experts.looks_ahead and index + 1 < len(experts.ranks)
        self._router = routers.product(index, looks_ahead)
        self._route = partial(
            route,
            weights.config.router,
            corrections=None if routers.corrections is None else routers.corrections[index],
            rank_of=experts.ranks[index],
            counts=counts,
            next_logits=looks_ahead * routers.pitch,
        )
        self._shared_gate = facts.num_experts if routers.gates_shared else None
        self._shared = DenseMlp(weights, facts.shared_width, "shared_") if facts.shared_width else None

    def __call__(
        self, hidden: Activations, batch: Batch, residual: Residual, gain: torch.Tensor | None
    ) -> Activations:
        logits = self._router(hidden)
        routing = self._route(logits, tokens=batch.tokens)
        self._experts.start(self._index, hidden, routing)
        if self._shared:
            gates = None if self._shared_gate is None else logits[:, self._shared_gate]
            self._shared(hidden, batch, residual, None, gates)
        return self._experts.finish(self._index, hidden, routing, residual, gain)
