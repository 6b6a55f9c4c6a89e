"""What the bundled backend stores and allocates.

The planner prices from this and the engine allocates from it, so it imports nothing heavy.
docs/weight-format.md describes the bytes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from ktctl.engine.config import EngineConfig, parse_pools
from ktctl.engine.rules import NATIVE_UNSUPPORTED
from ktctl.findings import Finding
from ktctl.model import Format, ModelFacts, Precision
from ktctl.model.decoder import features_beyond_native
from ktctl.model.precision import four_bit_encoding
from ktctl.units import MIB
from ktctl.weights.recipe import Recipe

FORMAT_VERSION = 1
EMBEDDINGS_FILE = "embeddings.safetensors"

PANEL_ROWS = 16
TILE_ROWS = 32
FP8_GROUP = 128
PAGE_TOKENS = 64
NATIVE_KV_TYPE = "f16"
# A sequence has its recurrent state and, in the next row, one snapshot to go back to.
STATES_PER_CACHE = 2
# The snapshot is this many tokens before a prompt's end, since a chat's next turn rewrites the last few.
SNAPSHOT_MARGIN = 8
# Further states of a sequence, which are kept in RAM.
MAX_CHECKPOINTS = 6
# Scoring a prompt needs a row of logits for every token; this bounds one batch's.
SCORED_LOGITS_BYTES = 32 * MIB
DRAFT_TOKENS = 16  # guessed at a time, at most
MAX_DRAFT_TOKENS = 64  # that a profile may ask for instead
DEVICE_DRAFT_TOKENS = 7  # with the token before them, what a GPU takes in one pass over the weights
# A cache of a share c of the experts misses 0.6 (1 - c)^3 of one text's: a fit to published hit rates.
_MISS_SCALE, _MISS_EXPONENT = 0.6, 3

_COLUMN_MULTIPLE = 64
_HEAD_MULTIPLE = 16
_MAX_HEAD_DIM = 512
# The interpreter, its libraries, the chat-template sandbox and the server's buffers; then the tokenizer.
_RUNTIME_BYTES = 120 * MIB
_TOKENIZER_BYTES_PER_ENTRY = 700


@dataclass(frozen=True)
class Encoding:
    """How a method packs weights, and what that costs."""

    bits: int  # a weight, without the headers, which may hold more of them
    group_columns: int
    header_bytes: int  # of a group of one panel
    arithmetic: Literal["int8", "float"]  # what the CPU kernels multiply in
    # One expert layer's relative error on Gaussian weights. None if it cannot round, but only keep values.
    error: float | None
    # Whether it holds such weights exactly. With this, `auto` offers it for those alone.
    keeps: Callable[[Precision], bool] | None = None
    values: str | None = None  # another encoding for attention's value projection
    embeddings: str | None = None  # and for the embeddings and the head
    note: str = ""  # for a plan that takes it
    # For an encoding of blocks: the narrowest other one that holds all of its values.
    wider: str | None = None

    def can_pack(self, precision: Precision) -> bool:
        return self.error is not None or bool(self.keeps and self.keeps(precision))


def holds_fp8(precision: Precision) -> bool:
    """Whether a checkpoint's own FP8 codes and scales fit the packed format."""
    return precision.is_fp8 and (precision.block is None or fits_fp8_groups(precision.block[1]))


def fits_fp8_groups(scale_columns: int) -> bool:
    """A group has one scale for each row, so none of the checkpoint's may end inside it."""
    return scale_columns % FP8_GROUP == 0


def _blocks(bits: int, group_columns: int, header_bytes: int, wider: str = "q8_f32") -> Encoding:
    return Encoding(bits, group_columns, header_bytes, "int8", None, wider=wider)


def _four_bits(name: str, group_columns: int, header_bytes: int) -> dict[str, Encoding]:
    """An encoding of blocks that is also the method for some 4-bit checkpoints."""
    encoding = _blocks(4, group_columns, header_bytes)
    return {
        name: replace(encoding, keeps=lambda stored: four_bit_encoding(stored) == name, embeddings="bf16")
    }


