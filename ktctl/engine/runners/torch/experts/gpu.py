"""Routed experts on the GPU: resident, cached or streamed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ktctl.engine.packed import PackedPart
from ktctl.engine.runners.torch.kernels import products
from ktctl.engine.runners.torch.kernels.products import Activations, PackedMatrices
from ktctl.engine.runners.torch.kernels.residual import Residual
from ktctl.engine.runners.torch.kernels.routing import Routing, sort_pairs
from ktctl.engine.runners.torch.spec import GEMV_TOKENS
from ktctl.model import ModelFacts
from ktctl.model.decoder import activation_of

STACKS = "gate_up", "down"


@dataclass(frozen=True)
class ExpertGroup:
    """The experts of one layer whose ranks follow `first_rank`."""

    first_rank: int
    gate_up: PackedMatrices
    down: PackedMatrices


class ResidentExperts:
    """One layer's, all in VRAM, with the calls of `HybridExperts`."""

    looks_ahead = False

    def __init__(self, group: ExpertGroup) -> None:
        self._group, data = group, group.down.data
        self.ranks = torch.arange(len(data), dtype=torch.int32, device=data.device)[None]

    def start(self, layer: int, inputs: Activations, routing: Routing) -> None:
        """The CPU has no part."""

    def finish(
        self, layer: int, inputs: Activations, routing: Routing, residual: Residual, gain: torch.Tensor | None
    ) -> Activations:
        return add_experts([self._group], self.ranks.shape[1], inputs, routing, residual, gain)


def group_in(memory: torch.Tensor, part: PackedPart, ids: Sequence[int], facts: ModelFacts) -> ExpertGroup:
    """Each row of `memory` has room for an expert of `part`. Only the biases of `ids` are loaded."""
    shapes = [part.stack(name) for name in STACKS]
    sizes = [shape.matrix_bytes for shape in shapes]
    gate_up, down = (
        PackedMatrices(
            shape.method, data.unflatten(1, shape.shape[1:]), rows, shape.columns,
            upload_bias(part, name, ids, memory.device),
        )
        for name, shape, data, rows in zip(
            STACKS, shapes, memory[:, : sum(sizes)].split(sizes, 1), (facts.expert_width, facts.hidden_size),
            strict=True,
        )
    )  # fmt: skip
    return ExpertGroup(0, replace(gate_up, activation=activation_of(facts)), down)


def upload_into(group: ExpertGroup, first: int, part: PackedPart, ids: Sequence[int]) -> None:
    for name, stack in zip(STACKS, (group.gate_up, group.down), strict=True):
        for target, packed in zip(stack.data[first:], part.each_packed(name, ids), strict=False):
            target.copy_(torch.from_numpy(packed))


def expert_bytes(part: PackedPart) -> int:
    return sum(part.stack(name).matrix_bytes for name in STACKS)


def upload_group(part: PackedPart, ids: Sequence[int], facts: ModelFacts, place: torch.device) -> ExpertGroup:
    memory = torch.empty((len(ids), expert_bytes(part)), dtype=torch.uint8, device=place)
    group = group_in(memory, part, ids, facts)
    upload_into(group, 0, part, ids)
    return group


def upload_bias(part: PackedPart, name: str, ids: Sequence[int], place: torch.device) -> torch.Tensor | None:
    bias = part.bias(name, ids)
    return None if bias is None else torch.tensor(bias, device=place)


def add_experts(
    groups: Iterable[ExpertGroup],
    num_experts: int,
    inputs: Activations,
    routing: Routing,
    residual: Residual,
    gain: torch.Tensor | None,
    **from_cpu: Any,
) -> Activations:
    """A list has one group or none. `from_cpu` has the terms of `Residual.add` for the other experts."""
    terms: dict[str, Any] = {"num_ranks": num_experts}
    terms |= {"ranks": routing.ranks, "routing": routing.weights, "top_k": routing.ranks.shape[1]}
    if isinstance(groups, list) and groups and runs_by_pair(routing):
        outputs = add_by_pair(groups[0], inputs, routing, residual, None if from_cpu else gain)
        if not from_cpu:
            return outputs
    elif groups:
        terms["experts"] = run_in_tiles(groups, inputs.divided, routing, num_experts)
    return residual.add(gain, **terms | from_cpu)


def runs_by_pair(routing: Routing) -> bool:
    """Few tokens seldom share an expert, so sorting them costs more than it saves."""
    tokens, top_k = routing.ranks.shape
    return bool(tokens <= GEMV_TOKENS and top_k <= products.GEMV_WARPS)


def add_by_pair(
    group: ExpertGroup, inputs: Activations, routing: Routing, residual: Residual, gain: torch.Tensor | None
) -> Activations:
    """Adds the weighted sum of each token's experts, leaving out those that are not in the group."""
    tokens, top_k = routing.ranks.shape
    chosen = {"ranks": routing.ranks, "top_k": top_k, "first_rank": group.first_rank}
    gated = inputs.values.new_empty((tokens * top_k, group.gate_up.rows))
    products.gemv(
        group.gate_up, inputs, "kPair", "kGated", (len(gated), 1), outputs=gated, tokens=tokens, **chosen
    )
    return residual.add_in_gemv(
        group.down, gated, gain, "kChoices", tokens, routing=routing.weights, **chosen
    )


def run_in_tiles(
    groups: Iterable[ExpertGroup], inputs: torch.Tensor, routing: Routing, num_experts: int
) -> torch.Tensor:
    """A row for each pair of a token and an expert, which is unset if the expert is in no group."""
    tiles = sort_pairs(routing.ranks, num_experts)
    (count, size), top_k = tiles.pairs.shape, routing.ranks.shape[1]
    results = inputs.new_empty((routing.ranks.numel(), inputs.shape[1]))
    for group in groups:
        own: dict[str, Any] = {
            "tile_ranks": tiles.ranks,
            "tile_pairs": tiles.pairs,
            "first_rank": group.first_rank,
        }
        gated = inputs.new_empty((len(results), group.gate_up.rows))
        products.gemm(group.gate_up, inputs, size, "kGated", (count, 1), top_k, outputs=gated, **own)
        products.gemm(group.down, gated, size, "kBf16", (count, 1), outputs=results, scale=1.0, **own)
        del gated
    return results
