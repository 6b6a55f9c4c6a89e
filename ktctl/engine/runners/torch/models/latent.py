"""Multi-head latent attention. Each head's key and value projections are applied to its query and its result,
so no cached token is ever expanded.
"""

import torch

from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.dense import Transposed
from ktctl.engine.runners.torch.kernels.attention import HeadNorms
from ktctl.engine.runners.torch.kernels.products import Activations, joined_linear, linear
from ktctl.engine.runners.torch.kernels.residual import rms_norm
from ktctl.engine.runners.torch.layers.paged_attention import PagedAttention
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.model.facts import LatentAttention
from ktctl.weights.matrices import Matrix, RowSlice


class MultiHeadLatentAttention:
    def __init__(self, weights: Weights, shape: LatentAttention) -> None:
        facts, rank, rope_dim = weights.facts, shape.kv_rank, shape.rope_dim
        hidden, heads, value_dim = facts.hidden_size, facts.num_heads, facts.value_head_dim
        queries, self._plain_dim = heads * facts.head_dim, facts.head_dim - rope_dim
        self._heads, self._widths = heads, [shape.query_rank or queries, rank, rope_dim]
        self._epsilon = weights.config.latent_norm_epsilon
        self._query = None
        if shape.query_rank:
            self._input = weights.joined_roles(hidden, query_a=shape.query_rank, kv_a=rank + rope_dim)
            self._query_gain = weights.norm("query_a_norm", shape.query_rank)
            self._query = weights.linear(shape.query_rank, query_b=queries)
        else:
            self._input = weights.joined_roles(hidden, query=queries, kv_a=rank + rope_dim)

        method = spec.absorbed_method(facts, weights.method)
        to_key, to_value = _expansions(weights, rank, self._plain_dim)
        self._to_key, self._to_value = weights.by_head(to_key, method), weights.by_head(to_value, method)
        self.output = weights.linear(heads * value_dim, output=hidden)
        norms = HeadNorms(self._epsilon, value_gain=weights.norm("kv_a_norm", rank))
        self.attention = PagedAttention(weights, 1, (rope_dim, rank), norms, None)

    def __call__(self, hidden: Activations, batch: Batch) -> torch.Tensor:
        queries, latent, rotary_key = joined_linear(self._input, hidden).split(self._widths, dim=1)
        if self._query:
            queries = linear(self._query, rms_norm(queries, self._query_gain, self._epsilon))
        queries = queries.unflatten(1, (self._heads, -1))
        absorbed = linear(self._to_key, Activations(queries[..., : self._plain_dim]))
        mixed = self.attention(
            batch, queries[..., self._plain_dim :], rotary_key, latent, latent_queries=absorbed
        )
        return linear(self._to_value, Activations(mixed)).flatten(1)

    def store(self, hidden: Activations, batch: Batch) -> None:
        """Only writes the KV cache."""
        _, latent, rotary_key = joined_linear(self._input, hidden).split(self._widths, dim=1)
        self.attention.rope_and_store(batch, rotary_key[:, None][:, :0], rotary_key, latent)


def _expansions(weights: Weights, rank: int, key_dim: int) -> tuple[list[Matrix], list[Matrix]]:
    """Each head's transposed projection to keys, and its projection to values."""
    heads, value_dim = weights.facts.num_heads, weights.facts.value_head_dim

    def by_head(role: str, rows: int, columns: int) -> list[Matrix]:
        matrix = weights.matrix(role, heads * rows, columns)
        return [RowSlice(matrix, head * rows, rows, 1) for head in range(heads)]

    if "key_b" in weights:
        return by_head("key_b", rank, key_dim), by_head("value_b", value_dim, rank)
    both = by_head("kv_b", key_dim + value_dim, rank)
    return (
        [Transposed(RowSlice(head, 0, key_dim, 1)) for head in both],
        [RowSlice(head, key_dim, value_dim, 1) for head in both],
    )
