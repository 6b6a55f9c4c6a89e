"""The fallback with a GPU for the dense layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ktctl.engine.arrangement import Stacked
from ktctl.engine.config import EngineConfig
from ktctl.engine.convert import has_usable_codes
from ktctl.engine.runners.torch.dense import kept_encoding, read_matrix
from ktctl.engine.runners.torch.experts.hybrid import HybridExperts
from ktctl.engine.runners.torch.experts.placement import place_experts
from ktctl.engine.runners.torch.fallback.attend import Attend, AttentionInputs
from ktctl.engine.runners.torch.fallback.device import Capture
from ktctl.engine.runners.torch.fallback.graphs import DecodeGraphs
from ktctl.engine.runners.torch.fallback.linear import PlainLinear, QuantizedLinear
from ktctl.engine.runners.torch.fallback.moe import Collect
from ktctl.engine.runners.torch.fallback.norm import FusedNorm
from ktctl.engine.runners.torch.kernels.attention import KvStore, Scoring
from ktctl.engine.runners.torch.kernels.flash_attention import Lookup, flash_attend
from ktctl.engine.runners.torch.kernels.products import Activations
from ktctl.engine.runners.torch.kernels.residual import Residual
from ktctl.engine.runners.torch.kernels.routing import Routing
from ktctl.engine.runners.torch.layers.weights import upload_matrices
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.engine.runners.torch.support import captures_graphs, is_tested
from ktctl.weights.checkpoint import Checkpoint
from ktctl.weights.matrices import Matrix


def attend(
    queries: torch.Tensor, table: torch.Tensor, positions: torch.Tensor, stored: AttentionInputs
) -> torch.Tensor:
    """The same as `attend.attend`."""
    latent_width = stored.values.shape[-1] * stored.latent
    return flash_attend(
        queries[..., latent_width:],
        queries[..., :latent_width] if stored.latent else None,
        KvStore(stored.keys, stored.values),
        Lookup(table, 1, positions),
        Scoring(stored.scale, stored.window, stored.sinks),
    )


class GpuDevice:
    dtype = torch.bfloat16
    experts: HybridExperts

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, place: torch.device) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._facts = checkpoint.facts
        self.place = place
        self.attend: Attend = attend
        self.capture: Capture | None = None

    @property
    def hybrid(self) -> HybridExperts:
        return self.experts

    def make_linear(self, matrix: Matrix, bias: torch.Tensor | None) -> torch.nn.Module:
        method = "fp8" if has_usable_codes(matrix) else kept_encoding(self._facts, matrix)
        if not method:
            return PlainLinear(
                read_matrix(matrix, torch.empty(matrix.shape, dtype=self.dtype, device=self.place)), bias
            )
        return QuantizedLinear(upload_matrices([Stacked(matrix)], method, self.place, bias))

    def make_head(self, matrix: Matrix, bias: torch.Tensor | None) -> torch.nn.Module:
        method = kept_encoding(self._facts, matrix) or "bf16"
        return QuantizedLinear(upload_matrices([Stacked(matrix)], method, self.place, bias), wide=True)

    def load_experts(self, counts: RoutingCounts) -> "GpuDevice":
        self.experts = place_experts(self._config, self._checkpoint, counts, self.place)
        if self.place.type == "cuda" and captures_graphs(self._facts):
            graphs = DecodeGraphs(self.experts, self._config.concurrency, self._facts.vocab_size)
            self.capture = graphs.capture
        return self

    def start(
        self, layer: int, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, live: torch.Tensor
    ) -> tuple[torch.Tensor, Collect]:
        ranks = torch.where(live > 0, self.experts.ranks[layer][ids], -1)
        inputs, routing = (
            Activations(hidden.contiguous()),
            Routing(ranks.contiguous(), weights.float().contiguous()),
        )
        self.experts.start(layer, inputs, routing)

        def collect(outputs: torch.Tensor) -> None:
            sums = outputs.reshape(hidden.shape).float()
            self.experts.finish(layer, inputs, routing, Residual(sums, 1.0, 0.0), None)
            outputs.copy_(sums.view_as(outputs))

        return torch.zeros_like(hidden), collect

    def passing(self, tokens: int) -> AbstractContextManager[Callable[[], None]]:
        return self.experts.passing(tokens) if tokens else self.experts.warming_up(streaming=False)

    def tune(self, model: Any) -> None:
        if is_tested(self._facts):
            for module in model.modules():
                is_plain = hasattr(module, "weight") and not getattr(module, "group_size", None)
                if type(module).__name__.endswith("RMSNorm") and is_plain:
                    module.forward = FusedNorm(module)

    def close(self) -> None:
        self.experts.close()
