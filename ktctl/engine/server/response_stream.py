"""One request's jobs, as a stream of events on the event loop's thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ktctl.api.errors import ApiError
from ktctl.api.events import Event, TokenUsage
from ktctl.engine.job import Job, OutputToken
from ktctl.engine.server.inputs import PreparedRequest
from ktctl.engine.text.tokenizer import Tokenizer


class _Update(NamedTuple):
    choice: int
    tokens: list[OutputToken]
    finish_reason: str | None


class ResponseStream:
    def __init__(self, prepared: PreparedRequest, tokenizer: Tokenizer) -> None:
        self.jobs = [
            Job(each.task, tokenizer, partial(self._deliver, each.choice)) for each in prepared.choices
        ]
        self._request = prepared.request
        self._choices = prepared.choices
        self._loop = asyncio.get_running_loop()
        self._updates: asyncio.Queue[_Update | ApiError] = asyncio.Queue()
        self._unsent: list[list[OutputToken]] = [[] for _ in self.jobs]

    async def __aiter__(self) -> AsyncIterator[Event]:
        unfinished = len(self.jobs)
        while unfinished:
            update = await self._updates.get()
            if isinstance(update, ApiError):
                raise update
            output = self._choices[update.choice]
            # Clients count a stream's events as tokens.
            for tokens in zip(update.tokens) if self._request.stream else [update.tokens]:
                yield output.feed(tokens)
            if update.finish_reason:
                unfinished -= 1
                stop_string = self.jobs[update.choice].stop_string
                yield replace(output.finish(update.finish_reason), stop_string=stop_string)
        yield self.usage()

    def abort(self, error: ApiError) -> None:
        self._updates.put_nowait(error)

    def usage(self) -> TokenUsage:
        prompts = self.jobs[:: self._request.n]
        return TokenUsage(
            prompt_tokens=sum(len(job.task.prompt) for job in prompts),
            cached_tokens=sum(job.reused for job in prompts),
            completion_tokens=sum(job.num_generated for job in self.jobs),
            timings=timings(self.jobs[0]),
        )

    def _deliver(self, choice: int, job: Job, tokens: list[OutputToken], done: bool) -> None:
        """Runs on the scheduler's thread, and wakes this one only if there is something to send."""
        self._unsent[choice] += tokens
        if (done or self._request.stream) and not job.cancelled:
            update = job.error or _Update(choice, self._unsent[choice], job.finish_reason if done else None)
            self._unsent[choice] = []
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._updates.put_nowait, update)


def timings(job: Job) -> dict[str, float]:
    """Under llama.cpp's names. The first token comes with the prompt, so the decode rate leaves it out."""
    prefilled, decoded = len(job.task.prompt) - job.reused, max(job.num_generated - 1, 0)
    prefill_seconds, decode_seconds = job.prefilled_at - job.started_at, job.finished_at - job.prefilled_at
    hits, lookups = (
        (last - first for first, last in zip(*job.expert_hits, strict=True))
        if job.expert_hits[1:]
        else (0, 0)
    )
    return ({"expert_hit_rate": hits / lookups} if lookups else {}) | {
        "cache_n": job.reused,
        "draft_n": job.drafted,
        "draft_n_accepted": job.accepted,
        "prompt_n": prefilled,
        "prompt_ms": prefill_seconds * 1000,
        "prompt_per_second": prefilled / prefill_seconds if prefill_seconds > 0 else 0.0,
        "predicted_n": job.num_generated,
        "predicted_ms": decode_seconds * 1000,
        "predicted_per_second": decoded / decode_seconds if decode_seconds > 0 else 0.0,
    }
