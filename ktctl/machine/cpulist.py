"""Linux's notation for sets of CPUs and nodes: `0-3,8`."""

import re
from collections.abc import Iterable
from itertools import groupby

MAX_ID = 65535
_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")


def parse_cpulist(text: str) -> list[int]:
    ids: list[int] = []
    for first, last in sorted(_parse_range(part.strip()) for part in text.split(",") if part.strip()):
        ids += range(max(first, ids[-1] + 1) if ids else first, last + 1)
    return ids


def _parse_range(part: str) -> tuple[int, int]:
    match = _RANGE.fullmatch(part)
    if not match or not int(match[1]) <= int(match[2] or match[1]) <= MAX_ID:
        raise ValueError(f"{part[:20]!r} is not a number or a rising range such as 0-3")
    return int(match[1]), int(match[2] or match[1])


def format_cpulist(ids: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(ids))), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
