"""The route for advantages that ignore the group or are linear in its rewards: any reward, any G.

With ρ = r − E r, such an estimator is ĝ = (1/G)·Σ_i [f(y_i) − κ·u(y_i)·Σ_{j≠i} ρ_j]. Its mean is E f, and
splitting u into E u and the rest leaves two uncorrelated sums:

    G·Var ĝ = Var(f − κ(G − 1)·ρ·E u) + κ²(G − 1)·(Var u·Var ρ + ‖E[ρ·u]‖²)
"""

from typing import Any

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, dots
from rl4llm.estimators.aggregations import BY_ROWS
from rl4llm.estimators.batch import Pool
from rl4llm.exact.response.base import Responses
from rl4llm.exact.results import Multiple, NoRoute, Spread, resolved, written_out


class Linear:
    name = "moments"
    kept = None

    def __init__(self, responses: Responses[Any], size: int) -> None:
        estimator, structure = responses.estimator, responses.estimator.advantage.structure
        linear = None if structure.linear is None else structure.linear(size)
        if linear is None and not structure.group_free:
            raise NoRoute("the advantage is not linear in the rewards")
        self.scale = _pooled_share(responses, size)
        self.slope, self.other = linear or (1.0, 0.0)
        if estimator.whiten or estimator.dynamic or (responses.signed and self.other):
            raise NoRoute("a clip, whitening or dynamic sampling ties each weight to the whole group")
        self.responses, self.size = responses, size
        mean, self.reward_variance = responses.reward_moments()
        values = responses.bound.values
        baseline = values[:, 0] if linear and values is not None else 0.0
        # own = (G − 1)·other for a baseline from the group alone, and then E r cancels exactly.
        self.constant = np.zeros_like(mean)
        if not (self.other and structure.shift_free):
            self.constant = (self.slope - (size - 1) * self.other) * mean - baseline
        self.own = responses.own(self.slope, self.constant)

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
        return responses.own_clipped(self.slope, self.constant) / (responses.chances @ responses.lengths)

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
            if responses.free() is None and not (responses.drifts and self.constant.any()):
                covariance = signal / self.slope**2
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
