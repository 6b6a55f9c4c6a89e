"""The GPU's path against unmodified transformers: on a GPU, or else emulated."""

import json
import threading

import numpy as np
import pytest
import torch

from ktctl import _kernels
from ktctl.engine.runner import Step
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.experts import offload, streaming
from ktctl.engine.runners.torch.support import TESTED_FAMILIES
from ktctl.findings import KtctlError
from tests.support.families import write_family, write_quantized_pair
from tests.support.torch_runner import (
    cpu_runner,
    gpu_runner,
    random_tokens,
    reference_logits,
    reference_model,
    run_in_steps,
    worst_error,
)

TOLERANCE = 0.1  # for the worst token, in bfloat16
TOKENS = random_tokens(21)
STEPS = [17, 2, 1, 1]
INDEXED_FAMILIES = {"deepseek_v32", "glm_moe_dsa"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("qwen") / "model", "qwen3_moe", choose_all=True)
    return folder, reference_logits(reference_model(folder), TOKENS)


@pytest.mark.parametrize(("gpu_experts", "threshold"), [(0, 0), (0, 8), (2, 0), (2, 8), (4, 8)])
def test_any_split_of_the_experts_matches(qwen, gpu_experts, threshold):
    folder, expected = qwen
    with gpu_runner(folder, gpu_experts=gpu_experts, gpu_prefill_threshold=threshold) as runner:
        assert worst_error(run_in_steps(runner, TOKENS, STEPS), expected) < TOLERANCE


@pytest.mark.parametrize("family", [*sorted(INDEXED_FAMILIES), "flex_olmo"])
def test_the_families_that_transformers_builds_match(tmp_path, family):
    # With more than `index_topk` tokens to choose from, bfloat16 would now and then choose others.
    settings = {"index_topk": 64} if family in INDEXED_FAMILIES else {}
    folder = write_family(tmp_path / "model", family, choose_all=True, **settings)
    with gpu_runner(folder, gpu_experts=1, gpu_prefill_threshold=8) as runner:
        logits = run_in_steps(runner, TOKENS, STEPS)
        assert bool(runner._device.experts.offload.prefetchers) == (family in TESTED_FAMILIES)
    expected = reference_logits(reference_model(folder), TOKENS)
    assert worst_error(logits, expected) < TOLERANCE


def test_only_batches_from_the_threshold_up_are_streamed_in_pieces_from_every_pool(qwen, monkeypatch):
    folder, expected = qwen
    copies, copy = [], streaming.ExpertStream._copy
    monkeypatch.setattr(spec, "STREAM_SLOT_BYTES", 40_000)
    monkeypatch.setattr(streaming.ExpertStream, "_copy", lambda *call: copies.append(call[1:]) or copy(*call))
    with gpu_runner(folder, gpu_experts=1, gpu_prefill_threshold=11, pools="0/0") as runner:
        copies.clear()  # those of the warm-up
        cache = runner.create_cache()
        short = run_in_steps(runner, TOKENS[:10], [10], cache)
        assert not copies
        long = run_in_steps(runner, TOKENS[10:], [11], cache)
    assert copies == [(0, 0), (1, 1), (2, 0), (3, 1)]
    assert worst_error(np.concatenate([short, long]), expected) < TOLERANCE


def test_the_busiest_experts_of_earlier_runs_go_to_the_gpu(qwen, tmp_path):
    folder, expected = qwen
    path, earlier = tmp_path / "counts.json", np.array([[1, 9, 0, 5], [0, 2, 7, 8]])
    path.write_text(json.dumps({"format_version": 1, "counts": earlier.tolist()}))
    with gpu_runner(folder, gpu_experts=2, gpu_prefill_threshold=8, routing_counts=path) as runner:
        on_cpu = (runner.decoder.experts.ranks - 2).clamp(min=-1).tolist()
        assert worst_error(run_in_steps(runner, TOKENS, STEPS), expected) < TOLERANCE
    assert on_cpu == [[0, -1, 1, -1], [1, 0, -1, -1]]
    assert json.loads(path.read_text())["counts"] == (earlier + len(TOKENS)).tolist()


@pytest.mark.parametrize(
    ("family", "quantization"),
    [("deepseek_v3", "fp8"), ("qwen3_moe", "fp8-channel")],
)
def test_fp8_dense_weights_stay_8_bit(tmp_path, family, quantization):
    stored, exact = write_quantized_pair(tmp_path, family, quantization)
    expected = reference_logits(reference_model(exact), TOKENS)
    with gpu_runner(stored, "fp8", gpu_experts=2) as runner:
        projection = runner.decoder.layers[0].mixer.output
        assert projection.method == "fp8"
        assert projection.data.nbytes < 1.1 * projection.rows * projection.columns
        assert worst_error(run_in_steps(runner, TOKENS, STEPS), expected) < TOLERANCE
    with cpu_runner(stored, "fp8") as runner:
        assert worst_error(run_in_steps(runner, TOKENS, STEPS), expected) < 0.02


@pytest.mark.gpu
def test_the_fallback_s_graphs_decode_as_eager_passes_do(tmp_path, monkeypatch):
    monkeypatch.setattr("ktctl.engine.runners.torch.fallback.model._SHORTEST_SPAN", 16)
    texts = [random_tokens(30, seed) for seed in range(3)]
    with gpu_runner(
        write_family(tmp_path / "model", "deepseek_v32", choose_all=True, index_topk=64),
        gpu_experts=1,
        concurrency=4,
    ) as runner:

        def decode():
            caches = [runner.create_cache() for _ in texts]
            runner.forward([Step(caches[i], texts[i][: 4 + 4 * i], 0) for i in range(3)])
            rows = [
                runner.forward([Step(caches[i], [texts[i][-n]], 1) for i in range(1 + n % 3)])
                for n in range(15)
            ]
            for cache in caches:
                runner.release_cache(cache)
            return np.concatenate(rows)

        replayed = decode()
        np.testing.assert_array_equal(decode(), replayed)
        assert {size for size, _ in runner._replays} == {1, 2, 4}
        runner._device.capture = None
        assert worst_error(replayed, decode()) < TOLERANCE


def test_a_launch_that_fails_midway_spoils_no_later_pass(qwen, monkeypatch):
    folder, expected = qwen
    with gpu_runner(folder, gpu_experts=1) as runner:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
            patch.setattr(runner, "graphs", {})
            patch.setattr(runner.decoder.layers[1].mixer, "attention", lambda *_, **__: 1 / 0)
            run_in_steps(runner, TOKENS[:3], [3])
        assert worst_error(run_in_steps(runner, TOKENS, STEPS), expected) < TOLERANCE


@pytest.mark.gpu
def test_stalled_workers_end_a_replay_with_an_error(qwen, monkeypatch):
    woken = threading.Event()
    with gpu_runner(qwen[0]) as runner:
        monkeypatch.setattr(offload, "STALL_SECONDS", 0.2)
        monkeypatch.setattr(_kernels, "serve_layers", lambda *_, **__: woken.wait())
        with pytest.raises(KtctlError, match="gave no answer"):
            run_in_steps(runner, TOKENS[:1], [1])
        torch.cuda.synchronize()
        woken.set()
