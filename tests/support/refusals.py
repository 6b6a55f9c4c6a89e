"""Expecting a finding."""

from contextlib import contextmanager

import pytest

from ktctl.findings import KtctlError


@contextmanager
def refused(rule_id, match=None):
    with pytest.raises(KtctlError, match=match) as raised:
        yield raised
    assert raised.value.findings[0].id == rule_id
