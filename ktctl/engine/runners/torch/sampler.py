"""Sampling on the GPU, by the rules of `engine/sampling.py`. A sampler is one row of each tensor."""

import secrets
import struct
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.kernels.launch import Kernel, ceil_div
from ktctl.engine.runners.torch.spec import GEMV_TOKENS
from ktctl.engine.sampling import IMPOSSIBLE, MIN_TEMPERATURE, Sampling, Score

# Of `Settings` and `kInPrompt` in kernels/cuda/sampling.cu.
_SETTINGS = struct.Struct("<6f3iQ")
_HAS_MASK = 8
_IN_PROMPT = 1 << 30
_RUN = 256
_LARGEST_FLOAT = float(np.finfo(np.float32).max)

_adjust_logits, _draw_token = Kernel("sampling.cu", "adjust_logits"), Kernel("sampling.cu", "draw_token")


class Samplers:
    def __init__(self, count: int, vocab_size: int, place: torch.device) -> None:
        def zeros(width: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros((count, width), dtype=dtype, device=place)

        self._free = list(range(count))
        self._vocab_size = vocab_size
        self._settings = zeros(_SETTINGS.size // 4)
        self._counts, self._biases = zeros(vocab_size), zeros(vocab_size, torch.float32)
        self._masks = zeros(GEMV_TOKENS * ceil_div(vocab_size, 32)).view(count, GEMV_TOKENS, -1)
        self.top_logprobs: list[int | None] = [None] * count
        self.last_drawn = zeros(1)  # by sampler
        # By sequence of the last batch, or by row if it had guesses.
        self.drawn = self._counts.new_zeros((max(count, GEMV_TOKENS), 1))

    def create(self, settings: Sampling, prompt: Sequence[int], top_logprobs: int | None) -> int:
        sampler, place = self._free.pop(), self._counts.device
        self.top_logprobs[sampler] = top_logprobs
        packed = _SETTINGS.pack(
            settings.temperature if settings.temperature >= MIN_TEMPERATURE else 0,
            settings.top_p, settings.min_p, settings.presence_penalty, settings.frequency_penalty,
            min(settings.repetition_penalty, _LARGEST_FLOAT),
            settings.top_k if 0 < settings.top_k < self._vocab_size else 0, bool(settings.logit_bias), False,
            secrets.randbits(64) if settings.seed is None else settings.seed % 2**64,
        )  # fmt: skip
        self._settings[sampler].copy_(
            torch.frombuffer(bytearray(packed), dtype=torch.int32), non_blocking=True
        )
        self._counts[sampler].zero_()
        if settings.repetition_penalty != 1:
            self._counts[sampler].index_fill_(0, torch.from_numpy(np.unique(prompt)).to(place), _IN_PROMPT)
        if bias := settings.logit_bias:
            self._biases[sampler].zero_()[list(bias)] = torch.tensor(
                list(bias.values()), dtype=torch.float32, device=place
            )
        return sampler

    def release(self, sampler: int) -> None:
        self._free.append(sampler)

    def set_masks(self, sampler: int, masks: Sequence[NDArray[np.int32]]) -> None:
        self._settings[sampler, _HAS_MASK] = bool(masks)
        if masks:
            self._masks[sampler, : len(masks)].copy_(torch.from_numpy(np.stack(masks)))

    def draw(self, batch: Batch, logits: torch.Tensor) -> None:
        """`logits` has a row for each sequence, or for each token of a batch with guesses."""
        for guess_row, own in enumerate(logits.split(1)) if batch.has_guesses else [(-1, logits)]:
            self._draw(batch, own, guess_row)

    def _draw(self, batch: Batch, logits: torch.Tensor, guess_row: int) -> None:
        count, runs, macros = (
            len(logits),
            ceil_div(self._vocab_size, _RUN),
            {"RUN": _RUN, "MASKS": GEMV_TOKENS},
        )
        common = {
            "sequences": batch.sequences, "all_settings": self._settings, "vocabulary": self._vocab_size,
            "counts": self._counts, "adjusted": torch.empty_like(logits),
            "summaries": logits.new_empty((count, runs, 2)), "tokens": batch.tokens, "drawn": self.drawn,
            "guess_row": guess_row,
        }  # fmt: skip
        _adjust_logits(
            (ceil_div(runs, 4), count, 1),
            128,
            macros,
            logits=logits,
            biases=self._biases,
            masks=self._masks,
            **common,
        )
        _draw_token(
            (count, 1, 1), 32 * min(16, ceil_div(runs, 32)), macros,
            candidates=logits.new_empty((*logits.shape, 2)), last_drawn=self.last_drawn,
            **common,
        )  # fmt: skip

    def score(self, sequence: int, logits: torch.Tensor, num_top: int) -> Callable[[], Score]:
        """Starts on the logprobs of the token just drawn. Returns how to read them, once the GPU is done."""
        logprobs = logits.log_softmax(0).clamp_(min=IMPOSSIBLE)
        top = logprobs.topk(min(num_top, len(logprobs)))
        own, values, tokens = (
            tensor.to("cpu", non_blocking=True)
            for tensor in (logprobs[self.drawn[sequence]], top.values, top.indices)
        )
        return lambda: Score(own.item(), list(zip(tokens.tolist(), values.tolist(), strict=True)))
