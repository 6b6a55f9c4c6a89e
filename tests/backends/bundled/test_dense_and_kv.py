"""`dense_method`, and a KV cache of 8 bits."""

import json
from dataclasses import replace

import pytest

from ktctl.backends.inventory import Inventory, Lock
from ktctl.deploy.lifecycle import record_lock
from ktctl.deploy.planning import plan_for
from ktctl.deploy.settings import changes_since, resolved_settings
from ktctl.engine.config import EngineConfig
from ktctl.engine.runners.torch import spec as torch_spec
from ktctl.model.describe import describe_model
from ktctl.planner import make_plan, neighbours
from ktctl.profile import Profile, load_profile
from ktctl.units import GIB
from tests.support.checkpoints import write_checkpoint
from tests.support.deployments import Site
from tests.support.families import write_quantized_pair
from tests.support.machines import RTX_4090, make_machine
from tests.support.plans import DEEPSEEK_V32, QWEN_30B, QWEN_30B_FP8, errors, plan_of

WITH_GPU, WITHOUT_GPU = make_machine(ram_gib=1024, gpus=[RTX_4090]), make_machine()
LARGE_GPU = make_machine(ram_gib=1024, gpus=[{**RTX_4090, "memory_gib": 96}])


def bundled_plan(model=QWEN_30B, machine=WITH_GPU, inventory=None, **profile):
    return plan_of(model, machine, inventory, backend="bundled", **profile)


def engine_config(plan):
    return EngineConfig.from_arguments(plan.launch.command[3:])


@pytest.mark.parametrize(
    ("model", "goal", "dense_method"),
    [
        (QWEN_30B, "speed", "int8"),
        (QWEN_30B, "balanced", "int8"),
        (QWEN_30B, "quality", "bf16"),
        (QWEN_30B_FP8, "speed", "fp8"),
        (QWEN_30B_FP8, "quality", "fp8"),
    ],
)
def test_auto_follows_the_goal_and_the_checkpoint(model, goal, dense_method):
    plan = bundled_plan(model, goal=goal)
    config = engine_config(plan)
    assert (plan.ok, plan.to_json()["placement"]["dense_method"]) == (True, dense_method)
    assert (config.dense_method, config.kv_cache) == (dense_method, "bf16")
    assert "dense_method" in plan.relevant_keys


@pytest.mark.parametrize("kv_cache", ["fp8", "int8"])
def test_pins_reach_the_engine_and_tune_keeps_them(kv_cache):
    plan = bundled_plan(placement={"dense_method": "INT4", "kv_cache": kv_cache})
    assert plan.ok
    configs = [engine_config(each) for each in (plan, *neighbours(plan))]
    assert {(config.dense_method, config.kv_cache) for config in configs} == {("int4", kv_cache)}


def test_fewer_bits_are_predicted_to_decode_faster():
    pins = ({"dense_method": name, "gpu_experts": 0} for name in ("bf16", "int8", "int4"))
    bf16, int8, int4 = (bundled_plan(placement=each).speed.decode_tok_s for each in pins)
    assert bf16 < int8 < int4


@pytest.mark.parametrize(
    ("vram_gib", "ram_gib", "pins", "expected"),
    [
        (9, 64, {}, ("int4", "int8")),
        (7, 64, {}, ("int4", "int4")),
        (9, 64, {"method": "bf16"}, ("bf16", "int8")),
        # With int4 dense layers, enough bf16 experts move to the GPU to fit in RAM.
        (9, 52, {"method": "bf16"}, ("bf16", "int4")),
    ],
)
def test_int4_is_the_last_resort(monkeypatch, vram_gib, ram_gib, pins, expected):
    def memory_items(model, config, expert_bytes):
        each = len(model.moe_layers) * expert_bytes
        dense = {"int8": 8 * GIB, "int4": 4 * GIB}[config.dense_method]
        in_ram = (model.num_experts - config.gpu_experts) * each
        return {"experts": in_ram}, {"dense weights": dense, "GPU experts": config.gpu_experts * each}

    monkeypatch.setattr(torch_spec, "memory_items", memory_items)
    resources = {"vram_gib": vram_gib, "ram_gib": ram_gib}
    plan = bundled_plan(placement={**pins, "gpu_prefill_threshold": 128}, resources=resources)
    assert (plan.ok, plan.placement.method, plan.placement.dense_method) == (True, *expected)
    assert ("lossy" in plan.reasons["dense_method"]) == (expected[1] == "int4")


