import pytest
from hypothesis import given
from hypothesis import strategies as st

from ktctl.machine.cpulist import MAX_ID, format_cpulist, parse_cpulist
from tests.support.fuzzing import fuzzer


def test_the_notation():
    assert parse_cpulist(" 8, 0-2,2\n") == [0, 1, 2, 8]
    assert parse_cpulist("") == []
    assert format_cpulist([8, 2, 1, 0]) == "0-2,8"


@given(st.sets(st.integers(0, 40) | st.integers(0, MAX_ID)))
def test_what_is_written_reads_back(ids):
    assert parse_cpulist(format_cpulist(ids)) == sorted(ids)


@pytest.mark.parametrize("text", ["3-1", "-1", "1-", "1-2-3", "a", "1 2", "\u0663", "0-65536", "9" * 5000])
def test_anything_else_is_refused_briefly(text):
    with pytest.raises(ValueError, match=r"^.{1,50} is not a number or a rising range"):
        parse_cpulist(text)


@fuzzer(100)
@given(st.text("0123456789-, \n", max_size=24) | st.text(max_size=8))
def test_any_text_gives_rising_ids_or_a_value_error(text):
    try:
        ids = parse_cpulist(text)
    except ValueError:
        return
    assert ids == sorted(set(ids))
    assert all(0 <= id <= MAX_ID for id in ids)


def test_many_overlapping_ranges_are_expanded_once():
    text = ",".join(f"{start}-{MAX_ID}" for start in range(50_000))
    assert parse_cpulist(text) == list(range(MAX_ID + 1))
