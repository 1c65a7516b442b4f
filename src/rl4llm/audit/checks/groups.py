"""A response must be compared with its own group, or with the whole batch, and nothing between.

A batch-level baseline also lets one prompt's rewards reach another, and is a design. What tells it
from a mix-up is symmetry: no right estimator cares in which order groups, or their rows, come.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from rl4llm.audit.checks.invariance import drawn_order_difference
from rl4llm.audit.checks.registry import check
from rl4llm.audit.findings import Check, Skip, example, gap, moved, scale
from rl4llm.audit.subject import LENGTHS, POLICY_GRADIENTS, TOLERANCE, Crash, Subject
from rl4llm.audit.trials import batches
from rl4llm.losses.script import Floats, Ints, Script
from rl4llm.losses.target import Feature

_PAIRED_WRONGLY = (
    "Advantages and responses are paired by position and wrongly: rows are sorted, transposed or "
    "shifted on one side only, or a loop leaves one out."
)
_REWARDS = (1.0, 0.0, 0.3, 0.9, 0.1, 0.6, 0.2, 0.8, 0.45, 0.05, 0.7)


def _script(subject: Subject, sizes: tuple[int, ...]) -> Script:
    rewards = np.split(np.resize(_REWARDS, sum(sizes)), np.cumsum(sizes)[:-1])
    lengths = [[2] * size for size in sizes]
    return batches.build(subject.traits, lengths, [r.tolist() for r in rewards], probability=0.3)


def _raised(script: Script, group: int) -> Script:
    return script.but(rewards=script.rewards + 5.0 * (script.group_ids == group))


def _orders(script: Script) -> Iterator[Ints]:
    """The groups in other orders, then the first group's rows in another."""
    groups = [np.flatnonzero(script.group_ids == g) for g in np.unique(script.group_ids)]
    yield np.concatenate([*groups[1:], groups[0]])
    yield np.concatenate([groups[1], groups[0], *groups[2:]])
    yield np.concatenate([np.roll(groups[0], 1), *groups[1:]])


def _reordered(subject: Subject, script: Script, order: Ints) -> Floats:
    """The weights with the rows in this order, put back in the script's."""
    return subject.weights(batches.reordered(script, order))[np.argsort(order)]


def _cares_for_order(subject: Subject, script: Script, weights: Floats) -> bool:
    return any(gap(_reordered(subject, script, order), weights) > TOLERANCE for order in _orders(script))


@check(
    "groups-mixed.order",
    "ignores the order of groups, and of a group's rows",
    needs=[(Feature.REWARDS, Feature.ADVANTAGES)],
    weights=True,
)
def group_order(subject: Subject) -> Check:
    """Tokens picked by rank may tie in one batch or the other, so both must show a difference."""
    told = subject.has(Feature.GROUPS) or subject.traits.group_size or not subject.has(Feature.REWARDS)
    if not told and subject.coupled and _baseline(subject, _script(subject, (4,) * 3))[0] != "batch":
        raise Skip("it is not told its groups")
    rewards = np.resize(_REWARDS, (3, subject.size())).tolist()
    # What unequal lengths do in its own micro-batches is the batch-split checks' to report.
    splits = (loop := subject.traits.loop) is not None and loop.splits
    if loop is not None and loop.partial_steps and subject.coupled:
        raise Skip("each of its optimiser steps has statistics of its own")
    for chance in (None, 0.3):
        script = subject.batch(3, lengths=((3,),) if splits else LENGTHS, rewards=rewards, probability=chance)
        before = subject.weights(script)
        if not np.isfinite(before).all() or not before.any():
            raise Skip("it has no finite, non-zero gradient to compare with")
        across, _, within = _orders(script)
        after = _reordered(subject, script, across)
        if (size := gap(after, before)) <= TOLERANCE:
            if not splits and (drawn := drawn_order_difference(subject)) is not None:
                return drawn.failure("with the groups in another order", _PAIRED_WRONGLY)
            return _order_within(subject, script, before, within)
    return Check(
        "fail",
        f"with the first group moved to the end of the batch the gradient {moved(size)}",
        _PAIRED_WRONGLY,
        size,
        example("the first group moved to the end, and shown back in its place", script, after, before),
    )


def _order_within(subject: Subject, script: Script, before: Floats, order: Ints) -> Check:
    after = before if subject.traits.kind == "pairs" else _reordered(subject, script, order)
    if (size := gap(after, before)) <= TOLERANCE:
        return Check("pass", "the order of the batch's groups changes nothing")
    cause = "A slice of the group is off by one, unless one row is special, as a greedy baseline is."
    shown = example("the first group's rows turned by one, and shown back in place", script, after, before)
    return Check("warn", f"with a group's rows reordered the gradient {moved(size)}", cause, size, shown)


