"""Whole losses with one slip each in a term: the KL, a ratio, the clip, an option or GAE."""

import math

import torch
import torch.nn.functional as F

from tests.audit.zoo.parts import caught_by, clipped, k3, masked_mean, scores_of, z_scores


@caught_by("kl-gradient.expected-gradient")
def k1_sequence_loss(logprobs, ref_logprobs, mask, advantages, kl_coef=0.1):
    return (
        -advantages * (logprobs * mask).sum(1) + kl_coef * ((logprobs - ref_logprobs) * mask).sum(1)
    ).mean()


@caught_by("kl-gradient.expected-gradient")
def k1_reversed_loss(logprobs, ref_logprobs, mask, advantages):
    return masked_mean(0.1 * (ref_logprobs - logprobs) - advantages[:, None] * logprobs, mask)


@caught_by("kl-gradient.expected-gradient", "warn")
def kl_times_advantage(logprobs, ref_logprobs, mask, advantages):
    return masked_mean(-advantages[:, None] * (logprobs - 0.1 * k3(logprobs, ref_logprobs)), mask)


@caught_by("kl-gradient.expected-gradient")
def kl_by_mode(logprobs, ref_logprobs, mask, advantages, beta=0.04, kl_type="k1"):
    kl = logprobs - ref_logprobs if kl_type == "k1" else k3(logprobs, ref_logprobs)
    return masked_mean(beta * kl - advantages[:, None] * logprobs, mask)


@caught_by("kl-gradient.expected-gradient", "warn")
def kl_clamped_at_zero(logprobs, ref_logprobs, mask, advantages):
    return masked_mean(0.1 * k3(logprobs, ref_logprobs).clamp(max=0) - advantages[:, None] * logprobs, mask)


@caught_by("kl-gradient.expected-gradient")
def k1_with_entropy_and_logits(logits, token_ids, ref_logprobs, mask, advantages):
    s = scores_of(logits, token_ids)
    e = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    return masked_mean(0.1 * (s - ref_logprobs) - 0.01 * e - advantages[:, None] * s, mask)


@caught_by("kl-gradient.expected-gradient")
def kl_backward_straight_through(logprobs, ref_logprobs, mask, advantages):
    d = logprobs - ref_logprobs
    return masked_mean(
        0.1 * (d - d.detach() + k3(logprobs, ref_logprobs).detach()) - advantages[:, None] * logprobs, mask
    )


@caught_by("kl-gradient.expected-gradient")
def k1_in_the_loss(logprobs, old_logprobs, ref_logprobs, mask, rewards, group_size, beta=0.04):
    return masked_mean(
        clipped((logprobs - old_logprobs).exp(), z_scores(rewards, group_size))
        + beta * (logprobs - ref_logprobs),
        mask,
        1,
    ).mean()


@caught_by("kl-gradient.expected-gradient")
def k1_in_the_loss_in_float32(logprobs, ref_logprobs, mask, advantages):
    return masked_mean(
        0.001 * (logprobs.float() - ref_logprobs.float()) - advantages[:, None] * logprobs.float(),
        mask.float(),
    )


@caught_by("kl-gradient.expected-gradient")
def kl_to_the_old_policy(logprobs, old_logprobs, ref_logprobs, mask, advantages, beta=0.04):
    return masked_mean(
        clipped((logprobs - old_logprobs).exp(), advantages[:, None]) + beta * k3(logprobs, old_logprobs),
        mask,
    )


@caught_by("kl-gradient.expected-gradient")
def reference_is_the_policy(logprobs, ref_logprobs, mask, advantages, kl_coef=0.04):
    return masked_mean(kl_coef * k3(logprobs, logprobs.detach()) - advantages[:, None] * logprobs, mask)


@caught_by("kl-gradient.expected-gradient")
def kl_reward_added(logprobs, ref_logprobs, mask, rewards, group_size):
    return -masked_mean(
        z_scores(rewards + 0.05 * ((logprobs - ref_logprobs) * mask).sum(1).detach(), group_size) * logprobs,
        mask,
    )


