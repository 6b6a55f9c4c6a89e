"""What the torch runner allocates. The planner prices from this, so it imports no torch."""

from typing import NamedTuple

from ktctl.engine.config import EngineConfig
from ktctl.engine.gguf_spec import GROWTH, weight_bytes
from ktctl.engine.runners.torch import sparse_spec
from ktctl.engine.spec import (
    DEVICE_DRAFT_TOKENS,
    ENCODINGS,
    FP8_GROUP,
    PAGE_TOKENS,
    PANEL_ROWS,
    SCORED_LOGITS_BYTES,
    SNAPSHOT_MARGIN,
    STATES_PER_CACHE,
    CacheSizes,
    PackedShape,
    expert_scratch_bytes,
    expert_stacks,
    holds_fp8,
    kv_pages,
    total_bytes,
    window_pages,
)
from ktctl.model import Attention, Format, ModelFacts
from ktctl.model.decoder import decoder_config
from ktctl.model.precision import four_bit_encoding
from ktctl.units import MIB

SCORE_BLOCK_BYTES = 64 * MIB  # attention and indexer scores that plain torch holds at once
LATENT_BLOCK_TOKENS = 512  # latent attention triples the width of each query, so it takes this many at once
RECURRENT_BLOCK_TOKENS = 2048
CHANNEL_DECAY_BLOCK_TOKENS = 64  # transformers holds a decay for each channel of each pair of these
STREAM_SLOT_BYTES = 512 * MIB  # each of two; larger layers stream in pieces
NO_WINDOW = 1 << 30
GEMV_TOKENS = 8  # what the product for a few tokens takes in one pass over the weights
CONV_RING_TOKENS = 16  # of DeltaNet's convolution
MTP_METHOD = "int4"  # of a checkpoint's MTP experts, whose rounding changes only the guesses
_GRAPH_TOKENS = 512  # beyond this, Python launches kernels faster than the GPU runs them


class _RuntimeBytes(NamedTuple):
    """The libraries, the CUDA context, loaded kernels, cuBLAS workspaces and graphs."""

    ram: int
    vram: int


# The CUDA figures are fitted to the peaks that kernels/bench/hybrid.py measures, with a margin.
_FUSED_RUNTIME = _RuntimeBytes(ram=1500 * MIB, vram=800 * MIB)
_FALLBACK_RUNTIME = _RuntimeBytes(ram=2000 * MIB, vram=900 * MIB)
_PINNED_PER_TABLE_BYTE = 512  # the GPU maps each 4 KiB page of pinned memory with 8 bytes of its own
_CPU_RUNTIME_RAM = 700 * MIB
_FRAGMENTATION = 1.3


def is_fused(model: ModelFacts) -> bool:
    """Whether a GPU runs our own layers. Their kernels read eight values at a time."""
    widths = [model.hidden_size, model.head_dim, model.value_head_dim, model.shared_width, model.dense_width]
    if latent := model.latent:
        widths += [latent.kv_rank, latent.query_rank or 0, latent.rope_dim]
    if delta := model.delta_net:
        widths += [delta.key_dim, delta.value_dim, 2 * delta.value_heads]
        if (
            max(delta.key_dim, delta.value_dim) > 128
            or 2 * delta.conv_kernel + SNAPSHOT_MARGIN > CONV_RING_TOKENS + 2
        ):
            return False
    widest = max(model.head_dim, latent.kv_rank if latent else 0)
    fits = widest <= 512 and model.experts_per_token <= 16 and not any(width % 8 for width in widths)
    fits = model.family.fused and fits and len(decoder_config(model).rope.frequencies) % 4 == 0
    return fits and sparse_spec.fits_fused_kernels(model)


def runs_fused(model: ModelFacts, config: EngineConfig) -> bool:
    return config.device != "cpu" and is_fused(model)


def cache_sizes(model: ModelFacts, config: EngineConfig) -> CacheSizes:
    """Two finished requests can keep their recurrent state or their windows beside the running ones."""
    pages, sequences = kv_pages(config), config.concurrency + 2
    recurrent = model.state_bytes > 0 or sparse_spec.recent_elements(model) > 0
    window = max(layer.window or 0 for layer in model.layers)
    if (
        window
        and (held := window_pages(window, sequences, config.chunk_size)) < pages
        and runs_fused(model, config)
    ):
        return CacheSizes(pages, sequences, recurrent, window, held, config.cache_ram_mib * MIB)
    return CacheSizes(pages, sequences * recurrent, recurrent, ram_bytes=config.cache_ram_mib * MIB)


