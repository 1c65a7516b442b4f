"""What a pool's responses are multiplied by: in a true gradient, and in an estimator's ĝ.

Any G of a prompt's M independent responses are a fair group. So an estimator's mean for that prompt is its ĝ
averaged over such subsets, and likewise its mean square. Both are unbiased.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.errors import UsageError
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.control import Best, Learned
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.learner import fitted
from rl4llm.planning.intervals import MIN_PROMPTS, Blocks
from rl4llm.planning.pool import Pool
from rl4llm.teaching import total
from rl4llm.usercode.state import untouched

# The groups that each response is put in, and the tokens that one estimator may weigh in all and at a time.
_APPEARANCES, _TOKENS, _TOKENS_AT_ONCE = 32, 8_000_000, 2_000_000
# The seconds that users' code may take for one row.
_SECONDS = 2.0
# The groups on which a change in the normalisers is measured.
_SHOWN = 8
_NOT_HELD = {
    "entropies": "the entropy at each token",
    "sum_pi_squared": "the whole distribution at each token",
    "distributions": "the whole distribution at each token",
    "states": "a list of the task's states",
}


class NeedsMore(UsageError):
    """An estimator that a pool cannot serve."""

    def __init__(self, name: str, need: str) -> None:
        super().__init__(
            f"{name} needs {need}, which a pool does not hold: leave it out, or judge it with `rl4llm "
            "compare`"
        )
        self.need = need


@dataclass(frozen=True, eq=False)
class View:
    """A pool under some reward weights and a length limit. Arrays are (prompt, rollout).

    Attributes:
        parts: each reward, with NaN where it gave none.
    """

    pool: Pool
    parts: Mapping[str, Array]
    weights: Mapping[str, float]
    limit: int

    @cached_property
    def total(self) -> Array:
        """NaN for a response that has no reward at all."""
        return total(self.parts, self.weights)

    @cached_property
    def lengths(self) -> Array:
        return np.minimum(self.pool.lengths, self.limit)

    @cached_property
    def truncated(self) -> Array:
        return self.pool.truncated | (self.pool.lengths > self.limit)

    @property
    def measures(self) -> dict[str, Array]:
        """What a drift is reported for."""
        return {**self.parts, "length": self.lengths, "truncated": self.truncated}

    def weighted(self, name: str) -> Array:
        """One reward's part of the total."""
        return np.where(np.isnan(self.total), np.nan, self.weights[name] * np.nan_to_num(self.parts[name]))

    def shortened(self, limit: int) -> "View":
        """Under a shorter limit. Unless the pool was scored there, what is newly cut off is taken to earn the
        mean of the responses that were cut off anyway, or if there are none the least that any earned.
        """
        if limit in self.pool.shorter:
            return replace(self, parts=self.pool.shorter[limit], limit=limit)
        parts = {}
        for name, values in self.parts.items():
            given = ~np.isnan(values)
            cut = values[given & self.truncated]
            assumed = cut.mean() if len(cut) else values[given].min(initial=np.inf)
            parts[name] = np.where(given & (self.lengths > limit), assumed, values)
        return replace(self, parts=parts, limit=limit)

    def gradient_of(self, values: Array) -> Array:
        """Weights on the scores that give each prompt's ∇E[values], among the responses that have a value."""
        values = np.asarray(values, float)
        given = ~np.isnan(values)
        # From the prompt's own lowest, so that equal values give exactly 0.
        lowest = np.where(given, values, np.inf).min(1, keepdims=True)
        raised, counts = np.where(given, values - lowest, 0.0), given.sum(1, keepdims=True)
        if (size := self.pool.origin.group_size) is None:
            return given * divide(raised - divide(raised.sum(1, keepdims=True), counts), counts - 1)
        # A stratified or lattice group's members depend on each other, so the baseline comes from elsewhere:
        # from the prompt's other groups, or if it has none from the other prompts.
        filled = np.where(given, values - np.nanmin(values, initial=np.inf), 0.0)
        shape = (len(values), -1, size) if values.shape[1] > size else (1, -1, size)
        sums, numbers = (each.reshape(shape).sum(-1, keepdims=True) for each in (filled, given))
        baselines = divide(sums.sum(1, keepdims=True) - sums, numbers.sum(1, keepdims=True) - numbers)
        return given * divide((filled.reshape(shape) - baselines).reshape(values.shape), counts)

    @cached_property
    def _summands(self) -> Array:
        """The weighted rewards, (prompt, rollout, reward)."""
        return np.nan_to_num(np.stack([self.weighted(name) for name in self.parts], -1))

    @cached_property
    def _by_token(self) -> tuple[Array, Array]:
        """Tokens and their log-probabilities, (prompt, rollout, position)."""
        shape = (*self.lengths.shape, self.limit)
        tokens, logprobs = np.full(shape, -1, dtype="i4"), np.zeros(shape)
        for prompt, group in enumerate(self.pool.responses):
            for at, (response, length) in enumerate(zip(group, self.lengths[prompt], strict=True)):
                tokens[prompt, at, :length] = response.ids[:length]
                logprobs[prompt, at, :length] = response.logprobs[:length]
        return tokens, logprobs

    def batch(self, prompts: Array, members: Array, reads: frozenset[str]) -> Batch:
        """The groups `members`, (..., group, member), of `prompts`, (..., group).

        A response with no reward gets the mean of its group's others, which leaves their baseline as it is.
        """
        at = (prompts[..., None], members)
        rewards = self.total[at]
        if not (scored := ~np.isnan(rewards)).all():
            rewards = np.nan_to_num(rewards)
            lowest = np.where(scored.any(-1), np.where(scored, rewards, np.inf).min(-1), 0.0)[..., None]
            above = divide(
                (scored * (rewards - lowest)).sum(-1, keepdims=True), scored.sum(-1, keepdims=True)
            )
            rewards = np.where(scored, rewards, lowest + above)
        ends = [each for each in self.pool.origin.stop if isinstance(each, int)]
        return Batch(
            mask=np.arange(self.limit) < self.lengths[at][..., None],
            rewards=rewards,
            reward_parts=self._summands[at],
            truncated=self.truncated[at],
            tokens=self._by_token[0][at].astype(int) if "tokens" in reads else None,
            logprobs=self._by_token[1][at] if "logprobs" in reads else None,
            eos=ends[0] if ends else None,
        )


