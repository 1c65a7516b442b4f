"""The route for advantages that ignore the group or are linear in its rewards: any reward, any G.

With ρ = r − E r, such an estimator is ĝ = (1/G)·Σ_i [f(y_i) − κ·u(y_i)·Σ_{j≠i} ρ_j]. Its mean is E f, and
splitting u into E u and the rest leaves two uncorrelated sums:

    G·Var ĝ = Var(f − κ(G − 1)·ρ·E u) + κ²(G − 1)·(Var u·Var ρ + ‖E[ρ·u]‖²)

In a large batch, whitening shifts and scales every advantage by the same two constants, so it is of this form
too.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, divide, dots
from rl4llm.estimators.aggregations import BY_ROWS
from rl4llm.estimators.batch import Pool
from rl4llm.exact.response.base import Own, Responses
from rl4llm.exact.results import Multiple, NoRoute, Spread, resolved, written_out


class Linear:
    name = "moments"
    kept = None

    def __init__(self, responses: Responses[Any], size: int) -> None:
        estimator, self.responses, self.size = responses.estimator, responses, size
        self.advantage, self.other, self.reward_variance = _taken_apart(responses, size)
        self.scale = _pooled_share(responses, size)
        if estimator.dynamic or (responses.signed and self.other):
            raise NoRoute("a clip or dynamic sampling ties each weight to the whole group")
        if (whiten := estimator.whiten) is not None:
            if estimator.groups_per_batch < np.inf:
                raise NoRoute("whitening in a small batch ties each weight to the whole group")
            pool = large_batch(responses, size)
            factor = replace(whiten, centre=False)(np.ones(1), pool).item()
            self.advantage = self.advantage._replace(shift=pool.mean.item() * whiten.centre, factor=factor)
            self.other *= factor
        self.own = responses.own(self.advantage)

    def mean(self) -> Array:
        mean = self.responses.mean(self.own)
        return mean if self.scale == 1 else self.scale * mean

    def token_means(self) -> tuple[PerEdge, PerEdge]:
        return self.scale * self.responses.token_means(self.own), self.scale * self.responses.shares()

    def expected_channels(self) -> list[tuple[Any, Array | None]]:
        """Channels and weights that add up to a response's mean term, given the response."""
        return [(self.own, None if self.scale == 1 else np.full(self.responses.chances.shape, self.scale))]

    def clipped(self) -> Array:
        responses = self.responses
        return responses.own_clipped(self.advantage) / (responses.chances @ responses.lengths)

    def magnitude(self) -> Array:
        """About E‖w·s‖, to which the mean's rounding error is in proportion.

        Cauchy–Schwarz is taken apart on the cases with the usual reward and on the rest, which may be rare.
        """
        responses = self.responses
        if (multiple := responses.multiple(self.own)) is not None:
            return np.abs(multiple.factor) * np.sqrt(responses.setting.reward_square)
        try:
            rewards, chances = responses.rewards, responses.chances
        except NoRoute:
            return self.scale * np.sqrt(responses.inner(self.own, self.own).sum(-1))
        usual = rewards == np.take_along_axis(rewards, chances.argmax(-1)[:, None], -1)
        sizes = [
            np.sqrt(dots(chances, part)) * np.sqrt(np.abs(responses.inner(self.own, self.own, part).sum(-1)))
            for part in (1.0 * usual, 1.0 - usual)
        ]
        return self.scale * np.sum(sizes, axis=0)

    def _mean_and_signal(self) -> tuple[Array | Multiple, Array]:
        responses = self.responses
        if (multiple := responses.multiple(self.own)) is not None:
            return multiple, (multiple.factor**2 * responses.setting.reward_square)[:, None]
        mean = responses.mean(self.own)
        return mean, responses.dot(mean, mean)

    def spread(self) -> Spread:
        responses, others = self.responses, self.size - 1
        mean, signal = self._mean_and_signal()
        single = responses.inner(self.own, self.own)
        variance = single - signal
        if self.other and others:
            unit, noise = responses.unit(1), self.reward_variance[:, None]
            energy = responses.inner(unit, unit)
            single = single + self.other**2 * others * noise * energy
            own = self.advantage
            if responses.free() is None and not (responses.drifts and (own.shift or own.constant.any())):
                covariance = divide(signal, (own.slope * own.factor) ** 2)
            else:
                covariance = _square(responses, responses.reward_covariance(unit))
            variance += self.other**2 * others * (noise * energy + covariance)
            if responses.drifts:
                drift, pull = responses.mean(unit), self.other * others
                tied = responses.dot(drift, responses.reward_covariance(self.own))
                variance += pull * (pull - self.other) * noise * _square(responses, drift) - 2 * pull * tied
        variance = resolved(variance, single) / self.size
        if isinstance(mean, Multiple):
            mean = mean._replace(factor=self.scale * mean.factor)
        elif self.scale != 1:
            mean *= self.scale
        if responses.estimator.reward_kl:
            # At π* every response earns the same, and all that is left of the advantages is rounding.
            floor = (1e-13 * np.abs(responses.task.outcomes).max()) ** 2
            silent = single.sum(-1) < floor
            mean = written_out(mean)
            mean[silent], signal[silent], variance[silent] = 0.0, 0.0, 0.0
        return Spread(mean, *(self.scale**2 * each for each in (signal, variance, single)))


