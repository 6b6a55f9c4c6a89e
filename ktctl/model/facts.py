"""What a checkpoint is: its shape, sizes and origin. Plain data, cheap to import."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ktctl.model.families import find_text_family
from ktctl.model.family import Family


class Attention(StrEnum):
    FULL = "full"
    SLIDING = "sliding"  # also chunked attention, which likewise looks back over a window
    LINEAR = "linear"  # a recurrent state in place of a KV cache


class Format(StrEnum):
    """How weights are stored."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8_BLOCK = "fp8-block"
    FP8_CHANNEL = "fp8-channel"
    FP8_TENSOR = "fp8-tensor"
    MXFP4 = "mxfp4"
    COMPRESSED_INT4 = "compressed-int4"
    GPTQ_INT4 = "gptq-int4"
    AWQ_INT4 = "awq-int4"
    NVFP4 = "nvfp4"
    GGUF = "gguf"
    OTHER = "other"  # bitsandbytes, MLX and the like


class ModelTask(StrEnum):
    """What a model does with a text."""

    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"


@dataclass(frozen=True)
class Precision:
    format: Format
    bits: float  # for one weight, with its share of the scales
    block: tuple[int, int] | None = None  # the rows and columns under one scale, if it is not a whole row
    symmetric: bool = True
    reordered: bool = False  # groups follow activation order (GPTQ's desc_act)
    label: str = ""  # the config's or the file's own name for it

    @property
    def is_float(self) -> bool:
        return self.format in (Format.FP32, Format.FP16, Format.BF16)

    @property
    def is_fp8(self) -> bool:
        return self.format in (Format.FP8_BLOCK, Format.FP8_CHANNEL, Format.FP8_TENSOR)

    @property
    def is_readable(self) -> bool:
        """Whether ktctl's own converter can dequantize it."""
        return self.format not in (Format.GGUF, Format.OTHER)


@dataclass(frozen=True)
class Layer:
    moe: bool
    attention: Attention
    kv_bytes: int = 0  # for one token, at 16 bits
    window: int | None = None  # `kv_bytes` are needed for this many tokens only
    index_bytes: int = 0  # for every token: a sparse-attention indexer's FP8 key, and compressed history
    state_bytes: int = 0  # for one request: the recurrent and convolution state


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA). Its cache is not divided among GPUs."""

    kv_rank: int
    query_rank: int | None
    rope_dim: int


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

    key_heads: int  # queries have as many
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int
    channel_decay: bool = False  # Kimi Delta Attention: each channel of a key has its own decay
    # In the output projection's columns, value head j belongs to key head j % key_heads, as in some GGUFs.
    tiled_output: bool = field(default=False, kw_only=True)

    @property
    def value_channels(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_channels

    @property
    def state_size(self) -> int:
        """The elements of one layer's recurrent state: a matrix for each value head."""
        return self.value_channels * self.key_dim

    def state_bytes(self, conv_tokens: int, conv_element_bytes: int = 2) -> int:
        """One layer's float32 state for one sequence, with that many tokens' inputs to the convolution."""
        return 4 * self.state_size + conv_tokens * self.channels * conv_element_bytes


@dataclass(frozen=True)
class NgramEmbeddings:
    """Qwen4's per-layer embeddings: hashes of the last few tokens choose rows of a table."""

    layers: tuple[int, ...]  # each has a table, and adds its rows to the residual streams before all else
    order: int  # the longest n-gram
    heads: int  # rows that a token reads from a table, equally many for each length from 2
    width: int  # of those rows together
    conv_kernel: int  # dilated by `order`
    boundary: int  # the token that no n-gram reaches past

    @property
    def conv_tokens(self) -> int:
        """The earlier tokens that the convolution reaches."""
        return (self.conv_kernel - 1) * self.order


