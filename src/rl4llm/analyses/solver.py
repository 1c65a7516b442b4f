"""Following an estimator's expected update until it comes to rest.

The update of a state's logits is π·(W − mean W), with W the expected weight of each token. It is at rest
where W is the same for all tokens of every state. The solver works on W itself: the gradient of a policy
that has merely collapsed is also near 0.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, divide, log_softmax, row_sums
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.estimators.bound import Bound
from rl4llm.estimators.edges import IMPOSSIBLE
from rl4llm.estimators.estimator import Estimator
from rl4llm.exact.engine import find_route
from rl4llm.exact.group.linear import Linear
from rl4llm.exact.response.base import Setting

FIRST_STEPS, NEWTON_STEPS, LAST_STEPS = 200, 20, 2000
# Both are fractions of the size of the weights.
TOLERANCE = 1e-12
CONVERGED = 1e-9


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


def restrained(estimator: Estimator) -> bool:
    """Whether some term pushes back ever harder as a token is abandoned, so that a root exists."""
    kl = estimator.kl
    return estimator.entropy_bonus > 0 or (kl is not None and kl.beta > 0 and kl.structure.restrains)


def pull(task: Task, estimator: Estimator, size: int, policy: Policy) -> Pull:
    """The exact expected token weights at a policy. Raises NoRoute where there are none."""
    policies = Policies.fresh(policy, task.reference)
    bound = Bound(estimator, task, policies)
    route = find_route(Setting(task, policies), bound, size)
    weights, shares = route.token_means()
    if bound.state_weights is not None:
        weights = weights + shares * bound.state_weights
    stiffness = np.full(weights.shape, estimator.beta + max(estimator.entropy_bonus, 0) or 1.0)
    log_reach = passes.log_forward(task.language, policy.logprobs)[:, : task.language.n_states, None]
    if (kl := estimator.loss_kl) and kl.structure.exponential:
        log_growth = task.reference.logprobs - policy.logprobs
        if kl.structure.summed:
            log_growth += (
                passes.log_forward(task.language, task.reference.logprobs)[:, : task.language.n_states, None]
                - log_reach
            )
        stiffness += kl.beta * (np.exp(log_growth) - 1).clip(-1 + 1e-12)
    stiffness *= np.where(shares > 0, shares, 1.0)
    possible = log_reach + policy.logprobs > IMPOSSIBLE
    centred = np.where(
        possible, weights - row_sums(np.where(possible, policy.probs * weights, 0.0))[..., None], 0.0
    )
    # Weights that cancel at the root still carry the rounding of their terms.
    largest = np.where(
        possible, np.maximum(np.abs(weights), shares * max(estimator.beta, _reward_size(task))), 0.0
    ).max((1, 2))
    stiffness, visits = np.where(possible, stiffness, 1.0), np.exp(log_reach[..., 0])
    each = Pull(centred, stiffness, policy.logprobs, visits, largest, isinstance(route, Linear))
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


def _levelling_step(now: Pull, estimator: Estimator) -> Array:
    """The move of each logit that would level its state's weights, were the other states to stay."""
    give, weights = np.exp(now.logprobs) / now.stiffness, now.weights + now.later
    step = (weights - divide(row_sums(give * weights), row_sums(give))[..., None]) / now.stiffness
    kl = estimator.loss_kl
    return np.sign(step) * np.log1p(np.abs(step)) if kl and kl.structure.exponential else step


def solve(task: Task, estimator: Estimator, size: int, start: Policy) -> Rest:
    """The root that the update leads to from `start`, or where it was when the solver stopped."""
    with np.errstate(all="ignore"):
        rest = _follow(task, estimator, size, start, FIRST_STEPS)
        for finish in (polish, partial(_follow, steps=LAST_STEPS)):
            if not (rest.converged | rest.boundary).all():
                rest = finish(task, estimator, size, rest.policy)
    return rest


def _follow(task: Task, estimator: Estimator, size: int, policy: Policy, steps: int) -> Rest:
    """Levelling steps, at a rate that shrinks when they reverse.

    An update that depends on the pass rate can have several roots. No likely token's logit then moves by
    more than half a nat at a time, so that the first root on the way is not jumped over.
    """
    rate, previous = np.ones(len(policy.params)), np.zeros(policy.params.shape)
    now, bounded = pull(task, estimator, size, policy), restrained(estimator)
    stuck = ~np.isfinite(now.residual)
    for _ in range(steps):
        done = stuck | (now.residual <= TOLERANCE * now.size) | (rate < 1e-9)
        if not bounded:
            done |= now.movement <= TOLERANCE * now.size
        if done.all():
            break
        step = np.where(done[:, None, None], 0.0, _levelling_step(now, estimator))
        rate = _adapted(rate, step, previous, now, 1.0 if bounded else 1e12)
        if not (bounded and policy.tabular and now.linear):
            room = 0.5 + 0.5 * (-now.logprobs - 20).clip(0)
            rate = np.where(done, rate, np.minimum(rate, 1 / (np.abs(step) / room).max((1, 2))))
        moved = policy.params + rate[:, None, None] * step
        now = pull(task, estimator, size, policy.with_params(moved))
        # A copy whose weights overflow stays where they last were finite.
        overflowed = ~np.isfinite(now.residual) & ~stuck
        stuck |= overflowed
        policy, previous = policy.with_params(np.where(stuck[:, None, None], policy.params, moved)), step
        if overflowed.any():
            now = pull(task, estimator, size, policy)
    return _rest(task, policy, now, (not bounded) & (stuck | (now.movement <= 1e-6 * now.size)))


def polish(task: Task, estimator: Estimator, size: int, start: Policy) -> Rest:
    """Newton's method: for where following the update is slow, and for roots that it moves away from."""
    from scipy.optimize import NoConvergence, newton_krylov

    with np.errstate(all="ignore"):
        first = pull(task, estimator, size, start)
        best, least = start.params.copy(), first.residual

        def steps(params: Array) -> Any:
            now = pull(task, estimator, size, start.with_params(params))
            better = now.residual < least
            best[better], least[better] = params[better], now.residual[better]
            if (least <= TOLERANCE * first.size).all():
                raise NoConvergence
            step = _levelling_step(now, estimator)
            return step - step.mean(-1, keepdims=True)

        # However Newton's method ends, the best point that it has seen for each copy is kept.
        if restrained(estimator):
            with suppress(NoConvergence, ValueError):
                newton_krylov(steps, start.params, maxiter=NEWTON_STEPS, inner_maxiter=60, f_tol=0)
        policy = start.with_params(best)
        return _rest(task, policy, pull(task, estimator, size, policy), False)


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
