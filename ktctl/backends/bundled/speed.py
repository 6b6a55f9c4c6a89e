"""The bundled backend's speed constants, from the benchmarks in docs/performance.md."""

from dataclasses import replace

from ktctl.backends.speed import FITTED, SpeedConstants

NATIVE = SpeedConstants(
    memory_share=0.95,
    core_gb_s=10,
    cpu_layer_us=50,
    gpu_layer_us=0,
    int8_gflops=160,
    float_gflops=70,
    amx_int8_gflops=550,
    amx_float_gflops=300,
    amd_bf16_gain=1.5,
    wide_vector_gain=2,
    link_share=0.75,
    cache_layer_us=14,
    balances_misses=True,
    # Not measured, so it is KTransformers' own figure: their pools work alike.
    further_socket_share=FITTED["ktransformers"].further_socket_share,
    decode_spread=1.25,
    prefill_spread=1.5,
)
TORCH_CPU = replace(NATIVE, cpu_layer_us=1000)
FUSED = replace(
    NATIVE,
    gpu_layer_us=22,
    prefill_layer_us=250,
    prefetch_share=0.4,
    gpu_tflops_limit=310,
    streams_throughout=True,
    gpu_token_us=3,
    adapts_drafts=True,
)
TORCH_GPU = replace(NATIVE, gpu_layer_us=130, prefill_layer_us=3000, prefetch_share=0.4)
TORCH_GPU_EAGER = replace(TORCH_GPU, gpu_layer_us=2000, prefill_layer_us=1000, prefetch_share=0)

_UNBOUND_SHARE = 0.6  # not measured: of the bandwidth, when reads cross NUMA nodes at random


def unbound(constants: SpeedConstants) -> SpeedConstants:
    return replace(constants, memory_share=constants.memory_share * _UNBOUND_SHARE)
