"""A loss to compare and then train with: a leave-one-out baseline, PPO's clip, and a mean over all tokens."""

import torch


def loss(logprobs, old_logprobs, mask, rewards, group_size, clip=0.2):
    groups = rewards.view(-1, group_size)
    others = (groups.sum(1, keepdim=True) - groups) / (group_size - 1)
    advantages = (groups - others).view(-1, 1)
    ratio = torch.exp(logprobs - old_logprobs)
    objective = torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    return -(objective * mask).sum() / mask.sum()
