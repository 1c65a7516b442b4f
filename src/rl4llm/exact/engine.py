"""The mean and variance of an estimator: by the first exact route that applies, or else by sampling."""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.errors import TooLargeError, unknown, whole
from rl4llm.estimators.bound import Bound
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.resolver import EstimatorLike
from rl4llm.estimators.resolver import estimator as find_estimator
from rl4llm.exact.general import all_groups, doubt, sample_groups
from rl4llm.exact.group.classes import ClassSums, sample_classes
from rl4llm.exact.group.linear import Linear
from rl4llm.exact.response.base import Responses, Setting
from rl4llm.exact.response.graph import Graph
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.results import Moments, NoRoute, TooMany, Unfactored

Route: TypeAlias = Linear | ClassSums
ROUTES = ("auto", "exact", "listed", "all-groups", "sampled")
MIN_SAMPLES = 8
MAX_SAMPLED_TOKENS = 2_000_000_000
# The tokens drawn when nobody says how many groups.
_BUDGET = 6_000_000


def setting_at(task: Task, at: Policies | Policy | Array | None) -> Setting:
    return Setting(task, at if isinstance(at, Policies) else Policies.fresh(task.policy(at), task.reference))


def moments(
    task: Task,
    estimator: EstimatorLike,
    *,
    group_size: int = 8,
    at: Policies | Policy | Array | None = None,
    route: str = "auto",
    samples: int | None = None,
    seed: int = 0,
) -> Moments:
    """The mean and variance of one group's ĝ, for each prompt.

    Args:
        at: the policy, or its logits; the reference by default.
        route: "auto" samples only where no exact route applies, and "exact" raises there instead.
            "listed" and "all-groups" force those exact routes, and "sampled" draws whole groups.
        samples: the groups drawn per prompt, if any are.
    """
    return measure(setting_at(task, at), find_estimator(estimator), group_size, route, samples, seed)


def measure(
    setting: Setting,
    estimator: Estimator,
    size: int,
    route: str = "auto",
    samples: int | None = None,
    seed: int = 0,
) -> Moments:
    """`moments`, sharing the passes of a setting."""
    estimator.check_group(size)
    if route not in ROUTES:
        raise unknown("route", route, ROUTES)
    blocks = sample_blocks(setting, size, samples)
    bound = _simplest(setting, Bound(estimator, setting.task, setting.policies))
    with np.errstate(all="ignore"):
        try:
            result = (
                _sampled(setting, bound, size, blocks, seed)
                if route == "sampled"
                else _exact(setting, bound, size, route)
            )
        except NoRoute as reason:
            if route != "auto":
                raise
            result = replace(_sampled(setting, bound, size, blocks, seed, by_class=True), why=str(reason))
    return replace(
        result,
        clipped=result.clipped if _can_clip(bound) else None,
        kept=result.kept if estimator.dynamic else None,
    )


def expected_update(bound: Bound, group_size: int) -> Array:
    """Each prompt's exact E ĝ, without the cost of its variance. Raises NoRoute where there is none."""
    bound.estimator.check_group(group_size)
    setting = Setting(bound.task, bound.policies)
    with np.errstate(all="ignore"):
        try:
            return find_route(setting, bound, group_size).mean()
        except NoRoute as reason:
            return _all_groups_or(reason, bound, group_size).mean


def find_route(
    setting: Setting, bound: Bound, size: int, *, by_position: bool = False, listed: bool = False
) -> Route:
    """The cheapest route that sums over groups."""
    if opaque := bound.estimator.structure.opaque:
        raise NoRoute(opaque)
    bound = _simplest(setting, bound)
    reasons: list[NoRoute] = []
    for backend in (Listed,) if listed else (Graph, Listed):
        if reasons and not any(isinstance(reason, Unfactored) for reason in reasons):
            break  # Listing the responses would find the same classes.
        try:
            responses: Responses[Any] = backend(setting, bound, by_position)
        except NoRoute as reason:
            reasons.append(reason)
            continue
        for route in (Linear, ClassSums):
            try:
                return route(responses, size)
            except NoRoute as reason:
                reasons.append(reason)
    raise next((reason for reason in reversed(reasons) if not isinstance(reason, TooMany)), reasons[-1])


def _simplest(setting: Setting, bound: Bound) -> Bound:
    """The same ĝ in a form that more routes can take, or that keeps more digits."""
    estimator, structure = bound.estimator, bound.estimator.advantage.structure
    if estimator.structure.opaque:
        return bound
    if structure.at_the_end is not None and bound.penalised.edge_rewards is None:
        return replace(bound, estimator=replace(estimator, advantage=structure.at_the_end))
    if structure.shift_free and structure.source is not None and estimator.whiten is None:
        return replace(bound, task=setting.levelled)
    return bound


def _can_clip(bound: Bound) -> bool:
    return bool(bound.estimator.rules) and not bound.policies.on_policy


def _exact(setting: Setting, bound: Bound, size: int, wanted: str) -> Moments:
    if wanted == "all-groups":
        return all_groups(bound, size)
    try:
        route = find_route(setting, bound, size, listed=wanted == "listed")
    except NoRoute as reason:
        if wanted == "listed":
            raise
        return _all_groups_or(reason, bound, size)
    spread = route.spread()
    name = f"{route.name}, listed" if isinstance(route.responses, Listed) else route.name
    clipped = route.clipped() if _can_clip(bound) else None
    return Moments(
        spread.mean, spread.variance[:, 0], spread.signal[:, 0], name, clipped=clipped, kept=route.kept
    )


def _all_groups_or(reason: NoRoute, bound: Bound, size: int) -> Moments:
    try:
        return all_groups(bound, size)
    except NoRoute:
        raise reason from None


def sample_blocks(setting: Setting, size: int, samples: int | None) -> Array:
    """How many groups to draw per prompt in each of the blocks that give the standard errors."""
    tokens = setting.task.n_prompts * size * setting.task.language.length
    if samples is None:
        samples = min(max(_BUDGET // tokens, 128), 16_384)
    elif whole("--samples", samples, MIN_SAMPLES) * tokens > MAX_SAMPLED_TOKENS:
        raise TooLargeError(
            f"--samples {samples:,} would draw more than {MAX_SAMPLED_TOKENS:,} tokens, the limit: "
            f"use at most {MAX_SAMPLED_TOKENS // tokens:,}"
        )
    # Each block keeps a gradient of its own.
    count = min(max(30_000_000 // setting.policies.current.probs.size, 8), 32, samples)
    return samples // count + (np.arange(count) < samples % count)


def _sampled(
    setting: Setting, bound: Bound, size: int, blocks: Array, seed: int, by_class: bool = False
) -> Moments:
    rng, found, name, doubted = np.random.default_rng(whole("--seed", seed, 0)), None, "sampled classes", None
    if by_class and bound.estimator.advantage.structure.code and not bound.estimator.structure.opaque:
        try:
            found = sample_classes(Graph(setting, bound), size, blocks, rng)
        except NoRoute:
            found = None
    if found is None:
        found, name = sample_groups(bound, size, blocks, rng), "sampled"
        doubted = doubt(bound, size * int(blocks.sum()))
    mean, signal, variance = found.estimate()
    return Moments(
        mean,
        variance,
        signal,
        name,
        found,
        found.clipped.mean(0),
        found.kept.sum(0) / blocks.sum(),
        doubt=doubted,
    )
