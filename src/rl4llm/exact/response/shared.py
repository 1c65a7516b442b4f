"""What shared positions add to the graph route's second moments, at any length.

With u = Σ_t X_t·a_t and u′ = Σ_t Y_t·b_t, for a and b the gradients of single tokens,

    E⟨u, u′⟩ = E Σ_t X_t·Y_t·⟨a_t, b_t⟩ + E Σ_{t < t′} X_t·Y_t′·⟨a_t, b_t′⟩ + (the same with u and u′ swapped)

The first sum is a table's. In the second, X_t is a part that is settled before t′ plus λ^(t′−t) times a part
from t′ on. Given the edge at t′, what came before it and what follows are independent. So a forward pass
carries the earlier gradients, and the backward passes of `paths` give the rest.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, PerEdge, PerEnding, dots, row_sums
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.response.paths import Path, edge_moment
from rl4llm.exact.results import Unfactored

if TYPE_CHECKING:
    from rl4llm.exact.response.graph import Graph, Term

# Of one pass, and the numbers that it holds for one layer.
MAX_OPERATIONS, MAX_CARRIED = 20_000_000_000, 20_000_000

# Forward passes do not depend on the weights of cases, so each is made once for a setting or a route.
_known: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def check_shared(setting: TaskPolicies) -> None:
    """Refuse parameters that positions share in a way that the passes cannot follow."""
    language, current = setting.task.language, setting.policies.current
    if current.about is not None:
        raise Unfactored("a network's scores do not factor over tokens")
    carried = current.params[0].size
    moves = setting.task.n_prompts * language.next_state[0].size
    if moves * carried > MAX_OPERATIONS or np.diff(language.layer_offsets).max() * carried > MAX_CARRIED:
        raise Unfactored("positions share too many states to carry a gradient in all of them")


def across_positions(graph: "Graph", left: "Term", right: "Term", weights: Array | None) -> Array:
    """The terms of E⟨u, u′⟩ between different tokens of a response, (prompt, 1)."""
    task = graph.task
    final = left.final * right.final * (1.0 if weights is None else weights.reshape(task.outcomes.shape))
    if left.plain and right.plain and graph.sampler is graph.current:
        terminal = task.over_outcomes(np.broadcast_to(final, task.outcomes.shape))
        return dots(_energy(graph.setting), terminal)[:, None]
    onward = _in_order(graph, left, right, final)
    return (onward + (onward if left is right else _in_order(graph, right, left, final)))[:, None]


def _energy(setting: TaskPolicies) -> PerEnding:
    """On policy, E[Σ_{t ≠ t′} ⟨s_t, s_t′⟩·1(ending)]."""
    from rl4llm.core.revisits import along_scores, earlier_gradients

    if setting not in _known:
        language, policy = setting.task.language, setting.policies.current
        flows = passes.flows(language, policy, setting.reach)
        (earlier,) = earlier_gradients(language, policy, policy.probs, [flows])
        nodes = passes.forward(language, policy.probs, 2 * policy.probs * along_scores(policy, earlier))
        _known[setting] = nodes[:, language.n_states :].copy()
    return _known[setting]


def _in_order(graph: "Graph", first: "Term", second: "Term", final: Array) -> Array:
    """E[final·Σ_{t < t′} X_t·Y_t′·⟨a_t, b_t′⟩], with X from the first term and Y from the second."""
    if max(len(first.paths), len(second.paths)) > 1:
        raise Unfactored("a weight is a product of sums along the response")
    logs = graph.sampler.logprobs + sum(term.tilt for term in (first, second) if term.tilt is not None)
    weights, known = np.exp(logs), _known.setdefault(graph, {})
    if (first, second) not in known:
        known[first, second] = _overlaps(graph, first, second, logs)
    # The paths from t′ on that multiply each forward sum.
    ahead_x = [[replace(path, local=0.0, past=False)] for path in first.paths] + [[]]
    ahead_y = [[replace(path, past=False) for path in second.paths], []]
    anywhere = np.ones(graph.setting.reach.shape)
    pairs = zip(known[first, second], [x + y for y in ahead_y for x in ahead_x], strict=False)
    total = np.zeros(len(weights))
    for overlap, paths in pairs:
        total += (overlap * edge_moment(graph.task, weights, weights, anywhere, final, paths)).sum((1, 2))
    return total


def _overlaps(graph: "Graph", first: "Term", second: "Term", logs: PerEdge) -> list[PerEdge]:
    """The inner product of b on each edge, times its weight, with each of the forward sums."""
    from rl4llm.core.revisits import along_scores, earlier_gradients

    language, current, push = graph.task.language, graph.current, graph.bound.state_gradient
    weights = np.exp(logs)
    x = first.paths[0] if first.paths else None
    y = next((path for path in second.paths if path.past), None)

    def own(term: "Term") -> PerEdge:
        """An edge's weight where it is the term's own token. Large factors meet their chance in logs."""
        weight = weights if term.log_factor is None else np.exp(logs + term.log_factor)
        return weight if term.factor is None else weight * term.factor

    amounts = [own(first) * each for each in _settled(graph, weights, x, y)]
    sums = earlier_gradients(
        language,
        current,
        weights,
        amounts,
        vectors=push if first.state else None,
        decay=float(x.lam) if x else 1.0,
        steps=x.steps if x else None,
        tally=y.steps if y else None,
    )
    if second.state:
        return [own(second) * row_sums(each * push)[..., None] for each in sums]
    return [own(second) * along_scores(current, each) for each in sums]


def _settled(graph: "Graph", weights: PerEdge, x: Path | None, y: Path | None) -> list[Array]:
    """The means, on reaching each edge, of 1 and of what is settled of X; then each times the past of Y."""
    language = graph.task.language

    def past(paid: Array | None) -> Array:
        source = None if paid is None else language.per_move(weights) * language.per_move(paid)
        return passes.forward(language, weights, source)[:, : language.n_states, None]

    reach = past(None)
    x_past = past(reach * x.steps) if x and x.past else 0.0
    found = [reach, *([x.local * reach + x_past] if x else [])]
    if y is None:
        return found
    y_past = past(reach * y.steps)
    if x is None:
        return [*found, y_past]
    both: Array | float = 0.0
    if x.past:
        x_steps, y_steps = language.per_move(x.steps), language.per_move(y.steps)
        both = past(reach * x_steps * y_steps + x_past * y_steps + y_past * x_steps)
    return [*found, y_past, x.local * y_past + both]
