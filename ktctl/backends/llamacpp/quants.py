"""GGUF types: what each is made of, and so how large a model comes out."""

import re
from dataclasses import dataclass, replace

from ktctl.model import ModelFacts
from ktctl.model.facts import GgufContents

# Bits a weight, and an estimate of one expert layer's relative error, which halves with each further bit.
_TENSOR_TYPES = {
    "F32": (32, 0.0),
    "BF16": (16, 0.0),
    "F16": (16, 0.0),
    "Q8_0": (8.5, 0.015),
    "Q6_K": (6.5625, 0.035),
    "Q5_1": (6, 0.066),
    "Q5_K": (5.5, 0.063),
    "Q5_0": (5.5, 0.074),
    "Q4_1": (5, 0.135),
    "Q4_K": (4.5, 0.125),
    "IQ4_NL": (4.5, 0.13),
    "Q4_0": (4.5, 0.145),
    "IQ4_XS": (4.25, 0.133),
    "MXFP4": (4.25, 0.195),
    "Q3_K": (3.4375, 0.26),
    "IQ3_S": (3.4375, 0.25),
    "IQ3_XXS": (3.0625, 0.32),
    "Q2_K": (2.625, 0.48),
    "IQ2_S": (2.5625, 0.44),
    "IQ2_XS": (2.3125, 0.52),
    "Q2_0": (2.25, 0.7),
    "IQ2_XXS": (2.0625, 0.6),
    "TQ2_0": (2.0625, 0.9),
    "IQ1_M": (1.75, 0.72),
    "TQ1_0": (1.6875, 0.9),
    "IQ1_S": (1.5625, 0.8),
    "Q1_0": (1.125, 0.95),
}
# Types with blocks of 256, and what the quantizer takes for rows of another length.
_FALLBACKS = {
    "Q6_K": "Q8_0",
    "Q5_K": "Q5_1",
    "Q4_K": "Q5_0",
    **dict.fromkeys(("Q3_K", "Q2_K", "TQ1_0", "TQ2_0"), "Q4_0"),
    **{name: "IQ4_NL" for name in _TENSOR_TYPES if name.startswith("IQ") and name != "IQ4_NL"},
}
_LARGE_BLOCK = 256
REPACKED_TYPES = frozenset({"Q4_0", "Q4_K", "IQ4_NL", "MXFP4", "Q2_K"})


@dataclass(frozen=True)
class Quant:
    """A file type: a mix of tensor types."""

    name: str
    base: str
    down: str | None = None  # a better type for the down projections,
    down_share: float = 0  # in this share of the layers
    dense: str | None = None  # for all but the routed experts, where that is not `base`
    makeable: bool = True  # from a checkpoint alone, with no importance matrix

    @property
    def is_float(self) -> bool:
        return _TENSOR_TYPES[self.base][0] >= 16

    @property
    def error(self) -> float:
        base, down = (_TENSOR_TYPES[kind][1] for kind in (self.base, self.down or self.base))
        return round(base + (down - base) * self.down_share / 3, 3)


