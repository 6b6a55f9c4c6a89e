"""One layer's attention over its KV cache, for grouped-query and latent attention alike."""

import torch

from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.kernels.attention import HeadNorms, KvStore, Scoring, attend, rope_and_store
from ktctl.engine.runners.torch.kernels.flash_attention import Lookup, flash_attend
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.engine.spec import PAGE_TOKENS

_FEW_TOKENS = 16  # up to here, or in a batch that only decodes, each token reads its context on its own


class PagedAttention:
    def __init__(
        self, weights: Weights, kv_heads: int, widths: tuple[int, int], norms: HeadNorms, window: int | None
    ) -> None:
        engine, sizes = weights.engine, spec.cache_sizes(weights.facts, weights.engine)
        self.slides = bool(window and sizes.window)
        pages = sizes.window_pages if self.slides else sizes.pages
        self.store = KvStore.allocate(engine.kv_cache, pages, kv_heads, widths, weights.place)
        sinks = weights.vector("sinks", weights.facts.num_heads)
        self._scoring = Scoring(weights.config.attention_scale, window or spec.NO_WINDOW, sinks)
        self._norms = norms
        self._interleaved = weights.config.rope.interleaved
        self._few_tokens = max(_FEW_TOKENS, spec.padded_sizes(engine, engine.concurrency)[-1])

    def __call__(
        self,
        batch: Batch,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        *,
        latent_queries: torch.Tensor | None = None,
        gates: torch.Tensor | None = None,
        selected: Lookup | None = None,
    ) -> torch.Tensor:
        """Queries are [tokens, heads, width], before their norm and RoPE, and so is the result."""
        queries, pages = self.rope_and_store(batch, queries, keys, values), self._pages(batch)
        if len(batch) <= self._few_tokens and not selected:
            return attend(queries, latent_queries, self.store, batch, pages, self._scoring, gates)
        lookup = selected or Lookup(pages, PAGE_TOKENS, batch.positions, batch.sequences)
        return flash_attend(
            queries, latent_queries, self.store, lookup, self._scoring, gates, batch.has_guesses
        )

    def rope_and_store(
        self, batch: Batch, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        return rope_and_store(
            queries, keys, values, self._norms, self._interleaved, self.store, batch, self._pages(batch)
        )

    def _pages(self, batch: Batch) -> torch.Tensor:
        return batch.window_pages if self.slides else batch.pages
