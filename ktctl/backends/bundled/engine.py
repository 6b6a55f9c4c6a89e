"""A placement in the engine's terms: the values that it takes, its runner, pools and configuration."""

from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path

from ktctl.backends.bundled import drafts
from ktctl.backends.bundled.gguf import served_gguf
from ktctl.backends.choices import Offer, kv_pool
from ktctl.backends.interface import PlanInputs
from ktctl.backends.share import NodeShare, assign_threads
from ktctl.engine import gguf_spec, spec
from ktctl.engine.config import EngineConfig, Pool, format_pools
from ktctl.engine.runners.torch.spec import is_fused, kept_dense_method
from ktctl.model import ModelFacts
from ktctl.profile.placement import KEYS, Placement
from ktctl.units import MIB

# The placement keys that reach the engine as they are, by a field of the same name.
ENGINE_KEYS = [field.name for field in fields(EngineConfig) if field.name in KEYS]

_NO_PATH = Path()
_CACHE_RAM_SHARE = 8
_PREFIX_CACHE_TOKENS = 4096  # so that a side request does not evict a conversation that fills its context


@lru_cache(maxsize=8)
def _is_native_family(inputs: PlanInputs) -> bool:
    return not spec.check_native(inputs.model)


def is_native(inputs: PlanInputs, on_gpu: bool) -> bool:
    return not on_gpu and _is_native_family(inputs)


@lru_cache(maxsize=16)
def offers(inputs: PlanInputs, on_gpu: bool) -> dict[str, Offer]:
    native = is_native(inputs, on_gpu)
    kv_type = spec.NATIVE_KV_TYPE if native else "bf16" if on_gpu else "f32"
    kv_cache = Offer([kv_type], f"The {'native' if native else 'torch'} runner's own type.")
    sizes = {"cache_ram_mib": _cache_ram(inputs, native), "kv_tokens": kv_pool(inputs.profile.concurrency)}
    if on_gpu and is_fused(inputs.model):
        # A GGUF's dense weights keep their own types.
        dense = {} if inputs.model.gguf_only else {"dense_method": _dense_methods(inputs)}
        return {
            **sizes,
            "kv_cache": replace(kv_cache, pinnable=("fp8", "int8")),
            **dense,
            **drafts.offers(inputs, on_gpu),
        }
    hint = "fp8 and int8 need a GPU, and a model family that has fused layers."
    return {
        **sizes,
        "kv_cache": replace(kv_cache, hint=hint),
        **(drafts.offers(inputs, on_gpu) if native else {}),
    }


def _cache_ram(inputs: PlanInputs, native: bool) -> Offer:
    """Two idle conversations for each request. The native runner takes its RAM at once, so it gets one."""
    model, count = inputs.model, 1 if native else 2 * inputs.profile.concurrency

    def for_context(context: int) -> Offer:
        each = context * model.kv_bytes_per_token + spec.MAX_CHECKPOINTS * model.state_bytes
        # The machine's RAM rather than what is free, which would change with every other deployment.
        wanted = min(count * each, inputs.machine.memory.total_bytes // _CACHE_RAM_SHARE) // MIB
        return Offer(
            [wanted, wanted // 4, 0],
            "Idle conversations wait here, and come back faster than they would be computed.",
            "What RAM has to spare for idle conversations.",
            legacy=0,
        )

    return Offer((), "", for_context=for_context)


def _dense_methods(inputs: PlanInputs) -> Offer:
    own, is_quality = kept_dense_method(inputs.model), inputs.profile.goal == "quality"
    first = own if is_quality or own != "bf16" else "int8"
    values = [first] if is_quality else [first, "int4"]
    packable = [name for name in spec.METHODS if spec.ENCODINGS[name].can_pack(inputs.model.dense_precision)]
    return Offer(
        values,
        "The checkpoint's own precision."
        if first == own
        else "Every token reads these weights, and int8 halves them. `goal: quality` keeps bf16.",
        f"The dense layers do not fit as {first}. int4 is lossy.",
        legacy=_legacy_dense_method(inputs.model),
        pinnable=[name for name in packable if name not in values],
        hint="fp8 and the 4-bit formats only keep a checkpoint's own weights.",
    )


def _legacy_dense_method(model: ModelFacts) -> str:
    return "fp8" if spec.holds_fp8(model.dense_precision) else "bf16"


def dense_bytes(inputs: PlanInputs, placement: Placement) -> float:
    """The weights that every token reads."""
    model, native = inputs.model, is_native(inputs, placement.on_gpu)
    if gguf := served_gguf(inputs, placement.method):
        sizes = gguf_spec.weight_bytes(gguf.model, native=native)
        return sizes.dense_layers + sizes.head
    if native:
        return spec.dense_bytes_per_token(model, placement.method)
    method = placement.dense_method or _legacy_dense_method(model)
    layers = spec.ENCODINGS[method]
    head = spec.ENCODINGS[layers.embeddings or method]
    return (layers.bits * model.parameters.dense_layers + head.bits * model.parameters.embeddings) / 8


def spans_nodes(inputs: PlanInputs, threadpools: int) -> bool:
    """A single pool takes every node's cores and leaves its memory unbound, so it fits any NUMA layout."""
    return threadpools == 1 and len(inputs.share.nodes) > 1


def pool_nodes(inputs: PlanInputs, threadpools: int) -> list[NodeShare]:
    return list(inputs.share.nodes) if threadpools == 1 else inputs.share.spread_nodes(threadpools)


@lru_cache(maxsize=64)
def pools(inputs: PlanInputs, threadpools: int, threads: int) -> list[Pool]:
    assigned = assign_threads(pool_nodes(inputs, threadpools), threads)
    if spans_nodes(inputs, threadpools):
        return [Pool(None, tuple(sorted(cpu for pool in assigned for cpu in pool.cpus)))]
    return assigned if len(inputs.machine.nodes) > 1 else [Pool(None, pool.cpus) for pool in assigned]


@lru_cache(maxsize=64)
def _pools_argument(inputs: PlanInputs, threadpools: int, threads: int) -> str:
    return format_pools(pools(inputs, threadpools, threads))


def sizing(inputs: PlanInputs, placement: Placement) -> EngineConfig:
    """All that the engine's memory depends on. The paths are left for `launch` to fill."""
    settings = {
        key: value
        for key in ENGINE_KEYS
        if (value := getattr(placement, key)) is not None and (placement.on_gpu or not KEYS[key].needs_gpu)
    }
    settings["gpu_experts"] = min(settings.get("gpu_experts", 0), inputs.model.num_experts)
    settings["resident_experts"] = min(settings.get("resident_experts", 0), settings["gpu_experts"])
    if not placement.on_gpu:
        del settings["kv_cache"]
    return EngineConfig(
        model=_NO_PATH,
        weights=_NO_PATH,
        runner="native" if is_native(inputs, placement.on_gpu) else "torch",
        context=placement.context,
        concurrency=inputs.profile.concurrency,
        prefix_cache_tokens=min(placement.context, _PREFIX_CACHE_TOKENS),
        pools=_pools_argument(inputs, placement.threadpools, placement.threads),
        device="cuda" if placement.on_gpu else "cpu",
        **settings,
    )
