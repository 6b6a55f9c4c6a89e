"""Each layer's attention: its kind, its parameters and what it caches."""

from dataclasses import dataclass

from ktctl.model.facts import Attention, LatentAttention, Layer
from ktctl.model.settings import Settings

# What these families' code does although no key of their config says so.
_GATED_QUERIES = {"qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text"}
_HEAD_NORMS = {"qwen3_moe", "qwen3_vl_moe_text", *_GATED_QUERIES}
_LAYER_WIDE_NORMS = {"olmoe", "minimax_m2"}
_OPT_IN_WINDOW = {"qwen2_moe", "qwen3_moe"}

NO_ATTENTION = "none"  # the type of a layer that is only an MLP

_KV_ELEMENT_BYTES = 2
_INDEX_KEY_BLOCK = 128  # FP8 indexer keys have a float32 scale for this many elements
_INDEXED_COMPRESSION = 4  # DeepSeek-V4 layers with this ratio have an indexer and overlapping windows


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int
    value_dim: int
    latent: LatentAttention | None


def read_heads(config: Settings) -> Heads:
    queries = config.size("num_attention_heads")
    keys = config.count("num_key_value_heads", default=queries)
    if kv_rank := config.count("kv_lora_rank"):
        # `head_dim` is not to be trusted here: some configs give only the rotary width.
        rope_dim = config.count("qk_rope_head_dim")
        latent = LatentAttention(kv_rank, config.count("q_lora_rank") or None, rope_dim)
        dim = config.size("qk_nope_head_dim") + rope_dim
        return Heads(queries, keys, dim, config.size("v_head_dim"), latent)
    dim = config.count("head_dim", default=max(1, config.size("hidden_size") // queries))
    return Heads(queries, keys, dim, config.count("v_head_dim", default=dim), None)


def describe_layer(config: Settings, heads: Heads, index: int, moe: bool) -> tuple[Layer, int]:
    """A layer, and the number of its attention parameters."""
    if config.at_layer("layer_types", index) == NO_ATTENTION:
        return Layer(moe, Attention.LINEAR), 0
    if _is_linear(config, index):
        state_bytes, parameters = _linear(config, heads)
        return Layer(moe, Attention.LINEAR, state_bytes=state_bytes), parameters
    index_bytes = 0
    if config.flag("compress_ratios", "compress_rates"):
        cached = heads.dim  # one vector serves as key and value
        index_bytes, parameters = _compressed(config, heads, index)
    elif heads.latent:
        cached = heads.latent.kv_rank + heads.latent.rope_dim
        parameters = _latent_parameters(config, heads, heads.latent)
        if config.count("index_head_dim") and config.at_layer("indexer_types", index) != "shared":
            index_bytes = _index_key_bytes(config)
            parameters += _indexer_parameters(config)
    else:
        cached = heads.keys * (heads.dim + heads.value_dim)
        parameters = _grouped_parameters(config, heads)
    window = _window(config, index)
    kind = Attention.SLIDING if window else Attention.FULL
    return Layer(moe, kind, cached * _KV_ELEMENT_BYTES, window, index_bytes), parameters


def _is_linear(config: Settings, index: int) -> bool:
    if kind := config.at_layer("layer_types", index):
        return kind in ("linear_attention", "mamba", "conv")
    if interval := config.count("full_attention_interval"):
        return (index + 1) % interval != 0
    if listed := config.section("linear_attn_config").items("kda_layers"):
        return index + 1 in listed
    if period := config.count("attn_layer_period"):
        return index % period != config.count("attn_layer_offset")
    return bool(config.at_layer("attn_type_list", index) == 0)


def _window(config: Settings, index: int) -> int | None:
    kind = config.at_layer("layer_types", index)
    if kind == "full_attention":
        return None
    if chunk := config.count("attention_chunk_size"):
        # Llama 4 sees the whole context in its layers without RoPE.
        has_rope = config.at_layer("no_rope_layers", index)
        if has_rope is None:
            has_rope = (index + 1) % config.count("no_rope_layer_interval", default=4)
        return chunk if kind or has_rope else None
    opt_in = config.text("model_type") in _OPT_IN_WINDOW
    if not kind and not config.flag("use_sliding_window", default=not opt_in):
        return None
    return config.count("sliding_window") or None


def _grouped_parameters(config: Settings, heads: Heads) -> int:
    family, hidden = config.text("model_type"), config.size("hidden_size")
    gated = config.flag("attn_output_gate", default=family in _GATED_QUERIES)
    projected = heads.queries * heads.dim * (2 if gated else 1) + heads.keys * (heads.dim + heads.value_dim)
    count = hidden * (projected + heads.queries * heads.value_dim)
    if config.flag("attention_bias", "qkv_bias", default=family == "qwen2_moe"):
        count += projected
    if family == "gpt_oss":
        count += hidden + heads.queries  # the output bias and the sinks
    if family in _LAYER_WIDE_NORMS:
        count += (heads.queries + heads.keys) * heads.dim
    elif family in _HEAD_NORMS or (config.flag("use_qk_norm") and family != "llama4_text"):
        count += 2 * heads.dim
    return count


def _latent_parameters(config: Settings, heads: Heads, latent: LatentAttention) -> int:
    hidden, queries = config.size("hidden_size"), heads.queries * heads.dim
    query = latent.query_rank * (hidden + 1 + queries) if latent.query_rank else hidden * queries
    compress = hidden * (latent.kv_rank + latent.rope_dim) + latent.kv_rank
    expand = latent.kv_rank * heads.queries * (heads.dim - latent.rope_dim + heads.value_dim)
    return query + compress + expand + heads.queries * heads.value_dim * hidden


def _index_key_bytes(config: Settings) -> int:
    dim = config.size("index_head_dim")
    return dim + 4 * -(-dim // _INDEX_KEY_BLOCK)


def _indexer_parameters(config: Settings) -> int:
    hidden, heads, dim = map(config.size, ("hidden_size", "index_n_heads", "index_head_dim"))
    return config.count("q_lora_rank", default=hidden) * heads * dim + hidden * (dim + heads) + 2 * dim


def _compressed(config: Settings, heads: Heads, index: int) -> tuple[int, int]:
    """DeepSeek-V4 keeps one entry for every `ratio` tokens: its bytes a token, and the parameters."""
    hidden, query_rank, groups = map(config.size, ("hidden_size", "q_lora_rank", "o_groups"))
    width = heads.queries * heads.dim
    parameters = query_rank * (hidden + 1 + width) + (hidden + 1) * heads.dim + heads.queries
    parameters += config.size("o_lora_rank") * (width + groups * hidden)
    ratio = config.at_layer("compress_ratios", index)
    if ratio is None:  # as transformers saves it
        ratio = config.section("compress_rates").count(str(config.at_layer("layer_types", index)))
    if type(ratio) is not int or ratio <= 0:
        return 0, parameters

    def compressor(dim: int) -> int:
        return (2 * hidden + ratio) * dim * (2 if ratio == _INDEXED_COMPRESSION else 1) + dim

    entry_bytes = heads.dim * _KV_ELEMENT_BYTES
    parameters += compressor(heads.dim)
    if ratio == _INDEXED_COMPRESSION:
        index_heads, index_dim = config.size("index_n_heads"), config.size("index_head_dim")
        entry_bytes += _index_key_bytes(config)
        parameters += index_heads * (query_rank * index_dim + hidden) + compressor(index_dim)
    return entry_bytes // ratio, parameters


def _linear(config: Settings, heads: Heads) -> tuple[int, int]:
    """A layer's state in bytes (float32, with a 16-bit convolution window), and its parameters."""
    hidden = config.size("hidden_size")
    if value_heads := config.count("linear_num_value_heads"):  # gated DeltaNet
        key_dim, value_dim = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
        kernel, values = config.size("linear_conv_kernel_dim"), value_heads * value_dim
        channels = 2 * config.size("linear_num_key_heads") * key_dim + values
        parameters = hidden * (channels + 2 * values + 2 * value_heads) + channels * kernel
        return channels * (kernel - 1) * 2 + values * key_dim * 4, parameters + 2 * value_heads + value_dim
    if state := config.count("mamba_d_state"):
        inner = hidden * config.count("mamba_expand", default=2)
        channels = inner + 2 * config.count("mamba_n_groups") * state
        kernel = config.count("mamba_d_conv", default=4)
        parameters = hidden * (2 * inner + channels + config.count("mamba_n_heads")) + channels * kernel
        return channels * (kernel - 1) * 2 + inner * state * 4, parameters
    if kernel := config.count("conv_L_cache"):  # a gated short convolution
        return hidden * kernel * 2, hidden * (4 * hidden + kernel)
    # Lightning and delta attention: a square state for each head, and five projections.
    own = config.section("linear_attn_config")
    count, dim = own.count("num_heads", default=heads.queries), own.count("head_dim", default=heads.dim)
    return count * dim * dim * 4, 5 * hidden * count * dim
