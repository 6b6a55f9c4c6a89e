import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ktctl import _kernels
from tests.support.kernels import every_isa, make_workers, normal, pool_sizes, seeds


def expected_attention(qkv, kv_heads, group, size, scale):
    heads = qkv.reshape(len(qkv), -1, size).transpose(1, 0, 2)
    queries, cached = np.split(heads, [kv_heads * group])
    keys, values = np.split(cached.astype(np.float16).astype(np.float64).repeat(group, axis=0), 2)
    scores = np.where(np.tri(len(qkv)), queries @ keys.transpose(0, 2, 1) * scale, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ values).transpose(1, 0, 2).reshape(len(qkv), -1)


def run_in_chunks(attention, qkv, pages, chunks, scale):
    starts = np.cumsum([0, *chunks])
    outputs = [
        attention.forward(1, [_kernels.Segment(start, size, pages)], qkv[start : start + size], scale)
        for start, size in zip(starts.tolist(), chunks, strict=False)
    ]
    return np.concatenate(outputs)


@every_isa
@settings(max_examples=15)
@given(
    seed=seeds,
    pools=pool_sizes,
    heads=st.tuples(st.integers(1, 3), st.integers(1, 7), st.integers(1, 130)),
    chunks=st.lists(st.integers(1, 8) | st.integers(1, 150), min_size=1, max_size=5),
    scale=st.sampled_from([0.1, 3.0]),
)
@example(seed=0, pools=[2, 2], heads=(2, 2, 64), chunks=[254, 5, 300, 1, 1], scale=0.1)
def test_attention_matches_numpy_and_any_chunking_gives_the_same_bits(isa, seed, pools, heads, chunks, scale):
    rng, (kv_heads, group, size) = np.random.default_rng(seed), heads
    attention = _kernels.Attention(make_workers(pools, isa), 2, kv_heads * group, kv_heads, size, 12)
    qkv = normal(rng, sum(chunks), (group + 2) * kv_heads * size)
    outputs = run_in_chunks(attention, qkv, rng.permutation(12).tolist(), chunks, scale)
    assert np.abs(outputs - expected_attention(qkv, *heads, scale)).max() < 3e-4
    assert np.array_equal(outputs, run_in_chunks(attention, qkv, list(range(12)), [len(qkv)], scale))


@every_isa
def test_sequences_of_a_batch_do_not_meet_and_copies_continue(isa):
    qkv = normal(np.random.default_rng(0), 80, 8 * 24)
    attention = _kernels.Attention(make_workers(isa=isa), 1, 4, 2, 24, 6)
    attention.forward(0, [_kernels.Segment(0, 64, [page]) for page in (2, 5)], np.full((128, 192), np.nan), 1)
    together = attention.forward(0, [_kernels.Segment(0, 70, [3, 0]), _kernels.Segment(0, 10, [2])], qkv, 0.2)
    apart = np.concatenate([expected_attention(part, 2, 2, 24, 0.2) for part in (qkv[:70], qkv[70:])])
    assert np.abs(together - apart).max() < 1e-5
    attention.copy_page(3, 4)
    attention.copy_page(0, 5)
    assert np.array_equal(
        attention.forward(0, [_kernels.Segment(69, 1, [4, 5])], qkv[69:70], 0.2), together[69:70]
    )


@every_isa
def test_the_cache_rounds_as_ieee_half_precision(isa):
    values = np.array([0, 6e-8, 3e-8, 2.9e-8, 6.1e-5, 1 + 2**-11, 1 + 3 * 2**-11, 65504, -1e-6], np.float32)
    attention = _kernels.Attention(make_workers(isa=isa), 1, 1, 1, len(values), 1)
    qkv = np.concatenate([np.zeros(2 * len(values), np.float32), values])[None]
    assert (attention.forward(0, [_kernels.Segment(0, 1, [0])], qkv, 1) == values.astype(np.float16)).all()
