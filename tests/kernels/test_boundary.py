"""Bad input raises; nothing reaches the arithmetic."""

import numpy as np
import pytest

from ktctl import _kernels as k
from tests.support.kernels import make_workers

WORKERS = make_workers([1])


def floats(*shape):
    return np.zeros(shape, np.float32)


def matrices(rows=32, columns=8, count=2, workers=WORKERS):
    return k.Matrices(workers, "int8", count, rows, columns)


def experts():
    return k.Experts(matrices(32, 8), matrices(8, 16))


def attention():
    return k.Attention(WORKERS, 1, 2, 1, 4, 2)


def decoder(top_k=1, frequencies=(1, 0.1), **changes):
    parts = {"attention_norm": [1] * 8, "mlp_norm": [1] * 8, "query_norm": [], "key_norm": [], "shared": None}
    parts |= {
        "query_key": matrices(12),
        "value": matrices(4),
        "output": matrices(8),
        "router": matrices(2),
        "routed": experts(),
    }
    options = k.DecoderOptions(frequencies, 1, 1e-6, 1, 1, 1, 1, np.inf, top_k, True)
    return k.Decoder(
        attention(), matrices(5), [k.DecoderLayer(**parts | changes)], [1] * 8, matrices(5), options
    )


def test_the_unchanged_inputs_are_accepted():
    assert decoder().forward([4, 0], [k.Segment(62, 2, [1])], [1]).tolist() == [[0] * 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: k.Workers([]), "number of threads"),
        (lambda: k.Workers([[0], []]), "CPUs in a pool"),
        (lambda: k.Workers([[-1]]), "not a CPU"),
        (lambda: k.Workers([[0]], [0, 1]), "as many nodes"),
        (lambda: k.Workers([[0]], isa="sse9"), "use one of auto, portable"),
        (lambda: k.read_bandwidth([0], 5, 0), "between 1 MiB"),
        (lambda: k.pack("int3", floats(1, 1)), "unknown method"),
        (lambda: k.pack("int4", floats(0, 4)), "number of rows"),
        (lambda: k.pack("fp8", floats(1, 4)), "pack_fp8"),
        (lambda: k.pack_fp8(np.zeros((2, 129), np.uint8), floats(2, 1)), "scales must be 2 x 2"),
        (lambda: k.unpack("int4", k.pack("int8", floats(2, 2)), 2, 2), "packed matrix must be"),
        (lambda: matrices(columns=-3), "number of columns"),
        (lambda: matrices(count=0), "number of matrices"),
        (lambda: matrices().assign(2, k.pack("int8", floats(32, 8))), "no matrix 2"),
        (lambda: matrices().assign(0, k.pack("int8", floats(33, 8))), "packed matrix must be"),
        (lambda: matrices().read(0, [0]), "as many offsets"),
        (lambda: matrices().read(0, [0, -1]), "not an offset"),
        (lambda: matrices().set_bias(floats(2, 31)), "bias must be 2 x 32"),
        (lambda: matrices().multiply(floats(1, 9)), "inputs must be 1 x 8"),
        (lambda: matrices().multiply(floats(1, 8), -1), "no matrix -1"),
        (lambda: k.Experts(matrices(32, 8), matrices(8, 17)), "need 64 rows"),
        (lambda: k.Experts(matrices(32, 8), matrices(9, 16)), "8 columns"),
        (lambda: k.Experts(matrices(32, 8), matrices(8, 16, 3)), "2 experts"),
        (lambda: k.Experts(matrices(32, 8), matrices(8, 16, workers=make_workers())), "different workers"),
        (lambda: experts().forward(floats(1, 8), np.int32([[2]]), floats(1, 1)), "no expert 2"),
        (lambda: experts().forward(floats(1, 8), np.int32([[-2]]), floats(1, 1)), "no expert -2"),
        (lambda: experts().forward(floats(2, 8), np.int32([[0]]), floats(2, 1)), "ids must be 2 x 1"),
        (lambda: experts().forward(floats(1, 8), np.int32([[0]]), floats(1, 2)), "weights must be"),
        (lambda: k.Attention(WORKERS, 1, 3, 2, 4, 1), "evenly"),
        (lambda: k.Attention(WORKERS, 1, 1, 1, 513, 1), "head size"),
        (lambda: attention().forward(1, [k.Segment(0, 1, [0])], floats(1, 16), 1), "no layer 1"),
        (lambda: attention().forward(0, [k.Segment(64, 1, [0])], floats(1, 16), 1), "do not fit 1 pages"),
        (lambda: attention().forward(0, [k.Segment(-1, 1, [0])], floats(1, 16), 1), "do not fit"),
        (lambda: attention().forward(0, [k.Segment(0, 1, [2])], floats(1, 16), 1), "no page 2"),
        (lambda: attention().forward(0, [k.Segment(0, 2, [0])], floats(1, 16), 1), "qkv must be 2 x 16"),
        (lambda: attention().copy_page(0, 2), "cannot be copied"),
        (lambda: decoder(top_k=3), "3 of 2 experts"),
        (lambda: decoder(frequencies=[1]), "RoPE frequencies"),
        (lambda: decoder(query_key=matrices(16)), "query_key must be 12 x 8"),
        (lambda: decoder(value=matrices(5)), "value must be 4 x 8"),
        (lambda: decoder(router=matrices(3)), "router must be 2 x 8"),
        (lambda: decoder(router=None), "go together"),
        (lambda: decoder(mlp_norm=[1]), "norms need 8"),
        (lambda: decoder(key_norm=[1] * 3), "one head or all"),
        (lambda: decoder().forward([5], [k.Segment(0, 1, [0])], []), "no token 5"),
        (lambda: decoder().forward([0, 0], [k.Segment(0, 1, [0])], []), "hold 1 tokens"),
        (lambda: decoder().forward([0], [k.Segment(0, 1, [0])], [1]), "rising rows"),
        (lambda: decoder().forward([], [], []), "number of tokens"),
    ],
)
def test_bad_sizes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_missing_objects_and_impossible_sizes_raise():
    with pytest.raises(TypeError):
        decoder(value=None)
    with pytest.raises(TypeError):
        matrices(workers=None)
    with pytest.raises(MemoryError):
        matrices(1 << 22, 1 << 22, 1 << 16)
