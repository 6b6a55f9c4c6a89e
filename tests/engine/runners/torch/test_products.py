"""The GPU's products against the C++ unpacker and plain torch."""

import numpy as np
import pytest
import torch

from ktctl import _kernels
from ktctl.engine.runners.torch.experts.gpu import ExpertGroup, add_by_pair, run_in_tiles
from ktctl.engine.runners.torch.kernels import products
from ktctl.engine.runners.torch.kernels.products import Activations, PackedMatrices, dequantize, linear
from ktctl.engine.runners.torch.kernels.residual import Residual
from ktctl.engine.runners.torch.kernels.routing import Routing
from ktctl.model.decoder import Activation
from tests.support.torch_runner import PLACE, placed, random_halves, relative_error

METHODS = ["int4", "int8", "fp8", "bf16"]
EXACT, ROUNDED = 1e-5, 6e-3  # for float32 results, and after up to two roundings to bfloat16


def pack(method, matrix):
    if method != "fp8":
        return _kernels.pack(method, matrix)
    scales = torch.rand(len(matrix), -(-matrix.shape[1] // 128)) / 100 + 0.01
    codes = (torch.tensor(matrix) * 64).to(torch.float8_e4m3fn).view(torch.uint8)
    return _kernels.pack_fp8(codes.numpy(), scales.numpy())


def random_matrices(method, count, rows, columns):
    matrices = (torch.randn(count, rows, columns) / columns**0.5).numpy()
    matrices[:, 1, :256] = 0  # a scale of zero
    packed = np.stack([pack(method, matrix) for matrix in matrices])
    exact = np.stack([_kernels.unpack(method, matrix, rows, columns) for matrix in packed])
    return torch.tensor(packed, device=PLACE), torch.tensor(exact)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("tokens", "experts"), [(1, 4), (5, 4), (15, 4), (35, 4), (110, 3)])
def test_experts_match_their_unpacked_weights(method, tokens, experts):
    hidden_size, width, activation = 296, 40, Activation(alpha=1.702, limit=1.5, up_offset=1.0)
    gate_up, exact_gate_up = random_matrices(method, experts, 96, hidden_size)
    down, exact_down = random_matrices(method, experts, hidden_size, width)
    gate_up_bias, down_bias = torch.randn(experts, 96), torch.randn(experts, hidden_size)
    hidden, weights = random_halves(tokens, hidden_size), torch.randn(tokens, 2)
    ranks = torch.rand(tokens, experts).topk(2).indices
    ranks[0] = torch.tensor([experts - 1, 0])

    def group(own):
        return ExpertGroup(
            own.start,
            PackedMatrices(method, gate_up[own], width, hidden_size, gate_up_bias[own].to(PLACE), activation),
            PackedMatrices(method, down[own], hidden_size, width, down_bias[own].to(PLACE)),
        )

    on_gpu = experts - 1  # the last one is on the CPU
    routing = Routing(ranks.int().to(PLACE), weights.to(PLACE))
    residual = Residual(torch.zeros(tokens, hidden_size, device=PLACE), 1.0, 0.0)
    if tokens <= 8:
        add_by_pair(group(slice(0, on_gpu)), Activations(placed(hidden)), routing, residual, None)
    else:
        results = run_in_tiles(
            [group(slice(0, 1)), group(slice(1, on_gpu))], placed(hidden), routing, experts
        )
        residual.add(
            None, experts=results, ranks=routing.ranks, routing=routing.weights, top_k=2, num_ranks=on_gpu
        )

    projected = torch.einsum("th,tkrh->tkr", hidden, exact_gate_up[ranks]) + gate_up_bias[ranks]
    gate, up = projected.unflatten(-1, (-1, 2, 16)).movedim(-2, 0).flatten(-2)[..., :width]
    gate = gate.clamp(max=1.5)
    gated = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-1.5, 1.5) + 1)
    results = torch.einsum("tkw,tkhw->tkh", gated, exact_down[ranks]) + down_bias[ranks]
    assert (
        relative_error(residual.values, (results * (weights * (ranks < on_gpu))[..., None]).sum(1)) < ROUNDED
    )


def test_every_fp8_code_is_dequantized_exactly():
    codes = np.arange(256, dtype=np.uint8).reshape(2, 128)
    codes[:, -1] = 0  # NaN
    packed = _kernels.pack_fp8(codes, np.array([[1], [0.25]], np.float32))
    matrix = dequantize(PackedMatrices("fp8", torch.tensor(packed, device=PLACE)[None], 2, 128))
    exact = torch.tensor(codes).view(torch.float8_e4m3fn).float() * torch.tensor([[1], [0.25]])
    assert torch.equal(matrix.float().cpu(), exact)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("tokens", "columns"), [(1, 4424), (19, 200), (70, 328)])
