"""A `GRPOTrainer` whose loss is an estimator's. TRL still samples, scores, runs the model and logs."""

from __future__ import annotations

import copy
import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from trl import GRPOConfig, GRPOTrainer

from rl4llm.errors import UsageError
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.kl import kl_term
from rl4llm.estimators.ratios.importance import Masked, Truncated
from rl4llm.trainers.plugin.rounds import Rollouts, Round, padded
from rl4llm.trainers.plugin.state import Plugin
from rl4llm.trainers.plugin.torch_loss import refusal

#: Options of TRL's own loss, each with what takes its place in an estimator.
REPLACED = {
    "loss_type": "its name, such as dr-grpo",
    "scale_rewards": "its name: dr-grpo and rloo do not scale",
    "epsilon": "ratio=clip(low=0.2, high=0.2)",
    "epsilon_high": "ratio=clip(high=0.28)",
    "delta": "ratio=clip(dual=3)",
    "importance_sampling_level": "ratio=gspo",
    "off_policy_mask_threshold": "ratio=off-policy-mask(delta=0.5)",
    "top_entropy_quantile": "top-entropy(share=0.2)",
    "multi_objective_aggregation": "a function of reward_parts",
    **dict.fromkeys(("entropy_coef", "use_adaptive_entropy"), "entropy_bonus=0.01"),
    **{f"sapo_temperature_{side}": f"ratio=sapo(tau_{side}=1)" for side in ("pos", "neg")},
    **{f"vespo_{name}": f"vespo({name}=2)" for name in ("k_pos", "k_neg", "lambda_pos", "lambda_neg")},
}
_ROW = "rl4llm_row"
_INPUTS = {
    "old_logprobs": "old_per_token_logps",
    "ref_logprobs": "ref_per_token_logps",
    "sampler_logprobs": "sampling_per_token_logps",
}


def subclass(estimator: Estimator, base: type | None) -> type:
    if base is not None and not (isinstance(base, type) and issubclass(base, GRPOTrainer)):
        raise UsageError(f"base must be a subclass of GRPOTrainer, not {base!r}")
    Plugin(estimator, "TRL")  # to refuse it before a model is loaded
    bases = (EstimatorTrainer, base) if base not in (None, GRPOTrainer) else (EstimatorTrainer,)
    return type("EstimatorTrainer", bases, {"estimator": estimator})  # type: ignore[arg-type]


def configured(estimator: Estimator, args: Any) -> Estimator:
    """The estimator with what the config adds to it. An option that it would ignore is refused."""
    for field in dataclasses.fields(GRPOConfig):
        if field.name in REPLACED and getattr(args, field.name) != field.default:
            raise UsageError(
                f"{field.name} is an option of TRL's own loss, which {estimator.name} replaces: remove it "
                f"from the config, and say it in the estimator, as with {REPLACED[field.name]}"
            )
    plugin = Plugin(estimator, "TRL")
    changes: dict[str, Any] = {}
    if args.beta and not (estimator.kl and args.beta == estimator.beta):
        if plugin.needs_reference or estimator.whole_loss:
            raise UsageError(
                f"the config has beta={args.beta:g}, and the KL term is for {estimator.name} to set: remove "
                "beta from the config"
            )
        changes["kl"] = kl_term("k3-ratio-loss" if args.use_bias_correction_kl else "k3-loss", args.beta)
    if args.use_vllm and args.vllm_importance_sampling_correction and not plugin.needs_sampler:
        level, _, kind = args.vllm_importance_sampling_mode.partition("_")
        cap = getattr(args, "vllm_importance_sampling_clip_max", None)
        floor = getattr(args, "vllm_importance_sampling_clip_min", None)
        rule = Masked if kind == "mask" else Truncated
        changes["correction"] = rule(math.inf if cap is None else cap, floor or 0.0, level=level)
    if args.mask_truncated_completions and not estimator.whole_loss:
        changes["mask_truncated"] = True
    return dataclasses.replace(estimator, **changes) if changes else estimator


class _Scored(Exception):
    """Leaves TRL's loss once the model has run."""


