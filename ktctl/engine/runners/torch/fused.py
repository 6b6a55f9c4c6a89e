"""The runner for our own decoder: it pads a batch to a captured size, replays it and samples on the GPU."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from ktctl.engine.config import EngineConfig
from ktctl.engine.kv_cache import NO_STATE, Store
from ktctl.engine.runner import LAST_DRAWN, NO_SAMPLER, Draw, ExpertHits, SamplingRunner, SlotCheck, Step
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.base import TorchRunner, on_device
from ktctl.engine.runners.torch.batch import STEPS_IN_FLIGHT, Batch, BatchBuffers
from ktctl.engine.runners.torch.graphs import Graphs
from ktctl.engine.runners.torch.models.decoder import Decoder
from ktctl.engine.runners.torch.models.delta_net import GatedDeltaNet
from ktctl.engine.runners.torch.models.mtp import load_mtp
from ktctl.engine.runners.torch.models.qwen4 import Qwen4Decoder
from ktctl.engine.runners.torch.routing_counts import RoutingCounts
from ktctl.engine.runners.torch.sampler import Samplers
from ktctl.engine.sampling import Sampling, Score
from ktctl.model import ModelFacts
from ktctl.weights.checkpoint import Checkpoint

Replay = tuple[Callable[[], None], torch.Tensor]  # with the logits that it leaves

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    """A batch that the GPU may still be working on."""

    _wait: Callable[[], None]
    _drawn: NDArray[np.int32]
    _scores: dict[int, Callable[[], Score]]
    hidden_states: torch.Tensor | None  # for the requested logits, after the final norm
    _logits: torch.Tensor

    def result(self) -> tuple[NDArray[np.float32], list[Draw]]:
        self._wait()
        scores = {index: score() for index, score in self._scores.items()}
        return self._logits.numpy(), [
            Draw(token, scores.get(index)) for index, token in enumerate(self._drawn.tolist())
        ]


class FusedRunner(TorchRunner, SamplingRunner):
    @on_device
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, place: torch.device) -> None:
        super().__init__(config, checkpoint.facts)
        facts, self._place = checkpoint.facts, place
        self._counts = RoutingCounts(config.routing_counts, len(facts.moe_layers), facts.num_experts, place)
        self.decoder = (Qwen4Decoder if facts.stream_rank else Decoder)(
            config, checkpoint, self._counts, place
        )
        self.mtp = load_mtp(config, checkpoint, self.decoder, place) if config.draft == "mtp" else None
        self._samplers = Samplers(config.concurrency, facts.vocab_size, place)
        has_windows = spec.cache_sizes(facts, config).window > 0
        self._buffers = BatchBuffers(config, has_windows, len(self.decoder.config.rope.frequencies), place)
        self._drawn = torch.zeros(
            (STEPS_IN_FLIGHT, *self._samplers.drawn.shape), dtype=torch.int32, pin_memory=place.type == "cuda"
        )
        self._device_module = torch.get_device_module(place)
        self._done = [self._device_module.Event() for _ in range(STEPS_IN_FLIGHT)]
        self._submitted = 0
        self._wait_for_last: Callable[[], None] = lambda: None
        self._no_logits = torch.empty((0, facts.vocab_size))
        self._sizes_captured = spec.graph_sizes(facts, config)
        # By cache: a position's row in the last batch, less the position.
        self._last_rows: dict[int, int] = {}
        self.graphs: dict[tuple[int, bool], Replay] = {}  # by size, and whether the batch has guesses
        self._guess: Callable[[], None] | None = None
        if place.type == "cuda":
            self._warm_up(facts)

    @property
    def has_mtp(self) -> bool:
        return self.mtp is not None

    @property
    def expert_hits(self) -> ExpertHits | None:
        return self.decoder.experts.hits

    @on_device
    def check_expert_cache(self) -> SlotCheck | None:
        return self.decoder.experts.check_slots()

    @on_device
    def create_sampler(self, settings: Sampling, prompt: Sequence[int], top_logprobs: int | None) -> int:
        return self._samplers.create(settings, prompt, top_logprobs)

    def release_sampler(self, sampler: int) -> None:
        self._samplers.release(sampler)

    @on_device
    def set_masks(self, sampler: int, masks: Sequence[NDArray[np.int32]]) -> None:
        self._samplers.set_masks(sampler, masks)

    def forward(self, steps: Sequence[Step]) -> NDArray[np.float32]:
        return self.submit(steps).result()[0]

    def check(self, step: Step) -> list[Draw]:
        return self.submit([step], has_guesses=len(step.tokens) > 1).result()[1]

    @on_device
    def take_back(self, cache: int, count: int) -> None:
        super().take_back(cache, count)
        own = self.cache(cache)
        self.decoder.roll_back(own.state, self._last_rows[cache] + own.length)

    @on_device
    def guess(self, cache: int, token: int, count: int) -> list[int]:
        if not self.mtp or cache not in self._last_rows:
            return []
        own, batch = self.cache(cache), self._buffers.view(1)
        row, length = self._last_rows[cache] + own.length - 1, own.length
        self.mtp.hidden.copy_(self.decoder.mtp_inputs(slice(row, row + 1)))
        self.extend(own, count - 1)  # for the pages of the MTP layer's own positions
        buffer = self._next_buffer()
        self._buffers.upload(buffer, [Step(cache, [token], 0)], [replace(own, length=length)], 1)
        super().take_back(cache, count - 1)
        for index in range(count):
            (self._guess or partial(self.mtp.guess, batch))()
            self._drawn[buffer, index].copy_(batch.tokens[0, :1], non_blocking=True)
        self._device_module.synchronize()
        return list(self._drawn[buffer, :count, 0].tolist())

    @on_device
    def submit(self, steps: Sequence[Step], has_guesses: bool = False) -> Submission:
        self._counts.save_if_due()
        caches, experts = self.admit(steps), self.decoder.experts
        tokens = sum(len(step.tokens) for step in steps)
        size = next((size for size in self._sizes_captured if size >= tokens), tokens)
        size = tokens if experts.streams(tokens) else size
        buffer, ends = self._next_buffer(), accumulate(len(step.tokens) for step in steps)
        self._last_rows = {
            step.cache: end - cache.length for step, cache, end in zip(steps, caches, ends, strict=True)
        }
        drawing = [*steps] * tokens if has_guesses else steps
        self._buffers.upload(buffer, steps, caches, size)
        if self.decoder.ngrams:
            self.decoder.ngrams.upload(self._known_tokens(steps), caches)
        for cache in caches:
            self.slide_window(cache)
        with experts.passing(tokens) as wait_for_experts:
            if (size, has_guesses) in self.graphs and not experts.streaming:
                replay, last_logits = self.graphs[size, has_guesses]
                replay()
            else:
                last_logits = self._launch(self._buffers.view(size, len(steps), has_guesses))
            self._drawn[buffer].copy_(self._samplers.drawn, non_blocking=True)
            scores = {
                index: self._samplers.score(index, last_logits[index], num_top)
                for index, step in enumerate(drawing)
                if step.sampler != NO_SAMPLER
                and (num_top := self._samplers.top_logprobs[step.sampler]) is not None
            }
            hidden_states = self._hidden_states(steps)
            logits = self._no_logits
            if hidden_states is not None:
                logits = self.decoder.logits(hidden_states).to("cpu", non_blocking=True)
            self._done[buffer].record()

        def wait() -> None:
            wait_for_experts()
            self._done[buffer].synchronize()

        self._wait_for_last = wait
        return Submission(wait, self._drawn[buffer, : len(drawing), 0].numpy(), scores, hidden_states, logits)

    def tensors(self, store: Store) -> list[torch.Tensor]:
        if store == "states":
            return self.state_tensors()
        ids = [self.decoder.ngrams.ids] if self.decoder.ngrams and store == "pages" else []
        return self.kv_tensors(slides=store == "window_pages") + ids

    def kv_tensors(self, slides: bool) -> list[torch.Tensor]:
        mixers = (layer.mixer for layer in (*self.decoder.layers, self.mtp) if layer)
        layers = (mixer.attention for mixer in mixers if not isinstance(mixer, GatedDeltaNet))
        stores = [tensor for layer in layers if layer.slides == slides for tensor in layer.store.tensors]
        return (
            stores
            if slides
            else [*stores, *self.decoder.paged_tensors, *(self.mtp.paged_tensors if self.mtp else ())]
        )

    def state_tensors(self) -> list[torch.Tensor]:
        mixers = (layer.mixer for layer in self.decoder.layers)
        return [
            tensor
            for mixer in mixers
            if isinstance(mixer, GatedDeltaNet)
            for tensor in (mixer.states, mixer.rings)
        ] + list(self.decoder.state_tensors)

    @on_device
    def close(self) -> None:
        self._counts.save()
        self.decoder.experts.close()
        del self.graphs, self._guess, self.mtp, self.decoder

    def _next_buffer(self) -> int:
        buffer, self._submitted = self._submitted % STEPS_IN_FLIGHT, self._submitted + 1
        self._done[buffer].synchronize()
        return buffer

    def _launch(self, batch: Batch, num_layers: int | None = None) -> torch.Tensor:
        """Returns the logits of each sequence's last token, or of every token of a batch with guesses."""
        self.decoder.run(batch, self._samplers.last_drawn, num_layers)
        rows = slice(len(batch)) if batch.has_guesses else batch.last_rows
        logits = self.decoder.logits(self.decoder.hidden_states(rows))
        self._samplers.draw(batch, logits)
        if self.mtp:
            self.mtp.remember(batch, self._samplers.last_drawn, self._samplers.drawn)
        return logits

    def _known_tokens(self, steps: Sequence[Step]) -> list[Sequence[int]]:
        """The host reads a token's n-grams from disk, so it must wait for one that is still being drawn."""
        if not any(LAST_DRAWN in step.tokens for step in steps):
            return [step.tokens for step in steps]
        self._wait_for_last()
        drawn = self._samplers.last_drawn[:, 0].tolist()
        return [
            [drawn[step.sampler] if token == LAST_DRAWN else token for token in step.tokens] for step in steps
        ]

    def _hidden_states(self, steps: Sequence[Step]) -> torch.Tensor | None:
        ends = accumulate(len(step.tokens) for step in steps)
        rows = [
            row for step, end in zip(steps, ends, strict=True) for row in range(end - step.num_logits, end)
        ]
        return (
            self.decoder.hidden_states(torch.tensor(rows).to(self._place, non_blocking=True))
            if rows
            else None
        )

    def _warm_up(self, facts: ModelFacts) -> None:
        """Runs padding of every size through the layers, so that no request waits for a compiler."""
        _log.info("Compiling the kernels and capturing the graphs")
        config, experts, graphs = self._config, self.decoder.experts, Graphs()
        # Streaming copies a layer's experts whatever the batch, so it stops once it has met each kind.
        kinds, mixers = experts.methods, [(layer.moe, layer.attention) for layer in facts.layers]
        streamed_layers = 1 + max(facts.moe_layers[max(map(kinds.index, kinds))], *map(mixers.index, mixers))
        sizes = {
            *spec.padded_sizes(config, config.chunk_size),
            min(spec.streaming_threshold(config), config.chunk_size),
        }
        for size in sorted(sizes, reverse=True):
            self._buffers.upload(0, [], [], size)
            batch = self._buffers.view(size)
            modes = {experts.streams(size), experts.streams(size) and size not in self._sizes_captured}
            for streaming in modes:
                with experts.warming_up(streaming):
                    # A GGUF's dense types vary by layer too, which one whole pass meets.
                    is_whole = not streaming or (facts.gguf_only and size == config.chunk_size)
                    self._launch(batch, None if is_whole else streamed_layers)
            # Scoring a prompt takes the head's product for many rows.
            self.decoder.logits(self.decoder.hidden_states(torch.zeros_like(batch.positions[:64])))
            self._device_module.synchronize()
        self._buffers.upload(0, [], [], self._sizes_captured[-1])
        batches = [self._buffers.view(size) for size in reversed(self._sizes_captured)]
        for batch in (*batches, *(self._buffers.view(size, 1, True) for size in spec.check_sizes(config))):
            with experts.warming_up(streaming=False):
                self._capture(graphs, batch)
        self.decoder.roll_back(NO_STATE, 0)
        if self.mtp:
            self.mtp.guess(batch := self._buffers.view(1))
            self._guess = graphs.capture(partial(self.mtp.guess, batch)).replay

    def _capture(self, graphs: Graphs, batch: Batch) -> None:
        if batch.has_guesses:
            self._launch(batch)
        logits: list[torch.Tensor] = []
        graph = graphs.capture(lambda: logits.append(self._launch(batch)))
        graph.replay()  # the first replay uploads the graph
        self.graphs[len(batch), batch.has_guesses] = graph.replay, logits[0]
