"""An option means the same in every command, and rows say what they cost."""

import numpy as np
import pytest

import rl4llm
from rl4llm.analyses.verdicts import sentences
from rl4llm.errors import UsageError
from rl4llm.estimators.inputs import INPUTS, RATIO_INPUTS

TASK = rl4llm.make_task("default", vocab=2, length=2, targets=[0, 1])
OWN = rl4llm.estimator("rloo", kl="k2-loss", beta=0.3)


def kl_terms(estimator, **options):
    compared = rl4llm.compare(estimator, TASK, **options).estimators[0].kl
    rested = rl4llm.fixed_point(estimator, TASK, **options).rows[0]
    trained = rl4llm.train(estimator, TASK, steps=1, seeds=1, **options).runs[0]
    return {(compared.kind, compared.beta), (rested.kl, rested.beta), (trained.kl, trained.beta)}


@pytest.mark.parametrize(
    ("estimator", "options", "term"),
    [
        (OWN, {}, ("k2-loss", 0.3)),
        (OWN, {"beta": 0.1}, ("k2-loss", 0.1)),
        (OWN, {"kl": "k3-loss", "beta": 0.2}, ("k3-loss", 0.2)),
        ("rloo(kl=k2-loss, beta=0.3)", {"kl": "k3-loss", "beta": 0.2}, ("k2-loss", 0.3)),
    ],
)
def test_the_commands_agree_on_the_kl_term(estimator, options, term):
    assert kl_terms(estimator, **options) == {term}


@pytest.mark.parametrize("command", [rl4llm.compare, rl4llm.fixed_point, rl4llm.train])
def test_a_misspelt_keyword_is_named(command):
    with pytest.raises(UsageError, match="did you mean group_size"):
        command("rloo", groupsize=4)


def test_lambdas_and_labels_name_rows_and_runs():
    given = [
        lambda r: r,
        lambda r: r - r.mean(),
        "grpo(label=ours)",
        rl4llm.estimator("rloo", label="theirs"),
    ]
    names = ["<lambda>", "<lambda> #2", "ours", "theirs"]
    assert [each.name for each in rl4llm.compare(given, TASK).estimators] == names
    assert [run.method for run in rl4llm.train(given, TASK, steps=1, seeds=1).runs] == names


def test_a_first_parameter_gets_what_its_name_means():
    task = rl4llm.make_task("steps-dense", vocab=2, length=2, targets=[0])
    own, twin = (
        rl4llm.moments(task, each, group_size=2)
        for each in (lambda token_rewards: token_rewards[:, ::-1].cumsum(1)[:, ::-1], "reward-to-go")
    )
    np.testing.assert_allclose(own.variance, twin.variance)


def test_no_name_with_another_meaning_is_given_the_rewards():
    pytest.importorskip("torch")
    from rl4llm.losses import binding

    for name in {*binding.INPUTS, *RATIO_INPUTS, "prompt", "history", "prefix", "ids", "beta"} - set(INPUTS):
        with pytest.raises(UsageError):
            rl4llm.estimator(eval(f"lambda {name}: {name}"))


@pytest.mark.parametrize(
    "draw", [np.random.default_rng(0).normal, lambda size: np.random.default_rng().normal(size=size)]
)
def test_an_advantage_that_is_random_on_rare_groups_is_sampled(draw):
    row = rl4llm.compare(lambda r: draw(size=len(r)) if r.all() else r, group_size=12, samples=64).rows[0]
    assert not row.exact
    assert "random" in row.why_sampled


def test_rows_count_the_groups_that_dynamic_sampling_throws_away():
    found = rl4llm.compare(["dapo", "dapo-dynamic"], group_size=4)
    assert [row.rollouts for row in found.rows[:5]] == [4, 4, 4, 4, 16]
    costs = [4 / (1 - row.pass_rate**4 - (1 - row.pass_rate) ** 4) for row in found.rows[:4]]
    assert [row.rollouts for row in found.rows[5:]] == pytest.approx([*costs, sum(costs)])
    assert all(row.useful_snr_per_rollout == row.useful_snr / row.rollouts for row in found.rows)


def test_no_number_of_samples_is_asked_of_an_estimator_that_points_backwards():
    found = rl4llm.compare(["rloo", "dapo"], staleness=8)
    assert found.row("dapo").useful_snr > 0 > found.row("dapo", 0).useful_snr
    assert "against" in dict(sentences(found))["dapo"]
    assert "noisier" not in dict(sentences(found))["dapo"]


@pytest.mark.parametrize("seed", range(6))
def test_sampled_figures_are_consistent(seed):
    for row in rl4llm.compare(["reinforce", "rloo"], TASK, samples=64, seed=seed).rows:
        drawn = row.sampled
        if drawn["snr"] is not None:
            assert abs(drawn["useful_snr"]) <= drawn["snr"]
            assert drawn["stderr"]["cosine"] > 0
