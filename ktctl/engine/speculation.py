"""Checks a lone request's guesses in one pass, for as long as that is faster than a pass for each token."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ktctl.api.errors import ApiError
from ktctl.engine.config import EngineConfig
from ktctl.engine.drafting import PassCost
from ktctl.engine.job import Job
from ktctl.engine.runner import NO_SAMPLER, Runner, SamplingRunner, Step
from ktctl.engine.spec import DEVICE_DRAFT_TOKENS, DRAFT_TOKENS


class Speculator:
    def __init__(self, runner: Runner, config: EngineConfig) -> None:
        self.cost = PassCost()
        self._runner = runner
        self._device = runner if isinstance(runner, SamplingRunner) else None
        self._has_mtp = bool(self._device and self._device.has_mtp)
        # Only the fused layers can take a recurrent state back.
        can_draft = config.draft in ("ngram", "mtp") and (self._device or not runner.sizes.takes_checkpoints)
        limits = [config.draft_tokens or DRAFT_TOKENS, config.chunk_size - 1]
        self.most = min(limits + [DEVICE_DRAFT_TOKENS] * bool(self._device)) if can_draft else 0
        self._found: list[int] = []
        self._from_mtp = 0

    def serves(self, jobs: Sequence[Job]) -> bool:
        """Not a batch, which already shares each read of the weights."""
        job = jobs[0]
        is_sampled_here = not self._device or job.sampler != NO_SAMPLER
        return (
            bool(self.most)
            and len(jobs) == 1
            and (job.task.ngram_drafts or self._has_mtp)
            and is_sampled_here
        )

    def has_guesses(self, job: Job) -> bool:
        """Call it before each `check`."""
        most = 0 if self.cost.is_stale else min(self.most, job.num_allowed - 1)
        self._found = job.drafter.draft(job.tokens, most * job.task.ngram_drafts, self.cost.share)
        self._from_mtp = job.mtp_drafter.count(most, self.cost.share) if self._has_mtp else 0
        return bool(self._found or self._from_mtp)

    def check(self, job: Job) -> Callable[[], None]:
        """Runs the pass. Returns the call that gives the job its tokens."""
        started, device, draft = time.monotonic(), self._device, self._found
        if device and (uses_mtp := self._from_mtp >= len(draft)):
            draft = device.guess(job.cache, job.tokens[-1], self._from_mtp)
        if device and job.matcher:
            draft = self._mask(device, job, draft)
        tokens = [job.tokens[-1], *draft]
        if device:
            draws = device.check(Step(job.cache, tokens, 0, job.sampler))
            takers = [partial(job.accept, *draw) for draw in draws]
        else:
            logits = self._runner.forward([Step(job.cache, tokens, len(tokens))])
            takers = [partial(job.generate, row) for row in logits]
        if draft:
            self.cost.record(len(draft), time.monotonic() - started)

        def take() -> None:
            accepted = job.check_draft(draft, takers)
            if device and uses_mtp:
                job.mtp_drafter.record(len(draft), accepted)
            if accepted < len(draft):
                self._runner.take_back(job.cache, len(draft) - accepted)

        return take

    @staticmethod
    def _mask(device: SamplingRunner, job: Job, draft: list[int]) -> list[int]:
        """Sets the mask that follows each guess. Returns those that the grammar allows."""
        assert job.matcher
        matcher = job.matcher.copy()
        masks = [matcher.mask()]
        with suppress(ApiError):
            for guess in draft:
                matcher.advance(guess)
                masks.append(matcher.mask())
        device.set_masks(job.sampler, masks)
        return draft[: len(masks) - 1]
