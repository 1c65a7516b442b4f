"""OpenRLHF's experience maker and `ppo_train` around a transformer, on one rank."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from rl4llm.losses.ranks import on_ranks
from rl4llm.trainers.openrlhf import code  # only to import OpenRLHF, and to run its parser
from rl4llm.trainers.openrlhf.step import on_cpu
from tests.trainers import network as net

SETUP = {
    "actor.model_name_or_path": "network",
    "actor.num_gpus_per_node": 1,
    "reward.remote_url": "none",
    "rollout.n_samples_per_prompt": net.SIZE,
    "rollout.micro_batch_size": 8,
}


def gradient(options, micro_batch=8):
    args = code.arguments(vars(code.PARSER.parse_args([])) | SETUP | options)
    with on_cpu():
        return on_ranks(1, lambda _: _step(args, micro_batch))[0]


def _actor(role):
    actor = code.ppo_actor.Actor(net.network(role), temperature=net.TEMPERATURE)
    actor.packing_samples = False
    return actor


def _group(forward):
    def batch(method_name, sequences, action_mask, attention_mask, **_):
        return [[forward(*inputs) for inputs in zip(sequences, action_mask, attention_mask, strict=True)]]

    return SimpleNamespace(async_run_method_batch=batch)


def _values(sequences, action_mask, attention_mask):
    rows = [
        np.pad(net.VALUES[row], (len(prompt) - 1, 8))[: action_mask.shape[1]]
        for row, prompt in enumerate(net.PROMPTS)
    ]
    return torch.tensor(np.array(rows)).float() * action_mask


def _step(args, micro_batch):
    samples = []
    for row, (prompt, response) in enumerate(zip(net.PROMPTS, net.RESPONSES, strict=True)):
        answer = {
            "observation_tokens": prompt + response,
            "action_ranges": [
                (len(prompt) + t, len(prompt) + t + 1) for t, on in enumerate(net.MASKS[row]) if on
            ],
            "rollout_log_probs": [0.0] * len(prompt) + net.SAMPLED[row],
            **{"reward": net.REWARDS[row], "prompt": "", "label": ""},
        }
        samples.append(code.SamplesGenerator._process_response_into_experience(None, answer))
    pieces = 8 // micro_batch
    strategy = mock.Mock(args=args, ring_attn_group=None, ds_device_mesh=None, accumulated_gradient=pieces)
    strategy.backward, strategy.all_reduce = (
        lambda loss, *_: (loss / pieces).backward(),
        lambda status: status,
    )
    strategy.is_rank_0.return_value, strategy.get_grad_norm.return_value = False, 0.0
    reference = _group(_actor("ref")) if args.algo.kl.init_coef else None
    tokenizer = SimpleNamespace(pad_token_id=net.PAD)
    driver = code.BasePPOTrainer(
        strategy, _group(_actor("old")), _group(_values), None, reference, None, tokenizer
    )
    actor, schedule = _actor("current"), SimpleNamespace(get_last_lr=lambda: [0.0])
    trainer = code.ppo_actor.ActorPPOTrainer(
        strategy, actor, None, None, schedule, micro_train_batch_size=micro_batch, dataloader_pin_memory=False
    )
    for experience in driver.experience_maker.make_experience_batch(samples):
        trainer.replay_buffer.append(experience)
    trainer.ppo_train(driver.kl_ctl.value)
    return net.flat(weights.grad for weights in actor.parameters())
