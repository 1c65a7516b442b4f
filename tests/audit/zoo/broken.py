"""Broken losses, written unlike the examples. Each says which check must catch it."""

import torch
import torch.nn.functional as F

from tests.audit.zoo.parts import caught_by, k3, masked_mean


def _ppo(ratio, advantages):
    return torch.maximum(-advantages[:, None] * ratio, -advantages[:, None] * ratio.clamp(0.8, 1.2))


def _pg(logprobs, mask, advantages):
    return -(advantages.reshape(-1) * (logprobs * mask).sum(1)).mean()


def _pick(table, token_ids):
    return table.gather(-1, token_ids[..., None])[..., 0]


@caught_by("batch-split.unequal-lengths", accumulate="mean")
def mean_of_token_means(logprobs, mask, advantages):
    return -masked_mean(advantages[:, None] * logprobs, mask)


@caught_by("batch-split.equal-lengths", accumulate="mean")
def divided_twice(logprobs, mask, advantages, total_tokens):
    return -(advantages[:, None] * logprobs * mask).sum() / total_tokens


@caught_by("batch-split.unequal-lengths", accumulate="mean")
def only_the_small_kl_is_local(logprobs, ref_logprobs, mask, advantages):
    return _pg(logprobs, mask, advantages) + 1e-4 * masked_mean(k3(logprobs, ref_logprobs), mask)


@caught_by("batch-split.unequal-lengths", accumulate="mean")
def local_mean_under_batch_baseline(logprobs, mask, rewards):
    return -masked_mean((rewards - rewards.mean())[:, None] * logprobs, mask)


@caught_by("batch-split.equal-lengths", accumulate="sum")
def only_the_entropy_is_local(logprobs, entropies, mask, advantages, total_tokens):
    return -(advantages[:, None] * logprobs * mask).sum() / total_tokens - 0.001 * masked_mean(
        entropies, mask
    )


@caught_by("padding.extra-columns")
def mean_over_the_grid(logprobs, mask, advantages):
    return -(advantages[:, None] * logprobs * mask).mean()


@caught_by("padding.masked-gradient")
def unmasked_kl(logprobs, ref_logprobs, mask, advantages):
    return _pg(logprobs, mask, advantages) + 0.001 * k3(logprobs, ref_logprobs).sum(1).mean()


@caught_by("padding.masked-gradient")
def unmasked_entropy(logprobs, entropies, mask, advantages):
    return _pg(logprobs, mask, advantages) - 0.001 * entropies.sum(1).mean()


@caught_by("padding.masked-values")
def unmasked_kl_reward(logprobs, ref_logprobs, mask, advantages):
    return _pg(logprobs, mask, advantages - 0.02 * (logprobs - ref_logprobs).sum(1).detach())


@caught_by("padding.masked-values")
def unmasked_sequence_weight(logprobs, old_logprobs, sampler_logprobs, mask, advantages):
    weight = (old_logprobs - sampler_logprobs).sum(1, keepdim=True).exp().clamp(max=2)
    return masked_mean(weight * _ppo((logprobs - old_logprobs).exp(), advantages), mask)


@caught_by("padding.masked-values")
def whitening_over_padding(logprobs, mask, token_advantages):
    whitened = (token_advantages - token_advantages.mean()) / (token_advantages.std() + 1e-8)
    return -masked_mean(whitened * logprobs, mask)


@caught_by("masked-rows.counted")
def rows_times_mean_length(logprobs, mask, advantages):
    lengths = mask.sum(1)
    return -(advantages[:, None] * logprobs * mask).sum() / (len(lengths) * lengths[lengths > 0].mean())


@caught_by("non-finite.overflow-under-mask", "assumes")
def where_after_exp(logprobs, old_logprobs, mask, advantages):
    return torch.where(mask > 0, _ppo((logprobs - old_logprobs).exp(), advantages), 0.0).sum()


