"""`ktctl schema`"""

from typing import Annotated

import typer

from ktctl.cli import options, output


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=options.EXCHANGE, epilog="Example: ktctl schema > ktctl.schema.json")(schema)


def schema(
    machine: Annotated[bool, typer.Option("--machine", help="Describe machine files instead.")] = False,
    _json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Print the JSON Schema of profiles, for an editor's completion and checks."""
    from ktctl.documents.json_schema import json_schema
    from ktctl.machine.schema import MachineFile
    from ktctl.profile import Profile

    output.print_json(json_schema(MachineFile if machine else Profile))
