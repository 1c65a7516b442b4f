"""Sampled updates against their exact means and variances."""

from dataclasses import replace

import numpy as np
import pytest

from rl4llm import make_task
from rl4llm.core.policy import Policies
from rl4llm.core.sampler import Sampler
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.exact.engine import moments
from rl4llm.methods.catalogue import METHODS, recipe
from rl4llm.methods.cohort import Behaviour
from rl4llm.methods.compiled import CompiledCohort
from rl4llm.methods.method import Context
from rl4llm.methods.variance import sampled_variance

SIZE, SEEDS, ROUNDS = 4, 200, 12
SMALL = {"vocab": 3, "length": 3, "targets": [0, 1]}
SLOW = pytest.mark.slow
QUICK = ("rloo", "dapo", "gae", "remax", "reinforce++", "other-prompts", "james-stein", "vl-norm")


class Still:
    """Many seeds of one method, all at one policy away from the reference."""

    def __init__(self, spec, task, draw="independent", **pieces):
        self.task = task
        self.method = recipe(spec).build(Context(task, range(SEEDS), SIZE, draw=draw), {}, pieces)
        self.cohort = CompiledCohort(task, SEEDS)
        self.cohort.params += np.random.default_rng(1).normal(0, 0.5, task.reference.params.shape)
        self.policy = task.reference.with_params(self.cohort.params[0])
        self.at = Policies.fresh(self.policy, task.reference)
        self.streams = [np.random.default_rng(seed) for seed in range(SEEDS)]

    def collect(self):
        return self.method.collect(self.cohort, self.streams, 0)

    def gradients(self, collected=None):
        updates = (self.method.weigh(self.cohort, each, not collected) for each in collected or self.fresh())
        return np.concatenate([self.cohort.gradients(update) for update in updates])

    def fresh(self):
        return [self.collect() for _ in range(ROUNDS)]


def assert_mean(gradients, exact, slack=1):
    """Along the exact mean, and over all directions together, the error is within what noise explains."""
    errors = (gradients - exact).reshape(len(gradients), -1)
    along = errors @ exact.ravel()
    assert abs(along.mean()) <= 4 * slack * along.std() / np.sqrt(len(errors))
    assert (errors.mean(0) ** 2).sum() <= 5 * slack * errors.var(0).sum() / len(errors)
    assert (exact**2).sum() > 20 * errors.var(0).sum() / len(errors), "too noisy to show anything"


def assert_variance(gradients, mean, exact):
    squares = ((gradients - mean) ** 2).sum((2, 3))
    assert (np.abs(squares.mean(0) - exact) <= 4.5 * squares.std(0) / np.sqrt(len(squares))).all()


def uses_tokens(rewards, logprobs, entropies, mask):
    return (rewards[:, None] - 0.3 * logprobs + entropies) * mask


def uses_the_group(rewards, lengths):
    return (rewards - np.median(rewards)) / lengths


@pytest.mark.parametrize(
    ("spec", "pieces"),
    [
        *(pytest.param(name, {"beta": 0}, marks=[SLOW] * (name not in QUICK)) for name in CATALOGUE),
        *(("rloo", {"kl": kl}) for kl in ("k1-reward", "k2-loss", "k3-sequence-loss", "full-loss")),
        ("grpo", {"kl": "k3-loss", "entropy_bonus": 0.2}),
        ("gae(noise=0.3, lam=0.5)", {"kl": "k1-reward"}),
        ("dapo-dynamic", {"beta": 0, "groups_per_batch": 3}),
        ("reinforce++", {"beta": 0, "groups_per_batch": 3}),
        (uses_the_group, {"beta": 0}),
        (uses_tokens, {"beta": 0}),
    ],
)
def test_an_estimators_update_has_the_engines_mean_and_variance(spec, pieces):
    still = Still(spec, make_task("eos", **SMALL | {"length": 2 if spec is uses_tokens else 3}), **pieces)
    gradients, estimator = still.gradients(), still.method.estimator
    if estimator.sees_groups:
        # A batch of 32 whole groups has no exact route. The engine draws its own.
        drawn = moments(
            still.task, estimator.in_drawn_batch(), group_size=SIZE, at=still.policy, samples=8000
        )
        assert_mean(gradients, drawn.mean, slack=1.3)
        np.testing.assert_allclose(gradients.var(0).sum((1, 2)), drawn.variance, rtol=0.12)
        return
    exact = moments(still.task, estimator, group_size=SIZE, at=still.policy, route="exact")
    assert_mean(gradients, exact.mean)
    assert_variance(gradients, exact.mean, exact.variance)


@pytest.mark.parametrize("spec", ["rloo", "dapo-dynamic", "gae", "reward-to-go"])
@pytest.mark.parametrize("task", ["guess", "tool"])
def test_an_update_on_episodes_has_the_engines_mean(spec, task):
    still = Still(spec, make_task(task, length=2), beta=0)
    assert_mean(still.gradients(), still.method.expected(still.at))


OTHERS = [
    *(name for name in METHODS if name != "exact"),
    "dpo(online=true)",
    "distill-on-policy(to_go=true)",
    "rejection-sampling(online=true)",
    "rejection-sampling(beta=0)",
]


