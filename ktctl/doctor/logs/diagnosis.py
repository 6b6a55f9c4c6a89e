"""From a log to findings, the root cause first."""

import re
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, BinaryIO

from ktctl.doctor.logs import clues
from ktctl.doctor.logs.advice import advise
from ktctl.doctor.logs.launches import judge_launch
from ktctl.doctor.logs.reading import read_blocks
from ktctl.doctor.logs.scanner import Sample, Scan, Scanner, Sighting
from ktctl.doctor.outcome import urgency
from ktctl.doctor.redaction import hide_secrets
from ktctl.doctor.rulebook import find_rule
from ktctl.doctor.signatures import SIGNATURES
from ktctl.doctor.signatures.base import Role, Signature
from ktctl.findings import Finding, Kind, Rule, Severity, has_errors
from ktctl.machine import Machine

UNRECOGNISED = Rule(
    "unrecognised-failure",
    Kind.UNKNOWN,
    "The log shows a failure that ktctl does not know. These are its likeliest lines.",
    "Start from the lines shown. `ktctl doctor --report` writes a file to attach to a bug report.",
)
NOTHING_FOUND = Rule(
    "no-failure-found",
    Kind.UNKNOWN,
    "The log shows no failure that ktctl knows, and no server becoming ready.",
    "If something did fail, capture standard error too (2>&1), and look for an OOM kill in `journalctl -k`.",
    Severity.NOTE,
)
STARTED = Rule(
    "server-started",
    Kind.HEALTHY,
    "The server became ready, and no failure follows.",
    "Nothing to fix. `ktctl verify` checks that a running server's answers are right.",
    Severity.NOTE,
)

_EVIDENCE_LINES = 3
_LIKELIEST_LINES = 5
_SHELL_SIGNAL_BASE = 128
_ENDING = "The process ended with "


@dataclass(frozen=True)
class _Suspicion:
    role: Role
    finding: Finding
    first_offset: int
    last_offset: int


def diagnose_log(
    log: Path | BinaryIO,
    exit_status: int | None = None,
    settings: Mapping[str, Any] | None = None,
    machine: Machine | None = None,
) -> list[Finding]:
    """Explain a log. With a non-zero `exit_status` the result holds at least one error.

    `exit_status` is as `subprocess` gives it (-9) or as a shell does (137). `settings` holds what the
    process ran with, by the profile's dotted keys, so that a finding can propose a changed value.
    `machine` is where it ran, if that is known.
    """
    if isinstance(log, Path):
        with log.open("rb") as stream:
            return diagnose_log(stream, exit_status, settings, machine)
    scan = _scanner().scan(chain(read_blocks(log), _ending(exit_status)))
    launched_with, broken_rules = judge_launch(scan, machine)
    facts = {**clues.stated_facts(scan), **launched_with, **(settings or {})}
    suspicions = [*_own_reports(scan), *_recognised(scan, facts)]
    findings = _weigh(scan, suspicions, broken_rules)
    return [_without_secrets(finding) for finding in findings]


@cache
def _scanner() -> Scanner:
    known = [pattern for signature in SIGNATURES for pattern in signature.patterns]
    conditions = [pattern for each in SIGNATURES for pattern in (each.given, each.unless) if pattern]
    conditional = {pattern for each in SIGNATURES if each.given or each.unless for pattern in each.patterns}
    rivals = dict.fromkeys([clues.OWN_REPORT, *known, clues.EXCEPTION, clues.COMPLAINT])
    return Scanner(list(rivals), list(dict.fromkeys([*conditions, *clues.CLUES])), conditional)


def _ending(exit_status: int | None) -> Iterator[bytes]:
    """The way a process ended, as one more line of its log."""
    if exit_status:
        how = f"exit status {exit_status}"
        with suppress(ValueError):
            how = signal.Signals(-exit_status if exit_status < 0 else exit_status - _SHELL_SIGNAL_BASE).name
        yield f"\n{_ENDING}{how}.\n".encode()


def _own_reports(scan: Scan) -> Iterator[_Suspicion]:
    """ktctl and its engine print whole findings."""
    for sample in scan.samples(clues.OWN_REPORT):
        if rule := find_rule(sample.values["id"]):
            following = [line.strip().removeprefix("= ") for line in sample.onward.splitlines()[1:]]
            details = list(takewhile(lambda line: line.startswith(("|", "fix: ")), following))
            finding = rule.finding(
                sample.values.get("message"),
                fix=next((line.removeprefix("fix: ") for line in details if line.startswith("fix: ")), None),
                severity=Severity(sample.values["severity"]),
                evidence=[line[2:] for line in details if line.startswith("| ")] or [sample.excerpt],
            )
            role = Role.CAUSE if finding.severity is Severity.ERROR else Role.HARMLESS
            yield _Suspicion(role, finding, sample.offset, sample.offset)


