import pytest


def mostly_slow(cases, *quick):
    """The cases of a long matrix, of which only these run without --slow."""
    assert set(quick) <= set(cases)
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in cases]
