"""Controls and the quietest twin, against independent values and against every group."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rl4llm
from rl4llm.errors import UsageError
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.estimators.control import Table
from rl4llm.exact import quadratic
from rl4llm.exact.engine import measure, setting_at
from rl4llm.exact.group.tables import Counts, Lattice, SparseLattice
from rl4llm.exact.truth import Truth
from rl4llm.exact.twin import headroom
from tests.exact.tiers import mostly_slow

DEFAULT, EOS = rl4llm.default_testbed(), rl4llm.eos_testbed(vocab=3, length=3, targets=[0, 1])


def graded(prompt, tokens):
    return [0.0, 0.5, 1.0, 2.0][(sum(tokens) + prompt) % (3 + prompt)]


@cache
def tiny(name):
    lopsided = {"vocab": 3, "length": 2, "prompts": 2, "eos": 2, "reference": lambda *_: [0.6, 0.3, 0.1]}
    return {
        "eos": lambda: rl4llm.eos_testbed(vocab=3, length=2, targets=[0, 1]),
        "graded": lambda: rl4llm.custom_task(graded, **lopsided).shifted(3),
        "dense": lambda: rl4llm.make_task("steps-dense", vocab=2, length=3, targets=[0, 1], reward_offset=1),
        "shared": lambda: rl4llm.make_task("chain", vocab=2, length=3, targets=[0, 1], share_positions=True),
        "turns": lambda: rl4llm.make_task("guess", vocab=2, length=2),
        "network": lambda: rl4llm.make_task("eos", vocab=3, length=2, targets=[0, 1], network="transformer"),
    }[name]()


def room(task, spec, size, at=None):
    setting, estimator = setting_at(task, at), rl4llm.estimator(spec)
    return headroom(Truth(setting), estimator, measure(setting, estimator, size), size)


def overall(task, found):
    return task.prompt_weights**2 @ found.variance


@pytest.mark.parametrize(
    ("size", "least", "rooms"),
    [
        (2, 0.01931872, (1.243117, 2.885794, 2.885794, 2.885794)),
        (4, 0.00962844, (1.247109, 1.949985, 1.944047, 1.675942)),
        (8, 0.00479311, (1.252601, 1.687361, 1.628442, 1.296090)),
    ],
)
def test_the_values_of_a_separate_implementation(size, least, rooms):
    for name, expected in zip(("reinforce", "rloo", "grpo", "maxrl"), rooms, strict=True):
        assert room(DEFAULT, name, size).values[-1] == pytest.approx(expected, abs=1e-6)
        plain, twin = (rl4llm.moments(DEFAULT, x, group_size=size) for x in (name, f"{name}(control=best)"))
        assert twin.exact
        assert overall(DEFAULT, plain) / overall(DEFAULT, twin) == pytest.approx(expected, abs=1e-6)
        if name in ("reinforce", "rloo"):
            assert overall(DEFAULT, twin) == pytest.approx(least, abs=1e-8)


def test_the_table_and_the_headroom_where_lengths_vary():
    table = rl4llm.moments(DEFAULT, "reinforce(control=best)").estimator.control
    expected = (0.1183, 0.1800, 0.1979, 0.2036, 0.2031, 0.1988, 0.1947, 0.1923)
    assert table.values == pytest.approx(expected, abs=5e-5)
    task = rl4llm.eos_testbed(length=4)
    assert [room(task, x, 8).values[-1] for x in ("rloo", "grpo")] == pytest.approx([1.143, 1.150], abs=5e-4)


def against_every_group(task, estimator, size, at=None):
    """The quick route's moments, once they are found equal to those from weighing every group."""
    found = rl4llm.moments(task, estimator, group_size=size, at=at)
    every = rl4llm.moments(task, found.estimator, group_size=size, at=at, route="all-groups")
    plain = rl4llm.moments(task, estimator.without_control, group_size=size, at=at)
    assert found.exact
    assert found.variance == pytest.approx(every.variance, rel=1e-9)
    for twin in (found, every):
        np.testing.assert_allclose(twin.mean, plain.mean, rtol=0, atol=1e-10)
    return found


