"""Chooses between the cache of experts and the fixed placement."""

import torch

from ktctl.engine.config import EngineConfig
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.experts.cache import CachedExperts
from ktctl.engine.runners.torch.experts.fixed import FixedExperts
from ktctl.engine.runners.torch.experts.hybrid import HybridExperts
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.weights.checkpoint import Checkpoint


def place_experts(
    config: EngineConfig, checkpoint: Checkpoint, counts: RoutingCounts, place: torch.device
) -> HybridExperts:
    kind = CachedExperts if spec.caches_experts(checkpoint.facts, config) else FixedExperts
    return kind(config, checkpoint, counts, place)
