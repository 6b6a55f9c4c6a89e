import pytest

from ktctl.units import format_duration


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.9994, "999 ms"), (0.9996, "1.0 s"), (9.94, "9.9 s"), (9.96, "10 s"), (90, "2 min")],
)
def test_a_duration_takes_its_unit_after_rounding(seconds, text):
    assert format_duration(seconds) == text
