"""A transformers model with our parts in it, and its passes: eager, or replayed from a graph."""

import gc
import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from ktctl.engine.config import EngineConfig
from ktctl.engine.kv_cache import Store
from ktctl.engine.runner import ExpertHits, SlotCheck, Step
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.base import TorchRunner, on_device
from ktctl.engine.runners.torch.fallback.batch import ForwardContext, SequenceStep, SlotBuffers
from ktctl.engine.runners.torch.fallback.building import DenseLoader, build_skeleton
from ktctl.engine.runners.torch.fallback.device import Device, Replay
from ktctl.engine.runners.torch.fallback.mixers import Mixers
from ktctl.engine.runners.torch.fallback.moe import connect_experts, remove_experts
from ktctl.engine.runners.torch.fallback.ngrams import UploadedEmbeddings
from ktctl.engine.runners.torch.ngrams import NgramInputs
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.engine.spec import PAGE_TOKENS
from ktctl.model.decoder import activation_of
from ktctl.weights.checkpoint import Checkpoint

# An indexer scores its whole span, so such models get a graph for each doubling of the length from here.
_SHORTEST_SPAN = 2048
_log = logging.getLogger(__name__)


class FallbackRunner(TorchRunner):
    @on_device
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, device: Device) -> None:
        facts = checkpoint.facts
        super().__init__(config, facts)
        self._device = device
        self._current = ForwardContext()
        self._module = build_skeleton(facts, device.dtype)
        blocks = remove_experts(self._module, facts, activation_of(facts))
        sizes, self._ngrams = spec.cache_sizes(facts, config), None
        if facts.ngrams:
            self._ngrams = NgramInputs(checkpoint, sizes.pages, config.chunk_size, device.dtype, device.place)
            for layer, rows in self._ngrams.by_layer.items():
                self._module.get_decoder().layers[layer].ple.ple_embedding = UploadedEmbeddings(rows)
        _log.info("Loading the dense weights onto %s", device.place)
        DenseLoader(self._module, checkpoint, device.place).load(device.make_linear, device.make_head)
        self._counts = RoutingCounts(config.routing_counts, len(blocks), facts.num_experts, device.place)
        connect_experts(blocks, facts, device.load_experts(self._counts), self._counts, self._current)
        capacity = sizes.pages * PAGE_TOKENS, sizes.sequences
        self.mixers = Mixers(self._module, facts, self._current, device.attend, *capacity)
        device.tune(self._module)

        self._buffers = SlotBuffers(config.concurrency, config.context, config.chunk_size, device.place)
        self._decoding = torch.zeros(
            (config.concurrency, facts.hidden_size), dtype=device.dtype, device=device.place
        )
        self._replays: dict[tuple[int, int], Replay] = {}
        _log.info("Warming up")
        self._run_eagerly([SequenceStep.filler()], is_warm_up=True)
        self.mixers.check_connected()
        if device.capture:
            self._replay_for(1, self._span(1))

    def tensors(self, store: Store) -> list[torch.Tensor]:
        if store == "states":
            return [tensor for layer in self.mixers.recurrent for tensor in layer.tensors]
        ids = [self._ngrams.ids] if self._ngrams else []
        return [each.rows[1:] for each in self.mixers.stores] + ids  # the first row is the spare slot's

    @property
    def expert_hits(self) -> ExpertHits | None:
        return self._device.hybrid.hits if self._device.hybrid else None

    def check_expert_cache(self) -> SlotCheck | None:
        return self._device.hybrid.check_slots() if self._device.hybrid else None

    @on_device
    def forward(self, steps: Sequence[Step]) -> NDArray[np.float32]:
        caches = self.admit(steps)
        entries = list(map(SequenceStep.of, steps, caches))
        if self._ngrams:
            self._ngrams.upload([step.tokens for step in steps], caches)
        for entry in entries:
            if len(entry.slots) == len(entry.tokens):
                for layer in self.mixers.recurrent:
                    layer.clear(entry.state)
        self._counts.save_if_due()
        if self._device.capture and all(len(entry.tokens) == entry.num_logits == 1 for entry in entries):
            return self._decode(entries)
        return self._run_eagerly(entries)

    @on_device
    def close(self) -> None:
        self._counts.save()
        self._device.close()
        del self._module, self.mixers, self._replays, self._device
        gc.collect()  # the layers and what we put in their place refer to each other

    def _run_eagerly(self, entries: Sequence[SequenceStep], is_warm_up: bool = False) -> NDArray[np.float32]:
        self._current.batch = self._buffers.fill(entries, max(len(entry.slots) for entry in entries))
        with self._device.passing(0 if is_warm_up else len(self._current.batch.positions)) as wait:
            logits = self._pass(self._embed(entries).to(self._device.place))
        wait()
        return np.asarray(logits.cpu())

    def _decode(self, entries: Sequence[SequenceStep]) -> NDArray[np.float32]:
        size = min(_next_power_of_two(len(entries)), self._config.concurrency)
        span = self._span(max(len(entry.slots) for entry in entries))
        replay = self._replay_for(size, span)
        padded = [*entries, *[SequenceStep.filler()] * (size - len(entries))]
        self._buffers.fill(padded, span)
        self._decoding[:size].copy_(self._embed(padded), non_blocking=True)
        return replay()[: len(entries)]

    def _span(self, length: int) -> int:
        """Attention reads its lengths on the GPU, so without an indexer one graph serves them all."""
        if not self.mixers.scores_span:
            return self._config.context
        return min(max(_next_power_of_two(length), _SHORTEST_SPAN), self._config.context)

    def _replay_for(self, size: int, span: int) -> Replay:
        if (size, span) not in self._replays and self._device.capture:
            self._current.batch = self._buffers.fill([SequenceStep.filler()] * size, span)
            self._replays[size, span] = self._device.capture(partial(self._pass, self._decoding[:size]))
        return self._replays[size, span]

    def _embed(self, entries: Sequence[SequenceStep]) -> torch.Tensor:
        tokens = torch.from_numpy(np.concatenate([entry.tokens for entry in entries], dtype=np.int64))
        return self._module.get_input_embeddings()(tokens).to(self._device.dtype)

    def _pass(self, embeddings: torch.Tensor) -> torch.Tensor:
        batch = self._current.batch
        return self._module(
            inputs_embeds=embeddings[None],
            position_ids=batch.positions[None],
            attention_mask=self.mixers.masks,
            logits_to_keep=batch.logit_rows,
            use_cache=False,
            **({"ple_input_ids": batch.tokens[None]} if self._ngrams else {}),
        ).logits[0]


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
