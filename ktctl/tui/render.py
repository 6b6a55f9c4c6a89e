"""Small pieces of Rich text that the wizard and the commands share. Needs no Textual."""

import re

from rich.text import Text

from ktctl.findings import Severity

SEVERITY_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}

_TIGHT = 0.95
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]{0,40}[A-Za-z]")
# Control characters, and the marks that reorder text on the screen.
_STEERING_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Outside text without the characters that could steer a terminal."""
    return _STEERING_CHARACTERS.sub("", _COLOUR_CODES.sub("", text))


def plain(text: str, style: str = "") -> Text:
    return Text(harmless(text), style)


def usage_bar(needed: int, available: int, cells: int) -> Text:
    share = needed / max(1, available)
    filled = max(needed > 0, min(cells, round(share * cells)))
    colour = "red" if share > 1 else "yellow" if share > _TIGHT else "green"
    return Text.assemble(("█" * filled, colour), ("░" * (cells - filled), "dim"))


def format_rate(tokens_a_second: float) -> str:
    """To two figures, which is all that a prediction has."""
    return f"{float(f'{tokens_a_second:.2g}'):g}"


def format_parameters(count: int) -> str:
    for unit, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= unit:
            return f"{count / unit:.3g}{suffix}"
    return str(count)
