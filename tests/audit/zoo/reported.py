"""Faults from public reports and codebases, each beside its repair, which has `_fixed` after its name."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.audit.zoo.parts import caught_by, clipped, k3, masked_mean, scores_of, z_scores


def _returns(token_rewards):
    return token_rewards.flip(1).cumsum(1).flip(1)


@caught_by("padding.masked-values")
def kl_on_tool_tokens(token_rewards, old_logprobs, ref_logprobs, mask, beta=0.1):
    """The penalty is masked by length, so padding is out and a tool's tokens are in."""
    present = _returns(mask) > 0
    return _returns(token_rewards - beta * (old_logprobs - ref_logprobs) * present) * mask


def kl_on_tool_tokens_fixed(token_rewards, old_logprobs, ref_logprobs, mask, beta=0.1):
    return _returns(token_rewards - beta * (old_logprobs - ref_logprobs) * mask) * mask


def _by_slices(rewards, group_size, groups):
    mean, std = torch.zeros_like(rewards), torch.zeros_like(rewards)
    for group in range(groups):
        rows = slice(group * group_size, (group + 1) * group_size)
        mean[rows], std[rows] = rewards[rows].mean(), rewards[rows].std(unbiased=False)
    return (rewards - mean) / (std + 1e-5)


@caught_by("ties.short-group")
def tail_left_out(rewards, group_size):
    return _by_slices(rewards, group_size, len(rewards) // group_size)


def tail_left_out_fixed(rewards, group_size):
    return _by_slices(rewards, group_size, -(-len(rewards) // group_size))


@caught_by("ties.any-gaps")
def deviation_of_close_peers(rewards, group_size):
    """Guarded where the others tie exactly, and not where they are merely close."""
    groups = rewards.view(-1, group_size)
    others = torch.stack([groups.roll(-shift, 1) for shift in range(1, group_size)], -1)
    std = others.std(-1, unbiased=False)
    return ((groups - others.mean(-1)) / torch.where(std > 1e-5, std, 1.0)).view(-1)


def deviation_of_close_peers_fixed(rewards, group_size):
    groups = rewards.view(-1, group_size)
    others = (groups.sum(1, keepdim=True) - groups) / (group_size - 1)
    return ((groups - others) / (groups.std(1, keepdim=True) + 1e-6)).view(-1)


@caught_by("entropy.bonus")
def entropy_pushed_down(logprobs, entropies, advantages, mask, entropy_coef=0.01):
    return masked_mean(-advantages[:, None] * logprobs + entropy_coef * entropies, mask)


def entropy_pushed_down_fixed(logprobs, entropies, advantages, mask, entropy_coef=0.01):
    return masked_mean(-advantages[:, None] * logprobs - entropy_coef * entropies, mask)


def _entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


@caught_by("entropy.bonus")
def constant_entropy_without_gradient(logits, token_ids, advantages, mask):
    gain = advantages[:, None] * scores_of(logits, token_ids)
    return -masked_mean(gain + 0.01 * _entropy(logits.detach()), mask)


def constant_entropy_without_gradient_fixed(logits, token_ids, advantages, mask):
    return -masked_mean(advantages[:, None] * scores_of(logits, token_ids) + 0.01 * _entropy(logits), mask)


@caught_by("non-finite.loss-value", "assumes")
def nan_value(logprobs, old_logprobs, advantages, mask):
    log_ratio = (logprobs - old_logprobs).clamp(-20, 20)
    return masked_mean(clipped(log_ratio.exp(), advantages[:, None]), mask)


def nan_value_fixed(logprobs, old_logprobs, advantages, mask):
    log_ratio = torch.where(mask > 0, logprobs - old_logprobs, 0.0).clamp(-20, 20)
    return masked_mean(torch.where(mask > 0, clipped(log_ratio.exp(), advantages[:, None]), 0.0), mask)


def _peers(group_ids):
    return (group_ids[:, None] == group_ids).double()


@caught_by("ties.lone-response", "assumes")
def own_baseline(rewards, group_ids):
    peers = _peers(group_ids).to(rewards)
    return rewards - peers @ rewards / peers.sum(1)


def own_baseline_fixed(rewards, group_ids):
    return torch.where(_peers(group_ids).sum(1) > 1, own_baseline(rewards, group_ids), rewards)


@caught_by("ties.lone-response", settings={"group_size": 1})
def always_its_own_baseline(rewards, group_size):
    groups = rewards.view(-1, group_size)
    return (groups - groups.mean(1, keepdim=True)).view(-1)


@caught_by("batch-split.equal-lengths", accumulate="sum")
def critic_per_micro_batch(values, returns, mask):
    return 0.5 * masked_mean((values - returns) ** 2, mask)


def critic_per_micro_batch_fixed(values, returns, mask, total_tokens):
    return 0.5 * ((values - returns) ** 2 * mask).sum() / total_tokens


@caught_by("critic.direction")
def critic_broadcast(values, returns, mask):
    return ((values[mask > 0][:, None] - returns[mask > 0]) ** 2).mean()


def critic_broadcast_fixed(values, returns, mask):
    return ((values[mask > 0] - returns[mask > 0]) ** 2).mean()


def _value_errors(values, old_values, returns):
    return (values - returns) ** 2, (old_values + (values - old_values).clamp(-0.2, 0.2) - returns) ** 2


@caught_by("critic.clipping")
def critic_optimistic(values, old_values, returns, mask):
    return masked_mean(torch.min(*_value_errors(values, old_values, returns)), mask)


def critic_optimistic_fixed(values, old_values, returns, mask):
    return masked_mean(torch.max(*_value_errors(values, old_values, returns)), mask)


@caught_by("critic.beside-policy")
def critic_unmasked(logprobs, token_advantages, values, returns, mask, vf_coef=0.5):
    return -masked_mean(token_advantages * logprobs, mask) + vf_coef * ((values - returns) ** 2).mean()


def critic_unmasked_fixed(logprobs, token_advantages, values, returns, mask, vf_coef=0.5):
    return masked_mean(vf_coef * (values - returns) ** 2 - token_advantages * logprobs, mask, 1).mean()


def _jsd(logits, teacher_logits, beta, teachers_share):
    student, teacher = logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    mixture = (teachers_share * teacher.exp() + (1 - teachers_share) * student.exp()).log()
    to_mixture = [(each.exp() * (each - mixture)).sum(-1) for each in (teacher, student)]
    return beta * to_mixture[0] + (1 - beta) * to_mixture[1]


@caught_by("distillation.divergence")
def mixture_exchanged(logits, teacher_logits, mask, beta=0.1):
    return masked_mean(_jsd(logits, teacher_logits, beta, 1 - beta), mask)


def mixture_exchanged_fixed(logits, teacher_logits, mask, beta=0.1):
    return masked_mean(_jsd(logits, teacher_logits, beta, beta), mask)


@caught_by("distillation.divergence", "warn")
def mixture_exchanged_at_a_half(logits, teacher_logits, mask, beta=0.5):
    return mixture_exchanged(logits, teacher_logits, mask, beta)


@caught_by("distillation.divergence")
def sampled_log_ratio(logprobs, teacher_logprobs, mask):
    return masked_mean(logprobs - teacher_logprobs, mask)


def sampled_log_ratio_fixed(logprobs, teacher_logprobs, mask):
    return masked_mean((logprobs - teacher_logprobs).detach() * logprobs, mask)


@caught_by("distillation.alignment")
def teacher_shifted(logits, teacher_logits, mask):
    return teacher_shifted_fixed(logits, teacher_logits.roll(1, 1), mask)


def teacher_shifted_fixed(logits, teacher_logits, mask):
    each = F.kl_div(logits.log_softmax(-1), teacher_logits.softmax(-1), reduction="none")
    return masked_mean(each.sum(-1), mask)


@caught_by("masked-rows.trained")
def filtered_row_kept(logprobs, advantages, advantage_mask, mask):
    return -(advantages[:, None] * advantage_mask * logprobs).sum() / mask.sum()


def filtered_row_kept_fixed(logprobs, advantages, advantage_mask, mask):
    return -masked_mean(advantages[:, None] * advantage_mask * logprobs, mask)


@caught_by("trajectories.votes")
def turns_regrouped(rewards, trajectory_ids, group_size):
    whole = len(rewards) == len(trajectory_ids.unique())
    groups = rewards.view(-1, group_size) if whole else rewards.view(1, -1)
    return (groups - groups.mean(1, keepdim=True)).view(-1)


def turns_regrouped_fixed(rewards, trajectory_ids, group_ids):
    votes = _peers(group_ids).to(rewards) / _peers(trajectory_ids).to(rewards).sum(1)
    return rewards - votes @ rewards / votes.sum(1)


@caught_by("packing.boundaries")
def returns_across_the_pack(token_rewards, cu_seqlens):
    return token_rewards.flip(0).cumsum(0).flip(0)


def returns_across_the_pack_fixed(token_rewards, cu_seqlens):
    rows = token_rewards.split(cu_seqlens.diff().tolist())
    return torch.cat([row.flip(0).cumsum(0).flip(0) for row in rows])


@caught_by("precision.rounding", "warn")
def counted_in_bfloat16(logprobs, advantages, mask):
    total = torch.zeros((), dtype=torch.bfloat16)
    for column in mask.bfloat16().T:
        total = total + column.sum()
    return -(advantages[:, None] * logprobs * mask).sum() / total


def counted_in_bfloat16_fixed(logprobs, advantages, mask):
    return -(advantages[:, None] * logprobs.bfloat16() * mask).float().sum() / mask.sum()


def _everywhere(x):
    x = x.detach().clone()
    dist.all_reduce(x)
    return x


def tokens_of_one_rank(logprobs, advantages, mask):
    return -masked_mean(advantages[:, None] * logprobs, mask)


def tokens_of_one_rank_fixed(logprobs, advantages, mask):
    return -(advantages[:, None] * logprobs * mask).sum() * dist.get_world_size() / _everywhere(mask.sum())


def whitened_on_a_shard(advantages):
    return (advantages - advantages.mean()) / (advantages.std(unbiased=False) + 1e-8)


def whitened_on_a_shard_fixed(advantages):
    count = _everywhere(torch.ones_like(advantages).sum())
    centred = advantages - _everywhere(advantages.sum()) / count
    return centred / ((_everywhere(centred.square().sum()) / count).sqrt() + 1e-8)


def group_of_one_rank(rewards, group_ids):
    return own_baseline_fixed(rewards, group_ids)


def group_of_one_rank_fixed(rewards, group_ids):
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, (rewards, group_ids))
    everyone = own_baseline_fixed(*(torch.cat(column) for column in zip(*shares, strict=True)))
    return everyone.split([len(share[0]) for share in shares])[dist.get_rank()]


def k3_without_the_ratio(logprobs, old_logprobs, ref_logprobs, mask, rewards, group_size, beta=1.0):
    ratio = (logprobs - old_logprobs).exp()
    each = clipped(ratio, z_scores(rewards, group_size)) + beta * k3(logprobs, ref_logprobs)
    return masked_mean(each, mask, 1).mean()


def k3_without_the_ratio_fixed(logprobs, old_logprobs, ref_logprobs, mask, rewards, group_size, beta=1.0):
    ratio = (logprobs - old_logprobs).exp()
    each = clipped(ratio, z_scores(rewards, group_size)) + beta * ratio * k3(logprobs, ref_logprobs)
    return masked_mean(each, mask, 1).mean()


@caught_by("entropy.bonus", "warn")
def entropy_of_samples(logprobs, advantages, mask):
    return -masked_mean(advantages[:, None] * logprobs - 0.01 * logprobs, mask)


def entropy_of_samples_fixed(logprobs, advantages, mask):
    return -masked_mean((advantages[:, None] - 0.01 * logprobs.detach()) * logprobs, mask)


def _following(values, mask):
    return F.pad((values * mask)[:, 1:], (0, 1))


@caught_by("critic.direction", "warn", single_turn=True)
def target_attached(values, token_rewards, mask):
    return masked_mean((token_rewards + _following(values, mask) - values) ** 2, mask)


def target_attached_fixed(values, token_rewards, mask):
    return masked_mean((token_rewards + _following(values, mask).detach() - values) ** 2, mask)


@caught_by("critic.direction")
def baseline_attached(logprobs, values, rewards, mask):
    errors = rewards[:, None] - values
    return masked_mean(errors**2 / 2 - errors * logprobs, mask)


def baseline_attached_fixed(logprobs, values, rewards, mask):
    errors = rewards[:, None] - values
    return masked_mean(errors**2 / 2 - errors.detach() * logprobs, mask)


def _summed(errors, order, lam=0.95):
    advantages, running = torch.zeros_like(errors), 0.0
    for t in order(range(errors.shape[1])):
        advantages[:, t] = running = errors[:, t] + lam * running
    return advantages


@caught_by("gae.credit", single_turn=True)
def gae_run_forwards(token_rewards, values, mask):
    return _summed(token_rewards + _following(values, mask) - values * mask, iter)


def gae_run_forwards_fixed(token_rewards, values, mask):
    return _summed(token_rewards + _following(values, mask) - values * mask, reversed)


@caught_by("gae.credit")
def gae_of_later_values(token_rewards, values, mask):
    return gae_run_forwards_fixed(token_rewards, _following(values, mask), mask)


@caught_by("gae.credit")
def gae_of_negated_values(token_rewards, values, mask):
    return gae_run_forwards_fixed(token_rewards, -values, mask)


@caught_by("clipping.sides")
def dual_clip_as_a_floor(logprobs, old_logprobs, token_advantages, mask):
    each = clipped((logprobs - old_logprobs).exp(), token_advantages)
    return masked_mean(torch.where(token_advantages < 0, each.maximum(-3 * token_advantages), each), mask)


@caught_by("distillation.divergence", "warn")
def top_tokens_unnormalised(logits, teacher_logits, mask):
    teacher, top = teacher_logits.log_softmax(-1).topk(3)
    return masked_mean((teacher.exp() * (teacher - logits.log_softmax(-1).gather(-1, top))).sum(-1), mask)


@caught_by("distillation.divergence")
def only_the_teacher_softened(logits, teacher_logits, mask):
    return teacher_shifted_fixed(logits, teacher_logits / 2, mask)


def early_return(logprobs, advantages, mask):
    return tokens_of_one_rank_fixed(logprobs, advantages, mask) if advantages.any() else 0 * logprobs.sum()


def early_return_fixed(logprobs, advantages, mask):
    from torch.distributed.nn.functional import all_reduce

    return -all_reduce((advantages[:, None] * logprobs * mask).sum()) / all_reduce(mask.sum())


def _whitened_along_the_row(x, mask, ddof):
    centred = (x - masked_mean(x, mask, 1)[:, None]) * mask
    return (
        centred
        / (centred.square().sum(1, True) / (mask.sum(1, True) - ddof).clamp(min=1 - ddof) + 1e-8).sqrt()
    )


@caught_by("non-finite.drawn-batches", "warn")
def deviation_of_one_token(logprobs, entropies, advantages, mask):
    shape = 1 + 0.1 * _whitened_along_the_row(entropies.detach(), mask, ddof=1)
    return -masked_mean(advantages[:, None] * shape * logprobs, mask)


def deviation_of_one_token_fixed(logprobs, entropies, advantages, mask):
    shape = 1 + 0.1 * _whitened_along_the_row(entropies.detach(), mask, ddof=0)
    return -masked_mean(advantages[:, None] * shape * logprobs, mask)
