"""What an estimator sees: bare arrays, with no task or policy behind them."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, divide

# What a batch holds only if the estimator says that it reads it. "logprobs" stands for every policy's.
OPTIONAL_INPUTS = frozenset({"logprobs", "entropies", "sum_pi_squared", "tokens", "states", "distributions"})
POLICIES = ("current", "old", "sampler", "reference")


@dataclass(frozen=True, eq=False)
class Pool:
    """What normalisers that span a batch know about a set of responses.

    `count`, `mean` and `squares` (summed squared deviations) describe the quantity being whitened. A
    `limit` pool stands for an infinite batch in these proportions, which nothing added can change.
    """

    responses: Array
    tokens: Array
    count: Array
    mean: Array
    squares: Array
    limit: bool = False

    @classmethod
    def of(
        cls, responses: Array, tokens: Array, values: Array, weights: Array, axis: tuple[int, ...]
    ) -> "Pool":
        """Sum `responses` and `tokens`, and summarise `values` under `weights`, keeping the axes."""
        values, weights = np.broadcast_arrays(values, weights)
        count = weights.sum(axis, keepdims=True)
        mean = divide((weights * values).sum(axis, keepdims=True), count)
        squares = (weights * (values - mean) ** 2).sum(axis, keepdims=True)
        return cls(responses.sum(axis, keepdims=True), tokens.sum(axis, keepdims=True), count, mean, squares)

    @property
    def fields(self) -> tuple[Array, Array, Array, Array, Array]:
        return self.responses, self.tokens, self.count, self.mean, self.squares

    def map(self, change: Callable[[Array], Array]) -> "Pool":
        responses, tokens, count, mean, squares = map(change, self.fields)
        return Pool(responses, tokens, count, mean, squares, self.limit)

    def broadcast(self, lead: tuple[int, ...]) -> "Pool":
        """One for each of the batches along these leading axes, which become one axis."""
        return self.map(lambda field: np.broadcast_to(field, (*lead, 1, 1, 1)).reshape(-1, 1, 1, 1))

    def __getitem__(self, index: Any) -> "Pool":
        return self.map(lambda field: field[index])

    def __add__(self, other: "Pool | None") -> "Pool":
        if other is None or other.limit:
            return other or self
        count, gap = self.count + other.count, other.mean - self.mean
        share = divide(other.count, count)
        squares = self.squares + other.squares + gap**2 * self.count * share
        return Pool(
            self.responses + other.responses,
            self.tokens + other.tokens,
            count,
            self.mean + gap * share,
            squares,
        )

    def total(self, weights: Array, axis: tuple[int, ...]) -> "Pool":
        """The pools along `axis` merged, each taken `weights` times."""
        merged = Pool.of(
            weights * self.responses, weights * self.tokens, self.mean, weights * self.count, axis
        )
        return replace(merged, squares=merged.squares + (weights * self.squares).sum(axis, keepdims=True))

    def variance(self, ddof: int) -> Array:
        return divide(self.squares, self.count if self.limit else np.maximum(self.count - ddof, 0))


@dataclass(frozen=True, eq=False)
class Group:
    """Groups along the last axis, each entry standing for `counts` responses that are alike.

    A sampled group has counts of 1. The exact engine passes one entry per class of responses, so a
    formula written with `sum` and `mean` serves both.

    Attributes:
        parts: each entry's separate rewards on a further axis, if the advantage names them.
        longest: the task's longest response.
    """

    rewards: Array
    lengths: Array
    counts: Array
    size: int
    baseline: Array | float = 0.0
    parts: Array | None = None
    longest: int = 0

    def sum(self, values: Array) -> Array:
        return (self.counts * values).sum(-1, keepdims=True)

    def mean(self, values: Array) -> Array:
        return self.sum(values) / self.size

    @cached_property
    def above_lowest(self) -> Array:
        """Rewards less the group's lowest, so that equal rewards centre to exactly 0."""
        return self.rewards - np.where(self.counts > 0, self.rewards, np.inf).min(-1, keepdims=True)

    @cached_property
    def centred(self) -> Array:
        """r − r̄."""
        return self.above_lowest - self.mean(self.above_lowest)

    @property
    def informative(self) -> Array:
        """Whether the rewards are not all equal."""
        return self.sum(self.above_lowest) > 0


@dataclass(frozen=True, eq=False)
class Rows:
    """A batch seen turn by turn, as by trainers that split an episode into one *row* for each turn.

    Arrays are (..., group, member, turn), and 0 on turns that an episode did not take.

    Attributes:
        numbers: the turn of each token, (..., group, member, token), and 0 on padding.
    """

    numbers: Array
    mask: Array

    @cached_property
    def width(self) -> int:
        return int(self.numbers.max(initial=0)) + 1

    def sums(self, per_token: Array | float) -> Array:
        """Over each turn's tokens."""
        lead, values = self.mask.shape[:-1], np.where(self.mask, per_token, 0.0)
        starts = np.arange(np.prod(lead)).reshape(*lead, 1) * self.width
        sums = np.bincount((starts + self.numbers).ravel(), values.ravel(), starts.size * self.width)
        return sums.reshape(*lead, self.width)

    def per_token(self, per_turn: Array) -> Array:
        """Each turn's value on all of its tokens."""
        return np.take_along_axis(np.broadcast_to(per_turn, self.lengths.shape), self.numbers, -1)

    @cached_property
    def lengths(self) -> Array:
        return self.sums(1.0)

    @cached_property
    def taken(self) -> Array:
        return self.lengths > 0

    @cached_property
    def counts(self) -> Array:
        """Each episode's number of turns, with a last axis of 1."""
        return self.taken.sum(-1, keepdims=True)

    @property
    def opens(self) -> Array:
        """Whether each token is the first of its turn."""
        return self.mask & (np.diff(self.numbers, prepend=-1) != 0)


