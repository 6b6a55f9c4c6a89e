"""The config keys that only one family's GGUFs have."""

from typing import Any

from ktctl.model.config_reader import ConfigReader
from ktctl.model.gguf_header import GgufHeader

GEMMA4_ROTARY_FRACTION = 0.25  # of its global heads. A file has this only in the values of `rope_freqs`


def _mixing_keys(stated: ConfigReader) -> dict[str, Any]:
    return {
        "hc_mult": stated.size("hyper_connection.count"),
        "hc_sinkhorn_iters": stated.size("hyper_connection.sinkhorn_iterations"),
        "hc_eps": stated.number("hyper_connection.epsilon", 1e-6),
        "swiglu_limit": stated.number("swiglu_clamp_exp", 0) or None,
        "topk_method": "noaux_tc",
    }


def deepseek4_keys(stated: ConfigReader) -> dict[str, Any]:
    return _mixing_keys(stated) | {
        "num_hash_layers": stated.count("hash_layer_count"),
        "qk_rope_head_dim": stated.size("rope.dimension_count"),
        "rope_theta": stated.number("rope.freq_base", 1e4),
        "compress_rope_theta": stated.number("attention.compress_rope_freq_base", 16e4),
        "mlp_layer_types": None,  # transformers has other words for them
        "v_head_dim": None,
    }


def glm5_keys(own: ConfigReader, stated: ConfigReader) -> dict[str, Any]:
    bound = own.values.get("kda.gate_lower_bound")
    return _mixing_keys(stated) | {
        "pad_token_id": 0,  # unused, but transformers' default must lie within the vocabulary
        "index_kpool": stated.size("attention.indexer.kpool"),
        "index_kpool_always_select_tail": own.flag("attention.indexer.kpool_select_tail", default=True),
        "linear_attn_config": {
            "num_heads": stated.size("attention.head_count"),
            "head_dim": stated.size("kda.head_dim"),
            "short_conv_kernel_size": stated.size("ssm.conv_kernel"),
            **({"gate_lower_bound": bound} if isinstance(bound, float) else {}),
        },
    }


def qwen4_keys(own: ConfigReader) -> dict[str, Any]:
    ratios = ConfigReader({"ratio": max(own.items("attention.compress_ratios"), default=0)}, own.origin)
    keys: dict[str, Any] = {
        "compress_ratios": None,  # here they are the indexer's
        "hc_count": own.size("hyper_connection.count"),
        "hc_lowrank": own.size("hyper_connection.low_rank"),
        "indexer_n_heads": own.size("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": own.size("attention.indexer.key_length"),
        "indexer_budget": own.size("attention.indexer.top_k"),
        # The converter writes zeros when transformers has renamed the layers' types. Flash-Next has 4.
        "indexer_compress_ratio": ratios.count("ratio", default=4),
    }
    if not (layers := own.items("ple.layers")):
        return keys
    order, heads = own.size("ple.ngram_size"), own.size("ple.heads_per_ngram")
    return keys | {
        "ple_layer_ids": [layer + 1 for layer in layers],
        "ple_embed_dim": (order - 1) * heads * own.size("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": own.size("ple.conv_kernel"),
        "ngram_size": order,
        "heads_per_ngram": heads,
        "ngram_vocab_size_base": min(own.items("ple.head_vocab_sizes"), default=0),
        "eos_token_id": own.count("ple.eos_token_id"),
    }


def gemma4_keys(header: GgufHeader, own: ConfigReader) -> dict[str, Any]:
    """The plain keys describe its global layers."""
    slides = own.items("attention.sliding_window_pattern")
    by_kind = ConfigReader(
        dict(zip(map(str, map(bool, slides)), own.items("attention.head_count_kv"), strict=False)), own.origin
    )
    global_layers = [layer for layer, has_window in enumerate(slides) if not has_window]
    values = (f"blk.{layer}.{name}.weight" for layer in global_layers for name in ("attn_v", "attn_qkv"))
    return {
        "layer_types": ["sliding_attention" if has_window else "full_attention" for has_window in slides]
        or None,
        "head_dim": own.size("attention.key_length_swa", "attention.key_length"),
        "v_head_dim": None,
        "global_head_dim": own.size("attention.key_length"),
        "num_key_value_heads": by_kind.count("True", "False") or own.size("attention.head_count_kv"),
        "num_global_key_value_heads": by_kind.count("False") or None,
        "attention_k_eq_v": not any(name in header.tensors for name in values),
        "top_k_experts": own.count("expert_used_count") or None,
        "hidden_size_per_layer_input": own.count("embedding_length_per_layer_input"),
        "num_kv_shared_layers": own.count("attention.shared_kv_layers"),
        "final_logit_softcapping": own.number("final_logit_softcapping", 0) or None,
        "rope_parameters": {
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": own.number("rope.freq_base_swa", 1e4),
            },
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": own.number("rope.freq_base", 1e6),
                "partial_rotary_factor": GEMMA4_ROTARY_FRACTION,
            },
        },
    }
