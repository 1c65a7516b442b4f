"""Each finding on a healthy run with one thing planted in it, and the verdict where the truth is known."""

import numpy as np
import pytest

from benchmarks.made_up_runs import correlated_noise, healthy_run, history
from rl4llm.diagnose import diagnose, falls
from rl4llm.diagnose.checks import CHECKS
from rl4llm.diagnose.trend import change

STEPS = np.arange(1, 301)


def during(first, last):
    return (first <= STEPS) & (last >= STEPS)


def ramp(first, last):
    return np.clip((STEPS - first) / (last - first), 0, 1)


def diagnosed(tmp_path, seed=0, **changes):
    curves = healthy_run(np.random.default_rng(seed), len(STEPS))
    for key, alter in changes.items():
        curves[key] = alter(curves.get(key))
    return diagnose(
        history(tmp_path / "state.json", **{k: v for k, v in curves.items() if v is not None})
    ).runs[0]


def overfitting(scores):
    return [s and s - 0.3 * ramp(150, 300)[at] for at, s in enumerate(scores)]


PLANTED = [
    ("collapse", 150, 225, "reward", lambda r: np.where(during(150, 225), r / 5, r)),
    ("collapse", 220, 300, "reward", lambda r: r * (1 - 0.9 * ramp(210, 230))),
    ("constant-reward", 1, 300, "rewards/format/mean", lambda _: 0 * STEPS),
    ("constant-reward", 250, 300, "reward", lambda r: np.where(during(250, 300), 1.0, r)),
    ("no-signal", 200, 300, "frac_reward_zero_std", lambda s: np.where(during(200, 300), 0.95, s)),
    ("length-growth", 100, 140, "completions/mean_length", lambda n: n + 500 * ramp(100, 140)),
    ("truncation", 120, 180, "completions/clipped_ratio", lambda s: s + 0.5 * during(120, 180)),
    ("entropy-collapse", 100, 130, "entropy", lambda h: h * (1 - 0.97 * ramp(100, 130))),
    ("kl-growth", 210, 300, "kl", lambda kl: kl + 2 * ramp(200, 300) ** 2),
    ("gradient-spike", 77, 77, "grad_norm", lambda g: np.where(STEPS == 77, 40 * g, g)),
    ("evaluation-falls", 150, 300, "eval_reward", overfitting),
    ("non-finite", 290, 300, "grad_norm", lambda g: np.where(during(290, 300), np.inf, g)),
]


def test_every_check_has_something_planted():
    assert {name for name, *_ in PLANTED} == set(CHECKS)


