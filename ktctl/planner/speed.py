"""Time from bytes moved, arithmetic done and a fixed cost for each layer."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ktctl.backends.choices import Method, usual_tokens
from ktctl.backends.speed import SpeedConstants
from ktctl.engine.spec import miss_rate
from ktctl.model import Attention, ModelFacts
from ktctl.planner.rates import GIGA, CpuRates, GpuRates
from ktctl.profile.placement import Placement

PREFILL_TOKENS = 2048  # the prompt that a plan's prefill speed is for
DECODE_DEPTH = 256  # tokens in the cache at a plan's decode speed

_MICRO, _TERA = 1e-6, 1e12
_GPU_FLOPS_PER_BYTE = 100  # what a GPU sustains in 16 bits, for each byte a second of its bandwidth
_ALL_REDUCE_US = 40  # for each layer that GPUs share
_SHARED_HOST_EXPONENT = 0.55  # N GPUs stream from one RAM at N to this power times the rate of one
_KNEE = 3  # how sharply the slower of cores and memory takes over
_CACHED_BATCH = 32  # larger batches leave an expert cache as it is
_HANDOVER_BYTES = 8  # a float32 to the CPU, and one back
# Published figures: how often an MTP draft is accepted, by position, and the new experts that each brings.
_FIRST_ACCEPTED, _NEXT_ACCEPTED, _NEW_EXPERTS = 0.7, 0.66, 0.6
_DRAFT_LAYERS = 10  # a draft is one layer and the head, but a launch and a sampling of its own


@dataclass(frozen=True)
class Speed:
    """For one request, but for the last two."""

    decode_tok_s: float
    decode_range: tuple[float, float]
    prefill_tok_s: float
    prefill_range: tuple[float, float]
    prefill_tokens: int  # the prompt that `prefill_tok_s` is for
    first_token_s: float  # the wait after a prompt that fills the context
    concurrency: int
    decode_each_tok_s: float  # while that many write at once, each after a typical prompt


class Batch(NamedTuple):
    """What one forward pass takes."""

    tokens: int
    depth: int  # the tokens before each, on average
    requests: int
    routings: float  # as many tokens, routed at random, would touch as many experts
    is_prompt: bool = False


@dataclass(frozen=True)
class Shape:
    """The sums over a model's layers that speed depends on."""

    model: ModelFacts
    moe_layers: int
    windows: Counter[int | None]  # how many layers attend over each window
    kv_bytes: float  # for one token in one such layer

    @classmethod
    def of(cls, model: ModelFacts) -> "Shape":
        windows = Counter(layer.window for layer in model.layers if layer.attention is not Attention.LINEAR)
        return cls(model, len(model.moe_layers), windows, model.kv_bytes_per_token / max(1, windows.total()))

    def attended(self, depth: int) -> int:
        """The cache entries that a token at this depth reads, over all layers."""
        return sum(layers * min(depth, window or depth) for window, layers in self.windows.items())

    def attention_flops(self, depth: int) -> float:
        model = self.model
        return 2 * model.num_heads * (model.head_dim + model.value_head_dim) * self.attended(depth)


