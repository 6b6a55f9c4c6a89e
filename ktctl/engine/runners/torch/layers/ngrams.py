"""Adds each token's n-gram embeddings to the residual streams."""

import torch

from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.kernels.launch import Kernel, ceil_div
from ktctl.engine.runners.torch.kernels.products import Activations, joined_linear
from ktctl.engine.runners.torch.kernels.residual import block_threads
from ktctl.engine.runners.torch.layers.hyper_connections import Streams
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.engine.spec import SNAPSHOT_MARGIN, STATES_PER_CACHE
from ktctl.model.facts import NgramEmbeddings

_gate, _convolve, _remember = (
    Kernel("ngrams.cu", f"ngram_{name}") for name in ("gate", "convolve", "remember")
)


class NgramLayer:
    def __init__(self, weights: Weights, shape: NgramEmbeddings, embeddings: torch.Tensor) -> None:
        """The host fills `embeddings` before each pass."""
        facts = weights.facts
        channels = facts.residual_streams * facts.hidden_size
        self._embeddings, self._dilation, self._epsilon = embeddings, shape.order, weights.config.norm_epsilon
        self._input = weights.joined_roles(shape.width, ngram_key=channels, ngram_value=facts.hidden_size)
        self._query_gain = weights.norm("ngram_query_norm", channels)
        self._gains = {
            f"{part}_gain": weights.norm(f"ngram_{part}_norm", channels) for part in ("key", "conv")
        }
        self._taps = weights.upload(weights.floats("ngram_conv", channels, 1, shape.conv_kernel)[:, 0].T)
        rows = 1 + STATES_PER_CACHE * spec.cache_sizes(facts, weights.engine).sequences
        self.history = embeddings.new_zeros((rows, shape.conv_tokens, channels))
        # The history before a batch with guesses, and then that batch's own rows.
        self._rows = self.history.new_zeros((shape.conv_tokens + SNAPSHOT_MARGIN, channels))

    def __call__(self, streams: Streams, batch: Batch) -> None:
        (tokens, count, hidden), (_, reach, channels) = streams.values.shape, self.history.shape
        queries = streams.norm(self._query_gain)
        projected, normed = (
            joined_linear(self._input, Activations(self._embeddings[:tokens])),
            torch.empty_like(queries),
        )
        _gate(
            (tokens, count, 1), block_threads(hidden), {}, projected=projected, queries=queries,
            hidden=hidden, epsilon=self._epsilon, streams=streams.values, normed=normed, **self._gains,
        )  # fmt: skip
        blocks = ceil_div(channels, 512)
        common = {
            "sequences": batch.sequences,
            "normed": normed,
            "history": self.history,
            "reach": reach,
            "channels": channels,
        }
        _convolve(
            (tokens, blocks, 1), 128, {}, tokens=batch.tokens, taps=self._taps, dilation=self._dilation,
            streams=streams.values, **common,
        )  # fmt: skip
        if batch.has_guesses:
            self._rows[:reach] = self.history[batch.sequences[:, 2]][0]
            self._rows[reach:][:tokens] = normed.view(tokens, -1)
        _remember((len(batch.sequences), blocks, 1), 128, {}, snapshot_margin=SNAPSHOT_MARGIN, **common)

    def roll_back(self, state: int, kept: int) -> None:
        self.history[state] = self._rows[kept:][: self.history.shape[1]]
