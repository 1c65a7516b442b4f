"""Controls: a baseline that is read from the other responses of the group, and so changes no mean.

A controlled estimator is ĝ − (1/G)·Σ_i b_i·s_i, with s_i the whole score of response i. Its b_i depends on
the others alone, and s_i has mean zero, so only the variance changes. Off policy each token's score is
multiplied by current/sampler, which keeps that mean at zero. Rewards are those before any KL term.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array
from rl4llm.core.language import UNUSED
from rl4llm.core.policy import Policies
from rl4llm.core.task import Task
from rl4llm.errors import UsageError, flag, number, unknown
from rl4llm.estimators.batch import Batch, Group
from rl4llm.estimators.edges import IMPOSSIBLE
from rl4llm.metrics import mean_length
from rl4llm.plumbing.spelling import call, canonical, parse_call, parse_value

# A mean that is this close to a knot, in knots, is on it.
_ON_A_KNOT = 1e-9


class Control:
    """Gives each response's b."""

    def of_group(self, group: Group, dynamic: bool = False) -> Array:
        """One number per entry of the group.

        Under `dynamic` sampling a response whose others all tie must differ from them, so its score has a
        mean. Its b is then 0.
        """
        raise NotImplementedError

    def of_batch(self, batch: Batch, dynamic: bool = False) -> Array:
        """One number per response, (..., group, member)."""
        return self.of_group(batch.group, dynamic)


@dataclass(frozen=True)
class Table(Control):
    """b as a function of the others' mean reward: linear between G knots, and level beyond them.

    The knots are spread evenly from `low` to `high`. So where rewards take those two values, `values[k]` is
    the baseline of a response when k of the others are right.

    Attributes:
        values: one for each knot. With a `length`, as many slopes follow.
        low, high: by default the task's lowest and highest reward, and 0 and 1 where there is no task.
        length: if given, b also has each knot's slope times (the others' mean length/length − 1).
    """

    values: tuple[float, ...]
    low: float | None = None
    high: float | None = None
    length: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.values, list | tuple | np.ndarray) or not len(self.values):
            raise UsageError(f"a control's table is a list of numbers, one per member, not {self.values!r}")
        object.__setattr__(self, "values", tuple(number("a control's value", each) for each in self.values))
        if (self.low is None) != (self.high is None):
            raise UsageError("give a control's table both low and high, or neither")
        if self.low is not None:
            number("high", self.high, number("low", self.low))
        if self.length is not None:
            number("length", self.length, 0, above=True)

    def check_group(self, size: int) -> None:
        if len(self.values) != (needed := size * (1 if self.length is None else 2)):
            raise UsageError(
                f"the control's table has {len(self.values)} numbers, and a group of {size} needs {needed}: "
                "change the table or --group-size"
            )

    def features(self, group: Group, dynamic: bool = False) -> Array:
        """What each of `values` is multiplied by, (..., entry, value)."""
        return spread_out(*self._terms(group, dynamic), len(self.values))

    def of_group(self, group: Group, dynamic: bool = False) -> Array:
        places, amounts = self._terms(group, dynamic)
        return np.vecdot(np.array(self.values)[places], amounts)

    def _terms(self, group: Group, dynamic: bool) -> tuple[Array, Array]:
        self.check_group(group.size)
        low, high = (0.0, 1.0) if self.low is None or self.high is None else (self.low, self.high)
        return terms(group, low, high, self.length, dynamic)


@dataclass(frozen=True)
class Best(Control):
    """The table with the least variance over all prompts. The exact engine solves for it.

    Attributes:
        lengths: the table also reads the others' mean length.
    """

    lengths: bool = False

    def __post_init__(self) -> None:
        flag("lengths", self.lengths)

    def blank(self, task: Task, policies: Policies, size: int) -> Table:
        """A table of zeros whose knots span the task's rewards."""
        length = float(task.prompt_weights @ mean_length(task, policies.sampler)) if self.lengths else None
        return Table((0.0,) * (size * (1 + self.lengths)), *reward_range(task), length)

    def of_group(self, group: Group, dynamic: bool = False) -> Array:
        raise UsageError(
            "control=best needs the exact moments of a task, which are not known here: "
            "use control=learned, or give a table"
        )


@dataclass(frozen=True)
class Learned(Control):
    """A table that `learner.Learner` estimates from earlier batches, and supplies with each new one.

    Where the policy stands still, as in `compare`, it is the table learned from many groups of that policy.

    Attributes:
        decay: the weight that a batch keeps with each later one.
        lengths: the table also reads the others' mean length.
    """

    decay: float = 0.9
    lengths: bool = False

    def __post_init__(self) -> None:
        number("decay", self.decay, 0, 1)
        flag("lengths", self.lengths)

    def of_batch(self, batch: Batch, dynamic: bool = False) -> Array:
        """0 until a learner has supplied the batch."""
        return np.zeros(batch.rewards.shape) if batch.baselines is None else batch.baselines


class Named(NamedTuple):
    """A control's spelling. Its options are `build`'s."""

    build: Callable[..., Control]
    about: str


CONTROLS = {
    "best": Named(Best, "the table with the least variance, solved exactly"),
    "learned": Named(Learned, "a table estimated from earlier batches"),
    "table": Named(
        lambda values=(), low=None, high=None, length=None: Table(values, low, high, length),
        "values[k] when k of the others are right; also written as the bare list",
    ),
}


