"""A control changes the variance and no mean, and a learner finds most of what there is to gain."""

from dataclasses import replace

import numpy as np
import pytest

import rl4llm
from rl4llm.core.policy import Policies
from rl4llm.errors import UsageError
from rl4llm.estimators.batch import Batch, Group
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.control import Table, reward_range
from rl4llm.estimators.learner import Learner, evidence, fitted
from tests import oracle

torch = pytest.importorskip("torch")

DEFAULT = rl4llm.make_task("default")
TINY = rl4llm.make_task("eos", vocab=3, length=2, targets=[0, 1])
LEAST = 0.00479311
TABLE = [0.3, -0.2, 0.5]


def variance(task, estimator, size=8):
    row = rl4llm.compare(estimator, task, group_size=size).rows[-1]
    assert row.exact
    return row.variance


def batches(estimator, task, size, count, seed=0, groups=1):
    bound = BoundEstimator(estimator, task, Policies.fresh(task.reference, task.reference))
    rng = np.random.default_rng(seed)
    return [bound.batch(bound.drawn(groups, size, rng)) for _ in range(count)]


def step(learner, estimator, batch):
    batch = learner.supply(batch)
    weighed = estimator.weigh(batch)
    learner.learn(batch, weighed)
    return weighed


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("kind", ["eos", "levels", "real", "dense", "random", "shared"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rloo", {}),
        ("grpo", {"kl": "k3-loss", "beta": 0.2}),
        ("dapo", {"mask_truncated": True}),
        ("dapo-dynamic", {}),
        ("gae", {"kl": "k1-reward", "beta": 0.2}),
        ("james-stein", {}),
    ],
)
def test_a_table_against_brute_force_keeps_the_mean(name, options, kind, stale):
    task = oracle.random_task(kind, 8)
    policies = oracle.random_policies(task, 8, stale, tempered=stale)
    found, plain = (
        rl4llm.moments(
            task, rl4llm.estimator(name, control=each, **options), group_size=3, at=policies, route="exact"
        )
        for each in (TABLE, None)
    )
    _, expected = oracle.brute_force(task, name, 3, policies, control=TABLE, **options)
    np.testing.assert_allclose(found.mean, plain.mean, atol=1e-12)
    np.testing.assert_allclose(found.variance, expected, rtol=1e-9, atol=1e-12)


def test_the_known_best_table_has_the_least_variance():
    spelling = "reinforce(control=[0.1183, 0.1800, 0.1979, 0.2036, 0.2031, 0.1988, 0.1947, 0.1923])"
    assert variance(DEFAULT, spelling) == pytest.approx(LEAST, rel=1e-6)


def test_a_table_counts_right_answers_whatever_they_pay():
    moved = TINY.shifted(offset=2, scale=3)
    tripled = rl4llm.estimator("rloo", control=3 * np.array(TABLE))
    assert variance(moved, tripled, 3) == pytest.approx(9 * variance(TINY, f"rloo(control={TABLE})", 3))


def leave_one_out(logprobs, mask, rewards, group_size):
    groups = rewards.view(-1, group_size)
    others = (groups.sum(1, keepdim=True) - groups) / (group_size - 1)
    return -((groups - others).view(-1) * (logprobs * mask).sum(1)).mean()


def on_logits(logits, token_ids, mask, rewards, group_size):
    logprobs = logits.log_softmax(-1).gather(-1, token_ids[..., None])[..., 0]
    return leave_one_out(logprobs, mask, rewards, group_size)


@pytest.mark.parametrize("control", [TABLE, "learned", "best"])
@pytest.mark.parametrize("own", [leave_one_out, on_logits, lambda r: (r - r.mean()) * len(r) / (len(r) - 1)])
def test_users_functions_and_losses_take_a_control(own, control):
    ours, theirs = (variance(TINY, rl4llm.estimator(each, control=control), 3) for each in (own, "rloo"))
    # Where every group is weighed, `best` is fitted to samples.
    assert ours == pytest.approx(theirs, rel=1e-3 if control == "best" else 1e-9)


def test_a_table_of_lengths_keeps_the_mean_and_reads_only_the_others():
    table = Table((*TABLE, 0.4, 0.1, -0.3), length=1.5)
    with_it, plain = (
        rl4llm.moments(TINY, rl4llm.estimator("opo", control=x), group_size=3) for x in (table, None)
    )
    np.testing.assert_allclose(with_it.mean, plain.mean, atol=1e-13)
    group = Group(np.array([1.0, 0.0, 0.5]), np.array([1, 2, 4]), np.ones(1), 3)
    # The first response's others have a mean reward of 1/4, half way to the second knot, and a length of 3.
    assert table.of_group(group)[0] == pytest.approx((0.3 - 0.2) / 2 + (0.4 + 0.1) / 2 * (3 / 1.5 - 1))
    np.testing.assert_allclose(table.features(group) @ table.values, table.of_group(group))


@pytest.mark.parametrize("name", ["steps-dense", "tool", "guess", "calibration"])
def test_the_range_of_rewards_is_that_of_the_listed_responses(name):
    from rl4llm.core.rollouts import listing

    task = rl4llm.make_task(name, **({"vocab": 3, "length": 4} if name == "steps-dense" else {}))
    every = listing(task, outcomes=True)
    rewards = every.rewards[every.probs(task.reference) > 0]
    assert reward_range(task) == pytest.approx((rewards.min(), rewards.max()))


@pytest.mark.parametrize("name", ["rloo", "grpo", "reinforce"])
def test_the_table_learned_at_a_fixed_policy_is_nearly_the_best(name):
    plain, learned, best = (
        variance(DEFAULT, f"{name}(control={each})") for each in ("none", "learned", "best")
    )
    assert best <= learned
    assert (plain - learned) / (plain - best) > 0.97


