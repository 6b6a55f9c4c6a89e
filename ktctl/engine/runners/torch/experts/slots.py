"""One pool of slots in VRAM for all layers' experts, and the kernels that decide and copy what they hold."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ktctl.engine.runner import ExpertHits
from ktctl.engine.runners.torch.kernels.launch import Kernel, ceil_div
from ktctl.units import KIB

# Of kernels/cuda/expert_cache.cu.
_CHUNK_BYTES, _COPY_THREADS, _BACKLOG = 32 * KIB, 256, 8
_URGENT, _HAS_CPU_WORK, _QUEUE_HEADER = 1, 3, 4
_LASTING_USES = 46  # of an expert that every token chooses
_SEGMENT = np.dtype([("source", "<u8"), ("bytes", "<i4"), ("offset", "<i4")])

_URGENT_BLOCKS = 32
# How much of the link's time is asked for at once. The CPU's flags and results queue behind it.
_BACKGROUND_US, _BESIDE_CPU_US = 10, 4
# About a layer's time. The CPU reads ahead for a single token alone, so for more it starts this much later.
_HEAD_START_US = 50

_look_up, _copy_urgent = Kernel("expert_cache.cu", "look_up"), Kernel("expert_cache.cu", "copy_urgent")
_copy_in_background = Kernel("expert_cache.cu", "copy_in_background", overlaps=False)


class Segment(NamedTuple):
    """A run of bytes that each of a layer's experts has in RAM, one expert's after another's."""

    address: int  # as the GPU sees it
    bytes: int
    offset: int  # in a slot


class Choices(NamedTuple):
    """A batch's choices, of which a lookup takes those of some of a layer's ranks."""

    ranks: torch.Tensor  # [tokens, top_k]
    layer: int
    among: range


