"""A GGUF's weights, rearranged into the packed format as they load."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ktctl import _kernels
from ktctl.engine import gguf_spec, sources
from ktctl.engine.convert import pack_rows
from ktctl.engine.packed import CACHED_WEIGHT_BYTES, PackedPart
from ktctl.engine.rules import NOT_FINITE
from ktctl.engine.spec import PANEL_ROWS, TILE_ROWS, PackedShape
from ktctl.findings import KtctlError
from ktctl.model.threads import map_in_threads
from ktctl.units import MIB
from ktctl.weights.checkpoint import Checkpoint
from ktctl.weights.gguf_checkpoint import GgufCheckpoint

_CHUNK_BYTES = 2 * MIB  # large enough that threads seldom wait for the GIL, and small enough to stay in cache
_BATCH_BYTES = 128 * MIB
_MAX_THREADS = 16


class GgufPart(PackedPart):
    def __init__(self, checkpoint: Checkpoint, contents: sources.Contents, stacks: gguf_spec.Stacks) -> None:
        self._checkpoint, self._contents, self._stacks = checkpoint, contents, stacks

    @classmethod
    def experts(cls, checkpoint: GgufCheckpoint, layer: int) -> "GgufPart":
        stacks = gguf_spec.expert_stacks(checkpoint.facts, layer)
        return cls(checkpoint, sources.routed_experts(checkpoint, layer), stacks)

    @classmethod
    def dense_layer(cls, checkpoint: GgufCheckpoint, layer: int) -> "GgufPart":
        contents = sources.dense_layer(checkpoint, layer, gguf_spec.attention_roles(checkpoint.facts, layer))
        return cls(checkpoint, contents, gguf_spec.dense_stacks(checkpoint.facts, layer))

    @classmethod
    def embeddings(cls, checkpoint: GgufCheckpoint) -> "GgufPart":
        return cls(checkpoint, sources.embeddings(checkpoint), gguf_spec.embedding_stacks(checkpoint.facts))

    def __contains__(self, name: str) -> bool:
        return name in self._stacks or name in self._contents.floats

    def stack(self, name: str) -> PackedShape:
        return self._stacks[name]

    def floats(self, name: str) -> NDArray[np.float32]:
        return self._contents.floats[name]

    def each_packed(self, name: str, indices: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        stack = self.stack(name)
        size = max(1, min(len(indices), _BATCH_BYTES // stack.matrix_bytes))
        batch = np.empty((size, *stack.shape[1:]), np.uint8)
        for start in range(0, len(indices), size):
            chosen = indices[start : start + size]
            self._pack(name, chosen, [(0, batch)])
            yield from batch[: len(chosen)]

    def _fill(self, matrices: _kernels.Matrices, name: str, indices: Sequence[int]) -> None:
        slices = matrices.slices()
        self._pack(name, indices, slices)
        if len(slices) > 1 and self._checkpoint.facts.checkpoint_bytes > CACHED_WEIGHT_BYTES:
            assert isinstance(self._checkpoint, GgufCheckpoint)
            self._checkpoint.drop_from_cache()

    def _pack(
        self, name: str, indices: Sequence[int], slices: Sequence[tuple[int, NDArray[np.uint8]]]
    ) -> None:
        """Each slice is a first panel, and memory for the panels from there as [matrices, panels, bytes]."""
        stack, arrangements = self.stack(name), self._contents.stacks[name]
        step = max(1, _CHUNK_BYTES // (2 * stack.panel_bytes)) * (TILE_ROWS // PANEL_ROWS)
        chunks = [
            (arrangements[index], first + start, memory[place, start : start + step])
            for place, index in enumerate(indices)
            for first, memory in slices
            for start in range(0, memory.shape[1], step)
        ]

        def pack(number: int) -> None:
            arrangement, panel, target = chunks[number]
            start, stop = PANEL_ROWS * panel, PANEL_ROWS * (panel + len(target))
            pack_rows(stack.method, arrangement, start, stop, target)

        try:
            map_in_threads(pack, range(len(chunks)), min(len(os.sched_getaffinity(0)), _MAX_THREADS))
        except FloatingPointError as error:
            raise KtctlError(
                NOT_FINITE.finding(f"In {self._checkpoint.folder}, {error} ({name}).")
            ) from error
