"""llama.cpp behind the backend interface."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from ktctl.backends import storage
from ktctl.backends.chat_template import profile_template
from ktctl.backends.children import ask_child
from ktctl.backends.choices import Choices, Method, kv_caches, kv_pool
from ktctl.backends.interface import Backend, Launch, PlanInputs, ServerApi
from ktctl.backends.inventory import ExistingWeights, Runtime
from ktctl.backends.llamacpp import (
    binary,
    building,
    checks,
    command,
    devices,
    drafts,
    encoder,
    expert_cache,
    memory,
)
from ktctl.backends.llamacpp.files import find_gguf, gguf_of, inspect_gguf, method_of, origin_of, projector_of
from ktctl.backends.llamacpp.options import binary_of
from ktctl.backends.llamacpp.quants import AUTO_TYPES
from ktctl.backends.memory import DiskItem, Item, MemoryEstimate
from ktctl.backends.speed import SpeedConstants
from ktctl.findings import Finding
from ktctl.machine import Machine
from ktctl.model import ModelFacts
from ktctl.model.facts import Format
from ktctl.profile import DEFAULT_CONTEXT, Profile
from ktctl.profile.placement import Placement
from ktctl.progress import Progress
from ktctl.units import GIB

_CONVERTER_RAM = GIB


class LlamaCpp(Backend):
    name = "llama.cpp"
    api = ServerApi(
        uncached_fields={"cache_prompt": False}, key_variable=command.KEY_VARIABLE, keys_file="listed"
    )
    file_flags = command.FILE_FLAGS
    planned_flags = command.PLANNED_FLAGS
    value_flags = command.VALUE_FLAGS
    dropped_variables = command.DROPPED_VARIABLES
    serves_any_gguf = True
    loads_projectors = True

    def expected_runtime(self, profile: Profile, machine: Machine) -> Runtime:
        return binary.expected_binary(profile, building.described_server_path(profile, machine))

    def methods(self, inputs: PlanInputs) -> Sequence[Method]:
        """A GGUF that is there already, or else what can be made."""
        offered = (self.find_method(inputs, variant.type) for variant in origin_of(inputs).gguf)
        if known := [method for method in offered if method]:
            return sorted(known, key=lambda method: method.expert_bytes)
        precision = inputs.model.expert_precision
        names: Sequence[str] = ("MXFP4",) if precision.format is Format.MXFP4 else AUTO_TYPES
        if precision.is_float:
            names = (*names, "BF16")
        return [method_of(inputs.model, gguf_of(inputs, name)) for name in names]

    def find_method(self, inputs: PlanInputs, name: str) -> Method | None:
        gguf = find_gguf(inputs, name)
        return method_of(inputs.model, gguf) if gguf else None

    def choices(self, inputs: PlanInputs, method: Method) -> Sequence[Choices]:
        offers = {"kv_cache": kv_caches("f16", "q8_0"), **drafts.offers(inputs, gguf_of(inputs, method.name))}
        if binary_of(inputs).has(command.SLOT_LIMIT_FLAG) and not _takes_whole_texts(inputs.model):
            offers["kv_tokens"] = kv_pool(inputs.profile.concurrency)
        on_cpu = Choices(False, [len(inputs.share.nodes)], (512, 256), offers)
        if _takes_whole_texts(inputs.model):
            whole = inputs.profile.context or min(inputs.model.max_context, DEFAULT_CONTEXT)
            on_cpu = replace(on_cpu, chunk_sizes=(whole,))
        if not inputs.share.gpus or binary_of(inputs).is_cpu_only:
            return [on_cpu]
        can_keep_prefill = binary_of(inputs).has("--no-op-offload")
        on_gpu = replace(
            on_cpu,
            on_gpu=True,
            chunk_sizes=on_cpu.chunk_sizes if _takes_whole_texts(inputs.model) else (2048, 4096, 1024, 512),
            gpu_prefill_thresholds=(0, command.OFFLOAD_BATCH)
            if can_keep_prefill
            else (command.OFFLOAD_BATCH,),
            gpu_fill="gpu_expert_layers",
        )
        return [*expert_cache.modes(inputs, on_gpu), on_cpu]

    def threads(self, inputs: PlanInputs, threadpools: int, on_gpu: bool) -> int:
        """Every thread waits for the slowest, so efficiency cores are left out."""
        nodes = {node.id: node for node in inputs.share.spread_nodes(threadpools)}
        cores = [core for node in nodes.values() for core in node.cores]
        fast = sum(core.kind == "performance" for core in cores)
        return min(fast or len(cores), inputs.share.max_threads)

    def check(self, inputs: PlanInputs, placement: Placement) -> Iterable[Finding]:
        return checks.check(inputs, placement)

    def estimate_memory(self, inputs: PlanInputs, placement: Placement) -> MemoryEstimate:
        disk, conversion_ram = _preparation(inputs, placement.method, placement.draft)
        return MemoryEstimate(
            memory.ram_items(inputs, placement), memory.vram_items(inputs, placement), disk, conversion_ram
        )

    def speed_constants(self, inputs: PlanInputs, placement: Placement) -> SpeedConstants:
        return expert_cache.speed_constants(inputs, placement)

    def reasons(self, inputs: PlanInputs, placement: Placement) -> Mapping[str, str]:
        reasons = {
            "threadpools": "llama.cpp has one pool of threads; this is how many NUMA nodes it spans.",
            "tensor_parallel": "llama.cpp gives each GPU whole layers.",
        }
        if inputs.share.gpus and binary_of(inputs).is_cpu_only:
            reasons["gpu_experts"] = "This llama-server sees no GPU."
        if inputs.model.is_dense:
            reasons["chunk_size"] = (
                "Weights are read once a chunk: a larger one takes more memory for little gain."
            )
        if inputs.model.is_dense and placement.on_gpu:
            layers = len(inputs.model.moe_layers)
            reasons["gpu_expert_layers"] = (
                f"The model is dense: of its {layers} MLPs, as many as fit in VRAM."
            )
            reasons["gpu_prefill_threshold"] = "From here up, MLPs in RAM are sent to the GPU. 0 is never."
        if _takes_whole_texts(inputs.model):
            reasons["chunk_size"] = "The model takes each text in one piece."
        return reasons

    def launch(self, inputs: PlanInputs, placement: Placement) -> Launch:
        gguf, stored = gguf_of(inputs, placement.method), None
        model_file = gguf.path
        if model_file is None:
            stored = storage.conversion_folder(inputs, encoder.recipe_for(gguf.quant))
            model_file = stored / encoder.MODEL_FILE
        cpus = [cpu for pool in self.pools(inputs, placement) for cpu in pool.cpus]
        env = devices.variables(inputs, placement.on_gpu)
        if placement.gpu_prefill_threshold not in (0, command.OFFLOAD_BATCH):
            env["GGML_OP_OFFLOAD_MIN_BATCH"] = str(placement.gpu_prefill_threshold)
        arguments = command.command_line(inputs, placement, model_file, cpus)
        return Launch(arguments, env, stored, profile_template(inputs.profile))

    def argument_errors(self, inputs: PlanInputs, placement: Placement) -> Sequence[str]:
        """It exits on reaching --version. A last flag that lacks its values takes the first two for them."""
        arguments = [*inputs.profile.extra_args, *["--version"] * 3]
        status, lines = ask_child(
            [inputs.runtime.executable, *arguments], inputs.profile, self.dropped_variables
        )
        return [line for line in lines if line.startswith("error")] if status else []

    def find_runtime(self, profile: Profile) -> Runtime:
        return binary.find_binary(profile)

    def inspect_weights(self, path: Path, model: ModelFacts) -> ExistingWeights | None:
        return inspect_gguf(path, model)

    def install_runtime(self, inputs: PlanInputs, placement: Placement, progress: Progress) -> Runtime:
        if inputs.runtime.installed:
            return inputs.runtime
        building.build_server(inputs.profile, progress)
        return binary.find_binary(inputs.profile)

    def prepare_weights(self, inputs: PlanInputs, placement: Placement, progress: Progress) -> None:
        from ktctl.weights.download import download, download_gguf, download_side_file
        from ktctl.weights.store import Store

        gguf, model = gguf_of(inputs, placement.method), inputs.model
        download_side_file(gguf.origin, projector_of(inputs), progress)
        download_side_file(gguf.origin, gguf.mtp_file if placement.draft == "mtp" else None, progress)
        if gguf.variant:
            download_gguf(gguf.origin, gguf.variant, progress)
            return
        store, folder = Store(inputs.profile.weights.store), storage.checkpoint_folder(inputs)
        making = encoder.GgufEncoder(
            model,
            gguf.quant,
            folder,
            binary_of(inputs).quantizer,
            placement.threads,
            inputs.profile.trust_remote_code,
        )
        if not store.is_ready(model.source, making):
            building.install_converter(progress)
            building.install_tiktoken(model, progress)
            building.check_convertible(model)
            if model.download_bytes:
                download(model, progress, weights=False)
                making.try_vocabulary(progress)
            download(model, progress)
        store.convert(model.source, making, progress)


def _takes_whole_texts(model: ModelFacts) -> bool:
    """Only the last token's vector can be had from a text that was read in chunks."""
    return model.pooling not in (None, "last")


