"""As much of the shell's syntax as launch scripts use, forgiving what pasting does to it.

`shlex` cannot do this: it neither expands variables by their quoting nor knows where a command ends.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ktctl.findings import BadInputError, Finding, Kind, Rule, Severity

MAX_SCRIPT_BYTES = 256 << 10
MAX_EXPANDED_CHARACTERS = 1 << 20

UNREADABLE_SCRIPT = Rule(
    "script-unreadable",
    Kind.BAD_FILE,
    "A launch script has an unclosed quote, or is beyond the size limits.",
    "Correct the script, or put the launch command alone in a file.",
)
BROKEN_CONTINUATION = Rule(
    "script-broken-continuation",
    Kind.BAD_ARGUMENT,
    "A comment or a missing backslash interrupts a continued command, so a shell would drop the later flags.",
    "Check that the later flags are wanted: the profile has them, though the script ran without them.",
    Severity.WARNING,
)

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL | re.ASCII)
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*+\))*+\)|`[^`]*+`|\$\{(?:[^{}]|\{[^{}]*+\})*+\}"
_PIECE = (
    rf"""'[^']*+'|"(?:[^"\\]|\\.)*+"|{_SUBSTITUTION}|\\(?![ \t]*+(?:\n|\Z|(?<=\s)#|--)).|[^\s'"\\;&|<>()]"""
)
_TOKEN = re.compile(
    rf"""(?P<blank>[^\S\n]+)
      | (?P<continuation>\\[ \t]*+(?:\n|\Z|(?=--)))
      | (?P<comment>(?:\\[ \t]++)?\#[^\n]*+\n?|`\#[^`]*+`)
      | (?P<heredoc><<-?[ \t]*+['"]?(?P<delimiter>\w+)['"]?)
      | (?P<redirection>(?:\d?|&)[<>]{{1,3}}&?)
      | (?P<newline>\n)
      | (?P<separator>[;&|()]+)
      | (?P<array>[A-Za-z_]\w*+\+?=\()
      | (?P<word>(?:{_PIECE.replace("#", "[#]")})++)""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_PART = re.compile(rf"""'([^']*+)'|"((?:[^"\\]|\\.)*+)"|\\(.)|((?:{_SUBSTITUTION}|[^'"\\])++)""", re.DOTALL)
_VARIABLE = re.compile(
    r"\\([$`\"\\\n])|\$([A-Za-z_]\w*|[@*])|\$\{(\w+|@)(?:\[[@*]\])?(?::?[-=]((?:[^{}]|\{[^{}]*+\})*+))?\}",
    re.ASCII,
)
_WHOLE_LIST = re.compile(r'"?\$\{(\w+)\[@\]\}"?|"\$\{?(@)\}?"')
_NEXT_IS_FLAG = re.compile(r"\s{0,256}+--?[a-z]")
_NEXT_IS_FLAG_OR_COMMENT = re.compile(r"\s{0,256}+(?:#|--?[a-z])")
_PASTED_CHARACTERS = str.maketrans(
    {"\ufeff": "", "\xa0": " ", "\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\r": "\n"}
)


@dataclass(frozen=True)
class Command:
    words: list[str]
    exported: dict[str, str]  # by earlier commands
    warnings: list[Finding]


@dataclass
class _Statement:
    raw_words: list[str]
    warnings: list[Finding]
    array: str | None = None  # `NAME=` or `NAME+=`, when the words are an array's items


def read_commands(script: str) -> Iterator[Command]:
    """Each simple command, with the variables that the script itself sets expanded and others left."""
    if len(script) > MAX_SCRIPT_BYTES:
        raise BadInputError(UNREADABLE_SCRIPT.finding(f"The script is over {MAX_SCRIPT_BYTES >> 10} KiB."))
    variables = _Variables()
    for statement in _statements(script.replace("\r\n", "\n").translate(_PASTED_CHARACTERS)):
        words = [word for raw in statement.raw_words for word in variables.expand(raw)]
        if statement.array:
            variables.assign(statement.array, words)
        elif words and not variables.take_declaration(words):
            yield Command(words, variables.exported, statement.warnings)


