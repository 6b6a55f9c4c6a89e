"""Valid plans one step from a given one, for `tune` to measure."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ktctl.planner.candidate import Candidate
from ktctl.planner.checks import in_order
from ktctl.planner.plan import Plan
from ktctl.planner.search import Search, searches
from ktctl.profile.placement import KEYS

_THREAD_SHARES = (1, 0.75, 0.5)


def neighbours(plan: Plan) -> list[Plan]:
    """The fastest by prediction first. Only the keys that are `tuned` change, pinned or not."""
    start = plan.candidate
    candidates = {candidate.placement: candidate for candidate in _steps(start)}
    conversion = plan.launch.conversion
    plans = []
    for candidate in sorted(candidates.values(), key=lambda candidate: candidate.seconds):
        if candidate.ok and candidate.placement != start.placement:
            before, after = start.placement.settings(), candidate.placement.settings()
            reasons = {key: "Tried by `ktctl tune`." for key in after if after[key] != before[key]}
            findings = in_order(candidate.findings, candidate.subproblem.allowed)
            other = replace(plan, candidate=candidate, reasons={**plan.reasons, **reasons}, findings=findings)
            if other.launch.conversion == conversion:
                plans.append(other)
    return plans


def _steps(start: Candidate) -> Iterator[Candidate]:
    """Each key changed alone, then with GPU experts placed anew, and the planner's choice in each mode."""
    placement = start.placement
    kept = {name: getattr(placement, name) for name, key in KEYS.items() if not key.tuned}
    subproblem = replace(start.subproblem, pins={**kept, "on_gpu": placement.on_gpu})
    modes = searches(subproblem, start.method, placement.context)
    yield from (mode.refine(mode.find_feasible()) for mode in modes)
    search = next((mode for mode in modes if _is_mode_of(mode, start)), modes[0])
    for changes in _changes(start):
        yield Candidate(subproblem, start.method, start.choices, replace(placement, **changes))
        if search.choices.gpu_fill not in changes and "threads" not in changes:
            yield search.filled(replace(placement, **changes))
    yield search.filled(placement)


def _is_mode_of(search: Search, start: Candidate) -> bool:
    cache = search.choices.offers.get("expert_cache")
    return not cache or start.placement.expert_cache in cache.values


def _changes(start: Candidate) -> Iterator[dict[str, Any]]:
    backend, inputs, placement = start.backend, start.inputs, start.placement
    choices, pools = start.choices, placement.threadpools
    best = backend.threads(inputs, pools, placement.on_gpu)
    counts = {int(best * share) // pools * pools for share in _THREAD_SHARES} | {best}
    if inputs.share.logical_cpus > len(inputs.share.cores) and not inputs.machine.cpu.quota:
        counts.add(best * inputs.share.logical_cpus // len(inputs.share.cores) // pools * pools)
    yield from ({"threads": count} for count in sorted(counts, reverse=True) if count >= pools)
    for count in choices.threadpools:
        yield {"threadpools": count, "threads": backend.threads(inputs, count, placement.on_gpu)}
    for chunk in choices.chunk_sizes:
        if chunk >= placement.gpu_prefill_threshold:
            yield {"chunk_size": chunk}
    for threshold in choices.gpu_prefill_thresholds:
        if threshold <= placement.chunk_size:
            yield {"gpu_prefill_threshold": threshold}
    for key, offer in choices.offers.items():
        yield from ({key: value} for value in offer.values if KEYS[key].tuned and offer.by_speed)
    if choices.gpu_fill:
        yield {choices.gpu_fill: getattr(placement, choices.gpu_fill) // 2}
