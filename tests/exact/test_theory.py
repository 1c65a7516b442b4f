"""The identities of docs/evidence/theory.md, summed over a list of every response and set beside the engine.

Nothing here uses the library's passes: paths, scores and values are worked out from the tables directly.
"""

import re
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import rl4llm
from rl4llm.variants import loglinear_task

VOCAB, LENGTH = 3, 3


class Listed:
    """A random policy on a prefix tree, with a random reward per token. Arrays are (response, position)."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        base = rl4llm.make_task(vocab=VOCAB, length=LENGTH, targets=[0])
        self.logits, paid = self.rng.normal(size=(2, *base.ref_logits.shape))
        paid += 1
        self.task = replace(base, reference=rl4llm.Policy(self.logits), outcomes=0 * base.outcomes).paying(
            paid
        )
        self.tokens = np.array(list(product(range(VOCAB), repeat=LENGTH)))
        self.states = np.zeros_like(self.tokens)
        for t in range(1, LENGTH):
            self.states[:, t] = base.language.next_state[0, self.states[:, t - 1], self.tokens[:, t - 1]]
        self.paid = paid[0, self.states, self.tokens]
        self.returns = self.paid.sum(1, keepdims=True)
        self.to_go = self.returns - self.paid.cumsum(1) + self.paid
        self.chances = self.chances_under(self.logits)
        within = np.eye(VOCAB)[self.tokens] - np.exp(log_softmax(self.logits[0], axis=-1))[self.states]
        placed = np.eye(base.language.n_states)[self.states][..., None] * within[:, :, None]
        self.scores = placed.reshape(*self.tokens.shape, -1)
        self.gradient = self.mean(self.returns)
        self.value = self.given(self.states, self.to_go)
        self.action_value = self.given(self.states * VOCAB + self.tokens, self.to_go)

    def chances_under(self, logits):
        return np.exp(log_softmax(logits[0], axis=-1)[self.states, self.tokens].sum(1))

    def given(self, keys, values):
        """The conditional mean of `values` given `keys`, at each token."""
        chances = np.broadcast_to(self.chances[:, None], keys.shape)
        sums, masses = (np.bincount(keys.ravel(), each.ravel()) for each in (chances * values, chances))
        return sums[keys] / masses[keys]

    def estimates(self, weights):
        return (self.scores * np.asarray(weights)[..., None]).sum(1)

    def mean(self, weights):
        return self.chances @ self.estimates(weights)

    def variance(self, weights):
        return self.chances @ ((self.estimates(weights) - self.mean(weights)) ** 2).sum(1)

    def agrees(self, estimator, weights):
        found = rl4llm.moments(self.task, estimator, group_size=1)
        same_mean = found.mean.ravel() == pytest.approx(self.mean(weights))
        return same_mean and found.variance[0] == pytest.approx(self.variance(weights))


@pytest.fixture(params=range(4))
def case(request):
    return Listed(request.param)


def test_the_score_has_mean_zero(case):
    for state in np.unique(case.states):
        assert case.mean(case.states == state) == pytest.approx(0, abs=1e-14)
    assert np.abs(case.mean(case.tokens == 0)).max() > 0.01


def test_reinforce_is_the_gradient_of_the_expected_reward(case):
    def reward(logits):
        return case.chances_under(logits) @ case.returns[:, 0]

    steps = 1e-5 * np.eye(case.logits.size).reshape(-1, *case.logits.shape)
    slopes = [(reward(case.logits + step) - reward(case.logits - step)) / 2e-5 for step in steps]
    assert case.gradient == pytest.approx(slopes, abs=1e-8)
    assert rl4llm.true_gradient(case.task).ravel() == pytest.approx(slopes, abs=1e-8)
    assert case.agrees("reinforce", case.returns)


def test_averaging_divides_the_variance(case):
    assert rl4llm.moments(case.task, "reinforce", group_size=5).variance == pytest.approx(
        case.variance(case.returns) / 5
    )


def test_reward_to_go_is_unbiased(case):
    assert case.mean(case.to_go) == pytest.approx(case.gradient)
    assert case.agrees("reward-to-go", case.to_go)


def test_reward_to_go_can_add_variance():
    def step(prompt, position, state, token):
        return state, -8 if position == 0 else 8 + token

    task = rl4llm.finite_state_task(step, vocab=2, length=2)
    whole, to_go = (rl4llm.moments(task, each).variance for each in ("reinforce", "reward-to-go"))
    assert to_go > 10 * whole


def test_a_baseline_of_the_state_is_unbiased(case):
    table = 10 * case.rng.normal(size=case.logits[0].shape)
    assert case.mean(case.to_go - table[case.states, 0]) == pytest.approx(case.gradient)
    assert case.mean(case.to_go - table[case.states, case.tokens]) != pytest.approx(case.gradient, abs=0.01)


def best_constant(case):
    energy = case.chances * (case.estimates(np.ones(1)) ** 2).sum(1)
    return energy @ case.returns[:, 0] / energy.sum(), energy.sum()


def test_the_optimal_baseline_has_the_least_variance(case):
    best, energy = best_constant(case)
    assert case.agrees("optimal-baseline", case.returns - best)
    for other in (0, best - 0.1, best + 3):
        excess = case.variance(case.returns - other) - case.variance(case.returns - best)
        assert excess == pytest.approx((other - best) ** 2 * energy)


def test_the_mean_baseline_does_harm_when_zero_is_nearer_the_optimum(case):
    best, mean = best_constant(case)[0], case.chances @ case.returns[:, 0]
    assert case.agrees("value-baseline", case.returns - mean)
    gap = abs(mean - best)
    for place, harms in ((0.9 * gap, True), (-0.9 * gap, True), (1.1 * gap, False), (-1.1 * gap, False)):
        shifted = case.returns - best + place
        assert (case.variance(case.returns - mean) > case.variance(shifted)) == harms


def test_the_optimal_baseline_of_each_state_has_the_least_variance_of_a_table(case):
    norms = (case.scores**2).sum(-1)
    best = case.given(case.states, case.to_go * norms) / case.given(case.states, norms)
    assert case.agrees("state-optimal-baseline", case.to_go - best)
    for _ in range(5):
        nudge = 0.05 * case.rng.normal(size=case.logits.shape[1])[case.states]
        assert min(case.variance(case.to_go - best + sign * nudge) for sign in (1, -1)) > case.variance(
            case.to_go - best
        )


def test_the_advantage_form_is_unbiased(case):
    assert rl4llm.prefix_values(case.task)[0, case.states] == pytest.approx(case.value)
    advantage = case.action_value - case.value
    assert case.given(case.states, advantage) == pytest.approx(0, abs=1e-12)
    assert case.mean(advantage) == pytest.approx(case.gradient)
    assert case.agrees("exact-advantage", advantage)
    assert case.agrees("state-value-baseline", case.to_go - case.value)


def test_the_law_of_total_variance(case):
    follow = case.chances @ ((case.to_go - case.action_value) ** 2 * (case.scores**2).sum(-1))
    for estimator, baseline in (("reward-to-go", 0), ("state-value-baseline", case.value)):
        choice = [case.variance((case.action_value - baseline) * only) for only in np.eye(LENGTH)]
        assert sum(choice) + follow.sum() == pytest.approx(case.variance(case.to_go - baseline))
        found = rl4llm.by_position(case.task, estimator, group_size=1)
        assert found.choice[0] == pytest.approx(choice)
        assert found.follow[0] == pytest.approx(follow, abs=1e-12)


def test_gae_is_unbiased_with_the_true_critic_or_with_lambda_one(case):
    def gae(values, lam):
        surprises = case.paid + np.pad(values[:, 1:], ((0, 0), (0, 1))) - values
        return surprises @ np.tril(lam ** np.abs(np.subtract.outer(*[np.arange(LENGTH)] * 2)))

    wrong = case.value + case.rng.normal(size=case.logits.shape[1])[case.states]
    assert case.agrees("gae(lam=0.5)", gae(case.value, 0.5))
    assert case.mean(gae(case.value, 0.5)) == pytest.approx(case.gradient)
    assert case.mean(gae(wrong, 1.0)) == pytest.approx(case.gradient)
    assert case.mean(gae(wrong, 0.5)) != pytest.approx(case.gradient, abs=0.01)


def test_the_group_mean_shrinks_the_gradient_and_leaving_one_out_does_not(case):
    size = 3
    groups = np.array(list(product(range(len(case.chances)), repeat=size)))
    rewards, scores = case.returns[groups, 0], case.estimates(np.ones(1))[groups]
    centred = ((rewards - rewards.mean(1, keepdims=True))[..., None] * scores).mean(1)
    mean = case.chances[groups].prod(1) @ centred
    assert mean == pytest.approx((size - 1) / size * case.gradient)
    for estimator, expected in (("group-mean", mean), ("rloo", case.gradient)):
        assert rl4llm.moments(case.task, estimator, group_size=size).mean.ravel() == pytest.approx(expected)


def test_what_depends_on_the_parameters():
    """docs/limits.md: one distribution under two sets of parameters."""
    shared = loglinear_task(rl4llm.make_task("eos"))
    table = replace(shared, reference=rl4llm.Policy(shared.ref_logits))
    one, other = (rl4llm.compare(["rloo", "maxrl", "grpo"], task) for task in (table, shared))
    for method in ("rloo", "maxrl"):
        assert other.row(method, 0).cosine == pytest.approx(1)
        assert other.row(method, 0).scale == pytest.approx(one.row(method, 0).scale)
    assert other.row("rloo").useful_snr != pytest.approx(one.row("rloo").useful_snr, rel=0.1)
    assert other.row("grpo").cosine != pytest.approx(one.row("grpo").cosine, abs=0.001)


def test_the_manual_names_tests_that_exist():
    docs = Path(__file__).parents[2] / "docs" / "evidence"
    pages = "".join((docs / name).read_text("utf-8") for name in ("theory.md", "limits.md"))
    here = {name for name in globals() if name.startswith("test_")} - {
        "test_the_manual_names_tests_that_exist"
    }
    assert set(re.findall(r"`(test_\w+)`", pages)) == here
