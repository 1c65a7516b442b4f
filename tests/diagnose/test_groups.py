"""Groups of rewards: who belongs together, the advantages' formula, and forecasts for other sizes."""

import json

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.made_up_runs import SPREADS
from rl4llm.diagnose import diagnose
from rl4llm.diagnose.advantages import name_formula
from rl4llm.diagnose.pass_rates import RATES, Spread, update
from rl4llm.teaching import teaching
from tests.diagnose import writers


def tied(rewards):
    return (rewards.min(1) == rewards.max(1)).mean()


def draw(rates, size, seed=0):
    return 1.0 * (np.random.default_rng(seed).random((len(rates), size)) < rates[:, None])


@pytest.mark.parametrize("spread", SPREADS)
def test_groups_of_4_predict_groups_of_16(spread):
    covered = []
    for seed in range(8):
        rates = SPREADS[spread](np.random.default_rng(100 + seed), 4000)
        fitted = Spread(np.bincount(draw(rates, 4, seed).sum(1).astype(int), minlength=5))
        forecast = fitted.forecast(16, ["maxrl"])
        share, tied_at_16 = forecast.no_signal_share, (rates**16 + (1 - rates) ** 16).mean()
        assert share.high < share.low + 0.3
        assert share.value == pytest.approx(tied_at_16, abs=0.08)
        push = (1 - (1 - rates) ** 15) * (1 - rates)
        truths = (tied_at_16, push[rates < 1 / 3].sum() / push.sum(), rates.std())
        found = (share, forecast.weights[0].hard, fitted.std())
        covered.append(
            [e.low - 1e-3 <= truth <= e.high + 1e-3 for e, truth in zip(found, truths, strict=True)]
        )
    assert (np.sum(covered, 0) >= 7).all()


def test_the_update_by_pass_rate_is_the_closed_form():
    passes = np.arange(9)
    grpo = binom.pmf(passes, 8, RATES[:, None]) @ np.sqrt(passes * (8 - passes)) / 8
    assert update("rloo", 8) == pytest.approx(RATES * (1 - RATES), abs=1e-12)
    assert update("grpo(ddof=0, eps=0)", 8) == pytest.approx(grpo, abs=1e-12)


def test_verls_scattered_groups_and_uids(tmp_path, cli):
    rng = np.random.default_rng(0)
    rewards = draw(rng.beta(1, 1, 60), 4)
    for step, batch in enumerate(np.split(rewards, 3), 1):
        order = rng.permutation(80)
        writers.dump(tmp_path / "old", step, [f"p{at // 4}" for at in order], batch.ravel()[order])
        uids = [f"a_{at // 4}_{at % 4}_0" for at in range(80)]
        writers.dump(tmp_path / "v1" / "rollouts", step, ["same"] * 80, batch.ravel(), uid=uids)
        writers.dump(tmp_path / "v1" / "val", step, ["x", "y"], [step, 0])
    flags = ("--group-size", "16", "--estimator", "pass@k(k=2)", "--json")
    for run in cli("diagnose", tmp_path / "old", tmp_path / "v1", *flags).json["runs"]:
        groups = run["groups"]
        assert (groups["count"], groups["group_size"], groups["no_signal_share"]) == (60, 4, tied(rewards))
        assert groups["pass_rates"]["counts"] == np.bincount(rewards.sum(1).astype(int)).tolist()
        assert [each["group_size"] for each in groups["pass_rates"]["forecasts"]] == [4, 16]
        assert {"id": "advantages", "reason": "none are logged"} in run["not_checked"]
    assert list(diagnose(tmp_path / "v1").runs[0].curves["evaluation/val"].values) == [0.5, 1, 1.5]


def test_trls_repeated_prompts_repeated_batches_and_extras(tmp_path):
    rewards = draw(np.full(60, 0.5), 3).reshape(30, 2, 3)
    for step, batch in enumerate(rewards, 1):
        centred = (batch - batch.mean(1, keepdims=True)).ravel()
        columns = {"score": batch.ravel(), "tokens": np.arange(6.0) * step, "advantage": 3 * centred}
        path = writers.completions(tmp_path, 2 * step, ["one prompt"] * 6, **columns)
        parquet = pytest.importorskip("pyarrow.parquet")
        again = parquet.read_table(path).set_column(0, "step", [[2 * step + 1] * 6])
        parquet.write_table(again, tmp_path / f"completions_{2 * step + 1:05d}.parquet")
    run = diagnose(tmp_path).runs[0]
    assert (run.groups.count, run.groups.group_size) == (60, 3)
    assert run.groups.no_signal_share == tied(rewards.reshape(-1, 3))
    assert run.groups.advantages.formula == "r − group mean"
    assert "taken as 3·score." in run.notes[0]


REWARDS = np.random.default_rng(0).integers(0, 4, (40, 5)) / 2
CENTRED = REWARDS - REWARDS.mean(1, keepdims=True)


