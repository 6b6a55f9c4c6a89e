"""The speed model obeys the physics that it claims, whatever its constants.

Most tests change one rate and compare the change in time with the bytes or operations behind it, so that the
other terms cancel. test_fit_speed.py compares the model with measurements.
"""

from itertools import pairwise

import pytest

from ktctl.planner.rates import memory_gb_s
from tests.support.machines import AMX, AVX2, AVX512, RTX_4090, make_machine
from tests.support.plans import QWEN_30B, plan_of

METHODS = {"bundled": "int8", "ktransformers": "AMXINT8", "llama.cpp": "Q8_0"}
LAYERS, HIDDEN, EXPERTS, EXPERTS_PER_TOKEN = 48, 2048, 128, 8
EXPERT_WEIGHTS = 3 * HIDDEN * 768
TOKEN_WEIGHTS = LAYERS * EXPERTS_PER_TOKEN * EXPERT_WEIGHTS
PCIE3_BYTES_S = 15.76e9  # 16 lanes; each generation doubles it
SLOW_GB_S, FAST_GB_S = 1, 5000  # so far from the cores' rate that only the slower of the two counts


def exactly(value):
    return pytest.approx(value, rel=1e-3)


def timing(backend="bundled", gb_s=100, isa=AVX512, gpus=(RTX_4090,), **pins):
    machine = make_machine(cores=32, isa=isa, gpus=gpus, memory={"total_gib": 128, "measured_gb_s": gb_s})
    off_gpu = {"gpu_experts": 0, "gpu_expert_layers": 0, "gpu_prefill_threshold": 0}
    placement = {"method": METHODS[backend], **off_gpu, **pins}
    return plan_of(QWEN_30B, machine, backend=backend, placement=placement).timing


def decode_s(*arguments, **settings):
    return timing(*arguments, **settings).decode_seconds()


def prefill_s(*arguments, **settings):
    return timing(*arguments, chunk_size=2048, **settings).prefill_seconds(2048)


def falls(values):
    return all(earlier > later for earlier, later in pairwise(values))


@pytest.mark.parametrize("backend", METHODS)
@pytest.mark.parametrize("gb_s", [1, 20, 100, 400])
def test_decode_never_reads_faster_than_the_ram(backend, gb_s):
    assert decode_s(backend, gb_s) > TOKEN_WEIGHTS / (gb_s * 1e9)


@pytest.mark.parametrize("backend", METHODS)
def test_on_slow_ram_a_token_costs_its_experts_bytes_over_the_bandwidth(backend):
    model = timing(backend, SLOW_GB_S)
    seconds = TOKEN_WEIGHTS * model.method.expert_bytes / (SLOW_GB_S * 1e9 * model.constants.memory_share)
    assert decode_s(backend, SLOW_GB_S / 2) - model.decode_seconds() == exactly(seconds)


@pytest.mark.parametrize("backend", METHODS)
def test_on_fast_ram_a_token_costs_its_experts_bytes_over_the_cores_rate(backend):
    model = timing(backend, FAST_GB_S, threads=2)
    seconds = TOKEN_WEIGHTS * model.method.expert_bytes / (2 * model.constants.core_gb_s * 1e9)
    assert decode_s(backend, FAST_GB_S, threads=1) - model.decode_seconds() == exactly(seconds)


@pytest.mark.parametrize("backend", METHODS)
def test_doubling_bandwidth_or_threads_helps_decode_but_less_than_twofold(backend):
    by_bandwidth = [decode_s(backend, gb_s) for gb_s in (25, 50, 100, 200, 400)]
    by_threads = [decode_s(backend, threads=threads) for threads in (1, 2, 4, 8, 16, 32)]
    for before, after in (*pairwise(by_bandwidth), *pairwise(by_threads)):
        assert before / 2 < after < before


def test_two_threads_on_each_cpu_read_at_half_the_rate():
    reading_s = decode_s(gb_s=SLOW_GB_S / 2, threads=64) - decode_s(gb_s=SLOW_GB_S, threads=64)
    assert decode_s(gb_s=SLOW_GB_S, threads=128) - decode_s(gb_s=SLOW_GB_S, threads=64) == exactly(reading_s)


