"""The bundled backend's rules, applied."""

import shlex
from collections.abc import Iterator
from functools import lru_cache

from ktctl.backends.arguments import flags_in, value_of
from ktctl.backends.bundled import engine, rules
from ktctl.backends.bundled.gguf import served_gguf
from ktctl.backends.bundled.runtime import runtime_of
from ktctl.backends.installs import python_in
from ktctl.backends.interface import PlanInputs
from ktctl.backends.share import GpuShare
from ktctl.engine import spec
from ktctl.engine.runners.torch import support
from ktctl.engine.runners.torch.spec import caches_experts, is_fused
from ktctl.findings import Finding
from ktctl.machine.checks import check_machine
from ktctl.machine.rules import NO_VECTOR_UNITS
from ktctl.profile.placement import Placement
from ktctl.units import format_bytes
from ktctl.weights.rules import UNREADABLE_FORMAT

PLANNED_FLAGS = {
    "--model": "model",
    "--weights": "weights.store",
    "--served-name": "server.served_name",
    "--aliases": "server.aliases",
    "--api-keys-file": "server.api_keys_file",
    "--runner": "",
    "--host": "server.host",
    "--port": "server.port",
    "--cors-origins": "server.cors_origins",
    "--sampling": "sampling",
    "--context": "context",
    "--concurrency": "concurrency",
    **{f"--{key.replace('_', '-')}": f"placement.{key}" for key in engine.ENGINE_KEYS},
    "--mtp-file": "placement.draft",
    "--prefix-cache-tokens": "",
    "--saved-cache": "saved_cache_mib",
    "--saved-cache-mib": "saved_cache_mib",
    "--pools": "placement.threads and placement.threadpools",
    "--device": "resources.gpus",
}
FREE_FLAGS = ("--cache-misses", "--chat-template", "--isa", "--routing-counts")


def chosen_gpu(inputs: PlanInputs) -> GpuShare | None:
    """The one with the most memory, of those that are new enough if any is."""
    gpus = inputs.share.gpus
    return next((gpu for gpu in gpus if _is_new_enough(gpu)), gpus[0] if gpus else None)


def _is_new_enough(gpu: GpuShare) -> bool:
    capability = gpu.gpu.compute_capability
    return capability >= support.MIN_COMPUTE_CAPABILITY if capability else gpu.runs_cuda


def check(inputs: PlanInputs, placement: Placement) -> Iterator[Finding]:
    gguf = served_gguf(inputs, placement.method)
    yield from gguf.obstacles if gguf else ()
    yield from _check_inputs(inputs, placement.on_gpu)
    name, precision = inputs.model.source.name, inputs.model.expert_precision
    if inputs.model.gguf_only:
        if not gguf:
            yield UNREADABLE_FORMAT.finding(
                f"{name} is a GGUF, which is served as it is and not converted to {placement.method}.",
                fix="Remove placement.method.",
                changes={"placement.method": None},
            )
    elif not spec.ENCODINGS[placement.method].can_pack(precision):
        message = f"The experts of {name} are {precision.format}, which {placement.method} cannot keep."
        yield rules.METHOD_CHECKPOINT.finding(message, changes={"placement.method": "int8"})
    for key, offer in engine.offers(inputs, placement.on_gpu).items():
        value, taken = getattr(placement, key), [*offer.values, *offer.pinnable]
        if not offer.for_context and value not in (*taken, None):  # a size may be any
            message = f"{key} is {value}, but the bundled backend's is {' or '.join(map(str, taken))} here."
            yield rules.BAD_VALUE.finding(
                f"{message} {offer.hint}".strip(), changes={f"placement.{key}": None}
            )
    if (
        placement.expert_cache == "on"
        and placement.on_gpu
        and placement.gpu_experts < inputs.model.num_experts
        and not caches_experts(inputs.model, engine.sizing(inputs, placement))
    ):
        kept = f" beside resident_experts {placement.resident_experts}" * bool(placement.resident_experts)
        yield rules.BAD_VALUE.finding(
            f"gpu_experts {placement.gpu_experts} leaves no room for an expert cache{kept}.",
            changes={"placement.expert_cache": None, "placement.resident_experts": None},
        )
    if placement.chunk_size < (concurrency := inputs.profile.concurrency):
        message = f"chunk_size {placement.chunk_size} cannot hold a token for each of {concurrency} requests."
        yield rules.BAD_VALUE.finding(message, changes={"placement.chunk_size": None})


