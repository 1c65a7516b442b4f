"""Code that calls `backward` itself, and may take a model and an optimiser, seen as a plain loss.

Its gradient is the one that reaches `optimizer.step()`, or without an optimiser the one that it leaves
behind. Over several steps it is their mean. No step moves the model.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_TINY = 2.0**-40
"""Parameters enter at this scale, so that no clip on the gradient's norm is ever reached."""
_MOVES = {
    *("__getitem__", "split", "chunk", "tensor_split", "unbind", "index_select", "narrow", "gather"),
    *("cat", "stack", "view", "reshape", "flatten", "unsqueeze", "squeeze", "expand", "repeat", "flip"),
}
"""What rearranges a tensor's entries and keeps their values."""


@dataclass
class Trace:
    """What one call did."""

    pieces: list[int] = field(default_factory=list)
    """The rows in each pass through the model or, without one, in each backward pass."""
    steps: int = 0
    cleared: bool = False


class _Placed(torch.Tensor):
    """Token ids that remember where in the batch each one is, however they are cut up or shuffled."""

    places: torch.Tensor

    @classmethod
    def of(cls, ids: torch.Tensor, places: torch.Tensor) -> _Placed:
        placed = ids.as_subclass(cls)
        placed.places = places
        return placed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            first = args[0] if args else None
            if getattr(func, "__name__", "") not in _MOVES:
                source = next((each for each in args if isinstance(each, cls)), None)
                if source is None or type(result) is not torch.Tensor:
                    return result
                alike = (result.dtype, result.shape) == (source.dtype, source.shape)
                return cls.of(result, source.places) if alike else result
            if isinstance(first, cls):
                places = func(first.places, *args[1:], **kwargs or {})
            elif isinstance(first, tuple | list) and all(isinstance(each, cls) for each in first):
                places = func([each.places for each in first], *args[1:], **kwargs or {})
            else:
                return result
            return tuple(map(cls.of, result, places)) if isinstance(result, tuple) else cls.of(result, places)


class _Output(dict[str, Any]):
    """What a Hugging Face model returns."""

    @property
    def logits(self) -> Any:
        return self["logits"]

    def __missing__(self, key: Any) -> Any:
        if key == 0:
            return self["logits"]
        raise KeyError(key)


class _Model(torch.nn.Module):
    """Gives each token the logits that the batch holds for its place."""

    device = torch.device("cpu")

    def __init__(self, logits: torch.Tensor, update: Update, weights: torch.nn.Parameter | None) -> None:
        super().__init__()
        self.table, self.update, self.weights = logits, update, weights

    def forward(self, input_ids: Any, *_: Any, logits_to_keep: int = 0, **__: Any) -> Any:
        if not isinstance(input_ids, _Placed):
            raise TypeError(
                "the stand-in model takes `token_ids`, or rows and slices of them, and these were built "
                "afresh. Keep prompt and response in one tensor, or take `logits` instead of a model"
            )
        if self.weights is not None and torch.is_grad_enabled():
            self.update.trace.pieces.append(len(input_ids))
        logits = self.table.flatten(0, 1)[input_ids.places[..., -logits_to_keep:]]
        return _Output(logits=logits) if self.update.wrapped else logits

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.update.trace.cleared = True
        super().zero_grad(set_to_none)


class _Optimiser:
    """Keeps the gradient at each step. torch's own would import its compiler, which takes seconds."""

    def __init__(self, update: Update) -> None:
        self.update, self.taken = update, list[list[torch.Tensor]]()
        self.param_groups = [{"params": list(update.weights.values()), "lr": 1e-6}]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and closure()
        self.update.trace.steps += 1
        self.taken.append(self.update.gradients())
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.update.trace.cleared = True
        for each in self.update.weights.values():
            each.grad = None


class _Losses(TorchFunctionMode):
    """Adds up the losses on which `backward` is called. Code may return only the last, or nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.total: float | None = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.backward, torch.autograd.backward):
            self.total = (self.total or 0.0) + sum(float(x.detach().sum()) for x in tree_leaves(args[0]))
        return func(*args, **(kwargs or {}))


class _WithGradient(torch.autograd.Function):
    """A number that has given gradients in given tensors."""

    @staticmethod
    def forward(ctx: Any, value: float, gradients: list[torch.Tensor], *tensors: torch.Tensor) -> Any:
        ctx.gradients = gradients
        return torch.tensor(value, dtype=torch.float64)

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> Any:
        return None, None, *(outer * each for each in ctx.gradients)


class Update:
    """One call of such code."""

    def __init__(self, inputs: Mapping[str, Any], wrapped: bool, trace: Trace, has_model: bool) -> None:
        """With `wrapped`, a model returns its logits in an object, as Hugging Face's do."""
        self.wrapped, self.trace = wrapped, trace
        self._trained = {name: x for name, x in inputs.items() if torch.is_tensor(x) and x.requires_grad}
        self.weights = {
            name: torch.nn.Parameter(torch.zeros(x.shape, dtype=torch.float64))
            for name, x in self._trained.items()
        }
        self.inputs = dict(inputs)
        for name, x in self._trained.items():
            self.inputs[name] = torch.add(x.detach().double(), self.weights[name], alpha=_TINY).to(x.dtype)
        for name in {"token_ids", "tokens", "labels"} & inputs.keys() if has_model else ():
            self.inputs[name] = _Placed.of(
                inputs[name], torch.arange(inputs[name].numel()).view_as(inputs[name])
            )
        for weights in [] if has_model else list(self.weights.values())[:1]:
            weights.register_hook(lambda g: trace.pieces.append(int(g.reshape(len(g), -1).any(1).sum())))
        if "optimizer" in inputs:
            self.inputs["optimizer"] = _Optimiser(self)

    def model(self, name: str) -> _Model:
        return _Model(self.inputs[name], self, self.weights.get(name))

    def gradients(self) -> list[torch.Tensor]:
        return [torch.zeros_like(x) if x.grad is None else x.grad / _TINY for x in self.weights.values()]

    def loss(self, run: Callable[[], Any], read: Callable[[Any], Any]) -> Any:
        """A loss whose gradient in the inputs is the update's. `read` finds a loss in what `run` returns."""
        with _Losses() as losses:
            returned = run()
            if losses.total is None and (returned is not None or not self.trace.steps):
                loss = read(returned)
                if loss.numel() != 1 or not loss.requires_grad:
                    return loss
                loss.backward()
                self.inputs.pop("optimizer", None)
        taken = self.inputs["optimizer"].taken if "optimizer" in self.inputs else [self.gradients()]
        steps = max(len(taken), 1)
        gradients = [
            sum((step[place] for step in taken), torch.zeros_like(weights)) / steps
            for place, weights in enumerate(self.weights.values())
        ]
        return _WithGradient.apply((losses.total or 0.0) / steps, gradients, *self._trained.values())
