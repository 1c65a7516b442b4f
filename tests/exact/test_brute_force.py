"""Every exact route against tests/oracle.py."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rl4llm
from rl4llm.estimators.aggregations import AGGREGATIONS
from rl4llm.estimators.catalogue import CATALOGUE, turns
from rl4llm.estimators.kl import KINDS as KL_KINDS
from rl4llm.estimators.ratios import RATIOS
from rl4llm.exact.results import NoRoute
from rl4llm.plumbing.spelling import name_of
from tests import oracle
from tests.exact.tiers import mostly_slow
from tests.oracle import KINDS, SURROGATES, brute_force, random_policies, random_task

seeds, kinds, sizes = st.integers(0, 10_000), st.sampled_from(KINDS), st.integers(2, 3)
OWN = {
    "pass@k": {"k": 2},
    "gae": {"lam": 0.6, "noise": 0.3},
    "top-entropy": {"share": 0.6},
    "dapo-overlong": {"buffer": 1.5},
}
CORRECTIONS = ("sequence", "truncated(cap=1.3)", "geometric-mask(floor=0.8, cap=1.1)")
# The entries for agents' turns have a brute force of their own, in tests/episodes.py.
ONE_TURN = [name for name in CATALOGUE if name not in turns.ENTRIES]
names = st.sampled_from(ONE_TURN)


def agree(task, name, size, policies, route="exact", **options):
    options = OWN.get(name, {}) | options
    found = rl4llm.moments(task, rl4llm.estimator(name, **options), group_size=size, at=policies, route=route)
    mean, variance = brute_force(task, name, size, policies, **options)
    assert found.exact
    np.testing.assert_allclose(found.mean, mean, rtol=1e-9, atol=1e-10)
    np.testing.assert_allclose(found.variance, variance, rtol=1e-9, atol=1e-12)
    return found


@pytest.mark.parametrize("name", mostly_slow(ONE_TURN, "rloo", "grpo", "gae", "reinforce++"))
@settings(max_examples=2)
@given(seed=seeds, size=sizes)
def test_every_entry_on_policy_on_every_kind_of_task(name, seed, size):
    for kind in KINDS:
        task = random_task(kind, seed)
        agree(task, name, size, random_policies(task, seed))


@pytest.mark.parametrize("kl", mostly_slow(KL_KINDS, "k3-loss"))
@settings(max_examples=40)
@given(name=names, kind=kinds, seed=seeds, size=sizes, stale=st.booleans(), bonus=st.sampled_from([0, 0.2]))
def test_each_kl_term(kl, name, kind, seed, size, stale, bonus):
    task = random_task(kind, seed)
    agree(task, name, size, random_policies(task, seed, stale), kl=kl, beta=0.3, entropy_bonus=bonus)


@pytest.mark.parametrize("name", RATIOS)
def test_every_ratio_rule_has_an_oracle(name):
    assert name in map(name_of, SURROGATES), f"write {name}'s loss in tests/oracle.py"


@pytest.mark.parametrize("name", ONE_TURN)
def test_every_entry_with_its_own_rule_on_stale_tempered_samples(name):
    task = random_task("eos", 5)
    agree(task, name, 3, random_policies(task, 5, stale=True, tempered=True))


@pytest.mark.parametrize("ratio", mostly_slow(SURROGATES, *list(SURROGATES)[1:3]))
@settings(max_examples=20)
@given(
    name=names,
    kind=kinds,
    seed=seeds,
    size=sizes,
    aggregation=st.sampled_from(list(AGGREGATIONS)),
    extra=st.sampled_from([{}, {}, *({"correction": each} for each in CORRECTIONS)]),
    kl=st.sampled_from([{}, {"kl": "k3-loss", "beta": 0.2}]),
)
def test_each_ratio_rule_on_stale_tempered_samples(ratio, name, kind, seed, size, aggregation, extra, kl):
    task = random_task(kind, seed)
    policies = random_policies(task, seed, stale=True, tempered=True)
    agree(task, name, size, policies, ratio=ratio, aggregation=aggregation, **extra, **kl)


@pytest.mark.parametrize(
    "name", mostly_slow(["dapo", "dapo-dynamic", "cispo", "reinforce++", "reinforce++-baseline"], "dapo")
)
@settings(max_examples=8)
@given(kind=st.sampled_from(["binary", "eos", "levels", "random", "shared"]), seed=seeds, stale=st.booleans())
def test_a_batch_of_two_groups(name, kind, seed, stale):
    task = random_task(kind, seed)
    agree(task, name, 2, random_policies(task, seed, stale), groups_per_batch=2)


@pytest.mark.parametrize("name", ["dapo", "reinforce++"])
def test_a_batch_of_three_groups(name):
    task = rl4llm.custom_task(lambda x, y: len(y) == x + 1, vocab=2, length=2, eos=1, prompts=2)
    agree(task, name, 2, random_policies(task, 0), groups_per_batch=3)


@pytest.mark.parametrize(
    "name", mostly_slow(["dapo", "dapo-dynamic", "reinforce++", "reinforce++-baseline"], "dapo")
)
def test_batches_tend_to_the_limit_as_one_over_their_size(name):
    length = 3 if "dapo" in name else 2
    task = rl4llm.custom_task(lambda x, y: len(y) == x + 1, vocab=2, length=length, eos=1, prompts=2)
    few, more, limit = (
        rl4llm.moments(task, rl4llm.estimator(name, groups_per_batch=n), group_size=2, route="exact").mean
        for n in (12, 24, np.inf)
    )
    assert np.abs(2 * more - few - limit).max() < 0.1 * np.abs(more - limit).max()


@pytest.mark.parametrize("name", ["reinforce++", "reinforce++-baseline"])
@pytest.mark.parametrize("aggregation", ["batch-mean", "response-mean"])
def test_whitening_in_a_large_batch_is_exact_with_any_reward(name, aggregation):
    options = {"kl": "k1-reward", "beta": 0.3, "aggregation": aggregation}
    for kind in KINDS:
        task = random_task(kind, 2)
        agree(task, name, 2, random_policies(task, 2), **options)
    long = rl4llm.make_task("steps-dense", length=400).shifted(100)
    found = rl4llm.moments(long, rl4llm.estimator(name, **options), at=rl4llm.optimal_policy(long, 0.5))
    assert found.route == "moments"


@pytest.mark.parametrize("route", ["listed", "all-groups"])
@pytest.mark.parametrize("name", ["rloo", "grpo", "dapo", "gae", "opo"])
def test_the_fallback_routes(route, name):
    task = random_task("eos", 3)
    found = agree(task, name, 3, random_policies(task, 3, tempered=True), route, kl="full-loss", beta=0.4)
    assert route.replace("-", " ") in found.route


def first_of_the_best(rewards, lengths):
    rewards[np.argmax(rewards)] += 1 / lengths[0]
    return rewards - rewards[-1]


@rl4llm.symmetric
def short_is_better(rewards, lengths):
    return rewards / lengths - np.median(rewards)


@pytest.mark.parametrize("function", mostly_slow([first_of_the_best, short_is_better], first_of_the_best))
@settings(max_examples=15)
@given(kind=kinds, seed=seeds, size=sizes, stale=st.booleans())
def test_users_functions_whether_or_not_order_matters(function, kind, seed, size, stale):
    task = random_task(kind, seed)
    agree(task, function, size, random_policies(task, seed, stale), ratio="clip")


@settings(max_examples=30)
@given(kind=kinds, seed=seeds, beta=st.sampled_from([0, 0.4]), bonus=st.sampled_from([0, 0.2]))
def test_the_true_gradient(kind, seed, beta, bonus):
    task = random_task(kind, seed)
    policy = random_policies(task, seed).current
    found = rl4llm.true_gradient(task, policy, beta=beta, entropy_bonus=bonus)
    np.testing.assert_allclose(found, oracle.true_gradient(task, policy, beta, bonus), atol=1e-13)


def test_the_oracle_tells_estimators_apart():
    task = random_task("eos", 1)
    policies = random_policies(task, 1)
    mean, _ = brute_force(task, "grpo", 3, policies)
    assert np.abs(rl4llm.moments(task, "dapo", group_size=3, at=policies).mean - mean).max() > 1e-3


def test_exact_is_refused_where_there_is_no_route():
    with pytest.raises(NoRoute, match="too many"):
        rl4llm.moments(rl4llm.make_task("reward-model"), "grpo", route="exact")
