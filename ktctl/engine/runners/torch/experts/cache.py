"""RAM holds the experts, and VRAM those that were used of late. A miss is copied in or left to the CPU."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ktctl.engine.config import EngineConfig
from ktctl.engine.experts import CpuExperts, start_workers
from ktctl.engine.runner import ExpertHits, SlotCheck
from ktctl.engine.runners.torch.experts.costs import measure_costs
from ktctl.engine.runners.torch.experts.gpu import (
    ExpertGroup,
    add_experts,
    expert_bytes,
    group_in,
    upload_into,
)
from ktctl.engine.runners.torch.experts.hybrid import HybridExperts
from ktctl.engine.runners.torch.experts.slots import Choices, ExpertSlots, Segment
from ktctl.engine.runners.torch.kernels.products import Activations
from ktctl.engine.runners.torch.kernels.residual import Residual
from ktctl.engine.runners.torch.kernels.routing import Routing
from ktctl.engine.runners.torch.pinned import PinnedMemory
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.engine.runners.torch.support import NOT_PINNED
from ktctl.engine.spec import miss_rate
from ktctl.findings import KtctlError
from ktctl.weights.checkpoint import Checkpoint

_log = logging.getLogger(__name__)


class CachedExperts(HybridExperts):
    looks_ahead = True

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, counts: RoutingCounts, place: torch.device
    ) -> None:
        super().__init__(config, checkpoint, counts, place)
        facts, layers = self._facts, len(self._parts)
        self._num_resident = resident = config.resident_experts
        slot_bytes = max(map(expert_bytes, self._parts))
        self.slots = ExpertSlots(
            (layers, facts.num_experts), layers * config.gpu_experts, resident, slot_bytes, place
        )
        self._pinned = PinnedMemory(place)
        self._groups: list[ExpertGroup] = []
        self._in_ram: list[list[tuple[NDArray[np.uint8], int]]] = []  # by layer, with the offsets in a slot
        workers, on_cpu = start_workers(config), []
        for index, (part, order) in enumerate(self._each_layer()):
            self._groups.append(group := group_in(self.slots.pool, part, order, facts))
            upload_into(group, index * resident, part, order[:resident])
            on_cpu.append(self._load_on_cpu(workers, part, order[resident:]))
            self._in_ram.append(list(_runs(on_cpu[-1], group)))
        segments = [[self._pin(*run) for run in runs] for runs in self._in_ram]
        chosen = np.take_along_axis(counts.earlier, np.array(self._orders), 1)
        shares = facts.experts_per_token * chosen / chosen.sum(1, keepdims=True).clip(min=1)
        copy_us = self.slots.fill(segments, shares)
        if config.cache_misses == "copy":
            return
        offload = self._offload(on_cpu)
        costs = measure_costs(copy_us, offload, facts.num_experts - resident, facts.hidden_size)
        missed = miss_rate(config.gpu_experts / facts.num_experts, config.concurrency)
        if config.cache_misses == "split" or costs.repay_the_cpu(facts.experts_per_token, missed):
            self.offload, self.costs = offload, torch.tensor(costs, dtype=torch.float32, device=place)
        else:
            offload.close()
        _log.info(
            "Experts are copied at %.1f GB/s and computed by the CPU at %.1f GB/s, so misses are %s",
            slot_bytes / 1000 / costs.copy, slot_bytes / 1000 / (costs.cpu_read + costs.cpu_token),
            "split between the two" if self.offload else "all copied",
        )  # fmt: skip

    @property
    def hits(self) -> ExpertHits:
        return self.slots.hits

    def start(self, layer: int, inputs: Activations, routing: Routing) -> None:
        pieces = self._pieces(routing)
        if self.offload and not self.streaming:
            hints = self.offload.hints(layer + 1) if len(routing.ranks) == 1 else None
            self._look_up(layer, routing, pieces, 0, self.costs, hints)
            self.offload.request(layer, inputs, routing, self._num_resident, **self._table)
        else:
            self._look_up(layer, routing, pieces, 0)

    def finish(
        self, layer: int, inputs: Activations, routing: Routing, residual: Residual, gain: torch.Tensor | None
    ) -> Activations:
        pieces, terms = self._pieces(routing), {}
        if self.offload and not self.streaming:
            terms = self.offload.results(layer) | self._table
        groups: Iterable[ExpertGroup] = self._filled(layer, routing, pieces)
        groups = list(groups) if len(pieces) == 1 else groups
        outputs = add_experts(groups, self._facts.num_experts, inputs, routing, residual, gain, **terms)
        if layer == len(self._groups) - 1 and (layer or len(pieces) > 1):
            self.slots.await_background()
        return outputs

    def check_slots(self) -> SlotCheck:
        whole, damaged = self.slots.whole(), 0
        for slot, layer, rank in whole:
            content = self.slots.pool[slot].cpu().numpy()
            damaged += not all(
                np.array_equal(content[offset:][: data[0].size], data[rank - self._num_resident].ravel())
                for data, offset in self._in_ram[layer]
            )
        return SlotCheck(len(whole), damaged)

    def close(self) -> None:
        super().close()
        self._pinned.close()

    @property
    def _uses_cpu(self) -> bool:
        return bool(self.offload) and not self.streaming

    @property
    def _table(self) -> dict[str, Any]:
        return {"slots": self.slots.table, "has_cpu_work": self.slots.has_cpu_work}

    def _pieces(self, routing: Routing) -> list[range]:
        """Runs of ranks. Without the CPU, one's misses and the next one's must fit in the cache together."""
        experts, size = self._facts.num_experts, self.slots.capacity // 2
        if self._uses_cpu or routing.ranks.numel() <= size:
            return [range(experts)]
        starts = [0, *range(self._num_resident + size, experts, size)]
        return list(map(range, starts, [*starts[1:], experts]))

    def _look_up(
        self, layer: int, routing: Routing, pieces: Sequence[range], index: int, *for_cpu: torch.Tensor | None
    ) -> None:
        guessed = None
        if index + 1 < len(pieces):
            guessed = Choices(routing.ranks, layer, pieces[index + 1])
        elif routing.guesses is not None:
            guessed = Choices(routing.guesses, layer + 1, pieces[0])
        self.slots.look_up(Choices(routing.ranks, layer, pieces[index]), guessed, *for_cpu)

    def _filled(self, layer: int, routing: Routing, pieces: Sequence[range]) -> Iterator[ExpertGroup]:
        """A group may be used until the next is asked for."""
        whole = self._groups[layer]
        for index, ranks in enumerate(pieces):
            if index:
                self._look_up(layer, routing, pieces, index)
            if not self.slots.is_last(chosen := Choices(routing.ranks, layer, ranks)):
                self.slots.copy_in_background(chosen, self._uses_cpu)
            self.slots.copy_urgent()
            own = slice(ranks.start, ranks.stop)
            stacks = (
                replace(each, slots=self.slots.table[own], bias=None if each.bias is None else each.bias[own])
                for each in (whole.gate_up, whole.down)
            )
            yield ExpertGroup(ranks.start, *stacks)

    def _pin(self, data: NDArray[np.uint8], offset: int) -> Segment:
        if (address := self._pinned.add(data.ctypes.data, data.nbytes)) is None:
            raise KtctlError(NOT_PINNED.finding())
        return Segment(address, data[0].nbytes, offset)


def _runs(experts: CpuExperts, group: ExpertGroup) -> Iterator[tuple[NDArray[np.uint8], int]]:
    """Each pool's panels of each stack, and where they lie in a slot."""
    for matrices, stack in ((experts.gate_up, group.gate_up), (experts.down, group.down)):
        for first_panel, data in matrices.slices():
            if data.size:
                yield data, stack.data[0, first_panel].storage_offset()
