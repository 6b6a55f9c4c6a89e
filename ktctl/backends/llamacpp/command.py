"""llama-server's command line, in the flags that this binary has."""

from pathlib import Path

from ktctl.backends.arguments import flags_in, keys_by_flag
from ktctl.backends.chat_template import profile_template
from ktctl.backends.interface import PlanInputs
from ktctl.backends.llamacpp import devices, drafts, expert_cache, memory
from ktctl.backends.llamacpp.files import gguf_of, origin_of, projector_of
from ktctl.backends.llamacpp.options import MemoryOptions, options_for
from ktctl.model.facts import ModelTask
from ktctl.profile import Profile
from ktctl.profile.placement import Placement

KEY_VARIABLE = "LLAMA_API_KEY"
SLOT_LIMIT_FLAG = "--kv-unified-per-slot"
OFFLOAD_BATCH = 32  # from this many tokens up, by default, a GPU takes over the experts that are in RAM
VALUE_FLAGS = {
    "model": "--model -m",
    "context": "--ctx-size -c",
    "concurrency": "--parallel -np",
    "placement.threads": "--threads -t",
    "placement.chunk_size": "--ubatch-size -ub",
    "placement.kv_cache": "--cache-type-k -ctk",
    "server.host": "--host",
    "server.port": "--port",
    "server.served_name": "--alias -a",
}
_OTHER_FLAGS = {
    "model": "-mu --model-url -hf -hfr --hf-repo -hff --hf-file -dr --docker-repo",
    "placement.chunk_size": "-b --batch-size",
    "placement.kv_cache": "-ctv --cache-type-v",
    "placement.gpu_expert_layers": "-ngl --gpu-layers --n-gpu-layers -cmoe --cpu-moe -ncmoe --n-cpu-moe "
    "-ot --override-tensor -fit --fit",
    "placement.gpu_prefill_threshold": "--op-offload --no-op-offload",
    "resources.gpus": "-ts --tensor-split -dev --device -mg --main-gpu",
    "resources.numa_nodes": "--numa -C --cpu-mask -Cr --cpu-range",
    "server.api_key_env": "--api-key --api-key-file",
}
PLANNED_FLAGS = keys_by_flag(VALUE_FLAGS, _OTHER_FLAGS)
FILE_FLAGS = (
    *("--chat-template-file", "--grammar-file", "--json-schema-file", "-jf", "--lora", "--control-vector"),
    *("--mmproj", "-mm", "--model-draft", "-md", "--ssl-key-file", "--ssl-cert-file", "--slot-save-path"),
)
DROPPED_VARIABLES = ("LLAMA_*", "GGML_*", "OMP_*", "GOMP_*", "CUDA_LAUNCH_BLOCKING")

_ALL_LAYERS = "999"
_LOGICAL_BATCH = 2048
_SAMPLING_FLAGS = {
    "temperature": "--temp",
    "repetition_penalty": "--repeat-penalty",
}  # where the names differ


def command_line(inputs: PlanInputs, placement: Placement, model_file: Path, cpus: list[int]) -> list[str]:
    profile, options = inputs.profile, options_for(inputs, placement)
    return [
        str(options.binary.executable),
        *("--model", str(model_file), "--alias", inputs.served_name),
        *("--host", profile.server.host, "--port", str(profile.server.port)),
        *_context_arguments(inputs, placement),
        *("--parallel", str(profile.concurrency)),
        *("--batch-size", str(max(placement.chunk_size, _LOGICAL_BATCH))),
        *("--ubatch-size", str(placement.chunk_size)),
        *("--cache-type-k", placement.kv_cache, "--cache-type-v", placement.kv_cache),
        *("--threads", str(placement.threads)),
        *_cpu_arguments(inputs, placement, cpus),
        *_gpu_arguments(inputs, placement, options),
        *expert_cache.arguments(inputs, placement),
        *drafts.arguments(placement, gguf_of(inputs, placement.method)),
        *_projector_arguments(inputs),
        *_defaults(inputs, options),
        *_chat_arguments(profile),
        *profile.extra_args,
    ]


def _context_arguments(inputs: PlanInputs, placement: Placement) -> list[str]:
    """Without a shared pool, the context is divided among the slots."""
    each = memory.slot_tokens(placement.context)
    if pool := memory.pool_tokens(inputs, placement):
        return ["--ctx-size", str(pool), "--kv-unified", SLOT_LIMIT_FLAG, str(each)]
    return ["--ctx-size", str(each * inputs.profile.concurrency)]


