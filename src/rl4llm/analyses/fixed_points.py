"""`fixed_point`: where an estimator's expected update comes to rest, and how far that is from π*."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from rl4llm import metrics
from rl4llm.analyses.fixed_points_report import fixed_points_document
from rl4llm.analyses.solver import Problem, Rest, polish, pull, solve
from rl4llm.analyses.verdicts import batches, names
from rl4llm.core.arrays import Array
from rl4llm.core.optimum import SMALLEST_BETA, optimal_policy
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.estimators import resolver
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.resolver import PIECES, EstimatorLike
from rl4llm.exact.group.weighing import try_declarations
from rl4llm.exact.results import NoRoute
from rl4llm.options import takes_options
from rl4llm.report.document import Document
from rl4llm.report.result import Result
from rl4llm.tasks.catalogue import make_task

_LOG_BETAS = (np.log(SMALLEST_BETA) + 1e-9, np.log(1e9))
# Two roots further apart than this, in nats, are different.
_APART = 1e-7


@dataclass(frozen=True)
class FixedPoint:
    """Where one estimator's expected update stops, on one prompt or as the mean over "all".

    π* is the policy that maximises E[r] − β·KL(π‖π_ref). On the boundary, or if the solver fails, the figures
    are those of where it stopped. They are None if the update could not be followed.

    Attributes:
        estimator: its name.
        prompt: a number from 0, or "all".
        group_size: G.
        kl: the kind of its KL term, or None.
        beta: that term's weight, and π*'s.
        reward: E[r] at rest.
        kl_to_ref: KL(π‖π_ref), in nats.
        kl_to_optimal: KL(π‖π*), in nats. None at β = 0.
        residual: the largest spread of expected token weights within a state. It is not weighted by
            probability, since a policy that has merely collapsed also has a tiny gradient.
        converged: the residual is below 1e-9 of the weights' size, or 1e-5 for code in float32.
        boundary: nothing holds the policy back (β = 0, k1-loss, k3-reward), so it rules tokens out and has no
            finite limit.
        nearest_beta: the β whose π* is nearest.
        kl_to_nearest: the KL to that π*. If it is 0, the estimator only rescales β.
        other_roots: other resting points that were found, each with its `reward` and KLs.
        note: any caveat, in words.
        groups_per_batch: the batch that the figures hold for, if they depend on it: a number, or infinity
            ("inf" in JSON) for the limit of a large batch.
    """

    estimator: str
    prompt: int | str
    group_size: int
    kl: str | None
    beta: float
    reward: float | None = None
    kl_to_ref: float | None = None
    kl_to_optimal: float | None = None
    residual: float | None = None
    converged: bool = False
    boundary: bool = False
    nearest_beta: float | None = None
    kl_to_nearest: float | None = None
    other_roots: tuple[Mapping[str, float | None], ...] = ()
    note: str | None = None
    groups_per_batch: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """The row of `--json`."""
        return asdict(self) | ({"groups_per_batch": "inf"} if self.groups_per_batch == math.inf else {})


@dataclass(frozen=True, eq=False, repr=False)
class FixedPoints(Result):
    """What `fixed_point` returns. Its JSON is `{"format": 1, "rows": [...]}`.

    Attributes:
        rows: a `FixedPoint` for each estimator and prompt.
        task: what they were trained on.
        policies: where each estimator stopped, by name. One that could not be followed is absent.
    """

    rows: tuple[FixedPoint, ...]
    task: Task
    policies: Mapping[str, Policy]
    notes: tuple[str, ...] = ()

    stem = "fixed-point"

    def row(self, estimator: str, prompt: int | str = "all") -> FixedPoint:
        """One row.

        Args:
            estimator: its name, as it was given.
            prompt: a number from 0, or "all".
        """
        for row in self.rows:
            if (row.estimator, row.prompt) == (estimator, prompt):
                return row
        raise UsageError(f"there is no fixed point of {estimator!r} on prompt {prompt!r} here")

    def document(self) -> Document:
        return fixed_points_document(self)

    def to_dict(self) -> dict[str, Any]:
        return {"rows": [row.to_dict() for row in self.rows]}

    def frontier(self, betas: Iterable[float] | None = None) -> tuple[Array, Array]:
        """π*'s KL to the reference and its reward, as means over prompts, each of shape (β,).

        Args:
            betas: the values of β; a wide range unless given.
        """
        task = self.task
        betas = _reward_span(task) * np.geomspace(30, 0.02, 48) if betas is None else betas
        optima = (optimal_policy(task, max(beta, SMALLEST_BETA)) for beta in betas)
        points = np.array(
            [[metrics.kl_to_ref(task, each), metrics.expected_reward(task, each)] for each in optima]
        )
        return points[:, 0] @ task.prompt_weights, points[:, 1] @ task.prompt_weights


@takes_options("fixed-point", make_task, PIECES)
def fixed_point(
    estimators: EstimatorLike | Iterable[EstimatorLike],
    task: str | Task = "default",
    *,
    group_size: int = 8,
    kl: str | None = "own",
    beta: float | None = None,
    settings: Mapping[str, Any] | None = None,
    **pieces: Any,
) -> FixedPoints:
    """Where each estimator's exact expected update from the reference stops, and how far that is from π*.

    Every flag of `rl4llm fixed-point` is a keyword here. The solver moves each state's logits so as to level
    its tokens' expected weights, then finishes with Newton's method: at most 2,200 steps and 1,200
    evaluations. It cannot see a KL term inside users' code, so it measures how hard that code pushes back
    with the reward at 0.

    An update that depends on the pass rate, as GRPO's does, can have several roots. The solver then takes
    small steps so as not to jump over the first. It searches again from a policy that nearly always succeeds,
    from one that nearly always fails, and between the roots, and can still miss some.

    With k1 in the reward every response earns the same at π*, so π* is a root of any advantage of whole
    responses that is 0 on ties. The solver stops on coming within 1e-5 nats of it, and looks for no other;
    where the way has no exact route, it reports π* with a note. Other estimators without an exact route, or
    whose code is forecast to take over 5 seconds a step, get null figures and a note. A network is refused.

    Args:
        estimators: one or several, as `compare` takes them.
        task: a name from `rl4llm list`, "file.py:name", or a `Task`.
        kl: a KL term from `rl4llm list`, or None for none. By default an estimator keeps its own, and one
            without gets k1-reward. A torch loss gets none.
        beta: the weight of the KL term, and of π*'s; 0.5 unless the estimator has its own.
        settings: options for the estimators or functions that have them, as `--set` passes.

    Returns:
        The rows, which print as a table with sentences, and the policies at rest.
    """
    specs = resolver.as_list(estimators)
    if not specs:
        raise UsageError("name at least one estimator, as in: rl4llm fixed-point rloo --kl k3-loss")
    pieces |= {"kl": None if kl == "own" else kl or "none", "beta": beta}
    chosen = resolver.estimators(specs, settings, pieces, with_kl=True)
    for estimator in chosen:
        estimator.check_group(group_size)
    task, rows, policies, notes = make_task(task), [], {}, []
    if task.reference.about:
        raise UsageError(
            "a resting point cannot be solved for in a network: follow the mean update with "
            "`rl4llm train --expected --network transformer`"
        )
    if controlled := [each.name for each in chosen if each.control is not None]:
        notes.append(
            f"A control changes only the noise, so {names(controlled)} would end here without it too."
        )
    followed = [each.for_expected_update() for each in chosen]
    for estimator in followed:
        kind = estimator.kl.kind if estimator.kl else None
        blank = FixedPoint(
            estimator.name, "all", group_size, kind, estimator.beta, groups_per_batch=estimator.batch
        )
        try:
            rest, others, note = _roots(Problem(task, estimator, group_size))
            with np.errstate(all="ignore"):
                at_rest = Policies.fresh(rest.policy, task.reference)
                try_declarations(BoundEstimator(estimator, task, at_rest), group_size)
        except NoRoute as reason:
            note = f"its expected update has no exact route, since {reason}: follow it with `rl4llm train`"
            if estimator.reward_kl:
                note += ", or put the KL term in the loss (--kl k3-loss), where it adds no rewards of its own"
            rows += [replace(blank, prompt=prompt, note=note) for prompt in [*range(task.n_prompts), "all"]]
            continue
        rows += _rows(task, blank, rest, others, note)
        policies[estimator.name] = rest.policy
    return FixedPoints(tuple(rows), task, policies, (*batches(followed), *notes))


def _roots(problem: Problem) -> tuple[Rest, list[Rest], str | None]:
    """The limit from the reference, the limits from other starts, and a caveat."""
    task, known = problem.task, _optimum_as_root(problem)
    problem = replace(problem, root=None if known is None else known.policy)
    try:
        rest = solve(problem, task.reference)
    except NoRoute:
        if known is None:
            raise
        return (
            known,
            [],
            "π* is a root, as all responses earn the same there; the way to it has no exact route",
        )
    # Where each response has a reward of its own, a search for other roots would take minutes.
    if known is not None or not (task.reference.tabular and problem.restraint.holds):
        return rest, [], None
    with np.errstate(all="ignore"):
        if pull(problem, rest.policy).linear:
            return rest, [], None
    # Start again from a policy that nearly always succeeds, and from one that nearly always fails.
    starts = [optimal_policy(task.shifted(scale=sign), _reward_span(task) / 16) for sign in (1, -1)]
    others = [solve(problem, start) for start in starts]
    # Between two roots that attract lies one that repels.
    for other in others[:]:
        if (rest.converged & other.converged & (metrics.kl(task, rest.policy, other.policy) > _APART)).any():
            halfway = Policy((rest.policy.logprobs + other.policy.logprobs) / 2)
            others.append(polish(problem, halfway))
    return rest, others, None


def _reward_span(task: Task) -> float:
    """About how much one token can change the reward."""
    along = 0.0 if task.edge_rewards is None else np.ptp(task.edge_rewards)
    return max(float(np.ptp(task.outcomes)), float(along), 1e-6)


def _optimum_as_root(problem: Problem) -> Rest | None:
    """With k1 in the reward all responses earn β·log Z at π*: an advantage that is 0 on ties rests there."""
    task, estimator, size = problem.task, problem.estimator, problem.size
    kl = estimator.reward_kl
    if kl is None or kl.structure.exponential or task.chances is not None or not task.reference.tabular:
        return None
    if kl.beta < SMALLEST_BETA or estimator.advantage.structure.linear:
        return None
    # A reply's luck outlasts π*, and only the totals tie there, not the rewards still to come.
    simple = estimator.simplified(task)
    of_totals = simple.advantage.structure.classes and not simple.structure.opaque
    if estimator.dynamic or estimator.entropy_bonus or not (of_totals and task.optimum_is_tilted):
        return None
    best = optimal_policy(task, kl.beta)
    earned = metrics.expected_reward(task, best) - kl.beta * metrics.kl_to_ref(task, best)
    tied = replace(
        task, outcomes=np.broadcast_to(earned[:, None, None], task.outcomes.shape), edge_rewards=None
    )
    try:
        with np.errstate(all="ignore"):
            residual = pull(Problem(tied, replace(estimator, kl=None), size), best).residual
    except NoRoute:
        return None
    return (
        Rest(best, residual, residual < 1e-9, np.zeros(len(earned), dtype=bool))
        if (residual < 1e-9).all()
        else None
    )


def _figures(task: Task, policy: Policy, beta: float) -> dict[str, Array]:
    figures = {"reward": metrics.expected_reward(task, policy), "kl_to_ref": metrics.kl_to_ref(task, policy)}
    if beta >= SMALLEST_BETA:
        figures["kl_to_optimal"] = metrics.kl_to_optimal(task, policy, beta)
    return figures


def _rows(
    task: Task, blank: FixedPoint, rest: Rest, others: list[Rest], caveat: str | None
) -> list[FixedPoint]:
    figures = _figures(task, rest.policy, blank.beta)
    roots: list[list[dict[str, float | None]]] = [[] for _ in range(task.n_prompts)]
    for index, other in enumerate(others):
        new = other.converged.copy()
        for known in (rest, *others[:index]):
            new &= ~known.converged | (metrics.kl(task, known.policy, other.policy) > _APART)
        found = _figures(task, other.policy, blank.beta)
        for prompt in map(int, np.flatnonzero(new)):
            roots[prompt].append({name: float(values[prompt]) for name, values in found.items()})
    rows = []
    for prompt, weights in enumerate([*np.eye(task.n_prompts), task.prompt_weights]):
        used, each = weights > 0, prompt < task.n_prompts
        row = replace(
            blank,
            prompt=prompt if each else "all",
            residual=float(rest.residual[used].max()) if np.isfinite(rest.residual[used]).all() else None,
            converged=bool(rest.converged[used].all()),
            boundary=bool(rest.boundary[used].any()),
            other_roots=tuple(roots[prompt]) if each else (),
            **{name: float(weights[used] @ values[used]) for name, values in figures.items()},  # type: ignore[arg-type]
        )
        if row.kl_to_optimal is not None and row.kl_to_optimal < 1e-13:
            row = replace(row, nearest_beta=row.beta, kl_to_nearest=row.kl_to_optimal)
        elif each and task.hidden_prompt:
            pass  # π* is the best on average, so one prompt's reward does not rise as β falls.
        elif row.converged and (nearest := _nearest_beta(task, rest.policy, weights)) is not None:
            distance = float(weights @ metrics.kl_to_optimal(task, rest.policy, max(nearest, SMALLEST_BETA)))
            row = replace(row, nearest_beta=nearest, kl_to_nearest=distance)
        several = any(roots[index] for index in np.flatnonzero(used))
        rows.append(replace(row, note=_note(row, several, caveat, each and task.hidden_prompt)))
    return rows


def _note(row: FixedPoint, several: bool, caveat: str | None, hidden: bool) -> str | None:
    notes = [caveat] if caveat else []
    if row.boundary:
        notes.append(
            "the limit is on the boundary, where tokens are ruled out: the figures are those of "
            "where the solver stopped, and another optimiser would give other KLs"
        )
    elif not row.converged:
        notes.append("the solver did not converge: these are the figures of where it stopped")
    elif row.nearest_beta is None and not hidden:
        notes.append("it earns no more than the reference, so no finite β is nearest")
    if row.kl_to_optimal is None:
        notes.append("π* is not defined at β = 0")
    if several:
        notes.append("there are several roots, and this is the one reached from the reference")
    return "; ".join(notes) or None


def _nearest_beta(task: Task, policy: Policy, weights: Array) -> float | None:
    """The β that minimises KL(policy‖π*): the one whose π* earns the same reward; 0 for the limit."""
    from scipy.optimize import brentq  # SciPy is slow to import.

    best = task.outcomes.max()
    # Measured from the best reward, a shortfall of 1e-30 is still seen.
    task = replace(task, outcomes=task.outcomes - best)
    target = weights @ metrics.expected_reward(task, policy)

    def excess(log_beta: float) -> float:
        return float(weights @ metrics.expected_reward(task, optimal_policy(task, np.exp(log_beta))) - target)

    if excess(_LOG_BETAS[1]) >= 0:
        return None
    if excess(_LOG_BETAS[0]) <= 0:
        return 0.0
    return float(np.exp(brentq(excess, *_LOG_BETAS, xtol=1e-10, maxiter=200)))
