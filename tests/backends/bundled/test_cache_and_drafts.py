"""Planning the expert cache and drafts on a GPU."""

import re
from dataclasses import replace

import pytest

from ktctl.backends.inventory import Inventory, Lock
from ktctl.model import catalogue
from ktctl.model.layout import mtp_name
from ktctl.planner import make_plan, neighbours
from ktctl.profile import Profile
from tests.backends.bundled.test_dense_and_kv import WITH_GPU, bundled_plan, engine_config
from tests.support.plans import QWEN_30B, errors

QWEN_35B = "Qwen/Qwen3.5-35B-A3B"


def in_12_gib(model=QWEN_30B, ram_gib=None, inventory=None, **placement):
    resources = {"vram_gib": 12, "ram_gib": ram_gib}
    return bundled_plan(
        model, inventory=inventory, resources=resources, placement={"method": "int4", **placement}
    )


def test_a_model_larger_than_the_gpu_gets_the_cache_and_one_that_fits_does_not():
    cached, fixed = in_12_gib(), in_12_gib(expert_cache="off")
    assert (engine_config(cached).expert_cache, cached.placement.resident_experts) == ("on", 0)
    assert cached.speed.decode_tok_s > 1.5 * fixed.speed.decode_tok_s
    assert cached.memory.ram_bytes > fixed.memory.ram_bytes
    assert bundled_plan().placement.expert_cache == "off"


def test_the_plan_says_what_another_gib_would_buy():
    plan, larger = (
        in_12_gib(chunk_size=2048),
        bundled_plan(resources={"vram_gib": 13}, placement={"chunk_size": 2048}),
    )
    (promised,) = re.findall(r"would decode (\d+)% faster", plan.reasons["gpu_experts"])
    assert int(promised) == pytest.approx(
        100 * (larger.speed.decode_tok_s / plan.speed.decode_tok_s - 1), abs=2
    )


@pytest.mark.parametrize("ram_gib", range(9, 19))
def test_whatever_fits_with_a_fixed_placement_still_fits(ram_gib):
    plan = in_12_gib(ram_gib=ram_gib)
    assert plan.ok == in_12_gib(ram_gib=ram_gib, expert_cache="off").ok


def test_only_the_experts_that_ram_cannot_hold_stay_in_vram():
    plan = in_12_gib(ram_gib=15, cache_ram_mib=0)
    resident = engine_config(plan).resident_experts
    assert plan.ok
    assert 0 < resident < plan.placement.gpu_experts
    assert errors(in_12_gib(ram_gib=15, cache_ram_mib=0, resident_experts=resident - 1)) == ["ram-short"]


@pytest.mark.parametrize("pins", [{"gpu_experts": 0}, {"gpu_experts": 8, "resident_experts": 9}])
def test_a_cache_without_room_is_refused(pins):
    assert errors(in_12_gib(expert_cache="on", **pins)) == ["bundled-bad-value"]


def test_a_lock_from_before_the_keys_keeps_its_fixed_placement():
    before = replace(
        in_12_gib(expert_cache="off").placement, expert_cache=None, draft=None, draft_tokens=None
    )
    plan = in_12_gib(inventory=Inventory(lock=Lock("bundled", before)))
    assert (plan.placement.expert_cache, plan.placement.draft) == ("off", "off")
    assert plan.placement.gpu_experts == before.gpu_experts


def test_mtp_is_taken_where_the_files_have_the_layer():
    plan = in_12_gib(QWEN_35B)
    assert engine_config(plan).draft == "mtp"
    assert "MTP layer" in [item.name for item in plan.memory.vram[0]]
    assert in_12_gib().placement.draft == "ngram"
    assert errors(in_12_gib(draft="mtp")) == ["bundled-bad-value"]
    facts = catalogue.find(QWEN_35B).facts
    stripped = replace(facts, parameters=replace(facts.parameters, unserved=0))
    assert (
        make_plan(Profile(model=QWEN_35B, backend="bundled"), WITH_GPU, stripped).placement.draft == "ngram"
    )


def test_tune_tries_the_other_placement_and_the_other_drafts():
    tried = [plan.placement for plan in neighbours(in_12_gib(QWEN_35B))]
    assert {each.expert_cache for each in tried} == {"on", "off"}
    assert {each.draft for each in tried} == {"mtp", "ngram"}


def test_the_way_that_misses_go_is_checked():
    assert engine_config(bundled_plan(extra_args=["--cache-misses", "copy"])).cache_misses == "copy"
    assert errors(bundled_plan(extra_args=["--cache-misses", "cpu"])) == ["bundled-bad-value"]


def test_an_mtp_file_goes_with_the_model_that_it_is_named_after():
    names = ["mtp-Qwen3.6-35B-A3B-BF16.gguf", "MTP/mtp-Qwen3.6-35B-A3B-Q4_0.gguf", "mtp-Other-Q4_0.gguf"]
    assert mtp_name(names, "Qwen3.6-35B-A3B-UD-Q4_K_XL.gguf") == names[1]
    assert mtp_name(names, "GLM-4.7-Q8_0.gguf") is None
