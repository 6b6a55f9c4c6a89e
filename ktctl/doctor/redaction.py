"""Taking secrets and personal details out of free text."""

import getpass
import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ktctl.planner.secrets import HIDDEN, is_secret

_SHORTEST_SECRET = 4
_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|(?:sk|ms|glpat)-[\w-]{12,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|"
    r"AKIA[A-Z0-9]{16}"
    r"|eyJ[\w-]{10,512}\.[\w.-]{10,})"
    r"|(?<=[Bb]earer )[\w.~+/=-]{6,}|(?<=: Basic )[\w+/=]{6,}|(?<=://)[^/@\s]{1,512}(?=@)"
    r"|(?<=Signature=)[^&\s'\"]+|(?<=Credential=)[^&\s'\"]+"
)
# `name=value`, `name: value`, `"name": "value"` and `--name value`. The value is looked at, not consumed.
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?:(--[\w-]{1,64}+)['"]?,? +|([\w-]{1,64}+)\\?['"]?(?:=|: +|:(?=['"])))"""
    r"""(?=('[^'\n]{1,1024}'|"[^"\n]{1,1024}"|[^\s,)}&]{1,1024}))"""
)
_NOT_SECRET = re.compile(r"None|null|True|False|''|\"\"|\d{1,3}|--.*")
_HOME = re.compile(r"(?:/home|/Users|\b[A-Za-z]:\\{1,2}Users)[/\\]{1,2}[^/\\\s'\":]+|(?<![\w.])/root\b")
_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}+@[\w-]{1,64}+\.[\w.-]{1,128}")
_COMMON_NAMES = frozenset({"root", "user", "admin", "ubuntu", "localhost", "server", "model", "ktctl"})


def hide_secrets(text: str, known: Iterable[str] = ()) -> str:
    """Star `known` values, those of secret variables, what looks like a token, and what is named a key."""
    inherited = (value for name, value in os.environ.items() if is_secret(name))
    for secret in sorted({*known, *inherited}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    pieces, position = [], 0
    for match in _NAMED_VALUE.finditer(text):
        if (
            match.end() >= position
            and is_secret(match[1] or match[2])
            and not _NOT_SECRET.fullmatch(match[3])
        ):
            pieces += [text[position : match.end()], HIDDEN]
            position = match.end(3)
    return _TOKEN.sub(HIDDEN, "".join(pieces) + text[position:])


def hide_identity(text: str) -> str:
    """Replace home folders, mail addresses, and the names of this user, of homes' owners and of this host."""
    names = {re.split(r"[/\\]", home)[-1]: "<user>" for home in _HOME.findall(text)}
    with suppress(KeyError, OSError):
        names[getpass.getuser()] = "<user>"
    names[socket.gethostname()] = "<host>"
    if len(home := str(Path("~").expanduser())) > 1:
        text = re.sub(rf"(?<![\w.]){re.escape(home)}\b", "~", text)
    text = _EMAIL.sub("<mail>", _HOME.sub("~", text))
    for name, placeholder in names.items():
        if len(name) > 1 and name.lower() not in _COMMON_NAMES:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", placeholder, text)
    return text
