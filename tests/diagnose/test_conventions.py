"""Figures that do not mean what their names say, written by the trainers' own code where it can be called."""

import json

import numpy as np
import pytest

from benchmarks.made_up_runs import history
from rl4llm.diagnose import diagnose
from tests.diagnose import writers

RNG = np.random.default_rng(0)
REWARDS = np.round(np.linspace(0.2, 0.7, 40) + RNG.normal(0, 0.02, 40), 4)


def reasons(run):
    return {each.id: each.reason for each in run.not_checked}


def verl_log(tmp_path, command="", **curves):
    rows = {
        at + 1: {"reward": REWARDS[at], **{key: each[at] for key, each in curves.items()}} for at in range(40)
    }
    log = writers.console(tmp_path, rows)
    log.write_text(f"python3 -m verl.trainer.main_ppo {command}\n" * bool(command) + log.read_text())
    return diagnose(log).runs[0]


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"loss_type": "dapo", "scale_rewards": "group", "beta": 0.1}, True),
        ({"loss_type": "dapo", "scale_rewards": "batch"}, False),
        ({"loss_type": "dapo", "multi_objective_aggregation": "normalize_then_sum"}, False),
        ({"normalize_advantages": False, "beta": 0.05}, False),
        ({"normalize_advantages": False, "beta": 0.0}, True),
    ],
)
def test_trls_share_of_zero_spread_counts_ties_only_under_some_settings(tmp_path, settings, counts):
    rows = {
        step: {"train/reward": r, "train/frac_reward_zero_std": 0.125} for step, r in enumerate(REWARDS, 1)
    }
    writers.events(tmp_path, rows, settings={"num_generations": 8, **settings})
    run = diagnose(tmp_path).runs[0]
    assert ("no-signal" in run.checked, "log_completions" in reasons(run).get("no-signal", "")) == (
        counts,
        not counts,
    )


@pytest.mark.parametrize(
    "curves",
    [
        {"frac_reward_zero_std": [0.75] + [0] * 39},
        {"frac_reward_zero_std": 1.0 * (RNG.random(40) < 0.2)},
        {"frac_reward_zero_std": [0.125] * 40, "kl": RNG.normal(0.002, 0.002, 40)},
    ],
    ids=["rloo's kl", "the batch's spread", "a negative kl"],
)
def test_without_the_settings_its_values_give_it_away(tmp_path, curves):
    assert (
        "does not count tied groups"
        in reasons(diagnose(history(tmp_path / "s.json", **curves)).runs[0])["no-signal"]
    )


def test_verls_file_logger_writes_nan_as_null(tmp_path):
    rows = {
        step: {"reward": r, "actor/grad_norm": np.nan if step > 37 else 0.3}
        for step, r in enumerate(REWARDS, 1)
    }
    assert b"null" in writers.metric_lines(tmp_path, rows).read_bytes()
    assert [(f.id, f.from_step, f.to_step) for f in diagnose(tmp_path).runs[0].findings] == [
        ("non-finite", 38, 40)
    ]


def test_tensorboard_folders_go_by_their_time_and_not_their_names(tmp_path):
    writers.events(tmp_path / "Dec30_10-00-00_host", {s: {"reward": -5.0} for s in range(1, 60)}, time=1e9)
    writers.events(tmp_path / "Jan02_10-00-00_host", {s: {"reward": -4.0} for s in range(1, 50)}, time=1.1e9)
    writers.events(
        tmp_path / "Feb01_10-00-00_host", {s: {"reward": r} for s, r in enumerate(REWARDS, 1)}, time=1.2e9
    )
    run = diagnose(tmp_path).runs[0]
    assert run.curves["reward"].values == pytest.approx(REWARDS)
    assert "Jan02" in " ".join(run.notes)


