"""Each group's share of a TRL trainer's gradient.

TRL deals the responses out to the ranks, shuffles them and cuts them into micro-batches, so no backward pass
of its own belongs to one group. Each rank finds its tokens' weights, the ranks exchange them, and each
group's tokens go through the model with these weights. The groups' gradients add up to the trainer's,
whatever the loss type or normaliser.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rl4llm.probe.failure import CannotMeasureError
from rl4llm.probe.gradients import Losses
from rl4llm.probe.halves import half_advantages, halves_of
from rl4llm.probe.layouts import Layout
from rl4llm.probe.token_weights import FORWARD, Forward, token_weights

# Added to a generation batch, and carried along by TRL's shuffle: each row's first position.
ROW_KEY = "rl4llm_probe_row"
_TOKENS = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
_EXTRAS = ("sampling_mask", "token_type_ids", "mm_token_type_ids")
_WHOLE, _HALVED = 0, 1


@dataclass
class Generation:
    """One rank's generation batch in its first order, where groups are adjacent, and as TRL cut it up.

    `trainer` is a shallow copy from before any of these losses: a loss may adapt its coefficients.
    `forwards` are the trainer's passes over the micro-batches, as far as this step went through them.
    """

    trainer: Any
    batch: dict[str, Any]
    reward: float | None
    micro_batches: list[dict[str, Any]] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class _Share:
    """One rank's rows of a generation, on the CPU. They keep that rank's padding, which a model may see.

    `weights` is (whole or halved, by log-probability or by entropy, row, token), and `tokens` is (row,).
    """

    batch: dict[str, Tensor]
    weights: Tensor
    tokens: Tensor
    entropy_sum: float


@dataclass(frozen=True)
class Group:
    """Each member's place, and whether the group ranks none above another or has every token masked."""

    members: list[tuple[_Share, int]]
    without_signal: bool


