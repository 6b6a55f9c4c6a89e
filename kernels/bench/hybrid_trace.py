"""Forces a recorded trace through a model's routers, and measures the cache that it meets."""

import time
from contextlib import closing
from typing import Any
from unittest import mock

import cache_policies
import numpy as np
import torch
from numpy.typing import NDArray

from ktctl.engine.config import EngineConfig
from ktctl.engine.experts import open_checkpoint
from ktctl.engine.runner import Step
from ktctl.engine.runners.torch.layers.router import Routers
from ktctl.engine.runners.torch.runner import load


def measure(config: EngineConfig, trace: NDArray[np.int_]) -> dict[str, Any]:
    """The next layer's logits are the trace's too, so every guess is right. None counts as a hit."""
    facts = open_checkpoint(config.model).facts
    if trace.max() >= facts.num_experts:
        raise SystemExit(f"The trace has {trace.max() + 1} experts, and the model only {facts.num_experts}.")
    trace, skipped = trace[:, : len(facts.moe_layers)], cache_policies.warm_up_tokens(trace)
    forced = torch.zeros((len(facts.moe_layers) + 1, facts.num_experts + 32), device="cuda")

    def product(routers: Routers, index: int, _: bool) -> Any:
        routers.pitch = forced.shape[1]
        return lambda inputs: forced[index : index + 2].view(1, -1).expand(len(inputs.values), -1)

    logits = torch.zeros((len(trace), *forced.shape), device="cuda")
    logits[:, :-1].scatter_(2, torch.tensor(trace, device="cuda"), 1.0)
    with mock.patch.object(Routers, "product", product), closing(load(config)) as runner:
        cache = runner.create_cache()
        for token, own in enumerate(logits):
            if token == skipped:
                before, started = runner.expert_hits, time.perf_counter()
            forced.copy_(own)
            runner.forward([Step(cache, [token], 0)])
        seconds, (hits, lookups) = time.perf_counter() - started, np.subtract(runner.expert_hits, before)
    slots = config.gpu_experts * trace.shape[1]
    return {
        "slots": slots,
        "hit_rate": hits / lookups,
        "tok_s": (len(trace) - skipped) / seconds,
        **{name: cache_policies.hit_rate(trace, slots, each) for name, each in cache_policies.SIMPLE.items()},
    }
