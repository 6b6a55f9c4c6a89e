"""Which interpreter runs the torch runner, and how ktctl gets into it."""

import json
import subprocess
import sys
import tomllib
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ktctl
from ktctl.backends import get_backend
from ktctl.backends.bundled import runtime
from ktctl.backends.bundled.runtime import TORCH_REQUIREMENTS, Torch, find_torch
from ktctl.backends.inventory import Inventory
from ktctl.findings import Severity
from ktctl.model import read_facts
from ktctl.model.describe import describe_model
from ktctl.planner import make_plan
from ktctl.profile import Profile
from ktctl.progress import Progress
from tests.support.families import family_config, write_family
from tests.support.machines import RTX_4090, make_machine
from tests.support.plans import DEEPSEEK_V32, QWEN_30B, errors, ids, plan_of

BUNDLED = get_backend("bundled")
PACKAGES = f"lib/python3.{sys.version_info.minor}/site-packages"
WITH_GPU, WITHOUT_GPU = make_machine(gpus=[RTX_4090]), make_machine(ram_gib=1024)
CPU_BUILD, CUDA_12, CUDA_13 = Torch("2.13.0+cpu", None), Torch("2.11.0", "12.8"), Torch("2.11.0", "13.0")
OLD_DRIVER = make_machine(gpus=[RTX_4090], driver={"version": "570.1", "cuda": "12.8"})


