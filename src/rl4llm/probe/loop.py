"""The probe for a hand-written torch training loop, and its steps' groups on all ranks."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rl4llm.errors import UsageError, whole
from rl4llm.probe.failure import CannotMeasureError
from rl4llm.probe.gradients import GradientMoments, Losses, Passes
from rl4llm.probe.layouts import Layout, borrowed
from rl4llm.probe.log import Measurement, finite_or_none
from rl4llm.probe.recorder import DEFAULT_EVERY, Recorder
from rl4llm.probe.variance_split import half_advantages, halves_of
from rl4llm.teaching import tied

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
        table = nn.utils.rnn.pad_sequence(rewards, batch_first=True, padding_value=torch.nan)
        share = float(tied(table.numpy()).mean())
        known = [
            (share.entropy, share.rewards.numel()) for share in self._shares if share.entropy is not None
        ]
        entropy = fmean(*zip(*known, strict=True)) if known else None
        return Measurement(step, len(rewards), finite_or_none(torch.cat(rewards).nanmean()), entropy, share)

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


class Probe:
    """Measures the gradient of `model`'s trainable parameters across groups.

    Under DDP or FSDP2 every rank makes one with the same `every`, and calls `step` with its own groups. Each
    gets the figures of the whole step. The entropy is the ranks' mean, weighted by their responses.

    In these set-ups it says why once, through the `rl4llm.probe` logger and in its file, and measures
    nothing: FSDP1; FSDP2 with gradient sync off, with ranks whose passes differ, or with a loss that also
    trains a critic; DDP with `static_graph` or `find_unused_parameters`, if `group_loss` reuses the loop's
    own forward pass; any other parallelism; gradient hooks on the parameters, such as an optimizer that steps
    during backward. A step with one group, or with a gradient that is not finite, gets no gradient figures.

    Args:
        model: The policy.
        run_dir: Where `probe.jsonl` goes, for `rl4llm plot`. None writes no file.
        every: Measure the first step and every step that is a multiple of this.
        log: Called with each measurement's `probe/...` figures, such as `wandb.log`, on the first rank.
        scaler: The loop's `GradScaler`, if it trains in float16.
        steps_done: The steps that a resumed run has already taken.
    """

    def __init__(
        self,
        model: nn.Module,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        every: int = DEFAULT_EVERY,
        log: Callable[[dict[str, float]], object] | None = None,
        scaler: Any = None,
        steps_done: int = 0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        self._model, self._log, self._scaler = model, log, scaler
        self._step = whole("steps_done", steps_done, 0)
        self._recorder = Recorder(run_dir, every)
        with self._recorder.guard():
            self._recorder.start(model, self._step)

    @property
    def measurements(self) -> tuple[Measurement, ...]:
        """Everything measured so far."""
        return tuple(self._recorder.measurements)

    def step(
        self,
        group_loss: GroupLoss,
        rewards: Tensor | ArrayLike,
        *,
        entropy: Tensor | float | None = None,
        advantages: Tensor | ArrayLike | None = None,
        group_ids: Tensor | ArrayLike | None = None,
    ) -> Measurement | None:
        """Call once per optimizer step, before the weights change. It never raises.

        Args:
            group_loss: Computes group i's loss, scaled so that the step's loss is the mean over
                groups. For a group too large for one pass, it yields parts that add up to it. Any `autocast`
                goes inside it.
            rewards: (group, response), before any KL penalty, which would hide ties. NaN is a response that
                was not scored.
            entropy: The mean entropy per token, which only the loop can know.
            advantages: (group, response). With them the variance is also split into that between
                prompts and that within one, and the loss is called as `group_loss(i, advantages_of_i)`.
                A term that ignores them, such as a KL penalty, has some of its noise counted between prompts.
            group_ids: (group,), one for each row. Rows with one id, on any ranks, are parts of one group, and
                their losses add up to its loss.

        Returns:
            The measurement, on the steps that have one.
        """
        self._step += 1
        recorder, measurement = self._recorder, None
        if recorder.stopped and recorder.ranks.size > 1:
            return None
        with recorder.guard():
            with recorder.together(self._model):
                shares = recorder.ranks.gather(
                    share_of(rewards, advantages, group_ids, entropy, recorder.ranks.rank)
                )
                step = Step(shares, recorder.ranks.rank, group_loss, advantages)
                partial = step.measurement(self._step)
                recorder.record_progress(self._step, {"reward": partial.reward, "entropy": partial.entropy})
                if not recorder.due(self._step):
                    return None
                gradients = self._gradients(step, all_tied=partial.no_signal_share == 1)
            measurement = recorder.record(partial, *gradients)
            if self._log is not None and recorder.ranks.rank == 0:
                self._log(measurement.metrics())
        return measurement

    def _gradients(self, step: Step, *, all_tied: bool) -> tuple[GradientMoments | None, list[float] | None]:
        groups = len(step.groups)
        if groups < 2:
            self._recorder.say("a step has one group, and a variance needs two or more")
            return None, None
        scale = 1.0 if self._scaler is None else self._scaler.get_scale()
        with borrowed(self._model, self._recorder.ranks) as layout:
            # The graph is retained because it may be the one that the loop is about to use.
            passes = Passes(layout, groups, loss_scale=scale / groups, retain_graph=True)
            moments = passes.moments(step.group_losses(layout))
            if not moments.reached and not all_tied:
                raise CannotMeasureError(
                    "no group's loss depends on the model's trainable parameters; "
                    "compute it inside group_loss, without detach or no_grad"
                )
            halves = step.half_losses(layout)
            return moments, None if halves is None else passes.overlaps(halves)