def _projector_arguments(inputs: PlanInputs) -> list[str]:
    file, folder = projector_of(inputs), origin_of(inputs).source.folder
    if not (file and folder):
        return []
    return ["--mmproj", str(folder / file.name)]


def _chat_arguments(profile: Profile) -> list[str]:
    sampling, template = profile.sampling.given(), profile_template(profile)
    biases = sampling.pop("logit_bias", {})
    pairs = [
        *((_SAMPLING_FLAGS.get(key, f"--{key.replace('_', '-')}"), value) for key, value in sampling.items()),
        *(("--logit-bias", f"{token}{bias:+f}") for token, bias in biases.items()),
        *([("--chat-template-file", template.path)] if template else ()),
    ]
    return [str(word) for pair in pairs for word in pair]


def _cpu_arguments(inputs: PlanInputs, placement: Placement, cpus: list[int]) -> list[str]:
    nodes = len(inputs.machine.cpu_nodes)
    cores = len(inputs.share.cores)
    # Over several nodes a mask would cost the spreading of pages that --numa brings.
    leaves_cores = nodes == 1 and (inputs.profile.placement.threads or cores) < cores
    if leaves_cores or cores < inputs.machine.physical_cores or placement.threadpools < nodes:
        return ["--cpu-mask", f"{sum(1 << cpu for cpu in set(cpus)):x}", "--cpu-strict", "1"]
    return ["--numa", "distribute"] if nodes > 1 else []


def _gpu_arguments(inputs: PlanInputs, placement: Placement, options: MemoryOptions) -> list[str]:
    if not (placement.on_gpu and inputs.share.gpus):
        return ["--gpu-layers", "0", *(("--device", "none") if options.binary.has("--device") else ())]
    arguments = ["--gpu-layers", _ALL_LAYERS, *devices.arguments(inputs)]
    if not placement.gpu_prefill_threshold:
        arguments.append("--no-op-offload")
    shares = [len(layers) for layers in memory.layer_split(inputs, placement).layers]
    if len(shares) > 1:
        shares[-1] += 1  # the output layer counts as one
        arguments += ["--tensor-split", ",".join(map(str, shares))]
    on_gpu = memory.gpu_expert_layers(inputs, placement)
    on_cpu = [layer for layer in inputs.model.moe_layers if layer not in on_gpu]
    if not on_cpu:
        return arguments
    layers = "|".join(map(str, on_cpu))
    if inputs.model.is_dense:
        return [*arguments, "--override-tensor", rf"blk\.({layers})\.ffn_(gate|up|down)\.=CPU"]
    if options.binary.has("--n-cpu-moe") and min(on_gpu, default=on_cpu[-1]) >= on_cpu[-1]:
        return [*arguments, "--n-cpu-moe", str(on_cpu[-1] + 1)]
    return [*arguments, "--override-tensor", rf"blk\.({layers})\.ffn_.*_exps=CPU"]


def _defaults(inputs: PlanInputs, options: MemoryOptions) -> list[str]:
    """Each is left out if the binary lacks it, or `extra_args` has it or a flag listed beside it."""
    binary, given = options.binary, set(flags_in(inputs.profile.extra_args))
    takes_value = binary.has("--fit") if binary.flash_takes_value is None else binary.flash_takes_value
    wanted = [
        (["--fit", "off"], ""),
        (["--cache-ram", "0"], "-cram"),  # 8 GiB by default, on top of everything else
        (["--ctx-checkpoints", str(memory.CHECKPOINTS)], "-ctxcp --swa-checkpoints"),
        (["--jinja"], "--no-jinja"),
        (["--metrics"], ""),
        (["--no-webui"], "--webui --ui --no-ui"),
        (["--offline"], ""),
    ]
    if origins := inputs.profile.server.cors_origins:
        wanted.append((["--cors-origins", "*" if "*" in origins else ",".join(origins)], ""))
    if not options.repacks:
        wanted.append((["--no-repack"], "-nr"))
    chosen = [(words, others) for words, others in wanted if binary.has(words[0])]
    chosen.append((["--flash-attn", "on"] if takes_value else ["--flash-attn"], "-fa"))
    if inputs.model.task is ModelTask.RERANK:
        chosen.append((["--reranking"], "--rerank --embedding --embeddings"))
    elif inputs.model.pooling:
        chosen += [(["--embeddings"], "--embedding"), (["--pooling", inputs.model.pooling], "")]
    if not options.maps:
        unmapped = ["--load-mode", "none"] if binary.has("--load-mode") else ["--no-mmap"]
        chosen.append((unmapped, "--no-mmap --load-mode -lm"))
    return [
        word for words, others in chosen if given.isdisjoint([words[0], *others.split()]) for word in words
    ]