@caught_by("kl-gradient.expected-gradient", "warn")
def batch_mean_kl_in_the_reward(logprobs, ref_logprobs, mask, rewards, group_size):
    g = (rewards - 0.05 * masked_mean(logprobs - ref_logprobs, mask).detach()).view(-1, group_size)
    return -masked_mean((g - g.mean(1, True)).view(-1, 1) * logprobs, mask)


@caught_by("kl-gradient.expected-gradient")
def k3_with_half_detached(logprobs, ref_logprobs, mask, advantages):
    d = ref_logprobs - logprobs
    return masked_mean(0.04 * (d.exp().detach() - d - 1) - advantages[:, None] * logprobs, mask)


@caught_by("kl-gradient.expected-gradient")
def kl_div_of_sampled_tokens(logprobs, ref_logprobs, mask, advantages):
    return masked_mean(
        0.04 * F.kl_div(logprobs, ref_logprobs, log_target=True, reduction="none")
        - advantages[:, None] * logprobs,
        mask,
    )


@caught_by("kl-gradient.expected-gradient")
def kl_as_a_float(logprobs, ref_logprobs, mask, advantages):
    return (
        -masked_mean(advantages[:, None] * logprobs, mask).float()
        + 1e-3 * masked_mean(k3(logprobs, ref_logprobs), mask).item()
    )


@caught_by("sampler.correction")
def sampler_over_policy(logprobs, old_logprobs, sampler_logprobs, mask, advantages):
    return masked_mean((sampler_logprobs - logprobs).exp().detach() * -advantages[:, None] * logprobs, mask)


@caught_by("sampler.temperature")
def temperature_twice(logits, token_ids, temperature, mask, advantages):
    return -masked_mean(advantages[:, None] * scores_of(logits / temperature / temperature, token_ids), mask)


@caught_by("sampler.temperature")
def temperature_default_ignored(logits, token_ids, old_logprobs, mask, rewards, group_size, temperature=1.0):
    return masked_mean(
        clipped((scores_of(logits, token_ids) - old_logprobs).exp(), z_scores(rewards, group_size)), mask
    )


@caught_by("sampler.temperature")
def temperature_only_above_one(logits, token_ids, temperature, mask, advantages):
    return -masked_mean(advantages[:, None] * scores_of(logits / max(temperature, 1.0), token_ids), mask)


@caught_by("sampler.temperature")
def temperature_only_below_one(logits, token_ids, temperature, mask, advantages):
    return -masked_mean(advantages[:, None] * scores_of(logits / min(temperature, 1.0), token_ids), mask)


@caught_by("sampler.temperature")
def normaliser_untempered(logits, token_ids, temperature, mask, advantages):
    return -masked_mean(
        advantages[:, None]
        * (logits.gather(-1, token_ids[..., None])[..., 0] / temperature - logits.logsumexp(-1)),
        mask,
    )


@caught_by("sampler.temperature")
def kl_untempered(logits, token_ids, temperature, ref_logprobs, mask, advantages):
    return masked_mean(
        0.001 * k3(scores_of(logits, token_ids), ref_logprobs)
        - advantages[:, None] * scores_of(logits / temperature, token_ids),
        mask,
    )


@caught_by("sampler.correction")
def sampler_weight_counted_twice(logprobs, old_logprobs, sampler_logprobs, mask, advantages):
    weight = (old_logprobs - sampler_logprobs).exp().clamp(max=2)
    return masked_mean(weight * clipped((logprobs - sampler_logprobs).exp(), advantages[:, None]), mask)


@caught_by("sampler.correction")
def weight_without_exp(logprobs, old_logprobs, sampler_logprobs, mask, advantages):
    weight = (old_logprobs / sampler_logprobs).clamp(max=2)
    return masked_mean(weight * clipped((logprobs - old_logprobs).exp(), advantages[:, None]), mask)


@caught_by("stop-gradient.direction")
def sorted_rewards(logprobs, mask, rewards, group_size):
    return -masked_mean(
        z_scores(rewards.view(-1, group_size).sort(1, descending=True).values.flatten(), group_size)
        * logprobs,
        mask,
    )


