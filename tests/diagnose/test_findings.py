"""Each finding on a healthy run with one thing planted in it, and the verdict where the truth is known."""

import re

import numpy as np
import pytest

from benchmarks.made_up_runs import FAULTS, correlated_noise, history, made_up_run
from rl4llm.diagnose import diagnose, falls
from rl4llm.diagnose.checks import CHECKS
from rl4llm.diagnose.trend import change

STEPS = np.arange(1, 301)


def during(first, last):
    return (first <= STEPS) & (last >= STEPS)


def found(tmp_path, **curves):
    """The findings' ids, and the reasons of the checks that were not made."""
    run = diagnose(history(tmp_path / "state.json", **curves)).runs[0]
    assert not {f.id for f in run.findings} & {*run.checked, *(each.id for each in run.not_checked)}
    return [each.id for each in run.findings], {each.id: each.reason for each in run.not_checked}


def diagnosed(tmp_path, seed=0, **changes):
    curves = made_up_run(np.random.default_rng(seed), len(STEPS))
    for key, alter in changes.items():
        curves[key] = alter(curves.get(key))
    return diagnose(
        history(tmp_path / "state.json", **{k: v for k, v in curves.items() if v is not None})
    ).runs[0]


def test_every_check_has_something_planted():
    assert {fault.finding for fault in FAULTS.values()} == set(CHECKS) - {"minor-reward"}


@pytest.mark.parametrize("count", [80, *(pytest.param(n, marks=pytest.mark.slow) for n in (300, 2000))])
@pytest.mark.parametrize("words", FAULTS)
def test_a_planted_fault_is_found_at_its_steps_and_nothing_else(tmp_path, words, count):
    fault = FAULTS[words]
    curves = made_up_run(np.random.default_rng(count), count, fault, evaluations=20)
    findings = diagnose(history(tmp_path / "state.json", **curves)).runs[0].findings
    assert {each.id for each in findings} == {fault.finding}
    slack = count * {"kl-growth": 0.1, "evaluation-falls": 0.25}.get(fault.finding, 0.05)
    for each in findings:
        assert (each.from_step, each.to_step) == pytest.approx(
            (fault.first * count, fault.last * count), abs=slack
        )
        assert each.causes
        assert "STEP" not in each.advice
        assert 10 <= len(each.plot["steps"]) == len(each.plot["values"]) <= 60


def test_a_reward_that_goes_constant(tmp_path):
    reward = np.where(during(250, 300), 1.0, np.random.default_rng(0).normal(0.9, 0.02, 300))
    (finding,) = diagnose(history(tmp_path / "state.json", reward=reward)).runs[0].findings
    assert (finding.id, finding.from_step, finding.to_step) == ("constant-reward", 250, 300)


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_run_rises_with_every_check_clean(tmp_path, seed):
    run = diagnosed(tmp_path, seed)
    assert (run.verdict, run.findings, set(run.checked)) == ("rising", (), set(CHECKS) - {"minor-reward"})


@pytest.mark.parametrize(
    ("count", "groups"),
    [
        (10, 16),
        (20, 2),
        pytest.param(60, 1, marks=pytest.mark.slow),
        pytest.param(150, 4, marks=pytest.mark.slow),
    ],
)
def test_short_or_noisy_healthy_runs_seldom_get_a_finding(tmp_path, count, groups):
    rng = np.random.default_rng(count)
    assert (
        np.mean([bool(found(tmp_path, **made_up_run(rng, count, groups=groups))[0]) for _ in range(40)])
        <= 0.05
    )


@pytest.mark.parametrize("only_total", [False, True])
@pytest.mark.parametrize(("count", "size"), [(100, 8), (150, 6), (400, 4)])
def test_a_collapse_with_one_group_a_step_after_a_long_slope(tmp_path, count, size, only_total):
    time, rng = np.linspace(0, 1, count), np.random.default_rng(count)
    rates = np.interp(
        time, [0.05, 0.12, 0.3, 0.33, 0.5, 0.55, 0.65, 0.75], [0.9, 0.45, 0.45, 0, 0, 0.4, 0.5, 0.9]
    )
    correct = rng.binomial(size, rates) / size
    parts = {} if only_total else {"rewards/right/mean": correct}
    run = diagnose(history(tmp_path / "state.json", reward=correct + 0.2, **parts)).runs[0]
    assert {each.id for each in run.findings} == {"collapse"}
    assert all(
        each.from_step <= 0.36 * count and 0.48 * count <= each.to_step < 0.8 * count for each in run.findings
    )


def test_a_component_that_fades_behind_a_flat_total(tmp_path):
    correct = np.linspace(0.6, 0.1, 300) + np.random.default_rng(0).normal(0, 0.03, 300)
    parts = {"rewards/correct/mean": lambda _: correct, "reward": lambda r: 1 + (r - r.mean()) / 100}
    assert [(each.id, each.figure) for each in diagnosed(tmp_path, **parts).findings] == [
        ("collapse", "rewards/correct")
    ]


@pytest.mark.parametrize(("at", "count"), [(2, 40), (4, 120), (9, 3000), (200, 210)])
def test_a_kl_that_jumps_and_stays_wherever_it_jumps(tmp_path, at, count):
    kl = np.where(np.arange(1, count + 1) >= at, 0.2, 0.003) * np.random.default_rng(at).lognormal(
        0, 0.15, count
    )
    (finding,) = diagnose(history(tmp_path / "state.json", kl=kl)).runs[0].findings
    assert (finding.id, finding.from_step, finding.to_step) == ("kl-growth", at, count)


