"""Following an estimator's expected update until it comes to rest.

The update of a state's logits is π·(W − mean W), with W the expected weight of each token. It is at rest
where W is the same for all tokens of every state. The solver works on W itself: the gradient of a policy
that has merely collapsed is also near 0.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, divide, log_softmax, row_sums
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.edges import IMPOSSIBLE
from rl4llm.estimators.estimator import Estimator
from rl4llm.exact.engine import any_route, is_linear
from rl4llm.exact.group.weighing import Weighing, seconds_per_group
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.results import NoRoute
from rl4llm.metrics import kl as kl_between
from rl4llm.plumbing.progress import working

FIRST_STEPS, NEWTON_STEPS, LAST_STEPS = 200, 20, 2000
_INNER_STEPS = 60
_NEWTON_PULLS = NEWTON_STEPS * _INNER_STEPS
# Both are fractions of the size of the weights.
TOLERANCE = 1e-12
CONVERGED = 1e-9
# Within this many nats of a known root, the update has come to it.
_ARRIVED = 1e-5
# What users' code is forecast to take for one step.
MAX_STEP_SECONDS = 5


class Pull(NamedTuple):
    """The expected update, per parameter.

    Attributes:
        weights: W, less its mean within the state.
        stiffness: about how fast W falls as the token's logit rises.
        logprobs: of each token, averaged over the states that share the row.
        visits: the chance of using the row.
        size: the largest |W|, per copy of the parameters.
        linear: whether the update is that of a baseline, rather than of a function of the pass rate.
        later: what W will gain once later states have moved.
    """

    weights: Array
    stiffness: Array
    logprobs: Array
    visits: Array
    size: Array
    linear: bool
    later: Array | float = 0.0

    @property
    def residual(self) -> Array:
        return np.ptp(self.weights, axis=-1).max(-1)

    @property
    def movement(self) -> Array:
        """The size of the gradient, which is 0 on the boundary too."""
        return (self.visits * row_sums(np.exp(self.logprobs) * np.abs(self.weights))).sum(-1)


@dataclass(frozen=True, eq=False)
class Rest:
    """Where the solver stopped, with one entry per prompt. On the `boundary`, tokens are being ruled out."""

    policy: Policy
    residual: Array
    converged: Array
    boundary: Array


class Restraint(NamedTuple):
    """What pushes a token back up as the policy abandons it.

    Attributes:
        holds: it pushes ever harder, so that a root exists.
        slope: by how much W rises for each nat that the token has fallen, per unit of its share.
        exponential: the part of that slope which grows as π_ref/π.
    """

    holds: bool
    slope: float
    exponential: float = 0.0


@dataclass(frozen=True, eq=False)
class Problem:
    """An estimator's expected update on a task, and a `root` of it if one is known beforehand."""

    task: Task
    estimator: Estimator
    size: int
    root: Policy | None = None

    @property
    def hidden(self) -> bool:
        """Whether code that the engine cannot see into may hold a restraint."""
        own = self.estimator.advantage.structure
        return bool(self.estimator.structure.opaque) or (bool(own.code) and "logprobs" in own.reads)

    @cached_property
    def restraint(self) -> Restraint:
        if self.hidden:
            return self._measured()
        kl, bonus = self.estimator.kl, max(self.estimator.entropy_bonus, 0)
        holds = bonus > 0 or (kl is not None and kl.beta > 0 and kl.structure.restrains)
        grows = kl is not None and not kl.in_reward and kl.structure.exponential
        return Restraint(holds, self.estimator.beta + bonus or 1.0, self.estimator.beta * grows)

    def _measured(self) -> Restraint:
        """With no reward only the restraint is left. It shows as every state's first token is pushed down."""
        unpaid, start, pushes = replace(self, task=self.task.shifted(scale=0)), self.task.reference, []
        for nats in (0, 1, 6, 12):
            logits = start.logprobs - nats * (np.arange(self.task.language.vocab) == 0)
            weights, shares, _ = unpaid.weights(Policy(logits))
            pushes.append(divide(weights[..., 0] - weights[..., 1:].mean(-1), shares[..., 0])[:, 0].mean())
        near, middle, far = np.diff(pushes) / [1, 5, 6]
        if not (near > 1e-12 and far > 1e-3 * near):
            return Restraint(False, 1.0)
        return (
            Restraint(True, near / np.expm1(1), near / np.expm1(1))
            if far > 10 * middle
            else Restraint(True, near)
        )

    def weights(self, policy: Policy) -> tuple[PerEdge, PerEdge, bool]:
        """W, the tokens' shares of the loss, and whether the advantage is linear. May raise NoRoute."""
        policies = Policies.fresh(policy, self.task.reference)
        bound = BoundEstimator(self.estimator, self.task, policies)
        route = any_route(TaskPolicies(self.task, policies), bound, self.size)
        if (
            isinstance(route, Weighing)
            and route.weighed * seconds_per_group(self.estimator) > MAX_STEP_SECONDS
        ):
            raise NoRoute(
                f"each of its steps would run the code on {route.weighed:,} groups, which takes too long"
            )
        weights, shares = route.token_means()
        if bound.state_weights is not None:
            weights = weights + shares * bound.state_weights
        # Whitening divides by the spread of the rewards, which moves with the pass rate.
        return weights, shares, is_linear(route) and self.estimator.whiten is None


