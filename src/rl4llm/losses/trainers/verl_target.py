"""verl's installed advantage, KL and policy-loss functions as an audit target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl4llm.losses.script import Script
from rl4llm.losses.target import Description, Feature, Key, Target, Traits
from rl4llm.losses.trainers import joined, verl_config
from rl4llm.losses.trainers.joined import JoinedTarget, Options, Tensors
from rl4llm.losses.trainers.rehearsal import rehearse
from rl4llm.losses.trainers.stand_ins import stand_ins
from rl4llm.losses.trainers.verl_config import (
    ACTOR,
    AGGREGATION,
    CORRECTION,
    ESTIMATOR,
    LOSS_MODE,
    POLICY_LOSS,
)
from rl4llm.losses.trainers.versions import importing, version_keys, versions

#: What verl's trainer module imports for its data loaders, servers and models.
_UNUSED = ("cachetools", "datasets", "fastapi", "hydra", "peft", "torchdata", "uvicorn")

with importing("verl"), stand_ins("verl", [name for name in _UNUSED if not find_spec(name)]):
    from tensordict import TensorDict
    from verl import DataProto
    from verl.trainer.config import AlgoConfig, RolloutCorrectionConfig
    from verl.trainer.ppo.core_algos import FixedKLController
    from verl.trainer.ppo.ray_trainer import apply_kl_penalty, compute_advantage
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
    from verl.utils.tensordict_utils import assign_non_tensor
    from verl.workers.config import ActorConfig, PolicyLossConfig
    from verl.workers.utils.losses import ppo_loss


class VerlTarget(JoinedTarget):
    other_values = {  # noqa: RUF012
        **{f"{ACTOR}.clip_ratio{end}": (0.05, 0.6) for end in ("", "_low", "_high")},
        f"{ACTOR}.entropy_coeff": (0.0, 0.1),
        f"{ACTOR}.kl_loss_coef": (0.05, 0.3),
        f"{ACTOR}.kl_loss_type": ("k1", "k2"),
        AGGREGATION: ("token-mean", "token-sum"),
        "algorithm.norm_adv_by_std_in_grpo": (True, False),
        "algorithm.kl_ctrl.kl_coef": (0.05, 0.3),
    }

    def __init__(self, settings: Options) -> None:
        super().__init__(settings)
        correction = settings.under(CORRECTION)
        self.bypass = correction["bypass_mode"] or settings[LOSS_MODE] == "bypass_mode"
        self.corrects = not self.bypass and bool(correction["rollout_is"] or correction["rollout_rs"])
        kl = bool(
            (settings[f"{ACTOR}.use_kl_loss"] and settings[f"{ACTOR}.kl_loss_coef"])
            or (settings["algorithm.use_kl_in_reward"] and settings["algorithm.kl_ctrl.kl_coef"])
        )
        extra = {
            Feature.UNEVEN_GROUPS: True,
            Feature.REF: kl,
            Feature.SAMPLER: self.corrects,
            Feature.VALUES: settings[ESTIMATOR] == "gae",
        }
        self.traits = Traits(
            features=joined.FEATURES | {feature for feature, reaches in extra.items() if reaches},
            trainer=True,
            float32=True,  # a few of its estimators round to it
            seconds_per_call=0.003,
            trained_group_size=settings.group_size(verl_config.GROUP_SIZE),
            layouts=joined.layouts(declared=_asks_for_micro_batches(settings)),
            expects_kl=kl,
            why_not=joined.WHY_NOT,
        )
        self.description = Description(
            name="verl",
            versions=versions("verl", "torch"),
            settings={name: settings[name] for name in (ESTIMATOR, LOSS_MODE, AGGREGATION)}
            | settings.given("used"),
            keys=settings.keys + version_keys("verl"),
            limits=(joined.loop_limit("verl"),),
        )

    def loss(self, script: Script, tensors: Tensors, pieces: list[slice]) -> Tensor:
        batch, actor = self._with_advantages(script, tensors), self._actor()
        totals = {
            "dp_size": 1,
            "batch_num_tokens": int(batch["response_mask"].sum()),
            "global_batch_size": script.rows,
        }
        # verl's engine hands over a flat row of prompt and response positions, shifted by one.
        outputs = {"log_probs": tensors.current, "entropy": tensors.entropies}
        if not actor.entropy_coeff:
            del outputs["entropy"]
        losses = []
        for rows in pieces:
            piece = batch[rows]
            piece["attention_mask"] = torch.ones_like(piece["attention_mask"])
            assign_non_tensor(piece, **totals)
            flat = {
                name: torch.nn.functional.pad(output[rows], (0, 1)).flatten()
                for name, output in outputs.items()
            }
            losses.append(ppo_loss(actor, flat, piece)[0])
        return torch.stack(losses).sum()

    def with_kl(self) -> Target | None:
        if self.traits.expects_kl:
            return None
        return self.but({f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.1})

    def _with_advantages(self, script: Script, tensors: Tensors) -> Any:
        """The steps between rollout and update, in the order of verl's trainer."""
        settings, algorithm = self.settings, self.settings.under("algorithm")
        data = _rollout(script, tensors)
        if algorithm["adv_estimator"] == "remax":
            data.batch["reward_baselines"] = torch.zeros(script.rows).to(tensors.old)
        if algorithm["use_kl_in_reward"]:
            controller = FixedKLController(settings["algorithm.kl_ctrl.kl_coef"])
            data, _ = apply_kl_penalty(data, controller, algorithm["kl_penalty"])
        if self.corrects:
            data, _ = compute_rollout_correction_and_add_to_batch(data, self._correction())
        options = {
            name: algorithm[name] for name in ("adv_estimator", "gamma", "lam", "norm_adv_by_std_in_grpo")
        }
        config = AlgoConfig(**options, gdpo_reward_keys=["reward"])
        return compute_advantage(data, **options, num_repeat=script.group_size, config=config).batch

    def _correction(self) -> Any:
        return RolloutCorrectionConfig(**self.settings.under(CORRECTION))

    def _actor(self) -> Any:
        policy_loss = self.settings.under(POLICY_LOSS) | ({"loss_mode": "bypass_mode"} if self.bypass else {})
        return ActorConfig(
            strategy="fsdp",
            rollout_n=1,
            use_dynamic_bsz=True,
            policy_loss=PolicyLossConfig(**policy_loss, rollout_correction=self._correction()),
            **{name: self.settings[f"{ACTOR}.{name}"] for name in verl_config.ACTOR_OPTIONS},
        )


