"""A sentence on why each value of a plan is what it is."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from ktctl.machine.cpulist import format_cpulist
from ktctl.planner import goals
from ktctl.planner.candidate import Candidate
from ktctl.planner.solver import Solver
from ktctl.profile import DEFAULT_CONTEXT
from ktctl.profile.placement import KEYS, WEIGHT_KEYS
from ktctl.units import GIB, format_bytes

_PINNED = "Pinned in the profile."
_LOCKED = "From the lock file; `ktctl up --update` plans afresh."
_EXISTING = "What the weights at weights.path were made for."
NO_GPU = "No GPU is used."
NOT_USED = "The backend has no use for it here."


def explain(solver: Solver, chosen: Candidate, others: Sequence[Candidate]) -> dict[str, str]:
    """`others` are the other backends' best candidates that work."""
    placement, profile = chosen.placement, solver.profile
    reasons = {
        **{
            name: NO_GPU if key.needs_gpu and not placement.on_gpu else NOT_USED for name, key in KEYS.items()
        },
        "backend": _backend(solver, chosen, others),
        "context": _context(chosen),
        "method": _method(solver, chosen),
        "threads": _threads(chosen),
        "threadpools": _threadpools(chosen),
        "chunk_size": _chunk_size(chosen),
        **_offered_keys(chosen),
        **_gpu_keys(solver, chosen),
        **chosen.backend.reasons(chosen.inputs, placement),
    }
    locked = {*solver.locked, "backend"} if solver.lock else set()
    reasons |= {key: _LOCKED for key in reasons if key in locked and reasons[key] not in (NO_GPU, NOT_USED)}
    reasons |= {key: _EXISTING for key in WEIGHT_KEYS if getattr(chosen.inputs.existing, key, None)}
    pinned = {*profile.placement.pins, *(key for key in ("backend", "context") if getattr(profile, key))}
    return {key: _PINNED if key in pinned else reasons[key] for key in ("backend", "context", *KEYS)}


def why_it_lost(loser: Candidate, winner: Candidate) -> str:
    ratio = loser.seconds / winner.seconds
    if ratio > goals.SAME_SPEED:
        return f"a typical request takes {ratio:.1f} times as long"
    if loser.kl > winner.kl:
        return "it loses more quality"
    if goals.tier_of(loser) > goals.tier_of(winner):
        return "it takes more bits than the goal asks for"
    return "it is not clearly faster"


def _backend(solver: Solver, chosen: Candidate, others: Sequence[Candidate]) -> str:
    if not chosen.ok:
        return "It comes nearest to working."
    if refusal := _gguf_refusal(solver, chosen, others):
        return refusal
    if not others:
        alone = len(solver.subproblems) == 1
        return "The only one that takes this method or these weights." if alone else "The only one that fits."
    second = others[0]
    name, gain = second.backend.name, second.seconds / chosen.seconds
    if gain >= goals.SAME_SPEED:
        return f"Predicted {gain:.1f} times as fast as {name} on a typical request."
    if goals.tier_of(second) > goals.tier_of(chosen):
        return f"Its quantization suits the goal better than {second.method.name} on {name}."
    return f"About as fast as {name}, with no more to install or download."


def _gguf_refusal(solver: Solver, chosen: Candidate, others: Sequence[Candidate]) -> str | None:
    """What in a GGUF keeps the bundled backend from serving it."""
    bundled = next((each for each in solver.subproblems if each.backend.name == "bundled"), None)
    if not (bundled and solver.model.gguf_only) or any(
        each.subproblem is bundled for each in (chosen, *others)
    ):
        return None
    nearest = solver.nearest(bundled, chosen.placement.context).nearest
    return nearest.cause.message if nearest.broken_rules else None


def _context(chosen: Candidate) -> str:
    context, limit = chosen.placement.context, chosen.inputs.model.max_context
    if context == limit:
        return "All that the model allows."
    why = "The default" if context == DEFAULT_CONTEXT else "The longest that fits"
    return f"{why}; the model allows {limit}."


def _method(solver: Solver, chosen: Candidate) -> str:
    subproblem, method, goal = chosen.subproblem, chosen.method, solver.profile.goal
    if not chosen.ok or "method" in subproblem.pins:
        return "The one that comes nearest to working."
    offered = subproblem.backend.methods(subproblem.inputs)
    preferred = goals.by_preference(offered, subproblem.inputs)[0]
    sentence = (
        f"Quantization to {method.bits:.2g} bits a weight; the loss of quality is "
        f"{goals.loss_in_words(chosen.kl)}."
    )
    if method.error == 0:
        sentence = f"No further quantization: the weights as published, at {method.bits:.2g} bits."
    if goals.tier(preferred, preferred.kl, subproblem.inputs) < goals.tier(
        method, method.kl, subproblem.inputs
    ):
        passed_over = solver.search(subproblem, preferred, chosen.placement.context).nearest
        if not passed_over.ok:
            return f"{sentence} {preferred.name} does not work here. {passed_over.cause.message}"
    return sentence if len(offered) == 1 else f"{sentence} It is the fastest that `goal: {goal}` accepts."


