"""Grouped-query attention, with whichever it has of QK norm, a window, sinks and an output gate."""

from dataclasses import replace

import numpy as np
import torch

from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.kernels.attention import HeadNorms
from ktctl.engine.runners.torch.kernels.flash_attention import Lookup
from ktctl.engine.runners.torch.kernels.products import Activations, joined_linear
from ktctl.engine.runners.torch.layers.paged_attention import PagedAttention
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.weights.matrices import Matrix, RowSlice


class GroupedQueryAttention:
    def __init__(self, weights: Weights, window: int | None) -> None:
        facts, config = weights.facts, weights.config
        hidden, heads, dim, gated = facts.hidden_size, facts.num_heads, facts.head_dim, config.output_gate
        queries, keys = heads * dim, facts.num_kv_heads * dim
        self._heads, self._widths = heads, [queries, queries * gated, keys, keys]

        # The checkpoint has each head's gate after its query. Here all gates follow all queries.
        query = weights.matrix("query", queries * (1 + gated), hidden)
        starts = np.arange(0, query.shape[0], dim).reshape(heads, -1).T.ravel().tolist()
        matrices: list[Matrix] = [RowSlice(query, start, dim, 1) for start in starts] if gated else [query]
        biases = [weights.bias("query", query.shape[0]).reshape(heads, -1, dim).swapaxes(0, 1).ravel()]
        for role in ("key", "value"):
            matrices.append(weights.matrix(role, keys, hidden))
            biases.append(weights.bias(role, keys))
        self._input = weights.joined(matrices, np.concatenate(biases))
        self.output = weights.linear(queries, output=hidden)

        across = config.qk_norm == "layer"
        norms = HeadNorms(config.norm_epsilon, across_heads=across, limit=config.qkv_limit)
        if config.qk_norm != "none":
            query_gain = weights.norm("query_norm", queries if across else dim)
            norms = replace(
                norms, query_gain=query_gain, key_gain=weights.norm("key_norm", keys if across else dim)
            )
        self.attention = PagedAttention(weights, facts.num_kv_heads, (dim, dim), norms, window)

    def __call__(self, hidden: Activations, batch: Batch, selected: Lookup | None = None) -> torch.Tensor:
        queries, gates, keys, values = self._project(hidden)
        return self.attention(
            batch, queries, keys, values, gates=gates if gates.numel() else None, selected=selected
        ).flatten(1)

    def store(self, hidden: Activations, batch: Batch) -> None:
        """Only writes the KV cache."""
        queries, _, keys, values = self._project(hidden)
        self.attention.rope_and_store(batch, queries, keys, values)

    def _project(self, hidden: Activations) -> tuple[torch.Tensor, ...]:
        queries, *others = joined_linear(self._input, hidden).split(self._widths, dim=1)
        return queries.unflatten(1, (self._heads, -1)), *others
