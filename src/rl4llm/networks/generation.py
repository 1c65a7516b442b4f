"""Sampling free responses from a model. Responses that agree so far share one row of the batch.

Each response brings its own random numbers, so it does not depend on what it is batched with.
"""

import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rl4llm.core.arrays import Array
from rl4llm.core.draws import pick
from rl4llm.errors import UsageError
from rl4llm.networks.runner import Ids, Runner, cache_of, wide

CPU_BYTES, MAX_ROWS = 600_000_000, 256
# A token is picked in two steps, of a run of this many and then within it, so few numbers leave the device.
_RUN = 256


class Request(NamedTuple):
    """One response to draw.

    Attributes:
        seed: of its random numbers.
        point: its place in a stratified or lattice group, as in `rl4llm.core.draws`; None if independent.
    """

    prompt: Ids
    seed: Sequence[int]
    point: float | None = None


class _Plain:
    """The next logits of some texts, by a pass over all of each. It suits any causal model."""

    def __init__(self, runner: Runner, prompts: Sequence[Ids]) -> None:
        self.runner, self.texts = runner, list(prompts)
        self.logits = self._all()

    def extend(self, parents: Array, tokens: Array) -> None:
        """Go on with the texts `parents`, each followed by its token."""
        self.texts = [(*self.texts[at], token) for at, token in zip(parents, tokens.tolist(), strict=True)]
        self.logits = self._all()

    def _all(self) -> Tensor:
        runner = self.runner
        found: dict[Ids, Tensor] = {}
        for length in set(map(len, self.texts)):
            alike = [text for text in self.texts if len(text) == length]
            ids = torch.tensor(alike, device=runner.device)
            logits = runner.forward({}, input_ids=ids, use_cache=False, **runner.last_only).logits[:, -1]
            found |= dict(zip(alike, logits, strict=True))
        return torch.stack([found[text] for text in self.texts])


class _Cached:
    """The same from the model's cache of keys and values, with prompts padded on the left."""

    def __init__(self, runner: Runner, prompts: Sequence[Ids]) -> None:
        width = max(map(len, prompts))
        ids = torch.tensor([(-1,) * (width - len(each)) + each for each in prompts], device=runner.device)
        inner = runner.model.get_base_model() if hasattr(runner.model, "get_base_model") else runner.model
        self.runner, self.mask = runner, (ids >= 0).long()
        self.carried: dict[str, Any] = {}
        self.counts_positions = "position_ids" in inspect.signature(inner.forward).parameters
        self.logits = self._read(ids.clamp(min=0))

    def extend(self, parents: Array, tokens: Array) -> None:
        if not np.array_equal(parents, np.arange(len(self.mask))):
            index = torch.tensor(parents, device=self.runner.device)
            for cache in self.carried.values():
                cache.reorder_cache(index)
            self.mask = self.mask[index]
        self.mask = functional.pad(self.mask, (0, 1), value=1)
        self.logits = self._read(torch.tensor(tokens, device=self.runner.device)[:, None])

    def _read(self, ids: Tensor) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": self.mask, **self.runner.last_only}
        if self.counts_positions:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self.runner.forward({}, use_cache=True, **inputs, **self.carried)
        self.carried = cache_of(output)
        return output.logits[:, -1]


