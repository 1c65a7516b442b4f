"""The engine against results known in closed form."""

import numpy as np
import pytest
from scipy.stats import binom

import rl4llm
from rl4llm import metrics
from rl4llm.core.rollouts import listing

TASK = rl4llm.default_testbed()
P = metrics.expected_reward(TASK)
Q = 1 - P


def weights(estimator, size, task=TASK):
    rows = rl4llm.compare(estimator, task, group_size=size).rows[:-1]
    assert [row.cosine for row in rows] == pytest.approx([1] * len(rows), abs=1e-12)
    return np.array([row.scale for row in rows])


def listed(task):
    every = listing(task)
    return every.probs(task.reference), every.rewards, every.gather(task.reference.score_norms).sum(-1)


@pytest.mark.parametrize("size", [2, 8, 64, 4096])
def test_leave_one_out_is_unbiased_and_the_group_mean_shrinks(size):
    assert weights("rloo", size) == pytest.approx(1, rel=1e-12)
    assert weights("group-mean", size) == pytest.approx((size - 1) / size, rel=1e-12)


@pytest.mark.parametrize("name", ["default", "eos", "reward-model"])
@pytest.mark.parametrize("size", [2, 8])
def test_rloos_variance(name, size):
    task = rl4llm.make_task(name)
    chance, reward, energy = listed(task)
    square = (reward - (chance * reward).sum(1, keepdims=True)) ** 2
    signal = (rl4llm.true_gradient(task) ** 2).sum((1, 2))
    expected = ((chance * square * energy).sum(1) - signal) / size
    expected += ((chance * square).sum(1) * (chance * energy).sum(1) + signal) / (size * (size - 1))
    assert rl4llm.moments(task, "rloo", group_size=size).variance == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize("size", [2, 8, 64])
def test_grpos_weight(size):
    wins = np.arange(size + 1)[:, None]
    expected = (binom.pmf(wins, size, P) * np.sqrt(wins * (size - wins))).sum(0) / (size * P * Q)
    assert weights("grpo(ddof=0, eps=0, aggregation=token-sum)", size) == pytest.approx(expected, rel=1e-11)


def test_grpos_weight_at_even_odds_and_in_the_limit():
    plain = "grpo(ddof=0, eps=0, aggregation=token-sum)"
    assert weights(plain, 8, rl4llm.make_task("steps"))[0] == pytest.approx(1.855656, abs=1e-6)
    # The derivative of 2·arcsin √p.
    assert weights(plain, 4096) == pytest.approx(1 / np.sqrt(P * Q), rel=3e-3)


def test_dividing_by_length_biases_the_group_mean():
    task = rl4llm.eos_testbed()
    every, (chance, reward, _) = listing(task), listed(task)
    each = 7 / 8 * chance * (reward - metrics.expected_reward(task)[:, None]) / every.lengths
    expected = rl4llm.grad_log_likelihood(task, task.ref_logits, every.prompts, every.responses, each)
    found = rl4llm.moments(task, "group-mean(aggregation=response-mean)").mean
    np.testing.assert_allclose(found, expected, atol=1e-15)


def test_maxrl():
    def uncentred(rewards):
        return rewards / rewards.mean() if rewards.any() else rewards

    assert weights(uncentred, 8) == pytest.approx((1 - Q**8) / P, rel=1e-11)
    assert weights("maxrl", 8) == pytest.approx((1 - Q**7) / P, rel=1e-11)


@pytest.mark.parametrize("k", [1, 2, 4, 8])
def test_pass_at_k_training(k):
    assert weights(f"pass@k(k={k})", 8) == pytest.approx(k * Q ** (k - 1), rel=1e-11)


@pytest.mark.parametrize("baseline", [-3.0, 0.0, 0.4])
def test_any_other_baseline_costs_its_squared_distance_from_the_best(baseline):
    chance, reward, energy = listed(TASK)
    energy = chance * energy
    best = (energy * reward).sum(1) / energy.sum(1)
    extra = rl4llm.moments(TASK.shifted(-baseline), "reinforce").variance
    extra -= rl4llm.moments(TASK, "optimal-baseline").variance
    assert extra == pytest.approx((baseline - best) ** 2 * energy.sum(1) / 8, rel=1e-9)


@pytest.mark.parametrize(("name", "twin"), [("gspo", "grpo"), ("sapo", "grpo"), ("cispo", "dapo")])
def test_twins_agree_on_policy_and_part_on_stale_samples(name, twin):
    task = rl4llm.eos_testbed(length=4)
    fresh, stale = (
        [rl4llm.moments(task, each, at=at) for each in (name, twin)]
        for at in (None, rl4llm.stale_policies(task, updates=8))
    )
    np.testing.assert_allclose(fresh[0].mean, fresh[1].mean, atol=1e-15)
    assert fresh[0].variance == pytest.approx(fresh[1].variance, rel=1e-12)
    assert np.abs(stale[0].mean - stale[1].mean).max() > 1e-3


def test_sequence_weights_undo_staleness_and_token_weights_do_not():
    rows = rl4llm.compare(
        ["reinforce(ratio=sequence)", "reinforce(ratio=token)"], staleness=10, temperature=0.8
    )
    exact, token = (rows.row(each.name) for each in rows.estimators)
    assert (exact.scale, exact.cosine) == pytest.approx((1, 1), abs=1e-12)
    assert token.cosine < 0.999


def test_dynamic_sampling_divides_by_the_chance_of_a_mixed_group():
    kept = 1 - P**8 - Q**8
    assert weights("dapo-dynamic", 8) == pytest.approx(weights("dapo", 8) / kept, rel=1e-11)
    assert rl4llm.moments(TASK, "dapo-dynamic").kept == pytest.approx(kept)


def test_one_group_as_the_batch_overstates_dapos_bias():
    one, limit = (rl4llm.compare("dapo", "eos", groups_per_batch=n).row("dapo", 2) for n in (1, np.inf))
    assert (one.groups_per_batch, limit.to_dict()["groups_per_batch"]) == (1, "inf")
    assert one.cosine < 0.999
    assert limit.cosine == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("name", ["dapo", "opo", "reinforce++"])
def test_convolution_equals_the_multinomial_sum(name, monkeypatch):
    from rl4llm.exact.group import tabulate

    task, name = rl4llm.eos_testbed(length=4), rl4llm.estimator(name, groups_per_batch=1)
    convolved = rl4llm.moments(task, name, group_size=8)
    monkeypatch.setattr("rl4llm.exact.group.classes._sums", lambda estimator: None)
    tabulate.tabulate.cache_clear()
    counted = rl4llm.moments(task, name, group_size=8)
    assert (convolved.route, counted.route) == ("convolution", "multinomial")
    np.testing.assert_allclose(convolved.mean, counted.mean, atol=1e-14)
    assert convolved.variance == pytest.approx(counted.variance, rel=1e-11)
