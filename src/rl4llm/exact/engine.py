"""The mean and variance of an estimator: by the first exact route that applies, or else by sampling."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.errors import UsageError, unknown
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.control import Best, Learned, Table
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.resolver import EstimatorLike
from rl4llm.estimators.resolver import estimator as find_estimator
from rl4llm.exact.draws import dependent_route
from rl4llm.exact.group.classes import ClassSums
from rl4llm.exact.group.every import AllGroups
from rl4llm.exact.group.linear import Linear
from rl4llm.exact.group.separable import Separable
from rl4llm.exact.group.turns import TurnSums
from rl4llm.exact.group.weighing import Weighing, try_declarations
from rl4llm.exact.quadratic import Lookup
from rl4llm.exact.response.base import Responses, TaskPolicies
from rl4llm.exact.response.graph import Graph
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.response.tallied import Tallied
from rl4llm.exact.results import Moments, NoRoute, OnlyTheMean, Random, TooMany, Unfactored
from rl4llm.exact.rounding import errors_of
from rl4llm.exact.sampling import sample_blocks, sampled, with_known_mean
from rl4llm.exact.twin import Controlled, Twin, best_control, reads_lengths

Route: TypeAlias = Linear | ClassSums | TurnSums
ROUTES = ("auto", "exact", "listed", "all-groups", "sampled")
# Up to this many groups, weighing them all is about as quick as a route that takes a declaration on trust.
_FEW_GROUPS = 5_000


def setting_at(task: Task, at: Policies | Policy | Array | None) -> TaskPolicies:
    return TaskPolicies(
        task, at if isinstance(at, Policies) else Policies.fresh(task.policy(at), task.reference)
    )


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
    """The mean and variance of one group's gradient estimate ĝ, for each prompt: the arrays behind `compare`.

    Args:
        task: what it is measured on, as `make_task` gives it.
        estimator: a spelling such as "grpo(control=best)", a function, a torch loss or an `Estimator`.
        group_size: G, the responses in a group.
        at: the policy, its logits of shape (prompt, state, token), or what `stale_policies` returns. None is
            the task's reference.
        route: "auto" samples only where no exact route applies, and "exact" raises there instead.
            "listed" and "all-groups" force those exact routes, and "sampled" draws whole groups.
        samples: the groups drawn per prompt, if any are. By default up to 16,384, and fewer of long responses
            or for slow code.
        seed: of those draws.

    Returns:
        `Moments`: `.mean` of shape (prompt, row, token), `.variance` and `.signal` of shape (prompt,), and
        how they were found.
    """
    setting = setting_at(task, at)
    return measure(setting, find_estimator(estimator), group_size, route, samples, seed, twin=False)


def measure(
    setting: TaskPolicies,
    estimator: Estimator,
    size: int,
    route: str = "auto",
    samples: int | None = None,
    seed: int = 0,
    twin: bool = True,
) -> Moments:
    """`moments`, sharing the passes of a setting. With `twin`, also what `twin.headroom` needs."""
    estimator.check_group(size)
    if route not in ROUTES:
        raise unknown("route", route, ROUTES)
    setting = setting.compact
    with np.errstate(all="ignore"):
        settled, fitted = BoundEstimator(estimator, setting.task, setting.policies).settled(size), None
        try:
            settled = _solved(setting, settled, size)
        except NoRoute as reason:
            if setting.policies.draw != "independent":
                raise UsageError(
                    "the best control is solved for independent groups: leave out --draw"
                ) from None
            if route == "exact":
                raise NoRoute(f"control=best has no exact solve here, since {reason}") from None
            learned = replace(settled.estimator, control=Learned(lengths=reads_lengths(estimator.control)))
            settled, fitted = replace(settled, estimator=learned).settled(size), "control fitted to samples"
        bound = _simplest(setting, settled)
        if samples is not None:
            sample_blocks(bound, size, samples)
        try:
            result = (
                sampled(setting, bound, size, samples, seed)
                if route == "sampled"
                else _exact(setting, bound, size, route, twin)
            )
        except NoRoute as reason:
            if route != "auto":
                raise
            result = replace(sampled(setting, bound, size, samples, seed, by_class=True), why=str(reason))
            if isinstance(reason, OnlyTheMean):
                result = with_known_mean(result, reason.route.mean())
                single = size * (result.variance + result.signal)
                result = replace(result, rounding=partial(errors_of, reason.route, single, False))
    return replace(
        result,
        route=f"{result.route}, {fitted}" if fitted else result.route,
        clipped=result.clipped if _can_clip(bound) else None,
        kept=result.kept if estimator.dynamic else None,
        precision=estimator.structure.precision,
        estimator=settled.estimator,
    )


def best_table(bound: BoundEstimator, size: int) -> Table | Lookup:
    """The control that `control=best` stands for: the one with the least variance over all prompts.

    Args:
        bound: the estimator, with its task and policies.
        size: the group size.

    Raises:
        NoRoute: there is no exact solve.
    """
    with np.errstate(all="ignore"):
        return _best(TaskPolicies(bound.task, bound.policies), bound.settled(size), size)


def _best(setting: TaskPolicies, bound: BoundEstimator, size: int) -> Table | Lookup:
    _check_independent(bound)
    plain = replace(bound, estimator=bound.estimator.without_control)
    try_declarations(plain, size)
    return best_control(setting, any_route(setting, plain, size), reads_lengths(bound.estimator.control))


def _solved(setting: TaskPolicies, bound: BoundEstimator, size: int) -> BoundEstimator:
    """With the table in place of `control=best`."""
    if not isinstance(bound.estimator.control, Best):
        return bound
    return replace(bound, estimator=replace(bound.estimator, control=_best(setting, bound, size)))


def _check_independent(bound: BoundEstimator) -> None:
    if (draw := bound.policies.draw) != "independent":
        raise NoRoute(f"the responses of a {draw} group are not independent")


def expected_update(bound: BoundEstimator, group_size: int) -> Array:
    """Each prompt's exact E ĝ, without the cost of its variance. Raises NoRoute where there is none."""
    bound.estimator.check_group(group_size)
    setting = TaskPolicies(bound.task, bound.policies)
    with np.errstate(all="ignore"):
        # In a dependent group a control moves the mean.
        plain = (
            bound.estimator.for_expected_update() if bound.policies.draw == "independent" else bound.estimator
        )
        bound = bound if plain is bound.estimator else replace(bound, estimator=plain)
        return any_route(setting, bound, group_size).mean()


