"""Streams the CPU's experts through the GPU, for prompts long enough to pay for the copy."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ktctl import _kernels
from ktctl.engine.runners.torch.experts.double_buffer import NUM_SLOTS, DoubleBuffer
from ktctl.engine.runners.torch.experts.gpu import ExpertGroup
from ktctl.engine.runners.torch.kernels.products import PackedMatrices
from ktctl.engine.runners.torch.pinned import PinnedMemory
from ktctl.engine.runners.torch.spec import experts_per_slot

# Several pools' panels interleave in a slot. torch stages such a copy on the GPU, so it is kept small.
_EXPERTS_PER_STRIDED_COPY = 4
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HostMatrices:
    """One of a layer's two stacks of matrices, where the CPU's pools hold it."""

    slices: Sequence[tuple[int, torch.Tensor]]  # each pool's first panel, and its [count, panels, bytes]
    bias: torch.Tensor | None  # already on the GPU

    @classmethod
    def of(cls, matrices: _kernels.Matrices, bias: torch.Tensor | None) -> "HostMatrices":
        return cls([(first, torch.from_numpy(data)) for first, data in matrices.slices() if data.size], bias)

    def copy_to(self, slot: torch.Tensor, experts: slice) -> None:
        step = len(slot) if len(self.slices) == 1 else _EXPERTS_PER_STRIDED_COPY
        for first, data in self.slices:
            source = data[experts]
            target = slot[: len(source), first : first + data.shape[1]]
            for to, part in zip(target.split(step), source.split(step), strict=True):
                to.copy_(part, non_blocking=True)

    def in_slot(self, slot: PackedMatrices, experts: slice) -> PackedMatrices:
        bias = None if self.bias is None else self.bias[experts]
        return replace(slot, data=slot.data[: experts.stop - experts.start], bias=bias)


class ExpertStream:
    def __init__(self, layers: Sequence[Sequence[HostMatrices]], resident: Sequence[ExpertGroup]) -> None:
        """`resident` has each layer's group in VRAM, perhaps empty. The streamed experts rank after it."""
        self._layers = layers
        self._first_rank = len(resident[0].gate_up.data)
        stacks, device = [(group.gate_up, group.down) for group in resident], resident[0].down.data.device
        count = len(layers[0][0].slices[0][1])
        # A GGUF's layers differ in their encodings, so each has its own view of a slot.
        largest = max(sum(stack.data.shape[1:].numel() for stack in pair) for pair in stacks)
        size = experts_per_slot(count, largest)
        self._pieces = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        slots = torch.empty((NUM_SLOTS, size * largest), dtype=torch.uint8, device=device)
        self._slots = [[_laid_in(slot, pair, size) for slot in slots] for pair in stacks]
        streams = torch.get_device_module(device)
        self._buffer = DoubleBuffer(streams, len(layers) * len(self._pieces), self._copy)
        memory = [data for layer in layers for stack in layer for _, data in stack.slices]
        self._pinned = PinnedMemory(device)
        if not all(self._pinned.add(data.data_ptr(), data.nbytes) for data in memory):
            _log.warning("Streaming the experts will be slower.")

    def groups(self, layer: int) -> Iterator[ExpertGroup]:
        """A group may be used until the next is asked for. Layers come in order, from 0."""
        if layer == 0:
            self._buffer.start()
        for index, experts in enumerate(self._pieces):
            with self._buffer.reading(layer * len(self._pieces) + index) as slot:
                pairs = zip(self._layers[layer], self._slots[layer][slot], strict=True)
                gate_up, down = (host.in_slot(stack, experts) for host, stack in pairs)
                yield ExpertGroup(self._first_rank + experts.start, gate_up, down)

    def close(self) -> None:
        self._pinned.close()

    def _copy(self, piece: int, slot: int) -> None:
        layer, index = divmod(piece, len(self._pieces))
        for host, stack in zip(self._layers[layer], self._slots[layer][slot], strict=True):
            host.copy_to(stack.data, self._pieces[index])


def _laid_in(slot: torch.Tensor, stacks: Sequence[PackedMatrices], count: int) -> list[PackedMatrices]:
    """Room for `count` matrices like those of each stack."""
    sizes = [count * stack.data.shape[1:].numel() for stack in stacks]
    return [
        replace(stack, data=memory.view(count, *stack.data.shape[1:]))
        for stack, memory in zip(stacks, slot[: sum(sizes)].split(sizes), strict=True)
    ]