@pytest.mark.parametrize("spec", OTHERS)
@pytest.mark.parametrize(
    "task",
    [
        "eos",
        *(pytest.param(name, marks=SLOW) for name in ("steps-dense", "loglinear-shared", "guess", "tool")),
    ],
)
def test_a_methods_update_has_its_expected_mean_and_variance(spec, task):
    still = Still(spec, make_task(task, **{"length": 2} if task in ("guess", "tool") else SMALL))
    if critic := getattr(still.method, "critic", None):
        critic.values += np.random.default_rng(2).random(critic.values.shape[1:]) / 2
    gradients, mean = still.gradients(), still.method.expected(still.at)
    assert_mean(gradients, mean)
    if (variance := still.method.variance(0, still.at)) is not None:
        assert_variance(gradients, mean, variance)


@pytest.mark.parametrize("spec", ["ppo", "grpo(kl=k3-ratio-loss)", "gspo(beta=0)", "ipo(online=true)"])
def test_a_later_epoch_has_the_off_policy_mean(spec):
    still = Still(spec, make_task("eos", **SMALL))
    still.method = recipe(spec).build(Context(still.task, range(SEEDS), SIZE, epochs=2), {}, {})
    collected, moved = still.fresh(), CompiledCohort(still.task, SEEDS)
    moved.params[:] = still.cohort.params + np.random.default_rng(3).normal(0, 0.3, still.policy.params.shape)
    still.cohort, current = moved, still.task.reference.with_params(moved.params[0])
    assert_mean(still.gradients(collected), still.method.expected(replace(still.at, current=current)))


@pytest.mark.parametrize("spec", ["running-mean", "actor-critic(lam=0.6)"])
def test_a_critic_learns_what_it_is_expected_to(spec):
    sampled, expected = (Still(spec, make_task("steps-dense", **SMALL)) for _ in range(2))
    start = np.random.default_rng(2).random(sampled.method.critic.values.shape[1:])
    for still in (sampled, expected):
        still.method.critic.values += start
    sampled.method.learn(sampled.collect())
    expected.method.learn_expected(expected.at)
    assert_mean(sampled.method.critic.values - start, expected.method.critic.values[0] - start)


def test_sampled_variance_is_unbiased_and_knows_its_error():
    still = Still("rloo", make_task("eos", **SMALL))
    variance, stderr = sampled_variance(still.method, still.cohort, 0)
    exact = still.method.variance(0, still.at)
    assert (np.abs(variance.mean(0) - exact) < 4 * variance.std(0) / np.sqrt(SEEDS)).all()
    # It is widened for few and skewed draws, so that 1.96 of it cover the truth.
    np.testing.assert_allclose(np.sqrt((stderr**2).mean(0)), 1.3 * variance.std(0), rtol=0.2)
    assert (np.abs(variance - exact) < 1.96 * stderr).mean() > 0.9


@pytest.mark.slow
def test_the_error_of_a_variance_under_heavy_weights_covers_the_truth():
    still = Still("rloo(ratio=sequence, beta=0)", make_task("eos", **SMALL))
    old = still.policy.with_params(
        still.policy.params + np.random.default_rng(4).normal(0, 1.5, still.policy.params.shape)
    )
    at = replace(still.at, old=old, sampler=old)
    variance, stderr = np.swapaxes([still.method.weighted_variance(0, at, seed) for seed in range(30)], 0, 1)
    assert (np.abs(variance - still.method.variance(0, at)) < 1.96 * stderr).mean() >= 0.9


@pytest.mark.parametrize(
    ("spec", "lag", "sampler"),
    [
        ("rloo(beta=0)", 1, Sampler()),
        ("rloo(ratio=sequence)", 1, Sampler(0.7)),
        ("grpo(kl=k3-ratio-loss)", 1, Sampler(noise=0.5, seed=4)),
        ("grpo(beta=0, correction=truncated)", 0, Sampler(1.4, noise=0.5)),
        ("grpo(beta=0, correction=masked)", 1, Sampler(top_k=2)),
        ("gspo(beta=0)", 1, Sampler(noise=0.1)),
        ("dapo-dynamic(beta=0)", 1, Sampler(1.5)),
        ("value-baseline(entropy_bonus=0.2, ratio=token)", 1, Sampler(0.7)),
        ("ppo", 1, Sampler(0.8)),
        ("dpo(online=true)", 1, Sampler(0.6)),
        ("rejection-sampling(online=true)", 1, Sampler(0.6)),
    ],
)
def test_an_update_off_policy_has_the_engines_mean_and_variance(spec, lag, sampler):
    still = Still(spec, make_task("eos", **SMALL))
    behaviour, task = Behaviour(lag, sampler, still.method.corrects), still.task
    behaviour.follow(still.cohort)
    still.cohort.params += np.random.default_rng(3).normal(0, 0.3, still.policy.params.shape)
    behaviour.follow(still.cohort)
    current = task.reference.with_params(still.cohort.params[0])
    lagged = still.policy if lag else current
    at = Policies(current, current if "correction" in spec else lagged, sampler(lagged), task.reference)
    gradients, mean = still.gradients(), still.method.expected(at)
    assert_mean(gradients, mean)
    if spec != "ppo" and hasattr(still.method, "estimator"):
        exact = moments(task, still.method.estimator, group_size=SIZE, at=at, route="exact")
        np.testing.assert_allclose(mean, exact.mean, atol=1e-12)
        assert_variance(gradients, mean, exact.variance)
        np.testing.assert_allclose(still.method.variance(0, still.cohort.views()[0]), exact.variance)
