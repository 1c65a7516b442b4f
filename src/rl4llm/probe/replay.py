"""Each group's share of a TRL trainer's gradient.

TRL deals the responses out to the ranks, shuffles them and cuts them into micro-batches, so no backward pass
of its own belongs to one group. Each rank finds its tokens' weights, the ranks exchange them, and each
group's tokens go through the model with these weights. The groups' gradients add up to the trainer's,
whatever the loss type or normaliser.

The weights are found without knowing the loss. It reaches the model only through each token's log-probability
and entropy, so the trainer's own `compute_loss`, on its own micro-batches, is differentiated as far as those.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from rl4llm.probe.failure import CannotMeasureError
from rl4llm.probe.gradients import Losses
from rl4llm.probe.isolation import graph_leaves
from rl4llm.probe.layouts import Layout
from rl4llm.probe.variance_split import half_advantages, halves_of
from rl4llm.teaching import without_signal

FORWARD = "_get_per_token_logps_and_entropies"
_FOREIGN_LOSS = (
    "the trainer's loss does not reach the model through one call of TRL's "
    f"{FORWARD} per micro-batch, so it cannot be split by group"
)


class Forward(NamedTuple):
    """One of the trainer's own forward passes: its token ids, and its outputs without their graph."""

    ids: Tensor | None
    outputs: tuple[Any, ...]


@contextmanager
def forwards_kept(trainer: Any, kept: list[Forward]) -> Iterator[None]:
    """Append the passes that the trainer makes for its loss, so that the probe need not repeat them."""
    original = getattr(trainer, FORWARD)

    def forward(*args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        if torch.is_grad_enabled():
            copies = (each.detach().clone() if isinstance(each, Tensor) else each for each in outputs)
            kept.append(Forward(args[1] if len(args) > 1 else None, tuple(copies)))
        return outputs

    with mock.patch.object(trainer, FORWARD, forward):
        yield


def token_weights(
    trainer: Any, inputs: dict[str, Any], advantages: Sequence[Tensor], made: Forward | None
) -> tuple[Tensor, Tensor]:
    """One micro-batch's weights under each of several `advantages`, from at most one forward pass.

    It needs none if `made`, a pass of the trainer's at the present weights, was over this micro-batch.

    Returns:
        The loss's derivatives by log-probability and by entropy, (advantages, 2, row, token), and the
        entropies, (row, token).
    """
    divisor = 1 if _loss_is_scaled_for_accumulation(trainer) else trainer.current_gradient_accumulation_steps
    weights: list[Tensor] = []
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    known = made.outputs if made and made.ids is not None and torch.equal(made.ids, ids) else None
    for each in advantages:
        loss, known = _loss_of_detached_outputs(trainer, inputs | {"advantages": each}, known)
        parts = torch.autograd.grad(loss / divisor, known[:2], materialize_grads=True)
        weights.append(torch.stack([part.float() for part in parts]))
    assert known is not None
    return torch.stack(weights), known[1].detach().float()


def _loss_of_detached_outputs(
    trainer: Any, inputs: dict[str, Any], known: tuple[Any, ...] | None
) -> tuple[Tensor, tuple[Any, ...]]:
    """The trainer's loss, and the forward pass's outputs, whose first two are the loss's only leaves.

    It runs on a copy of the trainer, so that what it logs or adapts goes nowhere.
    """
    calls: list[tuple[Any, ...]] = []

    def forward(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return getattr(trainer, FORWARD)(*args, **kwargs)
        with torch.no_grad():
            logprobs, entropies, *rest = known or getattr(trainer, FORWARD)(*args, **kwargs)
        if entropies is None or calls:
            raise CannotMeasureError(_FOREIGN_LOSS)
        if any(extra is not None for extra in rest):
            raise CannotMeasureError(
                "the experts' load-balancing loss belongs to no one group; "
                "the probe works with router_aux_loss_coef=0"
            )
        calls.append((logprobs.requires_grad_(), entropies.requires_grad_(), *rest))
        return calls[0]

    stand_in = copy.copy(trainer)
    stand_in._metrics = defaultdict(lambda: defaultdict(list))
    setattr(stand_in, FORWARD, forward)
    with trainer.compute_loss_context_manager():
        loss = type(trainer).compute_loss(stand_in, trainer.model, inputs)
    reached = set(graph_leaves(loss))
    if not calls or not reached or not reached <= set(calls[0][:2]):
        raise CannotMeasureError(_FOREIGN_LOSS)
    return loss, calls[0]


def _loss_is_scaled_for_accumulation(trainer: Any) -> bool:
    """GRPOTrainer divides its loss by the accumulation steps; RLOOTrainer leaves that to Trainer."""
    declared = getattr(trainer, "loss_is_scaled_for_ga", None)
    return trainer.compute_loss_func is not None if declared is None else bool(declared)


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
    `rewards` are all ranks', (row,), where the advantages also hold a KL penalty and so show no ties.
    """

    trainer: Any
    batch: dict[str, Any]
    reward: float | None
    rewards: Tensor | None = None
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
    """Each member's place, and whether the rewards give the group no gradient."""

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
            group = slice(start, start + size)
            ranking = rows[group] if generation.rewards is None else list(generation.rewards[group])
            masked = [not share.tokens[row] for share, row in places[group]]
            self.groups.append(Group(places[group], _without_signal(ranking, masked)))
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


def _without_signal(ranking: list[Tensor], masked: list[bool]) -> bool:
    """From each member's reward or advantage, or its tokens' advantages."""
    values = torch.cat([each.flatten() for each in ranking]).double().numpy()
    hidden = np.repeat(masked, [each.numel() for each in ranking])
    return bool(without_signal(values[None], hidden[None])[0])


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
