"""Stale samples: the policies that a loss sees when it trains on rollouts from some updates ago."""

from rl4llm.core.adam import Adam
from rl4llm.core.arrays import PerEdge
from rl4llm.core.network import NetworkPolicy
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.sampler import Sampler
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, whole
from rl4llm.metrics import true_gradient
from rl4llm.plumbing.progress import working

MAX_UPDATES = 10_000
# Of updates × logits, which takes some minutes.
MAX_WORK = 2_000_000_000


def stale_policies(
    task: Task,
    old: Policy | None = None,
    *,
    updates: int = 0,
    temperature: float = 1.0,
    top_k: int | None = None,
    sampler_noise: float = 0.0,
    sampler_seed: int = 0,
) -> Policies:
    """Samples drawn from `old` (the reference by default), scored after `updates` steps of training.

    The steps are Adam's along the true gradient of the reward, so every estimator meets the same policies.
    The sampler is `old` at this temperature and top-k, with a fixed error of deviation `sampler_noise` in its
    logits; the loss scores tokens at temperature 1.
    """
    sampler = Sampler.of(task.language.vocab, temperature, top_k, sampler_noise, sampler_seed)
    logits = task.n_prompts * task.language.n_states * task.language.vocab
    if whole("--staleness", updates, 0, MAX_UPDATES) * logits > MAX_WORK:
        raise TooLargeError(
            f"{updates:,} updates of {logits:,} logits are more than {MAX_WORK:,}, the limit: "
            f"use a --staleness of at most {MAX_WORK // logits:,}, or a shorter length"
        )
    old = task.policy(old)
    return Policies(_updated(task, old, updates) if updates else old, old, sampler(old), task.reference)


def _updated(task: Task, policy: Policy, updates: int) -> Policy:
    def in_logits(current: Policy) -> PerEdge:
        return task.prompt_weights[:, None, None] * true_gradient(
            task, Policy.from_logprobs(current.logprobs)
        )

    if isinstance(policy, NetworkPolicy) and (moved := policy.ascended(in_logits, updates)) is not None:
        return moved
    adam = Adam()
    with working("updates", updates) as advance:
        for _ in range(updates):
            gradient = policy.combine(true_gradient(task, policy), task.prompt_weights)
            policy = policy.with_params(adam.step(policy.params, gradient, policy.learning_rate))
            advance()
    return policy
