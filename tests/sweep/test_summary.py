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