def dense_method(model: ModelFacts, config: EngineConfig) -> str:
    """How a GPU holds the dense matrices."""
    if config.dense_method != "auto":
        return config.dense_method
    return "fp8" if holds_fp8(model.dense_precision) else "bf16"


def kept_dense_method(model: ModelFacts) -> str:
    """The one that holds the checkpoint's own values in the least room."""
    stored = model.dense_precision
    return "fp8" if holds_fp8(stored) else four_bit_encoding(stored) or "bf16"


def only_keeps(method: str) -> bool:
    """Whether it cannot round, so that a matrix stored in another way stays bfloat16."""
    return ENCODINGS[method].error is None


def head_method(method: str) -> str:
    return ENCODINGS[method].embeddings or method


def absorbed_method(model: ModelFacts, method: str) -> str:
    """For latent attention's `kv_b_proj`. Transposed FP8 keeps its values only in whole blocks."""
    if method != "fp8":
        return "bf16" if only_keeps(method) else ENCODINGS[method].values or method
    plain_dim = model.head_dim - (model.latent.rope_dim if model.latent else 0)
    has_blocks = model.dense_precision.block == (FP8_GROUP, FP8_GROUP) and model.dense_precision.is_fp8
    return "fp8" if has_blocks and plain_dim % FP8_GROUP == model.value_head_dim % FP8_GROUP == 0 else "bf16"


def cpu_dense_method(model: ModelFacts) -> str:
    """How a CPU holds the dense matrices that are not 8-bit."""
    return "f32" if model.dense_precision.format in (Format.FP32, Format.FP16) else "bf16"


def streams(model: ModelFacts, config: EngineConfig) -> bool:
    return 0 < config.gpu_prefill_threshold <= config.chunk_size and config.gpu_experts < model.num_experts


def caches_experts(model: ModelFacts, config: EngineConfig) -> bool:
    """Not where all fit. A lookup has a thread for each expert, and reads one slot while another fills."""
    slots = (config.gpu_experts - config.resident_experts) * len(model.moe_layers)
    return config.expert_cache == "on" and config.gpu_experts < model.num_experts <= 1024 and slots >= 2


def check_sizes(config: EngineConfig) -> list[int]:
    """The sizes of the batches with guesses that are captured."""
    most = min(config.draft_tokens or DEVICE_DRAFT_TOKENS, DEVICE_DRAFT_TOKENS)
    return padded_sizes(config, 1 + most)[1:] if config.draft in ("ngram", "mtp") else []


def streaming_threshold(config: EngineConfig) -> int:
    """The products for a few tokens read their weights in place, so those never stream."""
    return max(config.gpu_prefill_threshold, GEMV_TOKENS + 1)


def padded_sizes(config: EngineConfig, limit: int) -> list[int]:
    """Powers of two up to the first that holds `limit` tokens, and none above the chunk size."""
    return sorted({min(1 << power, config.chunk_size) for power in range((limit - 1).bit_length() + 1)})


def graph_sizes(model: ModelFacts, config: EngineConfig) -> list[int]:
    """The batch sizes that are captured. A batch that streams its experts is launched from Python."""
    limit = max(_GRAPH_TOKENS, config.concurrency)
    return padded_sizes(
        config, min(limit, streaming_threshold(config) - 1) if streams(model, config) else limit
    )


