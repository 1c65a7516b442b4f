"""verl's training worker and FSDP engine, on one CPU rank, around a table of logits."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor

from rl4llm.losses.script import Outcome, Role
from rl4llm.trainers.layouts import Batching
from rl4llm.trainers.row_table import RowTable
from rl4llm.trainers.verl import code


class _Cpu(code.PlatformCUDA):
    device_name = "cpu"

    def current_device(self) -> Any:
        return "cpu"


def on_cpu() -> AbstractContextManager[Any]:
    return mock.patch.object(code.platform_manager, "_current_platform", _Cpu())


class _Engine(code.FSDPEngineWithLMHead):
    """Keeps each step's gradient in place of an optimiser. Several ranks shard it with FSDP2."""

    def __init__(self, table: RowTable, actor: Any, remove_padding: bool) -> None:
        model = SimpleNamespace(
            use_remove_padding=remove_padding, lora_rank=0, enable_activation_offload=False
        )
        super().__init__(model, actor.engine, actor.optim, actor.checkpoint)
        self.gradients: list[Tensor] = []
        self._autocast_dtype = torch.float32
        self.module = self._build_fsdp_module(table) if dist.get_world_size() > 1 else table

    def optimizer_zero_grad(self) -> None:
        self.module.zero_grad()

    def optimizer_step(self) -> float:
        gradient = self.module.offset.grad
        self.gradients.append(gradient.full_tensor() if dist.get_world_size() > 1 else gradient)
        return 0.0

    def lr_scheduler_step(self) -> float:
        return 0.0


class Workers:
    """In place of Ray's worker groups: this rank scores every row, and trains on its own share."""

    def __init__(self, table: RowTable, actor: Any, batching: Batching) -> None:
        self.table, self.rank, self.ranks = table, dist.get_rank(), dist.get_world_size()
        self._dispatch_info = {"actor": list(range(self.ranks))}
        self.loss: float | None = None
        worker = self.worker = object.__new__(code.TrainingWorker)
        worker.engine = _Engine(table, actor, batching.remove_padding)
        worker.loss_fn = partial(code.ppo_loss, config=actor)
        worker.model_config = {"use_remove_padding": batching.remove_padding}
        worker.engine_config = SimpleNamespace(
            use_dynamic_bsz=batching.token_budget is not None,
            max_token_len_per_gpu=batching.token_budget,
            micro_batch_size_per_gpu=batching.micro_rows,
            use_fused_kernels=False,
            forward_only=False,
        )
        worker.device_name, worker.flops_counter = "cpu", None
        worker.profiler = SimpleNamespace(rank=self.rank, step=lambda: None, check_enable=lambda: False)

    def score(self, data: Any, role: Role) -> dict[str, list[Tensor]]:
        """The engine's outputs under one policy: for each name, a tensor for each row."""
        self.table.role = role
        code.tensordict_utils.assign_non_tensor(data, **self.worker.model_config)
        with torch.no_grad():
            outputs = self.worker.engine.forward_step(data, None, forward_only=True)[1]["model_output"]
        return {name: rows_of(value) for name, value in outputs.items()}

    def update(self, data: Any) -> Any:
        self.table.role = "current"
        output = self.worker.train_mini_batch(self._share(data))
        metrics = code.tensordict_utils.get(output, "metrics")
        self.loss = sum(metrics["loss"]) / len(metrics["loss"])
        return code.tensordict_utils.get_tensordict({}, {"metrics": {**metrics, "mfu": [0.0]}})

    def values(self, row: int) -> Tensor:
        """What a critic would put out for the row: a value before each token of its response."""
        script = self.table.script
        values = torch.tensor(script.token_values()[row, : script.lengths[row]], dtype=self.table.dtype)
        return torch.nn.functional.pad(values, (self.table.digits - 1, 1))

    def outcome(self) -> Outcome:
        return self.table.outcome(self.worker.engine.gradients, self.loss)

    def _share(self, data: Any) -> Any:
        if self.ranks == 1:
            return data
        return code.tensordict_utils.chunk_tensordict(data, self.ranks)[self.rank]


def nested(rows: list[Tensor]) -> Tensor:
    offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
    # `nested_tensor_from_jagged` makes the same tensor ten times more slowly, for the sake of autograd.
    tensor = NestedTensor(torch.cat(rows), offsets)
    tensor._get_max_seqlen()  # without it, padding is to the sum of the lengths
    return tensor


def rows_of(tensor: Tensor) -> list[Tensor]:
    return list(tensor._values.detach().split(tensor.offsets().diff().tolist()))


def rollout(table: RowTable, row: int, with_logprobs: bool) -> dict[str, Tensor]:
    """One response as verl's agent loop hands it over. A tool's token has a log-probability of 0."""
    script, length = table.script, table.script.lengths[row]
    prompt, response = torch.tensor(table.prompt(row)), torch.tensor(table.response(row))
    mask = torch.tensor(script.mask[row, :length]).long()
    scores = torch.zeros(length, dtype=table.dtype)
    scores[-1] = script.rewards[row]
    fields = {
        "prompts": prompt,
        "responses": response,
        "input_ids": torch.cat([prompt, response]),
        "position_ids": torch.arange(len(prompt) + length),
        "response_mask": mask,
        "rm_scores": scores,
    }
    if with_logprobs:
        logprobs = torch.tensor(script.tables["sampler"][row, range(length), response], dtype=table.dtype)
        fields["rollout_log_probs"] = torch.where(mask > 0, logprobs, 0.0)
    return fields
