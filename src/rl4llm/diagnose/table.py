"""The one table behind every reader: each figure of a run by step."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.keys import EVALUATION, STEP_NAMES, meaning
from rl4llm.diagnose.report.results import Configuration, Curve
from rl4llm.diagnose.responses import Responses

# A figure beyond this has overflowed, and its square would too.
_LARGEST = 1e100
_NUMBER = re.compile(
    r"""\s*['"]?(?:[\w.]+\()?([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?))(?![\w.])""", re.I
)


@dataclass
class RunLog:
    """What some files say about one run.

    Attributes:
        label: The run's name, if the file holds several runs.
        figures: Our name for a figure, then step, then value.
        notes: What the user should know about how the files were read.
    """

    label: str = ""
    figures: dict[str, dict[int, float]] = field(default_factory=dict)
    responses: Responses | None = None
    configuration: Configuration | None = None
    notes: list[str] = field(default_factory=list)
    _ranks: dict[str, int] = field(default_factory=dict)
    _last_step: int = -1

    def put(self, step: int, row: Mapping[str, object]) -> None:
        """Take in a row under the trainer's own keys. Rows may come in any order, and the last one counts."""
        for key, value in row.items():
            if (meant := meaning(key)) and (number := as_number(value)) is not None:
                name, rank = meant
                best = self._ranks.setdefault(name, rank)
                if rank < best:
                    self._ranks[name], self.figures[name] = rank, {}
                if rank <= best:
                    self.figures.setdefault(name, {})[step] = number

    def append(self, step: int, row: Mapping[str, object]) -> None:
        """Take in the next row that was written. A step back is a resumed run, which replaces later steps."""
        if any((meant := meaning(key)) and not meant[0].startswith(EVALUATION) for key in row):
            if step < self._last_step:
                self.note(f"The run goes back from step {self._last_step} to {step}; the later lines count.")
                for values in self.figures.values():
                    while values and next(reversed(values)) >= step:
                        values.popitem()
            self._last_step = step
        self.put(step, row)

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < 20:
            self.notes.append(text)

    @property
    def first_step(self) -> float:
        """The first step of training. An evaluation may come before it."""
        trained = (values for name, values in self.figures.items() if not name.startswith(EVALUATION))
        return min((min(values) for values in trained if values), default=math.inf)

    def __bool__(self) -> bool:
        return any(self.figures.values())

    def curves(self) -> dict[str, Curve]:
        return {name: _curve(values) for name, values in self.figures.items() if values}


def _curve(values: dict[int, float]) -> Curve:
    steps = np.array(sorted(values))
    figures: Array = np.array([values[step] for step in steps.tolist()])
    return Curve(steps, np.where(np.abs(figures) > _LARGEST, np.copysign(np.inf, figures), figures))


def as_number(value: object) -> float | None:
    """A logged value as a float: a number, or its print, such as `'0.5'` or `np.float64(0.5)`."""
    if isinstance(value, float):
        return value
    if isinstance(value, int | str) and not isinstance(value, bool) and (found := _NUMBER.match(str(value))):
        return float(found[1])
    return None


def as_step(value: object) -> int | None:
    number = as_number(value)
    return int(number) if number is not None and 0 <= number < 2**53 and number == int(number) else None


def step_of(row: Mapping[str, Any]) -> int | None:
    """The optimizer step that a row names, if it names one."""
    for keys in (row, {key.strip().lower(): value for key, value in row.items() if "step" in key.lower()}):
        for name in STEP_NAMES:
            if name in keys and (step := as_step(keys[name])) is not None:
                return step
    return None
