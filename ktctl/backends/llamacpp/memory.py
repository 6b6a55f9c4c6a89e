"""What llama-server allocates, and which GPU gets which layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ktctl.backends.arguments import value_of
from ktctl.backends.interface import PlanInputs
from ktctl.backends.llamacpp import expert_cache
from ktctl.backends.llamacpp.binary import Binary
from ktctl.backends.llamacpp.devices import gpus_in_use
from ktctl.backends.llamacpp.files import Gguf, gguf_of, projector_of
from ktctl.backends.llamacpp.options import MemoryOptions, options_for
from ktctl.backends.llamacpp.quants import REPACKED_TYPES
from ktctl.backends.memory import Item, total
from ktctl.model.facts import Layer
from ktctl.profile.placement import Placement
from ktctl.units import GIB, MIB

KV_ELEMENT_BYTES = {
    "f16": 2,
    "bf16": 2,
    "f32": 4,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}
CHECKPOINTS = 4  # of windows and recurrent state, for each slot; the server's default is 32

# Rounded up from the builds of April 2025 and January 2026 that made these changes.
_FIRST_WITH_LATENT_CACHE = 5200
_FIRST_WITHOUT_LATENT_VALUES = 7900
_KV_PADDING = 256
_CUDA_RUNTIME = 512 * MIB
_CUDA_HOST_RAM = 768 * MIB
_SERVER_RAM = 64 * MIB
_VOCABULARY_ENTRY = 400
_PROJECTOR_BUFFERS = GIB  # for the largest image; not measured
_FLOAT = 4
_LARGEST_TENSOR_SHARE = 0.42  # of a layer's experts: the down projection often has more bits


@dataclass(frozen=True)
class LayerSplit:
    """Whole layers over the GPUs, by position in the share. The output layer is on the last."""

    layers: Sequence[range]
    items: Sequence[Sequence[Item]]  # all but routed experts
    expert_order: Sequence[tuple[int, int]]  # (GPU, layer): the first n are where n expert layers go


def has_latent_cache(gguf: Gguf, binary: Binary) -> bool:
    return gguf.contents.latent_cache and not binary.is_before(_FIRST_WITH_LATENT_CACHE)


def slot_tokens(context: int) -> int:
    return -(-context // _KV_PADDING) * _KV_PADDING


def pool_tokens(inputs: PlanInputs, placement: Placement) -> int | None:
    """Of a KV cache that the slots share. None where each has its own."""
    is_shared = placement.kv_tokens not in (None, placement.context * inputs.profile.concurrency)
    return slot_tokens(placement.kv_tokens or 0) if is_shared else None


def ram_items(inputs: PlanInputs, placement: Placement) -> list[Item]:
    gguf, options = gguf_of(inputs, placement.method), options_for(inputs, placement)
    contents, sizes = gguf.contents, _sizes(inputs, _cache_key(placement))
    on_gpu = gpu_expert_layers(inputs, placement)
    experts = sum(contents.expert_bytes) - sum(contents.expert_bytes[layer] for layer in on_gpu)
    repacked = options.repacks and not REPACKED_TYPES.isdisjoint(contents.expert_types)
    name = "MLPs" if inputs.model.is_dense else "experts"
    items = [Item(f"{name}, as a repacked copy" if repacked and not options.maps else name, experts)]
    if repacked and options.maps:
        items.append(Item(f"repacked copy of the {name}", experts))
    if placement.on_gpu:
        tokens = inputs.model.hidden_size + slot_tokens(placement.context)
        items += [
            Item("embeddings", contents.embedding_bytes),
            Item("compute buffer", placement.chunk_size * tokens * _FLOAT + _CUDA_HOST_RAM),
        ]
    else:
        dense = sum(contents.dense_bytes) + contents.embedding_bytes + contents.head_bytes
        items += [
            Item("dense weights", dense),
            Item("compute buffer", sizes.activations),
            *sizes.drafts,
            *_projector(inputs),
        ]
    prompt_cache = value_of(inputs.profile.extra_args, "--cache-ram", "-cram") or ""
    items += [
        Item("KV cache", 0 if placement.on_gpu and options.kv_on_gpu else sum(sizes.kv)),
        Item("checkpoints of the cache", CHECKPOINTS * sizes.checkpoint),
        Item("prompt cache", int(prompt_cache) * MIB if prompt_cache.isdecimal() else 0),
        Item("server", _SERVER_RAM + inputs.model.vocab_size * _VOCABULARY_ENTRY),
    ]
    return [item for item in items if item.size]


def vram_items(inputs: PlanInputs, placement: Placement) -> dict[int, list[Item]]:
    if not (placement.on_gpu and inputs.share.gpus):
        return {}
    layout, expert_bytes = (
        layer_split(inputs, placement),
        gguf_of(inputs, placement.method).contents.expert_bytes,
    )
    experts, name = [0] * len(layout.layers), "MLPs" if inputs.model.is_dense else "expert layers"
    for gpu, layer in layout.expert_order[: placement.gpu_expert_layers]:
        experts[gpu] += expert_bytes[layer]
    cache_a_layer = expert_cache.size(inputs, placement) / inputs.model.num_layers
    return {
        share.gpu.index: [
            item
            for item in (Item(name, size), Item("expert cache", int(cache_a_layer * len(layers))), *items)
            if item.size
        ]
        for share, size, layers, items in zip(
            gpus_in_use(inputs), experts, layout.layers, layout.items, strict=True
        )
    }


def _projector(inputs: PlanInputs) -> list[Item]:
    file = projector_of(inputs)
    return [Item("vision projector", (file.size or GIB) + _PROJECTOR_BUFFERS)] if file else []


def gpu_expert_layers(inputs: PlanInputs, placement: Placement) -> set[int]:
    if not (placement.on_gpu and inputs.share.gpus):
        return set()
    return {layer for _, layer in layer_split(inputs, placement).expert_order[: placement.gpu_expert_layers]}


def layer_split(inputs: PlanInputs, placement: Placement) -> LayerSplit:
    return _layer_split(inputs, _cache_key(placement))


def _cache_key(placement: Placement) -> Placement:
    """Without what the sizes do not depend on."""
    offloads = int(placement.gpu_prefill_threshold > 0)
    return replace(
        placement,
        threads=1,
        threadpools=1,
        gpu_experts=0,
        gpu_expert_layers=0,
        gpu_prefill_threshold=offloads,
    )


@dataclass(frozen=True)
class _Sizes:
    kv: Sequence[int]  # by layer, with recurrent state
    checkpoint: int
    activations: int  # of the compute buffer
    drafts: Sequence[Item]


@lru_cache(maxsize=1024)
def _sizes(inputs: PlanInputs, placement: Placement) -> _Sizes:
    model, slots, tokens = inputs.model, inputs.profile.concurrency, slot_tokens(placement.context)
    options, shared = options_for(inputs, placement), pool_tokens(inputs, placement)
    pool = shared or slots * tokens
    scale = _latent_cache_factor(inputs, placement, options) * KV_ELEMENT_BYTES.get(placement.kv_cache, 2) / 2

    def kv_bytes(layer: Layer, margin: int) -> int:
        kept = min(pool, slots * (layer.window + margin)) if layer.window else pool
        return int(kept * layer.kv_bytes * scale + pool * layer.index_bytes + slots * layer.state_bytes)

    margin = tokens if options.full_windows else slot_tokens(placement.chunk_size)
    routed = model.experts_per_token * (model.hidden_size + 2 * model.expert_width)
    scores = (shared or tokens) * (1 if options.flash_attention else 1 + model.num_heads)
    kv = [kv_bytes(layer, margin) for layer in model.layers]
    activations = placement.chunk_size * (routed + 4 * model.hidden_size + scores) * _FLOAT
    drafts = []
    if placement.draft == "mtp":  # a rejected guess is undone from a recurrent state kept for each
        states = slots * (placement.draft_tokens or 0) * sum(layer.state_bytes for layer in model.layers)
        gguf = gguf_of(inputs, placement.method)
        weights = (gguf.mtp_file.size or 0) if gguf.mtp_file else gguf.contents.mtp_bytes
        logits = placement.chunk_size * model.vocab_size * _FLOAT * placement.on_gpu
        drafts = [Item("MTP layer", weights + max(kv) + states + max(activations, logits))]
    return _Sizes(
        kv=kv,
        checkpoint=sum(kv_bytes(layer, 0) for layer in model.layers if layer.window or layer.state_bytes),
        activations=activations,
        drafts=drafts,
    )


def _latent_cache_factor(inputs: PlanInputs, placement: Placement, options: MemoryOptions) -> float:
    """How much more than the latent vector a latent-attention model's cache holds."""
    model, latent = inputs.model, inputs.model.latent
    if latent is None:
        return 1
    least = latent.kv_rank + latent.rope_dim
    if not has_latent_cache(gguf_of(inputs, placement.method), options.binary):
        return model.num_heads * (model.head_dim + model.value_head_dim) / least
    return 1 + latent.kv_rank / least if options.binary.is_before(_FIRST_WITHOUT_LATENT_VALUES) else 1


