"""`ktctl status`"""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from ktctl.cli import options, output
from ktctl.findings import has_errors
from ktctl.units import format_bytes, format_duration

if TYPE_CHECKING:
    from ktctl.deploy.status import Status

_HEADERS = ("Name", "State", "Backend", "URL", "Up", "RAM used / planned", "VRAM used / planned")
_STATE_STYLES = {"running": "green", "failed": "red", "unresponsive": "red", "stopped": "dim"}


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=options.RUN, epilog="Example: ktctl status --json")(status)


def status(
    name: Annotated[str | None, options.NAME] = None,
    show_all: Annotated[bool, typer.Option("--all", "-a", help="List stopped deployments too.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Show what is running, its memory against the plan, and why anything failed."""
    from ktctl.deploy.server import find_deployment
    from ktctl.deploy.state import all_deployments
    from ktctl.deploy.status import State, status_of

    found = map(status_of, [find_deployment(name)] if name else all_deployments())
    statuses = [each for each in found if name or show_all or each.state is not State.STOPPED]
    findings = [finding for each in statuses for finding in each.findings]
    ok = not (name and has_errors(findings))  # a listing has done its job, whatever it lists
    if as_json:
        deployments = [each.to_json() for each in statuses]
        output.print_json({"ok": ok, "deployments": deployments, "findings": [f.to_json() for f in findings]})
    else:
        _show(statuses)
    if not ok:
        raise typer.Exit(1)


def _show(statuses: list["Status"]) -> None:
    console = output.stdout()
    if not statuses:
        start = output.command_line("up", "PROFILE", "-d")
        console.print(f"No deployments are up. Start one with:  {start}", soft_wrap=True)
        return
    uses_gpus = any(each.memory and each.memory.predicted_vram_bytes for each in statuses)
    columns = len(_HEADERS) - (not uses_gpus)
    output.print_table(_HEADERS[:columns], (_cells(each)[:columns] for each in statuses), console)
    for each in statuses:
        shares = {
            "of experts were in VRAM": each.expert_hit_rate,
            "of drafts were accepted": each.draft_acceptance,
        }
        if known := [f"{share:.0%} {what}" for what, share in shares.items() if share is not None]:
            console.print(Text(f"{each.name}: {', and '.join(known)}.", "dim"))
    for each in statuses:
        if each.by_key:
            console.print()
            rows = ([name, *map(str, counts.values())] for name, counts in each.by_key.items())
            output.print_table(
                (f"Key of {each.name}", "Requests", "Prompt tokens", "Generated"), rows, console
            )
        if each.findings:
            console.print()
            output.print_findings(each.findings, console)


def _cells(status: "Status") -> list[str | Text]:
    cells: list[str | Text] = [status.name, Text(status.state, _STATE_STYLES.get(status.state, "yellow"))]
    if server := status.server:
        method = f"of {len(server.models)}" if server.is_gateway else server.run.settings["placement.method"]
        cells += [f"{server.run.settings['backend']} {method}", server.url]
    if memory := status.memory:
        cells += [
            format_duration(status.uptime_seconds or 0),
            _against(memory.used_ram_bytes, memory.predicted_ram_bytes),
            _against(memory.used_vram_bytes, memory.predicted_vram_bytes),
        ]
    return cells


def _against(used: int | None, planned: int) -> str:
    return f"{'?' if used is None else format_bytes(used)} / {format_bytes(planned)}" if planned else ""
