"""One policy per seed, trained in lock step, and the policies that write their responses.

This is the NumPy version; `compiled` has its twin.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rl4llm.core.adam import Adam
from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.rollouts import Rollouts, grad_log_likelihood, sample
from rl4llm.core.sampler import Sampler
from rl4llm.core.task import Task
from rl4llm.estimators.estimator import Estimator

Streams = Sequence[np.random.Generator]
# One policy for all seeds, or one for each.
Source = Policy | tuple[Policy, ...]


@dataclass(frozen=True, eq=False)
class Update:
    """What every method comes down to: responses, and a weight on each of their tokens.

    Attributes:
        rollouts: of shape (seed, prompt, ...).
        weights: one per token, or one per response with a last axis of 1.
        extra: what is summed rather than sampled of each prompt's gradient, (seed, prompt, row, token).
    """

    rollouts: Rollouts | None = None
    weights: Array | None = None
    extra: Array | None = None


def stacked(each: Sequence[Rollouts], axis: int = 0) -> Rollouts:
    fields = zip(*(own.fields for own in each), strict=True)
    return Rollouts(each[0].task, *(np.stack(field, axis) for field in fields))


def uniforms(streams: Streams, shape: tuple[int, ...]) -> Array:
    """(seed, *shape). Each seed draws from its own stream, so its run cannot depend on its company."""
    draws = np.empty((len(streams), *shape))
    for stream, row in zip(streams, draws, strict=True):
        stream.random(out=row)
    return draws


class Cohort:
    """Every array has the seed as its first axis.

    Attributes:
        old, sampler: each seed's, for the coming step; None where that is the seed's own policy.
    """

    def __init__(self, task: Task, size: int) -> None:
        self.task = task
        self.params = np.repeat(task.reference.params[None].astype(float), size, axis=0)
        self.adam, self.updates = Adam(), 0
        self.old: tuple[Policy, ...] | None = None
        self.sampler: tuple[Policy, ...] | None = None

    def __len__(self) -> int:
        return len(self.params)

    def policies(self) -> list[Policy]:
        """Copies, which later updates leave alone."""
        return [self.task.reference.with_params(params) for params in self.params]

    def views(self) -> list[Policies]:
        """Each seed's policies for the coming step."""
        current = self.policies()
        each = zip(current, self.old or current, self.sampler or current, strict=True)
        return [Policies(*own, self.task.reference) for own in each]

    def state(self) -> dict[str, Array]:
        """What `restore` takes."""
        adam = {"first": np.asarray(self.adam.first), "second": np.asarray(self.adam.second)}
        return {"params": self.params, "updates": np.array(self.updates), **adam}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.params[...], self.updates = state["params"], int(state["updates"])
        self.adam = Adam(state["first"], state["second"], self.updates)

    def _each(self, source: Source | None) -> Sequence[Policy]:
        return [source] * len(self) if isinstance(source, Policy) else source or self.policies()

    def evaluated(self, source: Policy) -> Policy:
        """A fixed policy, with its softmaxes taken by the same arithmetic as the seeds'."""
        return source

    def values_of(self, estimator: Estimator, task: Task) -> Callable[[Rollouts], Array] | None:
        """A way to the estimator's `Batch.values` for all seeds at once, if there is one."""
        return None

    def prompts(self, shape: tuple[int, ...]) -> Array:
        """(prompt, *shape), holding the prompt's number."""
        return np.arange(self.task.n_prompts).repeat(np.prod(shape)).reshape(-1, *shape)

    def draw(
        self,
        shape: tuple[int, ...],
        streams: Streams,
        source: Policy | None = None,
        among: Array | None = None,
        draw: str = "independent",
    ) -> Rollouts:
        """Responses of shape (seed, prompt, *shape), from `source` or else from each seed's sampler.

        `among` gives the places of the seeds that draw; by default all do. `draw` says how the responses
        along the last axis depend on each other.
        """
        policies = self._each(source or self.sampler)
        prompts, seeds = self.prompts(shape), range(len(self)) if among is None else among
        return stacked([sample(self.task, policies[seed], prompts, streams[seed], draw) for seed in seeds])

    def logprobs(self, rollouts: Rollouts, source: Source | None = None) -> Array:
        """Of each token under `source` or else its seed's policy, and 0 on padding.

        Both take the same arithmetic, so π/π_ref starts at exactly 1: Adam would blow rounding error up to
        full-sized steps on a prompt that has had no reward yet.
        """
        if isinstance(source, Policy):
            return rollouts.gather(source.logprobs)
        return np.stack([rollouts[i].gather(policy.logprobs) for i, policy in enumerate(self._each(source))])

    def gradients(self, update: Update) -> Array:
        """Each prompt's gradient, (seed, prompt, row, token)."""
        gradients = np.zeros((len(self), self.task.n_prompts, *self.params.shape[2:]))
        if update.rollouts is not None and update.weights is not None:
            for i, policy in enumerate(self.policies()):
                own = update.rollouts[i]
                dlogits = grad_log_likelihood(self.task, policy, own.prompts, own, update.weights[i])
                gradients[i] = policy.pullback(dlogits)
        return gradients if update.extra is None else gradients + update.extra

    def ascend(self, update: Update, learning_rate: Array | float) -> None:
        """One Adam update, at one rate or at one for each seed."""
        gradient = self.task.reference.combine(self.gradients(update), self.task.prompt_weights)
        rates = np.reshape(learning_rate, (-1,) + (1,) * (self.params.ndim - 1))
        self.params, self.updates = self.adam.step(self.params, gradient, rates), self.updates + 1


class NetworkCohort(Cohort):
    """A network's logits take a pass to find, so each seed's policy is kept until its next update."""

    _made: tuple[int, list[Policy]] | None = None

    def policies(self) -> list[Policy]:
        if self._made is None or self._made[0] != self.updates:
            self._made = self.updates, super().policies()
        return list(self._made[1])


class Behaviour:
    """Step t's responses come from sampler(π at step t − lag), or from sampler(reference) before step `lag`.

    The *old* policy, which a ratio rule compares with the current one, is that lagged policy. If `decoupled`,
    it is the policy at the start of the step, so that a correction between old and sampler answers for the
    lag too.
    """

    def __init__(self, lag: int, sampler: Sampler, decoupled: bool) -> None:
        self.sampler, self.decoupled = sampler, decoupled
        self.history: deque[Array] = deque(maxlen=lag + 1)
        self.lag = lag

    @property
    def on_policy(self) -> bool:
        return not self.lag and self.sampler.faithful

    def follow(self, cohort: Cohort) -> None:
        """Take note of the cohort's policies, and tell it who writes its next responses."""
        if not self.on_policy:
            self.history.append(cohort.params.copy())
            self._direct(cohort)

    def _direct(self, cohort: Cohort) -> None:
        lagged = tuple(map(cohort.task.reference.with_params, self.history[0]))
        cohort.old = lagged if self.lag and not self.decoupled else None
        cohort.sampler = lagged if self.sampler.faithful else tuple(map(self.sampler, lagged))

    def state(self) -> dict[str, Array]:
        return {} if self.on_policy else {"history": np.stack(list(self.history))}

    def restore(self, state: dict[str, Array], cohort: Cohort) -> None:
        if not self.on_policy:
            self.history.clear()
            self.history.extend(state["history"])
            self._direct(cohort)
