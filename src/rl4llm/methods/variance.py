"""The variance of one group's gradient: exact where that is quick enough for every seed and record."""

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.exact.engine import any_route, is_linear, measure
from rl4llm.exact.figures import error_of_mean, jackknife_error
from rl4llm.exact.group.weighing import Weighing, seconds_per_group
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.results import NoRoute
from rl4llm.exact.rounding import errors_of
from rl4llm.methods.cohort import Cohort
from rl4llm.methods.method import Method

_MEASURING_STREAM = 1
TILTED_GROUPS = 256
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
        error = errors_of(route, spread.single[:, 0], is_linear(route), False).variance
    lost = error > KEPT * variance
    return None if (lost & (variance + error > TINY)).any() else np.where(lost, 0.0, variance)


def tilted_variance(bound: BoundEstimator, size: int, seed: int) -> tuple[Array, Array]:
    """Per prompt, with its standard error, which is NaN where the engine does not trust so few samples.

    Under importance weights most of the variance lies in groups that plain draws miss. The engine seeks them.
    """
    setting = TaskPolicies(bound.task, bound.policies)
    found = measure(setting, bound.estimator, size, "sampled", TILTED_GROUPS, seed, twin=False)
    assert found.draws is not None
    stderr = jackknife_error([each.variance for each in found.draws.jackknife()])
    return found.variance, np.where((stderr > 0) & (found.doubt is None), stderr, np.nan)


def variance_draws(responses: int) -> int:
    """How many gradients are drawn where their variance has no exact route. Large batches need fewer."""
    return 32 if responses <= 64 else 8


def sampled_variance(method: Method, cohort: Cohort, step: int) -> tuple[Array, Array]:
    """The variance of one group's gradient and its standard error, each (seed, prompt).

    Half the squared distance between two independent gradients is unbiased for it, and needs no mean. Where
    all the draws agree, as for a nearly certain policy, they say nothing of the error, which is then NaN.
    """
    draws = variance_draws(method.responses)
    streams = [np.random.default_rng([seed, _MEASURING_STREAM, step]) for seed in method.context.seeds]
    halves = np.empty((len(cohort), method.task.n_prompts, draws // 2))
    for pair in range(draws // 2):
        one, other = (cohort.gradients(method.measured(cohort, streams, step + 2 * pair + k)) for k in (0, 1))
        halves[..., pair] = ((one - other) ** 2).sum((-2, -1)) / 2
    stderr = error_of_mean(np.moveaxis(halves, -1, 0))
    return halves.mean(-1), np.where(stderr > 0, stderr, np.nan)