@caught_by("wrong-tokens.sampled-tokens", "warn")
def mask_before_eos(logits, token_ids, temperature, advantages):
    mask = (token_ids == logits.shape[-1] - 1).cumsum(1) == 0
    return _pg(_pick((logits / temperature).log_softmax(-1), token_ids), mask, advantages)


@caught_by("wrong-tokens.sampled-tokens", "warn")
def built_in_eos_dropped(logprobs, token_ids, advantages):
    return _pg(logprobs, (token_ids == 2).cumsum(1) == 0, advantages)


@caught_by("wrong-tokens.pad-is-eos")
def shared_default_ids(logprobs, token_ids, advantages, pad_token_id=50256, eos_token_id=50256):
    return _pg(logprobs, token_ids != pad_token_id, advantages)


@caught_by("wrong-tokens.sampled-tokens", "warn")
def mask_shifted(logprobs, mask, advantages):
    return _pg(logprobs[:, :-1], mask[:, 1:], advantages)


@caught_by("wrong-tokens.sampled-tokens")
def last_column_dropped(logprobs, mask, advantages):
    return _pg(logprobs[:, :-1], mask[:, :-1], advantages)


@caught_by("wrong-tokens.no-eos")
def argmax_without_eos(logprobs, token_ids, advantages, eos_id):
    ends = (token_ids == eos_id).int().argmax(1, keepdim=True)
    return _pg(logprobs, torch.arange(token_ids.shape[1]) <= ends, advantages)


@caught_by("wrong-tokens.prompt-and-tools")
def mask_from_lengths(logprobs, mask, advantages):
    return _pg(logprobs, torch.arange(mask.shape[1]) < mask.sum(1, keepdim=True), advantages)


@caught_by("misaligned.logits")
def shifted_backwards(logits, token_ids, mask, advantages):
    return _pg(_pick(logits[:, 1:].log_softmax(-1), token_ids[:, :-1]), mask[:, :-1], advantages)


@caught_by("misaligned.logits")
def softmax_over_time(logits, token_ids, mask, advantages):
    return _pg(_pick(F.log_softmax(logits, dim=1), token_ids), mask, advantages)


@caught_by("misaligned.logits")
def raw_logits(logits, token_ids, mask, advantages):
    return _pg(_pick(logits, token_ids), mask, advantages)


@caught_by("misaligned.logits")
def reshape_for_transpose(logits, token_ids, mask, advantages):
    rows, tokens, vocab = logits.shape
    return _pg(
        -F.cross_entropy(logits.reshape(rows, vocab, tokens), token_ids, reduction="none"), mask, advantages
    )


@caught_by("misaligned.logits", logits="next")
def shift_forgotten(logits, token_ids, mask, advantages):
    return _pg(_pick(logits.log_softmax(-1), token_ids), mask, advantages)


@caught_by("misaligned.logits", logits="same")
def shifted_twice(logits, token_ids, mask, advantages):
    return _pg(_pick(logits[:, :-1].log_softmax(-1), token_ids[:, 1:]), mask[:, 1:], advantages)


@caught_by("misaligned.other-policies")
def reference_rolled(logprobs, ref_logprobs, mask, advantages):
    return _pg(logprobs, mask, advantages) + 0.1 * masked_mean(k3(logprobs, ref_logprobs.roll(1, 1)), mask)


@caught_by("misaligned.other-policies")
def old_rolled(logprobs, old_logprobs, mask, advantages):
    return masked_mean(_ppo((logprobs - old_logprobs.roll(-1, 1)).exp(), advantages), mask)


@caught_by("groups-mixed.reward-shift")
def axes_swapped(logprobs, mask, rewards, group_size):
    groups = rewards.view(group_size, -1)
    return _pg(logprobs, mask, groups - groups.mean(0))


@caught_by("groups-mixed.reward-shift")
def axes_swapped_built_in(logprobs, mask, rewards, k=4):
    groups = rewards.view(k, -1)
    return _pg(logprobs, mask, groups - groups.mean(0))