def _threads(chosen: Candidate) -> str:
    inputs, threads = chosen.inputs, chosen.placement.threads
    cores = len(inputs.share.cores)
    if threads == cores:
        left = (
            " that other deployments leave"
            if cores < inputs.machine.physical_cores and inputs.inventory.others
            else ""
        )
        return f"One on each physical core{left}."
    if threads == inputs.share.max_threads:
        return "As many as the CPU quota allows."
    return f"{threads} of the {cores} physical cores; the rest are on idle nodes or left to other threads."


def _threadpools(chosen: Candidate) -> str:
    machine, nodes = chosen.inputs.machine, chosen.inputs.share.nodes
    busy = {cpu for pool in chosen.subproblem.workers(chosen.placement)[0] for cpu in pool.cpus}
    idle = [node.id for node in nodes if all(busy.isdisjoint(core.cpus) for core in node.cores)]
    if len(nodes) == 1:
        return (
            "The machine has one NUMA node." if len(machine.cpu_nodes) == 1 else "One NUMA node is to be had."
        )
    if idle:
        return f"The fastest count that works; these nodes sit idle: {format_cpulist(idle)}."
    if chosen.placement.threadpools == len(nodes):
        return "One for each NUMA node, so that every core reads local memory."
    return "The fastest count that works."


def _chunk_size(chosen: Candidate) -> str:
    if not chosen.ok and chosen.shortfall:
        return "The smallest, to save memory."
    if chosen.placement.gpu_prefill_threshold:
        return "Experts cross to the GPU once a chunk: a larger one takes more VRAM for little gain."
    return "Experts are read once a chunk: a larger one takes more memory for little gain."


def _offered_keys(chosen: Candidate) -> dict[str, str]:
    return {
        key: offer.reason if value == offer.values[0] else offer.fallback_reason
        for key, offer in chosen.choices.offers.items()
        if (value := getattr(chosen.placement, key)) is not None
        and (key != "draft_tokens" or chosen.placement.draft != "off")
    }


def why_no_gpu(solver: Solver, chosen: Candidate) -> str:
    modes = solver.search(chosen.subproblem, chosen.method, chosen.placement.context).by_mode
    broken = (each.cause for _, each in modes if each.placement.on_gpu and each.broken_rules and chosen.ok)
    if cause := next(chain(chosen.backend.gpu_obstacles(chosen.inputs), broken), None):
        return cause.message
    short = (each.cause for _, each in modes if each.placement.on_gpu and not each.ok)
    return next((cause.message for cause in short), "It would not make this model faster.")


def _another_gib(chosen: Candidate) -> str:
    placement, timing, model = chosen.placement, chosen.timing, chosen.inputs.model
    each = model.parameters.routed_experts * chosen.method.gpu_expert_bytes / model.num_experts
    more = max(1, round(GIB / each))
    larger = replace(timing, placement=replace(placement, gpu_experts=placement.gpu_experts + more))
    gain = (timing.decode_seconds() / larger.decode_seconds() - 1) * GIB / (more * each)
    return (
        f"About {timing.hit_rate():.0%} of a token's experts will be there; "
        f"another GiB of VRAM would decode {gain:.0%} faster."
    )


def _gpu_keys(solver: Solver, chosen: Candidate) -> dict[str, str]:
    mode, placement, model = chosen.choices, chosen.placement, chosen.inputs.model
    if not placement.on_gpu:
        return {"gpu_experts": f"{NO_GPU} {why_no_gpu(solver, chosen)}"} if chosen.inputs.share.gpus else {}
    reasons: dict[str, str] = {}
    if mode.gpu_fill:
        count = getattr(placement, mode.gpu_fill)
        most = model.num_experts if mode.gpu_fill == "gpu_experts" else len(model.moe_layers)
        each = format_bytes(model.parameters.routed_experts * chosen.method.gpu_expert_bytes / most)
        reasons[mode.gpu_fill] = (
            "All of them fit in VRAM."
            if count == most
            else f"Of {most}, at {each} each, what fits beside the dense layers, the KV cache and buffers."
        )
        if (placement.expert_cache, mode.gpu_fill) == ("on", "gpu_experts") and count < most:
            reasons[mode.gpu_fill] += f" {_another_gib(chosen)}"
    if len(chosen.inputs.share.gpus) == 1:
        reasons["tensor_parallel"] = "There is one GPU to use."
    elif len(mode.tensor_parallel) > 1:
        reasons["tensor_parallel"] = "The fastest count that divides the model and breaks no rule."
    if placement.gpu_prefill_threshold:
        reasons["gpu_prefill_threshold"] = (
            "For prompts of this many tokens or more, sending experts to the GPU beats the CPU."
        )
    elif any(mode.gpu_prefill_thresholds):
        reasons["gpu_prefill_threshold"] = (
            "Off: streaming experts to the GPU is no faster here, or cannot be done."
        )
    return reasons
