"""What the formats share: their templates, and the splitting of secrets from the rest."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ktctl import __version__, paths
from ktctl.backends.interface import Launch
from ktctl.deploy.export import quoting, rules
from ktctl.findings import Finding, KtctlError
from ktctl.planner.secrets import without_secrets
from ktctl.profile import Profile

# For the backend to drain, and then to give back up to a terabyte.
STOP_SECONDS = 180


@dataclass(frozen=True)
class Export:
    text: str
    findings: Sequence[Finding] = ()


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(paths.shipped("templates")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "shell": lambda value: shlex.quote(str(value)),
        "systemd": quoting.systemd_word,
        "yaml": quoting.yaml_string,
        "literal": quoting.without_interpolation,
    }
    return environment.get_template(template).render(version=__version__, stop_seconds=STOP_SECONDS, **values)


def split_secrets(variables: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The variables that may be written out, and the names of those that may only be referred to."""
    shown = without_secrets(Launch((), variables)).env
    public = {name: value for name, value in variables.items() if shown.get(name) == value}
    return public, [name for name in variables if name not in public]


def refuse_secret_arguments(profile: Profile) -> None:
    if list(without_secrets(Launch(profile.extra_args)).command) != list(profile.extra_args):
        raise KtctlError(rules.SECRET_ARGUMENT.finding())
