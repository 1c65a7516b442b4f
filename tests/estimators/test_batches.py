"""Figures are for a large batch unless another is asked for, and say which batch they are for."""

import math
from pathlib import Path

import numpy as np
import pytest

import rl4llm
from rl4llm.errors import UsageError
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.estimator import LARGE_BATCH
from rl4llm.exact.engine import setting_at
from rl4llm.exact.group.every import AllGroups
from rl4llm.exact.response.listed import Listed
from tests import oracle

torch = pytest.importorskip("torch")

TEXTBOOK = Path(__file__).parents[2] / "examples" / "losses" / "textbook.py"
EOS = rl4llm.make_task("eos")
TINY = rl4llm.make_task("eos", vocab=3, length=2, targets=[0, 1])


def agree(task, name, size, policies, route="exact", **options):
    found = rl4llm.moments(task, rl4llm.estimator(name, **options), group_size=size, at=policies, route=route)
    mean, variance = oracle.brute_force(task, name, size, policies, **options)
    np.testing.assert_allclose(found.mean, mean, rtol=1e-9, atol=1e-11)
    np.testing.assert_allclose(found.variance, variance, rtol=1e-9, atol=1e-12)
    return found


def same_moments(task, first, second, **options):
    one, other = (rl4llm.moments(task, each, route="exact", **options) for each in (first, second))
    np.testing.assert_allclose(one.mean, other.mean, atol=1e-12)
    np.testing.assert_allclose(one.variance, other.variance, rtol=1e-9)
    return one


def test_dapo_beats_rloo_only_in_a_batch_of_one_group():
    found = rl4llm.compare(["rloo", "dapo", "dapo(groups_per_batch=1, label=alone)"], EOS)
    assert [round(found.row(name).useful_snr, 3) for name in ("rloo", "dapo", "alone")] == [
        0.106,
        0.102,
        0.117,
    ]
    assert found.row("dapo", 0).cosine == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize(
    ("spelling", "batch"),
    [
        ("rloo", None),
        ("grpo(groups_per_batch=4)", None),
        ("dapo", math.inf),
        ("dapo(groups_per_batch='inf')", math.inf),
        ("dapo(groups_per_batch=4)", 4),
        ("reinforce++", math.inf),
        ("james-stein", math.inf),
        ("top-entropy(aggregation=token-sum)", math.inf),
        (f"{TEXTBOOK}:grpo", None),
        (f"{TEXTBOOK}:grpo(groups_per_batch=4)", None),
        (f"{TEXTBOOK}:dapo", math.inf),
        (f"{TEXTBOOK}:dapo(groups_per_batch=1)", 1),
    ],
)
def test_an_estimator_says_which_batch_its_figures_are_for(spelling, batch):
    assert rl4llm.estimator(spelling).batch == batch


@pytest.mark.parametrize("groups", [0, -math.inf, 2.5, "many", True])
def test_a_bad_number_of_groups_is_refused(groups):
    with pytest.raises(UsageError, match="groups-per-batch"):
        rl4llm.estimator("dapo", groups_per_batch=groups)


@pytest.mark.parametrize("kind", ["eos", "levels", "shared"])
@pytest.mark.parametrize("name", ["dapo", "dapo-dynamic", "reinforce++", "optimal-token-baseline"])
def test_weighing_every_group_finds_the_large_batch(name, kind):
    task = oracle.random_task(kind, 2)
    agree(task, name, 3, oracle.random_policies(task, 2, stale=True), "all-groups")


@pytest.mark.parametrize("groups", [1, 2, math.inf])
@pytest.mark.parametrize("kind", ["eos", "dense", "random"])
@pytest.mark.parametrize("name", ["james-stein", "other-prompts", "top-entropy"])
def test_advantages_that_read_other_groups(name, kind, groups):
    task = oracle.random_task(kind, 7)
    policies = oracle.random_policies(task, 7, stale=True)
    agree(task, name, 2, policies, groups_per_batch=groups)
    agree(task, name, 2, policies, groups_per_batch=groups, kl="k1-reward", beta=0.3)


