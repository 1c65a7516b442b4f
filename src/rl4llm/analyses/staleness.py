"""Stale samples: the policies that a loss sees when it trains on rollouts from some updates ago."""

from rl4llm.core.adam import Adam
from rl4llm.core.arrays import PerEdge
from rl4llm.core.draws import INDEPENDENT
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.sampler import Sampler
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, whole
from rl4llm.metrics import true_gradient
from rl4llm.options import checked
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
    draw: str = INDEPENDENT,
) -> Policies:
    """The policies that a loss sees when it trains on samples from some updates ago.

    Args:
        task: the task.
        old: the policy that the samples come from; the reference unless given.
        updates: how many steps later the loss is taken. They are Adam's steps along the true gradient of the
            reward, so every estimator meets the same policies. At most 10,000, and 2 billion over the number
            of logits.
        temperature: the sampler's. The loss scores tokens at 1.
        top_k: the sampler keeps only this many tokens.
        sampler_noise: the standard deviation of a fixed error in the sampler's logits.
        sampler_seed: the seed of that error.
        draw: how the sampler draws a group: "independent", "stratified" or "lattice".

    Returns:
        The current, old, sampler's and reference policies, which `moments` takes as `at`.
    """
    sampler = Sampler.of(task.language.vocab, temperature, top_k, sampler_noise, sampler_seed)
    check_updates(task, updates)
    old = task.policy(old)
    current = _updated(task, old, updates) if updates else old
    return Policies(current, old, sampler(old), task.reference, checked("draw", draw))


def check_updates(task: Task, updates: int) -> None:
    logits = task.n_prompts * task.language.n_states * task.language.vocab
    if whole("--staleness", updates, 0, MAX_UPDATES) * logits > MAX_WORK:
        raise TooLargeError(
            f"{updates:,} updates of {logits:,} logits are more than {MAX_WORK:,}, the limit: "
            f"use a --staleness of at most {MAX_WORK // logits:,}, or a shorter length"
        )


def _updated(task: Task, policy: Policy, updates: int) -> Policy:
    def in_logits(current: Policy) -> PerEdge:
        return task.prompt_weights[:, None, None] * true_gradient(
            task, Policy.from_logprobs(current.logprobs)
        )

    if (moved := policy.ascended(in_logits, updates)) is not None:
        return moved
    adam = Adam()
    with working("updates", updates) as advance:
        for _ in range(updates):
            gradient = policy.combine(true_gradient(task, policy), task.prompt_weights)
            policy = policy.with_params(adam.step(policy.params, gradient, policy.learning_rate))
            advance()
    return policy