def pull(problem: Problem, policy: Policy) -> Pull:
    """The exact expected token weights at a policy. Raises NoRoute where there are none."""
    task, estimator, kl = problem.task, problem.estimator, problem.estimator.loss_kl
    weights, shares, linear = problem.weights(policy)
    stiffness = np.full(weights.shape, problem.restraint.slope)
    log_reach = passes.log_forward(task.language, policy.logprobs)[:, : task.language.n_states, None]
    if problem.restraint.exponential:
        log_growth = task.reference.logprobs - policy.logprobs
        if kl and kl.structure.summed:
            log_growth += (
                passes.log_forward(task.language, task.reference.logprobs)[:, : task.language.n_states, None]
                - log_reach
            )
        stiffness += problem.restraint.exponential * (np.exp(log_growth) - 1).clip(-1 + 1e-12)
    stiffness *= np.where(shares > 0, shares, 1.0)
    possible = log_reach + policy.logprobs > IMPOSSIBLE
    centred = np.where(
        possible, weights - row_sums(np.where(possible, policy.probs * weights, 0.0))[..., None], 0.0
    )
    # A step so wild that it rules out what the reference allows has not found a root, however level the rest.
    centred[((policy.logprobs <= IMPOSSIBLE) & (task.reference.logprobs > IMPOSSIBLE)).any((1, 2))] = np.nan
    # Weights that cancel at the root still carry the rounding of their terms.
    largest = np.where(
        possible, np.maximum(np.abs(weights), shares * max(estimator.beta, _reward_size(task))), 0.0
    ).max((1, 2))
    # Code that computes in float32 comes to rest within its own rounding.
    largest *= 1 if estimator.structure.precision == "float64" else 1e4
    stiffness, visits = np.where(possible, stiffness, 1.0), np.exp(log_reach[..., 0])
    each = Pull(centred, stiffness, policy.logprobs, visits, largest, linear)
    if not policy.tabular:
        return _pooled(task, policy, each, log_reach + policy.logprobs)
    return _with_later_states(task, policy, each) if kl and kl.structure.summed else each


def _with_later_states(task: Task, policy: Policy, each: Pull) -> Pull:
    """Under a KL of the whole response, later states make way for a token, so it is softer than it looks."""
    language, softness = task.language, 1 / each.stiffness[:, *task.language.endings]
    give = passes.backward(language, policy.probs, softness)
    ahead = passes.on_edges(language, give)
    gained = passes.backward(
        language, policy.probs, 0 * softness, row_sums(policy.probs * each.weights * ahead)
    )
    return each._replace(stiffness=1 / ahead, later=passes.on_edges(language, gained / give))


def _reward_size(task: Task) -> float:
    """The range of the rewards, capped at 1 because a normalised advantage does not grow with it."""
    along = 0.0 if task.edge_rewards is None else np.abs(task.edge_rewards).max()
    return min(float(np.ptp(task.outcomes) + along), 1.0)


def _pooled(task: Task, policy: Policy, each: Pull, log_flows: PerEdge) -> Pull:
    """Averaged over the states and prompts that share a parameter, by how often each uses it."""
    shape, rows = (
        policy.params.shape,
        np.arange(task.language.n_states) if policy.rows is None else policy.rows,
    )
    copies = np.arange(task.n_prompts)[:, None] % shape[0]
    if policy.shares_prompts:
        log_flows = log_flows + np.log(task.prompt_weights)[:, None, None]
    log_totals = np.full(shape, -np.inf)
    np.logaddexp.at(log_totals, (copies, rows), log_flows)
    parts = np.nan_to_num(np.exp(log_flows - log_totals[copies, rows]))
    weights, stiffness = np.zeros(shape), np.zeros(shape)
    np.add.at(weights, (copies, rows), parts * each.weights)
    np.add.at(stiffness, (copies, rows), parts * each.stiffness)
    size = each.size.max(keepdims=True) if policy.shares_prompts else each.size
    logprobs = log_softmax(np.nan_to_num(log_totals))
    return Pull(
        weights,
        np.where(stiffness > 0, stiffness, 1.0),
        logprobs,
        row_sums(np.exp(log_totals)),
        size,
        each.linear,
    )