@pytest.mark.parametrize(("name", "first", "last", "key", "alter"), PLANTED, ids=[row[0] for row in PLANTED])
def test_a_planted_fault_is_found_at_its_steps_and_nothing_else(tmp_path, name, first, last, key, alter):
    # A constant reward with untied groups would be a rank, which does teach.
    ties = {"frac_reward_zero_std": lambda _: None} if name == "constant-reward" else {}
    (finding,) = diagnosed(tmp_path, **{key: alter}, **ties).findings
    slack = 25 if name in ("kl-growth", "evaluation-falls", "entropy-collapse") else 5
    assert (finding.id, finding.from_step, finding.to_step) == (
        name,
        pytest.approx(first, abs=slack),
        pytest.approx(last, abs=slack),
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_run_rises_with_every_check_clean(tmp_path, seed):
    run = diagnosed(tmp_path, seed)
    assert (run.verdict, run.findings, run.checked) == ("rising", (), tuple(CHECKS))


def test_what_is_not_logged_is_not_checked(tmp_path):
    run = diagnose(history(tmp_path / "state.json", reward=np.linspace(0, 1, 40))).runs[0]
    assert set(run.checked) == {"collapse", "constant-reward"}
    assert {each.id for each in run.not_checked} == {*CHECKS, "pass-rates", "advantages"} - set(run.checked)


def test_a_collapse_that_recovers_shows_though_the_ends_are_alike(tmp_path):
    noise = 0.05 * correlated_noise(np.random.default_rng(0), 300, 0.6)
    run = diagnosed(
        tmp_path, reward=lambda _: np.where(during(120, 194), 0.1, 0.7) + noise, eval_reward=lambda _: None
    )
    assert (run.verdict, [(f.from_step, f.to_step) for f in run.findings]) == ("unclear", [(120, 194)])
    assert "recovers" in run.findings[0].evidence
    assert 0 < run.reward.could_miss < 0.15


def test_a_steady_fall_is_a_verdict_and_no_collapse(tmp_path):
    run = diagnosed(
        tmp_path, reward=lambda _: np.linspace(0.8, 0.2, 300) + np.random.default_rng(0).normal(0, 0.03, 300)
    )
    assert (run.verdict, run.findings) == ("falling", ())


@pytest.mark.parametrize(("share", "found"), [(0.55, []), (0.85, ["no-signal"])])
def test_one_group_a_step_is_judged_by_the_mean(tmp_path, share, found):
    tied = np.random.default_rng(0).random(300) < share
    assert [f.id for f in diagnosed(tmp_path, frac_reward_zero_std=lambda _: tied).findings] == found


def test_a_constant_mean_that_still_ranks_responses_is_no_finding(tmp_path):
    parts = {"rewards/rank/mean": lambda _: 0.5 + 0 * STEPS, "rewards/rank/std": lambda _: 0.3 + 0 * STEPS}
    assert diagnosed(tmp_path, **parts).findings == ()


@pytest.mark.parametrize(("norm", "words"), [(0.3, "That is normal"), (0.0, "not normal")])
def test_a_loss_of_zero_is_normal_only_with_a_gradient(tmp_path, norm, words):
    assert (
        words in diagnosed(tmp_path, loss=lambda _: 0 * STEPS, grad_norm=lambda _: norm + 0 * STEPS).notes[0]
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 2, 5, 6, 10, 15, 21, 60])
@pytest.mark.parametrize("kind", ["zero", "line", "coin", "huge", "nan"])
def test_odd_curves_get_an_answer(tmp_path, count, kind):
    coin = 1.0 * (np.random.default_rng(count).random(count) < 0.5)
    kinds = {
        "zero": 0 * coin,
        "line": np.arange(count),
        "coin": coin,
        "huge": 1e300 * coin - 1e99,
        "nan": np.nan * coin,
    }
    keys = healthy_run(np.random.default_rng(0), 10)
    result = diagnose(history(tmp_path / "state.json", **dict.fromkeys(keys, kinds[kind])))
    assert (result.runs[0].verdict == "rising") == (kind == "line" and count >= 6)
    assert "Reward: " in str(result)


@pytest.mark.parametrize("decay", [0.0, 0.85])
def test_flat_runs_seldom_get_a_trend_or_a_collapse(decay):
    """With 0.85, an interval for independent steps misses half the time."""
    rng = np.random.default_rng(1)
    runs = [0.5 + 0.15 * correlated_noise(rng, 200, decay) for _ in range(150)]
    alarms = [
        abs((moved := change(run)).size) > moved.error.margin() or bool(falls.collapses(run)) for run in runs
    ]
    assert np.mean(alarms) <= 0.07


def test_the_interval_covers_a_curved_rise_and_is_not_much_too_wide():
    rng = np.random.default_rng(2)
    truth = 1 - np.exp(-STEPS / 40)
    changes = [change(truth + 0.1 * correlated_noise(rng, 300, 0.6)) for _ in range(100)]
    errors = np.array([each.size for each in changes]) - (truth[-60:].mean() - truth[:60].mean())
    margins = np.array([each.error.margin() for each in changes])
    assert (np.abs(errors) <= margins).mean() >= 0.92
    assert np.median(margins) < 1.6 * 1.96 * errors.std()


@pytest.mark.parametrize(("gap", "differ"), [(0.0, False), (0.2, True)])
def test_two_runs(cli, tmp_path, gap, differ):
    rng = np.random.default_rng(3)
    paths = [
        history(
            tmp_path / name, reward=level + STEPS[:count] / 600 + 0.05 * correlated_noise(rng, count, 0.5)
        )
        for name, level, count in (("a", 0, 300), ("b", gap, 200))
    ]
    (compared,) = cli("diagnose", *paths, "--json").json["comparisons"]
    assert (compared["differ"], compared["to_step"]) == (differ, 200)
    assert compared["difference"]["low"] < gap < compared["difference"]["high"]
    assert "one seed each cannot tell a method from luck" in cli("diagnose", *paths).out
