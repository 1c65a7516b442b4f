"""OpenRLHF's installed advantage code and actor loss as an audit target."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rl4llm.losses.script import Script
from rl4llm.losses.target import Description, Feature, Target, Traits
from rl4llm.losses.trainers import joined
from rl4llm.losses.trainers import openrlhf_code as code
from rl4llm.losses.trainers.joined import JoinedTarget, Options, Tensors
from rl4llm.losses.trainers.openrlhf_config import (
    ACTIONS,
    AGGREGATION,
    ESTIMATOR,
    GROUP_SIZE,
    LOSS_TYPE,
    resolve,
)
from rl4llm.losses.trainers.rehearsal import rehearse
from rl4llm.losses.trainers.versions import version_keys, versions


class OpenRlhfTarget(JoinedTarget):
    other_values = {  # noqa: RUF012
        "actor.eps_clip": (0.05, 0.6),
        "actor.eps_clip_low_high": ([0.05, 0.05], [0.6, 0.6]),
        "actor.entropy_coef": (0.0, 0.1),
        AGGREGATION: ("token-mean", "seq-mean-token-mean"),
        "algo.advantage.no_std_norm": (True, False),
        "algo.kl.init_coef": (0.05, 0.3),
        "algo.kl.unbiased_gradient": (True, False),
    }

    def __init__(self, settings: Options) -> None:
        super().__init__(settings)
        kl = settings["algo.kl.init_coef"] > 0
        extra = {
            Feature.REF: kl,
            Feature.SAMPLER: settings["algo.advantage.is_correction_level"] != "off",
            Feature.VALUES: settings[ESTIMATOR] == "gae",
        }
        self.traits = Traits(
            features=joined.FEATURES | {feature for feature, reaches in extra.items() if reaches},
            trainer=True,
            float32=True,
            seconds_per_call=0.002,
            trained_group_size=settings.group_size(GROUP_SIZE),
            layouts=joined.layouts(declared="train.micro_batch_size" in settings.given()),
            expects_kl=kl,
            why_not={
                **joined.WHY_NOT,
                Feature.UNEVEN_GROUPS: "its groups all have n_samples_per_prompt responses",
            },
        )
        self.description = Description(
            name="openrlhf",
            versions=versions("openrlhf", "torch"),
            settings={name: settings[name] for name in (ESTIMATOR, LOSS_TYPE, AGGREGATION)}
            | settings.given("used"),
            keys=settings.keys + version_keys("openrlhf"),
            limits=(joined.loop_limit("OpenRLHF"),),
        )

    def loss(self, script: Script, tensors: Tensors, pieces: list[slice]) -> Tensor:
        args = code.hierarchize(Namespace(**{**self.settings.values, GROUP_SIZE: script.group_size}))
        strategy, beta = SimpleNamespace(args=args), args.algo.kl.init_coef
        maker = code.RemoteExperienceMaker(
            None, None, None, None, SimpleNamespace(value=beta), strategy, None
        )
        experiences = maker.compute_advantages_and_returns(
            [_experience(args, script, tensors, rows) for rows in pieces]
        )
        window = code.iter_grad_accum_global_norm(
            zip(pieces, experiences, strict=True), strategy, len(pieces), lambda item: item[1].action_mask
        )
        losses: list[Tensor] = []
        for (rows, experience), totals in window:
            on_cpu = {
                name: total.cpu() if torch.is_tensor(total) else total for name, total in totals.items()
            }
            actor = _actor_trainer(args, tensors.current[rows], tensors.entropies[rows], losses)
            code.ActorPPOTrainer.training_step(actor, experience, beta, 0, on_cpu)
        return torch.stack(losses).mean()  # DeepSpeed divides by the number of micro-batches

    def with_kl(self) -> Target | None:
        return None if self.traits.expects_kl else self.but({"algo.kl.init_coef": 0.1})


def _experience(args: Any, script: Script, tensors: Tensors, rows: slice) -> Any:
    old, ref = tensors.old[rows], tensors.ref[rows]
    in_reward = args.algo.kl.init_coef > 0 and not args.algo.kl.use_loss
    return code.Experience(
        index=list(range(script.rows))[rows],
        action_mask=tensors.mask[rows],
        action_log_probs=old,
        base_action_log_probs=ref,
        rollout_log_probs=tensors.sampler[rows],
        values=tensors.values[rows],
        rewards=torch.tensor(script.rewards[rows]).to(old),
        kl=code.compute_approx_kl(old, ref, kl_estimator=args.algo.kl.estimator)
        if in_reward
        else torch.zeros_like(old),
        info={},
    )


def _actor_trainer(args: Any, logprobs: Tensor, entropies: Tensor, losses: list[Tensor]) -> Any:
    """Just enough of an actor trainer for its real `training_step`, whose loss lands in `losses`."""

    def actor(*_: Any, **__: Any) -> tuple[Tensor, Any]:
        return logprobs, SimpleNamespace(entropy=entropies)

    actor.train = lambda: None  # type: ignore[attr-defined]
    strategy = SimpleNamespace(
        ring_attn_group=None,
        backward=lambda loss, *_: losses.append(loss),
        optimizer_step=lambda *_, **__: None,
        get_grad_norm=lambda _: 0.0,
    )
    return SimpleNamespace(
        args=args,
        actor=actor,
        actor_loss_fn=_policy_loss(args),
        strategy=strategy,
        aux_loss=False,
        ema_model=None,
        actor_optim=None,
        actor_scheduler=SimpleNamespace(get_last_lr=lambda: [0.0]),
    )


def _policy_loss(args: Any) -> Any:
    low, high = args.actor.eps_clip_low_high or (args.actor.eps_clip, args.actor.eps_clip)
    correction = {
        name: value for name, value in vars(args.algo.advantage).items() if name.startswith("is_correction_")
    }
    correction["is_correction_threshold"] = [0.0, *correction["is_correction_threshold"]][-2:]
    return code.PolicyLoss(
        clip_eps_low=low,
        clip_eps_high=high,
        dual_clip=args.actor.dual_clip,
        token_level_loss=args.actor.loss_agg_mode == "token-mean",
        policy_loss_type=args.actor.policy_loss_type,
        **correction,
    )


def load(settings: Mapping[str, object], config: object, trainer: None, workdir: Path) -> Target:
    target = OpenRlhfTarget(resolve(settings, config))
    rehearse("OpenRLHF", target.run)
    return target


def losses(settings: Mapping[str, object], config: object, trainer: None) -> list[dict[str, object]]:
    """Each advantage estimator, policy loss, aggregation and KL loss, varied one at a time."""
    given, beta = resolve(settings, config).given(), "algo.kl.init_coef"
    # The default estimator needs a critic, and the default KL term would blur every row.
    base: dict[str, object] = {} if ESTIMATOR in given else {ESTIMATOR: "group_norm"}
    no_kl: dict[str, object] = {} if beta in given else {beta: 0}

    def each(name: str, **others: object) -> list[dict[str, object]]:
        return [{**base, **others, name: choice} for choice in ACTIONS[name].choices or ()]

    return [
        *each(ESTIMATOR, **no_kl),
        *each(LOSS_TYPE, **no_kl),
        *each(AGGREGATION, **no_kl),
        *each("algo.kl.estimator", **{"algo.kl.use_loss": False}),
        *each("algo.kl.estimator", **{"algo.kl.use_loss": True}),
    ]
