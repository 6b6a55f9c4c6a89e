"""The tensors of families that only transformers runs: a GGUF's name for each, and a checkpoint's.

Names are relative to a layer, or else to the model. What is missing here is as in any family.
"""

_MIXING = {
    f"hc_{part}_{kind}.weight": f"hc_{part}_{kind}"
    for part in ("attn", "ffn")
    for kind in ("fn", "base", "scale")
}


def _weights(modules: dict[str, str], prefix: str = "") -> dict[str, str]:
    return {f"{stem}.weight": f"{prefix}{module}.weight" for stem, module in modules.items()}


def _compressor(stem: str, module: str) -> dict[str, str]:
    parts = {f"{stem}_kv": "wkv", f"{stem}_gate": "wgate", f"{stem}_norm": "norm"}
    return _weights(parts, f"{module}.") | {f"{stem}_ape.weight": f"{module}.ape"}


DEEPSEEK_V4_TENSORS = {
    **_MIXING,
    **{f"output_hc_{kind}.weight": f"hc_head_{kind}" for kind in ("fn", "base", "scale")},
    **_weights({"attn_norm": "attn_norm", "ffn_norm": "ffn_norm"}),
    **_weights(
        {
            "attn_q_a": "wq_a",
            "attn_q_b": "wq_b",
            "attn_q_a_norm": "q_norm",
            "attn_kv": "wkv",
            "attn_kv_a_norm": "kv_norm",
            "attn_output_a": "wo_a",
            "attn_output_b": "wo_b",
            "indexer.attn_q_b": "indexer.wq_b",
            "indexer.proj": "indexer.weights_proj",
        },
        "attn.",
    ),
    **_compressor("attn_compressor", "attn.compressor"),
    **_compressor("indexer_compressor", "attn.indexer.compressor"),
    **_weights({"ffn_gate_shexp": "w1", "ffn_down_shexp": "w2", "ffn_up_shexp": "w3"}, "ffn.shared_experts."),
    "attn_sinks.weight": "attn.attn_sink",
    "exp_probs_b.bias": "ffn.gate.bias",
    "exp_probs_b_vl.bias": "ffn.gate.bias_vl",
    "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
}
GLM5_TENSORS = {
    **_MIXING,
    **_weights({"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}),
    **_weights({f"ffn_{part}": f"{part}_proj" for part in ("gate", "up", "down")}, "mlp."),
    **_weights(
        {f"ffn_{part}_shexp": f"{part}_proj" for part in ("gate", "up", "down")}, "mlp.shared_experts."
    ),
    **_weights(
        {
            **{f"attn_{part}": f"{part}_proj" for part in ("q", "k", "v", "q_a", "q_b")},
            **{f"ssm_conv1d_{part}": f"{part}_conv1d" for part in "qkv"},
            **{f"ssm_{part}": f"{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")},
            "ssm_beta": "b_proj",
            "ssm_norm": "o_norm",
            "attn_output": "o_proj",
            "attn_q_a_norm": "q_a_layernorm",
            "attn_kv_a_mqa": "kv_a_proj_with_mqa",
            "attn_kv_a_norm": "kv_a_layernorm",
            "indexer.attn_k": "indexer.wk",
            "indexer.attn_q_b": "indexer.wq_b",
            "indexer.k_norm": "indexer.k_norm",
            "indexer.proj": "indexer.weights_proj",
        },
        "self_attn.",
    ),
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "indexer.k_norm.bias": "self_attn.indexer.k_norm.bias",
    "indexer_compressor_ape.weight": "self_attn.indexer.index_kpool_compress_ape",
    "indexer_compressor_gate.weight": "self_attn.indexer.index_kpool_compress_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
