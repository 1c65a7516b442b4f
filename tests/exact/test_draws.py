"""Stratified and lattice groups: the sampler, and the exact routes against a brute force of their own."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest

import rl4llm
from rl4llm.core.draws import pick, points
from rl4llm.core.policy import Policies
from rl4llm.estimators.advantages.base import Advantage, Structure
from rl4llm.estimators.catalogue import CATALOGUE, turns
from rl4llm.exact.results import NoRoute
from tests import oracle

DRAWS = ("stratified", "lattice")
OWN = {
    "pass@k": {"k": 2},
    "gae": {"lam": 0.6},
    "top-entropy": {"share": 0.6},
    "dapo-overlong": {"buffer": 1.5},
}
BASIC = ("reinforce", "rloo", "grpo", "dapo", "dapo-dynamic", "gae", "reinforce++-baseline")


def group_chances(lows, widths, luck, members, draw):
    """Of each ordered group: over every way to hand out the strata, the room that is left for the offsets."""
    size, total = members.shape[1], 0.0
    for strata in itertools.permutations(range(size)):
        low, high = ((size * end[members] - strata).clip(0, 1) for end in (lows, lows + widths))
        total += (high - low).prod(-1) if draw == "stratified" else (high.min(-1) - low.max(-1)).clip(0)
    return total * luck[members].prod(-1) / len(list(itertools.permutations(range(size))))


def brute_force(task, name, size, policies, **options):
    """Every ordered group, with each loss as the oracle writes it. Its cases are in token order."""
    torch, cases, groups = oracle.torch, oracle.cases_of(task), []
    widths = cases.at(torch.tensor(np.array(policies.sampler.logits)).log_softmax(-1)).sum(-1).exp().numpy()
    repeats, lows = task.outcomes.shape[-1], np.zeros(len(widths))
    for prompt in range(task.n_prompts):
        own = np.flatnonzero(cases.prompts == prompt)
        lows[own] = (widths[own][::repeats].cumsum() - widths[own][::repeats]).repeat(repeats)
        members = np.array(list(itertools.product(own, repeat=size)))
        chances = group_chances(lows, widths, cases.luck.numpy(), members, policies.draw)
        assert chances.sum() == pytest.approx(1)
        if name == "dapo-dynamic":
            chances *= np.ptp(cases.paid.sum(-1).numpy()[members], axis=-1) > 0
        members, chances = members[chances > 1e-14], chances[chances > 1e-14]
        groups.append((torch.tensor(members), torch.tensor(chances / chances.sum())))
    often = torch.cat([each * weight for (_, each), weight in zip(groups, task.prompt_weights, strict=True)])
    large = "groups_per_batch" not in options and (
        torch.cat([each for each, _ in groups]),
        often / often.sum(),
    )
    means, variances = [], []
    for members, chances in groups:
        gradients = oracle._gradients(task, name, options, policies, cases, members[:, None], large)
        means.append(torch.tensordot(chances, gradients, 1))
        variances.append(chances @ ((gradients - means[-1]) ** 2).sum((1, 2)))
    return torch.stack(means).numpy(), torch.stack(variances).numpy()


def agree(kind, name, draw, size=3, stale=False, **options):
    task = oracle.random_task(kind, 5)
    policies = replace(oracle.random_policies(task, 5, stale, stale), draw=draw)
    options = OWN.get(name, {}) | options
    found = rl4llm.moments(
        task, rl4llm.estimator(name, **options), group_size=size, at=policies, route="exact"
    )
    mean, variance = brute_force(task, name, size, policies, **options)
    np.testing.assert_allclose(found.mean, mean, rtol=1e-9, atol=1e-10)
    np.testing.assert_allclose(found.variance, variance, rtol=1e-9, atol=1e-11)
    return found


def test_rloo_on_a_lattice_has_the_published_values():
    rows = rl4llm.compare("rloo", draw="lattice").rows[:4]
    assert all(row.exact and row.draw == "lattice" and row.headroom is None for row in rows)
    assert [row.scale for row in rows] == pytest.approx(
        [1.1089643, 1.1441959, 1.1122100, 1.1446746], abs=1e-7
    )
    assert [row.cosine for row in rows] == pytest.approx(
        [0.9954804, 0.9966584, 0.9986079, 0.9996440], abs=1e-7
    )
    assert [row.variance for row in rows] == pytest.approx(
        [0.0084747, 0.01780676, 0.03830355, 0.02884449], abs=1e-8
    )
    assert [row.draw_gain for row in rows] == pytest.approx([1.18, 2.47, 1.44, 1.96], abs=5e-3)


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("kind", oracle.KINDS)
def test_every_kind_of_task(kind, draw):
    for name in BASIC:
        agree(kind, name, draw, stale=kind == "eos")


@pytest.mark.slow
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("name", [name for name in CATALOGUE if name not in (*turns.ENTRIES, "james-stein")])
def test_every_entry_on_stale_samples(name, draw):
    agree("eos", name, draw, stale=True)


@pytest.mark.slow
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(
    "options",
    [
        {"kl": "k1-reward", "beta": 0.3},
        {"kl": "full-loss", "beta": 0.3, "entropy_bonus": 0.2},
        {"groups_per_batch": 1},
        {"mask_truncated": True},
        {"mask_truncated": True, "groups_per_batch": 1},
    ],
    ids=str,
)
def test_options_of_the_loss(options, draw):
    for name in ("rloo", "dapo", "reinforce++"):
        agree("eos", name, draw, size=4, **options)


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("name", ["rloo", "group-mean", "value-baseline", "other-prompts"])
def test_linear_advantages_need_no_classes(name, stale, monkeypatch):
    monkeypatch.setattr("rl4llm.exact.draws.strata.MAX_MIXES", 0)
    found = agree("real", name, "stratified", 4, stale, kl="k3-loss", beta=0.2, ratio="token")
    assert found.route == "strata"


def test_james_stein_is_sampled_since_its_large_batch_is_worked_out_for_independent_groups():
    row = rl4llm.compare("james-stein", draw="lattice", length=2, samples=32).rows[-1]
    assert (row.exact, row.groups_per_batch) == (False, 32)


def first_is_the_baseline(rewards):
    return rewards - rewards[0]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_function_of_the_order_is_averaged_over_the_shuffle_or_else_sampled(draw):
    # Averaged over the shuffle, it has the mean of r − r̄.
    task = rl4llm.make_task(vocab=3, length=2, targets=[1])
    at = rl4llm.stale_policies(task, draw=draw)
    own, centred = (
        rl4llm.moments(task, each, group_size=3, at=at) for each in (first_is_the_baseline, "group-mean")
    )
    assert own.exact
    np.testing.assert_allclose(own.mean, centred.mean, atol=1e-14)
    assert own.variance > 1.1 * centred.variance
    assert not rl4llm.moments(task, first_is_the_baseline, group_size=12, at=at, samples=16).exact


@pytest.mark.parametrize("draw", DRAWS)
def test_an_unmarked_function_that_ignores_the_order_is_exact(draw):
    own, centred = rl4llm.compare(
        [lambda rewards: rewards - rewards.mean(), "group-mean"], draw=draw, length=3
    ).cells
    assert own.overall.exact
    assert own.overall.variance == pytest.approx(centred.overall.variance, rel=1e-12)


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("beta", [0.05, 0.01])
def test_a_fixed_baseline_stays_unbiased_where_failures_are_too_rare_for_a_float_to_place(draw, beta):
    for row in rl4llm.compare("value-baseline", draw=draw, at=f"optimal:{beta}", length=3).rows:
        assert (row.exact, row.scale, row.cosine) == (
            True,
            pytest.approx(1, abs=1e-9),
            pytest.approx(1, abs=1e-9),
        )


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(("task", "size"), [("default", 8), ("tool", 3), ("calibration", 2)])
def test_the_sampler_draws_what_the_exact_routes_sum(task, size, draw):
    for row in rl4llm.compare("rloo", task, draw=draw, samples=3000, group_size=size).rows:
        assert row.exact
        for name in ("scale", "variance"):
            assert abs(row.sampled[name] - getattr(row, name)) < 4.5 * row.sampled["stderr"][name]


def test_a_task_that_cannot_be_listed_is_sampled_and_says_what_would_be_exact():
    row = rl4llm.compare("reinforce", "chain", length=64, draw="lattice", samples=512).row("reinforce")
    assert (row.exact, row.exact_if) == (False, "--length 4")
    assert abs(row.scale - 1) < 4 * row.stderr["scale"]
    assert row.stderr["draw_gain"] > 0


def test_no_route_for_independent_groups_takes_dependent_ones():
    task = rl4llm.make_task(vocab=2, length=2, targets=[1])
    at = replace(Policies.fresh(task.reference, task.reference), draw="lattice")
    for route in ("listed", "all-groups"):
        with pytest.raises(NoRoute, match="not independent"):
            rl4llm.moments(task, "rloo", group_size=2, at=at, route=route)


@pytest.mark.parametrize("draw", DRAWS)
def test_each_group_has_one_point_in_each_stratum(draw):
    found = points(draw, (2000, 4), np.random.default_rng(0))
    assert (np.sort(found * 4).astype(int) == np.arange(4)).all()
    assert np.abs(found.mean(0) - 0.5).max() < 0.03
    assert (np.ptp(found * 4 % 1, axis=-1).max() < 1e-12) == (draw == "lattice")


@pytest.mark.parametrize("probs", [[0.5, 0.5], [0.25, 0.0, 0.7, 0.05]])
def test_long_responses_do_not_run_out_of_bits(probs):
    # Halving an interval uses up a float's bits in 53 steps, after which every token would be the first.
    rng, table = np.random.default_rng(0), np.tile(probs, (500, 8, 1))
    point, tokens = points("lattice", (500, 8), rng), []
    for _ in range(200):
        token, point = pick(point, table, rng.random(point.shape))
        tokens.append(token)
    late = np.array(tokens[100:])
    assert np.bincount(late.ravel()) / late.size == pytest.approx(probs, abs=4e-3)
    assert (late[1:] == late[:-1]).mean() == pytest.approx(np.dot(probs, probs), abs=4e-3)


@dataclass(frozen=True)
class LateLeaveOneOut(Advantage):
    """RLOO's baseline once the prefix lies inside one stratum, and a fixed level before."""

    level: float
    structure = Structure(frozenset({"distributions", "tokens"}), separable=True)

    def __call__(self, batch):
        size, probs = batch.rewards.shape[-1], np.exp(batch.distributions[..., 2, :])
        own, below = (
            np.take_along_axis(each, batch.tokens.clip(0)[..., None], -1)[..., 0]
            for each in (probs, probs.cumsum(-1) - probs)
        )
        width = own.cumprod(-1) / own
        low = (width * below).cumsum(-1) - width * below
        inside = np.floor(size * low + 1e-12) >= np.ceil(size * (low + width) - 1e-12) - 1
        others = (batch.rewards.sum(-1, keepdims=True) - batch.rewards) / (size - 1)
        return batch.rewards[..., None] - np.where(inside, others[..., None], self.level)


def test_baselines_that_keep_the_gain_without_the_bias():
    late = rl4llm.Estimator(LateLeaveOneOut(rl4llm.metrics.expected_reward(rl4llm.make_task()).mean()))
    found = rl4llm.compare([late, "other-prompts", "rloo"], draw="stratified")
    assert [cell.overall.useful_snr for cell in found.cells] == pytest.approx([0.946, 1.079, 0.876], abs=5e-4)
    for row in found.rows[:10]:
        assert (row.exact, row.scale, row.cosine) == (True, pytest.approx(1), pytest.approx(1))