@caught_by("groups-mixed.reward-shift")
def mean_over_the_wrong_axis(logprobs, mask, rewards, group_size):
    groups = rewards.view(-1, group_size)
    return _pg(logprobs, mask, groups - groups.mean(0))


@caught_by("groups-mixed.reward-shift")
def pairs_whatever_the_size(logprobs, mask, rewards, group_size):
    return _pg(logprobs, mask, torch.cat([r - r.mean() for r in rewards.split(4)]))


@caught_by("groups-mixed.reward-shift")
def deviations_tiled(logprobs, mask, rewards, group_size):
    groups = rewards.view(-1, group_size)
    centred = (groups - groups.mean(1, keepdim=True)).flatten()
    return _pg(logprobs, mask, centred / (groups.std(1).repeat(group_size) + 0.1))


@caught_by("groups-mixed.uneven-groups")
def equal_sizes_assumed(logprobs, mask, rewards, group_ids):
    groups = rewards.view(len(group_ids.unique()), -1)
    return _pg(logprobs, mask, groups - groups.mean(1, keepdim=True))


@caught_by("groups-mixed.uneven-groups")
def first_size_for_all(logprobs, mask, rewards, group_ids):
    sums = torch.bincount(group_ids, rewards)
    return _pg(logprobs, mask, rewards - sums[group_ids] / (group_ids == 0).sum())


@caught_by("ties.one-outlier", "assumes")
def deviation_of_the_others(rewards, group_size):
    groups = rewards.view(-1, 1, group_size).expand(-1, group_size, -1)
    others = groups[:, ~torch.eye(group_size, dtype=torch.bool)].view(-1, group_size - 1)
    deviation = others.std(1, unbiased=False)
    return torch.where(
        deviation > 0, (rewards - others.mean(1)) / (deviation + 1e-6), rewards - others.mean(1)
    )


@caught_by("ties.one-outlier")
def one_pass_deviation_of_the_others(rewards, group_size):
    groups = rewards.view(-1, group_size)
    others = 1 - torch.eye(group_size, dtype=rewards.dtype)
    mean, square = (x @ others / (group_size - 1) for x in (groups, groups**2))
    deviation = (square - mean**2).sqrt().nan_to_num()
    return torch.where(deviation > 0, (groups - mean) / (deviation + 1e-6), groups - mean).flatten()


@caught_by("ties.equal-rewards")
def one_pass_variance(logprobs, mask, rewards, group_size):
    groups = rewards.float().view(-1, group_size)
    mean = groups.mean(1, keepdim=True)
    deviation = (groups.square().mean(1, keepdim=True) - mean**2).sqrt()
    return _pg(logprobs, mask, (groups - mean) / (deviation + 1e-6))


@caught_by("ties.equal-rewards")
def mean_of_zero(logprobs, mask, rewards, group_size):
    groups = rewards.view(-1, group_size)
    return _pg(logprobs, mask, groups / groups.mean(1, keepdim=True) - 1)


@caught_by("ties.missing-reward")
def missing_is_zero(logprobs, mask, rewards, group_size):
    groups = rewards.nan_to_num().view(-1, group_size)
    return _pg(logprobs, mask, groups - groups.mean(1, keepdim=True))


@caught_by("ties.missing-reward")
def missing_in_the_baseline(logprobs, mask, rewards, group_size):
    groups = rewards.view(-1, group_size)
    return _pg(logprobs, mask, (groups - groups.nansum(1, keepdim=True) / group_size).nan_to_num())


@caught_by("kl-gradient.expected-gradient")
def kl_under_no_grad(logprobs, ref_logprobs, mask, advantages):
    with torch.no_grad():
        kl = masked_mean(k3(logprobs, ref_logprobs), mask)
    return _pg(logprobs, mask, advantages) + 0.04 * kl


@caught_by("kl-gradient.expected-gradient")
def kl_from_old_policy(logprobs, old_logprobs, ref_logprobs, mask, advantages):
    ratio = (logprobs - old_logprobs).exp()
    return masked_mean(_ppo(ratio, advantages) + 0.04 * k3(old_logprobs, ref_logprobs), mask)


