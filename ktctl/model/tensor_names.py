"""The usual names of a checkpoint's tensors, by role. A family's record adds its own."""

import re
from collections.abc import Iterator

from ktctl.model.family import Family


def _hyper_connection(role: str, module: str) -> dict[str, str]:
    parts = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    parts |= {} if role.endswith("final") else {"inject": "block_inject_weight"}
    return {f"{role}_mix_{part}": f"{module}.{name}.weight" for part, name in parts.items()}


MODEL_TENSORS = {
    "embeddings": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
    **_hyper_connection("final", "model.hyper_connection_mixer"),
}
# Relative to the layer.
LAYER_TENSORS = {
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    # Grouped-query attention.
    "query": "self_attn.q_proj.weight",
    "key": "self_attn.k_proj.weight",
    "value": "self_attn.v_proj.weight",
    "output": "self_attn.o_proj.weight",
    "query_norm": "self_attn.q_norm.weight",
    "key_norm": "self_attn.k_norm.weight",
    "sinks": "self_attn.sinks",
    # Latent attention, which has `query` where it has no query rank.
    "query_a": "self_attn.q_a_proj.weight",
    "query_a_norm": "self_attn.q_a_layernorm.weight",
    "query_b": "self_attn.q_b_proj.weight",
    "kv_a": "self_attn.kv_a_proj_with_mqa.weight",
    "kv_a_norm": "self_attn.kv_a_layernorm.weight",
    "kv_b": "self_attn.kv_b_proj.weight",
    # A GGUF has `kv_b` as a matrix for each head instead: its keys' part transposed, and its values' part.
    "key_b": "self_attn.k_b_proj.weight",
    "value_b": "self_attn.v_b_proj.weight",
    # DeepSeek-V3.2's sparse-attention indexer.
    "indexer_query_b": "self_attn.indexer.wq_b.weight",
    "indexer_key": "self_attn.indexer.wk.weight",
    "indexer_key_norm": "self_attn.indexer.k_norm.weight",
    "indexer_weights": "self_attn.indexer.weights_proj.weight",
    # Qwen4's indexer, whose input has the queries' rows and then the key's. A GGUF has the two apart.
    "indexer_input": "self_attn.indexer.index_qk_proj.weight",
    "indexer_query": "self_attn.indexer.index_q_proj.weight",
    "indexer_pooled": "self_attn.indexer.index_k_proj.weight",
    "indexer_query_norm": "self_attn.indexer.q_layernorm.weight",
    "indexer_pooled_norm": "self_attn.indexer.k_layernorm.weight",
    # Qwen4's hyper-connections, which take the place of the norms, and its n-gram embeddings.
    **_hyper_connection("attention", "attn_hyper_connection"),
    **_hyper_connection("mlp", "mlp_hyper_connection"),
    **{f"ngram_{part}": f"ple.{part}_proj.weight" for part in ("key", "value")},
    **{f"ngram_{part}_norm": f"ple.norm_{part}.weight" for part in ("key", "query", "conv")},
    "ngram_conv": "ple.conv1d.weight",
    # Gated DeltaNet. Its inputs are the first two, with rows grouped by key head, or the next four.
    "delta_qkvz": "linear_attn.in_proj_qkvz.weight",
    "delta_ba": "linear_attn.in_proj_ba.weight",
    "delta_qkv": "linear_attn.in_proj_qkv.weight",
    "delta_z": "linear_attn.in_proj_z.weight",
    "delta_b": "linear_attn.in_proj_b.weight",
    "delta_a": "linear_attn.in_proj_a.weight",
    "delta_conv": "linear_attn.conv1d.weight",
    "delta_a_log": "linear_attn.A_log",
    "delta_dt_bias": "linear_attn.dt_bias",
    "delta_norm": "linear_attn.norm.weight",
    "delta_output": "linear_attn.out_proj.weight",
    # Gemma 4's further norms and scales. Its `mlp_norm` is of attention's result.
    "dense_input_norm": "pre_feedforward_layernorm.weight",
    "dense_output_norm": "post_feedforward_layernorm_1.weight",
    "routed_input_norm": "pre_feedforward_layernorm_2.weight",
    "routed_output_norm": "post_feedforward_layernorm_2.weight",
    "mlp_output_norm": "post_feedforward_layernorm.weight",
    "router_input_scale": "router.scale",
    "router_output_scale": "router.per_expert_scale",
    "layer_scale": "layer_scalar",
    # The MLP of a layer without experts, and Gemma 4's beside them.
    "gate": "mlp.gate_proj.weight",
    "up": "mlp.up_proj.weight",
    "down": "mlp.down_proj.weight",
    # A layer with experts.
    "router": "mlp.gate.weight",
    "router_correction": "mlp.gate.e_score_correction_bias",
    "shared_gate": "mlp.shared_experts.gate_proj.weight",
    "shared_up": "mlp.shared_experts.up_proj.weight",
    "shared_down": "mlp.shared_experts.down_proj.weight",
    "shared_router": "mlp.shared_expert_gate.weight",  # one row, whose sigmoid scales the shared expert
    # An MTP layer, which follows the model's own.
    "mtp_embedding_norm": "enorm.weight",
    "mtp_hidden_norm": "hnorm.weight",
    "mtp_projection": "eh_proj.weight",
    "mtp_final_norm": "shared_head.norm.weight",
    "mtp_from_embedding": "fc_embedding.weight",
    "mtp_from_hidden": "fc_hidden.weight",
    **_hyper_connection("mtp_final", "hyper_connection_mixer"),
}
_QWEN_MTP_NAMES = {
    "pre_fc_norm_embedding.weight": LAYER_TENSORS["mtp_embedding_norm"],
    "pre_fc_norm_hidden.weight": LAYER_TENSORS["mtp_hidden_norm"],
    "norm.weight": LAYER_TENSORS["mtp_final_norm"],
}


def mtp_as_layer(name: str, layer: int) -> str:
    """The name of one of Qwen's `mtp.` tensors as GLM and DeepSeek would have it. Others stay as they are."""
    if not (match := re.fullmatch(r"(?:model\.)?mtp\.(?:layers\.0\.)?(.+)", name)):
        return name
    own = _QWEN_MTP_NAMES.get(match[1]) or re.sub(r"^fc\.", "eh_proj.", match[1])
    return f"model.layers.{layer}.{own}"


def layer_tensor_names(family: Family, layer: int, role: str) -> Iterator[str]:
    """What a tensor may be stored as. A linear layer's bias has its role with `_bias` added."""
    is_bias = role not in LAYER_TENSORS
    role = role.removesuffix("_bias") if is_bias else role
    for name in (*family.tensors.get(role, ()), LAYER_TENSORS[role]):
        for layers in ("model.layers", "layers"):  # the second is DeepSeek-V4's
            yield f"{layers}.{layer}.{bias_name(name) if is_bias else name}"


def bias_name(weight: str) -> str:
    return weight.removesuffix(".weight") + ".bias"
