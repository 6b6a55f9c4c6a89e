"""How much of the hardware's speed a backend gets. docs/planner.md has the formulas."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SpeedConstants:
    memory_share: float  # of the RAM's sustained bandwidth
    core_gb_s: float  # weights that one Xeon core can read and multiply by a single token
    cpu_layer_us: float  # barriers and synchronization, for each layer with work on the CPU
    gpu_layer_us: float  # small kernels, for each layer on a GPU
    int8_gflops: float  # one such core on a long prompt, multiplying in int8
    float_gflops: float  # the same in floating point
    link_share: float  # of the PCIe rate, when experts stream to a GPU
    prefill_layer_us: float = 0  # on top of `gpu_layer_us`, where prefill launches its kernels one by one
    prefetch_share: float = 0  # of a token's GPU time, in which the CPU already reads the right experts
    gpu_tflops_limit: float = math.inf  # an H200 has more bandwidth than an H100, but no more arithmetic
    linear_layer_us: float = 0  # on top of `gpu_layer_us`, for a layer of linear attention
    other_gpu_slowdown: float = 1  # on a layer's fixed cost and on arithmetic, for AMD's and Intel's
    # Quantized kernels on a card of 1 TB/s. They gain with the root of the bandwidth.
    gpu_quantized_tflops: float = math.inf
    streams_throughout: bool = False  # experts are copied during attention too, not only during their layer
    amx_int8_gflops: float = 0
    amx_float_gflops: float = 0
    amd_bf16_gain: float = 1  # on `float_gflops`, for kernels built on the AVX-512 BF16 dot product
    wide_vector_gain: float = 1  # on all arithmetic, for kernels that keep Zen 5's wider units busy
    gpu_token_us: float = 0  # on top of `gpu_layer_us`, for each further token that is decoded beside one
    cache_layer_us: float = 10  # deciding on an expert cache's misses
    balances_misses: bool = False  # it divides them so that the copies and the CPU end together
    adapts_drafts: bool = False  # it guesses as many tokens as pay, and only for a lone request
    cache_cpu_share: float = 0  # of an expert cache's misses, what the CPU computes in place
    further_socket_share: float = 1  # what each socket after the first adds to the bandwidth
    decode_spread: float = 1.65  # a range runs from the prediction over this to the prediction times this
    prefill_spread: float = 1.8


# From scripts/fit_speed.py, to two digits; `amd_bf16_gain` is rounded down from 3.5.
FITTED = {
    "ktransformers": SpeedConstants(
        memory_share=0.73,
        core_gb_s=4.6,
        cpu_layer_us=81,
        gpu_layer_us=100,
        int8_gflops=91,
        float_gflops=21,
        link_share=0.48,
        amd_bf16_gain=3,
        amx_int8_gflops=400,
        amx_float_gflops=240,
        further_socket_share=0.22,
    ),
    "llama.cpp": SpeedConstants(
        memory_share=0.74,
        core_gb_s=5.4,
        cpu_layer_us=67,
        gpu_layer_us=59,
        linear_layer_us=41,
        int8_gflops=50,
        float_gflops=35,
        link_share=0.45,
        gpu_quantized_tflops=42,
        other_gpu_slowdown=1.9,
        further_socket_share=0.39,
    ),
}
