"""llama-server's cache of experts in VRAM, which its own --fit does not size."""

from dataclasses import replace

from ktctl.backends.arguments import value_of
from ktctl.backends.choices import Choices, Offer
from ktctl.backends.interface import PlanInputs
from ktctl.backends.llamacpp.files import gguf_of
from ktctl.backends.llamacpp.options import binary_of
from ktctl.backends.speed import FITTED, SpeedConstants
from ktctl.engine.spec import miss_rate
from ktctl.machine.estimates import link_gb_s, memory_gb_s
from ktctl.profile.placement import Placement
from ktctl.units import MIB

FLAG, _SHARE_FLAG = "--moe-cache-mib", "--moe-cache-cpu-share"
_PINNED_LINK_SHARE = 0.76  # 48 GB/s over PCIe 5 x16
_LEAST_TOKENS = 2  # a cache that holds the experts of fewer tokens evicts them before their next use


def modes(inputs: PlanInputs, by_layers: Choices) -> list[Choices]:
    """`by_layers`, and where the build has a cache, the mode that spends the VRAM on that."""
    model = inputs.model
    if (
        not binary_of(inputs).has(FLAG)
        or model.is_dense
        or inputs.share.gpus[0].gpu.unified
        or _given_bytes(inputs)
    ):
        return [by_layers]
    off = Offer(["off"], "Whole layers of experts in VRAM are as fast here.", legacy="off")
    on = Offer(["on"], "VRAM keeps the experts that were used last, which beats whole layers.", legacy="off")
    return [
        replace(by_layers, offers={**by_layers.offers, "expert_cache": off}),
        replace(
            by_layers,
            offers={**by_layers.offers, "expert_cache": on},
            gpu_fill="gpu_experts",
            least_fill=min(model.num_experts, _LEAST_TOKENS * model.experts_per_token),
        ),
    ]


def size(inputs: PlanInputs, placement: Placement) -> int:
    if placement.expert_cache != "on":
        return _given_bytes(inputs)
    experts = sum(gguf_of(inputs, placement.method).contents.expert_bytes)
    return -(-experts * placement.gpu_experts // inputs.model.num_experts // MIB) * MIB


def arguments(inputs: PlanInputs, placement: Placement) -> list[str]:
    if placement.expert_cache != "on":
        return []
    share = _cpu_share(inputs, placement)
    return [FLAG, str(size(inputs, placement) // MIB), *((_SHARE_FLAG, str(share)) if share else ())]


def speed_constants(inputs: PlanInputs, placement: Placement) -> SpeedConstants:
    constants = FITTED["llama.cpp"]
    if placement.expert_cache != "on":
        return constants
    return replace(constants, link_share=_PINNED_LINK_SHARE, cache_cpu_share=_cpu_share(inputs, placement))


def _cpu_share(inputs: PlanInputs, placement: Placement) -> float:
    """What lets the CPU and the copies end together, if that saves more than waking the CPU costs."""
    machine, model, constants = inputs.machine, inputs.model, FITTED["llama.cpp"]
    # Pinned memory is not spread over NUMA nodes.
    if len(machine.cpu_nodes) > 1 or not (inputs.share.gpus and binary_of(inputs).has(_SHARE_FLAG)):
        return 0
    link = link_gb_s(machine, inputs.share.gpus[0].gpu) * _PINNED_LINK_SHARE
    cpu = min(memory_gb_s(machine) * constants.memory_share, placement.threads * constants.core_gb_s)
    in_layer = max(gguf_of(inputs, placement.method).contents.expert_bytes)
    missed = miss_rate(min(1, placement.gpu_experts / model.num_experts), inputs.profile.concurrency)
    kilobytes = missed * in_layer * model.experts_per_token / model.num_experts / 1000
    saved_us = kilobytes / link - kilobytes / (link + cpu)
    return round(cpu / (link + cpu), 1) if saved_us > constants.cpu_layer_us else 0


def _given_bytes(inputs: PlanInputs) -> int:
    given = value_of(inputs.profile.extra_args, FLAG) or ""
    return int(given) * MIB if given.isdecimal() else 0
