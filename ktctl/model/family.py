"""The record that describes a model family. `families.py` has one for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

QkNorm = Literal["none", "head", "layer"]  # an RMS norm over each head, or over all heads together
Scoring = Literal["softmax", "sigmoid"]


@dataclass(frozen=True)
class KTransformersRecipe:
    """What SGLang must be told about a family."""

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


@dataclass(frozen=True)
class GgufLayout:
    """What llama.cpp's converter does to a family, beyond renaming its tensors."""

    config: Mapping[str, Any] = field(default_factory=dict)  # what the file leaves to llama.cpp's code
    paired_rotary_rows: bool = False  # of queries and keys: the two that rotate together are made adjacent
    tiled_value_heads: bool = False  # DeltaNet's are ordered so that head j has key head j % key_heads
    names: Mapping[str, str] = field(default_factory=dict)  # from `gguf_names.py`, in place of most roles


@dataclass(frozen=True, eq=False)
class Family:
    """What an architecture's code fixes, and its config does not say. The defaults suit an unknown one."""

    model_types: tuple[str, ...] = ()  # in config.json
    transformers_type: str | None = None  # under which transformers builds the language model, if another
    transformers_since: str | None = None  # the oldest release that ktctl runs it with, if not every one
    architecture_prefix: str | None = None  # identifies it whatever its `model_type`
    gguf_architecture: str | None = None
    converts_to_gguf: bool = True  # False where the llama.cpp that ktctl builds is known not to

    # The optional config keys that its code reads, with transformers' defaults. It ignores the others.
    options: Mapping[str, Any] = field(default_factory=dict)
    # transformers' defaults for the keys that say which layers are dense, linear or windowed, and for sizes.
    layer_defaults: Mapping[str, int] = field(default_factory=dict)

    # Attention and norms. Latent attention, indexers and DeltaNet show in the config.
    qk_norm: QkNorm | None = None  # None leaves it to `use_qk_norm`
    qkv_bias: bool = False
    output_gate: bool = False
    attention_sinks: bool = False
    window_switch: str | None = None  # the key that turns sliding windows on
    alternating_windows: bool = False  # without `layer_types`, only even layers have one
    interleaved_rope: bool = False
    interleaved_indexer_rope: bool = False
    norm_offset: float = 0.0  # RMS norms scale by this plus their weight

    # Router and experts.
    scoring: Scoring = "softmax"
    normalize_top_k: bool = True  # unless `norm_topk_prob` is among the options
    shared_experts: int = 0  # where the config gives no number
    plain_router: bool = True  # a softmax or sigmoid of the experts' own input, which prefetching can guess
    parallel_mlp: bool = False  # a dense MLP runs beside the experts, and each result has a norm of its own
    biases: bool = False  # on the router, the experts and attention's output
    up_offset: float = 0.0  # added to an expert's up projection

    # Tensor names: those of `tensor_names.LAYER_TENSORS` that it has in another way, and its routed experts'.
    tensors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    expert_tensors: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # two if a layer's are fused
    interleaved_gate_up: bool = False  # the rows of a fused tensor alternate

    # Multi-token prediction (MTP) layers.
    mtp_layers: int = 0  # where the config gives no number
    mtp_embeddings: bool = False  # each has a copy of the embeddings and the head

    # Text. Models of one family differ in their tool calls, so the chat template chooses among the formats.
    tool_formats: tuple[str, ...] = ()  # names in `engine/text/tool_formats.py`
    # Where the tokenizer is Python code over a `tiktoken.model`: its rule's name in `gguf_splitting.py`.
    tiktoken_splitting: str | None = None

    # The bundled backend.
    tested: bool = False  # the tests compare the torch runner with unmodified transformers
    fused: bool = False  # ktctl's own GPU layers cover it
    native: bool = False  # so does the native runner
    gguf: GgufLayout | None = None  # None if it cannot be served from a GGUF
    unimplemented: str | None = None  # what it has that no runner does

    # The KTransformers backend.
    ktransformers: KTransformersRecipe | None = None
    # kt-kernel computes down(silu(gate x) * up x) and weights the result. What these experts do instead:
    kt_kernel_mismatch: str | None = None
    kt_kernel_finds_experts: bool = True  # by their tensors' names

    @property
    def tokenizer_files(self) -> tuple[str, ...]:
        """The bundled engine reads the first of these that a checkpoint has."""
        return ("tokenizer.json", "tiktoken.model") if self.tiktoken_splitting else ("tokenizer.json",)
