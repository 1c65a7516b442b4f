"""The weight that a TRL trainer's loss gives each token, without knowing the loss.

The loss reaches the model only through each token's log-probability and entropy. So the trainer's own
`compute_loss`, on its own micro-batches, is differentiated as far as those.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from rl4llm.probe.failure import CannotMeasureError
from rl4llm.probe.isolation import graph_leaves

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