class EstimatorTrainer(GRPOTrainer):  # type: ignore[misc]
    """Get a subclass from `rl4llm.trl_trainer`."""

    estimator: ClassVar[Estimator]

    def __init__(
        self, model: Any, reward_funcs: Any = None, args: Any = None, *more: Any, **named: Any
    ) -> None:
        args = GRPOConfig() if args is None else copy.copy(args)
        self.plugin = Plugin(configured(self.estimator, args), "TRL")
        self.plugin.expect(args.num_generations)
        if self.plugin.needs_reference:
            args.beta = self.plugin.estimator.beta or 1.0  # so that TRL scores tokens under the reference
        if self.plugin.estimator.mask_truncated:
            args.mask_truncated_completions = False  # or their lengths would be lost
        if self.plugin.loss and not self.estimator.code.knows_groups and self.estimator.sees_groups:  # type: ignore[attr-defined]
            warnings.warn(
                f"{self.estimator.name} names neither group_size nor group_ids, so it takes the whole batch "
                "for one group. If it is written for one group, pass groups_per_batch=1.",
                stacklevel=2,
            )
        super().__init__(model, reward_funcs, args, *more, **named)
        self.loss_type = "sapo"  # for which TRL logs no clipping of its own
        self._rounds: dict[bool, Round] = {}
        """The latest for training, and for evaluation."""
        self._shown_at: int | None = None
        self._weighed = 0
        """How many micro-batches have been trained on since the last round began."""
        self._scores: dict[str, Tensor] | None = None
        self._only_score = False

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Any:
        ends = {
            *getattr(self, "eos_token_ids", ()),
            self._tokenizer.eos_token_id,
            self._tokenizer.pad_token_id,
        }
        self._truncated = np.array([ids[-1] not in ends for ids in completion_ids_list])
        self._rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        return self._rewards

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch, training = super()._generate_and_score_completions(inputs), self.model.training
        mask = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool().cpu().numpy()
        masks, truncated = zip(*gather_object([(mask, self._truncated)]), strict=True)
        parts = self._rewards.double().cpu().numpy() * self.reward_weights.double().cpu().numpy()
        size = self.num_generations if training else self.num_generations_eval
        rollouts = Rollouts(
            rewards=np.where(np.isnan(parts).all(1), np.nan, np.nansum(parts, 1)),
            groups=np.arange(len(parts)) // size,
            mask=np.concatenate([padded(each, max(x.shape[1] for x in masks)) for each in masks]),
            limit=self.max_completion_length,
            truncated=np.concatenate(truncated),
            parts=np.nan_to_num(parts),
        )
        found = self._rounds[training] = Round(self.plugin, rollouts)
        if training:
            self._shown_at, self._weighed = None, 0
        if not self.plugin.reads and not self.plugin.loss:
            logged = self._logs["advantages"]
            for back in range(1, min(len(logged), len(parts)) + 1):
                logged[-back] = float(found.advantages[-back, 0])
        first = sum(map(len, masks[: self.accelerator.process_index]))
        return batch | {_ROW: torch.arange(first, first + len(mask), device=batch["completion_mask"].device)}

    def _get_per_token_logps_and_entropies(self, *args: Any, **named: Any) -> Any:
        """Inside the loss the gradient is kept for the estimator. TRL goes on without it, for its logs."""
        if self._scores is None:
            return super()._get_per_token_logps_and_entropies(*args, **named)
        wanted = self.plugin.differentiates_entropies
        # Early releases give the entropies a gradient only under this flag, which also adds their own bonus.
        with mock.patch.object(self, "_entropy_bonus_enabled", wanted, create=True):
            logprobs, entropies, *others = super()._get_per_token_logps_and_entropies(*args, **named)
        if wanted and logprobs.requires_grad and not entropies.requires_grad:
            raise refusal(self.plugin.estimator, "this release of TRL", "the entropies' gradient")
        self._scores |= {"logprobs": logprobs, "entropies": entropies}
        if self._only_score:
            raise _Scored
        return logprobs.detach(), entropies.detach(), *others

    def _score(self, model: Any, inputs: Any, only: bool) -> tuple[dict[str, Tensor], Tensor | None]:
        """A micro-batch's scores, and TRL's own loss unless `only` the scores are wanted."""
        scores = {name: inputs[key] for name, key in _INPUTS.items() if key in inputs}
        self._scores, self._only_score, loss = scores, only, None
        try:
            loss = self._compute_loss(model, inputs)
        except _Scored:
            pass
        finally:
            self._scores = None
        if "sampler_logprobs" in scores:  # vLLM gives none for some tokens
            sampled, old = scores["sampler_logprobs"], scores.get("old_logprobs", scores["logprobs"].detach())
            scores["sampler_logprobs"] = torch.where(sampled.isnan(), old, sampled)
        return scores, loss

    def _show_all(self, model: Any, found: Round, batches: list[Any]) -> None:
        """Score every micro-batch of the round on every rank, under the weights of this step."""
        width, pieces = found.rollouts.mask.shape[1], []
        for inputs in batches:
            with torch.no_grad():
                scores = self._score(model, inputs, only=True)[0]
            scores = {name: each.float() for name, each in scores.items()}
            scores |= {"tokens": inputs["completion_ids"]} if "tokens" in self.plugin.reads else {}
            arrays = {name: padded(each.cpu().numpy(), width) for name, each in scores.items()}
            pieces.append({**arrays, _ROW: inputs[_ROW].cpu().numpy()})
        pieces = gather_object(pieces)
        joined = {name: np.concatenate([each[name] for each in pieces]) for name in pieces[0]}
        order = joined.pop(_ROW).argsort()
        found.show({name: torch.from_numpy(each[order]) for name, each in joined.items()})

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        if return_outputs:
            raise ValueError("The GRPOTrainer does not support returning outputs")
        training = self.model.training
        found = self._rounds[training]
        if self.plugin.reads and not (training and self._shown_at == self.state.global_step):
            self._show_all(model, found, self._buffered_inputs if training else [inputs])
            self._shown_at = self.state.global_step if training else self._shown_at
        scores, theirs = self._score(model, inputs, only=False)
        rows = inputs[_ROW].cpu().numpy()
        loss, clipped = found.loss(rows, scores)
        self._weighed += training
        if training and self.plugin.learner and self._weighed == self.args.steps_per_generation:
            found.learn(np.sum(gather_object([found.norms]), axis=0))
        counts = self.accelerator.reduce(loss.new_tensor([clipped, found.lengths[rows].sum()]), "sum")
        share = (counts[0] / counts[1].clamp(min=1)).item()
        self._metrics["train" if training else "eval"]["clip_ratio/region_mean"].append(share)
        # Ranks' gradients are averaged, and an optimiser step need not be one round.
        loss = loss * self.accelerator.num_processes
        if training:
            loss = loss * self.args.steps_per_generation / self.current_gradient_accumulation_steps
        if theirs is not None and theirs.requires_grad:  # a mixture of experts' auxiliary loss
            loss = loss + theirs - theirs.detach()
        return loss

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial=trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            self.plugin.save(folder)
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.plugin.load(Path(checkpoint))