@pytest.mark.parametrize(
    "kl", [0.3 * STEPS / 300, 0.15 * (1 - np.exp(-STEPS / 20)), 0.01 + 5.0 * (STEPS == 99)]
)
def test_a_kl_that_creeps_settles_or_spikes_is_no_finding(tmp_path, kl):
    assert found(tmp_path, kl=kl * np.random.default_rng(0).lognormal(0, 0.2, 300))[0] == []


@pytest.mark.parametrize(
    ("scores", "outcome"),
    [
        ([0.52, 0.52, 0, 0], "found"),
        ([0.6, 0.1], "found"),
        ([41.0, 55.0, 20.5], "found"),
        ([0.3, 0.4, 0.45, 0.5, 0.52, 0.51, 0.02], "found"),
        ([3.1, 3.3, 0.4], "found"),
        ([0.52, 0.47], "not checked"),
        ([7 / 30, 8 / 30, 4 / 30], "not checked"),
        ([0.4], "not checked"),
        ([0.3, 0.4, 0.45], "not found"),
    ],
)
def test_a_few_evaluations(tmp_path, scores, outcome):
    findings, reasons = found(tmp_path, eval_reward=scores)
    assert (findings == ["evaluation-falls"], "evaluation-falls" in reasons) == (
        outcome == "found",
        outcome == "not checked",
    )


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        (np.linspace(0.2, 0.3, 12), "rising"),
        ([0.2, 0.4, 0.6], "rising"),
        ([0.5, 0.5, 0], "falling"),
        ([0.5, 0.52], "unclear"),
    ],
)
def test_a_run_of_evaluations_alone_gets_a_verdict(tmp_path, scores, verdict):
    result = diagnose(history(tmp_path / "state.json", eval_reward=scores, val_accuracy=scores))
    assert (result.runs[0].verdict, result.runs[0].reward) == (verdict, None)
    assert f"No training reward is logged. Evaluation: {verdict}" in str(result)


@pytest.mark.parametrize("count", [1, 2])
def test_a_pilot_shows_its_levels(tmp_path, count):
    levels = {
        "reward": 0.125,
        "completions/clipped_ratio": 0.91,
        "frac_reward_zero_std": 0.25,
        "entropy": 1.75,
    }
    result = diagnose(
        history(tmp_path / "state.json", **{key: [value] * count for key, value in levels.items()})
    )
    assert ([each.id for each in result.runs[0].findings], result.runs[0].checked) == (["truncation"], ())
    assert all(shown in str(result) for shown in ("0.125", "91%", "25%", "1.75"))


NOISE = np.random.default_rng(0).normal(size=300)


@pytest.mark.parametrize(
    ("check", "curves", "reason"),
    [
        ("collapse", {"reward": 1.0 * (NOISE[:30] > 1)}, "too noisy"),
        ("collapse", {"reward": 0 * NOISE}, "nothing to lose"),
        ("collapse", {"reward": np.where(STEPS > 298, 0, 0.7 + NOISE / 50)}, "at the very end"),
        ("length-collapse", {"completion_length": np.exp(5 + 2 * NOISE[:12])}, "noise could also do"),
        ("length-collapse", {"completion_length": np.where(STEPS > 299, 9, 400 + NOISE)}, "at the very end"),
        ("entropy-growth", {"reward": NOISE, "entropy": [0.5] * 50 + [None] * 250}, "after step 50 of 300"),
        ("entropy-collapse", {"reward": NOISE}, "not logged .log its mean per token as `entropy`"),
        ("kl-growth", {"kl": 0 * NOISE}, "no reference model"),
        ("kl-growth", {"kl": 0.4 + NOISE / 100}, "already 0.4"),
        ("kl-growth", {"kl": np.append([0, 0.04, 0.09], 0.25 + NOISE[3:] / 100)}, "already 0.2"),
        ("no-signal", {"frac_reward_zero_std": [0.5, 0.9, 0.75, 0.7]}, "too few steps"),
    ],
)
def test_what_could_not_have_been_seen_is_not_called_not_found(tmp_path, check, curves, reason):
    assert re.search(reason, found(tmp_path, **curves)[1][check])


def test_what_is_not_logged_is_not_checked(tmp_path):
    run = diagnose(history(tmp_path / "state.json", reward=np.linspace(0, 1, 40))).runs[0]
    assert set(run.checked) == {"collapse", "constant-reward"}
    assert {each.id for each in run.not_checked} == {*CHECKS, "pass-rates", "advantages"} - set(run.checked)


def test_a_collapse_that_recovers_shows_though_the_ends_are_alike(tmp_path):
    noise = 0.05 * correlated_noise(np.random.default_rng(0), 300, 0.6)
    run = diagnose(
        history(tmp_path / "state.json", reward=np.where(during(120, 194), 0.1, 0.7) + noise)
    ).runs[0]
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
    keys = made_up_run(np.random.default_rng(0), 10)
    result = diagnose(history(tmp_path / "state.json", **dict.fromkeys(keys, kinds[kind])))
    assert (result.runs[0].verdict == "rising") == (kind == "line" and count >= 6)
    assert "Reward: " in str(result)


@pytest.mark.slow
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


def test_a_noisy_jump_of_the_kl_at_the_fourth_step_is_found_and_a_warm_up_is_not(tmp_path):
    later = np.tile([0.36, 0.64, 0.37, 0.34, 0.24, 0.27], 4)
    reward = np.linspace(0.3, 0.5, 28)
    assert found(tmp_path, reward=reward, kl=np.append([0, 0.001, 0.002, 0.2], later))[0] == ["kl-growth"]
    warming = np.minimum(0.002 * np.arange(28) ** 4, 0.08)
    assert found(tmp_path, reward=reward, kl=warming)[0] == []