def test_dense_products_match(monkeypatch, method, tokens, columns):
    monkeypatch.setattr(products, "_MAX_GEMV_WORK", 0)
    packed, exact = random_matrices(method, 1, 51, columns)
    inputs, bias = random_halves(tokens, columns), random_halves(1, 51)
    weights, expected = (
        PackedMatrices(method, packed, 51, columns, bias.to(PLACE)),
        inputs @ exact[0].T + bias,
    )
    assert (
        relative_error(linear(weights, Activations(placed(inputs)), wide=True, scale=0.5), expected / 2)
        < EXACT
    )
    assert relative_error(linear(weights, Activations(placed(inputs))), expected) < ROUNDED


@pytest.mark.parametrize("tokens", [3, 70])
def test_each_head_takes_its_own_matrix(monkeypatch, tokens):
    monkeypatch.setattr(products, "_MAX_GEMV_WORK", 0)
    packed, exact = random_matrices("bf16", 3, 40, 24)
    inputs = random_halves(tokens, 3, 32)
    outputs = linear(PackedMatrices("bf16", packed, 40, 24), Activations(placed(inputs)[..., :24]))
    assert relative_error(outputs, torch.einsum("thc,hrc->thr", inputs[..., :24], exact)) < ROUNDED


@pytest.mark.parametrize("tokens", [1, 7, 20])
def test_a_sum_into_the_residual_stream_ends_in_the_next_norm(tokens):
    (first, exact_first), (second, exact_second) = (
        random_matrices("int8", 1, *shape) for shape in ((328, 64), (24, 328))
    )
    stream, inputs, gain, gates = (
        torch.randn(tokens, 328),
        random_halves(tokens, 64),
        torch.randn(328),
        torch.randn(tokens, 2),
    )
    residual = Residual(stream.to(PLACE, copy=True), 0.5, 0.25)
    normed = residual.add_product(
        PackedMatrices("int8", first, 328, 64), placed(inputs), gain.to(PLACE), gates.to(PLACE)[:, 1]
    )
    stream += 0.5 * gates[:, 1:].sigmoid() * (inputs @ exact_first[0].T)
    expected = torch.nn.functional.rms_norm(stream, (328,), gain, 0.25) @ exact_second[0].T
    assert relative_error(residual.values, stream) < (EXACT if tokens <= 8 else ROUNDED)
    assert (
        relative_error(linear(PackedMatrices("int8", second, 24, 328), normed, wide=True), expected) < ROUNDED
    )


@pytest.mark.parametrize(("tokens", "columns"), [(1, 2048), (4, 2048), (3, 1224)])
def test_a_kernel_compiled_for_one_shape_gives_the_same_bits(monkeypatch, tokens, columns):
    gate_up = PackedMatrices(
        "int4", random_matrices("int4", 3, 96, columns)[0], 48, columns, activation=Activation()
    )
    down = PackedMatrices("int4", random_matrices("int4", 3, 24, 48)[0], 24, 48)
    dense = PackedMatrices("int4", gate_up.data[:1], 96, columns)
    inputs, ranks = Activations(placed(random_halves(tokens, columns))), torch.rand(tokens, 3).topk(2).indices
    routing = Routing(ranks.int().to(PLACE), torch.rand(tokens, 2).to(PLACE))

    def run(min_weights):
        monkeypatch.setattr(products, "_MIN_OWN_KERNEL_WEIGHTS", min_weights)
        residual = Residual(torch.zeros(tokens, 24, device=PLACE), 1.0, 0.0)
        add_by_pair(ExpertGroup(0, gate_up, down), inputs, routing, residual, None)
        return torch.cat([residual.values, linear(dense, inputs, wide=True)], dim=1)

    general = run(1 << 30)
    assert general[:, 2:].all()
    assert torch.equal(run(0), general)


@pytest.mark.parametrize("width", [768, 1088])
def test_a_token_s_experts_give_the_same_bits_however_their_columns_are_divided(monkeypatch, width):
    """One token's down leaves multiprocessors free, two fill them, and four must take turns."""
    monkeypatch.setattr(products, "_MIN_OWN_KERNEL_WEIGHTS", 0)
    hidden_size, top_k = 16 * products.launcher().multiprocessors, 8
    packed, exact = random_matrices("int4", top_k, hidden_size, width)
    gated, weights = random_halves(4, top_k, width), torch.rand(4, top_k)
    ranks = torch.rand(4, top_k).argsort()

    def run(tokens):
        residual = Residual(torch.zeros(tokens, hidden_size, device=PLACE), 1.0, 0.0)
        residual.add_in_gemv(
            PackedMatrices("int4", packed, hidden_size, width), placed(gated[:tokens].flatten(0, 1)), None,
            "kChoices", tokens, routing=weights.to(PLACE), ranks=ranks.int().to(PLACE), top_k=top_k,
        )  # fmt: skip
        return residual.values

    expected = torch.einsum("tk,tkw,tkhw->th", weights, gated, exact[ranks])
    assert relative_error(together := run(4), expected) < EXACT
    assert all(torch.equal(run(tokens), together[:tokens]) for tokens in (1, 2))
