"""A response must be compared with its own group, or with the whole batch, and nothing between.

A batch-level baseline also lets one prompt's rewards reach another, and is a design. What tells it
from a mix-up is symmetry: no right estimator cares in which order groups, or their rows, come.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from rl4llm.audit.bench import TOLERANCE, Bench, Crash, batches
from rl4llm.audit.checks.invariance import drawn_order_difference
from rl4llm.audit.results.findings import Check, Skip, example, gap, moved, scale
from rl4llm.losses.script import Floats, Ints, Script
from rl4llm.losses.target import Feature

KIND = "groups mixed"
_PAIRED_WRONGLY = (
    "Advantages and responses are paired by position and wrongly: rows are sorted, transposed or "
    "shifted on one side only, or a loop leaves one out."
)
_REWARDS = (1.0, 0.0, 0.3, 0.9, 0.1, 0.6, 0.2, 0.8, 0.45, 0.05, 0.7)


def _script(bench: Bench, sizes: tuple[int, ...]) -> Script:
    rewards = np.split(np.resize(_REWARDS, sum(sizes)), np.cumsum(sizes)[:-1])
    lengths = [[2] * size for size in sizes]
    return batches.build(bench.traits, lengths, [r.tolist() for r in rewards], probability=0.3)


def _raised(script: Script, group: int) -> Script:
    return script.but(rewards=script.rewards + 5.0 * (script.group_ids == group))


def _orders(script: Script) -> Iterator[Ints]:
    """The groups in other orders, then the first group's rows in another."""
    groups = [np.flatnonzero(script.group_ids == g) for g in np.unique(script.group_ids)]
    yield np.concatenate([*groups[1:], groups[0]])
    yield np.concatenate([groups[1], groups[0], *groups[2:]])
    yield np.concatenate([np.roll(groups[0], 1), *groups[1:]])


def _reordered(bench: Bench, script: Script, order: Ints) -> Floats:
    """The weights with the rows in this order, put back in the script's."""
    return bench.weights(batches.reordered(script, order))[np.argsort(order)]


def _cares_for_order(bench: Bench, script: Script, weights: Floats) -> bool:
    return any(gap(_reordered(bench, script, order), weights) > TOLERANCE for order in _orders(script))


def group_order(bench: Bench) -> Check:
    """Tokens picked by rank may tie in one batch or the other, so both must show a difference."""
    bench.need_weights()
    bench.need(Feature.REWARDS, Feature.ADVANTAGES)
    told = bench.has(Feature.GROUPS) or bench.traits.group_size or not bench.has(Feature.REWARDS)
    if not told and bench.coupled and _baseline(bench, _script(bench, (4,) * 3))[0] != "batch":
        raise Skip("it is not told its groups")
    rewards = np.resize(_REWARDS, (3, bench.size())).tolist()
    for chance in (None, 0.3):
        script = bench.batch(3, rewards=rewards, probability=chance)
        before = bench.weights(script)
        if not np.isfinite(before).all() or not before.any():
            raise Skip("it has no finite, non-zero gradient to compare with")
        across, _, within = _orders(script)
        after = _reordered(bench, script, across)
        if (size := gap(after, before)) <= TOLERANCE:
            if (drawn := drawn_order_difference(bench)) is not None:
                return drawn.failure("with the groups in another order", _PAIRED_WRONGLY)
            return _order_within(bench, script, before, within)
    return Check(
        "fail",
        f"with the first group moved to the end of the batch the gradient {moved(size)}",
        _PAIRED_WRONGLY,
        size,
        example("the first group moved to the end, and shown back in its place", script, after, before),
    )


def _order_within(bench: Bench, script: Script, before: Floats, order: Ints) -> Check:
    after = before if bench.traits.kind == "pairs" else _reordered(bench, script, order)
    if (size := gap(after, before)) <= TOLERANCE:
        return Check("pass", "the order of the batch's groups changes nothing")
    cause = "A slice of the group is off by one, unless one row is special, as a greedy baseline is."
    shown = example("the first group's rows turned by one, and shown back in place", script, after, before)
    return Check("warn", f"with a group's rows reordered the gradient {moved(size)}", cause, size, shown)


