import numpy as np
import pytest

from rl4llm.audit.checks import CHECKS, run_check
from rl4llm.audit.identity import identify
from rl4llm.audit.run import opened


@pytest.fixture
def checks():
    """Run some checks, or all, without working out identity and consequences."""

    def run(function, *names, settings=None, **options):
        with opened(function, settings or {}, **options) as subject:
            return {name: run_check(subject, name) for name in names or CHECKS}

    return run


@pytest.fixture
def identity():
    def run(function, **settings):
        with opened(function, settings) as subject, np.errstate(all="ignore"):
            return identify(subject)[0]

    return run


def sampled(names, every):
    """Parameters of which every so many run by default, and the others with --slow."""
    cases = (x if isinstance(x, tuple) else (x,) for x in names)
    return [pytest.param(*x, marks=[pytest.mark.slow] * bool(place % every)) for place, x in enumerate(cases)]
