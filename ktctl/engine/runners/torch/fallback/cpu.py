"""The torch runner without a GPU: our kernels multiply the dense matrices as well as the experts."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch

from ktctl import _kernels
from ktctl.engine.arrangement import Stacked
from ktctl.engine.config import EngineConfig, parse_pools
from ktctl.engine.convert import has_usable_codes
from ktctl.engine.experts import load_experts, open_experts, open_weights, start_workers
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.dense import kept_encoding, pack_matrix, read_matrix
from ktctl.engine.runners.torch.fallback.attend import Attend, AttentionInputs, attend
from ktctl.engine.runners.torch.fallback.device import Capture
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.model import ModelFacts
from ktctl.model.decoder import activation_of
from ktctl.weights.matrices import Matrix

# torch's threads and the kernels' workers spin on the same cores, which only larger work makes up for.
_THREADED_TOKENS = 64
_THREADED_SCORES = 4096
_log = logging.getLogger(__name__)


class PackedLinear(torch.nn.Module):  # type: ignore[misc]
    def __init__(
        self, workers: _kernels.Workers, method: str, matrix: Matrix, bias: torch.Tensor | None
    ) -> None:
        super().__init__()
        self._source = matrix
        self._matrices = _kernels.Matrices(workers, method, 1, *matrix.shape)
        self._matrices.assign(0, pack_matrix(Stacked(matrix), method))
        if bias is not None:
            self._matrices.set_bias(bias[None].numpy())

    @cached_property
    def weight(self) -> torch.Tensor:
        """For the few matrices that are read directly: latent attention's, and some routers'."""
        return read_matrix(self._source, torch.empty(self._source.shape))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        shape = (*inputs.shape[:-1], self._source.shape[0])
        if not inputs.numel():
            return inputs.new_empty(shape)
        return torch.from_numpy(self._matrices.multiply(inputs.flatten(0, -2).contiguous().numpy())).view(
            shape
        )


class CpuLayers:
    def __init__(self, layers: Sequence[_kernels.Experts]) -> None:
        self._layers = layers

    def start(
        self, layer: int, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, live: torch.Tensor
    ) -> tuple[torch.Tensor, None]:
        arrays = (tensor.contiguous().numpy() for tensor in (hidden, ids.int(), weights))
        return torch.from_numpy(self._layers[layer].forward(*arrays)), None


class CpuDevice:
    place = torch.device("cpu")
    dtype = torch.float32
    hybrid = None
    capture: Capture | None = None

    def __init__(self, config: EngineConfig, facts: ModelFacts) -> None:
        self._config = config
        self._facts = facts
        self.attend: Attend = self._attend
        self._workers = start_workers(config)
        self._threads = sum(len(pool.cpus) for pool in parse_pools(config.pools)) or torch.get_num_threads()

    def make_linear(self, matrix: Matrix, bias: torch.Tensor | None) -> torch.nn.Module:
        method = "fp8" if has_usable_codes(matrix) else spec.cpu_dense_method(self._facts)
        return PackedLinear(self._workers, kept_encoding(self._facts, matrix) or method, matrix, bias)

    make_head = make_linear

    def load_experts(self, counts: RoutingCounts) -> CpuLayers:
        weights, facts, layers = open_weights(self._config), self._facts, []
        for layer in facts.moe_layers:
            _log.info("Loading the experts of layer %d of %d", layer + 1, facts.num_layers)
            file = open_experts(weights, facts, layer)
            layers.append(load_experts(self._workers, file, activation_of(facts)).kernel)
        return CpuLayers(layers)

    def passing(self, tokens: int) -> AbstractContextManager[Callable[[], None]]:
        return nullcontext(lambda: None)

    def tune(self, model: Any) -> None:
        model.register_forward_pre_hook(self._choose_threads, with_kwargs=True)

    def close(self) -> None:
        """The workers stop with the last matrix."""

    def _choose_threads(self, _model: Any, _arguments: Any, options: dict[str, Any]) -> None:
        is_large = options["inputs_embeds"].shape[1] >= _THREADED_TOKENS
        torch.set_num_threads(self._threads if is_large else 1)

    def _attend(
        self, queries: torch.Tensor, table: torch.Tensor, positions: torch.Tensor, stored: AttentionInputs
    ) -> torch.Tensor:
        before = torch.get_num_threads()
        if len(queries) * table.shape[1] >= _THREADED_SCORES:
            torch.set_num_threads(self._threads)
        outputs = attend(queries, table, positions, stored)
        torch.set_num_threads(before)
        return outputs
