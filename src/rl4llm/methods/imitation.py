"""Methods that imitate π* instead of following a reward: distillation and rejection sampling."""

from functools import cached_property

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, dots
from rl4llm.core.optimum import optimal_policy
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.errors import flag, number, whole
from rl4llm.estimators.advantages.group import Reward
from rl4llm.estimators.advantages.stepwise import Gae
from rl4llm.estimators.estimator import MAX_GROUPS_PER_BATCH, Estimator
from rl4llm.estimators.kl import kl_term
from rl4llm.methods.cohort import Cohort, Streams, Update, uniforms
from rl4llm.methods.method import CANCELLED, Context, Method
from rl4llm.methods.policy_gradient import PolicyGradient

# Stands for β → 0, where π* is the reference held to its best responses.
COLDEST = 1e-9


def teacher(task: Task, beta: float) -> Policy:
    return optimal_policy(task, max(number("beta", beta, 0), COLDEST))


class OnPolicyDistillation(PolicyGradient):
    """The student writes, and each token's weight is log π*(token) − log π(token).

    That is a KL term with the teacher for its reference, on a task that pays nothing. With `to_go`, a token
    also answers for those after it, which makes the mean the whole gradient of −KL(π ‖ π*).
    """

    def __init__(self, context: Context, beta: float, to_go: bool) -> None:
        real = context.task
        task = Task(real.name, real.language, teacher(real, beta), 0 * real.outcomes, real.chances)
        advantage, kind = (Gae(), "k1-reward") if flag("to_go", to_go) else (Reward(), "k2-loss")
        super().__init__(context, Estimator(advantage, kl=kl_term(kind, 1.0)), task=task)
        self.beta, self.kl = beta, None


class OffPolicyDistillation(Method):
    """Maximum likelihood on a group of the teacher's responses: the gradient of −KL(π* ‖ π)."""

    def __init__(self, context: Context, beta: float) -> None:
        super().__init__(context, beta)
        self.teacher = teacher(self.task, beta)

    def collect(self, cohort: Cohort, streams: Streams, step: int) -> Update:
        rollouts = cohort.draw((self.responses,), streams, self.teacher)
        return Update(rollouts, np.full((*rollouts.endings.shape, 1), 1 / self.responses))

    def weigh(self, cohort: Cohort, collected: Update, fresh: bool) -> Update:
        return collected

    @cached_property
    def _taught(self) -> PerEdge:
        return self._flows(self.teacher)

    def _flows(self, policy: Policy) -> PerEdge:
        return passes.flows(self.task.language, policy, passes.forward(self.task.language, policy.probs))

    def imitated(self, sampler: Policy) -> PerEdge:
        """The chance that a response is trained on and uses each edge."""
        return self._taught

    def expected(self, at: Policies) -> Array:
        return at.current.pullback(at.current.score(self.imitated(at.sampler)))

    def variance(self, index: int, at: Policies) -> Array | None:
        policy = at.current
        if policy.rows is not None:
            return None
        # A response meets a state once, and each state has logits of its own: the cross terms vanish.
        flows = self.imitated(at.sampler)
        mean = policy.score(flows)
        second = dots(flows, policy.score_norms)
        variance = second - dots(mean, mean)
        return np.where(variance > CANCELLED * second, variance, 0.0) / self.responses


class RejectionSampling(OffPolicyDistillation):
    """Maximum likelihood on the responses kept with chance exp((r − best reward)/β).

    Those kept from the reference are exact draws from π*; at β = 0 they are the best responses alone. Where
    an environment replies by chance, lucky episodes are kept too, and so they are not draws from π*.
    With `online` the current policy proposes, so the tilt compounds and nothing holds it near the reference.
    Most responses are thrown away, so a step draws `groups` times the group size.
    """

    def __init__(self, context: Context, beta: float, online: bool, groups: int) -> None:
        super().__init__(context, beta)
        self.responses *= whole("groups", groups, 1, MAX_GROUPS_PER_BATCH)
        self.online = flag("online", online)
        # A response's chance of being kept is the product of these along it.
        self.survival = np.exp(-_regrets(self.task) / max(beta, COLDEST))

    def collect(self, cohort: Cohort, streams: Streams, step: int) -> Update:
        rollouts = cohort.draw((self.responses,), streams, None if self.online else self.task.reference)
        chances = np.where(rollouts.mask, rollouts.gather(self.survival), 1.0).prod(-1)
        kept = uniforms(streams, chances.shape[1:]) < chances
        return Update(rollouts, kept[..., None] / self.responses)

    @cached_property
    def _taught(self) -> PerEdge:
        return self._kept(self.task.reference)

    def _kept(self, proposer: Policy) -> PerEdge:
        language = self.task.language
        weights = language.per_move(proposer.probs) * self.survival
        before = passes.forward(language, weights)[:, : language.n_states, None]
        after = passes.backward(language, weights, np.ones(self.task.outcomes.shape[:2]))
        return before * language.per_edge(weights * passes.on_moves(language, after))

    def imitated(self, sampler: Policy) -> PerEdge:
        return self._kept(sampler) if self.online else self._taught


def _regrets(task: Task) -> Array:
    """How much of the best reward still within reach each move gives up, (prompt, state, move).

    Along a response they add up to the best reward that the reference can get, less the response's own.
    """
    language = task.language
    possible = language.with_chances(task.reference.probs) > 0
    gains = np.where(possible, 0.0 if task.edge_rewards is None else task.edge_rewards, -np.inf)
    best = np.concatenate([np.zeros(gains.shape[:2]), task.over_outcomes(task.outcomes)], axis=1)
    prompts = np.arange(task.n_prompts)[:, None, None]
    for layer in reversed(language.layers):
        gains[:, layer] += best[prompts, language.successors[:, layer]]
        best[:, layer] = np.where(possible[:, layer].any(-1), gains[:, layer].max(-1), 0.0)
    return best[:, : language.n_states, None] - gains
