"""Hands a layer's tokens to the CPU's experts and takes their results back, while the GPU carries on."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ktctl import _kernels
from ktctl.engine.runners.torch.kernels.launch import Kernel
from ktctl.engine.runners.torch.kernels.products import Activations
from ktctl.engine.runners.torch.kernels.residual import block_threads
from ktctl.engine.runners.torch.kernels.routing import Routing
from ktctl.engine.runners.torch.support import STALLED
from ktctl.findings import KtctlError

STALL_SECONDS = 30.0
_SECONDS_PER_TOKEN = 0.05  # more time for a large batch on a slow CPU

_request_experts = Kernel("residual.cu", "request_experts")


class ExpertThread:
    """Calls the kernels, so that their caller can give up on them. A daemon, since they may never return."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._stall: KtctlError | None = None
        threading.Thread(target=self._work, name="experts", daemon=True).start()

    def submit(self, job: Callable[[], Any], tokens: int) -> Callable[[], Any]:
        """Start `job`. Returns a function that waits for its result."""
        if self._stall:  # the old job may wake at any time, and write over a new one's buffers
            raise self._stall
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return partial(self._wait, future, STALL_SECONDS + _SECONDS_PER_TOKEN * tokens)

    def stop(self) -> None:
        self._jobs.put(None)

    def _wait(self, future: Future[Any], seconds: float) -> Any:
        try:
            return future.result(seconds)
        except TimeoutError:
            self._stall = KtctlError(
                STALLED.finding(f"The expert workers gave no answer in {seconds:.0f} s.")
            )
            raise self._stall from None

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)


class CpuOffload:
    """The GPU's kernels set and poll flags in pinned memory, so a pass never waits in Python."""

    def __init__(
        self, layers: Sequence[_kernels.Experts], rows: int, hidden_size: int, top_k: int, place: torch.device
    ) -> None:
        allocate = partial(torch.zeros, pin_memory=place.type == "cuda")
        self.layers = layers
        self._place = place
        self._request = (
            allocate((rows, hidden_size), dtype=torch.float32),
            allocate((rows, top_k), dtype=torch.int32),
            allocate((rows, top_k), dtype=torch.float32),
        )
        self._outputs = allocate((rows, hidden_size), dtype=torch.float32)
        self._requested = allocate(len(layers), dtype=torch.int32)
        self._finished = allocate(len(layers), dtype=torch.int32)
        self._abandoned = allocate(1, dtype=torch.int32)
        self._hints = allocate((len(layers) + 1, top_k), dtype=torch.int32).fill_(-1)
        self._arrivals = torch.zeros(1, dtype=torch.int32, device=place)
        self._arrays = [
            tensor.numpy()
            for tensor in (*self._request, self._outputs, self._requested, self._finished, self._abandoned)
        ]
        self._thread = ExpertThread()
        self.prefetchers: Sequence[_kernels.ExpertPrefetcher] = ()

    def run(self, job: Callable[[], Any]) -> Any:
        return self._thread.submit(job, 0)()

    def hints(self, layer: int) -> torch.Tensor:
        """Where the GPU names the experts that it expects to ask for, for a single token."""
        return self._hints[layer]

    def request(
        self, layer: int, inputs: Activations, routing: Routing, first_rank: int, **cached: torch.Tensor
    ) -> None:
        """Start the CPU on the experts that rank from `first_rank`, but for those that have a slot."""
        (tokens, hidden), (host_inputs, host_ids, host_routing) = inputs.values.shape, self._request
        _request_experts(
            (tokens, 1, 1), block_threads(hidden), {}, inputs=inputs.values, hidden=hidden,
            ranks=routing.ranks, routing=routing.weights, top_k=routing.ranks.shape[1], first_rank=first_rank,
            host_inputs=host_inputs, host_ids=host_ids, host_routing=host_routing, arrivals=self._arrivals,
            requested=self._requested[layer], finished=self._finished[layer], **inputs.norm_arguments,
            **cached,
        )  # fmt: skip

    def results(self, layer: int) -> dict[str, torch.Tensor]:
        """The terms with which `Residual.add` waits for them."""
        return {
            "host_results": self._outputs,
            "finished": self._finished[layer],
            "abandoned": self._abandoned,
        }

    @contextmanager
    def serving(self, tokens: int) -> Iterator[Callable[[], None]]:
        """Answer the one pass that is launched inside the block, after any earlier one.

        Yields a function that waits until it is answered. Call that before waiting for the GPU.
        """
        if self._arrays[-1][0]:
            self.reset()
        answered = self._thread.submit(partial(self._serve, tokens), tokens)

        def wait() -> None:
            with self._abandoning():
                answered()
                if self._arrays[-1][0]:
                    raise KtctlError(STALLED.finding("The GPU gave up waiting for the expert workers."))

        with self._abandoning():
            yield wait

    def reset(self) -> None:
        """After a pass that failed, or one of padding alone, which nobody answers."""
        self.run(lambda: None)
        torch.get_device_module(self._place).synchronize()
        self._requested.zero_()
        self._abandoned.zero_()

    def close(self) -> None:
        self._thread.stop()

    def _serve(self, tokens: int) -> None:
        *rows, requested, finished, abandoned = self._arrays
        if not abandoned[0]:
            inputs, ids, weights, outputs = (array[:tokens] for array in rows)
            # The kernels' own limit is the longer one, so that a stall on either side is reported alike.
            _kernels.serve_layers(
                self.layers, inputs, ids, weights, outputs, requested, finished,
                timeout=4 * STALL_SECONDS, prefetchers=self.prefetchers, hints=self._hints.numpy()[:-1],
            )  # fmt: skip

    @contextmanager
    def _abandoning(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            *_, requested, _, abandoned = self._arrays
            abandoned.fill(1)  # releases the GPU
            requested.fill(1)  # and the thread, if the pass was never launched
            raise