@lru_cache(maxsize=256)
def _preparation(
    inputs: PlanInputs, method: str, draft: str | None
) -> tuple[Sequence[DiskItem], Sequence[Item]]:
    """The disk that the GGUF and the programs take, and the RAM that making the GGUF does."""
    gguf, model = gguf_of(inputs, method), inputs.model
    disk = [] if inputs.runtime.installed else [DiskItem("llama.cpp build", building.BUILD_BYTES, "runtime")]
    disk += storage.side_file_download("vision projector", gguf.origin, projector_of(inputs))
    disk += storage.side_file_download("MTP layer", gguf.origin, gguf.mtp_file if draft == "mtp" else None)
    if gguf.variant:
        return disk + gguf.downloads, ()
    *unquantized, final = encoder.parts_for(model, gguf.quant)
    recipe = encoder.recipe_for(gguf.quant)
    stored = inputs.inventory.stored.get(storage.conversion_folder(inputs, recipe), 0)
    # What is stored is either the result or the BF16 file, which is much larger.
    is_unquantized = bool(unquantized) and abs(stored - unquantized[0].size) < abs(stored - final.size)
    if stored and not is_unquantized:
        return [*disk, storage.conversion_item(inputs, recipe, stored)], ()
    disk += [storage.checkpoint_item(inputs), DiskItem(f"{method} weights", final.size, "store")]
    disk += [
        DiskItem("BF16 GGUF, until quantized", part.size, "store", min(stored, part.size))
        for part in unquantized
    ]
    disk.append(DiskItem("llama.cpp's converter", building.converter_bytes(), "runtime"))
    # Both programs hold one layer's stacked matrix in float32, beside its source and its result.
    tensor = model.num_experts * model.hidden_size * model.expert_width
    return disk, [Item("one tensor of all experts", 10 * tensor), Item("converter", _CONVERTER_RAM)]


BACKEND = LlamaCpp()