def package_files(name, version, cuda):
    info = f"{name}-{version}.dist-info"
    return {
        f"{name}/__init__.py": "IS_STAND_IN = True\n",
        f"{name}/version.py": f"cuda: str | None = {cuda!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }


def write_packages(folder, torch="2.11.0", cuda="13.0"):
    for name, text in (
        package_files("torch", torch, cuda) | package_files("transformers", "5.17.0", None)
    ).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def plan_with(own_torch, model=QWEN_30B, machine=WITH_GPU, **profile):
    found = replace(BUNDLED.find_runtime(Profile(model=model, **profile)), own_torch=own_torch)
    return plan_of(model, machine, Inventory(runtimes={"bundled": found}), backend="bundled", **profile)


def assert_runs_this_ktctl_on_the_stand_in(plan, folder):
    installed = plan.with_runtime(BUNDLED.install_runtime(plan.inputs, plan.placement, Progress()))
    script = "import ktctl._kernels, numpy, torch; print(torch.IS_STAND_IN, ktctl.__file__)"
    python = installed.launch.command[0]
    printed = subprocess.run(
        [python, "-I", "-c", script], cwd=folder, check=True, capture_output=True, text=True
    )
    is_stand_in, source = printed.stdout.strip().split(" ", 1)
    assert python != sys.executable
    assert (is_stand_in, Path(source).resolve()) == ("True", Path(ktctl.__file__).resolve())


def test_the_requirements_are_those_of_the_torch_extra():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert list(TORCH_REQUIREMENTS) == project["optional-dependencies"]["torch"]


@pytest.mark.parametrize(
    ("torch", "cuda", "found"),
    [("2.13.0+cpu", None, CPU_BUILD), ("2.11.0", "12.8", CUDA_12), ("2.9.1", "12.8", None)],
)
def test_torch_is_read_without_importing_it(tmp_path, torch, cuda, found):
    assert find_torch([str(write_packages(tmp_path, torch, cuda))]) == found


@pytest.mark.parametrize(
    ("own_torch", "model", "machine", "is_own"),
    [
        (None, QWEN_30B, WITHOUT_GPU, True),
        (None, DEEPSEEK_V32, WITHOUT_GPU, False),
        (CPU_BUILD, DEEPSEEK_V32, WITHOUT_GPU, True),
        (CPU_BUILD, QWEN_30B, WITH_GPU, False),
        (CUDA_13, QWEN_30B, WITH_GPU, True),
    ],
)
def test_the_current_interpreter_is_used_when_it_will_do(own_torch, model, machine, is_own):
    plan = plan_with(own_torch, model, machine)
    assert (plan.launch.command[0] == sys.executable) == is_own
    assert any(item.place == "runtime" for item in plan.memory.disk) != is_own


def test_a_torch_that_is_newer_than_the_driver_is_refused():
    machine = OLD_DRIVER
    assert errors(plan_with(CUDA_13, machine=machine, placement={"gpu_experts": 1})) == [
        "torch-runner-no-cuda"
    ]
    assert errors(plan_with(CUDA_12, machine=machine, placement={"gpu_experts": 1})) == []


@pytest.mark.parametrize(("cuda", "runs"), [("12.8", "12.8"), (None, "12")])
def test_a_gpu_that_is_dropped_for_its_driver_gets_a_warning_with_both_versions(cuda, runs):
    plan = plan_with(
        CUDA_13, machine=make_machine(gpus=[RTX_4090], driver={"version": "570.1", "cuda": cuda})
    )
    cause = f"torch 2.11.0 was built for CUDA 13.0, but driver 570.1 runs CUDA {runs} at most."
    assert (plan.ok, plan.placement.on_gpu) == (True, False)
    assert ids(plan, Severity.WARNING) == ["torch-runner-no-cuda"]
    assert cause in plan.findings[0].message
    assert cause in plan.reasons["gpu_experts"]


@pytest.mark.parametrize("driver", [{"version": "525.60", "cuda": "12.0"}, {"version": "580.65"}, None])
def test_a_driver_of_the_same_major_cuda_or_a_newer_one_will_do(driver):
    plan = plan_with(CUDA_12, machine=make_machine(gpus=[RTX_4090], driver=driver))
    assert (plan.placement.on_gpu, ids(plan)) == (True, ["lossy-method"])


def test_the_driver_is_named_when_another_backend_wins_or_nothing_fits():
    found = replace(BUNDLED.find_runtime(Profile(model=QWEN_30B)), own_torch=CUDA_13)
    inventory = Inventory(runtimes={"bundled": found})
    other = plan_of(QWEN_30B, OLD_DRIVER, inventory)
    assert (other.backend != "bundled", other.placement.on_gpu) == (True, True)
    assert "torch-runner-no-cuda" in ids(other, Severity.NOTE)
    refused = plan_with(CUDA_13, machine=OLD_DRIVER, resources={"ram_gib": 8})
    assert (errors(refused), ids(refused, Severity.WARNING)) == (["ram-short"], ["torch-runner-no-cuda"])


def test_a_runtime_is_made_once_with_this_ktctl_linked_in(tmp_path, monkeypatch):
    versions = {"torch": "2.11.0", "transformers": "5.17.0", "triton": "3.6.0", "cuda_bindings": "12.8.0"}
    for name, version in versions.items():
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for file, text in package_files(name, version, "13.0").items():
                wheel.writestr(file, text)
    (tmp_path / "uv.toml").write_text(f"no-index = true\nno-cache = true\nfind-links = ['{tmp_path}']\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))

    assert_runs_this_ktctl_on_the_stand_in(plan_with(None), tmp_path)
    for wheel in tmp_path.glob("*.whl"):
        wheel.unlink()
    assert plan_with(None).inputs.runtime.has_environment
    assert (
        str(plan_with(None).inputs.runtime.environment) in plan_with(None, machine=OLD_DRIVER).findings[0].fix
    )
    assert_runs_this_ktctl_on_the_stand_in(plan_with(None), tmp_path)


def test_runtime_path_is_adopted_unmodified(tmp_path):
    write_packages(tmp_path / "env ü" / PACKAGES)
    before = set(tmp_path.rglob("*"))
    plan = plan_with(CUDA_13, runtime={"path": str(tmp_path / "env ü" / "bin/python")})
    assert_runs_this_ktctl_on_the_stand_in(plan, tmp_path)
    assert {path for path in tmp_path.rglob("*") if "__pycache__" not in path.parts} == before


def test_a_runtime_path_without_torch_is_refused(tmp_path):
    assert errors(plan_with(CUDA_13, runtime={"path": str(tmp_path)})) == [runtime.rules.TORCH_UNUSABLE.id]


@pytest.mark.parametrize(
    ("version", "machine", "refused"),
    [("5.17.0", WITHOUT_GPU, True), ("5.27.0.dev0", WITHOUT_GPU, False), ("5.17.0", WITH_GPU, False)],
)
def test_an_old_transformers_is_named_by_the_plan_unless_the_layers_are_ours(
    tmp_path, version, machine, refused
):
    config = family_config("qwen4_exp_text", ngram_vocab_size_base=1 << 22)
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = replace(
        BUNDLED.find_runtime(Profile(model=QWEN_30B)), own_torch=replace(CUDA_13, transformers=version)
    )
    profile = Profile(model=str(tmp_path), backend="bundled")
    plan = make_plan(profile, machine, read_facts(tmp_path), Inventory(runtimes={"bundled": found}))
    messages = {finding.id: finding.message for finding in plan.findings}
    assert errors(plan) == ["bundled-transformers-too-old"] * refused
    assert not refused or "needs transformers 5.27 or later" in messages["bundled-transformers-too-old"]
    assert refused or "takes 1.0 GiB" in messages["bundled-ngrams-on-disk"]


def test_a_four_bit_ngram_table_is_refused_from_the_headers(tmp_path):
    file = write_family(tmp_path, "qwen4_exp_text") / "model.safetensors"
    tensors = load_file(file)
    for name in [name for name in tensors if ".ngram_embedding." in name]:
        tensors[name] = np.zeros((len(tensors[name]), tensors[name].shape[1] // 2), np.uint8)
    save_file(tensors, file)
    profile = Profile(model=str(tmp_path), backend="bundled")
    plan = make_plan(profile, WITH_GPU, describe_model(str(tmp_path)), Inventory())
    assert errors(plan) == ["checkpoint-format-unreadable"]
