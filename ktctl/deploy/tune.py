"""Measuring the neighbours of a profile's plan, and keeping what wins in its lock file."""

import time
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from ktctl.deploy import lifecycle
from ktctl.deploy.bench import as_json
from ktctl.deploy.hill_climb import HillClimb, Trial, placement_changes
from ktctl.deploy.launch import require_free_port
from ktctl.deploy.rules import DECLINED, OUT_OF_TIME, PIN_IS_SLOWER, require_generation
from ktctl.deploy.server import read_api_keys
from ktctl.deploy.settings import Change
from ktctl.deploy.state import Deployment
from ktctl.deploy.stopping import clear
from ktctl.deploy.trials import TrialLauncher
from ktctl.findings import Finding, KtctlError, Severity
from ktctl.planner import Plan
from ktctl.profile import Profile
from ktctl.progress import Progress
from ktctl.units import format_duration

_VERDICTS = {
    "kept": "kept",
    "proposed": "proposed, as the profile pins it",
    "slower": "slower",
    "noise": "within the noise",
}


@dataclass(frozen=True)
class Tuning:
    search: HillClimb
    trials: list[Trial]
    reply_tokens: int
    findings: list[Finding]

    @property
    def changes(self) -> list[Change]:
        return placement_changes(self.search.start.plan, self.search.kept.plan)

    def measurements(self) -> dict[str, Any]:
        """What the lock file keeps."""
        return {
            "changes": [asdict(change) for change in self.changes],
            "reply_tokens": self.reply_tokens,
            "before": as_json(self.search.start.rates),
            "after": as_json(self.search.kept.rates),
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": True,
            "placement": self.search.kept.plan.placement.settings(),
            **self.measurements(),
            "trials": [
                as_json(trial) | {"cause": trial.cause and trial.cause.to_json()} for trial in self.trials
            ],
            "findings": [finding.to_json() for finding in self.findings],
        }


def tune(profile: Profile, seconds: float, progress: Progress, options: lifecycle.UpOptions) -> Tuning:
    """`seconds` start once the weights are ready. A running server is stopped, then started again."""
    read_api_keys(profile.server.api_key_env, profile.server.api_keys_file)
    deployment = Deployment(profile.name)
    with deployment.locked(progress):
        planned = lifecycle.accepted_plan(profile, progress, options)
        require_generation(profile.name, planned.plan.inputs.model.task)
        require_free_port(profile.server.host, profile.server.port, planned.running)
        question = f"Stop {profile.name} for about {format_duration(seconds)} to tune it?"
        if planned.running and not progress.confirm(question):
            raise KtctlError(DECLINED.finding(f"{profile.name} was left running, and was not tuned."))
        tuner = _Tuner(profile, lifecycle.prepare(planned.plan, progress), progress)
        try:
            clear(deployment, progress)
            return tuner.run(seconds)
        finally:
            if planned.running:
                progress.note(f"Starting {profile.name} again.")
                lifecycle.start(tuner.best, progress, detached=True)


class _Tuner:
    def __init__(self, profile: Profile, plan: Plan, progress: Progress) -> None:
        self.best = plan
        self._profile = profile
        self._progress = progress

    def run(self, seconds: float) -> Tuning:
        deadline = time.monotonic() + seconds
        launcher = TrialLauncher(self.best, seconds)
        with self._progress.stage("Measure the plan") as launcher.stage:
            search = HillClimb(self.best, launcher)
            launcher.stage.detail(str(search.start.rates))
        tuning = Tuning(search, [], launcher.reply_tokens, [])
        while plan := search.next_candidate(deadline):
            changes = ", ".join(map(str, placement_changes(search.baseline_of(plan).plan, plan)))
            with self._progress.stage(f"Try {changes}") as launcher.stage:
                tuning.trials.append(trial := search.measure(plan))
                launcher.stage.detail(_describe(trial))
            if trial.verdict == "kept":
                self._keep(tuning)
        tuning.findings.extend(_advice(search))
        return tuning

    def _keep(self, tuning: Tuning) -> None:
        """At once, so that an interrupted run loses no gain."""
        self.best = tuning.search.kept.plan
        record = {"at": datetime.now(UTC).isoformat(timespec="seconds"), **tuning.measurements()}
        if warnings := lifecycle.record_lock(self.best, self._profile, record):
            found = {f"placement.{change.key}": change.after for change in tuning.changes}
            raise KtctlError(*(replace(each, severity=Severity.ERROR, changes=found) for each in warnings))


def _describe(trial: Trial) -> str:
    if trial.cause:
        return f"failed. {trial.cause.message}"
    return f"{trial.gain:+.0%}, {_VERDICTS[trial.verdict]}"


def _advice(search: HillClimb) -> list[Finding]:
    findings = []
    if search.proposed:
        changes = placement_changes(search.kept.plan, search.proposed.plan)
        findings.append(
            PIN_IS_SLOWER.finding(
                evidence=[f"as pinned: {search.kept.rates}", f"proposed:  {search.proposed.rates}"],
                changes={f"placement.{change.key}": change.after for change in changes},
            )
        )
    if left := len(search.candidates()):
        needed = format_duration(search.kept.seconds_to_beat)
        findings.append(OUT_OF_TIME.finding(f"Time ran out with {left} left to try, at up to {needed} each."))
    return findings
