"""Logged responses, as the few numbers each that outlive their text."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.results import Example

# No reward function has these names.
CHARACTERS, REST = " characters", "the rest of the score"
_EXAMPLES = 4
_EXAMPLE_CHARACTERS = 1500
#: Distinct prompts are kept, to be listed, up to this many characters in all.
PROMPT_CHARACTERS = 200_000_000


@dataclass(frozen=True)
class Responses:
    """Every response that a run logged, a group's members adjacent and the groups in order of step.

    Attributes:
        steps, sizes: (group,).
        rewards, advantages: (response,). A reward is NaN if the response was not scored.
        parts: Each reward function's own rewards, (response,).
        weights: What each part counts for in the total.
        main: The part that the user named as the one that the run is for.
        truncated: (response,), if a column says which were cut off.
        prompts: The distinct prompts as they were logged, or None if they were too long to keep.
        prompt_of: (group,), each one's place among them.
    """

    steps: Array
    sizes: Array
    rewards: Array
    advantages: Array | None = None
    parts: Mapping[str, Array] = field(default_factory=dict)
    weights: Mapping[str, float] = field(default_factory=dict)
    main: str | None = None
    truncated: Array | None = None
    prompts: Sequence[Any] | None = None
    prompt_of: Array | None = None
    examples: tuple[Example, ...] = ()

    @property
    def usual_size(self) -> int:
        return int(np.bincount(self.sizes).argmax())

    @property
    def grouped(self) -> Array:
        """(group,), true for those that `padded` holds: not lone responses, nor odd ones of huge size."""
        return (self.sizes > 1) & (self.sizes <= 4 * self.usual_size)

    def padded(self, values: Array) -> Array:
        """(group, member), from (response,), with NaN past the end of a smaller group."""
        sizes = self.sizes[self.grouped]
        table = np.full((len(sizes), sizes.max()), np.nan)
        table[np.arange(sizes.max()) < sizes[:, None]] = values[np.repeat(self.grouped, self.sizes)]
        return table

    def of_usual_size(self, values: Array) -> Array:
        """(group, member), from (response,), for the groups of the commonest size."""
        size = self.usual_size
        return values[np.repeat(self.sizes == size, self.sizes)].reshape(-1, size)


class Collected:
    """Collects responses in the order read, in eight bytes a figure."""

    def __init__(self) -> None:
        self._steps, self._keys, self._prompt_of = array("q"), array("q"), array("q")
        self._figures: dict[str, array[float]] = {}
        self._latest: list[tuple[int, int, str, str]] = []
        self._places: dict[int, int] = {}
        self._room = PROMPT_CHARACTERS
        self.prompts: list[Any] | None = []

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: int, group: object, prompt: Any, response: Any, figures: Mapping[str, float]) -> None:
        """One response. `group` is anything hashable that the members of a group share."""
        row, key, asked, answer = len(self), hash(group), text_of(prompt), text_of(response)
        self._steps.append(step)
        self._keys.append(key)
        self._prompt_of.append(self._place(asked, prompt))
        for name, value in (*figures.items(), (CHARACTERS, len(answer))):
            column = self._figures.setdefault(name, array("d"))
            if len(column) < row:
                column.extend(array("d", [np.nan]) * (row - len(column)))
            column.append(value)
        shown = (self._steps[self._latest[0][0]], self._latest[0][1]) if self._latest else (-1, key)
        if step > shown[0]:
            self._latest = []
        elif len(self._latest) == _EXAMPLES or (step, key) != shown:
            return
        self._latest.append((row, key, _shortened(asked), _shortened(answer)))

    def _place(self, text: str, prompt: Any) -> int:
        if (mark := hash(text)) not in self._places:
            self._places[mark] = len(self._places)
            self._room -= len(text)
            if self._room < 0 or self.prompts is None:
                self.prompts = None
            else:
                self.prompts.append(prompt)
        return self._places[mark]

    @property
    def steps(self) -> Array:
        return np.asarray(self._steps)

    @property
    def keys(self) -> Array:
        return np.asarray(self._keys)

    @property
    def prompt_of(self) -> Array:
        return np.asarray(self._prompt_of)

    def figures(self) -> dict[str, Array]:
        """Each (response,), with NaN where a response had none. `CHARACTERS` is its length."""
        for column in self._figures.values():
            column.extend(array("d", [np.nan]) * (len(self) - len(column)))
        return {name: np.asarray(column) for name, column in self._figures.items()}

    def examples(self, rewards: Array) -> tuple[Example, ...]:
        """A few responses to the last step's first prompt, from their rewards in the order read."""
        return tuple(
            Example(self._steps[row], prompt, response, float(rewards[row]))
            for row, _, prompt, response in self._latest
            if not np.isnan(rewards[row])
        )


def text_of(value: object) -> str:
    """A text, or the texts of a conversation's messages."""
    if isinstance(value, list):
        return "\n".join(map(text_of, value))
    if isinstance(value, dict) and ("content" in value or "text" in value):
        return text_of(value.get("content") or value.get("text") or "")
    return str(value)


def run_lengths(*columns: Array) -> Array:
    """The lengths of the runs of rows that are equal in every column."""
    changes = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.diff(np.flatnonzero(np.concatenate([[True], changes, [True]])))


def _shortened(text: str) -> str:
    half = _EXAMPLE_CHARACTERS // 2
    return text if len(text) <= _EXAMPLE_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"