@lru_cache(maxsize=16)
def _check_inputs(inputs: PlanInputs, on_gpu: bool) -> list[Finding]:
    return [
        *_check_model(inputs, on_gpu),
        *(check_gpu(inputs) if on_gpu else ()),
        *_check_arguments(inputs),
        *(finding for finding in check_machine(inputs.machine) if finding.id == NO_VECTOR_UNITS.id),
    ]


def _check_model(inputs: PlanInputs, on_gpu: bool) -> Iterator[Finding]:
    model = inputs.model
    if not (model.expert_precision.is_readable or model.gguf_only):
        stored = model.expert_precision.label or model.expert_precision.format
        message = f"{model.source.name} is stored as {stored}, which the bundled backend cannot convert."
        yield UNREADABLE_FORMAT.finding(message, changes={"backend": None})
        return
    if not engine.is_native(inputs, on_gpu):
        yield from support.check_model(model, on_gpu)
        yield from _check_transformers(inputs, on_gpu)
    if model.packs_ngrams:
        message = f"The n-gram table of {model.source.name} is neither floats nor FP8."
        yield UNREADABLE_FORMAT.finding(message)
    elif ngrams := model.ngrams:
        yield rules.NGRAMS_ON_DISK.finding(
            f"The n-gram table takes {format_bytes(model.ngram_bytes)} of disk and no memory. "
            f"Each token reads {len(ngrams.layers) * ngrams.heads} rows of it."
        )
    names = {file.name for file in model.source.support_files}
    # With no weights listed there is only a config to go by.
    if model.source.shards and names and names.isdisjoint(readable := model.family.tokenizer_files):
        yield rules.NO_TOKENIZER.finding(f"{model.source.name} has no {' or '.join(readable)}.")


def _check_transformers(inputs: PlanInputs, on_gpu: bool) -> Iterator[Finding]:
    """The fused layers do without it, and a runtime that is still to be made gets the newest."""
    model, runtime = inputs.model, runtime_of(inputs)
    torch = None if on_gpu and is_fused(model) else runtime.torch(on_gpu)
    if not (
        torch and torch.transformers and (message := support.outdated_transformers(model, torch.transformers))
    ):
        return
    if runtime.needs_environment(on_gpu) and not runtime.adopted:
        fix = f"Delete {runtime.environment}, so that ktctl installs a current one."
    else:
        python = python_in(runtime.adopted) if runtime.adopted else runtime.executable
        upgrade = [str(python), "-m", "pip", "install", f"transformers>={model.family.transformers_since},<6"]
        fix = f"Run `{shlex.join(upgrade)}`."
    yield rules.OLD_TRANSFORMERS.finding(message, fix=fix)


def check_gpu(inputs: PlanInputs) -> Iterator[Finding]:
    gpu, runtime = chosen_gpu(inputs), runtime_of(inputs)
    if gpu and not _is_new_enough(gpu):
        capability = gpu.gpu.compute_capability
        why = f"has compute capability {capability}; 8.0 is needed" if capability else "does not run CUDA"
        yield rules.GPU_TOO_OLD.finding(f"{gpu.gpu.name} {why}.")
    torch = runtime.gpu_torch
    if torch and torch.cuda is None:
        where = runtime.adopted or runtime.environment
        yield support.NO_CUDA.finding(f"The torch in {where} was built without CUDA.")
    elif torch and (mismatch := torch.driver_mismatch(inputs.machine.driver)):
        if runtime.needs_environment(on_gpu=True) and not runtime.adopted:
            other = f"delete {runtime.environment}, so that ktctl installs a torch for this one"
        else:
            other = "install a build of torch for the driver's CUDA"
        fix = f"Upgrade the driver, or {other}. Then run `ktctl up --update`."
        yield support.NO_CUDA.finding(mismatch, fix=fix)


def _check_arguments(inputs: PlanInputs) -> Iterator[Finding]:
    arguments = inputs.profile.extra_args
    for flag in flags_in(arguments):
        if flag not in (*FREE_FLAGS, *PLANNED_FLAGS):
            yield rules.BAD_VALUE.finding(
                f"extra_args holds {flag}, which the bundled backend does not have.",
                fix=f"It takes {', '.join(FREE_FLAGS)}. Name the backend that the flag is meant for.",
            )
        elif flag in FREE_FLAGS and not value_of(arguments, flag):
            yield rules.BAD_VALUE.finding(f"In extra_args, {flag} lacks its value.")
    if value_of(arguments, "--cache-misses") not in (None, "", "copy", "split"):
        yield rules.BAD_VALUE.finding("In extra_args, --cache-misses takes copy or split.")
