"""Expectations over one response by listing them all: for what does not factor over tokens."""

from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, divide, dots
from rl4llm.core.rollouts import listing
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.edges import IMPOSSIBLE
from rl4llm.exact.response.base import Own, Responses, TaskPolicies
from rl4llm.exact.response.geometry import Weights, response_inner, summed_gradient
from rl4llm.exact.results import TooMany

MAX_ENTRIES = 16_000_000


class Listed(Responses[Weights]):
    """A case is a (response, outcome) pair."""

    def __init__(self, setting: TaskPolicies, bound: BoundEstimator, by_position: bool = False) -> None:
        super().__init__(setting, bound, by_position)
        language = self.task.language
        cases = language.n_responses * self.task.outcomes.shape[-1]
        if self.task.n_prompts * cases * language.length * max(language.vocab, language.length) > MAX_ENTRIES:
            raise TooMany("the task has too many responses to list")
        self.every = listing(self.task, cases, outcomes=True)
        self.batch = self.estimator.penalised(bound.batch(self.every))
        written = self.every.gather(self.policies.sampler.logprobs).sum(-1)
        self._logs = (written + self.every.log_chances)[..., None]
        self.drawn = self.batch.mask & (self._logs > IMPOSSIBLE)
        self._share = self.drawn * self.estimator.aggregation.shares(self.batch)

    @property
    def rewards(self) -> Array:
        return self.batch.rewards

    @property
    def paid(self) -> Array:
        return self.every.rewards

    @property
    def lengths(self) -> Array:
        return self.batch.lengths[0]

    @cached_property
    def chances(self) -> Array:
        return self.every.probs(self.policies.sampler)

    @cached_property
    def _centred(self) -> Array:
        above = self.rewards - np.take_along_axis(self.rewards, self.chances.argmax(-1)[:, None], -1)
        return above - dots(self.chances, above)[:, None]

    def reward_moments(self) -> tuple[Array, Array]:
        return dots(self.chances, self.rewards), dots(self.chances, self._centred**2)

    def centred_reward(self, weights: Array) -> Array:
        return dots(self.chances * weights, self._centred)

    def score(self) -> Weights:
        return Weights(np.exp(np.where(self.drawn, self.batch.log_ratio("current", "sampler"), -np.inf)))

    def _shared(self, weights: Array | float) -> Array:
        return np.where(self.drawn, self._share * weights, 0.0)

    def unit(self, sign: int) -> Weights:
        return Weights(self._shared(self.estimator.factors(self.batch, sign)))

    def free(self) -> Weights | None:
        if self.bound.state_weights is None and not self.has_penalties:
            return None
        return Weights(self._shared(self.estimator.penalties(self.batch)), self._share)

    def _advantages(self, own: Own) -> Array:
        advantage = self.estimator.advantage
        if advantage.structure.group_free:
            return own.factor * (advantage(self.batch) - own.shift)
        return own.factor * (own.slope * self._centred + (own.constant - own.shift)[:, None])[..., None]

    def advantage_sums(self, advantage: Own, power: int, weights: Array | None = None) -> Array:
        return (self._mass(weights) * self.drawn * self._advantages(advantage) ** power).sum((1, 2))

    def own(self, advantage: Own) -> Weights:
        advantages = self._advantages(advantage)
        weights = advantages * self.estimator.factors(self.batch, np.sign(advantages))
        return Weights(self._shared(weights + self.estimator.penalties(self.batch)), self._share)

    def _mass(self, weights: Array | None) -> Array:
        return (self.chances if weights is None else self.chances * weights)[..., None]

    def mean(self, channel: Weights, weights: Array | None = None) -> Array:
        return summed_gradient(self.bound, self.every, channel.times(self._mass(weights)))

    def reward_covariance(self, channel: Weights) -> Array:
        return self.mean(channel, self._centred)

    def inner(self, left: Weights, right: Weights, weights: Array | None = None) -> Array:
        terms = self._mass(weights) * response_inner(self.bound, self.every, left, right)
        if not self.by_position:
            return terms.sum(1).sum(-1, keepdims=True)
        return self.setting.by_row(self.every.scatter(terms).sum(-1))

    def luck(self, channels: list[tuple[Weights, Array | None]]) -> Array:
        every, language = self.every, self.task.language
        parts = [each if weights is None else each.times(weights[..., None]) for each, weights in channels]
        tokens, states = np.broadcast_arrays(sum(p.tokens for p in parts), sum(p.states for p in parts))
        width, moves = language.next_state.shape[2], every.moves

        def forecast(values: Array, histories: Array) -> Array:
            mass = np.bincount(histories.ravel(), self.chances.ravel())
            columns = (
                np.bincount(histories.ravel(), (self.chances * v).ravel()) for v in np.moveaxis(values, -1, 0)
            )
            return np.stack([divide(column, mass)[histories] for column in columns], axis=-1)

        histories, total = every.prompts, []
        for position in range(language.length):
            move = np.where(every.mask[..., position], moves[..., position] % width, 0)
            before = np.unique(histories * width + move // language.branches, return_inverse=True)[1]
            histories = np.unique(histories * width + move, return_inverse=True)[1]
            written = self.drawn & (np.arange(language.length) <= position)
            change = Weights(
                *(written * (forecast(v, histories) - forecast(v, before)) for v in (tokens, states))
            )
            total.append(self.inner(change, change))
        return np.sum(total, axis=0)

    def clipped(self, sign: Array | int, weights: Array | None = None) -> Array:
        return (self._mass(weights) * self.estimator.clipped(self.batch, sign)).sum((1, 2))

    def own_clipped(self, advantage: Own) -> Array:
        return self.clipped(np.sign(self._advantages(advantage)))

    def token_means(self, channel: Weights, weights: Array | None = None) -> PerEdge:
        logs = np.broadcast_to(self._logs, self.drawn.shape)
        # Chances relative to the likeliest response through each edge do not underflow.
        top = np.full(self.policies.current.probs.size, -np.inf)
        np.maximum.at(top, self.every.edges[self.batch.mask], logs[self.batch.mask])
        relative = np.exp(np.where(self.batch.mask, logs - top[self.every.edges], -np.inf))
        if self.task.chances is not None:
            relative *= self.every.at_end(self.task.chances)[..., None]
        tokens = channel.tokens if weights is None else channel.tokens * weights[..., None]
        return divide(self.every.scatter(relative * tokens), self.every.scatter(relative))

    def shares(self, weights: Array | None = None) -> PerEdge:
        return self.token_means(Weights(self._share), weights)
