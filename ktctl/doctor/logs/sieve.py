"""Which of many patterns could match a text, found in one quick pass.

One automaton of whole patterns would need a state for every mix of half-crossed gaps such as `.{0,200}` and
`\\S+`. So the sieve looks only for the stretches between the gaps.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import re2

_GAP = re.compile(r"(?<!\\)(?:\.|\[\^\\?.\])\{\d+,\d\d+\}\??")
_GAP_OR_WORD = re.compile(rf"{_GAP.pattern}|(?:\\[wS]|\])[*+]")
_TOKEN = re.compile(r"(?:\\.|\[(?:\\.|[^]\\])+\]|\(\?|.)(?:[*+?]|\{[\d,]+\})*")
# RE2 caches automaton states up to these sizes.
_SIEVE_BYTES = 128 << 20
_PATTERN_BYTES = 1 << 20
_TELLING_LENGTH = 10  # less than this is found in every block


class Sieve:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._stretches = re2.Set.SearchSet(_options(_SIEVE_BYTES))
        ids: dict[str, int] = {}
        # For a stretch, the alternatives whose longest it is: their pattern, and all that they need.
        self._uses: dict[int, list[tuple[int, set[int]]]] = defaultdict(list)
        for index, pattern in enumerate(patterns):
            for stretches in _alternatives(pattern):
                for stretch in stretches:
                    if stretch not in ids:
                        ids[stretch] = self._stretches.Add(_by_line(stretch))
                longest = ids[max(stretches, key=len)]
                self._uses[longest].append((index, {ids[stretch] for stretch in stretches}))
        self._stretches.Compile()

    def candidates(self, text: bytes) -> list[int]:
        """The indices, in order, of every pattern that matches and of a few that do not."""
        found = set(self._stretches.Match(text) or ())
        return sorted({index for stretch in found for index, needs in self._uses[stretch] if needs <= found})

    def holds_in_a_line(self, index: int, text: bytes) -> bool:
        """A closer look at one candidate, still without counting the length of its gaps."""
        return compiled(_GAP.sub(".*?", self._patterns[index])).search(text) is not None


@cache
def compiled(pattern: str) -> Any:
    return re2.compile(_by_line(pattern), _options(_PATTERN_BYTES))


def _by_line(pattern: str) -> bytes:
    return f"(?m){pattern}".encode()  # `$` is each line's end


def _alternatives(pattern: str) -> list[list[str]]:
    """For each alternative of a pattern, stretches that all of its matches hold."""
    alternatives: list[list[str]] = [[]]
    for atom in _atoms(pattern):
        if atom == "|":
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    return [_stretches(atoms) for atoms in alternatives]


def _atoms(pattern: str) -> Iterator[str]:
    """Characters, classes and outermost groups, each with its repeat."""
    atom, depth = "", 0
    for token in _TOKEN.findall(pattern):
        atom += token
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            yield atom
            atom = ""


def _stretches(atoms: list[str]) -> list[str]:
    def between(cut: re.Pattern[str]) -> list[str]:
        runs = groupby(atoms, key=lambda atom: cut.search(atom) is not None)
        return ["".join(run) for is_cut, run in runs if not is_cut]

    plain = between(_GAP_OR_WORD)
    return plain if sum(map(len, plain)) >= _TELLING_LENGTH else between(_GAP)


def _options(max_bytes: int) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # every byte is a character, valid UTF-8 or not
    options.case_sensitive = False
    options.never_nl = True
    options.log_errors = False
    options.max_mem = max_bytes
    return options
