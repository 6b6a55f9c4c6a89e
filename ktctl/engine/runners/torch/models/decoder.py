"""A token's path through the fused layers, from its id to its logits."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ktctl.engine.config import EngineConfig
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.dense import read_matrix
from ktctl.engine.runners.torch.experts.placement import place_experts
from ktctl.engine.runners.torch.kernels.launch import Kernel
from ktctl.engine.runners.torch.kernels.products import Activations, linear
from ktctl.engine.runners.torch.kernels.residual import Residual, block_threads
from ktctl.engine.runners.torch.layers.mlp import DenseMlp, SparseMlp
from ktctl.engine.runners.torch.layers.router import Routers
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.engine.runners.torch.models.delta_net import GatedDeltaNet, Rollback
from ktctl.engine.runners.torch.models.grouped_query import GroupedQueryAttention
from ktctl.engine.runners.torch.models.latent import MultiHeadLatentAttention
from ktctl.engine.runners.torch.ngrams import NgramInputs
from ktctl.engine.runners.torch.pinned import pinned_tensor
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.model.facts import Attention, Layer
from ktctl.weights.checkpoint import Checkpoint

Mixer = GroupedQueryAttention | MultiHeadLatentAttention | GatedDeltaNet

_embed = Kernel("residual.cu", "embed")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DecoderLayer:
    attention_norm: torch.Tensor
    mixer: Mixer
    mlp_norm: torch.Tensor
    mlp: DenseMlp | SparseMlp


class Decoder:
    # What a family keeps beside its mixers' caches: rows by slot, rows by state, and the host's part.
    paged_tensors: Sequence[torch.Tensor] = ()
    state_tensors: Sequence[torch.Tensor] = ()
    ngrams: NgramInputs | None = None

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, counts: RoutingCounts, place: torch.device
    ) -> None:
        facts, weights = checkpoint.facts, Weights(checkpoint, config, place, None)
        hidden, self.config = facts.hidden_size, weights.config
        self.experts = place_experts(config, checkpoint, counts, place)
        _log.info("Loading the dense weights in %s", weights.method)
        # The head comes first, while its large copy on the host adds least to the peak.
        self._head = weights.linear(hidden, spec.head_method(weights.method), head=facts.vocab_size)
        self.layers = []
        routers = Routers([Weights(checkpoint, config, place, index) for index in facts.moe_layers])
        for index, layer in enumerate(facts.layers):
            own = Weights(checkpoint, config, place, index)
            if layer.moe:
                sparse = facts.moe_layers.index(index)
                mlp: DenseMlp | SparseMlp = SparseMlp(
                    own, routers, self.experts, sparse, counts.counts[sparse]
                )
            else:
                mlp = DenseMlp(own, facts.dense_width)
            norms = self._load_norm(own, "attention"), self._load_norm(own, "mlp")
            self.layers.append(DecoderLayer(norms[0], _load_mixer(own, layer), norms[1], mlp))
        self._final_norm = self._load_norm(weights, "final")
        # These stay in RAM, where the GPU reads the few rows that it needs.
        self._embeddings = pinned_tensor((facts.vocab_size, hidden), torch.bfloat16, place)
        read_matrix(weights.matrix("embeddings", facts.vocab_size, hidden), self._embeddings)
        self._frequencies = weights.upload(np.array(self.config.rope.frequencies))
        self._stream = torch.zeros((config.chunk_size, hidden), device=place)
        recurrent = [layer.mixer for layer in self.layers if isinstance(layer.mixer, GatedDeltaNet)]
        self._rollback = Rollback(recurrent) if recurrent else None

    def run(self, batch: Batch, last_drawn: torch.Tensor, num_layers: int | None = None) -> None:
        """Leaves its results in the residual stream. Each sum into that ends in the norm that follows it."""
        residual, layers = self.embed(batch, last_drawn, self._stream), self.layers[:num_layers]
        hidden = residual.add(layers[0].attention_norm)
        for layer, following in zip(layers, [*layers[1:], None], strict=True):
            hidden = residual.add_product(layer.mixer.output, layer.mixer(hidden, batch), layer.mlp_norm)
            hidden = layer.mlp(hidden, batch, residual, following.attention_norm if following else None)

    def roll_back(self, state: int, kept: int) -> None:
        """After a batch with guesses: leave a recurrent state as its first `kept` tokens did."""
        if self._rollback:
            self._rollback(state, kept)

    def hidden_states(self, rows: torch.Tensor | slice) -> torch.Tensor:
        """Of these rows of the last batch, after the final norm."""
        chosen = Residual(self._stream[rows], 1.0, self.config.norm_epsilon)
        return chosen.add(self._final_norm).values

    def mtp_inputs(self, rows: slice) -> torch.Tensor:
        return self.hidden_states(rows)

    def logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return linear(self._head, Activations(hidden_states), wide=True, scale=self.config.logit_scale)

    def embed(
        self,
        batch: Batch,
        last_drawn: torch.Tensor | None,
        stream: torch.Tensor,
        drawn: torch.Tensor | None = None,
    ) -> Residual:
        """Given what the batch has `drawn`, it embeds the token that follows each."""
        config = self.config
        residual = Residual(stream[: len(batch)], config.residual_scale, config.norm_epsilon)
        _embed(
            (len(batch), 1, 1), block_threads(self._stream.shape[1]), {}, tokens=batch.tokens,
            sequences=batch.sequences, last_drawn=last_drawn, embeddings=self._embeddings,
            hidden=self._stream.shape[1], scale=config.embedding_scale, residual=residual.values,
            frequencies=self._frequencies, num_frequencies=len(self._frequencies),
            rope_scale=config.rope.scale, rotations=batch.rotations, follows=drawn is not None,
            following=drawn if batch.has_guesses else None,
        )  # fmt: skip
        return residual

    def _load_norm(self, weights: Weights, role: str) -> torch.Tensor:
        return weights.norm(f"{role}_norm", weights.facts.hidden_size)


def _load_mixer(weights: Weights, layer: Layer) -> Mixer:
    facts = weights.facts
    if facts.delta_net and layer.attention is Attention.LINEAR:
        return GatedDeltaNet(weights, facts.delta_net)
    return load_attention(weights, layer)


def load_attention(weights: Weights, layer: Layer) -> GroupedQueryAttention | MultiHeadLatentAttention:
    if latent := weights.facts.latent:
        return MultiHeadLatentAttention(weights, latent)
    return GroupedQueryAttention(weights, layer.window)