@caught_by("kl-gradient.expected-gradient")
def kl_subtracted(logprobs, ref_logprobs, mask, advantages):
    return _pg(logprobs, mask, advantages) - 0.04 * masked_mean(k3(logprobs, ref_logprobs), mask)


@caught_by("kl-gradient.expected-gradient")
def k3_in_the_reward(logprobs, ref_logprobs, mask, advantages):
    return _pg(logprobs, mask, advantages - 0.1 * (k3(logprobs, ref_logprobs) * mask).sum(1).detach())


@caught_by("kl-gradient.expected-gradient")
def kl_times_sequence_ratio(logprobs, old_logprobs, ref_logprobs, mask, advantages):
    ratio = masked_mean(logprobs - old_logprobs, mask, 1).exp()[:, None]
    return masked_mean(_ppo(ratio, advantages) + 0.04 * ratio * k3(logprobs, ref_logprobs), mask)


@caught_by("kl-gradient.expected-gradient")
def kl_weighted_by_probability_again(logprobs, ref_logprobs, mask, advantages):
    return _pg(logprobs, mask, advantages) + 0.1 * masked_mean(
        logprobs.exp() * (logprobs - ref_logprobs), mask
    )


@caught_by("kl-gradient.expected-gradient")
def k3_the_wrong_way_round(logprobs, ref_logprobs, mask, advantages):
    return _pg(logprobs, mask, advantages) + 0.1 * masked_mean(k3(ref_logprobs, logprobs), mask)


@caught_by("sampler.temperature")
def multiplied_by_temperature(logits, token_ids, temperature, mask, advantages):
    return _pg(_pick((logits * temperature).log_softmax(-1), token_ids), mask, advantages)


@caught_by("sampler.temperature")
def temperature_after_softmax(logits, token_ids, temperature, mask, old_logprobs, advantages):
    scores = _pick(logits.log_softmax(-1), token_ids) / temperature
    return masked_mean(_ppo((scores - old_logprobs).exp(), advantages), mask)


@caught_by("sampler.truncation")
def top_k_ignored(logits, token_ids, temperature, top_k, mask, advantages):
    return _pg(_pick((logits / temperature).log_softmax(-1), token_ids), mask, advantages)


@caught_by("sampler.correction")
def correction_upside_down(logprobs, old_logprobs, sampler_logprobs, mask, advantages):
    weight = (sampler_logprobs - old_logprobs).exp().clamp(max=2)
    return masked_mean(weight * _ppo((logprobs - old_logprobs).exp(), advantages), mask)


@caught_by("sampler.correction", "warn")
def correction_ignored(logprobs, sampler_logprobs, mask, advantages):
    return _pg(logprobs, mask, advantages)


@caught_by("stop-gradient.stale-samples")
def attached_correction(logprobs, old_logprobs, sampler_logprobs, mask, advantages):
    weight = (logprobs - sampler_logprobs).exp().clamp(max=2)
    return masked_mean(weight * _ppo((logprobs - old_logprobs).exp(), advantages), mask)


@caught_by("stop-gradient.direction")
def attached_sequence_weight(logprobs, old_logprobs, mask, advantages):
    return _pg(logprobs, mask, advantages * ((logprobs - old_logprobs) * mask).sum(1).exp())


@caught_by("stop-gradient.direction")
def ratio_to_itself(logprobs, mask, advantages):
    return masked_mean(_ppo((logprobs - logprobs.clone()).exp(), advantages), mask)


@caught_by("stop-gradient.direction")
def all_detached(logprobs, old_logprobs, mask, advantages):
    return masked_mean(_ppo((logprobs - old_logprobs).exp().detach(), advantages), mask)


@caught_by("stop-gradient.direction")
def sign_forgotten(logprobs, mask, advantages):
    return -_pg(logprobs, mask, advantages)