def test_james_stein_on_three_groups_and_towards_its_limit():
    task = rl4llm.custom_task(
        lambda x, y: y[0] == x, vocab=2, length=1, prompts=2, reference=lambda x, y: [0.2, 0.8]
    )
    policies = oracle.random_policies(task, 0)
    agree(task, "james-stein", 2, policies, groups_per_batch=3)
    limit = rl4llm.moments(task, "james-stein", at=policies)
    many = rl4llm.moments(task, "james-stein(groups_per_batch=64)", at=policies, samples=2000)
    assert not many.exact
    np.testing.assert_allclose(many.variance, limit.variance, rtol=0.12)


@pytest.mark.parametrize(
    ("name", "options", "groups"),
    [
        ("grpo", {"kl": "k3-loss", "beta": 0.2}, math.inf),
        ("rloo", {"kl": "k1-reward", "beta": 0.2, "entropy_bonus": 0.1}, math.inf),
        ("dr-grpo", {"aggregation": "prompt-mean"}, math.inf),
        *((name, {}, groups) for name in ("dapo", "reinforce++") for groups in (1, 2, math.inf)),
        *(("dapo-dynamic", {}, groups) for groups in (1, math.inf)),
    ],
)
def test_masking_truncated_responses(name, options, groups):
    task = oracle.random_task("eos", 6)
    policies = oracle.random_policies(task, 6, stale=True)
    masked = agree(task, name, 2, policies, mask_truncated=True, groups_per_batch=groups, **options)
    plain, _ = oracle.brute_force(task, name, 2, policies, groups_per_batch=groups, **options)
    assert np.abs(masked.mean - plain).max() > 1e-4


@pytest.mark.parametrize("name", ["grpo", "dapo", "rloo"])
def test_masking_is_exact_at_any_length_and_sampling_agrees(name):
    task, masked = rl4llm.make_task("chain-eos", length=12), rl4llm.estimator(name, mask_truncated=True)
    row = rl4llm.compare(masked, task, group_size=2, samples=4000).rows[-1]
    assert row.exact
    assert row.variance == pytest.approx(row.sampled["variance"], abs=4 * row.sampled["stderr"]["variance"])


def test_without_an_end_token_nothing_is_truncated():
    same_moments(rl4llm.make_task("default"), "dapo(mask_truncated=true)", "dapo")


def token_mean(logprobs, mask, advantages):
    return -(advantages[:, None] * logprobs * mask).sum() / mask.sum()


def summed(logprobs, mask, advantages):
    return -(advantages[:, None] * logprobs * mask).sum()


def whitened(logprobs, mask, rewards, group_size):
    groups = rewards.view(-1, group_size)
    centred = (groups - groups.mean(1, keepdim=True)).view(-1, 1).expand_as(mask)
    count = mask.sum()
    centred = centred - (centred * mask).sum() / count
    return (
        -(centred / ((centred**2 * mask).sum() / (count - 1) + 1e-8).sqrt() * logprobs * mask).sum() / count
    )


def blind(logprobs, mask, rewards):
    return -((rewards - rewards.mean()) * (logprobs * mask).sum(1)).mean()


@pytest.mark.parametrize(
    "options", [{}, {"groups_per_batch": 2}, {"dynamic": True}, {"advantage": "reinforce++-baseline"}]
)
def test_a_loss_with_a_token_mean_is_exact_in_the_large_batch(options):
    twin = {key: value for key, value in options.items() if key != "advantage"}
    twin = rl4llm.estimator(options.get("advantage", "dapo"), ratio="none", **twin)
    same_moments(TINY, rl4llm.estimator(token_mean, **options), twin, group_size=2)


