"""Training with a lag or another sampler, and on a budget of rollouts."""

import numpy as np
import pytest

import rl4llm
from rl4llm import metrics
from rl4llm.core.adam import Adam
from rl4llm.core.policy import Policy
from rl4llm.core.rollouts import listing
from rl4llm.core.sampler import Sampler
from rl4llm.errors import TooLargeError, UsageError
from rl4llm.methods import train

SMALL = rl4llm.make_task("eos", vocab=3, length=3, targets=[0, 1])
BARE = {"records": 1, "variance": False}
EXPECTED = {"steps": 12, "beta": 0, "expected": True, **BARE}


def test_the_sampler_is_its_formula():
    policy = Policy(np.random.default_rng(0).normal(size=(3, 400, 4)))
    errors = 0.5 * Sampler(0.5, noise=0.3, seed=1)(policy).logprobs - policy.logprobs
    assert np.std(errors[..., 0] - errors[..., 1]) == pytest.approx(0.3 * np.sqrt(2), rel=0.06)
    assert ((Sampler(top_k=2, noise=0.3)(policy).probs > 0).sum(-1) == 2).all()
    one, again, other = (Sampler(noise=0.3, seed=seed)(policy).probs for seed in (1, 1, 2))
    assert ((one == again).all(), (one == other).any()) == (True, False)
    assert Sampler()(policy) is policy


@pytest.mark.parametrize("lag", [0, 1, 5, 50])
def test_expected_training_is_a_plain_loop_over_every_response(lag):
    every, history, adam = listing(SMALL), [SMALL.reference], Adam()
    for step in range(12):
        writer = history[max(step - lag, 0)].tempered(0.8)
        weights = np.exp(rl4llm.response_logprobs(SMALL, writer)) * every.rewards
        gradient = rl4llm.grad_log_likelihood(SMALL, history[-1], every.prompts, every, weights) / 2
        history.append(Policy(adam.step(history[-1].params, gradient, 0.05 * (1 - step / 12))))
    run = train("reinforce", SMALL, lag=lag, temperature=0.8, **EXPECTED)[0]
    np.testing.assert_allclose(run.policy().params, history[-1].params, atol=1e-7)


@pytest.mark.parametrize(
    "pieces",
    [{"ratio": "sequence"}, {"correction": "sequence"}, {"ratio": "sequence", "correction": "sequence"}],
)
def test_a_whole_importance_weight_undoes_the_lag_and_the_sampler(pieces):
    off = {"lag": 4, "temperature": 1.3, "sampler_noise": 0.4}
    fresh, weighed, unweighed = (
        train("reinforce", SMALL, **EXPECTED, **options)[0].final("reward")
        for options in ({}, off | pieces, off)
    )
    assert weighed == pytest.approx(fresh, abs=1e-7)
    assert abs(unweighed - fresh) > 1e-3


@pytest.mark.parametrize("method", ["grpo(correction=truncated)", "ppo", "dapo-dynamic(beta=0)"])
def test_a_seed_is_the_same_alone_or_in_company(method):
    options = {"budget": 900, "lag": 3, "top_k": 2, "sampler_noise": 0.2, **BARE}
    alone, company = (train(method, SMALL, seeds=seeds, **options)[0] for seeds in ([7], [9, 2, 7]))
    np.testing.assert_array_equal(alone.policy().params, company.policy(7).params)
    assert alone.final("rollouts") == company.curve("rollouts")[2, -1]


def test_a_method_that_never_samples_its_policy_is_untouched_and_said_to_be():
    plain, lagged = (train("dpo", SMALL, steps=5, seeds=1, lag=lag, **BARE) for lag in (0, 3))
    np.testing.assert_array_equal(plain[0].params, lagged[0].params)
    assert "changes nothing for dpo" in str(lagged)


def test_a_budget_at_a_fixed_cost_is_so_many_steps():
    task = rl4llm.make_task(held_out=[1])
    by_steps, by_budget = (
        train("rloo", task, seeds=2, **how, **BARE) for how in ({"steps": 9}, {"budget": 230})
    )
    np.testing.assert_array_equal(by_steps[0].params, by_budget[0].params)
    assert (by_budget.steps, by_budget[0].curves["rollouts"][0, -1].tolist()) == (9, [72, 0, 72, 72])


@pytest.mark.parametrize("expected", [False, True])
def test_dynamic_sampling_pays_for_every_draw(expected):
    options = {"beta": 0, "group_size": 3, "expected": expected, "seeds": 400, **BARE}
    step = train(["dapo", "dapo-dynamic"], SMALL, steps=1, **options)
    drawn = step["dapo-dynamic"].curves["rollouts"][:, -1]
    exact = 3 / (1 - metrics.no_signal_rate(SMALL, None, 3))
    assert (np.abs(drawn.mean(0) - exact) <= 4 * drawn.std(0) / 20 + 1e-9).all()
    assert "at unequal cost" in str(step)

    fair = train(["dapo", "dapo-dynamic"], SMALL, budget=600, **options | {"seeds": 5, "records": 4})
    spent = fair["dapo-dynamic"].curve("rollouts")
    assert (fair["dapo"].final("rollouts"), 450 < spent[:, -1].min() <= spent.max() <= 600) == (600, True)
    assert (len(fair["dapo-dynamic"].steps), fair["dapo-dynamic"].steps[-1] < 80) == (5, True)
    assert "unequal" not in str(fair)


def test_a_data_set_is_paid_for_once():
    assert train("dpo(pairs=200)", SMALL, steps=5, seeds=1, **BARE)[0].final("rollouts") == 800


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": 15}, UsageError, "buys no step"),
        ({"budget": 10**12}, TooLargeError, "limit"),
        ({"lag": -1}, UsageError, "--lag"),
        ({"top_k": 4}, UsageError, "--top-k"),
        ({"sampler_noise": -1}, UsageError, "--sampler-noise"),
        ({"task": "eos", "lag": 900}, TooLargeError, "--lag"),
        ({"groupsize": 4}, UsageError, "did you mean group_size"),
        ({"vocab": 4}, UsageError, "fixes its own vocab"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        train("rloo", **{"task": SMALL} | options)
