"""The C++ kernels. Bad sizes raise ValueError, and every long call releases the GIL."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Ints = NDArray[np.int32]
_Bytes = NDArray[np.uint8]

def available_isas() -> list[str]:
    """What this CPU can run, slowest first, out of portable, neon, avx2, avx512, avx512_bf16 and amx."""

def read_bandwidth(cpus: Sequence[int], size: int, seconds: float) -> float:
    """Bytes a second, from one thread on each CPU reading its own share of `size` bytes."""

def packed_shape(method: str, rows: int, columns: int) -> tuple[int, int]:
    """Panels, and bytes a panel."""

def pack(method: str, matrix: _Floats, isa: str = "auto") -> _Bytes:
    """The same bytes with any `isa`. Raises FloatingPointError for a weight that is not finite."""

def pack_fp8(codes: _Bytes, scales: _Floats) -> _Bytes:
    """Pack e4m3 codes exactly. `scales` has one value for each row and 128 columns."""

def rearrange(
    method: str,
    type: str,
    blocks: _Bytes,
    columns: int,
    places: _Ints,
    packed: _Bytes,
    factor: float = 1.0,
    codebook: _Bytes | None = None,
) -> None:
    """Write rows of `weights.matrices.Blocks` exactly, as the rows of `packed` that `places` lists.

    Raises FloatingPointError for a scale or a weight that is not finite.
    """

def unpack(method: str, packed: _Bytes, rows: int, columns: int) -> _Floats: ...

class Workers:
    def __init__(self, pools: Sequence[Sequence[int]], nodes: Sequence[int] = (), isa: str = "auto") -> None:
        """A thread on each listed CPU. `nodes` binds each pool's weights; -1 or none leaves them unbound."""
    @property
    def isa(self) -> str: ...
    @property
    def thread_count(self) -> int: ...
    @property
    def warnings(self) -> list[str]:
        """Pinning and binding that the system did not allow."""

class Matrices:
    """A stack of packed matrices of one shape. Each pool holds its own rows of every one."""

    def __init__(self, workers: Workers, method: str, count: int, rows: int, columns: int) -> None: ...
    def assign(self, index: int, packed: _Bytes) -> None: ...
    def read(self, descriptor: int, offsets: Sequence[int]) -> None:
        """Fill each matrix from its offset in a file."""
    def set_bias(self, bias: _Floats) -> None:
        """A value for each matrix and row."""
    def slices(self) -> list[tuple[int, _Bytes]]:
        """For each pool, its first panel and a view of its memory as [count, panels, bytes a panel]."""
    def multiply(self, inputs: _Floats, index: int = 0) -> _Floats: ...

class Experts:
    """One layer's routed experts. `gate_up` alternates 16 gate rows and 16 up rows."""

    def __init__(
        self,
        gate_up: Matrices,
        down: Matrices,
        alpha: float = 1.0,
        limit: float = ...,
        up_offset: float = 0.0,
        wave_rows: int = ...,
        cubic: float = 0.0,
    ) -> None:
        """g * sigmoid(alpha * g + cubic * g^3) * (u + up_offset), with g <= `limit` and u within it."""
    def forward(
        self, inputs: _Floats, ids: _Ints, weights: _Floats, outputs: _Floats | None = None
    ) -> _Floats:
        """The weighted sum of each token's experts. An id of -1 is skipped."""

class ExpertPrefetcher:
    """Guesses a layer's experts from an earlier layer's input."""

    def __init__(self, router: Matrices, indices: Sequence[int], corrections: Sequence[float] = ()) -> None:
        """`indices` has each expert's number in the CPU's stack, or -1. `corrections` add to the sigmoids."""

    def predict(self, inputs: _Floats, top_k: int) -> list[int]:
        """Those of one token's `top_k` likeliest experts that are in the stack, likeliest first."""

def serve_layers(
    layers: Sequence[Experts],
    inputs: _Floats,
    ids: _Ints,
    weights: _Floats,
    outputs: _Floats,
    requested: _Ints,
    finished: _Ints,
    timeout: float,
    prefetchers: Sequence[ExpertPrefetcher] = (),
    hints: _Ints | None = None,
) -> None:
    """For each layer in turn: wait for `requested[i]`, clear it, fill `outputs` and set `finished[i]` to 1.

    A request of 2 is only cleared. It spends a single token's waits reading likely experts into cache: those
    that a layer's prefetcher predicts, or those in its row of `hints`, which it sets back to -1.

    On any error while serving, a wait of over `timeout` seconds included, it sets every remaining `finished`
    flag, so that a device waiting on them is released, and raises.
    """

PAGE_TOKENS: int

class Segment:
    """`tokens` more tokens of a sequence that has `start` of them, and the pages that it owns."""

    def __init__(self, start: int, tokens: int, pages: Sequence[int]) -> None: ...

class Attention:
    """Causal grouped-query attention, with its paged half-precision cache."""

    def __init__(
        self, workers: Workers, layers: int, query_heads: int, kv_heads: int, head_size: int, pages: int
    ) -> None: ...
    def forward(self, layer: int, segments: Sequence[Segment], qkv: _Floats, scale: float) -> _Floats: ...
    def copy_page(self, source: int, target: int) -> None: ...
    @property
    def page_bytes(self) -> int: ...
    def read_page(self, index: int, bytes: _Bytes) -> None: ...
    def write_page(self, index: int, bytes: _Bytes) -> None: ...

class DecoderOptions:
    def __init__(
        self,
        rope_frequencies: Sequence[float],
        rope_scale: float,
        norm_epsilon: float,
        attention_scale: float,
        embedding_scale: float,
        residual_scale: float,
        logit_scale: float,
        qkv_limit: float,
        top_k: int,
        normalize_top_k: bool,
    ) -> None: ...

class DecoderLayer:
    """kernels/src/decoder.h says what each part may be."""

    def __init__(
        self,
        attention_norm: Sequence[float],
        mlp_norm: Sequence[float],
        query_norm: Sequence[float],
        key_norm: Sequence[float],
        query_key: Matrices,
        value: Matrices,
        output: Matrices,
        router: Matrices | None,
        routed: Experts | None,
        shared: Experts | None,
    ) -> None: ...

class Decoder:
    def __init__(
        self,
        attention: Attention,
        embeddings: Matrices,
        layers: Sequence[DecoderLayer],
        final_norm: Sequence[float],
        head: Matrices,
        options: DecoderOptions,
    ) -> None: ...
    def forward(self, tokens: Sequence[int], segments: Sequence[Segment], wanted: Sequence[int]) -> _Floats:
        """Logits for the rows of the batch that `wanted` lists in rising order."""
