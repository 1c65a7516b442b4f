"""Thirty right losses, each in the manner of one public codebase, and a bug for each.

A model wrote them from the formulas and calling conventions of those codebases, before the checks were
changed to suit them. None is a copy, and a bug here is no claim about the codebase that it is named for.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.audit.pairs import bug


def mean_of(x, mask, dim=None):
    return (x * mask).sum(dim) / mask.sum(dim)


def whiten(x, mask):
    centred = x - mean_of(x, mask)
    return centred * torch.rsqrt((centred**2 * mask).sum() / (mask.sum() - 1) + 1e-8)


def picked(logits, ids):
    return logits.log_softmax(-1).gather(-1, ids.unsqueeze(-1)).squeeze(-1)


def ppo(ratio, advantages, low=0.2, high=0.2):
    return torch.max(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))


@bug("means.repeat_interleave(num_generations)", "means.repeat(num_generations)")
def trl(per_token_logps, old_per_token_logps, ref_per_token_logps, completion_mask, rewards, num_generations):
    means, stds = rewards.view(-1, num_generations).mean(1), rewards.view(-1, num_generations).std(1)
    spread = stds.repeat_interleave(num_generations) + 1e-4
    advantages = (rewards - means.repeat_interleave(num_generations)) / spread
    gap = ref_per_token_logps - per_token_logps
    each = ppo((per_token_logps - old_per_token_logps).exp(), advantages[:, None])
    each = each + 0.04 * (gap.exp() - gap - 1)
    return ((each * completion_mask).sum(-1) / completion_mask.sum(-1).clamp(min=1.0)).mean()


@bug("torch.where(advantages < 0, dual, clipped)", "torch.where(advantages > 0, dual, clipped)")
def verl(old_log_prob, log_prob, advantages, response_mask, cliprange=0.2, clip_ratio_c=3.0):
    ratio = torch.clamp(log_prob - old_log_prob, -20, 20).exp()
    clipped = ppo(ratio, advantages, cliprange, cliprange)
    dual = torch.min(-advantages * clip_ratio_c, clipped)
    each = torch.where(advantages < 0, dual, clipped)
    loss = torch.where(response_mask.bool(), each, 0.0).sum() / (response_mask.sum() + 1e-8)
    return loss, mean_of(old_log_prob - log_prob, response_mask)


@bug("-torch.min(first, second)", "-torch.max(first, second)")
class OpenRlhf(nn.Module):
    def __init__(self, clip_eps_low: float = 0.2, clip_eps_high: float = 0.27):
        super().__init__()
        self.low, self.high = clip_eps_low, clip_eps_high

    def forward(self, log_probs, old_log_probs, advantages, action_mask=None):
        ratio = (log_probs - old_log_probs).exp()
        first, second = ratio * advantages, ratio.clamp(1 - self.low, 1 + self.high) * advantages
        return mean_of(-torch.min(first, second), action_mask, -1).mean()


@bug("(each * mask).sum() / total_tokens", "(each * mask).mean()")
def open_instruct(logprobs, old_logprobs, ref_logprobs, advantages, mask, total_tokens, beta=0.05):
    gap = (logprobs - ref_logprobs).clamp(-40, 40)
    each = ppo((logprobs - old_logprobs).exp(), advantages[:, None], 0.2, 0.272)
    each = each + beta * (torch.expm1(-gap) + gap)
    return (each * mask).sum() / total_tokens


@bug(
    '(data["prev_logprobs"] - data["generation_logprobs"])',
    '(data["generation_logprobs"] - data["prev_logprobs"])',
)
def nemo_rl(curr_logprobs, data, global_valid_toks):
    weight = (data["prev_logprobs"] - data["generation_logprobs"]).exp().nan_to_num(0.0, 0.0, 0.0)
    each = weight * ppo((curr_logprobs - data["prev_logprobs"]).exp(), data["advantages"])
    loss = (each * data["token_mask"]).sum() / (global_valid_toks + 1e-8)
    return loss, {"loss": loss.item()}


@bug("scores[row] - scores[rows].mean()", "scores[row] - scores[rows][1:].mean()")
def skyrl(token_rewards, mask, group_ids, epsilon=1e-6):
    scores, members = token_rewards.sum(-1), defaultdict(list)
    for row, group in enumerate(group_ids.tolist()):
        members[group].append(row)
    out = scores.clone()
    for rows in members.values():
        for row in rows if len(rows) > 1 else ():
            out[row] = (scores[row] - scores[rows].mean()) / (scores[rows].std() + epsilon)
    return out.unsqueeze(-1) * mask


@bug(
    "sum(x.sum() / m.sum().clamp(min=1) for x, m in rows) / len(sizes)",
    "mean_of(each[None], mask, -1).mean()",
)
def slime(logprobs, old_logprobs, token_advantages, mask, cu_seqlens, eps_clip=0.2):
    each = ppo((logprobs - old_logprobs).exp(), token_advantages, eps_clip, eps_clip) * mask
    sizes = cu_seqlens.diff().tolist()
    rows = zip(each.split(sizes), mask.split(sizes), strict=True)
    return sum(x.sum() / m.sum().clamp(min=1) for x, m in rows) / len(sizes)


@bug("running = advantage * live + running * (1 - live)", "running = advantage * live")
def areal(token_rewards, values, mask, discount=1.0, gae_lambda=0.95):
    running, following, out = 0.0, 0.0, []
    for t in reversed(range(mask.shape[1])):
        live = mask[:, t]
        advantage = token_rewards[:, t] + discount * (following + gae_lambda * running) - values[:, t]
        following = values[:, t] * live + following * (1 - live)
        running = advantage * live + running * (1 - live)
        out.append(running)
    return torch.stack(out[::-1], 1) * mask


@dataclass
class LossInputs:
    trainer_logprobs: torch.Tensor
    inference_logprobs: torch.Tensor
    advantages: torch.Tensor
    loss_mask: torch.Tensor


@dataclass
class MaskConfig:
    mask_low: float = 0.2
    mask_high: float = 0.2
    kl_tau: float = 1e-3


@bug("keep = inputs.loss_mask & ~far", "keep = ~far")
def prime_rl(inputs: LossInputs, loss_config: MaskConfig):
    gap = inputs.trainer_logprobs - inputs.inference_logprobs
    moved = inputs.trainer_logprobs.exp() - inputs.inference_logprobs.exp()
    far = torch.where(inputs.advantages > 0, moved > loss_config.mask_high, moved < -loss_config.mask_low)
    keep = inputs.loss_mask & ~far
    return (loss_config.kl_tau * inputs.loss_mask * gap**2 - keep * inputs.advantages * gap.exp()).sum()


@bug(
    "running = token_rewards[:, t] + gamma * running",
    "running = (token_rewards[:, t] + gamma * running) * mask[:, t]",
)
def roll(token_rewards, mask, gamma=1.0):
    returns, running = torch.zeros_like(token_rewards), 0.0
    for t in reversed(range(mask.shape[1])):
        running = token_rewards[:, t] + gamma * running
        returns[:, t] = running
    return whiten(returns, mask) * mask


@bug("torch.exp(gap) - gap - 1", "-gap")
def torchforge(logits, token_ids, ref_logprobs, advantages, mask, beta=0.1):
    logprobs = picked(logits, token_ids)
    gap = ref_logprobs - logprobs
    each = (logprobs - logprobs.detach()).exp() * advantages[:, None] - beta * (torch.exp(gap) - gap - 1)
    return -((each * mask).sum(1) / mask.sum(1).clamp(min=1.0)).mean()


@bug("logits[:, :-1] / temperature", "logits[:, :-1]")
def nano_aha_moment(logits, token_ids, mask, token_advantages, total_tokens, temperature):
    logprobs = picked(logits[:, :-1] / temperature, token_ids[:, 1:])
    return (-logprobs * token_advantages[:, 1:] * mask[:, 1:]).sum() / total_tokens


@bug("cap).detach()", "cap)")
def openpipe_art(logprobs, old_logprobs, token_advantages, mask, cap=5.0):
    old = torch.where(old_logprobs.isnan(), logprobs.detach(), old_logprobs)
    weight = torch.clip((logprobs - old).exp(), 0, cap).detach()
    return -(weight * token_advantages * logprobs * mask).sum() / (mask.sum() + 1e-6)


class PpoStats(NamedTuple):
    loss: torch.Tensor
    policy_loss: torch.Tensor


@bug("torch.maximum(", "torch.minimum(")
class Torchtune(nn.Module):
    def __init__(self, epsilon=0.1, value_clip_range=0.2, value_coeff=0.1):
        super().__init__()
        self.epsilon, self.range, self.coeff = epsilon, value_clip_range, value_coeff

    def forward(self, pi_old_logprobs, pi_logprobs, advantages, old_values, values, returns, loss_mask):
        ratios = (pi_logprobs - pi_old_logprobs).exp()
        policy = mean_of(ppo(ratios, advantages, self.epsilon, self.epsilon), loss_mask)
        near = values.clamp(old_values - self.range, old_values + self.range)
        errors = torch.maximum((values - returns) ** 2, (near - returns) ** 2)
        return PpoStats(policy + self.coeff * 0.5 * mean_of(errors, loss_mask), policy.detach())


@bug("logprobs - sampler_logprobs", "sampler_logprobs - logprobs")
def tinker(logprobs, sampler_logprobs, token_advantages, mask):
    return -(torch.exp(logprobs - sampler_logprobs) * token_advantages * mask).sum()


@bug("(gap * mask).sum(-1) / lengths", "gap.sum(-1) / lengths")
def ms_swift(logprobs, old_logprobs, advantages, mask, epsilon=3e-4, epsilon_high=4e-4):
    gap, lengths = logprobs - old_logprobs, mask.sum(-1).clamp(min=1.0)
    ratio = ((gap * mask).sum(-1) / lengths).exp().unsqueeze(-1)
    each = ppo(ratio, advantages.unsqueeze(1), epsilon, epsilon_high)
    return ((each * mask).sum(-1) / lengths).mean()


@bug("1 + epsilon_high", "1 + epsilon_low")
def unsloth(logits, old_logprobs, token_ids, mask, advantages, epsilon_low=0.2, epsilon_high=0.28):
    logits = logits.to(torch.float32)
    new = logits.gather(-1, token_ids[..., None])[..., 0] - logits.logsumexp(-1)
    ratio, advantages = torch.where(mask > 0, new - old_logprobs, 0.0).exp(), advantages.unsqueeze(1)
    each = -torch.min(ratio * advantages, ratio.clamp(1 - epsilon_low, 1 + epsilon_high) * advantages)
    return (each * mask).sum() / (len(mask) * 256), mask.sum(1).mean()


@bug("policy - entropy_coeff", "policy + entropy_coeff")
def torchrl(logprobs, old_logprobs, token_advantages, entropies, mask, entropy_coeff=0.01):
    keep = mask.bool()
    weight = (logprobs - old_logprobs)[keep]
    gains = torch.stack([weight.exp(), weight.clamp(np.log(0.8), np.log(1.2)).exp()]) * token_advantages[keep]
    policy = -gains.min(0).values.mean()
    return {"loss": policy - entropy_coeff * entropies[keep].mean(), "ess": weight.exp().mean().detach()}


@bug("reward = rewards - kl_coef * kl.detach()", "reward = rewards - kl_coef * kl")
def oat(logprobs, ref_logprobs, mask, rewards, group_size, kl_coef=0.05):
    kl = ((logprobs - ref_logprobs) * mask).sum(1)
    reward = rewards - kl_coef * kl.detach()
    groups = reward.reshape(-1, group_size)
    advantages = (groups - (groups.sum(1, keepdim=True) - groups) / (group_size - 1)).flatten()
    return -(advantages * (logprobs * mask).sum(1)).mean()


@bug("/ total_tokens", "/ mask[rows, 1:].sum() / (len(mask) / micro_batch_size)")
def grpo_zero(model, optimizer, token_ids, mask, advantages, micro_batch_size=2, max_grad_norm=1.0):
    total_tokens = mask.sum()  # fmt: skip
    for rows in mask.sum(1).argsort().split(micro_batch_size):
        logits = model(token_ids[rows, :-1]).float()
        logprobs = -F.cross_entropy(logits.transpose(1, 2), token_ids[rows, 1:], reduction="none")
        loss = -(logprobs * advantages[rows, None] * mask[rows, 1:]).sum() / total_tokens
        loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    return {"loss": loss.item(), "grad_norm": norm.item()}


@bug(
    "(loss / gradient_accumulation_steps).backward()",
    "loss.backward(); optimizer.zero_grad(); loss = loss * 0",
)
def cs336(model, optimizer, input_ids, response_mask, advantages, gradient_accumulation_steps=2):
    optimizer.zero_grad()
    pieces = (x.chunk(gradient_accumulation_steps) for x in (input_ids, response_mask, advantages))
    for ids, mask, advantage in zip(*pieces, strict=True):
        logprobs = picked(model(input_ids=ids).logits[:, :-1], ids[:, 1:])
        loss = mean_of(-advantage[:, None] * logprobs, mask[:, 1:], -1).mean()
        (loss / gradient_accumulation_steps).backward()
    optimizer.step()


@bug("loss = mean_of(each, mask, 1).mean()", "loss = mean_of(each, mask, 1).mean() / len(mask)")
def simple_grpo(logprobs, old_logprobs, advantages, mask, clip_param=0.2):
    each = ppo((logprobs - old_logprobs).exp(), advantages[:, None], clip_param, clip_param)
    loss = mean_of(each, mask, 1).mean()
    loss.backward()
    return loss.item()


@dataclass
class Experience:
    action_log_probs: torch.Tensor
    log_probs_ref: torch.Tensor
    advantages: torch.Tensor
    action_mask: torch.Tensor
    sequences: torch.Tensor | None = None


@bug("gap = experience.log_probs_ref - log_probs", "gap = log_probs - experience.log_probs_ref")
class TinyGrpo(nn.Module):
    def __init__(self, clip_eps: float = 0.2, kl_weight: float = 0.01):
        super().__init__()
        self.clip_eps, self.kl_weight = clip_eps, kl_weight

    def forward(self, log_probs: torch.Tensor, experience: Experience):
        gap = experience.log_probs_ref - log_probs
        gap = gap * experience.action_mask
        ratio = (log_probs - experience.action_log_probs).exp()
        each = ppo(ratio, experience.advantages, self.clip_eps, self.clip_eps)
        return mean_of(each + self.kl_weight * (gap.exp() - gap - 1), experience.action_mask, -1).mean()


@bug("keep = (ends.cumsum(1) - ends) == 0", "keep = token_ids != pad_id")
def nanochat(logprobs, token_ids, rewards, group_size, pad_id, eos_id):
    ends = (token_ids == eos_id).long()
    keep = (ends.cumsum(1) - ends) == 0
    groups = rewards.view(-1, group_size)
    advantages = (groups - groups.mean(1, keepdim=True)).view(-1, 1)
    return -(logprobs * advantages * keep).sum() / keep.sum().clamp(min=1)


@bug("/ keep.sum().clamp(min=1)", "/ mask.sum().clamp(min=1)")
def paddleformers(logprobs, token_ids, advantages, mask, eos_id):
    keep = mask * (token_ids != eos_id)
    return -(advantages[:, None] * logprobs * keep).sum() / keep.sum().clamp(min=1)


@bug("kept.view(-1)[chosen] = 0", "kept.view(-1)[chosen] = 0; mask = torch.ones_like(mask)")
def entropy_mechanism(logprobs, old_logprobs, token_advantages, mask, clip_cov_ratio=0.05):
    centred = (token_advantages - mean_of(token_advantages, mask)) * (logprobs - mean_of(logprobs, mask))
    candidates = ((centred.detach() > 0.5) & (centred.detach() < 5) & (mask > 0)).view(-1).nonzero()[:, 0]
    chosen = candidates[torch.randperm(len(candidates))[: max(int(clip_cov_ratio * mask.sum()), 1)]]
    kept = torch.ones_like(mask)
    kept.view(-1)[chosen] = 0
    return mean_of(kept * ppo((logprobs - old_logprobs).exp(), token_advantages), mask)


@bug("mean_of(logprobs.detach(), mask, 1)", "logprobs.detach().mean(1)")
def intuitor(logprobs, mask, rewards, group_size):
    certainty = mean_of(logprobs.detach(), mask, 1).view(-1, group_size)
    advantages = (certainty - certainty.mean(1, keepdim=True)) / (certainty.std(1, keepdim=True) + 1e-4)
    return -mean_of(advantages.view(-1, 1) * logprobs, mask), {"accuracy": rewards.mean()}


@bug("loss = mean_of(each, mask)", "loss = mean_of(each, mask) / mask.sum()")
def easydistill(logits, teacher_logits, mask):
    each = F.kl_div(logits.log_softmax(-1), teacher_logits.softmax(-1), reduction="none").sum(-1)
    loss = mean_of(each, mask)
    return loss, each.detach()


@bug("variance.sqrt()", "variance.clamp(min=1e-6).sqrt()")
def rllm(rewards, group_ids):
    peers = (group_ids[:, None] == group_ids).to(rewards)
    count = peers.sum(1)
    centred = rewards - peers @ rewards / count
    variance = peers @ centred**2 / (count - 1).clamp(min=1)
    return torch.where(count > 1, centred / (variance.sqrt() + 1e-6), rewards)


@bug("errors.sum() / total_tokens", "errors.sum() / mask.sum()")
def trlx(logprobs, old_logprobs, token_advantages, values, returns, mask, total_tokens, vf_coef=1.0):
    policy = (ppo(((logprobs - old_logprobs) * mask).exp(), token_advantages) * mask).sum() / total_tokens
    errors = 0.5 * (values - returns) ** 2 * mask
    return policy + vf_coef * errors.sum() / total_tokens
