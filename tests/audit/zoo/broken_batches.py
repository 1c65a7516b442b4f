"""Whole losses with one slip each in how they handle rows, tokens and groups."""

import torch
import torch.nn.functional as F

from tests.audit.zoo.parts import caught_by, clipped, k3, masked_mean, scores_of, z_scores


@caught_by("batch-split.unequal-lengths", accumulate="sum")
def pieces_weighted_by_tokens(logprobs, mask, advantages, total_tokens):
    return -masked_mean(advantages[:, None] * logprobs, mask, 1).mean() * mask.sum() / total_tokens


@caught_by("batch-split.equal-lengths", accumulate="sum")
def row_mean_summed(logprobs, old_logprobs, mask, rewards, group_size):
    return masked_mean(
        clipped((logprobs - old_logprobs).exp(), z_scores(rewards, group_size)), mask, 1
    ).mean()


@caught_by("batch-split.unequal-lengths", accumulate="mean")
def longest_in_the_piece(logprobs, mask, advantages):
    return -(advantages[:, None] * logprobs * mask).sum(1).mean() / mask.sum(1).max()


@caught_by("batch-split.equal-lengths", accumulate="sum")
def local_kl_in_float32(logprobs, old_logprobs, ref_logprobs, mask, rewards, group_size, total_tokens):
    logprobs = logprobs.float()
    pg = (
        clipped((logprobs - old_logprobs.float()).exp(), z_scores(rewards.float(), group_size)) * mask
    ).sum()
    return pg / total_tokens + 0.001 * masked_mean(k3(logprobs, ref_logprobs.float()), mask)


@caught_by("batch-split.unequal-lengths", accumulate="mean")
def whitened_local_mean(logprobs, old_logprobs, mask, advantages):
    adv = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return masked_mean(clipped((logprobs - old_logprobs).exp(), adv[:, None]), mask)


@caught_by("batch-split.equal-lengths", accumulate="sum")
def share_of_tokens_twice(logprobs, mask, advantages, total_tokens):
    return -(advantages[:, None] * logprobs * mask).sum() / total_tokens * mask.sum() / total_tokens


@caught_by("padding.masked-gradient")
def no_ids_at_all(logits, token_ids, temperature, advantages):
    return -(advantages[:, None] * scores_of(logits / temperature, token_ids)).mean()


@caught_by("padding.masked-gradient")
def mask_from_logprob_zero(logprobs, mask, advantages):
    return -masked_mean(advantages[:, None] * logprobs, logprobs != 0)


@caught_by("padding.extra-columns")
def masks_ratio_not_loss(logprobs, old_logprobs, mask, advantages):
    return clipped(((logprobs - old_logprobs) * mask).exp(), advantages[:, None]).mean()


@caught_by("padding.extra-columns")
def pads_count_in_variance(logprobs, mask, token_advantages):
    mean = masked_mean(token_advantages, mask)
    var = ((token_advantages * mask - mean) ** 2).sum() / mask.sum()
    return -masked_mean((token_advantages - mean) / (var + 1e-8).sqrt() * logprobs, mask)


@caught_by("padding.extra-columns")
def reward_at_last_column(logprobs, mask, rewards, gamma=0.95):
    returns = rewards[:, None] * gamma ** torch.arange(mask.shape[1] - 1, -1, -1)
    return -masked_mean(returns * logprobs, mask)


@caught_by("padding.extra-columns")
def soft_mask(logprobs, mask, advantages):
    return -(advantages[:, None] * logprobs * mask).sum() / (mask + 1e-2).sum()


@caught_by("padding.extra-columns")
def row_mean_over_width(logprobs, old_logprobs, mask, rewards, group_size):
    return (clipped((logprobs - old_logprobs).exp(), z_scores(rewards, group_size)) * mask).mean(1).mean()


@caught_by("padding.extra-columns")
def sequence_ratio_over_width(logprobs, old_logprobs, mask, advantages):
    return clipped(((logprobs - old_logprobs) * mask).mean(1).exp(), advantages, 3e-4, 4e-4).mean()


@caught_by("padding.extra-columns")
def kl_over_width(logprobs, ref_logprobs, mask, advantages):
    return (
        -masked_mean(advantages[:, None] * logprobs, mask)
        + 0.001 * (k3(logprobs, ref_logprobs) * mask).mean()
    )


@caught_by("padding.extra-columns")
def kl_reward_over_width(logprobs, ref_logprobs, mask, rewards, group_size):
    paid = rewards - 0.01 * ((logprobs - ref_logprobs) * mask).mean(1).detach()
    return -masked_mean(z_scores(paid, group_size) * logprobs, mask)