def _mixed(bench: Bench, script: Script) -> Check | None:
    """A failure if a prompt's rewards reach other prompts in a way that depends on row order."""
    before = bench.weights(script)
    last = int(script.group_ids[-1])
    stretched = script.but(rewards=script.rewards * np.where(script.group_ids == 0, 3.0, 1.0))
    for group, changed, what in (
        (0, _raised(script, 0), "raised by 5"),
        (last, _raised(script, last), "raised by 5"),
        (0, stretched, "tripled"),
    ):
        after, others = bench.weights(changed), script.group_ids != group
        size = gap(after[others], before[others])
        if TOLERANCE < size < np.inf and _cares_for_order(bench, changed, after):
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


def _baseline(bench: Bench, script: Script) -> tuple[str, float]:
    """What adding 5 to the first prompt's rewards does, up to a factor common to all groups."""
    before, after = bench.weights(script), bench.weights(_raised(script, 0))
    if not np.isfinite(before).all() or not before.any():
        raise Skip("it has no finite, non-zero gradient to compare with")
    size, others = gap(after, before), script.group_ids != 0
    if size <= TOLERANCE:
        return "group", size
    if gap(after[others], before[others]) <= TOLERANCE:
        return "own", size
    return ("scale" if gap(after, scale(after, before) * before) <= TOLERANCE else "batch"), size


def _needs(bench: Bench) -> None:
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS)
    bench.need_weights()


def reward_shift(bench: Bench) -> Check:
    _needs(bench)
    shapes = ((3, 2), (3, 4)) if bench.slow else ((2, 2), (3, 2), (2, 3), (4, 2), (4, 3), (6, 6), (3, 4))
    scripts = [
        _script(bench, sizes) for sizes in dict.fromkeys((bench.size(size),) * n for n, size in shapes)
    ]
    if (finding := _first(partial(_mixed, bench), scripts)) is not None:
        return finding
    script = scripts[-1]
    baseline, size = _baseline(bench, script)
    summary = {
        "group": "adding 5 to one prompt's rewards changes nothing",
        "own": "no prompt's rewards reach another; their level matters, by design",
        "scale": "each group has its own baseline, under a normaliser shared by the batch",
        "batch": "its baseline is shared by the batch, and treats all rows alike",
    }[baseline]
    if baseline == "batch" and bench.has(Feature.GROUPS) and not bench.traits.trainer:
        raised = _raised(script, 0)
        shown = example("5 added to group 0", raised, bench.weights(raised), bench.weights(script))
        cause = "That is a design, as in REINFORCE++, but this function is told its groups."
        return Check("warn", summary, cause, size, shown, {"baseline": baseline})
    return Check("pass", summary, figures={"baseline": baseline})


def uneven_groups(bench: Bench) -> Check:
    _needs(bench)
    bench.need(Feature.UNEVEN_GROUPS)
    even, _ = _baseline(bench, _script(bench, (3, 3)))
    scripts = [_script(bench, sizes) for sizes in ((2, 3), (2, 4), (4, 2, 3))]
    finding = _first(lambda script: _mixed(bench, script) or _lost_baseline(bench, script, even), scripts)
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


def _lost_baseline(bench: Bench, script: Script, even: str) -> Check | None:
    if even != "group":
        return None
    before = bench.weights(script)
    for group in np.unique(script.group_ids):
        raised = _raised(script, int(group))
        after = bench.weights(raised)
        if (size := gap(after, before)) > TOLERANCE:
            return Check(
                "fail",
                f"with unequal groups and 5 added to one's rewards the gradient {moved(size)}",
                "One group size is assumed for all groups, in a mean or a reshape.",
                size,
                example(f"5 added to the rewards of group {group}", raised, after, before),
            )
    return None


CHECKS = {
    "groups-mixed.reward-shift": reward_shift,
    "groups-mixed.uneven-groups": uneven_groups,
    "groups-mixed.order": group_order,
}