@dataclass(frozen=True, eq=False)
class Batch:
    """Per-token arrays are (..., group, member, token); per-response ones drop the last axis.

    Any leading axes are separate batches. A response's tokens come first in its row, then padding.

    Attributes:
        mask: True on the policy's own tokens. An environment's replies take no place in a row.
        rewards: each response's total.
        token_rewards: where the reward was paid; None when all of it is on the last token.
        logprobs: of the sampled tokens under the current policy. The old, sampler's and reference ones
            default to the one before them in that order, and the reference to the current.
        values: the advantage's baseline or critic at each token; None for 0.
        entropies, sum_pi_squared: of the current policy's distribution at each position.
        reward_parts: (..., group, member, part).
        tokens: the tokens themselves, and -1 on padding.
        states: a number for the state in which each token was written, and -1 on padding.
        turns: the turn of each token, from 0; None where every response is one turn.
        observations: a number for what the policy saw last, the same wherever it saw the same.
        void: True on the last token of a turn that got neither a reply nor `done`.
        distributions: each of POLICIES' log-probabilities at each position, (..., token, policy, vocabulary).
        eos: the token that ends a response early, if there is one.
        outside: the rest of the batch, where these groups are only part of it, as `Estimator.pool` gives it.
        truncated: whether each response was cut at the length limit; None to tell from `tokens` and `eos`.
        baselines: each response's b under `control=learned`, as `Learner.supply` gives it.
    """

    mask: Array
    rewards: Array
    token_rewards: Array | None = None
    logprobs: Array | None = None
    old_logprobs: Array | None = None
    sampler_logprobs: Array | None = None
    ref_logprobs: Array | None = None
    values: Array | None = None
    entropies: Array | None = None
    sum_pi_squared: Array | None = None
    reward_parts: Array | None = None
    tokens: Array | None = None
    distributions: Array | None = None
    eos: int | None = None
    outside: Any = None
    states: Array | None = None
    turns: Array | None = None
    observations: Array | None = None
    void: Array | None = None
    truncated: Array | None = None
    baselines: Array | None = None

    @cached_property
    def lengths(self) -> Array:
        return np.einsum("...t->...", self.mask, dtype=np.intp)

    @cached_property
    def group(self) -> Group:
        baseline = 0.0 if self.values is None else self.values[..., 0]
        size, longest = self.mask.shape[-2:]
        return Group(self.rewards, self.lengths, np.ones(1), size, baseline, self.reward_parts, longest)

    @property
    def paid(self) -> Array:
        """The reward at each token."""
        if self.token_rewards is not None:
            return self.token_rewards
        return self.rewards[..., None] * (np.arange(self.mask.shape[-1]) == self.lengths[..., None] - 1)

    @property
    def cut(self) -> Array:
        """Whether each response was cut at the length limit. Without an end token none is."""
        if self.truncated is not None:
            return self.truncated
        if self.eos is None:
            return np.zeros(self.rewards.shape, dtype=bool)
        assert self.tokens is not None, "a batch with an end token needs `truncated` or `tokens`"
        return np.take_along_axis(self.tokens, self.lengths[..., None] - 1, -1)[..., 0] != self.eos

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.input("turns").clip(0), self.mask)

    @cached_property
    def void_turns(self) -> Array:
        return self.rows.sums(0.0 if self.void is None else self.void) > 0

    def input(self, name: str) -> Array:
        """The field that a user's function names, with its default."""
        if name == "token_rewards":
            return self.paid
        if (given := getattr(self, name)) is None and name in ("turns", "observations"):
            return np.where(self.mask, 0, -1)
        return self.rewards[..., None] if given is None and name == "reward_parts" else given

    def logprobs_of(self, policy: str) -> Array:
        """The log-probabilities under "current", "old", "sampler" or "reference", and 0 on padding."""
        candidates = {
            "current": (),
            "old": (self.old_logprobs,),
            "sampler": (self.sampler_logprobs, self.old_logprobs),
            "reference": (self.ref_logprobs,),
        }[policy]
        return np.where(self.mask, next((x for x in (*candidates, self.logprobs) if x is not None), 0.0), 0.0)

    def same(self, top: str, bottom: str) -> bool:
        """Whether two of "current", "old" and "sampler" are known to be one policy."""
        first, last = sorted(map(POLICIES.index, (top, bottom)))
        return all(each is None for each in (self.old_logprobs, self.sampler_logprobs)[first:last])

    def log_ratio(self, top: str, bottom: str) -> Array:
        return self.logprobs_of(top) - self.logprobs_of(bottom)

    def map(self, change: Callable[[Array], Array]) -> "Batch":
        """The batch with each of its arrays changed."""
        held: dict[str, Any] = {each.name: getattr(self, each.name) for each in fields(Batch)}
        held |= {name: change(each) for name, each in held.items() if isinstance(each, np.ndarray)}
        return Batch(**held)

    def whole(self) -> "Batch":
        """With one leading axis, and with the groups of an `outside` that is a batch after its own."""
        lead = self.rewards.shape[:-2]

        def flat(array: Array) -> Array:
            rest = array.shape[len(lead) :]
            return np.broadcast_to(array, (*lead, *rest)).reshape(-1, *rest)

        own = self.map(flat)
        if not isinstance(self.outside, Batch):
            return replace(own, outside=None if self.outside is None else self.outside.broadcast(lead))
        others = self.outside.map(flat)
        joined: dict[str, Any] = {
            name: np.concatenate([each, getattr(others, name)], axis=1)
            for name, each in vars(own).items()
            if isinstance(each, np.ndarray) and name != "baselines"
        }
        return replace(own, outside=None, baselines=None, **joined)
