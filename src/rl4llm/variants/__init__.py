"""Tasks that add one thing to the testbed: a proxy reward, shared parameters, random or several rewards."""

from rl4llm.variants.calibration import CONFIDENCES as CONFIDENCES
from rl4llm.variants.calibration import calibration_task
from rl4llm.variants.loglinear import loglinear_task
from rl4llm.variants.reward_model import fit_bradley_terry as fit_bradley_terry
from rl4llm.variants.reward_model import reward_model_task
from rl4llm.variants.shared_policy import shared_policy_task
from rl4llm.variants.two_rewards import two_rewards_task

__all__ = [
    "calibration_task",
    "loglinear_task",
    "reward_model_task",
    "shared_policy_task",
    "two_rewards_task",
]
