"""The indexing between padded and packed rows that trainers take from flash-attn, which needs a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def unpad_input(rows: Tensor, mask: Tensor) -> tuple[Any, ...]:
    """The real tokens end to end, where each came from, and where each row ends."""
    indices = mask.flatten().nonzero()[:, 0]
    ends = torch.nn.functional.pad(mask.sum(dim=1).cumsum(0), (1, 0))
    return rows.flatten(0, 1)[indices], indices, ends, None, None


def pad_input(packed: Tensor, indices: Tensor, rows: int, width: int) -> Tensor:
    flat = packed.new_zeros(rows * width, *packed.shape[1:]).index_put((indices,), packed)
    return flat.unflatten(0, (rows, width))


def index_first_axis(rows: Tensor, indices: Tensor) -> Tensor:
    return rows[indices]


def rearrange(rows: Tensor, pattern: str) -> Tensor:
    """The only pattern in use joins the first two axes."""
    return rows.flatten(0, 1)
