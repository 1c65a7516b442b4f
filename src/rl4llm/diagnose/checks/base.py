"""What the checks share."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.report.results import Curve

Curves = Mapping[str, Curve]


class Found(NamedTuple):
    first: int
    last: int
    figure: str
    evidence: str
    advice: str


Check = Callable[[Curves], Iterator[Found]]


class CannotCheckError(Exception):
    """The files cannot show this. The message says why."""


def need(curves: Curves, name: str, words: str, fewest: int) -> Curve:
    """The finite values of a curve, if there are enough to judge."""
    if name not in curves:
        raise CannotCheckError(f"{words} is not logged")
    curve = curves[name].finite()
    if len(curve) < fewest:
        raise CannotCheckError(f"needs {fewest} logged steps")
    return curve


def named(curves: Curves, prefix: str) -> dict[str, Curve]:
    """The finite values of the curves whose names start with `prefix`."""
    return {name: curve.finite() for name, curve in curves.items() if name.startswith(prefix)}


def windowed(values: Array, width: int) -> Array:
    """The mean of each `width` values in a row."""
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[width:] - sums[:-width]) / width


def high_stretch(values: Array, windows: Array, level: float) -> slice:
    """From the first flagged window to the last, less the ends that are below `level` on the whole."""
    flagged = np.flatnonzero(windows)
    width = len(values) - len(windows) + 1
    start, stop = flagged[0], flagged[-1] + width
    start += int(np.cumsum(np.append(0, values[start : start + width - 1] - level)).argmin())
    stop -= int(np.cumsum(np.append(0, values[max(stop - width, start) + 1 : stop][::-1] - level)).argmin())
    return slice(start, stop)


def some(steps: Array, most: int = 4) -> str:
    """ "step 3", or "steps 3, 8 and 2 more"."""
    if len(steps) == 1:
        return f"step {steps[0]}"
    listed = ", ".join(map(str, steps[:most]))
    return f"steps {listed} and {len(steps) - most:,} more" if len(steps) > most else f"steps {listed}"