@pytest.mark.parametrize(
    ("backend", "pins", "share"),
    [
        ("bundled", {"method": "int4"}, 1),
        ("bundled", {"gpu_experts": EXPERTS // 2, "expert_cache": "off"}, 1 / 2),
        ("llama.cpp", {"gpu_expert_layers": LAYERS // 4}, 3 / 4),
    ],
)
def test_the_cpu_reads_only_its_own_experts_in_their_own_size(backend, pins, share):
    model = timing(backend, SLOW_GB_S, **pins)
    size = share * TOKEN_WEIGHTS * model.method.expert_bytes
    seconds = size / (SLOW_GB_S * 1e9 * model.constants.memory_share)
    assert decode_s(backend, SLOW_GB_S / 2, **pins) - model.decode_seconds() == exactly(seconds)
    assert decode_s(backend, **pins) < decode_s(backend)


def test_a_gpu_speeds_up_decode():
    assert decode_s() < decode_s(gpus=[])


def test_prefill_follows_the_instruction_set():
    assert falls(prefill_s(isa=isa) for isa in (["sse4_2"], AVX2, AVX512, AMX))


def test_zen_5_multiplies_as_twice_the_cores_with_the_bundled_kernels_only():
    zen_5 = [*AVX512, "avx512_vp2intersect"]
    assert prefill_s(gb_s=SLOW_GB_S, isa=zen_5, threads=2) == exactly(prefill_s(gb_s=SLOW_GB_S, threads=4))
    assert timing("llama.cpp", isa=zen_5).speed() == timing("llama.cpp").speed()


def test_streamed_prefill_costs_every_experts_bytes_over_the_link():
    def streamed(generation):
        gpu = {**RTX_4090, "pcie_generation": generation}
        return timing(gpus=[gpu], chunk_size=2048, gpu_prefill_threshold=512)

    model = streamed(3)
    size = LAYERS * EXPERTS * EXPERT_WEIGHTS * model.method.expert_bytes
    assert model.prefill_seconds(2048) > size / PCIE3_BYTES_S
    saved = model.prefill_seconds(2048) - streamed(4).prefill_seconds(2048)
    assert saved == exactly(size / (PCIE3_BYTES_S * model.constants.link_share) / 2)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_tensor_parallelism_costs_two_all_reduces_a_layer(count):
    def seconds(generation):
        gpus = [{**RTX_4090, "memory_gib": 96, "pcie_generation": generation}] * count
        return prefill_s("ktransformers", gpus=gpus, tensor_parallel=count, gpu_experts=EXPERTS)

    activations = 2048 * HIDDEN * 2
    ring_bytes = LAYERS * 2 * activations * 2 * (count - 1) / count
    through_the_host = PCIE3_BYTES_S / 2
    assert seconds(3) - seconds(4) == exactly(ring_bytes / through_the_host / 2)


def test_attention_makes_each_chunk_slower_than_the_last_by_the_same_time():
    model = timing(gpus=[], chunk_size=2048)
    totals = [model.prefill_seconds(chunks * 2048) for chunks in range(5)]
    chunks = [after - before for before, after in pairwise(totals)]
    growth = [after - before for before, after in pairwise(chunks)]
    assert growth[0] > 0
    assert growth == exactly([growth[0]] * 3)
    assert model.speed().first_token_s == model.prefill_seconds(32768)


@pytest.mark.parametrize(
    ("description", "gb_s"),
    [
        ({"memory": {"total_gib": 64, "peak_gb_s": 200, "measured_gb_s": 90}}, 90),
        ({"memory": {"total_gib": 64, "peak_gb_s": 200}}, 0.75 * 200),
        ({"cores": 2, "ram_gib": 8}, 2 * 15),
        ({"cores": 16, "isa": AVX512, "ram_gib": 64}, 0.75 * 85),
        ({"cores": 64, "sockets": 2, "isa": AMX, "ram_gib": 1024}, 0.75 * 16 * 8 * 4.8),
    ],
    ids=["measured", "rated", "what two cores can read", "two channels of DDR5", "16 channels of DDR5-4800"],
)
def test_bandwidth_is_measured_or_rated_or_estimated_by_the_kind_of_machine(description, gb_s):
    assert memory_gb_s(make_machine(**description)) == exactly(gb_s)
