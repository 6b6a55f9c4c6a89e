"""What the scheduler needs from a model. `native` and `torch` both implement it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class Step:
    """Tokens to append to one cache, and how many of the last ones need logits."""

    cache: int
    tokens: Sequence[int]
    num_logits: int


class Runner(Protocol):
    """Called from one thread. A cache holds one sequence's attention state."""

    @property
    def vocab_size(self) -> int: ...

    def can_hold(self, lengths: Sequence[int]) -> bool:
        """Whether caches of these lengths fit together. `concurrency` full contexts always do."""

    def create_cache(self) -> int: ...

    def release_cache(self, cache: int) -> None: ...

    def truncate(self, cache: int, length: int) -> int:
        """Keep the first `length` tokens. Returns how many were kept: recurrent state may keep fewer."""

    def copy_prefix(self, source: int, target: int, length: int) -> int:
        """Start the empty `target` with up to `length` tokens of `source`. Returns how many."""

    def forward(self, steps: Sequence[Step]) -> NDArray[np.float32]:
        """Run one batch: at most `concurrency` distinct caches and `chunk_size` tokens in all.

        Returns the requested rows of logits, in order.
        """

    def close(self) -> None:
        """Save what is kept between runs and free the model."""
