"""Which GGUFs the bundled backend serves, and what it holds for one. As `spec`, it imports nothing heavy."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ktctl.engine import spec
from ktctl.engine.rules import GGUF_UNSUPPORTED
from ktctl.engine.spec import GGUF_ENCODINGS, PackedShape
from ktctl.findings import Finding, KtctlError
from ktctl.model import ModelFacts
from ktctl.model.facts import GgufContents
from ktctl.model.gguf_splitting import TOKENIZERS
from ktctl.model.gguf_tensors import find_roles, tensors_without_role
from ktctl.model.rules import FORK_TYPE

Stacks = dict[str, PackedShape]

# Packed bytes for a stored byte, where the tensors are not known: Q4_K's, and IQ3_XXS's.
GROWTH, _IQ3_GROWTH = 1.03, 1.39
_TOKEN_ROUTES = ".ffn_gate_tid2eid.weight"  # DeepSeek-V4's table of experts by token, in integers
_STACK_ROLES = {
    "output": ("output",),
    "router": ("router", "shared_router"),
    "gate_up": ("gate", "up", "shared_gate", "shared_up"),
    "down": ("down", "shared_down"),
}


class WeightBytes(NamedTuple):
    experts: int
    largest_expert: int
    dense_layers: int
    embeddings: int
    head: int  # the embeddings again, where they are tied


def check_gguf(model: ModelFacts) -> list[Finding]:
    """Why the engine cannot serve the model's one GGUF. The other functions are for one that it can."""
    name, contents = model.source.name, model.gguf[0].contents

    def refusal(problem: str) -> list[Finding]:
        return [GGUF_UNSUPPORTED.finding(f"{name} {problem}.", changes={"backend": None})]

    if not contents:
        return refusal(f"has {model.gguf[0].type}, but its headers have not been read")
    if contents.fork_type:
        return [
            FORK_TYPE.finding(f"{name} has tensors of {contents.fork_type}, which only ik_llama.cpp reads.")
        ]
    weights = (tensor for key, tensor in contents.tensors.items() if not key.endswith(_TOKEN_ROUTES))
    stored = {*contents.expert_types, *(tensor.type for tensor in weights)}
    if types := sorted(stored - GGUF_ENCODINGS.keys()):
        return refusal(f"has {' and '.join(types)} tensors, for which the bundled backend has no kernels")
    if not model.family.gguf:
        return refusal(
            f"is a {contents.architecture} model, which the bundled backend cannot read from a GGUF"
        )
    if not contents.tensors:  # an estimate
        return []
    if contents.tokenizer not in TOKENIZERS:
        return refusal(
            f"has the tokenizer {contents.tokenizer!r:.40}, which the bundled backend does not know"
        )
    try:
        unread = tensors_without_role(model)
    except KtctlError as error:
        return list(error.findings)
    return refusal(f"has {unread[0]!r:.80}, which the bundled backend does not implement") if unread else []


def encoding_of(model: ModelFacts, layer: int | None, *roles: str) -> str:
    """For the matrices of these roles in one stack."""
    slices = find_roles(model)[layer]
    return spec.common_encoding(*(GGUF_ENCODINGS[slices[role].type] for role in roles if role in slices))


def expert_stacks(model: ModelFacts, layer: int) -> Stacks:
    roles = {"gate_up": ("expert_gate", "expert_up"), "down": ("expert_down",)}
    return _encoded(model, layer, spec.expert_stacks(model, "f32"), roles)


def attention_roles(model: ModelFacts, layer: int) -> dict[str, tuple[str, ...]]:
    """The native runner's two products. Keys of another type go with the values, which are as few."""
    if encoding_of(model, layer, "query") == encoding_of(model, layer, "query", "key"):
        return {"query_key": ("query", "key"), "value": ("value",)}
    return {"query_key": ("query",), "value": ("key", "value")}


def dense_stacks(model: ModelFacts, layer: int) -> Stacks:
    stacks, slices = spec.dense_stacks(model, "f32", layer), find_roles(model)[layer]
    for name, roles in attention_roles(model, layer).items():
        stacks[name] = replace(stacks[name], rows=sum(slices[role].shape[0] for role in roles))
    return _encoded(model, layer, stacks, _STACK_ROLES | attention_roles(model, layer))


def embedding_stacks(model: ModelFacts) -> Stacks:
    stacks = spec.embedding_stacks(model, "f32")
    return _encoded(model, None, stacks, {name: (name,) for name in stacks})


@lru_cache(maxsize=16)
def weight_bytes(model: ModelFacts, *, native: bool) -> WeightBytes:
    if (contents := model.gguf[0].contents) and not contents.tensors:
        return _estimated_bytes(model, contents)
    experts = [spec.total_bytes(expert_stacks(model, layer)) for layer in model.moe_layers]
    layers, tables = range(model.num_layers), embedding_stacks(model)
    return WeightBytes(
        experts=sum(experts),
        largest_expert=max(experts) // model.num_experts,
        dense_layers=sum(
            spec.total_bytes(dense_stacks(model, layer)) if native else _torch_layer_bytes(model, layer)
            for layer in layers
        ),
        embeddings=tables["embeddings"].bytes,
        head=tables.get("head", tables["embeddings"]).bytes,
    )


def native_weight_items(model: ModelFacts) -> dict[str, int]:
    sizes = weight_bytes(model, native=True)
    head = sizes.head if model.parameters.head else 0
    return {"experts": sizes.experts, "dense weights": sizes.dense_layers + sizes.embeddings + head}


def _estimated_bytes(model: ModelFacts, contents: GgufContents) -> WeightBytes:
    sizes = (
        sum(contents.expert_bytes),
        max(contents.expert_bytes) / model.num_experts,
        sum(contents.dense_bytes),
        contents.embedding_bytes,
        contents.head_bytes or contents.embedding_bytes,
    )
    growth = _IQ3_GROWTH if any(kind.startswith("IQ3") for kind in contents.expert_types) else GROWTH
    return WeightBytes(*(round(size * growth) for size in sizes))


def _torch_layer_bytes(model: ModelFacts, layer: int) -> int:
    """Each matrix keeps its own encoding, except that gate and up share one."""
    total = 0
    for role, found in find_roles(model)[layer].items():
        if (
            role.startswith("expert_")
            or len(found.shape) < 2
            or role.endswith(("_conv", "_conv1d.weight", ".tid2eid"))
        ):
            continue
        prefix, _, part = role.rpartition("_")
        pair = (
            [f"{prefix}_{each}".lstrip("_") for each in ("gate", "up")]
            if part in ("gate", "up") and "." not in role
            else [role]
        )
        *count, rows, columns = found.shape
        total += PackedShape(encoding_of(model, layer, *pair), rows, columns, *count).bytes
    return total


def _encoded(
    model: ModelFacts, layer: int | None, stacks: Stacks, roles: Mapping[str, tuple[str, ...]]
) -> Stacks:
    return {
        name: replace(stack, method=encoding_of(model, layer, *roles[name])) for name, stack in stacks.items()
    }
