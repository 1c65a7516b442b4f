"""From rules that say what each token leads to, to a task: every state is visited, a layer at a time."""

from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.language import END, UNUSED, Language, Turns
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.core.ties import settled
from rl4llm.errors import TooLargeError
from rl4llm.plumbing.progress import working

MAX_MOVES = 12_000_000
# Stands for the next state where there is none.
OVER = object()
# Its chance, the next state, the reward, and whether the turn was void.
Branch: TypeAlias = tuple[float, Any, float, bool]


class Rules(ABC):
    """A task's states are anything hashable, and each prompt has its own."""

    vocab: int
    length: int
    prompts: int
    start: Hashable

    @abstractmethod
    def branches(self, prompt: int, position: int, state: Any, token: int) -> Sequence[Branch]: ...

    @abstractmethod
    def probs(self, prompt: int, position: int, state: Any) -> Sequence[float]:
        """The reference's."""

    @abstractmethod
    def labels(self, prompt: int, state: Any) -> tuple[int, ...]:
        """Whole numbers to keep about the state."""

    @abstractmethod
    def kind(self, prompt: int, state: Any) -> Hashable:
        """States of different prompts can have one place in the graph only if they are of one kind."""

    @abstractmethod
    def check_size(self, edges: int) -> None:
        """Refuse a task with at least this many (prompt, state, token) entries, if that is too many."""


@dataclass(frozen=True, eq=False)
class Unrolled:
    """Arrays over (prompt, state, ...). A prompt that is not `present` in a state never reaches it."""

    offsets: Array
    present: Array
    probs: Array
    labels: Array
    links: Array
    chances: Array
    rewards: Array
    void: Array

    def common(self, table: Array) -> Array:
        """Each state's entry, from the first prompt that is present there."""
        return table[self.present.argmax(0), np.arange(table.shape[1])]

    def task(self, name: str, reference: Policy, eos: int | None, turns: Turns | None) -> Task:
        branches = self.links.shape[2] // self.probs.shape[2]
        language = Language(
            self.links, self.offsets, eos, branches, self.chances if branches > 1 else None, turns
        )
        rewards, ends = settled(self.rewards), self.links == END
        final, real = rewards[:, *language.ending_moves], ends[:, *language.ending_moves]
        # An ending of other prompts only copies one of this prompt's, and so adds no value of its own.
        final = np.where(real, final, np.take_along_axis(final, real.argmax(-1)[:, None], -1))
        return Task(name, language, reference, final[..., None]).paying(np.where(ends, 0.0, rewards))


class _Records:
    """What the rules said, in flat arrays: per state visited, per token, and per branch."""

    def __init__(self) -> None:
        self.cells, self.labels, self.probs, self.counts = array("i"), array("i"), array("d"), array("i")
        self.links, self.chances, self.rewards, self.void = array("i"), array("d"), array("d"), array("b")
        self.most = 1


def unroll(rules: Rules) -> Unrolled:
    rules.check_size(rules.length * rules.vocab * rules.prompts)
    records, offsets = _Records(), [0, 1]
    layer: list[dict[Hashable, int]] = [{rules.start: 0} for _ in range(rules.prompts)]
    with working("building the task", rules.length) as advance:
        for position in range(rules.length):
            places: dict[tuple[Hashable, int], int] = {}
            layer = [
                _expand(rules, x, position, own, places, offsets[-1], records) for x, own in enumerate(layer)
            ]
            # A layer that no episode reaches keeps one state, so that the longest length is the one given.
            offsets.append(offsets[-1] + max(len(places), 1))
            advance()
    return _assemble(rules, records, np.array(offsets[:-1]))


def _expand(
    rules: Rules,
    prompt: int,
    position: int,
    states: dict[Hashable, int],
    places: dict[tuple[Hashable, int], int],
    offset: int,
    records: _Records,
) -> dict[Hashable, int]:
    """Record a prompt's states of one layer, and give those of the next their `places`, from `offset` on."""
    found: dict[Hashable, int] = {}
    of_kind: Counter[Hashable] = Counter()
    for state, index in states.items():
        records.cells.extend((prompt, index))
        records.labels.extend(rules.labels(prompt, state))
        records.probs.extend(rules.probs(prompt, position, state))
        for token in range(rules.vocab):
            merged: dict[tuple[int, float, bool], float] = {}
            for chance, after, reward, void in rules.branches(prompt, position, state, token):
                if (link := END if after is OVER else found.get(after)) is None:
                    kind = rules.kind(prompt, after)
                    link = found[after] = offset + places.setdefault((kind, of_kind[kind]), len(places))
                    of_kind[kind] += 1
                merged[link, reward, void] = merged.get((link, reward, void), 0.0) + chance
            records.counts.append(len(merged))
            records.most = max(records.most, len(merged))
            for (link, reward, void), chance in merged.items():
                records.links.append(link)
                records.chances.append(chance)
                records.rewards.append(reward)
                records.void.append(void)
            edges = (offset + len(places)) * rules.vocab * rules.prompts
            rules.check_size(edges)
            if edges * records.most > MAX_MOVES:
                raise TooLargeError(
                    f"with up to {records.most:,} outcomes to a token, this task would have more than "
                    f"{MAX_MOVES:,} moves, the limit: merge outcomes that are alike, or make it shorter"
                )
    return found


def _assemble(rules: Rules, records: _Records, offsets: Array) -> Unrolled:
    prompts, states = np.reshape(records.cells, (-1, 2)).T
    visits = np.full((rules.prompts, offsets[-1]), -1)
    visits[prompts, states] = np.arange(len(states))
    present = visits >= 0
    # Where a prompt is absent it gets a copy of a state that it has in that layer, or else a blank.
    first = np.minimum.reduceat(np.where(present, visits, len(states)), offsets[:-1], axis=1)
    visits = np.where(present, visits, first.repeat(np.diff(offsets), axis=1))
    used = np.arange(records.most) < np.array(records.counts)[:, None]

    def per_state(values: Any, blank: Any) -> Array:
        rows = np.reshape(values, (len(states), -1))
        return np.vstack([rows, np.full(rows.shape[1], blank, dtype=rows.dtype)])[visits]

    def per_move(values: "array[Any]", blank: Any) -> Array:
        table = np.full(used.shape, blank, dtype=values.typecode)
        table[used] = values
        return per_state(table, blank)

    chances = per_move(records.chances, 0.0)
    chances[visits == len(states), :: records.most] = 1.0
    return Unrolled(
        offsets,
        present,
        per_state(records.probs, 1.0),
        per_state(records.labels, 0),
        per_move(records.links, UNUSED),
        chances,
        per_move(records.rewards, 0.0),
        per_move(records.void, 0) > 0,
    )
