"""Sampled figures agree with exact ones within their standard errors, and those errors are honest."""

import numpy as np
import pytest

import rl4llm
from rl4llm.exact.figures import HEADLINE

SMALL = rl4llm.eos_testbed(vocab=3, length=3, targets=[0, 1])


def z_scores(row):
    sampled = row.sampled
    return [
        (sampled[key] - getattr(row, key)) / sampled["stderr"][key]
        for key in ("scale", "variance", "useful_snr")
    ]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (SMALL, {}),
        (SMALL, {"staleness": 6, "kl": "k3-loss", "beta": 0.1, "entropy_bonus": 0.1}),
        (SMALL, {"groups_per_batch": 2}),
        (SMALL, {"groups_per_batch": np.inf}),
        (SMALL, {"top_k": 2, "temperature": 1.3}),
        ("calibration-binary", {}),
        ("loglinear-shared", {}),
    ],
)
def test_draws_agree_with_the_whole_catalogue(task, options):
    found = rl4llm.compare("all", task, group_size=4, samples=2000, **options)
    scores = np.array(
        [z_scores(row) for row in found.rows if row.prompt == "all" and row.exact and row.variance]
    )
    assert len(scores) >= 21
    assert np.abs(scores).max() < 4.5


def test_standard_errors_match_the_scatter_over_seeds():
    rows = [rl4llm.compare("grpo", SMALL, samples=640, seed=seed).row("grpo") for seed in range(60)]
    scores = np.array([z_scores(row) for row in rows])
    assert scores.std(0) == pytest.approx(1, abs=0.3)
    assert scores.mean(0) == pytest.approx(0, abs=0.45)


def test_without_a_route_it_samples_and_says_so():
    row = rl4llm.compare("grpo", "reward-model", samples=512).rows[1].to_dict()
    assert (row["exact"], row["route"], row["samples"]) == (False, "sampled", 512)
    assert "too many" in row["why_sampled"]
    assert all(row["stderr"][key] > 0 for key in HEADLINE)


def test_the_share_clipped_agrees_with_a_count():
    policies = rl4llm.stale_policies(SMALL, updates=8)
    for name in ("grpo", "gspo", "reinforce++", "gae(ratio=dual-clip(dual=1.3))"):
        exact, counted = (
            rl4llm.moments(SMALL, name, group_size=3, at=policies, route=route).clipped
            for route in ("exact", "all-groups")
        )
        assert exact.min() > 0.01
        assert exact == pytest.approx(counted, rel=1e-10)