def _statements(script: str) -> Iterator[_Statement]:
    current = _Statement([], [])
    continued = redirected = False
    heredoc = None
    position, line = 0, 1
    while position < len(script):
        token = _TOKEN.match(script, position)
        if token is None:
            raise BadInputError(UNREADABLE_SCRIPT.finding(f"A quote on line {line} is never closed."))
        kind, text, position = token.lastgroup, token.group(), token.end()
        if kind == "word":
            current.raw_words += [] if redirected else [text]
            continued = redirected = False
        elif kind == "continuation":
            continued = True
        elif kind == "redirection":
            redirected = True
        elif kind == "heredoc":
            heredoc = token["delimiter"]
        elif kind == "array":
            current = _Statement([], [], array=text.removesuffix("("))
        elif kind == "blank" or text.startswith("`") or (current.array and kind != "separator"):
            pass
        elif kind != "separator" and _goes_on(current, text, continued, script, position):
            continued = True
            current.warnings.append(_broken_continuation(line, text))
        else:
            yield current
            current, continued, redirected = _Statement([], []), False, False
            if heredoc and kind != "separator":
                end = re.compile(rf"^[ \t]*+{heredoc}$|\Z", re.MULTILINE).search(script, position)
                position, heredoc = end.end() if end else position, None
        line += script.count("\n", token.start(), position)
    yield current


def _goes_on(statement: _Statement, line_end: str, continued: bool, script: str, position: int) -> bool:
    """Whether the author meant a command to go on past this line end or comment."""
    if not statement.raw_words:
        return False
    if line_end.startswith("#") and continued:
        return bool(_NEXT_IS_FLAG_OR_COMMENT.match(script, position))
    return line_end.startswith("\\") or bool(_NEXT_IS_FLAG.match(script, position))


def _broken_continuation(line: int, text: str) -> Finding:
    if "#" in text:
        return BROKEN_CONTINUATION.finding(
            f"Skipped the comment on line {line}, inside a continued command. A shell would stop there."
        )
    return BROKEN_CONTINUATION.finding(f"Line {line} lacks its backslash. A shell would stop there.")


class _Variables:
    def __init__(self) -> None:
        self._values: dict[str, list[str]] = {"HOME": ["~"], "@": [], "*": []}
        self._budget = MAX_EXPANDED_CHARACTERS
        self.exported: dict[str, str] = {}

    def assign(self, target: str, values: list[str]) -> None:
        name = target.rstrip("+=")
        self._values[name] = [*self._values.get(name, []), *values] if "+" in target else values
        if name in self.exported:
            self.exported[name] = " ".join(self._values[name])

    def take_declaration(self, words: list[str]) -> bool:
        """Act on `export A=1`, `unset A` or `A=1`. False for any other command."""
        keyword = words[0] if words[0] in ("export", "unset", "local", "readonly", "declare") else None
        if keyword is None and not all(map(ASSIGNMENT.fullmatch, words)):
            return False
        for word in words:
            name = word
            if assignment := ASSIGNMENT.fullmatch(word):
                name, append, value = assignment.groups()
                self.assign(name, [self._lookup(name, "") + value if append else value])
            if keyword == "export" and name in self._values:
                self.exported[name] = self._lookup(name, "")
            elif keyword == "unset":
                self._values.pop(name, None)
                self.exported.pop(name, None)
        return True

    def expand(self, raw: str) -> list[str]:
        whole_list = _WHOLE_LIST.fullmatch(raw)
        if whole_list and (name := whole_list[1] or whole_list[2]) in self._values:
            self._lookup(name, "")
            return self._values[name]
        word = "".join(
            single + escaped + _VARIABLE.sub(self._substitute, double + bare)
            for single, double, escaped, bare in _PART.findall(raw)
        )
        splits = raw.startswith("$") and not word.startswith("$") and not set(raw) & set("'\"")
        return word.split() if splits else [word]

    def _substitute(self, match: re.Match[str]) -> str:
        escaped, plain, braced, default = match.groups()
        if escaped:
            return escaped.strip("\n")
        if default is None:
            return self._lookup(plain or braced, match.group())
        return self._lookup(braced, "") or _VARIABLE.sub(self._substitute, default.strip("'\""))

    def _lookup(self, name: str, otherwise: str) -> str:
        value = " ".join(self._values[name]) if name in self._values else otherwise
        self._budget -= len(value)
        if self._budget < 0:
            raise BadInputError(UNREADABLE_SCRIPT.finding("The script's variables expand to over 1 MiB."))
        return value