class Replay:
    """A step's groups from all ranks, and this rank's losses of them.

    Attributes:
        halved: Whether the groups can be split into halves.
        entropy: The mean over all tokens, if there are any.
    """

    def __init__(self, generations: Sequence[Generation], layout: Layout) -> None:
        self._trainer, self._layout = generations[0].trainer, layout
        self._device = generations[0].batch[ROW_KEY].device
        self.groups: list[Group] = []
        self.halved = True
        shares = [share for generation in generations for share in self._add(generation)]
        tokens = sum(int(share.tokens.sum()) for share in shares)
        self.entropy = sum(share.entropy_sum for share in shares) / tokens if tokens else None

    def group_losses(self) -> Iterator[tuple[int, Losses]]:
        """For each group that this rank works on, its losses towards that group's share of the gradient."""
        for index, group in self._own(list(enumerate(self.groups))):
            yield index, self._losses(group.members, _WHOLE, 1.0)

    def half_losses(self) -> Iterator[tuple[int, Losses, Losses]]:
        """The same for each half of a group. One with a half that has no weight is left out."""
        size = self._trainer.num_generations
        pairs = [[group.members[half] for half in halves_of(size)] for group in self.groups]
        weighted = [(at, pair) for at, pair in enumerate(pairs) if all(_weighted(h, _HALVED) for h in pair)]
        for index, pair in self._own(weighted):
            first, second = (self._losses(half, _HALVED, size / len(half)) for half in pair)
            yield index, first, second

    def _add(self, generation: Generation) -> list[_Share]:
        batch, ranks, size = generation.batch, self._layout.ranks, self._trainer.num_generations
        if "pixel_values" in batch:
            raise CannotMeasureError("the prompts hold images, and only text is supported")
        own = batch["advantages"].cpu()
        # A subclass may give each token an advantage, and then each rank has its own width.
        rows = [row for part in ranks.gather(own) for row in part]
        if len(rows) % size or len(rows) != len(own) * ranks.size:
            raise CannotMeasureError("the trainer drops or repeats responses after scoring them")
        halved = None if own.ndim > 1 else half_advantages(torch.stack(rows).view(-1, size))
        self.halved &= halved is not None
        shares = ranks.gather(
            _weigh(generation, None if halved is None else halved.view(ranks.size, -1)[ranks.rank])
        )
        places = [(share, row) for share in shares for row in range(len(own))]
        for start in range(0, len(places), size):
            members = places[start : start + size]
            advantages = torch.cat([row.flatten() for row in rows[start : start + size]])
            masked = not any(share.tokens[row] for share, row in members)
            self.groups.append(Group(members, masked or bool(advantages.max() == advantages.min())))
        return shares

    def _own(self, groups: list[Any]) -> list[Any]:
        ranks = self._layout.ranks
        return groups if self._layout.lockstep else groups[ranks.rank :: ranks.size]

    def _losses(self, members: list[tuple[_Share, int]], kind: int, scale: float) -> Iterator[Tensor]:
        """In lockstep the ranks share the members out, and a rank with none left runs one with no weight."""
        ranks = self._layout.ranks
        rank, workers = (ranks.rank, ranks.size) if self._layout.lockstep else (0, 1)
        weighted = _weighted(members, kind)
        most = min(self._trainer.args.per_device_train_batch_size, math.ceil(len(weighted) / workers))
        chunks = [
            (share, rows)
            for share in dict.fromkeys(share for share, _ in weighted)
            for rows in torch.tensor([row for other, row in weighted if other is share]).split(most)
        ]
        for start in range(0, len(chunks), workers):
            idle = start + rank >= len(chunks)
            share, rows = chunks[0 if idle else start + rank]
            yield self._weighted_loss(share, rows[:1] if idle else rows, kind) * (0.0 if idle else scale)

    def _weighted_loss(self, share: _Share, rows: Tensor, kind: int) -> Tensor:
        batch = {key: value[rows].to(self._device) for key, value in share.batch.items()}
        length = int(batch["completion_mask"].any(0).nonzero().max()) + 1
        width = batch["prompt_ids"].shape[1] + length
        ids, mask = (
            torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"][:, :length]], 1)
            for part in ("ids", "mask")
        )
        extras = {
            key: batch[key][:, : length if key == "sampling_mask" else width]
            for key in _EXTRAS
            if key in batch
        }
        logprob_weights, entropy_weights = share.weights[kind][:, rows, :length].to(self._device)
        bonus = bool(entropy_weights.any())
        with self._trainer.compute_loss_context_manager():
            logprobs, entropies, *_ = getattr(self._trainer, FORWARD)(
                self._trainer.model, ids, mask, length, compute_entropy=bonus, **extras
            )
        loss: Tensor = (logprobs * logprob_weights).sum()
        return loss + (entropies * entropy_weights).sum() if bonus else loss


def _weighted(members: list[tuple[_Share, int]], kind: int) -> list[tuple[_Share, int]]:
    return [(share, row) for share, row in members if share.weights[kind, :, row].any()]


def _weigh(generation: Generation, halved: Tensor | None) -> _Share:
    """This rank's rows, with their weights under the trainer's advantages and under the `halved` ones."""
    batch = generation.batch
    mask = batch["completion_mask"] * batch.get("tool_mask", 1)
    weights = torch.zeros(2, 2, *mask.shape, device=mask.device)
    entropy_sum = 0.0
    forwards = iter(generation.forwards)
    for inputs in generation.micro_batches:
        rows, advantages = inputs[ROW_KEY], [inputs["advantages"]]
        if halved is not None:
            advantages.append(halved.to(advantages[0])[rows])
        found, entropies = token_weights(generation.trainer, inputs, advantages, next(forwards, None))
        length = entropies.shape[1]
        weights[: len(found), :, rows, :length] = found
        entropy_sum += (entropies * mask[rows, :length]).sum().item()
    if not torch.equal(
        torch.cat([each[ROW_KEY] for each in generation.micro_batches]).sort().values, batch[ROW_KEY]
    ):
        raise CannotMeasureError("the trainer drops or repeats responses after scoring them")
    kept = {key: batch[key].cpu() for key in (*_TOKENS, *_EXTRAS) if key in batch}
    return _Share(kept, weights.cpu(), mask.sum(1).cpu(), entropy_sum)
