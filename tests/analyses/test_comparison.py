"""What `compare` adds to the engine's figures: costs, rankings, staleness and advice."""

import json
import math
import shlex
from dataclasses import replace

import numpy as np
import pytest

import rl4llm
from rl4llm.analyses.verdicts import best_sizes, bias, notes, sentences


def said(comparison):
    return dict(sentences(comparison))


def test_in_a_large_batch_dapo_loses_to_rloo_and_keeps_its_direction():
    large, single = (rl4llm.compare(["rloo", "dapo"], "eos", groups_per_batch=each) for each in (None, 1))
    found = [each.row(name).useful_snr for each, name in ((large, "rloo"), (large, "dapo"), (single, "dapo"))]
    assert found == pytest.approx([0.106, 0.102, 0.117], abs=5e-4)
    assert "best" in said(large)["rloo"]
    assert said(large)["dapo"].startswith("right direction")


def test_rows_of_different_batches_are_not_ranked_together():
    one = "dapo(groups_per_batch=1)"
    pair = rl4llm.compare([one, "dapo"], "eos", length=3)
    assert not any("best" in text or "noisier" in text for text in said(pair).values())
    assert any("not ranked" in note for note in notes(pair))
    # RLOO's figures hold for any batch.
    three = said(rl4llm.compare([one, "dapo", "rloo"], "eos"))
    assert "in a batch of one group" in three[one]
    assert "in a large batch" in three["rloo"]
    assert "as rloo" in three["dapo"]


@pytest.mark.parametrize("task", ["default", "loglinear-shared"])
@pytest.mark.parametrize("name", ["grpo", "remax", "dapo-dynamic"])
def test_efficiency_is_that_of_one_group_whose_prompt_is_drawn_at_random(name, task):
    task = replace(rl4llm.make_task(task, length=2), frequencies=np.array([3.0, 1.0, 0.0, 2.0]))
    weights, found = task.prompt_weights, rl4llm.moments(task, name, group_size=3)

    def placed(gradients):
        """Each prompt's gradient among all the parameters."""
        flat = gradients.reshape(4, -1)
        return flat if task.reference.shares_prompts else (np.eye(4)[:, :, None] * flat).reshape(4, -1)

    means, true = placed(found.mean), weights @ placed(rl4llm.true_gradient(task))
    between = weights @ ((means - weights @ means) ** 2).sum(-1)
    cost = weights @ ((3 + (name == "remax")) / (np.ones(4) if found.kept is None else found.kept))
    signal = (weights @ means @ true) ** 2 / (true @ true)
    row = rl4llm.compare(name, task, group_size=3).row(name)
    assert row.between_prompts == pytest.approx(between, rel=1e-9)
    assert row.efficiency == pytest.approx(signal / (between + weights @ found.variance) / cost, rel=1e-9)


def test_the_errors_of_a_sampled_efficiency_cover_the_exact_one():
    def noisy(rewards):
        return rewards - rewards.mean() + 1e-12 * np.random.default_rng().normal()

    exact = rl4llm.compare("group-mean", length=2, group_size=4).rows[-1]
    row = rl4llm.compare(noisy, length=2, group_size=4, samples=1024).rows[-1]
    assert (row.exact, row.exact_if) == (False, None)
    for name in ("efficiency", "between_prompts"):
        assert (
            abs(getattr(row, name) - getattr(exact, name)) < 4 * row.stderr[name] < getattr(exact, name) / 2
        )


def test_group_sizes_are_compared_at_a_fixed_number_of_rollouts():
    found = rl4llm.compare(["rloo", "grpo"], "eos", group_size="2,8,32")
    assert best_sizes(found) == ["For rloo and grpo, the best is G = 8."]
    # With one prompt there is nothing to gain from more of them.
    assert best_sizes(rl4llm.compare("rloo", group_size="2,8,32", targets=1)) == [
        "For rloo, the best is G = 32."
    ]
    assert best_sizes(rl4llm.compare("reinforce", group_size="1,4", targets=1)) == [
        "For reinforce, G = 1 and 4 are level."
    ]


def test_remax_pays_for_its_greedy_response():
    found = rl4llm.compare(["remax", "rloo"], group_size=2)
    assert [row.rollouts for row in found.rows] == [3, 3, 3, 3, 12, 2, 2, 2, 2, 8]
    assert found.row("remax").useful_snr_per_rollout == found.row("remax").useful_snr / 12
    assert "per rollout" in str(found)


def test_a_list_of_staleness_gives_each_ones_rows_and_its_kl():
    task = rl4llm.make_task(length=2)
    found = rl4llm.compare(["grpo", "cispo"], task, staleness="0,8,2")
    assert [cell.overall.staleness for cell in found.cells] == [0, 8, 2] * 2
    assert found.row("cispo", 1, staleness=8) == rl4llm.compare("cispo", task, staleness=8).row("cispo", 1)
    moved = rl4llm.stale_policies(task, updates=8)
    old, new = (rl4llm.response_logprobs(task, each) for each in (moved.old, moved.current))
    kl = (np.exp(old) * (old - new)).sum(-1)
    assert [row.staleness_kl for row in found.cells[1].rows] == pytest.approx([*kl, kl.mean()])
    assert found.row("grpo").staleness_kl == 0
    assert f"{kl.mean():.2g} nats after 8" in str(found)


