"""An estimator as one of verl's advantage estimators and one of its policy losses.

The first runs on the driver, which has the whole batch's rewards. The second runs on each micro-batch, and is
given only its log-probabilities and one number for each token. That number is the token's weight on fresh
samples, times the number of rows, so that the loss has only to apply the ratio rule and average over rows.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from verl.trainer.ppo import core_algos
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
from verl.utils.import_utils import load_class_from_fqn

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.estimators.aggregations import BATCH_MEAN, RESPONSE_MEAN, TOKEN_SUM
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.control import Learned
from rl4llm.estimators.estimator import Estimator
from rl4llm.trainers.plugin.rounds import Rollouts, Round, compact, micro_batch, surrogate
from rl4llm.trainers.plugin.state import Plugin
from rl4llm.trainers.plugin.torch_loss import OF_A_ROW, PER_TOKEN, BoundCall, TorchLoss, refusal, same
from rl4llm.usercode.state import untouched

CALLBACK = f"{__name__}.SaveEstimator"
_ACTOR = "actor_rollout_ref.actor"
#: Options of verl's own losses, with their defaults.
_REPLACED = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": 0.2, "clip_ratio_c": 3.0}


def register(estimator: Estimator, name: str) -> list[str]:
    for registry in (core_algos.ADV_ESTIMATOR_REGISTRY, core_algos.POLICY_LOSS_REGISTRY):
        if name in registry and not isinstance(getattr(registry[name], "__self__", None), Registered):
            raise UsageError(f"verl already has a {name!r}: register {estimator.name} under another name")
    found = Registered(estimator, name)
    core_algos.ADV_ESTIMATOR_REGISTRY.pop(name, None)
    core_algos.register_adv_est(name)(found.advantages)
    core_algos.register_policy_loss(name)(found.policy_loss)
    return found.overrides


def registered(name: str) -> Registered | None:
    found = getattr(core_algos.ADV_ESTIMATOR_REGISTRY.get(name), "__self__", None)
    return found if isinstance(found, Registered) else None


class SaveEstimator:
    """verl's checkpoint callback, which saves a learned control's table with the weights."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def on_save(self, checkpoint_dir: str, **_: Any) -> None:
        if (found := registered(self.config.algorithm.adv_estimator)) is not None:
            found.plugin.save(Path(checkpoint_dir))


