"""Sampled figures agree with exact ones within their standard errors, and those errors are honest."""

import numpy as np
import pytest

import rl4llm
from benchmarks.coverage import CASES, coverage
from rl4llm.exact.figures import HEADLINE, error_of_mean
from tests.exact.tiers import mostly_slow

SMALL = rl4llm.eos_testbed(vocab=3, length=3, targets=[0, 1])


def z_scores(row):
    sampled = row.sampled
    return [
        (sampled[key] - getattr(row, key)) / sampled["stderr"][key]
        for key in ("scale", "variance", "useful_snr")
    ]


CONDITIONS = {
    "plain": (SMALL, {}),
    "stale": (SMALL, {"staleness": 6, "kl": "k3-loss", "beta": 0.1, "entropy_bonus": 0.1}),
    "two groups": (SMALL, {"groups_per_batch": 2}),
    "one group": (SMALL, {"groups_per_batch": 1}),
    "tempered": (SMALL, {"top_k": 2, "temperature": 1.3}),
    "random rewards": ("calibration-binary", {}),
    "shared": ("loglinear-shared", {}),
}


@pytest.mark.parametrize("conditions", mostly_slow(CONDITIONS, "plain"))
def test_draws_agree_with_the_whole_catalogue(conditions):
    task, options = CONDITIONS[conditions]
    found = rl4llm.compare("all", task, group_size=4, samples=2000, **options)
    scores = np.array(
        [z_scores(row) for row in found.rows if row.prompt == "all" and row.exact and row.variance]
    )
    assert len(scores) >= 21
    assert np.abs(scores).max() < 4.5


@pytest.mark.parametrize("case", mostly_slow(CASES, "sequence ratio, staleness 16"))
def test_errors_cover_the_truth_under_heavy_weights(case):
    found = coverage(case, seeds=40)
    assert found["variance"].shown > 0.9
    assert min(found[name].covered for name in ("scale", "variance", "useful_snr")) >= 0.9
    assert found["variance"].error < 0.4


def test_rare_classes_are_drawn_for_a_function_of_the_rewards():
    def rloo(rewards):
        return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)

    task = rl4llm.custom_task(lambda x, y: y[0], reference=lambda *_: [1 - 1e-6, 1e-6], vocab=2, length=1)
    exact, row = (rl4llm.compare([each], task, group_size=32, samples=256).rows[0] for each in ("rloo", rloo))
    assert row.route == "sampled classes"
    assert abs(row.variance - exact.variance) < 3 * row.stderr["variance"] < 0.5 * exact.variance


def test_luck_that_no_tilt_can_reach_is_withheld_with_the_samples_that_it_needs():
    def respond(prompt, history):
        return [(0.999, (), 0.0, True), (0.001, (), 100.0 * history[0][0], True)]

    task = rl4llm.multi_turn_task(respond, vocab=2, turn_length=1, turns=1)
    few = rl4llm.compare("rloo", task, samples=256).rows[0].sampled
    assert few["variance"] is few["scale"] is None
    enough = int(few["reason"].rpartition("--samples ")[2])
    row = rl4llm.compare("rloo", task, samples=enough).rows[0]
    assert abs(row.sampled["variance"] - row.variance) < 3 * row.sampled["stderr"]["variance"]


@pytest.mark.parametrize("blocks", [8, 32])
def test_the_error_of_a_skewed_mean_covers_it(blocks):
    values = np.random.default_rng(0).exponential(size=(blocks, 4000))
    assert 0.9 < np.mean(np.abs(values.mean(0) - 1) <= 1.96 * error_of_mean(values)) < 0.96


@pytest.mark.slow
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
