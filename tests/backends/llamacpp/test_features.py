"""The expert cache, drafts, the shared pool, vision and devices, each only for a build that has them."""

from dataclasses import replace

import pytest

from ktctl.backends.inventory import Inventory
from ktctl.backends.llamacpp.binary import Device
from ktctl.backends.llamacpp.gpu_apis import local_api
from ktctl.model.describe import describe_model
from ktctl.planner import make_plan
from ktctl.profile import Profile
from ktctl.progress import Progress
from ktctl.units import MIB
from tests.backends.llamacpp.test_plans import installed, line, option, plan, sizes
from tests.support.drm import write_card
from tests.support.ggufs import HIDDEN, write_gguf
from tests.support.hub import mock_hub
from tests.support.machines import RTX_3090, make_machine
from tests.support.plans import errors, ids, replan

SMALL = {**RTX_3090, "memory_gib": 12}
RADEON = {"name": "Radeon RX 7900 XTX", "memory_gib": 24}


def plan_file(model, gpus=(), **profile):
    return make_plan(
        Profile(model=str(model), **profile), make_machine(gpus=gpus), describe_model(str(model))
    )


def test_a_model_larger_than_the_gpu_gets_a_cache_in_pinned_memory():
    cached = plan(gpus=[SMALL])
    assert (cached.placement.expert_cache, cached.placement.gpu_expert_layers) == ("on", 0)
    assert int(option(cached, "--moe-cache-mib")) * MIB == pytest.approx(
        sizes(cached.memory.vram[0])["expert cache"], abs=1
    )
    assert (option(cached, "--n-cpu-moe"), option(cached, "--load-mode")) == ("48", "none")
    by_layers = replan(cached, {"placement.expert_cache": "off"})
    assert "--moe-cache-mib" not in line(by_layers)
    assert cached.speed.decode_tok_s > 1.3 * by_layers.speed.decode_tok_s


def test_no_cache_is_planned_where_it_cannot_or_need_not_be():
    assert "--moe-cache-mib" not in line(plan(gpus=[RTX_3090]))
    assert "--moe-cache-mib" not in line(plan(gpus=[SMALL], inventory=installed("9222")))
    assert errors(plan(gpus=[SMALL], inventory=installed("9222"), pins={"expert_cache": "on"})) == [
        "pin-not-applicable"
    ]
    assert errors(plan(gpus=[SMALL], pins={"expert_cache": "on", "gpu_experts": 2})) == ["llama-bad-value"]


def test_a_cache_in_extra_args_stays_and_is_counted():
    planned = plan(gpus=[SMALL], extra_args=["--moe-cache-mib", "3000"])
    assert (planned.ok, line(planned).count("--moe-cache-mib")) == (True, 1)
    assert sizes(planned.memory.vram[0])["expert cache"] == 3000 * MIB


def test_a_lock_from_before_these_keys_keeps_its_command():
    whole = {"expert_cache": "off", "kv_tokens": 4 * 32768}
    before = plan(gpus=[SMALL], concurrency=4, pins=whole | {"kv_cache": "q8_0"})
    keys = dict.fromkeys(("expert_cache", "kv_tokens", "draft"))
    lock = replace(before.lock, placement=replace(before.placement, **keys))
    assert line(plan(gpus=[SMALL], concurrency=4, inventory=Inventory(lock=lock))) == line(before)


def test_the_cpu_shares_the_misses_only_behind_a_slow_link():
    fast, slow = ({**SMALL, "pcie_generation": generation} for generation in (5, 3))
    assert "--moe-cache-cpu-share" not in line(plan(gpus=[fast]))
    assert 0.5 <= float(option(plan(gpus=[slow], pins={"expert_cache": "on"}), "--moe-cache-cpu-share")) < 1


def test_requests_share_a_pool_in_a_build_that_can_limit_each():
    shared = plan(context=65536, concurrency=10)
    assert f"--ctx-size {65536 + 9 * 16384} --kv-unified --kv-unified-per-slot 65536" in line(shared)
    apart = plan(context=65536, concurrency=10, inventory=installed("9222"))
    assert (option(apart, "--ctx-size"), "--kv-unified" in line(apart)) == ("655360", False)
    assert sizes(shared.memory.ram)["KV cache"] / sizes(apart.memory.ram)["KV cache"] == 0.325


def test_ngrams_are_drafted_only_when_asked_for():
    assert "--spec-type" not in line(plan())
    assert "ngram-simple --spec-ngram-simple-size-m 16" in line(
        plan(pins={"draft": "ngram", "draft_tokens": 16})
    )
    assert errors(plan(pins={"draft": "mtp"})) == ["llama-bad-value"]


