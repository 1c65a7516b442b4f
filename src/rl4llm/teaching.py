"""What groups of rewards teach: which reward sets the advantages, and which groups and prompts teach nothing.

`diagnose`, the probe and `plan` all count here, and count as TRL does. A reward of NaN was not given, and
adds nothing to the total; a response with no reward at all stays out of its group's baseline. A masked
response, such as a truncated one under `mask_truncated_completions`, is in the baseline but gets no gradient.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.plumbing.disk import write_text

_CORRECTNESS = re.compile(
    r"(?<![a-z])acc(?!e)|correct|answer|equation|exact|pass|solve|success|verif|outcome", re.I
)
_MANNER = re.compile(
    r"format|length|style|xml|(?<![a-z])tags?(?![a-z])|lang|repet|penalt|brev|short|think", re.I
)
# Rewards that are equal in float32 tie.
_ROUNDING = 1e-7


@dataclass(frozen=True)
class RewardShare:
    """One reward's part in the advantages.

    Attributes:
        name: The reward.
        weight: What it is multiplied by in the total.
        mean: Its mean before the weight, or null if it was never given.
        share: Σ x·A / Σ A² over the responses that get a gradient, where A is the advantage and x the part of
            it that comes from this reward. The shares add up to 1. A reward that the others overrule has a
            negative one. Null if no group has an advantage.
        varies: The share of all groups in which it tells responses apart.
        alone: The share of all groups in which no other reward does.
    """

    name: str
    weight: float
    mean: float | None
    share: float | None
    varies: float
    alone: float


@dataclass(frozen=True)
class Teaching:
    """What some groups teach.

    Attributes:
        groups: How many there are.
        tied: The share whose responses all have one total reward.
        no_signal: The share that give no gradient: tied, or with every response that has an advantage masked.
        rewards: Each reward's part.
        main: The reward that the run is for: the one named for correctness, or else the one that can pay
            most. Null if that does not single one out.
    """

    groups: int
    tied: float
    no_signal: float
    rewards: tuple[RewardShare, ...]
    main: str | None

    @property
    def minor_share(self) -> float | None:
        """The share of the advantages that comes from rewards other than the main one, if there is one."""
        shares = [each.share for each in self.rewards if each.name == self.main]
        return 1 - shares[0] if shares and shares[0] is not None else None


@dataclass(frozen=True)
class Solved:
    """The prompts whose responses all pass or all fail.

    Attributes:
        prompts: How many distinct prompts had two or more scored responses.
        always: Those that every response solved, as they were given.
        never: Those that none did.
    """

    prompts: int
    always: tuple[Any, ...]
    never: tuple[Any, ...]

    def write(self, path: Path) -> Path:
        """Write JSON Lines of `{"prompt": ..., "solved": "always" or "never"}`, to filter a dataset by.

        Args:
            path: The file.
        """
        kinds = (("always", self.always), ("never", self.never))
        rows = ({"prompt": prompt, "solved": kind} for kind, prompts in kinds for prompt in prompts)
        return write_text(path, "".join(json.dumps(row, default=str) + "\n" for row in rows))


def teaching(
    rewards: Mapping[str, Array],
    weights: Mapping[str, float] | None = None,
    *,
    masked: Array | None = None,
    scaled: bool = False,
) -> Teaching:
    """Split the advantages r − group mean among the rewards.

    Args:
        rewards: Each reward's values, (group, member), with NaN where none was given.
        weights: Each reward's weight in the total. The default is 1.
        masked: (group, member), true for a response that gets no gradient.
        scaled: Whether each group's advantages are divided by their spread, as in GRPO.

    Returns:
        The shares, and the groups that teach nothing.
    """
    weights = {name: float((weights or {}).get(name, 1.0)) for name in rewards}
    totals = total(rewards, weights)
    scored = ~np.isnan(totals)
    counted = scored if masked is None else scored & ~np.asarray(masked, bool)
    whole = _centred(totals)
    scales = np.ones((len(whole), 1))
    if scaled:
        scales = (whole**2).sum(1, keepdims=True) / np.maximum(scored.sum(1, keepdims=True) - 1, 1)
        scales = 1 / (np.sqrt(scales) + 1e-4) ** 2
    pull = scales * whole * counted
    mass = float((pull * whole).sum())
    shares, varies = {}, {}
    for name, values in rewards.items():
        part = _centred(np.where(scored, weights[name] * np.nan_to_num(np.asarray(values, float)), np.nan))
        shares[name] = float((pull * part).sum()) / mass if mass else None
        varies[name] = ((part != 0) & counted).any(1)
    varying = np.sum(list(varies.values()), 0)
    parts = (
        RewardShare(
            name,
            weights[name],
            None if np.isnan(values).all() else float(np.nanmean(values)),
            shares[name],
            float(varies[name].mean()),
            float((varies[name] & (varying == 1)).mean()),
        )
        for name, values in rewards.items()
    )
    return Teaching(
        len(totals),
        float(tied(totals).mean()),
        float(without_signal(totals, masked).mean()),
        tuple(parts),
        main_reward(rewards, weights),
    )


def total(rewards: Mapping[str, Array], weights: Mapping[str, float] | None = None) -> Array:
    """The weighted sum of the rewards that were given, and NaN where none was.

    Args:
        rewards: Each reward's values, all of one shape.
        weights: Each reward's weight. The default is 1.
    """
    weighted = np.array(
        [(weights or {}).get(name, 1.0) * np.asarray(r, float) for name, r in rewards.items()]
    )
    return np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))


def tied(rewards: Array) -> Array:
    """Whether each group's scored responses all have one reward, (group,).

    Args:
        rewards: Total rewards before any KL penalty, (group, member).
    """
    highest, lowest = np.fmax.reduce(rewards, 1), np.fmin.reduce(rewards, 1)
    with np.errstate(invalid="ignore"):
        return ~(highest - lowest > _ROUNDING * np.abs(highest))


def without_signal(rewards: Array, masked: Array | None = None) -> Array:
    """Whether each group's rewards give no gradient, (group,).

    Args:
        rewards: Total rewards before any KL penalty, (group, member).
        masked: (group, member), true for a response that gets no gradient.
    """
    if masked is None:
        return tied(rewards)
    return ~((_centred(rewards) != 0) & ~np.asarray(masked, bool)).any(1)


def _centred(values: Array) -> Array:
    """Less the group's mean; exactly 0 in a group that ties, and where there is no value."""
    present = np.isfinite(values)
    filled = np.where(present, values, 0.0)
    centred = filled - filled.sum(1, keepdims=True) / np.maximum(present.sum(1, keepdims=True), 1)
    dust = np.abs(centred) <= _ROUNDING * np.abs(filled).max(1, keepdims=True)
    return np.where(present & ~dust & ~tied(values)[:, None], centred, 0.0)


