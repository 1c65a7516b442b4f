"""Tasks, metrics and closed-form policies against sums over a list of responses."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

import rl4llm
from rl4llm import metrics
from rl4llm.core.rollouts import listing, sample
from rl4llm.errors import TooLargeError, UsageError

NAMES = ["default", "eos", "chain", "chain-eos", "steps", "steps-dense"]


def stated_reward(name, tokens, target, vocab, length):
    if name.startswith("steps"):
        right = [token == (target + t) % vocab for t, token in enumerate(tokens)]
        return sum(right) / length if name == "steps-dense" else all(right)
    if "eos" in name:
        content = [token for token in tokens if token != vocab - 1]
        return bool(content) and sum(content) % (vocab - 1) == target
    return sum(tokens) % vocab == target


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12)
@given(vocab=st.integers(2, 4), length=st.integers(1, 4), seed=st.integers(0, 999))
def test_rewards_and_metrics_at_any_size(name, vocab, length, seed):
    targets = [0, seed % (vocab - ("eos" in name))]
    task = rl4llm.make_task(name, vocab=vocab, length=length, targets=targets, seed=seed)
    responses = [row[row >= 0].tolist() for row in task.responses()]
    rewards = np.array(
        [[stated_reward(name, y, x, vocab, length) for y in responses] for x in targets], float
    )
    logits = np.random.default_rng(seed).normal(size=task.ref_logits.shape)
    own, ref = rl4llm.response_logprobs(task, logits), rl4llm.response_logprobs(task)
    best = ref + rewards / 0.7 - logsumexp(ref + rewards / 0.7, axis=1, keepdims=True)
    pairs = [
        (np.ones(2), 1),
        (metrics.expected_reward(task, logits), rewards),
        (rl4llm.prefix_values(task, logits)[:, 0], rewards),
        (metrics.entropy(task, logits), -own),
        (metrics.mean_length(task, logits), [len(y) for y in responses]),
        (metrics.kl_to_ref(task, logits), own - ref),
        (metrics.kl_to_optimal(task, logits, 0.7), own - best),
    ]
    for found, values in pairs:
        assert found == pytest.approx((np.exp(own) * values).sum(1), abs=1e-12)
    np.testing.assert_allclose(rl4llm.optimal_logprobs(task, 0.7).logprobs, best, atol=1e-12)


def test_the_stated_sizes():
    eos = rl4llm.eos_testbed().language
    assert (eos.n_states, eos.n_responses, len(eos.responses())) == (1365, 5461, 5461)
    assert rl4llm.default_testbed().ref_logits.shape == (4, 156, 5)


def test_prefix_values_are_conditional_means():
    task = rl4llm.eos_testbed(length=3)
    every = listing(task)
    chance = every.probs(task.reference)[..., None]
    expected = every.scatter(chance * every.rewards[..., None]).sum(-1) / every.scatter(chance).sum(-1)
    np.testing.assert_allclose(rl4llm.prefix_values(task), expected, atol=1e-14)


def test_grad_log_likelihood_against_finite_differences():
    task, rng = rl4llm.eos_testbed(vocab=3, length=3), np.random.default_rng(0)
    prompts, chosen, weights = np.array([0, 3, 3]), [0, 5, 14], np.array([1.0, -2.0, 0.5])
    logits, direction = rng.normal(size=(2, *task.ref_logits.shape))
    ahead, behind = (
        rl4llm.response_logprobs(task, logits + h * direction)[prompts, chosen] for h in (1e-6, -1e-6)
    )
    for lang in (task, task.language):
        gradient = rl4llm.grad_log_likelihood(lang, logits, prompts, task.responses()[chosen], weights)
        assert (gradient * direction).sum() == pytest.approx(weights @ (ahead - behind) / 2e-6, rel=1e-7)


def test_best_of_n_against_every_draw():
    task = rl4llm.custom_task(lambda x, y: sum(y), vocab=2, length=2, reference=lambda x, y: [0.7, 0.3])
    chance, rewards, expected = (
        np.exp(rl4llm.response_logprobs(task))[0],
        task.responses().sum(1),
        np.zeros(4),
    )
    for draw in map(np.array, itertools.product(range(4), repeat=3)):
        winners = draw[rewards[draw] == rewards[draw].max()]
        np.add.at(expected, winners, chance[draw].prod() / len(winners))
    assert np.exp(rl4llm.best_of_n_logprobs(task, 3))[0] == pytest.approx(expected)


@pytest.mark.parametrize("n", [1, 2, 16, 1000])
def test_best_of_n_keeps_within_its_kl_bound(n):
    task = rl4llm.make_task("reward-model")
    kl = metrics.kl_to_ref(task, rl4llm.best_of_n_logprobs(task, n))
    assert (kl <= np.log(n) - (n - 1) / n + 1e-12).all()
    assert (kl > 0.1).all() == (n > 1)


def test_pass_at_k_and_groups_with_no_signal():
    task = rl4llm.default_testbed()
    assert metrics.pass_at_k(task, None, 3) == pytest.approx(1 - (1 - metrics.expected_reward(task)) ** 3)
    assert metrics.no_signal_rate(task, None, 8) == pytest.approx(
        [0.86862, 0.189968, 0.062706, 0.011226], abs=1e-6
    )


def test_samples_follow_the_policy():
    task = rl4llm.make_task("chain-eos", vocab=3, length=3, targets=[1])
    drawn = sample(task, task.reference, np.zeros(40_000, int), np.random.default_rng(0)).responses
    counts = (drawn[:, None] == task.responses()).all(-1).sum(0)
    expected = 40_000 * np.exp(rl4llm.response_logprobs(task))[0]
    assert np.abs((counts - expected) / np.sqrt(expected)).max() < 4


def test_a_finite_state_task_equals_the_same_task_as_a_tree():
    def step(prompt, position, total, token):
        return (total + token) % 3, float(total == prompt) - token / 4

    def reward(prompt, tokens):
        return sum(step(prompt, t, sum(tokens[:t]) % 3, token)[1] for t, token in enumerate(tokens))

    shape = {"vocab": 3, "length": 4, "prompts": 2, "eos": 2}
    machine, tree = rl4llm.finite_state_task(step, **shape), rl4llm.custom_task(reward, **shape)
    np.testing.assert_allclose(
        *(rl4llm.optimal_logprobs(task, 0.5).logprobs for task in (machine, tree)), atol=1e-12
    )


def test_a_reference_may_rule_tokens_out():
    task = rl4llm.custom_task(lambda x, y: y[0], vocab=3, length=2, reference=lambda x, y: [0.5, 0.5, 0.0])
    row = rl4llm.compare("rloo", task, kl="k3-loss", beta=0.1).rows[0]
    assert (row.pass_rate, row.scale) == pytest.approx((0.5, 1))
    assert rl4llm.fixed_point("rloo", task).rows[0].reward == pytest.approx(1 / (1 + np.exp(-2)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rl4llm.custom_task(lambda x, y: None), "None, NaN or infinity"),
        (lambda: rl4llm.custom_task(lambda y: 1), "TypeError"),
        (lambda: rl4llm.custom_task(lambda x, y: 1, reference=lambda x, y: [1, 1]), "sum to 1"),
        (lambda: rl4llm.finite_state_task(lambda x, t, s, a: ([], 0)), "unhashable"),
        (lambda: rl4llm.make_task("calibration", length=3), "leave out --length"),
        (lambda: rl4llm.make_task(targets=[5]), "from 0 to 4"),
        (lambda: rl4llm.make_task(held_out=[0, 1, 2, 3]), "no prompt to train on"),
        (lambda: rl4llm.true_gradient(rl4llm.make_task(), np.zeros((4, 5))), "shape"),
    ],
)
def test_a_bad_task_names_its_cause(build, message):
    with pytest.raises(UsageError, match=message):
        build()


@pytest.mark.parametrize("name", NAMES)
def test_a_task_past_the_limit_is_refused_without_allocating(name):
    tracemalloc.start()
    with pytest.raises(TooLargeError, match="limit"):
        rl4llm.make_task(name, length=10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
