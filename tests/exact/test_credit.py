"""Every method of credit against a sum over all groups of a small random environment."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rl4llm
from rl4llm.core.policy import Policies
from rl4llm.core.rollouts import sample
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.catalogue import BASIC
from rl4llm.estimators.catalogue.turns import ENTRIES
from rl4llm.exact.group.tables import Lattice, SparseLattice
from tests.episodes import (
    METHODS,
    Machine,
    Method,
    Prompt,
    World,
    assert_alike,
    centred,
    gigpo,
    in_a_large_batch,
    policies,
    seeded,
    z,
)
from tests.exact.tiers import mostly_slow

WORLDS = {
    "three turns": World(26, turns=3),
    "messages": World(25, turn_length=2, end_of_turn=1),
    "hidden": World(21, hidden=True, rewards=()),
    "machine": Machine(28, turns=3),
    "shared": Machine(8, shared=True),
}


def check(world, spec, method, size=3, route="exact", others=((1.0, ()),), **named):
    task, at = policies(world, **named)
    if rl4llm.estimator(spec).groups_per_batch == np.inf:
        method = in_a_large_batch(method, world, **named)
    found = rl4llm.moments(task, spec, group_size=size, at=at, route=route)
    assert found.route != "all groups" or route == "all-groups"
    for x in range(world.prompts):
        mean, variance = Prompt(world, x, **named).moments(method, size, others)
        assert_alike(found.mean[x], mean)
        assert found.variance[x] == pytest.approx(variance.sum(), rel=1e-9, abs=1e-15)


def test_every_entry_has_a_brute_force():
    assert ENTRIES.keys() <= METHODS.keys()


@pytest.mark.parametrize("world", mostly_slow(WORLDS, "hidden"))
@pytest.mark.parametrize("spec", METHODS)
def test_on_policy(spec, world):
    check(WORLDS[world], spec, METHODS[spec])
    if rl4llm.estimator(spec).spans_batch:
        check(WORLDS[world], rl4llm.estimator(spec, groups_per_batch=1), METHODS[spec])


@pytest.mark.parametrize("spec", mostly_slow(METHODS, "rows-split"))
def test_whole_groups_get_the_same_weights(spec):
    check(WORLDS["messages"], spec, METHODS[spec], 2, "all-groups", current="new", old="old")


@pytest.mark.parametrize("world", ["messages", "machine"])
@pytest.mark.parametrize("spec", mostly_slow(METHODS, "gigpo"))
def test_stale_samples_and_a_kl_loss(spec, world):
    chosen = rl4llm.estimator(spec, kl="k3-loss", beta=0.2)
    check(WORLDS[world], chosen, replace(METHODS[spec], k3_loss=0.2), current="new", old="old")


@pytest.mark.parametrize(
    "spec", ["rloo", "grpo", "turn-reward-to-go(gamma=0.6)", "turn-sample", "gigpo", "mt-grpo"]
)
def test_a_kl_term_in_the_reward(spec):
    chosen = rl4llm.estimator(spec, kl="k1-reward", beta=0.2)
    check(WORLDS["hidden"], chosen, replace(METHODS[spec], k1_reward=0.2), current="new")


@pytest.mark.slow
def test_a_larger_group():
    for spec in ("gigpo-code", "turn-sample", "rows-stats"):
        check(WORLDS["hidden"], spec, METHODS[spec], 5)


def other_group(world, size):
    return [
        (chance / world.prompts, group)
        for x in range(world.prompts)
        for chance, group in Prompt(world, x).groups(size)
    ]


@pytest.mark.parametrize("spec", ["rows-copy", "rows-stats", "rows-vote"])
def test_rows_are_counted_across_the_batch(spec):
    world = WORLDS["hidden"]
    check(world, f"{spec}(groups_per_batch=2)", METHODS[spec], 2, others=other_group(world, 2))


def test_slime_normalises_over_the_batch_unless_each_episode_is_one_row():
    task, chosen = rl4llm.make_task("tool"), rl4llm.estimator("rows-split(groups_per_batch=2)")
    bound, rng = (
        BoundEstimator(chosen, task, Policies.fresh(task.reference, task.reference)),
        np.random.default_rng(0),
    )
    drawn = sample(task, task.reference, np.tile([[0], [1]], (400, 1, 2)), rng)
    whole = chosen.weigh(bound.batch(drawn)).advantages
    part = chosen.weigh(bound.batch(drawn[:, :1], chosen.pool(bound.batch(drawn[:, 1:])))).advantages
    np.testing.assert_allclose(part, whole[:, :1], atol=1e-10)
    counts = drawn.turns.max(-1) + 1
    assert 0 < (counts == 1).all((1, 2)).sum() < len(counts)
    for found, rewards, turns in zip(whole[:, 0, 0, 0], drawn.rewards, counts, strict=True):
        among = rewards[0] if (turns == 1).all() else (rewards / turns).ravel().repeat(turns.ravel())
        assert found == pytest.approx(z(rewards[0, 0] / turns[0, 0], among.tolist()), abs=1e-10)


def test_an_infinite_batch_divides_by_the_expected_number_of_rows():
    world = WORLDS["hidden"]
    turns = np.mean([Prompt(world, x).expect(len) for x in range(2)])
    method = replace(METHODS["rows-copy"], share=lambda group, own, k, others: 1 / turns / len(own[k].steps))
    check(world, "rows-copy(groups_per_batch=inf)", method)


@pytest.mark.parametrize("spec", ["grpo", "turn-sample", "mt-grpo", "gigpo", "rows-vote", "void-filter"])
def test_the_sums_agree_with_whole_groups_on_clips_and_states(spec):
    task, at = policies(WORLDS["messages"], "new", "old")
    chosen = rl4llm.estimator(spec, kl="full-loss", beta=0.2, entropy_bonus=0.1, correction="sequence")
    at = replace(at, sampler=at.old.tempered(1.3))
    summed, listed = (
        rl4llm.moments(task, chosen, group_size=3, at=at, route=r) for r in ("exact", "all-groups")
    )
    np.testing.assert_allclose(summed.mean, listed.mean, atol=1e-12)
    np.testing.assert_allclose(summed.variance, listed.variance, rtol=1e-10)
    np.testing.assert_allclose(summed.clipped, listed.clipped, rtol=1e-10)


def test_the_reference_value():
    row = rl4llm.compare("grpo", "guess", group_size=3).row("grpo", 1)
    found = row.pass_rate, row.scale, row.cosine, row.variance
    assert found == pytest.approx((0.465375, 0.8218240196, 0.9365467032, 0.0625131142), abs=1e-10)


ONE_TURN = {
    "turn-reward-to-go(gamma=0.5)": "reinforce",
    "turn-gae": "value-baseline",
    **dict.fromkeys(["turn-outcome", "turn-sample", "mt-grpo", "void-filter"], "grpo(aggregation=token-sum)"),
    **dict.fromkeys(["gigpo(weight=0)", "gigpo-code(weight=0)"], "group-mean"),
    **dict.fromkeys(["rows-copy", "rows-stats", "rows-vote", "rows-split"], "grpo"),
}


def test_one_turn_without_chance_is_a_plain_task():
    def reward(prompt, tokens):
        return float(sum(tokens) % 3 == prompt)

    def reference(prompt, prefix):
        return seeded(prompt, prefix).dirichlet([2] * 3)

    plain = rl4llm.custom_task(reward, vocab=3, length=3, prompts=2, eos=2, reference=reference)
    task = rl4llm.multi_turn_task(
        lambda x, history: [(1.0, (), reward(x, history[-1]), True)],
        vocab=3,
        turn_length=3,
        turns=1,
        prompts=2,
        end_of_turn=2,
        reference=lambda x, history, prefix: reference(x, prefix),
    )
    for spec, twin in {**{name: name for name in BASIC}, **ONE_TURN}.items():
        found, expected = rl4llm.compare(spec, task).rows, rl4llm.compare(twin, plain).rows
        for left, right in zip(found, expected, strict=True):
            assert left.exact
            for name in ("pass_rate", "scale", "cosine", "variance", "length_drift_wrong"):
                assert getattr(left, name) == pytest.approx(getattr(right, name), rel=1e-9, abs=1e-12), spec


@pytest.mark.parametrize("name", ENTRIES)
def test_the_simpler_form_for_one_turn_gives_the_same_weights(name):
    task = rl4llm.make_task("eos", length=3)
    drawn = sample(task, task.reference, np.zeros((50, 1, 4), dtype=int), np.random.default_rng(0))
    chosen, at = rl4llm.estimator(name), Policies.fresh(task.reference, task.reference)
    full, simple = (
        each.weigh(BoundEstimator(each, task, at).batch(drawn)) for each in (chosen, chosen.simplified(task))
    )
    np.testing.assert_allclose(simple.tokens, full.tokens, atol=1e-12)
    assert rl4llm.moments(rl4llm.make_task("chain-eos", length=40), name).exact


@pytest.mark.parametrize("task", mostly_slow(["guess", "tool"], "guess"))
def test_every_mean_is_exact_at_eight_and_agrees_with_draws(task):
    for row in rl4llm.compare(list(ENTRIES), task, samples=1500).rows:
        if task == "tool" and row.estimator.startswith("gigpo"):
            assert (row.exact, row.exact_mean) == (False, True)
            assert row.stderr["variance"] > 0
            assert not row.stderr.keys() & {"scale", "cosine"}
            assert "exact variance" in row.why_sampled
            continue
        assert row.exact, row.estimator
        for name in ("scale", "variance"):
            assert abs(row.sampled[name] - getattr(row, name)) < 4.5 * row.sampled["stderr"][name]


def test_a_sampled_variance_beside_an_exact_mean(monkeypatch):
    exact = rl4llm.compare("gigpo", "guess").row("gigpo")
    monkeypatch.setattr("rl4llm.exact.group.turns.MAX_BASIS", 0)
    row = rl4llm.compare("gigpo", "guess").row("gigpo")
    assert row.exact_mean
    assert (row.scale, row.cosine) == pytest.approx((exact.scale, exact.cosine), rel=1e-12)
    assert rl4llm.moments(rl4llm.make_task("guess"), "gigpo", group_size=2).route.startswith("all groups")
    assert 0 < abs(row.variance - exact.variance) < 4 * row.stderr["variance"] < 0.05 * exact.variance


@pytest.mark.slow
def test_rewards_along_the_way_keep_grpo_exact():
    short = rl4llm.make_task("steps-dense", vocab=3, length=5)
    for spec in ("grpo", "maxrl", "pass@k"):
        tallied, listed = (rl4llm.moments(short, spec, route=route) for route in ("exact", "listed"))
        assert "listed" not in tallied.route
        np.testing.assert_allclose(tallied.mean, listed.mean, atol=1e-13)
        np.testing.assert_allclose(tallied.variance, listed.variance, rtol=1e-11)
    for task in (rl4llm.make_task("steps-dense", targets=[0]), rl4llm.make_task("trail")):
        row = rl4llm.compare("grpo", task, samples=1000).row("grpo")
        assert row.exact
        assert abs(row.sampled["variance"] - row.variance) < 4 * row.sampled["stderr"]["variance"]


@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_sparse_lattice_is_the_dense_one(size):
    rng, keys = np.random.default_rng(size), np.array([0, 1, 3, 4, 9])
    p, found = rng.dirichlet([1] * 5), []
    for table in (Lattice(keys, size), SparseLattice(keys, size)):
        totals = table.counts @ keys
        coefficients = np.sin(totals[:, None, None] + keys[:, None] * [1, 2])
        found.append(
            [table.chances(p), table.first(p, coefficients), table.pair(p, coefficients, np.cos(totals))]
        )
    for dense, sparse in list(zip(*found, strict=True))[: 2 + (size > 1)]:
        np.testing.assert_allclose(sparse, dense, atol=1e-14)


def test_a_users_function_sees_turns_states_and_observations():
    def step_level(mask, turns, observations, token_rewards, states, tokens):
        assert all(((each >= 0) == mask).all() for each in (turns, observations, states, tokens))
        assert (states[:, 0] == states[0, 0]).all()
        returns = token_rewards[:, ::-1].cumsum(-1)[:, ::-1]
        opens = mask & (np.diff(turns, prepend=-1) != 0)
        alike = observations[..., None] == observations[opens]
        return mask * (returns - alike @ returns[opens] / alike.sum(-1).clip(1))

    whole, episode_level = (gigpo(1.0, weight, centred, False) for weight in (1.0, 0.0))
    method = Method(lambda *where: whole(*where) - episode_level(*where), clip=None)
    check(WORLDS["messages"], step_level, method, 2, "all-groups")


@settings(max_examples=40)
@given(
    spec=st.sampled_from(list(METHODS)),
    kind=st.sampled_from([World, Machine]),
    seed=st.integers(0, 10_000),
    rewards=st.sampled_from([(), (0.0, 1.0), (0.1, 0.2, 0.3, -0.3)]),
    old=st.sampled_from([None, "old"]),
)
def test_any_method_in_any_small_environment(spec, kind, seed, rewards, old):
    check(kind(seed, rewards=rewards, prompts=1), spec, METHODS[spec], current="new", old=old)
