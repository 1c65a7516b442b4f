"""Training with a control, with dependent draws, and in the large batch."""

from dataclasses import replace

import numpy as np
import pytest

import rl4llm
from rl4llm.files.runs import load_training, save_training
from rl4llm.methods import train
from rl4llm.methods.trainer import train_on
from tests.methods.test_updates import SIZE, SMALL, Still, assert_mean, assert_variance

TASK = rl4llm.make_task("eos", **SMALL)
OPTIONS = {"steps": 12, "records": 2, "group_size": SIZE, "beta": 0}


@pytest.mark.parametrize("spec", ["grpo", "dapo-dynamic", "rloo(kl=k1-reward, beta=0.3)"])
@pytest.mark.parametrize("control", ["learned", "learned(decay=0, lengths=true)"])
def test_a_learned_control_is_unbiased_at_every_step(spec, control):
    """Every seed learns its own table at one policy, so the mean over seeds is that of the step."""
    still = Still(spec, TASK, control=control, beta=0)
    exact = rl4llm.moments(TASK, still.method.estimator.without_control, group_size=SIZE, at=still.policy)
    for step in range(4):
        assert still.method.tables(still.cohort).any() == (step > 0)
        assert_mean(still.gradients(), exact.mean)
        train_on(still.method, still.cohort, still.collect(), 0.0)


def test_a_learned_control_never_sees_the_batch_that_it_is_used_on():
    still = Still("grpo(control=learned, beta=0)", TASK)
    for _ in range(3):
        tables, collected = still.method.controls.current(still.cohort), still.collect()
        train_on(still.method, still.cohort, collected, 0.05)
        before = [
            table.of_group(collected.batch.map(lambda a, i=i: a[i]).group) for i, table in enumerate(tables)
        ]
        np.testing.assert_allclose(collected.batch.baselines, before, atol=1e-12)


@pytest.mark.parametrize("control", ["best", "[0.3, 0.1, -0.2, 0.4]"])
def test_an_update_with_a_table_has_the_engines_mean_and_variance(control):
    still = Still(f"grpo(control={control}, beta=0)", TASK)
    if control == "best":
        table = still.method.controls.solve(0, still.at)
        still.method.controls.solve = lambda index, at: table
    exact = rl4llm.moments(TASK, f"grpo(control={control})", group_size=SIZE, at=still.policy)
    gradients = still.gradients()
    assert_mean(gradients, exact.mean)
    assert_variance(gradients, exact.mean, exact.variance)


def test_the_recorded_variance_is_that_of_the_table_in_use():
    names = ["grpo", "grpo(control=best)", "grpo(control=learned)"]
    plain, best, learned = train(names, TASK, seeds=1, **OPTIONS).runs
    table = f"grpo(control={learned.control[0].tolist()})"
    for run, spec in ((best, names[1]), (learned, table)):
        exact = rl4llm.moments(TASK, spec, group_size=SIZE, at=run.policy()).variance
        np.testing.assert_allclose(run.curves["variance"][0, -1], exact, rtol=1e-9)
    first = [run.curve("variance")[0, 0] for run in (plain, best, learned)]
    assert first[1] < first[0] == pytest.approx(first[2])


@pytest.mark.parametrize("spec", ["grpo(control=learned)", "rloo(control=best)", "rloo(draw)"])
def test_each_seed_has_its_own_table_which_is_saved(spec, tmp_path):
    spec, options = ("rloo", OPTIONS | {"draw": "lattice"}) if "draw" in spec else (spec, OPTIONS)
    whole, alone = (train(spec, TASK, seeds=seeds, **options) for seeds in ([3, 5], [5]))
    np.testing.assert_allclose(alone[0].params[0], whole[0].params[1], atol=1e-12)
    stored = load_training(save_training(whole, tmp_path))
    assert stored.to_dict() == whole.to_dict()


