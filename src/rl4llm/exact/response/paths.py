"""Moments, on each edge, of quantities that add up along a response."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, PerNode, row_sums
from rl4llm.core.task import Task


@dataclass(frozen=True, eq=False)
class Path:
    """X_t = local(edge t) + Σ_k λ^k·steps(edge t + k), plus the steps before t if `past`.

    `final`, per (prompt, ending, outcome), joins the last step.
    """

    steps: PerEdge
    final: Array | float = 0.0
    local: Array | float = 0.0
    lam: float = 1.0
    past: bool = False


def edge_moment(
    task: Task, behind: PerEdge, ahead: PerEdge, reach: PerNode, final: Array, paths: list[Path]
) -> PerEdge:
    """E[final·Π paths·1(edge)] for up to two paths, without the edge's own weight.

    What precedes an edge and what follows it are independent given the edge. So the product expands into
    forward sums under the weights `behind`, of which `reach` is the first, and backward ones under `ahead`.
    """
    language = task.language

    def before(nodes: PerNode) -> Array:
        return nodes[:, : language.n_states, None]

    def after(terminal: Array, lam: float = 1.0, paid: PerEdge | None = None) -> PerEdge:
        source = None if paid is None else lam * row_sums(ahead * paid)
        final = task.over_outcomes(np.broadcast_to(terminal, task.outcomes.shape))
        return passes.on_edges(
            language, passes.backward(language, ahead if lam == 1 else lam * ahead, final, source)
        )

    def earlier(paid: PerEdge) -> Array:
        return before(passes.forward(language, behind, behind * paid))

    start, plain = before(reach), after(final)
    if not paths:
        return start * plain
    later = [after(final * path.final, path.lam, path.steps * plain) for path in paths]
    past = [earlier(start * path.steps) if path.past else 0.0 for path in paths]
    here = [path.steps + path.local for path in paths]
    onward = [now * plain + rest for now, rest in zip(here, later, strict=True)]
    if len(paths) == 1:
        return start * onward[0] + past[0] * plain
    x, y = paths
    crossed = x.steps * y.steps * plain + x.steps * later[1] + y.steps * later[0]
    both_later = after(final * x.final * y.final, x.lam * y.lam, crossed)
    both_onward = here[0] * onward[1] + here[1] * later[0] + both_later
    moment = start * both_onward + past[0] * onward[1] + past[1] * onward[0]
    if x.past and y.past:
        moment += plain * earlier(start * x.steps * y.steps + past[0] * y.steps + past[1] * x.steps)
    return moment