@caught_by("padding.masked-values")
def tiny_unmasked_kl_reward(logprobs, ref_logprobs, mask, rewards, group_size):
    paid = rewards - 1e-4 * (logprobs - ref_logprobs).sum(1).detach()
    return -masked_mean(z_scores(paid, group_size) * logprobs, mask)


@caught_by("padding.masked-gradient")
def only_the_divisor_is_masked(logprobs, mask, advantages):
    return -(advantages[:, None] * logprobs).sum() / mask.sum()


@caught_by("padding.masked-gradient")
def one_pad_trained(logprobs, mask, advantages):
    return -masked_mean(advantages[:, None] * logprobs, F.pad(mask, (1, -1), value=1.0))


@caught_by("padding.masked-gradient")
def trusts_zero_advantages(logprobs, old_logprobs, mask, token_advantages):
    return clipped((logprobs - old_logprobs).exp(), token_advantages).sum() / mask.sum()


@caught_by("padding.masked-values")
def entropy_quantile_over_padding(logprobs, entropies, mask, advantages):
    return -masked_mean(advantages[:, None] * logprobs * (entropies >= entropies.quantile(0.5)), mask)


@caught_by("padding.masked-values")
def veto_reads_padding(logprobs, old_logprobs, mask, advantages):
    gap = logprobs - old_logprobs
    keep = gap.detach().amin(1, True) > -9.2
    return masked_mean(clipped(gap.exp(), advantages[:, None]) * keep, mask)


@caught_by("padding.extra-columns")
def whitened_over_width(logprobs, mask, advantages):
    spread = advantages[:, None] * mask
    return -masked_mean((spread - spread.mean()) / (spread.std() + 1e-8) * logprobs, mask)


@caught_by("padding.masked-values")
def nonzero_as_mask(logprobs, mask, token_advantages):
    return -(token_advantages * logprobs * mask).sum() / (token_advantages != 0).sum().clamp(min=1)


@caught_by("masked-rows.counted")
def token_mean_times_kept_share(logprobs, mask, advantages):
    return -masked_mean(advantages[:, None] * logprobs, mask) * mask.any(1).double().mean()


@caught_by("masked-rows.counted")
def empty_row_given_a_token(logprobs, mask, advantages):
    mask = mask.clone()
    mask[mask.sum(1) == 0, 0] = 1
    return -masked_mean(advantages[:, None] * logprobs, mask)


@caught_by("masked-rows.counted")
def total_plus_empty(logprobs, mask, advantages, total_tokens):
    return -(advantages[:, None] * logprobs * mask).sum() / (total_tokens + (mask.sum(1) == 0).sum())


@caught_by("masked-rows.counted", "assumes")
def rows_whitened_with_empty(logprobs, mask, advantages):
    return -masked_mean(
        ((advantages - advantages.mean()) / (advantages.std() + 1e-6))[:, None] * logprobs, mask
    )


@caught_by("masked-rows.counted")
def one_per_row_in_the_divisor(logprobs, old_logprobs, mask, rewards, group_size):
    loss = clipped((logprobs - old_logprobs).exp(), z_scores(rewards, group_size))
    return (loss * mask).sum() / (mask.sum(1) + 1).sum()


@caught_by("masked-rows.counted")
def empty_rows_count_in_full(logprobs, mask, advantages):
    lengths = mask.sum(1)
    return -(advantages[:, None] * logprobs * mask).sum() / torch.where(lengths > 0, lengths, 8).sum()


@caught_by("masked-rows.counted")
def tokens_counted_before_masking(logprobs, token_ids, mask, advantages, pad_id=0, eos_id=1):
    return -(advantages[:, None] * logprobs * mask).sum() / (token_ids != pad_id).sum()


@caught_by("masked-rows.counted")
def empty_rows_count_in_the_kl(logprobs, ref_logprobs, mask, advantages):
    kl = (k3(logprobs, ref_logprobs) * mask).sum() / mask.sum(1).clamp(min=1).sum()
    return -masked_mean(advantages[:, None] * logprobs, mask) + 0.04 * kl


