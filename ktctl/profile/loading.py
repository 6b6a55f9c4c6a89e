"""From a profile's file to a `Profile`."""

import os
from pathlib import Path

from ktctl.documents.text import read_text
from ktctl.documents.tree import Document
from ktctl.documents.validation import validate
from ktctl.profile.schema import Profile
from ktctl.units import KIB

MAX_PROFILE_BYTES = 256 * KIB


def read_profile_text(path: Path) -> str:
    return read_text(path.expanduser(), MAX_PROFILE_BYTES)


def load_profile(path: Path) -> Profile:
    return parse_profile(read_profile_text(path), path)


def parse_profile(text: str, path: Path) -> Profile:
    """The profile that `text` would be if it were saved at `path`."""
    file = Path(os.path.normpath(path.expanduser().absolute()))
    document = Document(str(path), text)
    data = document.root.to_data()
    if isinstance(data, dict) and not data.get("name"):
        data["name"] = os.fsencode(file.stem).decode(errors="replace")
    return validate(Profile, data, document, context=file.parent).located_at(file)
