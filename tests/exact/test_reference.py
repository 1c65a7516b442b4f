"""tests/data/reference.json holds figures from a separate implementation of the same definitions.

Its batch is one group.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import rl4llm
from rl4llm import metrics

REFERENCE = json.loads((Path(__file__).parents[1] / "data" / "reference.json").read_text())


def close(expected):
    return pytest.approx(expected, rel=1e-8, abs=0)


def named(row):
    return "-".join(str(value) for value in row.values() if not isinstance(value, float))


@cache
def compared(name, length, offset, estimator, size):
    task = rl4llm.make_task(name, length=length, reward_offset=offset)
    return rl4llm.compare(estimator, task, group_size=size, groups_per_batch=1).rows


@cache
def rested(estimator, kl, beta):
    return rl4llm.fixed_point(estimator, kl=kl, beta=beta, groups_per_batch=1)


@pytest.mark.parametrize("row", REFERENCE["pass_rates"], ids=named)
def test_pass_rates(row):
    """Also pins NumPy's random streams, from which the references are drawn."""
    assert metrics.expected_reward(rl4llm.make_task(row["task"]))[row["prompt"]] == close(row["pass_rate"])


@pytest.mark.parametrize("row", REFERENCE["moments"], ids=named)
def test_moments(row):
    rows = compared(
        row["task"], row.get("length"), row.get("reward_offset", 0), row["estimator"], row["group_size"]
    )
    (found,) = (each for each in rows if each.prompt == row["prompt"])
    assert found.exact
    for key in row.keys() & {"pass_rate", "scale", "cosine", "variance", "snr"}:
        assert getattr(found, key) == close(row[key]), key
    assert found.useful_snr == close(np.sign(row["cosine"]) * row["cosine"] ** 2 * row["snr"])


@pytest.mark.parametrize("row", REFERENCE["optimum"], ids=named)
def test_optimum(row):
    task, prompt = rl4llm.default_testbed(), row["prompt"]
    optimum = rl4llm.optimal_logprobs(task, row["beta"])
    assert optimum.z[prompt] == close(np.exp(row["log_z"]))
    for policy in (optimum.logprobs, rl4llm.optimal_policy(task, row["beta"])):
        assert metrics.expected_reward(task, policy)[prompt] == close(row["reward"])
        assert metrics.kl_to_ref(task, policy)[prompt] == close(row["kl_to_ref"])


@pytest.mark.parametrize("row", REFERENCE["best_of_n"], ids=named)
def test_best_of_n(row):
    task = rl4llm.default_testbed()
    logprobs = rl4llm.best_of_n_logprobs(task, row["n"])
    assert metrics.expected_reward(task, logprobs)[row["prompt"]] == close(row["reward"])
    assert metrics.kl_to_ref(task, logprobs)[row["prompt"]] == close(row["kl_to_ref"])


@pytest.mark.parametrize("row", REFERENCE["fixed_points"], ids=named)
def test_fixed_points(row):
    found = rested(row["estimator"], row["kl"], row["beta"]).row(row["estimator"], row["prompt"])
    assert found.converged
    for key in ("reward", "kl_to_ref", "kl_to_optimal"):
        assert getattr(found, key) == pytest.approx(row[key], abs=1e-7), key
