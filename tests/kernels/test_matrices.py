import ml_dtypes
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
    random_packed,
    rounded_activations,
    seeds,
)


@every_isa
@every_method
@settings(max_examples=12)
@given(
    seed=seeds,
    pools=pool_sizes,
    rows=st.integers(1, 200),
    columns=st.integers(1, 700),
    tokens=st.integers(1, 70),
)
@example(seed=0, pools=[1], rows=2100, columns=321, tokens=800)  # the largest tasks
@example(seed=0, pools=[1], rows=3100, columns=513, tokens=1)  # several tiles in one stream
def test_products_are_exact_but_for_float_rounding(isa, method, seed, pools, rows, columns, tokens):
    rng = np.random.default_rng(seed)
    matrices, weights = random_matrices(rng, make_workers(pools, isa), method, 2, rows, columns)
    inputs, bias = normal(rng, tokens, columns), normal(rng, 2, rows)
    matrices.set_bias(bias)
    rounded = rounded_activations(method, inputs)
    error = np.abs(matrices.multiply(inputs, 1) - (rounded @ weights[1].T + bias[1]))
    # A float32 sum is good to a few epsilons of the size of its terms.
    assert (error <= 2e-6 * (np.abs(rounded) @ np.abs(weights[1].T) + np.abs(bias[1]))).all()


@every_isa
@pytest.mark.parametrize("method", ["int4", "int8"])
@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_extreme_values_do_not_saturate(isa, method, tokens):
    signs = np.array([[1], [-1]], np.float32)
    matrices = _kernels.Matrices(make_workers(isa=isa), method, 1, 2, 512)
    matrices.assign(0, _kernels.pack(method, signs * np.ones(512, np.float32)))
    for sign in (1, -1):
        outputs = matrices.multiply(np.full((tokens, 512), sign, np.float32))
        assert outputs == pytest.approx(np.tile(512 * sign * signs.T, (tokens, 1)), rel=1e-6)


@every_isa
@pytest.mark.parametrize("tokens", [1, 4, 20])
def test_every_fp8_code_is_exact(isa, tokens):
    codes = np.array([[code] * 4 for code in range(256) if code & 0x7F != 0x7F], np.uint8)
    matrices = _kernels.Matrices(make_workers(isa=isa), "fp8", 1, *codes.shape)
    matrices.assign(0, _kernels.pack_fp8(codes, np.ones((len(codes), 1), np.float32)))
    outputs = matrices.multiply(np.eye(4, dtype=np.float32)[np.arange(tokens) % 4])
    assert (outputs == codes[:, 0].view(ml_dtypes.float8_e4m3fn).astype(np.float32)).all()


@every_isa
@every_method
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_shows_in_its_own_row_only(isa, method, value):
    rng = np.random.default_rng(0)
    matrices, _ = random_matrices(rng, make_workers(isa=isa), method, 1, 20, 300)
    inputs = normal(rng, 9, 300)
    inputs[4, 299] = value
    assert np.isfinite(matrices.multiply(inputs)).any(axis=1).tolist() == [row != 4 for row in range(9)]


@settings(max_examples=20)
@given(pools=pool_sizes, rows=st.integers(1, 400))
def test_pools_hold_each_row_once_as_read_from_a_file(tmp_path_factory, pools, rows):
    rng = np.random.default_rng(0)
    stack = np.stack([random_packed(rng, "int4", rows, 100) for _ in range(3)])
    path = tmp_path_factory.mktemp("stack") / "weights"
    path.write_bytes(b"head" + stack.tobytes())
    matrices = _kernels.Matrices(make_workers(pools), "int4", 2, rows, 100)
    with path.open("rb") as file:
        matrices.read(file.fileno(), [4 + 2 * stack[0].nbytes, 4])
    firsts, views = zip(*matrices.slices(), strict=True)
    del matrices
    assert np.array_equal(np.concatenate(views, axis=1), stack[[2, 0]])
    assert list(firsts) == np.cumsum([0, *(view.shape[1] for view in views[:-1])]).tolist()
    for size, view in zip(pools, views, strict=True):
        assert abs(view.shape[1] - stack.shape[1] * size / sum(pools)) <= 2


def test_a_short_or_unreadable_file_raises(tmp_path):
    matrices = _kernels.Matrices(make_workers(), "int8", 1, 64, 64)
    (tmp_path / "short").write_bytes(bytes(100))
    with (tmp_path / "short").open("rb") as file, pytest.raises(ValueError, match="ends before"):
        matrices.read(file.fileno(), [0])
    with pytest.raises(OSError, match="Bad file descriptor"):
        matrices.read(-1, [0])
