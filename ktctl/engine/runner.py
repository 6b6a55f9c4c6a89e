"""What the scheduler needs from a model. `native` and `torch` both implement it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ktctl.engine.kv_cache import KvCacheManager
from ktctl.engine.sampling import Sampling, Score

NO_SAMPLER = -1
LAST_DRAWN = -1  # in a step's tokens: whatever its sampler drew last, which the host need not know yet


@dataclass(slots=True)
class Step:
    """Tokens to append to one cache, and how many of the last ones need logits."""

    cache: int
    tokens: Sequence[int]
    num_logits: int
    sampler: int = NO_SAMPLER  # of a `SamplingRunner`, to draw the token that follows


class ExpertHits(NamedTuple):
    hits: int  # of `lookups`, those that found their expert on the GPU
    lookups: int


class SlotCheck(NamedTuple):
    checked: int  # slots of the expert cache
    damaged: int  # of those, the ones that differ from their expert in RAM


class Runner(KvCacheManager, ABC):
    """Called from one thread."""

    vocab_size: int

    @property
    def expert_hits(self) -> ExpertHits | None:
        """For any thread. None without experts on a GPU."""
        return None

    def check_expert_cache(self) -> SlotCheck | None:
        """None without one."""
        return None

    @abstractmethod
    def forward(self, steps: Sequence[Step]) -> NDArray[np.float32]:
        """Run one batch: at most `concurrency` distinct caches and `chunk_size` tokens in all.

        Returns the requested rows of logits, in order.
        """

    @abstractmethod
    def close(self) -> None:
        """Save what is kept between runs and free the model."""


class Draw(NamedTuple):
    token: int  # -1 if the logits were not finite
    score: Score | None


class PendingBatch(Protocol):
    def result(self) -> tuple[NDArray[np.float32], Sequence[Draw]]:
        """Waits. The requested rows of logits, and a draw for each step, which is unset without a sampler."""


class SamplingRunner(Runner):
    """Samples on its device, so that a batch can start before the last one's tokens are known."""

    @abstractmethod
    def create_sampler(self, settings: Sampling, prompt: Sequence[int], top_logprobs: int | None) -> int:
        """There are `concurrency` of them."""

    @property
    @abstractmethod
    def has_mtp(self) -> bool: ...

    @abstractmethod
    def release_sampler(self, sampler: int) -> None: ...

    @abstractmethod
    def set_masks(self, sampler: int, masks: Sequence[NDArray[np.int32]]) -> None:
        """From the next batch on, it draws only tokens whose bit is set. Further masks follow the guesses."""

    @abstractmethod
    def check(self, step: Step) -> Sequence[Draw]:
        """All tokens but the first are guesses. A draw follows each, and is unset after a wrong guess."""

    @abstractmethod
    def guess(self, cache: int, token: int, count: int) -> list[int]:
        """The MTP layer's tokens after `token`, the last that was drawn. Empty if others have run since."""

    @abstractmethod
    def submit(self, steps: Sequence[Step]) -> PendingBatch:
        """As `forward`, without waiting. At most one earlier batch may still be pending."""
