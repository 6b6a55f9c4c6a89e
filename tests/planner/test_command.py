"""`ktctl plan`, and the profiles and machines that ship with it."""

import json
import shlex

import pytest

from ktctl import paths
from ktctl.machine.loading import load_machine
from ktctl.model import catalogue
from ktctl.planner import make_plan
from ktctl.profile import load_profile
from ktctl.units import GIB
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import ktctl
from tests.support.machines import RTX_4090, machine_data, make_machine
from tests.support.plans import shipped_machine

SHIPPED = paths.shipped("profiles")


@pytest.fixture
def plan(tmp_path):
    folder = write_checkpoint(tmp_path / "my [bold]model")
    (tmp_path / "machine.json").write_text(json.dumps(machine_data(gpus=[RTX_4090] * 2)))

    def run(*flags, **profile):
        (tmp_path / "p.yaml").write_text(json.dumps({"model": str(folder), "backend": "bundled", **profile}))
        return ktctl("plan", tmp_path / "p.yaml", "--machine", tmp_path / "machine.json", *flags)

    return run


@pytest.mark.parametrize(("profile", "status"), [({}, 0), ({"resources": {"ram_gib": 0.01}}, 1)])
def test_the_json_has_every_field_accepted_or_refused(plan, profile, status):
    result = plan("--json", **profile)
    document = result.json
    assert (result.status, document["ok"]) == (status, status == 0)
    assert {"backend", "placement", "reasons", "command", "env", "findings"} <= document.keys()
    assert document["placement"].keys() == {
        *("method", "threads", "threadpools", "gpu_experts", "gpu_expert_layers", "chunk_size"),
        *("tensor_parallel", "gpu_prefill_threshold", "kv_cache", "dense_method"),
        *("kv_tokens", "cache_ram_mib", "expert_cache", "resident_experts", "draft", "draft_tokens"),
    }
    assert document["model"].keys() == {"parameters", "active_parameters", "kv_bytes_per_token"}
    assert {"decode_tok_s", "prefill_tok_s", "decode_range", "prefill_range"} <= document["speed"].keys()
    memory = document["memory"]
    assert len(memory["vram_bytes"]) == 2
    assert memory["disk_bytes"] == sum(item["bytes"] for item in memory["disk_items"]) > 0


def test_the_text_shows_reasons_bars_speed_and_a_command_that_can_be_pasted(plan, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    text, document = plan().stdout, plan("--json").json
    assert document["reasons"]["method"] in text
    assert all(part in text for part in ("my [bold]model", "█", "tok/s", "first token", "runner-up"))
    words = shlex.split(text.partition("\nCommand\n")[2].partition("\n\n")[0].replace("\\\n", ""))
    assert words == [*(f"{name}={value}" for name, value in document["env"].items()), *document["command"]]


def test_a_refusal_shows_the_cause_and_a_checked_change(plan):
    result = plan(resources={"ram_gib": 0.01})
    assert result.status == 1
    assert "error[ram-short]" in result.stdout
    assert "This would work: remove resources.ram_gib" in result.stdout


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_secrets_are_left_out(plan, flags):
    shown = plan(*flags, env={"HF_TOKEN": "hunter2", "LEVEL": "seven"}).stdout
    assert "seven" in shown
    assert "hunter2" not in shown


@pytest.mark.parametrize("key", ["threads", "threadpools", "tensor_parallel"])
def test_a_count_beyond_any_machine_is_a_malformed_profile(plan, key):
    result = plan(placement={key: 10**9})
    assert result.status == 2
    assert key in result.stderr


def test_planning_changes_nothing(plan, tmp_path, ktctl_home):
    plan()
    assert not list(tmp_path.glob("*.lock"))
    assert {path.name for path in ktctl_home.iterdir()} <= {"cache"}


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_profile_plans_or_is_short_of_memory_on_every_shipped_machine(path):
    profile = load_profile(path)
    model = catalogue.find(profile.model).facts
    assert make_plan(profile, shipped_machine("xeon-6416h-4090"), model).ok
    for machine in sorted(SHIPPED.glob("machines/*.yaml")):
        planned = make_plan(profile, load_machine(machine), model)
        assert planned.ok or planned.findings[0].kind in ("host-oom", "gpu-oom")


@pytest.mark.parametrize("gpus", [[], [RTX_4090]])
def test_the_quickstart_is_int4_on_the_native_runner(gpus):
    profile = load_profile(SHIPPED / "quickstart.yaml")
    planned = make_plan(
        profile, make_machine(cores=2, ram_gib=4, gpus=gpus), catalogue.find(profile.model).facts
    )
    assert (planned.ok, planned.placement.method) == (True, "int4")
    assert "native" in planned.launch.command
    assert planned.memory.ram_bytes < 1.5 * GIB