def experts_per_slot(num_streamed: int, expert_bytes: int) -> int:
    """A layer's streamed experts go in equal pieces that each fit a slot."""
    pieces = -(-num_streamed // max(1, STREAM_SLOT_BYTES // expert_bytes))
    return -(-num_streamed // pieces)


def cpu_batch_tokens(model: ModelFacts, config: EngineConfig) -> int:
    """The largest batch that a GPU hands to the CPU's experts."""
    limit = streaming_threshold(config) if streams(model, config) else config.chunk_size
    return max(limit, config.concurrency, graph_sizes(model, config)[-1])


def prefetch_router(model: ModelFacts) -> PackedShape:
    """The CPU's copy of a layer's router."""
    return PackedShape("int8", model.num_experts, model.hidden_size)


def memory_items(
    model: ModelFacts, config: EngineConfig, expert_bytes: int
) -> tuple[dict[str, int], dict[str, int]]:
    """Peak RAM and VRAM by item. `expert_bytes` is the packed size of one expert, or their mean."""
    layer_bytes = len(model.moe_layers) * expert_bytes
    parameters, gguf = model.parameters, weight_bytes(model, native=False) if model.gguf_only else None
    if config.device == "cpu":
        width = 4 if cpu_dense_method(model) == "f32" else 2
        dense = _dense_bytes(model, width) + 2 * width * parameters.embeddings
        if gguf:
            dense = gguf.dense_layers + gguf.embeddings + gguf.head
        ram = {
            "experts": model.num_experts * layer_bytes,
            # With the float32 copies that transformers' code reads directly.
            "dense weights": dense + 4 * _expansion_parameters(model),
            "KV cache": _cache_bytes(model, config, 4),
            "activations": _activation_bytes(model, config.chunk_size, 4)
            + _cpu_expert_bytes(model, config, config.chunk_size)
            + _cpu_attention_bytes(model, config),
            "runtime": _CPU_RUNTIME_RAM,
        }
        return ram, {}
    cached = caches_experts(model, config)
    on_cpu = model.num_experts - (config.resident_experts if cached else config.gpu_experts)
    slot_bytes, embeddings = gguf.largest_expert if gguf else expert_bytes, 2 * parameters.embeddings
    slots = 2 * experts_per_slot(on_cpu, slot_bytes) if streams(model, config) and not cached else 0
    if is_fused(model):
        dense, cache = _fused_dense_bytes(model, config), _fused_cache_bytes(model, config)
        activations, runtime = (
            _fused_activation_bytes(model, config, bool(slots or config.gpu_experts)),
            _FUSED_RUNTIME,
        )
    else:
        # Latent attention reads `kv_b_proj` in bfloat16, beside any 8-bit copy.
        expansions = 2 * _expansion_parameters(model) * holds_fp8(model.dense_precision)
        dense = _dense_bytes(model, 2) + 2 * parameters.embeddings + expansions
        cache, runtime = _cache_bytes(model, config, 2), _FALLBACK_RUNTIME
        activations = _activation_bytes(model, config.chunk_size, 2, bool(slots or config.gpu_experts))
        activations += _indexer_bytes(model, config)
    if gguf:
        dense = gguf.dense_layers + gguf.head
        if not is_fused(model):
            dense, embeddings = dense + 2 * _expansion_parameters(model), gguf.embeddings
    pinned = (slots or cached) and on_cpu * layer_bytes
    ram = {
        "experts": on_cpu * layer_bytes,
        "routers": len(model.moe_layers) * prefetch_router(model).bytes if on_cpu and not cached else 0,
        "embeddings": embeddings,
        "activations": _cpu_expert_bytes(model, config, cpu_batch_tokens(model, config)) if on_cpu else 0,
        "runtime": runtime.ram,
    }
    vram = {
        "dense weights": dense,
        "GPU experts": 0 if cached else config.gpu_experts * layer_bytes,
        "expert cache": cached * config.gpu_experts * len(model.moe_layers) * slot_bytes,
        "MTP layer": _mtp_bytes(model, config, dense) if config.draft == "mtp" else 0,
        "KV cache": cache,
        "streaming slots": slots * slot_bytes,
        "expert biases": _expert_bias_bytes(
            model, model.num_experts if slots or cached else config.gpu_experts
        ),
        "activations": activations,
        "runtime": runtime.vram + (pinned + 2 * parameters.embeddings) // _PINNED_PER_TABLE_BYTE,
    }
    return _without_zeros(ram), _without_zeros(vram)


def _mtp_bytes(model: ModelFacts, config: EngineConfig, dense: int) -> int:
    """With its residual stream. `dense` is what the model's own dense weights take."""
    experts = model.num_experts * model.expert_parameters
    size = total_bytes(expert_stacks(model, MTP_METHOD))
    if model.gguf_only and (contents := model.gguf[0].contents):
        stored = contents.mtp_bytes or (model.mtp_file and model.mtp_file.size)
        # Copies of the embeddings and the head are not loaded, and no publisher gives the layer over 8 bits.
        size = min(int(GROWTH * stored), 9 * experts // 8) if stored else 9 * experts // 8
    return (
        size + dense // model.num_layers + (4 * model.hidden_size + 4 * config.chunk_size) * model.hidden_size
    )


def _expert_bias_bytes(model: ModelFacts, experts: int) -> int:
    """Of so many experts in each layer. Streamed experts keep theirs in VRAM too."""
    each = (
        model.parameters.routed_experts // model.num_experts - len(model.moe_layers) * model.expert_parameters
    )
    return 4 * max(0, each) * experts


def _without_zeros(items: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in items.items() if size}


def _dense_bytes(model: ModelFacts, width: int) -> int:
    """Everything between the embeddings and the head. Routers may be kept in float32."""
    routers = len(model.moe_layers) * model.num_experts * model.hidden_size
    matrices = model.parameters.dense_layers - routers - sparse_spec.mixing_parameters(model)
    return (
        4 * routers
        + width * sparse_spec.mixing_parameters(model)
        + int(matrices * (1 + 4 / FP8_GROUP if holds_fp8(model.dense_precision) else width))
    )


def _expansion_parameters(model: ModelFacts) -> int:
    """Of latent attention's `kv_b_proj`, in all layers."""
    if not (latent := model.latent):
        return 0
    width = model.head_dim - latent.rope_dim + model.value_head_dim
    layers = sum(layer.attention is not Attention.LINEAR for layer in model.layers)
    return layers * model.num_heads * width * latent.kv_rank


def _fused_dense_bytes(model: ModelFacts, config: EngineConfig) -> int:
    def packed(method: str, weights: int) -> int:
        encoding = ENCODINGS[method]
        return int(
            weights * (encoding.bits / 8 + encoding.header_bytes / PANEL_ROWS / encoding.group_columns)
        )

    method, expansions = dense_method(model, config), _expansion_parameters(model)
    routers = len(model.moe_layers) * model.num_experts * model.hidden_size
    floats = max(sparse_spec.mixing_parameters(model), model.unquantized_dense - routers) * only_keeps(method)
    return (
        packed(method, model.parameters.dense_layers - routers - expansions - floats)
        + packed("bf16", floats)
        + packed(absorbed_method(model, method), expansions)
        + 4 * routers  # they may be float32
        + packed(head_method(method), model.parameters.embeddings)
    )


def _fused_cache_bytes(model: ModelFacts, config: EngineConfig) -> int:
    sizes = cache_sizes(model, config)
    model = model.with_mtp_layer() if config.draft == "mtp" else model
    total = sizes.pages * PAGE_TOKENS * sparse_spec.fused_index_bytes(model)
    total += (1 + STATES_PER_CACHE * sizes.sequences) * 2 * sparse_spec.ngram_state_elements(model)
    scales = 2 * 4 * (1 if model.latent else model.num_kv_heads)
    for layer in model.layers:
        if model.delta_net and layer.attention is Attention.LINEAR:
            total += (1 + STATES_PER_CACHE * sizes.sequences) * model.delta_net.state_bytes(CONV_RING_TOKENS)
        else:
            pages = sizes.window_pages if layer.window and sizes.window else sizes.pages
            total += (
                pages
                * PAGE_TOKENS
                * (layer.kv_bytes if config.kv_cache == "bf16" else layer.kv_bytes // 2 + scales)
            )
    return total


def _largest_dense_matrix(model: ModelFacts) -> int:
    queries, values = model.num_heads * model.head_dim, model.num_heads * model.value_head_dim
    inputs = 2 * queries + 2 * model.num_kv_heads * model.head_dim  # with an output gate
    if model.latent:
        inputs = 0 if model.latent.query_rank else queries
    recurrent = model.delta_net.channels + model.delta_net.value_channels if model.delta_net else 0
    return model.hidden_size * max(inputs, values, recurrent, model.dense_width, model.shared_width)


def _fused_activation_bytes(model: ModelFacts, config: EngineConfig, runs_experts: bool) -> int:
    """The residual stream, the hungriest of the things that a layer does in turn, and the samplers."""
    hidden, queries = model.hidden_size, model.num_heads * model.head_dim
    stages = [
        4 * queries + 2 * model.num_kv_heads * model.head_dim,
        max(model.dense_width, model.shared_width) + hidden,
    ]
    if model.latent:
        stages[0] = 2 * queries + 2 * model.num_heads * model.latent.kv_rank
    if delta := model.delta_net:
        stages.append(2 * delta.channels + 3 * delta.value_channels + delta.value_heads * delta.key_dim)
    if runs_experts:
        stages.append(model.experts_per_token * (hidden + model.expert_width))
    # The graphs have a pool of their own.
    tokens = config.chunk_size + graph_sizes(model, config)[-1]
    samplers = 4 * model.vocab_size * config.concurrency * (6 + len(graph_sizes(model, config)))
    samplers += 4 * model.vocab_size * sum(check_sizes(config))
    return (
        int(_FRAGMENTATION * tokens * 2 * (2 * hidden + max(stages)))
        + 4 * config.chunk_size * hidden
        + samplers
        + SCORED_LOGITS_BYTES
        + 2 * 2 * _largest_dense_matrix(model)  # dequantized for cuBLAS, in both pools
        + sparse_spec.fused_activation_bytes(model, tokens)
        + (2 * SCORE_BLOCK_BYTES if model.index_head_dim else 0)
    )


def _cache_bytes(model: ModelFacts, config: EngineConfig, width: int) -> int:
    """Sliding-window layers keep every token too, so that any prefix can be continued."""
    sizes = cache_sizes(model, config)
    states = 1 + STATES_PER_CACHE * sizes.sequences
    tokens = (sizes.pages * PAGE_TOKENS + 1) * sparse_spec.page_elements(model) // PAGE_TOKENS
    return tokens * width + states * (_state_bytes(model, width) + width * sparse_spec.recent_elements(model))


def _state_bytes(model: ModelFacts, width: int) -> int:
    """One sequence's gated DeltaNet state: a float32 matrix for each head, and the convolution's window."""
    if not (delta := model.delta_net):  # other recurrent layers are refused
        return 0
    layers = sum(layer.attention is Attention.LINEAR for layer in model.layers)
    return layers * delta.state_bytes(delta.conv_kernel, width)


def _activation_bytes(model: ModelFacts, tokens: int, width: int, runs_experts: bool = False) -> int:
    """The residual stream, and the hungriest of the things that a layer does in turn."""
    hidden = model.hidden_size
    queries = model.num_heads * max(model.head_dim, model.global_head_dim)
    keys = model.num_kv_heads * model.head_dim
    stages = [
        width * (3 * queries if model.latent else 5 * queries + 4 * keys),
        width * (3 * max(model.dense_width, model.shared_width) + 4 * hidden),
    ]
    if runs_experts:
        stages.append(width * (model.experts_per_token * (hidden + model.expert_width) + 2 * hidden))
    if model.delta_net:
        values = model.delta_net.value_channels
        stages.append(4 * 18 * values * min(tokens, RECURRENT_BLOCK_TOKENS) // tokens)  # all in float32
        if model.delta_net.channel_decay:
            stages[-1] = 3 * 4 * values * CHANNEL_DECAY_BLOCK_TOKENS**2 // tokens + 2 * width * hidden
    folded = (
        4 * model.num_heads * model.latent.kv_rank * min(tokens, LATENT_BLOCK_TOKENS) if model.latent else 0
    )
    streams = 4 * width * hidden + sparse_spec.stream_bytes(model, width)
    return int(_FRAGMENTATION * (tokens * (streams + max(stages)) + width * folded))


def _indexer_bytes(model: ModelFacts, config: EngineConfig) -> int:
    if not model.index_head_dim:
        return 0
    queries = 3 * 2 * model.index_heads * model.index_head_dim
    selected = 2 * 4 * model.index_top_k
    keys = 6 * config.context * config.concurrency * model.index_head_dim
    return int(config.chunk_size * (queries + selected) + keys + 2 * SCORE_BLOCK_BYTES)


def _cpu_expert_bytes(model: ModelFacts, config: EngineConfig, tokens: int) -> int:
    return expert_scratch_bytes(model, config, tokens) + 3 * 4 * tokens * model.hidden_size


def _cpu_attention_bytes(model: ModelFacts, config: EngineConfig) -> int:
    """Scores, and one layer's keys and values gathered from their slots."""
    gathered = 4 * max(layer.kv_bytes for layer in model.layers) * config.context
    return 3 * SCORE_BLOCK_BYTES + gathered + _indexer_bytes(model, config)
