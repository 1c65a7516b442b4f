"""One step of a hand-written loop: its groups on all ranks, and this rank's losses of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rl4llm.probe.failure import CannotMeasureError
from rl4llm.probe.gradients import Losses
from rl4llm.probe.halves import half_advantages, halves_of
from rl4llm.probe.layouts import Layout
from rl4llm.probe.log import Measurement, finite_or_none

GroupLoss = Callable[..., Tensor | Iterable[Tensor]]


@dataclass(frozen=True)
class Share:
    """What one rank was told of a step. The tables are (row, response), on the CPU."""

    rewards: Tensor
    advantages: Tensor | None
    ids: list[Any]
    entropy: float | None


def share_of(rewards: Any, advantages: Any, group_ids: Any, entropy: Any, rank: int) -> Share:
    """Without ids each row is a group, and the ranks' groups alternate, so that the ranks work at once."""
    table = torch.as_tensor(rewards).detach().cpu().double()
    if table.ndim != 2 or not table.numel():
        raise CannotMeasureError(f"rewards must have shape (groups, responses), not {tuple(table.shape)}")
    if advantages is not None:
        advantages = torch.as_tensor(advantages).detach().cpu().double()
        if advantages.shape != table.shape:
            raise CannotMeasureError(
                f"advantages must have the rewards' shape, not {tuple(advantages.shape)}"
            )
    ids: list[Any] = [(row, rank) for row in range(len(table))]
    if group_ids is not None:
        ids = group_ids.tolist() if hasattr(group_ids, "tolist") else list(group_ids)
        if len(ids) != len(table):
            raise CannotMeasureError(f"group_ids has {len(ids)} ids for {len(table)} rows of rewards")
    return Share(
        table, advantages, ids, finite_or_none(entropy.detach() if torch.is_tensor(entropy) else entropy)
    )


class Step:
    """`groups` lists each group's rows, as (rank, row)."""

    def __init__(self, shares: Sequence[Share], rank: int, group_loss: GroupLoss, advantages: Any) -> None:
        self._shares, self._rank, self._group_loss = shares, rank, group_loss
        self._advantages = None if advantages is None else torch.as_tensor(advantages).detach()
        rows = defaultdict(list)
        for owner, share in enumerate(shares):
            for row, group in enumerate(share.ids):
                rows[group].append((owner, row))
        self.groups = [rows[group] for group in sorted(rows)]

    def measurement(self, step: int) -> Measurement:
        """Without the gradient's figures. A reward of NaN means that the response was not scored."""
        rewards = [torch.cat([self._shares[rank].rewards[row] for rank, row in rows]) for rows in self.groups]
        tied = fmean(len(each[~each.isnan()].unique()) < 2 for each in rewards)
        known = [
            (share.entropy, share.rewards.numel()) for share in self._shares if share.entropy is not None
        ]
        entropy = fmean(*zip(*known, strict=True)) if known else None
        return Measurement(step, len(rewards), finite_or_none(torch.cat(rewards).nanmean()), entropy, tied)

    def group_losses(self, layout: Layout) -> Iterator[tuple[int, Losses]]:
        for index, rows in enumerate(self.groups):
            own = [row for rank, row in rows if rank == self._rank]
            owners = [rank for rank, _ in rows]
            idle = max(map(owners.count, owners)) - len(own) if layout.lockstep else 0
            if own or idle:
                yield index, chain(*map(self._parts, own), *(self._idle() for _ in range(idle)))

    def half_losses(self, layout: Layout) -> list[tuple[int, Losses, Losses]] | None:
        """None unless each group is one row, and all have advantages that can be halved."""
        tables = [None if s.advantages is None else half_advantages(s.advantages) for s in self._shares]
        halved = [table for table in tables if table is not None]
        if len(halved) < len(tables) or any(len(rows) > 1 for rows in self.groups):
            return None
        losses: list[tuple[int, Losses, Losses]] = []
        for index, ((rank, row),) in enumerate(self.groups):
            first, second = _apart(halved[rank][row])
            if first.any() and second.any() and rank == self._rank:
                losses.append((index, self._parts(row, first), self._parts(row, second)))
            elif first.any() and second.any() and layout.lockstep:
                losses.append((index, self._idle(), self._idle()))
        return losses

    def _idle(self) -> Iterator[Tensor]:
        """Passes with no weight, in step with another rank's."""
        for loss in self._parts(0):
            yield 0 * loss

    def _parts(self, row: int, advantages: Tensor | None = None) -> Iterator[Tensor]:
        if self._advantages is None:
            losses = self._group_loss(row)
        else:
            own = self._advantages[row]
            losses = self._group_loss(row, own if advantages is None else advantages.to(own))
        for loss in losses if isinstance(losses, Iterable) and not torch.is_tensor(losses) else [losses]:
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise CannotMeasureError("group_loss must return a tensor of one number, or yield such")
            yield loss
            del loss  # Its graph is freed before the next part builds one.


def _apart(advantages: Tensor) -> Tensor:
    """A row for each half, in which that half stands for the whole group and the other counts for nothing."""
    rows = torch.zeros(2, len(advantages), dtype=advantages.dtype)
    for row, half in zip(rows, halves_of(len(advantages)), strict=True):
        row[half] = advantages[half] * len(advantages) / len(advantages[half])
    return rows
