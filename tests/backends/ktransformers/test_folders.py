import numpy as np
import pytest
from safetensors.numpy import save_file

from ktctl.model.describe import describe_model
from ktctl.planner import make_plan
from ktctl.planner.inventory import take_inventory
from ktctl.profile import Profile
from tests.support.checkpoints import write_checkpoint
from tests.support.ggufs import write_gguf
from tests.support.machines import AMX, RTX_4090, make_machine
from tests.support.plans import errors

SIDE = 256


def tensors(bits=8, pools=2, layers=2, experts=4):
    for layer, expert, pool in np.ndindex(layers, experts, pools):
        for matrix, rows in {"gate": SIDE // pools, "up": SIDE // pools, "down": SIDE}.items():
            yield layer, matrix, expert, pool, "weight", np.zeros(SIDE * SIDE // pools * bits // 8, np.int8)
            yield layer, matrix, expert, pool, "scale", np.zeros(rows, np.float32)


def write_merged(folder, **shape):
    folder.mkdir()
    named = {"blk.{}.ffn_{}_exps.{}.numa.{}.{}".format(*key): array for *key, array in tensors(**shape)}
    save_file(named, folder / "model-00001-of-00001.safetensors")


@pytest.fixture
def plan(tmp_path):
    model = write_checkpoint(tmp_path / "model", hidden_size=SIDE, moe_intermediate_size=SIDE)

    def plan_with(path=tmp_path / "weights", **pins):
        profile = Profile(
            model=str(model), backend="ktransformers", weights={"path": str(path)}, placement=pins
        )
        facts = describe_model(str(model))
        machine = make_machine(sockets=2, isa=AMX, gpus=[RTX_4090])
        return make_plan(profile, machine, facts, take_inventory(profile, facts, local=False))

    return plan_with


@pytest.mark.parametrize(("bits", "pools"), [(8, 2), (4, 1)])
def test_method_and_pools_are_read_off_the_tensors(tmp_path, plan, bits, pools):
    write_merged(tmp_path / "weights", bits=bits, pools=pools)
    adopted = plan()
    assert adopted.ok
    assert (adopted.placement.method, adopted.placement.threadpools) == (f"AMXINT{bits}", pools)
    assert str(tmp_path / "weights") in adopted.launch.command
    assert adopted.launch.conversion is None


def test_unmerged_files_are_read_too(tmp_path, plan):
    for layer, matrix, expert, pool, kind, array in tensors(bits=4):
        folder = tmp_path / f"weights/_layer_{layer}/_numa_{pool}"
        folder.mkdir(parents=True, exist_ok=True)
        array.tofile(
            folder / f"INT4_{matrix}_{expert}_{array.nbytes}Byte_{kind.replace('weight', 'quant')}_.kt"
        )
    assert (plan().ok, plan().placement.method) == (True, "AMXINT4")


@pytest.mark.parametrize(
    ("shape", "pins", "kind"),
    [
        ({}, {"threadpools": 1}, "weights-mismatch"),
        ({}, {"method": "AMXINT4"}, "weights-mismatch"),
        ({}, {"method": "BF16"}, "weights-mismatch"),
        ({"experts": 5}, {}, "weights-mismatch"),
        ({"bits": 16}, {}, "weights-mismatch"),
        ({"layers": 1}, {}, "weights-corrupt"),
    ],
)
def test_weights_that_would_give_garbage_are_refused(tmp_path, plan, shape, pins, kind):
    write_merged(tmp_path / "weights", **shape)
    refused = plan(**pins)
    assert (refused.ok, refused.findings[0].kind) == (False, kind)


def test_a_truncated_shard_is_refused(tmp_path, plan):
    write_merged(tmp_path / "weights")
    [shard] = (tmp_path / "weights").iterdir()
    shard.write_bytes(shard.read_bytes()[:-1])
    assert plan().findings[0].kind == "weights-corrupt"


def test_a_gguf_runs_as_llamafile(tmp_path, plan):
    file = write_gguf(tmp_path / "weights/model-Q4_K_M.gguf")
    command = plan().launch.command
    assert plan().ok
    assert command[command.index("--kt-weight-path") :][:4] == [
        "--kt-weight-path",
        str(file),
        "--kt-method",
        "LLAMAFILE",
    ]
    assert errors(plan(method="AMXINT8")) == ["kt-weights-mismatch"]
    assert errors(plan(threadpools=2)) == ["kt-slice-alignment"]


def test_the_checkpoint_itself_serves_a_native_method_only(tmp_path, plan):
    assert plan(tmp_path / "model").placement.method == "BF16"
    assert plan(tmp_path / "model").ok
    assert errors(plan(tmp_path / "model", method="AMXINT8")) == ["kt-weights-mismatch"]
