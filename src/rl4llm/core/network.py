"""A policy whose logits come from a network, as the engine sees it. `rl4llm.networks` has the networks.

Write J for the Jacobian of the logits in the parameters. A gradient d in the logits is Jᵀd in the
parameters, so every figure follows from inner products dᵀ·J·Jᵀ·d′. Any F with F·Fᵀ = J·Jᵀ can stand for J.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, PerMove
from rl4llm.core.language import Language
from rl4llm.core.policy import About, Policy
from rl4llm.plumbing.progress import working

# The entries of a Jacobian that are asked for at once.
CHUNK = 8_000_000


@dataclass(frozen=True, eq=False, repr=False)
class NetworkPolicy(Policy, ABC):
    """All states of all prompts read one row of parameters, (1, 1, parameter). The language is a tree.

    Attributes:
        paths: the state at each position on the way to each state, (state, position), then that state again.
    """

    paths: Array = field(kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", np.zeros(len(self.paths), dtype=int))

    def __repr__(self) -> str:
        return f"Policy({self.about})"

    @property
    def shares_prompts(self) -> bool:
        return True

    @property
    @abstractmethod
    def about(self) -> About: ...

    @property
    @abstractmethod
    def logits(self) -> PerEdge: ...

    @abstractmethod
    def pullback(self, dlogits: PerEdge) -> Array:
        """Jᵀ·dlogits for each prompt, (prompt, 1, parameter). Each state's entries must sum to 0."""

    @abstractmethod
    def push(self, direction: Array) -> PerEdge:
        """J·direction for each prompt, up to a constant in each state."""

    @abstractmethod
    def jacobian(self, prompt: int, states: Array) -> Array:
        """The gradient of each logit less that of its state's likeliest, (state, token, parameter).

        The softmax ignores what is taken off, and without it a nearly certain token would lose its digits.
        """

    @abstractmethod
    def squares(self, prompt: int, states: Array, dlogits: Array) -> Array:
        """The squared length of each group's gradient.

        Args:
            states: (group, member, position). What follows a response's end may be any state.
            dlogits: each token's gradient in its state's logits, (group, member, position, token).
        """

    def shares_positions(self, language: Language) -> bool:
        return True

    def group_squares(self, states: Array, mask: Array, dlogits: Array) -> Array:
        each = enumerate(zip(states, dlogits, strict=True))
        return np.array([self.squares(prompt, *own) for prompt, own in each])

    @cached_property
    def depths(self) -> Array:
        """Each state's position, from 0."""
        return (self.paths != np.arange(len(self.paths))[:, None]).sum(1)

    @cached_property
    def overlaps(self) -> Array:
        """J·Jᵀ between each state and those on its path, (prompt, state, position, token, earlier token)."""
        prompts, states, vocab = self.probs.shape
        found = np.zeros((prompts, states, self.paths.shape[1], vocab, vocab))
        most = max(CHUNK // (4 * vocab * self.params.size), 1)

        def descend(prompt: int, layer: Array, above: list[tuple[Array, Array]]) -> None:
            """Depth first, a few states at a time, so that only the Jacobians on the way down are kept."""
            for own in (layer[start : start + most] for start in range(0, len(layer), most)):
                jacobian, depth = self.jacobian(prompt, own), len(above)
                for position, (earlier, rows) in enumerate(above):
                    places = earlier.searchsorted(self.paths[own, position])
                    starts = np.flatnonzero(np.diff(places, prepend=-1))
                    for span in map(slice, starts, [*starts[1:], None]):
                        product = jacobian[span].reshape(-1, rows.shape[2]) @ rows[places[span.start]].T
                        found[prompt, own[span], position] = product.reshape(-1, vocab, vocab)
                found[prompt, own, depth] = jacobian @ jacobian.swapaxes(1, 2)
                advance(len(own))
                below = (self.depths == depth + 1) & np.isin(self.paths[:, depth], own)
                descend(prompt, np.flatnonzero(below), [*above, (own, jacobian)])

        with working("inner products of scores", prompts * states) as advance:
            for prompt in range(prompts):
                descend(prompt, np.zeros(1, dtype=int), [])
        return found

    def inner_along(self, prompts: Array, states: Array, left: Array, right: Array) -> Array:
        total = np.zeros(states.shape)
        for later in range(states.shape[-1]):
            for earlier in range(later + 1):
                block = self.overlaps[prompts, states[..., later], earlier]
                pairs = [(left, right)] if earlier == later else [(left, right), (right, left)]
                for one, other in pairs:
                    total[..., later] += np.einsum(
                        "...u,...uv,...v->...", one[..., later, :], block, other[..., earlier, :]
                    )
        return total

    def added_squares(
        self, language: Language, amounts: Sequence[PerEdge], tally: PerMove | None = None
    ) -> list[PerEdge]:
        prompts, states, vocab = self.probs.shape
        # Each token's score in its state's logits, (prompt, state, token, logit).
        scores = np.stack(
            [self.score(np.broadcast_to(row, self.probs.shape)) for row in np.eye(vocab)], axis=2
        )
        places, written = np.nonzero(language.next_state >= 0), np.zeros(states, dtype=int)
        written[language.next_state[places]] = places[2] // language.branches
        added = np.zeros((prompts, states, vocab))
        for position, layer in enumerate(language.layers):
            own, later = scores[:, layer], slice(layer.stop, None)
            added[:, layer] += np.vecdot(own @ self.overlaps[:, layer, position], own)
            if layer.stop < states:
                earlier = scores[:, self.paths[later, position], written[self.paths[later, position + 1]]]
                overlap = self.overlaps[:, later, position] @ earlier[..., None]
                added[:, later] += 2 * (scores[:, later] @ overlap)[..., 0]
        return [each * added for each in amounts]


def paths_of(language: Language) -> Array:
    """`NetworkPolicy.paths` of a tree."""
    places = np.nonzero(language.next_state >= 0)
    # A state that nothing leads to hangs under the last of the layer before.
    parent = (language.layer_offsets[language.positions] - 1).clip(min=0)
    parent[language.next_state[places]] = places[1]
    paths = np.repeat(np.arange(language.n_states)[:, None], language.length, axis=1)
    for position, layer in enumerate(language.layers):
        paths[layer, :position] = paths[parent[layer], :position]
    return paths


def rivals(likeliest: Array, vocab: int) -> Array:
    """The tokens other than each of these, (..., vocab − 1)."""
    others = np.arange(vocab - 1)
    return others + (others >= likeliest[..., None])