@pytest.mark.parametrize("name", mostly_slow(CATALOGUE, "dapo", "gae", "reinforce++", "gigpo", "top-entropy"))
def test_every_entry_has_a_twin_with_its_mean(name):
    estimator = rl4llm.estimator(name, control="best")
    size = max(estimator.min_group, 3)
    twin = against_every_group(tiny("eos"), estimator, size)
    if "fitted" not in twin.route:
        plain = rl4llm.moments(tiny("eos"), name, group_size=size)
        assert overall(tiny("eos"), twin) <= overall(tiny("eos"), plain) * (1 + 1e-12)


KINDS = [
    "reinforce",
    "value-baseline",
    "rloo",
    "rloo(aggregation=response-mean)",
    "rloo(kl=k1-reward,beta=0.3,ratio=token)",
    "grpo(kl=k3-loss,beta=0.2,entropy_bonus=0.1)",
    "gae(lam=0.7)",
    "opo",
    "dapo(mask_truncated=true)",
    "dapo-dynamic",
    "dapo(groups_per_batch=1)",
    "reinforce++-baseline",
]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("kind", mostly_slow(["graded", "dense", "shared", "turns", "network"], "graded"))
def test_tables_and_the_best_are_exact(kind, name):
    task, rng = tiny(kind), np.random.default_rng(0)
    stale = rl4llm.stale_policies(task, updates=3, temperature=1.2) if kind != "network" else None
    controls = ["best", "best(lengths=true)", Table(rng.normal(size=3)), Table(rng.normal(size=6), 0, 4, 2.0)]
    for control, at in zip(controls, (stale, None, None, stale), strict=True):
        found = against_every_group(task, rl4llm.estimator(name, control=control), 3, at)
        assert found.route.split(",")[0] in ("moments", "binomial", "multinomial")


@pytest.mark.parametrize("name", ["rloo", "grpo", "opo", "dapo(groups_per_batch=1)", "grpo(control=best)"])
@pytest.mark.parametrize("kind", mostly_slow(["graded", "dense", "network"], "dense"))
def test_no_change_to_the_best_helps_and_headroom_is_its_gain(kind, name):
    task, rng = tiny(kind), np.random.default_rng(1)
    best = rl4llm.moments(task, rl4llm.estimator(name, control="best"), group_size=3)
    control, plain = best.estimator.control, rl4llm.moments(task, name, group_size=3)
    rooms = room(task, name, 3).values
    assert rooms[-1] == pytest.approx(overall(task, plain) / overall(task, best))
    assert (rooms[:-1] >= plain.variance / best.variance - 1e-9).all()
    step = 1e-3 * rng.normal(size=len(control.values))
    around = [
        overall(
            task,
            rl4llm.moments(task, replace(best.estimator, control=moved), group_size=3, route="all-groups"),
        )
        for moved in (replace(control, values=tuple(control.values + side * step)) for side in (1, -1))
    ]
    assert around[0] == pytest.approx(around[1], rel=1e-10)
    assert around[0] > overall(task, best)


@settings(max_examples=40)
@given(st.sampled_from(["reinforce", "rloo", "grpo", "maxrl", "dapo", "gae"]), st.integers(2, 9), st.data())
def test_no_random_table_beats_the_best(name, size, data):
    task = data.draw(st.sampled_from([DEFAULT, EOS, tiny("graded")]))
    best = rl4llm.moments(task, f"{name}(control=best)", group_size=size)
    values = np.array(data.draw(st.lists(st.floats(-1, 1), min_size=size, max_size=size)))
    if isinstance(table := best.estimator.control, Table):
        values = table.values + values * data.draw(st.sampled_from([1e-3, 0.1, 1]))
    other = rl4llm.moments(task, rl4llm.estimator(name, control=values.tolist()), group_size=size)
    assert overall(task, other) >= overall(task, best) * (1 - 1e-12)


