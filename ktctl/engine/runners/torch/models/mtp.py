"""The multi-token prediction (MTP) layer, which guesses the token after next.

At a position it takes the model's hidden state there and the token that followed. It has a KV cache in the
model's pages, which every pass keeps up. The rest of the layer runs only for guesses.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch

from ktctl.engine import gguf_spec, sources
from ktctl.engine.config import EngineConfig
from ktctl.engine.gguf_parts import GgufPart
from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.experts.gpu import ResidentExperts, upload_group
from ktctl.engine.runners.torch.kernels.launch import Kernel
from ktctl.engine.runners.torch.kernels.products import Activations, linear
from ktctl.engine.runners.torch.kernels.residual import Residual, block_threads
from ktctl.engine.runners.torch.layers.hyper_connections import HyperConnection, Streams
from ktctl.engine.runners.torch.layers.indexer import GroupIndexer
from ktctl.engine.runners.torch.layers.mlp import SparseMlp
from ktctl.engine.runners.torch.layers.router import Routers
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.engine.runners.torch.models.decoder import Decoder, load_attention
from ktctl.engine.runners.torch.models.grouped_query import GroupedQueryAttention
from ktctl.engine.runners.torch.spec import MTP_METHOD
from ktctl.engine.spec import expert_stacks
from ktctl.findings import KtctlError
from ktctl.weights.checkpoint import Checkpoint

_join = Kernel("residual.cu", "join_normed")
_log = logging.getLogger(__name__)


class MtpLayer(ABC):
    hidden: torch.Tensor  # what `guess` goes on from
    paged_tensors: Sequence[torch.Tensor] = ()

    def __init__(self, weights: Weights, checkpoint: Checkpoint, decoder: Decoder) -> None:
        facts, place, layer = weights.facts, weights.place, weights.facts.num_layers - 1
        self._decoder = decoder
        self.mixer = load_attention(weights, facts.layers[layer])
        stacks = (
            gguf_spec.expert_stacks(facts, layer) if facts.gguf_only else expert_stacks(facts, MTP_METHOD)
        )
        part = GgufPart(checkpoint, sources.routed_experts(checkpoint, layer), stacks)
        experts = ResidentExperts(upload_group(part, range(facts.num_experts), facts, place))
        counts = torch.zeros(facts.num_experts, dtype=torch.int64, device=place)
        self._mlp = SparseMlp(weights, Routers([weights]), experts, 0, counts)
        self._embedding_gain = weights.norm("mtp_embedding_norm", facts.hidden_size)
        self._stream = torch.zeros((weights.engine.chunk_size, facts.hidden_size), device=place)

    def remember(self, batch: Batch, last_drawn: torch.Tensor, drawn: torch.Tensor) -> None:
        """After the model's pass over `batch` and its draws."""
        embeddings = self._decoder.embed(batch, last_drawn, self._stream, drawn)
        self._store(embeddings, self._decoder.mtp_inputs(slice(len(batch))), batch)

    def guess(self, batch: Batch) -> None:
        """Its one token follows `hidden`. Both are replaced by the next ones, a position further on."""
        normed = self._run(self._decoder.embed(batch, None, self._stream), batch)
        batch.tokens[:, 0] = self._decoder.logits(normed).argmax(1)
        batch.positions.add_(1)

    @abstractmethod
    def _store(self, embeddings: Residual, hidden: torch.Tensor, batch: Batch) -> None: ...

    @abstractmethod
    def _run(self, embeddings: Residual, batch: Batch) -> torch.Tensor:
        """Updates `hidden`, and returns what the head takes."""