def test_a_declared_token_mean_is_summed_over_mixes():
    task = rl4llm.make_task("eos", length=3)
    assert same_moments(task, f"{TEXTBOOK}:dapo", "dapo", group_size=3).route == "mixes"


def test_a_sampled_token_mean_is_for_the_large_batch():
    row = rl4llm.compare(token_mean, EOS, samples=3000).rows[-1]
    assert not row.exact
    assert row.useful_snr == pytest.approx(0.10197, abs=3 * row.stderr["useful_snr"])
    assert row.useful_snr < 0.11683 - 3 * row.stderr["useful_snr"]


def test_a_loss_that_whitens_is_run_on_drawn_batches():
    task, found = rl4llm.make_task("eos", length=3), rl4llm.estimator(whitened)
    assert found.batch == LARGE_BATCH
    assert f"batches of {LARGE_BATCH}" in found.batch_note
    row, large, alone = (
        rl4llm.compare(each, task, group_size=4, samples=1000).rows[-1]
        for each in (found, "reinforce++-baseline", "reinforce++-baseline(groups_per_batch=1)")
    )
    assert not row.exact
    assert row.variance == pytest.approx(large.variance, abs=4 * row.stderr["variance"])
    assert row.variance != pytest.approx(alone.variance, abs=4 * row.stderr["variance"])
    alone = (rl4llm.estimator(each, groups_per_batch=1) for each in (whitened, "reinforce++-baseline"))
    same_moments(TINY, *alone, group_size=3)


def test_a_sum_over_rows_stays_exact_and_grows_with_a_batch_that_is_asked_for():
    assert rl4llm.estimator(summed).batch is None
    one, two = (
        rl4llm.moments(TINY, rl4llm.estimator(summed, groups_per_batch=n), group_size=2) for n in ("inf", 2)
    )
    assert one.exact
    np.testing.assert_allclose(two.mean, 2 * one.mean, atol=1e-14)


def test_a_loss_that_cannot_tell_groups_apart_is_told_how_to_run_on_one():
    found = rl4llm.estimator(blind)
    assert "--groups-per-batch 1" in found.batch_note
    assert found.for_expected_update().batch == 1
    same_moments(TINY, rl4llm.estimator(blind, groups_per_batch=1), "group-mean", group_size=3)


def test_advantages_in_torch_are_of_one_group_like_those_in_numpy():
    def centred(rewards):
        return rewards - torch.mean(rewards)

    same_moments(TINY, centred, "group-mean", group_size=3)


def test_a_span_that_only_the_task_shows_is_found():
    def when_long(logprobs, mask, advantages):
        return -(advantages * (logprobs * mask).sum(1)).mean() / mask.sum(1).mean().clamp(min=4)

    assert rl4llm.estimator(when_long).batch is None
    assert (
        rl4llm.compare(when_long, "chain-eos", length=16, samples=8).rows[0].groups_per_batch == LARGE_BATCH
    )


def test_rows_split_in_the_large_batch_agrees_with_weighing_every_group():
    def respond(prompt, history):
        right = 0.9 if len(history) > 1 else 0.3 + 0.2 * prompt
        return (
            [(right, (), 1.0, True), (1 - right, (), 0.0, True)]
            if history[-1] == (0,)
            else [(1.0, (0,), -0.1, False)]
        )

    task = rl4llm.multi_turn_task(respond, vocab=2, turn_length=1, turns=3, prompts=2)
    split = rl4llm.estimator("rows-split", kl="k1-reward", beta=0.2)
    policies = oracle.random_policies(task, 1)
    found = rl4llm.moments(task, split, group_size=2, at=policies, route="exact")
    bound = BoundEstimator(split, task, policies)
    every = AllGroups(Listed(setting_at(task, policies), bound), 2).spread()
    assert found.route == "moments, listed"
    np.testing.assert_allclose(found.mean, every.mean, atol=1e-12)
    np.testing.assert_allclose(found.variance, every.variance[:, 0], rtol=1e-9)
