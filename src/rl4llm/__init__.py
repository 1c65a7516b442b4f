"""Exact bias, variance and fixed points of the gradient estimators used to post-train language models."""

import rl4llm.losses.spellings  # These two add torch losses and trainers to the resolver.
import rl4llm.trainers.spellings  # noqa: F401
from rl4llm import kl_penalties, metrics
from rl4llm.analyses.comparison import compare
from rl4llm.analyses.fixed_points import fixed_point
from rl4llm.analyses.positions import by_position
from rl4llm.analyses.staleness import stale_policies
from rl4llm.core.optimum import best_of_n_logprobs, optimal_logprobs, optimal_policy, response_logprobs
from rl4llm.core.policy import Policy
from rl4llm.core.rollouts import grad_log_likelihood
from rl4llm.core.task import Task
from rl4llm.errors import Rl4llmError
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.inputs import separable, symmetric
from rl4llm.estimators.resolver import estimator
from rl4llm.exact.engine import moments
from rl4llm.methods import train
from rl4llm.metrics import prefix_values, true_gradient
from rl4llm.planning import Plan, Pool, draw_pool, load_plan, load_pool, plan
from rl4llm.tasks.catalogue import make_task
from rl4llm.tasks.custom import custom_task
from rl4llm.tasks.finite_state import finite_state_task
from rl4llm.tasks.model import model_task
from rl4llm.tasks.multi_turn import multi_turn_task
from rl4llm.toy_language import default_testbed, eos_testbed

__version__ = "0.2.0"

__all__ = [
    "Estimator",
    "Plan",
    "Policy",
    "Pool",
    "Rl4llmError",
    "Task",
    "best_of_n_logprobs",
    "by_position",
    "compare",
    "custom_task",
    "default_testbed",
    "draw_pool",
    "eos_testbed",
    "estimator",
    "finite_state_task",
    "fixed_point",
    "grad_log_likelihood",
    "kl_penalties",
    "load_plan",
    "load_pool",
    "make_task",
    "metrics",
    "model_task",
    "moments",
    "multi_turn_task",
    "optimal_logprobs",
    "optimal_policy",
    "plan",
    "prefix_values",
    "response_logprobs",
    "separable",
    "stale_policies",
    "symmetric",
    "train",
    "true_gradient",
]
