"""Where methods end up on the default task at β = 0.5: the mean over prompts, the median over seeds."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax

import rl4llm
from rl4llm import metrics
from rl4llm.core.rollouts import listing
from rl4llm.methods import train

TASK = rl4llm.default_testbed()


def ended(method, task=TASK, **options):
    return train(method, task, **{"seeds": 3, "records": 1, "variance": False} | options)[0]


def test_exact_ascent_reaches_the_optimum():
    run = ended("exact")
    assert run.final("kl_to_optimal") < 1e-4
    assert (run.final("reward"), run.final("kl_to_ref")) == pytest.approx((0.636423, 0.288560), abs=1e-5)


@pytest.mark.parametrize(
    "method",
    [
        "rloo", "grpo", "dapo", "value-baseline", "reward-to-go", "gae", "running-mean", "actor-critic",
        "ppo", "dpo", "dpo(online=true)", "rejection-sampling", "distill-on-policy", "distill-off-policy",
    ],
)  # fmt: skip
@pytest.mark.slow
def test_sampled_methods_reach_the_optimum(method):
    assert ended(method).final("kl_to_optimal") < 0.03


@pytest.mark.slow
def test_reinforce_without_a_baseline_needs_a_lower_learning_rate():
    assert ended("reinforce", steps=3000, learning_rate=0.01).final("kl_to_optimal") < 0.03
    assert ended("reinforce").final("kl_to_optimal") > 3 * ended("rloo").final("kl_to_optimal")


@pytest.mark.slow
def test_grpo_with_k3_reaches_its_own_fixed_point_and_not_the_optimum():
    run = ended("grpo(kl=k3-loss)", steps=5000)
    rest = rl4llm.fixed_point("grpo", TASK, kl="k3-loss").policies["grpo"]
    assert np.median([metrics.kl(TASK, run.policy(seed), rest).mean() for seed in run.seeds]) < 0.05
    assert run.final("kl_to_optimal") > 0.2


@pytest.mark.slow
def test_the_expected_update_ends_at_the_solvers_fixed_point():
    rest = rl4llm.fixed_point("grpo", SMALL, kl="k3-loss").policies["grpo"]
    assert (
        metrics.kl(SMALL, ended("grpo(kl=k3-loss)", SMALL, steps=400, expected=True).policy(), rest).max()
        < 1e-6
    )


def ipo_optimum(task, tau):
    reference, rewards = rl4llm.response_logprobs(task), listing(task).rewards
    wins = (expit(rewards[:, :, None] - rewards[:, None]) * np.exp(reference)[:, None]).sum(-1)
    return log_softmax(reference + wins / tau, axis=-1)


@pytest.mark.slow
def test_ipo_reaches_its_closed_form_optimum():
    optimum, run = ipo_optimum(TASK, 0.5), ended("ipo")
    assert metrics.kl_to_optimal(TASK, optimum, 0.5).mean() == pytest.approx(0.179950, abs=1e-6)
    assert np.median([metrics.kl(TASK, run.policy(seed), optimum).mean() for seed in run.seeds]) < 0.01


SMALL = rl4llm.make_task("eos", vocab=3, length=3, targets=[0, 1])


@pytest.mark.parametrize(
    "method",
    [
        "rloo", "running-mean", "actor-critic(lam=0.5)", "ppo", "dpo", "dpo(online=true)",
        "rejection-sampling", "distill-on-policy", "distill-off-policy",
    ],
)  # fmt: skip
@pytest.mark.slow
def test_expected_updates_reach_the_optimum(method):
    assert ended(method, SMALL, steps=200, beta=0.7, expected=True).final("kl_to_optimal") < 1e-4


@pytest.mark.slow
def test_expected_ipo_and_simpo_reach_their_closed_forms():
    ipo = ended("ipo", SMALL, steps=300, beta=0.3, expected=True).policy()
    assert metrics.kl(SMALL, ipo, ipo_optimum(SMALL, 0.3)).max() < 1e-8
    # With no margin and one length, SimPO forgets the reference: π ∝ exp(length·r/β).
    task = rl4llm.make_task(vocab=3, length=2, concentration=3)
    simpo = ended("simpo(gamma=0, beta=2)", task, steps=600, expected=True).policy()
    assert metrics.kl(task, simpo, log_softmax(listing(task).rewards, axis=-1)).max() < 1e-6


@pytest.mark.slow
def test_offline_dpo_is_limited_by_its_data():
    few, many = (ended(f"dpo(pairs={n})", steps=400).final("kl_to_optimal") for n in (2000, 50_000))
    assert few > 5 * many


def test_without_a_kl_term_the_reward_is_maximised():
    for method in ("rloo", "rejection-sampling"):
        run = ended(method, SMALL, beta=0)
        assert run.final("reward") > 0.97
        assert "kl_to_optimal" not in run.curves
