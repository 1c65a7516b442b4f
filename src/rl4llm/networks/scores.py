"""Each response's own gradient of its log-probability, from one backward pass over a batch.

Rows of a batch do not mix, so the gradient at a layer's output is already each response's own. A linear
layer's share is Σ_t g_t·a_tᵀ, for inputs a and output gradients g (Goodfellow, arXiv:1510.01799). It goes to
a `Sink` as the pass reaches it, and no gradient of the whole model is ever held.

Positions that follow the same tokens, as in a prompt, have the same activations. Linear layers compute those
once, and skip padding. A model that does not give autograd's result this way gets one pass per response.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.networks.runner import Ids, Runner, Weights, wide
from rl4llm.networks.sketch import Sink, Sketcher

# The bytes of one batch on a CPU, and its tokens, past which it only falls out of the processor's cache.
CPU_BYTES, CPU_TOKENS = 2_000_000_000, 1024
# Below this many entries a weight costs less than picking rows for it.
_SMALL = 50_000
_PRODUCTS = (Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul)
_CASTS, _SUMS = (Tensor.float, Tensor.to), (Tensor.add, Tensor.__add__, Tensor.__radd__)


class Rollout(NamedTuple):
    prompt: Ids
    response: Ids

    @property
    def read(self) -> Ids:
        """The tokens that the model reads to write the response."""
        return self.prompt + self.response[:-1]


@dataclass(frozen=True)
class _Layout:
    """Which positions of a padded batch differ. Positions are counted along the flattened batch.

    Attributes:
        distinct: one position for each distinct run of tokens so far.
        copies: for each position, the index in `distinct` of its like.
        live: the positions that are not padding.
    """

    shape: tuple[int, int]
    distinct: Tensor
    copies: Tensor
    live: Tensor

    @classmethod
    def of(cls, nodes: Array) -> "_Layout":
        """From a number for each position's run of tokens, (response, position), with −1 on padding."""
        flat = np.where(nodes < 0, nodes[0, 0], nodes).ravel()
        _, distinct, copies = np.unique(flat, return_index=True, return_inverse=True)
        indices = map(torch.from_numpy, (distinct, copies, np.flatnonzero(nodes >= 0)))
        return cls((len(nodes), nodes.shape[1]), *indices)


class _Linear(torch.autograd.Function):
    """x·Wᵀ + b for x of shape (position, feature). `found(x, g)` gets what the backward pass finds."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, anchor: Any, weight: Tensor, bias: Any, layout: _Layout, found: Any
    ) -> Tensor:
        ctx.weight, ctx.layout, ctx.found = weight, layout, found
        ctx.save_for_backward(inputs if found else None)
        if weight.numel() < _SMALL:
            return functional.linear(inputs, weight, bias)
        distinct, copies = layout.distinct.to(inputs.device), layout.copies.to(inputs.device)
        return functional.linear(inputs.index_select(0, distinct), weight, bias).index_select(0, copies)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if ctx.found:
            ctx.found(*ctx.saved_tensors, gradients)
        back, live = None, ctx.layout.live.to(gradients.device)
        if ctx.needs_input_grad[0]:
            weight = ctx.weight.to(gradients.dtype)
            if weight.numel() < _SMALL or len(live) == len(gradients):
                back = gradients @ weight
            else:
                back = gradients.new_zeros(len(gradients), weight.shape[1])
                back.index_copy_(0, live, gradients.index_select(0, live) @ weight)
        return back, None, None, None, None, None


class _Tap(torch.autograd.Function):
    """A copy of `value`, whose gradient goes to `found`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor, found: Callable[[Tensor], None]) -> Tensor:
        ctx.found = found
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[None, ...]:  # type: ignore[override]
        ctx.found(gradients)
        return None, None, None


