"""From weights on listed or sampled tokens to gradients, and to their inner products."""

from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array, row_sums
from rl4llm.core.rollouts import Rollouts
from rl4llm.estimators.bound import BoundEstimator


@dataclass(frozen=True, eq=False)
class Weights:
    """What a response adds to ĝ at each position. Arrays have the shape of the rollouts' mask.

    Attributes:
        tokens: on the token's score.
        states: on its state's own gradient, `BoundEstimator.state_gradient`.
        logits: any further gradient in the state's logits, with a last axis for the vocabulary.
    """

    tokens: Array
    states: Array | float = 0.0
    logits: Array | None = None

    def times(self, factor: Array) -> "Weights":
        logits = None if self.logits is None else factor[..., None] * self.logits
        return Weights(factor * self.tokens, factor * self.states, logits)


def token_gradients(bound: BoundEstimator, rollouts: Rollouts, weights: Weights) -> Array:
    """Each token's term of ĝ in its state's logits, (..., position, token); 0 on padding."""
    vocab = bound.task.language.vocab
    states, tokens = np.divmod(rollouts.edges, vocab)
    scores = -bound.policies.current.probs.reshape(-1, vocab).take(states, axis=0)
    # 1 − π as the sum of the other tokens' π keeps its digits.
    np.put_along_axis(scores, tokens[..., None], 0.0, -1)
    np.put_along_axis(scores, tokens[..., None], -(scores @ np.ones((vocab, 1))), -1)
    scores *= weights.tokens[..., None]
    if bound.state_gradient is not None:
        scores += np.expand_dims(weights.states, -1) * bound.state_gradient.reshape(-1, vocab).take(
            states, axis=0
        )
    if weights.logits is not None:
        scores += weights.logits
    scores[~rollouts.mask] = 0.0
    return scores


def summed_logits(rollouts: Rollouts, logits: Array) -> Array:
    """Gradients in the logits at each position, summed by state."""
    columns = [row_sums(rollouts.scatter(column)) for column in np.moveaxis(logits, -1, 0)]
    return np.stack(columns, axis=-1)


def summed_gradient(bound: BoundEstimator, rollouts: Rollouts, weights: Weights) -> Array:
    """The sum of `token_gradients` for each prompt, in the policy's parameters."""
    current = bound.policies.current
    gradient = current.score(rollouts.scatter(weights.tokens))
    if bound.state_gradient is not None:
        gradient += rollouts.scatter(np.asarray(weights.states)).sum(-1, keepdims=True) * bound.state_gradient
    if weights.logits is not None:
        gradient += summed_logits(rollouts, weights.logits)
    return current.pullback(gradient)


def response_inner(bound: BoundEstimator, rollouts: Rollouts, left: Weights, right: Weights) -> Array:
    """⟨u, u′⟩ of each response, as terms by position that add up to it."""
    first = token_gradients(bound, rollouts, left)
    second = first if right is left else token_gradients(bound, rollouts, right)
    return bound.policies.current.inner_along(rollouts.prompts, _states(bound, rollouts), first, second)


def group_squares(bound: BoundEstimator, rollouts: Rollouts, weights: Weights) -> Array:
    """‖Σ u‖² over each group, for rollouts of shape (prompt, group, 1, member)."""
    arrays = _states(bound, rollouts), rollouts.mask, token_gradients(bound, rollouts, weights)
    return bound.policies.current.group_squares(*(each[:, :, 0] for each in arrays))


def _states(bound: BoundEstimator, rollouts: Rollouts) -> Array:
    """That of each token, and the first on padding."""
    language = bound.task.language
    return rollouts.edges // language.vocab % language.n_states * rollouts.mask
