"""Where each family keeps a routed expert's three matrices."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ktctl.weights.matrices import Floats, Matrix


@dataclass(frozen=True)
class Expert:
    gate: Matrix  # [width, hidden]
    up: Matrix  # [width, hidden]
    down: Matrix  # [hidden, width]
    gate_bias: Floats | None = None
    up_bias: Floats | None = None
    down_bias: Floats | None = None


@dataclass(frozen=True)
class SeparateExperts:
    """A tensor for each matrix of each expert."""

    prefix: str
    names: tuple[str, str, str]  # gate, up, down


@dataclass(frozen=True)
class FusedExperts:
    """Two tensors for a whole layer, with experts along the first axis."""

    gate_up: str
    down: str


_LAYER = r"(?:model\.)?layers\.(\d+)\.\w+\."
_SEPARATE = re.compile(rf"({_LAYER}experts)\.0\.(gate_proj|w1)\.weight")
_FUSED = re.compile(rf"({_LAYER}(?:experts\.)?)(gate_up_proj|input_linear)(\.weight)?")
_NAMES = {"gate_proj": ("gate_proj", "up_proj", "down_proj"), "w1": ("w1", "w3", "w2")}
_DOWN = {"gate_up_proj": "down_proj", "input_linear": "output_linear"}


def find_experts(names: Iterable[str]) -> dict[int, SeparateExperts | FusedExperts]:
    """By layer."""
    found: dict[int, SeparateExperts | FusedExperts] = {}
    for name in names:
        if match := _SEPARATE.fullmatch(name):
            found[int(match[2])] = SeparateExperts(match[1], _NAMES[match[3]])
        elif (match := _FUSED.fullmatch(name)) and match[1].endswith(("experts.", "moe.")):
            found[int(match[2])] = FusedExperts(name, match[1] + _DOWN[match[3]] + (match[4] or ""))
    return found
