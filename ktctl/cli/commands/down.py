"""`ktctl down`"""

import typer

from ktctl.cli import options, output


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel=options.RUN, epilog="Example: ktctl down coder")(down)


def down(name: options.NameArgument, as_json: options.JsonOption = False) -> None:
    """Stop a server, once the requests under way have finished."""
    from ktctl.cli.progress import reporting
    from ktctl.deploy import stopping
    from ktctl.deploy.server import find_deployment

    deployment = find_deployment(name)
    was_running = stopping.down(deployment, reporting())
    if as_json:
        output.print_json({"ok": True, "name": deployment.name, "was_running": was_running, "findings": []})
    else:
        output.stdout().print(f"{deployment.name} {'has stopped' if was_running else 'was not running'}.")
