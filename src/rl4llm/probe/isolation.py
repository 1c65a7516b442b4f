"""Extra forward and backward passes that leave no trace on the training run."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl4llm.probe.failure import CannotMeasureError

# Running statistics are small. Larger buffers are masks and frozen weights, too dear to copy.
_LARGEST_COPIED_BUFFER = 2**16


@contextmanager
def isolated(model: nn.Module) -> Iterator[None]:
    """Put back the random streams and the model's running statistics, whatever happens inside."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}:
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer.numel() <= _LARGEST_COPIED_BUFFER and not buffer.requires_grad:
                    # Swapped, not overwritten afterwards: a live graph may hold the original.
                    stack.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.clone())
        stack.enter_context(torch.enable_grad())
        yield


@contextmanager
def gradients_set_aside(tensors: Sequence[Tensor]) -> Iterator[None]:
    """The tensors have no gradient inside the block, and their own again after it."""
    # FSDP2 hooks a frozen embedding's output, which is a leaf when it is made to require a gradient.
    if any(
        t._post_accumulate_grad_hooks or (isinstance(t, nn.Parameter) and t._backward_hooks) for t in tensors
    ):
        raise CannotMeasureError(
            "the parameters have gradient hooks (an optimizer that steps during backward, say), "
            "which extra backward passes would fire"
        )
    saved = [tensor.grad for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.grad = None
        yield
    finally:
        for tensor, gradient in zip(tensors, saved, strict=True):
            tensor.grad = gradient


def graph_leaves(loss: Tensor) -> list[Tensor]:
    """The tensors that a backward pass from `loss` would give a gradient to."""
    return [node.variable for node in graph_nodes(loss) if hasattr(node, "variable")]


def graph_nodes(loss: Tensor) -> set[Any]:
    pending = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return seen
