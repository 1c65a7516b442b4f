"""Answer, then state a confidence. Answers succeed at random, with chances the policy never sees."""

import numpy as np

from rl4llm.core.policy import Policy
from rl4llm.core.task import Task
from rl4llm.errors import unknown
from rl4llm.toy_language import default_testbed

CONFIDENCES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
OVERCONFIDENT = np.array([0.05, 0.05, 0.10, 0.25, 0.55])
EASE = np.array([-2.6, -1.6, -0.6, 0.8])


def calibration_task(reward: str = "both", *, seed: int = 1, concentration: float = 0.6) -> Task:
    """Three tokens answer and the fourth states a confidence c; the answer's outcome Y is 0 or 1.

    The confidence is 0.1, 0.3, 0.5, 0.7 or 0.9. Answers succeed at random, with chances that the policy never
    sees.

    Args:
        reward: "binary" pays Y, "brier" pays −(c − Y)², and "both" their sum, as two `reward_parts`.
        seed: of the reference, as for `default_testbed`.
        concentration: likewise.

    Returns:
        The `Task`. Its `.gold` is the binary task, whose expected reward is the accuracy.
    """
    paid = {"binary": [0], "brier": [1], "both": [0, 1]}
    if reward not in paid:
        raise unknown("calibration reward", reward, paid)
    base = default_testbed(seed=seed, concentration=concentration)
    language, responses = base.language, base.responses()
    logits = base.ref_logits
    logits[:, language.layers[-1]] = np.log(OVERCONFIDENT)
    reference = Policy(logits)

    effects = np.random.default_rng(0).normal(0, 0.7, (len(EASE), 3, language.vocab))
    success = 1 / (1 + np.exp(-EASE[:, None] - effects[:, np.arange(3), responses[:, :3]].sum(-1)))
    chances = np.stack([1 - success, success], axis=-1)
    outcome = np.broadcast_to([0.0, 1.0], chances.shape).copy()
    gold = Task("calibration-binary", language, reference, outcome, chances)
    parts = np.stack([outcome, -((CONFIDENCES[responses[:, 3], None] - outcome) ** 2)], axis=-1)[
        ..., paid[reward]
    ]
    name = "calibration" if reward == "both" else f"calibration-{reward}"
    return Task(name, language, reference, parts.sum(-1), chances, parts=parts, gold=gold)