class Sampler:
    """Draws from softmax(logits/temperature) until `ended(response)` or `max_tokens`."""

    def __init__(
        self, runner: Runner, temperature: float, max_tokens: int, ended: Callable[[Ids], bool], example: Ids
    ) -> None:
        self.runner, self.temperature, self.max_tokens, self.ended = runner, temperature, max_tokens, ended
        self._token_bytes = self._logit_bytes = 0.0
        self._reader = _Cached if self._cache_agrees(example) else _Plain

    def bytes_for(self, prompt: int) -> float:
        """About the memory that one response takes, after a prompt of this many tokens."""
        return (prompt + self.max_tokens) * self._token_bytes + self._logit_bytes

    def rows_for(self, prompt: int) -> int:
        """How many such responses are drawn at a time."""
        return int(np.clip(self.runner.free_bytes(CPU_BYTES) // self.bytes_for(prompt), 1, MAX_ROWS))

    def step_seconds(self, prompt: Ids, rows: int) -> float:
        """The time of one token for this many responses."""
        with self.runner.running():
            reader = self._reader(self.runner, [prompt])
            start = time.perf_counter()
            reader.extend(np.zeros(rows, dtype=int), np.arange(rows) % reader.logits.shape[1])
            self._picked(reader.logits, np.arange(rows), np.zeros(rows), np.zeros((rows, 2)))
            return time.perf_counter() - start

    def sample(self, requests: Sequence[Request]) -> list[Ids]:
        """Each response's tokens, with the one that ended it."""
        most = self.rows_for(max(len(each.prompt) for each in requests))
        with self.runner.running():
            parts = (requests[start : start + most] for start in range(0, len(requests), most))
            return [response for part in parts for response in self._together(part)]

    def _together(self, requests: Sequence[Request]) -> list[Ids]:
        prompts = list(dict.fromkeys(each.prompt for each in requests))
        reader = self._reader(self.runner, prompts)
        chance = np.array(
            [np.random.default_rng(each.seed).random((self.max_tokens, 3)) for each in requests]
        )
        point = np.array([each.point for each in requests], dtype=float)
        free = np.isnan(point)
        responses: list[Ids] = [()] * len(requests)
        # The responses that go on, and each one's row in the reader.
        live, rows = np.arange(len(requests)), np.array([prompts.index(each.prompt) for each in requests])
        for step in range(self.max_tokens):
            now = chance[live, step]
            given = np.where(free[live], now[:, 0], point[live])
            tokens, point[live] = self._picked(reader.logits, rows, given, now[:, 1:])
            for index, token in zip(live, tokens.tolist(), strict=True):
                responses[index] += (token,)
            going = np.array([not self.ended(responses[index]) for index in live])
            if not going.any() or step + 1 == self.max_tokens:
                break
            pairs, rows = np.unique(np.stack([rows, tokens], 1)[going], axis=0, return_inverse=True)
            live = live[going]
            reader.extend(*pairs.T)
        return responses

    def _picked(self, logits: Tensor, rows: Array, point: Array, fresh: Array) -> tuple[Array, Array]:
        probs = (logits.to(wide(logits.dtype)) / self.temperature).softmax(-1)
        if short := -probs.shape[1] % _RUN:
            probs = functional.pad(probs, (0, short))
        runs = probs.unflatten(1, (-1, _RUN))
        totals = runs.sum(-1).cpu().numpy()
        if not np.isfinite(totals).all():
            raise UsageError("the model's logits are not finite: check its weights, or load it in float32")
        run, point = pick(point, totals[rows], fresh[:, 0])
        within, point = pick(point, runs[rows, run].cpu().numpy(), fresh[:, 1])
        return run * _RUN + within, point

    def _cache_agrees(self, example: Ids) -> bool:
        """Try both readers on prompts of two lengths that branch, and measure what a token takes."""
        prompts, other = [example[-1:], (example[0], *example[-4:])], int(not example[-1])
        parents, tokens = np.array([1, 0, 1]), np.array([other, other, example[-1]])
        with self.runner.running():
            plain = _Plain(self.runner, prompts)
            plain.extend(parents, tokens)
            self._logit_bytes = 16.0 * plain.logits.shape[-1]
            # A pass without a cache holds one layer's activations at a time.
            self._token_bytes = 100.0 * self.runner.model.get_input_embeddings().weight.shape[-1]
            try:
                cached = _Cached(self.runner, prompts)
                cached.extend(parents, tokens)
                (cache,) = cached.carried.values()
                held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
                gap = (cached.logits - plain.logits).abs().max()
            except Exception:  # Recurrent models and prompt tuning each fail in a way of their own.
                return False
        agrees = bool(gap <= max(1e-4, 8 * torch.finfo(self.runner.dtype).eps) * plain.logits.abs().max())
        if agrees:
            self._token_bytes = 1.5 * held / cached.mask.numel()
        return agrees
