"""Right losses in the manner of trainers' and tutorials' code. None may fail a check."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F


def _masked_mean(x, mask, axis=None):
    return torch.where(mask.bool(), x, 0.0).sum(axis) / mask.sum(axis).clamp_min(1)


def _group_z(rewards, group_size, eps=1e-6):
    g = rewards.reshape(-1, group_size)
    return ((g - g.mean(-1, keepdim=True)) / (g.std(-1, keepdim=True) + eps)).reshape(-1)


def _centred(rewards, group_size):
    return rewards - rewards.view(-1, group_size).mean(1).repeat_interleave(group_size)


def _surrogate(ratio, adv, lo=0.2, hi=0.2):
    return -torch.min(ratio * adv, torch.clamp(ratio, 1 - lo, 1 + hi) * adv)


def every_switch(
    logprobs,
    old_logprobs,
    ref_logprobs,
    mask,
    rewards,
    group_size,
    total_tokens,
    loss_type="dapo",
    level="token",
    scale_rewards="group",
    epsilon=0.2,
    epsilon_high=None,
    delta=None,
    beta=0.0,
    max_completion_length=256,
):
    adv = _centred(rewards, group_size)
    if scale_rewards == "group":
        adv = adv / (rewards.view(-1, group_size).std(1).repeat_interleave(group_size) + 1e-4)
    elif scale_rewards == "batch":
        adv = adv / (rewards.std() + 1e-4)
    elif scale_rewards != "none":
        raise ValueError(scale_rewards)
    log_ratio = logprobs - old_logprobs
    if level == "sequence":
        log_ratio = _masked_mean(log_ratio, mask, -1).unsqueeze(-1)
    first = log_ratio.exp()
    second = first.clamp(1 - epsilon, 1 + (epsilon_high or epsilon))
    if delta is not None:
        first = first.clamp(max=delta)
    loss = -torch.min(first * adv[:, None], second * adv[:, None])
    if beta != 0:
        loss = loss + beta * ((ref_logprobs - logprobs).exp() - (ref_logprobs - logprobs) - 1)
    if loss_type == "grpo":
        return ((loss * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()
    if loss_type == "dr_grpo":
        return (loss * mask).sum() / (loss.size(0) * max_completion_length)
    if loss_type == "dapo":
        return (loss * mask).sum() / total_tokens
    raise ValueError(loss_type)


def token_by_token(logprobs, old_logprobs, ref_logprobs, mask, rewards, group_ids, eps=0.2, beta=0.04):
    total = logprobs.new_zeros(())
    for i in range(len(rewards)):
        peers = rewards[group_ids == group_ids[i]]
        a = float((rewards[i] - peers.mean()) / (peers.std(unbiased=False) + 1e-8))
        terms = []
        for t in torch.nonzero(mask[i]).flatten().tolist():
            ratio = torch.exp(logprobs[i, t] - old_logprobs[i, t])
            d = ref_logprobs[i, t] - logprobs[i, t]
            terms.append(min(ratio * a, ratio.clamp(1 - eps, 1 + eps) * a) - beta * (d.exp() - d - 1))
        if terms:
            total -= sum(terms) / len(terms)
    return total / len(rewards)


def packed(logprobs, old_logprobs, mask, advantages):
    keep = mask.bool()
    lengths = keep.sum(1)
    terms = _surrogate((logprobs[keep] - old_logprobs[keep]).exp(), advantages.repeat_interleave(lengths))
    return torch.stack([x.sum() / max(len(x), 1) for x in terms.split(lengths.tolist())]).mean()


def numpy_advantages(logprobs, mask, rewards, group_ids):
    r, ids = rewards.cpu().numpy(), group_ids.cpu().numpy()
    adv = np.zeros_like(r)
    for g in np.unique(ids):
        adv[ids == g] = (r[ids == g] - r[ids == g].mean()) / (r[ids == g].std() + 1e-6)
    return -_masked_mean(torch.from_numpy(adv)[:, None] * logprobs, mask, 1).mean()


def bfloat16_throughout(logprobs, old_logprobs, mask, rewards, group_size):
    adv = _group_z(rewards.float(), group_size, 1e-4)[:, None]
    return _masked_mean(_surrogate((logprobs.bfloat16() - old_logprobs.bfloat16()).float().exp(), adv), mask)


def discounted_returns(logprobs, mask, rewards, gamma=0.99):
    ends = (mask * torch.arange(mask.shape[1])).argmax(1, keepdim=True)
    returns = rewards[:, None] * gamma ** (ends - torch.arange(mask.shape[1])).clamp(min=0)
    return -(returns * logprobs * mask).sum(1).mean()


def constant_baseline(logprobs, mask, rewards, baseline=0.5):
    return -((rewards - baseline) * (logprobs * mask).sum(1)).mean()


def batch_z_scores(logprobs, old_logprobs, mask, advantages, normalize_advantage=True):
    if normalize_advantage and len(advantages) > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return _masked_mean(_surrogate((logprobs - old_logprobs).exp(), advantages[:, None]), mask)


def ranks(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    wins = (g[:, :, None] > g[:, None]).sum(-1) - (g[:, :, None] < g[:, None]).sum(-1)
    return -(wins.flatten() / group_size * (logprobs * mask).sum(1)).mean()


def argsort_ranks(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    rank = g.argsort(1).argsort(1).double() / (group_size - 1) - 0.5
    return -(rank.flatten() * (logprobs * mask).sum(1)).mean()


def plus_or_minus_one(logprobs, mask, rewards):
    return -(torch.where(rewards > 0.5, 1.0, -1.0) * (logprobs * mask).sum(1)).mean()


def binarised(logprobs, mask, rewards, group_size):
    return -(_centred((rewards > 0.5).double(), group_size) * (logprobs * mask).sum(1)).mean()


def softmax_weights(logprobs, mask, rewards, group_size, tau=0.5):
    weights = (rewards.view(-1, group_size) / tau).softmax(1).flatten()
    return -(weights * (logprobs * mask).sum(1)).sum() / (len(rewards) / group_size)


def exponential_weights(logprobs, mask, advantages, beta=0.2):
    return -_masked_mean((advantages / beta).exp().clamp(max=20)[:, None] * logprobs, mask)


def best_of_group(logprobs, mask, rewards, group_size):
    best = rewards.view(-1, group_size).argmax(1) + torch.arange(0, len(rewards), group_size)
    return -_masked_mean(logprobs[best], mask[best])


def negatives_only(logprobs, mask, rewards):
    return ((1 - rewards) * _masked_mean(logprobs, mask, 1)).mean()


def length_penalty(logprobs, old_logprobs, mask, rewards, group_size, max_len=8, cache=4):
    over = (mask.sum(1) - (max_len - cache)).clamp(min=0) / cache
    adv = _group_z(rewards - over.clamp(max=1), group_size)
    return _masked_mean(_surrogate((logprobs - old_logprobs).exp(), adv[:, None], 0.2, 0.28), mask)


def length_weighted_baseline(logprobs, mask, rewards, group_size):
    n, g = mask.sum(1).view(-1, group_size), rewards.view(-1, group_size)
    adv = g - (n * g).sum(1, keepdim=True) / n.sum(1, keepdim=True).clamp(min=1)
    return -(adv.flatten() * (logprobs * mask).sum(1)).mean()


def root_length(logprobs, mask, advantages):
    return -(advantages * (logprobs * mask).sum(1) / mask.sum(1).clamp(min=1).sqrt()).mean()


def squared_residual(logprobs, ref_logprobs, mask, rewards, group_size, tau=0.1):
    residual = _centred(rewards - tau * ((logprobs - ref_logprobs) * mask).sum(1), group_size)
    return residual.square().mean()


def mirror_descent(logprobs, old_logprobs, mask, advantages, tau=0.5):
    drift = ((logprobs - old_logprobs) * mask).sum(1)
    return (-advantages * (logprobs * mask).sum(1) + tau / 2 * drift**2).mean()


def online_dpo(logprobs, ref_logprobs, mask, rewards, group_size, beta=0.1):
    h, g = ((logprobs - ref_logprobs) * mask).sum(1).view(-1, group_size), rewards.view(-1, group_size)
    better = g[:, :, None] > g[:, None]
    return -(F.logsigmoid(beta * (h[:, :, None] - h[:, None])) * better).sum() / better.sum().clamp(min=1)


def offline_dpo(logprobs, ref_logprobs, mask, beta=0.1):
    h = ((logprobs - ref_logprobs) * mask).sum(1)
    return -F.logsigmoid(beta * (h[0::2] - h[1::2])).mean()


def distillation(logprobs, ref_logprobs, mask):
    return _masked_mean((logprobs - ref_logprobs).detach() * logprobs, mask)


def supervised(logprobs, mask):
    return -_masked_mean(logprobs, mask)


def tapered(logprobs, old_logprobs, mask, advantages):
    ratio = ((logprobs - old_logprobs) * mask).sum(1).exp().detach()
    weight = torch.where(advantages > 0, 1.0, ratio.clamp(0, 1))
    return -(weight * advantages * _masked_mean(logprobs, mask, 1)).mean()


def truncated_at_one(logprobs, sampler_logprobs, mask, advantages):
    weight = (logprobs - sampler_logprobs).exp().clamp(max=1).detach()
    return -_masked_mean(weight * advantages[:, None] * logprobs, mask)


def self_normalised(logprobs, old_logprobs, mask, advantages):
    weight = ((logprobs - old_logprobs) * mask).sum(1).detach().softmax(0)
    return -(weight * advantages * (logprobs * mask).sum(1)).sum()


def prefix_ratio(logprobs, old_logprobs, mask, advantages):
    weight = ((logprobs - old_logprobs) * mask).cumsum(1).exp().clamp(max=10).detach()
    return -_masked_mean(weight * advantages[:, None] * logprobs, mask)


def decoupled(logprobs, old_logprobs, sampler_logprobs, mask, advantages, cap=5.0):
    behaviour = (old_logprobs - sampler_logprobs).exp()
    loss = _surrogate((logprobs - old_logprobs).exp(), advantages[:, None])
    return _masked_mean(loss * behaviour * (behaviour <= cap), mask)


def sequence_rejection(logprobs, old_logprobs, sampler_logprobs, mask, advantages):
    drift = _masked_mean(old_logprobs - sampler_logprobs, mask, 1).exp()
    keep = ((drift > 0.999) & (drift < 1.001))[:, None]
    return _masked_mean(_surrogate((logprobs - old_logprobs).exp(), advantages[:, None]) * keep, mask)


def off_policy_sequence_mask(logprobs, old_logprobs, mask, advantages, delta=0.1):
    far = _masked_mean(old_logprobs - logprobs.detach(), mask, 1) > delta
    keep = ~(far & (advantages < 0))
    return _masked_mean(
        _surrogate((logprobs - old_logprobs).exp(), advantages[:, None]) * keep[:, None], mask
    )


def probability_trust_region(logprobs, old_logprobs, mask, advantages, delta=0.2):
    moved, adv = (logprobs.exp() - old_logprobs.exp()).detach(), advantages[:, None]
    return -_masked_mean((adv.sign() * moved <= delta) * (logprobs - old_logprobs).exp() * adv, mask)


def quadratic_trust_region(logprobs, old_logprobs, mask, advantages, eps=0.2):
    ratio, adv = (logprobs - old_logprobs).exp(), advantages[:, None]
    return -_masked_mean(ratio * adv - adv.abs() / (2 * eps) * (ratio - 1) ** 2, mask)


def log_space_clip(logprobs, old_logprobs, mask, advantages):
    gap, adv = logprobs - old_logprobs, advantages[:, None]
    return -_masked_mean(
        torch.min(gap.exp() * adv, gap.clamp(math.log(0.8), math.log(1.2)).exp() * adv), mask
    )


def spinning_up_form(logprobs, old_logprobs, mask, token_advantages, eps=0.1):
    bound = torch.where(token_advantages >= 0, 1 + eps, 1 - eps) * token_advantages
    return -_masked_mean(torch.minimum((logprobs - old_logprobs).exp() * token_advantages, bound), mask)


def quotient_of_probabilities(logprobs, old_logprobs, mask, advantages):
    return _masked_mean(_surrogate(logprobs.exp() / (old_logprobs.exp() + 1e-8), advantages[:, None]), mask)


def guarded_log_ratio(logprobs, old_logprobs, mask, advantages):
    ratio = (logprobs - old_logprobs).clamp(-2, 2).exp()
    return _masked_mean(_surrogate(ratio, advantages[:, None]), mask)


def clamped_importance(logprobs, old_logprobs, mask, advantages):
    return -_masked_mean((logprobs - old_logprobs).clamp(-20, 20).exp() * advantages[:, None], mask)


def on_policy_clip(logprobs, mask, advantages, clip_low=0.2, clip_high=0.28):
    ratio = (logprobs - logprobs.detach()).exp()
    return _masked_mean(_surrogate(ratio, advantages[:, None], clip_low, clip_high), mask)


def kl_averaged_by_itself(logprobs, old_logprobs, ref_logprobs, mask, rewards, group_size, kl_coef=0.01):
    pg = _masked_mean(
        _surrogate((logprobs - old_logprobs).exp(), _group_z(rewards, group_size)[:, None]), mask
    )
    d = ref_logprobs - logprobs
    return pg + kl_coef * _masked_mean((d.exp() - d - 1).clamp(-10, 10), mask, 1).mean()


def straight_through_k3(logprobs, ref_logprobs, mask, advantages, beta=0.02):
    d = logprobs - ref_logprobs
    kl = d**2 / 2 - (d**2 / 2).detach() + ((-d).exp() + d - 1).detach()
    return _masked_mean(beta * kl - advantages[:, None] * logprobs, mask)


def ratio_times_k1(logprobs, old_logprobs, ref_logprobs, mask, advantages, beta=0.05):
    ratio = (logprobs - old_logprobs).exp()
    return _masked_mean(
        _surrogate(ratio, advantages[:, None]) + beta * ratio * (logprobs - ref_logprobs), mask
    )


def ratio_times_k3(logprobs, old_logprobs, ref_logprobs, mask, advantages, beta=0.05):
    ratio, d = (logprobs - old_logprobs).exp(), ref_logprobs - logprobs
    return _masked_mean(_surrogate(ratio, advantages[:, None]) + beta * ratio * (d.exp() - d - 1), mask)


def sequence_k2(logprobs, ref_logprobs, mask, advantages, beta=0.05):
    d = ((logprobs - ref_logprobs) * mask).sum(1)
    return (beta * d**2 / 2 - advantages * (logprobs * mask).sum(1)).mean()


def mean_k1_in_reward(logprobs, ref_logprobs, mask, rewards, group_size, beta=0.1):
    adv = _centred(rewards - beta * _masked_mean(logprobs - ref_logprobs, mask, 1).detach(), group_size)
    return -(adv * (logprobs * mask).sum(1)).mean()


def positive_part_of_k1(logprobs, ref_logprobs, mask, rewards, beta=0.1):
    kl = ((logprobs - ref_logprobs) * mask).sum(1).detach().clamp(min=0)
    return -((rewards - beta * kl) * (logprobs * mask).sum(1)).mean()


def kl_for_the_logs(logprobs, old_logprobs, ref_logprobs, mask, advantages):
    loss = _masked_mean(_surrogate((logprobs - old_logprobs).exp(), advantages[:, None]), mask)
    return loss, {"kl": _masked_mean(logprobs - ref_logprobs, mask).item()}


def kl_times_a_tiny_beta(logprobs, old_logprobs, ref_logprobs, mask, rewards, group_size):
    logprobs, old_logprobs, ref_logprobs, rewards = (
        x.float() for x in (logprobs, old_logprobs, ref_logprobs, rewards)
    )
    d = ref_logprobs - logprobs
    loss = _surrogate((logprobs - old_logprobs).exp(), _group_z(rewards, group_size)[:, None])
    return _masked_mean(loss + 1e-6 * (d.exp() - d - 1), mask.float())


def kl_under_dynamic_sampling(logprobs, ref_logprobs, mask, rewards, group_size):
    keep = (rewards.view(-1, group_size).std(1) > 0).repeat_interleave(group_size)
    if not keep.any():
        return logprobs.sum() * 0
    d = ref_logprobs - logprobs
    loss = 0.04 * (d.exp() - d - 1) - _group_z(rewards, group_size)[:, None] * logprobs
    return _masked_mean(loss[keep], mask[keep])


def zero_advantage_rows_dropped(logprobs, mask, advantages):
    return -_masked_mean(advantages[:, None] * logprobs, mask * (advantages != 0)[:, None])


def sampled_entropy(logprobs, mask, advantages, ent_coef=0.01):
    return -_masked_mean(advantages[:, None] * logprobs + ent_coef * -(logprobs.exp() * logprobs), mask)


def entropy_shaped(logprobs, entropies, mask, token_advantages, alpha=0.4, kappa=2.0):
    shaped = token_advantages + torch.min(alpha * entropies.detach(), token_advantages.abs() / kappa)
    return -_masked_mean(shaped * logprobs, mask)


def entropy_averaged_by_itself(logprobs, entropies, mask, advantages):
    return -(advantages * (logprobs * mask).sum(1)).mean() - 0.01 * _masked_mean(entropies, mask)


def with_likelihood_of_successes(logprobs, old_logprobs, mask, rewards, group_size, mu=0.1):
    loss = _surrogate((logprobs - old_logprobs).exp(), _group_z(rewards, group_size)[:, None])
    return _masked_mean(loss, mask) - mu * _masked_mean(logprobs, mask * (rewards > 0.5)[:, None])


def z_loss(logits, token_ids, temperature, mask, advantages):
    scaled = logits / temperature
    total = scaled.logsumexp(-1)
    scores = scaled.gather(-1, token_ids[..., None])[..., 0] - total
    return _masked_mean(1e-4 * total**2 - advantages[:, None] * scores, mask)


def ignore_index(logits, token_ids, temperature, mask, advantages):
    labels = token_ids.masked_fill(mask == 0, -100)
    nll = F.cross_entropy(logits.div_(temperature).flatten(0, 1).float(), labels.view(-1), reduction="none")
    return (nll.view_as(labels).sum(1) * advantages).mean()


def row_by_row_softmax(logits, token_ids, temperature, old_logprobs, ref_logprobs, mask, rewards, group_size):
    scores = torch.stack(
        [(z / temperature).log_softmax(-1)[range(len(y)), y] for z, y in zip(logits, token_ids, strict=True)]
    )
    d = ref_logprobs - scores
    loss = _surrogate((scores - old_logprobs).exp(), _group_z(rewards, group_size)[:, None])
    return _masked_mean(loss + 0.04 * (d.exp() - d - 1), mask, 1).mean()


def log_of_softmax(logits, token_ids, temperature, mask, advantages):
    chances = (F.softmax(logits / temperature, -1) * F.one_hot(token_ids, logits.shape[-1])).sum(-1)
    return -_masked_mean(advantages[:, None] * torch.log(chances + 1e-8), mask)


def untempered_entropy(logits, token_ids, temperature, mask, advantages, entropy_coeff=0.01):
    scores = (logits / temperature).log_softmax(-1).gather(-1, token_ids[..., None])[..., 0]
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    return -_masked_mean(advantages[:, None] * scores + entropy_coeff * entropy, mask)


def times_the_temperature(logits, token_ids, temperature, mask, advantages):
    scores = (logits / (temperature + 1e-7)).log_softmax(-1).gather(-1, token_ids[..., None])[..., 0]
    return -_masked_mean(temperature * advantages[:, None] * scores, mask)


def first_eos_by_loop(logits, token_ids, temperature, advantages, eos_token_id=2, pad_token_id=2):
    scores = (logits / temperature).log_softmax(-1).gather(-1, token_ids[..., None])[..., 0]
    mask = torch.ones_like(scores)
    for row, ids in enumerate(token_ids.tolist()):
        if eos_token_id in ids:
            mask[row, ids.index(eos_token_id) + 1 :] = 0
    return -_masked_mean(advantages[:, None] * scores, mask)


def truncated_rows_masked(logprobs, token_ids, mask, advantages, eos_id=1, mask_truncated=True):
    if mask_truncated:
        mask = mask * (token_ids == eos_id).any(1, keepdim=True)
    return -_masked_mean(advantages[:, None] * logprobs, mask)


def missing_rewards_left_out(logprobs, mask, rewards, group_ids):
    valid = ~rewards.isnan()
    same = (group_ids[:, None] == group_ids).double() * valid
    mean = same @ rewards.nan_to_num() / same.sum(1).clamp(min=1)
    return -_masked_mean(torch.where(valid, rewards - mean, 0.0)[:, None] * logprobs, mask * valid[:, None])


def nan_to_num_for_ties(logprobs, mask, rewards, group_size):
    adv = _group_z(rewards, group_size, 0.0).nan_to_num(0.0, 0.0, 0.0)
    return -_masked_mean(adv[:, None] * logprobs, mask)


def nan_to_num_and_clamp(logprobs, mask, rewards, group_size):
    adv = _group_z(rewards, group_size).clamp(-5, 5).nan_to_num()
    return -_masked_mean(adv[:, None] * logprobs, mask)


def bernoulli_deviation(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    p = g.mean(1, keepdim=True)
    return -_masked_mean(((g - p) / ((p * (1 - p)).sqrt() + 1e-6)).view(-1, 1) * logprobs, mask)


def range_normalised(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    adv = (g - g.mean(1, True)) / (g.amax(1, True) - g.amin(1, True) + 1e-6)
    return -_masked_mean(adv.view(-1, 1) * logprobs, mask)


def shrunk_baseline(logprobs, mask, rewards, group_size, shrink=0.3):
    adv = (1 - shrink) * _centred(rewards, group_size) + shrink * (rewards - rewards.mean())
    return -(adv * (logprobs * mask).sum(1)).mean()


def first_row_as_baseline(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    return -((g - g[:, :1]).flatten() * (logprobs * mask).sum(1)).mean()


def groups_from_the_ids(logprobs, mask, rewards, group_ids, group_size):
    sums = torch.zeros(int(group_ids.max()) + 1, dtype=rewards.dtype).scatter_add_(0, group_ids, rewards)
    adv = rewards - (sums[group_ids] - rewards) / (group_size - 1)
    return -(adv * (logprobs * mask).sum(1)).mean()


def top_gap_pass_at_k(rewards, group_size):
    g = rewards.view(-1, group_size)
    top, at = g.topk(2, 1)
    return (
        torch.zeros_like(g)
        .scatter(1, at[:, :1], (top[:, :1] - top[:, 1:]) / (g.std(1, keepdim=True) + 1e-6))
        .flatten()
    )


def outcome_advantage(token_rewards, mask, group_ids, epsilon=1e-6, norm_by_std=True):
    scores = token_rewards.sum(-1)
    with torch.no_grad():
        members = {}
        for i, g in enumerate(group_ids.tolist()):
            members.setdefault(g, []).append(scores[i].clone())
        for i, g in enumerate(group_ids.tolist()):
            peers = torch.stack(members[g])
            scores[i] = (scores[i] - peers.mean()) / ((peers.std() + epsilon) if norm_by_std else 1)
    return scores[:, None] * mask, scores[:, None] * mask


def gae_over_kept_tokens(rewards, values, mask, gamma=1.0, lam=0.9):
    out = torch.zeros_like(values)
    for i in range(len(values)):
        running, following, paid = 0.0, 0.0, rewards[i]
        for t in reversed(mask[i].nonzero().flatten().tolist()):
            running = paid + gamma * following - values[i, t] + gamma * lam * running
            out[i, t], following, paid = running, values[i, t], 0.0
    return out


def return_minus_value(logprobs, values, mask, rewards):
    return -_masked_mean((rewards[:, None] - values).detach() * logprobs, mask) + _masked_mean(
        (rewards[:, None] - values) ** 2, mask
    )


def nan_safe_by_indexing(logprobs, old_logprobs, ref_logprobs, mask, token_advantages, total_tokens):
    now, old, ref, adv = (
        x.masked_select(mask.bool()) for x in (logprobs, old_logprobs, ref_logprobs, token_advantages)
    )
    return (
        _surrogate((now - old).exp(), adv) + 0.005 * F.mse_loss(now, ref, reduction="none")
    ).sum() / total_tokens


def large_fixed_length(logprobs, old_logprobs, mask, rewards, group_size, max_tokens=32768):
    loss = _surrogate(
        (logprobs.float() - old_logprobs.float()).exp(), _centred(rewards.float(), group_size)[:, None]
    )
    return (loss * mask.float()).sum(1).mean() / max_tokens


def optional_inputs(
    logprobs, mask, advantages, old_logprobs=None, ref_logprobs=None, weights=None, beta=0.0, clip=0.2, step=0
):
    old = logprobs.detach() if old_logprobs is None else old_logprobs
    loss = _surrogate((logprobs - old).exp(), advantages[:, None], clip, clip)
    if weights is not None:
        loss = loss * weights
    if ref_logprobs is not None and beta > 0:
        loss = loss + beta * (logprobs - ref_logprobs) ** 2 / 2
    return _masked_mean(loss, mask)


@dataclass
class _Config:
    clip: float = 0.2
    beta: float = 0.04


class _Loss:
    def __init__(self, config):
        self.config, self.calls = config, 0

    def __call__(self, logprobs, old_logprobs, mask, advantages):
        self.calls += 1
        ratio = (logprobs - old_logprobs).exp()
        return _masked_mean(_surrogate(ratio, advantages[:, None], self.config.clip, self.config.clip), mask)


@torch.enable_grad()
def decorated(logprobs, mask, advantages, /, scale: float = 1.0):
    return (-scale * advantages @ (logprobs * mask).sum(1)).view(1)


instance = _Loss(_Config())
bound = partial(every_switch, loss_type="grpo", level="sequence", beta=0.04)


def names_everything(
    logprobs,
    old_logprobs,
    ref_logprobs,
    sampler_logprobs,
    entropies,
    mask,
    token_advantages,
    rewards,
    advantages,
    group_ids,
    group_size,
    total_tokens,
    logits,
    token_ids,
    temperature,
):
    return (_surrogate((logprobs - old_logprobs).exp(), advantages[:, None]) * mask).sum() / total_tokens


def names_everything_and_uses_rewards(
    logprobs, old_logprobs, mask, token_advantages, rewards, advantages, group_ids, group_size, temperature
):
    return -(_centred(rewards, group_size) * (logprobs * mask).sum(1)).mean()


def filters_by_rewards(logprobs, mask, rewards, advantages, group_size):
    keep = (rewards.view(-1, group_size).std(1) > 0).repeat_interleave(group_size)
    return -_masked_mean(advantages[:, None] * logprobs, mask * keep[:, None])


def built_in_temperature(logits, token_ids, mask, advantages, temp=0.7):
    return _masked_mean(
        advantages[:, None] * F.cross_entropy(logits.mT / temp, token_ids, reduction="none"), mask
    )


def built_in_prompt_mean(logprobs, mask, advantages, generations=4):
    terms = (-advantages[:, None] * logprobs).view(-1, generations * mask.shape[1])
    return _masked_mean(terms, mask.view(terms.shape), 1).mean()


def built_in_ranks(logprobs, mask, rewards):
    return ranks(logprobs, mask, rewards, 8)


def tiny_epsilon(logprobs, mask, rewards, group_size):
    return -_masked_mean(_group_z(rewards, group_size, 1e-12)[:, None] * logprobs, mask)


def lower_side_left_open(logprobs, old_logprobs, mask, advantages, eps_low=1.0, eps_high=0.2):
    return _masked_mean(
        _surrogate((logprobs - old_logprobs).exp(), advantages[:, None], eps_low, eps_high), mask
    )


def _aggregate(x, mask, how, norm_length):
    if how == "token-mean":
        return _masked_mean(x, mask)
    assert how == "sum-norm"
    return (x * mask).sum(1).mean() / norm_length


def switches_and_guards(
    logprobs,
    old_logprobs,
    ref_logprobs,
    mask,
    advantages,
    how="token-mean",
    norm_length=64,
    use_kl=False,
    beta=0.04,
    clamp_log_ratio=True,
    nan_safe=True,
    detach_old=True,
    is_weights=None,
    tis_cap=2.0,
):
    gap = logprobs - (old_logprobs.detach() if detach_old else old_logprobs)
    gap = gap.masked_fill(mask == 0, 0) if nan_safe else gap
    loss = _surrogate((gap.clamp(-20, 20) if clamp_log_ratio else gap).exp(), advantages[:, None])
    if is_weights is not None:
        loss = loss * is_weights.clamp(max=tis_cap)
    if use_kl:
        loss = loss + beta * (logprobs - ref_logprobs) ** 2 / 2
    return _aggregate(loss, mask, how, norm_length)


def clamped_at_two(logprobs, mask, rewards, group_size):
    return -_masked_mean(_group_z(rewards, group_size).clamp(-2, 2)[:, None] * logprobs, mask)
