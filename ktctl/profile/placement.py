"""The placement keys, each declared once.

The profile's schema, the lock file, the plan's table, the wizard and `tune` follow from `Placement`.
"""

from dataclasses import MISSING, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import Field, create_model

from ktctl.documents.values import COUNTED, FOLDED, Count, PositiveCount, Section, Spelling, Word, fold
from ktctl.profile.values import AUTO, OFF

Threads = Annotated[int, Field(ge=1, le=8192), COUNTED]
Pools = Annotated[int, Field(ge=1, le=256), COUNTED]
Gpus = Annotated[int, Field(ge=1, le=64), COUNTED]
Threshold = Annotated[Count | None, OFF]
Drafts = Annotated[int, Field(ge=1, le=64), COUNTED]

_DRAFTS = (
    "the bundled backend's native runner and fused layers, and llama.cpp in a build that has --spec-type"
)

# Tools that rewrite YAML turn `on` and `off` into booleans.
_SWITCH = Spelling(
    lambda value: {"true": "on", "false": "off"}.get(fold(str(value)), fold(value)), {"type": "boolean"}
)


@dataclass(frozen=True)
class Key:
    accepts: Any  # the type of a pin
    description: str
    needs_gpu: bool = False
    tuned: bool = False  # `tune` tries other values
    fixes_weights: bool = False  # it stays as locked even when the rest of the lock no longer fits
    applies_to: str = ""  # for the refusal of a pin elsewhere


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Every `auto` resolved, in the order that a plan shows. A key that is not used keeps its default.

    A new key's default is None, which is also how older lock files read: see `Offer.legacy`.
    """

    method: Annotated[
        str,
        Key(
            Word,
            "The quantization: int4, int8, fp8 or bf16, or a backend's own name (AMXINT4, Q4_K_M).",
            fixes_weights=True,
        ),
    ]
    threads: Annotated[int, Key(Threads, "CPU worker threads, over all pools.", tuned=True)]
    threadpools: Annotated[
        int,
        Key(
            Pools,
            "Groups of threads, each with its own share of the weights; usually one for each NUMA node.",
            tuned=True,
            fixes_weights=True,
        ),
    ]
    gpu_experts: Annotated[
        int, Key(Count, "Experts of each MoE layer that live on the GPU.", needs_gpu=True, tuned=True)
    ] = 0
    gpu_expert_layers: Annotated[
        int,
        Key(Count, "Whole layers of experts that llama.cpp puts on the GPUs.", needs_gpu=True, tuned=True),
    ] = 0
    chunk_size: Annotated[int, Key(PositiveCount, "Prompt tokens processed at a time.", tuned=True)]
    tensor_parallel: Annotated[int, Key(Gpus, "GPUs that share each dense layer.", needs_gpu=True)] = 1
    gpu_prefill_threshold: Annotated[
        int,
        Key(
            Threshold,
            "From this many prompt tokens up, experts stream to the GPU. 0 is off.",
            needs_gpu=True,
            tuned=True,
        ),
    ] = 0
    kv_cache: Annotated[str, Key(Word, "The data type of the KV cache.")]
    dense_method: Annotated[
        str | None,
        Key(
            Annotated[Literal["bf16", "fp8", "int8", "int4"], FOLDED],
            "How the bundled backend holds the dense layers and the head on a GPU: bf16, fp8, int8 or int4.",
            needs_gpu=True,
            fixes_weights=True,
            applies_to="the bundled backend on a GPU, with a model family that has fused layers",
        ),
    ] = None
    kv_tokens: Annotated[
        int | None,
        Key(PositiveCount, "Tokens in the KV cache, which all requests share. At least `context`."),
    ] = None
    cache_ram_mib: Annotated[
        int | None,
        Key(
            Threshold,
            "MiB of RAM for idle conversations that the KV cache has no room for. 0 is off.",
            applies_to="the bundled backend",
        ),
    ] = None
    expert_cache: Annotated[
        str | None,
        Key(
            Annotated[Literal["on", "off"], _SWITCH],
            "Whether VRAM keeps the experts that were used last. When on, gpu_experts is the cache's size.",
            needs_gpu=True,
            tuned=True,
            applies_to="the bundled backend on a GPU, and llama.cpp in a build that has --moe-cache-mib",
        ),
    ] = None
    resident_experts: Annotated[
        int | None,
        Key(
            Count,
            "Of gpu_experts, those that stay in the cache for good, and so need no RAM.",
            needs_gpu=True,
            tuned=True,
            applies_to="the bundled backend's expert cache",
        ),
    ] = None
    draft: Annotated[
        str | None,
        Key(
            Annotated[Literal["off", "ngram", "mtp"], _SWITCH],
            "Where guesses of the next tokens come from: off, ngram (the text so far) or mtp (the model).",
            tuned=True,
            applies_to=_DRAFTS,
        ),
    ] = None
    draft_tokens: Annotated[
        int | None,
        Key(
            Drafts,
            "The most tokens guessed at a time.",
            applies_to=_DRAFTS,
        ),
    ] = None

    context: int
    on_gpu: bool  # whether attention and the dense layers run on GPUs

    def settings(self) -> dict[str, Any]:
        """The values as a profile would pin them."""
        return {key: getattr(self, key) for key in KEYS}


KEYS: dict[str, Key] = {
    field.name: note for field in fields(Placement) for note in get_args(field.type) if isinstance(note, Key)
}
DEFAULTS = {field.name: field.default for field in fields(Placement) if field.default is not MISSING}
OPTIONAL_KEYS = {name for name, default in DEFAULTS.items() if default is None}
WEIGHT_KEYS = tuple(name for name, key in KEYS.items() if key.fixes_weights)


class _Pins(Section):
    @property
    def pins(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


if TYPE_CHECKING:

    class PlacementSettings(_Pins):
        def __getattr__(self, key: str) -> Any: ...

else:
    PlacementSettings = create_model(
        "PlacementSettings",
        __doc__="How the model is laid out on the machine. "
        "The planner solves the rest around whatever is pinned.",
        __base__=_Pins,
        **{
            name: (Annotated[key.accepts | None, AUTO], Field(None, description=key.description))
            for name, key in KEYS.items()
        },
    )
