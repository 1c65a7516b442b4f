"""A small transformer as a policy. It can be stored and read back without torch, which only runs it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType

import numpy as np

from rl4llm.core.arrays import Array, PerEdge
from rl4llm.core.network import CHUNK, NetworkPolicy, rivals
from rl4llm.core.policy import About
from rl4llm.networks import needing_torch

LEARNING_RATE = 0.002


def arithmetic() -> ModuleType:
    return needing_torch("transformer_torch")


@dataclass(frozen=True, eq=False, repr=False)
class Transformer(NetworkPolicy):
    """`params` holds all of its weights, end to end.

    Attributes:
        inputs: the symbols whose embeddings are summed in each state, (prompt, state, symbol).
        seed, fit_kl: as in `About`.
    """

    inputs: Array = field(kw_only=True)
    vocab: int = field(kw_only=True)
    seed: int = field(kw_only=True)
    fit_kl: float | None = field(kw_only=True, default=None)

    learning_rate = LEARNING_RATE

    @property
    def about(self) -> About:
        return About("a small transformer", self.params.size, "float64", self.seed, self.fit_kl)

    def with_params(self, params: Array) -> "Transformer":
        return replace(self, params=np.array(params, dtype=float))

    @cached_property
    def logits(self) -> PerEdge:
        return arithmetic().logits(self.params[0], self.inputs, self.paths, self.vocab)

    def pullback(self, dlogits: PerEdge) -> Array:
        # A batch of samples visits few states, and the others need not run.
        used = np.union1d(self.paths[dlogits.any((0, 2))], 0)
        paths = used.searchsorted(self.paths[used])
        return arithmetic().gradients(self.params[0], self.inputs[:, used], paths, dlogits[:, used])[:, None]

    def push(self, direction: Array) -> PerEdge:
        return arithmetic().slopes(self.params[0], self.inputs, self.paths, self.vocab, direction[:, 0])

    def jacobian(self, prompt: int, states: Array) -> Array:
        top = self.probs[prompt, states].argmax(-1)
        others, unit = rivals(top, self.vocab), np.eye(self.vocab)
        path = self.paths[states.repeat(self.vocab - 1), : self.depths[states].max() + 1]
        dlogits = np.zeros((len(path), 1, path.shape[1], self.vocab))
        ends = self.depths[path[:, -1]]
        dlogits[np.arange(len(path)), 0, ends] = (unit[others] - unit[top, None]).reshape(-1, self.vocab)
        found = np.zeros((len(states), self.vocab, self.params.size))
        found[np.arange(len(states)).repeat(self.vocab - 1), others.ravel()] = self._summed(
            prompt, path[:, None], dlogits
        )
        return found

    def squares(self, prompt: int, states: Array, dlogits: Array) -> Array:
        most = max(CHUNK // (self.params.size + 500 * states[0].size), 1)
        parts = (slice(start, start + most) for start in range(0, len(states), most))
        sums = (self._summed(prompt, states[part], dlogits[part]) for part in parts)
        return np.concatenate([np.vecdot(each, each) for each in sums])

    def _summed(self, prompt: int, states: Array, dlogits: Array) -> Array:
        """Each group's gradient, (group, parameter), for arguments as `squares` takes them."""
        groups, members, length = states.shape
        chain = np.minimum(np.arange(length), np.arange(length)[:, None])
        paths = (chain + length * np.arange(members)[:, None, None]).reshape(-1, length)
        inputs = self.inputs[prompt, states.reshape(groups, -1)]
        return arithmetic().gradients(self.params[0], inputs, paths, dlogits.reshape(groups, -1, self.vocab))