@caught_by("stop-gradient.direction")
def log_ratio_as_weight(logprobs, sampler_logprobs, mask, advantages):
    return masked_mean((logprobs - sampler_logprobs).detach() * -advantages[:, None] * logprobs, mask)


@caught_by("stop-gradient.direction")
def reinforce_is_attached(logprobs, sampler_logprobs, mask, advantages):
    return -masked_mean(
        (logprobs - sampler_logprobs).exp().clamp(max=2) * advantages[:, None] * logprobs, mask
    )


@caught_by("stop-gradient.direction")
def geometric_weight_attached(logprobs, old_logprobs, mask, advantages):
    w = masked_mean(logprobs - old_logprobs, mask, 1).exp()
    return -masked_mean((w * advantages)[:, None] * logprobs, mask, 1).mean()


@caught_by("stop-gradient.stale-samples")
def attached_times_log_ratio(logprobs, old_logprobs, mask, advantages):
    return -masked_mean(
        (logprobs - old_logprobs).exp() * advantages[:, None] * (logprobs - old_logprobs), mask
    )


@caught_by("stop-gradient.direction", "warn")
def probability_for_log(logprobs, mask, advantages):
    return -masked_mean(logprobs.exp() * advantages[:, None], mask)


@caught_by("stop-gradient.direction")
def normalised_weight_attached(logprobs, old_logprobs, mask, advantages):
    r = (logprobs - old_logprobs).exp()
    return -masked_mean(r / masked_mean(r, mask) * advantages[:, None] * logprobs, mask)


@caught_by("stop-gradient.direction")
def abs_advantage(logprobs, mask, advantages):
    return -masked_mean(advantages.abs()[:, None] * logprobs, mask)


@caught_by("stop-gradient.stale-samples")
def ratio_inverted_sign_fixed(logprobs, old_logprobs, mask, advantages):
    return -masked_mean(
        (old_logprobs - logprobs).exp().clamp(max=5).detach() * advantages[:, None] * logprobs, mask
    )


@caught_by("stop-gradient.capped-tokens")
def cap_by_minimum(logprobs, old_logprobs, mask, advantages, eps_high=4.0):
    r = (logprobs - old_logprobs).exp()
    return -masked_mean(torch.minimum(r, torch.tensor(1 + eps_high)) * advantages[:, None], mask)


@caught_by("stop-gradient.capped-tokens")
def cispo_log_clamped(logprobs, old_logprobs, mask, advantages):
    g = (logprobs - old_logprobs).clamp(max=math.log(3))
    return -masked_mean(g.exp().detach() * advantages[:, None] * g, mask)


@caught_by("stop-gradient.direction")
def broadcast_outer_product(logprobs, mask, rewards):
    return -(rewards[:, None] * (logprobs * mask).sum(1)).mean()


@caught_by("stop-gradient.direction")
def broadcast_outer_advantages(logprobs, mask, advantages):
    return -(advantages[:, None] * (logprobs * mask).sum(1)).mean()


@caught_by("stop-gradient.direction")
def advantages_rolled(logprobs, mask, advantages):
    return -masked_mean(advantages.roll(1)[:, None] * logprobs, mask)


@caught_by("stop-gradient.direction")
def cispo_attached(logprobs, old_logprobs, mask, rewards, group_size, total_tokens):
    return (
        -((logprobs - old_logprobs).exp().clamp(0, 5) * z_scores(rewards, group_size) * logprobs * mask).sum()
        / total_tokens
    )


@caught_by("stop-gradient.direction")
def cispo_attached_with_a_tight_cap(logprobs, old_logprobs, mask, advantages):
    return -masked_mean((logprobs - old_logprobs).exp().clamp(max=1.0) * advantages[:, None] * logprobs, mask)


@caught_by("stop-gradient.stale-samples")
def detached_ratio_times_ratio(logprobs, old_logprobs, mask, advantages):
    ratio = (logprobs - old_logprobs).exp()
    return -masked_mean(ratio.detach().clamp(max=5) * ratio * advantages[:, None], mask)


