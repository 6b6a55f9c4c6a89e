"""The torch runner on GGUFs from llama.cpp's converter and quantizer: through transformers, and fused."""

import re
from contextlib import closing
from functools import partial

import gguf
import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from ktctl.engine import gguf_spec
from ktctl.engine.config import EngineConfig
from ktctl.engine.experts import open_checkpoint
from ktctl.engine.runners.torch.experts import streaming
from ktctl.engine.runners.torch.fused import FusedRunner
from ktctl.engine.runners.torch.layers import weights
from ktctl.engine.runners.torch.runner import load, load_on_gpu
from ktctl.engine.spec import PackedShape
from tests.support.converted import MODELS
from tests.support.ggufs import rewrite_gguf
from tests.support.torch_runner import (
    PLACE,
    random_tokens,
    reference_logits,
    reference_model,
    relative_error,
    run_in_steps,
    worst_error,
)

TOKENS, STEPS = random_tokens(22), [20, 1, 1]
SETTINGS = {"runner": "torch", "context": 64, "chunk_size": 32, "pools": "0"}
TOLERANCE = 0.1  # for the worst token, from rounding the activations
# Each kind of attention, with and without an indexer.
QUANTIZED = ["gpt_oss", "deepseek_v3", "glm_moe_dsa", "qwen3_next", "qwen3_5_moe"]


def on_cpu(path):
    with closing(load(EngineConfig(path, **SETTINGS))) as runner:
        return run_in_steps(runner, TOKENS, STEPS)


def on_gpu(path, **settings):
    return closing(
        load_on_gpu(EngineConfig(path, device="cuda", **SETTINGS, **settings), open_checkpoint(path), PLACE)
    )


def quantized(converted, tmp_path, name, *options):
    """A file that chooses every expert and token, since rounding flips a choice; and its exact logits."""
    source = converted.gguf(name, "Q4_K_M", *options)
    facts = open_checkpoint(source).facts
    stated = {
        "expert_used_count": facts.num_experts,
        "expert_group_used_count": 2,
        "attention.indexer.top_k": 64,
    }
    keys = {f"{facts.gguf[0].contents.architecture}.{key}": value for key, value in stated.items()}

    def center_norms(tensors):
        """With their offset these random ones are near 2, and each would amplify the rounding."""
        for key, tensor in tensors.items():
            if key.endswith("norm.weight") and "ssm" not in key:
                tensor[0] = tensor[0] - np.float32(facts.family.norm_offset)

    exact = rewrite_gguf(converted.dequantized(source), tmp_path / "exact.gguf", center_norms, keys)
    return rewrite_gguf(source, tmp_path / "m.gguf", center_norms, keys), on_cpu(exact)


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("fused")])
def test_the_logits_are_those_of_transformers_on_the_checkpoint(converted, tmp_path, name):
    def widen(tensors):
        """DeepSeek-V4's converter keeps the checkpoint's types."""
        for key, (values, kind) in tensors.items():
            if kind.name in ("BF16", "MXFP4"):
                tensors[key] = gguf.dequantize(values, kind), gguf.GGMLQuantizationType.F32

    folder, path = converted.checkpoint(name), rewrite_gguf(converted.gguf(name), tmp_path / "m.gguf", widen)
    if name == "glm5_next":
        model = reference_model(folder)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")
    np.testing.assert_allclose(on_cpu(path), reference_logits(model, TOKENS), atol=5e-4)


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_matrices_are_multiplied_as_they_are(converted, tmp_path, name):
    path, expected = quantized(
        converted, tmp_path, name, "--tensor-type", "attn_gate=q8_0", "--tensor-type", "kv_a=q8_0"
    )
    assert worst_error(on_cpu(path), expected) < TOLERANCE
    with on_gpu(path, gpu_experts=64) as runner:
        assert isinstance(runner, FusedRunner) == (name != "glm_moe_dsa")
        assert worst_error(run_in_steps(runner, TOKENS, STEPS), expected) < TOLERANCE


