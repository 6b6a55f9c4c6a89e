"""Qwen's sparse attention: it chooses the groups of tokens that each token attends to."""

import numpy as np
import torch

from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.kernels.flash_attention import Lookup
from ktctl.engine.runners.torch.kernels.launch import Kernel, ceil_div, launcher
from ktctl.engine.runners.torch.kernels.products import Activations, joined_linear
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.engine.spec import PAGE_TOKENS

_prepare, _score, _select = (Kernel("indexer.cu", f"index_{name}") for name in ("prepare", "score", "select"))


class GroupIndexer:
    def __init__(self, weights: Weights) -> None:
        facts, config = weights.facts, weights.config
        self._heads, self._dim, self._pool = heads, dim, pool = (
            facts.index_heads,
            facts.index_head_dim,
            facts.index_pool,
        )
        self._top = facts.index_top_k // pool
        rows = (
            {"indexer_query": heads * dim, "indexer_pooled": dim}
            if "indexer_query" in weights
            else {"indexer_input": (heads + 1) * dim}
        )
        self._input = weights.joined_roles(facts.hidden_size, **rows)
        self._norms = {
            "query_gain": weights.norm("indexer_query_norm", dim),
            "key_gain": weights.norm("indexer_pooled_norm", dim),
            "epsilon": config.norm_epsilon,
            "frequencies": weights.upload(np.array(config.rope.frequencies)),
            "num_frequencies": len(config.rope.frequencies),
            "rope_scale": config.rope.scale,
        }
        # A group's key is spread over the rows of its tokens, so that pages of both are copied alike.
        slots = spec.cache_sizes(facts, weights.engine).pages * PAGE_TOKENS
        self.keys, self.pooled = (
            torch.zeros((slots, width), dtype=torch.bfloat16, device=weights.place)
            for width in (dim, dim // pool)
        )
        self._macros = {"HEADS": heads, "DIM": dim, "POOL": pool, "PAGE_TOKENS": PAGE_TOKENS}

    def store(self, hidden: Activations, batch: Batch) -> torch.Tensor:
        """Writes the keys, and returns the queries."""
        tokens, macros = len(batch), self._macros
        pages = {"pages": batch.pages, "pages_stride": batch.pages.stride(0)}
        inputs = joined_linear(self._input, hidden)
        queries = inputs.new_empty((tokens, self._heads, self._dim), dtype=torch.float32)
        _prepare(
            (tokens, ceil_div(self._heads + 1, 4), 1), 128, macros, tokens=batch.tokens,
            sequences=batch.sequences, inputs=inputs, queries=queries, keys=self.keys, pooled=self.pooled,
            **pages, **self._norms,
        )  # fmt: skip
        return queries

    def __call__(self, hidden: Activations, batch: Batch) -> Lookup:
        """A table for each token, whose pages are groups."""
        tokens, macros, top, queries = len(batch), self._macros, self._top, self.store(hidden, batch)
        pages = {"pages": batch.pages, "pages_stride": batch.pages.stride(0)}
        table, places = batch.pages.new_empty((tokens, top + 1)), batch.pages.new_empty(tokens)
        groups = batch.pages.shape[1] * PAGE_TOKENS // self._pool
        scores = queries.new_empty((min(tokens, max(1, spec.SCORE_BLOCK_BYTES // (4 * groups))), groups))
        for start in range(0, tokens, len(scores)):
            count = min(len(scores), tokens - start)
            common = {"tokens": batch.tokens[start:], "top": top, "scores": scores, "scores_stride": groups}
            splits = min(ceil_div(groups, 128), ceil_div(8 * launcher().multiprocessors, count))
            _score(
                (count, splits, 1),
                128,
                macros,
                queries=queries[start:],
                pooled=self.pooled,
                **common,
                **pages,
            )
            _select((count, 1, 1), 256, macros, table=table[start:], places=places[start:], **common, **pages)
        return Lookup(table, self._pool, places)
