"""`--expect`: what is no difference, and the words for each piece that is one."""

import pytest

from rl4llm.errors import UsageError
from tests.audit.conftest import sampled
from tests.audit.zoo import recent, reported
from tests.audit.zoo.load import RIGHT, TEXTBOOK

GRPO, KL = TEXTBOOK["grpo"], "kl=k3-loss, beta=0.04"


@pytest.fixture
def expecting(checks):
    return lambda function, spelling, **settings: checks(
        function, "expect.estimator", expect=spelling, settings=settings
    )["expect.estimator"]


def tripled(logprobs, mask, rewards, group_size, factor=3):
    groups = rewards.view(-1, group_size)
    advantages = (groups - groups.mean(1, keepdim=True)).flatten()
    return -factor * (advantages * (logprobs * mask).sum(1)).mean()


def only_advantages(rewards, group_size):
    groups = rewards.view(-1, group_size)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-8)).flatten()


@pytest.mark.parametrize(
    ("function", "spelling"),
    sampled(
        [
            (GRPO, f"grpo({KL})"),
            (GRPO, "GRPO(kl=k3_loss)"),
            (TEXTBOOK["dr_grpo"], "dr-grpo"),
            (TEXTBOOK["ppo"], "dapo(ratio=clip, entropy_bonus=0.01)"),
            (TEXTBOOK["rloo"], "rloo(kl=k1-reward, beta=0.05)"),
            (tripled, "group-mean"),
            (only_advantages, f"dapo({KL})"),
            (RIGHT["scatter_sums"], "grpo"),
            (RIGHT["scatter_sums"], "grpo(ddof=0, eps=0) with the divisor √(σ² + 1e-06)"),
            (RIGHT["gae_over_kept_tokens"], "gae(lam=0.9)"),
            (RIGHT["reinforce_plus_plus"], "reinforce++(kl=k1-reward)"),
            (RIGHT["offline_dpo"], "dpo"),
            (reported.k3_without_the_ratio_fixed, "grpo(kl=k3-ratio-loss, beta=1)"),
            *recent.SPELLINGS.items(),
        ],
        4,
    ),
)
@pytest.mark.slow
def test_what_was_meant_passes(expecting, function, spelling):
    check = expecting(function, spelling)
    assert check.status == "pass", check.summary


@pytest.mark.parametrize(
    ("function", "spelling", "clause"),
    sampled(
        [
            (
                reported.k3_without_the_ratio,
                "grpo(kl=k3-ratio-loss, beta=1)",
                "its KL term is k3-loss at beta=1, not k3-ratio-loss at beta=1: "
                "at log π = −1 and log π_ref = −2 a token's weight is -0.632, not -1",
            ),
            (GRPO, "grpo", "its KL term is k3-loss at beta=0.04, not none"),
            (GRPO, f"grpo({KL}, aggregation=batch-mean)", "its aggregation is response-mean, not batch-mean"),
            (GRPO, f"grpo({KL}, ratio=clip(high=0.201))", "its ratio rule is clip, not clip(high=0.201)"),
            (GRPO, f"grpo({KL}, eps=1e-6)", "its advantage is that of grpo, not that of grpo(eps=1e-06)"),
            (GRPO, f"grpo({KL}, correction=truncated)", "its correction is none, not truncated"),
            (GRPO, f"grpo({KL}, entropy_bonus=0.01)", "its entropy bonus is 0, not 0.01"),
            (
                TEXTBOOK["dapo"],
                "dapo(kl=k3-loss, beta=0.001)",
                "its KL term is none, not k3-loss at beta=0.001",
            ),
            (TEXTBOOK["dapo"], "dapo-dynamic", "its dynamic sampling is off, not on"),
            (TEXTBOOK["cispo"], "cispo(ratio=cispo(cap=10))", "its ratio rule is cispo, not cispo(cap=10)"),
            (tripled, "rloo", "its advantage is that of group-mean, not that of rloo"),
            (
                tripled,
                "group-mean(ratio=clip)",
                "it is given no old policy and no sampler, so it has no ratio",
            ),
            (only_advantages, "rloo", "its advantage is that of grpo(eps=1e-08), not that of rloo"),
            (RIGHT["offline_dpo"], "dpo(beta=0.3)", "its β is 0.1, not 0.3"),
            (recent.prime_rl, "prime-rl(tau=0.002)", "its ratio rule is prime-rl, not prime-rl(tau=0.002)"),
        ],
        3,
    ),
)
def test_the_piece_that_differs_is_named(expecting, function, spelling, clause):
    check = expecting(function, spelling)
    assert (check.status, check.summary) == ("fail", f"it is not {spelling}: {clause}")


def test_the_opposite_gradient_is_no_mere_scale(expecting):
    assert expecting(tripled, "group-mean", factor=-1).summary.endswith("points the opposite way")


@pytest.mark.parametrize(
    ("name", "spelling", "part"),
    [
        ("median_baseline", "group-mean", "its advantage or aggregation"),
        ("quadratic_trust_region", "dapo", "how it weights stale samples"),
    ],
)
def test_a_loss_with_no_match_is_told_where_it_differs(expecting, name, spelling, part):
    check = expecting(RIGHT[name], spelling)
    assert check.status == "fail"
    assert f"it differs in {part}" in check.summary


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("grop", "did you mean grpo"),
        ("grpo(klx=1)", "did you mean kl"),
        ("mine.py:loss", "cannot read mine.py"),
    ],
)
def test_a_bad_spelling_is_refused(expecting, spelling, message):
    with pytest.raises(UsageError, match=message):
        expecting(GRPO, spelling)
