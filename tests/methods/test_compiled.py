"""The compiled cohort against the NumPy one, which calls `grad_log_likelihood` and `Adam` themselves."""

from functools import cache

import numpy as np
import pytest

from benchmarks.training import WITH_A_PASS, plain_loop, rloo, value_baseline
from rl4llm import make_task
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.methods import train
from rl4llm.methods.catalogue import METHODS, recipe
from rl4llm.methods.cohort import Cohort
from rl4llm.methods.compiled import CompiledCohort
from rl4llm.methods.method import Context
from rl4llm.methods.trainer import train_on

SAMPLED = [*CATALOGUE, *(name for name in METHODS if name != "exact")]
PIECES = [
    "grpo(kl=k3-loss, epochs=3)",
    "rloo(kl=full-loss, entropy_bonus=0.1, epochs=2)",
    "reinforce++(groups_per_batch=3)",
    "gae(noise=0.3, epochs=2, ratio=clip)",
    "value-baseline(kl=k3-reward)",
    "optimal-baseline(entropy_bonus=0.1)",
    "state-optimal-baseline(kl=k3-loss)",
    "dapo-dynamic(groups_per_batch=3)",
    "dpo(online=true)",
    "dpo(pairs=200)",
    "rejection-sampling(online=true)",
]
TASKS = {
    "eos": {"length": 3},
    "chain-eos": {"length": 12},
    "steps-dense": {"length": 5},
    "calibration": {},
    "loglinear": {},
    "loglinear-shared": {"held_out": [1]},
    "shared-policy": {},
}


@cache
def task_named(name):
    return make_task(name, **TASKS[name])


@pytest.mark.parametrize(
    ("spec", "task"),
    [(spec, "eos") for spec in SAMPLED + PIECES]
    + [
        pytest.param(spec, task, marks=[pytest.mark.slow] * (spec not in ("ppo", "remax")))
        for spec in ("ppo", "simpo", "distill-off-policy", PIECES[1], *WITH_A_PASS, "remax")
        for task in list(TASKS)[1:]
    ],
)
def test_step_by_step(spec, task):
    assert_the_same_steps(spec, task, "independent")


def assert_the_same_steps(spec, task, draw):
    task, seeds = task_named(task), [3, 5]
    cohorts = [kind(task, len(seeds)) for kind in (Cohort, CompiledCohort)]
    methods = [recipe(spec).build(Context(task, seeds, 4, draw=draw), {}, {}) for _ in cohorts]
    streams = [[np.random.default_rng(seed) for seed in seeds] for _ in cohorts]
    # At the reference some gradients are rounding error alone, which Adam scales up to full steps.
    noise = np.random.default_rng(0).normal(0, 0.3, cohorts[0].params.shape)
    for cohort in cohorts:
        cohort.params += noise
    for step in range(6):
        for method, cohort, own in zip(methods, cohorts, streams, strict=True):
            train_on(method, cohort, method.collect(cohort, own, step), 0.05)
        np.testing.assert_allclose(cohorts[1].params, cohorts[0].params, rtol=0, atol=1e-8)
        cohorts[0].params = cohorts[1].params.copy()
    assert np.abs(cohorts[1].params - task.reference.params - noise).max() > 0.05


@pytest.mark.parametrize("draw", ["stratified", "lattice"])
@pytest.mark.parametrize(("spec", "task"), [("dapo-dynamic", "eos"), ("rloo", "chain-eos")])
def test_dependent_draws_step_by_step(spec, task, draw):
    assert_the_same_steps(spec, task, draw)


@pytest.mark.parametrize("spec", [*WITH_A_PASS, "remax"])
def test_the_catalogue_takes_no_pass_one_seed_at_a_time(spec):
    task = task_named("eos")
    method, cohort = recipe(spec).build(Context(task, [0], 4), {}, {}), CompiledCohort(task, 1)
    cohort.policies = lambda: pytest.fail("the slow path was taken")
    train_on(method, cohort, method.collect(cohort, [np.random.default_rng(0)], 0), 0.05)
    assert (cohort.params != task.reference.params).any()


@pytest.mark.parametrize(("name", "advantage"), [("rloo", rloo), ("value-baseline", value_baseline)])
def test_the_benchmarks_plain_loop_does_the_same_work(name, advantage):
    task = make_task(concentration=3, targets=[1, 2])
    run = train(name, task, steps=30, seeds=[4], records=1, variance=False)[0]
    np.testing.assert_allclose(run.policy().params, plain_loop(task, advantage, 4, 30), rtol=0, atol=1e-6)


@pytest.mark.parametrize("spec", ["rloo", "grpo(kl=k3-loss)", "rloo(kl=full-loss)", "ppo", *WITH_A_PASS])
def test_without_any_reward_the_policy_stays_at_the_reference(spec):
    task = make_task(reward_scale=0)
    run = train(spec, task, steps=10, seeds=1, records=1, variance=False)[0]
    np.testing.assert_array_equal(run.policy().params, task.reference.params)
