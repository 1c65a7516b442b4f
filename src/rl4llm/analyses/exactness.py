"""What change would make a sampled row exact. Each candidate is tried, so the advice holds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from rl4llm.analyses.conditions import Conditions
from rl4llm.analyses.rows import Row
from rl4llm.core.draws import INDEPENDENT
from rl4llm.errors import UsageError
from rl4llm.estimators import resolver
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.estimator import Estimator
from rl4llm.exact.engine import any_route
from rl4llm.exact.group.weighing import Weighing, seconds_per_group
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.results import Random
from rl4llm.options import OPTIONS
from rl4llm.plumbing.spelling import canonical
from rl4llm.tasks.catalogue import TASKS
from rl4llm.usercode.state import untouched

_SIZES, _LENGTHS = (8, 4, 2), (16, 4, 2)
# What trying one candidate may take: products in a sum over groups, and seconds of weighing them.
_PRODUCTS, _SECONDS = 50_000_000, 0.3


def change_for_exactness(
    conditions: Conditions, setting: TaskPolicies, staleness: int, estimator: Estimator, size: int, row: Row
) -> str | None:
    """The flags of the mildest change under which this sampled row has an exact route, if one is found."""
    if row.why_sampled == str(Random()):
        return None
    for change in _candidates(conditions, setting, estimator, size):
        try:
            moved = setting
            if "length" in change:
                shorter = replace(conditions, described={**conditions.described, "length": change["length"]})
                moved = shorter.setting(shorter.build_task(), staleness)
            policies = replace(moved.policies, draw=change.get("draw", conditions.draw))
            pieces = {key: value for key, value in change.items() if key in resolver.PIECES}
            changed = resolver.estimator(estimator, **pieces) if pieces else estimator
            _try(
                TaskPolicies(moved.task, policies, budget=_PRODUCTS), changed, change.get("group_size", size)
            )
        except Random:
            break
        except UsageError:
            continue
        return " ".join(f"{OPTIONS[key].flag} {value}" for key, value in change.items())
    return None


def _try(setting: TaskPolicies, estimator: Estimator, size: int) -> None:
    """Raises NoRoute unless the figures are exact. Slow code is not run: a route for it is enough."""
    estimator.check_group(size)
    with np.errstate(all="ignore"), untouched(*estimator.structure.code):
        route = any_route(setting, BoundEstimator(estimator, setting.task, setting.policies), size)
        if (
            not isinstance(route, Weighing)
            or route.weighed * max(seconds_per_group(estimator), 1e-5) < _SECONDS
        ):
            route.spread()


def _candidates(
    conditions: Conditions, setting: TaskPolicies, estimator: Estimator, size: int
) -> Iterator[Mapping[str, Any]]:
    """One flag at a time, then the strongest of several together."""
    sizes = [{"group_size": each} for each in _SIZES if estimator.min_group <= each < size]
    # Only a built-in table is cheap to build again.
    named = isinstance(conditions.task, str) and canonical(conditions.task) in TASKS
    built_in = named and not setting.policies.current.about
    lengths = [{"length": each} for each in _LENGTHS if built_in and each < setting.task.language.length]
    draws = [{"draw": INDEPENDENT}] * (conditions.draw != INDEPENDENT)
    # One group is a poor stand-in for a batch, so it is offered only where the large batch must be drawn.
    limits = (math.inf, 1) if estimator.others_shown else (math.inf,)
    batches = [{"groups_per_batch": each} for each in limits if estimator.batch not in (None, each)]
    terms = [{"kl": "k3-loss", "beta": estimator.beta}] * bool(estimator.reward_kl)
    single: list[Sequence[Mapping[str, Any]]] = [batches[:1], sizes, lengths, terms, draws, batches[1:]]
    yield from chain(*single)
    together: dict[str, Any] = {}
    for group in (batches, sizes, lengths, draws):
        if group and len(together := together | group[-1]) > 1:
            yield together
