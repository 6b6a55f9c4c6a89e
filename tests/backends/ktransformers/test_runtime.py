import pytest

from ktctl.backends.ktransformers import race
from ktctl.backends.ktransformers.runtime import find_environment, inspect_environment
from ktctl.profile import Profile
from tests.support.fake_sglang import write_environment
from tests.support.outside import ktransformers_wheels, site_packages

LOADER = """
class Context:
    def _prepare_weight_fp8(self):
        for index in experts:
            {before}
            if do_write:
                {inside}
                submit_write_expert(index + 1)
            dist.barrier()
"""
WAIT = "events[index - 1].synchronize()"


def ids(environment):
    return [finding.id for finding in environment.findings if finding.id != "kt-needs-nvcc"]


def test_the_real_wheels_are_read_without_importing_them():
    environment = inspect_environment(ktransformers_wheels())
    assert environment.version == "0.7.2"
    assert environment.racing_loaders == dict.fromkeys(("int4", "fp8", "fp8_channel", "bf16"), True)
    assert environment.fp8_fallback
    assert "--kt-numa-nodes" in environment.flags
    assert ids(environment) == ["kt-payload-missing"]
    assert "ktransformers_sgl_kernel_payload" in environment.findings[0].message
    assert "sglang_kt_sgl_kernel_payload" not in environment.findings[0].message
    assert not list(site_packages(ktransformers_wheels()).glob("sglang/**/*.pyc"))


@pytest.mark.parametrize(
    ("before", "inside", "verdict"),
    [
        ("pass", WAIT, {"fp8": True}),
        (WAIT, "pass", {"fp8": True}),
        (f"{WAIT}; dist.barrier()", "pass", {"fp8": False}),
        ("pass", "pass", {}),
        ("(", "pass", {}),
    ],
)
def test_a_loader_is_safe_only_if_all_ranks_wait_and_then_meet(before, inside, verdict):
    assert race.racing_loaders(LOADER.format(before=before, inside=inside)) == verdict


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"fork": False}, ["kt-upstream-sglang"]),
        ({"packages": {"sglang-kt": "0.6.4"}}, ["kt-versions-differ"]),
        ({"packages": {"transformers": "5.0", "transformers-kt": "5.6"}}, ["kt-foreign-transformers"]),
    ],
)
def test_what_is_wrong_with_an_environment(tmp_path, changes, expected):
    assert ids(inspect_environment(write_environment(tmp_path, **changes))) == expected


@pytest.mark.parametrize("inside", ["", "bin", "bin/python"])
def test_the_path_may_name_the_folder_or_the_interpreter(tmp_path, inside):
    assert inspect_environment(write_environment(tmp_path) / inside).version == "0.7.2"


def test_a_folder_that_is_no_environment(tmp_path):
    assert ids(inspect_environment(tmp_path)) == ["kt-not-installed"]


def test_a_pinned_version_must_be_the_adopted_one(tmp_path):
    runtime = {"path": str(write_environment(tmp_path)), "version": "0.7.0"}
    assert ids(find_environment(Profile(model="a/b", runtime=runtime))) == ["kt-not-installed"]
