"""The search behind `tune`: which placement to measure next, and whether it won."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal, Protocol

from ktctl.deploy.bench import Rates
from ktctl.deploy.settings import Change, differences
from ktctl.findings import Finding, KtctlError
from ktctl.planner import Plan, neighbours
from ktctl.profile.placement import Placement

RUNS = 3  # requests for each launch
MIN_GAIN = 0.03
# Of the 36 pairs of one run from each side, chance alone leaves this few inversions 0.8% of the time
# (the Mann-Whitney U test).
_MAX_INVERSIONS = 3
_PROMPT_TOKENS_PER_REPLY_TOKEN = 8
_EARLY_STOP_GAIN = -1 / 3

Verdict = Literal["kept", "proposed", "slower", "noise", "failed"]


class PlanLauncher(Protocol):
    @property
    def prompt_tokens(self) -> int: ...

    def launch(self, plan: Plan, *, stop_early: Callable[[Rates], bool], verify: bool) -> list[Rates]:
        """Start the plan, measure `RUNS` requests or until `stop_early` says so, and stop it.

        Raises KtctlError if it fails, or does not verify.
        """


@dataclass(frozen=True)
class Measurement:
    """A plan and its latest launch."""

    plan: Plan
    runs: list[Rates]
    seconds: float  # how long that launch took

    @property
    def rates(self) -> Rates:
        return Rates.median_of(self.runs)

    @property
    def seconds_to_beat(self) -> float:
        """A win takes three launches."""
        return 3 * self.seconds


@dataclass(frozen=True)
class Trial:
    changes: list[Change]  # from the baseline that it was measured against
    verdict: Verdict
    rates: Rates | None = None
    gain: float | None = None  # 0.25 is a quarter faster
    cause: Finding | None = None  # why it failed


def cost(rates: Rates) -> float:
    """Seconds for a typical request, for each token of its reply."""
    return _PROMPT_TOKENS_PER_REPLY_TOKEN / rates.prefill_tok_s + 1 / rates.decode_tok_s


def gain(baseline: Sequence[Rates], candidate: Sequence[Rates]) -> float:
    return median(map(cost, baseline)) / median(map(cost, candidate)) - 1


def beats_noise(baselines: Sequence[Sequence[Rates]], candidates: Sequence[Sequence[Rates]]) -> bool:
    """Each side is a list of launches. Launches differ more than runs do, so both levels must agree."""
    least = min(gain(baseline, candidate) for baseline in baselines for candidate in candidates)
    theirs, ours = ([cost(run) for runs in side for run in runs] for side in (baselines, candidates))
    inversions = sum(our >= their for our in ours for their in theirs)
    return least >= MIN_GAIN and inversions <= _MAX_INVERSIONS


def placement_changes(before: Plan, after: Plan) -> list[Change]:
    return differences(before.placement.settings(), after.placement.settings())


class HillClimb:
    """Two hill climbs: `kept` among the placements that honour the pins, `proposed` among the rest."""

    def __init__(
        self, start: Plan, launcher: PlanLauncher, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._launcher = launcher
        self._clock = clock
        self._start = start.placement.settings()
        self._pins = list(start.inputs.profile.placement.pins)
        self.start = self.kept = self._launch(start)
        self.proposed: Measurement | None = None
        self._tried = {self._as_measured(start.placement)}

    def candidates(self) -> list[Plan]:
        """What is left to try, the fastest by prediction first."""
        found = [plan for plan in neighbours(self.kept.plan) if not self._breaks_pins(plan)]
        found += filter(self._breaks_pins, neighbours((self.proposed or self.kept).plan))
        untried = (plan for plan in found if self._as_measured(plan.placement) not in self._tried)
        return sorted(untried, key=lambda plan: plan.candidate.seconds)

    def next_candidate(self, deadline: float) -> Plan | None:
        """None once there is none, or no time for it to win."""
        plan = next(iter(self.candidates()), None)
        return plan if plan and self._clock() + self.baseline_of(plan).seconds_to_beat <= deadline else None

    def baseline_of(self, plan: Plan) -> Measurement:
        return self.proposed if self.proposed and self._breaks_pins(plan) else self.kept

    def measure(self, plan: Plan) -> Trial:
        """Launch the plan, and if it looks faster, its baseline and the plan again."""
        self._tried.add(self._as_measured(plan.placement))
        baseline = self.baseline_of(plan)
        changes = placement_changes(baseline.plan, plan)
        try:
            first = self._launch(plan, stop_early=lambda run: gain(baseline.runs, [run]) < _EARLY_STOP_GAIN)
            if (lead := gain(baseline.runs, first.runs)) < MIN_GAIN:
                return Trial(changes, "noise" if lead > -MIN_GAIN else "slower", first.rates, lead)
            self._record(again := self._launch(baseline.plan))
            if (lead := gain(again.runs, first.runs)) < MIN_GAIN:
                return Trial(changes, "noise", first.rates, lead)
            second = self._launch(plan, verify=True)
        except KtctlError as error:
            return Trial(changes, "failed", cause=error.findings[0])
        verdict: Verdict = "noise"
        if beats_noise([baseline.runs, again.runs], [first.runs, second.runs]):
            self._record(replace(second, seconds=first.seconds))  # as a baseline it is not verified again
            verdict = "proposed" if self._breaks_pins(plan) else "kept"
        runs = first.runs + second.runs
        return Trial(changes, verdict, Rates.median_of(runs), gain(baseline.runs + again.runs, runs))

    def _launch(
        self, plan: Plan, *, stop_early: Callable[[Rates], bool] = lambda _: False, verify: bool = False
    ) -> Measurement:
        started = self._clock()
        runs = self._launcher.launch(plan, stop_early=stop_early, verify=verify)
        return Measurement(plan, runs, self._clock() - started)

    def _record(self, measurement: Measurement) -> None:
        if self._breaks_pins(measurement.plan):
            self.proposed = measurement
            return
        self.kept = measurement
        if self.proposed and gain(measurement.runs, self.proposed.runs) < MIN_GAIN:
            self.proposed = None

    def _breaks_pins(self, plan: Plan) -> bool:
        settings = plan.placement.settings()
        return any(settings[key] != self._start[key] for key in self._pins)

    def _as_measured(self, placement: Placement) -> Placement:
        """Placements that would treat the measured request alike count as one."""
        prompt = self._launcher.prompt_tokens
        chunk = min(placement.chunk_size, prompt)
        streams = 0 < placement.gpu_prefill_threshold <= chunk
        draft = placement.draft if placement.draft == "mtp" else None  # the request gets no n-gram drafts
        return replace(placement, draft=draft, chunk_size=chunk, gpu_prefill_threshold=int(streams))