def test_a_files_mtp_layer_is_used_and_counted(tmp_path):
    layer = {"blk.40.nextn.enorm.weight": (HIDDEN,)}
    file = write_gguf(
        tmp_path / "m.gguf", "glm4moe", layers=41, keys={"nextn_predict_layers": 1}, tensors=layer
    )
    planned = plan_file(file, [RTX_3090], backend="llama.cpp")
    assert "--spec-type draft-mtp --spec-draft-n-max 2" in line(planned)
    assert sizes(planned.memory.vram[0])["MTP layer"] > planned.inputs.model.gguf[0].contents.expert_bytes[0]
    assert "--spec-type" not in line(replan(planned, {"placement.draft": "off"}))


def test_an_mtp_file_beside_the_model_is_used_and_counted(tmp_path):
    file = write_gguf(tmp_path / "m-Q4_K_M.gguf", "glm4moe", layers=40)
    assert "--spec-type" not in line(plan_file(file, [RTX_3090], backend="llama.cpp"))
    (beside := tmp_path / "mtp-m-Q4_0.gguf").write_bytes(bytes(MIB))
    planned = plan_file(file, [RTX_3090], backend="llama.cpp")
    assert f"draft-mtp --spec-draft-n-max 2 --model-draft {beside}" in line(planned)
    assert sizes(planned.memory.vram[0])["MTP layer"] > MIB
    assert "--model-draft" not in line(replan(planned, {"placement.draft": "off"}))


def test_vision_takes_llama_cpp_and_fetches_the_projector(tmp_path, monkeypatch):
    folder = write_gguf(tmp_path / "repo/m-Q4_K_M.gguf").parent
    assert errors(plan_file(folder, vision=True, backend="llama.cpp")) == ["llama-no-projector"]
    for kind in ("F32", "F16", "BF16"):
        (folder / f"mmproj-{kind}.gguf").write_bytes(kind.encode())
    assert option(plan_file(folder, vision=True), "--mmproj") == str(folder / "mmproj-F16.gguf")
    assert "vision-unsupported" in errors(plan_file(folder, vision=True, backend="bundled"))
    assert "--mmproj" not in line(plan_file(folder, backend="llama.cpp"))
    with mock_hub(monkeypatch, tmp_path) as hub:
        hub.add("me/m-GGUF", folder)
        planned = plan_file("me/m-GGUF:Q4_K_M", vision=True)
        planned.candidate.backend.prepare_weights(planned.inputs, planned.placement, Progress())
    fetched = planned.inputs.model.source.folder
    assert option(planned, "--mmproj") == str(fetched / "mmproj-F16.gguf")
    assert [file.read_bytes() for file in fetched.glob("mmproj*")] == [b"F16"]


@pytest.mark.parametrize("name", ["UD-Q4_K_XL", "UD-IQ3_XXS", "IQ4_KSS", "IQ3_K_R4", "Q4_K_R4", "iq2_kl"])
def test_published_types_are_planned_for_a_machine_that_may_hold_them(name):
    planned = plan(pins={"method": name})
    assert (planned.ok, "llama-needs-gguf" in ids(planned, "warning")) == (True, True)
    here = plan(pins={"method": name}, is_local=True)
    assert (errors(here), f"-GGUF:{name.upper()}" in here.findings[0].fix) == (["llama-needs-gguf"], True)


def test_a_vulkan_device_is_known_by_its_vendor_and_size():
    listed = (
        Device("Vulkan0", "AMD Radeon Graphics (RADV RAPHAEL)", 32000),
        Device("Vulkan1", "Intel(R) Arc(tm) Pro B60", 24000),
        Device("Vulkan2", "AMD Radeon RX 7900 XTX (RADV NAVI31)", 24560),
    )
    assert option(plan(gpus=[RADEON], inventory=installed(devices=listed)), "--device") == "Vulkan2"


def test_the_build_suits_the_gpus_and_the_tools_that_are_there(tmp_path, monkeypatch):
    def add(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
        return local_api(Profile(model="a/b"), tmp_path)

    for variable, folder in (("PATH", "bin"), ("VULKAN_SDK", "sdk"), ("ROCM_PATH", "rocm")):
        monkeypatch.setenv(variable, str(tmp_path / folder))
    write_card(tmp_path, "0000:03:00.0", "0x1002", "0x744c", vram_gib=24)
    assert add("bin/glslc") == add("sdk/include/vulkan/vulkan_core.h", "old") == "cpu"
    assert add("sdk/include/vulkan/vulkan_core.h", "VK_EXT_layer_settings") == "vulkan"
    assert (add("rocm/llvm/bin/clang"), add("rocm/lib/cmake/hipblas/config")) == ("vulkan", "rocm")
    assert (add("dev/dxg"), add("usr/lib/wsl/lib/libcuda.so.1")) == ("rocm", "cuda")
    assert local_api(Profile(model="a/b", resources={"gpus": []}), tmp_path) == "cpu"


def test_few_cores_decode_a_codebook_slower_than_a_larger_plain_type():
    speeds = [plan(pins={"method": name, "threads": 1}).speed.decode_tok_s for name in ("IQ3_S", "Q4_K_M")]
    assert speeds[0] / speeds[1] == pytest.approx(14.7 / 39.8, rel=0.2)
