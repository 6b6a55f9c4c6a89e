"""What a backend lets the planner choose among."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

# A usual request is taken to hold a quarter of the context, but no less than this.
_USUAL_SHARE, _USUAL_TOKENS = 4, 8192
_POOL_STEP = 256
# Fitted to the KL divergences that llama.cpp publishes, from Q5_K_M down to IQ2_XXS.
_KL_PER_SQUARED_ERROR = 2.5


@dataclass(frozen=True)
class Method:
    """One way to hold a given model's weights."""

    name: str
    expert_bytes: float  # for each routed expert weight in RAM
    gpu_expert_bytes: float  # for each routed expert weight in VRAM
    dense_bytes: float  # for each other weight that a token reads
    # What it adds to the checkpoint's own rounding: one expert layer's relative error. 0 is native.
    error: float
    arithmetic: Literal["int8", "float"]  # what the CPU kernels multiply in
    note: str = ""  # a sentence on what it costs or needs
    amx: bool = False  # whether they use AMX tiles where the CPU has them
    float_tiles: bool = False  # whether those multiply in bf16 whatever `arithmetic` is
    decoding_cost: float = 1  # a core's time for each byte of experts, against a plain 4-bit type

    @property
    def bits(self) -> float:
        return 8 * self.expert_bytes

    @property
    def kl(self) -> float:
        """The mean KL divergence of its predictions from the checkpoint's, as estimated from `error`."""
        return _KL_PER_SQUARED_ERROR * self.error**2


@dataclass(frozen=True)
class Offer:
    """A backend's values for one placement key. `auto` takes the first that fits in memory."""

    values: Sequence[Any]
    reason: str  # for the first
    fallback_reason: str = "The preferred value does not fit in memory."
    # What the backend did before it had the key. A lock file or a running server without the key has this.
    legacy: Any = None
    pinnable: Sequence[Any] = ()  # further values, which `auto` never takes
    hint: str = ""  # for the refusal of any other
    by_speed: bool = False  # a later value is taken where it is faster, not where it saves memory
    for_context: "Callable[[int], Offer] | None" = None  # the real offer, where it depends on the context


@dataclass(frozen=True)
class Choices:
    """What the search may try in one mode, on GPUs or on the CPU alone, the preferred value first.

    A value that breaks a rule may be listed: `Backend.check` rejects it.
    """

    on_gpu: bool
    threadpools: Sequence[int]
    chunk_sizes: Sequence[int]
    offers: Mapping[str, Offer]  # every key that is not searched for speed, as the others here are
    tensor_parallel: Sequence[int] = (1,)
    gpu_prefill_thresholds: Sequence[int] = (0,)
    # The key that the search raises until VRAM is full.
    gpu_fill: Literal["gpu_experts", "gpu_expert_layers"] | None = None
    least_fill: int = 0

    def at(self, context: int) -> "Choices":
        offers = {
            key: offer.for_context(context) if offer.for_context else offer
            for key, offer in self.offers.items()
        }
        return replace(self, offers=offers)

    def uses(self, key: str) -> bool:
        """Whether a key that has a default may take another value."""
        searched = {
            "tensor_parallel": max(self.tensor_parallel, default=1) > 1,
            "gpu_prefill_threshold": any(self.gpu_prefill_thresholds),
        }
        return searched.get(key, key == self.gpu_fill or key in self.offers)


def usual_tokens(context: int) -> int:
    return max(context // _USUAL_SHARE, _USUAL_TOKENS)


def kv_caches(*types: str) -> Offer:
    return Offer(
        types,
        "The backend's own type, which loses nothing of note.",
        "The backend's own type does not fit at this context.",
    )


def kv_pool(concurrency: int, *, shared: bool = True) -> Offer:
    """For `kv_tokens`. Any pin from the context up is good, and the planner refuses a smaller one.

    A backend that cannot share a pool gives each request a whole context, as all did before the key.
    """

    def for_context(context: int) -> Offer:
        whole = context * concurrency
        others = (concurrency - 1) * usual_tokens(context)
        sizes = [context + others // part // _POOL_STEP * _POOL_STEP for part in (1, 2, 4)]
        if not shared or concurrency == 1:
            return Offer([whole], "A whole context for each request.", legacy=whole)
        values = list(dict.fromkeys(min(size, whole) for size in (*sizes, context)))
        reason = (
            f"A whole context for each of the {concurrency} requests."
            if values[0] == whole
            else f"Shared: one full context, and {others // (concurrency - 1)} tokens for each other request."
        )
        fallback = f"Shared by the {concurrency} requests. A larger pool does not fit in memory."
        return Offer(values, reason, fallback, legacy=whole)

    return Offer((), "", for_context=for_context)
