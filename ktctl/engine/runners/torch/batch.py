"""A batch as the fused kernels read it. Batches of one size have the same addresses, as a graph needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ktctl.engine.config import EngineConfig
from ktctl.engine.kv_cache import Cache
from ktctl.engine.runner import Step
from ktctl.engine.spec import pages_for

# Of `Token` and `Sequence` in kernels/cuda/common.cuh.
_TOKEN_FIELDS, _SEQUENCE_FIELDS = 3, 5
_PADDING, _NO_SEQUENCE = (0, -1, 0), (0, 0, 0, -1, 0)
# The host fills one buffer while the steps before may still have to be copied from the others.
STEPS_IN_FLIGHT = 3


@dataclass(frozen=True)
class Batch:
    """Every sequence's new tokens end to end, then padding."""

    tokens: torch.Tensor
    sequences: torch.Tensor
    pages: torch.Tensor  # [sequences, pages]
    window_pages: torch.Tensor  # the same, for sliding-window layers
    rotations: torch.Tensor  # [tokens, pairs, cosine and sine], which the pass fills first
    has_guesses: bool = False  # one sequence, which may have to take back all but its first token

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def positions(self) -> torch.Tensor:
        return self.tokens[:, 1]

    @property
    def last_rows(self) -> torch.Tensor:
        return self.sequences[:, 4]


class BatchBuffers:
    """All of a batch is in one array, so that it takes one copy."""

    def __init__(
        self, config: EngineConfig, has_windows: bool, rotary_pairs: int, place: torch.device
    ) -> None:
        self._max_sequences = sequences = config.concurrency
        self._tables = (1 + has_windows, sequences, pages_for(config.context))
        # Triton compiles anew for an address of another alignment, so these stay the same for any batch.
        self._tables_start = sequences * _SEQUENCE_FIELDS
        self._tokens_start = self._tables_start + int(np.prod(self._tables))
        length = self._tokens_start + config.chunk_size * _TOKEN_FIELDS
        self._device = torch.zeros(length, dtype=torch.int32, device=place)
        self._host = torch.zeros(
            (STEPS_IN_FLIGHT, length), dtype=torch.int32, pin_memory=place.type == "cuda"
        )
        self._arrays = self._host.numpy()
        self._rotations = torch.zeros((config.chunk_size, rotary_pairs, 2), device=place)

    def view(self, size: int, num_sequences: int | None = None, has_guesses: bool = False) -> Batch:
        count = num_sequences or min(size, self._max_sequences)
        tables = self._device[self._tables_start : self._tokens_start].view(self._tables)[:, :count]
        return Batch(
            self._device[self._tokens_start :].view(-1, _TOKEN_FIELDS)[:size],
            self._device[: self._tables_start].view(-1, _SEQUENCE_FIELDS)[:count],
            tables[0],
            tables[-1],
            self._rotations[:size],
            has_guesses,
        )

    def upload(self, buffer: int, steps: Sequence[Step], caches: Sequence[Cache], size: int) -> None:
        """The caches already hold the steps' tokens."""
        array, end = self._arrays[buffer], self._tokens_start + size * _TOKEN_FIELDS
        sequences = array[: self._tables_start].reshape(-1, _SEQUENCE_FIELDS)
        tables = array[self._tables_start : self._tokens_start].reshape(self._tables)
        tokens = array[self._tokens_start : end].reshape(-1, _TOKEN_FIELDS)
        start = 0
        for index, (step, cache) in enumerate(zip(steps, caches, strict=True)):
            count = len(step.tokens)
            own = tokens[start : start + count]
            own[:, 0], own[:, 1], own[:, 2] = (
                step.tokens,
                np.arange(cache.length - count, cache.length),
                index,
            )
            sequences[index] = start, count, cache.state, step.sampler, start + count - 1
            for table, pages in zip(tables, (cache.pages, cache.window_pages), strict=False):
                table[index, : len(pages)] = pages
            start += count
        tokens[start:], sequences[len(steps) :] = _PADDING, _NO_SEQUENCE
        self._device[:end].copy_(self._host[buffer, :end], non_blocking=True)
