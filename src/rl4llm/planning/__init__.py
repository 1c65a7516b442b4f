"""What a run will learn, from one pool of a real model's sampled rollouts.

`draw_pool` does all the work on the model, and needs torch. `plan` then judges any estimator without it.
"""

from rl4llm.planning.drawing import draw_pool
from rl4llm.planning.judging import plan
from rl4llm.planning.pool import Pool, load_pool
from rl4llm.planning.result import Plan, load_plan

__all__ = ["Plan", "Pool", "draw_pool", "load_plan", "load_pool", "plan"]
