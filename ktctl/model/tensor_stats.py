"""Counting a checkpoint's tensors by role, to correct what its config implies."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache

from ktctl.model.facts import Format, ModelFacts, Parameters, Precision
from ktctl.model.layout import plain_tensor_name
from ktctl.model.precision import BF16, FP8_TENSOR, FP16, FP32, NVFP4
from ktctl.model.safetensors import Header

_FLOATS = {"BF16": BF16, "F16": FP16, "F32": FP32}
_VALUES_PER_ELEMENT = {"I32": 8, "U8": 2, "I8": 2, "NVFP4": 2}  # of the 4-bit formats
_LAYER = re.compile(r"(?:model\.)?layers\.(\d{1,9})\.(.*)", re.DOTALL)
_BOOKKEEPING = re.compile(
    r"[._](scales?|scale_inv|scale_2|zero_point|qzeros|g_idx|weight_shape|tid2eid|inv_freq)$"
)
_LAYER_ROLES = (
    ("shared_experts", re.compile(r"shared_(expert|mlp)")),
    ("ngram_tables", re.compile(r"\.ngram_embedding\.")),
    ("routed_experts", re.compile(r"\bexperts\.|(input|output)_linear")),
    ("attention", re.compile(r"^(\w*attn|attention|mamba|conv)\.")),
)
_OUTER_ROLES = (
    ("embeddings", re.compile(r"^(model\.)?(embed_tokens|embed|word_embeddings)\.")),
    ("head", re.compile(r"^(lm_)?head\.")),
    ("other_dense", re.compile(r"^(model\.)?(norm\.|hc_|hyper_connection_)")),
)


@dataclass
class TensorStats:
    """Stored elements, by role and then by type. Scales and other bookkeeping are left out."""

    elements: dict[str, Counter[str]] = field(default_factory=dict)
    file_bytes: int = 0

    def add(self, other: "TensorStats") -> None:
        self.file_bytes += other.file_bytes
        for role, counts in other.elements.items():
            self.elements.setdefault(role, Counter()).update(counts)


def count_tensors(header: Header, num_layers: int) -> TensorStats:
    stats = TensorStats({role.name: Counter() for role in fields(Parameters)}, header.file_bytes)
    for name, tensor in header.tensors.items():
        if role := _role(plain_tensor_name(name), num_layers):
            # ModelOpt's older releases do not name their format in config.json.
            is_nvfp4 = tensor.dtype == "U8" and f"{name}_scale_2" in header.tensors
            stats.elements[role]["NVFP4" if is_nvfp4 else tensor.dtype] += math.prod(tensor.shape)
    return stats


def _role(name: str, num_layers: int) -> str | None:
    if layer := _LAYER.fullmatch(name):
        role = _role_in_layer(layer[2])
        return "unserved" if role and int(layer[1]) >= num_layers else role
    return None if _BOOKKEEPING.search(name) else first_role(_OUTER_ROLES, name, "unserved")


@lru_cache(maxsize=1 << 16)
def _role_in_layer(name: str) -> str | None:
    return None if _BOOKKEEPING.search(name) else first_role(_LAYER_ROLES, name, "other_dense")


def first_role(roles: Iterable[tuple[str, re.Pattern[str]]], name: str, default: str) -> str:
    return next((role for role, pattern in roles if pattern.search(name)), default)


def refine(facts: ModelFacts, stats: TensorStats) -> ModelFacts:
    """Counts that disagree with the config about the experts come from an unknown layout, and are ignored."""
    facts = replace(facts, checkpoint_bytes=stats.file_bytes)
    elements = {role.name: stats.elements.get(role.name, Counter()) for role in fields(Parameters)}
    packs = facts.expert_precision.bits < 8 or "NVFP4" in elements["routed_experts"]
    counts = {
        role: sum(
            count * (_VALUES_PER_ELEMENT.get(dtype, 1) if packs else 1) for dtype, count in by_type.items()
        )
        for role, by_type in elements.items()
    }
    if not math.isclose(counts["routed_experts"], facts.parameters.routed_experts, rel_tol=0.01):
        return facts
    if not facts.parameters.head and counts["head"] and facts.config.get("tie_word_embeddings"):
        counts["head"], counts["unserved"] = 0, counts["unserved"] + counts["head"]
    return replace(
        facts,
        parameters=Parameters(**counts),
        ngram_bytes=sum(
            count * round(_FLOATS.get(dtype, FP8_TENSOR).bits / 8)
            for dtype, count in elements["ngram_tables"].items()
        ),
        packs_ngrams=not _VALUES_PER_ELEMENT.keys().isdisjoint(elements["ngram_tables"]),
        unquantized_dense=sum(
            elements[role][dtype]
            for role in ("attention", "shared_experts", "other_dense")
            for dtype in _FLOATS
        ),
        expert_precision=_as_stored(
            facts.expert_precision, elements["routed_experts"], facts.expert_precision
        ),
        dense_precision=_as_stored(facts.dense_precision, elements["attention"], facts.expert_precision),
    )


def _as_stored(stated: Precision, elements: Mapping[str, int], quantized: Precision) -> Precision:
    """Configs misstate their type, keep a quantization_config after dequantizing, or lose it."""
    if not elements:
        return stated
    dtype = max(elements, key=lambda dtype: elements[dtype] * _VALUES_PER_ELEMENT.get(dtype, 1))
    if dtype in _FLOATS:
        return _FLOATS[dtype]
    if dtype == "NVFP4" and stated.is_float:
        return NVFP4
    if not stated.is_float and not (dtype.startswith("F8") and stated.format is Format.NVFP4):
        return stated
    if dtype.startswith("F8"):
        return quantized if quantized.is_fp8 else FP8_TENSOR
    return Precision(Format.OTHER, 8, label=dtype) if quantized.is_float else quantized