@pytest.mark.parametrize("name", mostly_slow(["grpo", "opo", "maxrl"], "grpo"))
@pytest.mark.parametrize("control", ["best", "best(lengths=true)"])
def test_totals_stand_in_for_mixes_where_there_are_many(name, control, monkeypatch):
    """Groups are then summed by convolution, which sampling confirms."""
    monkeypatch.setattr(quadratic, "MAX_MIXES", 0)
    task = rl4llm.make_task("two-rewards", vocab=3, length=4, targets=[0, 1])
    found = rl4llm.moments(task, rl4llm.estimator(name, control=control), group_size=12)
    drawn = rl4llm.moments(task, found.estimator, group_size=12, route="sampled", samples=8000)
    assert found.exact
    assert found.variance == pytest.approx(drawn.variance, rel=0.05)


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("kind", [Lattice, SparseLattice])
def test_a_convolution_meets_the_scores_as_the_mixes_do(kind, size):
    rng, keys = np.random.default_rng(0), np.array([0, 1, 2, 4])
    p, own, cross = rng.dirichlet([1] * 4), rng.normal(size=(4, 2)), rng.normal(size=(4, 2, 4))
    by_total = rng.normal(size=(4 * size + 1, 4, 2))
    found = np.zeros((2, *by_total.shape[:2]))
    for sums, table in zip(found, (kind(keys, size), Counts(4, size)), strict=True):
        totals = table.counts @ keys
        np.add.at(sums, totals, table.against(p, by_total[totals], own, cross))
    np.testing.assert_allclose(*found, atol=1e-13)


def test_users_code_has_the_twin_of_the_entry_that_it_equals():
    def in_order(rewards):
        return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)

    @rl4llm.separable
    def by_token(rewards, mask):
        return in_order(rewards)[:, None] * mask

    expected = room(EOS, "rloo", 4).values
    for function in (in_order, by_token):
        assert room(EOS, function, 4).values == pytest.approx(expected)
        twin = rl4llm.estimator(function, control="best")
        assert room(EOS, twin, 4).values[-1] == pytest.approx(1)


def test_a_group_of_one_has_the_optimal_baseline():
    plain, optimal = (rl4llm.moments(DEFAULT, x, group_size=1) for x in ("reinforce", "optimal-baseline"))
    assert room(DEFAULT, "reinforce", 1).values[:-1] == pytest.approx(plain.variance / optimal.variance)


@pytest.mark.parametrize("beta", [0.05, 0.004])
def test_near_a_certain_policy_headroom_settles(beta):
    found, settled = (room(DEFAULT, "rloo", 8, rl4llm.optimal_policy(DEFAULT, x)) for x in (beta, 0.04))
    assert found.values == pytest.approx(settled.values, rel=1e-4)


@pytest.mark.parametrize(
    ("task", "name", "updates", "why"),
    [
        ("default", "grpo", 4, "fresh samples"),
        ("default", "gae", 0, "more than rewards"),
        ("reward-model", "rloo", 0, "too many"),
        ("guess", "gigpo", 0, "more than rewards"),
    ],
)
def test_there_is_no_headroom_where_the_theory_does_not_apply(task, name, updates, why):
    task = rl4llm.make_task(task)
    found = room(task, name, 4, rl4llm.stale_policies(task, updates=updates))
    assert np.isnan(found.values).all()
    assert why in found.reason


def test_without_an_exact_solve_the_control_is_fitted_and_says_so():
    task = rl4llm.make_task("reward-model")
    found, plain = (rl4llm.moments(task, x, samples=256) for x in ("rloo(control=best)", "rloo"))
    assert found.route == "exact mean, sampled variance, control fitted to samples"
    np.testing.assert_allclose(found.mean, plain.mean, atol=1e-12)
    with pytest.raises(UsageError, match="no exact solve"):
        rl4llm.moments(task, "rloo(control=best)", route="exact")