@pytest.mark.parametrize(
    ("advantages", "formula"),
    [
        (CENTRED, "r − group mean"),
        (REWARDS - (REWARDS.sum(1, keepdims=True) - REWARDS) / 4, "r − mean of the group's others"),
        (CENTRED / (REWARDS.std(1, keepdims=True, ddof=1) + 1e-6), "(r − group mean)/(group std + 1e-06)"),
        (
            CENTRED / (REWARDS.std(1, keepdims=True) + 1e-4),
            "(r − group mean)/(group population std + 0.0001)",
        ),
        (CENTRED / (REWARDS.std(ddof=1) + 1e-4), "(r − group mean)/(batch std + 0.0001)"),
        (np.roll(CENTRED, 1), None),
        (-CENTRED, None),
    ],
)
def test_the_formula_is_named(advantages, formula):
    found = name_formula(REWARDS, advantages.astype(np.float32), np.zeros(40, int))
    assert (found.formula, found.status) == (formula, "matches" if formula else "differs")


@pytest.mark.parametrize("fault", [lambda a: -a, lambda a: np.roll(a, 1, axis=1)], ids=["sign", "shift"])
def test_wrong_advantages_are_not_explained_away_by_weights(tmp_path, fault):
    prompts = [f"p{at // 5}" for at in range(200)]
    writers.completions(tmp_path, 1, prompts, score=REWARDS.ravel(), advantage=fault(CENTRED).ravel())
    assert "No known formula" in str(diagnose(tmp_path))


def two_rewards(correct, formed=0.5, groups=240):
    rng = np.random.default_rng(0)
    return 1.0 * (rng.random((groups, 8)) < correct), 1.0 * (rng.random((groups, 8)) < formed)


def write_two_rewards(form, folder, right, neat, **extras):
    """Correctness and half of format, in ten steps, with GRPO's advantages where the format has them."""
    totals = right + neat / 2
    advantages = (totals - totals.mean(1, keepdims=True)) / (totals.std(1, ddof=1, keepdims=True) + 1e-4)
    for step, rows in enumerate(np.split(np.arange(len(right)), 10), 1):
        prompts = [f"p{row}" for row in rows.repeat(8)]
        a, b, total, advantage = (each[rows].ravel().tolist() for each in (right, neat, totals, advantages))
        more = {name: each[rows].ravel().tolist() for name, each in extras.items()}
        if form == "trl":
            writers.completions(folder, step, prompts, correct=a, format=b, advantage=advantage, **more)
        elif form == "with a total":
            writers.completions(folder, step, prompts, reward=total, correct=a, format=b)
        else:
            parts = {"format": b} if form == "verl" else {}
            writers.dump(
                folder,
                step,
                prompts,
                total,
                correct=list(map(bool, a)),
                reward=total,
                turns=list(range(len(a))),
                **parts,
            )


@pytest.mark.parametrize("form", ["trl", "with a total", "verl", "verl, correctness alone"])
def test_a_minor_reward_that_does_the_teaching(tmp_path, cli, form):
    right, neat = two_rewards(0.03)
    write_two_rewards(form, tmp_path, right, neat)
    (run,) = cli("diagnose", tmp_path, "--json", "--group-size", "8", "--out", tmp_path / "out").json["runs"]
    assert [each["id"] for each in run["findings"]] == ["minor-reward"]
    expected = teaching({"correct": right, "format": neat}, {"format": 0.5}, scaled=True)
    taught = run["groups"]["teaching"]
    assert (taught["main"], taught["tied"]) == ("correct", expected.tied)
    assert [each["share"] for each in taught["rewards"]] == pytest.approx(
        [e.share for e in expected.rewards], abs=0.02
    )
    never = [f"p{at}" for at in np.flatnonzero(~right.any(1))]
    assert sorted(run["groups"]["prompts"]["never"]) == sorted(never)
    rows = map(json.loads, (tmp_path / "out/wasted-prompts.jsonl").read_text().splitlines())
    assert sorted((row["prompt"], row["solved"]) for row in rows) == [
        (prompt, "never") for prompt in sorted(never)
    ]


def test_a_main_reward_that_does_it_or_is_chosen(tmp_path):
    write_two_rewards("trl", tmp_path, *two_rewards(0.4, 0.9))
    assert "minor-reward" in diagnose(tmp_path, estimators=()).runs[0].checked
    (finding,) = diagnose(tmp_path, columns="main=format", estimators=()).runs[0].findings
    assert finding.evidence.startswith("The reward correct gives")


@pytest.mark.parametrize("told", [True, False])
def test_masked_responses_count_as_in_the_trainer_or_a_note_says_why_not(tmp_path, told):
    right, neat = two_rewards(0.4)
    truncated = np.repeat(np.arange(240)[:, None] % 4 == 0, 8, 1)
    write_two_rewards("trl", tmp_path, right, neat, **({"truncated": truncated} if told else {}))
    settings = {"num_generations": 8, "loss_type": "dapo", "mask_truncated_completions": True}
    writers.events(tmp_path / "runs", {1: {"train/completions/clipped_ratio": 0.25}}, settings)
    run = diagnose(tmp_path, estimators=()).runs[0]
    assert run.groups.no_signal_share == pytest.approx(0.25 * told, abs=0.01)
    assert ("do not say which they are" in " ".join(run.notes)) != told
