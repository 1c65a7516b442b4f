"""Each experiment is measured once, however many tests read it."""

from functools import cache

import pytest

from rl4llm.experiments import NAMES, catalogue
from rl4llm.experiments.common.data import Data

data = cache(catalogue.measure)
QUICK = ("gae", "prompt-weights", "staleness", "credit")
EVERY = [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in NAMES]


def answer(name, rows=None):
    return " ".join(catalogue.find(name).answer(rows or data(name)))


def swapped(name, column, one, other):
    """The experiment's data had two series come out the other way round."""
    swap = {one: other, other: one}
    return Data(
        tuple(
            {**row, column: swap[row[column]]} if row.get(column) in swap else row for row in data(name).rows
        )
    )
