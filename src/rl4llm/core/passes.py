"""Forward and backward passes over a language's graph: what replaces a sum over responses.

Weights are given per edge or per move, and the passes multiply them by the environment's chances.
Short languages take one NumPy step per position. Long ones use the compiled twins in `kernels`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, PerEnding, PerMove, PerNode, PerState, row_sums
from rl4llm.core.language import Language
from rl4llm.core.policy import Policy

# Below this length, importing Numba costs more than it saves.
COMPILED_FROM = 300


def _kernel(language: Language, name: str) -> Callable[..., None] | None:
    """A pass's compiled twin, already given the language; None on a short one."""
    if language.length < COMPILED_FROM:
        return None
    from rl4llm.core import kernels

    return partial(
        getattr(kernels, name), kernels.tokens_of(language.vocab * language.branches), language.successors
    )


def _fused(language: Language, name: str) -> Callable[..., None] | None:
    """A twin that does the work of several passes at once, which needs one move for each token."""
    return _kernel(language, name) if language.branches == 1 else None


def _links(language: Language, n_prompts: int) -> Array:
    """Each move's successor as an index into flattened (prompt, node) values."""
    return language.successors + language.n_nodes * np.arange(n_prompts)[:, None, None]


def _start(language: Language, terminal: PerEnding, source: PerState | None = None) -> PerNode:
    nodes = np.zeros((len(terminal), language.n_nodes))
    nodes[:, language.n_states :] = terminal
    if source is not None:
        nodes[:, : language.n_states] = source
    return nodes


def on_moves(language: Language, nodes: PerNode) -> PerMove:
    """The value of the node that each move leads to."""
    if len(language.successors) == 1:
        return nodes.take(language.successors[0], axis=1)
    return nodes.take(_links(language, len(nodes)))


def on_edges(language: Language, nodes: PerNode) -> PerEdge:
    """The expected value of the node that each edge leads to."""
    return language.per_edge(on_moves(language, nodes))


def backward(
    language: Language, weights: PerMove, terminal: PerEnding, source: PerState | None = None
) -> PerNode:
    """v(state) = source(state) + Σ_move weights · v(successor), with v = terminal on the endings."""
    nodes, weights = _start(language, terminal, source), language.with_chances(weights)
    if compiled := _kernel(language, "backward"):
        compiled(weights, nodes)
        return nodes
    links = _links(language, len(nodes))
    for layer in reversed(language.layers):
        nodes[:, layer] += row_sums(weights[:, layer] * nodes.take(links[:, layer]))
    return nodes


def forward(language: Language, weights: PerMove, source: PerMove | None = None) -> PerNode:
    """v(node) = Σ over moves into it of weights · v(state) + source.

    Without a source v(0) = 1, so probabilities give the chance of reaching each node. With one, v(0) = 0.
    """
    nodes = np.zeros((len(weights), language.n_nodes))
    nodes[:, 0] = source is None
    weights, source = (
        language.with_chances(weights),
        None if source is None else language.with_chances(source),
    )
    if compiled := _kernel(language, "forward"):
        compiled(weights, source, nodes)
        return nodes
    links = _links(language, len(nodes))
    for layer in language.layers:
        arriving = nodes[:, layer, None] * weights[:, layer]
        if source is not None:
            arriving += source[:, layer]
        np.add.at(nodes.reshape(-1), links[:, layer].ravel(), arriving.ravel())
    return nodes


def _with_log_chances(language: Language, log_weights: PerMove) -> PerMove:
    return log_weights if language.chances is None else language.per_move(log_weights) + language.log_chances


def log_backward(language: Language, log_weights: PerMove, terminal: PerEnding) -> PerNode:
    """`backward` in log space."""
    nodes, log_weights = _start(language, terminal), _with_log_chances(language, log_weights)
    links = _links(language, len(nodes))
    for layer in reversed(language.layers):
        nodes[:, layer] = np.logaddexp.reduce(log_weights[:, layer] + nodes.take(links[:, layer]), axis=-1)
    return nodes


def log_forward(language: Language, log_weights: PerMove) -> PerNode:
    """`forward` in log space: finite where the chance of reaching a node underflows."""
    nodes = np.full((len(log_weights), language.n_nodes), -np.inf)
    nodes[:, 0], log_weights = 0.0, _with_log_chances(language, log_weights)
    links = _links(language, len(nodes))
    for layer in language.layers:
        arriving = nodes[:, layer, None] + log_weights[:, layer]
        np.logaddexp.at(nodes.reshape(-1), links[:, layer].ravel(), arriving.ravel())
    return nodes


def flows(language: Language, policy: Policy, reach: PerNode) -> PerEdge:
    """The chance that a response uses each edge, from the chance that it reaches each node."""
    return reach[:, : language.n_states, None] * policy.probs


def gradient(language: Language, policy: Policy, reach: PerNode, terminal: PerEnding) -> PerEdge:
    """∇ E[terminal] in the logits."""
    # A constant has no gradient. Taking off the usual value keeps the gradient of a near-certain reward.
    usual = terminal[np.arange(len(terminal)), reach[:, language.n_states :].argmax(-1), None]
    if compiled := _fused(language, "gradient"):
        result = np.empty(policy.probs.shape)
        compiled(policy.probs, reach, terminal - usual, result)
        return result
    ahead = on_edges(language, backward(language, policy.probs, terminal - usual))
    return policy.score(flows(language, policy, reach) * ahead)


def score_energy(language: Language, policy: Policy, reach: PerNode) -> PerEnding:
    """E[‖∇ log π(y)‖² · 1(y has this ending)]."""
    if compiled := _fused(language, "score_energy"):
        endings = np.empty((len(reach), len(language.ending_lengths)))
        compiled(policy.probs, reach, endings)
        return endings
    nodes = forward(language, policy.probs, flows(language, policy, reach) * policy.score_norms)
    return nodes[:, language.n_states :].copy()  # A view would keep the states' values in memory too.


def derivative(language: Language, policy: Policy, reach: PerNode, direction: PerEdge) -> PerEnding:
    """How fast the chance of each ending changes as the logits move along `direction`."""
    if compiled := _fused(language, "derivative"):
        endings = np.empty((len(reach), len(language.ending_lengths)))
        compiled(policy.probs, reach, direction, endings)
        return endings
    centred = direction - row_sums(policy.probs * direction)[..., None]
    return forward(language, policy.probs, flows(language, policy, reach) * centred)[:, language.n_states :]
