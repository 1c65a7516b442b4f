"""The inner products of the gradients of a model's logits, over all prompts, and a factor of them.

Each state has a direction for each token but its likeliest: that token's logit less the likeliest's. One
batched backward pass serves all of a state's directions. What it leaves of a few parameters is kept for all
states, multiplied and dropped, so memory is bounded and no gradient of the whole model is ever written out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from rl4llm.core.arrays import Array
from rl4llm.core.network import rivals
from rl4llm.errors import TooLargeError, UsageError
from rl4llm.networks.decoder import Decoder
from rl4llm.networks.runner import Weights, wide
from rl4llm.networks.tape import ROWS, Piece, Use, add_products
from rl4llm.plumbing.progress import working

# The bytes kept between a round of backward passes and its products on a CPU, and the most for one parameter.
BLOCK, MAX_PARAMETER = 1_400_000_000, 8_000_000_000


def logits_and_factor(decoder: Decoder, weights: Weights, known: Array | None = None) -> tuple[Array, Array]:
    """The logits, and F of shape (prompt, state, token, direction) with F·Fᵀ = J·Jᵀ.

    Each state's likeliest token has a row of zeros. `known` are the logits, if they have been found before.
    """
    shape = (len(decoder.prompts), len(decoder.prefixes), len(decoder.allowed))
    count = shape[0] * shape[1] * (shape[2] - 1)
    logits = np.full(shape, np.nan) if known is None else known
    device = decoder.device if decoder.device.type == "cuda" else torch.device("cpu")
    half = torch.zeros(count, count, dtype=torch.float64, device=device)
    blocks = list(_blocks(decoder, count))
    with decoder.running(gradients=True), working("the model's gradients", 2 * len(blocks)) as advance:
        for block in blocks:
            watched = {name: weights.get(name, decoder.parameters[name]).detach() for name in block}
            for weight in watched.values():
                weight.requires_grad_()
            pieces: dict[str, list[Piece]] = defaultdict(list)
            for prompt in range(shape[0]):
                for _ in _record(decoder, prompt, weights, watched, logits[prompt], pieces):
                    advance(1 / (shape[0] * shape[1]))
            for name in block:
                add_products(half, pieces.pop(name, []), watched[name].shape, decoder.allowed)
                advance(1 / len(block))
    kernel = (half + half.T).cpu().numpy()
    del half
    if not np.isfinite(kernel).all():
        raise UsageError(f"the model's gradients overflow in {decoder.precision}: load it in float32")
    precision = torch.finfo(wide(decoder.dtype)).eps
    factor = np.zeros((*shape, count))
    others = rivals(logits.argmax(-1), shape[2])[..., None]
    np.put_along_axis(factor, others, _cholesky(kernel, precision).reshape(*shape[:2], -1, count), axis=2)
    return logits, factor


def _cholesky(kernel: Array, precision: float) -> Array:
    """A square F with F·Fᵀ = kernel, which it overwrites. Past the kernel's rank the columns are 0."""
    sizes = np.sqrt(kernel.diagonal().clip(min=0))
    scale = np.where(sizes > 0, sizes, 1.0)
    kernel /= scale
    kernel /= scale[:, None]
    lower, order, rank, _ = lapack.dpstrf(kernel.T, tol=4 * precision, lower=True, overwrite_a=True)
    factor = np.zeros(kernel.shape)
    factor[order - 1, :rank] = np.tril(lower[:, :rank])
    factor *= sizes[:, None]
    return factor


