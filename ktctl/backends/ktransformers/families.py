"""What SGLang needs to be told about each architecture."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ktctl.model import ModelFacts


@dataclass(frozen=True)
class Family:
    tool_parser: str | None = None
    reasoning_parser: str | None = None  # used only if the chat template makes the model think
    always_thinks: bool = False
    since: str = "0"  # the first sglang-kt with it, if that is not every one
    attention: str | None = None  # where it is not chosen by the GPU
    page_size: int = 1
    kv_cache: str | None = None  # the only type that it takes
    tensor_parallel: tuple[int, ...] | None = None
    native_only: bool = False  # its activation is clamped, which only its own format's kernel does
    arguments: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)


UNKNOWN = Family()
_QWEN = Family("qwen25", "qwen3")
_QWEN_HYBRID = replace(_QWEN, attention="triton")
_GLM = Family("glm47", "glm45", always_thinks=True)
_KIMI = Family("kimi_k2", "kimi_k2", attention="flashinfer")
DEEPSEEK_V4 = Family(
    "deepseekv4",
    "deepseek-v4",
    always_thinks=True,
    since="0.6.2",
    attention="compressed",
    page_size=256,
    kv_cache="fp8_e4m3",
    native_only=True,
)
GLM5_NEXT = replace(
    _GLM, since="0.7.0.post1", attention="nsa", page_size=64, tensor_parallel=(1, 2, 4, 8), native_only=True
)
_FAMILIES = {
    "mixtral": Family("mistral"),
    "qwen2_moe": Family("qwen25"),
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5_moe": replace(_QWEN_HYBRID, tool_parser="qwen3_coder"),
    "deepseek_v2": Family(attention="triton"),
    "deepseek_v3": Family("deepseekv3", "deepseek-r1", attention="triton"),
    "deepseek_v32": Family(
        "deepseekv32", "deepseek-v3", True, page_size=64, arguments={"--fp8-gemm-backend": "triton"}
    ),
    "deepseek_v4": DEEPSEEK_V4,
    "kimi_k2": _KIMI,
    "kimi_k25": _KIMI,
    "glm4_moe": _GLM,
    "glm4_moe_lite": _GLM,
    "glm_moe_dsa": replace(
        _GLM,
        page_size=64,
        arguments={"--fp8-gemm-backend": "cutlass"},
        env={"SGLANG_ENABLE_JIT_DEEPGEMM": "0", "PYTORCH_ALLOC_CONF": "expandable_segments:True"},
    ),
    "glm5_next": GLM5_NEXT,
    "minimax_m2": Family("minimax-m2", "minimax-append-think", True, tensor_parallel=(1, 2, 4)),
    "minimax_m3": Family(
        "minimax-m3",
        "minimax-m3",
        always_thinks=True,
        since="0.6.3",
        native_only=True,
        arguments={"--quantization": "mxfp8", "--moe-runner-backend": "triton"},
    ),
}
# kt-kernel computes down(silu(gate x) * up x) and weights the result; these do something else.
OTHER_EXPERTS = {
    "gpt_oss": "have biases and an activation of their own",
    "llama4": "take the router's weight on their input",
}
# Their experts' tensors have names that only ktctl's converter knows.
OTHER_TENSOR_NAMES = frozenset({"granitemoe", "granitemoehybrid", "granitemoeshared"})


def family_of(model: ModelFacts) -> Family:
    if model.architecture.startswith("MiniMaxM3"):
        return _FAMILIES["minimax_m3"]
    return _FAMILIES.get(model.model_type, UNKNOWN)


def is_multimodal(model: ModelFacts) -> bool:
    return model.architecture.endswith("ConditionalGeneration")


def parsers(model: ModelFacts, template: str | None) -> tuple[str | None, str | None]:
    """The tool-call and reasoning parsers. Models of one architecture differ here, so the template decides.

    SGLang files a whole answer under reasoning if it has that parser for a model that does not think.
    Until the template is downloaded, the model's name stands in for it.
    """
    family = family_of(model)
    tool, reasoning = family.tool_parser, family.reasoning_parser
    if template is None:
        name = model.source.name.rpartition("/")[2].lower()
        template = "<function=" if "coder" in name else ""
        thinks = "r1" in name if tool == "deepseekv3" else not ("instruct" in name or "coder" in name)
    else:
        thinks = "enable_thinking" in template or "<think>" in template.rpartition("add_generation_prompt")[2]
    if tool == "qwen25" and "<function=" in template:
        tool = "qwen3_coder"
    elif tool == "deepseekv3" and "thinking" in template:
        tool, reasoning, thinks = "deepseekv31", "deepseek-v3", True
    elif model.model_type == "glm4_moe" and "}</arg_key><arg_value>" not in template:
        tool = "glm45"  # GLM-4.7 dropped the line breaks inside a call
    return tool, reasoning if thinks or family.always_thinks else None
