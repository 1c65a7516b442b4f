"""The passes for shared positions, against a list of every response."""

from dataclasses import replace

import numpy as np
import pytest

import rl4llm
from rl4llm.core.policy import Policies
from rl4llm.core.rollouts import listing
from rl4llm.exact.response import shared

ESTIMATORS = [
    "reinforce", "parameter-optimal-baseline", "rloo", "grpo", "dapo", "reward-to-go", "exact-advantage",
    "gae(lam=0.7,noise=0.2)", "rloo(kl=k1-reward)", "gae(lam=0.5,kl=k1-reward)", "rloo(kl=k3-loss)",
    "grpo(kl=k3-ratio-loss)", "rloo(kl=k3-sequence-loss)", "rloo(kl=full-loss)",
    "rloo(kl=k1-reward,entropy_bonus=0.3,aggregation=response-mean)", "rloo(ratio=sequence)",
    "gae(lam=0.8,ratio=token)", "rloo(ratio=sequence,kl=k1-reward)",
]  # fmt: skip


def machine(kind):
    """Three states that responses come back to, paying at the end, along the way, or by chance."""

    def step(prompt, position, state, token):
        after = (state + token + prompt) % 3
        if kind == "chance":
            return [(0.7, after, 0.3 * (token == state)), (0.3, (after + 1) % 3, -0.2 * state, state == 2)]
        last = token == 2 or position == 3
        return after, 0.4 * state - 0.3 * token if kind == "along" else float(last and after == 1)

    return rl4llm.finite_state_task(step, vocab=3, length=4, prompts=2, eos=2, share_positions=True)


def moved(task, seed, size=1.0):
    shape = task.reference.params.shape
    return task.reference.with_params(size * np.random.default_rng(seed).normal(size=shape))


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize(
    "kind", ["end", *(pytest.param(each, marks=pytest.mark.slow) for each in ("along", "chance"))]
)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_passes_agree_with_listing(estimator, kind, stale):
    task = machine(kind)
    current = moved(task, 0)
    old = current.with_params(current.params + moved(task, 1, 0.2).params) if stale else current
    at = Policies(current, old, old, task.reference)
    found = rl4llm.moments(task, estimator, group_size=2, at=at, route="exact")
    listed = rl4llm.moments(task, estimator, group_size=2, at=at, route="all-groups")
    if kind == "end" or not estimator.startswith(("grpo", "dapo")):
        assert found.route in ("moments", "binomial", "multinomial", "convolution")
    np.testing.assert_allclose(found.mean, listed.mean, atol=1e-11)
    np.testing.assert_allclose(found.variance, listed.variance, rtol=1e-9)


@pytest.mark.parametrize("kind", ["end", "along", "chance"])
def test_the_optimal_baseline_weighs_by_the_score_in_the_parameters(kind):
    task = machine(kind)
    policy, every = moved(task, 0), listing(task, outcomes=True)
    squares = np.zeros(every.rewards.shape)
    for x, y in np.ndindex(squares.shape):
        one = every[x, y : y + 1]
        squares[x, y] = (policy.pullback(policy.score(one.scatter(np.ones(one.mask.shape)))) ** 2).sum()
    weights = every.probs(policy) * squares
    best = (weights * every.rewards).sum(1) / weights.sum(1)
    variance = {
        name: rl4llm.moments(task, name, at=policy).variance
        for name in ("parameter-optimal-baseline", "optimal-baseline")
    }
    for x, constant in enumerate(best):
        wanted = rl4llm.moments(task.shifted(-constant), "reinforce", at=policy).variance[x]
        assert variance["parameter-optimal-baseline"][x] == pytest.approx(wanted, rel=1e-10)
    assert (variance["parameter-optimal-baseline"] < variance["optimal-baseline"]).all()


def test_a_nearly_certain_policy_keeps_its_digits():
    task = machine("end")
    at = moved(task, 0, 25.0)
    found, listed = (rl4llm.moments(task, "reinforce", at=at, route=route) for route in ("exact", "listed"))
    np.testing.assert_allclose(found.variance, listed.variance, rtol=1e-8)


@pytest.mark.parametrize(("length", "cosine"), [(16, 0.7970), (256, 0.8469), (4096, 0.9351)])
def test_grpo_keeps_its_direction_on_long_responses(length, cosine):
    row = rl4llm.compare("grpo", rl4llm.make_task("chain-eos", length=length, share_positions=True)).row(
        "grpo"
    )
    assert row.exact
    assert row.cosine == pytest.approx(cosine, abs=5e-5)


def test_long_responses_agree_with_sampling():
    task = rl4llm.make_task("steps-dense", length=64, targets=[1], share_positions=True)
    for row in rl4llm.compare(["rloo", "gae(noise=0.1)"], task, samples=4000).rows:
        assert row.exact
        assert abs(row.sampled["variance"] - row.variance) < 4 * row.sampled["stderr"]["variance"]


def test_too_many_states_are_sampled(monkeypatch):
    monkeypatch.setattr(shared, "MAX_OPERATIONS", 1000)
    task = rl4llm.make_task("chain", length=16, share_positions=True)
    row = rl4llm.compare("rloo", replace(task, name="wide")).row("rloo")
    assert not row.exact
    assert "too many states" in row.why_sampled
