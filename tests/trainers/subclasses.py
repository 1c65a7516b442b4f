"""Trainers as users write them: each changes one thing in TRL's."""

from dataclasses import dataclass
from pathlib import Path

import torch
from trl import DPOTrainer, GRPOConfig, GRPOTrainer


@dataclass
class ScaledConfig(GRPOConfig):
    loss_scale: float = 1.0


class Scaled(GRPOTrainer):
    def __init__(self, *args, boost=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.boost = boost

    def _compute_loss(self, model, inputs):
        return self.boost * self.args.loss_scale * super()._compute_loss(model, inputs)


class SkipsEos(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        mask = inputs["completion_mask"] * (inputs["completion_ids"] != self.processing_class.eos_token_id)
        return super()._compute_loss(model, {**inputs, "completion_mask": mask})


class ForgetsBeta(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        self.beta = 0.0
        return super()._compute_loss(model, inputs)


class ClipsSymmetrically(GRPOTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.epsilon_high = self.epsilon_low


class Reinforce(GRPOTrainer):
    """A whole loss of its own, with no use for the KL, clipping or loss_type options."""

    def compute_loss(self, model, inputs, **kwargs):
        tokens, mask = inputs["completion_ids"], inputs["completion_mask"]
        logits = model(torch.cat([inputs["prompt_ids"], tokens], 1)).logits[:, -tokens.shape[1] - 1 : -1]
        logprobs = (logits / self.temperature).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        loss = -((logprobs * mask).sum(1) * inputs["advantages"]).mean()
        return loss / self.current_gradient_accumulation_steps


class KeepsALog(GRPOTrainer):
    def __init__(self, *args, note=1, **kwargs):
        super().__init__(*args, **kwargs)
        Path("notes.txt").write_text(str(note))


class NeedsAColumn(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        return super()._generate_and_score_completions([row for row in inputs if row["difficulty"]])


class ReadsTheNextPosition(GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, keep, *args, **kwargs):
        table = (model(input_ids).logits[:, -keep:] / self.temperature).log_softmax(-1)
        chosen = table.gather(-1, input_ids[:, -keep:, None])[..., 0]
        return chosen, torch.zeros_like(chosen), None


class SamplesElsewhere(GRPOTrainer):
    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        return [[self.processing_class.eos_token_id]] * len(prompt_ids), None, None


class HalvedDpo(DPOTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) / 2


class NegatedDpo(DPOTrainer):
    def compute_loss(self, *args, **kwargs):
        return -super().compute_loss(*args, **kwargs)


class CentresOnEachRank(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        prompts, advantages = batch["prompt_ids"][:, 0], batch["advantages"]
        same = (prompts[:, None] == prompts).float()
        return {**batch, "advantages": advantages - same @ advantages / same.sum(1)}


class PortedTokenMean(GRPOTrainer):
    """A port that divides by each micro-batch's own tokens."""

    def _compute_loss(self, model, inputs):
        own = inputs["completion_mask"].sum() * self.current_gradient_accumulation_steps
        return super()._compute_loss(model, inputs) * inputs["num_items_in_batch"] / own
