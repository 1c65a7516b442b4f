"""Eight losses as their papers write them. Try `rl4llm audit examples/losses/textbook.py:grpo`."""

import torch

import rl4llm


def normalised(rewards, group_size, eps=1e-4):
    groups = rewards.view(-1, group_size)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + eps)).view(-1, 1)


def clipped(ratio, advantages, low, high):
    return torch.min(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


@rl4llm.separable
def reinforce(logprobs, mask, rewards):
    return -(rewards * (logprobs * mask).sum(1)).mean()


def rloo(logprobs, ref_logprobs, mask, rewards, group_size, beta=0.05):
    penalised = rewards - beta * ((logprobs - ref_logprobs) * mask).sum(1).detach()
    groups = penalised.view(-1, group_size)
    others = (groups.sum(1, keepdim=True) - groups) / (group_size - 1)
    return -((groups - others).view(-1) * (logprobs * mask).sum(1)).mean()


@rl4llm.separable
def grpo(logprobs, old_logprobs, ref_logprobs, mask, rewards, group_size, clip=0.2, beta=0.04):
    ratio = torch.exp(logprobs - old_logprobs)
    k3 = torch.exp(ref_logprobs - logprobs) - (ref_logprobs - logprobs) - 1
    objective = clipped(ratio, normalised(rewards, group_size), clip, clip) - beta * k3
    return -((objective * mask).sum(1) / mask.sum(1)).mean()


@rl4llm.separable
def dr_grpo(logprobs, old_logprobs, mask, rewards, group_size, clip=0.2, max_length=1024):
    groups = rewards.view(-1, group_size)
    advantages = (groups - groups.mean(1, keepdim=True)).view(-1, 1)
    objective = clipped(torch.exp(logprobs - old_logprobs), advantages, clip, clip)
    return -(objective * mask).sum(1).mean() / max_length


@rl4llm.separable
def dapo(logprobs, old_logprobs, mask, rewards, group_size, total_tokens, low=0.2, high=0.28):
    objective = clipped(torch.exp(logprobs - old_logprobs), normalised(rewards, group_size), low, high)
    return -(objective * mask).sum() / total_tokens


@rl4llm.separable
def gspo(logprobs, old_logprobs, mask, rewards, group_size, low=3e-4, high=4e-4):
    mean_log_ratio = ((logprobs - old_logprobs) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    return -clipped(mean_log_ratio.exp(), normalised(rewards, group_size), low, high).mean()


@rl4llm.separable
def cispo(logprobs, old_logprobs, mask, rewards, group_size, total_tokens, cap=5.0):
    weight = torch.exp(logprobs - old_logprobs).clamp(max=cap).detach()
    return -(weight * normalised(rewards, group_size) * logprobs * mask).sum() / total_tokens


@rl4llm.separable
def ppo(logprobs, old_logprobs, mask, token_advantages, entropies, total_tokens, clip=0.2, bonus=0.01):
    objective = clipped(torch.exp(logprobs - old_logprobs), token_advantages, clip, clip)
    return -((objective + bonus * entropies) * mask).sum() / total_tokens
