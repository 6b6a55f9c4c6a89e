"""Writing to the terminal. Text is never read as Rich markup; style it with `rich.text.Text`."""

import json
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ktctl.findings import Finding, Severity

_SEVERITY_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_GUTTER_STYLE = "bold blue"
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]{0,40}[A-Za-z]")
# Control characters, and the marks that reorder text on the screen.
_STEERING_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def stdout() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def stderr() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False)


def harmless(text: str) -> str:
    """Outside text without the characters that could steer a terminal."""
    return _STEERING_CHARACTERS.sub("", _COLOUR_CODES.sub("", text))


def command_line(*arguments: object) -> str:
    """A ktctl command that works as pasted, however this one was started."""
    program = Path(sys.argv[0])
    on_path = shutil.which("ktctl")
    if program.name != "ktctl":
        words = [sys.executable, "-m", "ktctl"]
    elif on_path and Path(on_path).resolve() == program.resolve():
        words = ["ktctl"]
    else:
        words = [sys.argv[0]]
    return shlex.join([*words, *map(str, arguments)])


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], console: Console) -> None:
    """Aligned columns that never cut a value short, whatever the terminal's width."""
    table = Table(*headers, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(harmless(cell)) for cell in row))
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table, crop=False)


def print_findings(findings: Iterable[Finding], console: Console) -> None:
    for index, finding in enumerate(findings):
        if index:
            console.print()
        for line in _finding_lines(finding):
            console.print(line, soft_wrap=True)


def _finding_lines(finding: Finding) -> list[Text]:
    label = (f"{finding.severity}[{finding.id}]", _SEVERITY_STYLES[finding.severity])
    lines = [Text.assemble(label, ": ", (harmless(finding.message), "bold"))]
    if finding.evidence:
        quoted = [line for entry in finding.evidence for line in harmless(entry).split("\n")]
        lines += [Text.assemble(("  |", _GUTTER_STYLE), line and f" {line}") for line in ("", *quoted, "")]
    lines.append(_remark("fix", finding.fix))
    lines += [_remark("set", f"{key}: {_as_yaml(value)}") for key, value in finding.changes.items()]
    if finding.source:
        lines.append(_remark("see", finding.source))
    return lines


def _remark(label: str, text: str) -> Text:
    indent = " " * len(f"  = {label}: ")
    body = harmless(text).replace("\n", f"\n{indent}")
    return Text.assemble(("  = ", _GUTTER_STYLE), (f"{label}: ", "bold green"), body)


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
