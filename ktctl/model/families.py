"""One record for each model family that ktctl knows. `family.py` explains the fields."""

from dataclasses import replace

from ktctl.model.family import Family, GgufLayout, KTransformersRecipe
from ktctl.model.gguf_names import DEEPSEEK_V4_TENSORS, GLM5_TENSORS

GENERIC = Family()

# DeepSeek, and Kimi on its architecture.

DEEPSEEK_V2 = Family(
    ("deepseek_v2",),
    options={"routed_scaling_factor": 1.0, "topk_method": "greedy", "n_group": 1, "topk_group": 1},
    interleaved_rope=True,
    normalize_top_k=False,
    tested=True,
    fused=True,
    gguf=GgufLayout(),
    ktransformers=KTransformersRecipe(attention="triton"),
)
_V3_ROUTER = {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "n_group": 8, "topk_group": 4}
DEEPSEEK_V3 = Family(
    ("deepseek_v3",),
    options={**_V3_ROUTER, "rope_interleave": True},
    layer_defaults={"first_k_dense_replace": 3},
    scoring="sigmoid",
    mtp_embeddings=True,
    tool_formats=("DeepSeek V3", "DeepSeek V3.1"),
    tested=True,
    fused=True,
    gguf=GgufLayout(),
    ktransformers=KTransformersRecipe("deepseekv3", "deepseek-r1", attention="triton"),
)
DEEPSEEK_V32 = Family(
    ("deepseek_v32",),
    gguf_architecture="deepseek32",
    options=_V3_ROUTER,
    layer_defaults={"first_k_dense_replace": 3},
    interleaved_rope=True,
    scoring="sigmoid",
    mtp_embeddings=True,
    tool_formats=("DeepSeek V3.2",),
    tested=True,
    gguf=GgufLayout(),
    ktransformers=KTransformersRecipe(
        "deepseekv32",
        "deepseek-v3",
        always_thinks=True,
        page_size=64,
        arguments={"--fp8-gemm-backend": "triton"},
    ),
)
DEEPSEEK_V4 = Family(
    ("deepseek_v4",),
    transformers_since="5.27",
    gguf_architecture="deepseek4",
    gguf=GgufLayout(names=DEEPSEEK_V4_TENSORS),
    options={"swiglu_limit": 10.0},
    layer_defaults={"sliding_window": 128},
    window_switch="sliding_window",
    tensors={"router": ("ffn.gate.weight",), "router_correction": ("ffn.gate.bias",)},
    expert_tensors=("w1", "w3", "w2"),
    tool_formats=("DeepSeek V4",),
    plain_router=False,
    tested=True,
    ktransformers=KTransformersRecipe(
        "deepseekv4",
        "deepseek-v4",
        always_thinks=True,
        since="0.6.2",
        attention="compressed",
        page_size=256,
        kv_cache="fp8_e4m3",
        native_only=True,
        env={"SGLANG_DSV4_MODE": "2604"},
    ),
)
KIMI_K2 = replace(
    DEEPSEEK_V3,
    model_types=("kimi_k2", "kimi_k25"),
    transformers_type="deepseek_v3",
    mtp_embeddings=False,
    tool_formats=("Kimi K2",),
    tiktoken_splitting="kimi-k2",
    ktransformers=KTransformersRecipe("kimi_k2", "kimi_k2", attention="flashinfer"),
)

# GLM.

