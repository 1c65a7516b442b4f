"""verl's trainer and FSDP2 engine around a transformer, with none of the audit's stand-ins.

Its workers start as they do in training, from a model on disk, and keep their optimiser.
"""

import os
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rl4llm.losses.ranks import on_ranks
from rl4llm.trainers.verl import code, config  # only to import verl, and in Hydra's place
from rl4llm.trainers.verl.workers import on_cpu
from tests.trainers import network as net

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput  # isort: skip
from verl.workers import engine_workers  # isort: skip
from verl.workers.config import HFModelConfig, TrainingWorkerConfig  # isort: skip
from verl.workers.engine import EngineRegistry  # isort: skip

ACTOR, tu = "actor_rollout_ref.actor", code.tensordict_utils
SETUP = {
    "actor_rollout_ref.rollout.n": net.SIZE,
    "actor_rollout_ref.rollout.temperature": net.TEMPERATURE,
    "critic.ppo_mini_batch_size": 2,
    f"{ACTOR}.ppo_mini_batch_size": 2,
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 8,
    f"{ACTOR}.strategy": "fsdp2",
    f"{ACTOR}.optim.lr": 0.0,
    f"{ACTOR}.optim.clip_grad": 1e9,
    f"{ACTOR}.fsdp_config.use_torch_compile": False,
    f"{ACTOR}.fsdp_config.mixed_precision": {"param_dtype": "fp32"},
}
LAUNCH = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def save_networks(folder):
    for role in net.ROLES:
        net.network(role).save_pretrained(folder / role)
    return folder


def gradient(folder, options, micro_batch=8):
    """The gradient in the network's weights just before the optimiser's step."""
    tree = config.tree(SETUP | options)
    with (
        on_cpu(),
        mock.patch.object(torch.cuda, "mem_get_info", return_value=(0, 0)),
        mock.patch.dict(os.environ, LAUNCH),
        mock.patch.object(engine_workers, "set_numa_affinity"),
        mock.patch.object(EngineRegistry, "get_engine_cls", return_value=code.FSDPEngineWithLMHead),
        mock.patch("verl.models.transformers.monkey_patch.is_trl_available", return_value=False),
    ):
        return on_ranks(1, lambda _: _step(folder, tree, micro_batch))[0]


def _step(folder, tree, micro_batch):
    workers = {role: _worker(folder / role, tree, micro_batch) for role in ("current", "old", "ref")}
    engine, seen = workers["current"].engine, []
    engine.optimizer.register_step_pre_hook(
        lambda *_: seen.append(net.flat(weights.grad.full_tensor() for weights in engine.module.parameters()))
    )
    torch.manual_seed(0)  # as the audit does: clip_cov drops tokens at random
    (_default_step if tree.trainer.use_v1 else _deprecated_step)(tree, workers)
    (found,) = seen
    return found


def _worker(path, tree, micro_batch):
    actor = config.instantiate(code.OmegaConf.to_container(tree.actor_rollout_ref.actor, resolve=True))
    model = HFModelConfig(
        path=str(path),
        load_tokenizer=False,
        use_remove_padding=False,
        enable_gradient_checkpointing=False,
        override_config={"attn_implementation": "sdpa"},
    )
    actor.engine.use_dynamic_bsz = False
    actor.engine.micro_batch_size_per_gpu = actor.engine.infer_micro_batch_size_per_gpu = micro_batch
    worker = code.TrainingWorker(
        TrainingWorkerConfig(
            model_type="language_model",
            model_config=model,
            engine_config=actor.engine,
            optimizer_config=actor.optim,
            checkpoint_config=actor.checkpoint,
        )
    )
    worker.flops_counter = SimpleNamespace(estimate_flops=lambda *_, **__: (1, 1))
    worker.reset()
    worker.set_loss_fn(partial(code.ppo_loss, config=actor))
    return worker


def _rollouts():
    rows = []
    for row, (prompt, response) in enumerate(zip(net.PROMPTS, net.RESPONSES, strict=True)):
        fields = AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=net.MASKS[row],
            response_logprobs=net.SAMPLED[row],
            reward_score=net.REWARDS[row],
            metrics={},
        ).as_dict()
        ids = torch.tensor(prompt + response)
        fields |= {
            "input_ids": ids,
            "position_ids": torch.arange(len(ids)),
            "loss_mask": fields["response_mask"],
        }
        rows.append({name: x for name, x in fields.items() if torch.is_tensor(x)} | {"uid": str(prompt)})
    return rows


