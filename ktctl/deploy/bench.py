"""Measuring a server's speed through its API, the same way on every backend."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from ktctl.deploy.client import Client
from ktctl.deploy.planning import plan_profile
from ktctl.deploy.reply import Reply
from ktctl.deploy.rules import BEYOND_CONTEXT, SLOWER_THAN_PLANNED, UNMEASURABLE, require_generation
from ktctl.deploy.server import ServerHandle
from ktctl.deploy.verify.prober import VerifyTarget
from ktctl.deploy.verify.prompts import filler
from ktctl.findings import BadInputError, Finding, KtctlError
from ktctl.planner.speed import Timing
from ktctl.progress import Progress

DEFAULT_PROMPT_TOKENS = (128, 512, 2048)
_CALIBRATION_CHARACTERS = 800
# Text is sized by an estimate, so a prompt may come out this much longer than was asked.
_OVERSHOOT = 1.05
# Greedy decoding would fall into a loop, which flatters an expert cache and drafts.
_SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_p": 0.95}


@dataclass(frozen=True)
class Rates:
    """Prefill is the prompt over the time to the first token; decode is the tokens after that one."""

    prompt_tokens: int
    first_token_s: float
    prefill_tok_s: float
    decode_tok_s: float
    expert_hit_rate: float | None = None
    draft_acceptance: float | None = None

    def __str__(self) -> str:
        return f"prefill {self.prefill_tok_s:.0f} tok/s, decode {self.decode_tok_s:.1f} tok/s"

    @classmethod
    def median_of(cls, runs: Sequence["Rates"]) -> "Rates":
        return cls(
            round(median(run.prompt_tokens for run in runs)),
            median(run.first_token_s for run in runs),
            median(run.prefill_tok_s for run in runs),
            median(run.decode_tok_s for run in runs),
            _median_of_known(run.expert_hit_rate for run in runs),
            _median_of_known(run.draft_acceptance for run in runs),
        )


def as_json(record: Any) -> dict[str, Any]:
    """Programs may take all of `Rates` for numbers, so what the server did not give is left out."""
    optional = ("expert_hit_rate", None), ("draft_acceptance", None)
    return asdict(record, dict_factory=lambda items: dict(item for item in items if item not in optional))


def _median_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


class Meter:
    """Making one sends a first request, which warms the server up and sizes its tokens."""

    def __init__(self, client: Client, context: int, uncached_fields: Mapping[str, Any]) -> None:
        self._client = client
        self._uncached_fields = uncached_fields
        # Even a tokenizer of single bytes leaves room for the reply.
        text = filler(min(_CALIBRATION_CHARACTERS, context // 2))
        self._characters_per_token = len(text) / self._ask(text, 4).prompt_tokens

    @classmethod
    def of(cls, server: ServerHandle) -> "Meter":
        return cls(server.client(), server.run.settings["context"], server.run.endpoint.uncached_fields)

    def measure(self, prompt_tokens: int, reply_tokens: int) -> Rates:
        size = round(prompt_tokens * self._characters_per_token)
        # A new first word defeats any backend's prefix cache, without emptying it for other clients.
        text = f"{secrets.token_hex(3)} {filler(2 * size)}"[:size]
        reply = self._ask(text, reply_tokens)
        self._characters_per_token = len(text) / reply.prompt_tokens
        if reply.decode_tok_s is None:
            raise KtctlError(UNMEASURABLE.finding(f"The reply had {reply.completion_tokens} tokens."))
        prefill = (reply.prompt_tokens - reply.cached_tokens) / reply.first_token_seconds
        return Rates(
            reply.prompt_tokens,
            reply.first_token_seconds,
            prefill,
            reply.decode_tok_s,
            reply.expert_hit_rate,
            reply.draft_acceptance,
        )

    def _ask(self, text: str, reply_tokens: int) -> Reply:
        reply = self._client.complete(
            text, max_tokens=reply_tokens, ignore_eos=True, **_SAMPLING, **self._uncached_fields
        )
        if not reply.prompt_tokens:
            raise KtctlError(UNMEASURABLE.finding("The server did not say how many tokens the prompt had."))
        return reply


@dataclass(frozen=True)
class Row:
    measured: Rates  # the median of `runs`
    predicted: Rates | None  # of a server that ktctl planned
    runs: list[Rates]


@dataclass(frozen=True)
class Benchmark:
    name: str
    backend: str | None
    reply_tokens: int
    rows: list[Row]
    findings: list[Finding]

    def to_json(self) -> dict[str, Any]:
        return {"ok": True, **as_json(self), "findings": [finding.to_json() for finding in self.findings]}


def longest_prompt(context: int, reply_tokens: int) -> int:
    return int((context - reply_tokens) / _OVERSHOOT)


def bench(
    server: ServerHandle, progress: Progress, prompt_tokens: Sequence[int], reply_tokens: int, runs: int
) -> Benchmark:
    rows = bench_target(server.name, server.target(), progress, prompt_tokens, reply_tokens, runs).rows
    timing = _timing(server)
    predicted = [_predict(server, timing, row.measured.prompt_tokens, reply_tokens) for row in rows]
    rows = [replace(row, predicted=rates) for row, rates in zip(rows, predicted, strict=True)]
    findings = _slower_than_planned(rows, server.run.predicted)
    return Benchmark(server.name, server.run.settings["backend"], reply_tokens, rows, findings)


def bench_target(
    name: str,
    target: VerifyTarget,
    progress: Progress,
    prompt_tokens: Sequence[int],
    reply_tokens: int,
    runs: int,
) -> Benchmark:
    """With no `prompt_tokens`, takes the usual lengths as far as the context allows."""
    require_generation(name, target.task)
    lengths = _lengths(prompt_tokens, target.context, reply_tokens)
    measured: dict[int, list[Rates]] = {length: [] for length in lengths}
    with progress.stage("Measure", total=runs * len(lengths), unit="steps") as stage:
        meter = Meter(target.client, target.context, target.uncached_options)
        # In rounds, so that a busy moment spoils one run of each length and not every run of one.
        for length in lengths * runs:
            stage.detail(f"a prompt of {length} tokens")
            measured[length].append(meter.measure(length, reply_tokens))
            stage.advance()
        stage.detail(f"{runs * len(lengths)} timed")
    rows = [Row(Rates.median_of(rates), None, rates) for rates in measured.values()]
    return Benchmark(name, None, reply_tokens, rows, [])


def _lengths(asked: Sequence[int], context: int, reply_tokens: int) -> list[int]:
    longest = longest_prompt(context, reply_tokens)
    if max(asked, default=1) > longest:
        message = (
            f"A context of {context} holds a reply of {reply_tokens} tokens "
            f"after a prompt of {max(longest, 0)} at most."
        )
        raise BadInputError(BEYOND_CONTEXT.finding(message))
    return sorted(set(asked) or {min(length, longest) for length in DEFAULT_PROMPT_TOKENS})


def _timing(server: ServerHandle) -> Timing | None:
    """The speed model, if the profile still plans to what is running."""
    with suppress(KtctlError):
        if server.run.profile:
            planned = plan_profile(Path(server.run.profile))
            return planned.plan.timing if planned.running and not planned.changes else None
    return None


def _predict(server: ServerHandle, timing: Timing | None, prompt_tokens: int, reply_tokens: int) -> Rates:
    """Without a speed model, every length gets the two rates that were recorded at the launch."""
    if timing:
        first_token_s = timing.prefill_seconds(prompt_tokens)
        decode_tok_s = 1 / timing.decode_seconds(prompt_tokens + reply_tokens // 2)
    else:
        first_token_s = prompt_tokens / server.run.predicted["prefill_tok_s"]
        decode_tok_s = server.run.predicted["decode_tok_s"]
    return Rates(prompt_tokens, first_token_s, prompt_tokens / first_token_s, decode_tok_s)


def _slower_than_planned(rows: Sequence[Row], speed: Mapping[str, Any]) -> list[Finding]:
    findings = []
    for phase in ("prefill", "decode"):
        key = f"{phase}_tok_s"
        share = max(getattr(row.measured, key) / getattr(row.predicted, key) for row in rows if row.predicted)
        if share < speed[f"{phase}_range"][0] / speed[key]:
            message = f"At best, {phase} ran at {share:.0%} of the predicted speed."
            findings.append(SLOWER_THAN_PLANNED.finding(message))
    return findings