class ExpertSlots:
    """Each layer's first `resident` ranks keep their slots, which come first. RAM holds the other ranks."""

    def __init__(
        self, shape: tuple[int, int], count: int, resident: int, slot_bytes: int, place: torch.device
    ) -> None:
        """`shape` is the layers and the experts of each."""
        self._layers, self._experts = layers, experts = shape
        self._resident, self._first_slot = resident, layers * resident
        self.capacity = count - self._first_slot
        self.pool = torch.empty((count, slot_bytes), dtype=torch.uint8, device=place)
        self.table = torch.zeros(experts, dtype=torch.int32, device=place)
        self._chunks = ceil_div(slot_bytes, _CHUNK_BYTES)
        self._slot_of = self.table.new_empty(layers * experts)
        self._slots = self.table.new_empty((count, 4))
        self._uses = torch.zeros((layers * experts, 2), device=place)
        self._queue = self.table.new_zeros(_QUEUE_HEADER + _BACKLOG + max(count, 2 * experts + _BACKLOG))
        self._queue[_QUEUE_HEADER:][:_BACKLOG] = -1
        self.has_cpu_work = self._queue[_HAS_CPU_WORK]
        self._totals = self.table.new_zeros(2, dtype=torch.int64)
        self._host_totals = torch.zeros(2, dtype=torch.int64, pin_memory=place.type == "cuda")
        self._threads = 32 * min(32, max(ceil_div(experts, 32), ceil_div(self.capacity, 32 * 12)))
        self._streams = torch.get_device_module(place)
        self._copier = self._streams.Stream(priority=-1)
        self._chunk_us = 1.0
        self._copying: dict[str, object] = {}

    @property
    def hits(self) -> ExpertHits:
        hits, misses = self._host_totals.tolist()
        return ExpertHits(hits, hits + misses)

    def fill(self, segments: Sequence[Sequence[Segment]], shares: NDArray[np.float64]) -> float:
        """With the ranks that the largest `shares` of the tokens chose. Returns the microseconds for each."""
        layers, experts, resident, place = self._layers, self._experts, self._resident, self.pool.device
        table = np.zeros((layers, max(map(len, segments))), _SEGMENT)
        for row, own in zip(table, segments, strict=True):
            row[: len(own)] = [((at - resident * size) % 2**64, size, to) for at, size, to in own]
        self._copying = {
            "queue": self._queue, "slots": self._slots, "chunks": self._chunks, "experts": experts,
            "segments": torch.tensor(table.view(np.uint8), device=place), "num_segments": table.shape[1],
            "pool": self.pool, "slot_bytes": self.pool.shape[1],
        }  # fmt: skip
        numbers = np.arange(layers * experts).reshape(layers, experts)
        by_rank = numbers[:, resident:].T.ravel()  # so that without counts every layer gets as many
        cached = by_rank[np.argsort(-shares.ravel()[by_rank], kind="stable")][: self.capacity]
        owners = np.concatenate([numbers[:, :resident].ravel(), cached])
        slots, slot_of = np.zeros((len(owners), 4), np.int32), np.full(numbers.size, -1, np.int32)
        slots[:, 0], slots[: self._first_slot, 1:3] = owners, self._chunks
        slot_of[owners] = np.arange(len(owners))
        self._slots.copy_(torch.from_numpy(slots))
        self._slot_of.copy_(torch.from_numpy(slot_of))
        self._uses[:, 1] = torch.from_numpy(_LASTING_USES * shares.ravel())
        self._queue[_QUEUE_HEADER + _BACKLOG :][: self.capacity] = torch.arange(self._first_slot, len(owners))
        self.copy_urgent()  # of nothing, so that the compiler is not timed
        self._queue[_URGENT] = self.capacity
        self._streams.synchronize()
        started = time.perf_counter()
        self.copy_urgent()
        self._streams.synchronize()
        self._chunk_us = 1e6 * (time.perf_counter() - started) / self.capacity / self._chunks
        return self._chunk_us * self._chunks

    def look_up(
        self,
        chosen: Choices,
        guessed: Choices | None = None,
        costs: torch.Tensor | None = None,
        hints: torch.Tensor | None = None,
    ) -> None:
        """Writes `table`. With `costs` some misses are the CPU's, and `hints` gets its part of `guessed`."""
        guessed = guessed or chosen._replace(among=range(0))
        per_thread = 4 * ceil_div(self.capacity, 4 * self._threads)
        _look_up(
            (1, 1, 1), self._threads, {"THREADS": self._threads, "SLOTS_PER_THREAD": per_thread},
            ranks=chosen.ranks, num_pairs=chosen.ranks.numel(), top_k=chosen.ranks.shape[1],
            experts=self._experts, first=self._first(chosen), count=len(chosen.among), slot_of=self._slot_of,
            uses=self._uses, slots=self._slots, first_slot=self._first_slot, num_slots=len(self.pool),
            chunks=self._chunks, costs=costs, head_start=_HEAD_START_US * (len(chosen.ranks) > 1),
            table=self.table, queue=self._queue, hints=hints,
            first_on_cpu=self._resident, totals=self._totals,
            host_totals=self._host_totals if self.is_last(chosen) else None, guesses=guessed.ranks,
            first_guess=self._first(guessed), guess_count=len(guessed.among),
        )  # fmt: skip

    def whole(self) -> list[tuple[int, ...]]:
        """The slots that a lookup would take as they are, with the layer and the rank of each."""
        cached = enumerate(self._slots[self._first_slot :].tolist(), self._first_slot)
        return [
            (slot, *divmod(expert, self._experts))
            for slot, (expert, _, copied, _) in cached
            if copied == self._chunks
        ]

    def is_last(self, chosen: Choices) -> bool:
        return (chosen.layer, chosen.among.stop) == (self._layers - 1, self._experts)

    def copy_urgent(self) -> None:
        """After this, every slot in `table` can be read."""
        _copy_urgent((_URGENT_BLOCKS, 1, 1), _COPY_THREADS, {}, **self._copying)

    def copy_in_background(self, chosen: Choices, beside_cpu: bool = False) -> None:
        """What its lookup queued, until the next lookup."""
        blocks = round((_BESIDE_CPU_US if beside_cpu else _BACKGROUND_US) / self._chunk_us)
        self._copier.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._copier):
            _copy_in_background(
                (min(max(blocks, 2), _URGENT_BLOCKS), 1, 1), _COPY_THREADS, {}, turn=self._first(chosen),
                **self._copying,
            )  # fmt: skip

    def await_background(self) -> None:
        self._streams.current_stream().wait_stream(self._copier)

    def _first(self, choices: Choices) -> int:
        return choices.layer * self._experts + choices.among.start
