"""How a token's weight responds to the importance ratio: measured, for checks and for identity."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rl4llm.audit.findings import Skip
from rl4llm.audit.subject import Subject, remembered
from rl4llm.audit.trials import batches
from rl4llm.losses.script import Floats, Role, Script

Level = Literal["none", "token", "geometric", "product"]
NUDGE = 2e-4
"""A log-ratio inside the narrowest clip range in use (GSPO's), yet a thousand float32 roundings."""

_GRID = np.array([1e-4, 1e-3, 0.01, 0.04, 0.08, 0.13, 0.21, 0.3, 0.41, 0.55, 0.7, 1, 1.5, 2.1, 2.99, 3])
_ROUNDS = 4
CHANCES = {1: 0.5, -1: 0.04}
"""Of each token in a sweep, by the side of ratio 1. 0.04 leaves the old policy room for a ratio of 1/20."""


@dataclass(frozen=True)
class Slope:
    """d log weight / d log ratio at ratio 1, for each sign of advantage, and whose ratio it is."""

    level: Level
    positive: float
    negative: float

    @property
    def is_plain(self) -> bool:
        return max(abs(self.positive - 1), abs(self.negative - 1)) < 0.05


@dataclass(frozen=True)
class Branch:
    """One sign of advantage on one side of ratio 1. Factors are weights over the on-policy weight."""

    ratios: Floats
    factors: Floats
    cut: float | None
    """The ratio past which the gradient drops to nothing."""
    cap: float | None
    """The factor at which the weight levels off."""

    def gain(self, ratio: float) -> float:
        """The factor over the ratio, at the measured ratio nearest to this one."""
        at = np.argmin(np.abs(np.log(self.ratios / ratio)))
        return float(self.factors[at] / self.ratios[at])

    @property
    def follows_ratio(self) -> bool:
        """Whether the weight is the ratio all the way out."""
        return bool(np.allclose(self.factors, self.ratios, rtol=1e-3))


@dataclass(frozen=True)
class Response:
    """The four branches, keyed by (sign of the advantage, side of ratio 1)."""

    slope: Slope
    branches: dict[tuple[int, int], Branch]


@remembered
def signed_rewards(subject: Subject) -> tuple[float, ...]:
    """A pattern of rewards that pushes some responses up and others down, if any does."""
    for rewards in ((1.0, 0.0), (1.0, -1.0)):
        weights = subject.signal(flat_batch(subject, rewards))
        if weights.min() < -1e-3 * np.abs(weights).max() < 0 and weights.max() > 0:
            return rewards
    # Some advantages are all 0 unless one response is the best.
    return (1.0, 0.0) if weights.any() else (1.0, *[0.0] * (subject.size() - 1))


def flat_batch(
    subject: Subject, rewards: tuple[float, ...], rows: int = 8, length: int = 2, chance: float = 0.3
) -> Script:
    """Every token has the same chance. Entropies fall slightly from row to row, and more along a row, so
    that code which keeps the highest of them keeps the first tokens of the first rows.
    """
    groups = -(-rows // subject.size())
    script = subject.batch(groups, lengths=((length,),), rewards=(rewards,), probability=chance)
    place = (script.group_ids + script.token_ids[:, 0] / script.vocab) / groups
    sharper = 1 + 0.01 * (place[:, None] + np.arange(script.width))
    table = script.tables["current"] * sharper[..., None]
    return batches.with_tables(script, batches.rescored(table, script.token_ids, script.logprobs()))


def signs_of(weights: Floats) -> Floats:
    """The sign of each row's first token, or 0 where it has no weight to speak of."""
    first = np.nan_to_num(weights[:, 0])
    return np.where(np.abs(first) > 1e-4 * np.abs(first).max(), np.sign(first), 0.0)


def measure_slope(subject: Subject, alone: Role | None = None) -> Slope:
    """The old policy and the sampler move together, unless one role moves `alone`.

    A baseline or a weight may read the old policy for ends of its own. So if moving that gives an odd
    power, while moving the current policy gives exactly 1, the power is 1.
    """
    slope = _nudged(subject, alone)
    if alone is None and slope.level != "none" and not slope.is_plain:
        by_current = _nudged(subject, "current")
        if by_current.is_plain:
            return by_current
    return slope


def _nudged(subject: Subject, alone: Role | None) -> Slope:
    """Nudge the first token's ratio in rows of two lengths, and see which weights follow.

    Only the first rows of a large batch are nudged, so a ratio that is normalised over the batch
    keeps nearly its slope.
    """
    own: dict[int, dict[int, float]] = {}
    spreads = False
    for length in (2, 4):
        script = flat_batch(subject, signed_rewards(subject), rows=32, length=length)
        before = subject.signal(script)
        signs = signs_of(before)
        rows = {sign: int(np.argmax(signs == sign)) for sign in (1, -1) if (signs == sign).any()}
        if not rows:
            raise Skip("on policy it has no gradient to compare with")
        step = np.zeros(script.mask.shape)
        for sign, row in rows.items():
            step[row, 0] = -sign * NUDGE  # towards the side that PPO never clips
        if alone == "current":
            after = subject.signal(
                batches.shifted(script, current=step, ref=step * (subject.anchor == "current"))
            )
        elif alone is not None:
            after = subject.signal(batches.shifted(script, **{alone: -step}))
        else:
            after = subject.signal(batches.with_ratios(script, step, subject.anchor))
        change = {s: (after[r] - before[r]) / before[r, 0] / step[r, 0] for s, r in rows.items()}
        own[length] = {sign: float(row[0]) for sign, row in change.items()}
        spreads = any(abs(row[1]) > max(0.02, 0.2 * abs(row[0])) for row in change.values())
    short, long = (max(abs(x) for x in own[length].values()) for length in (2, 4))
    level: Level = "none" if short < 0.05 else "token"
    if level == "token" and spreads:
        level = "geometric" if long < 0.75 * short else "product"
    slopes = [own[2].get(s, next(iter(own[2].values()))) for s in (1, -1)]
    return Slope(level, *(x * (2 if level == "geometric" else 1) for x in slopes))


@remembered
def response(subject: Subject) -> Response:
    return measure_response(subject)


def measure_response(subject: Subject, sampler_only: bool = False) -> Response:
    """To the ratio of the current policy to the old, or of the old one to the sampler."""
    slope = measure_slope(subject, "sampler" if sampler_only else None)
    branches = {}
    for side in (1, -1):
        sweep = Sweep(subject, slope.level, side, sampler_only=sampler_only)
        for sign, branch in sweep.branches().items():
            branches[sign, side] = branch
    return Response(slope, branches)


class Sweep:
    """One side of ratio 1, with a different ratio in each row of one batch.

    Only the old policy moves, so nothing that depends on the current one can pass for clipping.
    Rows have two tokens, whose log-ratios are `moves` times the row's. The first one's weight is read.
    """

    def __init__(
        self,
        subject: Subject,
        level: Level,
        side: int,
        rows: int = 32,
        sampler_only: bool = False,
        rarer: bool = False,
        moves: tuple[int, int] = (1, 1),
    ) -> None:
        self.subject, self.side, self.sampler_only = subject, side, sampler_only
        self.per_token = 0.5 if level == "product" else 1.0
        self.chance = CHANCES[side] * (0.6 if rarer else 1.0)
        self.script = flat_batch(subject, signed_rewards(subject), rows, chance=self.chance)
        self.moves = np.resize(moves, self.script.width)
        self.on_policy = subject.signal(self.script)
        signs = signs_of(self.on_policy)
        self.rows = {s: np.flatnonzero(signs == s) for s in (1, -1) if (signs == s).any()}

    def staged(self, distances: Floats) -> Script:
        """The batch with each row's ratio at exp(side * distance)."""
        log_ratios = self.side * self.per_token * distances[:, None] * self.moves
        if self.sampler_only:
            return batches.shifted(self.script, sampler=-log_ratios)
        return batches.with_ratios(self.script, log_ratios, self.subject.anchor)

    def factors(self, distances: dict[int, Floats]) -> dict[int, Floats]:
        found = {sign: np.zeros(len(x)) for sign, x in distances.items()}
        step = min(len(self.rows[sign]) for sign in distances)
        for start in range(0, len(_GRID), step):
            part = slice(start, start + step)
            rows = {sign: self.rows[sign][: len(x[part])] for sign, x in distances.items()}
            per_row = np.zeros(self.script.rows)
            for sign, x in distances.items():
                per_row[rows[sign]] = x[part]
            weights = self.subject.signal(self.staged(per_row))
            for sign, used in rows.items():
                found[sign][part] = weights[used, 0] / self.on_policy[used, 0]
        return found

    def branches(self) -> dict[int, Branch]:
        if not self.rows:
            return {}
        coarse = self.factors(dict.fromkeys(self.rows, _GRID))
        cuts = self._cuts(coarse)
        return {
            sign: Branch(np.exp(self.side * _GRID), factors, cuts.get(sign), _plateau(factors))
            for sign, factors in coarse.items()
        }

    def _cuts(self, coarse: dict[int, Floats]) -> dict[int, float]:
        """Close in on where each branch dies, and keep those that drop rather than fade."""
        brackets = {}
        for sign, factors in coarse.items():
            if _dead(factors).any():
                brackets[sign] = _narrowed((0.0, np.inf, 1.0), _GRID, factors)
        for _ in range(_ROUNDS if brackets else 0):
            points = {
                sign: np.linspace(low, high, len(_GRID) + 2)[1:-1]
                for sign, (low, high, _) in brackets.items()
            }
            for sign, factors in self.factors(points).items():
                brackets[sign] = _narrowed(brackets[sign], points[sign], factors)
        return {
            sign: float(np.exp(self.side * (low + high) / 2))
            for sign, (low, high, last_live) in brackets.items()
            if abs(last_live) > 0.01
        }


def _dead(factors: Floats) -> np.ndarray:
    return np.abs(factors) < 1e-4


def _narrowed(
    bracket: tuple[float, float, float], points: Floats, factors: Floats
) -> tuple[float, float, float]:
    """The last live distance, the first dead one, and the factor at the live one."""
    low, high, live = bracket
    for point, factor, dead in zip(points, factors, _dead(factors), strict=True):
        if dead:
            return low, float(point), live
        low, live = float(point), float(factor)
    return low, high, live


def _plateau(factors: Floats) -> float | None:
    last = float(factors[-1])
    level = abs(last - factors[-2]) < 1e-5 * abs(last) and abs(last) > 1e-4
    return last if level else None
