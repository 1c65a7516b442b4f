"""`plan`'s figures against the exact truth of a model whose responses can be listed."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("transformers")

import rl4llm
from rl4llm.planning.intervals import Blocks
from tests.planning import listed
from tests.planning.listed import CUT, LENGTHS, correct, drawn, ended, intervals, truth

BOTH = (correct, ended)


@pytest.fixture(scope="module")
def large():
    return drawn(BOTH, 600, 8, 0)


@pytest.fixture(scope="module")
def small():
    return drawn(BOTH, 24, 8, 1)


def assert_near(found, exact):
    """Within twice the interval, which a right estimate leaves once in 10,000 times."""
    assert 2 * found.low - found.value <= exact <= 2 * found.high - found.value


def with_rewards(pool, change):
    entries = [replace(each, rewards=change(at, each.rewards)) for at, each in enumerate(pool.entries)]
    return replace(pool, entries=entries)


def test_every_figure_of_a_large_pool_is_near_the_truth(large):
    for row in rl4llm.plan(list(listed.FORMULAS), large, group_size=4).rows:
        for key, exact in truth(row.estimator, BOTH, 4).items():
            assert_near(intervals(row)[key], exact)
        assert row.useful_snr.low > 0
        assert row.prompts_per_step.value == pytest.approx(1 / row.useful_snr.value)


def test_the_estimates_are_the_means_over_pairs_of_prompts(small):
    row = rl4llm.plan("grpo", small, group_size=8, reward_weights=[0, 1]).rows[0]
    scores, rewards = np.array([small.gradients(x) for x in range(24)], float), small.rewards["ended"]
    weights = listed.FORMULAS["grpo"](rewards, small.lengths, None, None) / 8
    means = np.einsum("xi,xip->xp", weights, scores)
    true = np.einsum("xi,xip->xp", rewards - rewards.mean(1, keepdims=True), scores) / 7

    def pairs(a, b):
        return (a @ b.T)[~np.eye(24, dtype=bool)].mean()

    assert row.scale.value == pytest.approx(pairs(means, true) / pairs(true, true), rel=1e-4)
    assert row.variance.value == pytest.approx((means**2).sum(1).mean() - pairs(means, means), rel=1e-4)


def assert_covered(found, least):
    for figure in {key for _, key in found}:
        given, covered, width = np.array([each for key, each in found.items() if key[1] == figure]).T
        assert given.mean() > 0.5, figure
        assert np.nanmean(covered) >= least, figure
        assert np.nanmedian(width) < 1.6, figure


def test_intervals_cover_the_truth():
    assert_covered(listed.coverage((ended,), 32, 8, 25, names=("rloo", "grpo")), 0.84)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["two rewards, 64 × 16", "a rare reward, 64 × 16"])
def test_intervals_cover_the_truth_over_many_pools(case):
    rewards, prompts, rollouts, _ = listed.CASES[case]
    assert_covered(listed.coverage(rewards, prompts, rollouts, 100, names=("rloo", "grpo", "dapo")), 0.9)


@pytest.mark.parametrize("rank", [1, 3, 200])
@pytest.mark.parametrize("strength", [0, 2, 5])
def test_a_squared_norm_is_covered_at_any_strength(rank, strength):
    rng, blocks, hits = np.random.default_rng(0), Blocks(40), []
    mean = np.eye(rank)[0] * strength / 40**0.5
    for _ in range(200):
        vectors = mean + rng.normal(size=(40, rank))
        found = blocks.interval(blocks.pair_mean(vectors @ vectors.T), squared=True)
        hits.append(found.low <= mean @ mean <= found.high)
    assert np.mean(hits) >= 0.91


def test_no_signal_claims_none():
    pools, signs = listed.claims(32, 8, 20)
    assert pools <= 0.05
    assert signs <= 0.05
    found = rl4llm.plan("rloo", drawn([listed.coin], 32, 8, 0))
    row = found.to_dict()["rows"][0]
    assert row["scale"] is row["cosine"] is row["useful_snr"] is None
    assert "told from zero" in row["reason"]
    assert "This pool cannot tell" in str(found)
    assert found.signal.least_prompts_per_step > 5


@pytest.mark.parametrize("prompts", [1, 2, 3])
def test_too_few_prompts_give_no_figure(prompts):
    found = rl4llm.plan(["dapo", "rloo(control=best)"], drawn(BOTH, prompts, 4, 0))
    assert not any(each for row in found.rows for each in intervals(row).values())
    assert "too small to tell: errors come from the spread between at least 4 prompts" in str(found)


def test_a_constant_reward(small):
    found = rl4llm.plan(["grpo", "reinforce"], with_rewards(small, lambda *_: {"same": [0.1] * 8}))
    assert not found.signal.found
    assert found.tied == 1
    assert "same reward" in str(found)
    assert not any(intervals(found.rows[0]).values())
    assert found.rows[1].variance.low > 0


def test_reward_weights_and_what_ifs(large):
    found = rl4llm.plan("grpo", large, group_size=4)
    alone = rl4llm.plan("grpo", large, group_size=4, reward_weights={"ended": 0})
    what_ifs = {each.change: each for each in found.what_ifs}
    assert what_ifs["without ended"].useful_snr.value == pytest.approx(
        alone.rows[0].useful_snr.value, rel=1e-4
    )
    assert_near(alone.rows[0].useful_snr, truth("grpo", (correct,), 4)["useful_snr"])
    masked = truth("grpo(mask_truncated=true)", BOTH, 4)
    assert_near(what_ifs["truncated responses masked"].drift["length"], masked["drift.length"])
    gradients = [listed.gradient_of(listed.table(each)) for each in BOTH]
    for reward, own in zip(found.rewards, gradients, strict=True):
        assert_near(reward.gradient_share, own @ sum(gradients) / (sum(gradients) @ sum(gradients)))
    for split in found.splits[:2]:
        exact = [truth("grpo", BOTH, size)["useful_snr"] / size for size in (4, split.group_size)]
        assert_near(split.cost, exact[0] / exact[1])


def test_a_shorter_limit_has_the_drifts_of_that_limit(large):
    def cut(entry):
        inputs = {"prompts": [entry.prompt] * 8, "completion_ids": [each.ids[:2] for each in entry.responses]}
        return replace(entry, shorter={2: {each.__name__: each(**inputs) for each in BOTH}})

    what_if = rl4llm.plan("rloo", replace(large, entries=list(map(cut, large.entries))), 4).what_ifs[-1]
    g = listed.gradient_of(listed.table(correct) + 0.5 * (LENGTHS <= 2))
    assert what_if.change == "a limit of 2 tokens"
    assert what_if.useful_snr is None
    assert_near(what_if.drift["truncated"], g @ listed.gradient_of(CUT | (LENGTHS > 2)))
    assert_near(what_if.drift["length"], g @ listed.gradient_of(np.minimum(LENGTHS, 2)))


@pytest.mark.parametrize("rollouts", [4, 8])
def test_lattice_groups_are_used_whole(rollouts):
    pool = drawn(BOTH, 400, rollouts, 0, "lattice", 4)
    row = rl4llm.plan("rloo", pool).rows[0]
    for key, exact in truth("rloo", BOTH, 4, "lattice").items():
        assert_near(intervals(row)[key], exact)
    assert row.scale.low > 1
    with pytest.raises(rl4llm.Rl4llmError, match="only a whole one is a fair group"):
        rl4llm.plan("rloo", pool, group_size=2)


def test_a_control_keeps_the_mean_and_cuts_the_variance(large):
    plain, *others = rl4llm.plan(
        ["reinforce", "reinforce(control=best)", "reinforce(control=learned)"], large, 4
    ).rows
    for row in others:
        assert_near(row.scale, 1)
        assert row.variance.high < plain.variance.low
    assert plain.against_quietest.high < 1


def test_users_functions_give_their_catalogue_twins(small):
    def advantage(rewards):
        return (rewards - rewards.mean()) * 4 / 3

    def loss(logprobs, mask, advantages):
        return -(advantages[:, None] * logprobs * mask).sum() / mask.sum()

    rows = rl4llm.plan([advantage, "rloo", loss, "dapo"], small, group_size=4, reward_weights=[0.1, 1]).rows
    for own, twin in (rows[:2], rows[2:]):
        for key, found in intervals(twin).items():
            assert vars(intervals(own)[key]) == pytest.approx(vars(found), rel=1e-3), key


def test_none_adds_nothing_and_a_response_with_no_reward_gets_no_gradient(small):
    def blanked(value):
        return lambda at, own: {**own, "ended": [value] * 8} if at % 2 else own

    none, zero = (rl4llm.plan("grpo", with_rewards(small, blanked(each))).rows[0] for each in (None, 0.0))
    assert none == zero
    holes = with_rewards(small, lambda at, own: {"correct": [None, *own["correct"][1:]]})
    rest = with_rewards(small, lambda at, own: {"correct": own["correct"][1:]})
    rest = replace(
        rest, entries=[replace(e, responses=e.responses[1:], stored=e.stored[1:]) for e in rest.entries]
    )
    with_holes, without = rl4llm.plan("group-mean", holes, 8), rl4llm.plan("group-mean", rest, 7)
    assert with_holes.rows[0].variance.value == pytest.approx(
        without.rows[0].variance.value * (7 / 8) ** 2, rel=1e-4
    )
    assert "24 responses got None from every reward" in str(with_holes)


def test_all_is_what_a_pool_can_serve():
    found = rl4llm.plan("all", drawn(BOTH, 8, 4, 0))
    assert len(found.rows) >= 40
    assert {"gae", "top-entropy"} <= set(found.refused)


def per_token(rewards, logprobs):
    return rewards[:, None] * np.arange(logprobs.shape[1])


def running(rewards, seen=[]):  # noqa: B006
    seen.append(rewards.mean())
    return rewards - np.mean(seen)


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        ("gae", {}, "gae needs a critic"),
        ("top-entropy", {}, "top-entropy needs the entropy"),
        ("grpo(entropy_bonus=0.1)", {}, "needs the gradient of the entropy"),
        (per_token, {}, "per_token needs each token's own gradient"),
        (running, {}, "running needs the history of a run"),
        ("rloo", {"group_size": 9}, "--rollouts 9 or more"),
        ("rloo", {"group_size": 1}, "undefined at G = 1"),
        ("rloo", {"reward_weights": [1]}, "give one for each"),
        ("rloo", {"reward_weights": {"corect": 1}}, "did you mean correct"),
    ],
)
def test_refusals(small, estimator, options, message):
    with pytest.raises(rl4llm.Rl4llmError, match=message):
        rl4llm.plan(estimator, small, **options)


def test_rows_of_different_batches_are_not_ranked(small):
    rows = rl4llm.plan(["dapo", "dapo(groups_per_batch=1)", "rloo"], small, reward_weights=[0, 1]).rows
    assert [row.groups_per_batch for row in rows] == ["inf", 1, None]
    assert [row.against_quietest is not None for row in rows] == [True, False, True]