def _default_step(tree, workers):
    """The queue also holds what ReMax and GDPO need, should the trainer ask for it."""
    rows = [row | dict.fromkeys(("reward_baselines", "score"), torch.zeros(1)) for row in _rollouts()]
    batch = mock.MagicMock(keys=[f"p{row // net.SIZE}_{row}_0" for row in range(8)], extra_info={})
    batch.tags, batch.__len__.return_value = [{"seq_len": len(row["input_ids"])} for row in rows], 8
    batch.reorder = lambda order: np.testing.assert_array_equal(order, range(8))

    def get(select_fields, **_):
        columns = {name: [row[name] for row in rows] for name in select_fields if name in rows[0]}
        return tu.get_tensordict(
            {
                name: x if name == "uid" else torch.nested.as_nested_tensor(x, layout=torch.jagged)
                for name, x in columns.items()
            }
        )

    def put(fields, **_):
        for name in set(fields.keys()) - {"metrics"}:
            for row, tensor in zip(rows, fields[name].unbind(), strict=True):
                row[name] = tensor
        return batch

    def received():
        data = get(list(rows[0]))
        for name, value in batch.extra_info.items():
            tu.assign_non_tensor_data(data, name, value)
        return data

    def values(_):
        for number, row in enumerate(rows):
            padding = len(row["prompts"]) - 1, 1
            row["values"] = torch.tensor(np.pad(net.VALUES[number, : len(row["responses"])], padding)).float()
        return mock.Mock()

    trainer = code.PPOTrainerSync(tree)
    for name in ("reward_loop_manager", "checkpoint_manager", "tokenizer"):
        setattr(trainer, name, mock.Mock())
    trainer.global_steps, trainer.curr_step_profile, trainer.ref_in_actor = 1, False, False
    trainer.replay_buffer.sample, trainer._update_critic = lambda **_: (batch, {}), lambda *_, **__: batch
    trainer.actor_rollout_wg = trainer.ref_policy_wg = trainer.critic_wg = SimpleNamespace(
        _dispatch_info={"actor": [0]},
        compute_log_prob=lambda _: put(workers["old"].infer_batch(received())),
        compute_ref_log_prob=lambda _: put(workers["ref"].infer_batch(received())),
        infer_batch=values,
        update_actor=lambda _: workers["current"].train_mini_batch(received()),
    )
    with mock.patch.multiple(
        code.trainer_base, tq=SimpleNamespace(kv_batch_get=get, kv_batch_put=put), ray=mock.Mock()
    ):
        trainer._step_once({}, {}, 2)


def _deprecated_step(tree, workers):
    """For its estimators with no KL term or critic. Prompts are padded on the left, as in training."""
    rows = _rollouts()

    def padded(name, side="right"):
        return pad_sequence(
            [row[name] for row in rows], batch_first=True, padding_side=side, padding_value=-1
        )

    ids = torch.cat([padded("prompts", "left"), padded("responses")], dim=1)
    tensors = {name: padded(name).clamp(min=0) for name in ("responses", "response_mask")}
    tensors |= {
        "prompts": ids[:, :3].clamp(min=0),
        "input_ids": ids.clamp(min=0),
        "attention_mask": (ids >= 0).long(),
    }
    tensors |= {"position_ids": (ids >= 0).cumsum(1) - 1, "reward_baselines": torch.zeros(8)}
    tensors["token_level_rewards"] = torch.tensor(net.SCRIPT.token_rewards()).float()
    others = {"uid": np.array([row["uid"] for row in rows], dtype=object), "score": np.array(net.REWARDS)}
    batch = code.DataProto.from_dict(tensors, others, meta_info={"temperature": net.TEMPERATURE})
    trainer = object.__new__(code.ray_trainer.RayPPOTrainer)
    trainer.config = tree

    def scored(data):
        tu.assign_non_tensor_data(data, "global_token_num", [1])
        return workers["old"].infer_batch(data)

    trainer.actor_rollout_wg = SimpleNamespace(
        compute_log_prob=scored, update_actor=workers["current"].train_mini_batch
    )
    batch = batch.union(trainer._compute_old_log_prob(batch)[0])
    trainer._update_actor(
        code.ray_trainer.compute_advantage(batch, tree.algorithm.adv_estimator, config=tree.algorithm)
    )
