"""One distribution that has to serve five tasks with competing right answers."""

import numpy as np

from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.toy_language import default_testbed

FREQUENCIES = np.array([0.40, 0.30, 0.15, 0.10, 0.05])


def shared_policy_task(*, length: int = 4, seed: int = 1, concentration: float = 0.6) -> Task:
    """One distribution that has to serve five prompts with competing right answers.

    Prompt k wants token sum k modulo 5, and the policy cannot tell the prompts apart. They come with
    frequencies 0.40, 0.30, 0.15, 0.10 and 0.05.

    Args:
        length: the tokens in a response.
        seed: of the reference, as for `default_testbed`.
        concentration: likewise.

    Returns:
        The `Task`.
    """
    base = default_testbed(
        length=length, targets=range(len(FREQUENCIES)), seed=seed, concentration=concentration
    )
    logits = base.ref_logits
    reference = Policy(logits[:1], base=np.zeros_like(logits))
    return Task("shared-policy", base.language, reference, base.outcomes, frequencies=FREQUENCIES)