@pytest.mark.parametrize(("key", "figure"), [("staleness", "useful_snr"), ("group_size", "efficiency")])
def test_the_figure_has_one_curve_for_each_estimator_against_the_list(key, figure):
    found = rl4llm.compare(["grpo", "rloo"], length=2, **{key: [8, 2, 4]})
    lines, labels = found.figure().axes[0].get_legend_handles_labels()
    assert labels == ["grpo", "rloo"]
    assert lines[0].get_color() != lines[1].get_color()
    assert list(lines[1].get_xdata()) == [2, 4, 8]
    assert list(lines[1].get_ydata()) == [
        getattr(found.row("rloo", **{key: each}), figure) for each in (2, 4, 8)
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        "grpo --task reward-model --length 3",
        "reinforce++-baseline --task eos --length 3 --groups-per-batch 32",
        "grpo --at optimal:2 --kl k1-reward --task chain --length 8",
        "gspo --task chain --length 32 --staleness 1",
    ],
)
def test_the_change_that_a_sampled_row_names_makes_it_exact(cli, arguments):
    name, *flags = shlex.split(arguments)
    (row, *_) = cli("compare", name, *flags, "--samples", 16, "--json").json["rows"]
    assert not row["exact"]
    flags += row["exact_if"].split()
    changed = dict(zip(flags[::2], flags[1::2], strict=True))
    rows = cli("compare", name, *(part for pair in changed.items() for part in pair), "--json").json["rows"]
    assert all(each["exact"] for each in rows)


def test_headroom_is_a_key_and_a_column_with_the_class_that_it_bounds():
    found = rl4llm.compare(["rloo", "grpo", "grpo(control=best)", "gae"])
    rooms = [cell.overall.headroom for cell in found.cells]
    assert rooms[:3] == pytest.approx([1.687361, 1.628442, 1], abs=1e-6)
    last = found.to_dict()["rows"][-1]
    assert last["headroom"] is None
    assert last["headroom_reason"] in str(found)
    assert "see only a group's rewards" in str(found)
    assert "headroom_reason" not in found.row("rloo").to_dict()


@pytest.mark.parametrize(("task", "heading"), [("default", "pass rate"), ("reward-model", "mean reward")])
def test_only_rewards_of_0_or_1_are_called_a_pass_rate(task, heading):
    text = str(rl4llm.compare("rloo", task, length=2, per_prompt=True))
    assert [each for each in ("pass rate  ", "mean reward  ") if each in text] == [f"{heading}  "]


def test_what_is_withheld_is_null_and_the_text_says_why():
    found = rl4llm.compare("rloo(ratio=sequence)", "chain", length=64, staleness=8, samples=8, group_size=2)
    json.dumps(found.to_dict(), allow_nan=False)
    drawn = found.rows[0].sampled
    assert (drawn["variance"], drawn["stderr"]["variance"]) == (None, None)
    assert drawn["reason"] in str(found)


def test_a_verdict_says_when_it_rests_on_some_prompts_only():
    task = rl4llm.custom_task(lambda prompt, y: prompt * y[0], vocab=2, length=1, prompts=2)
    found = rl4llm.compare("rloo", task)
    assert said(found)["rloo"] == "unbiased (judged on prompt 1 only)."
    assert math.isfinite(found.row("rloo").efficiency)
    assert found.row("rloo", 0).reason in str(found)


def test_a_function_that_keeps_state_starts_each_measurement_afresh():
    seen = []

    def running(rewards):
        seen.append(rewards.mean())
        return rewards - np.mean(seen)

    among = rl4llm.compare(running, length=2, group_size=[2, 4], samples=32).row("running", group_size=4)
    assert (among.exact, seen) == (False, [])
    assert among == rl4llm.compare(running, length=2, group_size=4, samples=32).row("running")


def test_a_bias_that_only_all_prompts_together_show_is_not_called_unbiased():
    cell = rl4llm.compare("rloo", length=2).cells[0]
    errors = [0.08, 0.08, 0.08, 0.08, 0.04]
    drawn = cell.changed({"exact": False, "scale": 0.87, "stderr": {"scale": each}} for each in errors)
    assert bias(drawn) == "right direction within sampling error, 0.870±0.04 of the size of the true gradient"


def test_the_pass_rate_of_a_long_task_ignores_an_offset():
    task = rl4llm.make_task("chain-eos", length=320)
    rows = rl4llm.compare("rloo", task, reward_offset=3, reward_scale=2).rows
    assert [row.pass_rate for row in rows[:4]] == pytest.approx(
        rl4llm.metrics.expected_reward(task), rel=1e-10
    )
