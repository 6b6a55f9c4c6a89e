"""A small text file, in whichever Unicode encoding an editor saved it."""

import codecs
from pathlib import Path

from ktctl.findings import BadInputError, Kind, Rule
from ktctl.units import MIB, format_bytes

MAX_BYTES = MIB

UNREADABLE_FILE = Rule(
    "unreadable-file",
    Kind.BAD_FILE,
    "A profile or machine file is missing or is not readable text.",
    "Check the path and its permissions, and save the file as UTF-8.",
)
FILE_OVER_LIMIT = Rule(
    "file-over-limit",
    Kind.BAD_FILE,
    "A profile or machine file is larger or more deeply nested than any real one.",
    "Check that this is the right file, and remove what does not belong in it.",
)

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text without a byte-order mark. Line endings stay as they are."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except FileNotFoundError as error:
        raise BadInputError(
            UNREADABLE_FILE.finding(
                f"{path} does not exist.",
                fix="Check the path. `ktctl init` writes a profile, and `ktctl probe --json` a machine file.",
            )
        ) from error
    except OSError as error:
        raise BadInputError(UNREADABLE_FILE.finding(f"{path} cannot be read: {error.strerror}.")) from error
    if len(content) > max_bytes:
        raise BadInputError(FILE_OVER_LIMIT.finding(f"{path} is larger than {format_bytes(max_bytes)}."))
    encoding = _encoding_of(content)
    try:
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInputError(
            UNREADABLE_FILE.finding(
                f"{path}:{line}: this is not {encoding.upper()} text.", fix="Save the file as UTF-8."
            )
        ) from error


def _encoding_of(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    # These files begin with an ASCII character, so unmarked UTF-16 shows in its zero byte.
    if b"\0" in content[:2]:
        return "utf-16-be" if content[0] == 0 else "utf-16-le"
    return "utf-8"
