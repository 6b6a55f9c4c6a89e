"""The best placement for one backend and method.

`find_feasible` tries only those that take the least memory. `refine` then spends spare memory on speed.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from ktctl.backends.choices import Choices, Method
from ktctl.planner.candidate import BackendProblem, Candidate
from ktctl.planner.capacity import vram_headroom
from ktctl.planner.rules import VRAM_SHORT
from ktctl.profile.placement import DEFAULTS, KEYS, OPTIONAL_KEYS, Placement

_WORTH_CHANGING = 0.95  # a later choice must beat the preferred one by more than the model can tell


def best_of(candidates: Iterable[Candidate]) -> Candidate:
    """The nearest to working, and of those the first unless another is faster."""
    best, *others = candidates
    for candidate in others:
        if candidate.distance < best.distance or (
            candidate.distance == best.distance and candidate.seconds < best.seconds * _WORTH_CHANGING
        ):
            best = candidate
    return best


def searches(subproblem: BackendProblem, method: Method, context: int) -> list["Search"]:
    """One for each mode that can honour the pins, or for all if none can."""
    modes = subproblem.backend.choices(subproblem.inputs, method)
    modes = [mode for mode in modes if mode.on_gpu == subproblem.pins.get("on_gpu", mode.on_gpu)] or modes
    every = [Search(subproblem, method, mode.at(context), context) for mode in modes]
    return [search for search in every if not search.unusable_pins] or every


@dataclass(frozen=True)
class Search:
    subproblem: BackendProblem
    method: Method
    choices: Choices
    context: int

    @cached_property
    def pins(self) -> dict[str, Any]:
        """A lock binds an optional key only where that is offered; if it lacks one, to the legacy value."""
        pins, offers = dict(self.subproblem.pins), self.choices.offers
        for key in (pins.keys() & OPTIONAL_KEYS) - self.subproblem.inputs.profile.placement.pins.keys():
            if key not in offers:
                del pins[key]
            elif pins[key] is None:
                pins[key] = offers[key].legacy
        return pins

    @cached_property
    def unusable_pins(self) -> list[str]:
        pins, cache = self.pins, self.choices.offers.get("expert_cache")
        changed = (key for key, default in DEFAULTS.items() if pins.get(key, default) != default)
        # What a backend cannot do is off anyway.
        unusable = [key for key in changed if not self.choices.uses(key) and pins[key] != "off"]
        is_other_mode = cache and pins.get("expert_cache") not in (None, *cache.values)
        return [*unusable, "expert_cache"] if is_other_mode else unusable

    def find_feasible(self) -> Candidate:
        """A placement that works, if any does, and otherwise the nearest."""
        values = {key: offer.values[0] for key, offer in self.choices.offers.items()}
        nearest = self._smallest(values)
        for key, offer in self.choices.offers.items():
            for value in self._values(key, offer.values)[1:]:
                if not (nearest.ok or offer.by_speed) and self._needs_fallback(nearest, key):
                    values[key] = value
                    nearest = min(nearest, self._smallest(values), key=lambda each: each.distance)
        return nearest

    def refine(self, feasible: Candidate) -> Candidate:
        """The fastest placement that is no further from working."""
        by_pools = best_of(
            self._fill_if_short(self._with(feasible.placement, threadpools=n)) for n in self._pool_counts
        )
        start = min(by_pools, feasible, key=lambda candidate: candidate.distance)
        chunks = self._values("chunk_size", self.choices.chunk_sizes)
        # A long prompt streams under any threshold, so one stands for all until the chunk size is known.
        thresholds = self._thresholds[:2]
        candidates = [
            self.filled(
                start.placement, tensor_parallel=gpus, chunk_size=chunk, gpu_prefill_threshold=threshold
            )
            for gpus, chunk, threshold in product(self._gpu_counts, chunks, thresholds)
            if threshold <= chunk
            or thresholds[0] > max(chunks)  # a pinned one may be out of any chunk's reach
        ]
        best = best_of([*candidates, start])
        for key, offer in self.choices.offers.items():
            others = self._values(key, offer.values)[1:] if offer.by_speed else ()
            best = best_of([best, *(self.filled(best.placement, **{key: value}) for value in others)])
        return self._with_threshold_that_pays(best)

    def filled(self, placement: Placement, **changes: Any) -> Candidate:
        return self._fill_gpus(self._candidate(self._with(placement, **changes)))

    @property
    def _gpu_counts(self) -> Sequence[int]:
        return self._values("tensor_parallel", self.choices.tensor_parallel or (1,))

    @property
    def _thresholds(self) -> Sequence[int]:
        return sorted(self._values("gpu_prefill_threshold", self.choices.gpu_prefill_thresholds))

    @property
    def _pool_counts(self) -> Sequence[int]:
        counts = self._values("threadpools", self.choices.threadpools)
        return [count for count in counts if count <= self.pins.get("threads", count)] or [min(counts)]

    @property
    def _fill(self) -> str | None:
        return None if self.choices.gpu_fill in self.pins else self.choices.gpu_fill

    @property
    def _least_fill(self) -> int:
        return int(self.choices.least_fill + (self.pins.get("resident_experts") or 0))

    @property
    def _chooses_resident(self) -> bool:
        return "resident_experts" in self.choices.offers and "resident_experts" not in self.pins

    def _values(self, key: str, offered: Sequence[Any]) -> Sequence[Any]:
        return (self.pins[key],) if key in self.pins else offered

    def _needs_fallback(self, candidate: Candidate, key: str) -> bool:
        """A shortage of RAM is a smaller method's to fix, before a GPU's key gives anything up."""
        if not KEYS[key].needs_gpu or any(demand.rule is VRAM_SHORT for demand in candidate.shortages):
            return candidate.shortfall > 0
        methods = [] if "method" in self.pins else candidate.backend.methods(candidate.inputs)
        return candidate.shortfall > 0 and all(
            self.method.expert_bytes <= each.expert_bytes for each in methods
        )

    def _smallest(self, values: Mapping[str, Any]) -> Candidate:
        """The placement that takes the least memory, with counts of GPUs and pools that break no rule."""
        settings = {
            **values,
            **{key: value for key, value in self.pins.items() if key in KEYS},
            "method": self.method.name,
            "threads": 1,
            "threadpools": self._pool_counts[0],
            "chunk_size": min(self._values("chunk_size", self.choices.chunk_sizes)),
            "tensor_parallel": self._gpu_counts[0],
            "gpu_prefill_threshold": self._thresholds[0],
        }
        placement = Placement(context=self.context, on_gpu=self.choices.on_gpu, **settings)
        candidate = self._fill_if_short(self._with(placement, threadpools=placement.threadpools))
        candidate = self._repair(candidate, "tensor_parallel", self._gpu_counts)
        return self._repair(candidate, "threadpools", self._pool_counts)

    def _with(self, placement: Placement, **changes: Any) -> Placement:
        """Threads follow the pools, and experts come off the GPU to be placed anew."""
        subproblem = self.subproblem
        if pools := changes.get("threadpools"):
            changes["threads"] = self.pins.get("threads") or max(
                pools, subproblem.backend.threads(subproblem.inputs, pools, placement.on_gpu)
            )
        if self._fill:
            changes.setdefault(self._fill, self._least_fill)
        if self._chooses_resident:
            changes.setdefault("resident_experts", 0)
        return replace(placement, **changes)

    def _candidate(self, placement: Placement) -> Candidate:
        return Candidate(self.subproblem, self.method, self.choices, placement, self.unusable_pins)

    def _fill_if_short(self, placement: Placement) -> Candidate:
        """With experts on the GPU only if RAM cannot hold them."""
        candidate = self._candidate(placement)
        return self._fill_gpus(candidate) if candidate.shortfall else candidate

    def _repair(self, candidate: Candidate, key: str, values: Sequence[int]) -> Candidate:
        """The value of one key that comes nearest to working. `candidate` has the first."""
        for value in values[1:]:
            if candidate.ok and not candidate.shortfall:
                break
            other = self._fill_if_short(self._with(candidate.placement, **{key: value}))
            candidate = min(candidate, other, key=lambda each: each.distance)
        return candidate

    def _with_threshold_that_pays(self, candidate: Candidate) -> Candidate:
        """The fewest tokens for which streaming beats the CPU."""
        placement, timing = candidate.placement, candidate.timing
        if not placement.gpu_prefill_threshold:
            return candidate
        on_cpu = replace(timing, placement=replace(placement, gpu_prefill_threshold=0))
        reachable = [tokens for tokens in self._thresholds if 0 < tokens <= placement.chunk_size]
        paying = (n for n in reachable if timing.prefill_seconds(n) < on_cpu.prefill_seconds(n))
        threshold = next(paying, max(reachable, default=placement.gpu_prefill_threshold))
        other = self._candidate(replace(placement, gpu_prefill_threshold=threshold))
        return min(other, candidate, key=lambda each: each.distance)

    def _fill_gpus(self, empty: Candidate) -> Candidate:
        full = self._with_most_experts(empty)
        return self._with_fewest_resident(full) if self._chooses_resident and full.shortfall else full

    def _with_fewest_resident(self, full: Candidate) -> Candidate:
        """As many of a cache's experts stay in it for good as RAM has no room for."""

        def keeping(count: int) -> Candidate:
            return self._candidate(replace(full.placement, resident_experts=count))

        counts = range(max(1, full.placement.gpu_experts - self.choices.least_fill + 1))
        if (least := keeping(counts[-1])).shortfall:
            return least
        return keeping(bisect_left(counts, True, key=lambda count: not keeping(count).shortfall))

    def _with_most_experts(self, empty: Candidate) -> Candidate:
        """As many experts on the GPUs as fit, unless that breaks a rule."""
        key, inputs = self._fill, self.subproblem.inputs
        room = vram_headroom(inputs, empty.memory)
        if not key or min(room, default=-1) < 0:
            return empty
        layers, experts = self.subproblem.shape.moe_layers, inputs.model.num_experts
        most = experts if key == "gpu_experts" else layers
        unit = inputs.model.parameters.routed_experts * self.method.gpu_expert_bytes / most
        # Sizes are close to linear, so the first guess and its neighbour usually end the bisection.
        low = self._least_fill
        best, high, guess, guesses = empty, most, low + int(sum(room) / unit), 0
        while low < high:
            count = min(max(guess, low + 1), high) if guesses < 3 else (low + high + 1) // 2
            candidate = self._candidate(self._with(empty.placement, **{key: count}))
            if min(vram_headroom(inputs, candidate.memory)) >= 0:
                best, low, guess = candidate, count, count + 1
            else:
                high = guess = count - 1
            guesses += 1
        return empty if best.broken_rules and best.broken_rules > empty.broken_rules else best
