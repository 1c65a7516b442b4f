"""A script as a model that verl and OpenRLHF can call, on padded or packed rows.

Also the indexing between the two, which those trainers take from flash-attn, and so from a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from rl4llm.losses.script import Outcome, Role, Script


class RowTable(nn.Module):
    """Logits for each (row, position) of a script, under the policy that `role` names.

    A row's prompt spells its number in base `vocab`, and `position_ids` say where a prompt starts.
    The only parameter is added to the logits and stays 0, so its gradient is theirs.
    """

    def __init__(self, script: Script, dtype: torch.dtype) -> None:
        super().__init__()
        self.script, self.dtype = script, dtype
        self.role: Role = "current"
        self.digits = 2
        while script.vocab**self.digits < script.rows:
            self.digits += 1
        self.places = script.vocab ** np.arange(self.digits)
        self.config, self.layer = None, nn.Identity()  # verl's FSDP looks for these
        self.offset = nn.Parameter(
            torch.zeros(script.rows, self.digits + script.width, script.vocab, dtype=dtype)
        )

    def prompt(self, row: int) -> list[int]:
        return [int(digit) for digit in row // self.places % self.script.vocab]

    def response(self, row: int) -> list[int]:
        return [int(token) for token in self.script.token_ids[row, : self.script.lengths[row]]]

    def forward(
        self, input_ids: Tensor, position_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> CausalLMOutputWithPast:
        ids, positions = input_ids.flatten().numpy(), position_ids.flatten().numpy()
        real = (
            np.ones(len(ids), dtype=bool) if attention_mask is None else attention_mask.flatten().numpy() > 0
        )
        starts = np.where(real, np.arange(len(ids)) - positions, 0)
        rows = ids[starts[:, None] + np.arange(self.digits)] @ self.places
        around = ((0, 0), (self.digits - 1, 1), (0, 0))
        table = torch.tensor(np.pad(self.script.logits(self.role), around), dtype=self.dtype) + self.offset
        logits = self.layer(table[rows, positions]) * torch.tensor(real)[:, None]
        return CausalLMOutputWithPast(logits=logits.reshape(*input_ids.shape, -1))

    def outcome(self, gradients: Sequence[Tensor], loss: float | None) -> Outcome:
        """From the parameter's gradient at each optimiser step."""
        ascent = -torch.stack(list(gradients)).double().mean(dim=0).numpy()
        outside = float(np.linalg.norm(ascent[:, : self.digits - 1]))
        return Outcome.from_logits(self.script, ascent[:, self.digits - 1 : -1], loss, outside)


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
