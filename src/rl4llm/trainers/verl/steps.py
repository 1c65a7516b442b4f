"""One step of either of verl's trainers, with no cluster.

The default one, `PPOTrainerSync`, has its queue held in memory. `trainer.use_v1=false` selects the deprecated
`RayPPOTrainer`, whose `fit` is left after its first update.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl4llm.losses.script import Role
from rl4llm.trainers import row_table
from rl4llm.trainers.verl import code
from rl4llm.trainers.verl.workers import Workers, nested, rollout, rows_of

Store = dict[str, dict[str, Any]]
"""For each field, each key's row."""
#: What the engine and `ppo_loss` read. Every further field would be cut up with them, which is slow.
_FOR_THE_UPDATE = [
    *("prompts", "responses", "input_ids", "position_ids", "response_mask", "loss_mask"),
    *("old_log_probs", "ref_log_prob", "advantages", "rollout_is_weights"),
]


@dataclass
class _Batch:
    """In place of TransferQueue's `KVBatchMeta`. Its partition is the store itself."""

    keys: list[str]
    tags: list[dict[str, Any]]
    partition_id: Store
    extra_info: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.keys)

    def reorder(self, indexes: list[int]) -> None:
        self.keys, self.tags = [self.keys[i] for i in indexes], [self.tags[i] for i in indexes]

    def data(self, names: list[str]) -> Any:
        """What a worker receives for this batch."""
        data = _get(self.keys, self.partition_id, names)
        for name, value in self.extra_info.items():
            code.tensordict_utils.assign_non_tensor_data(data, name, value)
        return data

    def put(self, fields: dict[str, list[Tensor]]) -> _Batch:
        for name, rows in fields.items():
            self.partition_id[name] = dict(zip(self.keys, rows, strict=True))
        return self


def _get(keys: list[str], partition_id: Store, select_fields: list[str]) -> Any:
    """As in TransferQueue, tensors come back nested, and a field that was never put is left out."""
    found = {
        name: [partition_id[name][key] for key in keys] for name in select_fields if name in partition_id
    }
    fields = {
        name: code.NonTensorStack(*rows) if name == "uid" else nested(rows) for name, rows in found.items()
    }
    return code.TensorDict(fields, batch_size=len(keys))


def _put(keys: list[str], partition_id: Store, fields: Any) -> _Batch:
    batch = _Batch(keys, [{}] * len(keys), partition_id)
    return batch.put({name: rows_of(tensor) for name, tensor in fields.items()})


def without_cluster() -> AbstractContextManager[Any]:
    queue, ray = SimpleNamespace(kv_batch_get=_get, kv_batch_put=_put), SimpleNamespace(get=lambda _: None)
    return mock.patch.multiple(code.trainer_base, tq=queue, ray=ray)


def default_step(config: Any, workers: Workers) -> None:
    batch = _rollouts(workers, config.actor_rollout_ref.rollout.calculate_log_probs)

    def scored(batch: _Batch, role: Role) -> _Batch:
        return batch.put(workers.score(batch.data(["input_ids", "position_ids"]), role))

    def valued(batch: _Batch) -> Any:
        batch.put({"values": [workers.values(int(key.split("_")[1])) for key in batch.keys]})
        return SimpleNamespace(futures=None)

    trainer = code.PPOTrainerSync(config)
    trainer.actor_rollout_wg = trainer.ref_policy_wg = SimpleNamespace(
        _dispatch_info=workers._dispatch_info,
        compute_log_prob=lambda batch: scored(batch, "old"),
        compute_ref_log_prob=lambda batch: scored(batch, "ref"),
        update_actor=lambda batch: workers.update(batch.data(_FOR_THE_UPDATE)),
    )
    trainer.critic_wg = SimpleNamespace(infer_batch=valued)
    trainer._update_critic = lambda batch, metrics: batch
    trainer.replay_buffer = SimpleNamespace(sample=lambda **_: (batch, {}))
    trainer.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])
    trainer.checkpoint_manager = SimpleNamespace(sleep_replicas=lambda: None)
    trainer.tokenizer = SimpleNamespace(eos_token_id=workers.table.script.eos_id)
    trainer.global_steps, trainer.curr_step_profile, trainer.ref_in_actor = 1, False, False
    trainer._step_once({}, {}, len(batch))