def test_a_learner_with_small_batches_wins_four_fifths_of_the_headroom():
    estimator = rl4llm.estimator("rloo", control="learned")
    learner, found = Learner(estimator, 8), []
    for index, batch in enumerate(batches(estimator, DEFAULT, 8, 120)):
        step(learner, estimator, batch)
        if index >= 20 and index % 10 == 0:
            found.append(variance(DEFAULT, replace(estimator, control=learner.table())))
    plain = variance(DEFAULT, "rloo")
    assert (plain - np.mean(found)) / (plain - LEAST) > 0.8


def test_a_steps_weights_are_those_of_the_table_from_before_it():
    estimator = rl4llm.estimator("grpo", control="learned(lengths=true)")
    learner = Learner(estimator, 3)
    first, *later = batches(estimator, TINY, 3, 6, groups=2)
    np.testing.assert_array_equal(
        step(learner, estimator, first).tokens, estimator.without_control.weigh(first).tokens
    )
    for batch in later:
        before = replace(estimator, control=learner.table())
        assert any(before.control.values)
        np.testing.assert_allclose(
            step(learner, estimator, batch).tokens, before.weigh(batch).tokens, atol=1e-14
        )
        means = (rl4llm.moments(TINY, each, group_size=3).mean for each in (before, "grpo"))
        np.testing.assert_allclose(*means, atol=1e-13)


def test_what_is_learned_does_not_depend_on_the_baselines_that_were_subtracted():
    estimator = rl4llm.estimator("dapo-dynamic", control="learned")
    (batch,) = batches(estimator, TINY, 4, 1, groups=6)
    supplied = replace(batch, baselines=np.random.default_rng(0).normal(size=batch.rewards.shape))
    (ours, norms), (plain, _) = (evidence(each, estimator.weigh(each), True) for each in (supplied, batch))
    np.testing.assert_allclose(ours * norms, plain * norms, atol=1e-13)


def test_a_saved_learner_goes_on_as_it_would_have(tmp_path):
    estimator = rl4llm.estimator("rloo", control="learned(decay=0.7)")
    whole, resumed, given = Learner(estimator, 4), Learner(estimator, 4), batches(estimator, DEFAULT, 4, 8)
    for batch in given[:4]:
        step(whole, estimator, batch)
    np.savez(tmp_path / "state.npz", **whole.state)
    with np.load(tmp_path / "state.npz") as saved:
        resumed.load(saved)
        with pytest.raises(UsageError, match="another group size"):
            Learner(estimator, 5).load(saved)
    for batch in given[4:]:
        np.testing.assert_array_equal(
            step(whole, estimator, batch).tokens, step(resumed, estimator, batch).tokens
        )


def test_learners_side_by_side_share_nothing():
    estimator, rng = rl4llm.estimator("rloo", control="learned(lengths=true)"), np.random.default_rng(0)
    both, apart = Learner(estimator, 4, shape=(2,)), [Learner(estimator, 4) for _ in range(2)]
    for scale in (1, 3, 2):
        rewards, lengths = scale * rng.normal(size=(2, 5, 4)), rng.integers(1, 9, (2, 5, 4))
        both.update(rewards, lengths, rewards)
        for index, learner in enumerate(apart):
            learner.update(rewards[index], lengths[index], rewards[index])
            np.testing.assert_allclose(
                both.baselines(rewards, lengths)[index], learner.baselines(rewards[index], lengths[index])
            )


def test_what_was_learned_survives_a_wider_range_of_rewards():
    estimator, rng = rl4llm.estimator("rloo", control="learned(decay=1)"), np.random.default_rng(0)
    learner, rewards = Learner(estimator, 8), rng.random((4000, 8))
    others = (rewards.sum(-1, keepdims=True) - rewards) / 7
    learner.update(rewards, np.ones(rewards.shape), 0.5 - others)
    learner.update(np.array([[-1.0, *[0.5] * 6, 2.0]]), np.ones((1, 8)), np.zeros((1, 8)))
    assert (learner.table().low, learner.table().high) == (-1, 2)
    np.testing.assert_allclose(learner.baselines(rewards, np.ones(rewards.shape)), 0.5 - others, atol=0.1)


def test_a_table_is_fitted_from_one_batch_with_or_without_log_probabilities():
    estimator = rl4llm.estimator("rloo", control="learned")
    (drawn,) = batches(estimator, DEFAULT, 8, 1, groups=300)
    full, bare = (
        variance(DEFAULT, replace(estimator, control=fitted(estimator, each)))
        for each in (drawn, Batch(drawn.mask, drawn.rewards))
    )
    assert full < 1.05 * LEAST < bare < variance(DEFAULT, "rloo")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"control": "bets"}, "did you mean best"),
        ({"control": "learned(decay=2)"}, "at most 1"),
        ({"control": "learned(rate=2)"}, "option of learned"),
        ({"control": "0.1,0.2"}, "a group of 8 needs 8"),
        ({"control": 0.3}, "list of numbers"),
        ({"control": [[0.1], [0.2, 0.3]]}, "number"),
        ({"control": [float("nan")] * 8}, "finite number"),
        ({"control": "table(values=[1], low=0)"}, "both low and high"),
        ({"control": "best", "top_k": 2}, "never draws some tokens"),
    ],
)
def test_a_bad_control_names_its_cause(options, message):
    with pytest.raises(UsageError, match=message):
        rl4llm.compare("rloo", **options)
