"""Tiny checkpoints of the families that only the torch runner serves, laid out as their releases are."""

import copy
import re

import ml_dtypes
import numpy as np
import torch
import transformers

from tests.support import checkpoints

_GROUPED = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 32,
    "intermediate_size": 96,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
}
_LATENT = {
    **_GROUPED,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
_YARN = {
    "rope_scaling": {
        "type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 2048,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }
}
_INDEXED = {**_LATENT, "index_n_heads": 16, "index_head_dim": 16, "index_topk": 12}
_DELTA = {
    "num_experts": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN4 = {
    **_DELTA,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_key_value_heads": 1,  # the emulator takes long over each head of each token
    "hc_count": 4,
    "hc_lowrank": 24,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 4,
    "output_gate_type": "sigmoid",
    "eos_token_id": 167,  # among the first tokens that tests draw
}
_SETTINGS = {
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 48,
        "o_groups": 2,
        "o_lora_rank": 16,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "moe_intermediate_size": 32,
        "num_hash_layers": 1,
        "topk_method": "noaux_tc",
        "swiglu_limit": 1.0,
        "hc_mult": 4,
        "sliding_window": 6,
        "compress_ratios": [0, 4, 128],
        "index_n_heads": 16,
        "index_head_dim": 16,
        "index_topk": 3,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048},
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "intermediate_size": 96,
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 8,
        "hidden_size_per_layer_input": 0,
        "hidden_activation": "gelu_pytorch_tanh",
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": True,
    },
    "glm5_next_text": {
        **_INDEXED,
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "layer_types": ["linear_attention", *["deepseek_sparse_attention"] * 2],
        "indexer_types": ["full", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "linear_attn_config": {"num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 4},
        "topk_method": "noaux_tc",
        "swiglu_limit": 1.0,
        "hc_mult": 4,
    },
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe_text": {
        **_QWEN4,
        "output_gate_type": None,
        "ple_layer_ids": [1, 2],
        "indexer_compress_ratio": 2,
    },
    "deepseek_v2": {
        **_LATENT,
        **_YARN,
        "q_lora_rank": None,
        "topk_method": "greedy",
        "norm_topk_prob": False,
    },
    "deepseek_v3": {**_LATENT, **_YARN},
    "deepseek_v32": {**_INDEXED, **_YARN},
    "glm4_moe": {**_GROUPED, "head_dim": 32, "partial_rotary_factor": 0.5, "attention_bias": True},
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": {**_INDEXED, "indexer_types": ["full", "shared", "full"]},
    "minimax_m2": {
        "num_local_experts": 4,
        "intermediate_size": 32,
        "head_dim": 32,
        "partial_rotary_factor": 0.5,
    },
    "qwen3_next": {**_DELTA, "intermediate_size": 96},
    "qwen3_5_moe_text": _DELTA,
    # Not among the tested families: it stands for an architecture that arrives with transformers.
    "flex_olmo": {"num_experts": 4, "intermediate_size": 32},
}
# From transformers' names to those of the releases, in order.
_GLM5_NAMES = {r"forget_gate\.": "", r"(attn|ffn)_hc\.": r"hc_\1_"}
_DEEPSEEK_V4_NAMES = {
    **_GLM5_NAMES,
    r"^model\.|^lm_|_tokens": "",
    r"hc_head\.hc_": "hc_head_",
    "self_attn": "attn",
    r"\.mlp\.": ".ffn.",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"compressor\.indexer\.(?:scorer\.)?(weights_proj|q_b_proj)": r"indexer.\1",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    r"\.(q_a|q_b|kv|o_a|o_b)_proj": r".w\1",
    "q_a_norm": "q_norm",
    "sinks": "attn_sink",
    "e_score_correction_bias": "bias",
    **{
        rf"shared_experts\.{part}_proj": f"shared_experts.w{n}"
        for n, part in enumerate(("gate", "down", "up"), 1)
    },
}
_QWEN_ONLY = {"num_experts", "moe_intermediate_size", "intermediate_size", "norm_topk_prob", "head_dim"}


def write_family(folder, family, *, choose_all=False, **overrides):
    """With `choose_all`, a token uses every expert, so that rounding cannot change its choice."""
    if choose_all:
        overrides |= choosing_all(family)
    checkpoints.save_checkpoint(folder, *_contents(family, overrides))
    checkpoints.write_tokenizer(folder)
    return folder


def write_quantized_pair(parent, family, quantization):
    """A quantized checkpoint, and one that holds the values it stands for."""
    config, tensors = _contents(family, choosing_all(family))
    settings, stored, exact = checkpoints.quantize(tensors, quantization)
    return (
        checkpoints.save_checkpoint(parent / "stored", {**config, "quantization_config": settings}, stored),
        checkpoints.save_checkpoint(parent / "exact", config, exact),
    )


def choosing_all(family):
    if family == "gemma4_text":
        return {"top_k_experts": 4}
    grouped = "n_routed_experts" in _SETTINGS.get(family, {})
    return {"num_experts_per_tok": 4} | ({"n_routed_experts": 4, "topk_group": 2} if grouped else {})


def family_config(family, **overrides):
    """The language model's config."""
    if family not in _SETTINGS:
        return checkpoints.tiny_config(family, **overrides)
    common = {key: value for key, value in checkpoints.tiny_config().items() if key not in _QWEN_ONLY}
    del common["architectures"]
    if family == "gemma4_text":  # it has other keys for these
        del common["hidden_act"], common["num_experts_per_tok"], common["rope_theta"]
    return {**common, "model_type": family, **_SETTINGS[family], **overrides}


def _contents(family, overrides):
    config = family_config(family, **overrides)
    if family not in _SETTINGS:
        return config, checkpoints.random_tensors(config)
    tensors = _random_tensors(config)
    if family == "deepseek_v4":
        return config, _separate_experts(_renamed(tensors, _DEEPSEEK_V4_NAMES), family)
    if not family.endswith("_text"):
        return config, _separate_experts(tensors, family)
    if family == "glm5_next_text":
        tensors = _separate_experts(_renamed(tensors, _GLM5_NAMES), family)
        tensors = _split(tensors, "conv1d.weight", [f"{part}_conv1d.weight" for part in "qkv"])
    shards = [f"ngram_embedding.shard_{index}.weight" for index in range(config.get("split_ngram_parts", 0))]
    tensors = _renamed(
        _split(tensors, "ngram_embedding.weight", shards), {r"^model\.": "model.language_model."}
    )
    return {"model_type": family.removesuffix("_text"), "text_config": config}, tensors


def _renamed(tensors, patterns):
    for pattern, replacement in patterns.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _split(tensors, ending, endings):
    for name in [name for name in tensors if name.endswith(ending)]:
        names = [name.removesuffix(ending) + each for each in endings]
        tensors |= zip(names, np.split(tensors.pop(name), len(names)), strict=True)
    return tensors


def _blank_tensors(config):
    settings = {key: value for key, value in copy.deepcopy(config).items() if key != "model_type"}
    built = transformers.AutoConfig.for_model(config["model_type"], **settings)
    with torch.device("meta"):
        decoder = transformers.AutoModel.from_config(built)
        head = (
            {}
            if built.tie_word_embeddings
            else {"lm_head.weight": torch.empty(built.vocab_size, built.hidden_size)}
        )
    return decoder.state_dict(prefix="model.") | head


def _random_integers(random, name, shape, config):
    """Routing by token, and the constants of the n-grams' hashes."""
    if name.endswith("tid2eid"):
        experts = np.tile(np.arange(config["n_routed_experts"]), (shape[0], 1))
        return random.permuted(experts, axis=1)[:, : shape[1]]
    if name.endswith("layer_multipliers"):
        return random.integers(1 << 44, size=shape) | 1
    sizes = config["ngram_vocab_size_base"] - np.arange(shape[0])
    return sizes if name.endswith("vocab_sizes") else sizes.cumsum() - sizes


def _random_tensors(config):
    random = np.random.default_rng(0)
    tensors = {}
    for name, blank in _blank_tensors(config).items():
        if not blank.is_floating_point():
            tensors[name] = _random_integers(random, name, blank.shape, config)
            continue
        values = random.standard_normal(blank.shape, np.float32)
        values /= 8 if blank.ndim == 1 else np.sqrt(blank.shape[-1])
        if re.search(r"norm(_\d)?\.weight$|scale$|scalar$", name):
            values += 1
        elif name.endswith("A_log"):
            values -= 2  # a slow decay, so that old tokens matter
        tensors[name] = values.astype(
            ml_dtypes.bfloat16 if config["dtype"] == "bfloat16" else config["dtype"]
        )
    return tensors


def _separate_experts(tensors, family):
    mixtral_style = family == "minimax_m2"
    gate, up, down = (
        ("w1", "w3", "w2")
        if mixtral_style or family == "deepseek_v4"
        else ("gate_proj", "up_proj", "down_proj")
    )
    stored = {}
    for name, tensor in tensors.items():
        name = name.replace(".mlp.", ".block_sparse_moe.") if mixtral_style else name
        prefix, _, last = name.rpartition(".")
        if not prefix.endswith(".experts"):
            stored[name] = tensor
            continue
        parts = (gate, up) if last == "gate_up_proj" else (down,)
        for index, matrix in enumerate(tensor):
            for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True):
                stored[f"{prefix}.{index}.{part}.weight"] = rows
    return stored
