"""`ktctl up`"""

import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from ktctl.cli import options, output
from ktctl.findings import KtctlError

if TYPE_CHECKING:
    from ktctl.deploy.lifecycle import Deployed


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=options.RUN, epilog="Example: ktctl up coder.yaml -d")(up)


def up(
    profile: options.ProfileArgument,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once it is verified, and leave it running.")
    ] = False,
    yes: options.YesOption = False,
    locked: options.LockedOption = False,
    update: options.UpdateOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Plan, download, convert, launch and verify a profile's server.

    It does only what is left to do, and restarts a running server only if its plan has changed.
    """
    from ktctl.cli.progress import reporting
    from ktctl.cli.wishes import wishes_from
    from ktctl.deploy import lifecycle
    from ktctl.deploy.stopping import attend
    from ktctl.profile import load_profile

    wishes = wishes_from(locked=locked, update=update, as_json=as_json)
    progress = reporting(yes=yes)
    with lifecycle.outliving_the_terminal() if detach else nullcontext():
        deployed = lifecycle.up(load_profile(profile), progress, wishes, detached=detach)
    attending = deployed.started and not detach
    if as_json:
        _print_document(deployed)
    else:
        _print_welcome(deployed, attending)
    if not attending:
        return
    try:
        attend(deployed.server, progress, lambda text: output.write(text, sys.stderr))
    except KtctlError as error:  # standard output has had its one document
        output.print_findings(error.findings, output.stderr())
        raise typer.Exit(error.exit_status) from error


def _print_document(deployed: "Deployed") -> None:
    findings = [*deployed.plan.findings, *deployed.report.findings, *deployed.warnings]
    output.print_json(
        {
            **deployed.report.to_json(),
            **deployed.server.to_json(),
            "started": deployed.started,
            "placement": deployed.plan.placement.settings(),
            "findings": [finding.to_json() for finding in findings],
        }
    )


def _print_welcome(deployed: "Deployed", attending: bool) -> None:
    server, console = deployed.server, output.stdout()
    output.print_findings([*deployed.report.findings, *deployed.warnings], output.stderr())
    state = "is ready" if deployed.started else "is already running"
    console.print()
    console.print(
        Text.assemble((f"{server.name} {state}", "bold green"), f" at {server.url}"), soft_wrap=True
    )
    hints = {
        "Chat": output.command_line("chat", server.name),
        "Logs": output.command_line("logs", server.name, "-f"),
        "Stop": "Ctrl-C" if attending else output.command_line("down", server.name),
    }
    for label, hint in hints.items():
        console.print(Text.assemble((f"  {label}:  ", "dim"), hint), soft_wrap=True)
