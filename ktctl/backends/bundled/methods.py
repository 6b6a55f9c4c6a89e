"""The bundled methods, as they come out for one model."""

from functools import lru_cache

from ktctl.backends.bundled.gguf import offered_ggufs
from ktctl.backends.choices import Method
from ktctl.backends.interface import PlanInputs
from ktctl.engine import spec
from ktctl.model import ModelFacts, Precision


@lru_cache(maxsize=8)
def all_methods(inputs: PlanInputs) -> dict[str, Method]:
    return {name: _method(inputs.model, name) for name in spec.METHODS}


def offered_methods(inputs: PlanInputs) -> list[Method]:
    """The most exact first. Left out is what only pads a checkpoint: bf16 if quantized, int8 if 4-bit."""
    if ggufs := offered_ggufs(inputs):
        return [gguf.method for gguf in ggufs]
    offered = (
        method
        for name, method in all_methods(inputs).items()
        if _suits(spec.ENCODINGS[name], inputs.model.expert_precision)
    )
    return sorted(offered, key=lambda method: method.error)


def _suits(encoding: spec.Encoding, stored: Precision) -> bool:
    return (
        encoding.keeps(stored)
        if encoding.keeps
        else encoding.bits == 4 or stored.bits > 6 or not stored.is_readable
    )


def _method(model: ModelFacts, name: str) -> Method:
    encoding, size = spec.ENCODINGS[name], spec.expert_bytes(model, name) / model.expert_parameters
    is_exact = encoding.keeps and encoding.keeps(model.expert_precision)
    error = 0 if is_exact else encoding.error or 0
    return Method(
        name,
        size,
        size,
        size,
        error,
        encoding.arithmetic,
        encoding.note,
        amx=True,
        float_tiles=bool(encoding.wider),
    )