def _asks_for_micro_batches(settings: Options) -> bool:
    given = settings.given()
    return any(
        given.get(name, "null").lower() not in ("null", "false") for name in verl_config.MICRO_BATCHING
    )


def _rollout(script: Script, tensors: Tensors) -> Any:
    like = tensors.old
    rewards = torch.tensor(script.token_rewards()).to(like)
    batch = {
        "prompts": torch.zeros(script.rows, 1, dtype=torch.long),
        "responses": torch.tensor(script.token_ids),
        "attention_mask": torch.tensor(np.arange(script.width + 1) <= script.lengths[:, None]).long(),
        "response_mask": tensors.mask.long(),
        "token_level_scores": rewards,
        "token_level_rewards": rewards,
        "old_log_probs": tensors.old,
        "ref_log_prob": tensors.ref,
        "rollout_log_probs": tensors.sampler,
        "values": tensors.values,
        "sum_pi_squared": torch.tensor(np.exp(2 * script.tables["old"]).sum(axis=-1)).to(like),
    }
    others = {
        "uid": np.array([f"prompt-{group}" for group in script.group_ids], dtype=object),
        "reward": script.rewards,
    }
    return DataProto(TensorDict(batch, batch_size=script.rows), others)


def load(settings: Mapping[str, object], config: object, trainer: None, workdir: Path) -> Target:
    options = verl_config.resolve(settings, config)
    if options[ESTIMATOR] == "remax":
        note = "its baseline is the reward of a greedy response from the training loop; 0 stood in"
        keys = [
            Key(key.name, key.value, "not covered", note) if key.name == ESTIMATOR else key
            for key in options.keys
        ]
        options = replace(options, keys=tuple(keys))
    target = VerlTarget(options)
    rehearse("verl", target.run)
    return target


def losses(settings: Mapping[str, object], config: object, trainer: None) -> list[dict[str, object]]:
    """Each policy loss, advantage estimator, aggregation and KL loss, varied one at a time."""
    options, choices = verl_config.resolve(settings, config), verl_config.choices()
    # verl's default estimator needs a critic, and would hide what the losses do.
    base: dict[str, object] = {} if ESTIMATOR in options.given() else {"adv_estimator": "grpo"}
    needs: dict[str, dict[str, object]] = {
        "dro": {"dro_beta": options[f"{POLICY_LOSS}.dro_beta"] or 0.1},
        "seq-mean-token-sum-norm": {
            "loss_scale_factor": options[f"{ACTOR}.loss_scale_factor"] or options["data.max_response_length"]
        },
    }
    kl = [
        name
        for name in choices[f"{ACTOR}.kl_loss_type"]
        if (name[0] == "k" and name[1].isdigit()) or name == "abs"
    ]
    return [
        *({**base, "loss_mode": name, **needs.get(name, {})} for name in choices[LOSS_MODE]),
        *({**base, "adv_estimator": name} for name in choices[ESTIMATOR]),
        *({**base, "loss_agg_mode": name, **needs.get(name, {})} for name in choices[AGGREGATION]),
        *({**base, "use_kl_loss": True, "kl_loss_type": name} for name in kl),
    ]
