"""Tiny checkpoints of every family, put through llama.cpp's own converter and quantizer."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from filelock import FileLock
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests.support.families import choosing_all, family_config, write_family
from tests.support.mtp import add_mtp_layer
from tests.support.outside import llama_source, llama_tool
from tests.support.quantizers import mxfp4

_RULES = {"glm4_moe_lite": "glm4", "kimi_k2": "kimi-k2"}  # by which a file tells these from DeepSeek's
_GLM_TOKENS = ["[gMASK]", "<|user|>", "<|observation|>"]
# Rows of 256 weights can have any type, and shorter ones get the quantizer's fallbacks.
_COMMON = {"hidden_size": 256, "vocab_size": 288}
_WIDE = {"moe_intermediate_size": 256}
_LATENT = {"qk_nope_head_dim": 32, "v_head_dim": 32, "qk_rope_head_dim": 16, "q_lora_rank": 64}
_SIGMOID = {"scoring_func": "sigmoid"}
_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
_GPT_OSS_YARN = {**_YARN, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
_GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    "full_attention": {"rope_type": "proportional", "rope_theta": 2000.0, "partial_rotary_factor": 0.25},
}
_MIXING = {"hc_sinkhorn_iters": 7, "hc_eps": 1e-4, "norm_topk_prob": True, "routed_scaling_factor": 1.5}
_DEEPSEEK_V4 = {**_MIXING, "compress_rope_theta": 3000.0, "scoring_func": "sqrtsoftplus", "q_lora_rank": 64}
_GLM5 = {
    **_MIXING,
    **_LATENT,
    "qk_rope_head_dim": 0,
    "mla_use_nope": True,
    "linear_attn_config": {
        "num_heads": 4,
        "head_dim": 16,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -2.0,
    },
}
# By name: the family, its architecture, its config, and the converter's options.
MODELS = {
    "qwen3_moe": ("qwen3_moe", "Qwen3Moe", {**_WIDE, "head_dim": 64, "rope_scaling": _YARN}, []),
    "qwen2_moe": ("qwen2_moe", "Qwen2Moe", {}, []),
    "olmoe": ("olmoe", "Olmoe", {"rms_norm_eps": 1e-5}, []),
    "mixtral": ("mixtral", "Mixtral", {}, []),
    "granitemoe": ("granitemoe", "GraniteMoe", {"intermediate_size": 256}, []),
    "gpt_oss": ("gpt_oss", "GptOss", {"rope_scaling": _GPT_OSS_YARN}, []),
    "deepseek_v2": (
        "deepseek_v2",
        "DeepseekV2",
        {**_LATENT, "q_lora_rank": None, "n_group": 1, "topk_group": 1},
        [],
    ),
    "deepseek_v3": ("deepseek_v3", "DeepseekV3", {**_LATENT, **_SIGMOID}, []),
    "deepseek_v32": ("deepseek_v32", "DeepseekV32", {**_LATENT, **_SIGMOID, "index_head_dim": 32}, []),
    "kimi_k2": ("deepseek_v3", "DeepseekV3", {**_LATENT, **_SIGMOID, "n_group": 1}, []),
    "glm4_moe": ("glm4_moe", "Glm4Moe", {"use_qk_norm": True}, []),
    "glm4_moe_lite": ("glm4_moe_lite", "Glm4MoeLite", _LATENT, []),
    "glm_moe_dsa": ("glm_moe_dsa", "GlmMoeDsa", {**_LATENT, "index_head_dim": 32}, []),
    "minimax_m2": ("minimax_m2", "MiniMaxM2", {"rotary_dim": 16, **_SIGMOID}, []),
    "qwen3_next": ("qwen3_next", "Qwen3Next", _DELTA, ["--no-mtp"]),
    "qwen3_5_moe": ("qwen3_5_moe_text", "Qwen3_5Moe", _DELTA, ["--no-mtp"]),
    "qwen4_exp": ("qwen4_exp_text", "Qwen4Exp", {**_DELTA, "hc_lowrank": 32}, ["--no-mtp"]),
    "gemma4": (
        "gemma4_text",
        "Gemma4",
        {"vocab_size": 262, "num_kv_shared_layers": 0, "rope_parameters": _GEMMA_ROPE},
        [],
    ),
    "deepseek_v4": ("deepseek_v4", "DeepseekV4", _DEEPSEEK_V4, []),
    "glm5_next": ("glm5_next_text", "Glm5Next", _GLM5, []),
    "fused_qkv": ("qwen2_moe", "Qwen2Moe", {}, ["--fuse-qkv"]),
    "fused_experts": ("qwen3_5_moe_text", "Qwen3_5Moe", _DELTA, ["--no-mtp", "--fuse-gate-up-exps"]),
}

# With an MTP layer: the converter's options, by the prefix of the file that it writes.
MTP_MODELS = {
    **{name: {"": []} for name in ("qwen3_next", "glm4_moe", "glm4_moe_lite", "qwen4_exp")},
    "qwen3_5_moe": {"": ["--no-mtp"], "mtp-": ["--mtp"]},
}


class Converted:
    """Made once for all of a run's workers."""

    def __init__(self, tmp_path_factory):
        base = tmp_path_factory.getbasetemp()
        self.root = (base.parent if base.name.startswith("popen-") else base) / "converted"
        self._lock = FileLock(self.root.with_suffix(".lock"))
        with self._lock:
            if not (self.root / "done").exists():
                self._convert()

    def checkpoint(self, name):
        return self.root / name

    def gguf(self, name, kind="F32", *options):
        path = self.root / f"{name}{len(options) or ''}-{kind}.gguf"
        return self._quantized(self.root / f"{name}-F32.gguf", path, kind, *options)

    def dequantized(self, path):
        """The values of a quantized file, as llama.cpp reads them."""
        return self._quantized(path, path.with_name(f"{path.stem}-F32.gguf"), "F32", "--allow-requantize")

    def _quantized(self, source, target, kind, *options):
        with self._lock:
            if not target.exists():
                _run(llama_tool("llama-quantize"), *options, source, target, kind, "1")
        return target

    def _convert(self):
        jobs = []
        for name, (family, architecture, settings, options) in MODELS.items():
            folder = _write(self.checkpoint(name), family, architecture, _COMMON | settings)
            source = _with_mxfp4_experts(folder) if family == "deepseek_v4" else folder
            arguments = [str(source), "--outtype", "f32", "--outfile", f"{folder}-F32.gguf", *options]
            jobs.append((_RULES.get(name, "qwen2"), arguments))
        for name, options in MTP_MODELS.items():
            family, architecture, settings, _ = MODELS[name]
            settings = _COMMON | settings | choosing_all(family)
            # llama-server runs no other kinds.
            settings |= (
                {"linear_value_head_dim": 32, "ple_embed_dim": 256}
                if name.startswith("qwen")
                else {"n_group": 1, "topk_group": 1}
            )
            add_mtp_layer(folder := _write(self.checkpoint(f"{name}-mtp"), family, architecture, settings))
            for prefix, own in options.items():
                target = folder.with_name(f"{prefix}{folder.name}-F32.gguf")
                jobs.append(
                    (
                        _RULES.get(name, "qwen2"),
                        [str(folder), "--outtype", "f32", "--outfile", str(target), *own],
                    )
                )
        _run(sys.executable, Path(__file__).with_name("run_converter.py"), llama_source(), json.dumps(jobs))
        (self.root / "done").touch()


