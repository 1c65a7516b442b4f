"""Twenty right losses, each with a bug, written without sight of the checks. The labels are model-labelled.

Each function builds the right loss from False and the wrong one from True.
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from tests.audit.pairs import PAIRS, Pair

#: Bugs that show only under a set-up that has to be declared.
NEEDS_DECLARING = {"dict_batch_token_mean"}


def pair(build):
    PAIRS["second"][build.__name__] = Pair(build(False), build(True), build.__name__ not in NEEDS_DECLARING)
    return build


def row_mean(values, mask):
    return (values * mask).sum(-1) / mask.sum(-1).clamp(min=1)


def clipped(ratio, advantages, low=0.2, high=0.2):
    return torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


@pair
def module_with_max_for_min(bug):
    class PolicyLoss(nn.Module):
        def __init__(self, clip_eps=0.2):
            super().__init__()
            self.clip_eps = clip_eps

        def forward(self, log_probs, old_log_probs, advantages, action_mask):
            ratio, gain = (log_probs - old_log_probs).exp(), advantages.unsqueeze(-1)
            both = ratio * gain, ratio.clamp(1 - self.clip_eps, 1 + self.clip_eps) * gain
            return row_mean(-(torch.max if bug else torch.min)(*both), action_mask).mean()

    return PolicyLoss()


@pair
def groups_read_down_the_columns(bug):
    def loss(per_token_logps, completion_mask, rewards, group_size):
        table = rewards.view(group_size, -1).T if bug else rewards.view(-1, group_size)
        scores = (table - table.mean(1, keepdim=True)) / (table.std(1, keepdim=True) + 1e-4)
        scores = (scores.T if bug else scores).reshape(-1, 1)
        return -row_mean((per_token_logps - per_token_logps.detach()).exp() * scores, completion_mask).mean()

    return loss


@pair
def k3_with_its_sign_turned(bug):
    def loss(logprobs, old_logprobs, ref_logprobs, mask, advantages, kl_coef=0.05):
        gap = ref_logprobs - logprobs
        penalty = kl_coef * (gap.exp() - gap - 1)
        gain = clipped((logprobs - old_logprobs).exp(), advantages[:, None])
        return -row_mean(gain + penalty if bug else gain - penalty, mask).mean()

    return loss


@pair
def sequence_ratio_over_padding(bug):
    def loss(log_prob, old_log_prob, response_mask, advantages):
        moved = log_prob - old_log_prob
        ratio = (moved.mean(-1) if bug else row_mean(moved, response_mask)).exp()
        return -clipped(ratio, advantages, 0.05, 0.06).mean()

    return loss


@pair
def cispo_weight_not_detached(bug):
    def loss(logprobs, old_logprobs, mask, advantages, total_tokens):
        weight = (logprobs - old_logprobs).exp().clamp(max=5.0)
        weight = weight if bug else weight.detach()
        return -(weight * advantages[:, None] * logprobs * mask).sum() / total_tokens

    return loss


@pair
def dataclass_with_ratio_upside_down(bug):
    @dataclass
    class Experience:
        old_log_probs: torch.Tensor
        advantages: torch.Tensor
        action_mask: torch.Tensor

    def loss(log_probs, experience: Experience):
        moved = log_probs - experience.old_log_probs
        gain = clipped((-moved if bug else moved).exp(), experience.advantages[:, None])
        return -row_mean(gain, experience.action_mask).mean()

    return loss


@pair
def dict_batch_token_mean(bug):
    def loss(logprobs, batch):
        gain = clipped((logprobs - batch["old_logprobs"]).exp(), batch["advantages"][:, None], 0.2, 0.28)
        count = batch["mask"].sum() if bug else batch["total_tokens"]
        return {"loss": -(gain * batch["mask"]).sum() / count, "gain": gain.mean().item()}

    return loss


@pair
def leave_one_out_with_kl_attached(bug):
    def loss(logprobs, ref_logprobs, mask, rewards, group_size, beta=0.1):
        kl = ((logprobs - ref_logprobs) * mask).sum(1)
        paid = (rewards - beta * (kl if bug else kl.detach())).view(-1, group_size)
        baseline = (paid.sum(1, keepdim=True) - paid) / (group_size - 1)
        return -((paid - baseline).flatten() * (logprobs * mask).sum(1)).mean()

    return loss


@pair
def advantages_broadcast_over_rows(bug):
    def loss(logprobs, mask, advantages):
        totals = (logprobs * mask).sum(-1, keepdim=bug)
        return -(totals * advantages).mean()

    return loss


@pair
def softmax_over_positions(bug):
    def loss(logits, token_ids, mask, advantages):
        scored = logits.log_softmax(1 if bug else -1).gather(-1, token_ids[..., None])[..., 0]
        return -row_mean(scored * advantages[:, None], mask).mean()

    return loss


@pair
def cross_entropy_without_temperature(bug):
    def loss(logits, token_ids, mask, advantages, temperature):
        scaled = logits if bug else logits / temperature
        surprise = functional.cross_entropy(scaled.transpose(1, 2), token_ids, reduction="none")
        return (surprise * mask * advantages[:, None]).sum(1).mean()

    return loss


@pair
def entropy_detached(bug):
    def loss(logprobs, old_logprobs, entropies, mask, advantages, entropy_coeff=0.01):
        bonus = entropy_coeff * (entropies.detach() if bug else entropies)
        return -row_mean(clipped((logprobs - old_logprobs).exp(), advantages[:, None]) + bonus, mask).mean()

    return loss


@pair
def upper_clip_never_used(bug):
    class Loss:
        def __init__(self, eps_low=0.2, eps_high=0.28):
            self.eps_low, self.eps_high = eps_low, eps_high

        def __call__(self, logprobs, old_logprobs, loss_mask, advantages, total_tokens):
            high = self.eps_low if bug else self.eps_high
            gain = clipped((logprobs - old_logprobs).exp(), advantages[:, None], self.eps_low, high)
            return -(gain * loss_mask).sum() / total_tokens

    return Loss


@pair
def returns_summed_forwards(bug):
    def loss(logprobs, token_rewards, mask):
        paid = token_rewards * mask
        returns = paid.cumsum(1) if bug else paid.flip(1).cumsum(1).flip(1)
        return -(returns * logprobs * mask).sum(1).mean()

    return loss


@pair
def gae_bootstraps_from_padding(bug):
    def advantages(token_rewards, values, mask, gamma=1.0, lam=0.95):
        running, ahead, out = 0.0, 0.0, []
        for t in reversed(range(mask.shape[1])):
            step = token_rewards[:, t] + gamma * ahead - values[:, t] + gamma * lam * running
            keep = 1.0 if bug else mask[:, t]
            running, ahead = keep * step + (1 - keep) * running, keep * values[:, t] + (1 - keep) * ahead
            out.append(running)
        return torch.stack(out[::-1], 1) * mask

    return advantages


@pair
def deviation_without_epsilon(bug):
    def advantages(rewards, group_ids):
        out = torch.zeros_like(rewards)
        for group in group_ids.unique():
            own = rewards[group_ids == group]
            out[group_ids == group] = (own - own.mean()) / (own.std(correction=0) + (0 if bug else 1e-4))
        return out

    return advantages


@pair
def mask_shifted_by_one(bug):
    def loss(new_logprobs, old_logprobs, mask, advantages):
        keep = functional.pad(mask[:, :-1], (1, 0)) if bug else mask
        gain = clipped((new_logprobs - old_logprobs).exp(), advantages[:, None])
        return -(gain * keep).sum() / (len(mask) * 256)

    return loss


@pair
def sampler_weight_upside_down(bug):
    def loss(logprobs, old_logprobs, rollout_logprobs, mask, advantages, total_tokens):
        gap = old_logprobs - rollout_logprobs
        weight = (-gap if bug else gap).exp().clamp(max=2.0)
        gain = clipped((logprobs - old_logprobs).exp(), advantages[:, None])
        return -(weight * gain * mask).sum() / total_tokens

    return loss


@pair
def critic_keeps_the_smaller_error(bug):
    def loss(values, old_values, returns, mask):
        held = old_values + (values - old_values).clamp(-0.2, 0.2)
        errors = (values - returns) ** 2, (held - returns) ** 2
        return 0.5 * row_mean((torch.min if bug else torch.max)(*errors), mask).mean()

    return loss


@pair
def update_that_clears_each_micro_batch(bug):
    def update(model, optimizer, token_ids, mask, advantages):
        optimizer.zero_grad()
        for rows in torch.arange(len(token_ids)).split(2):
            if bug:
                optimizer.zero_grad()
            logits = model(token_ids[rows]).logits[:, :-1]
            scored = logits.log_softmax(-1).gather(-1, token_ids[rows, 1:, None])[..., 0]
            loss = -(scored * mask[rows, 1:] * advantages[rows, None]).sum() / mask[:, 1:].sum()
            loss.backward()
        optimizer.step()

    return update
