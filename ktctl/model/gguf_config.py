"""A GGUF header, restated as the config.json that it was made from."""

from typing import Any

from ktctl.model.attention import NO_ATTENTION
from ktctl.model.config import MAX_LAYERS
from ktctl.model.config_reader import ConfigReader
from ktctl.model.families import FAMILIES, find_family
from ktctl.model.gguf_header import GgufHeader
from ktctl.model.gguf_own_keys import deepseek4_keys, gemma4_keys, glm5_keys, qwen4_keys

_MODEL_TYPES = {family.gguf_architecture: family.model_types[0] for family in FAMILIES}
_KEYS = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "v_head_dim": "attention.value_length",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "sliding_window": "attention.sliding_window",
    "conv_L_cache": "shortconv.l_cache",
}
# Of families that are served from a GGUF: config keys whose values the file has as they are.
_OPTIONS = {
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "clip_qkv": "attention.clamp_kqv",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_YARN_OPTIONS = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
# These share DeepSeek-V3's architecture, and are told from it by their tokenizers.
_BY_TOKENIZER = {"glm4": "glm4_moe_lite", "kimi-k2": "kimi_k2"}
_LLAMA4_CHUNK = 8192  # llama.cpp has it built in


def config_from_gguf(header: GgufHeader, origin: str) -> dict[str, Any]:
    architecture = ConfigReader(header.metadata, origin).text("general.architecture")
    own = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
    # A value may be given by layer, with 0 where it does not apply.
    stated = ConfigReader(
        {key: max(value, default=0) if isinstance(value, list) else value for key, value in own.items()},
        origin,
    )
    config: dict[str, Any] = {name: stated.count(key) or None for name, key in _KEYS.items()}
    num_layers = stated.size("block_count") - stated.count("nextn_predict_layers")
    layers = range(min(num_layers, MAX_LAYERS))

    def size(axis: int, *names: str) -> int | None:
        shapes = (header.tensors[name].shape for name in names if name in header.tensors)
        return next((shape[axis] for shape in shapes if len(shape) > axis), None)

    def widths(*kinds: str) -> list[int | None]:
        return [size(0, *(f"blk.{layer}.{kind}.weight" for kind in kinds)) for layer in layers]

    expert_widths = widths("ffn_down_exps", "ffn_down.0")
    config |= {
        "model_type": _model_type(header, architecture, stated),
        "num_hidden_layers": num_layers,
        "vocab_size": size(1, "token_embd.weight"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "mlp_layer_types": ["sparse" if width else "dense" for width in expert_widths],
        "moe_intermediate_size": max(filter(None, expert_widths), default=None),
        "shared_intermediate_size": max(filter(None, widths("ffn_down_shexp")), default=None),
        "layer_types": [_layer_type(header, architecture, layer) for layer in layers],
        "compress_ratios": own.get("attention.compress_ratios"),
        "attention_chunk_size": _LLAMA4_CHUNK if architecture == "llama4" else None,
    }
    config |= _latent(stated) | _recurrent(stated, config["model_type"])
    if not find_family(config["model_type"]).gguf:
        return config
    config |= (
        _rope(stated, config) | _router(stated, config) | _options(header, ConfigReader(own, origin), config)
    )
    if architecture == "qwen4exp":
        config |= qwen4_keys(ConfigReader(own, origin))
    elif architecture == "gemma4":
        config |= gemma4_keys(header, ConfigReader(own, origin))
    elif architecture == "deepseek4":
        config |= deepseek4_keys(stated)
    elif architecture == "glm5-next":
        config |= glm5_keys(ConfigReader(own, origin), stated)
    # transformers' default for a missing query rank is not "none".
    return {key: value for key, value in config.items() if value is not None or key == "q_lora_rank"}


def _options(header: GgufHeader, own: ConfigReader, config: dict[str, Any]) -> dict[str, Any]:
    """The rest of what the runners and transformers read."""

    def has(*endings: str) -> bool:
        return any(name.endswith(endings) for name in header.tensors)

    family, kinds = find_family(config["model_type"]), config["layer_types"]
    usual = "sliding_attention" if family.alternating_windows else "full_attention"
    is_sparse = [kind == "sparse" for kind in config["mlp_layer_types"]]
    is_biased = has("attn_q.bias", "attn_qkv.bias")
    indexers = own.items("attention.indexer.types")[: len(kinds)]
    return {name: own.number(key, 0) or None for name, key in _OPTIONS.items()} | {
        "head_dim": None if config["kv_lora_rank"] else config["head_dim"],
        "layer_types": [kind or usual for kind in kinds] if any(kinds) else None,
        "first_k_dense_replace": is_sparse.index(True) if any(is_sparse) else None,
        "mlp_only_layers": [layer for layer, sparse in enumerate(is_sparse) if not sparse],
        "qkv_bias" if family.qkv_bias else "attention_bias": is_biased,
        "use_qk_norm": has("attn_q_norm.weight"),
        "shared_expert_intermediate_size": config["shared_intermediate_size"]
        if has("ffn_gate_inp_shexp.weight")
        else None,
        "indexer_types": ["full" if full else "shared" for full in indexers] or None,
        **(family.gguf.config if family.gguf else {}),
    }


def _router(stated: ConfigReader, config: dict[str, Any]) -> dict[str, Any]:
    groups = stated.count("expert_group_count", default=1)
    is_v2 = config["model_type"] == "deepseek_v2"
    return {
        "num_local_experts": config["num_experts"],
        "n_routed_experts": config["num_experts"],
        "n_shared_experts": (config["shared_intermediate_size"] or 0)
        // (config["moe_intermediate_size"] or 1),
        "n_group": groups,
        "topk_group": stated.count("expert_group_used_count", default=groups),
        "topk_method": ("group_limited_greedy" if groups > 1 else "greedy") if is_v2 else None,
        "routed_scaling_factor": stated.number("expert_weights_scale", 1.0),
        "norm_topk_prob": stated.flag("expert_weights_norm"),
    }


def _rope(stated: ConfigReader, config: dict[str, Any]) -> dict[str, Any]:
    family = find_family(config["model_type"])
    theta, kind = stated.number("rope.freq_base", 10_000), stated.text("rope.scaling.type")
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    if kind not in ("", "none"):
        rope = family.options.get("rope_parameters", {}) | rope
        rope |= {"rope_type": kind, "factor": stated.number("rope.scaling.factor", 1.0)}
        values = {name: stated.values.get(f"rope.scaling.{key}") for name, key in _YARN_OPTIONS.items()}
        rope |= {name: value for name, value in values.items() if value is not None}
        if stated.flag(
            "rope.scaling.yarn_log_multiplier"
        ):  # a tenth of `mscale_all_dim`, which `mscale` equals
            strength = round(10 * stated.number("rope.scaling.yarn_log_multiplier", 0), 6)
            rope |= {"mscale": strength, "mscale_all_dim": strength}
    if "partial_rotary_factor" in family.options and (rotated := stated.count("rope.dimension_count")):
        head_dim = config["head_dim"] or stated.size("embedding_length") / stated.size("attention.head_count")
        return {"rope_parameters": rope, "partial_rotary_factor": rotated / head_dim}
    return {"rope_parameters": rope}


def _model_type(header: GgufHeader, architecture: str, stated: ConfigReader) -> str:
    if (
        architecture == "deepseek2"
    ):  # V3 brought sigmoid routing, with a correction that some files show it by
        is_corrected = any(name.endswith("exp_probs_b.bias") for name in header.tensors)
        if is_corrected or stated.count("expert_gating_func") == 2:
            return _BY_TOKENIZER.get(stated.text("tokenizer.ggml.pre"), "deepseek_v3")
        return "deepseek_v2"
    if architecture == "llama":
        return "mixtral" if stated.count("expert_count") else architecture
    return _MODEL_TYPES.get(architecture, architecture)


def _layer_type(header: GgufHeader, architecture: str, layer: int) -> str | None:
    if any(f"blk.{layer}.{name}" in header.tensors for name in ("ssm_a", "shortconv.conv.weight")):
        return "linear_attention"
    kv_heads = ConfigReader(header.metadata, architecture).at_layer(
        f"{architecture}.attention.head_count_kv", layer
    )
    if kv_heads == 0:
        return NO_ATTENTION
    return "full_attention" if architecture == "gpt-oss" and layer % 2 else None


def _latent(stated: ConfigReader) -> dict[str, Any]:
    """Where the latent is cached the plain keys describe that, and the heads have keys of their own."""
    if not stated.count("attention.kv_lora_rank"):
        return {}
    rope = stated.count("rope.dimension_count")
    return {
        "qk_rope_head_dim": rope,
        "qk_nope_head_dim": stated.size("attention.key_length_mla", "attention.key_length") - rope,
        "v_head_dim": stated.size("attention.value_length_mla", "attention.value_length"),
        "num_key_value_heads": stated.size("attention.head_count"),
    }


def _recurrent(stated: ConfigReader, model_type: str) -> dict[str, Any]:
    state, kernel, groups = map(stated.count, ("ssm.state_size", "ssm.conv_kernel", "ssm.group_count"))
    if not state:
        return {}
    if not model_type.startswith("qwen"):
        return {"mamba_d_state": state, "mamba_d_conv": kernel, "mamba_n_groups": groups}
    value_heads = stated.size("ssm.time_step_rank")
    return {
        "linear_conv_kernel_dim": kernel,
        "linear_key_head_dim": state,
        "linear_num_key_heads": groups,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": stated.size("ssm.inner_size") // value_heads,
    }