class PlainMtpLayer(MtpLayer):
    def __init__(self, weights: Weights, checkpoint: Checkpoint, decoder: Decoder) -> None:
        super().__init__(weights, checkpoint, decoder)
        width, roles = weights.facts.hidden_size, ("mtp_hidden", "attention", "mlp", "mtp_final")
        self._gains = {role: weights.norm(f"{role}_norm", width) for role in roles}
        self._projection = weights.linear(2 * width, mtp_projection=width)
        self.hidden = self._stream.new_zeros((1, width), dtype=torch.bfloat16)

    def _store(self, embeddings: Residual, hidden: torch.Tensor, batch: Batch) -> None:
        self.mixer.store(self._project(embeddings, hidden), batch)

    def _run(self, embeddings: Residual, batch: Batch) -> torch.Tensor:
        residual, mixed = embeddings, self.mixer(self._project(embeddings, self.hidden), batch)
        self._mlp(residual.add_product(self.mixer.output, mixed, self._gains["mlp"]), batch, residual, None)
        return self.hidden.copy_(residual.add(self._gains["mtp_final"]).values)

    def _project(self, embeddings: Residual, hidden: torch.Tensor) -> Activations:
        """The projection takes the embeddings' place in the residual stream."""
        tokens, width = hidden.shape
        joined = hidden.new_empty((tokens, 2 * width))
        _join(
            (tokens, 1, 1), block_threads(width), {}, residual=embeddings.values, states=hidden, hidden=width,
            residual_gain=self._embedding_gain, state_gain=self._gains["mtp_hidden"],
            epsilon=embeddings.epsilon, outputs=joined,
        )  # fmt: skip
        return embeddings.add_product(self._projection, joined, self._gains["attention"])


class Qwen4MtpLayer(MtpLayer):
    """It takes every residual stream before any norm, and projects each with the embedding."""

    def __init__(self, weights: Weights, checkpoint: Checkpoint, decoder: Decoder) -> None:
        super().__init__(weights, checkpoint, decoder)
        width, streams = weights.facts.hidden_size, weights.facts.residual_streams
        self._hidden_gain = weights.norm("mtp_hidden_norm", streams * width)
        self._reads = {
            role: partial(
                HyperConnection(weights, role), gain=weights.norm(f"{role}_mix_norm", streams * width)
            )
            for role in ("attention", "mlp", "mtp_final")
        }
        # A checkpoint has the projection's two halves apart.
        parts = (
            ["mtp_projection"] if "mtp_projection" in weights else ["mtp_from_embedding", "mtp_from_hidden"]
        )
        self._projections = [weights.linear(2 * width // len(parts), None, **{role: width}) for role in parts]
        self._indexer = GroupIndexer(weights)
        self.paged_tensors = self._indexer.keys, self._indexer.pooled
        self.hidden = self._stream.new_zeros((1, streams, width))

    def _store(self, embeddings: Residual, hidden: torch.Tensor, batch: Batch) -> None:
        inputs = self._reads["attention"](self._project(embeddings, hidden))
        self._indexer.store(inputs, batch)
        self.mixer.store(inputs, batch)

    def _run(self, embeddings: Residual, batch: Batch) -> torch.Tensor:
        assert isinstance(self.mixer, GroupedQueryAttention)
        results, streams = embeddings, self._project(embeddings, self.hidden)
        inputs = self._reads["attention"](streams)
        results.add_product(self.mixer.output, self.mixer(inputs, batch, self._indexer(inputs, batch)), None)
        self._mlp(self._reads["mlp"](streams), batch, results, None)
        normed: torch.Tensor = self._reads["mtp_final"](streams).values
        self.hidden.copy_(streams.values)
        return normed

    def _project(self, embeddings: Residual, hidden: torch.Tensor) -> Streams:
        states = Streams(hidden, None, embeddings.epsilon).norm(self._hidden_gain).view(hidden.shape)
        tokens = embeddings.add(self._embedding_gain).values[:, None].expand_as(states)
        parts = torch.cat([tokens, states], 2).flatten(0, 1).chunk(len(self._projections), 1)
        first, *others = (
            linear(each, Activations(part), wide=True)
            for each, part in zip(self._projections, parts, strict=True)
        )
        streams = Streams(sum(others, first).view(hidden.shape), None, embeddings.epsilon)
        streams.results = embeddings.values
        return streams


def load_mtp(
    config: EngineConfig, checkpoint: Checkpoint, decoder: Decoder, place: torch.device
) -> MtpLayer | None:
    """The answers are the same without it, so a layer that is missing or damaged does not stop the server."""
    try:
        longer = checkpoint.with_mtp_layer(config.mtp_file)
        weights = Weights(longer, config, place, checkpoint.facts.num_layers)
        return (Qwen4MtpLayer if longer.facts.stream_rank else PlainMtpLayer)(weights, longer, decoder)
    except KtctlError as error:
        _log.warning("The MTP layer is not used. %s Set placement.draft to ngram.", error.findings[0].message)
        return None
