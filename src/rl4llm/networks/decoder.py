"""A causal language model under constrained decoding: its logits at every prefix of every prompt."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rl4llm.networks.runner import Ids, Runner, Weights, cache_of
from rl4llm.networks.tape import Use, Watching

# These layers of a cache only ever replace their tensors, so a shallow copy can branch from them.
_BRANCHING = ("DynamicLayer", "DynamicSlidingWindowLayer")


@dataclass(frozen=True)
class Step:
    """The allowed tokens' logits in one state, with the uses of watched weights that led to them.

    `shared` are the uses in the prompt's pass: the same objects for all of a prompt's states.
    """

    logits: Tensor
    shared: Sequence[Use]
    own: Sequence[Use]


class Decoder(Runner):
    """`chosen` names the parameters that have a gradient."""

    def __init__(
        self, model: Any, prompts: Sequence[Ids], prefixes: Sequence[Ids], allowed: Ids, chosen: Sequence[str]
    ) -> None:
        super().__init__(model)
        self.prompts, self.prefixes, self.chosen = prompts, prefixes, chosen
        self.allowed = torch.tensor(allowed, device=self.device)
        head = getattr(model.get_output_embeddings(), "weight", None)
        self.head = next((name for name, each in self.parameters.items() if each is head), None)
        self.versions = {name: each._version for name, each in self.parameters.items()}
        self.shares_prompt = self._can_share()

    @contextmanager
    def running(self, gradients: bool = False) -> Iterator[None]:
        """With attention in the form whose backward pass can be batched."""
        with super().running(gradients), sdpa_kernel(SDPBackend.MATH):
            yield

    def steps(self, prompt: int, weights: Weights, watched: Weights | None = None) -> Iterator[Step]:
        """One for each state, in order. Call it inside `running`."""
        weights = {**self.frozen(), **weights, **(watched or {})}
        return self._steps(self.prompts[prompt], self.prefixes, weights, watched or {}, self.shares_prompt)

    def _steps(
        self, prompt: Ids, prefixes: Sequence[Ids], weights: Weights, watched: Weights, share: bool
    ) -> Iterator[Step]:
        head = weights.get(self.head, self.parameters[self.head]) if self.head else None

        def forward(ids: Ids, **options: Any) -> tuple[Any, Tensor, list[Use]]:
            options |= {"input_ids": torch.tensor([ids], device=self.device), **self.last_only}
            with Watching(dict(watched), head, self.allowed) as watching:
                output = self.forward(weights, **options)
            return output, output.logits[0, -1].to(self.device)[self.allowed], watching.uses

        if not share:
            for prefix in prefixes:
                _, logits, own = forward(prompt + prefix, use_cache=False)
                yield Step(logits, (), own)
            return
        output, logits, shared = forward(prompt, use_cache=True)
        ((key, cache),) = cache_of(output).items()
        if any(type(layer).__name__ not in _BRANCHING for layer in cache.layers):
            raise NotImplementedError("a cache that is written in place")
        yield Step(logits, shared, ())
        for prefix in prefixes[1:]:
            branch = copy.copy(cache)
            branch.layers = [copy.copy(layer) for layer in cache.layers]
            _, logits, own = forward(prefix, use_cache=True, **{key: branch})
            yield Step(logits, shared, own)

    def _can_share(self) -> bool:
        """Whether going on from the prompt's cache gives the logits of a plain pass over the longest text."""
        prompt, prefix = max(self.prompts, key=len), self.prefixes[-1]
        with self.running():
            plain = self.try_on(prompt + prefix)
            if not prefix:
                return False
            try:
                *_, last = self._steps(prompt, [(), prefix], {}, {}, share=True)
            except Exception:  # Recurrent models and prompt tuning each fail in a way of their own.
                return False
        plain = plain.to(self.device)[self.allowed]
        tolerance = max(1e-4, 8 * torch.finfo(self.dtype).eps) * plain.abs().max()
        return bool((last.logits - plain).abs().max() <= tolerance)
