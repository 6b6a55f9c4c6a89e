"""Which models the torch runner serves, and how. The planner reads this, so it imports no torch."""

from packaging.version import Version

from ktctl.findings import Finding, Kind, Rule, Severity
from ktctl.model import Attention, ModelFacts
from ktctl.model.decoder import activation_of, unimplemented_option
from ktctl.model.families import FAMILIES

# Dense layers compute in bfloat16. Nothing needs FP8 units.
MIN_COMPUTE_CAPABILITY = 8.0

UNSUPPORTED = Rule(
    "torch-runner-unsupported",
    Kind.UNSUPPORTED_MODEL,
    "The model has a kind of expert or attention that the bundled backend does not implement.",
    "Set `backend` to llama.cpp or ktransformers, if one of them supports the model.",
)
UNTESTED = Rule(
    "torch-runner-untested",
    Kind.UNSUPPORTED_MODEL,
    "The bundled backend has not been tested with this architecture, and runs it as transformers builds it.",
    "Keep `verify.known_answer` on. Loading stops if transformers lacks the architecture.",
    Severity.WARNING,
)
RUNS_EAGERLY = Rule(
    "torch-runner-eager",
    Kind.PERFORMANCE,
    "Decoding cannot be captured in a CUDA graph, so each layer costs 2 to 3 ms of Python a token.",
    "Compare with `backend: llama.cpp` or `backend: ktransformers`.",
    Severity.WARNING,
)
STALLED = Rule(
    "expert-workers-stalled",
    Kind.NUMA_THREADS,
    "The CPU's expert workers did not answer in time.",
    "See whether the machine is swapping or another program holds these CPUs, then start the server again.",
)
NOT_PINNED = Rule(
    "experts-not-pinned",
    Kind.DRIVER_CUDA,
    "The GPU's driver would not pin the experts in RAM, from where the expert cache copies them.",
    "Set `placement.expert_cache: off`.",
)
OUT_OF_VRAM = Rule(
    "torch-runner-out-of-vram",
    Kind.GPU_OOM,
    "The GPU ran out of memory.",
    "Stop other programs that use the GPU, or lower `resources.vram_gib` so that the plan leaves them room.",
)
NO_CUDA = Rule(
    "torch-runner-no-cuda",
    Kind.DRIVER_CUDA,
    "The plan uses a GPU, but this torch cannot reach one.",
    "Install a CUDA build of torch that the driver supports, or set `resources.gpus: []`.",
)

# By the name under which transformers builds them.
TESTED_FAMILIES = frozenset(each.transformers_type or each.model_types[0] for each in FAMILIES if each.tested)
# Their frequencies change with the longest position in a batch, which would mix up its requests.
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


def family(model: ModelFacts) -> str:
    """The `model_type` under which transformers builds the language model."""
    return model.family.transformers_type or model.text_model_type


def is_tested(model: ModelFacts) -> bool:
    return model.family.tested


def captures_graphs(model: ModelFacts) -> bool:
    """Untested code may branch on a tensor's value, which a replayed graph would silently get wrong."""
    return is_tested(model)


def outdated_transformers(model: ModelFacts, version: str) -> str | None:
    """Says so, if the fallback needs a newer release for this model."""
    since = model.family.transformers_since
    if not since or Version(version).release >= Version(since).release:
        return None
    return f"{model.text_model_type} needs transformers {since} or later, and {version} is installed."


def check_model(model: ModelFacts, on_gpu: bool) -> list[Finding]:
    name = model.text_model_type
    if feature := _missing_feature(model):
        return [UNSUPPORTED.finding(f"{name} has {feature}, which the bundled backend does not implement.")]
    findings = []
    if not is_tested(model):
        findings.append(UNTESTED.finding(f"The bundled backend has not been tested with {name}."))
    if on_gpu and not captures_graphs(model):
        findings.append(RUNS_EAGERLY.finding(f"{name} decodes eagerly, without CUDA graphs."))
    return findings


def _missing_feature(model: ModelFacts) -> str | None:
    if model.family.unimplemented:
        return model.family.unimplemented
    if option := unimplemented_option(model):
        return option
    if model.hidden_act not in ("silu", "swish") and (model.family.fused or not activation_of(model).cubic):
        return f"experts with the activation {model.hidden_act}"
    if model.chunked_attention:
        return "chunked attention"
    if not is_tested(model) and any(layer.attention is Attention.LINEAR for layer in model.layers):
        return "recurrent layers other than Qwen's and GLM's"
    if not is_tested(model) and model.index_head_dim:
        return "a sparse-attention indexer other than DeepSeek's, GLM's and Qwen's"
    if model.rope_type in _LENGTH_DEPENDENT_ROPE:
        return f"{model.rope_type} RoPE scaling"
    return None