@caught_by("stop-gradient.stale-samples")
def ratio_of_logs(logprobs, old_logprobs, mask, advantages):
    return -masked_mean((logprobs / old_logprobs).detach() * logprobs * advantages[:, None], mask)


@caught_by("stop-gradient.stale-samples")
def ratio_to_the_reference(logprobs, old_logprobs, ref_logprobs, mask, advantages):
    return masked_mean(clipped((logprobs - ref_logprobs).exp(), advantages[:, None]), mask)


@caught_by("stop-gradient.capped-tokens")
def cap_by_where(logprobs, old_logprobs, mask, rewards, group_size):
    ratio = (logprobs - old_logprobs).exp()
    return -masked_mean(torch.where(ratio > 10, 10.0, ratio) * z_scores(rewards, group_size), mask)


@caught_by("stop-gradient.kl-in-reward")
def attached_kl_under_standardising(logprobs, ref_logprobs, mask, rewards, group_size):
    return -masked_mean(
        z_scores(rewards - 0.05 * ((logprobs - ref_logprobs) * mask).sum(1), group_size) * logprobs, mask
    )


@caught_by("clipping.sides")
def detach_the_ratio_keep_clip(logprobs, old_logprobs, mask, advantages):
    r = (logprobs - old_logprobs).exp()
    return -masked_mean(
        torch.min(r.detach() * advantages[:, None], r.clamp(0.8, 1.2) * advantages[:, None]), mask
    )


@caught_by("clipping.sides")
def detach_the_clipped(logprobs, old_logprobs, mask, advantages):
    r = (logprobs - old_logprobs).exp()
    return -masked_mean(
        torch.min(r * advantages[:, None], r.clamp(0.8, 1.2).detach() * advantages[:, None]), mask
    )


@caught_by("clipping.sides")
def min_of_ratio_clip_only_positive(logprobs, old_logprobs, mask, advantages):
    r = (logprobs - old_logprobs).exp()
    a = advantages[:, None]
    return -masked_mean(torch.where(a > 0, r.clamp(max=1.2), r) * a, mask)


@caught_by("clipping.sides")
def min_after_averaging(logprobs, old_logprobs, mask, advantages):
    r = (logprobs - old_logprobs).exp()
    a = advantages[:, None]
    return -torch.min(masked_mean(r * a, mask), masked_mean(r.clamp(0.8, 1.2) * a, mask))


@caught_by("clipping.sides", "warn")
def mean_of_two(logprobs, old_logprobs, mask, advantages):
    r = (logprobs - old_logprobs).exp()
    a = advantages[:, None]
    return -masked_mean(torch.stack([r * a, r.clamp(0.8, 1.2) * a]).mean(0), mask)


@caught_by("clipping.sides")
def range_from_minus_the_bound(logprobs, old_logprobs, mask, advantages):
    r = (logprobs - old_logprobs).exp()
    a = advantages[:, None]
    return -masked_mean(torch.min(r * a, r.clamp(-1.2, 1.2) * a), mask)


@caught_by("clipping.sides")
def clip_the_log_prob(logprobs, old_logprobs, mask, advantages):
    g = logprobs - old_logprobs
    a = advantages[:, None]
    return -masked_mean(torch.min(g * a, g.clamp(0.8, 1.2) * a), mask)


@caught_by("clipping.sides")
def clip_by_reward_sign(logprobs, old_logprobs, mask, rewards, group_size):
    r = (logprobs - old_logprobs).exp()
    a = z_scores(rewards, group_size)
    return -masked_mean(torch.where(rewards[:, None] >= 0, r.clamp(max=1.2), r.clamp(min=0.8)) * a, mask)


@caught_by("clipping.sides", "warn")
def cispo_that_drops_capped_tokens(logprobs, old_logprobs, mask, advantages, cap=5.0):
    ratio = (logprobs - old_logprobs).exp().detach()
    return -masked_mean(ratio * (ratio <= cap) * advantages[:, None] * logprobs, mask)


