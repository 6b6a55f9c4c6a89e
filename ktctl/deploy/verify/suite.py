"""Which checks run at each depth, and the report that they add up to."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import Any, Literal

from ktctl.deploy.verify import rules
from ktctl.deploy.verify.checks import Checks
from ktctl.deploy.verify.encoders import EncoderChecks
from ktctl.deploy.verify.prober import NotApplicableError, Prober, VerifyTarget
from ktctl.findings import Finding, KtctlError, has_errors
from ktctl.progress import Progress, Stage


class Depth(IntEnum):
    ANSWER = 0  # `up` of a server that is running already
    QUICK = 1  # every launch
    LONG = 2  # a launch with GPU prefill
    THOROUGH = 3  # `verify`
    FULL = 4  # `verify --full`


@dataclass(frozen=True)
class _Check:
    id: str
    title: str
    depth: Depth
    run: Callable[[Any, Stage], str]
    applies: Callable[[VerifyTarget], bool] = lambda _: True


_CHECKS = (
    _Check("finite-logprobs", "Finite log probabilities", Depth.QUICK, Checks.finite_logprobs),
    _Check("repeatable", "Repeatable", Depth.QUICK, Checks.repeatable),
    _Check("chat", "Chat request", Depth.QUICK, Checks.one_message),
    _Check("known-answer", "Known answers", Depth.ANSWER, Checks.known_answer),
    _Check("reference", "As at the first launch", Depth.QUICK, Checks.reference),
    _Check("repeatable-long", "Repeatable on a long prompt", Depth.LONG, Checks.repeatable_when_long),
    _Check("cached-replay", "Cached replay", Depth.LONG, Checks.cached_replay),
    _Check("shorter-after-longer", "Shorter after longer", Depth.LONG, Checks.shorter_after_longer),
    _Check("known-answer-long", "Known answer on a long prompt", Depth.LONG, Checks.known_answer_when_long),
    _Check("expert-cache", "Expert cache", Depth.THOROUGH, Checks.expert_cache, attrgetter("caches_experts")),
    _Check("conversation", "Conversation", Depth.THOROUGH, Checks.conversation),
    _Check("tool-call", "Tool call", Depth.THOROUGH, Checks.tool_call),
    _Check("schema", "JSON schema", Depth.THOROUGH, Checks.schema),
    _Check("weights", "Stored weights", Depth.THOROUGH, Checks.weights),
    _Check("full-context", "Full context", Depth.FULL, Checks.full_context),
)
_ENCODER_CHECKS = (
    _Check("repeatable", "Repeatable", Depth.QUICK, EncoderChecks.repeatable),
    _Check("known-answer", "Known answers", Depth.ANSWER, EncoderChecks.known_answer),
    _Check("full-context", "Full context", Depth.FULL, EncoderChecks.full_context),
)


@dataclass(frozen=True)
class CheckOutcome:
    id: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float


@dataclass
class Report:
    checks: list[CheckOutcome] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not has_errors(self.findings)

    def summary(self) -> str:
        """What the quick checks showed, in a few words."""
        passed = {outcome.id: outcome.detail for outcome in self.checks if outcome.status == "passed"}
        answers = passed.get("known-answer")
        parts = [answers and f"known answers ({answers})", "repeatable" if "repeatable" in passed else None]
        return "; ".join(filter(None, parts)) or "it answers"

    def to_json(self) -> dict[str, Any]:
        checks = [asdict(outcome) for outcome in self.checks]
        return {"ok": self.ok, "checks": checks, "findings": [each.to_json() for each in self.findings]}


def verify(target: VerifyTarget, depth: Depth, progress: Progress, runs: int | None = None) -> Report:
    """Stops at the first failure, since every later check would report its consequences."""
    prober = Prober(target)
    generates = target.task == "generate"
    checks = Checks(prober, runs, at_launch=depth < Depth.THOROUGH) if generates else EncoderChecks(target)
    report = Report()
    for check in _CHECKS if generates else _ENCODER_CHECKS:
        if check.depth <= depth and report.ok and check.applies(target):
            _run(check, checks, report, progress)
    if prober.cache_interfered:
        report.findings.append(rules.CACHE_NOT_BYPASSED.finding())
    return report


def _run(check: _Check, checks: Checks | EncoderChecks, report: Report, progress: Progress) -> None:
    started = time.monotonic()
    status: Literal["passed", "failed", "skipped"]
    try:
        with progress.stage(check.title) as stage:
            try:
                status, detail = "passed", check.run(checks, stage)
            except NotApplicableError as reason:
                status, detail = "skipped", str(reason)
                report.findings += [each for each in reason.warnings if each not in report.findings]
            stage.detail(detail if status == "passed" else f"skipped, as {detail}")
    except KtctlError as error:
        status, detail = "failed", str(error)
        report.findings[:0] = error.findings
    report.checks.append(CheckOutcome(check.id, status, detail, round(time.monotonic() - started, 3)))
