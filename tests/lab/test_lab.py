import numpy as np
import pytest

from rl4llm.errors import UsageError
from rl4llm.lab import run_lab
from rl4llm.lab.bandit import BASELINES, BATCH


@pytest.fixture(scope="module")
def lab():
    return run_lab()


@pytest.mark.parametrize(
    ("offset", "variances"), [(0, [0.0271, 0.0949, 0.0953, 0.0211]), (8, [10.8408, 0.2603, 0.0953, 0.0211])]
)
def test_mean_variances(lab, offset, variances):
    measured = [lab.run(baseline, offset).variance.mean() for baseline in BASELINES]
    assert measured == pytest.approx(variances, abs=5e-5)


def test_the_running_mean_helps_at_first_and_then_hurts(lab):
    gap = lab.run("running-mean").exact_variance - lab.run("none").exact_variance
    assert (gap[:25] < 0).all()
    assert (gap[50:] > 0).all()


def test_exact_variance_of_the_uniform_policy_in_closed_form(lab):
    # ‖score‖² is 4/5 for every action, and each context's mean gradient is the right action's score/20.
    signal = 4 * 0.8 / 400
    assert lab.run("none").exact_variance[0] == pytest.approx(0.8 * 0.2 - signal)
    assert lab.run("none", 8).exact_variance[0] == pytest.approx(0.8 * (0.2 * 81 + 0.8 * 64) - signal)
    assert lab.run("value-baseline").exact_variance[0] == pytest.approx(0.8 * 0.16 - signal)


def test_sampled_variance_averages_to_the_exact_one(lab):
    for run in lab.runs:
        errors = run.variance * BATCH / (BATCH - 1) - run.exact_variance
        assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(len(errors)), run.baseline


def test_exact_baselines_do_not_see_the_offset(lab):
    for baseline in ("value-baseline", "optimal-baseline"):
        np.testing.assert_allclose(lab.run(baseline, 8).variance, lab.run(baseline).variance, atol=1e-9)


@pytest.mark.parametrize("options", [{"steps": 0}, {"seed": -1}, {"offsets": [float("nan")]}])
def test_bad_input(options):
    with pytest.raises(UsageError):
        run_lab(**options)