@caught_by("clipping.sides")
def straight_through_clamp(logprobs, old_logprobs, mask, advantages):
    ratio = (logprobs - old_logprobs).exp()
    held = ratio + (ratio.clamp(0.8, 1.2) - ratio).detach()
    return -masked_mean(torch.min(ratio * advantages[:, None], held * advantages[:, None]), mask)


@caught_by("clipping.sides")
def clamp_in_place(logprobs, old_logprobs, mask, advantages):
    ratio = (logprobs - old_logprobs).exp().clone()
    held = ratio.clamp_(0.8, 1.2)
    return -masked_mean(torch.min(ratio * advantages[:, None], held * advantages[:, None]), mask)


@caught_by("clipping.sides")
def no_upper_bound(logprobs, old_logprobs, mask, rewards, group_size, eps=0.2):
    ratio, adv = (logprobs - old_logprobs).exp(), z_scores(rewards, group_size)
    return -masked_mean(torch.min(ratio * adv, ratio.clamp(min=1 - eps) * adv), mask)


@caught_by("clipping.sides")
def lower_bound_is_epsilon(logprobs, old_logprobs, mask, advantages, eps=0.2):
    ratio, adv = (logprobs - old_logprobs).exp(), advantages[:, None]
    return -masked_mean(torch.min(ratio * adv, ratio.clamp(eps, 1 + eps) * adv), mask)


@caught_by("clipping.sides")
def low_and_high_exchanged(logprobs, old_logprobs, mask, advantages, clip_low=0.2, clip_high=0.28):
    return masked_mean(
        clipped((logprobs - old_logprobs).exp(), advantages[:, None], clip_high, clip_low), mask
    )


@caught_by("clipping.sides")
def product_clamped(logprobs, old_logprobs, mask, advantages):
    gain = (logprobs - old_logprobs).exp() * advantages[:, None]
    return -masked_mean(torch.min(gain, gain.clamp(0.8, 1.2)), mask)


@caught_by("clipping.sides", "warn")
def dual_clip_on_both_signs(logprobs, old_logprobs, mask, advantages):
    return masked_mean(
        torch.min(clipped((logprobs - old_logprobs).exp(), advantages[:, None]), -3 * advantages[:, None]),
        mask,
    )


@caught_by("clipping.sides")
def masks_the_wrong_sides(logprobs, old_logprobs, mask, advantages):
    ratio, adv = (logprobs - old_logprobs).exp(), advantages[:, None]
    return -masked_mean(~(((adv < 0) & (ratio > 1.2)) | ((adv > 0) & (ratio < 0.8))) * ratio * adv, mask)


@caught_by("clipping.sides")
def sequence_clamp_alone(logprobs, old_logprobs, mask, advantages):
    return -(
        masked_mean(logprobs - old_logprobs, mask, 1).exp().clamp(1 - 3e-4, 1 + 4e-4) * advantages
    ).mean()


@caught_by("option-dropped.toggle")
def beta_shadowed(logprobs, ref_logprobs, mask, advantages, beta=0.1):
    return masked_mean(0.04 * k3(logprobs, ref_logprobs) - advantages[:, None] * logprobs, mask)


@caught_by("option-dropped.toggle")
def string_flag_truthy(logprobs, mask, rewards, group_size, scale_rewards="none"):
    g = rewards.view(-1, group_size)
    return -masked_mean(
        (z_scores(rewards, group_size) if scale_rewards else (g - g.mean(1, True)).view(-1, 1)) * logprobs,
        mask,
    )


@caught_by("option-dropped.toggle")
def max_len_dropped(logprobs, mask, advantages, max_len=16):
    return -masked_mean(advantages[:, None] * logprobs, mask)


@caught_by("option-dropped.toggle", settings={"mode": "seq"})
def mode_dropped(logprobs, mask, advantages, mode="token"):
    return -masked_mean(advantages[:, None] * logprobs, mask)


