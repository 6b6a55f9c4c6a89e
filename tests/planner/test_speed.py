"""The speed model follows the physics that it claims."""

import pytest

from ktctl.planner.rates import memory_gb_s
from tests.support.machines import AMX, AVX2, AVX512, H100, RTX_4090, make_machine
from tests.support.plans import QWEN_30B, plan_of

METHODS = {"bundled": "int8", "ktransformers": "AMXINT8", "llama.cpp": "Q8_0"}


def speed(backend="bundled", gb_s=100, isa=AVX512, gpu=RTX_4090, **pins):
    machine = make_machine(
        cores=32, isa=isa, gpus=[gpu] if gpu else [], memory={"total_gib": 128, "measured_gb_s": gb_s}
    )
    off_gpu = {"gpu_experts": 0, "gpu_expert_layers": 0, "gpu_prefill_threshold": 0}
    return plan_of(
        QWEN_30B, machine, backend=backend, placement={"method": METHODS[backend], **off_gpu, **pins}
    ).speed


@pytest.mark.parametrize("backend", METHODS)
def test_decode_is_bound_by_bandwidth_and_by_threads(backend):
    expert_bytes = 48 * 8 * 3 * 2048 * 768
    assert 0.4 < speed(backend, gb_s=20).decode_tok_s * expert_bytes / 20e9 < 1
    assert speed(backend, gb_s=200).decode_tok_s > 1.2 * speed(backend, gb_s=100).decode_tok_s
    assert speed(backend, threads=4).decode_tok_s > 1.5 * speed(backend, threads=2).decode_tok_s


def test_threads_beyond_the_cpus_slow_it_down():
    assert speed(threads=128).decode_tok_s < 0.8 * speed(threads=64).decode_tok_s


def test_fewer_bytes_on_the_cpu_decode_faster():
    assert speed(method="int4").decode_tok_s > 1.2 * speed().decode_tok_s
    assert speed(gpu_experts=64).decode_tok_s > 1.2 * speed().decode_tok_s
    assert speed("llama.cpp", gpu_expert_layers=24).decode_tok_s > 1.2 * speed("llama.cpp").decode_tok_s
    assert speed().decode_tok_s > speed(gpu=None).decode_tok_s


def test_prefill_follows_the_instruction_set():
    rates = [speed(isa=isa).prefill_tok_s for isa in (["sse4_2"], AVX2, AVX512, AMX)]
    assert rates == sorted(set(rates))


def test_streamed_prefill_is_bound_by_the_link():
    def streamed(generation):
        return speed(
            gpu={**RTX_4090, "pcie_generation": generation}, chunk_size=2048, gpu_prefill_threshold=512
        )

    assert 0.5 < streamed(3).prefill_tok_s / 2048 * 29e9 / 15.76e9 < 1
    assert streamed(4).prefill_tok_s > 1.6 * streamed(3).prefill_tok_s


def test_attention_makes_a_full_context_slower_than_a_short_prompt():
    predicted = speed(gpu=None)
    assert predicted.first_token_s > 1.5 * 32768 / predicted.prefill_tok_s


@pytest.mark.parametrize(
    ("description", "low", "high"),
    [
        ({"cores": 2, "ram_gib": 8}, 15, 35),
        ({"cores": 16, "isa": AVX512, "ram_gib": 64}, 50, 80),
        ({"cores": 64, "sockets": 2, "isa": AMX, "ram_gib": 1024}, 350, 550),
    ],
)
def test_bandwidth_is_estimated_by_the_kind_of_machine(description, low, high):
    assert low < memory_gb_s(make_machine(**description)) < high


def test_gpus_that_share_layers_pay_for_exchanging_activations():
    def prefill(gpus):
        machine = make_machine(gpus=[{**RTX_4090, "memory_gib": 96}] * gpus)
        pins = {"tensor_parallel": gpus, "gpu_experts": 128}
        return plan_of(QWEN_30B, machine, backend="ktransformers", placement=pins).speed.prefill_tok_s

    assert prefill(4) < 2 * prefill(1)


@pytest.mark.parametrize(
    ("gpu_gb_s", "ram_gb_s", "gpu_experts", "decode", "prefill"),
    [
        (4814, 117, 0, 70.2, 22_000),
        (3352, 131, 0, 53.9, 21_300),
        (3352, 131, 37, 71.4, 21_400),
        (3352, 131, 128, 126.9, 22_200),
    ],
)
def test_the_hybrid_figures_of_the_manual_are_predicted_within_a_fifth(
    gpu_gb_s, ram_gb_s, gpu_experts, decode, prefill
):
    gpu = {**H100, "bandwidth_gb_s": gpu_gb_s}
    machine = make_machine(isa=AMX, gpus=[gpu], memory={"total_gib": 128, "measured_gb_s": ram_gb_s})
    pins = {"method": "int4", "gpu_experts": gpu_experts, "chunk_size": 8192, "threads": 14}
    plan = plan_of(QWEN_30B, machine, backend="bundled", placement=pins)
    assert plan.speed.decode_tok_s == pytest.approx(decode, rel=0.2)
    assert 8192 / plan.timing.prefill_seconds(8192) == pytest.approx(prefill, rel=0.2)


def test_zen_5_prefills_faster_with_the_bundled_kernels_only():
    zen_5 = [*AVX512, "avx512_vp2intersect"]
    assert speed(isa=zen_5, threads=2).prefill_tok_s > 1.5 * speed(threads=2).prefill_tok_s
    assert speed("llama.cpp", isa=zen_5) == speed("llama.cpp")
