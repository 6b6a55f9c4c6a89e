"""Runs jobs through a runner: prompts in chunks, and every decoding job in each batch."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ktctl.engine.config import EngineConfig
from ktctl.engine.runner import Runner, Step
from ktctl.engine.serving.errors import ApiError, stopping
from ktctl.engine.serving.job import Job
from ktctl.engine.serving.prefixes import PrefixCache
from ktctl.engine.serving.rules import MODEL_FAILED, NON_FINITE_LOGITS
from ktctl.engine.serving.sampling import Floats, NonFiniteLogitsError
from ktctl.findings import Finding, KtctlError
from ktctl.units import MIB

log = logging.getLogger(__name__)

# Scoring a prompt needs a row of logits for every token; this bounds one batch's.
_MAX_LOGITS_BYTES = 32 * MIB
# Waking the HTTP thread takes a core from the kernels, so fast tokens are handed over a few at a time.
_FLUSH_SECONDS = 0.04
# A batch that takes longer than this, plus a second a token, is taken for a hang.
_STALL_SECONDS = 300


@dataclass
class Totals:
    prefilled_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    busy_seconds: float = 0.0


class Scheduler:
    """`run` owns the runner and its thread; the other public methods are for any thread."""

    def __init__(self, runner: Runner, config: EngineConfig) -> None:
        self.vocab_size = runner.vocab_size
        self.totals = Totals()
        self.prefixes = PrefixCache(runner)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._runner = runner
        self._config = config
        self._max_scored = max(1, _MAX_LOGITS_BYTES // (4 * runner.vocab_size))
        self._changed = threading.Condition()
        self._stopped = False
        self._flushed_at = 0.0
        self._stalls_at = math.inf

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() > self._stalls_at

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            if self._stopped:
                raise stopping()
            self.waiting.extend(jobs)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        with self._changed:
            job.cancelled = True
            if job in self.waiting:
                self.waiting.remove(job)

    def stop(self) -> None:
        """Make `run` fail whatever is unfinished, and return."""
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def run(self) -> None:
        """Serve until stopped. Raises KtctlError if the model stops working."""
        try:
            while self._wait_for_work():
                self.step()
        finally:
            self.stop()
            with self._changed:
                for job in (*self.running, *self.waiting):
                    job.finish(stopping())

    def step(self) -> None:
        """Admit what there is room for, and run one batch."""
        for job in [job for job in self.running if job.cancelled]:
            self._retire(job)
        while len(self.running) < self._config.concurrency and (next_job := self._next_waiting()):
            self._admit(next_job)
        if batch := self._next_batch():
            self._run_batch(batch)

    def _wait_for_work(self) -> bool:
        if not self.running:
            with self._changed:
                self._changed.wait_for(lambda: self.waiting or self._stopped)
        return not self._stopped

    def _next_waiting(self) -> Job | None:
        with self._changed:
            return self.waiting.popleft() if self.waiting else None

    def _admit(self, job: Job) -> None:
        job.started_at = time.monotonic()
        # Cached tokens give no logits, so a prompt to be scored runs whole.
        reuse = job.task.reuse_prefix and not job.task.scores_prompt
        lengths = [other.computed for other in self.running]
        try:
            job.cache, job.reused = self.prefixes.claim(job.tokens, lengths, reuse=reuse)
        except BaseException:
            job.finish(stopping())
            raise
        job.computed = job.reused
        self.totals.reused_tokens += job.reused
        self.running.append(job)

    def _next_batch(self) -> dict[Job, int]:
        """How many tokens each job runs. Least work first: decoding and short prompts never wait long."""
        batch, room = {}, self._config.chunk_size
        for job in sorted(self.running, key=lambda job: job.num_pending):
            if count := min(job.num_pending, room, self._max_scored if job.task.scores_prompt else room):
                batch[job] = count
                room -= count
        return batch

    def _run_batch(self, batch: dict[Job, int]) -> None:
        steps = [
            Step(job.cache, job.tokens[job.computed : job.computed + count], job.logits_needed(count))
            for job, count in batch.items()
        ]
        self.prefixes.make_room(
            [job.computed + batch.get(job, 0) for job in self.running], max(len(job.tokens) for job in batch)
        )
        size = sum(batch.values())
        self._flush(now=size > len(batch))
        try:
            logits = self._forward(steps, size)
        except Exception as error:
            self._recover(list(batch), error)
            return
        row = 0
        for (job, count), step in zip(batch.items(), steps, strict=True):
            self._advance(job, count, logits[row : row + step.num_logits])
            row += step.num_logits

    def _forward(self, steps: Sequence[Step], size: int) -> Floats:
        started = time.monotonic()
        self._stalls_at = started + _STALL_SECONDS + size
        try:
            return self._runner.forward(steps)
        finally:
            self._stalls_at = math.inf
            self.totals.busy_seconds += time.monotonic() - started

    def _advance(self, job: Job, count: int, logits: Floats) -> None:
        before = job.num_generated
        try:
            job.advance(count, logits)
        except NonFiniteLogitsError:
            finding = NON_FINITE_LOGITS.finding()
            log.error("error[%s]: %s", finding.id, finding.message)
            self._fail(job, finding)
            return
        self.totals.generated_tokens += job.num_generated - before
        if not before:
            self.totals.prefilled_tokens += count
        if job.finish_reason:
            self._retire(job)
        elif not before:
            job.flush()

    def _flush(self, *, now: bool) -> None:
        moment = time.monotonic()
        if now or moment - self._flushed_at >= _FLUSH_SECONDS:
            self._flushed_at = moment
            for job in self.running:
                job.flush()

    def _retire(self, job: Job) -> None:
        self.running.remove(job)
        job.finish()
        self.prefixes.keep(job.cache, job.tokens[: job.computed], len(job.task.prompt))

    def _fail(self, job: Job, finding: Finding) -> None:
        self.running.remove(job)
        job.finish(ApiError(f"{finding.message} {finding.fix}", status=500, code=finding.id))
        self._runner.release_cache(job.cache)

    def _recover(self, jobs: Sequence[Job], error: Exception) -> None:
        """Fail a batch, then carry on only if the model still runs: a GPU's errors are often for good."""
        log.error("A forward pass failed.", exc_info=error)
        known = error.findings[0] if isinstance(error, KtctlError) else None
        finding = known or MODEL_FAILED.finding(f"The forward pass failed: {error!r}.")
        for job in jobs:
            self._fail(job, finding)
        try:
            cache, _ = self.prefixes.claim([0], [job.computed for job in self.running], reuse=False)
            self._forward([Step(cache, [0], 1)], 1)
            self._runner.release_cache(cache)
        except Exception as second:
            raise KtctlError(finding) from second
