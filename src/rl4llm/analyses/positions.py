"""Signal and variance by token position or by turn, and where the variance comes from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, row_sums
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.resolver import EstimatorLike
from rl4llm.estimators.resolver import estimator as find_estimator
from rl4llm.exact.engine import find_route, setting_at
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.results import NoRoute, resolved, written_out


@dataclass(frozen=True, eq=False)
class Positions:
    """Exact figures for the parameters of each position or turn, (prompt, place). They add up over places.

    One response's term at a position is w·∇ log π(token | state). The law of total variance splits its
    variance, so that `variance = choice + environment + follow + coupling`.

    Attributes:
        signal: ‖E ĝ‖².
        variance: the trace of ĝ's covariance.
        choice: from which state is reached and which token is chosen there, with w replaced by its mean.
        follow: from all else that w depends on: later tokens, random final rewards, the rest of the group,
            and rewards already paid that the state does not record.
        coupling: the covariance between responses of a group. It is 0 if their weights ignore the group,
            and can be negative.
        environment: from the episode's own replies, to this token and later ones. Each changes what w is
            expected to be, and this sums the squared changes.
    """

    signal: Array
    variance: Array
    choice: Array
    follow: Array
    coupling: Array
    environment: Array


def by_position(
    task: Task,
    estimator: EstimatorLike,
    *,
    group_size: int = 8,
    at: Policies | Policy | Array | None = None,
    turns: bool = False,
) -> Positions:
    """An estimator's signal and variance at each token position, or in each of the `turns`.

    It is exact, or raises an error that says why it cannot be.

    Args:
        task: the task.
        estimator: anything that `rl4llm.estimator` takes.
        group_size: the responses per prompt.
        at: a policy, its logits of shape (prompt, state, token), or what `stale_policies` gives. The
            reference unless given.
        turns: sum the positions of each turn.

    Returns:
        Arrays of shape (prompt, position), or (prompt, turn).
    """
    setting = setting_at(task, at)
    return _summed(_by_row(setting, find_estimator(estimator), group_size)[0], setting, turns)


def views(setting: TaskPolicies, estimator: Estimator, size: int) -> list[dict[str, Any]]:
    """A row's `positions` and, on a task with turns, its `turns`: for each prompt, and then for all."""
    task, (figures, mean) = setting.task, _by_row(setting, estimator, size)
    overall = setting.policies.current.combine(mean, task.prompt_weights)
    figures = {name: np.vstack([each, task.prompt_weights**2 @ each]) for name, each in figures.items()}
    figures["signal"][-1] = row_sums(overall**2).sum(0)
    found = {"positions": vars(_summed(figures, setting, turns=False))}
    if task.language.turns is None:
        del found["positions"]["environment"]
    elif setting.row_labels(task.language.turns.numbers) is not None:
        found["turns"] = vars(_summed(figures, setting, turns=True))
    return [
        {
            view: {name: each[index].tolist() for name, each in arrays.items()}
            for view, arrays in found.items()
        }
        for index in range(task.n_prompts + 1)
    ]


def _summed(figures: dict[str, Array], setting: TaskPolicies, turns: bool) -> Positions:
    language, places, count = setting.task.language, setting.row_positions, setting.task.language.length
    if turns:
        numbers = 0 * language.positions if language.turns is None else language.turns.numbers
        places, count = setting.row_labels(numbers), setting.task.n_turns
    if places is None:
        raise NoRoute("parameters shared across turns belong to no one turn: use moments instead")
    return Positions(
        **{
            name: np.array([np.bincount(places, row, count) for row in each])
            for name, each in figures.items()
        }
    )


def _by_row(setting: TaskPolicies, chosen: Estimator, size: int) -> tuple[dict[str, Array], Array]:
    """The fields of `Positions` for each row of parameters, and E ĝ."""
    task = setting.task
    chosen.check_group(size)
    if setting.row_positions is None:
        raise NoRoute("parameters shared across positions belong to no one position: use moments instead")
    if chosen.dynamic:
        raise NoRoute(f"{chosen.name} redraws groups, which ties the choice of a token to what follows it")
    bound, language, current = (
        BoundEstimator(chosen, task, setting.policies),
        task.language,
        setting.policies.current,
    )
    with np.errstate(all="ignore"):
        try:
            route = find_route(setting, bound, size, by_position=True)
            spread, (weights, shares) = route.spread(), route.token_means()
        except NoRoute as reason:
            raise NoRoute(f"{chosen.name} has no exact figures by position here, since {reason}") from None
        flows = passes.flows(language, setting.policies.sampler, setting.reach)
        squares = weights**2 * current.score_norms
        if (push := bound.state_gradient) is not None:
            along = push - row_sums(push * current.probs)[..., None]
            squares += 2 * weights * shares * along + shares**2 * row_sums(push**2)[..., None]
        chosen_square = setting.by_row(row_sums(np.where(flows > 0, flows * squares, 0.0)))
        luck = np.zeros(chosen_square.shape)
        if language.chances is not None:
            luck = resolved(route.responses.luck(route.expected_channels()), spread.single)
        parts = {
            "choice": resolved(chosen_square - spread.signal, chosen_square) / size,
            "follow": resolved(spread.single - chosen_square - luck, spread.single) / size,
            "environment": luck / size,
        }
        coupling = spread.variance - sum(parts.values())
        coupling[np.abs(coupling) <= 1e-12 * spread.single] = 0.0
    figures = {"signal": spread.signal, "variance": spread.variance, **parts, "coupling": coupling}
    return figures, written_out(spread.mean)
