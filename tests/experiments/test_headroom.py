"""The experiment on less variance, cut down to a few steps."""

import numpy as np
import pytest

import rl4llm
from rl4llm.experiments import headroom
from rl4llm.experiments.common.data import Data

POOL = {"part": "pool", "method": "james-stein", "ratio": 1.2, "low": 1.1, "high": 1.4}


@pytest.fixture(scope="module")
def data():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RATES": 2, "STEPS": 6, "RECORDS": 2, "TUNING_SEEDS": 2, "SEEDS": 3}.items():
            patch.setattr(headroom, name, value)
        return Data.of([POOL, *headroom.trainings("a table with a KL term")])


def test_each_rate_is_the_best_on_seeds_that_do_not_judge_it(data):
    for method, judged in data.where(part="training").by("method").items():
        tried = data.where(part="tuning", method=method)
        means = {rate: rows["objective"].mean() for rate, rows in tried.by("rate").items()}
        assert set(judged["rate"]) == {max(means, key=means.get)}
        assert not set(judged["seed"]) & set(tried["seed"])


def test_the_score_is_the_objective(data):
    row = data.where(part="training", method="rloo").rows[0]
    run = rl4llm.train("rloo", steps=6, seeds=[row["seed"]], learning_rate=row["rate"], variance=False)[0]
    task, policy = rl4llm.default_testbed(), run.policy(row["seed"])
    objective = rl4llm.metrics.expected_reward(task, policy) - 0.5 * rl4llm.metrics.kl_to_ref(task, policy)
    assert row["final"] == pytest.approx(objective.mean())


@pytest.mark.parametrize(("shift", "verdict"), [(1, "trains better"), (-1, "trains worse")])
def test_the_verdict_follows_the_data(data, shift, verdict):
    def moved(row):
        return row["part"] == "training" and row["method"] == "james-stein"

    rows = [{**row, "objective": row["objective"] + shift} if moved(row) else row for row in data.rows]
    said = [each for each in headroom.answer(Data(tuple(rows))) if "james-stein" in each]
    assert (verdict in said[0], "1.1 to 1.4" in said[1]) == (True, True)


def test_the_figure_shows_each_gain(data):
    drawn = [bar.lines[0].get_xdata()[0] for bar in headroom.draw(data).axes[0].containers]
    rivals = ("rloo(control=learned)", "grpo(control=learned)", "james-stein", "rloo, lattice")
    np.testing.assert_allclose(
        drawn, [headroom.gain(data, "a table with a KL term", each) for each in rivals]
    )
