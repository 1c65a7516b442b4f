"""A policy is one softmax per (prompt, state), over parameters that states and prompts may share.

The engine forms gradients in the logits. The policy alone knows how long they are in its parameters, so every
inner product is one of its methods.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from rl4llm.core.adam import LEARNING_RATE
from rl4llm.core.arrays import LOG_ZERO, Array, PerEdge, PerMove, log_softmax, row_sums
from rl4llm.core.language import Language


@dataclass(frozen=True)
class About:
    """What a reader needs to know of a network.

    Attributes:
        seed, fit_kl: if it was fitted, from which seed, and to what KL(reference ‖ network) over prompts.
        learning_rate: if a model was moved to make samples stale, Adam's.
    """

    name: str
    parameters: int
    precision: str
    seed: int | None = None
    fit_kl: float | None = None
    learning_rate: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        parts = [f"{self.parameters:,} parameters of {self.name}, in {self.precision}"]
        if self.fit_kl is not None:
            parts.append(f"fitted from seed {self.seed} to a KL of {self.fit_kl:.2g} nats")
        if self.learning_rate is not None:
            parts.append(f"updated at learning rate {self.learning_rate:g}")
        return ", ".join(parts)


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A softmax for each prompt and state, with logits[x, s] = base[x, s] + params[x, rows[s]].

    `Policy(logits)` is a table, in which each state has logits of its own.

    Attributes:
        params: (prompt, row, token). A first axis of 1 under a `base` of several prompts is shared by them.
        rows: the row of `params` that each state reads, (state,). None gives each state its own.
        base: fixed logits, (prompt, state, token).
    """

    params: Array
    rows: Array | None = None
    base: Array | None = None

    # Adam's usual one in these parameters.
    learning_rate: ClassVar[float] = LEARNING_RATE

    @classmethod
    def from_logprobs(cls, logprobs: PerEdge) -> "Policy":
        """The tabular policy whose logits are these normalised log-probabilities, without a copy."""
        policy = cls(logprobs)
        vars(policy)["logprobs"] = logprobs
        return policy

    @classmethod
    def sharing(cls, logits: PerEdge, kinds: Array) -> "Policy":
        """The policy with one softmax for all states of a kind, (state,), and the first one's logits."""
        _, first, rows = np.unique(kinds, return_index=True, return_inverse=True)
        return cls(logits.take(first, axis=1), rows)

    def __repr__(self) -> str:
        return f"Policy(params of shape {self.params.shape})"

    def with_params(self, params: Array) -> "Policy":
        """A policy of the same kind with other parameters.

        Args:
            params: of the shape of this policy's. They are copied.

        Returns:
            The new policy. This one is unchanged.
        """
        return replace(self, params=np.array(params, dtype=float))

    def ascended(self, objective: Callable[["Policy"], PerEdge], updates: int) -> "Policy | None":
        """After Adam's steps along a gradient in the logits. None if `params` itself can take them."""
        return None

    @property
    def about(self) -> About | None:
        """The network that gives the logits; None if they are read from a table."""
        return None

    def shares_positions(self, language: Language) -> bool:
        """Whether two tokens of a response can read the same parameters."""
        if self.rows is None:
            return False
        found = np.zeros(self.params.shape[1], dtype=int)
        found[self.rows] = language.positions
        return bool((found[self.rows] != language.positions).any())

    @property
    def shares_prompts(self) -> bool:
        return self.base is not None and len(self.params) < len(self.base)

    @property
    def tabular(self) -> bool:
        return self.rows is None and not self.shares_prompts

    @property
    def logits(self) -> PerEdge:
        """(prompt, state, token)."""
        logits = self.params if self.rows is None else self.params[:, self.rows]
        return logits if self.base is None else self.base + logits

    @cached_property
    def logprobs(self) -> PerEdge:
        """log π(token | state), (prompt, state, token)."""
        return log_softmax(self.logits)

    @cached_property
    def probs(self) -> PerEdge:
        """π(token | state), (prompt, state, token)."""
        return np.exp(self.logprobs)

    @cached_property
    def entropies(self) -> Array:
        """Of the next token, per (prompt, state)."""
        return -row_sums(self.probs * self.logprobs)

    @cached_property
    def likeliest(self) -> Array:
        """The flat index of each state's likeliest edge (the lowest token among equals)."""
        tokens = self.probs.argmax(-1)
        return np.arange(0, self.probs.size, self.probs.shape[-1]).reshape(tokens.shape) + tokens

    @cached_property
    def score_norms(self) -> PerEdge:
        """‖∇ log π(token | state)‖² in that state's logits, accurate also where π rounds to 1."""
        others = self.probs.copy()
        np.put(others, self.likeliest, 0.0)
        norms = 1 - 2 * self.probs + row_sums(self.probs**2)[..., None]
        np.put(norms, self.likeliest, row_sums(others) ** 2 + row_sums(others**2))
        return norms

    def score(self, weights: PerEdge) -> PerEdge:
        """Σ_token weights · ∇ log π(token | state), in the logits."""
        gradient = weights - self.probs * row_sums(weights)[..., None]
        # A softmax's gradient sums to zero, which gives the one entry that 1 − π would round away.
        np.put(gradient, self.likeliest, 0.0)
        np.put(gradient, self.likeliest, -row_sums(gradient))
        return gradient

    def pullback(self, dlogits: PerEdge) -> Array:
        """Each prompt's gradient in the parameters it reads, (prompt, row, token)."""
        if self.rows is None:
            return dlogits
        rows, vocab = self.params.shape[1:]
        cells = (self.rows[:, None] * vocab + np.arange(vocab)).ravel()
        return np.reshape(
            [np.bincount(cells, each.ravel(), rows * vocab) for each in dlogits], (-1, rows, vocab)
        )

    def push(self, direction: Array) -> PerEdge:
        """How fast each prompt's logits move along its own direction, given as `pullback` gives it."""
        return direction if self.rows is None else direction.take(self.rows, axis=1)

    def combine(self, gradients: Array, prompt_weights: Array) -> Array:
        """The weighted sum of the prompts' gradients, in the shape of `params`."""
        weighted = gradients * prompt_weights[:, None, None]
        return weighted.sum(-3, keepdims=True) if self.shares_prompts else weighted

    def inner_along(self, prompts: Array, states: Array, left: Array, right: Array) -> Array:
        """The inner product, in the parameters, of two gradients of each response.

        Args:
            prompts: each response's, of any shape.
            states: in which each token was written, (..., position); any state on padding.
            left: each token's gradient in its state's logits, (..., position, token); 0 on padding.
            right: the same for the other gradient.

        Returns:
            Terms that add up to it, (..., position).
        """
        if self.rows is not None:
            rows = self.rows[states]
            right = (rows[..., None] == rows[..., None, :]) @ right
        return np.vecdot(left, right)

    def group_squares(self, states: Array, mask: Array, dlogits: Array) -> Array:
        """The squared length, in the parameters, of the sum of each group's gradients.

        Args:
            states: in which each token was written, (prompt, group, member, position); any on padding.
            mask: True on tokens, of the same shape.
            dlogits: each token's gradient in its state's logits, with a last axis for the vocabulary.

        Returns:
            (prompt, group).
        """
        # Tokens of one group that read the same row of parameters add up before they are squared.
        shape, rows = states.shape[:2], self.params.shape[1]
        groups = np.arange(shape[0] * shape[1]).reshape(*shape, 1, 1)
        keys = groups * rows + (states if self.rows is None else self.rows[states])
        cells, cell = np.unique(keys[mask], return_inverse=True)
        squared = sum(np.bincount(cell, column) ** 2 for column in dlogits[mask].T)
        return np.bincount(cells // rows, squared, groups.size).reshape(shape)

    def added_squares(
        self, language: Language, amounts: Sequence[PerEdge], tally: PerMove | None = None
    ) -> list[PerEdge]:
        """What each edge adds to its response's ‖score‖², which is ‖s_t‖² + 2·Σ_{k < t} ⟨s_k, s_t⟩.

        Args:
            language: the task's.
            amounts: the chance of each edge under this policy. With a `tally`, also E[its total before the
                edge·1(edge)].
            tally: what each move pays, (prompt, state, move).

        Returns:
            For each of `amounts`, the same expectation with what the edge adds as a further factor.
        """
        own = [each * self.score_norms for each in amounts]
        if not self.shares_positions(language):
            return own
        from rl4llm.core.revisits import along_scores, earlier_gradients

        sums = earlier_gradients(language, self, self.probs, amounts, tally=tally)
        return [a + 2 * self.probs * along_scores(self, b) for a, b in zip(own, sums, strict=True)]

    def tempered(self, temperature: float = 1.0, top_k: int | None = None) -> "Policy":
        """What a sampler draws from. Top-k keeps the lowest tokens among equals."""
        logits = self.logprobs / temperature
        if top_k is not None:
            dropped = np.argsort(-logits, axis=-1, kind="stable")[..., top_k:]
            np.put_along_axis(logits, dropped, LOG_ZERO, -1)
        return Policy(logits)


@dataclass(frozen=True, eq=False)
class Policies:
    """The four policies a loss can see. A clip compares current with old; a correction, old with sampler.

    Attributes:
        draw: how the sampler draws the members of a group: see `core.draws`.
    """

    current: Policy
    old: Policy
    sampler: Policy
    reference: Policy
    draw: str = "independent"

    @classmethod
    def fresh(cls, current: Policy, reference: Policy) -> "Policies":
        """Samples drawn from the current policy itself."""
        return cls(current, current, current, reference)

    def map(self, change: Callable[[Policy], Policy]) -> "Policies":
        """With each policy changed. Those that were one object stay one, which marks samples as fresh."""
        four = (self.current, self.old, self.sampler, self.reference)
        changed = {policy: change(policy) for policy in dict.fromkeys(four)}
        current, old, sampler, reference = (changed[policy] for policy in four)
        return Policies(current, old, sampler, reference, self.draw)

    @property
    def on_policy(self) -> bool:
        return self.current is self.old is self.sampler
