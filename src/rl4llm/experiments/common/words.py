"""Words of direction, chosen by the numbers."""

import math
from collections.abc import Iterable

from rl4llm.experiments.common.data import Amount


def direction(before: float, after: float) -> int:
    """1 for a rise, −1 for a fall, and 0 for a change under 1% or under two standard errors."""
    if math.isnan(before) or math.isnan(after):
        raise ValueError("a figure that the answer needs is undefined")
    noise = 2 * math.hypot(*(getattr(each, "stderr", None) or 0 for each in (before, after)))
    if abs(after - before) <= max(noise, 0.01 * max(abs(before), abs(after)), 1e-12):
        return 0
    return 1 if after > before else -1


def pick(before: float, after: float, up: str, down: str, level: str) -> str:
    """The words that fit the change."""
    return (level, up, down)[direction(before, after)]


def moves(before: Amount, after: Amount) -> str:
    """As in "falls from 0.7 to 0.2"."""
    span = f"from {before} to {after}"
    level = f"stays {'at' if str(before) == str(after) else 'near'} {after}"
    if before.stderr or after.stderr:
        level = f"does not clearly change ({span})"
    return pick(before, after, f"rises {span}", f"falls {span}", level)


def times(value: Amount, other: Amount) -> str:
    """As in "2.4 times lower than", of two positive figures."""
    if not direction(other, value):
        return "level with"
    high, low, word = (value, other, "higher") if value > other else (other, value, "lower")
    if high < 1.5 * low:
        return f"{100 * abs(value / other - 1):.2g}% {word} than"
    return f"{high.over(low)} times {word} than"


def listed(items: Iterable[object]) -> str:
    """As in "a, b and c", or "none"."""
    *most, last = [str(item) for item in items] or ["none"]
    return f"{', '.join(most)} and {last}" if most else last
