"""Keeping secrets that a profile holds in `env` or `extra_args` out of what is shown."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ktctl.backends.interface import Launch

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(?:(?:^|[-_]|api)(?:keys?|token)|secret|passw(?:or)?d|credentials?)$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]{1,512}@")


def is_secret(name: str) -> bool:
    """Whether a variable or a flag of this name holds a secret."""
    return bool(_SECRET_NAME.search(name))


def without_secrets(launch: "Launch") -> "Launch":
    """Secret variables are left out, and secret arguments and logins in URLs are starred."""
    command, follows_secret = [], False
    for argument in launch.command:
        name, equals, _ = argument.partition("=")
        is_flag = name.startswith("-") and is_secret(name)
        if follows_secret and not name.startswith("--"):
            command.append(HIDDEN)
        else:
            command.append(f"{name}={HIDDEN}" if is_flag and equals else _without_login(argument))
        follows_secret = is_flag and not equals
    env = {name: _without_login(value) for name, value in launch.env.items() if not is_secret(name)}
    return replace(launch, command=command, env=env)


def _without_login(text: str) -> str:
    return _URL_LOGIN.sub(f"{HIDDEN}@", text)
