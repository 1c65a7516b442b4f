"""The exact variance of one group's gradient, where it is quick enough for every seed and record."""

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.exact.engine import any_route
from rl4llm.exact.group.linear import Linear
from rl4llm.exact.group.weighing import Weighing, seconds_per_group
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.results import NoRoute
from rl4llm.exact.rounding import errors_of

# The most work for one variance, and the least seconds that weighing one group is forecast to take.
MAX_PRODUCTS, MAX_SECONDS, QUICKEST_GROUP = 2e7, 0.25, 1e-5
# A variance is kept if its rounding error is under this share of it. Otherwise it is 0, if it is surely tiny.
KEPT, TINY = 1e-3, 1e-18


def exact_variance(bound: BoundEstimator, size: int) -> Array | None:
    """Per prompt; None if rounding has taken its digits. Raises NoRoute where it has no quick route."""
    with np.errstate(all="ignore"):
        route = any_route(TaskPolicies(bound.task, bound.policies, budget=MAX_PRODUCTS), bound, size)
        each = max(seconds_per_group(bound.estimator), QUICKEST_GROUP)
        if isinstance(route, Weighing) and route.weighed * each > MAX_SECONDS:
            raise NoRoute("there are too many groups to weigh at every record")
        spread = route.spread()
        variance = spread.variance[:, 0]
        error = errors_of(route, spread.single[:, 0], isinstance(route, Linear), False).variance
    lost = error > KEPT * variance
    return None if (lost & (variance + error > TINY)).any() else np.where(lost, 0.0, variance)
