"""Replays routing traces through simple eviction policies and the expert cache's own, and prints hit rates.

    python kernels/bench/cache_policies.py TRACE.npy ...

A trace holds expert ids as [tokens, layers, top_k]. Its first tokens, 64 at most, only warm the cache.
"""

import math
import sys

import numpy as np
from numpy.typing import NDArray

# The half-life in tokens, and the weight, of each count of uses. 0 orders experts by age alone.
SIMPLE = {
    "LRU": {0.0: 1.0},
    **{f"half-life {tokens}": {tokens: 1.0} for tokens in (4.0, 16.0, 64.0)},
    "LFU": {math.inf: 1.0},
}
OURS = {2.0: 1.0, 32.0: 0.25}


def warm_up_tokens(trace: NDArray[np.int_]) -> int:
    return min(len(trace) // 4, 64)


def hit_rate(trace: NDArray[np.int_], slots: int, policy: dict[float, float]) -> float:
    (_, layers, top_k), experts, skipped = trace.shape, trace.max() + 1, warm_up_tokens(trace)
    decays = np.array([[0.5 ** (1 / tokens) if tokens else 0] for tokens in policy])
    uses, scores = np.zeros((len(policy), layers, experts)), np.zeros((layers + 1, experts))
    scores[-1] = -1  # where empty slots point
    owners, slot_of, hits = np.full(slots, -1), np.full(scores.size, -1), 0
    for token, layer in np.ndindex(trace.shape[:2]):
        chosen = trace[token, layer]
        uses[:, layer] *= decays
        uses[:, layer, chosen] += 1
        if 0 in policy:
            scores[layer, chosen] = token * layers + layer
        else:
            scores[layer] = list(policy.values()) @ uses[:, layer]
        held = slot_of[numbers := layer * experts + chosen]
        missed, keys = numbers[held < 0], scores.ravel()[owners]
        hits += (top_k - len(missed)) * (token >= skipped)
        keys[held[held >= 0]] = math.inf
        victims = np.argpartition(keys, len(missed))[: len(missed)]
        slot_of[owners[victims]] = -1
        owners[victims], slot_of[missed] = missed, victims
    return float(hits / trace[skipped:].size)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        trace = np.load(path)
        for share in (0.1, 0.25, 0.5):
            slots = int(share * trace.shape[1] * (trace.max() + 1))
            rates = (
                f"{name} {hit_rate(trace, slots, each):.1%}"
                for name, each in {**SIMPLE, "ours": OURS}.items()
            )
            print(f"{path}, {share:.0%} cached: {', '.join(rates)}")