@pytest.mark.parametrize(
    ("command", "longest", "outcome"),
    [
        ("data.max_response_length=1024", [1024] * 40, "found"),
        ("data.max_response_length=1024", [300] * 40, "not found"),
        ("", [1024] * 40, "found"),
        ("", [900] + [120] * 39, "not found"),
        ("", [6] * 40, "not checked"),
    ],
)
def test_verls_clip_ratio_is_truncation_only_at_the_limit(tmp_path, command, longest, outcome):
    run = verl_log(
        tmp_path,
        command,
        **{"response_length/clip_ratio": [0.05] + [0.5] * 39, "response_length/max": longest},
    )
    found = "truncation" in [each.id for each in run.findings]
    assert (found, "truncation" in run.checked) == (outcome == "found", outcome == "not found")


@pytest.mark.parametrize(
    ("mode", "declared"),
    [
        *(
            (mode, True)
            for mode in ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm")
        ),
        *((mode, False) for mode in ("token-mean", "seq-mean-token-sum")),
    ],
)
def test_verls_entropy_and_kl_follow_its_aggregation(tmp_path, mode, declared):
    torch, aggregate = pytest.importorskip("torch"), writers.verl_module("trainer.ppo.core_algos").agg_loss
    lengths = np.linspace(60, 400, 40).round()
    masks = [1.0 * (torch.arange(512) < length).expand(2, 512) for length in lengths]
    entropy, kl = (
        [aggregate(torch.full((2, 512), level), mask, mode).item() for mask in masks] for level in (0.6, 0.02)
    )
    command = f"actor_rollout_ref.actor.loss_agg_mode={mode} data.max_response_length=512" * declared
    run = verl_log(
        tmp_path, command, entropy=entropy, **{"actor/kl_loss": kl, "response_length/mean": lengths}
    )
    assert (run.curves["entropy"].values, run.curves["kl"].values) == (
        pytest.approx(0.6, 0.02),
        pytest.approx(0.02, 0.02),
    )
    assert [each.id for each in run.findings] == ["length-growth"]


@pytest.mark.parametrize("with_state", [False, True])
def test_completions_that_an_evaluation_wrote_over_are_left_out(tmp_path, with_state):
    evaluated = (4, 8, 12) if not with_state else (5,)
    for step in range(1, 14):
        prompts = (
            [f"held out {at // 2}" for at in range(8)]
            if step in evaluated
            else [f"p{step}.{at // 4}" for at in range(8)]
        )
        writers.completions(tmp_path, step, prompts, score=[1.0] * 8 if step in evaluated else [0.0, 1.0] * 4)
    if with_state:
        history(
            tmp_path / "state.json", eval_reward=[1 if step in evaluated else None for step in range(1, 14)]
        )
    run = diagnose(tmp_path).runs[0]
    assert (run.groups.count, run.groups.group_size, run.groups.no_signal_share) == (
        2 * (13 - len(evaluated)),
        4,
        0,
    )
    assert set(run.curves["reward"].values) == {0.5}
    assert "an evaluation wrote over" in " ".join(run.notes)


def test_prompts_that_return_each_epoch_are_no_evaluation(tmp_path):
    for step in range(1, 13):
        writers.completions(
            tmp_path, step, [f"p{step % 4}.{at // 4}" for at in range(8)], score=[0.0, 1.0] * 4
        )
    assert diagnose(tmp_path).runs[0].groups.count == 24


def test_verls_padding_is_dropped_and_an_episode_counts_once(tmp_path):
    turns = {(group, member): 1 + (group + member) % 3 for group in range(6) for member in range(4)}
    rows = [
        (
            f"g{group}_{member}_{turn}",
            f"p{group}" + " and so on" * turn,
            turn == count - 1 and member <= group,
        )
        for (group, member), count in turns.items()
        for turn in range(count)
    ]
    rows += [(f"pad{'0a' * 16}_{at}_0", "", 0) for at in range(4)]
    uids, prompts, scores = zip(*rows, strict=True)
    writers.dump(tmp_path, 1, prompts, scores, uid=uids)
    run = diagnose(tmp_path).runs[0]
    assert (run.groups.count, run.groups.group_size, run.groups.no_signal_share, run.reward.end) == (
        6,
        4,
        0.5,
        0.75,
    )
    assert run.groups.prompts.always == ("p3", "p4", "p5")


