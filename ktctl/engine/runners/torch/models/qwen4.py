"""A token's path through Qwen4: hyper-connections for norms, n-gram embeddings and sparse attention."""

import torch

from ktctl.engine.config import EngineConfig
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.layers.hyper_connections import HyperConnection, Streams
from ktctl.engine.runners.torch.layers.indexer import GroupIndexer
from ktctl.engine.runners.torch.layers.ngrams import NgramLayer
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.engine.runners.torch.models.decoder import Decoder
from ktctl.engine.runners.torch.models.grouped_query import GroupedQueryAttention
from ktctl.engine.runners.torch.ngrams import NgramInputs
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.weights.checkpoint import Checkpoint


class Qwen4Decoder(Decoder):
    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, counts: RoutingCounts, place: torch.device
    ) -> None:
        super().__init__(config, checkpoint, counts, place)
        facts = checkpoint.facts
        layers = [Weights(checkpoint, config, place, index) for index in range(facts.num_layers)]
        self._reads = [(HyperConnection(own, "attention"), HyperConnection(own, "mlp")) for own in layers]
        self._final_read = HyperConnection(Weights(checkpoint, config, place, None), "final")
        self._indexers = {
            index: GroupIndexer(own) for index, own in enumerate(layers) if facts.layers[index].index_bytes
        }
        self._ngram_layers = {}
        if shape := facts.ngrams:
            pages = spec.cache_sizes(facts, config).pages
            self.ngrams = NgramInputs(checkpoint, pages, config.chunk_size, torch.bfloat16, place)
            for index, embeddings in self.ngrams.by_layer.items():
                self._ngram_layers[index] = NgramLayer(layers[index], shape, embeddings)
        self.paged_tensors = [rows for each in self._indexers.values() for rows in (each.keys, each.pooled)]
        self.state_tensors = [each.history for each in self._ngram_layers.values()]
        self._streams = torch.zeros(
            (config.chunk_size, facts.residual_streams, facts.hidden_size), device=place
        )

    def run(self, batch: Batch, last_drawn: torch.Tensor, num_layers: int | None = None) -> None:
        results = self.embed(batch, last_drawn, self._stream)
        streams = Streams(self._streams[: len(batch)], results.values, self.config.norm_epsilon)
        for index, layer in enumerate(self.layers[:num_layers]):
            (read_for_mixer, read_for_mlp), mixer = self._reads[index], layer.mixer
            if index in self._ngram_layers:
                self._ngram_layers[index](streams, batch)
            hidden = read_for_mixer(streams, layer.attention_norm)
            if isinstance(mixer, GroupedQueryAttention):
                mixed = mixer(hidden, batch, self._indexers[index](hidden, batch))
            else:
                mixed = mixer(hidden, batch)
            results.add_product(mixer.output, mixed, None)
            layer.mlp(read_for_mlp(streams, layer.mlp_norm), batch, results, None)
        streams.norm(None)

    def roll_back(self, state: int, kept: int) -> None:
        super().roll_back(state, kept)
        for layer in self._ngram_layers.values():
            layer.roll_back(state, kept)

    def hidden_states(self, rows: torch.Tensor | slice) -> torch.Tensor:
        chosen = Streams(self._streams[rows], None, self.config.norm_epsilon)
        return self._final_read(chosen, self._final_norm).values

    def mtp_inputs(self, rows: slice) -> torch.Tensor:
        return self._streams[rows]

    def _load_norm(self, weights: Weights, role: str) -> torch.Tensor:
        return weights.norm(f"{role}_mix_norm", weights.facts.residual_streams * weights.facts.hidden_size)