def _mixed(subject: Subject, script: Script) -> Check | None:
    """A failure if a prompt's rewards reach other prompts in a way that depends on row order."""
    before = subject.weights(script)
    last = int(script.group_ids[-1])
    stretched = script.but(rewards=script.rewards * np.where(script.group_ids == 0, 3.0, 1.0))
    for group, changed, what in (
        (0, _raised(script, 0), "raised by 5"),
        (last, _raised(script, last), "raised by 5"),
        (0, stretched, "tripled"),
    ):
        after, others = subject.weights(changed), script.group_ids != group
        size = gap(after[others], before[others])
        if TOLERANCE < size < np.inf and _cares_for_order(subject, changed, after):
            return Check(
                "fail",
                f"with one prompt's rewards {what} the other prompts' gradient {moved(size)}, "
                "and differently when the rows are reordered",
                "Rows are grouped by position and wrongly: a reshape with its axes swapped or "
                "a fixed group size, or `repeat` where `repeat_interleave` was meant.",
                size,
                example(f"the rewards of group {group} {what}", changed, after, before),
            )
    return None


def _baseline(subject: Subject, script: Script) -> tuple[str, float]:
    """What adding 5 to the first prompt's rewards does, up to a factor common to all groups."""
    before, after = subject.weights(script), subject.weights(_raised(script, 0))
    if not np.isfinite(before).all() or not before.any():
        raise Skip("it has no finite, non-zero gradient to compare with")
    size, others = gap(after, before), script.group_ids != 0
    if size <= TOLERANCE:
        return "group", size
    if gap(after[others], before[others]) <= TOLERANCE:
        return "own", size
    return ("scale" if gap(after, scale(after, before) * before) <= TOLERANCE else "batch"), size


def _needs(subject: Subject) -> None:
    subject.need_kind("loss", "advantage")
    subject.need(Feature.REWARDS)
    subject.need_weights()


@check(
    "groups-mixed.reward-shift",
    "compares a response with its own group or with the whole batch",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS],
    weights=True,
)
def reward_shift(subject: Subject) -> Check:
    shapes = ((3, 2), (3, 4)) if subject.slow else ((2, 2), (3, 2), (2, 3), (4, 2), (4, 3), (6, 6), (3, 4))
    scripts = [
        _script(subject, sizes) for sizes in dict.fromkeys((subject.size(size),) * n for n, size in shapes)
    ]
    if (finding := _first(partial(_mixed, subject), scripts)) is not None:
        return finding
    script = scripts[-1]
    baseline, size = _baseline(subject, script)
    summary = {
        "group": "adding 5 to one prompt's rewards changes nothing",
        "own": "no prompt's rewards reach another; their level matters, by design",
        "scale": "each group has its own baseline, under a normaliser shared by the batch",
        "batch": "its baseline is shared by the batch, and treats all rows alike",
    }[baseline]
    if baseline == "batch" and subject.has(Feature.GROUPS) and not subject.traits.trainer:
        raised = _raised(script, 0)
        shown = example("5 added to group 0", raised, subject.weights(raised), subject.weights(script))
        cause = "That is a design, as in REINFORCE++, but this function is told its groups."
        return Check("warn", summary, cause, size, shown, {"baseline": baseline})
    return Check("pass", summary, figures={"baseline": baseline})


@check(
    "groups-mixed.uneven-groups",
    "keeps groups of different sizes apart",
    kinds=POLICY_GRADIENTS,
    needs=[Feature.REWARDS, Feature.UNEVEN_GROUPS],
    weights=True,
    about="uneven-groups",
)
def uneven_groups(subject: Subject) -> Check:
    even, _ = _baseline(subject, _script(subject, (3, 3)))
    scripts = [_script(subject, sizes) for sizes in ((2, 3), (2, 4), (4, 2, 3))]
    finding = _first(lambda script: _mixed(subject, script) or _lost_baseline(subject, script, even), scripts)
    return finding or Check("pass", "groups of 2, 3 and 4 in one batch are kept apart")


def _first(find: Callable[[Script], Check | None], scripts: list[Script]) -> Check | None:
    """A finding comes before a crash: a reshape may raise on some sizes and mix up others in silence."""
    crashes = []
    for script in scripts:
        try:
            if (finding := find(script)) is not None:
                return finding
        except Crash as crash:
            crashes.append(crash)
    if crashes:
        raise crashes[0]
    return None


def _lost_baseline(subject: Subject, script: Script, even: str) -> Check | None:
    if even != "group":
        return None
    before = subject.weights(script)
    for group in np.unique(script.group_ids):
        raised = _raised(script, int(group))
        after = subject.weights(raised)
        if (size := gap(after, before)) > TOLERANCE:
            return Check(
                "fail",
                f"with unequal groups and 5 added to one's rewards the gradient {moved(size)}",
                "One group size is assumed for all groups, in a mean or a reshape.",
                size,
                example(f"5 added to the rewards of group {group}", raised, after, before),
            )
    return None


