"""The table with a network's distribution: what its figures would be if no parameter were shared."""

from dataclasses import replace

import numpy as np

from rl4llm.core.policy import Policies, Policy
from rl4llm.exact.response.base import TaskPolicies


def as_table(setting: TaskPolicies) -> TaskPolicies:
    """The same task and the same four distributions, with one softmax per state."""
    task, policies = setting.task, vars(setting.policies)

    def table(policy: Policy) -> Policy:
        if task.hidden_prompt and (policy.logprobs == policy.logprobs[:1]).all():
            return Policy(policy.logprobs[:1], base=np.zeros(policy.logprobs.shape))
        return Policy.from_logprobs(policy.logprobs)

    # Policies that were one object stay one, which is how the engine knows that samples are fresh.
    tables = {policy: table(policy) for policy in {task.reference, *policies.values()}}
    moved = Policies(**{role: tables[policy] for role, policy in policies.items()})
    return TaskPolicies(replace(task, reference=tables[task.reference]), moved)
