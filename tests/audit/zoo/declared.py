"""Right code of unusual shapes. Some of it is right only given a declaration, which `NEEDS` holds."""

import torch
import torch.nn.functional as F

from tests.audit.zoo.parts import clipped, k3, masked_mean, scores_of

NEEDS = {
    "gae_padded_on_the_left": {"padding": "left", "single_turn": True},
    "gae_of_one_turn": {"single_turn": True},
    "mask_from_its_own_pad_id": {"pad_id": 151643, "eos_id": 151645},
}


def _gae(token_rewards, values, lam):
    advantages, running, following = torch.zeros_like(values), 0.0, 0.0
    for t in reversed(range(values.shape[1])):
        running = token_rewards[:, t] + following - values[:, t] + lam * running
        advantages[:, t], following = running, values[:, t]
    return advantages


def gae_padded_on_the_left(token_rewards, values, mask, lam=0.95):
    return _gae(token_rewards, values, lam) * mask


def gae_of_one_turn(token_rewards, values, mask, lam=0.95):
    return _gae(token_rewards, values * mask, lam) * mask


def mask_from_its_own_pad_id(logprobs, token_ids, advantages, pad_id):
    return -masked_mean(advantages[:, None] * logprobs, token_ids != pad_id, 1).mean()


def share_of_rows(
    logprobs, old_logprobs, ref_logprobs, advantages, mask, total_tokens, total_rows, beta=1e-3
):
    policy = (clipped((logprobs - old_logprobs).exp(), advantages[:, None]) * mask).sum() / total_tokens
    return policy + beta * masked_mean(k3(logprobs, ref_logprobs), mask, 1).mean() * len(mask) / total_rows


def ppo_in_bfloat16(logprobs, old_logprobs, advantages, mask):
    ratio = (logprobs.bfloat16() - old_logprobs.to(torch.bfloat16)).exp()
    return masked_mean(clipped(ratio, advantages[:, None].bfloat16()), mask.bfloat16(), 1).mean()


def dppo(logprobs, sampler_logprobs, token_advantages, mask, total_tokens, limit=0.2):
    moved = (logprobs.exp() - sampler_logprobs.exp()) * token_advantages.sign()
    kept = mask * (moved <= limit)
    return -((logprobs - sampler_logprobs).exp() * token_advantages * kept).sum() / total_tokens


def baseline_from_the_old_policy(logprobs, old_logprobs, rewards, mask, group_size):
    """Each reward is weighted by its score's squared norm so far, which the old probabilities bound."""
    norms = ((1 - old_logprobs.exp()) ** 2 * mask).sum(1).view(-1, group_size) + 1e-8
    groups = rewards.view(-1, group_size)
    advantages = groups - (norms * groups).sum(1, keepdim=True) / norms.sum(1, keepdim=True)
    return masked_mean(clipped((logprobs - old_logprobs).exp(), advantages.view(-1, 1)), mask)


def _centred(rewards, group_ids, votes):
    peers = (group_ids[:, None] == group_ids) * votes
    return rewards - peers @ rewards / peers.sum(1)


def a_vote_for_each_row(logprobs, mask, rewards, group_ids, trajectory_ids):
    advantages = _centred(rewards, group_ids, torch.ones_like(rewards))
    return -(advantages * masked_mean(logprobs, mask, 1)).mean()


def a_vote_for_each_trajectory(logprobs, mask, rewards, group_ids, trajectory_ids):
    votes = 1 / (trajectory_ids[:, None] == trajectory_ids).to(rewards).sum(1)
    return -(votes * _centred(rewards, group_ids, votes) * masked_mean(logprobs, mask, 1)).sum() / votes.sum()


def critic_of_logits(values, returns, mask):
    return masked_mean(
        F.binary_cross_entropy_with_logits(values, returns.clamp(0, 1), reduction="none"), mask
    )


def advantages_as_a_list(rewards, group_ids):
    return [
        float(reward - rewards[group_ids == group].mean())
        for reward, group in zip(rewards, group_ids, strict=True)
    ]


def loss_among_metrics(logprobs, advantages, mask):
    return {"tokens": mask.sum(), "policy_loss": -masked_mean(advantages[:, None] * logprobs, mask)}


def kl_over_the_vocabulary(logits, ref_logits, token_ids, advantages, mask, beta=0.1):
    policy = logits.log_softmax(-1)
    kl = (policy.exp() * (policy - ref_logits.log_softmax(-1))).sum(-1)
    return masked_mean(beta * kl - advantages[:, None] * scores_of(logits, token_ids), mask)


def shaped_by_entropy(logprobs, entropies, token_advantages, mask):
    return -masked_mean(token_advantages * (1 + 0.4 * entropies.detach()) * logprobs, mask)


def whole_ppo_step(logprobs, old_logprobs, values, old_values, rewards, mask):
    errors = rewards[:, None] - old_values
    centred = errors - masked_mean(errors, mask)
    ratio = (logprobs - old_logprobs).exp()
    policy = clipped(ratio, centred * (masked_mean(centred**2, mask) + 1e-8).rsqrt())
    return masked_mean(policy + 0.1 * (values - rewards[:, None]) ** 2, mask)


def entropy_held_at_a_target(logprobs, entropies, advantages, mask):
    return 0.01 * (masked_mean(entropies, mask) - 0.2) ** 2 - masked_mean(
        advantages[:, None] * logprobs, mask
    )


def hard_labels(logits, teacher_logits, mask):
    return -masked_mean(scores_of(logits, teacher_logits.argmax(-1)), mask)


def shifted_pack(logits, token_ids, mask, advantages, cu_seqlens):
    each = advantages.repeat_interleave(cu_seqlens.diff())[1:] * scores_of(logits[0, :-1], token_ids[0, 1:])
    return -masked_mean(each, mask[0, 1:])