@dataclass(frozen=True)
class Timing:
    """One placement on its hardware."""

    shape: Shape
    placement: Placement
    method: Method
    dense_bytes: float
    cpu: CpuRates
    gpu: GpuRates | None
    constants: SpeedConstants
    requests: int = 1

    def speed(self) -> Speed:
        tokens = min(PREFILL_TOKENS, self.placement.context)
        decode, prefill = 1 / self.decode_seconds(), tokens / self.prefill_seconds(tokens)
        return Speed(
            decode_tok_s=decode,
            decode_range=_around(decode, self.constants.decode_spread),
            prefill_tok_s=prefill,
            prefill_range=_around(prefill, self.constants.prefill_spread),
            prefill_tokens=tokens,
            first_token_s=self.prefill_seconds(self.placement.context),
            concurrency=self.requests,
            decode_each_tok_s=1 / self.decode_seconds(self.typical_depth, self.requests),
        )

    @property
    def typical_depth(self) -> int:
        return min(usual_tokens(self.placement.context), self.placement.context)

    def decode_seconds(self, depth: int = DECODE_DEPTH, requests: int = 1) -> float:
        """For one token of each request, with `depth` tokens before it. N-gram drafts depend on the text."""
        most = (self.placement.draft_tokens or 0) if self.placement.draft == "mtp" else 0
        counts = range(1 + most * (requests == 1)) if self.constants.adapts_drafts else [most]
        return min(self._drafting_seconds(depth, requests, drafts) for drafts in counts)

    def hit_rate(self, requests: int = 1) -> float:
        """Of the expert cache. The experts that stay in it for good are taken to be hit by chance."""
        experts, resident = self.shape.model.num_experts, self.placement.resident_experts or 0
        if self.placement.gpu_experts >= experts:
            return 1
        cached = max(0, self.placement.gpu_experts - resident) / (experts - resident)
        return 1 - (1 - resident / experts) * miss_rate(cached, requests)

    def _drafting_seconds(self, depth: int, requests: int, drafts: int) -> float:
        tokens = requests * (1 + drafts)
        step = self._pass_seconds(Batch(tokens, depth, requests, requests * (1 + _NEW_EXPERTS * drafts)))
        accepted = sum(_FIRST_ACCEPTED * _NEXT_ACCEPTED**position for position in range(drafts))
        return (step + drafts * self._draft_seconds) / (1 + accepted) if drafts else step

    def prefill_seconds(self, tokens: int) -> float:
        def one_pass(count: int, depth: int) -> float:
            return self._pass_seconds(Batch(count, depth, 1, count, is_prompt=count > 1))

        chunk = self.placement.chunk_size
        chunks, rest = divmod(tokens, chunk)
        whole = chunks * one_pass(chunk, chunks * chunk // 2) if chunks else 0
        return whole + (one_pass(rest, tokens - rest // 2) if rest else 0)

    @property
    def _draft_seconds(self) -> float:
        head = self.shape.model.parameters.embeddings * self.method.dense_bytes
        if self.gpu is None:
            return self._cpu_seconds(head, 0, 1) + _DRAFT_LAYERS * self.constants.cpu_layer_us * _MICRO
        return self._gpu_seconds(head, 0) + _DRAFT_LAYERS * self.constants.gpu_layer_us * _MICRO

    def _pass_seconds(self, batch: Batch) -> float:
        shape, model, placement, tokens = self.shape, self.shape.model, self.placement, batch.tokens
        routed = model.experts_per_token / model.num_experts
        touched = model.parameters.routed_experts * (1 - (1 - routed) ** batch.routings)
        expert_flops = 2 * tokens * model.parameters.routed_experts * routed
        dense_bytes = self.dense_bytes + batch.requests * shape.kv_bytes * shape.attended(batch.depth)
        dense_flops = 2 * tokens * model.parameters.dense_layers
        attention_flops = tokens * shape.attention_flops(batch.depth)
        expert_bytes = touched * self.method.expert_bytes
        if self.gpu is None:
            seconds = self._cpu_seconds(expert_bytes + dense_bytes, 0, tokens)
            seconds += self._cpu_seconds(0, expert_flops + dense_flops, tokens)
            seconds += attention_flops / (self._vector_flops * self.constants.float_gflops)
            return seconds + model.num_layers * self.constants.cpu_layer_us * _MICRO

        def on_gpu(share: float) -> float:
            return self._gpu_seconds(share * touched * self.method.gpu_expert_bytes, share * expert_flops)

        whole_layers = min(1, placement.gpu_expert_layers / shape.moe_layers)
        in_each_layer = min(1, placement.gpu_experts / model.num_experts)
        on_cpu = (1 - whole_layers) * (1 - in_each_layer)
        layer_us = self.constants.gpu_layer_us + _ALL_REDUCE_US * (placement.tensor_parallel > 1)
        layer_us += self.constants.gpu_token_us * (tokens - 1) * (not batch.is_prompt)
        seconds = self._gpu_seconds(dense_bytes, dense_flops + attention_flops) + on_gpu(whole_layers)
        linear_us = (model.num_layers - shape.windows.total()) * self.constants.linear_layer_us
        seconds += (
            model.num_layers * layer_us + linear_us
        ) * _MICRO * self._slowdown + self._exchange_seconds(tokens)
        launches = model.num_layers * self.constants.prefill_layer_us * _MICRO * batch.is_prompt
        if placement.expert_cache == "on" and tokens <= _CACHED_BATCH:
            missed = 1 - self.hit_rate(batch.requests)
            return (
                seconds + on_gpu(1) + self._miss_seconds(missed * expert_bytes, missed * expert_flops, tokens)
            )
        if tokens > 1 and 0 < placement.gpu_prefill_threshold <= tokens:
            overlapped = seconds * self.constants.streams_throughout
            experts = launches + on_gpu(1 - whole_layers)
            return seconds + max(self._stream_seconds(on_cpu * expert_bytes) - overlapped, experts)
        if placement.expert_cache == "on" and self.constants.balances_misses:
            handover = self._stream_seconds(shape.moe_layers * tokens * model.hidden_size * _HANDOVER_BYTES)
            misses = self._miss_seconds(on_cpu * expert_bytes, on_cpu * expert_flops, tokens)
            return seconds + launches + on_gpu(1) + handover + misses
        if placement.expert_cache == "on":  # a large batch that is not streamed passes the cache by
            on_cpu, in_each_layer = 1, 0
        synchronizing = shape.moe_layers * (1 - whole_layers) * self.constants.cpu_layer_us * _MICRO
        cpu_seconds = self._cpu_seconds(on_cpu * expert_bytes, on_cpu * expert_flops, tokens)
        cpu_seconds += synchronizing * (on_cpu > 0)
        if tokens == 1:
            cpu_seconds -= self.constants.prefetch_share * min(seconds, cpu_seconds)
        return seconds + launches + max(cpu_seconds, on_gpu(in_each_layer))

    def _miss_seconds(self, size: float, flops: float, tokens: int) -> float:
        """The CPU computes its share of a cache's misses while the others are copied in."""
        constants, share = self.constants, self.constants.cache_cpu_share
        if constants.balances_misses:
            copying, computing = self._stream_seconds(size), self._cpu_seconds(size, flops, tokens)
            both = max(size and copying * computing / (copying + computing), size / self.cpu.memory_bytes_s)
            return both + self.shape.moe_layers * constants.cache_layer_us * _MICRO
        both = max(
            self._stream_seconds((1 - share) * size), self._cpu_seconds(share * size, share * flops, tokens)
        )
        return (
            both
            + self.shape.moe_layers * (constants.cpu_layer_us if share else constants.cache_layer_us) * _MICRO
        )

    def _cpu_seconds(self, size: float, flops: float, tokens: int) -> float:
        cpu, constants = self.cpu, self.constants
        sockets = (1 + (cpu.sockets - 1) * constants.further_socket_share) / cpu.sockets
        memory_rate = cpu.memory_bytes_s * sockets * constants.memory_share
        core_rate = cpu.reading_cores * constants.core_gb_s * GIGA / self.method.decoding_cost
        read_seconds: float = size * (memory_rate**-_KNEE + core_rate**-_KNEE) ** (1 / _KNEE)
        # `core_gb_s` already holds the first token's arithmetic.
        return read_seconds + flops * (tokens - 1) / tokens / self._matrix_flops

    @property
    def _vector_flops(self) -> float:
        gain = self.constants.wide_vector_gain if self.cpu.has_wide_vectors else 1
        return self.cpu.multiplying_cores * gain * GIGA

    @property
    def _matrix_flops(self) -> float:
        constants, in_int8 = self.constants, self.method.arithmetic == "int8"
        bf16_gain = constants.amd_bf16_gain if self.cpu.has_fast_bf16 else 1
        vector = constants.int8_gflops if in_int8 else constants.float_gflops * bf16_gain
        tiles = (
            constants.amx_int8_gflops
            if in_int8 and not self.method.float_tiles
            else constants.amx_float_gflops
        )
        return self._vector_flops * max(vector, tiles if self.cpu.has_amx and self.method.amx else 0)

    @property
    def _slowdown(self) -> float:
        return 1 if self.gpu is None or self.gpu.runs_cuda else self.constants.other_gpu_slowdown

    def _gpu_seconds(self, size: float, flops: float) -> float:
        assert self.gpu is not None
        rate = self.gpu.memory_bytes_s
        quantized = self.constants.gpu_quantized_tflops * math.sqrt(rate / _TERA)
        flops_s = min(rate * _GPU_FLOPS_PER_BYTE, min(self.constants.gpu_tflops_limit, quantized) * _TERA)
        return (
            size / self.gpu.memory_share / rate + flops / flops_s * self._slowdown
        ) / self.placement.tensor_parallel

    def _exchange_seconds(self, tokens: int) -> float:
        """Each layer all-reduces its 16-bit activations twice, and a ring moves them twice for that."""
        assert self.gpu is not None
        model, gpus = self.shape.model, self.placement.tensor_parallel
        size = 2 * model.num_layers * tokens * model.hidden_size * 2
        return size * 2 * (gpus - 1) / gpus / self.gpu.peer_bytes_s

    def _stream_seconds(self, size: float) -> float:
        assert self.gpu is not None
        links: float = self.placement.tensor_parallel**_SHARED_HOST_EXPONENT
        return size / min(self.gpu.link_bytes_s * links * self.constants.link_share, self.cpu.memory_bytes_s)


def _around(value: float, spread: float) -> tuple[float, float]:
    return value / spread, value * spread
