"""The pass for parameters that positions share: what a response's earlier tokens have added to each row.

A response can come back to a row, and then its tokens' scores are no longer orthogonal. So the pass carries,
for each state of one layer, the expected gradient so far in all rows, and keeps only the row that the state
itself reads. It costs moves × rows × tokens operations, and the memory of two layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, PerMove, row_sums
from rl4llm.core.kernels import compiled
from rl4llm.core.language import Language

if TYPE_CHECKING:
    from rl4llm.core.policy import Policy


def earlier_gradients(
    language: Language,
    policy: Policy,
    weights: PerEdge,
    amounts: Sequence[PerMove],
    *,
    vectors: PerEdge | None = None,
    decay: float = 1.0,
    steps: PerMove | None = None,
    tally: PerMove | None = None,
) -> Array:
    """Sums over the ways to reach each state, in that state's own row, (sum, prompt, state, token).

    Each move adds its `amounts` times its token's score, or its state's `vectors`, to the sums, which then
    go on with its `weights`. With one sum e, that is all. `steps` adds a second, u, and a move maps

        (e, u) → (decay·e, u + steps·e).

    `tally` doubles them: each sum v gets a twin v′ that a move maps to v′ + tally·v, so that v′ is v times
    the total of `tally` along the way.

    Args:
        amounts: one for each sum, in the order e, u, e′, u′. They include the move's weight.
    """
    assert policy.rows is not None
    shape = (*policy.probs.shape[:2], language.next_state.shape[2])

    def per_move(values: Array | None) -> Array:
        if values is None:
            return np.zeros((0, 0, 0))
        return np.ascontiguousarray(np.broadcast_to(language.per_move(values), shape), dtype=float)

    # 1 − π as the sum of the other tokens' π keeps its digits.
    others = policy.probs.copy()
    np.put(others, policy.likeliest, 0.0)
    own = 1 - policy.probs
    np.put(own, policy.likeliest, row_sums(others))
    found = np.empty((len(amounts), *policy.probs.shape))
    mixing = np.eye(len(amounts))
    mixing[0, 0] = decay
    _carry(
        language.successors,
        language.layer_offsets.astype(np.intp),
        policy.rows.astype(np.intp),
        per_move(language.with_chances(weights)),
        np.stack([per_move(language.with_chances(each)) for each in amounts]),
        np.ascontiguousarray(-policy.probs if vectors is None else vectors),
        np.ascontiguousarray(own if vectors is None else vectors),
        per_move(steps),
        per_move(tally),
        mixing,
        np.zeros((2, np.diff(language.layer_offsets).max(), len(amounts), policy.params[0].size)),
        found,
    )
    return found


def along_scores(policy: Policy, vectors: PerEdge) -> PerEdge:
    """⟨vector, score of the token⟩ in each state's logits."""
    centred = vectors - vectors.take(policy.likeliest)[..., None]
    return centred - row_sums(policy.probs * centred)[..., None]


@compiled
def _carry(
    successors: Array,
    offsets: Array,
    rows: Array,
    weights: Array,
    amounts: Array,
    elsewhere: Array,
    own: Array,
    steps: Array,
    tally: Array,
    mixing: Array,
    layers: Array,
    found: Array,
) -> None:
    """A move's vector is `own` at its token and `elsewhere` at the others.

    `mixing` is a move's map of the sums. `layers` holds the sums of two layers, each cleared once it is used.
    """
    sums, prompts, states, vocab = found.shape
    moves, size, kinds = weights.shape[2], layers.shape[3], 2 if len(steps) else 1
    for prompt in range(prompts):
        graph = prompt % len(successors)
        for layer in range(len(offsets) - 1):
            now, first, stop = layer % 2, offsets[layer], offsets[layer + 1]
            for state in range(first, stop):
                start, here = rows[state] * vocab, state - first
                for move in range(moves):
                    if successors[graph, state, move] >= states:
                        continue
                    there, token = successors[graph, state, move] - stop, move * vocab // moves
                    if len(steps):
                        mixing[1, 0] = steps[prompt, state, move]
                    for target in range(sums - kinds):
                        for source in range(kinds):
                            mixing[kinds + target, kinds + source] = mixing[target, source]
                            mixing[kinds + target, source] = (
                                mixing[target, source] * tally[prompt, state, move]
                            )
                    for target in range(sums):
                        added, into = 0.0, layers[1 - now, there, target]
                        for source in range(target + 1):
                            added += mixing[target, source] * amounts[source, prompt, state, move]
                            factor = mixing[target, source] * weights[prompt, state, move]
                            if factor != 0:
                                carried = layers[now, here, source]
                                for entry in range(size):
                                    into[entry] += factor * carried[entry]
                        for entry in range(vocab):
                            value = (
                                own[prompt, state, entry]
                                if entry == token
                                else elsewhere[prompt, state, entry]
                            )
                            into[start + entry] += added * value
                for index in range(sums):
                    for entry in range(vocab):
                        found[index, prompt, state, entry] = layers[now, here, index, start + entry]
                    for entry in range(size):
                        layers[now, here, index, entry] = 0.0