@dataclass(frozen=True)
class Parameters:
    """Counts over all layers."""

    routed_experts: int
    shared_experts: int
    attention: int  # with linear attention and indexers
    other_dense: int  # dense MLPs, routers and norms
    embeddings: int
    head: int  # 0 when it is tied to the embeddings
    unserved: int = 0  # stored, but not loaded to serve text: MTP layers and vision towers
    ngram_tables: int = 0  # left on disk

    @property
    def dense_layers(self) -> int:
        """What every token passes through, between the embeddings and the head."""
        return self.shared_experts + self.attention + self.other_dense

    @property
    def total(self) -> int:
        return self.routed_experts + self.dense_layers + self.embeddings + self.head + self.ngram_tables


@dataclass(frozen=True)
class ModelFile:
    name: str  # relative to the model's folder
    size: int | None  # some hub mirrors give none
    present: bool = False
    sha256: str | None = None


class GgufTensor(NamedTuple):
    type: str
    shape: tuple[int, ...]  # innermost first, as ggml has it
    nbytes: int
    offset: int  # in its split


@dataclass(frozen=True)
class GgufContents:
    """From the headers of a GGUF file and its splits."""

    architecture: str
    type: str
    expert_bytes: tuple[int, ...]  # of the routed experts, for each served layer
    dense_bytes: tuple[int, ...]  # of the rest of each served layer
    embedding_bytes: int
    head_bytes: int
    expert_types: tuple[str, ...]  # the ggml types of the routed experts, most bytes first
    latent_cache: bool  # has attn_k_b tensors, without which an MLA model caches every head
    ngram_bytes: int = 0  # of a table that is read from the file as it is needed
    mtp_bytes: int = 0  # of the layers after the last served one
    tokenizer: str = ""  # its rule for splitting text, or its kind if that has no such rule
    fork_type: str | None = None  # of a tensor that only ik_llama.cpp reads
    tensors: Mapping[str, GgufTensor] = field(default_factory=dict, hash=False, repr=False)


@dataclass(frozen=True)
class GgufVariant:
    """One quantization on offer."""

    type: str  # Q4_K_M, UD-Q2_K_XL
    files: tuple[ModelFile, ...]  # splits in order
    bytes: int  # estimated where the hub gives no sizes
    contents: GgufContents | None = None

    @property
    def download_bytes(self) -> int:
        return missing_bytes(self.files, self.bytes)


@dataclass(frozen=True)
class Source:
    """Where a model comes from."""

    name: str = "model"  # the Hub id, or the local path
    folder: Path | None = None  # where its files are, or will be once downloaded
    repo: str | None = None  # None for a local model
    commit: str | None = None
    identity: str = ""  # changes when the weights do: the commit, or a digest of the local files
    support_files: tuple[ModelFile, ...] = ()  # config, tokenizer, chat template, model code
    shards: tuple[ModelFile, ...] = ()  # the safetensors files
    revision: str = "main"  # as it was asked for


