"""The routers' products. A rounding error changes which experts run, so their weights keep their values."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from ktctl import _kernels
from ktctl.engine.convert import fits_bfloat16
from ktctl.engine.runners.torch.kernels.launch import Kernel
from ktctl.engine.runners.torch.kernels.products import Activations, PackedMatrices, linear
from ktctl.engine.runners.torch.kernels.residual import block_threads
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.engine.runners.torch.spec import GEMV_TOKENS
from ktctl.engine.spec import PANEL_ROWS, TILE_ROWS

_float_router = Kernel("float_router.cu", "float_router")


class Routers:
    """Of several layers, one under another, so that one product can give the next layer's logits too."""

    def __init__(self, layers: Sequence[Weights]) -> None:
        first = layers[0]
        hidden, experts = first.facts.hidden_size, first.facts.num_experts
        self.gates_shared = first.facts.shared_width > 0 and "shared_router" in first
        # The shared expert's gate is one more row.
        rows = {"router": experts} | ({"shared_router": 1} if self.gates_shared else {})
        matrices = [[own.matrix(role, count, hidden) for role, count in rows.items()] for own in layers]
        self._is_packed = all(fits_bfloat16(matrix) for own in matrices for matrix in own)
        self._rows = count = sum(rows.values())
        self.pitch = count + -count % TILE_ROWS * self._is_packed  # from one layer's logits to the next's
        values = np.zeros((len(layers), self.pitch, hidden), np.float32)
        biases = np.zeros(values.shape[:2], np.float32)
        for index, own in enumerate(layers):
            values[index, :count] = np.concatenate([matrix.read() for matrix in matrices[index]])
            biases[index, :count] = np.concatenate([own.bias(*each) for each in rows.items()])
        matrix = values.reshape(-1, hidden)
        self._hidden, self._bias = hidden, first.upload(biases.ravel())
        self._has_bias = bool(biases.any())
        self._matrix = torch.tensor(
            _kernels.pack("bf16", matrix) if self._is_packed else matrix, device=first.place
        )
        self.corrections = None
        if "router_correction" in first:
            self.corrections = first.upload(
                np.stack([own.floats("router_correction", experts) for own in layers])
            )

    def product(self, index: int, with_next: bool) -> Callable[[Activations], torch.Tensor]:
        """It gives logits in float32."""
        start, stop = index * self.pitch, (index + 1 + with_next) * self.pitch
        if not self._is_packed:
            return partial(_multiply, self._matrix[start:stop], self._bias[start:stop])
        packed = PackedMatrices(
            "bf16",
            self._matrix[None, start // PANEL_ROWS : stop // PANEL_ROWS],
            with_next * self.pitch + self._rows,
            self._hidden,
            self._bias[None, start:stop] if self._has_bias else None,
        )
        return partial(linear, packed, wide=True)


def _multiply(matrix: torch.Tensor, bias: torch.Tensor, inputs: Activations) -> torch.Tensor:
    (rows, hidden), tokens = matrix.shape, len(inputs.values)
    if tokens > GEMV_TOKENS:
        return torch.nn.functional.linear(inputs.values.float(), matrix, bias)
    logits = matrix.new_empty((tokens, rows))
    _float_router(
        (rows, tokens, 1), block_threads(hidden // 4), {}, weights=matrix, bias=bias, hidden=hidden,
        inputs=inputs.values, logits=logits, **inputs.norm_arguments,
    )  # fmt: skip
    return logits
