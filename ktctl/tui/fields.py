"""The rows of the plan's form: a key of the profile, and a way to set it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.message import Message
from textual.widgets import Input, Label, Static


class Field(Horizontal):
    @dataclass
    class Changed(Message):
        field: "Field"
        value: Any  # None is `auto`

    def __init__(self, key: str) -> None:
        self.key = key
        self.short_key = key.rpartition(".")[2]
        super().__init__(id=self.short_key)

    def compose(self) -> ComposeResult:
        yield Label(self.short_key)

    def show(self, value: Any) -> None:
        """Display the profile's value."""

    def show_resolved(self, value: Any) -> None:
        """Display what the planner made of `auto`."""


class ValueBox(Input):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "submit", "Review")]


class TypedField(Field):
    def compose(self) -> ComposeResult:
        yield from super().compose()
        yield ValueBox(placeholder="auto", compact=True, max_length=32)

    def show(self, value: Any) -> None:
        box = self.query_one(Input)
        with box.prevent(Input.Changed):
            box.value = "" if value is None else str(value)

    def show_resolved(self, value: Any) -> None:
        self.query_one(Input).placeholder = "auto" if value is None else f"({value})"

    def on_input_changed(self, event: Input.Changed) -> None:
        event.stop()
        typed = event.value.strip()
        value = int(typed) if typed.isdecimal() else None if typed.lower() in ("", "auto") else typed
        self.post_message(self.Changed(self, value))


class ChoiceField(Field, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "turn(-1)", "Change", key_display="←→"),
        Binding("right,space", "turn(1)", show=False),
    ]

    def __init__(self, key: str, choices: Sequence[str | None]) -> None:
        super().__init__(key)
        self._choices = choices
        self._value = choices[0]

    def compose(self) -> ComposeResult:
        yield from super().compose()
        yield Static(classes="choice")

    def show(self, value: Any) -> None:
        self._value = value
        self.query_one(".choice", Static).update(f"◂{value or 'auto'}▸")

    def on_click(self) -> None:
        self.action_turn(1)

    def action_turn(self, steps: int) -> None:
        self.show(self._choices[(self._choices.index(self._value) + steps) % len(self._choices)])
        self.post_message(self.Changed(self, self._value))