@pytest.mark.parametrize(("model", "machine"), [(QWEN_30B, WITHOUT_GPU), (DEEPSEEK_V32, LARGE_GPU)])
def test_without_a_gpu_or_fused_layers_neither_applies(model, machine):
    plan = bundled_plan(model, machine)
    config = engine_config(plan)
    assert (plan.ok, plan.placement.dense_method, "dense_method" in plan.relevant_keys) == (True, None, False)
    assert (config.dense_method, config.kv_cache) == ("auto", "bf16")
    for key, rule in (("dense_method", "pin-not-applicable"), ("kv_cache", "bundled-bad-value")):
        refused = bundled_plan(model, machine, placement={key: "int8"})
        assert errors(refused) == [rule]
        assert "fused layers" in refused.findings[0].message
        assert refused.remedies[0].changes == {f"placement.{key}": None}


@pytest.mark.parametrize("backend", ["llama.cpp", "ktransformers"])
def test_other_backends_refuse_a_dense_method(backend):
    refused = plan_of(QWEN_30B, WITH_GPU, backend=backend, placement={"dense_method": "int8"})
    assert errors(refused) == ["pin-not-applicable"]


def test_fp8_needs_a_checkpoint_that_has_it():
    assert errors(bundled_plan(placement={"dense_method": "fp8"})) == ["bundled-bad-value"]


@pytest.mark.parametrize(("model", "own"), [(QWEN_30B, "bf16"), (QWEN_30B_FP8, "fp8")])
@pytest.mark.parametrize("vram_gib", [None, 12])
def test_a_lock_without_the_key_keeps_the_checkpoints_own_even_when_outgrown(model, own, vram_gib):
    lock = Lock("bundled", replace(bundled_plan(model, goal="quality").placement, dense_method=None))
    plan = bundled_plan(model, inventory=Inventory(lock=lock), resources={"vram_gib": vram_gib})
    assert (plan.ok, engine_config(plan).dense_method) == (True, own)
    assert (plan.placement.gpu_experts == lock.placement.gpu_experts) == (vram_gib is None)


def test_a_locked_dense_method_does_not_keep_an_outgrown_plan_off_the_cpu():
    inventory = Inventory(lock=bundled_plan().lock)
    plan = bundled_plan(inventory=inventory, resources={"vram_gib": 1})
    assert (plan.ok, plan.placement.on_gpu, plan.placement.dense_method) == (True, False, None)


def test_a_lock_file_and_a_server_from_before_the_key_are_up_to_date(tmp_path):
    site = Site(tmp_path, "old", model=str(write_checkpoint(tmp_path / "model")), backend="bundled")
    profile = load_profile(site.profile).with_changes({"placement.gpu_experts": 1})
    fresh = plan_for(profile, WITH_GPU).plan
    record_lock(fresh, profile)
    record = json.loads(site.lock.read_text())
    assert record["placement"].pop("dense_method") == "int8"
    site.lock.write_text(json.dumps(record))

    followed = plan_for(profile, WITH_GPU)
    assert (followed.plan.placement.dense_method, followed.drift) == ("bf16", [])
    running = resolved_settings(followed.plan)
    del running["placement.dense_method"]
    assert changes_since(running, followed.plan) == []
    assert list(map(str, changes_since(running, fresh))) == ["placement.dense_method: bf16 -> int8"]


def test_a_four_bit_checkpoint_keeps_its_dense_layers_and_the_rest_is_priced_as_floats(tmp_path):
    model = describe_model(str(write_quantized_pair(tmp_path, "qwen3_moe", "nvfp4")[0]))
    plan = make_plan(Profile(model=model.source.name, backend="bundled"), WITH_GPU, model, Inventory())
    assert plan.placement.dense_method == "nvfp4"
    assert 0 < model.unquantized_dense < model.parameters.attention
    half = replace(model, unquantized_dense=model.parameters.dense_layers // 2)
    kept, mixed = (
        torch_spec.memory_items(each, engine_config(plan), 1)[1]["dense weights"] for each in (model, half)
    )
    assert mixed > kept
