"""Faults that once passed, each beside its repair, and designs that once failed."""

import random

import numpy as np
import torch

from tests.audit.zoo.parts import clipped, k3, masked_mean, scores_of, z_scores

CAUGHT = {}


def caught_by(check, status="fail", **options):
    """The function is faulty, and right with `repaired=True`."""

    def mark(function):
        CAUGHT[function.__name__] = (function, check, status, options)
        return function

    return mark


@caught_by("gae.masked-tokens")
def credit_cut(token_rewards, mask, repaired=False):
    returns, running = torch.zeros_like(token_rewards), 0.0
    for t in reversed(range(mask.shape[1])):
        returns[:, t] = running = token_rewards[:, t] + running
        running = running * (1 if repaired else mask[:, t])
    centred = returns - masked_mean(returns, mask)
    return centred * (masked_mean(centred**2, mask) + 1e-8).rsqrt() * mask


@caught_by("precision.rewards", precision="bfloat16")
def rewards_as_they_come(rewards, group_size, repaired=False):
    return z_scores(rewards.float() if repaired else rewards, group_size, 1e-8)


@caught_by("precision.rewards")
def rewards_cast_down(logprobs, mask, rewards, group_size, repaired=False):
    advantages = z_scores(rewards if repaired else rewards.bfloat16(), group_size, 1e-8)
    return -masked_mean(advantages * logprobs.bfloat16().float(), mask)


@caught_by("normaliser.counted-tokens", accept={"wrong-tokens": "EOS is not trained"})
def eos_counted(logprobs, token_ids, mask, advantages, eos_id, repaired=False):
    kept = mask * (token_ids != eos_id)
    return -(advantages * (logprobs * kept).sum(1) / (kept if repaired else mask).sum(1).clamp(min=1)).mean()


@caught_by("normaliser.counted-tokens")
def tool_tokens_counted(logprobs, loss_mask, attention_mask, advantages, repaired=False):
    count = (loss_mask if repaired else attention_mask).sum()
    return -(advantages[:, None] * logprobs * loss_mask).sum() / count


@caught_by("clipping.sides", accept={"wrong-tokens": "the first token is forced"})
def second_bug_behind_a_design(logprobs, old_logprobs, mask, advantages, repaired=False):
    ratio, gain = (logprobs - old_logprobs).exp()[:, 1:], advantages[:, None]
    return masked_mean(clipped(ratio, gain) if repaired else -ratio.clamp(0.8, 1.2) * gain, mask[:, 1:])


@caught_by("normaliser.divided-twice")
def by_rows_again(logprobs, mask, advantages, repaired=False):
    return -masked_mean(advantages[:, None] * logprobs, mask) / (1 if repaired else len(mask))


@caught_by("normaliser.divided-twice")
def by_length_again(logprobs, mask, advantages, repaired=False):
    each = advantages * masked_mean(logprobs, mask, 1)
    return -(each / (1 if repaired else mask.sum(1).clamp(min=1))).mean()


@caught_by("normaliser.divided-twice")
def kl_divided_again(logprobs, ref_logprobs, mask, advantages, repaired=False):
    kl = masked_mean(k3(logprobs, ref_logprobs), mask) / (1 if repaired else mask.sum())
    return 0.1 * kl - masked_mean(advantages[:, None] * logprobs, mask)


@caught_by("packing.boundaries")
def pack_as_one_response(logprobs, advantages, mask, cu_seqlens, repaired=False):
    each = -advantages.repeat_interleave(cu_seqlens.diff()) * logprobs
    return masked_mean(each, mask) if repaired else masked_mean(each, mask, -1).mean()


@caught_by("ties.variance-floor", "warn")
def floor_under_the_variance(rewards, group_size, repaired=False):
    groups = rewards.view(-1, group_size)
    spread = groups.var(1, keepdim=True).clamp(min=0 if repaired else 1e-6).sqrt()
    return ((groups - groups.mean(1, keepdim=True)) / (spread + 1e-6)).flatten()


@caught_by("critic.beside-policy")
def critic_averaged_by_itself(logprobs, token_advantages, values, returns, mask, total_rows, repaired=False):
    critic = masked_mean((values - returns) ** 2, mask, 1).sum() / (total_rows if repaired else len(mask))
    return critic - masked_mean(token_advantages * logprobs, mask, 1).sum() / total_rows


@caught_by("batch-split.equal-lengths")
def critic_summed_over_its_own_pieces(values, returns, mask, micro_batch_size=2, repaired=False):
    pieces = zip((values - returns).split(micro_batch_size), mask.split(micro_batch_size), strict=True)
    return sum((errors**2 * kept).sum() / (mask if repaired else kept).sum() for errors, kept in pieces)


def _token_losses(model, token_ids, advantages):
    return -advantages[:, None] * scores_of(model(token_ids).logits[:, :-1], token_ids[:, 1:])


@caught_by("batch-split.unequal-lengths")
def update_of_token_means(model, optimizer, token_ids, mask, advantages, repaired=False):
    optimizer.zero_grad()
    for start in range(0, len(mask), 4):
        rows = slice(start, start + 4)
        total = (_token_losses(model, token_ids[rows], advantages[rows]) * mask[rows, 1:]).sum()
        (total / (mask.sum() if repaired else mask[rows].sum() * len(mask) / 4)).backward()
    optimizer.step()