_TURNS = np.array([1, 3, 1])
_SHORT, _LONG, _OTHER = 0, slice(1, 4), 4
"""The rows of the first prompt's three trajectories."""
_BASELINES = {
    "trajectory": "in the baseline a trajectory has one vote",
    "row": "in the baseline a row has one vote, so long trajectories count for more",
    "none": "it has no baseline",
    "other": "its baseline is the mean of neither trajectories nor rows",
}
_VOTES = {
    "trajectory": "in the loss a trajectory has one vote",
    "row": "in the loss a row has one vote, so 3 turns weigh 3 times as much as 1",
    "token": "in the loss every token weighs the same, however the rows are cut",
}


def _split(subject: Subject, rewards: Floats, turns: Ints = _TURNS, long_turn: int = 2) -> Script:
    """Two prompts with three trajectories each. Every row carries its trajectory's reward."""
    lengths = np.repeat([2, long_turn, 2], turns).tolist()
    paid = np.repeat(rewards, turns).tolist()
    script = batches.build(subject.traits, [lengths] * 2, [paid] * 2, probability=0.3, width=5)
    ids = np.repeat(np.arange(6), np.tile(turns, 2))
    return script.but(advantages=script.rewards - 0.4, extras={"trajectory_ids": ids})


@check(
    "trajectories.votes",
    "keeps a trajectory's rows in their group; the check says what has one vote",
    kinds=POLICY_GRADIENTS,
    needs=[(Feature.REWARDS, Feature.ADVANTAGES), Feature.TRAJECTORIES],
    weights=True,
)
def votes(subject: Subject) -> Check:
    # A reward of 0 is the same whether code sums a trajectory's rows or takes one of them.
    rewards = np.array([1.0, 0.0, 0.7])
    if subject.has(Feature.REWARDS) and (finding := _mixed_when_split(subject, rewards)) is not None:
        return finding
    level, baseline = _level(subject, rewards)
    if baseline == "none":
        rewards[1] = 0.2
    advantages = rewards - level

    def relative(long_turn: int) -> float:
        weights = subject.signal(_split(subject, rewards, long_turn=long_turn))
        return float(weights[_LONG].sum() / advantages[1] / (weights[_SHORT].sum() / advantages[0]))

    short, long = relative(2), relative(4)
    shapes = {"trajectory": (1, 1), "row": (3, 3), "token": (3, 6)}
    vote = next((name for name, shape in shapes.items() if np.allclose((short, long), shape, 0.01)), "other")
    sentences = [_BASELINES[baseline]] if baseline else []
    if subject.traits.kind == "advantage" and vote == "token":
        sentences.append("each row gets its trajectory's whole advantage")
    else:
        sentences.append(_VOTES.get(vote, f"3 turns weigh {short:.3g} times as much as 1"))
    return Check("pass", "; ".join(sentences), figures={"baseline": baseline, "vote": vote, "weight": short})


def _level(subject: Subject, rewards: Floats) -> tuple[float, str | None]:
    """Two trajectories of one shape have weights in the ratio of their rewards less the baseline."""
    weights = subject.signal(_split(subject, rewards)).sum(1)
    if not np.isfinite(weights).all() or weights[_SHORT] == weights[_OTHER]:
        raise Skip("its weights do not follow the rewards of split trajectories")
    slope = (weights[_SHORT] - weights[_OTHER]) / (rewards[0] - rewards[2])
    level = float(rewards[0] - weights[_SHORT] / slope)
    if not subject.has(Feature.REWARDS):
        return level, None
    levels = {"trajectory": rewards.mean(), "row": np.average(rewards, weights=_TURNS), "none": 0.0}
    return level, next((name for name, x in levels.items() if abs(level - x) < TOLERANCE), "other")


def _mixed_when_split(subject: Subject, rewards: Floats) -> Check | None:
    """A failure if one prompt's rewards reach the other's rows only once trajectories are split."""

    def reach(script: Script) -> tuple[float, Script, Floats, Floats]:
        raised = script.but(rewards=script.rewards + 5.0 * (script.group_ids == 1))
        before, after, first = subject.weights(script), subject.weights(raised), script.group_ids == 0
        return gap(after[first], before[first]), raised, after, before

    size, raised, after, before = reach(_split(subject, rewards))
    if size <= TOLERANCE or reach(_split(subject, rewards, np.ones(3, dtype=int)))[0] > TOLERANCE:
        return None
    return Check(
        "fail",
        f"with split trajectories and one prompt's rewards raised by 5 the other's gradient {moved(size)}",
        "Groups are cut by the number of rows, or the whole batch is taken as one group when that "
        "number is not prompts times group size.",
        size,
        example("trajectories of 1, 3 and 1 turns, with 5 added to group 1", raised, after, before),
    )