_PLAIN = ("F32", "BF16", "F16", "Q8_0", "Q6_K", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ3_S")
_TERNARY = ("Q2_0", "Q1_0", "TQ1_0", "TQ2_0")
_QUANTS = {
    quant.name: quant
    for quant in (
        *(Quant(name, name) for name in _PLAIN + _TERNARY),
        Quant("Q5_K_M", "Q5_K", "Q6_K", 1 / 2),
        Quant("Q5_K_S", "Q5_K"),
        Quant("Q4_K_M", "Q4_K", "Q6_K", 1 / 2),
        Quant("Q4_K_S", "Q4_K", "Q5_K", 1 / 8),
        Quant("IQ4_NL", "IQ4_NL", "Q5_K", 1 / 8),
        Quant("IQ4_XS", "IQ4_XS", "Q5_K", 1 / 8),
        Quant("MXFP4", "MXFP4", dense="Q8_0"),
        Quant("Q3_K_L", "Q3_K", "Q5_K", 1),
        Quant("Q3_K_M", "Q3_K", "Q4_K", 1),
        Quant("Q3_K_S", "Q3_K"),
        Quant("IQ3_M", "IQ3_S", "Q4_K", 1 / 8),
        Quant("Q2_K", "Q2_K", "Q3_K", 1),
        Quant("IQ3_XS", "IQ3_XXS", "IQ3_S", 1, makeable=False),
        Quant("IQ3_XXS", "IQ3_XXS", makeable=False),
        Quant("Q2_K_S", "Q2_K", "Q4_K", 1 / 8, makeable=False),
        Quant("IQ2_M", "IQ2_S", "IQ3_S", 1 / 8, makeable=False),
        Quant("IQ2_S", "IQ2_XS", "IQ3_S", 1 / 8, makeable=False),
        *(
            Quant(name, name, "Q2_K", 1 / 8, makeable=False)
            for name in ("IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
        ),
    )
}
_ALIASES = {
    "Q3_K": "Q3_K_M",
    "Q4_K": "Q4_K_M",
    "Q5_K": "Q5_K_M",
    "MXFP4_MOE": "MXFP4",
    "FP16": "F16",
    "FP32": "F32",
}
_PUBLISHERS_MIX = re.compile(r"(?:UD-)?I?Q([1-8])_[A-Z0-9_]+")
_NEXT_BETTER = {
    "IQ1_M": "Q2_K",
    "Q2_K": "Q3_K",
    "Q3_K": "Q4_K",
    "Q4_K": "Q6_K",
    "Q5_K": "Q6_K",
    "Q6_K": "Q8_0",
    "Q8_0": "BF16",
}


def find_quant(name: str) -> Quant | None:
    """llama.cpp's own types, and publishers' mixes such as UD-Q4_K_XL or Q6_K_L, which are estimated."""
    name = name.upper()
    if own := _QUANTS.get(_ALIASES.get(name, name)):
        return own
    if related := _QUANTS.get(name.removeprefix("UD-")):
        return replace(related, name=name, dense=_better_of(related.base, "Q5_K"), makeable=False)
    if mix := _PUBLISHERS_MIX.fullmatch(name):
        base = {"1": "IQ1_M", "8": "Q8_0"}.get(mix[1], f"Q{mix[1]}_K")
        if base in _NEXT_BETTER:
            return Quant(name, base, _NEXT_BETTER[base], 1 / 6, _better_of(base, "Q5_K"), makeable=False)
    return None


def quant_of(contents: GgufContents) -> Quant:
    """The type of a file at hand, whatever it calls itself."""
    known = (kind for kind in contents.expert_types if kind in _TENSOR_TYPES)
    return find_quant(contents.type) or Quant(contents.type, next(known, "Q4_K"), makeable=False)


def estimate_contents(model: ModelFacts, quant: Quant) -> GgufContents:
    """The sizes that the quantizer would give `model`."""
    hidden, parameters = model.hidden_size, model.parameters
    gate = _type_for(quant.base, hidden)
    down, better_down = (
        _type_for(kind, model.expert_width) for kind in (quant.base, quant.down or quant.base)
    )
    down_bits = _bits(down) + quant.down_share * (_bits(better_down) - _bits(down))
    layer_experts = model.num_experts * model.expert_parameters * (2 * _bits(gate) + down_bits) / 3 / 8

    dense_bits = _bits(_type_for(quant.dense or quant.base, hidden))
    routers = len(model.moe_layers) * model.num_experts * hidden  # kept in float32
    dense = ((parameters.dense_layers - routers) * dense_bits + routers * 32) / 8
    head_bits = _bits(_type_for(_better_of(quant.dense or quant.base, "Q6_K"), hidden))
    return GgufContents(
        architecture=model.model_type,
        type=quant.name,
        expert_bytes=tuple(int(layer_experts) if layer.moe else 0 for layer in model.layers),
        dense_bytes=(int(dense / model.num_layers),) * model.num_layers,
        embedding_bytes=int(parameters.embeddings * (dense_bits if parameters.head else head_bits) / 8),
        head_bytes=int(parameters.head * head_bits / 8),
        expert_types=tuple(dict.fromkeys((gate, down, better_down))),
        latent_cache=True,
    )


def file_bytes(contents: GgufContents) -> int:
    return sum(contents.expert_bytes + contents.dense_bytes) + contents.embedding_bytes + contents.head_bytes


def _bits(tensor_type: str) -> float:
    return _TENSOR_TYPES[tensor_type][0]


def _better_of(first: str, second: str) -> str:
    return max(first, second, key=_bits)


def _type_for(tensor_type: str, row_length: int) -> str:
    return _FALLBACKS.get(tensor_type, tensor_type) if row_length % _LARGE_BLOCK else tensor_type