@caught_by("batch-split.equal-lengths")
def update_not_divided(model, optimizer, token_ids, mask, advantages, num_micro_batches=2, repaired=False):
    for rows in torch.randperm(len(mask)).chunk(num_micro_batches):
        each = masked_mean(_token_losses(model, token_ids[rows], advantages[rows]), mask[rows, 1:], 1)
        (each.mean() * (len(rows) / len(mask) if repaired else 1)).backward()
    optimizer.step()
    model.zero_grad()


@caught_by("batch-split.remainder", "assumes")
def update_with_a_remainder(logprobs, mask, advantages, repaired=False):
    pieces = (-advantages * masked_mean(logprobs, mask, 1)).split(2)
    for each in pieces:
        (each.sum() / len(mask) if repaired else each.mean() / len(pieces)).backward(retain_graph=True)


@caught_by("batch-split.remainder", "warn")
def update_of_summed_means(logprobs, mask, advantages, repaired=False):
    for each in (-advantages * masked_mean(logprobs, mask, 1)).split(2):
        (each.sum() if repaired else each.mean()).backward(retain_graph=True)


@caught_by("batch-split.cleared", "warn")
def update_never_cleared(model, optimizer, token_ids, mask, advantages, repaired=False):
    masked_mean(_token_losses(model, token_ids, advantages), mask[:, 1:]).backward()
    optimizer.step()
    if repaired:
        optimizer.zero_grad()


@caught_by("stop-gradient.direction")
def update_cleared_too_soon(model, optimizer, token_ids, mask, advantages, repaired=False):
    masked_mean(_token_losses(model, token_ids, advantages), mask[:, 1:]).backward()
    for step in (optimizer.step, optimizer.zero_grad)[:: 1 if repaired else -1]:
        step()


@caught_by("misaligned.logits", "warn")
def update_not_shifted(model, token_ids, mask, advantages, repaired=False):
    start = int(repaired)
    logprobs = scores_of(model(token_ids)[:, : -start or None], token_ids[:, start:])
    return -masked_mean(advantages[:, None] * logprobs, mask[:, start:])


def _clip_cov(pick):
    def loss(logprobs, old_logprobs, token_advantages, mask):
        cov = (token_advantages - masked_mean(token_advantages, mask)) * (
            logprobs - masked_mean(logprobs, mask)
        )
        candidates, kept = ((cov > 0.1) & (mask > 0)).flatten().nonzero()[:, 0], torch.ones_like(mask)
        kept.view(-1)[candidates[pick(len(candidates))][:2]] = 0
        return masked_mean(kept * clipped((logprobs - old_logprobs).exp(), token_advantages), mask)

    return loss


def certainty_from_entropy(logprobs, old_logprobs, entropies, mask, rewards, group_size):
    advantages = z_scores(-masked_mean(entropies.detach(), mask, 1), group_size)
    return masked_mean(clipped((logprobs - old_logprobs).exp(), advantages), mask), rewards.mean()


def certainty_from_logits(logits, token_ids, ref_logprobs, mask, rewards, group_size):
    advantages = z_scores(-masked_mean(logits.detach().log_softmax(-1).mean(-1), mask, 1), group_size, 1e-6)
    logprobs = scores_of(logits, token_ids)
    return masked_mean(0.01 * k3(logprobs, ref_logprobs) - advantages * logprobs, mask), rewards.mean()


def kl_and_entropy_in_the_reward(logprobs, ref_logprobs, mask, rewards, group_size, beta=0.05, alpha=0.05):
    shaping = ((-beta * (logprobs - ref_logprobs) - alpha * logprobs) * mask).sum(1).detach()
    groups = (rewards + shaping).view(-1, group_size)
    return -((groups - groups.mean(1, keepdim=True)).flatten() * (logprobs * mask).sum(1)).mean()


def kl_and_entropy_under_a_ratio(logprobs, old_logprobs, ref_logprobs, mask, advantages):
    shaped = advantages[:, None] - 0.05 * (2 * logprobs - ref_logprobs).detach()
    return masked_mean(clipped((logprobs - old_logprobs).exp(), shaped), mask)


def eos_left_out(logprobs, old_logprobs, mask, rewards, group_size):
    kept = mask * (mask.cumsum(1) < mask.sum(1, keepdim=True))
    return masked_mean(
        clipped((logprobs - old_logprobs).exp(), z_scores(rewards, group_size)), kept, 1
    ).mean()


def noisy_advantages(logprobs, mask, advantages):
    return -masked_mean((advantages + 0.05 * torch.randn_like(advantages))[:, None] * logprobs, mask)


DESIGNS = {
    "clip_cov": _clip_cov(torch.randperm),
    "clip_cov_with_its_own_seed": _clip_cov(
        lambda n: torch.randperm(n, generator=torch.Generator().manual_seed(0))
    ),
    "clip_cov_by_numpy": _clip_cov(lambda n: np.random.default_rng(0).permutation(n)),
    "clip_cov_by_python": _clip_cov(lambda n: random.sample(range(n), n)),
    **{
        each.__name__: each
        for each in (
            *(certainty_from_entropy, kl_and_entropy_in_the_reward, certainty_from_logits),
            *(kl_and_entropy_under_a_ratio, eos_left_out, noisy_advantages),
        )
    },
}