def _recognised(scan: Scan, facts: Mapping[str, Any]) -> Iterator[_Suspicion]:
    for signature in SIGNATURES:
        seen = [scan.sightings[pattern] for pattern in signature.patterns if pattern in scan.sightings]
        applies = signature.given in (None, *scan.sightings) and signature.unless not in scan.sightings
        if seen and applies:
            samples = sorted((each for one in seen for each in one.samples), key=lambda each: each.offset)
            values = {name: value for sample in reversed(samples) for name, value in sample.values.items()}
            finding = advise(_finding(signature, samples, values), {**facts, **values})
            yield _Suspicion(
                signature.role,
                replace(finding, message=finding.message + _where(samples[0], seen)),
                samples[0].offset,
                max(sighting.last_offset for sighting in seen),
            )


def _finding(signature: Signature, samples: list[Sample], values: Mapping[str, str]) -> Finding:
    def filled(template: str | None) -> str | None:
        with suppress(KeyError):
            return template and template.format_map(values)
        return None

    return signature.rule.finding(
        filled(signature.message),
        fix=filled(signature.fix),
        severity=None if signature.role is Role.HARMLESS else Severity.ERROR,
        evidence=_distinct(sample.excerpt for sample in samples)[:_EVIDENCE_LINES],
    )


def _distinct(lines: Iterable[str]) -> list[str]:
    """Lines that differ only in their numbers, such as times and ranks, are repeats."""
    by_shape: dict[str, str] = {}
    for line in lines:
        by_shape.setdefault(re.sub(r"\d+", "0", line), line)
    return list(by_shape.values())


def _where(first: Sample, seen: list[Sighting]) -> str:
    if first.excerpt.startswith(_ENDING):
        return ""
    most = max(seen, key=lambda sighting: sighting.count)
    repeats = f", {'' if most.counted_all else 'over '}{most.count} times" if most.count > 1 else ""
    return f" (line {first.line_number}{repeats})"


def _weigh(scan: Scan, suspicions: list[_Suspicion], broken_rules: list[Finding]) -> list[Finding]:
    ready, died = scan.sightings.get(clues.READY), clues.DEATH in scan.sightings
    suspicions.sort(key=lambda suspicion: (suspicion.role, suspicion.first_offset))
    by_role: dict[Role, list[Finding]] = {role: [] for role in Role}
    for suspicion in suspicions:
        # The server came up in spite of it, or for a suspect, never went down.
        survived = (
            ready
            and not died
            and (suspicion.last_offset < ready.last_offset or suspicion.role is Role.SUSPECT)
        )
        by_role[suspicion.role].append(_at_most_warning(suspicion.finding) if survived else suspicion.finding)
    causes, symptoms, suspects, vague, harmless = by_role.values()

    leading = causes if has_errors(causes) else [*symptoms[:1], *causes]
    if not has_errors(leading):
        raised = clues.EXCEPTION in scan.sightings and (died or not ready)
        failed = died or raised or has_errors(vague)
        blamed = broken_rules if failed or not (ready or suspicions) else []
        if has_errors(blamed) or not raised:
            leading += [*blamed, *suspects]
        if not has_errors(leading):
            leading += vague[:1] or ([_unrecognised(scan)] if failed else [])
    findings = _once_each([*leading, *map(_at_most_warning, [*suspects, *broken_rules]), *harmless])
    if all(finding.severity is Severity.NOTE for finding in findings):
        findings += _verdict(scan, ready, is_explained=bool(findings))
    return sorted(findings, key=urgency)


def _at_most_warning(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.WARNING) if finding.severity is Severity.ERROR else finding


def _once_each(findings: Iterable[Finding]) -> list[Finding]:
    by_id: dict[str, Finding] = {}
    for finding in findings:
        by_id.setdefault(finding.id, finding)
    return list(by_id.values())


def _unrecognised(scan: Scan) -> Finding:
    return UNRECOGNISED.finding(evidence=_likeliest_lines(scan))


def _likeliest_lines(scan: Scan) -> list[str]:
    exceptions = [*scan.samples(clues.EXCEPTION), *scan.samples(clues.OWN_REPORT)]
    alarming = [sample.excerpt for sample in exceptions or scan.samples(clues.COMPLAINT)]
    last = scan.last_lines[-2 if alarming else -_LIKELIEST_LINES :]
    return _distinct([*_distinct(alarming)[:_LIKELIEST_LINES], *last])


def _verdict(scan: Scan, ready: Sighting | None, is_explained: bool) -> list[Finding]:
    if ready:
        return [STARTED.finding(evidence=[ready.first.excerpt])]
    if is_explained:
        return []
    severity = Severity.WARNING if clues.COMPLAINT in scan.sightings else None
    return [NOTHING_FOUND.finding(severity=severity, evidence=_likeliest_lines(scan))]


def _without_secrets(finding: Finding) -> Finding:
    evidence = tuple(map(hide_secrets, finding.evidence))
    return replace(finding, message=hide_secrets(finding.message), evidence=evidence)
