"""What a backend tells the store about a conversion."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Protocol

from ktctl.model import Source
from ktctl.progress import Stage


@dataclass(frozen=True)
class Recipe:
    """Everything but the checkpoint that decides a conversion's bytes."""

    backend: str
    method: str
    version: int = 1  # of the backend's format
    options: Mapping[str, int | str] = field(default_factory=dict)  # {"threadpools": 2}


@dataclass(frozen=True)
class Part:
    """A file that is made, or lost to a crash, as a whole."""

    name: str
    size: int  # expected, for the disk check and the progress bar
    intermediate: bool = False  # only feeds later parts, and is deleted once they are finished


class Encoder(Protocol):
    @property
    def recipe(self) -> Recipe: ...

    def parts(self) -> Sequence[Part]:
        """In the order of writing. Must be quick, and must not need the weights."""

    def write(self, part: Part, path: Path, stage: Stage) -> None:
        """Write one part to `path`, a temporary name beside the parts that are finished.

        Advancing `stage` by the bytes written is optional. Scratch files whose names begin with
        `path`'s are cleared away afterwards.
        """


def conversion_name(source: Source, recipe: Recipe) -> str:
    """The conversion's folder in a store: readable, with a digest of all that it depends on."""
    key = json.dumps([source.identity or source.name, asdict(recipe)], sort_keys=True)
    digest = hashlib.sha256(key.encode()).hexdigest()[:10]
    label = f"{Path(source.name).name[:80]}-{recipe.method[:20]}-{digest}"
    return re.sub(r"[^A-Za-z0-9_.]+", "-", label).lstrip("-.")
