"""Writing to the terminal. Text is never read as Rich markup; style it with `rich.text.Text`."""

import json
import re
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

from ktctl.findings import Finding, Severity

_SEVERITY_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def stdout() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def stderr() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False)


def harmless(text: str) -> str:
    """Outside text without the characters that could steer a terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_findings(findings: Iterable[Finding], console: Console) -> None:
    for finding in findings:
        label = (f"{finding.severity}[{finding.id}]", _SEVERITY_STYLES[finding.severity])
        lines = [Text.assemble(label, ": ", (harmless(finding.message), "bold"))]
        lines += [Text.assemble(("  | ", "blue"), harmless(line)) for line in finding.evidence]
        lines.append(Text.assemble(("  fix: ", "green"), harmless(finding.fix)))
        for line in lines:
            console.print(line, soft_wrap=True)
