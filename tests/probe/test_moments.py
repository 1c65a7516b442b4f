import numpy as np
import pytest

torch = pytest.importorskip("torch")

from rl4llm.probe.gradients import GradientMoments  # noqa: E402


def moments_of(rows):
    moments = GradientMoments([torch.zeros(rows.shape[1], dtype=torch.float64)])
    for row in rows:
        moments.add([torch.from_numpy(row)])
    return moments


@pytest.mark.parametrize("groups", [2, 3, 17])
def test_streaming_equals_the_sums_over_all_groups(groups):
    rows = np.random.default_rng(groups).normal(0.3, 1, (groups, 7))
    kept = rows.copy()
    moments = moments_of(rows)
    products = rows @ rows.T
    pairs = (products.sum() - products.trace()) / (groups * (groups - 1))
    assert moments.variance()[0] == pytest.approx(rows.var(0, ddof=1).sum(), rel=1e-12)
    assert moments.squared_mean()[0] == pytest.approx(pairs, rel=1e-12)
    assert (moments.variance()[1] is None) == (groups == 2)
    assert np.array_equal(rows, kept)


@pytest.mark.parametrize(("mean", "widest"), [(0.0, 2.1), (0.3, 1.6), (2.0, 1.2)])
def test_estimates_are_unbiased_and_their_errors_honest(mean, widest):
    """Half the groups have no signal, as in a real run, so the draws are far from normal."""
    rng = np.random.default_rng(0)
    size, trials = 10, 400
    rows = rng.normal(2 * mean, 1, (trials, 24, size)) * rng.integers(2, size=(trials, 24, 1))
    if mean > 1:
        rows = rng.normal(mean, 0.5**0.5, rows.shape)
    true_variance = size * (0.5 if mean > 1 else 0.5 + mean**2)
    runs = [moments_of(trial) for trial in rows]
    for figure, truth, widest_error in [
        (GradientMoments.variance, true_variance, 1.3),
        (GradientMoments.squared_mean, size * mean**2, widest),
    ]:
        values, errors = np.array([figure(run) for run in runs]).T
        assert abs(values.mean() - truth) < 4 * values.std() / trials**0.5
        assert 0.85 < np.sqrt((errors**2).mean()) / values.std() < widest_error


def test_a_small_variance_survives_a_large_mean_in_bfloat16():
    moments = GradientMoments([torch.zeros(1000, dtype=torch.bfloat16)])
    for value in (200, 201, 202):
        moments.add([torch.full((1000,), value, dtype=torch.bfloat16)])
    assert moments.variance()[0] == pytest.approx(1000)


def test_one_group_with_signal_does_not_claim_a_certain_zero():
    rows = np.zeros((8, 3))
    rows[2] = 1.0
    assert moments_of(rows).squared_mean() == (0, None)