def control(spec: Any) -> Control | None:
    """A control from a spelling such as `learned(decay=0.8)`, or from a table's numbers."""
    if spec is None or isinstance(spec, Control):
        return spec
    if not isinstance(spec, str):
        return Table(spec)
    if isinstance(numbers := parse_value(spec), list | tuple):
        return Table(tuple(numbers))
    name, options = parse_call(spec)
    if canonical(name) == "none":
        return None
    if canonical(name) not in CONTROLS:
        raise unknown("control", name, ["best", "learned", "none"], "A table is a list such as [0.1, 0.2].")
    return call(name, CONTROLS[canonical(name)].build, options)


def terms(
    group: Group, low: Array | float, high: Array | float, length: Array | float | None, dynamic: bool
) -> tuple[Array, Array]:
    """The places in a table that make up each entry's b, and the amount of each, (..., entry, term)."""
    size, others = group.size, max(group.size - 1, 1)
    means = (group.sum(group.rewards - low) - (group.rewards - low)) / others
    places, amounts = knots(means, np.subtract(high, low), size)
    if length is not None:
        mean_lengths = (group.sum(group.lengths) - group.lengths) / others
        longer = (mean_lengths / length - 1) * (size > 1)
        places = np.concatenate([places, places + size], axis=-1)
        amounts = np.concatenate([amounts, amounts * longer[..., None]], axis=-1)
    return places, amounts * ~others_tie(group)[..., None] if dynamic else amounts


def knots(heights: Array, span: Array | float, count: int) -> tuple[Array, Array]:
    """The two of `count` knots, from 0 to `span`, that lie around each height, and their shares of it."""
    at = np.clip(heights / np.where(np.greater(span, 0), span, np.inf), 0, 1) * (count - 1)
    at = np.where(np.abs(at - at.round()) < _ON_A_KNOT, at.round(), at)
    below = np.minimum(at.astype(np.intp), max(count - 2, 0))
    places = np.stack([below, np.minimum(below + 1, count - 1)], axis=-1)
    return places, np.stack([1 - (at - below), at - below], axis=-1)


def spread_out(places: Array, amounts: Array, width: int) -> Array:
    """`terms` with one column for every place."""
    rows = np.arange(places[..., 0].size).reshape(*places.shape[:-1], 1)
    cells, amounts = np.broadcast_arrays(rows * width + places, amounts)
    return np.bincount(cells.ravel(), amounts.ravel(), rows.size * width).reshape(*places.shape[:-1], width)


def others_tie(group: Group) -> Array:
    """Whether all of each entry's others have the same reward, which is then the lowest or the highest."""
    tied = np.zeros(1, dtype=bool)
    for side in (1, -1):
        ranked = np.where(group.counts > 0, side * group.rewards, -np.inf)
        at_the_end = ranked == ranked.max(-1, keepdims=True)
        tied = tied | (group.sum(at_the_end) - at_the_end >= group.size - 1)
    return tied


def control_weights(baselines: Array, batch: Batch) -> Array:
    """What a control takes off each token's weight, before the mean over responses."""
    if batch.same("current", "sampler"):
        return baselines[..., None] * batch.mask
    drawn = batch.mask & (batch.logprobs_of("sampler") > IMPOSSIBLE)
    return baselines[..., None] * np.exp(np.where(drawn, batch.log_ratio("current", "sampler"), -np.inf))


def reward_range(task: Task) -> tuple[float, float]:
    """The lowest and the highest total reward that any response can get."""
    return -_highest(task, -1.0), _highest(task, 1.0)


def _highest(task: Task, side: float) -> float:
    language = task.language
    finals = np.where(True if task.chances is None else task.chances > 0, side * task.outcomes, -np.inf)
    if task.edge_rewards is None and not language.episodic:
        return float(finals.max())
    possible = (language.next_state != UNUSED) & (True if language.chances is None else language.chances > 0)
    along = 0.0 if task.edge_rewards is None else side * task.edge_rewards
    paid = np.broadcast_to(np.where(possible, along, -np.inf), (task.n_prompts, *possible.shape[1:]))
    worth = np.concatenate([np.zeros(paid.shape[:2]), finals.max(-1)], axis=1)
    successors, prompts = language.successors, np.arange(task.n_prompts)[:, None, None]
    for layer in reversed(language.layers):
        worth[:, layer] = (paid[:, layer] + worth[prompts, successors[:, layer]]).max(-1)
    return float(worth[:, 0].max())


def on_task(table: Table, task: Task) -> Table:
    """The table with the task's range of rewards, unless it has one."""
    if table.low is not None:
        return table
    low, high = reward_range(task)
    return replace(table, low=low, high=high)


def check_sampler(task: Task, policies: Policies) -> None:
    """A score has mean zero only under a sampler that can draw every token of the policy's."""
    if policies.sampler is policies.current:
        return
    reached = passes.forward(task.language, policies.sampler.probs)[:, : task.language.n_states, None] > 0
    if (reached & (policies.sampler.logprobs <= IMPOSSIBLE) & (policies.current.probs > 0)).any():
        raise UsageError(
            "a control would change the mean under a sampler that never draws some tokens: "
            "leave out --top-k or the control"
        )
