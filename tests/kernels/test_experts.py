from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.expert_layer import CLAMPED, PLAIN, Layer
from tests.support.kernels import (
    every_isa,
    every_method,
    make_workers,
    pool_sizes,
    relative_error,
    seeds,
)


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
@example(seed=0, pools=[1], shape=(3, 70, 33), tokens=900, gating=PLAIN)  # several waves
@example(seed=0, pools=[2, 1], shape=(4, 16500, 20), tokens=1, gating=PLAIN)  # threads share a token's sum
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