@caught_by("stop-gradient.kl-in-reward")
def attached_kl_reward(logprobs, ref_logprobs, mask, rewards, group_size):
    groups = (rewards - 0.05 * ((logprobs - ref_logprobs) * mask).sum(1)).view(-1, group_size)
    return _pg(logprobs, mask, groups - groups.mean(1, keepdim=True))


@caught_by("stop-gradient.capped-tokens")
def cispo_through_the_clamp(logprobs, old_logprobs, mask, advantages):
    return -masked_mean((logprobs - old_logprobs).exp().clamp(max=4) * advantages[:, None], mask)


@caught_by("clipping.sides")
def optimistic(logprobs, old_logprobs, mask, advantages):
    ratio, advantages = (logprobs - old_logprobs).exp(), advantages[:, None]
    return masked_mean(torch.min(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)), mask)


@caught_by("clipping.sides")
def clamp_alone(logprobs, old_logprobs, mask, advantages):
    return -masked_mean((logprobs - old_logprobs).exp().clamp(0.8, 1.2) * advantages[:, None], mask)


@caught_by("clipping.sides")
def range_around_zero(logprobs, old_logprobs, mask, advantages):
    ratio, advantages = (logprobs - old_logprobs).exp(), advantages[:, None]
    return -masked_mean(torch.min(advantages * ratio, advantages * ratio.clamp(-0.2, 0.2)), mask)


@caught_by("clipping.sides")
def log_ratio_clamped(logprobs, old_logprobs, mask, advantages):
    gap, advantages = logprobs - old_logprobs, advantages[:, None]
    return -masked_mean(torch.min(advantages * gap.exp(), advantages * gap.clamp(0.8, 1.2).exp()), mask)


@caught_by("clipping.sides")
def no_lower_bound(logprobs, old_logprobs, mask, advantages):
    ratio, advantages = (logprobs - old_logprobs).exp(), advantages[:, None]
    return -masked_mean(torch.min(advantages * ratio, advantages * ratio.clamp(max=1.2)), mask)


@caught_by("clipping.sides")
def bounds_swapped(logprobs, old_logprobs, mask, advantages):
    ratio, advantages = (logprobs - old_logprobs).exp(), advantages[:, None]
    return -masked_mean(torch.min(advantages * ratio, advantages * ratio.clamp(1.2, 0.8)), mask)


@caught_by("option-dropped.toggle")
def flag_overwritten(logprobs, mask, advantages, normalize_by_length=True):
    normalize_by_length = True
    return _pg(logprobs, mask, advantages / mask.sum(1) if normalize_by_length else advantages)


@caught_by("option-dropped.toggle")
def term_never_added(logprobs, entropies, mask, advantages, entropy_coef=0.01):
    loss = _pg(logprobs, mask, advantages)
    loss - entropy_coef * masked_mean(entropies, mask)
    return loss


@caught_by("option-dropped.toggle", settings={"beta": 0.1})
def swallowed_by_kwargs(logprobs, mask, advantages, **options):
    return _pg(logprobs, mask, advantages)


@caught_by("gae.masked-tokens")
def gae_ignoring_the_mask(rewards, values, mask, gamma=1.0, lam=1.0):
    values, running, columns = F.pad(values * mask, (0, 1)), 0, []
    for t in reversed(range(rewards.shape[1])):
        running = rewards[:, t] + gamma * values[:, t + 1] - values[:, t] + gamma * lam * running
        columns.append(running)
    return torch.stack(columns[::-1], 1)


@caught_by("gae.masked-tokens")
def gae_reset_at_masked_tokens(logprobs, token_rewards, values, mask):
    values, live = F.pad(values, (0, 1)), F.pad(mask, (0, 1))
    running, columns = 0, []
    for t in reversed(range(mask.shape[1])):
        running = token_rewards[:, t] - values[:, t] + live[:, t + 1] * (values[:, t + 1] + 0.9 * running)
        columns.append(running)
    return -masked_mean(torch.stack(columns[::-1], 1) * logprobs, mask)