def _blocks(decoder: Decoder, directions: int) -> Iterator[list[str]]:
    """The chosen parameters, in runs whose pieces fit in memory together."""
    budget = BLOCK if decoder.device.type != "cuda" else torch.cuda.mem_get_info(decoder.device)[0] // 3
    lengths = np.mean([len(each) for each in decoder.prompts]) + np.mean(
        [len(each) for each in decoder.prefixes]
    )
    block: list[str] = []
    used = 0.0
    for name in decoder.chosen:
        weight, owner = decoder.parameters[name], decoder.model.get_submodule(name.rpartition(".")[0])
        if weight.ndim == 2 and (isinstance(owner, torch.nn.Embedding) or name == decoder.head):
            entries = lengths * weight.shape[1]
        elif weight.ndim == 2 and isinstance(owner, torch.nn.Linear):
            entries = lengths * weight.shape[0]
        elif weight.ndim == 2 and type(owner).__name__ == "Conv1D":
            entries = lengths * weight.shape[1]
        else:
            entries = weight.numel()
        size = directions * entries * weight.element_size()
        if size > max(MAX_PARAMETER, budget):
            raise TooLargeError(
                f"the gradients of {name} would take {size / 1e9:.0f} GB, and the limit is "
                f"{max(MAX_PARAMETER, budget) / 1e9:.0f}: leave it out with --parameters, or use fewer "
                "prompts"
            )
        if block and used + size > budget:
            yield block
            block, used = [], 0.0
        block.append(name)
        used += size
    yield block


def _record(
    decoder: Decoder,
    prompt: int,
    weights: Weights,
    watched: Weights,
    logits: Array,
    pieces: dict[str, list[Piece]],
) -> Iterator[None]:
    """Add a prompt's pieces, and fill in its logits where they are NaN. Yields after each state."""
    states, vocab = logits.shape
    first, shared = prompt * states * (vocab - 1), None
    later: dict[str, list[Piece]] = defaultdict(list)
    for state, step in enumerate(decoder.steps(prompt, weights, watched)):
        if np.isnan(logits[state]).all():
            logits[state] = checked_logits(step.logits)
        if shared is None:
            shared = [_piece(use, first, _blank(use, states * (vocab - 1))) for use in step.shared]
            for use, piece in zip(step.shared, shared, strict=True):
                pieces[use.name].append(piece)
        top = logits[state].argmax()
        gaps = step.logits[rivals(top, vocab)] - step.logits[top]
        positions = len(decoder.prompts[prompt]) + len(decoder.prefixes[state])
        targets = [*(use.zero for use in (*step.shared, *step.own)), *watched.values()]
        for start, found in _backward(gaps, targets, math.ceil(ROWS / positions)):
            start, rest = start + state * (vocab - 1), iter(found)
            for piece, gradient in zip(shared, rest, strict=False):
                if gradient is not None:
                    piece.gradients[start : start + len(gradient)] = _by_position(gradient)
            for use, gradient in zip(step.own, rest, strict=False):
                if gradient is not None:
                    later[use.name].append(_piece(use, first + start, _by_position(gradient)))
            for name, gradient in zip(watched, rest, strict=True):
                if gradient is not None:
                    later[name].append(Piece(first + start, "whole", None, gradient))
        yield
    for name, own in later.items():
        pieces[name] += own


def checked_logits(logits: Tensor) -> Array:
    values = logits.detach().cpu().double().numpy()
    if not np.isfinite(values).all():
        raise UsageError("the model's logits are not finite: check its weights, or load it in float32")
    return values


def _piece(use: Use, start: int, gradients: Tensor) -> Piece:
    return Piece(start, use.kind, use.inputs, gradients)


def _blank(use: Use, directions: int) -> Tensor:
    return use.zero.new_zeros(directions, len(use.inputs), use.zero.shape[-1])


def _by_position(gradient: Tensor) -> Tensor:
    return gradient.reshape(len(gradient), gradient.shape[1:-1].numel(), gradient.shape[-1])


def _backward(
    outputs: Tensor, targets: Sequence[Tensor], most: int
) -> Iterator[tuple[int, Sequence[Tensor | None]]]:
    """Each output's gradients in the targets, stacked, for at most this many outputs at a time."""
    if not outputs.requires_grad:
        return
    gradient: Callable[..., Sequence[Tensor | None]] = torch.autograd.grad
    picks = torch.eye(len(outputs), dtype=outputs.dtype, device=outputs.device)
    for start in range(0, len(outputs), most):
        some = picks[start : start + most]
        try:
            found = gradient(
                outputs, targets, some, retain_graph=True, allow_unused=True, is_grads_batched=True
            )
        except RuntimeError:  # Fused kernels and routed experts have backward passes that cannot be batched.
            each = [gradient(outputs, targets, pick, retain_graph=True, allow_unused=True) for pick in some]
            found = [None if rows[0] is None else torch.stack(rows) for rows in zip(*each, strict=True)]
        yield start, found