def _taken_apart(responses: Responses[Any], size: int) -> tuple[Own, float, Array]:
    """The advantage's part from the response itself, κ, and the variance of the reward."""
    structure = responses.estimator.advantage.structure
    linear = None if structure.linear is None else structure.linear(size)
    if linear is None and not structure.group_free:
        raise NoRoute("the advantage is not linear in the rewards")
    (slope, other), (mean, variance) = linear or (1.0, 0.0), responses.reward_moments()
    values = responses.bound.values
    baseline = values[:, 0] if linear and values is not None else 0.0
    # slope = (G − 1)·κ for a baseline from the group alone, and then E r cancels exactly.
    if other and structure.shift_free:
        return Own(slope, np.zeros(len(mean))), other, variance
    return Own(slope, (slope - (size - 1) * other) * mean - baseline), other, variance


def large_batch(responses: Responses[Any], size: int) -> Pool:
    """What whitening knows of a batch of infinitely many groups."""
    whiten, weights = responses.estimator.whiten, responses.task.prompt_weights[None]
    assert whiten is not None
    if whiten.of_rewards:
        raise NoRoute("whitening by the rewards' statistics ties each weight to the whole group")
    own, other, variance = _taken_apart(responses, size)
    lengths, each = responses.chances @ responses.lengths, None
    if not whiten.per_token:
        each = np.broadcast_to(1 / responses.lengths, responses.chances.shape)
    counts = lengths if each is None else np.ones(len(lengths))
    mean = weights @ responses.advantage_sums(own, 1, each) / (weights @ counts)
    squares = responses.advantage_sums(own._replace(shift=mean.item()), 2, each)
    squares = np.maximum(squares, 0.0) + other**2 * (size - 1) * variance * counts
    return Pool(np.ones(1), weights @ lengths, weights @ counts, mean, weights @ squares, limit=True)


def _square(responses: Responses[Any], gradient: Array) -> Array:
    return responses.dot(gradient, gradient)


def _pooled_share(responses: Responses[Any], size: int) -> float:
    """The aggregation's `pooled_share`, where no group can change it."""
    lengths, estimator = responses.lengths, responses.estimator
    structure, limit = estimator.aggregation.structure, estimator.groups_per_batch == np.inf
    if not (structure.reads_group or structure.reads_batch):
        return 1.0
    if structure.by_rows:
        raise NoRoute(BY_ROWS)
    if lengths.min() == lengths.max():
        length = np.array([float(lengths[0])])
    elif limit and not structure.reads_group:
        length = np.array([responses.task.prompt_weights @ responses.chances @ lengths])
    else:
        raise NoRoute("the mean length ties each weight to the whole group")
    count, none = np.array([1.0 if limit else size * estimator.groups_per_batch]), np.zeros(1)
    return estimator.aggregation.pooled_share(
        length, Pool(count, count * length, none, none, none, limit)
    ).item()