@pytest.mark.parametrize("name", ["deepseek_v4", "glm5_next"])
def test_the_newest_families_run_quantized_and_with_a_gpu(converted, tmp_path, name):
    """Quantized here, since packaged builds of llama-quantize predate the architectures."""

    def quantize(tensors, keep):
        for key, (values, kind) in tensors.items():
            is_matrix = kind.name in ("F32", "BF16") and values.ndim > 1 and values.shape[-1] % 64 == 0
            if is_matrix and not re.search("gate_inp|hc_|_ape|conv1d", key):
                blocks = gguf.quantize(gguf.dequantize(values, kind), q8_0 := gguf.GGMLQuantizationType.Q8_0)
                tensors[key] = (
                    (blocks, q8_0) if keep else (gguf.dequantize(blocks, q8_0), gguf.GGMLQuantizationType.F32)
                )

    source = converted.gguf(name)
    keys = {f"{open_checkpoint(source).facts.family.gguf_architecture}.attention.indexer.top_k": 64}
    path, exact = (
        rewrite_gguf(source, tmp_path / f"{keep}.gguf", partial(quantize, keep=keep), keys) for keep in (1, 0)
    )
    assert gguf_spec.weight_bytes(open_checkpoint(path).facts, native=False).dense_layers > 0
    with on_gpu(path, gpu_experts=3, expert_cache="on") as runner:
        for logits in (on_cpu(path), run_in_steps(runner, TOKENS, STEPS)):
            assert np.median(list(map(relative_error, logits, on_cpu(exact)))) < TOLERANCE


def test_qwen4_reads_a_quantized_ngram_table_on_the_fused_layers(converted, tmp_path):
    """Quantized here, since packaged builds of llama-quantize predate the architecture."""

    def quantize(tensors, keep):
        for name, (values, _) in tensors.items():
            if values.ndim > 1 and values.shape[-1] % 32 == 0 and "gate_inp" not in name:
                kind = gguf.GGMLQuantizationType[
                    "Q5_1" if "per_layer" in name or "k_proj" in name else "Q8_0"
                ]
                blocks = gguf.quantize(values, kind)
                tensors[name] = (blocks, kind) if keep else (gguf.dequantize(blocks, kind), _)

    keys = {"qwen4exp.expert_used_count": 4, "qwen4exp.attention.indexer.top_k": 64}
    path, exact = (
        rewrite_gguf(
            converted.gguf("qwen4_exp"), tmp_path / f"{keep}.gguf", partial(quantize, keep=keep), keys
        )
        for keep in (True, False)
    )
    assert gguf_spec.check_gguf(open_checkpoint(path).facts) == []
    assert open_checkpoint(path).facts.ngram_bytes == 424 * 24
    with on_gpu(path, gpu_experts=64) as runner:
        assert isinstance(runner, FusedRunner)
        assert worst_error(run_in_steps(runner, TOKENS[:12], [11, 1]), on_cpu(exact)[:12]) < TOLERANCE


def test_layers_of_different_types_stream_through_the_same_slots(converted, tmp_path, monkeypatch):
    path, expected = quantized(converted, tmp_path, "qwen3_moe")
    made, upload = [], weights.upload_matrices
    monkeypatch.setattr(weights, "upload_matrices", lambda *call: made.append(upload(*call)) or made[-1])
    monkeypatch.setattr(streaming, "experts_per_slot", lambda *_: 2)
    facts = open_checkpoint(path).facts
    assert len({gguf_spec.expert_stacks(facts, layer)["down"].method for layer in facts.moe_layers}) == 2
    with on_gpu(path, gpu_experts=1, gpu_prefill_threshold=16) as runner:
        assert runner.decoder.experts.streams(STEPS[0])
        assert worst_error(run_in_steps(runner, TOKENS, STEPS), expected) < TOLERANCE
    priced = gguf_spec.weight_bytes(facts, native=False)
    routers = len(facts.moe_layers) * PackedShape("f32", facts.num_experts, facts.hidden_size).bytes
    assert sum(each.data.nbytes for each in made) + routers == priced.dense_layers + priced.head
