import pandas as pd
import pytest

from rl4llm.sweep import run_sweep
from rl4llm.sweep.ranking import Entry, entry, ranked


@pytest.mark.parametrize(
    ("command", "figure", "values", "errors", "best"),
    [
        ("compare", "useful_snr", [1, 2, -3], [0, 0, 0], "b"),
        ("compare", "useful_snr", [1e-30, 2e-30, 0], [0, 0, 0], "b"),
        ("compare", "useful_snr", [2 + 1e-12, 2, 1.9999], [0, 0, 0], "ab"),
        ("compare", "useful_snr", [2, 1.9, 1.7], [0, 0.1, 0.1], "ab"),
        ("compare", "variance", [1, 2, 3], [0, 0, 0], "a"),
        ("compare", "scale", [0.5, 1.1, 3], [0, 0, 0], "b"),
        ("fixed-point", "kl_to_optimal", [1e-17, 1e-14, 1e-6], [0, 0, 0], "ab"),
    ],
)
def test_who_is_best(command, figure, values, errors, best):
    entries = [Entry({"estimator": name}, *pair) for name, *pair in zip("abc", values, errors, strict=True)]
    found = ranked(entries, command, figure)
    assert "".join(each.labels["estimator"] for each in found if each.best) == best
    assert sum(each.alone for each in found) == (len(best) == 1)


def test_what_is_undefined_or_unconverged_ranks_nothing():
    assert entry({}, {"reward": None}, "reward") is None
    assert entry({}, {"reward": 1.0, "converged": False, "boundary": False}, "reward") is None
    assert entry({}, {"reward": 1.0, "converged": False, "boundary": True}, "reward").value == 1
    assert entry({}, {"snr": 1.0, "stderr": {"snr": 0.2}}, "snr").stderr == 0.2


def test_the_summary_is_what_pandas_finds_in_the_table(ran, small):
    names = ["reinforce", "rloo", "group-mean", "grpo", "maxrl"]
    grid = {"estimators": names, "tasks": ["default", "eos"], "task_seeds": "1..4", "reward_offset": [0, 2]}
    sweep = run_sweep(small | grid, "out")
    table = pd.DataFrame(sweep.rows).query("prompt == 'all'")
    top = table.groupby(["task", "task_seed", "reward_offset"]).useful_snr.transform("max")
    table["best"] = table.useful_snr > top * (1 - 1e-9)
    for each in sweep.summary:
        own = table[(table.estimator == each.estimator) & (not each.axis or table[each.axis] == each.value)]
        assert (each.settings, each.best, each.median) == (len(own), own.best.sum(), own.useful_snr.median())
    overall = {each.estimator: each for each in sweep.summary if each.axis is None}
    # These two differ by a constant factor, which useful SNR does not see.
    assert (overall["rloo"].best, overall["rloo"].alone) == (overall["group-mean"].best, 0)
    assert sum(each.best > 0 for each in overall.values()) > 1


def overall(sweep):
    return {each.choice: (each.best, each.settings) for each in sweep.summary if each.axis is None}


def test_the_large_batch_is_the_default_and_other_batches_are_ranked_apart(ran):
    assert overall(run_sweep({"task": "eos", "estimators": ["dapo", "rloo"]}, "out")) == {
        "dapo": (0, 1),
        "rloo": (1, 1),
    }
    one = "dapo(groups_per_batch=1)"
    mixed = run_sweep({"task": "eos", "estimators": ["dapo", one, "rloo"]}, "out")
    assert overall(mixed) == {"dapo": (0, 1), one: (1, 1), "rloo": (1, 2)}
    assert f"Some figures of {one} are for a batch of 1 group." in mixed.notes
    assert overall(run_sweep({"task": "eos", "estimators": ["dapo", one]}, "out")) == {
        "dapo": (0, 0),
        one: (0, 0),
    }


@pytest.mark.parametrize("command", ["train", "fixed-point"])
def test_no_command_ranks_one_batch_against_another(ran, small, command):
    grid = small | {"command": command, "task": "eos", "estimator": "dapo", "groups_per_batch": [1, "inf"]}
    grid |= {"kl": "k3-loss"} | ({"steps": 3} if command == "train" else {})
    sweep = run_sweep(grid, "out", rank="groups_per_batch")
    assert (overall(sweep), sweep.failed) == ({1: (0, 0), "inf": (0, 0)}, 0)
    assert "never ranked against each other" in str(sweep)


def test_remax_is_ranked_with_its_greedy_response_paid_for(ran, small):
    sweep = run_sweep(small | {"estimators": ["remax", "rloo"]}, "out")
    remax = next(row for row in sweep.rows if row["prompt"] == "all")
    assert (sweep.judged_by, sweep.unequal_cost) == ("useful_snr_per_rollout", 0)
    assert sweep.values["remax"] == pytest.approx([remax["useful_snr"] / (2 * (3 + 1))])
    assert "remax draws up to 1.33 times the rollouts of rloo" in sweep.notes[0]


def test_group_sizes_are_ranked_with_the_variance_between_prompts(ran):
    grid = {"task": "eos", "estimator": "rloo", "group_sizes": [2, 8, 32], "rank": "group_size"}
    fair, flattering = (run_sweep(grid, "out", figure=name) for name in (None, "useful_snr_per_rollout"))
    assert (fair.judged_by, flattering.leaders[0].choice) == ("efficiency", 32)
    assert fair.leaders[0].choice < 32
    assert "counts no variance between prompts" in flattering.notes[0]


def test_a_numeric_key_draws_a_curve_for_each_estimator(ran, small):
    names = ["rloo", "rloo(control=best, label=twin)", "grpo"]
    grid = small | {
        "estimators": names,
        "group_size": [2, 4, 8],
        "tasks": ["default", "eos"],
        "task_seeds": [1, 2],
    }
    sweep = run_sweep(grid, "out")
    default, eos = (figure := sweep.figure()).axes
    assert (default.get_xlabel(), default.get_ylabel(), eos.get_title()) == (
        "group_size",
        "useful_snr",
        "task = eos",
    )
    assert [text.get_text() for text in figure.legends[0].texts] == ["rloo", "twin", "grpo"]
    assert len({line.get_color() for line in eos.lines}) == 3
    table = pd.DataFrame(sweep.rows).query("prompt == 'all' and task == 'eos' and estimator == 'grpo'")
    medians = table.groupby("group_size").useful_snr.median()
    assert list(eos.lines[2].get_xdata()) == [2, 4, 8]
    assert list(eos.lines[2].get_ydata()) == pytest.approx(list(medians))


def test_controls_and_draws_are_keys(ran, small):
    grid = {"command": "train", "estimator": "rloo", "steps": 4, "beta": 0, "no_variance": True}
    sweep = run_sweep(
        small | grid | {"control": ["none", "learned"], "draw": ["independent", "lattice"]}, "out"
    )
    assert (sweep.failed, len({row["reward"] for row in sweep.rows if row["prompt"] == "all"})) == (0, 4)
