"""The small transformer's arithmetic: pre-norm causal attention (arXiv:2002.04745) over a tree of prefixes.

Each prefix is one token that attends to those on its path, so a pass costs one token per state. Each item
of a batch has its own row of parameters, so that one backward pass gives each item's own gradient.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rl4llm.core.arrays import Array
from rl4llm.plumbing.progress import working

WIDTH, HIDDEN, HEADS, LAYERS = 16, 48, 2, 2
FIT_STEPS, FIT_RATE = 400, 0.02


def _shapes(symbols: int, vocab: int) -> list[tuple[int, int]]:
    """The embeddings, each layer's attention and MLP with the MLP's bias, and the head."""
    layer = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, HIDDEN), (1, HIDDEN), (HIDDEN, WIDTH)]
    return [(symbols, WIDTH), *layer * LAYERS, (WIDTH, vocab)]


def _logits(params: Tensor, inputs: Tensor, paths: Tensor, vocab: int) -> Tensor:
    """(batch, node, token), from params (batch, parameter), inputs (batch, node, symbol) and paths."""
    fixed = sum(map(math.prod, _shapes(0, vocab)))
    shapes = _shapes((params.shape[1] - fixed) // WIDTH, vocab)
    parts = params.split([math.prod(shape) for shape in shapes], dim=1)
    embeddings, *layers, head = (part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
    # A path repeats its last node to fill its row.
    hidden = functional.pad(paths[:, 1:] == paths[:, :-1], (1, 0))[..., None]
    picks = inputs.flatten(1)[..., None].expand(-1, -1, WIDTH)
    stream = embeddings.gather(1, picks).unflatten(1, inputs.shape[1:]).sum(2)
    for layer in range(LAYERS):
        attend, mix, up, bias, down = layers[5 * layer : 5 * layer + 5]
        queries, keys, values = (_normed(stream) @ attend).unflatten(2, (3, HEADS, -1)).unbind(2)
        scores = (queries[:, :, None] * _along(keys, paths)).sum(-1) / math.sqrt(WIDTH / HEADS)
        attention = scores.masked_fill(hidden, -math.inf).softmax(2)
        stream = stream + (attention[..., None] * _along(values, paths)).sum(2).flatten(2) @ mix
        stream = stream + functional.gelu(_normed(stream) @ up + bias) @ down
    return _normed(stream) @ head


def _normed(stream: Tensor) -> Tensor:
    return functional.layer_norm(stream, (WIDTH,))


def _along(values: Tensor, paths: Tensor) -> Tensor:
    return values.index_select(1, paths.flatten()).unflatten(1, paths.shape)


@contextmanager
def _steady() -> Iterator[None]:
    """Gradients on, whatever the caller has set, and one thread, so that sums come in one order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
            yield
    finally:
        torch.set_num_threads(threads)


def logits(params: Array, inputs: Array, paths: Array, vocab: int) -> Array:
    with _steady():
        rows = torch.tensor(params).expand(len(inputs), -1)
        return _logits(rows, torch.tensor(inputs), torch.tensor(paths), vocab).numpy()


def gradients(params: Array, inputs: Array, paths: Array, dlogits: Array) -> Array:
    """Of ⟨dlogits, logits⟩ for each item, (batch, parameter)."""
    with _steady():
        rows = torch.tensor(params).expand(len(inputs), -1).requires_grad_()
        found = _logits(rows, torch.tensor(inputs), torch.tensor(paths), dlogits.shape[-1])
        return torch.autograd.grad(found, rows, torch.tensor(dlogits))[0].numpy()


def slopes(params: Array, inputs: Array, paths: Array, vocab: int, directions: Array) -> Array:
    """How fast each item's logits move along its own direction."""
    with _steady():
        rows = torch.tensor(params).repeat(len(inputs), 1)
        given = torch.tensor(inputs), torch.tensor(paths)
        moved = torch.func.jvp(
            lambda each: _logits(each, *given, vocab), (rows,), (torch.tensor(directions),)
        )
        return moved[1].numpy()


def fitted(inputs: Array, paths: Array, flows: Array, seed: int) -> Array:
    """Parameters from Adam on the cross-entropy under `flows`, the chance of each (prompt, state, token)."""
    rng, shapes = np.random.default_rng(seed), _shapes(inputs.max() + 1, flows.shape[-1])
    sizes = [0.5, *(0.0 if rows == 1 else rows**-0.5 for rows, _ in shapes[1:])]
    start = np.concatenate(
        [size * rng.normal(size=shape).ravel() for size, shape in zip(sizes, shapes, strict=True)]
    )
    with _steady(), working("fitting the transformer", FIT_STEPS) as advance:
        params = torch.tensor(start, dtype=torch.float32, requires_grad=True)
        given, wanted = (torch.tensor(inputs), torch.tensor(paths)), torch.tensor(flows, dtype=torch.float32)
        adam = torch.optim.Adam([params], FIT_RATE, (0.9, 0.99))
        for step in range(FIT_STEPS):
            adam.param_groups[0]["lr"] = FIT_RATE * min((step + 1) / 10, 1 - step / FIT_STEPS)
            adam.zero_grad()
            found = _logits(params.expand(len(inputs), -1), *given, flows.shape[-1])
            (-wanted * found.log_softmax(-1)).sum().backward()
            adam.step()
            advance()
        return params.detach().double().numpy()
