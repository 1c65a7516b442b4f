"""A Hugging Face model as a policy, and real training steps on a copy of its parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from rl4llm.core.adam import BETA1, BETA2, EPSILON, LEARNING_RATE
from rl4llm.core.arrays import Array, PerEdge, row_sums
from rl4llm.core.network import CHUNK, NetworkPolicy
from rl4llm.core.policy import About, Policy
from rl4llm.errors import UsageError
from rl4llm.networks.decoder import Decoder
from rl4llm.networks.kernel import checked_logits, logits_and_factor
from rl4llm.networks.runner import Weights, wide
from rl4llm.plumbing.progress import working

# Maps a distribution to the gradient of the objective in all prompts' logits.
Objective = Callable[[Policy], PerEdge]


@dataclass(frozen=True, eq=False, repr=False)
class ModelPolicy(NetworkPolicy):
    """Gradients are given in an orthonormal basis of the space that they span, and `params` is its origin.

    Attributes:
        weights: those of the chosen parameters that differ from the model's own.
        rate: Adam's, for stale samples; None to find one.
    """

    decoder: Decoder = field(kw_only=True)
    name: str = field(kw_only=True)
    weights: Weights = field(kw_only=True, default_factory=dict)
    rate: float | None = field(kw_only=True, default=None)

    @property
    def about(self) -> About:
        count = sum(self.decoder.parameters[name].numel() for name in self.decoder.chosen)
        rate = self.rate if self.weights else None
        return About(self.name, count, self.decoder.precision, learning_rate=rate)

    @cached_property
    def logits(self) -> PerEdge:
        decoder, found = self.decoder, []
        with (
            decoder.running(),
            working("the model's logits", len(decoder.prompts) * len(self.paths)) as advance,
        ):
            for prompt in range(len(decoder.prompts)):
                for step in decoder.steps(prompt, self.weights):
                    found.append(checked_logits(step.logits))
                    advance()
        return np.reshape(found, (len(decoder.prompts), len(self.paths), -1))

    @cached_property
    def factor(self) -> Array:
        """All the work on the model. It stands for the Jacobian, (prompt, state, token, direction)."""
        vars(self)["logits"], factor = logits_and_factor(self.decoder, self.weights, vars(self).get("logits"))
        return factor

    def jacobian(self, prompt: int, states: Array) -> Array:
        return self.factor[prompt, states]

    def squares(self, prompt: int, states: Array, dlogits: Array) -> Array:
        vocab, rows = dlogits.shape[-1], self.factor[prompt].reshape(-1, self.params.size)
        groups = np.arange(len(states)).repeat(dlogits[0].size)
        edges = (states[..., None] * vocab + np.arange(vocab)).ravel()
        summed = sparse.csr_array((dlogits.ravel(), (groups, edges)), shape=(len(states), len(rows)))
        most = max(CHUNK // self.params.size, 1)
        sums = (summed[start : start + most] @ rows for start in range(0, len(states), most))
        return np.concatenate([np.vecdot(each, each) for each in sums])

    def pullback(self, dlogits: PerEdge) -> Array:
        return dlogits.reshape(len(dlogits), 1, -1) @ self.factor.reshape(len(dlogits), -1, self.params.size)

    def push(self, direction: Array) -> PerEdge:
        return (self.factor @ direction[..., None])[..., 0]

    def with_params(self, params: Array) -> Policy:
        raise UsageError(
            "a model's task can be compared but not trained: train with --network transformer, "
            "or train the model itself and compare its checkpoints"
        )

    def ascended(self, objective: Objective, updates: int) -> "ModelPolicy":
        """The policy after this many steps of Adam on a copy of the chosen parameters."""
        own = self.decoder.parameters
        if any(own[name]._version != version for name, version in self.decoder.versions.items()):
            raise UsageError("the model has changed since its task was made: call model_task again")
        with torch.inference_mode(False), working("updates of the model", updates) as advance:
            # As in mixed precision, steps add up in at least float32.
            masters = {
                name: self.weights.get(name, own[name]).detach().to(wide(own[name].dtype), copy=True)
                for name in self.decoder.chosen
            }
            adam = torch.optim.Adam(masters.values(), 0.0, (BETA1, BETA2), EPSILON, maximize=True)
            current, rate = self, self.rate
            for _ in range(updates):
                self._backward(masters, objective(current))
                rate = adam.param_groups[0]["lr"] = rate or self._usual_rate(masters)
                adam.step()
                adam.zero_grad()
                current = replace(self, weights=self._cast(masters), rate=rate)
                advance()
        return current

    def _cast(self, masters: Weights) -> Weights:
        return {name: each.detach().to(self.decoder.parameters[name].dtype) for name, each in masters.items()}

    def _backward(self, masters: Weights, dlogits: PerEdge) -> None:
        """Leave the gradient of ⟨dlogits, logits⟩ in the masters' `grad`."""
        leaves = {name: each.requires_grad_() for name, each in self._cast(masters).items()}
        with self.decoder.running(gradients=True):
            for prompt in np.flatnonzero(dlogits.any((1, 2))).tolist():
                for step, pull in zip(self.decoder.steps(prompt, leaves), dlogits[prompt], strict=True):
                    if pull.any() and step.logits.requires_grad:
                        step.logits.backward(step.logits.new_tensor(pull), retain_graph=True)
        for name, leaf in leaves.items():
            masters[name].grad = None if leaf.grad is None else leaf.grad.to(masters[name].dtype)

    def _usual_rate(self, masters: Weights) -> float:
        """The rate, to one digit, at which Adam's first step moves the logits as far as it moves a table's.

        No one rate suits both a few adapter weights and billions. The distance is the root mean square, over
        states and by the tokens' chances, of the change in log-probability.
        """
        rate = 1e-6
        for _ in range(6):
            moved = {
                name: each if each.grad is None else each + rate * each.grad / (each.grad.abs() + EPSILON)
                for name, each in masters.items()
            }
            change = replace(self, weights=self._cast(moved)).logprobs - self.logprobs
            distance = np.sqrt(row_sums(self.probs * change**2).mean())
            factor = min(LEARNING_RATE / distance, 100.0) if distance else 100.0
            rate = min(rate * factor, LEARNING_RATE)
            if 1 / 4 < factor < 4 or rate == LEARNING_RATE:
                break
        return float(f"{rate:.1g}")