@dataclass(frozen=True)
class ModelFacts:
    model_type: str  # the top level's: qwen3_5_moe, kimi_k25
    text_model_type: str  # the language model's, where configs nest: qwen3_5_moe_text, kimi_k2
    architecture: str  # Qwen3MoeForCausalLM; empty if the config names none
    hidden_size: int
    vocab_size: int
    max_context: int
    layers: tuple[Layer, ...]  # those that are served
    num_heads: int
    num_kv_heads: int
    head_dim: int  # of a query; for MLA, with its rotary part
    value_head_dim: int
    num_experts: int
    experts_per_token: int
    expert_width: int
    shared_width: int  # all shared experts of a layer together; 0 if none
    dense_width: int  # of the MLP in layers without experts; 0 if there are none
    parameters: Parameters
    expert_precision: Precision
    dense_precision: Precision  # of attention and MLP matrices; embeddings and head are never quantized
    checkpoint_bytes: int  # all safetensors, from their sizes where known and else from the config
    latent: LatentAttention | None = None
    global_head_dim: int = 0  # where layers without a window have wider heads
    index_head_dim: int = 0  # of the sparse-attention indexer; 0 if none
    index_heads: int = 0
    index_top_k: int = 0  # the tokens that the indexer selects
    index_pool: int = 1  # consecutive tokens that share an indexer key, and are selected together
    compress_ratios: tuple[int, ...] = ()  # DeepSeek-V4: each layer's tokens to a compressed entry, or 0
    delta_net: DeltaNet | None = None
    residual_streams: int = 1  # hyper-connections mix several, twice a layer
    stream_rank: int = 0  # of that mixing, where it is of low rank as in Qwen4
    ngrams: NgramEmbeddings | None = None
    ngram_bytes: int = 0  # the tables' share of the checkpoint
    packs_ngrams: bool = False  # into integers, as the 4-bit formats do
    unquantized_dense: int = 0  # of `parameters.dense_layers`, those that the headers show as floats
    announces_mtp: bool = False  # in its config
    ends_in_mtp: bool = False  # see `with_mtp_layer`
    chunked_attention: bool = False
    hidden_act: str = "silu"
    rope_type: str = "default"
    has_remote_code: bool = False
    task: ModelTask = ModelTask.GENERATE
    pooling: str | None = None  # how a text's tokens become one vector: mean, cls, last or rank
    source: Source = Source()
    gguf: tuple[GgufVariant, ...] = ()
    projector: ModelFile | None = None  # an mmproj file beside the GGUFs
    mtp_file: ModelFile | None = None  # and an `mtp-` file
    # The language model's config.json, with keys that only the top level has. Private to this package.
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def family(self) -> Family:
        """The language model's."""
        return find_text_family(self.text_model_type, self.architecture)

    @property
    def is_dense(self) -> bool:
        """Such a model is sized and placed as if each MLP were one expert, to which every token is routed."""
        return self.num_experts == 1

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def moe_layers(self) -> tuple[int, ...]:
        return tuple(index for index, layer in enumerate(self.layers) if layer.moe)

    def with_mtp_layer(self) -> "ModelFacts":
        """As if it were one more layer, like the last that has attention."""
        last = next(layer for layer in reversed(self.layers) if layer.attention is not Attention.LINEAR)
        return replace(self, layers=(*self.layers, replace(last, moe=True)), ends_in_mtp=True)

    @property
    def expert_parameters(self) -> int:
        """Of one routed expert's three matrices."""
        return 3 * self.hidden_size * self.expert_width

    @property
    def active_parameters(self) -> int:
        """The weights that multiply a token. The input embeddings are only looked up."""
        counts = self.parameters
        routed = counts.routed_experts * self.experts_per_token // self.num_experts
        return routed + counts.dense_layers + (counts.head or counts.embeddings)

    @cached_property
    def kv_bytes_per_token(self) -> int:
        """What one token takes in all layers, while it is inside every window."""
        return sum(layer.kv_bytes + layer.index_bytes for layer in self.layers)

    def kv_bytes(self, tokens: int) -> int:
        """The cache of one request, for a backend that drops what has left a layer's window."""
        return sum(
            layer.kv_bytes * min(tokens, layer.window or tokens) + layer.index_bytes * tokens
            for layer in self.layers
        )

    @cached_property
    def state_bytes(self) -> int:
        """The recurrent state of one request."""
        return sum(layer.state_bytes for layer in self.layers)

    @property
    def gguf_only(self) -> bool:
        return self.expert_precision.format is Format.GGUF

    @property
    def download_bytes(self) -> int:
        """What is still to fetch of the safetensors checkpoint."""
        return missing_bytes(self.source.shards, self.checkpoint_bytes) if self.source.repo else 0


def missing_bytes(files: tuple[ModelFile, ...], total: int) -> int:
    """The size of the files not present, where `total` stands in for sizes that are not known."""
    if files and all(file.present for file in files):
        return 0
    return max(0, total - sum(file.size or 0 for file in files if file.present))