def any_route(setting: TaskPolicies, bound: BoundEstimator, size: int) -> Route | Weighing | Controlled:
    """The cheapest exact route: one that takes the estimator apart, or else one that only weighs batches."""
    bound = _simplest(setting, _solved(setting, bound.settled(size), size))
    return _cheapest(setting, bound, size)


def _cheapest(setting: TaskPolicies, bound: BoundEstimator, size: int) -> Route | Weighing | Controlled:
    """`any_route` for an estimator in its simplest form."""
    if bound.policies.draw != "independent":
        return dependent_route(Listed(setting, bound), size)
    if bound.estimator.control is not None:
        return _with_control(setting, bound, size)
    try:
        return _summing_route(setting, bound, size)
    except Random:
        raise
    except NoRoute as error:
        reason = error.with_traceback(None)
    return _weighing_route(setting, bound, size, reason)


def _with_control(
    setting: TaskPolicies, bound: BoundEstimator, size: int, listed: bool = False
) -> Controlled | Weighing:
    """The route without the control, and what that adds; or else one that weighs them together."""
    plain, control = None, bound.estimator.control
    assert control is not None
    try:
        alone = replace(bound, estimator=bound.estimator.without_control)
        plain = find_route(setting, alone, size, listed=listed)
        return Controlled(setting, plain, control)
    except Random:
        raise
    except NoRoute as error:
        reason = error.with_traceback(None)
    try:
        return _weighing_route(setting, bound, size, reason)
    except NoRoute:
        if plain is None:
            raise
    raise OnlyTheMean(f"under a control, {reason}", plain)


def _weighing_route(setting: TaskPolicies, bound: BoundEstimator, size: int, reason: NoRoute) -> Weighing:
    """The cheaper of those that only weigh batches. `reason` is why no other applies."""
    structure = bound.estimator.without_control.structure
    # Of users' code that reads tokens, what the pieces' routes say is beside the point.
    unread = bool(structure.opaque or (structure.code and not bound.estimator.advantage.structure.classes))
    try:
        responses = Listed(setting, bound)
    except NoRoute as error:
        raise (error if unread else reason) from None
    every = None
    with suppress(NoRoute):
        every = AllGroups(responses, size)
    if every is not None and every.weighed <= _FEW_GROUPS:
        return every
    try:
        mixes = Separable(responses, size)
    except NoRoute as error:
        if every is not None:
            return every
        raise (NoRoute(f"there are too many groups to list, and {error}") if unread else reason) from None
    return mixes if every is None or mixes.weighed < every.weighed else every


