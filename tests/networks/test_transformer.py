"""`--network transformer`: its gradients against finite differences, and its use by each command."""

import json
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")

import rl4llm
from rl4llm import metrics
from rl4llm.core.rollouts import listing
from rl4llm.files.runs import load_training
from rl4llm.networks import transformer_torch
from rl4llm.tasks import network
from rl4llm.tasks.catalogue import TASKS

SMALL = {"vocab": 3, "length": 3, "targets": [0, 1]}
FLAGS = ("--task", "eos", "--vocab", 3, "--length", 3, "--targets", "0,1", "--network", "transformer")


@pytest.fixture(scope="module")
def task():
    return rl4llm.make_task("eos", **SMALL, network="transformer")


@pytest.fixture
def short_fit(monkeypatch):
    monkeypatch.setattr(transformer_torch, "FIT_STEPS", 3)
    monkeypatch.setattr(network, "_fits", {})


def test_the_fit_is_close_reported_and_repeatable(task, monkeypatch):
    table = rl4llm.make_task("eos", **SMALL)
    kl = metrics.kl(table, table.reference, task.ref_logits).mean()
    assert task.reference.about.fit_kl == pytest.approx(kl)
    assert 0 < kl < 0.01
    monkeypatch.setattr(network, "_fits", {})
    again, other = (
        rl4llm.make_task("eos", **SMALL, network="transformer", network_seed=seed) for seed in (0, 1)
    )
    assert np.array_equal(again.reference.params, task.reference.params)
    assert not np.allclose(other.reference.params, task.reference.params)


def test_gradients_are_those_of_finite_differences(task):
    policy = task.reference
    step = 1e-6 * np.random.default_rng(0).normal(size=policy.params.shape)
    up, down = (policy.with_params(policy.params + sign * step) for sign in (1, -1))
    slope = (metrics.expected_reward(task, up) - metrics.expected_reward(task, down)) / 2
    np.testing.assert_allclose((rl4llm.true_gradient(task) * step).sum((1, 2)), slope, rtol=1e-6)
    np.testing.assert_allclose(policy.push(step.repeat(2, 0)), (up.logits - down.logits) / 2, atol=1e-11)


def test_variance_is_that_of_one_backward_pass_per_response(task, monkeypatch):
    monkeypatch.setattr("rl4llm.core.network.CHUNK", 1)
    policy, every = task.reference.with_params(task.reference.params), listing(task)
    ones = np.ones((1, task.language.length))
    scores = np.array(
        [
            [policy.pullback(policy.score(every[x, y : y + 1].scatter(ones)))[x, 0] for y in range(15)]
            for x in (0, 1)
        ]
    )
    terms, chances = every.rewards[..., None] * scores, every.probs(policy)
    mean = np.einsum("xy,xyp->xp", chances, terms)
    variance = (chances * ((terms - mean[:, None]) ** 2).sum(-1)).sum(1) / 2
    for route in ("exact", "all-groups"):
        found = rl4llm.moments(task, "reinforce", group_size=2, at=policy, route=route)
        np.testing.assert_allclose(found.variance, variance, rtol=1e-10)


def smallest(name):
    for options in ({"length": 3}, {}):
        try:
            return rl4llm.make_task(name, **options)
        except rl4llm.Rl4llmError:
            continue


@pytest.mark.parametrize("name", TASKS)
def test_every_task_keeps_its_rewards(name, short_fit):
    table = smallest(name).shifted(0.5)
    tree = network._as_tree(table)
    for one, other in ((table, tree), (table.unshifted, tree.unshifted)):
        np.testing.assert_allclose(metrics.expected_reward(one), metrics.expected_reward(other), rtol=1e-12)
    np.testing.assert_allclose(metrics.entropy(table), metrics.entropy(tree), rtol=1e-12)
    fitted = rl4llm.make_task(table, network="transformer")
    (run,) = rl4llm.train("rloo", fitted, steps=1, seeds=1, records=1, variance=False).runs
    np.testing.assert_allclose(run.curves["reward"][0, 0], metrics.expected_reward(fitted))


def test_unbiased_with_rewards_along_the_way(short_fit):
    task = rl4llm.make_task("steps-dense", **SMALL, network="transformer")
    found = rl4llm.compare(["rloo", "parameter-optimal-baseline", "optimal-baseline", "gae", "grpo"], task)
    assert all(row.exact for row in found.rows)
    assert [row.cosine for row in found.rows[:-3]] == pytest.approx([1.0] * 12)
    best = found.row("parameter-optimal-baseline", 0).variance
    for constant in np.linspace(0, 1, 21):
        assert best <= rl4llm.moments(task.shifted(-constant), "reinforce").variance[0]


def test_training_gains_reward_and_its_run_can_be_compared(cli, tmp_path):
    done = cli(
        "train", "rloo", *FLAGS, "--steps", 40, "--seeds", 2, "--records", 2, "--beta", 0, "--out", tmp_path
    )
    assert "to a KL of" in " ".join(done.out.split())
    training = load_training(tmp_path)
    run = training["rloo"]
    assert training.learning_rate == 0.002
    assert run.final("reward") > run.curve("reward")[0, 0] + 0.1
    assert "variance_stderr" not in run.curves
    last = cli("compare", "rloo", *FLAGS, "--at", tmp_path, "--json").json["rows"][-1]
    assert (last["pass_rate"], last["variance"]) == pytest.approx(
        (run.curve("reward")[0, -1], run.curve("variance")[0, -1])
    )
    assert last["fit_kl"] < 0.01


def test_a_seed_is_the_same_alone(task):
    alone, among = (
        rl4llm.train("ppo", task, steps=3, seeds=s, records=1, variance=False)[0] for s in ([1], 2)
    )
    assert np.array_equal(alone.params[0], among.params[1])


@pytest.mark.slow
def test_a_sweep_takes_it(cli, tmp_path):
    grid = 'estimator = ["rloo"]\ntask = "eos"\nvocab = 3\nlength = 3\ntargets = "0,1"\n'
    grid += 'network = ["none", "transformer"]\n'
    (tmp_path / "grid.toml").write_text(grid)
    done = cli("sweep", tmp_path / "grid.toml", "--out", tmp_path / "out", "--json")
    rows = [row for row in json.loads(done.out)["rows"] if row["prompt"] == "all"]
    assert [row.get("fit_kl") is None for row in rows] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "chain", "network": "transformer"}, "lower --length"),
        ({"network": "lstm"}, "unknown network 'lstm'"),
        ({"network_seed": 1}, "add --network transformer"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(rl4llm.Rl4llmError, match=message):
        rl4llm.make_task(**options)


def test_a_network_is_not_fitted_twice(task):
    with pytest.raises(rl4llm.Rl4llmError, match="is a network already"):
        rl4llm.make_task(replace(task, name="fitted"), network="transformer")