class _Picked(torch.autograd.Function):
    """The tokens' log-probabilities. The backward pass works in place, as logits are large."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> Tensor:
        ctx.logprobs, ctx.tokens = logits.log_softmax(-1), tokens
        return ctx.logprobs.gather(-1, tokens)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        probs = vars(ctx).pop("logprobs").exp_()
        return probs.mul_(-gradients).scatter_add_(-1, ctx.tokens, gradients), None


class _Splitting(TorchFunctionMode):
    """Sends watched weights' gradients to a sink, by response. A use that it does not know is autograd's.

    Differentiating in `anchor` makes the backward pass reach every use that it knows.
    """

    def __init__(self, watched: Weights, sink: Sink, layout: _Layout, routed: bool) -> None:
        super().__init__()
        self.names = {id(weight): name for name, weight in watched.items()}
        self.sink, self.layout, self.routed = sink, layout, routed
        self.anchor = torch.zeros((), requires_grad=True)
        self._kept: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, found = kwargs or {}, None
        if function is functional.linear and not kwargs:
            found = self._linear(*args)
        elif function is torch.addmm and not kwargs:
            found = self._linear(args[1], args[2], args[0], transposed=True)
        elif function is functional.embedding and len(args) == 2 and id(args[1]) in self.names:
            found = self._embedding(*args, **kwargs)
        elif function is functional.layer_norm and len(args) == 2:
            found = self._layer_norm(*args, **kwargs)
        elif function in _PRODUCTS and len(args) == 2 and not kwargs:
            weight, other = args if id(args[0]) in self.names else args[::-1]
            if self._spreads(weight, other):
                found = self._spread(weight, other) * other
        elif args and id(args[0]) in self.names and _keeps_gradient(function, args):
            # As in Gemma's norms, which multiply by 1 + weight.float().
            found = function(*args, **kwargs)
            self.names[id(found)] = self.names[id(args[0])]
            self._kept.append(found)
        return function(*args, **kwargs) if found is None else found

    def _by_position(self, inputs: Tensor) -> bool:
        """Whether its rows are the batch's positions in order. Those routed to an expert are not."""
        lead, (responses, positions) = inputs.shape[:-1], self.layout.shape
        return lead == (responses, positions) or (lead == (responses * positions,) and not self.routed)

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Any = None, transposed: bool = False) -> Any:
        name, bias_name = self.names.get(id(weight)), self.names.get(id(bias))
        derived = any(
            each.requires_grad and id(each) not in self.names for each in (weight, bias) if each is not None
        )
        if derived or not self._by_position(inputs) or not (name or bias_name or weight.numel() >= _SMALL):
            return None
        shape, sink = self.layout.shape, self.sink

        def found(inputs: Tensor, gradients: Tensor) -> None:
            inputs, gradients = inputs.unflatten(0, shape), gradients.unflatten(0, shape)
            if name:
                sink.outer(name, *((inputs, gradients) if transposed else (gradients, inputs)))
            if bias_name:
                sink.whole(bias_name, gradients.sum(1, dtype=wide(gradients.dtype)))

        watched = name or bias_name
        output = _Linear.apply(
            inputs.reshape(-1, inputs.shape[-1]),
            self.anchor if watched else None,
            weight.detach().T if transposed else weight.detach(),
            None if bias is None else bias.detach(),
            self.layout,
            found if watched else None,
        )
        return output.unflatten(0, inputs.shape[:-1])

    def _embedding(self, ids: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
        if ids.ndim != 2 or len(ids) not in (1, self.layout.shape[0]):
            return None
        name, sink, padding = self.names[id(weight)], self.sink, options.get("padding_idx")
        ids = ids.expand(self.layout.shape[0], -1)

        def found(gradients: Tensor) -> None:
            # Autograd gives the padding token's row no gradient, and so no trainer moves it.
            sink.rows(name, ids, gradients if padding is None else gradients * (ids != padding)[..., None])

        return _Tap.apply(functional.embedding(ids, weight.detach(), **options), self.anchor, found)

    def _layer_norm(
        self, inputs: Tensor, shape: Any, weight: Any = None, bias: Any = None, **rest: Any
    ) -> Any:
        if not any(self._spreads(each, inputs) for each in (weight, bias)):
            return None
        weight, bias = (self._spread(x, inputs) if self._spreads(x, inputs) else x for x in (weight, bias))
        output = functional.layer_norm(inputs, shape, **rest)
        output = output if weight is None else output * weight
        return output if bias is None else output + bias

    def _spreads(self, weight: Any, over: Any) -> bool:
        """Whether it is a watched vector that meets the last axis of each response's own activations."""
        if id(weight) not in self.names or not torch.is_tensor(over) or over.shape[-1:] != weight.shape:
            return False
        return self._by_position(over) or (over.ndim == 4 and len(over) == self.layout.shape[0])

    def _spread(self, weight: Tensor, over: Tensor) -> Tensor:
        name, sink, responses = self.names[id(weight)], self.sink, self.layout.shape[0]

        def found(gradients: Tensor) -> None:
            sink.whole(name, gradients.reshape(responses, -1, len(weight)).sum(1, dtype=wide(weight.dtype)))

        return _Tap.apply(weight.detach().expand_as(over), self.anchor, found)


def _keeps_gradient(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether it casts a vector or adds a number to it."""
    shifts = function in _SUMS and isinstance(args[-1], int | float)
    return (shifts or function in _CASTS) and args[0].ndim == 1


class _Unsplit(Exception):
    """A watched weight was used in a way that mixes the batch's responses."""


class Scorer:
    """Finds ∇ log π(response | prompt) in the chosen parameters, where π = softmax(logits/temperature).

    Attributes:
        weights: the chosen parameters, by name.
        batched: whether one pass can serve several responses.
    """

    def __init__(self, runner: Runner, chosen: Sequence[str], temperature: float, example: Ids) -> None:
        self.runner, self.temperature = runner, temperature
        self.weights = {name: runner.parameters[name] for name in chosen}
        self._routed = any("expert" in name for name, _ in runner.model.named_modules())
        self._token_bytes = self._logit_bytes = 0.0
        # A trial need not reach every expert.
        self.batched = not any("expert" in name for name in chosen) and self._agrees_with_autograd(example)

    def sketches(self, rollouts: Sequence[Rollout], sketcher: Sketcher) -> tuple[Array, list[Array]]:
        """Each rollout's sketched gradient, (rollout, width), and its tokens' log-probabilities."""
        distinct = {rollout: index for index, rollout in enumerate(dict.fromkeys(rollouts))}
        values, logprobs = [], []
        for batch in self.batches(list(distinct)):
            sink = sketcher.blank(len(batch))
            logprobs += self.run(batch, sink)
            values.append(sink.values.float().cpu().numpy())
        order = [distinct[each] for each in rollouts]
        found = np.concatenate(values)[order]
        if not np.isfinite(found).all():
            raise UsageError(f"the model's gradients overflow in {self.runner.precision}: load it in float32")
        return found, [logprobs[index] for index in order]

    def batches(self, rollouts: Sequence[Rollout]) -> Iterator[list[Rollout]]:
        """Runs of these that fit in memory together."""
        budget, on_cpu = self.runner.free_bytes(CPU_BYTES), self.runner.device.type == "cpu"
        batch: list[Rollout] = []
        read = written = 0
        for rollout in rollouts:
            read, written = max(read, len(rollout.read)), max(written, len(rollout.response))
            rows = len(batch) + 1
            fits = rows * self.bytes_for(read, written) <= budget and not (
                on_cpu and rows * read > CPU_TOKENS
            )
            if batch and not (fits and self.batched):
                yield batch
                batch, read, written = [], len(rollout.read), len(rollout.response)
            batch.append(rollout)
        yield batch

    def bytes_for(self, read: int, written: int) -> float:
        """About the memory that one row of a batch takes."""
        return read * self._token_bytes + written * self._logit_bytes

    def run(self, batch: Sequence[Rollout], sink: Sink) -> list[Array]:
        """Give one of `batches` to the sink, and return each response's tokens' log-probabilities."""
        with self.runner.running(gradients=True):
            return self._together(batch, sink) if self.batched else self._alone(batch[0], sink)

    def _watched(self) -> dict[str, Tensor]:
        return {name: each.detach().requires_grad_() for name, each in self.weights.items()}

    def _logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        logits = logits.to(wide(logits.dtype))
        self._logit_bytes = 3.0 * logits.shape[-1] * logits.element_size()
        scaled = logits if self.temperature == 1 else logits / self.temperature
        return _Picked.apply(scaled, tokens.to(logits.device)[..., None])[..., 0]

    def _alone(self, rollout: Rollout, sink: Sink) -> list[Array]:
        runner, watched, size = self.runner, self._watched(), len(rollout.response)
        ids, options = (
            torch.tensor([rollout.read], device=runner.device),
            dict.fromkeys(runner.last_only, size),
        )
        output = runner.forward(runner.frozen() | watched, input_ids=ids, use_cache=False, **options)
        logprobs = self._logprobs(output.logits[0, -size:], torch.tensor(rollout.response))
        if logprobs.requires_grad:
            found = torch.autograd.grad(logprobs.sum(), list(watched.values()), allow_unused=True)
            for name, gradient in zip(watched, found, strict=True):
                if gradient is not None:
                    sink.whole(name, gradient[None])
        return [logprobs.detach().cpu().double().numpy()]

    def _together(self, batch: Sequence[Rollout], sink: Sink) -> list[Array]:
        runner, watched = self.runner, self._watched()
        read, written = _padded([each.read for each in batch]), _padded([each.response for each in batch])
        nodes, rows = _nodes(read), np.arange(len(batch))[:, None]
        # The position whose logits give each token of a response.
        places = np.array([[len(each.prompt) - 1] for each in batch]) + np.arange(written.shape[1])
        places = np.where(written >= 0, places, 0)
        head_layout = _Layout.of(np.where(written >= 0, nodes[rows, places], -1))
        splitting = _Splitting(watched, sink, _Layout.of(nodes), self._routed)

        def responses_only(module: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            splitting.layout = head_layout
            return (args[0][rows, places + args[0].shape[1] - read.shape[1]], *args[1:])

        # The model is causal, so padding on the right needs no mask.
        ids = torch.tensor(read.clip(0), device=runner.device)
        with runner.model.get_output_embeddings().register_forward_pre_hook(responses_only), splitting:
            logits = runner.forward(runner.frozen() | watched, input_ids=ids, use_cache=False).logits
        logprobs = self._logprobs(logits, torch.tensor(written.clip(0)))
        del logits
        if logprobs.requires_grad:
            targets, real = [splitting.anchor, *watched.values()], torch.tensor(written >= 0).to(logprobs)
            found = torch.autograd.grad(logprobs, targets, real, allow_unused=True)
            if any(each is not None for each in found[1:]):
                raise _Unsplit
        values = logprobs.detach().cpu().double().numpy()
        return [row[: len(each.response)] for row, each in zip(values, batch, strict=True)]

    def _agrees_with_autograd(self, example: Ids) -> bool:
        """Try a small batch both ways, and measure what a token's activations take."""
        a, b, prompt = example[-1], int(not example[-1]), example[-4:]
        batch = [Rollout(prompt, (a, b, a)), Rollout(prompt, (b,)), Rollout((b, *prompt), (b, a))]
        sketcher = Sketcher(self.weights)
        together, alone = sketcher.blank(len(batch)), [sketcher.blank(1) for _ in batch]
        held = {each.untyped_storage().data_ptr() for each in self.runner.parameters.values()}
        saved: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            if (storage := tensor.untyped_storage()).data_ptr() not in held:
                saved[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        with self.runner.running(gradients=True):
            for rollout, sink in zip(batch, alone, strict=True):
                self._alone(rollout, sink)
            try:
                with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                    self._together(batch, together)
            except Exception:  # Routed experts, DoRA and fused heads each fail in a way of their own.
                return False
        # Twice what is saved leaves room for the pass's own temporaries.
        self._token_bytes = 2 * sum(saved.values()) / (len(batch) * max(len(each.read) for each in batch))
        right = torch.cat([sink.values for sink in alone])
        tolerance = max(1e-3, 16 * torch.finfo(self.runner.dtype).eps)
        return bool(((together.values - right).norm(dim=1) <= tolerance * right.norm(dim=1)).all())


def _padded(rows: Sequence[Ids]) -> Array:
    width = max(map(len, rows))
    return np.array([row + (-1,) * (width - len(row)) for row in rows])


def _nodes(tokens: Array) -> Array:
    """A number for each position that is the same where the tokens so far are, and −1 on padding."""
    nodes, before = np.zeros(tokens.shape, dtype=int), np.zeros(len(tokens), dtype=int)
    for position, column in enumerate(tokens.T):
        before = np.unique(before * (column.max() + 2) + column + 1, return_inverse=True)[1]
        nodes[:, position] = position * len(tokens) + before
    return np.where(tokens < 0, -1, nodes)
