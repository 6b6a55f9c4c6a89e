"""Runs jobs through a runner: prompts in chunks, and every decoding job in each batch."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ktctl.api.errors import ApiError, stopping
from ktctl.engine import admission
from ktctl.engine.config import EngineConfig
from ktctl.engine.job import Job
from ktctl.engine.pacing import Pacer
from ktctl.engine.prefix_cache import PrefixCache
from ktctl.engine.rules import MODEL_FAILED, NON_FINITE_LOGITS
from ktctl.engine.runner import LAST_DRAWN, NO_SAMPLER, Draw, Runner, SamplingRunner, Step
from ktctl.engine.sampling import Floats, NonFiniteLogitsError
from ktctl.engine.spec import SCORED_LOGITS_BYTES, SNAPSHOT_MARGIN
from ktctl.engine.speculation import Speculator
from ktctl.findings import Finding, KtctlError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Waking the HTTP thread takes a core from the kernels, so fast tokens are handed over a few at a time.
_FLUSH_SECONDS = 0.08
# Room for this many tokens is made ahead, at the cost of kept prefixes.
_MAX_DECODE_ROUNDS = 16
# A checkpoint may lie this far before its boundary: so many tokens, or this share of those before.
_SLACK_TOKENS, _SLACK_SHARE = 256, 1 / 32
# A batch that takes longer than this, plus a second a token, is taken for a hang.
_STALL_SECONDS = 300


@dataclass
class Totals:
    prefilled_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    pauses: int = 0
    busy_seconds: float = 0.0


class Scheduler:
    """`run` owns the runner and its thread; the other public methods are for any thread."""

    def __init__(self, runner: Runner, config: EngineConfig) -> None:
        self.totals = Totals()
        self.prefixes = PrefixCache(runner)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.paused: list[Job] = []  # for want of pages; they keep their places and their samplers
        self.runner = runner
        self._pacer = Pacer(config)
        self._speculator = Speculator(runner, config)
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._has_arrivals = False
        self._device = runner if isinstance(runner, SamplingRunner) else None
        self._config = config
        self._max_scored = max(1, SCORED_LOGITS_BYTES // (4 * runner.vocab_size))
        self._changed = threading.Condition()
        self._stopped = False
        self._stalls_at = math.inf

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() > self._stalls_at

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            if self._stopped:
                raise stopping()
            self.waiting.extend(jobs)
            self._has_arrivals = True
            self._changed.notify()

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Has the runner's thread call it between two passes."""
        future: Future[Result] = Future()
        with self._changed:
            self._calls.append((function, future))
            self._changed.notify()
        return future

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
                self._answer_calls()
                self.step()
        finally:
            self.stop()
            with self._changed:
                for job in (*self.running, *self.paused, *self.waiting):
                    job.finish(stopping())

    def step(self) -> None:
        """Hand over new tokens, admit what there is room for, and run one batch or a few of decoding."""
        for job in list(self.running):
            if job.cancelled:
                self._retire(job)
            else:
                job.flush()
        self._resume_paused()
        self._has_arrivals = False
        while (
            not self.paused and len(self.running) < self._config.concurrency and (new := self._next_waiting())
        ):
            self._admit(new)
        if not self.running:
            return
        decoding, started = [job for job in self.running if job.is_decoding], time.monotonic()
        only_decodes = len(decoding) == len(self.running)
        if 0 < len(decoding) <= self._config.chunk_size and (only_decodes or self._pacer.decode_seconds):
            self._decode(decoding, math.inf if only_decodes else started + self._pacer.decode_seconds)
            self._pacer.decoded(time.monotonic() - started)
        else:
            batch = self._next_batch(self._pacer.chunk_size() if decoding else self._config.chunk_size)
            self._run_batch(batch)
            self._pacer.prefilled(
                sum(batch.values()), time.monotonic() - started, others_decode=bool(decoding)
            )

    def _wait_for_work(self) -> bool:
        if not self.running and not self.paused:
            with self._changed:
                self._changed.wait_for(lambda: self.waiting or self._calls or self._stopped)
        return not self._stopped

    def _answer_calls(self) -> None:
        while self._calls:
            function, future = self._calls.popleft()
            if future.set_running_or_notify_cancel():
                future.set_result(function())

    def _next_waiting(self) -> Job | None:
        """One that does not fit holds up those behind it, or it might never run."""
        with self._changed:
            job = next(
                (job for job in self.waiting if not admission.gains_by_waiting(job, self.running)), None
            )
            if not job or not admission.fits(job, self.running, self.runner):
                return None
            self.waiting.remove(job)
            return job

    def _admit(self, job: Job) -> None:
        job.started_at, task = time.monotonic(), job.task
        try:
            if task.may_reuse:
                held = admission.shared_tokens(job, self.running)
                job.cache, job.reused, shared = self.prefixes.claim(job.tokens, held)
            else:
                job.cache, shared = self.runner.create_cache(), 0
            if self._device and not task.scores_prompt:  # that takes every row of logits to the host anyway
                job.sampler = self._device.create_sampler(task.sampling, task.prompt, task.top_logprobs)
        except BaseException:
            job.finish(stopping())
            raise
        job.computed = job.reused
        if self.runner.sizes.takes_checkpoints:
            last = len(task.prompt) - SNAPSHOT_MARGIN
            places = {*task.boundaries, *[shared] * (shared > job.reused)}
            near = (place for place in places if place >= job.reused - 2 * SNAPSHOT_MARGIN)
            job.boundaries = sorted(max(min(place, last), job.reused) for place in near)
        self.totals.reused_tokens += job.reused
        self.running.append(job)

    def _pause(self, job: Job) -> None:
        self.running.remove(job)
        self.paused.insert(0, job)
        self.totals.pauses += 1
        self.prefixes.keep(job.cache, job.tokens[: job.computed], len(job.task.prompt))

    def _resume_paused(self) -> None:
        for job in [job for job in self.paused if job.cancelled]:
            self._remove(job)
            job.finish()
        while self.paused and admission.fits(job := self.paused[0], self.running, self.runner):
            held = admission.shared_tokens(job, self.running)
            job.cache, job.computed, _ = self.prefixes.claim(job.tokens[: job.computed + 1], held)
            self.running.append(self.paused.pop(0))

    def _next_batch(self, room: int) -> dict[Job, int]:
        """How many tokens each job runs. Least work first: decoding and short prompts never wait long."""
        batch, scored_room = {}, self._max_scored
        for job in sorted(self.running, key=lambda job: job.num_pending):
            self._take_checkpoints(job)
            # A pass leaves a snapshot shortly before its end.
            wanted = job.boundaries[0] + SNAPSHOT_MARGIN - job.computed if job.boundaries else room
            if count := min(job.num_pending, wanted, room, scored_room if job.task.scores_prompt else room):
                batch[job] = count
                room -= count
                scored_room -= count * job.task.scores_prompt
        return batch

    def _take_checkpoints(self, job: Job) -> None:
        """For the boundaries that it has reached, or that are too near to be worth a pass of their own."""
        while job.boundaries:
            boundary = job.boundaries[0]
            earliest = boundary - max(_SLACK_TOKENS, _SLACK_SHARE * boundary)
            lengths = [0, *(each.length for each in self.runner.cache(job.cache).checkpoints)]
            if not any(earliest <= length <= boundary for length in lengths):
                if job.computed < earliest:
                    return
                self.prefixes.checkpoint(job.cache, boundary)
            del job.boundaries[0]

    def _run_batch(self, batch: dict[Job, int]) -> None:
        if not self._make_room(batch):
            return
        steps = [job.step(count) for job, count in batch.items()]
        for job, step in zip(batch, steps, strict=True):
            if self._device and job.matcher and step.sampler != NO_SAMPLER:
                self._device.set_masks(job.sampler, [job.matcher.mask()])
        result = self._attempt(batch, sum(batch.values()), partial(self._forward, steps))
        if result is None:
            return
        (logits, draws), row = result, 0
        for (job, count), step, draw in zip(batch.items(), steps, draws, strict=True):
            self.totals.prefilled_tokens += 0 if job.num_generated else count
            self._add_tokens(job, partial(job.advance, count, logits[row : row + step.num_logits], draw))
            row += step.num_logits
            if job.num_generated and not job.expert_hits:
                self._note_hits(job)
            if job.boundaries and not job.error and job.num_generated:
                job.flush()  # the first token need not wait for the copy
                self._take_checkpoints(job)
        self._retire_finished()

    def _decode(self, jobs: Sequence[Job], deadline: float) -> None:
        if not self._device or self._has_guesses(jobs):
            self._decode_in_turn(jobs, deadline)
        elif all(job.sampler != NO_SAMPLER and not job.matcher for job in jobs):
            self._decode_ahead(self._device, jobs, deadline)
        else:
            started = time.monotonic()
            self._run_batch(dict.fromkeys(jobs, 1))
            self._record_pass(jobs, started)

    def _has_guesses(self, jobs: Sequence[Job]) -> bool:
        return self._speculator.serves(jobs) and self._speculator.has_guesses(jobs[0])

    def _record_pass(self, jobs: Sequence[Job], started: float) -> None:
        if len(jobs) == 1:
            self._speculator.cost.record(0, time.monotonic() - started)

    def _decode_in_turn(self, jobs: Sequence[Job], deadline: float) -> None:
        """Passes that each wait for the last, until a flush is due or the jobs change.

        A forward pass leaves the CPU's caches cold, which makes each line between two passes dear.
        """
        most = _MAX_DECODE_ROUNDS + self._speculator.most * self._speculator.serves(jobs)
        if not self._make_room(dict.fromkeys(jobs, min(most, *(job.num_allowed for job in jobs)))):
            return
        has_vacancy = len(self.running) < self._config.concurrency
        flush_at, last = (
            min(time.monotonic() + _FLUSH_SECONDS, deadline),
            len(jobs[0].tokens) + _MAX_DECODE_ROUNDS,
        )
        while len(jobs[0].tokens) < last:
            if self._has_guesses(jobs):
                self._check_guesses(jobs[0])
            elif self._device:
                break
            else:
                self._decode_on_host(jobs)
            must_stop = (has_vacancy and self._has_arrivals) or time.monotonic() > flush_at
            if must_stop or not all(job.is_generating for job in jobs):
                break
        self._retire_finished()

    def _decode_on_host(self, jobs: Sequence[Job]) -> None:
        steps, started = [Step(job.cache, job.tokens[-1:], 1) for job in jobs], time.monotonic()
        if (logits := self._attempt(jobs, len(jobs), partial(self.runner.forward, steps))) is not None:
            self._record_pass(jobs, started)
            for job, row in zip(jobs, logits, strict=True):
                self._add_tokens(job, partial(job.generate, row))

    def _check_guesses(self, job: Job) -> None:
        drafted, accepted = job.drafted, job.accepted
        if take := self._attempt([job], self._speculator.most, partial(self._speculator.check, job)):
            self._add_tokens(job, take)
        self.totals.drafted_tokens += job.drafted - drafted
        self.totals.accepted_tokens += job.accepted - accepted

    def _add_tokens(self, job: Job, add: Callable[[], None]) -> None:
        before = len(job.tokens)
        try:
            add()
        except (NonFiniteLogitsError, ApiError) as error:
            self._fail_sampling(job, error)
        self.totals.generated_tokens += len(job.tokens) - before

    def _decode_ahead(self, device: SamplingRunner, jobs: Sequence[Job], deadline: float) -> None:
        """Batches of a token a job, until the jobs change. Each is queued before the last one has ended."""
        if not self._make_room(dict.fromkeys(jobs, 1)):
            return
        pending = self._attempt(jobs, len(jobs), partial(device.submit, [job.step(1) for job in jobs]))
        submit_next = partial(device.submit, [Step(job.cache, [LAST_DRAWN], 0, job.sampler) for job in jobs])
        has_vacancy, flush_at = (
            len(self.running) < self._config.concurrency,
            time.monotonic() + _FLUSH_SECONDS,
        )
        growth, longest = {job.cache: 1 for job in jobs}, max(len(job.tokens) for job in jobs)
        while pending:
            following, started = None, time.monotonic()
            must_stop = self._stopped or (has_vacancy and self._has_arrivals) or time.monotonic() > deadline
            goes_on = not must_stop and all(job.num_allowed > 1 and job.is_generating for job in jobs)
            has_room = goes_on and not self._has_guesses(jobs) and self.prefixes.make_room(growth, longest)
            if has_room and not (following := self._attempt(jobs, len(jobs), submit_next)):
                return
            if not (result := self._attempt(jobs, len(jobs), pending.result)):
                return
            self._record_pass(jobs, started)
            for job, draw in zip(jobs, result[1], strict=True):
                self._accept(job, draw)
            if time.monotonic() > flush_at:
                flush_at = time.monotonic() + _FLUSH_SECONDS
                for job in self.running:
                    job.flush()
            pending = following
        self._retire_finished()

    def _accept(self, job: Job, draw: Draw) -> None:
        # The batch that was queued ahead has put its last token in the cache.
        if job.finish_reason or job.error:
            job.computed = len(job.tokens)
        else:
            self._add_tokens(job, partial(job.accept, *draw))

    def _make_room(self, growth: Mapping[Job, int]) -> bool:
        """False if the newest job had to pause for it, which outdates the batch."""
        by_cache = {job.cache: count for job, count in growth.items()}
        if self.prefixes.make_room(by_cache, max(len(job.tokens) for job in growth)):
            return True
        self._pause(self.running[-1])
        return False

    def _forward(self, steps: Sequence[Step]) -> tuple[Floats, Sequence[Draw | None]]:
        if self._device:
            return self._device.submit(steps).result()
        return self.runner.forward(steps), [None] * len(steps)

    def _attempt(self, jobs: Iterable[Job], size: int, run: Callable[[], Result]) -> Result | None:
        """None if the pass failed, and the jobs with it."""
        started = time.monotonic()
        self._stalls_at = started + _STALL_SECONDS + size
        try:
            return run()
        except Exception as error:
            self._recover(jobs, error)
            return None
        finally:
            self._stalls_at = math.inf
            self.totals.busy_seconds += time.monotonic() - started

    def _retire_finished(self) -> None:
        for job in [job for job in self.running if job.finish_reason]:
            self._retire(job)

    def _retire(self, job: Job) -> None:
        self._remove(job)
        self._note_hits(job)
        job.finish()
        self.prefixes.keep(job.cache, job.tokens[: job.computed], len(job.task.prompt))

    def _note_hits(self, job: Job) -> None:
        """A fixed placement counts them too seldom to tell one reply's."""
        if self._config.expert_cache == "on" and (hits := self.runner.expert_hits):
            job.expert_hits.append(hits)

    def _remove(self, job: Job) -> None:
        (self.running if job in self.running else self.paused).remove(job)
        if self._device and job.sampler != NO_SAMPLER:
            self._device.release_sampler(job.sampler)

    def _fail(self, job: Job, cause: Finding | ApiError) -> None:
        if isinstance(cause, Finding):
            cause = ApiError(f"{cause.message} {cause.fix}", status=500, code=cause.id)
        self._remove(job)
        job.finish(cause)
        self.runner.release_cache(job.cache)

    def _fail_sampling(self, job: Job, error: NonFiniteLogitsError | ApiError) -> None:
        if isinstance(error, ApiError):
            self._fail(job, error)
            return
        finding = NON_FINITE_LOGITS.finding()
        log.error("error[%s]: %s", finding.id, finding.message)
        self._fail(job, finding)

    def _recover(self, jobs: Iterable[Job], error: Exception) -> None:
        """Fail a batch, then carry on only if the model still runs: a GPU's errors are often for good."""
        log.error("A forward pass failed.", exc_info=error)
        known = error.findings[0] if isinstance(error, KtctlError) else None
        finding = known or MODEL_FAILED.finding(f"The forward pass failed: {error!r}.")
        for job in jobs:
            if job in self.running:
                self._fail(job, finding)
        try:
            if self.prefixes.make_room({(cache := self.runner.create_cache()): 1}, 1):
                self.runner.forward([Step(cache, [0], 1)])
            self.runner.release_cache(cache)
        except Exception as second:
            raise KtctlError(finding) from second
