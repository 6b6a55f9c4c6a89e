"""The GGUF that a plan serves as it is."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from ktctl.backends.choices import Method
from ktctl.backends.interface import PlanInputs
from ktctl.backends.llamacpp.files import Gguf, find_gguf, method_of
from ktctl.engine import gguf_spec
from ktctl.findings import Finding
from ktctl.model import ModelFacts


@dataclass(frozen=True)
class ServedGguf:
    file: Gguf
    model: ModelFacts  # with this variant alone
    obstacles: list[Finding]

    @property
    def path(self) -> Path:
        return self.file.path or Path(self.model.source.name)

    @property
    def method(self) -> Method:
        """With the name and the error that llama.cpp gives it, since the values are the same."""
        method = replace(method_of(self.model, self.file), amx=True, float_tiles=True)
        if self.obstacles:
            return method
        size = gguf_spec.weight_bytes(self.model, native=False).experts / self.model.parameters.routed_experts
        return replace(method, expert_bytes=size, gpu_expert_bytes=size)


@lru_cache(maxsize=64)
def served_gguf(inputs: PlanInputs, method: str) -> ServedGguf | None:
    """None unless the model comes as GGUFs alone, and `method` names one of them."""
    gguf = find_gguf(inputs, method) if inputs.model.gguf_only else None
    if not (gguf and gguf.variant):
        return None
    # Unread headers are estimated where they can be read later: not from a Hub that has refused them all.
    can_read = not inputs.model.source.commit or any(variant.contents for variant in inputs.model.gguf)
    model = replace(inputs.model, gguf=(replace(gguf.variant, contents=gguf.contents if can_read else None),))
    return ServedGguf(gguf, model, gguf_spec.check_gguf(model))


def offered_ggufs(inputs: PlanInputs) -> list[ServedGguf]:
    """Those that can be served, or else the one whose refusal says most."""
    found = [gguf for variant in inputs.model.gguf if (gguf := served_gguf(inputs, variant.type))]
    found.sort(key=lambda gguf: not gguf.file.contents.tensors)
    return [gguf for gguf in found if not gguf.obstacles] or found[:1]
