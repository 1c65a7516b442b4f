"""Signal and variance by token position, and where the variance comes from."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, row_sums
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.estimators.bound import Bound
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.resolver import EstimatorLike
from rl4llm.estimators.resolver import estimator as find_estimator
from rl4llm.exact.engine import find_route, setting_at
from rl4llm.exact.response.base import Setting
from rl4llm.exact.results import NoRoute, resolved


@dataclass(frozen=True, eq=False)
class Positions:
    """Exact figures for the parameters of each position, (prompt, position). They add up over positions.

    One response's term at a position is w·∇ log π(token | state). The law of total variance splits its
    variance by conditioning on the state and the token, so `variance = choice + follow + coupling`.

    Attributes:
        signal: ‖E ĝ‖².
        variance: the trace of ĝ's covariance.
        choice: from which state is reached and which token is chosen there, with w replaced by its mean.
        follow: from all that w still depends on: later tokens, random rewards, the rest of the group, and
            rewards already paid that the state does not record.
        coupling: the covariance between responses of a group. It is 0 if their weights ignore the group,
            and can be negative.
    """

    signal: Array
    variance: Array
    choice: Array
    follow: Array
    coupling: Array


def by_position(
    task: Task, estimator: EstimatorLike, *, group_size: int = 8, at: Policies | Policy | Array | None = None
) -> Positions:
    """An estimator's signal and variance at each token position. Exact, or an error that says why not."""
    return positions_in(setting_at(task, at), find_estimator(estimator), group_size)


def positions_in(setting: Setting, chosen: Estimator, group_size: int) -> Positions:
    """`by_position`, sharing the passes of a setting."""
    task = setting.task
    chosen.check_group(group_size)
    if setting.row_positions is None:
        raise NoRoute("parameters shared across positions belong to no one position: use moments instead")
    if chosen.dynamic:
        raise NoRoute(f"{chosen.name} redraws groups, which ties the choice of a token to what follows it")
    bound, language, current = Bound(chosen, task, setting.policies), task.language, setting.policies.current
    with np.errstate(all="ignore"):
        try:
            route = find_route(setting, bound, group_size, by_position=True)
        except NoRoute as reason:
            raise NoRoute(f"{chosen.name} has no exact figures by position here, since {reason}") from None
        spread, (weights, shares) = route.spread(), route.token_means()
        flows = passes.flows(language, setting.policies.sampler, setting.reach)
        squares = weights**2 * current.score_norms
        if (push := bound.state_gradient) is not None:
            along = push - row_sums(push * current.probs)[..., None]
            squares += 2 * weights * shares * along + shares**2 * row_sums(push**2)[..., None]
        chosen_square = np.add.reduceat(
            row_sums(np.where(flows > 0, flows * squares, 0.0)), language.layer_offsets[:-1], axis=1
        )
        signal = spread.signal
        choice = resolved(chosen_square - signal, chosen_square) / group_size
        follow = resolved(spread.single - chosen_square, spread.single) / group_size
        coupling = spread.variance - choice - follow
        coupling[np.abs(coupling) <= 1e-12 * spread.single] = 0.0
    return Positions(signal, spread.variance, choice, follow, coupling)
