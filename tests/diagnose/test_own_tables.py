"""Any table of numbers by step, under the user's own names."""

import json

import numpy as np
import pytest

from rl4llm.diagnose import diagnose
from rl4llm.diagnose.columns import meaning
from rl4llm.errors import UsageError

RNG = np.random.default_rng(0)
STEPS = list(range(50, 2050, 50))
UP, DOWN = (
    np.round(np.linspace(*ends, 40) + RNG.normal(0, 0.03, 40), 4).tolist()
    for ends in ((0.2, 0.7), (0.7, 0.2))
)
ROWS = list(zip(STEPS, UP, DOWN, strict=True))


def lines(pattern, before=""):
    return before + "".join(
        pattern.format(s=s, r=r, d=d, half=(s > 1000) + 1, within=(s - 1) % 1000 + 1) + "\n"
        for s, r, d in ROWS
    )


def read(tmp_path, name, text, **options):
    (tmp_path / name).write_text(
        text if isinstance(text, str) else json.dumps(text, indent=1), encoding="utf-8"
    )
    return diagnose(tmp_path / name, **options).runs


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("a.csv", lines("{s},{r},1e-6", "Iteration,MeanReward,lr\n"), "MeanReward"),
        ("a.csv", lines("{r};{s};{d}", "avg score;update;reward_max\n"), "avg score"),
        ("a.csv", lines("{half},{within},{r}", "epoch,step,episode_return\n"), "episode_return"),
        ("a.csv", lines("{s},{r},0\n{s},{r},1", "step,reward,rank\n"), "reward"),
        (
            "a.jsonl",
            lines('{{"iter": {s}, "env/all/reward/total": {r}, "time/total": 3}}'),
            "env/all/reward/total",
        ),
        (
            "a.jsonl",
            lines('{{"step": {s}, "train": {{"reward_avg": {r}, "note": null}}}}'),
            "train/reward_avg",
        ),
        ("a.jsonl", lines('{{"step": {s}, "steps": 2000, "metrics": {{"accuracy": "{r}"}}}}'), "accuracy"),
        (
            "a.json",
            {"train/reward": dict(zip(STEPS, UP, strict=True)), "train/lr": {"50": 1}},
            "train/reward",
        ),
        ("a.json", {"train": {"rew": [row[:2] for row in ROWS]}}, "train/rew"),
        ("a.json", {"step": STEPS, "rewards": UP, "betas": [0.9, 0.99]}, "rewards"),
        ("a.json", {"step": dict(enumerate(STEPS)), "reward": dict(enumerate(UP))}, "reward"),
        ("a.json", {s: {"reward": r} for s, r, _ in ROWS}, "reward"),
        ("a.json", {"seed": 3, "history": [{"iteration": s, "score": r} for s, r, _ in ROWS]}, "score"),
        ("a.json", [{"iteration": s, "total_reward": r} for s, r, _ in ROWS], "total_reward"),
        (
            "a.log",
            lines("2026-03-01 10:00:00,123 INFO step={s} reward={r} lr=1e-06", "args: step=5 reward=9\n"),
            "reward",
        ),
        ("a.log", lines("[12:00:01] Step {s}/2000 | Mean Reward: {r} | time: 3.2s"), "Mean Reward"),
        ("a.log", lines("INFO:root:iter {s}: avg_reward = {r}, loss = 0.1."), "avg_reward"),
        ("a.log", lines("step: {s}, reward: {r}, kl: 0.01"), "reward"),
        (
            "a.log",
            lines(
                "Epoch:[{half}/2]({within}/1000), Reward: {r}", "Warning: unused {'loss': 1, 'epoch': 0}\n"
            ),
            "Reward",
        ),
        ("a.log", lines("({s}/2000) score={r}", "{'loss': 0.1, 'reward': 1, 'epoch': 0}\n"), "score"),
        (
            "a.log",
            lines("{{'step': {s}, 'rew_mean': {r}}}\nUserWarning: bad {{'step': 0, 'rew_mean': 5}}"),
            "rew_mean",
        ),
    ],
    ids=lambda value: str(value)[:25],
)
def test_each_shape_gives_the_same_curve_and_says_its_column(tmp_path, name, text, column):
    (run,) = read(tmp_path, name, text)
    assert (run.curves["reward"].steps.tolist(), run.curves["reward"].values.tolist()) == (STEPS, UP)
    assert (run.verdict, run.findings, run.columns["reward"]) == ("rising", (), column)
    assert column in str(diagnose(tmp_path))


