"""Arguments and help sections that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

SET_UP = "Set up"
RUN = "Run"
CHECK = "Check and improve"
EXCHANGE = "Exchange"

ProfileArgument = Annotated[Path, typer.Argument(metavar="PROFILE", help="A profile in YAML.")]
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="A deployment's name or profile.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
MachineOption = Annotated[
    Path | None, typer.Option("--machine", metavar="FILE", help="A machine file to use in place of this box.")
]