_GLM_OPTIONS = {"rms_norm_eps": 1e-5, "norm_topk_prob": True, "n_group": 1, "topk_group": 1}
_GLM_RECIPE = KTransformersRecipe("glm47", "glm45", always_thinks=True)
GLM4_MOE = Family(
    ("glm4_moe",),
    gguf_architecture="glm4moe",
    options={**_GLM_OPTIONS, "routed_scaling_factor": 1.0, "partial_rotary_factor": 0.5},
    layer_defaults={"first_k_dense_replace": 1},
    scoring="sigmoid",
    mtp_embeddings=True,
    tool_formats=("GLM-4",),
    tested=True,
    fused=True,
    gguf=GgufLayout(),
    ktransformers=_GLM_RECIPE,
)
GLM4_MOE_LITE = Family(
    ("glm4_moe_lite",),
    options={**_GLM_OPTIONS, "routed_scaling_factor": 1.8, "rope_interleave": True},
    layer_defaults={"first_k_dense_replace": 1},
    scoring="sigmoid",
    mtp_embeddings=True,
    tool_formats=("GLM-4",),
    tested=True,
    fused=True,
    gguf=GgufLayout(),
    ktransformers=_GLM_RECIPE,
)
GLM4V_MOE = Family(("glm4v_moe_text", "glm4v_moe"), mtp_embeddings=True)
GLM_MOE_DSA = Family(
    ("glm_moe_dsa",),
    gguf_architecture="glm-dsa",
    options={**_GLM_OPTIONS, "routed_scaling_factor": 2.5},
    layer_defaults={"first_k_dense_replace": 3},
    interleaved_rope=True,
    interleaved_indexer_rope=True,
    scoring="sigmoid",
    tool_formats=("GLM-4",),
    tested=True,
    gguf=GgufLayout(),
    ktransformers=replace(
        _GLM_RECIPE,
        page_size=64,
        arguments={"--fp8-gemm-backend": "cutlass"},
        env={"SGLANG_ENABLE_JIT_DEEPGEMM": "0", "PYTORCH_ALLOC_CONF": "expandable_segments:True"},
    ),
)
GLM5_NEXT = Family(
    ("glm5_next",),
    transformers_type="glm5_next_text",
    gguf_architecture="glm5-next",
    gguf=GgufLayout(names=GLM5_TENSORS),
    transformers_since="5.27",
    options={"swiglu_limit": 10.0},
    layer_defaults={
        "first_k_dense_replace": 3,
        "full_attention_interval": 4,
        "hc_mult": 4,
        "index_kpool": 16,
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    scoring="sigmoid",
    tool_formats=("GLM-4",),
    tested=True,
    ktransformers=replace(
        _GLM_RECIPE,
        since="0.7.0.post1",
        attention="nsa",
        page_size=64,
        tensor_parallel=(1, 2, 4, 8),
        native_only=True,
    ),
)

# Qwen.

_QWEN_SHARED = {
    f"shared_{part}": (f"mlp.shared_expert.{part}_proj.weight",) for part in ("gate", "up", "down")
}
QWEN2_MOE = Family(
    ("qwen2_moe",),
    gguf_architecture="qwen2moe",
    options={"norm_topk_prob": False},
    layer_defaults={"sliding_window": 4096, "max_window_layers": 28},
    qk_norm="none",
    qkv_bias=True,
    window_switch="use_sliding_window",
    alternating_windows=True,
    tensors=_QWEN_SHARED,
    tool_formats=("Qwen3",),
    tested=True,
    fused=True,
    native=True,
    gguf=GgufLayout(),
    ktransformers=KTransformersRecipe("qwen25"),
)
QWEN3_MOE = Family(
    ("qwen3_moe",),
    gguf_architecture="qwen3moe",
    options={"norm_topk_prob": False},
    layer_defaults={"sliding_window": 4096},
    qk_norm="head",
    window_switch="use_sliding_window",
    tool_formats=("Qwen3", "Qwen3-Coder"),
    tested=True,
    fused=True,
    native=True,
    gguf=GgufLayout({"norm_topk_prob": True}),
    ktransformers=KTransformersRecipe("qwen25", "qwen3"),
)
QWEN3_VL_MOE = Family(("qwen3_vl_moe_text",), qk_norm="head")
QWEN3_NEXT = Family(
    ("qwen3_next",),
    gguf_architecture="qwen3next",
    options={"norm_topk_prob": True, "partial_rotary_factor": 0.25},
    layer_defaults={"full_attention_interval": 4},
    qk_norm="head",
    output_gate=True,
    norm_offset=1.0,
    tensors=_QWEN_SHARED,
    mtp_layers=1,
    tool_formats=("Qwen3", "Qwen3-Coder"),
    tested=True,
    fused=True,
    gguf=GgufLayout({"norm_topk_prob": True}),
    ktransformers=KTransformersRecipe("qwen25", "qwen3", attention="triton"),
)
QWEN3_5_MOE = Family(
    ("qwen3_5_moe",),
    transformers_type="qwen3_5_moe_text",
    gguf_architecture="qwen35moe",
    options={"partial_rotary_factor": 0.25},
    layer_defaults={"full_attention_interval": 4},
    qk_norm="head",
    output_gate=True,
    norm_offset=1.0,
    tensors=_QWEN_SHARED,
    expert_tensors=("gate_up_proj", "down_proj"),
    tool_formats=("Qwen3-Coder",),
    tested=True,
    fused=True,
    gguf=GgufLayout(tiled_value_heads=True),
    ktransformers=KTransformersRecipe("qwen3_coder", "qwen3", attention="triton"),
)
QWEN4_EXP = replace(  # Qwen3.8-Flash-Next
    QWEN3_5_MOE,
    model_types=("qwen4_exp",),
    transformers_type="qwen4_exp_text",
    transformers_since="5.27",
    gguf_architecture="qwen4exp",
    options={"norm_topk_prob": True, "partial_rotary_factor": None, "output_gate_type": None},
    layer_defaults={
        "full_attention_interval": 4,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "ple_conv_kernel_size": 4,
    },
    gguf=GgufLayout({"norm_topk_prob": True, "output_gate_type": "sigmoid"}, tiled_value_heads=True),
    ktransformers=None,
)
QWEN4_MOE = replace(
    QWEN4_EXP,
    model_types=("qwen4_moe",),
    transformers_type="qwen4_moe_text",
    gguf_architecture=None,  # its shapes fit `qwen4exp`, the only one that llama.cpp has
    converts_to_gguf=False,
    gguf=None,
    layer_defaults={
        **QWEN4_EXP.layer_defaults,
        "indexer_n_heads": 4,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
)

# MiniMax.

MINIMAX_M2 = Family(
    ("minimax_m2",),
    gguf_architecture="minimax-m2",
    options={"rope_theta": 5e6, "partial_rotary_factor": None, "rotary_dim": None},
    qk_norm="layer",
    scoring="sigmoid",
    tensors={
        "router": ("block_sparse_moe.gate.weight",),
        "router_correction": ("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"),
    },
    expert_tensors=("w1", "w3", "w2"),
    tool_formats=("MiniMax-M2",),
    tested=True,
    fused=True,
    gguf=GgufLayout(),
    ktransformers=KTransformersRecipe(
        "minimax-m2", "minimax-append-think", always_thinks=True, tensor_parallel=(1, 2, 4)
    ),
)
MINIMAX_M3 = Family(
    ("minimax_m3",),
    architecture_prefix="MiniMaxM3",
    ktransformers=KTransformersRecipe(
        "minimax-m3",
        "minimax-m3",
        always_thinks=True,
        since="0.6.3",
        native_only=True,
        arguments={"--quantization": "mxfp8", "--moe-runner-backend": "triton"},
    ),
)

# Others.

GEMMA4 = Family(
    ("gemma4",),
    transformers_type="gemma4_text",
    gguf_architecture="gemma4",
    layer_defaults={
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
    },
    qk_norm="head",
    window_switch="sliding_window",
    plain_router=False,
    parallel_mlp=True,
    tensors={"router": ("router.proj.weight",)},
    expert_tensors=("gate_up_proj", "down_proj"),
    tool_formats=("Gemma 4",),
    tested=True,
    gguf=GgufLayout({"enable_moe_block": True, "hidden_activation": "gelu_pytorch_tanh"}),
    kt_kernel_mismatch="use GELU",
)
GPT_OSS = Family(
    ("gpt_oss",),
    gguf_architecture="gpt-oss",
    options={
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    layer_defaults={"sliding_window": 128},
    qk_norm="none",
    attention_sinks=True,
    window_switch="sliding_window",
    alternating_windows=True,
    biases=True,
    up_offset=1.0,
    tensors={"router": ("mlp.router.weight",)},
    expert_tensors=("gate_up_proj", "down_proj"),
    interleaved_gate_up=True,
    tool_formats=("gpt-oss",),
    tested=True,
    fused=True,
    gguf=GgufLayout(),
    kt_kernel_mismatch="have biases and an activation of their own",
)
GRANITE_MOE = Family(
    ("granitemoe",),
    options=dict.fromkeys(
        ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0
    ),
    qk_norm="none",
    tensors={"router": ("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight")},
    expert_tensors=("input_linear", "output_linear"),
    tool_formats=("granite",),
    tested=True,
    fused=True,
    native=True,
    gguf=GgufLayout(paired_rotary_rows=True),
    kt_kernel_finds_experts=False,
)
GRANITE_MOE_HYBRID = Family(
    ("granitemoehybrid", "granitemoeshared"),
    tensors=GRANITE_MOE.tensors,
    expert_tensors=GRANITE_MOE.expert_tensors,
    kt_kernel_finds_experts=False,
)
LLAMA4 = Family(
    ("llama4_text", "llama4"),
    gguf_architecture="llama4",
    qk_norm="none",  # its own has no weights
    shared_experts=1,
    expert_tensors=("gate_up_proj", "down_proj"),
    unimplemented="experts whose input is scaled by the router",
    kt_kernel_mismatch="take the router's weight on their input",
)
LONGCAT_FLASH = Family(("longcat_flash",), unimplemented="zero-computation experts")
MIXTRAL = Family(
    ("mixtral",),
    options={"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    qk_norm="none",
    window_switch="sliding_window",
    tensors={"router": ("block_sparse_moe.gate.weight",)},
    expert_tensors=("w1", "w3", "w2"),
    tool_formats=("Mistral", "Mixtral"),
    tested=True,
    fused=True,
    native=True,
    gguf=GgufLayout(paired_rotary_rows=True),
    ktransformers=KTransformersRecipe("mistral"),
)
NEMOTRON_H = Family(("nemotron_h",), unimplemented="experts without a gate")
OLMOE = Family(
    ("olmoe",),
    options={"rms_norm_eps": 1e-5, "norm_topk_prob": False, "clip_qkv": None},
    qk_norm="layer",
    tested=True,
    fused=True,
    native=True,
    gguf=GgufLayout(),
)

# Every record above, so that a new one needs no second entry.
FAMILIES = tuple(
    value for value in list(globals().values()) if isinstance(value, Family) and value.model_types
)
_BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}
_BY_TRANSFORMERS_TYPE = {family.transformers_type: family for family in FAMILIES}


def find_family(model_type: str, architecture: str = "") -> Family:
    for family in FAMILIES:
        if family.architecture_prefix and architecture.startswith(family.architecture_prefix):
            return family
    return _BY_MODEL_TYPE.get(model_type, GENERIC)


def find_text_family(text_model_type: str, architecture: str = "") -> Family:
    """Of a language model, which may be nested in another model."""
    family = find_family(text_model_type, architecture)
    return _BY_TRANSFORMERS_TYPE.get(text_model_type, GENERIC) if family is GENERIC else family
