"""Bounds on the rounding error of the true gradient, and of an estimator's mean and variance.

A sum's error is a few roundings of the sizes of its terms, however far they cancel. So each bound is ε times
the expected size of what was summed, plus the effect of the error that the weights had to begin with, as a
log-probability does. The bounds are of first order, and a test holds them against 150-digit arithmetic.
"""

import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, divide, dots
from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.estimators.batch import Pool
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.exact.response.base import Responses, TaskPolicies
from rl4llm.exact.results import Errors, NoRoute
from rl4llm.metrics import prefix_values

# The relative error allowed to one step, with room to spare; and the most that a figure may then have.
STEP = {"float64": 2e-15, "float32": 2e-7}
TOLERANCE = {"float64": 1e-5, "float32": 2e-3}
# A chance as small as float64 holds is the exponential of a log that is off by this much.
RARE = 2e-13
# A rough bound on the relative error that is below this needs no closer look.
CERTAIN = 1e-7
_LEVELS = 700


def _any(errors: Array | float) -> bool:
    return bool(errors.any() if isinstance(errors, np.ndarray) else errors)


def of_a_sum(task: Task, precision: str = "float64") -> float:
    """The error of a sum along a response, as a share of its terms. Roundings add up like a random walk."""
    return STEP[precision] + STEP["float64"] * np.sqrt(task.language.length) / 8


def sizes_in(setting: TaskPolicies) -> "Sizes":
    """Those that all estimators share. They hold the setting weakly, so that its arrays go with it."""
    return setting.sorted.setdefault(Sizes, Sizes(weakref.proxy(setting)))


@dataclass(frozen=True, eq=False)
class Sizes:
    """Expected sizes under the current policy, per prompt. Each is worked out only if a bound needs it."""

    setting: TaskPolicies

    @property
    def _current(self) -> Policy:
        return self.setting.policies.current

    @cached_property
    def reach(self) -> Array:
        if self._current is self.setting.policies.sampler:
            return self.setting.reach
        return passes.forward(self.setting.task.language, self._current.probs)

    def _along(self, per_edge: Array) -> Array:
        """E Σ_t per_edge."""
        states = self.reach[:, : self.setting.task.language.n_states]
        return dots(states, np.vecdot(self._current.probs, per_edge))

    @cached_property
    def _stretch(self) -> Array | float:
        """By about how much a gradient in the logits grows on its way to the parameters."""
        current, rng = self._current, np.random.default_rng(0)
        if current.tabular:
            return 1.0
        flows = passes.flows(self.setting.task.language, current, self.reach)
        probes = [current.score(np.sqrt(flows) * rng.standard_normal(flows.shape)) for _ in range(2)]
        before, after = (
            sum(dots(each, each) for each in side) for side in (probes, list(map(current.pullback, probes)))
        )
        return np.sqrt(after / np.maximum(before, 1e-300))

    @cached_property
    def score(self) -> Array:
        """√E‖s‖²."""
        return self._stretch * np.sqrt(self._along(self._current.score_norms))

    @cached_property
    def _endings(self) -> Array:
        return self.reach[:, self.setting.task.language.n_states :]

    def final_rewards(self, task: Task) -> Array:
        """E|the reward at the end|."""
        return dots(self._endings, task.over_outcomes(np.abs(task.outcomes)))

    def rewarded_score(self, closely: bool) -> Array:
        """At least E[|r − the usual r|·‖s‖]. It takes a pass to find it `closely`."""
        task = self.setting.task
        rewards = task.over_outcomes(task.outcomes)
        unusual = np.abs(rewards - np.take_along_axis(rewards, self._endings.argmax(-1)[:, None], -1))
        size = dots(self._endings, unusual)
        if not closely:
            return self._stretch * size * np.sqrt(2 * task.language.length)
        energy = passes.score_energy(task.language, self._current, self.reach)
        return self._stretch * np.sqrt(size) * np.sqrt(dots(energy, unusual))

    @cached_property
    def paid(self) -> Array | float:
        """E Σ_t |the reward along the way|."""
        task = self.setting.task
        return (
            0.0
            if task.edge_rewards is None
            else self._along(task.language.per_edge(np.abs(task.edge_rewards)))
        )

    @cached_property
    def surprisal(self) -> Array:
        """E Σ_t (1 − log π). A log-probability near 0 is still off by a rounding of 1."""
        return self._along(1 - self._current.logprobs)

    @cached_property
    def gaps(self) -> Array | float:
        """The size of the terms of Σ_t (log π − log π_ref), or 0 where the two are the very same numbers."""
        current, reference = self._current, self.setting.policies.reference
        if current is reference:
            return 0.0
        moved = (current.logprobs != reference.logprobs).any((1, 2))
        return moved * (self.surprisal - self._along(reference.logprobs))

    @cached_property
    def length(self) -> Array:
        return self._endings @ self.setting.task.language.ending_lengths

    def of_truth(self, beta: float, entropy_bonus: float, closely: bool) -> Array:
        """The error of the true gradient."""
        error = of_a_sum(self.setting.task) * self.rewarded_score(closely)
        noise = (
            self.paid + (beta and beta * self.gaps) + (entropy_bonus and abs(entropy_bonus) * self.surprisal)
        )
        return error + STEP["float64"] * noise * self.score if _any(noise) else error

    def of_weights(self, bound: BoundEstimator) -> tuple[Array | float, Array | float]:
        """The error with which a response's reward reaches its advantage, and that of its other weights."""
        estimator, structure = bound.estimator, bound.estimator.structure
        in_reward, elsewhere = (
            self.paid,
            estimator.entropy_bonus and abs(estimator.entropy_bonus) * self.surprisal,
        )
        if estimator.reward_kl:
            in_reward = in_reward + estimator.beta * self.gaps
        elif estimator.loss_kl:
            elsewhere = elsewhere + estimator.beta * self.gaps
        if _any(in_reward):
            in_reward = in_reward + (in_reward > 0) * self.final_rewards(bound.task)
        own = estimator.advantage.structure
        if "reference" in structure.reads or (own.code and "logprobs" in own.reads):
            # Users' code may hold a KL term, of a weight that is not known.
            elsewhere = elsewhere + np.greater(self.gaps, 0) * (self.gaps + self.final_rewards(bound.task))
        step = STEP[structure.precision]
        return step * in_reward, step * elsewhere

    def of_critic(self, bound: BoundEstimator, closely: bool) -> Array | float:
        """The error of the mean from that of the values, in an advantage that sums their differences."""
        values, language, current = bound.values, bound.task.language, self._current
        if values is None or bound.estimator.advantage.structure.recursion is None:
            return 0.0
        if not closely:
            largest = np.abs(values).max() + np.abs(bound.task.outcomes).max()
            return STEP["float64"] * largest * language.length * self.score
        true = np.abs(prefix_values(bound.penalised, current))
        later = passes.backward(language, current.probs, 0 * self._endings, true)
        own = true if values.ndim > 2 else true + np.abs(values)
        sizes = own[..., None] + passes.on_edges(language, later)
        return STEP["float64"] * self._stretch * self._along(sizes * np.sqrt(current.score_norms))

    def share(self, bound: BoundEstimator) -> Array:
        """About the share of the loss that the aggregation gives to a token."""
        aggregation, length, none = bound.estimator.aggregation, self.length, np.zeros(1)
        pool = Pool(np.ones(1), length, none, none, none)
        return aggregation.own_share(length, bound.task.language.length) * aggregation.pooled_share(
            length, pool
        )


