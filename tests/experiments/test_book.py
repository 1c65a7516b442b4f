"""The book rl-for-llms's sampled results. Where ours differ, its settings bring back its figure."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

import rl4llm
from rl4llm import metrics
from rl4llm.core.adam import Adam
from rl4llm.experiments import all_methods, catalogue
from rl4llm.variants import fit_bradley_terry
from tests.experiments.measured import data
from tests.offline import offline_pairs

TASK = rl4llm.make_task("default")
PAGE = Path(__file__).parents[2] / "docs" / "evidence" / "experiments.md"

pytestmark = pytest.mark.slow


def test_the_methods_are_in_the_books_range_and_rejection_sampling_needs_enough_proposals():
    ends = all_methods.distances(data("all-methods"))
    for method in ("rloo", "ppo", "grpo", "distill-on-policy", "rejection-sampling"):
        assert 0.004 < ends[method] < 0.022, method
    assert ends["rejection-sampling(groups=1)"] > 1.5 * ends["rejection-sampling"]


@pytest.mark.parametrize(("pairs", "book"), [(5000, 0.2), (20_000, 0.05), (100_000, 0.02)])
def test_dpo_gives_the_books_figures_with_random_minibatches_for_800_steps(pairs, book):
    every, rng = offline_pairs(f"dpo(pairs={pairs})"), np.random.default_rng(0)
    policy, adam = TASK.reference, Adam()
    for step in range(800):
        batch = every[:, rng.integers(pairs, size=128)]
        gain = batch.gather(policy.logprobs - TASK.reference.logprobs).sum(-1)
        weights = 0.5 * expit(0.5 * np.diff(gain)) * [1, -1] / 512
        gradient = rl4llm.grad_log_likelihood(TASK, policy, batch.prompts, batch, weights)
        rate = 0.05 * (0.02 + 0.98 * np.cos(np.pi * step / 1600) ** 2)
        policy = policy.with_params(adam.step(policy.params, gradient, rate))
    assert metrics.kl_to_optimal(TASK, policy, 0.5).mean() == pytest.approx(book, rel=0.2)


def test_the_proxy_gives_the_books_figures_when_pairs_are_drawn_as_whole_responses():
    rng, scores = np.random.default_rng(0), []
    features = np.eye(5)[TASK.responses()].reshape(625, 20)
    for logprobs, rewards in zip(rl4llm.response_logprobs(TASK), TASK.outcomes[..., 0], strict=True):
        one, other = rng.choice(625, (2, 2000), p=np.exp(logprobs))
        signs = np.where(rng.random(2000) < expit(3 * (rewards[one] - rewards[other])), 1, -1)
        scores.append(features @ fit_bradley_terry(signs[:, None] * (features[one] - features[other])))
    proxy = replace(TASK, outcomes=np.array(scores)[..., None])
    optima = (rl4llm.optimal_policy(proxy, beta) for beta in np.geomspace(20, 0.01, 60))
    true = [metrics.expected_reward(TASK, policy).mean() for policy in optima]
    assert (max(true), true[-1]) == pytest.approx((0.73, 0.24), abs=0.005)


def test_pass_at_256_is_the_books_when_a_response_is_paid_its_mean_reward_over_the_tasks():
    shared = rl4llm.make_task("shared-policy")
    mean = np.tensordot(shared.prompt_weights, shared.outcomes, 1)[None]
    single = replace(shared, reference=rl4llm.Policy(shared.ref_logits[:1]), outcomes=mean, frequencies=None)
    how = {"steps": 1500, "group_size": 16, "decay": "none", "seeds": 5, "records": 1, "variance": False}
    run = rl4llm.train("rloo", single, beta=0, **how)[0]
    policies = (shared.reference.with_params(run.policy(seed).params) for seed in run.seeds)
    chances = [shared.prompt_weights @ metrics.pass_at_k(shared, policy, 256) for policy in policies]
    assert np.median(chances) == pytest.approx(0.42, abs=0.015)


@pytest.mark.parametrize("name", ["all-methods", "over-optimisation", "pass-at-k", "distillation"])
def test_the_manual_gives_the_figures_of_the_run(name):
    table = re.findall(
        rf"^\| `{name}` \| (.+?) \| (.+?) \| ([\d.]+)(?: ± [\d.]+)? \|", PAGE.read_text("utf-8"), re.M
    )
    quoted = list(catalogue.find(name).quoted(data(name)))
    assert [row[:2] for row in table] == [(each.what.replace("*", r"\*"), each.book) for each in quoted]
    for (what, _, written), each in zip(table, quoted, strict=True):
        assert float(written) == pytest.approx(each.ours, rel=0.02, abs=2 * (each.ours.stderr or 0)), what
