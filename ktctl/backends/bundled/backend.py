"""The bundled backend, behind the common interface."""

import hashlib
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ktctl import __version__, paths
from ktctl.backends.bundled import checks, drafts, engine, memory, runtime, speed
from ktctl.backends.bundled.gguf import served_gguf
from ktctl.backends.bundled.methods import all_methods, offered_methods
from ktctl.backends.chat_template import profile_template
from ktctl.backends.choices import Choices, Method, Offer
from ktctl.backends.interface import Backend, Launch, PlanInputs, ServerApi
from ktctl.backends.inventory import Runtime
from ktctl.backends.memory import MemoryEstimate
from ktctl.backends.speed import SpeedConstants
from ktctl.backends.storage import checkpoint_folder, conversion_folder, visible_gpus
from ktctl.engine import spec
from ktctl.engine.config import API_KEY_VARIABLE, EngineConfig, Pool
from ktctl.engine.runners.torch import support
from ktctl.engine.runners.torch.spec import is_fused
from ktctl.findings import Finding
from ktctl.machine import Machine
from ktctl.profile import Profile
from ktctl.profile.placement import Placement
from ktctl.progress import Progress
from ktctl.weights.recipe import Recipe, conversion_name

_CPU_CHUNKS = (512, 1024, 2048, 4096, 128)
_GPU_CHUNKS = (8192, 4096, 2048, 1024, 512, 128)
_THRESHOLDS = (0, 128, 256, 512, 1024, 2048, 4096, 8192)