class Registered:
    """The two functions that verl calls.

    Attributes:
        divisor: what a torch loss that runs on each micro-batch divides by: "rows", "tokens" or "nothing".
        fresh_only: why its weights hold only on fresh samples; None if they always do.
    """

    def __init__(self, estimator: Estimator, name: str) -> None:
        self.estimator, self.name = estimator, name
        self.plugin, self.started = Plugin(estimator, "verl"), False
        self._check()
        self.divisor = self._divisor() if self.plugin.loss else None
        self.fresh_only = "a control" if estimator.control is not None else None
        if self.plugin.loss and not self.plugin.loss.gives_advantages and self.divisor is None:
            self._check_on_the_driver(self.plugin.loss)

    @property
    def overrides(self) -> list[str]:
        found = [f"algorithm.adv_estimator={self.name}", f"{_ACTOR}.policy_loss.loss_mode={self.name}"]
        learns = isinstance(self.estimator.control, Learned)
        return found + [f"trainer.checkpoint_callback_class={CALLBACK}"] * learns

    def restart(self) -> None:
        """Forget what was learned, as at the start of a run."""
        self.plugin.learner, self.started = None, False

    def _check(self) -> None:
        estimator, plugin = self.estimator, self.plugin
        named = plugin.loss.names if plugin.loss else set()
        lacking = {
            "the reference policy": (
                plugin.needs_reference,
                f"set {_ACTOR}.use_kl_loss or algorithm.use_kl_in_reward",
            ),
            "entropies": (plugin.differentiates_entropies, f"set {_ACTOR}.entropy_coeff"),
            "both the old policy and the sampler": (
                estimator.correction is not None or "sampler_logprobs" in named,
                "set algorithm.rollout_correction.rollout_is",
            ),
            "the responses' last tokens": (estimator.mask_truncated, "mask them in the agent loop"),
        }
        for what, (needed, fix) in lacking.items():
            if needed:
                raise refusal(estimator, "verl's plug-in points", what, f"leave that out, and {fix}")
        if plugin.loss and plugin.loss.keeps_state:
            raise refusal(
                estimator, "verl", "one call on the whole batch, as it keeps state", "train it in TRL"
            )
        if plugin.reads or "reward_parts" in getattr(estimator.advantage, "inputs", ()):
            what = " and ".join(sorted(plugin.reads)) or "reward_parts"
            raise refusal(estimator, "verl's plug-in points", f"the whole batch's {what}", "train it in TRL")
        simple = estimator.aggregation in (TOKEN_SUM, RESPONSE_MEAN, BATCH_MEAN) and not estimator.dynamic
        if self._penalises and not (simple and estimator.groups_per_batch != 1):
            what = "each token's share of the loss, for its ratio rule's penalty"
            raise refusal(
                estimator, "verl's plug-in points", what, "use token-sum, response-mean or batch-mean"
            )

    @property
    def _penalises(self) -> bool:
        return any(rule.structure.penalises for rule, _, _ in self.estimator.rules)

    def _divisor(self) -> str | None:
        """By trial: what makes some rows' gradient, taken alone, their part of the whole batch's."""
        loss, estimator = self.plugin.loss, self.estimator
        assert loss is not None
        plain = estimator.control is None and not estimator.dynamic and estimator.groups_per_batch != 1
        if loss.gives_advantages or not plain or loss.names - {*OF_A_ROW, "device"}:
            return None
        fitting = {"nothing", "rows", "tokens"}
        for groups, count in ((2, 1), (3, 3)):
            batch, advantages = loss.trial(groups, width=9)
            rows = np.arange(batch.rewards.size)
            scores, mask = loss.trial_scores(len(rows), groups), batch.mask.reshape(len(rows), -1)
            with untouched(loss.call.function):
                whole = BoundCall(loss, rows, batch, advantages, 1.0).ascent(scores, rows).tokens[:count, :6]
                some = {name: each[:count] for name, each in scores.items()}
                own = advantages.reshape(-1, 1)[:count]
                alone = _ascent(loss, mask[:count, :6], own, some, len(rows), int(mask.sum())).tokens
            factors = _factors(mask[:count], len(rows), int(mask.sum()))
            fitting &= {name for name, factor in factors.items() if same(whole, factor * alone)}
        return min(fitting, default=None)

    def _check_on_the_driver(self, loss: TorchLoss) -> None:
        """The driver has no log-probabilities, so a loss that is run there must not depend on them."""
        batch, advantages = loss.trial()
        rows = np.arange(batch.rewards.size)
        call = BoundCall(loss, rows, batch, advantages, 1.0)
        with untouched(loss.call.function):
            blind = call.ascent({}, rows[:0]).tokens
            for scale in (0.01, 0.3, 5.0):
                fresh = loss.trial_scores(len(rows), 0, scale, gap=0.0)
                if not same(blind, call.ascent(fresh, rows).tokens):
                    what = "rewards and log-probabilities in one call"
                    fix = "let it take advantages, and pass advantage=... for them"
                    raise refusal(self.estimator, "verl's plug-in points", what, fix)
        if loss.names & set(PER_TOKEN) - {"logprobs"}:
            self.fresh_only = "a loss that takes old_logprobs and cannot be run on a micro-batch"

    def _start(self, config: Any, size: int) -> None:
        """Check the run's options, and resume from its checkpoint. `size` is the largest group's."""
        actor, trainer, name = config.actor_rollout_ref.actor, config.trainer, self.estimator.name
        bypass = config.algorithm.rollout_correction.bypass_mode
        if bypass and not trainer.use_v1:  # which then rewrites its own copy of loss_mode
            raise UsageError(f"{name} needs verl's default trainer in bypass mode: set trainer.use_v1=true")
        if actor.policy_loss.loss_mode != self.name:
            raise UsageError(f"{name} is half selected: set {' '.join(self.overrides)}")
        for option, default in _REPLACED.items():
            if actor[option] != default:
                raise UsageError(
                    f"{_ACTOR}.{option} is an option of verl's own losses, which {name} replaces: remove it, "
                    "and say it in the estimator, as with ratio=clip(high=0.28)"
                )
        if self.plugin.needs_sampler and not bypass:
            raise UsageError(
                f"{name} takes ratios to the sampler: set algorithm.rollout_correction.bypass_mode=true"
            )
        once = actor.ppo_mini_batch_size >= config.data.train_batch_size and actor.ppo_epochs == 1
        if self.fresh_only and (bypass or not once):
            raise UsageError(
                f"verl cannot weigh stale samples for {self.fresh_only}, as in {name}: set "
                "ppo_mini_batch_size to train_batch_size, with one epoch and no bypass_mode"
            )
        self.plugin.expect(max(size, config.actor_rollout_ref.rollout.n))
        folder = trainer.resume_from_path if trainer.resume_mode == "resume_path" else None
        if trainer.resume_mode == "auto":
            folder = find_latest_ckpt_path(str(Path(trainer.default_local_dir).absolute()))
        if folder:
            self.plugin.load(Path(folder))
        self.started = True

    def _check_saving(self, trainer: Any) -> None:
        if trainer.save_freq <= 0 or not (self.plugin.learner or self.plugin.start.remembered):
            return
        named = trainer.get("checkpoint_callback_class") if trainer.use_v1 else None
        if not named or not issubclass(load_class_from_fqn(named), SaveEstimator):
            raise UsageError(
                f"what {self.estimator.name} learns would not be in the checkpoints: with verl's default "
                f"trainer, set trainer.checkpoint_callback_class={CALLBACK}, or a subclass of it"
            )

    def advantages(
        self, token_level_rewards: Tensor, response_mask: Tensor, index: Array, config: Any, **_: Any
    ) -> tuple[Tensor, Tensor]:
        mask, root = response_mask.bool().cpu().numpy(), config._get_root()
        groups = np.unique(np.asarray(index).astype(str), return_inverse=True)[1]
        # verl pads a batch with rows that have no token to train, under a prompt of their own.
        groups = np.where(np.bincount(groups, mask.any(1))[groups] > 0, groups, -1)
        first = not self.started
        if first:
            self._start(root, int(np.bincount(groups[groups >= 0], minlength=1).max()))
        paid = token_level_rewards.double().cpu().numpy()
        along_the_way = paid if np.count_nonzero(paid, axis=1).max() > 1 else None
        limit = root.data.max_response_length
        found = Round(self.plugin, Rollouts(paid.sum(1), groups, mask, limit, token_rewards=along_the_way))
        found.learn()
        if first:
            self._check_saving(root.trainer)
        weights = (
            found.advantages if self.divisor else len(mask) * (found.on_policy() - found.baselines[:, None])
        )
        spread = np.zeros(mask.shape, weights.dtype)
        spread[mask] = weights[np.arange(found.width) < found.lengths[:, None]]
        result = torch.from_numpy(spread).to(token_level_rewards)
        return result, result

    def policy_loss(
        self,
        old_log_prob: Tensor,
        log_prob: Tensor,
        advantages: Tensor,
        response_mask: Tensor,
        config: Any,
        rollout_is_weights: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, dict[str, float]]:
        estimator, whole = self.estimator, config.global_batch_info
        rows, tokens = int(whole["global_batch_size"]), max(int(whole["batch_num_tokens"]), 1)
        arrays = {"logprobs": log_prob, "old_logprobs": old_log_prob, "advantages": advantages}
        arrays["corrections"] = (
            torch.ones_like(advantages) if rollout_is_weights is None else rollout_is_weights
        )
        scores = compact(arrays, response_mask.bool(), response_mask.shape[1])
        given, corrections = scores.pop("advantages").double().cpu().numpy(), scores.pop("corrections")
        mask = np.arange(given.shape[1]) < response_mask.sum(1, keepdim=True).cpu().numpy()
        batch, signs = micro_batch(mask, scores), np.sign(given)[None]
        if self.divisor and self.plugin.loss:
            own = given if "token_advantages" in self.plugin.loss.names else given[:, :1]
            detached = {name: each.detach() for name, each in scores.items()}
            found = _ascent(self.plugin.loss, mask, own, detached, rows, tokens).tokens
            weights = torch.where(torch.as_tensor(mask, device=found.device), found, 0.0)
            weights = weights * _factors(mask, rows, tokens)[self.divisor]
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                terms = given[None] * estimator.factors(batch, signs)
                if self._penalises:
                    mean = tokens / rows if estimator.aggregation == BATCH_MEAN else 1.0
                    terms = terms + estimator.penalties(batch) * estimator.aggregation.shares(batch) / mean
            weights = torch.as_tensor(np.where(mask, terms[0], 0.0) / rows).to(scores["logprobs"])
        count = max(int(mask.sum()), 1)
        metrics = {
            "actor/pg_clipfrac": float(estimator.clipped(batch, signs).sum() / count),
            "actor/ppo_kl": float(-batch.log_ratio("current", "old").sum() / count),
        }
        return surrogate(weights * corrections, scores["logprobs"]) * whole["dp_size"], metrics


def _ascent(loss: TorchLoss, mask: Array, advantages: Array, scores: Any, rows: int, tokens: int) -> Any:
    """A loss on one micro-batch, of a batch that has so many rows and tokens."""
    places = np.arange(len(mask))
    call = BoundCall(
        loss, places, Batch(mask[None, None], np.zeros((1, 1, len(mask)))), advantages[None, None], 1.0
    )
    for name, total in (("total_rows", rows), ("total_tokens", tokens)):
        if name in call.inputs:
            call.inputs[name] = call.inputs[name] * 0 + total
    return call.ascent(scores, places)


def _factors(mask: Array, rows: int, tokens: int) -> dict[str, float]:
    return {"nothing": 1.0, "rows": len(mask) / rows, "tokens": float(mask.sum() / tokens)}
