"""Tests that feed a parser arbitrary input. `make test` runs each briefly, and `make fuzz` for long."""

import os

import pytest
from hypothesis import settings


def runs(usual):
    return int(os.environ.get("KTCTL_FUZZ_RUNS", usual))


def fuzzer(usual_runs):
    """For a Hypothesis test, in place of `@settings(max_examples=...)`."""
    return lambda test: pytest.mark.fuzz(settings(max_examples=runs(usual_runs))(test))