class Summed(Protocol):
    """What an exact route tells of its sums."""

    size: int

    @property
    def responses(self) -> Responses[Any]: ...

    def magnitude(self) -> Array:
        """About E‖w·s‖."""


def errors_of(route: Summed, single: Array, linear: bool, closely: bool) -> Errors:
    """`single` is E‖w·s‖², whose root roughly bounds E‖w·s‖. `linear` is said of w in the rewards."""
    responses, bound = route.responses, route.responses.bound
    sizes, root = sizes_in(responses.setting), np.sqrt(single)
    summing = of_a_sum(responses.task, bound.estimator.structure.precision)
    in_reward, elsewhere = sizes.of_weights(bound)
    if _any(in_reward) and not linear:
        in_reward = in_reward * (1 + _closeness(responses))
    stray: Array | float = 0.0
    if _any(in_reward) or _any(elsewhere):
        stray = (in_reward + elsewhere) * sizes.share(bound) * sizes.score
    size = np.minimum(route.magnitude(), root) if closely else root
    critic = sizes.of_critic(bound, closely)
    if _any(critic):
        critic = critic * sizes.share(bound)
    return Errors(summing * size + stray + critic, summing * single + stray * (2 * root + stray) / route.size)


def _closeness(responses: Responses[Any]) -> Array:
    """E[1/|r − r′|] over pairs that differ: a normaliser may divide the rewards' error by their gap."""
    try:
        listed = zip(responses.rewards, responses.chances, strict=True)
    except NoRoute:
        return divide(1.0, np.sqrt(responses.reward_moments()[1]))
    found = []
    for rewards, chances in listed:
        levels, places = np.unique(rewards, return_inverse=True)
        p = np.bincount(places, chances)
        likeliest = np.argsort(p)[-_LEVELS:]
        gaps = np.abs(levels[likeliest, None] - levels[likeliest])
        found.append(p[likeliest] @ divide(1.0, gaps) @ p[likeliest])
    return np.array(found)
