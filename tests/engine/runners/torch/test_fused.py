"""The fused layers against unmodified transformers: on a GPU, or else emulated."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ktctl import _kernels
from ktctl.engine.config import EngineConfig
from ktctl.engine.runner import Step
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.fallback.moe import moe_blocks
from ktctl.engine.runners.torch.fused import FusedRunner
from ktctl.engine.runners.torch.kernels.launch import Launcher
from ktctl.engine.runners.torch.kernels.routing import route
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.engine.runners.torch.swap_space import SwapSpace
from ktctl.model import read_facts
from ktctl.model.describe import describe_model
from ktctl.model.families import FAMILIES
from ktctl.weights.checkpoint import Checkpoint
from tests.support.families import write_family, write_quantized_pair
from tests.support.torch_runner import (
    PLACE,
    gpu_runner,
    random_tokens,
    reference_logits,
    reference_model,
    relative_error,
    run_in_steps,
    worst_error,
)

FUSED = sorted({family.transformers_type or family.model_types[0] for family in FAMILIES if family.fused})
ONE_OF_A_KIND = ["gpt_oss", "deepseek_v3", "qwen3_next"]
TOLERANCE = 0.1  # for the worst token, in bfloat16
ALL = {"gpu_experts": 64}


def median_error(logits, expected):
    return np.median(list(map(relative_error, logits, expected)))


@pytest.mark.parametrize("family", FUSED)
def test_a_family_is_as_close_to_float32_as_transformers_in_bfloat16(tmp_path, family):
    """Every expert is chosen, since rounding would flip a choice now and then, for either side."""
    folder, tokens = write_family(tmp_path / "model", family, choose_all=True), random_tokens(32)
    with gpu_runner(folder, **ALL) as runner:
        assert isinstance(runner, FusedRunner)
        logits = run_in_steps(runner, tokens, [20, 8, *[1] * 4])
    expected, halved = (
        reference_logits(reference_model(folder, dtype), tokens) for dtype in (torch.float32, torch.bfloat16)
    )
    for part in (slice(0, 20), slice(20, None)):
        assert median_error(logits[part], expected[part]) <= median_error(halved[part], expected[part])


@pytest.mark.parametrize("family", FUSED)
def test_a_family_s_router_chooses_and_weighs_as_transformers_does(tmp_path, family):
    settings = {"topk_method": "group_limited_greedy"} if family == "deepseek_v2" else {}
    folder, chosen = write_family(tmp_path / "model", family, **settings), []
    checkpoint, block = Checkpoint(folder), moe_blocks(reference_model(folder))[-1]
    facts, hidden = checkpoint.facts, torch.randn(60, checkpoint.facts.hidden_size)
    block.experts.register_forward_pre_hook(lambda _, routed: chosen.extend(routed[1:]))
    with torch.no_grad():
        block(hidden[None])

    weights = Weights(checkpoint, EngineConfig(folder, folder), PLACE, facts.num_layers - 1)
    logits = hidden.numpy() @ weights.floats("router", facts.num_experts, facts.hidden_size).T
    logits = weights.upload(logits + weights.bias("router", facts.num_experts))
    tokens, ranks = torch.zeros((60, 3), dtype=torch.int32, device=PLACE), torch.randperm(facts.num_experts)
    counts = torch.zeros(facts.num_experts, dtype=torch.int64, device=PLACE)
    corrections = weights.vector("router_correction", facts.num_experts)
    routing = route(weights.config.router, logits, corrections, tokens, ranks.int().to(PLACE), counts)
    blank = torch.zeros(60, facts.num_experts)
    ours = blank.scatter(1, routing.ranks.cpu().long(), routing.weights.cpu())
    torch.testing.assert_close(ours, blank.scatter(1, ranks[chosen[0]], chosen[1]), atol=1e-5, rtol=1e-4)
    assert counts.tolist() == chosen[0].flatten().bincount(minlength=facts.num_experts).tolist()


@pytest.fixture(scope="module", params=ONE_OF_A_KIND)
def loaded(request, tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("family") / "model", request.param, choose_all=True)
    with gpu_runner(folder, context=1024, chunk_size=160, **ALL) as runner:
        yield runner, reference_model(folder), read_facts(folder)


@pytest.fixture
def check(loaded):
    def check(logits, tokens):
        assert worst_error(logits, reference_logits(loaded[1], tokens)[-len(logits) :]) < TOLERANCE

    return check


def test_requests_in_one_batch_stay_apart(runner, check):
    texts = [random_tokens(30, seed) for seed in range(3)]
    caches, done = [runner.create_cache() for _ in texts], [0, 0, 0]
    for counts, wanted in [((5, 14, 9), (0, 0, 0)), ((1, 1, 12), (1, 0, 3)), ((1, 4, 1), (1, 4, 1))]:
        logits = runner.forward(
            [Step(caches[i], texts[i][done[i] :][: counts[i]], wanted[i]) for i in range(3)]
        )
        assert len(logits) == sum(wanted)
        for i, rows in enumerate(np.split(logits, np.cumsum(wanted)[:-1])):
            done[i] += counts[i]
            if len(rows):
                check(rows, texts[i][: done[i]])


def test_a_prefix_is_continued_after_a_copy_and_after_a_cut(loaded, runner, check):
    first, source, target = random_tokens(152), runner.create_cache(), runner.create_cache()
    check(run_in_steps(runner, first, [150, 1, 1], source), first)
    is_recurrent, slides = loaded[2].state_bytes > 0, loaded[2].layers[0].window is not None
    kept, ending = runner.copy_prefix(source, target, 147), random_tokens(6, seed=1)
    assert kept == (142 if is_recurrent else 147)
    check(run_in_steps(runner, ending, [5, 1], target), first[:kept] + ending)
    check(run_in_steps(runner, ending, [6], source), first + ending)
    assert runner.truncate(source, 147) == kept
    check(run_in_steps(runner, ending, [6], source), first[:kept] + ending)
    kept = runner.truncate(source, 4)
    assert kept == (0 if is_recurrent or slides else 4)
    check(run_in_steps(runner, ending, [6], source), first[:kept] + ending)


def test_a_parked_prefix_is_continued(runner, check, monkeypatch):
    monkeypatch.setattr(runner, "sizes", replace(runner.sizes, ram_bytes=1 << 30))
    monkeypatch.setattr(runner, "swap_space", SwapSpace(1 << 22))
    runner.swap_space.pin(PLACE)
    first, (source, other, target) = random_tokens(72), (runner.create_cache() for _ in range(3))
    run_in_steps(runner, first, [70, 2], source)
    assert all(runner.park(source, store) for store in ("pages", "states") if runner.holds(source, store))
    run_in_steps(runner, random_tokens(20, seed=2), [20], other)  # over the rows that it gave up
    assert runner.copy_prefix(source, target, 72) == 72
    ending = random_tokens(3, seed=1)
    check(run_in_steps(runner, ending, [3], target), first + ending)


def test_a_step_gives_the_hidden_state_of_each_position(loaded, runner):
    tokens = random_tokens(4)
    submission = runner.submit([Step(runner.create_cache(), tokens, 4)])
    submission.result()
    with torch.inference_mode():
        expected = loaded[1].model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
    assert worst_error(submission.hidden_states, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "most"), [("qwen3_moe", 8), ("gpt_oss", 8), ("qwen3_5_moe_text", 10), ("deepseek_v3", 14)]
)
def test_a_layer_decodes_in_few_launches(tmp_path, monkeypatch, family, most):
    launches, launch = [], Launcher.launch
    with gpu_runner(write_family(tmp_path / "model", family), **ALL) as runner:
        monkeypatch.setattr(runner, "graphs", {})
        monkeypatch.setattr(Launcher, "launch", lambda *call: launches.append(call) or launch(*call))
        run_in_steps(runner, [5], [1])
        around = 2 + 2 * 2 + 2  # the embedding, the head for sampling and for logits, and sampling
        assert len(launches) - around <= most * len(runner.decoder.layers)


def rounded(weights, method):
    rows = weights.detach().numpy()
    return torch.from_numpy(_kernels.unpack(method, _kernels.pack(method, rows), *rows.shape))


@pytest.mark.parametrize(
    ("family", "method", "kv_cache"),
    [("deepseek_v3", "int8", "int8"), ("qwen3_next", "int4", "bf16"), ("qwen2_moe", "int8", "fp8")],
)
def test_quantized_dense_weights_match_transformers_on_their_values(tmp_path, family, method, kv_cache):
    folder, tokens = write_family(tmp_path / "model", family, choose_all=True), random_tokens(24)
    with gpu_runner(folder, dense_method=method, kv_cache=kv_cache, **ALL) as runner:
        assert runner.decoder.layers[0].mixer.output.method == method
        logits = run_in_steps(runner, tokens, [20, 3, 1])
    model = reference_model(folder)
    for name, module in model.named_modules():
        if name == "lm_head" or (isinstance(module, torch.nn.Linear) and "proj" in name):
            module.weight.data = rounded(module.weight, "int8" if name == "lm_head" else method)
    assert median_error(logits, reference_logits(model, tokens)) < TOLERANCE / 2


@pytest.mark.parametrize(
    ("family", "quantization", "method"),
    [("qwen3_next", "nvfp4", "nvfp4"), ("deepseek_v3", "gptq-int4", "int4_g32")],
)
def test_four_bit_dense_weights_keep_their_values(tmp_path, family, quantization, method):
    (stored, exact), tokens = write_quantized_pair(tmp_path, family, quantization), random_tokens(24)
    assert spec.kept_dense_method(describe_model(str(stored))) == method
    with gpu_runner(stored, method, dense_method=method, **ALL) as runner:
        assert runner.decoder.layers[0].mixer.output.method == method
        logits = run_in_steps(runner, tokens, [20, 3, 1])
    assert median_error(logits, reference_logits(reference_model(exact), tokens)) < TOLERANCE / 2


@pytest.mark.parametrize(
    ("family", "kv_cache"), [("gpt_oss", "bf16"), ("deepseek_v3", "fp8"), ("qwen3_next", "int8")]
)
def test_the_priced_cache_is_the_one_allocated(tmp_path, family, kv_cache):
    folder = write_family(tmp_path / "model", family)
    with gpu_runner(folder, kv_cache=kv_cache, context=2048, **ALL) as runner:
        tensors = [*runner.kv_tensors(slides=False), *runner.kv_tensors(slides=True), *runner.state_tensors()]
        _, vram = spec.memory_items(read_facts(folder), runner._config, 1000)
        assert vram["KV cache"] == sum(tensor.nbytes for tensor in tensors)
        assert bool(runner.kv_tensors(slides=True)) == (family == "gpt_oss")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ONE_OF_A_KIND)
@pytest.mark.parametrize("gpu_experts", [1, 4])
def test_graphs_repeat_and_agree_with_plain_launches(tmp_path, family, gpu_experts):
    folder, texts = (
        write_family(tmp_path / "model", family, choose_all=True),
        [random_tokens(30, seed) for seed in range(3)],
    )
    with gpu_runner(folder, gpu_experts=gpu_experts, concurrency=4) as runner:

        def decode():
            caches = [runner.create_cache() for _ in texts]
            rows = [runner.forward([Step(caches[i], texts[i][: 4 + 4 * i], 1) for i in range(3)])]
            rows += [
                runner.forward([Step(caches[i], [texts[i][-n]], 1) for i in range(1 + n % 3)])
                for n in range(15)
            ]
            for cache in caches:
                runner.release_cache(cache)
            return np.concatenate(rows)

        replayed = decode()
        np.testing.assert_array_equal(decode(), replayed)
        assert sorted(size for size, _ in runner.graphs) == [1, 2, 4, 8, 16, 32, 64]
        runner.graphs.clear()
        assert worst_error(replayed, decode()) < TOLERANCE
