import io

import pytest

from ktctl.cli import progress as module
from ktctl.units import GIB
from tests.support.deployments import wait_for


class Screen(io.StringIO):
    def __init__(self, is_terminal, typed=""):
        super().__init__(typed)
        self.isatty = lambda: is_terminal


def attach(monkeypatch, is_terminal, typed=""):
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(module, "_FIRST_LINE_SECONDS", 0.01)
    monkeypatch.setattr(module, "_LINE_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr("sys.stdin", Screen(is_terminal, typed))
    monkeypatch.setattr("sys.stderr", screen := Screen(is_terminal))
    return screen


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_stage_shows_time_left_and_then_its_outcome(monkeypatch, capsys, is_terminal):
    screen = attach(monkeypatch, is_terminal)
    with module.reporting().stage("Convert", total=4 * GIB, done=GIB) as stage:
        stage.advance(GIB)
        wait_for(lambda: "2.0 GiB of 4.0 GiB" in screen.getvalue())
        stage.detail("all [b]done\x07")
    assert " left" in screen.getvalue()
    assert ": all [b]done" in screen.getvalue()
    assert "\x07" not in screen.getvalue()
    assert ("\x1b" in screen.getvalue()) == is_terminal
    assert capsys.readouterr().out == ""


def test_a_failed_stage_is_marked(monkeypatch):
    screen = attach(monkeypatch, is_terminal=False)
    with pytest.raises(ValueError, match="no"), module.reporting().stage("Load"):
        raise ValueError("no")
    assert "✗ Load" in screen.getvalue()


@pytest.mark.parametrize(
    ("is_terminal", "yes", "typed", "agreed"),
    [
        (True, False, "Y\n", True),
        (True, False, "\n", False),
        (True, True, "", True),
        (False, False, "", True),
    ],
)
def test_only_a_terminal_is_asked(monkeypatch, is_terminal, yes, typed, agreed):
    screen = attach(monkeypatch, is_terminal, typed)
    assert module.reporting(yes=yes).confirm("Download 700 GiB?") == agreed
    assert ("700 GiB" in screen.getvalue()) == (is_terminal and not yes)
