"""Logged responses, as the few numbers each that outlive their text."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.report.results import Example

_EXAMPLES = 4
_EXAMPLE_CHARACTERS = 1500


@dataclass(frozen=True)
class Responses:
    """Every response that a run logged, a group's members adjacent and the groups in order of step.

    Attributes:
        steps, sizes: (group,).
        rewards, advantages: (response,). A reward is NaN if the response was not scored.
        parts: Each reward function's own rewards, (response,).
    """

    steps: Array
    sizes: Array
    rewards: Array
    advantages: Array | None = None
    parts: Mapping[str, Array] = field(default_factory=dict)
    examples: tuple[Example, ...] = ()

    @property
    def starts(self) -> Array:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def usual_size(self) -> int:
        return int(np.bincount(self.sizes).argmax())

    def tied(self) -> Array:
        """Whether each group's scored responses all have one reward."""
        highest, lowest = (best.reduceat(self.rewards, self.starts) for best in (np.fmax, np.fmin))
        return ~(highest - lowest > 1e-7 * np.abs(highest))

    def of_usual_size(self, values: Array) -> Array:
        """(group, member), from (response,), for the groups of the commonest size."""
        size = self.usual_size
        return values[np.repeat(self.sizes == size, self.sizes)].reshape(-1, size)


class Columns:
    """Collects responses in the order read, in eight bytes a figure."""

    def __init__(self) -> None:
        self._steps, self._keys = array("q"), array("q")
        self._figures: dict[str, array[float]] = {}
        self._latest: list[tuple[int, int, str, str]] = []

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: int, group: object, prompt: str, response: str, figures: Mapping[str, float]) -> None:
        """One response. `group` is anything hashable that the members of a group share."""
        row, key = len(self), hash(group)
        self._steps.append(step)
        self._keys.append(key)
        for name, value in figures.items():
            column = self._figures.setdefault(name, array("d"))
            if len(column) < row:
                column.extend(array("d", [np.nan]) * (row - len(column)))
            column.append(value)
        if not self._latest or step > self._steps[self._latest[0][0]]:
            self._latest = []
        elif len(self._latest) == _EXAMPLES or (step, key) != (
            self._steps[self._latest[0][0]],
            self._latest[0][1],
        ):
            return
        self._latest.append((row, key, _shortened(prompt), _shortened(response)))

    @property
    def steps(self) -> Array:
        return np.asarray(self._steps)

    @property
    def keys(self) -> Array:
        return np.asarray(self._keys)

    def figures(self) -> dict[str, Array]:
        """Each (response,), with NaN where a response had none."""
        for column in self._figures.values():
            column.extend(array("d", [np.nan]) * (len(self) - len(column)))
        return {name: np.asarray(column) for name, column in self._figures.items()}

    def examples(self, rewards: Array) -> tuple[Example, ...]:
        """A few responses to the last step's first prompt."""
        return tuple(
            Example(self._steps[row], prompt, response, float(rewards[row]))
            for row, _, prompt, response in self._latest
        )


def run_lengths(*columns: Array) -> Array:
    """The lengths of the runs of rows that are equal in every column."""
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.diff(np.flatnonzero(np.concatenate([[True], changes, [True]])))


def means_by_step(steps: Array, values: Array) -> dict[int, float]:
    """The mean at each step of the values that are not NaN."""
    present = ~np.isnan(values)
    distinct = np.unique(steps[present])
    places = np.searchsorted(distinct, steps[present])
    means = np.bincount(places, values[present]) / np.bincount(places)
    return dict(zip(distinct.tolist(), means.tolist(), strict=True))


def _shortened(text: str) -> str:
    half = _EXAMPLE_CHARACTERS // 2
    return text if len(text) <= _EXAMPLE_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"
