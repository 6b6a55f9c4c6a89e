"""What the fused runner and the fallback have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from ktctl.engine.config import EngineConfig
from ktctl.engine.kv_cache import Cache, Saved, Store
from ktctl.engine.runner import LAST_DRAWN, NO_SAMPLER, Runner, Step
from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.support import OUT_OF_VRAM
from ktctl.engine.runners.torch.swap_space import SwapSpace
from ktctl.engine.spec import STATES_PER_CACHE
from ktctl.findings import KtctlError
from ktctl.model import ModelFacts

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def on_device(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Runs it without autograd, and explains a full GPU."""

    @wraps(method)
    def wrapped(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        try:
            with torch.inference_mode():
                return method(*arguments, **options)
        except torch.OutOfMemoryError as error:
            raise KtctlError(OUT_OF_VRAM.finding(evidence=[str(error)[:300]])) from error

    return wrapped


class TorchRunner(Runner):
    def __init__(self, config: EngineConfig, facts: ModelFacts) -> None:
        super().__init__(spec.cache_sizes(facts, config))
        self._config = config
        self.vocab_size = facts.vocab_size
        self.swap_space = SwapSpace(self.sizes.ram_bytes)

    @abstractmethod
    def tensors(self, store: Store) -> list[torch.Tensor]:
        """Each is contiguous, and divides evenly among the store's pages or states."""

    @on_device
    def copy_row(self, store: Store, source: int, target: int) -> None:
        for tensor in self._by_row(store):
            tensor[target] = tensor[source]

    @on_device
    def save_rows(self, store: Store, rows: Sequence[int]) -> Saved:
        tensors = self._by_row(store)
        sizes = [len(rows) * tensor.shape[1] for tensor in tensors]
        targets = self.swap_space.take(sum(sizes)).split(sizes)
        return [
            target.view(len(rows), tensor.shape[1]).copy_(tensor[list(rows)])
            for tensor, target in zip(tensors, targets, strict=True)
        ]

    @on_device
    def restore_rows(self, store: Store, rows: Sequence[int], saved: Saved) -> None:
        for tensor, values in zip(self._by_row(store), saved, strict=True):
            tensor[list(rows)] = torch.as_tensor(values).to(tensor.device)

    def _by_row(self, store: Store) -> list[torch.Tensor]:
        """As bytes, since torch cannot index every 8-bit type."""
        count = (
            1 + STATES_PER_CACHE * self.sizes.sequences if store == "states" else getattr(self.sizes, store)
        )
        return [tensor.view(count, -1).view(torch.uint8) for tensor in self.tensors(store) if tensor.numel()]

    def admit(self, steps: Sequence[Step]) -> list[Cache]:
        """Extends the steps' caches. A batch that is refused changes nothing."""
        caches = [self.cache(step.cache) for step in steps]
        config, total = self._config, sum(len(step.tokens) for step in steps)
        if not 0 < len({step.cache for step in steps}) == len(steps) <= config.concurrency:
            raise ValueError(f"a batch takes 1 to {config.concurrency} distinct caches")
        if total > config.chunk_size:
            raise ValueError(f"{total} tokens are more than the chunk size of {config.chunk_size}")
        for step, cache in zip(steps, caches, strict=True):
            if not len(step.tokens) or not 0 <= step.num_logits <= len(step.tokens):
                raise ValueError("a step needs tokens, and no more logits than tokens")
            lowest = 0 if step.sampler == NO_SAMPLER else LAST_DRAWN
            if not lowest <= min(step.tokens) <= max(step.tokens) < self.vocab_size:
                raise ValueError(f"a token is outside the vocabulary of {self.vocab_size}")
            if cache.length + len(step.tokens) > config.context:
                raise ValueError(f"a sequence would outgrow the context of {config.context}")
        if self.shortage({step.cache: len(step.tokens) for step in steps}):
            raise ValueError("the caches are full")
        for step, cache in zip(steps, caches, strict=True):
            self.extend(cache, len(step.tokens))
        return caches