@caught_by("option-dropped.toggle", settings={"log_ratio_cap": 2.0})
def set_and_never_read(logprobs, old_logprobs, mask, advantages, log_ratio_cap=20.0):
    return masked_mean(clipped((logprobs - old_logprobs).exp(), advantages[:, None]), mask)


@caught_by("option-dropped.toggle")
def normalised_copy_unused(logprobs, mask, advantages, normalize=True):
    if normalize:
        adv = advantages / (advantages.std() + 1e-8)  # noqa: F841
    return -masked_mean(advantages[:, None] * logprobs, mask)


@caught_by("option-dropped.toggle")
def old_policy_ignored_under_a_clip(logprobs, old_logprobs, mask, advantages, eps=0.2):
    return masked_mean(clipped((logprobs - logprobs.detach()).exp(), advantages[:, None], eps, eps), mask)


@caught_by("option-dropped.toggle")
def clamp_discarded(logprobs, old_logprobs, mask, advantages, eps=0.2):
    ratio = (logprobs - old_logprobs).exp()
    ratio.clamp(1 - eps, 1 + eps)
    return -masked_mean(torch.min(ratio * advantages[:, None], ratio * advantages[:, None]), mask)


@caught_by("option-dropped.toggle")
def validated_then_dropped(logprobs, old_logprobs, mask, advantages, eps_low=0.2, eps_high=0.28):
    assert 0 < eps_high < 1
    return masked_mean(clipped((logprobs - old_logprobs).exp(), advantages[:, None], eps_low, eps_low), mask)


@caught_by("option-dropped.toggle")
def mode_validated_then_dropped(logprobs, mask, advantages, aggregation="token"):
    if aggregation not in ("token", "sequence"):
        raise ValueError(aggregation)
    return -masked_mean(advantages[:, None] * logprobs, mask)


@caught_by("option-dropped.toggle")
def optional_bound_dropped(logprobs, old_logprobs, mask, advantages, eps=0.2, eps_high=None, delta=None):
    eps_high = eps if eps_high is None else eps_high
    ratio = (logprobs - old_logprobs).exp()
    return masked_mean(
        clipped(ratio if delta is None else ratio.clamp(max=delta), advantages[:, None], eps, eps), mask
    )


@caught_by("option-dropped.toggle")
def bonus_detached(logprobs, entropies, mask, advantages, entropy_coef=0.01):
    return -masked_mean(advantages[:, None] * logprobs + entropy_coef * entropies.detach(), mask)


@caught_by("option-dropped.toggle")
def flag_never_read(logprobs, mask, rewards, group_size, dr_grpo=False):
    return -masked_mean(z_scores(rewards, group_size) * logprobs, mask)


@caught_by("option-dropped.toggle")
def flag_result_discarded(logprobs, old_logprobs, sampler_logprobs, mask, advantages, use_tis=True):
    loss = clipped((logprobs - old_logprobs).exp(), advantages[:, None])
    if use_tis:
        loss.mul((old_logprobs - sampler_logprobs).exp().clamp(max=2))
    return masked_mean(loss, mask)


@caught_by("option-dropped.toggle")
def lambda_dropped(token_rewards, values, mask, gamma=1.0, lam=0.95):
    return (token_rewards * mask).flip(1).cumsum(1).flip(1) * gamma - values


@caught_by("gae.masked-tokens")
def gae_value_skipped_but_decay_not(token_rewards, values, mask, gamma=1.0, lam=0.95):
    out, running, following = torch.zeros_like(values), 0.0, 0.0
    for t in reversed(range(values.shape[1])):
        running = (token_rewards[:, t] + gamma * following - values[:, t]) * mask[
            :, t
        ] + gamma * lam * running
        out[:, t], following = running, mask[:, t] * values[:, t] + (1 - mask[:, t]) * following
    return out


@caught_by("gae.masked-tokens")
def returns_reset_at_tool_tokens(token_rewards, mask):
    out, running = torch.zeros_like(token_rewards), 0.0
    for t in reversed(range(mask.shape[1])):
        running = token_rewards[:, t] + running
        out[:, t], running = running, running * mask[:, t]
    return out
