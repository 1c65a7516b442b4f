"""Learning from pairs: DPO, IPO and SimPO. The first of a pair wins with chance sigmoid(r₁ − r₂)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies
from rl4llm.core.rollouts import Rollouts, grad_log_likelihood, listing
from rl4llm.errors import TooLargeError, UsageError, flag, whole
from rl4llm.methods.cohort import Cohort, Streams, Update, uniforms
from rl4llm.methods.method import Context, Method

MAX_BATCH = 100_000
# The expected update sums over every pair of responses at every step.
MAX_LISTED = 1500
_DATA_STREAM = 2


def sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)


@dataclass(frozen=True)
class PairLoss:
    """A loss of the margin: the winner's score less the loser's.

    Attributes:
        slope: minus the loss's derivative in the margin.
        per_token: a score is log π(y)/len(y); otherwise it is log π(y) − log π_ref(y).
    """

    slope: Callable[[Array], Array]
    per_token: bool = False


@dataclass(frozen=True, eq=False)
class Pairs:
    """Rollouts of shape (seed, prompt, pair, 2), winner first, and each pair's share of the loss."""

    rollouts: Rollouts
    shares: Array


class Preference(Method):
    """Each step takes `batch` pairs per prompt.

    Args:
        online: pairs come from the current policy, not from the reference.
        pairs: the size of a fixed offline data set per prompt, gone through in order again and again.
            With None no pair is ever seen twice.
    """

    def __init__(
        self, context: Context, loss: PairLoss, beta: float, online: bool, pairs: int | None, batch: int
    ) -> None:
        super().__init__(context, beta)
        self.loss, self.online, self.pairs = loss, flag("online", online), pairs
        self.batch = whole("batch", batch, 1, MAX_BATCH)
        if pairs is not None:
            self.batch = min(self.batch, whole("pairs", pairs, 1))
            if online:
                raise UsageError("pairs is the size of an offline data set: leave out pairs, or online=true")
            if context.expected:
                raise UsageError(
                    "--expected sums over all pairs there can be: leave out pairs, or --expected"
                )
        self.responses = 2 * self.batch

    def collect(self, cohort: Cohort, streams: Streams, step: int) -> Pairs:
        used = self.batch
        if self.pairs is not None:
            # A minibatch is drawn again from its own stream each time, so a data set takes no memory.
            block = step % math.ceil(self.pairs / self.batch)
            used = min(used, self.pairs - block * self.batch)
            streams = [np.random.default_rng([seed, _DATA_STREAM, block]) for seed in self.context.seeds]
        drawn = cohort.draw((self.batch, 2), streams, None if self.online else self.task.reference)
        rewards = drawn.rewards
        lost = uniforms(streams, rewards.shape[1:-1]) >= sigmoid(rewards[..., 0] - rewards[..., 1])
        ordered = (
            np.where(lost.reshape(lost.shape + (1,) * (field.ndim - 3)), field[:, :, :, ::-1], field)
            for field in drawn.fields
        )
        return Pairs(Rollouts(self.task, *ordered), (np.arange(self.batch) < used) / self.batch)

    def cost(self, collected: Pairs, step: int) -> float:
        """A data set is paid for once."""
        unseen = math.inf if self.pairs is None else max(self.pairs - step * self.batch, 0)
        return 2 * min(self.batch, unseen)

    def _scores(self, rollouts: Rollouts, logprobs: Array, reference: Array) -> tuple[Array, Array | float]:
        """Each response's score, and its derivative in log π(y)."""
        if self.loss.per_token:
            return logprobs.sum(-1) / rollouts.lengths, 1 / rollouts.lengths
        return (logprobs - reference).sum(-1), 1.0

    def weigh(self, cohort: Cohort, collected: Pairs, fresh: bool) -> Update:
        rollouts = collected.rollouts
        logprobs = (cohort.logprobs(rollouts, source) for source in (None, self.task.reference))
        scores, derivative = self._scores(rollouts, *logprobs)
        pull = collected.shares * self.loss.slope(scores[..., 0] - scores[..., 1])
        return Update(rollouts, (pull[..., None] * [1, -1] * derivative)[..., None])

    @cached_property
    def _every_pair(self) -> tuple[Rollouts, list[Array]]:
        """Every response with each of its outcomes, and per prompt the chance that one beats another."""
        if self.task.language.n_responses * self.task.outcomes.shape[-1] > MAX_LISTED:
            raise TooLargeError(
                f"the expected update of a preference loss sums over all pairs of at most {MAX_LISTED:,} "
                f"responses, and {self.task.name} has more: use a shorter --length, or leave out --expected"
            )
        every = listing(self.task, outcomes=True)
        return every, [sigmoid(rewards[:, None] - rewards) for rewards in every.rewards]

    def expected(self, at: Policies) -> Array:
        current = at.current
        every, beats = self._every_pair
        chances = every.probs(at.sampler if self.online else self.task.reference)
        logprobs = (every.gather(policy.logprobs) for policy in (current, self.task.reference))
        scores, derivative = self._scores(every, *logprobs)
        weights = np.empty(scores.shape)
        for prompt, (score, chance) in enumerate(zip(scores, chances, strict=True)):
            pull = beats[prompt] * self.loss.slope(score[:, None] - score)
            weights[prompt] = 2 * chance * (pull @ chance - chance @ pull)
        dlogits = grad_log_likelihood(self.task, current, every.prompts, every, weights * derivative)
        return current.pullback(dlogits)