@pytest.mark.parametrize(
    ("figure", "keys"),
    [
        (
            "length",
            "avg_response_len gen_len mean_completion_tokens ResponseLength env/all/ac_tokens_per_turn",
        ),
        ("entropy", "entropy_avg optim/entropy policy_entropy"),
        ("kl", "kl_div KL train/kl_to_ref"),
        ("truncated", "truncation_rate frac_truncated"),
        ("grad_norm", "gradient_norm gnorm"),
        ("step", "iteration train_step progress/batch"),
        (None, "actor/ppo_kl approx_kl kl_coef prompt_length/mean num_tokens timing_s/reward reward_max lr"),
        (
            None,
            "eval_loss eval_reward_std val-aux/gsm8k/reward/mean@1 mean_token_accuracy step_time "
            "rewards/chosen",
        ),
        (
            None,
            "completions/max_length completions/mean_terminated_length entropy_coef cross_entropy "
            "perf/total_num_tokens",
        ),
    ],
)
def test_what_a_name_means(figure, keys):
    assert {key: meaning(key) and meaning(key).figure for key in keys.split()} == dict.fromkeys(
        keys.split(), figure
    )


def test_an_ambiguous_reward_names_its_candidates_and_column_settles_it(cli, tmp_path):
    (path := tmp_path / "a.csv").write_text(lines("{s},{r},{d}", "step,reward_a,reward_b\n"))
    refused = cli("diagnose", path)
    assert (refused.status, "reward_a or reward_b" in refused.err, "--column reward=" in refused.err) == (
        2,
        True,
        True,
    )
    for column, verdict in (("reward_a", "rising"), ("Reward_B", "falling")):
        assert (
            cli("diagnose", path, "--column", f"reward={column}", "--json").json["runs"][0]["verdict"]
            == verdict
        )
    for choice, cause in (
        ("reward=rewardc", "reward_a, reward_b"),
        ("rewad=a", "did you mean reward"),
        ("a", "reward=NAME"),
    ):
        failed = cli("diagnose", path, "--column", choice)
        assert (failed.status, cause in failed.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", lines("{s},{r},{d}", "step,R,y\n")),
        ("a.jsonl", lines('{{"step": {s}, "R": {r}, "y": {d}}}')),
        ("a.log", lines("step={s} R={r} y={d}")),
        ("a.json", {"R": dict(zip(STEPS, UP, strict=True)), "y": dict(zip(STEPS, DOWN, strict=True))}),
    ],
    ids=lambda value: str(value)[:10],
)
def test_names_that_say_nothing_are_listed_and_can_be_chosen(tmp_path, name, text):
    with pytest.raises(UsageError, match=r"It has R, y: .*--column reward=NAME"):
        read(tmp_path, name, text)
    (run,) = read(tmp_path, name, text, columns={"reward": "R", "evaluation": "y"})
    assert (run.verdict, [each.figure for each in run.findings]) == ("rising", ["evaluation/y"])


def test_a_table_with_a_loss_and_no_reward_names_its_other_columns(tmp_path):
    (run,) = read(tmp_path, "a.csv", lines("{s},{r},{d}", "step,R,loss\n"))
    assert "if one of R is" in {each.id: each.reason for each in run.not_checked}["collapse"]


def test_another_ambiguous_figure_is_not_checked(tmp_path):
    text = lines("{s},{r},{r},{d}", "t,reward,entropy_a,entropy_b\n")
    (run,) = read(tmp_path, "a.csv", text, columns=["step=t"])
    assert "entropy_a or entropy_b" in {each.id: each.reason for each in run.not_checked}["entropy-growth"]


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        ("a.csv", lines("up,{s},{r}", "run,step,reward\n") + lines("down,{s},{d}"), ["up", "down"]),
        ("a.csv", lines("{s},{r},grpo\n{s},{d},rloo", "step,reward,whatever\n"), ["grpo", "rloo"]),
        (
            "a.jsonl",
            lines('{{"step": {s}, "reward": {r}, "seed": 1}}\n{{"step": {s}, "reward": {d}, "seed": 2}}'),
            ["seed 1", "seed 2"],
        ),
        ("a.log", lines("arm=a step={s} reward={r}") + lines("arm=b step={s} reward={d}"), ["a", "b"]),
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_column_separates_runs(tmp_path, name, text, names):
    runs = read(tmp_path, name, text)
    assert [run.path.rpartition(": ")[2] for run in runs] == names
    assert [run.curves["reward"].values.tolist() for run in runs] == [UP, DOWN]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", lines("{s},train,{r}\n{s},val,{d}", "step,split,reward\n")),
        ("a.log", lines("step={s} reward={r}\n[eval] reward={d}")),
        ("a.log", lines("step={s} reward={r}\neval step={s} reward={d}")),
        (
            "a.json",
            {
                stage: [{"step": row[0], "reward": row[at]} for row in ROWS]
                for at, stage in ((1, "train"), (2, "test"))
            },
        ),
    ],
    ids=lambda value: str(value)[:10],
)
def test_an_evaluations_rows_are_not_the_training_reward(tmp_path, name, text):
    (run,) = read(tmp_path, name, text)
    assert (run.verdict, [each.id for each in run.findings]) == ("rising", ["evaluation-falls"])
    assert run.curves[run.findings[0].figure].steps.tolist() == STEPS


def test_a_dict_in_a_warning_is_no_run(tmp_path):
    with pytest.raises(UsageError, match="holds no run"):
        read(tmp_path, "a.log", "UserWarning: unused config {'loss': 0.1, 'epoch': 0}\nreward: 1\n")
