"""One step of `RayPPOTrainer.fit`, the deprecated trainer that `trainer.use_v1=false` selects."""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rl4llm.losses.script import Role
from rl4llm.trainers import packed_rows
from rl4llm.trainers.verl import code
from rl4llm.trainers.verl.workers import Workers, nested, rollout


class _Updated(Exception):
    """Leaves the training loop after its first update."""


def without_flash_attention() -> AbstractContextManager[Any]:
    return mock.patch.object(code.padding, "unpad_input", packed_rows.unpad_input)


def step(config: Any, workers: Workers) -> None:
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
        generate_sequences=lambda asked: _rollouts(config, workers, len(asked))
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


def _rollouts(config: Any, workers: Workers, count: int) -> Any:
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
