"""What a backward pass leaves of a parameter's gradients, and their inner products.

A *direction* is one scalar that is differentiated. A linear layer's gradient in a direction is Σ_t g_t·a_tᵀ,
for inputs a and output gradients g, so it need not be written out (Goodfellow, arXiv:1510.01799):

    ⟨∇, ∇′⟩ = Σ_{t, t′} ⟨a_t, a′_t′⟩·⟨g_t, g′_t′⟩
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rl4llm.networks.runner import wide

# The entries of a temporary array, and the (direction, position) rows of one side of a product.
CHUNK, ROWS = 8_000_000, 2048


@dataclass(frozen=True)
class Use:
    """One use of a weight in a forward pass. The gradient of `zero` is that of the use's output.

    Attributes:
        kind: "linear" for x·Wᵀ, "transposed" for x·W, "embedding" for W[x], "head" for x·W[allowed]ᵀ.
        inputs: (position, feature), or an embedding's ids, (position,).
    """

    name: str
    kind: str
    inputs: Tensor
    zero: Tensor


class Watching(TorchFunctionMode):
    """Records the uses of some weights, and computes only the allowed rows of the model's head.

    A use that it does not know is left to autograd, which then gives that part of the gradient in full.
    """

    def __init__(self, weights: dict[str, Tensor], head: Tensor | None, allowed: Tensor) -> None:
        super().__init__()
        self.names = {id(weight): name for name, weight in weights.items()}
        self.head, self.allowed = head, allowed
        self.uses: list[Use] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear and len(args) > 1:
            if args[1] is self.head and not kwargs:
                return self._head(*args)
            if id(args[1]) in self.names:
                output = function(args[0], args[1].detach(), *args[2:], **kwargs)
                return self._tapped("linear", args[1], args[0], output)
        elif function is torch.addmm and not kwargs and id(args[2]) in self.names:
            return self._tapped("transposed", args[2], args[1], function(args[0], args[1], args[2].detach()))
        elif function is functional.embedding and len(args) == 2 and id(args[1]) in self.names:
            output = function(args[0], args[1].detach(), **kwargs)
            tapped = self._tapped("embedding", args[1], args[0], output)
            # Autograd gives the padding token's row no gradient, and so no trainer moves it.
            padding = kwargs.get("padding_idx")
            return tapped if padding is None else torch.where((args[0] == padding)[..., None], output, tapped)
        return function(*args, **kwargs)

    def _head(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        allowed, watched = self.allowed.to(weight.device), id(weight) in self.names
        rows = (weight.detach() if watched else weight)[allowed]
        output = functional.linear(inputs, rows, None if bias is None else bias[allowed])
        if watched:
            output = self._tapped("head", weight, inputs, output)
        return output.new_zeros(*output.shape[:-1], len(weight)).index_copy(-1, allowed, output)

    def _tapped(self, kind: str, weight: Tensor, inputs: Tensor, output: Tensor) -> Tensor:
        # A term of its own, and a copy, are safe from whatever the model then does in place.
        zero = torch.zeros_like(output, requires_grad=True)
        flat = inputs.flatten() if kind == "embedding" else inputs.reshape(-1, inputs.shape[-1])
        self.uses.append(Use(self.names[id(weight)], kind, flat.detach().clone(), zero))
        return output + zero


@dataclass(frozen=True)
class Piece:
    """Part of one parameter's gradient in the directions from `start` on.

    Attributes:
        kind: a `Use`'s, or "whole" for gradients that are written out.
        inputs: (position, feature), the same in all directions. None for "whole".
        gradients: (direction, position, output), or (direction, *parameter's shape) for "whole".
    """

    start: int
    kind: str
    inputs: Tensor | None
    gradients: Tensor

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.gradients))


def add_products(half: Tensor, pieces: Sequence[Piece], shape: torch.Size, allowed: Tensor) -> None:
    """Add one parameter's inner products between all directions to half + halfᵀ."""
    pieces = [_at_least_single(piece, half.device) for piece in pieces if piece.gradients.numel()]
    if not pieces:
        return
    kinds = {piece.kind for piece in pieces}
    if kinds in ({"linear"}, {"transposed"}) and _cheaper_apart(pieces, len(half)):
        stacks = list(_stacks(pieces))
        for index, (rows, *left) in enumerate(stacks):
            half[rows, rows] += _products(*left, *left) / 2
            for columns, *right in stacks[:index]:
                half[rows, columns] += _products(*left, *right)
        return
    for block in _written_out(pieces, shape, len(half), allowed.to(half.device)):
        half.add_(block @ block.T, alpha=0.5)


def _at_least_single(piece: Piece, device: torch.device) -> Piece:
    dtype = wide(piece.gradients.dtype)
    inputs = piece.inputs
    if inputs is not None:
        inputs = inputs.to(device, dtype if inputs.is_floating_point() else None)
    return replace(piece, inputs=inputs, gradients=piece.gradients.to(device, dtype))


def _cheaper_apart(pieces: Sequence[Piece], directions: int) -> bool:
    """Whether the formula above takes fewer operations, per output, than writing the gradients out."""
    rows = sum(piece.gradients.shape[0] * piece.gradients.shape[1] for piece in pieces)
    positions = sum(piece.gradients.shape[1] for piece in pieces)
    features = pieces[0].inputs.shape[-1]  # type: ignore[union-attr]
    return rows * (positions + directions) < features * (2 * rows + directions**2)


def _stacks(pieces: Sequence[Piece]) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Neighbouring pieces of one shape together: their directions, inputs and gradients, by piece."""
    parts = []
    for piece in pieces:
        most = max(ROWS // piece.gradients.shape[1], 1)
        parts += [
            replace(piece, start=piece.start + index * most, gradients=part)
            for index, part in enumerate(piece.gradients.split(most))
        ]

    def run(numbered: tuple[int, Piece]) -> tuple[Any, ...]:
        index, piece = numbered
        return piece.gradients.shape, piece.start - index * len(piece.gradients)

    for (shape, _), numbered in groupby(enumerate(parts), run):
        alike, most = [piece for _, piece in numbered], max(ROWS // (shape[0] * shape[1]), 1)
        for some in (alike[start : start + most] for start in range(0, len(alike), most)):
            inputs, gradients = [piece.inputs for piece in some], [piece.gradients for piece in some]
            yield slice(some[0].start, some[-1].span.stop), torch.stack(inputs), torch.stack(gradients)


def _products(inputs: Tensor, gradients: Tensor, other_inputs: Tensor, other_gradients: Tensor) -> Tensor:
    """Between the directions of two stacks. Axes: b and c pieces, d and e directions, t and u positions."""
    (b, d, t, outputs), (c, e, u, _) = gradients.shape, other_gradients.shape
    if t < u:
        return _products(other_inputs, other_gradients, inputs, gradients).T
    near = (inputs.flatten(0, 1) @ other_inputs.flatten(0, 1).T).view(b, t, c, u)
    if t * e <= 4 * (t + e):
        both = (gradients.flatten(0, 2) @ other_gradients.flatten(0, 2).T).view(b, d, t, c, e, u)
        return both.mul_(near[:, None, :, :, None, :]).sum(2).sum(-1).view(b * d, c * e)
    # Many directions share many positions, as in a prompt: sum over those positions first.
    found, most = gradients.new_empty(b * d, c, e), max(CHUNK // (b * d * u * outputs), 1)
    for some in (slice(start, start + most) for start in range(0, c, most)):
        mixed = near[:, None, :, some].flatten(3).transpose(2, 3) @ gradients
        mixed = mixed.view(b * d, -1, u * outputs).transpose(0, 1)
        found[:, some] = (mixed @ other_gradients[some].flatten(2).transpose(1, 2)).transpose(0, 1)
    return found.view(b * d, c * e)


def _written_out(
    pieces: Sequence[Piece], shape: torch.Size, directions: int, allowed: Tensor
) -> Iterator[Tensor]:
    """The gradients, (direction, entry), a few of the parameter's rows at a time, bar untouched ones."""
    shape = shape or torch.Size([1])
    if all(piece.kind in ("embedding", "head") for piece in pieces):
        touched = torch.cat([allowed if piece.kind == "head" else piece.inputs for piece in pieces]).unique()
    else:
        touched = torch.arange(shape[0], device=allowed.device)
    width, like = shape[1:].numel(), pieces[0].gradients
    for rows in touched.split(max(CHUNK // (directions * width), 1)):
        block = like.new_zeros(directions, len(rows), width)
        for piece in pieces:
            block[piece.span] += _rows_of(piece, rows, allowed).reshape(-1, len(rows), width)
        yield block.flatten(1)


def _rows_of(piece: Piece, rows: Tensor, allowed: Tensor) -> Tensor:
    inputs, gradients = piece.inputs, piece.gradients
    if inputs is None:
        return torch.atleast_2d(gradients.movedim(0, -1)).movedim(-1, 0)[:, rows]
    if piece.kind == "embedding":
        return (rows[:, None] == inputs).to(gradients.dtype) @ gradients
    if piece.kind == "transposed":
        return inputs[:, rows].T @ gradients
    if piece.kind == "head":
        return (gradients @ (allowed[:, None] == rows).to(gradients.dtype)).transpose(1, 2) @ inputs
    return gradients[..., rows].transpose(1, 2) @ inputs
