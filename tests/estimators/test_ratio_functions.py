"""A user's ratio rule: its catalogue twin's figures at any length, and clear errors."""

import numpy as np
import pytest

import rl4llm
from rl4llm.errors import UsageError
from tests.oracle import brute_force, random_policies, random_task


def clip(probs, old_probs, sign, high=0.2):
    ratio = probs / old_probs
    return ratio * np.where(sign > 0, ratio <= 1 + high, ratio >= 0.8)


def dppo(probs, old_probs, sign):
    return probs / old_probs * (sign * (probs - old_probs) <= 0.15)


def truncated(probs, sampler_probs):
    return np.minimum(probs / sampler_probs, 1.3)


def mismatch(old_probs, sampler_probs):
    return np.minimum(old_probs / sampler_probs, 1.3)


TWINS = [
    ({"ratio": clip}, {"ratio": "clip"}),
    ({"ratio": dppo}, {"ratio": "dppo-tv"}),
    ({"ratio": truncated}, {"ratio": "truncated(cap=1.3)"}),
    ({"ratio": clip, "correction": mismatch}, {"ratio": "clip", "correction": "truncated(cap=1.3)"}),
]


@pytest.mark.parametrize(("own", "twin"), TWINS)
@pytest.mark.parametrize(("name", "kind"), [("grpo", "eos"), ("gae", "dense"), ("dapo", "loglinear")])
def test_against_brute_force(name, kind, own, twin):
    task = random_task(kind, 2)
    policies = random_policies(task, 2, stale=True, tempered=True)
    found = rl4llm.moments(task, rl4llm.estimator(name, **own), group_size=3, at=policies, route="exact")
    mean, variance = brute_force(task, name, 3, policies, **twin)
    np.testing.assert_allclose(found.mean, mean, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(found.variance, variance, rtol=1e-9)


@pytest.mark.parametrize(("own", "twin"), TWINS)
def test_it_is_exact_on_long_responses(own, twin):
    task = rl4llm.make_task("chain-eos", length=200, targets=[1])
    mine, theirs = (
        rl4llm.compare("grpo", task, staleness=4, temperature=1.2, top_k=4, **pieces).rows[-1]
        for pieces in (own, twin)
    )
    assert mine.exact
    assert (mine.scale, mine.cosine, mine.variance) == pytest.approx(
        (theirs.scale, theirs.cosine, theirs.variance), rel=1e-9
    )


def test_a_rule_need_not_be_1_on_policy():
    row = rl4llm.compare("reinforce", ratio=lambda probs: 0 * probs + 3).rows[-1]
    assert (row.scale, row.cosine) == pytest.approx((3, 1))


def test_from_a_file_with_an_option_in_training(tmp_path):
    path = tmp_path / "rule.py"
    path.write_text("def capped(probs, old_probs, cap=2.0):\n    return (probs / old_probs).clip(max=cap)\n")
    mine, theirs = (
        rl4llm.train(rl4llm.estimator("grpo", ratio=rule), steps=12, lag=3, seeds=1).to_pandas()["reward"]
        for rule in (f"{path}:capped(cap=1.1)", "cispo(cap=1.1)")
    )
    np.testing.assert_allclose(mine, theirs, rtol=1e-9)


def with_an_if(probs, sign):
    return probs if sign > 0 else 1.0


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda prob, old_probs: prob / old_probs, "did you mean probs"),
        (lambda: 1.0, "takes no input"),
        (lambda probs: np.log(probs - 0.5), "NaN or infinity for probs="),
        (lambda probs: probs / probs.mean(), "mixes entries"),
        (lambda probs: np.random.default_rng().random(probs.shape), "is random"),
        (lambda probs: probs[:2], "one number for each entry"),
        (lambda probs: None, "one number for each entry"),
        (with_an_if, "choose with np.where"),
        (3, "a ratio rule is a name"),
        ("dpo-tv", "did you mean dppo-tv"),
        ("vespo(level=token)", "unknown option of vespo"),
    ],
)
def test_a_bad_rule_names_its_cause(rule, message):
    with pytest.raises(UsageError, match=message):
        rl4llm.compare("rloo", staleness=2, ratio=rule)