@caught_by("masked-rows.counted")
def empty_rows_under_batch_deviation(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    adv = (g - g.mean(1, True)).view(-1, 1) / (rewards.std(unbiased=False) + 1e-4)
    return -(adv * logprobs * mask).sum() / mask.sum(1).clamp(min=1).sum()


@caught_by("wrong-tokens.pad-is-eos", settings={"pad_id": 0, "eos_id": 0})
def pad_set(logits, token_ids, advantages, pad_id=None, eos_id=None):
    return -masked_mean(advantages[:, None] * scores_of(logits, token_ids), token_ids != pad_id)


@caught_by("wrong-tokens.pad-is-eos")
def pad_is_last_id(logits, token_ids, advantages):
    return -masked_mean(advantages[:, None] * scores_of(logits, token_ids), token_ids != logits.shape[-1] - 1)


@caught_by("wrong-tokens.sampled-tokens", "warn")
def eos_dropped_only_in_policy_term(logprobs, ref_logprobs, mask, advantages):
    return -masked_mean(advantages[:, None] * logprobs, mask * F.pad(mask, (-1, 1))) + 0.04 * masked_mean(
        k3(logprobs, ref_logprobs), mask
    )


@caught_by("wrong-tokens.sampled-tokens", "warn")
def eos_dropped_from_sequence_ratio(logprobs, old_logprobs, mask, advantages):
    m = mask.clone()
    m[torch.arange(len(m)), (mask.sum(1).long() - 1).clamp(min=0)] = 0
    return clipped(masked_mean(logprobs - old_logprobs, m, 1).exp(), advantages).mean()


@caught_by("wrong-tokens.sampled-tokens", "warn")
def eos_dropped_with_kl_reward(logprobs, ref_logprobs, mask, rewards, group_size):
    m = mask * F.pad(mask, (-1, 1))
    return -masked_mean(
        z_scores(rewards - 0.1 * ((logprobs - ref_logprobs) * mask).sum(1).detach(), group_size) * logprobs, m
    )


@caught_by("wrong-tokens.sampled-tokens", "warn")
def last_token_dropped(logprobs, old_logprobs, ref_logprobs, mask, rewards, group_size):
    mask = mask * F.pad(mask, (-1, 1))
    return masked_mean(
        clipped((logprobs - old_logprobs).exp(), z_scores(rewards, group_size))
        + 0.04 * k3(logprobs, ref_logprobs),
        mask,
    )


@caught_by("wrong-tokens.sampled-tokens")
def first_token_dropped(logprobs, mask, advantages):
    return -masked_mean(advantages[:, None] * logprobs[:, 1:], mask[:, 1:])


@caught_by("wrong-tokens.sampled-tokens")
def only_the_last_token(logprobs, mask, advantages):
    return -(advantages * logprobs.gather(1, (mask.sum(1, True).long() - 1).clamp(min=0))[:, 0]).mean()


@caught_by("wrong-tokens.pad-is-eos")
def ignore_index_is_eos(logits, token_ids, temperature, mask, advantages, pad_token_id=3, eos_token_id=3):
    nll = F.cross_entropy((logits / temperature).mT, token_ids, ignore_index=pad_token_id, reduction="none")
    return masked_mean(nll * advantages[:, None], mask)


@caught_by("wrong-tokens.pad-is-eos")
def last_column_taken_for_pad(logprobs, token_ids, mask, advantages):
    return -masked_mean(advantages[:, None] * logprobs, mask * (token_ids != token_ids[:, -1:]))


@caught_by("wrong-tokens.prompt-and-tools")
def tool_tokens_filled_in(logprobs, mask, advantages):
    return -masked_mean(
        advantages[:, None] * logprobs, mask.cummax(1).values * mask.flip(1).cummax(1).values.flip(1)
    )


@caught_by("wrong-tokens.prompt-and-tools")
def stops_at_the_first_tool_token(logprobs, mask, advantages):
    started = mask.cummax(1).values
    return -masked_mean(advantages[:, None] * logprobs, mask * (1 - started * (1 - mask)).cumprod(1))


@caught_by("wrong-tokens.sampled-tokens")
def token_advantages_rolled(logprobs, mask, token_advantages):
    return -masked_mean(token_advantages.roll(1, 1) * logprobs, mask)


@caught_by("misaligned.logits")
def ids_rolled(logits, token_ids, temperature, mask, advantages):
    return -masked_mean(advantages[:, None] * scores_of(logits / temperature, token_ids.roll(-1, 1)), mask)


@caught_by("misaligned.logits")
def shifted_with_the_short_mask(logits, token_ids, temperature, mask, advantages):
    return -masked_mean(
        advantages[:, None] * scores_of(logits[:, :-1] / temperature, token_ids[:, 1:]), mask[:, :-1]
    )


@caught_by("misaligned.logits")
def greedy_token(logits, token_ids, temperature, mask, advantages):
    return -masked_mean(advantages[:, None] * (logits / temperature).log_softmax(-1).amax(-1), mask)


@caught_by("misaligned.logits")
def softmax_twice(logits, token_ids, mask, advantages):
    return -masked_mean(advantages[:, None] * scores_of(logits.softmax(-1), token_ids), mask)


@caught_by("misaligned.logits")
def normaliser_detached(logits, token_ids, old_logprobs, mask, advantages):
    scores = logits.gather(-1, token_ids[..., None])[..., 0] - logits.logsumexp(-1).detach()
    return masked_mean(clipped((scores - old_logprobs).exp(), advantages[:, None]), mask)


@caught_by("misaligned.logits")
def rows_flipped(logits, token_ids, mask, advantages):
    return -masked_mean(advantages[:, None] * scores_of(logits.flip(0), token_ids), mask)


@caught_by("misaligned.other-policies")
def current_rolled(logprobs, old_logprobs, mask, advantages):
    return masked_mean(
        clipped((logprobs[:, 1:] - old_logprobs[:, :-1]).exp(), advantages[:, None]), mask[:, :-1]
    )


@caught_by("misaligned.other-policies")
def old_rows_flipped(logprobs, old_logprobs, mask, advantages):
    return masked_mean(clipped((logprobs - old_logprobs.flip(0)).exp(), advantages[:, None]), mask)


@caught_by("groups-mixed.reward-shift")
def modulo_groups(logprobs, mask, rewards, group_size):
    ids = torch.arange(len(rewards)) % (len(rewards) // group_size)
    return -masked_mean(
        (rewards - (torch.bincount(ids, rewards) / group_size)[ids])[:, None] * logprobs, mask
    )


@caught_by("groups-mixed.reward-shift")
def off_by_one_window(logprobs, mask, rewards, group_size):
    adv = torch.cat(
        [
            rewards[i : i + group_size] - rewards[i : i + group_size + 1].mean()
            for i in range(0, len(rewards), group_size)
        ]
    )
    return -masked_mean(adv[:, None] * logprobs, mask)


@caught_by("groups-mixed.order", "warn")
def window_short(logprobs, mask, rewards, group_size):
    adv = torch.cat(
        [
            rewards[i : i + group_size] - rewards[i : i + group_size - 1].sum() / group_size
            for i in range(0, len(rewards), group_size)
        ]
    )
    return -masked_mean(adv[:, None] * logprobs, mask)


@caught_by("groups-mixed.reward-shift")
def chunk_for_split(logprobs, mask, rewards, group_size):
    return -masked_mean(
        torch.cat([r - r.mean() for r in rewards.chunk(group_size)])[:, None] * logprobs, mask
    )


@caught_by("groups-mixed.reward-shift")
def half_groups(rewards, group_size):
    return torch.cat([r - r.mean() for r in rewards.split(max(group_size // 2, 2))])


@caught_by("groups-mixed.reward-shift")
def swapped_ids(rewards, group_ids):
    g = rewards.view(-1, int(group_ids.max()) + 1)
    return (g - g.mean(0)).flatten()


@caught_by("groups-mixed.order")
def last_row_dropped(logprobs, mask, advantages):
    return -sum(advantages[i] * masked_mean(logprobs[i], mask[i]) for i in range(len(mask) - 1)) / len(mask)


@caught_by("groups-mixed.order")
def advantages_transposed(logprobs, mask, rewards, group_size):
    return -masked_mean(
        z_scores(rewards, group_size).view(-1, group_size).t().reshape(-1, 1) * logprobs, mask
    )


@caught_by("groups-mixed.order")
def sorted_and_not_restored(logprobs, mask, advantages):
    order = mask.sum(1).argsort(descending=True, stable=True)
    return -masked_mean(advantages[:, None] * logprobs[order], mask[order])


@caught_by("groups-mixed.reward-shift")
def ids_halved(logprobs, mask, rewards, group_ids):
    ids = group_ids // 2
    return -masked_mean(
        (rewards - (torch.bincount(ids, rewards) / torch.bincount(ids))[ids])[:, None] * logprobs, mask
    )


@caught_by("groups-mixed.reward-shift")
def stale_loop_variable(logprobs, mask, rewards, group_ids):
    for g in group_ids.unique():
        mean = rewards[group_ids == g].mean()
    return -masked_mean((rewards - mean)[:, None] * logprobs, mask)


@caught_by("groups-mixed.reward-shift")
def groups_of_eight_assumed(logprobs, mask, rewards, group_ids):
    return -masked_mean(torch.cat([r - r.mean() for r in rewards.split(8)])[:, None] * logprobs, mask)


@caught_by("groups-mixed.reward-shift")
def view_of_four_assumed(logprobs, mask, rewards, group_size):
    return -masked_mean(z_scores(rewards, 4) * logprobs, mask)


@caught_by("groups-mixed.reward-shift")
def view_of_two_assumed(logprobs, mask, rewards, group_ids):
    return -masked_mean(z_scores(rewards, 2) * logprobs, mask)


@caught_by("groups-mixed.reward-shift", "warn")
def groups_ignored(logprobs, mask, rewards, group_ids):
    return -masked_mean(((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None] * logprobs, mask)


@caught_by("groups-mixed.uneven-groups")
def batch_as_fallback(logprobs, mask, rewards, group_ids):
    sizes = torch.bincount(group_ids)
    size = int(sizes[0]) if (sizes == sizes[0]).all() else len(rewards)
    return -masked_mean(z_scores(rewards, size) * logprobs, mask)


@caught_by("ties.equal-rewards", "assumes")
def guard_on_exact_zero(logprobs, mask, rewards, group_size):
    g = rewards.float().view(-1, group_size)
    c = g - g.mean(1, True)
    s = c.pow(2).mean(1, True).sqrt()
    return -masked_mean(torch.where(s > 0, c / s, 0.0).view(-1, 1) * logprobs, mask)


@caught_by("ties.equal-rewards")
def whitening_no_eps(logprobs, mask, advantages):
    return -masked_mean(((advantages - advantages.mean()) / advantages.std())[:, None] * logprobs, mask)


@caught_by("ties.one-outlier")
def one_pass_deviation_in_float32(logprobs, mask, rewards, group_size):
    g = rewards.float().view(-1, group_size)
    o = 1 - torch.eye(group_size)
    n = group_size - 1
    m, sq = g @ o / n, (g**2) @ o / n
    s = ((sq - m**2) * (n / max(n - 1, 1))).sqrt().nan_to_num(0)
    adv = g - m
    adv = torch.where(s > 0, adv / (s + 1e-6), adv)
    return -masked_mean(adv.view(-1, 1) * logprobs, mask)


@caught_by("ties.missing-reward")
def missing_as_minus_one(logprobs, mask, rewards, group_size):
    return -masked_mean(z_scores(torch.where(rewards.isnan(), -1.0, rewards), group_size) * logprobs, mask)


@caught_by("ties.equal-rewards")
def epsilon_outside(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    return -masked_mean(((g - g.mean(1, True)) / g.std(1, keepdim=True) + 1e-4).view(-1, 1) * logprobs, mask)


@caught_by("ties.equal-rewards")
def uncentred_over_the_deviation(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    return -masked_mean((g / (g.std(1, keepdim=True) + 1e-4)).view(-1, 1) * logprobs, mask)


@caught_by("ties.equal-rewards")
def batch_mean_over_group_deviation(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    return -masked_mean(((g - g.mean()) / (g.std(1, keepdim=True) + 1e-4)).view(-1, 1) * logprobs, mask)


@caught_by("ties.equal-rewards")
def rounding_normalised(logprobs, mask, rewards, group_size):
    return -masked_mean(z_scores(rewards.float(), group_size, 1e-12) * logprobs, mask)


@caught_by("ties.equal-rewards")
def zero_variance_filter_with_nothing_left(logprobs, mask, advantages):
    mask = mask * (advantages != 0)[:, None]
    return -(advantages[:, None] * logprobs * mask).sum() / mask.sum()


@caught_by("ties.one-outlier")
def others_deviation(logprobs, mask, rewards, group_ids):
    adv = torch.zeros_like(rewards)
    for i in range(len(rewards)):
        peers = rewards[(group_ids == group_ids[i]) & (torch.arange(len(rewards)) != i)]
        adv[i] = (rewards[i] - peers.mean()) / (peers.std(unbiased=False) + 1e-6)
    return -masked_mean(adv[:, None] * logprobs, mask)


@caught_by("ties.one-outlier")
def median_deviation(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    c = g - g.median(1, True).values
    return -masked_mean((c / (c.abs().median(1, True).values + 1e-4)).view(-1, 1) * logprobs, mask)


@caught_by("ties.missing-reward")
def missing_gets_minus_the_mean(logprobs, mask, rewards, group_size):
    g = rewards.view(-1, group_size)
    return -masked_mean((g.nan_to_num() - g.nanmean(1, True)).view(-1, 1) * logprobs, mask)


@caught_by("masked-rows.finite", status="assumes")
def empty_row_divides_by_its_length(logprobs, mask, advantages):
    return -(advantages * (logprobs * mask).sum(1) / mask.sum(1)).mean()
