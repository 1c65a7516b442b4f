"""A policy is one softmax per (prompt, state), over parameters that states and prompts may share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from rl4llm.core.adam import LEARNING_RATE
from rl4llm.core.arrays import LOG_ZERO, Array, PerEdge, log_softmax, row_sums


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """logits[x, s] = base[x, s] + params[x, rows[s]].

    Attributes:
        params: (prompt, row, token). A first axis of 1 under a `base` of several prompts is shared by them.
        rows: the row of `params` that each state reads. None gives each state its own: a table.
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
        return replace(self, params=np.array(params, dtype=float))

    @property
    def shares_prompts(self) -> bool:
        return self.base is not None and len(self.params) < len(self.base)

    @property
    def tabular(self) -> bool:
        return self.rows is None and not self.shares_prompts

    @property
    def logits(self) -> PerEdge:
        logits = self.params if self.rows is None else self.params[:, self.rows]
        return logits if self.base is None else self.base + logits

    @cached_property
    def logprobs(self) -> PerEdge:
        return log_softmax(self.logits)

    @cached_property
    def probs(self) -> PerEdge:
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

    def tempered(self, temperature: float = 1.0, top_k: int | None = None) -> "Policy":
        """What a sampler draws from. Top-k keeps the lowest tokens among equals."""
        logits = self.logprobs / temperature
        if top_k is not None:
            dropped = np.argsort(-logits, axis=-1, kind="stable")[..., top_k:]
            np.put_along_axis(logits, dropped, LOG_ZERO, -1)
        return Policy(logits)


@dataclass(frozen=True, eq=False)
class Policies:
    """The four policies a loss can see. A clip compares current with old; a correction, old with sampler."""

    current: Policy
    old: Policy
    sampler: Policy
    reference: Policy

    @classmethod
    def fresh(cls, current: Policy, reference: Policy) -> "Policies":
        """Samples drawn from the current policy itself."""
        return cls(current, current, current, reference)

    @property
    def on_policy(self) -> bool:
        return self.current is self.old is self.sampler