def test_best_is_learned_where_it_has_no_exact_solve_and_says_so():
    best, learned = (
        training := train(["grpo(control=best)", "grpo(control=learned)"], steps=4, seeds=1, variance=False)
    ).runs
    np.testing.assert_array_equal(best.params, learned.params)
    assert "grpo(control=best) has no exact best control" in str(training)


def test_the_expected_update_ignores_a_control():
    plain, own = train(["rloo", "rloo(control=learned)"], TASK, expected=True, **OPTIONS).runs
    np.testing.assert_array_equal(plain.params, own.params)


@pytest.mark.slow
def test_controls_and_draws_train_a_transformer():
    task = rl4llm.make_task(vocab=3, length=2, targets=[0, 1], network="transformer")
    names = ["rloo", "rloo(control=best)", "rloo(control=learned)"]
    plain, best, learned = train(names, task, seeds=1, **OPTIONS).runs
    assert best.curve("variance")[0, 0] < plain.curve("variance")[0, 0]
    assert not best.notes
    lattice = train("rloo", task, seeds=1, draw="lattice", **OPTIONS)[0]
    assert all(run.final("reward") > run.curve("reward")[0, 0] for run in (best, learned, lattice))


@pytest.mark.parametrize("draw", ["stratified", "lattice"])
def test_dependent_draws_keep_reinforces_mean_and_move_rloos(draw):
    reinforce, rloo = (Still(name, TASK, draw=draw, beta=0) for name in ("reinforce", "rloo"))
    true = rl4llm.moments(TASK, "reinforce", group_size=SIZE, at=rloo.policy)
    gradients = reinforce.gradients()
    assert_mean(gradients, true.mean)
    assert (((gradients - true.mean) ** 2).sum((2, 3)).mean(0) < 0.9 * true.variance).all()
    exact = rloo.method.expected(replace(rloo.at, draw=draw))
    assert_mean(rloo.gradients(), exact)
    assert (exact * true.mean).sum() > 1.03 * (true.mean**2).sum()


def test_the_large_batch_is_the_default_and_one_group_is_another():
    default, large, one = (
        train("dapo", TASK, seeds=1, variance=False, **OPTIONS, **more)
        for more in ({}, {"groups_per_batch": "inf"}, {"groups_per_batch": 1})
    )
    assert default.rows() == large.rows() != one.rows()
    assert [each.to_dict()["rows"][0]["groups_per_batch"] for each in (default, one)] == ["inf", 1]
    mixed = train(["dapo", "dapo(groups_per_batch=1)"], TASK, seeds=1, variance=False, **OPTIONS)
    assert "Methods with different batches do not compare" in str(mixed)


def test_a_rare_reward_does_not_blow_up_a_whitened_advantage():
    still = Still("reinforce++", rl4llm.make_task(vocab=6, length=3, targets=[0, 1]), beta=0)
    still.cohort.params[..., :2] -= 3
    gradients = still.gradients()
    assert 0 < np.abs(gradients).max() < 100


def test_remax_pays_for_its_greedy_response():
    rloo, remax = train(["rloo", "remax"], TASK, budget=80, group_size=4, seeds=1, variance=False).runs
    assert [(run.steps[-1], run.final("rollouts")) for run in (rloo, remax)] == [(10, 80), (8, 80)]


def test_python_takes_what_the_command_takes(cli):
    flags = "--task eos --length 3 --targets 0,1 --lr 0.1 --seed 2 --seeds 2 --steps 3 --no-variance"
    printed = cli("train", "dapo", *flags.split(), "--draw", "stratified", "--control", "learned", "--json")
    options = {
        "length": 3,
        "targets": "0,1",
        "lr": 0.1,
        "seed": 2,
        "seeds": 2,
        "steps": 3,
        "no_variance": True,
    }
    found = train("dapo", "eos", draw="stratified", control="learned", **options)
    assert printed.json == {"format": 1, **found.to_dict()}
    assert found[0].seeds == (2, 3)
