"""How long work reports itself, without knowing who is watching."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Unit = Literal["bytes", "steps"]


class Stage:
    """One piece of work under way. Safe to call from any thread."""

    def advance(self, amount: int = 1) -> None:
        """Count `amount` more units as done."""

    def detail(self, text: str) -> None:
        """Say what is happening now, or at the end what came of it."""


class Progress:
    """Shows nothing and agrees to everything; front ends override it."""

    @contextmanager
    def stage(
        self, title: str, *, total: int | None = None, done: int = 0, unit: Unit = "bytes"
    ) -> Iterator[Stage]:
        yield Stage()

    def note(self, text: str) -> None:
        """Show one line that stays."""

    def confirm(self, question: str) -> bool:
        return True
