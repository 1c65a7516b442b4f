"""A trajectory that is split into rows, a turn each, may count once or once for each row.

Both are in use, so this says which. Either way the rows must stay in their own prompt's group.
"""

from __future__ import annotations

import numpy as np

from rl4llm.audit.bench import TOLERANCE, Bench, batches
from rl4llm.audit.results.findings import Check, Skip, example, gap, moved
from rl4llm.losses.script import Floats, Ints, Script
from rl4llm.losses.target import Feature

KIND = "one trajectory as several rows"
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


def _script(bench: Bench, rewards: Floats, turns: Ints = _TURNS, long_turn: int = 2) -> Script:
    """Two prompts with three trajectories each. Every row carries its trajectory's reward."""
    lengths = np.repeat([2, long_turn, 2], turns).tolist()
    paid = np.repeat(rewards, turns).tolist()
    script = batches.build(bench.traits, [lengths] * 2, [paid] * 2, probability=0.3, width=5)
    ids = np.repeat(np.arange(6), np.tile(turns, 2))
    return script.but(advantages=script.rewards - 0.4, extras={"trajectory_ids": ids})


def votes(bench: Bench) -> Check:
    bench.need_kind("loss", "advantage")
    bench.need(Feature.REWARDS, Feature.ADVANTAGES)
    bench.need(Feature.TRAJECTORIES)
    bench.need_weights()
    # A reward of 0 is the same whether code sums a trajectory's rows or takes one of them.
    rewards = np.array([1.0, 0.0, 0.7])
    if bench.has(Feature.REWARDS) and (finding := _mixed(bench, rewards)) is not None:
        return finding
    level, baseline = _baseline(bench, rewards)
    if baseline == "none":
        rewards[1] = 0.2
    advantages = rewards - level

    def relative(long_turn: int) -> float:
        weights = bench.signal(_script(bench, rewards, long_turn=long_turn))
        return float(weights[_LONG].sum() / advantages[1] / (weights[_SHORT].sum() / advantages[0]))

    short, long = relative(2), relative(4)
    shapes = {"trajectory": (1, 1), "row": (3, 3), "token": (3, 6)}
    vote = next((name for name, shape in shapes.items() if np.allclose((short, long), shape, 0.01)), "other")
    sentences = [_BASELINES[baseline]] if baseline else []
    if bench.traits.kind == "advantage" and vote == "token":
        sentences.append("each row gets its trajectory's whole advantage")
    else:
        sentences.append(_VOTES.get(vote, f"3 turns weigh {short:.3g} times as much as 1"))
    return Check("pass", "; ".join(sentences), figures={"baseline": baseline, "vote": vote, "weight": short})


def _baseline(bench: Bench, rewards: Floats) -> tuple[float, str | None]:
    """Two trajectories of one shape have weights in the ratio of their rewards less the baseline."""
    weights = bench.signal(_script(bench, rewards)).sum(1)
    if not np.isfinite(weights).all() or weights[_SHORT] == weights[_OTHER]:
        raise Skip("its weights do not follow the rewards of split trajectories")
    slope = (weights[_SHORT] - weights[_OTHER]) / (rewards[0] - rewards[2])
    level = float(rewards[0] - weights[_SHORT] / slope)
    if not bench.has(Feature.REWARDS):
        return level, None
    levels = {"trajectory": rewards.mean(), "row": np.average(rewards, weights=_TURNS), "none": 0.0}
    return level, next((name for name, x in levels.items() if abs(level - x) < TOLERANCE), "other")


def _mixed(bench: Bench, rewards: Floats) -> Check | None:
    """A failure if one prompt's rewards reach the other's rows only once trajectories are split."""

    def reach(script: Script) -> tuple[float, Script, Floats, Floats]:
        raised = script.but(rewards=script.rewards + 5.0 * (script.group_ids == 1))
        before, after, first = bench.weights(script), bench.weights(raised), script.group_ids == 0
        return gap(after[first], before[first]), raised, after, before

    size, raised, after, before = reach(_script(bench, rewards))
    if size <= TOLERANCE or reach(_script(bench, rewards, np.ones(3, dtype=int)))[0] > TOLERANCE:
        return None
    return Check(
        "fail",
        f"with split trajectories and one prompt's rewards raised by 5 the other's gradient {moved(size)}",
        "Groups are cut by the number of rows, or the whole batch is taken as one group when that "
        "number is not prompts times group size.",
        size,
        example("trajectories of 1, 3 and 1 turns, with 5 added to group 1", raised, after, before),
    )


CHECKS = {"trajectories.votes": votes}