@dataclass(frozen=True, eq=False)
class Weighing:
    """An estimator on a pool, for one group of a prompt drawn at random.

    Attributes:
        mean: the weights on a prompt's scores that give its E ĝ, (prompt, rollout).
        square: each prompt's E‖ĝ‖², (prompt,).
        without: where a normaliser spans the batch, the relative change in ĝ with each block left out.
        groups: how many share a batch; None if that changes nothing.
    """

    mean: Array
    square: Array
    without: Array
    groups: float | None


def check_served(estimator: Estimator) -> None:
    """Refuse what is known to need more than a pool. What only its weights can show, `weighed` refuses."""
    if estimator.advantage.structure.source is not None:
        raise NeedsMore(estimator.name, "a critic, or a baseline that is worked out from the policy")
    if estimator.entropy_bonus:
        raise NeedsMore(estimator.name, "the gradient of the entropy")
    for name, need in _NOT_HELD.items():
        if name in estimator.structure.reads:
            raise NeedsMore(estimator.name, need)


def weighed(estimator: Estimator, view: View, size: int, blocks: Blocks, seed: int) -> Weighing:
    """At this group size. The same seed gives every estimator the same groups, so differences are sharp."""
    check_served(estimator)
    prompts, rollouts = view.total.shape
    # Dynamic sampling fills a batch with the groups that it keeps, so its weights depend on their share.
    groups = estimator.groups_per_batch if estimator.dynamic and estimator.batch is None else estimator.batch
    seconds = estimator.structure.seconds_per_group * prompts * rollouts / size
    affordable = min(_APPEARANCES, _TOKENS / (view.total.size * view.limit), _SECONDS / (seconds or 1e-9))
    members = _subsets(view.pool, size, int(affordable), np.random.default_rng([seed, size]))
    with untouched(*estimator.structure.code) as before:
        weights = _controlled(estimator, view, members, min(groups or 1, prompts), seed)
        if before.remembered:
            raise NeedsMore(
                estimator.name, f"the history of a run, since it keeps state in {before.remembered}"
            )
        without = np.zeros(blocks.count)
        if groups is not None and groups > 1 and prompts >= MIN_PROMPTS:
            without = _without_each(estimator.without_control, view, members[: rollouts // size], blocks)
    mean, square, rows = np.zeros((prompts, rollouts)), np.zeros(prompts), np.arange(len(members))[:, None]
    for prompt, gram in enumerate(view.pool.grams):
        spread = np.zeros((len(members), rollouts))
        spread[rows, members[:, prompt]] = weights[:, prompt]
        mean[prompt], square[prompt] = spread.sum(0), np.vdot(spread @ gram, spread)
    return Weighing(mean / len(members), square / len(members), without, groups)


def _subsets(pool: Pool, size: int, appearances: int, rng: np.random.Generator) -> Array:
    """Groups of each prompt's responses, (subset, prompt, member), that hold each about equally often."""
    prompts, rollouts = len(pool), pool.rollouts
    if pool.origin.group_size:
        return np.arange(rollouts).reshape(-1, 1, size).repeat(prompts, 1)
    appearances = max(appearances, 2)
    every = math.comb(rollouts - 1, size - 1) <= appearances
    if every:
        places = np.array(list(itertools.combinations(range(rollouts), size)))
    else:
        # Windows round a circle, until they come back to its start.
        places = (np.arange(math.lcm(rollouts, size)) % rollouts).reshape(-1, size)
    orders = 1 if every else max(round(appearances * rollouts / places.size), 1)
    shuffled = rng.permuted(np.broadcast_to(np.arange(rollouts), (orders, prompts, rollouts)), axis=-1)
    return shuffled[:, :, places].transpose(0, 2, 1, 3).reshape(-1, prompts, size)


def _controlled(estimator: Estimator, view: View, members: Array, groups: float, seed: int) -> Array:
    """`_in_batches`, with a control's table fitted on each half of the prompts and used on the other."""
    if members.shape[1] < MIN_PROMPTS:
        estimator = estimator.without_control
    if not isinstance(estimator.control, Best | Learned):
        return _in_batches(estimator, view, members, int(groups), seed)
    weights, halves = np.zeros(members.shape), np.arange(members.shape[1]) % 2 == 0
    for judged in (halves, ~halves):
        others = np.flatnonzero(~judged)
        some = members[: max(view.pool.rollouts // members.shape[-1], 1) * 4, others]
        batch = view.batch(np.broadcast_to(others, some.shape[:-1]), some, estimator.structure.reads)
        # `learned` has only what a trainer has, and `best` knows each score's squared norm.
        norms = view.pool.grams[others[:, None], some, some] if isinstance(estimator.control, Best) else None
        fixed = replace(estimator, control=fitted(estimator, batch, norms))
        weights[:, judged] = _in_batches(fixed, view, members, int(groups), seed)[:, judged]
    return weights


def _in_batches(estimator: Estimator, view: View, members: Array, groups: int, seed: int) -> Array:
    """The weight on each member's score, with the prompts dealt into batches of this many groups."""
    subsets, prompts, size = members.shape
    order = np.random.default_rng(seed).permuted(
        np.broadcast_to(np.arange(prompts), (subsets, prompts)), axis=1
    )
    # The last batch is filled up from the first.
    dealt = order[:, np.arange(-(-prompts // groups) * groups) % prompts]
    rows = np.arange(subsets)[:, None]
    found = _weights(
        estimator, view, dealt.reshape(-1, groups), members[rows, dealt].reshape(-1, groups, size)
    )
    weights = np.zeros(members.shape)
    weights[rows, order] = found.reshape(subsets, -1, size)[:, :prompts]
    return weights


def _without_each(estimator: Estimator, view: View, members: Array, blocks: Blocks) -> Array:
    """The pool stands for the batch, so a normaliser such as the mean length has an error of its own."""
    every = np.broadcast_to(np.arange(len(blocks.of)), members.shape[:-1])
    whole, kept = _weights(estimator, view, every, members), blocks.of != np.arange(blocks.count)[:, None]
    if estimator.sees_groups or estimator.dynamic:
        pairs = [(whole[:, own], _weights(estimator, view, every[:, own], members[:, own])) for own in kept]
    else:
        # Each prompt's part in the normalisers is found once, and a few groups show what their sums do.
        parts = estimator.pool(view.batch(every.T, members.transpose(1, 0, 2), estimator.structure.reads))
        counts = np.vstack([np.ones(len(blocks.of)), kept]).reshape(blocks.count + 1, -1, 1, 1, 1)
        outside = replace(parts.map(lambda each: each[None]).total(counts, (1,))[:, 0], limit=True)
        shown = np.argsort(np.abs(whole).sum(-1), axis=None)[-_SHOWN:]
        probe = np.broadcast_to(shown, (len(counts), len(shown)))
        groups = members.reshape(-1, members.shape[-1])
        found = _weights(estimator, view, every.ravel()[probe], groups[probe], outside)
        pairs = [(found[0], each) for each in found[1:]]
    return np.array([divide(((new - old) * old).sum(), np.square(old).sum()) for old, new in pairs])


def _weights(estimator: Estimator, view: View, prompts: Array, members: Array, outside: Any = None) -> Array:
    """Each member's weight in its own group's ĝ, for batches of shape (batch, group, member)."""
    step, found = max(_TOKENS_AT_ONCE // (members[0].size * view.limit), 1), []
    tolerance = 1e-9 if estimator.structure.precision == "float64" else 1e-4
    for some in (slice(start, start + step) for start in range(0, len(members), step)):
        batch = view.batch(prompts[some], members[some], estimator.structure.reads)
        result = estimator.weigh(batch if outside is None else replace(batch, outside=outside[some]))
        tokens = np.broadcast_to(result.tokens, batch.mask.shape)
        if not np.isfinite(first := tokens[..., 0]).all():
            raise UsageError(f"{estimator.name} gives NaN or infinity on this pool's rewards: leave it out")
        uneven = (np.abs(tokens - first[..., None]) * batch.mask).max() > tolerance * np.abs(first).max()
        if uneven or result.logits is not None:
            raise NeedsMore(
                estimator.name, "each token's own gradient, as it weighs a response's tokens unequally"
            )
        found.append(first * members.shape[1])
    return np.concatenate(found) * ~np.isnan(view.total[prompts[..., None], members])