def _rollouts(workers: Workers, with_logprobs: bool) -> _Batch:
    script = workers.table.script
    rows = [rollout(workers.table, row, with_logprobs) for row in range(script.rows)]
    uids = [f"prompt{group}" for group in script.group_ids]
    keys = [f"{uid}_{row}_0" for row, uid in enumerate(uids)]
    fields: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    tags = [{"seq_len": len(row["input_ids"])} for row in rows]
    return _Batch(keys, tags, {}).put({**fields, "uid": uids, "loss_mask": fields["response_mask"]})


class _Updated(Exception):
    """Leaves the training loop after its first update."""


def without_flash_attention() -> AbstractContextManager[Any]:
    return mock.patch.object(code.padding, "unpad_input", row_table.unpad_input)


def deprecated_step(config: Any, workers: Workers) -> None:
    script, table, as_output = workers.table.script, workers.table, code.tensordict_utils.get_tensordict

    def scored(data: Any, role: Role) -> Any:
        outputs = {name: nested(rows) for name, rows in workers.score(data, role).items()}
        return as_output(outputs, {"metrics": {"mfu": 0.0}})

    def valued(data: Any) -> Any:
        values = nested([workers.values(row) for row in data["prompts"].numpy() @ table.places])
        return SimpleNamespace(get=lambda: as_output({"values": values}))

    def update(data: Any) -> NoReturn:
        workers.update(data)
        raise _Updated

    trainer = object.__new__(code.ray_trainer.RayPPOTrainer)
    rewrites_config = config.algorithm.rollout_correction.bypass_mode
    trainer.config = deepcopy(config) if rewrites_config else config
    trainer.actor_rollout_wg = trainer.ref_policy_wg = SimpleNamespace(
        _dispatch_info=workers._dispatch_info,
        compute_log_prob=lambda data: scored(data, "old"),
        compute_ref_log_prob=lambda data: scored(data, "ref"),
        update_actor=update,
    )
    trainer.critic_wg = SimpleNamespace(infer_batch=valued)
    trainer._update_critic = lambda _: SimpleNamespace(meta_info={"metrics": {}})
    trainer.train_dataloader = [{"prompt": torch.arange(script.rows // script.group_size)}]
    trainer.async_rollout_manager = SimpleNamespace(
        generate_sequences=lambda asked: _padded_rollouts(config, workers, len(asked))
    )
    trainer.checkpoint_manager = SimpleNamespace(update_weights=lambda _: None, sleep_replicas=lambda: None)
    trainer._dump_executor, trainer._load_checkpoint = SimpleNamespace(_shutdown=False), lambda: None
    trainer.total_training_steps, trainer.use_rm, trainer.ref_in_actor = 1, False, False
    trainer.use_critic, trainer.use_reference_policy = (
        code.need_critic(config),
        code.need_reference_policy(config),
    )
    trainer.kl_ctrl_in_reward = code.core_algos.get_kl_controller(config.algorithm.kl_ctrl)
    with suppress(_Updated):
        trainer.fit()


def _padded_rollouts(config: Any, workers: Workers, count: int) -> Any:
    """Past the script's rows it asks for ReMax's greedy responses, which earn nothing."""
    script, logprobs = workers.table.script, config.actor_rollout_ref.rollout.calculate_log_probs
    rows = [rollout(workers.table, row % script.rows, logprobs) for row in range(count)]
    for row in rows:
        row["attention_mask"] = torch.ones_like(row["input_ids"])
    batch = {name: pad_sequence([row[name] for row in rows], batch_first=True) for name in rows[0]}
    batch["rm_scores"][script.rows :] = 0
    parts = dict.fromkeys(config.algorithm.get("gdpo_reward_keys") or (), batch["rm_scores"].sum(-1).numpy())
    return code.DataProto(
        code.TensorDict(batch, batch_size=count),
        {"multi_modal_inputs": np.array([{}] * count), **parts},
        {"timing": {}, "reward_extra_keys": list(parts)},
    )