ENCODINGS = {
    "int4": Encoding(
        bits=4,
        group_columns=256,
        header_bytes=192,
        arithmetic="int8",
        error=0.146,
        values="int8",  # on granite, these few weights in int4 would make up 30% of the model's divergence
        embeddings="int8",
        note="It rounds about six times as coarsely as int8, in half the memory.",
    ),
    "int8": Encoding(8, 256, 64, "int8", 0.022),
    "fp8": Encoding(8, FP8_GROUP, 64, "float", None, keeps=holds_fp8, embeddings="bf16"),
    "bf16": Encoding(16, 128, 0, "float", 0.004, keeps=lambda precision: precision.is_float),
    "f16": Encoding(16, 128, 0, "float", None),
    "f32": Encoding(32, 128, 0, "float", 0),
    "q4_0": _blocks(4, 128, 128, "q5_0"),
    "q5_0": _blocks(4, 128, 384, "q8_0"),
    "q8_0": _blocks(8, 128, 128),
    "iq4_nl": _blocks(4, 128, 128, "q8_0"),
    "q4_1": _blocks(4, 128, 256, "q5_1"),
    "q5_1": _blocks(4, 128, 512),
    "q2_k": _blocks(2, 256, 320),
    "q3_k": _blocks(2, 256, 832, "q6_k"),
    "q4_k": _blocks(4, 256, 320, "q5_k"),
    "q5_k": _blocks(4, 256, 832),
    "q6_k": _blocks(4, 256, 1344),
    "iq4_xs": _blocks(4, 256, 192),
    "iq3_s": _blocks(4, 256, 128, "q6_k"),
    "iq3_xxs": _blocks(4, 256, 128),
    **_four_bits("mxfp4", 128, 64),
    **_four_bits("nvfp4", 256, 320),
    **_four_bits("int4_g32", 128, 192),
    **_four_bits("int4_g128", 128, 64),
    "q8_f32": _blocks(8, 128, 1024, "f32"),
}
METHODS = tuple(
    name for name, encoding in ENCODINGS.items() if encoding.error or encoding.keeps
)  # of profiles
GGUF_ENCODINGS = {
    name: name.lower()
    for name in (
        *(
            "F32",
            "F16",
            "BF16",
            "Q8_0",
            "Q4_0",
            "Q4_1",
            "Q5_0",
            "Q5_1",
            "Q2_K",
            "Q3_K",
            "Q4_K",
            "Q5_K",
            "Q6_K",
        ),
        *("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "MXFP4", "NVFP4"),
    )
}


def common_encoding(*methods: str) -> str:
    """The narrowest encoding that holds the values of all of these exactly."""

    def holders(method: str) -> list[str]:
        return [method] if method == "f32" else [method, *holders(ENCODINGS[method].wider or "f32")]

    return next(each for each in holders(methods[0]) if all(each in holders(other) for other in methods))


@dataclass(frozen=True)
class PackedShape:
    """Packed matrices of one shape, stored as one tensor."""

    method: str
    rows: int
    columns: int
    count: int = 1

    @property
    def panel_bytes(self) -> int:
        encoding, columns = ENCODINGS[self.method], _round_up(self.columns, _COLUMN_MULTIPLE)
        groups = -(-columns // encoding.group_columns)
        return groups * encoding.header_bytes + PANEL_ROWS * columns * encoding.bits // 8

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.count, _round_up(self.rows, TILE_ROWS) // PANEL_ROWS, self.panel_bytes

    @property
    def matrix_bytes(self) -> int:
        return self.shape[1] * self.panel_bytes

    @property
    def bytes(self) -> int:
        return self.count * self.matrix_bytes

    def describe(self) -> str:
        """The form kept in a file's metadata, so that a reader need not know how its method was chosen."""
        return f"{self.method} {self.count} {self.rows} {self.columns}"

    @classmethod
    def parse(cls, text: str) -> "PackedShape":
        method, count, rows, columns = text.split()
        return cls(method, int(rows), int(columns), int(count))


def recipe(method: str) -> Recipe:
    return Recipe("bundled", method, FORMAT_VERSION)


def experts_file(layer: int) -> str:
    return f"experts-{layer:03}.safetensors"


def dense_file(layer: int) -> str:
    return f"dense-{layer:03}.safetensors"


def expert_stacks(model: ModelFacts, method: str) -> dict[str, PackedShape]:
    return _mlp_stacks(method, model.hidden_size, model.expert_width, model.num_experts)


def dense_stacks(model: ModelFacts, method: str, layer: int) -> dict[str, PackedShape]:
    """`gate_up` and `down` are the layer's shared expert, or its MLP if it has no experts."""
    hidden, is_moe = model.hidden_size, model.layers[layer].moe
    queries, keys = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    if not ENCODINGS[method].can_pack(model.dense_precision):
        method = "fp8" if holds_fp8(model.dense_precision) else "bf16"
    stacks = {
        "query_key": PackedShape(method, queries + keys, hidden),
        "value": PackedShape(ENCODINGS[method].values or method, keys, hidden),
        "output": PackedShape(method, hidden, queries),
    }
    if is_moe:
        # A rounding error here changes which experts run. The shared expert's gate is one more row.
        rows = model.num_experts + bool(model.shared_width)
        is_wide = method == "f32" or model.dense_precision.format in (Format.FP32, Format.FP16)
        stacks["router"] = PackedShape("f32" if is_wide else "bf16", rows, hidden)
    if width := model.shared_width if is_moe else model.dense_width:
        stacks |= _mlp_stacks(method, hidden, width, 1)
    return stacks


def embedding_stacks(model: ModelFacts, method: str) -> dict[str, PackedShape]:
    stack = PackedShape(ENCODINGS[method].embeddings or method, model.vocab_size, model.hidden_size)
    return {"embeddings": stack, "head": stack} if model.parameters.head else {"embeddings": stack}


def files(model: ModelFacts, method: str, *, dense: bool) -> dict[str, dict[str, PackedShape]]:
    """A conversion's files with their matrices. Only the native runner needs the dense ones."""
    found = dict.fromkeys(map(experts_file, model.moe_layers), expert_stacks(model, method))
    if dense:
        found |= {dense_file(layer): dense_stacks(model, method, layer) for layer in range(model.num_layers)}
        found[EMBEDDINGS_FILE] = embedding_stacks(model, method)
    return found


def total_bytes(stacks: dict[str, PackedShape]) -> int:
    return sum(stack.bytes for stack in stacks.values())


def expert_bytes(model: ModelFacts, method: str) -> int:
    """Of one routed expert."""
    return total_bytes(expert_stacks(model, method)) // model.num_experts


def conversion_bytes(model: ModelFacts, method: str, *, dense: bool) -> int:
    experts = len(model.moe_layers) * total_bytes(expert_stacks(model, method))
    if not dense:
        return experts
    return experts + _dense_layer_bytes(model, method) + total_bytes(embedding_stacks(model, method))


def dense_bytes_per_token(model: ModelFacts, method: str) -> int:
    """What the native runner reads for each token besides its experts and the KV cache."""
    stacks = embedding_stacks(model, method)
    return _dense_layer_bytes(model, method) + stacks.get("head", stacks["embeddings"]).bytes


def check_native(model: ModelFacts) -> list[Finding]:
    features = list(features_beyond_native(model))
    if not features and (model.head_dim > _MAX_HEAD_DIM or model.head_dim % 2):
        features.append(f"head_dim = {model.head_dim}")
    if not features:
        return []
    return [NATIVE_UNSUPPORTED.finding(f"The native runner does not implement {' or '.join(features)}.")]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class CacheSizes:
    pages: int
    sequences: int = 0  # how many caches can have a state or a window; 0 if the model has neither
    recurrent: bool = False
    window: int = 0  # of the layers that keep no more than that
    window_pages: int = 0
    ram_bytes: int = 0  # for checkpoints and parked pages

    @property
    def takes_checkpoints(self) -> bool:
        return bool(self.sequences and self.ram_bytes)


def window_pages(window: int, sequences: int, chunk_size: int) -> int:
    """Each sequence keeps a window at its end and one at its snapshot, and a pass adds its own tokens."""
    return sequences * (2 * (pages_for(window + SNAPSHOT_MARGIN) + 1) + 1) + pages_for(chunk_size)


def kv_pages(config: EngineConfig) -> int:
    whole = config.concurrency * pages_for(config.context)
    is_whole = config.kv_tokens in (0, config.concurrency * config.context)
    return (whole if is_whole else pages_for(config.kv_tokens)) + pages_for(config.prefix_cache_tokens)


def native_kv_pages(model: ModelFacts, config: EngineConfig) -> int:
    """Its pool is in RAM already, so the room for idle conversations is simply part of it."""
    return kv_pages(config) + config.cache_ram_mib * MIB // _native_page_bytes(model)


def _native_page_bytes(model: ModelFacts) -> int:
    return (
        PAGE_TOKENS
        * 2
        * 2
        * model.num_layers
        * model.num_kv_heads
        * _round_up(model.head_dim, _HEAD_MULTIPLE)
    )


def native_weight_items(model: ModelFacts, method: str) -> dict[str, int]:
    """Pools share these in proportion to their threads."""
    experts = conversion_bytes(model, method, dense=False)
    return {"experts": experts, "dense weights": conversion_bytes(model, method, dense=True) - experts}


def native_working_items(model: ModelFacts, config: EngineConfig) -> dict[str, int]:
    """Peak RAM by item, besides the weights."""
    return {
        "KV cache": kv_pages(config) * _native_page_bytes(model),
        "activations": _decoder_bytes(model, config) + expert_scratch_bytes(model, config, config.chunk_size),
        "runtime": _RUNTIME_BYTES + _TOKENIZER_BYTES_PER_ENTRY * model.vocab_size,
    }


def wave_rows(threads: int) -> int:
    """The kernels run experts in waves of about this many rows, which bounds their scratch memory.

    Each wave makes the threads wait for the slowest five times, so smaller ones lose more than they gain.
    """
    return min(576 * threads, 8192)


def expert_scratch_bytes(model: ModelFacts, config: EngineConfig, tokens: int) -> int:
    """No method takes over four bytes a value."""
    threads = sum(len(pool.cpus) for pool in parse_pools(config.pools))
    wave = min(tokens * model.experts_per_token, wave_rows(threads))
    width = max(model.expert_width, model.shared_width, model.dense_width)
    return 4 * (tokens * model.hidden_size + 2 * wave * (model.hidden_size + width))


def _decoder_bytes(model: ModelFacts, config: EngineConfig) -> int:
    heads = 2 * model.num_heads + 2 * model.num_kv_heads + 1
    row = 2 * model.hidden_size + heads * model.head_dim + model.num_experts
    return 4 * (config.chunk_size * row + config.concurrency * model.vocab_size)


def _dense_layer_bytes(model: ModelFacts, method: str) -> int:
    moe = [layer.moe for layer in model.layers]
    return sum(
        moe.count(kind) * total_bytes(dense_stacks(model, method, moe.index(kind))) for kind in set(moe)
    )


def _mlp_stacks(method: str, hidden: int, width: int, count: int) -> dict[str, PackedShape]:
    return {
        "gate_up": PackedShape(method, 2 * _round_up(width, PANEL_ROWS), hidden, count),
        "down": PackedShape(method, hidden, width, count),
    }


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def miss_rate(cached: float, requests: int) -> float:
    """Many texts at once are taken to come near chance, which has not been measured."""
    chance, alone = 1 - cached, _MISS_SCALE * (1 - cached) ** _MISS_EXPONENT
    return chance - (chance - alone) / math.sqrt(requests)