class Bundled(Backend):
    name = "bundled"
    api = ServerApi(uncached_fields={"cache_prompt": False}, key_variable=API_KEY_VARIABLE, keys_file="read")
    file_flags = ("--chat-template",)
    planned_flags = checks.PLANNED_FLAGS
    dropped_variables = (
        "KTCTL_ISA",
        API_KEY_VARIABLE,
        "OMP_*",
        "GOMP_*",
        "KMP_*",
        "PYTORCH_*",
        "TRITON_INTERPRET",
    )

    def expected_runtime(self, profile: Profile, machine: Machine) -> Runtime:
        return runtime.expected_runtime(profile)

    def methods(self, inputs: PlanInputs) -> Sequence[Method]:
        return offered_methods(inputs)

    def find_method(self, inputs: PlanInputs, name: str) -> Method | None:
        gguf = served_gguf(inputs, name)
        return gguf.method if gguf else all_methods(inputs).get(name.lower())

    def choices(self, inputs: PlanInputs, method: Method) -> Sequence[Choices]:
        nodes = inputs.share.nodes
        pools = list(dict.fromkeys((len(nodes), len({node.socket for node in nodes}), 1)))
        on_cpu = Choices(False, pools, _chunks(inputs, _CPU_CHUNKS), engine.offers(inputs, on_gpu=False))
        if not inputs.share.gpus:
            return [on_cpu]
        on_gpu = Choices(
            on_gpu=True,
            threadpools=pools,
            chunk_sizes=_chunks(inputs, _GPU_CHUNKS),
            offers=engine.offers(inputs, on_gpu=True),
            gpu_prefill_thresholds=_THRESHOLDS,
            gpu_fill="gpu_experts",
        )
        off = Offer(["off"], "A fixed choice of experts is as fast here, or all of them fit.", legacy="off")
        on = Offer(
            ["on"], "VRAM keeps the experts that were used of late, which beats a fixed choice.", legacy="off"
        )
        resident = Offer([0], "RAM holds every expert.", "RAM cannot hold every expert.", legacy=0)
        cached = {**on_gpu.offers, "expert_cache": on, "resident_experts": resident}
        fixed = replace(on_gpu, offers={**on_gpu.offers, "expert_cache": off})
        if (gpu := checks.chosen_gpu(inputs)) and gpu.gpu.unified:  # a cache would hold experts twice
            return [fixed, on_cpu]
        return [fixed, replace(on_gpu, offers=cached, least_fill=1), on_cpu]

    def threads(self, inputs: PlanInputs, threadpools: int, on_gpu: bool) -> int:
        """The calling thread is itself a worker, but one that launches GPU work needs a core beside them."""
        share = inputs.share
        cores = sum({node.id: len(node.cores) for node in engine.pool_nodes(inputs, threadpools)}.values())
        spare = (share.max_threads >= 3) + (share.max_threads >= 8) if on_gpu else 0
        return min(cores, share.max_threads - spare)

    def pools(self, inputs: PlanInputs, placement: Placement) -> Sequence[Pool]:
        return engine.pools(inputs, placement.threadpools, placement.threads)

    def check(self, inputs: PlanInputs, placement: Placement) -> Iterable[Finding]:
        return checks.check(inputs, placement)

    def gpu_obstacles(self, inputs: PlanInputs) -> Iterable[Finding]:
        return checks.check_gpu(inputs) if inputs.share.gpus else ()

    def estimate_memory(self, inputs: PlanInputs, placement: Placement) -> MemoryEstimate:
        return memory.estimate(inputs, placement)

    def speed_constants(self, inputs: PlanInputs, placement: Placement) -> SpeedConstants:
        if placement.on_gpu and is_fused(inputs.model):
            constants = speed.FUSED
        elif placement.on_gpu:
            constants = speed.TORCH_GPU if support.captures_graphs(inputs.model) else speed.TORCH_GPU_EAGER
        else:
            constants = speed.NATIVE if engine.is_native(inputs, on_gpu=False) else speed.TORCH_CPU
        return speed.unbound(constants) if engine.spans_nodes(inputs, placement.threadpools) else constants

    def dense_bytes(self, inputs: PlanInputs, placement: Placement, method: Method) -> float:
        gguf = served_gguf(inputs, placement.method)
        if gguf and gguf.obstacles:
            return super().dense_bytes(inputs, placement, method)
        return engine.dense_bytes(inputs, placement)

    def reasons(self, inputs: PlanInputs, placement: Placement) -> Mapping[str, str]:
        reasons = {}
        if served_gguf(inputs, placement.method) and len(self.methods(inputs)) == 1:
            reasons["method"] = "The GGUF's own. Its weights keep their values, and nothing is converted."
        if placement.on_gpu and placement.threads < inputs.share.max_threads:
            reasons["threads"] = "One on each physical core, less those that drive the GPU."
        if placement.on_gpu and len(inputs.share.gpus) > 1:
            reasons["tensor_parallel"] = "The bundled backend uses one GPU."
        if engine.spans_nodes(inputs, placement.threadpools):
            reasons["threadpools"] = (
                "One pool over all nodes, with unbound memory: one for each does not work here."
            )
        return reasons

    def launch(self, inputs: PlanInputs, placement: Placement) -> Launch:
        profile, installed = inputs.profile, runtime.runtime_of(inputs)
        gguf = served_gguf(inputs, placement.method)
        conversion = None if gguf else conversion_folder(inputs, spec.recipe(placement.method))
        template, sampling = profile_template(profile), profile.sampling.given()
        mtp = drafts.mtp_file(inputs.model, placement)
        config = replace(
            engine.sizing(inputs, placement),
            model=gguf.path if gguf else checkpoint_folder(inputs),
            weights=conversion,
            served_name=inputs.served_name,
            aliases=",".join(profile.server.aliases),
            api_keys_file=profile.server.api_keys_file,
            host=profile.server.host,
            port=profile.server.port,
            cors_origins=",".join(profile.server.cors_origins),
            chat_template=template.path if template else None,
            sampling=json.dumps(sampling) if sampling else "",
            saved_cache=_saved_cache(inputs, placement) if profile.saved_cache_mib else None,
            saved_cache_mib=profile.saved_cache_mib,
            mtp_file=folder / mtp.name if mtp and (folder := inputs.model.source.folder) else None,
            routing_counts=_routing_counts(inputs) if placement.on_gpu else None,
        )
        native, gpu = engine.is_native(inputs, placement.on_gpu), checks.chosen_gpu(inputs)
        python = installed.executable if native else installed.torch_python(placement.on_gpu)
        command = [str(python), "-m", "ktctl.engine", *config.to_arguments(), *profile.extra_args]
        env = visible_gpus(inputs, [gpu.gpu.index]) if gpu and placement.on_gpu else {}
        return Launch(command, env, conversion, template)

    def argument_errors(self, inputs: PlanInputs, placement: Placement) -> Sequence[str]:
        with redirect_stderr(io.StringIO()) as complaint, suppress(SystemExit):
            EngineConfig.from_arguments(["--model", "none", *inputs.profile.extra_args])
        return complaint.getvalue().splitlines()[-1:]

    def find_runtime(self, profile: Profile) -> Runtime:
        return runtime.find_runtime(profile)

    def install_runtime(self, inputs: PlanInputs, placement: Placement, progress: Progress) -> Runtime:
        installed = runtime.runtime_of(inputs)
        if engine.is_native(inputs, placement.on_gpu) or not installed.needs_environment(placement.on_gpu):
            return installed
        return runtime.install_environment(installed, inputs.machine.driver, progress)

    def prepare_weights(self, inputs: PlanInputs, placement: Placement, progress: Progress) -> None:
        # These bring numpy, the kernels and the hub's client, which planning does without.
        from ktctl.engine.convert import BundledEncoder
        from ktctl.weights.download import download, download_gguf, download_side_file
        from ktctl.weights.preparing import download_and_convert
        from ktctl.weights.store import Store

        if gguf := served_gguf(inputs, placement.method):
            download_gguf(gguf.model, gguf.model.gguf[0], progress)
            download_side_file(gguf.model, drafts.mtp_file(gguf.model, placement), progress)
            return
        model, native = inputs.model, engine.is_native(inputs, placement.on_gpu)
        store = Store(inputs.profile.weights.store)
        make_encoder = partial(
            BundledEncoder, model, checkpoint_folder(inputs), placement.method, dense=native
        )
        if native and store.is_ready(model.source, make_encoder()):
            download(model, progress, weights=False)
        else:
            download_and_convert(model, store, make_encoder, progress)


def _chunks(inputs: PlanInputs, sizes: Sequence[int]) -> list[int]:
    """A chunk holds a token of every running request."""
    concurrency = inputs.profile.concurrency
    return [size for size in sizes if size >= concurrency] or [concurrency]


def _saved_cache(inputs: PlanInputs, placement: Placement) -> Path:
    """Named after all that its values and their layout depend on."""
    layers = ("mtp",) * (placement.draft == "mtp")
    types = placement.method, placement.dense_method, placement.kv_cache, placement.on_gpu, *layers
    sizes = placement.context, placement.chunk_size, placement.kv_tokens, inputs.profile.concurrency
    program = __version__, sorted(inputs.machine.cpu.isa), inputs.profile.extra_args
    digest = hashlib.sha256(repr((inputs.model.source.identity, types, sizes, program)).encode()).hexdigest()
    return paths.deployments_dir() / inputs.profile.name / "conversations" / f"kv-{digest[:16]}.json"


def _routing_counts(inputs: PlanInputs) -> Path:
    """One file for a model, whatever its method."""
    name = conversion_name(inputs.model.source, Recipe("bundled", "routing"))
    return paths.cache_dir() / "routing" / f"{name}.json"


BACKEND = Bundled()
