import numpy as np
import pytest
from scipy.optimize import minimize

import rl4llm
from rl4llm import metrics
from rl4llm.tasks.catalogue import TASKS
from rl4llm.variants import CONFIDENCES, fit_bradley_terry


@pytest.mark.parametrize("name", TASKS)
def test_rloo_is_exact_and_unbiased_on_every_task(name):
    for row in rl4llm.compare("rloo", name).rows:
        assert row.exact
        assert (row.scale, row.cosine) == pytest.approx((1, 1), abs=1e-10)


def test_calibrations_accuracy():
    gold = rl4llm.make_task("calibration").gold
    assert metrics.expected_reward(gold).mean() == pytest.approx(0.365152, abs=1e-6)
    assert gold.chances[..., 1].max(1).mean() == pytest.approx(0.653808, abs=1e-6)


def test_the_combined_reward_is_best_at_the_true_chance():
    task = rl4llm.make_task("calibration")
    stated = task.over_outcomes(task.outcomes).reshape(-1, 5).argmax(1)
    truth = task.chances[..., 1].reshape(-1, 5)
    assert (stated == np.abs(truth - CONFIDENCES).argmin(1)).all()


def test_the_shared_policys_pass_rates():
    task = rl4llm.make_task("shared-policy")
    assert metrics.expected_reward(task) == pytest.approx(
        [0.220297, 0.145843, 0.274654, 0.181739, 0.177466], abs=1e-6
    )
    assert task.reference.params.shape[0] == 1


def test_the_loglinear_policy_is_the_likeliest_fit():
    base, task = rl4llm.default_testbed(), rl4llm.make_task("loglinear")
    fit, rng = task.reference, np.random.default_rng(0)
    assert fit.params.shape == (4, 4, 5)
    for _ in range(10):
        other = fit.with_params(fit.params + rng.normal(0, 0.01, fit.params.shape))
        assert (metrics.kl(base, None, other) > metrics.kl(base, None, fit)).all()


def test_the_bradley_terry_fit_is_the_minimum():
    gaps = np.random.default_rng(0).normal(0.3, 1, (200, 4))
    best = minimize(lambda w: np.logaddexp(0, -gaps @ w).mean() + 0.01 * w @ w, np.zeros(4), tol=1e-12).x
    assert fit_bradley_terry(gaps) == pytest.approx(best, abs=1e-6)


def test_transfer_is_the_change_in_a_held_out_prompts_reward():
    task = rl4llm.make_task("loglinear-shared", held_out=[3])
    policy = task.reference
    update = policy.combine(rl4llm.moments(task, "grpo").mean, task.prompt_weights)
    ahead, behind = (
        metrics.expected_reward(task, policy.with_params(policy.params + h * update)) for h in (1e-5, -1e-5)
    )
    assert task.prompt_weights[3] == 0
    assert rl4llm.compare("grpo", task).row("grpo", 3).transfer == pytest.approx(
        (ahead - behind)[3] / 2e-5, rel=1e-6
    )


def test_the_all_row_pools_shared_parameters_before_it_squares():
    task = rl4llm.make_task("shared-policy")
    found, weights = rl4llm.moments(task, "maxrl"), task.prompt_weights
    mean, truth = (
        np.tensordot(weights, each, 1).ravel() for each in (found.mean, rl4llm.true_gradient(task))
    )
    row = rl4llm.compare("maxrl", task).row("maxrl")
    assert row.cosine == pytest.approx(mean @ truth / np.linalg.norm(mean) / np.linalg.norm(truth))
    assert row.snr == pytest.approx(mean @ mean / (weights**2 @ found.variance))
