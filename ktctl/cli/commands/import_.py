"""`ktctl import`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ktctl.cli import options, output

_FILE_HELP = "A script or command that starts SGLang or llama-server; - is standard input."


def register(app: typer.Typer) -> None:
    example = "Example: ktctl import launch.sh > coder.yaml"
    app.command("import", rich_help_panel=options.EXCHANGE, epilog=example)(import_)


def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help=_FILE_HELP)],
    as_json: options.JsonOption = False,
) -> None:
    """Turn a launch command into a profile, without running it."""
    from ktctl.doctor.launch.importing import import_script
    from ktctl.doctor.launch.shell import MAX_SCRIPT_BYTES
    from ktctl.documents.text import read_text
    from ktctl.profile.schema import apply_changes

    script = sys.stdin.read(MAX_SCRIPT_BYTES + 1) if str(file) == "-" else read_text(file, MAX_SCRIPT_BYTES)
    imported = import_script(script)
    text = imported.to_yaml()
    if as_json:
        findings = [finding.to_json() for finding in imported.findings]
        profile = apply_changes({}, imported.settings)
        output.print_json({"ok": True, "profile": profile, "yaml": text, "findings": findings})
    else:
        print(text, end="")
        output.print_findings(imported.findings, output.stderr())
