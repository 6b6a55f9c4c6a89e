"""Several residual streams, and how Qwen4's layers read them and add to them."""

import torch

from ktctl.engine.runners.torch.kernels.launch import Kernel, ceil_div
from ktctl.engine.runners.torch.kernels.products import Activations, joined_linear, linear
from ktctl.engine.runners.torch.kernels.residual import block_threads
from ktctl.engine.runners.torch.layers.weights import Weights

_norm, _silu, _mix, _sigmoid_as_silu = (
    Kernel("hyper_connections.cu", name)
    for name in ("hyper_norm", "hyper_silu", "hyper_mix", "sigmoid_as_silu")
)


class Streams:
    """A layer leaves its result in `results`. The next norm adds that, so the streams are read only once."""

    def __init__(self, values: torch.Tensor, results: torch.Tensor | None, epsilon: float) -> None:
        """`values` are float32 [tokens, streams, hidden]. Given `results`, each stream starts as those."""
        self.values = values
        self.results = results
        self._epsilon = epsilon
        self._pending = {"results": results, "accumulates": results is None}

    def expect(self, logits: torch.Tensor) -> None:
        """A layer is about to write `results`, which each stream takes by its own logit."""
        self._pending = {
            "results": self.results,
            "accumulates": True,
            "logits": logits,
            "logit_stride": logits.stride(0),
        }

    def norm(self, gain: torch.Tensor | None) -> torch.Tensor:
        """Of each stream on its own. Without a gain it only adds, and what it returns is unset."""
        tokens, streams, hidden = self.values.shape
        outputs = self.values.new_empty((tokens, streams * hidden), dtype=torch.bfloat16)
        _norm(
            (tokens, streams, 1), block_threads(hidden), {}, streams=self.values, hidden=hidden, gain=gain,
            epsilon=self._epsilon, outputs=outputs, **self._pending,
        )  # fmt: skip
        self._pending = {"accumulates": True}
        return outputs


class HyperConnection:
    def __init__(self, weights: Weights, role: str) -> None:
        facts = weights.facts
        self._rank, width = facts.stream_rank, facts.residual_streams * facts.hidden_size
        inject = {} if role.endswith("final") else {f"{role}_mix_inject": facts.residual_streams}
        self._down = weights.joined_roles(width, **{f"{role}_mix_down": self._rank}, **inject)
        self._up = weights.linear(self._rank, None, **{f"{role}_mix_up": width})

    def __call__(self, streams: Streams, gain: torch.Tensor) -> Activations:
        """A layer's input. The streams' `results` are cleared for it to add into."""
        tokens, count, hidden = streams.values.shape
        normed = streams.norm(gain)
        narrow = joined_linear(self._down, Activations(normed))
        activated, outputs = narrow.new_empty((tokens, self._rank)), narrow.new_empty((tokens, hidden))
        _silu(
            (tokens, 1, 1), block_threads(4 * self._rank), {}, inputs=narrow, stride=narrow.stride(0),
            rank=self._rank, scale=1 / count, outputs=activated,
        )  # fmt: skip
        _mix(
            (tokens, ceil_div(hidden, 512), 1), 128, {}, normed=normed, num_streams=count, hidden=hidden,
            logits=linear(self._up, Activations(activated)), outputs=outputs, results=streams.results,
        )  # fmt: skip
        streams.expect(narrow[:, self._rank :])
        return Activations(outputs)


def sigmoid_as_silu(gates: torch.Tensor) -> None:
    """Changes these logits in place, so that their SiLU is what their sigmoid was."""
    tokens, width = gates.shape
    _sigmoid_as_silu(
        (tokens, ceil_div(width, 512), 1), 128, {}, gates=gates, stride=gates.stride(0), width=width
    )