def main_reward(rewards: Mapping[str, Array], weights: Mapping[str, float] | None = None) -> str | None:
    """The reward that a run is for, or None if neither names nor sizes single one out.

    It is the one named for correctness; or else the one that is not named for manner, as a format or length
    reward is. Of several, it is the one that can pay the most, by half as much again as the next.

    Args:
        rewards: Each reward's values, of any shape.
        weights: Each reward's weight. The default is 1.
    """
    used = [name for name in rewards if (weights or {}).get(name, 1.0)]
    plain = [name for name in used if not _MANNER.search(name)]
    names = list(filter(named_for_correctness, used)) or plain or used
    if len(names) < 2:
        return names[0] if names else None
    spans = {}
    for name in names:
        values = np.asarray(rewards[name], float)
        values = values[np.isfinite(values)]
        spans[name] = abs((weights or {}).get(name, 1.0)) * (np.ptp(values) if len(values) else 0.0)
    first, second, *_ = sorted(names, key=spans.__getitem__, reverse=True)
    return first if spans[first] > 1.5 * spans[second] else None


def named_for_correctness(name: str) -> bool:
    """Whether a reward's name says that it judges the answer, and not its manner."""
    return bool(_CORRECTNESS.search(name)) and not _MANNER.search(name)


def passes(reward: Array) -> tuple[Array, float] | None:
    """Which responses solve their prompt.

    Args:
        reward: The main reward, of any shape. A pass is its highest value, if it has two values or if 2% of
            responses reach that one. With a single value, all pass if it is positive and none otherwise.

    Returns:
        1 for a pass, 0 for a failure and NaN where no reward was given; and the reward that is a pass. None
        if the reward has no such level.
    """
    given = ~np.isnan(reward)
    levels = np.unique(reward[given])
    if not len(levels):
        return None
    level = float(levels[-1]) if len(levels) > 1 or levels[0] > 0 else 1.0
    if len(levels) > 2 and (reward == level).sum() < max(given.sum() / 50, 10):
        return None
    return np.where(given, reward == level, np.nan), level


def solved(prompts: Sequence[Any], passed: Array, which: Array | None = None) -> Solved:
    """The prompts that are always or never solved, over all of their groups.

    Args:
        prompts: The prompts, in any form that JSON can hold.
        passed: (group, member), from `passes`.
        which: (group,), each group's place in `prompts`. By default there is one group for each, in order.
    """
    which = np.arange(len(passed)) if which is None else which
    tries = np.bincount(which, (~np.isnan(passed)).sum(1), len(prompts))
    right = np.bincount(which, np.nansum(passed, 1), len(prompts))
    always, never = (np.flatnonzero((tries > 1) & (right == count)).tolist() for count in (tries, 0))
    return Solved(
        int((tries > 1).sum()), tuple(prompts[at] for at in always), tuple(prompts[at] for at in never)
    )
