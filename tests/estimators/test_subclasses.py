"""A subclass that overrides a piece's mathematics is not mistaken for its parent.

Each one here computes something that the oracle knows by another name, under a parent whose declared
structure would be wrong for it.
"""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import rl4llm
from rl4llm.estimators.advantages.group import Centred, LengthWeighted, Reward, Standardised
from rl4llm.estimators.advantages.stepwise import Gae
from rl4llm.estimators.aggregations import BatchMean, ResponseMean, TokenSum
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.kl import InReward, OnTokens
from rl4llm.estimators.ratios.importance import Importance
from rl4llm.estimators.ratios.trust_regions import Clip, DppoTv, Regression
from rl4llm.estimators.whitening import Whiten
from tests import oracle

SIZE, RLOO = 3, Centred(leave_one_out=True)


class Capped(Importance):
    def factor(self, tokens, sign):
        return np.minimum(tokens.ratio(), 1.3)


class WholeResponse(Importance):
    def factor(self, tokens, sign):
        return tokens.ratio("sequence")


class ByRatio(DppoTv):
    """Only a helper is overridden."""

    def moved(self, tokens):
        return tokens.ratio() - 1


class PerToken(Regression):
    def penalty(self, tokens):
        return -self.tau * tokens.log_ratio


class ByLength(Standardised):
    def of_group(self, group):
        return LengthWeighted().of_group(group)


class Assigned(Standardised):
    of_group = LengthWeighted().of_group


class FromTheGroup(Gae):
    def __call__(self, batch):
        return RLOO(batch)


class SummedK3(OnTokens):
    def penalties(self, batch):
        return self.beta * np.expm1(-batch.log_ratio("current", "reference").sum(-1, keepdims=True))


class K3InReward(InReward):
    def __call__(self, gap):
        return -self.beta * (np.expm1(-gap) + gap)


class OverTheGroup(TokenSum):
    def own_share(self, lengths, longest):
        return np.broadcast_to(1 / lengths.mean(-2, keepdims=True), lengths.shape)


class PerResponse(BatchMean):
    own_share = ResponseMean.own_share

    def pooled_share(self, group_mean_length, pool):
        return np.ones(1)


class WithinTheGroup(Whiten):
    def __call__(self, advantages, pool):
        return advantages - advantages.mean(-2, keepdims=True)


@dataclass(frozen=True)
class WeighsAsGrpo(Estimator):
    def weigh(self, batch):
        return rl4llm.estimator("grpo").weigh(batch)


@dataclass(frozen=True)
class WithAPenalty(Estimator):
    def penalties(self, batch):
        return -0.3 * batch.log_ratio("current", "reference")


KL = {"beta": 0.3}
CASES = {
    "ratio": (Estimator(RLOO, ratio=Capped()), "rloo", {"ratio": "truncated(cap=1.3)"}),
    "ratio of a response": (Estimator(RLOO, ratio=WholeResponse()), "rloo", {"ratio": "sequence"}),
    "ratio's helper": (Estimator(RLOO, ratio=ByRatio(0.2, 0.2, np.inf)), "rloo", {"ratio": "clip"}),
    "ratio's penalty": (Estimator(RLOO, ratio=PerToken()), "rloo", {"ratio": "quadratic-penalty"}),
    "correction": (
        Estimator(RLOO, ratio=Clip(), correction=Capped()),
        "rloo",
        {"ratio": "clip", "correction": "truncated(cap=1.3)"},
    ),
    "assigned method": (Estimator(Assigned()), "opo", {}),
    "group advantage": (Estimator(ByLength()), "opo", {}),
    "stepwise advantage": (Estimator(FromTheGroup()), "rloo", {}),
    "KL in the loss": (
        Estimator(RLOO, kl=SummedK3("k2-loss", **KL)),
        "rloo",
        {"kl": "k3-sequence-loss", **KL},
    ),
    "KL in the reward": (
        Estimator(RLOO, kl=K3InReward("k1-reward", **KL)),
        "rloo",
        {"kl": "k3-reward", **KL},
    ),
    "aggregation": (Estimator(RLOO, OverTheGroup()), "rloo", {"aggregation": "prompt-mean"}),
    "pooled aggregation": (Estimator(RLOO, PerResponse()), "rloo", {"aggregation": "response-mean"}),
    "whitening": (Estimator(Reward(), whiten=WithinTheGroup()), "group-mean", {}),
    "estimator": (WeighsAsGrpo(RLOO), "grpo", {}),
    "estimator's helper": (WithAPenalty(RLOO), "rloo", {"kl": "k2-loss", **KL}),
}
TASK = oracle.random_task("eos", 4)


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_moments_against_brute_force(case, stale):
    mine, name, options = CASES[case]
    policies = oracle.random_policies(TASK, 4, stale, tempered=stale)
    found = rl4llm.moments(TASK, mine, group_size=SIZE, at=policies, route="exact")
    mean, variance = oracle.brute_force(TASK, name, SIZE, policies, **options)
    np.testing.assert_allclose(found.mean, mean, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(found.variance, variance, rtol=1e-9)


@pytest.mark.parametrize("case", CASES)
def test_compare_gives_its_twins_figures(case):
    mine, name, options = CASES[case]
    both = [replace(mine, name="mine"), rl4llm.estimator(name, **options)]
    found = rl4llm.compare(both, TASK, group_size=SIZE, staleness=5, temperature=1.3)
    ours, theirs = found.row("mine"), found.row(name)
    assert ours.exact
    assert ours.variance == pytest.approx(theirs.variance)
    if mine.beta == both[1].beta:
        assert (ours.scale, ours.cosine) == pytest.approx((theirs.scale, theirs.cosine))


@pytest.mark.parametrize("expected", [False, True])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_training_follows_its_twin(case, expected):
    mine, name, options = CASES[case]
    plan = {"steps": 6, "seeds": 1, "group_size": SIZE, "lag": 2, "temperature": 1.3, "expected": expected}
    # An undeclared normaliser may read other groups, and drawing those would move the seed's stream.
    plan["groups_per_batch"] = 1
    ours, theirs = (
        rl4llm.train(each, TASK, **plan, **({} if each.kl else {"kl": "none"})).to_pandas()["reward"]
        for each in (mine, rl4llm.estimator(name, **options))
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