@lru_cache(maxsize=1024)
def _layer_split(inputs: PlanInputs, placement: Placement) -> LayerSplit:
    """Attention and KV first, in proportion to each GPU's memory; then experts, where most room is left."""
    contents, sizes = gguf_of(inputs, placement.method).contents, _sizes(inputs, placement)
    # In whole GiB, so that a little more or less free memory does not change the command.
    room = [round(each.memory_bytes / GIB) * GIB for each in gpus_in_use(inputs)]
    layers = _divide(inputs.model.num_layers, [max(size, 1) for size in room])
    kv_on_gpu = options_for(inputs, placement).kv_on_gpu
    items = []
    for gpu, own in enumerate(layers):
        is_last = gpu == len(layers) - 1
        borrows = gpu == 0 and placement.gpu_prefill_threshold  # one expert tensor at a time, for prefill
        borrowed = max(contents.expert_bytes) * _LARGEST_TENSOR_SHARE if borrows else 0
        compute = sizes.activations + int(borrowed)
        logits = placement.chunk_size * (inputs.model.vocab_size + inputs.model.hidden_size) * _FLOAT
        head = (contents.head_bytes or contents.embedding_bytes) if is_last else 0
        items.append(
            [
                Item("dense weights", sum(contents.dense_bytes[layer] for layer in own) + head),
                Item("KV cache", sum(sizes.kv[layer] for layer in own) if kv_on_gpu else 0),
                Item("compute buffer", max(compute, logits if is_last else 0)),
                Item("CUDA runtime" if inputs.share.gpus[0].runs_cuda else "GPU runtime", _CUDA_RUNTIME),
                *(sizes.drafts if is_last else ()),
                *(() if gpu else _projector(inputs)),
            ]
        )
        room[gpu] -= total(items[-1])
    waiting = [[layer for layer in own if contents.expert_bytes[layer]] for own in layers]
    order = []
    while any(waiting):
        gpu = max((gpu for gpu, left in enumerate(waiting) if left), key=room.__getitem__)
        order.append((gpu, waiting[gpu].pop()))
        room[gpu] -= contents.expert_bytes[order[-1][1]]
    return LayerSplit(layers, items, order)


def _divide(count: int, weights: Sequence[int]) -> list[range]:
    ends = [round(count * sum(weights[: index + 1]) / sum(weights)) for index in range(len(weights))]
    return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