def find_route(
    setting: TaskPolicies,
    bound: BoundEstimator,
    size: int,
    *,
    by_position: bool = False,
    listed: bool = False,
) -> Route:
    """The cheapest route that sums over groups."""
    return _summing_route(setting, _simplest(setting, bound.settled(size)), size, by_position, listed)


def _summing_route(
    setting: TaskPolicies, bound: BoundEstimator, size: int, by_position: bool = False, listed: bool = False
) -> Route:
    _check_independent(bound)
    if opaque := bound.estimator.structure.opaque:
        raise NoRoute(opaque)
    # Whitening divides by a spread that may be tiny, of which the classes keep more digits.
    routes: tuple[type[Route], ...] = (ClassSums, Linear) if bound.estimator.whiten else (Linear, ClassSums)
    if bound.estimator.advantage.structure.contrasted:
        routes = (TurnSums,)
    # Without their tracebacks, which would hold this frame's arrays in a cycle.
    reasons: list[NoRoute] = []
    for backend in (Listed,) if listed else (Graph, Tallied, Listed):
        if reasons and not any(isinstance(reason, Unfactored) for reason in reasons):
            break  # Listing the responses would find the same classes.
        try:
            responses: Responses[Any] = backend(setting, bound, by_position)
        except NoRoute as reason:
            reasons.append(reason.with_traceback(None))
            continue
        for route in routes:
            try:
                return route(responses, size)
            except Random:
                raise
            except NoRoute as reason:
                reasons.append(reason.with_traceback(None))
    raise next((reason for reason in reversed(reasons) if not isinstance(reason, TooMany)), reasons[-1])


def _simplest(setting: TaskPolicies, bound: BoundEstimator) -> BoundEstimator:
    """The same ĝ in a form that more routes can take, or that keeps more digits."""
    if (estimator := bound.estimator.simplified(bound.task)) is not bound.estimator:
        bound = replace(bound, estimator=estimator)
    structure = estimator.advantage.structure
    if estimator.structure.opaque:
        return bound
    if structure.at_the_end is not None and bound.penalised.edge_rewards is None:
        return replace(bound, estimator=replace(estimator, advantage=structure.at_the_end))
    adds_to_rewards = structure.source or structure.recursion or bound.penalised.edge_rewards is not None
    if structure.shift_free and adds_to_rewards and estimator.whiten is None:
        return replace(bound, task=setting.levelled)
    return bound


def _can_clip(bound: BoundEstimator) -> bool:
    return bool(bound.estimator.rules) and not bound.policies.on_policy


def _exact(setting: TaskPolicies, bound: BoundEstimator, size: int, wanted: str, twin: bool) -> Moments:
    route: Route | Weighing | Controlled
    try_declarations(bound, size)
    if wanted == "all-groups":
        _check_independent(bound)
        route = AllGroups(Listed(setting, bound), size)
    elif wanted != "listed":
        route = _cheapest(setting, bound, size)
    elif bound.estimator.control is None:
        route = find_route(setting, bound, size, listed=True)
    else:
        route = _with_control(setting, bound, size, listed=True)
    quietest, why_no_twin = None, None
    try:
        quietest = Twin(setting, route, bound.estimator.control) if twin else None
    except NoRoute as reason:
        why_no_twin = str(reason)
    spread = route.spread()
    listed = isinstance(route.responses, Listed) and not isinstance(route, Weighing)
    return Moments(
        spread.mean,
        spread.variance[:, 0],
        spread.signal[:, 0],
        f"{route.name}, listed" if listed else route.name,
        clipped=route.clipped() if _can_clip(bound) else None,
        kept=route.kept,
        rounding=partial(errors_of, route, spread.single[:, 0], is_linear(route)),
        least=None if quietest is None else quietest.least(spread),
        why_no_twin=why_no_twin,
    )


def is_linear(route: Route | Weighing | Controlled) -> bool:
    """Whether the route's weights are linear in the rewards, so that no normaliser magnifies their error."""
    plain = route.plain if isinstance(route, Controlled) else route
    return isinstance(plain, Linear) and plain.responses.estimator.whiten is None
