"""What is declared or inferred about users' code is tried on the groups that the sampler draws."""

import numpy as np
import pytest

import rl4llm
from rl4llm.errors import UsageError

torch = pytest.importorskip("torch")

PAIR = rl4llm.make_task("default", vocab=2, length=2, targets=[0, 1])


def unlikely_groups(rewards, logprobs):
    return (rewards - rewards.mean()) * (logprobs.sum(1).mean() < -3.0)


def unlikely_groups_in_torch(logprobs, mask, rewards, group_size):
    groups, totals = rewards.view(-1, group_size), (logprobs * mask).sum(1).view(-1, group_size)
    keep = totals.detach().mean(1, keepdim=True) < -3.0
    return -((groups - groups.mean(1, keepdim=True)) * keep * totals).mean()


def test_a_mark_that_is_false_on_the_likely_groups_is_refuted():
    assert rl4llm.compare(unlikely_groups, samples=2000).rows[-1].scale == pytest.approx(0.21, abs=0.04)
    marked = rl4llm.separable(lambda rewards, logprobs: unlikely_groups(rewards, logprobs))
    for each in (marked, rl4llm.estimator(unlikely_groups_in_torch, separable=True)):
        with pytest.raises(UsageError, match="marked separable, but"):
            rl4llm.compare(each)


def test_a_symmetry_that_fails_only_on_the_likeliest_groups_is_refuted():
    @rl4llm.symmetric
    def first_when_short(rewards, lengths):
        usual = lengths.max() == 2 and lengths.sum() <= 10 and lengths[0] == 2 and not rewards.any()
        return rewards + usual * lengths

    task = rl4llm.custom_task(
        lambda x, y: len(y) == 3, vocab=2, length=9, eos=1, prompts=1, reference=lambda x, y: [0.15, 0.85]
    )
    with pytest.raises(UsageError, match=r"marked symmetric.*order"):
        rl4llm.compare(first_when_short, task)


def counting(reads_tokens):
    seen = []

    def of_rewards(rewards):
        seen.append(rewards.mean())
        return rewards - (len(seen) > 1_000_000)

    return (lambda rewards, mask: of_rewards(rewards)) if reads_tokens else of_rewards, seen


@pytest.mark.parametrize("reads_tokens", [False, True])
def test_a_function_with_state_is_not_exact_even_before_that_shows(reads_tokens):
    function, _ = counting(reads_tokens)
    assert not rl4llm.compare(function, PAIR, group_size=2, samples=32).rows[0].exact


class Running:
    level = 0.0

    def __call__(self, logprobs, mask, rewards):
        baseline, self.level = self.level, 0.9 * self.level + 0.1 * float(rewards.mean())
        return -((rewards - baseline) * (logprobs * mask).sum(1)).mean()


def test_trying_a_loss_leaves_its_state_and_the_generators_alone():
    loss, before = Running(), torch.get_rng_state()
    assert rl4llm.estimator(loss).batch is None
    assert loss.level == 0
    assert torch.get_rng_state().equal(before)


def test_a_ratio_rule_with_state_is_refused_outside_training():
    calls = []

    def rule(probs, old_probs):
        calls.append(None)
        return np.minimum(probs / old_probs, 2)

    with pytest.raises(UsageError, match="keeps state"):
        rl4llm.compare("rloo", PAIR, ratio=rule, staleness=2)