def _write(folder, family, architecture, settings):
    has_mtp = family == "glm4_moe"  # its release has one more layer, which predicts a further token
    layers = family_config(family)["num_hidden_layers"]
    write_family(folder, family, **settings, num_hidden_layers=layers + has_mtp)
    changes = {"num_hidden_layers": layers, "num_nextn_predict_layers": int(has_mtp)}
    head = "ForConditionalGeneration" if family == "glm5_next_text" else "ForCausalLM"
    _edit(folder / "config.json", architectures=[architecture + head], **changes)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_GLM_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _with_mxfp4_experts(folder):
    """A copy as DeepSeek-V4 is released, which is all that the converter takes. `folder` gets its values."""
    released, exact, stored = (
        shutil.copytree(folder, f"{folder}-released"),
        load_file(folder / "model.safetensors"),
        {},
    )
    for name, tensor in exact.items():
        if ".experts." in name:
            packed, values = mxfp4(name, tensor.astype(np.float32))
            exact[name] = values.astype(tensor.dtype)
        stored |= packed if ".experts." in name else {name: tensor}
    for tensors, target in ((exact, folder), (stored, released)):
        save_file(tensors, Path(target, "model.safetensors"), metadata={"format": "pt"})
    return released


def _edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert result.returncode == 0, result.stderr[-3000:]
