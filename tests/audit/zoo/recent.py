"""Recent losses as their authors write them, each with the catalogue's spelling of it."""

import torch


def _mean(values, mask, dim=None):
    return (values * mask).sum(dim) / mask.sum(dim).clamp(min=1)


def _centred(rewards, group_size):
    groups = rewards.view(-1, group_size)
    return (groups - groups.mean(1, keepdim=True)).view(-1, 1)


def _z_scores(rewards, group_size):
    deviation = rewards.view(-1, group_size).std(1).repeat_interleave(group_size)
    return _centred(rewards, group_size) / (deviation[:, None] + 1e-4)


def _ppo(log_ratio, advantages, high=0.2):
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1 + high) * advantages)


def dppo_tv(logprobs, old_logprobs, mask, rewards, group_size):
    advantages, moved = _z_scores(rewards, group_size), logprobs.exp() - old_logprobs.exp()
    keep = torch.where(advantages > 0, moved <= 0.15, moved >= -0.1)
    return -_mean(keep * advantages * (logprobs - old_logprobs).exp().clamp(max=5).detach() * logprobs, mask)


def dppo_kl(logprobs, old_logprobs, mask, advantages):
    now, before = logprobs.detach().exp(), old_logprobs.exp()
    divergence = before * (before / now).log() + (1 - before) * ((1 - before) / (1 - now)).log()
    keep = (divergence <= 0.05) | ((now - before) * advantages[:, None] <= 0)
    return -_mean(keep * advantages[:, None] * (now / before).clamp(max=3) * logprobs, mask)


def prime_rl(logprobs, sampler_logprobs, mask, rewards, group_size):
    advantages, gap = _centred(rewards, group_size), logprobs - sampler_logprobs
    moved = logprobs.exp() - sampler_logprobs.exp()
    keep = torch.where(advantages > 0, moved <= 0.2, moved >= -0.2)
    return _mean(1e-3 * gap**2 - keep * advantages * gap.exp(), mask)


def off_policy_mask(logprobs, old_logprobs, mask, rewards, group_size):
    advantages = _z_scores(rewards, group_size)
    keep = (advantages >= 0) | (_mean(old_logprobs - logprobs, mask, 1)[:, None] <= 0.5)
    return _mean(keep * _ppo(logprobs - old_logprobs, advantages), mask)


def off_policy_mask_corrected(logprobs, old_logprobs, sampler_logprobs, mask, rewards, group_size):
    advantages = _z_scores(rewards, group_size)
    keep = (advantages >= 0) | (_mean(sampler_logprobs - logprobs, mask, 1)[:, None] <= 0.1)
    correction = (old_logprobs - sampler_logprobs).exp().clamp(max=2)
    return _mean(keep * correction * _ppo(logprobs - old_logprobs, advantages, 0.28), mask)


def geometric_mask(logprobs, old_logprobs, sampler_logprobs, mask, rewards, group_size):
    geometric = _mean(old_logprobs - sampler_logprobs, mask, 1).exp()[:, None]
    correction = (old_logprobs - sampler_logprobs).exp() * (geometric >= 0.999) * (geometric <= 1.002)
    return _mean(correction * _ppo(logprobs - old_logprobs, _z_scores(rewards, group_size)), mask)


def rejection(logprobs, old_logprobs, sampler_logprobs, mask, rewards, group_size):
    ratio = ((old_logprobs - sampler_logprobs) * mask).sum(1, keepdim=True).exp()
    each = _ppo(logprobs - old_logprobs, _z_scores(rewards, group_size), 0.28)
    return _mean((ratio >= 0.6) * (ratio <= 2) * each, mask)


def vespo(logprobs, old_logprobs, mask, rewards, group_size):
    advantages = _z_scores(rewards, group_size)
    ratio = ((logprobs - old_logprobs) * mask).sum(1, keepdim=True).exp().detach()
    weight = torch.where(advantages >= 0, ratio**2 * (2 - 2 * ratio).exp(), ratio**3 * (2 - 2 * ratio).exp())
    return -_mean(weight * advantages * logprobs, mask)


