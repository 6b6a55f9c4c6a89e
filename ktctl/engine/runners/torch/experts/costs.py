"""What a miss costs on this machine, by either way."""

import itertools
import math
import time
from statistics import median
from typing import NamedTuple

import numpy as np

from ktctl.engine.runners.torch.experts.offload import CpuOffload

# A layer on an H100 with every expert at hand, and what it takes more when the CPU may have a part.
_LAYER_US, _SPLIT_US = 40, 8
_WORTH_OTHER_BITS = 1.05
_EXPERTS, _TOKENS, _REPEATS = 4, 8, 9
_LEAST_US = 0.01


class Costs(NamedTuple):
    """In microseconds, as in kernels/cuda/expert_cache.cu."""

    copy: float
    cpu_start: float
    cpu_read: float
    cpu_token: float

    def repay_the_cpu(self, top_k: int, miss_rate: float) -> bool:
        """Whether a token is enough faster for it. The CPU rounds differently, which shows in the logits."""
        copied = split = 0.0
        for count in range(1, top_k + 1):
            chance = math.comb(top_k, count) * miss_rate**count * (1 - miss_rate) ** (top_k - count)
            on_cpu = [
                0,
                *(self.cpu_start + n * (self.cpu_read + self.cpu_token) for n in range(1, count + 1)),
            ]
            copied += chance * count * self.copy
            split += chance * min(max(cpu, (count - n) * self.copy) for n, cpu in enumerate(on_cpu))
        return _LAYER_US + copied > _WORTH_OTHER_BITS * (_LAYER_US + _SPLIT_US + split)


def measure_costs(copy_us: float, offload: CpuOffload, in_ram: int, hidden_size: int) -> Costs:
    """`in_ram` is each layer's experts."""
    turns = itertools.count()

    def cpu_us(tokens: int, experts: int) -> float:
        inputs, weights = np.ones((tokens, hidden_size), np.float32), np.ones((tokens, experts), np.float32)
        sweep, layer = divmod(next(turns), len(offload.layers))  # so that no expert is in the CPU's caches
        ids = np.tile((_EXPERTS * sweep + np.arange(experts, dtype=np.int32)) % in_ram, (tokens, 1))
        before = time.perf_counter()
        offload.layers[layer].forward(inputs, ids, weights)
        return 1e6 * (time.perf_counter() - before)

    def medians() -> list[float]:
        sizes = (1, 1), (1, _EXPERTS), (_TOKENS, _EXPERTS)
        return [median(cpu_us(*size) for _ in range(_REPEATS)) for size in sizes]

    one, several, batch = offload.run(medians)
    each = max((several - one) / (_EXPERTS - 1), _LEAST_US)
    token = min(max((batch - several) / _EXPERTS / (_TOKENS - 1), _LEAST_US), each)
    # The handover is not counted: the GPU computes its hits meanwhile, and an urgent copy holds those up.
    return Costs(copy_us, max(one - each, 0), each - token, token)
