"""The bundled backend's memory estimate, from the sizes that the engine itself allocates by."""

import math
from functools import lru_cache

from ktctl.backends.bundled import drafts, engine
from ktctl.backends.bundled.checks import chosen_gpu
from ktctl.backends.bundled.gguf import ServedGguf, served_gguf
from ktctl.backends.bundled.runtime import TORCH_BYTES, runtime_of
from ktctl.backends.interface import PlanInputs
from ktctl.backends.memory import DiskItem, Item, MemoryEstimate
from ktctl.backends.storage import checkpoint_item, conversion_item, side_file_download
from ktctl.engine import gguf_spec, spec
from ktctl.engine.config import EngineConfig
from ktctl.engine.runners.torch import spec as torch_spec
from ktctl.profile.placement import Placement
from ktctl.units import MIB

_CONVERTER_BYTES, _CONVERTER_THREAD_BYTES = 150 * MIB, 4 * MIB


def estimate(inputs: PlanInputs, placement: Placement) -> MemoryEstimate:
    model, method, config = inputs.model, placement.method, engine.sizing(inputs, placement)
    native = engine.is_native(inputs, placement.on_gpu)
    vram: dict[str, int] = {}
    if gguf := served_gguf(inputs, method):
        ram, vram = _gguf_items(gguf, config)
    elif native:
        ram = spec.native_weight_items(model, method) | spec.native_working_items(model, config)
    else:
        ram, vram = torch_spec.memory_items(model, config, _expert_bytes(inputs, method))
    if config.cache_ram_mib:
        ram["idle conversations"] = config.cache_ram_mib * MIB
    nodes = _weight_nodes(inputs, placement.threadpools, placement.threads)
    gpu = chosen_gpu(inputs)
    converter = Item("converter", _CONVERTER_BYTES + _CONVERTER_THREAD_BYTES * inputs.share.logical_cpus)
    return MemoryEstimate(
        ram=[
            Item(name, size, nodes if name in ("experts", "dense weights") else ())
            for name, size in ram.items()
        ],
        vram={gpu.gpu.index: [Item(name, size) for name, size in vram.items()]} if gpu and vram else {},
        disk=[*_disk_items(inputs, method, placement.on_gpu), *_mtp_download(inputs, placement)],
        conversion_ram=[] if gguf else [converter],
    )


def _gguf_items(gguf: ServedGguf, config: EngineConfig) -> tuple[dict[str, int], dict[str, int]]:
    model = gguf.model
    if gguf.obstacles:  # a refusal shows a size too
        return {"weights": model.gguf[0].bytes}, {}
    if config.runner == "native":
        return gguf_spec.native_weight_items(model) | spec.native_working_items(model, config), {}
    experts = gguf_spec.weight_bytes(model, native=False).experts
    return torch_spec.memory_items(model, config, experts // (len(model.moe_layers) * model.num_experts))


@lru_cache(maxsize=32)
def _expert_bytes(inputs: PlanInputs, method: str) -> int:
    return spec.expert_bytes(inputs.model, method)


@lru_cache(maxsize=64)
def _weight_nodes(inputs: PlanInputs, threadpools: int, threads: int) -> list[int]:
    """Each pool's node, repeated in proportion to its threads."""
    pools = engine.pools(inputs, threadpools, threads)
    step = math.gcd(*(len(pool.cpus) for pool in pools))
    return [pool.node for pool in pools if pool.node is not None for _ in range(len(pool.cpus) // step)]


@lru_cache(maxsize=32)
def _disk_items(inputs: PlanInputs, method: str, on_gpu: bool) -> list[DiskItem]:
    native, runtime = engine.is_native(inputs, on_gpu), runtime_of(inputs)
    gguf = served_gguf(inputs, method)
    items = gguf.file.downloads if gguf else _conversion_items(inputs, method, native)
    if not native and runtime.needs_environment(on_gpu) and not runtime.adopted:
        items.append(DiskItem("torch runtime", TORCH_BYTES, "runtime", TORCH_BYTES * runtime.has_environment))
    return items


def _mtp_download(inputs: PlanInputs, placement: Placement) -> list[DiskItem]:
    return side_file_download("MTP layer", inputs.model, drafts.mtp_file(inputs.model, placement))


def _conversion_items(inputs: PlanInputs, method: str, native: bool) -> list[DiskItem]:
    converted = conversion_item(
        inputs, spec.recipe(method), spec.conversion_bytes(inputs.model, method, dense=native)
    )
    checkpoint = checkpoint_item(inputs)
    if native and converted.present == converted.size:
        # The native runner reads no tensor of the checkpoint, so one that was deleted is not fetched again.
        checkpoint = checkpoint._replace(size=checkpoint.present)
    return [checkpoint, converted]
