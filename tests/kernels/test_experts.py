import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ktctl import _kernels
from tests.support.kernels import (
    every_isa,
    every_method,
    make_workers,
    normal,
    pool_sizes,
    random_matrices,
    relative_error,
    rounded_activations,
    seeds,
)

PLAIN, CLAMPED = (1.0, np.inf, 0.0), (1.702, 0.8, 1.0)


class Layer:
    def __init__(self, workers, method="int4", count=5, hidden=96, width=40, gating=PLAIN, seed=0):
        rng = np.random.default_rng(seed)
        rows = 2 * -(-width // 16) * 16
        gate_up, self.gate_up = random_matrices(rng, workers, method, count, rows, hidden)
        down, self.down = random_matrices(rng, workers, method, count, hidden, width)
        self.gate_up_bias, self.down_bias = normal(rng, count, rows) / 4, normal(rng, count, hidden) / 4
        gate_up.set_bias(self.gate_up_bias)
        down.set_bias(self.down_bias)
        self.kernel = _kernels.Experts(gate_up, down, *gating)
        self.method, self.gating = method, gating

    def batch(self, tokens, top_k=3, seed=1):
        rng, (count, hidden, _) = np.random.default_rng(seed), self.down.shape
        ids = rng.integers(-1, count, (tokens, top_k), dtype=np.int32)
        return normal(rng, tokens, hidden), ids, rng.random((tokens, top_k), dtype=np.float32)

    def expected(self, inputs, ids, weights):
        alpha, limit, up_offset = self.gating
        outputs = np.zeros(inputs.shape)
        for expert, down in enumerate(self.down):
            both = (
                rounded_activations(self.method, inputs) @ self.gate_up[expert].T + self.gate_up_bias[expert]
            )
            gate, up = both.reshape(len(inputs), -1, 2, 16).transpose(2, 0, 1, 3).reshape(2, len(inputs), -1)
            gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
            gated = (gate / (1 + np.exp(-alpha * gate)) * (up + up_offset))[:, : down.shape[1]]
            projected = rounded_activations(self.method, gated) @ down.T + self.down_bias[expert]
            outputs += (weights * (ids == expert)).sum(1, keepdims=True) * projected
        return outputs


@every_isa
@every_method
@settings(max_examples=8)
@given(
    seed=seeds,
    pools=pool_sizes,
    shape=st.tuples(st.integers(1, 9), st.integers(1, 300), st.integers(1, 300)),
    tokens=st.integers(1, 40),
    gating=st.sampled_from([PLAIN, CLAMPED]),
)
@example(seed=0, pools=[1], shape=(3, 70, 33), tokens=500, gating=PLAIN)
def test_a_layer_matches_numpy(isa, method, seed, pools, shape, tokens, gating):
    layer = Layer(make_workers(pools, isa), method, *shape, gating, seed)
    batch = layer.batch(tokens, seed=seed)
    # The gated values are rounded again, and one that lies on a boundary may go either way.
    assert relative_error(layer.kernel.forward(*batch), layer.expected(*batch)) < (
        1e-5 if method == "f32" else 1e-3
    )


@every_isa
@every_method
def test_results_depend_on_neither_threads_nor_timing(isa, method):
    layers = [Layer(make_workers(pools, isa), method) for pools in ([1], [40, 9], [2, 1, 1, 2, 1, 1, 1, 2])]
    batch = layers[0].batch(300)
    assert len({layer.kernel.forward(*batch).tobytes() for layer in layers for _ in range(3)}) == 1


@every_isa
@pytest.mark.parametrize("method", ["int4", "int8"])
def test_a_token_gets_the_same_bits_in_any_batch(isa, method):
    layer = Layer(make_workers(isa=isa), method, hidden=330)
    batch = layer.batch(60)
    for size in (1, 4):
        pieces = [layer.kernel.forward(*(part[i : i + size] for part in batch)) for i in range(0, 60, size)]
        assert np.array_equal(np.concatenate(pieces), layer.kernel.forward(*batch))


def test_callers_on_several_threads_take_turns():
    layer = Layer(make_workers([2, 2]))
    batches = [layer.batch(1 + seed % 9, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as executor:
        together = list(executor.map(lambda batch: layer.kernel.forward(*batch), batches))
    assert all(
        np.array_equal(out, layer.kernel.forward(*batch))
        for out, batch in zip(together, batches, strict=True)
    )


def test_layers_are_served_through_flags():
    workers = make_workers()
    layers = [Layer(workers, seed=seed) for seed in range(3)]
    batch, outputs = layers[0].batch(2), np.ones((2, 96), np.float32)
    requested, finished = np.zeros((2, 3), np.int32)
    arguments = [layer.kernel for layer in layers], *batch, outputs, requested, finished, 60
    server = threading.Thread(target=_kernels.serve_layers, args=arguments)
    server.start()
    for index, layer in enumerate(layers):
        assert not finished[index]
        requested[index] = 1
        while server.is_alive() and not finished[index]:
            server.join(0.001)
        assert relative_error(outputs, layer.expected(*batch)) < 1e-3
    server.join()
    assert not requested.any()


def test_a_silent_device_is_released_with_an_error():
    layer = Layer(make_workers())
    requested, finished = np.array([[1, 0, 0], [0, 0, 0]], np.int32)
    outputs = np.zeros((1, 96), np.float32)
    with pytest.raises(TimeoutError, match="layer 1"):
        _kernels.serve_layers([layer.kernel] * 3, *layer.batch(1), outputs, requested, finished, 0.01)
    assert finished.all()
