"""The entry point: gathers the commands and turns errors into output and an exit status."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from ktctl.cli import commands, output
from ktctl.findings import BadInputError, Kind, KtctlError, Rule

WRONG_USAGE = Rule(
    "wrong-usage", Kind.BAD_ARGUMENT, "The command line is not valid.", "Add --help to see the usage."
)


def build_app() -> typer.Typer:
    app = typer.Typer(name="ktctl", no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback()
    def ktctl() -> None:
        """Plan, convert, launch and check Mixture-of-Experts models on one machine."""

    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def run(arguments: Sequence[str]) -> int:
    try:
        try:
            return build_app()(list(arguments), prog_name="ktctl", standalone_mode=False) or 0
        except typer.TyperException as error:
            raise BadInputError(WRONG_USAGE.finding(error.format_message())) from error
    except KtctlError as error:
        if "--json" in arguments:
            output.print_json({"ok": False, "findings": [finding.to_json() for finding in error.findings]})
        else:
            output.print_findings(error.findings, output.stderr())
        return error.exit_status


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))