def gmpo(logprobs, old_logprobs, mask, rewards, group_size):
    advantages, gap = _z_scores(rewards, group_size), logprobs - old_logprobs
    bounded = torch.where(advantages > 0, gap.clamp(max=0.4), gap.clamp(min=-0.4))
    return -(advantages[:, 0] * _mean(bounded, mask, 1).exp()).mean()


def quadratic_penalty(logprobs, old_logprobs, mask, rewards, group_size):
    return _mean(0.05 * (logprobs - old_logprobs) ** 2 / 2 - _z_scores(rewards, group_size) * logprobs, mask)


def kimi(logprobs, old_logprobs, mask, rewards, group_size):
    gap = ((logprobs - old_logprobs) * mask).sum(1, keepdim=True)
    return ((_centred(rewards, group_size) - 0.5 * gap) ** 2).mean()


def optimal_token_baseline(logits, logprobs, mask, rewards, group_size):
    squared_scores = 1 - 2 * logprobs.exp() + (logits.softmax(-1) ** 2).sum(-1)
    energy = ((squared_scores * mask).cumsum(1) * mask).detach().view(-1, group_size, mask.shape[1])
    returns = rewards.view(-1, group_size, 1)
    baseline = (energy * returns).sum(1, keepdim=True) / (energy.sum(1, keepdim=True) + 1e-8)
    advantages = returns - baseline * ((energy > 0).sum(1, keepdim=True) > 1)
    return -_mean(advantages.view(mask.shape) * logprobs, mask)


def leave_one_out_deviation(logprobs, old_logprobs, mask, rewards, group_size):
    groups = rewards.view(-1, group_size)
    others = groups[:, [[j for j in range(group_size) if j != i] for i in range(group_size)]]
    varied = others.amax(-1) > others.amin(-1)
    advantages = (groups - others.mean(-1)) / torch.where(varied, others.std(-1) + 1e-6, 1.0)
    return _mean(_ppo(logprobs - old_logprobs, advantages.view(-1, 1)), mask)


def top_entropy(logprobs, old_logprobs, entropies, mask, rewards, group_size):
    uncertain = entropies >= entropies[mask.bool()].quantile(0.7)
    return _mean(uncertain * _ppo(logprobs - old_logprobs, _z_scores(rewards, group_size), 0.28), mask)


def overlong(logprobs, old_logprobs, mask, rewards, group_size, limit=8, buffer=3):
    shaped = rewards + ((limit - buffer - mask.sum(1)) / buffer).clamp(-1, 0)
    return _mean(_ppo(logprobs - old_logprobs, _z_scores(shaped, group_size), 0.28), mask)


def overlong_further_out(logprobs, old_logprobs, mask, rewards, group_size):
    return overlong(logprobs, old_logprobs, mask, rewards, group_size, limit=128, buffer=32)


SPELLINGS = {
    dppo_tv: "dppo-tv(low=0.1, cap=5)",
    dppo_kl: "dppo-kl(cap=3)",
    prime_rl: "prime-rl",
    off_policy_mask: "off-policy-mask",
    off_policy_mask_corrected: "off-policy-mask(delta=0.1, rule=clip(high=0.28), correction=truncated)",
    geometric_mask: "geometric-mask",
    rejection: "dapo(correction=rejection(level=sequence, floor=0.6))",
    vespo: "vespo(lambda_pos=2)",
    gmpo: "gmpo",
    quadratic_penalty: "quadratic-penalty(tau=0.05)",
    kimi: "kimi(tau=0.5)",
    optimal_token_baseline: "optimal-token-baseline",
    leave_one_out_deviation: "leave-one-out-deviation",
    top_entropy: "top-entropy(share=0.3)",
    overlong: "dapo-overlong(buffer=3, limit=8)",
    overlong_further_out: "dapo-overlong(buffer=32, limit=128)",
}
