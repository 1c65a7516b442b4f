"""Where a figure is undefined or beyond float64, it is None with a reason."""

import gc
import json

import numpy as np
import pytest

import rl4llm
from rl4llm.estimators.kl import KINDS
from rl4llm.exact.figures import HEADLINE
from rl4llm.exact.response.base import TaskPolicies


def explained(found):
    for row in found.rows:
        values = [getattr(row, key) for key in HEADLINE]
        assert all(value is None or np.isfinite(value) for value in values), row
        assert None not in values or row.reason, row
    print(found)
    return json.loads(found.to_json())["rows"]


def test_prompts_that_are_never_or_always_solved():
    task = rl4llm.custom_task(lambda x, y: [0, 1, y[0] == 0][x], vocab=3, length=3, eos=2, prompts=3)
    for row in explained(rl4llm.compare("all", task)):
        if row["prompt"] in (0, 1):
            assert row["scale"] is row["cosine"] is None
            assert "true gradient is zero" in row["reason"]
        else:
            assert row["scale"] > 0


@pytest.mark.parametrize("kl", KINDS)
def test_every_kl_term_at_a_tiny_beta(kl):
    explained(rl4llm.compare(["reinforce", "rloo", "grpo"], at="optimal:1e-4", kl=kl, beta=1e-4, samples=64))


def test_k3s_variance_overflows_while_its_mean_does_not():
    task = rl4llm.default_testbed()
    options = {"kl": "k3-loss", "beta": 1e-4}
    (row, *_) = explained(rl4llm.compare("rloo", task, at="optimal:1e-4", **options))
    assert row["variance"] is None
    assert "too large for float64" in row["reason"]
    mean = rl4llm.moments(
        task, rl4llm.estimator("rloo", **options), at=rl4llm.optimal_policy(task, 1e-4)
    ).mean
    assert 1e-6 < np.abs(mean).max() < 1e-3


def test_sequence_weights_at_thousands_of_tokens():
    task = rl4llm.make_task("chain", length=4096, targets=[1])
    (row, _) = explained(rl4llm.compare("reinforce", task, temperature=2.0, ratio="sequence"))
    assert row["variance"] is None
    assert "too large for float64" in row["reason"]
    assert (row["scale"], row["cosine"]) == pytest.approx((1, 1), abs=1e-6)


def test_sampling_does_not_pretend_to_see_huge_rare_weights():
    task = rl4llm.make_task("chain", length=256, targets=[1])
    found = rl4llm.compare("rloo", task, temperature=2.0, ratio="truncated(level=sequence)", samples=64)
    (row, _) = explained(found)
    assert row["scale"] is None
    assert "uneven" in row["reason"]


def test_at_the_optimum_rounding_is_not_reported_as_a_direction():
    for row in explained(rl4llm.compare(["reinforce", "rloo"], at="optimal:0.5", kl="k1-reward", beta=0.5)):
        assert row["scale"] is row["cosine"] is None


@pytest.mark.parametrize("beta", [0.05, 0.01])
def test_a_nearly_certain_policy_keeps_its_digits(beta):
    for row in explained(rl4llm.compare(["reinforce", "rloo"], at=f"optimal:{beta}")):
        assert (row["scale"], row["cosine"]) == pytest.approx((1, 1), abs=1e-9)


@pytest.mark.parametrize("name", ["value-baseline", "rloo", "grpo", "gae"])
def test_a_huge_offset_costs_no_accuracy(name):
    plain, shifted = (
        rl4llm.compare(name, rl4llm.make_task("eos", reward_offset=x)).rows[0] for x in (0, 1e6)
    )
    assert (shifted.pass_rate, shifted.scale, shifted.variance) == pytest.approx(
        (plain.pass_rate, plain.scale, plain.variance), rel=1e-7
    )


def test_a_group_of_one_centres_to_nothing():
    (row, *_) = explained(rl4llm.compare("group-mean", group_size=1))
    assert (row["scale"], row["variance"], row["cosine"]) == (0, 0, None)


def test_a_comparison_leaves_no_arrays_for_the_garbage_collector():
    gc.collect()
    before = sum(type(each) is TaskPolicies for each in gc.get_objects())
    gc.disable()
    try:
        rl4llm.compare(["rloo", "grpo", "dapo", "gspo"], "eos", staleness=1)
        assert sum(type(each) is TaskPolicies for each in gc.get_objects()) == before
    finally:
        gc.enable()
