"""Stale samples: the policies that a loss sees when it trains on rollouts from some updates ago."""

from rl4llm.core.adam import Adam
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.errors import number, whole
from rl4llm.metrics import true_gradient

MAX_UPDATES = 10_000


def stale_policies(
    task: Task,
    old: Policy | None = None,
    *,
    updates: int = 0,
    temperature: float = 1.0,
    top_k: int | None = None,
) -> Policies:
    """Samples drawn from `old` (the reference by default), scored after `updates` steps of training.

    The steps are Adam's along the true gradient of the reward, so every estimator meets the same policies.
    The sampler is `old` at this temperature and top-k; the loss scores tokens at temperature 1.
    """
    old = task.policy(old)
    current, adam = old, Adam()
    for _ in range(whole("--staleness", updates, 0, MAX_UPDATES)):
        gradient = current.combine(true_gradient(task, current), task.prompt_weights)
        current = current.with_params(adam.step(current.params, gradient))
    number("--temperature", temperature, 1e-3, 1e3)
    if top_k is not None and whole("--top-k", top_k, 1, task.language.vocab) == task.language.vocab:
        top_k = None
    sampler = old if (temperature, top_k) == (1, None) else old.tempered(temperature, top_k)
    return Policies(current, old, sampler, task.reference)
