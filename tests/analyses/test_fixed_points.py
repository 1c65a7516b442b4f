import numpy as np
import pytest
from scipy.special import softmax

import rl4llm
from rl4llm import metrics
from rl4llm.errors import UsageError

TASK = rl4llm.default_testbed()


def overall(name, task=TASK, **options):
    return rl4llm.fixed_point(name, task, **options).row(name)


@pytest.mark.parametrize(
    ("kl", "expected"),
    [
        ("k3-loss", (0.729791, 1.065287)),
        ("k3-sequence-loss", (0.709538, 0.564821)),
        ("k1-reward", (0.636423, 0.288560)),
    ],
)
def test_known_resting_points(kl, expected):
    row = overall("rloo", kl=kl)
    assert row.converged
    assert (row.reward, row.kl_to_ref) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("kl", ["k2-loss", "k3-loss"])
def test_per_token_terms_rest_where_theory_says(kl):
    policy = rl4llm.fixed_point("rloo", TASK, kl=kl).policies["rloo"]
    worth = metrics.action_values(TASK, metrics.node_values(TASK, policy))
    if kl == "k2-loss":
        np.testing.assert_allclose(
            policy.probs, softmax(TASK.reference.logprobs + worth / 0.5, -1), atol=1e-10
        )
    else:
        assert np.ptp(0.5 * TASK.reference.probs / policy.probs + worth, axis=-1).max() < 1e-9


@pytest.mark.parametrize("task", ["eos", "steps-dense", "calibration-binary", "loglinear", "shared-policy"])
@pytest.mark.parametrize(("name", "kl"), [("rloo", "k2-loss"), ("dr-grpo", "k3-loss"), ("gae", "k1-reward")])
def test_the_engines_mean_vanishes_at_rest(task, name, kl):
    task = rl4llm.make_task(task, **({"length": 3} if task in ("eos", "steps-dense") else {}))
    found = rl4llm.fixed_point(name, task, kl=kl, beta=0.3)
    policy = found.policies[name]
    mean = rl4llm.moments(task, rl4llm.estimator(name, kl=kl, beta=0.3), at=policy).mean
    assert found.row(name).converged
    assert found.row(name).kl_to_ref > 1e-3
    assert np.abs(policy.combine(mean, task.prompt_weights)).max() < 1e-9


def test_a_tiny_beta_rests_at_the_optimum():
    row = overall("rloo", beta=1e-4)
    assert row.converged
    assert (row.reward, row.kl_to_ref, row.kl_to_optimal) == pytest.approx((1, 1.723153, 0), abs=1e-6)


def test_a_mere_rescaling_of_beta_is_recognised():
    def halved(rewards):
        return rewards / 2

    one_token = rl4llm.default_testbed(length=1, concentration=2.0)
    row = rl4llm.fixed_point(halved, one_token, kl="k2-loss", beta=0.5).row("halved")
    assert row.kl_to_optimal > 0.01
    assert (row.nearest_beta, row.kl_to_nearest) == pytest.approx((1.0, 0), abs=1e-8)
    assert overall("rloo", kl="k3-loss").kl_to_nearest > 0.1


def test_several_roots_are_reported():
    row = rl4llm.fixed_point("grpo", rl4llm.default_testbed(targets=[1]), kl="k2-loss", group_size=64).rows[0]
    assert row.reward == pytest.approx(0.5857, abs=1e-4)
    assert sorted(root["reward"] for root in row.other_roots) == pytest.approx([0.9673, 0.99986], abs=1e-4)
    assert "several roots" in row.note


@pytest.mark.parametrize("options", [{"beta": 0}, {"kl": "k1-loss"}])
def test_with_nothing_to_hold_it_back_the_limit_is_on_the_boundary(options):
    row = overall("rloo", **options)
    assert (row.converged, row.boundary) == (False, True)
    assert row.reward > 0.999
    assert "boundary" in row.note


def test_no_route_is_reported_and_the_other_rows_stay():
    found = rl4llm.fixed_point(["grpo", "rloo"], "reward-model", kl="k3-loss")
    assert (found.row("grpo").reward, found.row("grpo").converged) == (None, False)
    assert "no exact route" in found.row("grpo").note
    assert found.row("rloo").converged


def test_a_negative_beta_is_refused():
    with pytest.raises(UsageError, match="at least 0"):
        overall("rloo", beta=-1)


def test_a_normaliser_on_penalised_rewards_comes_to_the_optimum_and_to_no_collapsed_root():
    task = rl4llm.make_task("reward-model", vocab=3, length=2, targets=[0, 1], seed=4)
    for row in rl4llm.fixed_point("gspo", task, group_size=3).rows:
        assert (row.converged, row.other_roots) == (True, ())
        assert row.kl_to_optimal < 1e-12


def test_the_optimum_is_not_called_a_root_of_whitened_rewards_to_go():
    task = rl4llm.make_task("eos", vocab=3, length=2, targets=[0])
    at = rl4llm.optimal_policy(task, 0.5)
    chosen = rl4llm.estimator("reinforce++", kl="k1-reward", groups_per_batch=1)
    assert rl4llm.moments(task, chosen, group_size=2, at=at, route="all-groups").signal[0] > 1e-6
    assert rl4llm.fixed_point("reinforce++", "eos", groups_per_batch=1).rows[0].kl_to_optimal is None


def test_in_a_large_batch_whitening_only_rescales_the_update_so_the_optimum_is_a_root():
    row = rl4llm.fixed_point("reinforce++", "eos", length=2).row("reinforce++")
    assert row.converged
    assert row.kl_to_optimal < 1e-10


def test_a_normaliser_over_the_batch_gets_a_large_one():
    options = {"kl": "k3-loss", "length": 3}
    large, single = (
        rl4llm.fixed_point("reinforce++", "eos", **options, **batch).row("reinforce++")
        for batch in ({}, {"groups_per_batch": 1})
    )
    assert (large.kl_to_optimal, single.kl_to_optimal) == pytest.approx((0.54, 0.43), abs=5e-3)
    assert (large.groups_per_batch, single.groups_per_batch) == (float("inf"), 1)


@pytest.mark.parametrize("control", ["best", "learned", "[0.1,0.5,0.2]"])
def test_a_control_moves_no_resting_point(control):
    plain, controlled = (
        rl4llm.fixed_point("grpo", kl="k3-loss", length=2, group_size=3, control=each)
        for each in (None, control)
    )
    assert controlled.rows == plain.rows
    assert "control changes only the noise" in str(controlled)
