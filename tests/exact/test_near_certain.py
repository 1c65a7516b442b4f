"""Near a certain policy, every entry of the catalogue is right or has no figure and a reason.

At β = 0.004 a wrong answer has a chance near 1e-109, and the true gradient is as small. The policy is still
unsure among its right answers, so the mean is what is left of terms that are 109 digits larger.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from mpmath import exp, mp, mpf, sqrt

import rl4llm
from rl4llm.core.policy import Policies
from rl4llm.core.rollouts import listing
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.exact.figures import HEADLINE
from tests.exact.tiers import mostly_slow

BETAS = (0.05, 0.02, 0.004)
exactly = np.vectorize(mpf, otypes=[object])


def respond(prompt, history):
    """Two turns of one token. Token 2 ends the episode at once, and some ways on are right."""
    if len(history) == 1:
        return (
            [(1.0, (), 0.0, True)] if history[0] == (2,) else [(0.75, (0,), 0, False), (0.25, (1,), 0, False)]
        )
    return [(1.0, (), float(history[2][0] == (history[0][0] + history[1][0]) % 3), True)]


@cache
def small_task(kind, size):
    if kind == "turns":
        return rl4llm.multi_turn_task(
            respond, vocab=3, turn_length=1, turns=2, reference=lambda *_: [0.5, 0.3, 0.2]
        )
    return rl4llm.eos_testbed(vocab=3, length=3 if size == 2 else 2, targets=[1])


@cache
def episodes(task, beta):
    """π*, its episodes, their chances and their tokens' scores, (episode, position, logit)."""
    policy, every = rl4llm.optimal_policy(task, beta), listing(task)
    weights = np.vectorize(exp, otypes=[object])(exactly(policy.logits[0]))
    probs = weights / weights.sum(-1, keepdims=True)
    chances, scores = [], np.zeros((*every.mask.shape[1:], *probs.shape), dtype=object)
    for index, (states, tokens) in enumerate(zip(every.states[0], every.responses[0], strict=True)):
        chance = mpf(1)
        for position in range(every.lengths[0, index]):
            state, token = states[position], tokens[position]
            scores[index, position, state] = np.eye(probs.shape[1], dtype=int)[token] - probs[state]
            chance *= probs[state, token]
            if task.language.chances is not None:
                chance *= task.language.chances.flat[every.moves[0, index, position]]
        chances.append(chance)
    return policy, np.array(chances), scores.reshape(*scores.shape[:2], -1)


def precise(name, task, beta, size):
    """The figures from every ordered group: `weigh` gives the weights, and the sums have 200 digits."""
    policy, chances, scores = episodes(task, beta)
    true = (chances * exactly(listing(task).rewards[0])) @ scores.sum(1)
    # A critic of 1 − 1e-109 is 1 in float64. With the right answer paid 0 it keeps its digits.
    task = task.shifted(-1) if "shift" in CATALOGUE[name].claims else task
    bound = BoundEstimator(rl4llm.estimator(name), task, Policies.fresh(policy, task.reference)).settled(size)
    members = np.indices([len(chances)] * size).reshape(size, -1).T
    groups, mass = listing(task)[0, members[:, None]], chances[members].prod(-1)
    estimator, outside = bound.estimator, None
    if estimator.spans_batch and estimator.groups_per_batch == np.inf:
        pools = estimator.pool(bound.batch(groups))
        outside = replace(pools.total(mass.astype(float)[:, None, None, None], (0,)), limit=True)
    weighed = estimator.weigh(bound.batch(groups, outside))
    weights, mass = weighed.tokens[:, 0], mass * weighed.shares.any((1, 2, 3))
    mass, averaged = mass / mass.sum(), np.zeros(scores.shape[:2], dtype=object)
    np.add.at(averaged, members, mass[:, None, None] * exactly(weights))
    mean = averaged.ravel() @ scores.reshape(averaged.size, -1)
    # A sum of squares cancels nothing, so float64 serves.
    estimates = np.einsum("gmt,gmtd->gd", weights, scores.astype(float)[members])
    variance = mass @ ((estimates - mean.astype(float)) ** 2).sum(-1)
    signal, square, along = mean @ mean, true @ true, mean @ true
    snr = signal / variance if variance else None
    return {
        # Each figure, and the size against which its error is stated.
        "scale": (along / square, sqrt(signal / square)),
        "cosine": (along / sqrt(square * signal) if signal else None, 1),
        "variance": (variance, variance),
        "snr": (snr, snr),
        "useful_snr": (snr and along * abs(along) / square / variance, snr),
    }


@pytest.mark.parametrize("kind", mostly_slow(["eos", "turns"], "turns"))
@pytest.mark.parametrize("name", CATALOGUE)
def test_every_entry_is_right_or_absent(name, kind):
    size = max(rl4llm.estimator(name).min_group, 2)
    if kind == "turns" and size > 3:
        kind = "eos"
    task = small_task(kind, size)
    for beta in BETAS:
        row = rl4llm.compare(name, task, group_size=size, at=f"optimal:{beta}").row(name, 0)
        with mp.workdps(200):
            truth = precise(name, task, beta, size)
        for key in HEADLINE:
            (value, size_of_error), found = truth[key], getattr(row, key)
            if found is None:
                assert row.reason
                assert beta < BETAS[0] or value is None, row.reason
            elif found == 0 and value:
                assert abs(value) < 1e-12
                assert "zero to within rounding" in row.reason
            else:
                assert row.exact
                assert abs(found - value) <= 1e-5 * size_of_error, (beta, key, float(value), found)


UNBIASED = [name for name, entry in CATALOGUE.items() if "unbiased" in entry.claims]


@pytest.mark.parametrize("task", mostly_slow(["default", "eos", "steps"], "default"))
@pytest.mark.parametrize("beta", [0.02, 0.004])
def test_an_unbiased_entry_keeps_a_scale_and_cosine_of_one(task, beta):
    for row in rl4llm.compare(UNBIASED, task, at=f"optimal:{beta}", samples=256).rows:
        if row.exact:
            assert (row.scale, row.cosine) == pytest.approx((1, 1), abs=1e-8), row
        else:
            assert row.reason if row.scale is None else abs(row.scale - 1) < 4 * row.stderr["scale"], row


@pytest.mark.parametrize(
    "name", ["gae(noise=0.1,lam=1)", "turn-gae(noise=0.1,lam=1)", "gae(noise=1e-9,lam=1)"]
)
@pytest.mark.parametrize("beta", [0.05, 0.03, 0.02, 0.004])
def test_a_noisy_critic_is_right_or_absent(name, beta):
    for row in rl4llm.compare(name, "eos", at=f"optimal:{beta}").rows:
        assert (row.scale is None and row.reason) or (row.scale, row.cosine) == pytest.approx(
            (1, 1), abs=1e-5
        )
