"""Whole models with VRAM as a cache of their experts."""

import httpx2
import numpy as np
import pytest
import torch

from ktctl.deploy.client import Client
from ktctl.deploy.verify.checks import Checks
from ktctl.deploy.verify.prober import Prober, VerifyTarget
from ktctl.engine.runners.torch.experts import cache
from ktctl.engine.runners.torch.experts.costs import Costs
from ktctl.findings import KtctlError
from ktctl.progress import Progress
from tests.support.fake_engine import serving
from tests.support.families import write_family
from tests.support.torch_runner import (
    gpu_runner,
    random_tokens,
    reference_logits,
    reference_model,
    run_in_steps,
    worst_error,
)

TOLERANCE = 0.1  # for the worst token, in bfloat16
TOKENS, STEPS = random_tokens(28), [12, 10, 3, 1, 1, 1]


@pytest.fixture(autouse=True)
def even_costs(monkeypatch):
    """Either side gets some misses, whatever this machine measures."""
    measure = cache.measure_costs
    monkeypatch.setattr(cache, "measure_costs", lambda *given: measure(*given) and Costs(900, 0, 900, 0))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"gpu_experts": 1}),
        ("qwen3_moe", {"gpu_experts": 3, "resident_experts": 2, "pools": "0/0"}),
        ("qwen3_moe", {"gpu_experts": 2, "cache_misses": "copy"}),
        ("gpt_oss", {"gpu_experts": 2, "resident_experts": 1}),
        ("deepseek_v3", {"gpu_experts": 2}),
        ("qwen3_next", {"gpu_experts": 2}),
        ("flex_olmo", {"gpu_experts": 2}),
    ],
)
def test_any_cache_matches_transformers(tmp_path, family, settings):
    folder = write_family(tmp_path / "model", family, choose_all=True)
    with gpu_runner(folder, expert_cache="on", gpu_prefill_threshold=12, **settings) as runner:
        logits = run_in_steps(runner, TOKENS, STEPS)
        assert 0 < runner.expert_hits.hits < runner.expert_hits.lookups
    assert worst_error(logits, reference_logits(reference_model(folder), TOKENS)) < TOLERANCE


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("sparse") / "model", "qwen3_moe", num_experts=16)


def test_when_every_miss_is_copied_the_cache_changes_no_bit(sparse):
    with gpu_runner(sparse, gpu_experts=16) as runner:
        expected = run_in_steps(runner, TOKENS, STEPS)
    with gpu_runner(sparse, gpu_experts=8, expert_cache="on", cache_misses="copy") as runner:
        for _ in range(2):
            np.testing.assert_array_equal(run_in_steps(runner, TOKENS, STEPS), expected)
        assert runner.expert_hits.hits < runner.expert_hits.lookups


def test_a_layer_s_guesses_are_the_next_router_s_choices_for_its_own_input(tmp_path, monkeypatch):
    folder, seen = write_family(tmp_path / "model", "glm4_moe", first_k_dense_replace=0), []
    with gpu_runner(folder, gpu_experts=2, expert_cache="on") as runner:
        experts, start = runner.decoder.experts, runner.decoder.experts.start
        monkeypatch.setattr(runner, "graphs", {})
        monkeypatch.setattr(experts, "start", lambda *call: seen.append(call) or start(*call))
        run_in_steps(runner, TOKENS[:16], [16])
    (_, inputs, routing), chosen = seen[0], []
    block = reference_model(folder).model.layers[1].mlp
    block.experts.register_forward_pre_hook(lambda _, routed: chosen.append(routed[1]))
    with torch.no_grad():
        block(inputs.values[None].float().cpu())
    assert routing.guesses.sort().values.tolist() == chosen[0].sort().values.tolist()
    assert seen[-1][2].guesses is None


def test_a_pass_that_is_given_up_midway_spoils_no_later_one(sparse, monkeypatch):
    with gpu_runner(sparse, gpu_experts=3, expert_cache="on") as runner:
        expected = run_in_steps(runner, TOKENS[:6], [4, 1, 1])
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
            patch.setattr(runner, "graphs", {})
            patch.setattr(runner.decoder.experts.slots, "copy_urgent", lambda: 1 / 0)
            run_in_steps(runner, TOKENS[9:12], [3])
        assert worst_error(run_in_steps(runner, TOKENS[:6], [4, 1, 1]), expected) < TOLERANCE


def test_a_server_reports_its_hit_rate_and_verify_finds_a_damaged_slot(sparse):
    settings = {"context": 128, "chunk_size": 64, "expert_cache": "on"}
    runner = gpu_runner(sparse, gpu_experts=6, **settings).thing  # the server closes it
    with serving(sparse, runner=runner, **settings) as served, Progress().stage("") as stage:
        client = Client(served.url, "fake")
        checks = Checks(Prober(VerifyTarget(client, 128, 64, caches_experts=True)))
        assert 0 < client.complete("abc", max_tokens=8, ignore_eos=True).expert_hit_rate <= 1
        assert "ktctl_expert_hits_total" in httpx2.get(f"{served.url}/metrics", trust_env=False).text
        assert checks.expert_cache(stage).endswith("are as in RAM")
        slots = runner.decoder.experts.slots
        with torch.inference_mode():
            slots.pool[slots.whole()[0][0], -1] ^= 1
        with pytest.raises(KtctlError, match=r"1 of \d+ experts in VRAM differ"):
            checks.expert_cache(stage)
