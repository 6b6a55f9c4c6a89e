"""`ktctl export`."""

import io
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ktctl.cli import options, output
from ktctl.findings import KtctlError, Severity


class Target(StrEnum):
    SYSTEMD = "systemd"
    COMPOSE = "compose"
    KUBERNETES = "kubernetes"
    SHELL = "shell"
    DOCKERFILE = "dockerfile"


def register(app: typer.Typer) -> None:
    example = "Example: ktctl export coder.yaml --to kubernetes --replicas 2 > coder.k8s.yaml"
    app.command(rich_help_panel=options.EXCHANGE, epilog=example)(export)


def export(
    profile: options.ProfileArgument,
    to: Annotated[Target, typer.Option("--to", case_sensitive=False, help="The format.")],
    machine: options.MachineOption = None,
    replicas: Annotated[
        int, typer.Option(metavar="N", min=1, help="Pods behind the Kubernetes Service.")
    ] = 1,
    source: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="ktctl's wheel or source, for Compose to build from.",
        ),
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write the plan for another tool to run, to standard output.

    Keys appear only as references to variables or secrets.
    """
    from ktctl.deploy.export import host, images
    from ktctl.deploy.planning import plan_profile

    if replicas > 1 and to is not Target.KUBERNETES:
        raise typer.BadParameter("only --to kubernetes has replicas.", param_hint="--replicas")
    if source and to is not Target.COMPOSE:
        raise typer.BadParameter("only --to compose builds an image.", param_hint="--source")
    planned = plan_profile(profile, machine)
    plan = planned.plan
    if not plan.ok:
        raise KtctlError(*plan.findings)
    exported = {
        Target.SYSTEMD: lambda: host.systemd_unit(planned),
        Target.COMPOSE: lambda: images.compose_file(plan, source),
        Target.KUBERNETES: lambda: images.kubernetes_manifests(plan, replicas),
        Target.SHELL: lambda: host.shell_script(plan),
        Target.DOCKERFILE: lambda: images.dockerfile(plan),
    }[to]()
    findings = [*exported.findings, *(each for each in plan.findings if each.severity is Severity.WARNING)]
    if as_json:
        output.print_json(
            {
                "ok": True,
                "format": to,
                "text": exported.text,
                "findings": [each.to_json() for each in findings],
            }
        )
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path must come out as its own bytes, in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    sys.stdout.write(exported.text)
    output.print_findings(findings, output.stderr())
