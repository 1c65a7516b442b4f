"""Moments, on each edge, of quantities that add up along a response."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, PerMove, PerNode, row_sums
from rl4llm.core.task import Task


@dataclass(frozen=True, eq=False)
class Path:
    """X_t = local + Σ_k λ^k·steps(move t + k), plus the steps before t if `past`.

    `final`, per (prompt, ending, outcome), joins the last step. λ may be given for each state, (state, 1),
    and is then applied on entering it.
    """

    steps: PerMove
    final: Array | float = 0.0
    local: Array | float = 0.0
    lam: Array | float = 1.0
    past: bool = False


@dataclass(frozen=True, eq=False)
class Ahead:
    """Expectations of what follows each move, where later tokens are drawn with these weights."""

    task: Task
    weights: PerEdge

    def after(self, final: Array | float, lam: Array | float = 1.0, paid: Array | None = None) -> PerMove:
        """E[λ^n·final + Σ_{k≥1} λ^k·paid(the k-th move after this one)], with n moves to go."""
        task, language = self.task, self.task.language
        weights = self.weights if np.all(lam == 1) else lam * self.weights
        source = None if paid is None else row_sums(language.with_chances(weights) * paid)
        terminal = task.over_outcomes(np.broadcast_to(final, task.outcomes.shape))
        return passes.on_moves(language, passes.backward(language, weights, terminal, source))

    def later(self, final: Array, plain: PerMove, path: Path) -> PerMove:
        """E[final·(the path's steps after the move)], where `plain` is E[final]."""
        return self.after(final * path.final, path.lam, path.steps * plain)


@dataclass(frozen=True, eq=False)
class Behind:
    """Sums over the ways to each state, under these weights, of which `reach` is the plain one."""

    task: Task
    weights: PerMove
    reach: PerNode

    @cached_property
    def start(self) -> Array:
        return self.reach[:, : self.task.language.n_states, None]

    def _earlier(self, paid: Array) -> Array:
        language = self.task.language
        nodes = passes.forward(language, self.weights, language.per_move(self.weights) * paid)
        return nodes[:, : language.n_states, None]

    def past(self, path: Path) -> Array | float:
        return self._earlier(self.start * path.steps) if path.past else 0.0

    def both(self, x: Path, y: Path, past_x: Array | float, past_y: Array | float) -> Array | float:
        """Of the product of two paths' pasts."""
        if not (x.past and y.past):
            return 0.0
        return self._earlier(self.start * x.steps * y.steps + past_x * y.steps + past_y * x.steps)


def edge_moment(
    task: Task, before: PerMove, after: PerEdge, reach: PerNode, final: Array, paths: Sequence[Path]
) -> PerEdge:
    """E[final·Π paths·1(edge)] for up to two paths, without the edge's own weight.

    What precedes a move and what follows it are independent given the move. So the product expands into
    forward sums under the weights `before`, of which `reach` is the first, and backward ones under `after`.
    """
    behind, ahead = Behind(task, before, reach), Ahead(task, after)
    per_edge, start, plain = task.language.per_edge, behind.start, ahead.after(final)
    if not paths:
        return start * per_edge(plain)
    later = [ahead.later(final, plain, path) for path in paths]
    past = [behind.past(path) for path in paths]
    here = [path.steps + path.local for path in paths]
    onward = [now * plain + rest for now, rest in zip(here, later, strict=True)]
    if len(paths) == 1:
        return per_edge(start * onward[0] + past[0] * plain)
    x, y = paths
    crossed = x.steps * y.steps * plain + x.steps * later[1] + y.steps * later[0]
    both_later = ahead.after(final * x.final * y.final, x.lam * y.lam, crossed)
    both_onward = here[0] * onward[1] + here[1] * later[0] + both_later
    moment = start * both_onward + past[0] * onward[1] + past[1] * onward[0]
    return per_edge(moment + plain * behind.both(x, y, *past))


def reply_changes(ahead: Ahead, final: Array, path: Path) -> tuple[PerMove, PerMove]:
    """(f, h), such that a reply changes the forecast of final·X by (X so far)·f + (the decay so far)·h."""
    language, plain = ahead.task.language, ahead.after(final)
    onward = path.steps * plain + ahead.later(final, plain, path)
    f, h = (each - language.per_move(language.per_edge(each)) for each in (plain, onward))
    return f, h


def reply_covariance(
    behind: Behind, ahead: Ahead, paths: tuple[Path, Path], changes: tuple[tuple[PerMove, PerMove], ...]
) -> PerEdge:
    """As `edge_moment`, of the products of two forecasts' changes, summed over the replies from the edge on.

    That sum is a·XY + b_x·d_x·Y + b_y·d_y·X + c·d_x·d_y in the paths so far and their decays d. A move adds
    d·steps to each path, which gives a backward recursion for each coefficient.
    """
    (x, y), ((f_x, h_x), (f_y, h_y)) = paths, changes
    a_next = ahead.after(0.0, 1.0, f_x * f_y)
    b_x, b_y = h_x * f_y + x.steps * a_next, h_y * f_x + y.steps * a_next
    b_x_next, b_y_next = ahead.after(0.0, x.lam, b_x), ahead.after(0.0, y.lam, b_y)
    c = h_x * h_y + x.steps * y.steps * a_next + y.steps * b_x_next + x.steps * b_y_next
    past_x, past_y = behind.past(x), behind.past(y)
    mean_x, mean_y = behind.start * x.local + past_x, behind.start * y.local + past_y
    product = mean_x * y.local + past_y * x.local + behind.both(x, y, past_x, past_y)
    return ahead.task.language.per_edge(
        product * (f_x * f_y + a_next)
        + mean_y * (b_x + b_x_next)
        + mean_x * (b_y + b_y_next)
        + behind.start * (c + ahead.after(0.0, x.lam * y.lam, c))
    )
