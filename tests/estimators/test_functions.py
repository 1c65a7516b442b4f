"""Users' functions, as users write them."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import rl4llm
from rl4llm.core.policy import Policies
from rl4llm.core.rollouts import listing, sample
from rl4llm.errors import UsageError
from rl4llm.estimators.bound import BoundEstimator

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = rl4llm.eos_testbed(vocab=3, length=2, targets=[0, 1])


def test_loops_and_in_place_edits_give_the_catalogues_answer():
    def leave_one_out(rewards):
        total = rewards.sum()
        for i in range(len(rewards)):
            rewards[i] -= (total - rewards[i]) / (len(rewards) - 1)
        return list(rewards)

    own, known = (rl4llm.moments(rl4llm.eos_testbed(), each) for each in (leave_one_out, "rloo"))
    assert own.route == "ordered classes"
    np.testing.assert_allclose(own.mean, known.mean, atol=1e-15)
    assert own.variance == pytest.approx(known.variance, rel=1e-12)


def test_only_the_first_response_counts():
    def first_only(rewards):
        return np.where(np.arange(len(rewards)) == 0, len(rewards) * rewards, 0)

    own = rl4llm.moments(TINY, first_only, group_size=8)
    assert own.variance == pytest.approx(rl4llm.moments(TINY, "reinforce", group_size=1).variance, rel=1e-12)


def test_a_false_claim_of_symmetry_is_refused():
    with pytest.raises(UsageError, match=r"marked symmetric.*order"):
        rl4llm.moments(TINY, rl4llm.symmetric(lambda rewards: rewards - rewards[0]))


def test_a_large_group_is_exact_only_if_order_is_declared_not_to_matter():
    def centred(rewards):
        return rewards - rewards.mean()

    unknown = rl4llm.compare(centred, group_size=32).rows[1]
    assert not unknown.exact
    assert "symmetric" in unknown.why_sampled
    assert abs(unknown.scale - 31 / 32) < 4 * unknown.stderr["scale"] < 0.05
    declared = rl4llm.compare(rl4llm.symmetric(centred), group_size=32).rows[1]
    assert declared.exact
    assert declared.scale == pytest.approx(31 / 32)


@pytest.mark.parametrize("inputs", ["rewards", "rewards, mask"])
def test_a_random_function_is_never_called_exact(inputs):
    noisy = eval(
        f"lambda {inputs}: rewards + rng.normal(size=len(rewards))", {"rng": np.random.default_rng(0)}
    )
    assert not rl4llm.moments(TINY, noisy, group_size=2, samples=64).exact


def test_every_input_holds_what_its_name_says():
    task = rl4llm.make_task("two-rewards", vocab=3, length=2, targets=[1])
    policy = rl4llm.optimal_policy(task, 1.0)

    def weigh(
        rewards, lengths, logprobs, ref_logprobs, entropies, sum_pi_squared, mask, reward_parts, power=1
    ):
        assert (mask.sum(1) == lengths).all()
        assert reward_parts.sum(1) == pytest.approx(rewards)
        mixed = logprobs - 2 * ref_logprobs + 3 * entropies - 5 * sum_pi_squared
        return mixed * (reward_parts[:, 1] - rewards[0])[:, None] ** power

    every, probs = listing(task), policy.probs[0]
    mean, second = 0.0, 0.0
    for group in map(list, itertools.product(range(7), repeat=2)):
        states, tokens = np.divmod(every.edges[0, group], 3)
        mask, chosen = every.mask[0, group], probs[states, tokens]
        mixed = np.log(chosen) - 2 * task.reference.logprobs[0, states, tokens]
        mixed += (-3 * probs * np.log(probs) - 5 * probs**2).sum(1)[states]
        each = mixed * (0.25 * (mask.sum(1) == 1) - every.rewards[0, group[0]])[:, None] ** 3 / 2
        gradient = rl4llm.grad_log_likelihood(task, policy, 0, every.responses[0, group], each)
        chance = chosen[mask].prod()
        mean, second = mean + chance * gradient, second + chance * (gradient**2).sum()
    found = rl4llm.moments(task, rl4llm.estimator(weigh, power=3), group_size=2, at=policy)
    assert found.exact
    np.testing.assert_allclose(found.mean, mean, atol=1e-13)
    assert found.variance[0] == pytest.approx(second - (mean**2).sum())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rewards: rewards / rewards.std(), "NaN or infinity for rewards"),
        (lambda rewards: rewards.mean(), r"returned shape \(\)"),
        (lambda rewards: rewards[1:], r"return shape \(8,\)"),
        (lambda rewards: rewards[:, None], "returned shape"),
        (lambda rewards: None, "returned NoneType"),
        (lambda rewards: rewards[99], "raised IndexError"),
        (lambda rewards: exit(3), "raised SystemExit"),
        (lambda rewards, length: rewards, "did you mean lengths"),
        (lambda rewards, alpha: rewards, "--set alpha=VALUE"),
        (lambda: 0, "takes no input"),
    ],
)
def test_a_faulty_function_gets_its_cause(function, message):
    with pytest.raises(UsageError, match=message):
        rl4llm.compare(function)


def test_the_optimal_token_baseline_is_biased_on_the_hard_prompt():
    task = rl4llm.default_testbed(targets=[1])
    row = rl4llm.compare(f"{EXAMPLES}/optimal_token_baseline.py:advantage", task).rows[0]
    assert not row.exact
    assert abs(row.scale - 0.634) < 4 * row.stderr["scale"] < 0.1
    assert abs(row.cosine - 0.958) < 4 * row.stderr["cosine"] < 0.04


@pytest.mark.slow
def test_the_optimal_token_baseline_is_verls():
    torch = pytest.importorskip("torch")
    pytest.importorskip("rl4llm.trainers.verl.code")
    from verl.trainer.ppo.core_algos import compute_optimal_token_baseline_advantage

    task, ours = rl4llm.eos_testbed(), rl4llm.estimator(f"{EXAMPLES}/optimal_token_baseline.py:advantage")
    rollouts = sample(task, task.reference, np.full((50, 4), 3), np.random.default_rng(0))
    batch = BoundEstimator(ours, task, Policies.fresh(task.reference, task.reference)).batch(rollouts)
    paid, mask, logprobs, squares = (
        torch.tensor(each.reshape(200, -1), dtype=torch.float64)
        for each in (batch.paid, batch.mask, batch.logprobs, batch.sum_pi_squared)
    )
    theirs, _ = compute_optimal_token_baseline_advantage(
        paid, mask, np.arange(50).repeat(4), logprobs, squares
    )
    np.testing.assert_allclose(ours.advantage(batch).reshape(200, -1), theirs, atol=1e-12)


def test_gdpo_ignores_the_size_of_each_reward_and_grpo_does_not():
    def means(bonus):
        task = rl4llm.custom_task(lambda x, y: (y[0] == 0, bonus * (y[1] == y[0])), vocab=3, length=2)
        return [
            rl4llm.moments(task, each, route="exact").mean
            for each in (f"{EXAMPLES}/gdpo.py:advantage", "grpo")
        ]

    gdpo, grpo = (np.abs(small - large).max() for small, large in zip(means(0.1), means(1.0), strict=True))
    assert gdpo < 1e-4 < 0.01 < grpo


def test_entropy_shaping_is_grpo_until_alpha_turns_it():
    spec = f"{EXAMPLES}/entropy_shaping.py:advantage"
    off, on = (rl4llm.compare(spec, TINY, group_size=3, settings={"alpha": a}).rows[0] for a in (0, 0.4))
    plain = rl4llm.compare("grpo(aggregation=token-sum)", TINY, group_size=3).rows[0]
    assert off.exact
    assert (off.scale, off.variance) == pytest.approx((plain.scale, plain.variance))
    assert on.cosine < 1 - 1e-6
