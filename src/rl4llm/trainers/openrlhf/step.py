"""One `train_step` of OpenRLHF, with its `ppo_train`, on one CPU rank around a table of logits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl4llm.losses.script import Outcome, Role
from rl4llm.trainers.openrlhf import code
from rl4llm.trainers.row_table import RowTable


class _Device(str):
    """The CPU, in a form that also passes for a GPU's number in `f"cuda:{device}"`."""

    def __format__(self, spec: str) -> str:
        return "0"


@contextmanager
def on_cpu() -> Iterator[None]:
    with (
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: _Device("cpu"),
            synchronize=lambda: None,
            empty_cache=lambda: None,
        ),
        mock.patch.object(code.ppo_actor, "get_tokenizer", return_value=None),
    ):
        yield


class _Engine(nn.Module):
    """In place of DeepSpeed's: a step's gradient is the mean over its micro-batches and the ranks."""

    def __init__(self, table: RowTable, accumulated: int) -> None:
        super().__init__()
        self.table, self.accumulated = table, accumulated
        self.steps = 0
        self.gradients: list[Tensor] = []
        self.loss = torch.zeros(())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.table.role = "current" if torch.is_grad_enabled() else "old"
        return self.table(*args, **kwargs)

    def backward(self, loss: Tensor) -> None:
        (loss / self.accumulated).backward()
        self.loss += loss.detach() / self.accumulated

    def step(self) -> None:
        self.steps += 1
        if self.steps % self.accumulated == 0:
            self.gradients.append(_mean_over_ranks(self.table.offset.grad))
            self.table.zero_grad()


def _mean_over_ranks(tensor: Any) -> Any:
    dist.all_reduce(tensor)
    return tensor / dist.get_world_size()


class _Strategy(code.DeepspeedStrategy):
    """Its own, but for the two methods that start DeepSpeed."""

    def setup_distributed(self) -> None:
        self.world_size = dist.get_world_size()
        self.ds_device_mesh = {"dp": SimpleNamespace(get_group=lambda: dist.group.WORLD)}
        self.accumulated_gradient = self.train_batch_size // self.micro_train_batch_size // self.world_size

    def prepare(self, model: Any) -> Any:
        actor = model[0] if isinstance(model, tuple) else model
        actor.packing_samples = self.args.ds.packing_samples
        if actor is model:
            return actor
        accumulated = self.get_ds_train_config().get("gradient_accumulation_steps", self.accumulated_gradient)
        actor.model = _Engine(actor.model, accumulated)
        return actor, None, SimpleNamespace(get_last_lr=lambda: [0.0])

    def print(self, *_: Any) -> None:
        """Nothing is shown."""


def step(args: Any, table: RowTable) -> Outcome:
    strategy = _Strategy(
        micro_train_batch_size=args.train.micro_batch_size, train_batch_size=args.train.batch_size, args=args
    )
    actor = _started(code.ppo_actor.PolicyModelActor, strategy, table, "old")
    actor.trainer.dataloader_pin_memory = False
    reference = critic = None
    if args.algo.kl.init_coef > 0:
        reference = _group(_started(code.ReferenceModelActor, strategy, copy(table), "ref"))
    if args.critic.model_name_or_path:
        critic = _critic(table)
    tokenizer = SimpleNamespace(pad_token_id=table.script.pad_id, decode=lambda *_, **__: [""])
    trainer = code.BasePPOTrainer(strategy, _group(actor), critic, None, reference, None, tokenizer)
    trainer.train_step([_rollout(table, row) for row in range(table.script.rows)], 1)
    engine = actor.actor.model
    return table.outcome(engine.gradients, _mean_over_ranks(engine.loss).item() / len(engine.gradients))


def _started(kind: type, strategy: _Strategy, table: RowTable, role: Role) -> Any:
    table.role = role
    worker: Any = object.__new__(kind)
    worker.init_model_from_pretrained(strategy, table)
    return worker


def _group(worker: Any) -> Any:
    """Its own group of Ray actors. This rank scores every share, and stores and trains only its own."""

    def handle(rank: int) -> Any:
        def execute_batch(name: str, *share: Any) -> Any:
            return worker.execute_batch(name, *share) if name == "forward" or rank == dist.get_rank() else []

        def fit(**options: Any) -> Any:
            return worker.fit(**options) if rank == dist.get_rank() else {}

        return SimpleNamespace(execute_batch=_remote(execute_batch), fit=_remote(fit))

    group = object.__new__(code.RayActorGroup)
    group.duplicate_actors, group._actor_handlers = 1, [handle(rank) for rank in range(dist.get_world_size())]
    return group


def _remote(function: Callable[..., Any]) -> Any:
    return SimpleNamespace(remote=function)


def _critic(table: RowTable) -> Any:
    """Scripted values, masked as its critic masks them. It is not trained."""
    values = np.pad(table.script.values, ((0, 0), (table.digits - 1, 0)))

    def scored(method_name: str, sequences: Any = (), action_mask: Any = (), **_: Any) -> list[Any]:
        rows = [ids[:, : table.digits].numpy() @ table.places for ids in sequences]
        pairs = zip(rows, action_mask, strict=True)
        return [[torch.tensor(values[row, : mask.shape[1]]).float() * mask for row, mask in pairs]]

    return SimpleNamespace(async_run_method_batch=scored, async_run_method=lambda **_: [])


def _rollout(table: RowTable, row: int) -> Any:
    """One response as its agent hands it over. The prompt's and a tool's tokens have log-probability 0."""
    script, response = table.script, table.response(row)
    trained = script.mask[row, : len(response)]
    logprobs = np.where(trained, script.tables["sampler"][row, range(len(response)), response], 0.0)
    answer = {
        "observation_tokens": table.prompt(row) + response,
        "action_ranges": [(at, at + 1) for at in table.digits + np.flatnonzero(trained)],
        "rollout_log_probs": [0.0] * table.digits + logprobs.tolist(),
        "reward": float(script.rewards[row]),
        "prompt": "",
        "label": "",
    }
    return code.SamplesGenerator._process_response_into_experience(None, answer, max_len=table.offset.numel())