def _levelling_step(now: Pull, problem: Problem) -> Array:
    """The move of each logit that would level its state's weights, were the other states to stay."""
    give, weights = np.exp(now.logprobs) / now.stiffness, now.weights + now.later
    step = (weights - divide(row_sums(give * weights), row_sums(give))[..., None]) / now.stiffness
    return np.sign(step) * np.log1p(np.abs(step)) if problem.restraint.exponential else step


def solve(problem: Problem, start: Policy) -> Rest:
    """The root that the update leads to from `start`, or where it was when the solver stopped."""
    with np.errstate(all="ignore"):
        rest = _follow(problem, start, FIRST_STEPS)
        for finish in (polish, partial(_follow, steps=LAST_STEPS)):
            if not (rest.converged | rest.boundary).all():
                rest = finish(problem, rest.policy)
    return rest


def _follow(problem: Problem, policy: Policy, steps: int) -> Rest:
    """Levelling steps, at a rate that shrinks when they reverse.

    An update that depends on the pass rate can have several roots. No likely token's logit then moves by
    more than half a nat at a time, so that the first root on the way is not jumped over.
    """
    rate, previous = np.ones(len(policy.params)), np.zeros(policy.params.shape)
    now, bounded = pull(problem, policy), problem.restraint.holds
    stuck = ~np.isfinite(now.residual)
    with working(f"following {problem.estimator.name}, at most", steps) as advance:
        for _ in range(steps):
            done = stuck | (now.residual <= TOLERANCE * now.size) | (rate < 1e-9)
            if not bounded:
                done |= now.movement <= TOLERANCE * now.size
            if done.all():
                break
            step = np.where(done[:, None, None], 0.0, _levelling_step(now, problem))
            rate = _adapted(rate, step, previous, now, (4.0 if problem.hidden else 1.0) if bounded else 1e12)
            if not (bounded and policy.tabular and now.linear):
                room = 0.5 + 0.5 * (-now.logprobs - 20).clip(0)
                rate = np.where(done, rate, np.minimum(rate, 1 / (np.abs(step) / room).max((1, 2))))
            moved = policy.params + rate[:, None, None] * step
            if problem.root is not None:
                # A normaliser grows steep beside a root where all rewards tie, so the last stretch is slow.
                there = kl_between(problem.task, policy.with_params(moved), problem.root) < _ARRIVED
                moved[there] = problem.root.params[there]
            now = pull(problem, policy.with_params(moved))
            # A copy whose weights overflow stays where they last were finite.
            overflowed = ~np.isfinite(now.residual) & ~stuck
            stuck |= overflowed
            policy, previous = policy.with_params(np.where(stuck[:, None, None], policy.params, moved)), step
            if overflowed.any():
                now = pull(problem, policy)
            advance()
    return _rest(problem.task, policy, now, (not bounded) & (stuck | (now.movement <= 1e-6 * now.size)))


def polish(problem: Problem, start: Policy) -> Rest:
    """Newton's method: for where following the update is slow, and for roots that it moves away from."""
    from scipy.optimize import NoConvergence, newton_krylov

    with np.errstate(all="ignore"):
        first = pull(problem, start)
        best, least = start.params.copy(), first.residual

        def steps(params: Array) -> Any:
            now = pull(problem, start.with_params(params))
            advance()
            better = now.residual < least
            best[better], least[better] = params[better], now.residual[better]
            if (least <= TOLERANCE * first.size).all():
                raise NoConvergence
            step = _levelling_step(now, problem)
            return step - step.mean(-1, keepdims=True)

        # However Newton's method ends, the best point that it has seen for each copy is kept.
        if problem.restraint.holds:
            with (
                suppress(NoConvergence, ValueError),
                working("Newton's method, at most", _NEWTON_PULLS) as advance,
            ):
                newton_krylov(steps, start.params, maxiter=NEWTON_STEPS, inner_maxiter=_INNER_STEPS, f_tol=0)
        policy = start.with_params(best)
        return _rest(problem.task, policy, pull(problem, policy), False)


def _rest(task: Task, policy: Policy, now: Pull, spent: Array | bool) -> Rest:
    converged = now.residual <= CONVERGED * now.size
    each = (
        np.broadcast_to(values, task.n_prompts) for values in (now.residual, converged, ~converged & spent)
    )
    return Rest(policy, *each)


def _adapted(rate: Array, step: Array, previous: Array, now: Pull, most: float) -> Array:
    """Halve the rate of a step that mostly undoes the last; otherwise let it grow."""
    # Tokens on their way out take long steps in one direction, which would hide a wobble in the others.
    reversed_ = np.zeros(len(rate), dtype=bool)
    for weight in (np.exp(now.logprobs) * now.visits[..., None], 1.0):
        reversed_ |= (weight * step * previous).sum((1, 2)) < -0.3 * (weight * previous**2).sum((1, 2))
    return np.where(reversed_, rate / 2, np.minimum(rate * 1.2, most))
