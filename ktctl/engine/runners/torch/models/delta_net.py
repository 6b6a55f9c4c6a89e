"""Gated DeltaNet: a recurrent state in place of a KV cache."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from ktctl.engine.runners.torch import spec
from ktctl.engine.runners.torch.batch import Batch
from ktctl.engine.runners.torch.kernels.delta_chunks import run_chunks
from ktctl.engine.runners.torch.kernels.launch import Kernel, ceil_div
from ktctl.engine.runners.torch.kernels.products import Activations, joined_linear
from ktctl.engine.runners.torch.layers.hyper_connections import sigmoid_as_silu
from ktctl.engine.runners.torch.layers.weights import Weights
from ktctl.engine.spec import SNAPSHOT_MARGIN, STATES_PER_CACHE
from ktctl.model.facts import DeltaNet
from ktctl.weights.matrices import Matrix, RowSlice

_step, _convolve, _gate, _roll_back = (
    Kernel("delta_net.cu", f"delta_{name}") for name in ("step", "convolve", "gate", "roll_back")
)


class GatedDeltaNet:
    def __init__(self, weights: Weights, shape: DeltaNet) -> None:
        self.shape, heads = shape, shape.value_heads
        self._inputs = weights.joined(_projections(weights, shape))
        self.output = weights.linear(shape.value_channels, delta_output=weights.facts.hidden_size)
        self._decay = {
            "taps": weights.upload(
                weights.floats("delta_conv", shape.channels, 1, shape.conv_kernel)[:, 0].T
            ),
            "rates": weights.upload(np.exp(weights.floats("delta_a_log", heads))),
            "rate_biases": weights.upload(weights.floats("delta_dt_bias", heads)),
        }
        self._gates_by_sigmoid = weights.config.sigmoid_delta_gate
        self._norm = {
            "gain": weights.upload(weights.floats("delta_norm", shape.value_dim)),
            "epsilon": weights.config.norm_epsilon,
        }
        rows = 1 + STATES_PER_CACHE * spec.cache_sizes(weights.facts, weights.engine).sequences
        self.states = torch.zeros((rows, shape.state_size), device=weights.place)
        self.rings = self.states.new_zeros(
            (rows, spec.CONV_RING_TOKENS, shape.channels), dtype=torch.bfloat16
        )
        self.updates = self.states.new_zeros((SNAPSHOT_MARGIN, heads, shape.key_dim + shape.value_dim + 1))
        self.macros = {
            "KEY_HEADS": shape.key_heads, "VALUE_HEADS": heads, "KEY": shape.key_dim,
            "VALUE": shape.value_dim, "TILED_OUTPUT": int(shape.tiled_output),
            "TAPS": shape.conv_kernel, "RING": spec.CONV_RING_TOKENS, "SNAPSHOT_MARGIN": SNAPSHOT_MARGIN,
        }  # fmt: skip

    def __call__(self, hidden: Activations, batch: Batch) -> torch.Tensor:
        shape, macros, tokens, heads = self.shape, self.macros, len(batch), self.shape.value_heads
        inputs = joined_linear(self._inputs, hidden)
        if self._gates_by_sigmoid:
            sigmoid_as_silu(inputs.narrow(1, shape.channels, shape.value_channels))
        outputs = inputs.new_empty((tokens, shape.value_channels))
        common = {
            "tokens": batch.tokens,
            "sequences": batch.sequences,
            "inputs": inputs,
            "stride": inputs.stride(0),
        }
        if tokens > SNAPSHOT_MARGIN:
            convolved, gates = (
                inputs.new_empty((tokens, shape.channels)),
                self.states.new_empty((tokens, heads, 2)),
            )
            grid = tokens, ceil_div(2 * shape.key_heads + heads, 8), 1
            _convolve(
                grid, 256, macros, rings=self.rings, convolved=convolved, gates=gates, **common, **self._decay
            )
            run_chunks(shape, batch, convolved, gates, self.states, outputs)
            _gate((tokens, ceil_div(heads, 8), 1), 256, macros, outputs=outputs, **common, **self._norm)
        _step(
            (heads, len(batch.sequences), 1), 4 * shape.value_dim, macros, states=self.states,
            rings=self.rings, updates=self.updates if batch.has_guesses else None,
            outputs=outputs, **common, **self._decay, **self._norm,
        )  # fmt: skip
        return outputs


class Rollback:
    """Redoes the first tokens of a batch with guesses from the state before it, in all layers at once."""

    def __init__(self, layers: Sequence[GatedDeltaNet]) -> None:
        self._first = layers[0]
        addresses = [(layer.states.data_ptr(), layer.updates.data_ptr()) for layer in layers]
        self._layers = torch.tensor(addresses, device=layers[0].states.device)

    def __call__(self, state: int, kept: int) -> None:
        shape = self._first.shape
        _roll_back(
            (shape.value_heads, len(self._layers), 1), 4 * shape.value_dim, self._first.macros,
            layers=self._layers, row=state, kept=kept,
        )  # fmt: skip


def _projections(weights: Weights, shape: DeltaNet) -> list[Matrix]:
    """In the order of queries, keys, values, z, b and a."""
    hidden, heads = weights.facts.hidden_size, shape.value_heads

    def plain(**rows: int) -> list[Matrix]:
        return [weights.matrix(role, count, hidden) for role, count in rows.items()]

    def regrouped(role: str, *widths: int) -> list[Matrix]:
        """Qwen3-Next keeps each key head's rows together."""
        matrix, starts = (
            weights.matrix(role, shape.key_heads * sum(widths), hidden),
            accumulate(widths, initial=0),
        )
        return [
            RowSlice(matrix, head * sum(widths) + start, width, 1)
            for start, width in zip(starts, widths, strict=False)
            for head in range(shape.key_heads)
        ]

    group = heads // shape.key_heads
    values = group * shape.value_dim
    if "delta_qkv" in weights:
        wide = plain(delta_qkv=shape.channels, delta_z=shape.value_channels)
    else:
        wide = regrouped("delta_qkvz", shape.key_dim, shape.key_dim, values, values)
    return wide + (
        plain(delta_b=heads, delta_a=heads) if "delta_b" in weights else regrouped("delta_ba", group, group)
    )