@pytest.mark.parametrize("form", ["console", "tensorboard"])
def test_openrlhfs_keys(tmp_path, form):
    keys = {
        "reward": "rollout/reward_mean",
        "length": "rollout/response_length_mean",
        "truncated": "rollout/truncated_rate",
        "entropy": "entropy_loss",
        "kl": "kl",
        "grad_norm": "actor_grad_norm",
        "loss": "policy_loss",
        "reward_std": "group_reward_std",
    }
    others = {
        "ppo_kl": 9.0,
        "vllm_kl": 9.0,
        "actor_lr": 1e-6,
        "return": 9.0,
        "total_length": 9.0,
        "timing/ppo_train": 9.0,
    }
    rows = {s: dict.fromkeys(keys.values(), float(r) / 10) | others for s, r in enumerate(REWARDS, 1)}
    scores = {
        s: {"eval_math_pass1": 0.6 - s / 100, "eval_math_pass4": 0.9, "eval_truncated_rate": 1.0}
        for s in (10, 20, 40)
    }
    if form == "console":
        text = ""
        for s, row in rows.items():
            text += "Train epoch [1/1]: 100%|██| 8/8 [00:01<00:00, act_loss=0.1, reward=7]\n"
            text += f"INFO] ✨ Global step {s}: {row}\n"
            text += (
                f"✨ Evaluation completed in 0:00:07, global_step {s}, eval_metrics: {scores[s]}\n"
                if s in scores
                else ""
            )
        (tmp_path / "log").write_text(text, encoding="utf-8")
    else:
        tagged = {s: {f"train/{k}": v for k, v in row.items()} for s, row in rows.items()}
        writers.events(
            tmp_path,
            {s: row | {f"eval/{k}": v for k, v in scores.get(s, {}).items()} for s, row in tagged.items()},
        )
    run = diagnose(tmp_path).runs[0]
    assert set(run.curves) == {*keys, "evaluation/math"}
    assert all(run.curves[name].values == pytest.approx(REWARDS / 10) for name in keys)
    assert (run.to_step, run.curves["evaluation/math"].steps.tolist()) == (40, [10, 20, 40])


def test_a_wandb_folder_holds_a_run_for_each_id(tmp_path):
    stretches = {
        "20260101_100000-up": (1, 20, 1),
        "20260102_100000-up": (21, 40, 1),
        "20260103_100000-down": (1, 40, -1),
    }
    for name, (first, last, sign) in stretches.items():
        (folder := tmp_path / "wandb" / f"run-{name}" / "files").mkdir(parents=True)
        writers.console(folder, {s: {"reward": REWARDS[::sign][s - 1]} for s in range(first, last + 1)})
        (folder / "wandb-summary.json").write_text(json.dumps({"_step": 999, "train/reward": 9}))
    runs = diagnose(tmp_path).runs
    assert [(r.path.rpartition(": ")[2], r.verdict, r.from_step, r.to_step) for r in runs] == [
        ("up", "rising", 1, 40),
        ("down", "falling", 1, 40),
    ]


def test_verls_validation_before_training_has_only_the_lines_step(tmp_path):
    rows = {
        0: {"val-core/a/acc/mean@1": 0.5},
        1: {"reward": 0.2, "training/global_step": 1, "val-core/a/acc/mean@1": 0.6},
    }
    assert diagnose(writers.console(tmp_path, rows)).runs[0].curves["evaluation/a"].steps.tolist() == [0, 1]


def test_the_probes_log_cannot_rule_out_nan(tmp_path):
    writers.probe(tmp_path, {s: {"reward": r, "loss": 0.1} for s, r in enumerate(REWARDS.tolist(), 1)})
    assert "leaves out what is not finite" in reasons(diagnose(tmp_path).runs[0])["non-finite"]
