"""What a sweep computes, and what it remembers."""

import json
import re
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import rl4llm
from rl4llm.errors import UsageError
from rl4llm.files.runs import save_training
from rl4llm.sweep import run_sweep
from rl4llm.sweep.store import Store


def task_of(small, name="default", **more):
    return rl4llm.make_task(name, **{key: small[key] for key in ("vocab", "length", "targets")}, **more)


def column(sweep, name, **where):
    return [row.get(name) for row in sweep.rows if where.items() <= row.items()]


def test_rows_are_those_of_compare(ran, small):
    axes = {
        "tasks": ["default", "eos"],
        "task_seeds": [1, 7],
        "group_size": [2, 3],
        "kl": ["none", "k3-loss"],
    }
    sweep = run_sweep(small | axes | {"estimators": ["rloo", "grpo"], "at": "optimal:0.3"}, "out")
    assert (sweep.cells, sweep.computed, len(sweep.rows)) == (32, 32, 96)
    direct = rl4llm.compare(
        "grpo", task_of(small, "eos", seed=7), group_size=2, kl="k3-loss", at="optimal:0.3"
    )
    where = {"task": "eos", "task_seed": 7, "group_size": 2, "kl": "k3-loss", "estimator": "grpo"}
    assert column(sweep, "useful_snr", **where) == [row.useful_snr for row in direct.rows]


def test_rows_are_those_of_train(ran, small):
    grid = {"command": "train", "methods": ["rloo", "dpo"], "seeds": [4, 9], "steps": 6, "records": 2}
    sweep = run_sweep(small | grid | {"kl": ["k1-reward", "k3-loss"], "beta": 0.2}, "out")
    direct = rl4llm.train(
        "rloo", task_of(small), steps=6, seeds=[9], records=2, group_size=3, kl="k3-loss", beta=0.2
    )
    for name in ("kl_to_optimal", "length", "variance"):
        found = column(sweep, name, estimator="rloo", seed=9, kl="k3-loss", prompt="all")
        assert found == pytest.approx(direct[0].curve(name)[0], rel=1e-12)
    assert sweep.values["rloo"][-1] == pytest.approx(direct[0].final("kl_to_optimal"))
    # DPO has no KL term to vary: it runs once a seed, and stands in both settings.
    assert (sweep.cells, len(ran), sweep.failed, sweep.rows[0]["max_length"]) == (8, 6, 0, 2)


def test_rows_are_those_of_fixed_point(ran, small):
    grid = {"command": "fixed_point", "estimators": ["rloo", "group-mean"], "kl": ["k1-reward", "k3-loss"]}
    sweep = run_sweep(small | grid, "out")
    direct = rl4llm.fixed_point("rloo", task_of(small), group_size=3, kl="k3-loss")
    assert column(sweep, "reward", estimator="rloo", kl="k3-loss") == [row.reward for row in direct.rows]
    tied = [(each.best, each.alone) for each in sweep.summary if each.value == "k1-reward"]
    assert (sweep.judged_by, tied) == ("kl_to_optimal", [(1, 0), (1, 0)])


def test_an_option_goes_to_those_that_have_it(ran, small):
    sweep = run_sweep(small | {"estimators": ["rloo", "gae"], "set": {"lam": [0, 1]}}, "out")
    assert (sweep.cells, len(ran)) == (4, 3)
    direct = rl4llm.compare(["gae(lam=0)", "gae(lam=1)"], task_of(small), group_size=3).rows
    assert column(sweep, "variance", estimator="gae") == [row.variance for row in direct]


def test_a_task_without_a_seed_counts_once(ran, small):
    sweep = run_sweep(small | {"estimator": "rloo", "tasks": ["steps", "eos"], "task_seeds": "1..3"}, "out")
    assert column(sweep, "task_seed", prompt="all") == [None, 1, 2, 3]


def test_it_does_only_what_is_missing(ran, small):
    grid = small | {"estimators": ["rloo", "grpo"], "task_seeds": [1, 2]}
    first = run_sweep(grid, "out")
    again = run_sweep(grid, "out", figure="variance")
    assert (again.rows, again.reused, again.changed, len(ran)) == (first.rows, 4, (), 4)
    moved = run_sweep(grid | {"task_seeds": [2, 3]}, "out")
    assert (moved.computed, moved.reused, moved.changed) == (2, 2, ("the grid's task_seed",))
    assert moved.rows == run_sweep(grid | {"task_seeds": [2, 3]}, "fresh").rows


def test_another_version_computes_afresh(ran, small, monkeypatch):
    run_sweep(small | {"estimator": "rloo"}, "out")
    monkeypatch.setattr(rl4llm, "__version__", "99")
    again = run_sweep(small | {"estimator": "rloo"}, "out")
    assert (again.computed, again.changed) == (1, ("the version of rl4llm",))


@pytest.mark.parametrize(
    ("edited", "text", "scale"),
    [
        ("mine.py", "def f(rewards): return 7 * rewards", 7),
        ("helper.py", "from kit.inner import BASE\nFACTOR = 2 * BASE", 12),
        ("kit/inner.py", "BASE = 5", 15),
        ("weight.txt", "4", 8),
    ],
)
def test_it_notices_a_change_to_any_file_of_the_users(ran, small, edited, text, scale):
    Path("lib/kit").mkdir(parents=True)
    for name, source in {
        "mine.py": "import pathlib, helper\n"
        "WEIGHT = int(pathlib.Path(__file__).with_name('weight.txt').read_text())\n"
        "def f(rewards): return WEIGHT * helper.FACTOR * rewards",
        "helper.py": "from kit.inner import BASE\nFACTOR = BASE",
        "kit/inner.py": "BASE = 2",
        "weight.txt": "3",
        "unused.py": "",
    }.items():
        Path("lib", name).write_text(source)
    grid, path = small | {"estimators": ["rloo", "lib/mine.py:f"], "files": "lib/weight.txt"}, list(sys.path)
    assert run_sweep(grid, "out").rows[-1]["scale"] == pytest.approx(6)
    Path("lib/unused.py").write_text("changed = True")
    assert run_sweep(grid, "out").computed == 0
    Path("lib", edited).write_text(text)
    again = run_sweep(grid, "out")
    assert (again.computed, again.reused, again.changed) == (1, 1, ("lib/mine.py",))
    assert (again.rows[-1]["estimator"], again.rows[-1]["scale"]) == ("lib/mine.py:f", pytest.approx(scale))
    assert (sys.path, "helper" in sys.modules) == (path, False)


def test_a_data_file_that_is_not_listed_is_named(ran, small):
    Path("w.txt").write_text("1")
    Path("mine.py").write_text("open(__file__.replace('mine.py', 'w.txt'))\ndef f(rewards): return rewards")
    with pytest.raises(UsageError, match=r"'w.txt'.*under files"):
        run_sweep(small | {"estimator": "mine.py:f"}, "out")


def test_paths_start_from_the_grid_and_a_saved_run_travels(ran):
    Path("study").mkdir()
    Path("study/own.py").write_text(
        "import rl4llm\ndef task(seed): return rl4llm.make_task(vocab=3, length=2, seed=seed)"
    )
    training = rl4llm.train(["exact", "rloo"], rl4llm.make_task(vocab=3, length=2, seed=5), steps=9, seeds=2)
    save_training(training, "study/runs")
    Path("study/grid.toml").write_text(
        'estimator = "rloo"\ntask = "own.py:task"\ntask_seed = 5\nat = "runs:rloo:1"'
    )
    row = run_sweep("study/grid.toml", "out").rows[-1]
    assert row["pass_rate"] == pytest.approx(training["rloo"].curve("reward")[1, -1])


def test_a_failing_cell_is_recorded_and_tried_again(ran, small):
    Path("mine.py").write_text(
        "def f(rewards):\n    return rewards / (len(rewards) - 2) + 1 // (len(rewards) - 2)"
    )
    grid = small | {"estimators": ["mine.py:f", "rloo"], "group_size": [1, 2, 3]}
    sweep = run_sweep(grid, "out")
    errors = {(row["estimator"], row["group_size"]): row["error"] for row in sweep.rows if row["error"]}
    assert list(errors) == [("rloo", 1), ("mine.py:f", 2)]
    assert errors["mine.py:f", 2].startswith("mine.py:f raised ZeroDivisionError")
    assert (sweep.computed, sweep.failed, sweep.complete, len(sweep.rows)) == (4, 2, True, 14)
    assert (run_sweep(grid, "out").rows, len(ran)) == (sweep.rows, 8)


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"format": 1}', '{"format": 1, "key": "KEY", "rows": [3]}', "\0"]
)
def test_a_damaged_cell_is_computed_again(ran, small, damage):
    grid = small | {"estimators": ["rloo", "grpo"]}
    first = run_sweep(grid, "out")
    for name in (ran[0].key, "grid"):
        Path(f"out/cells/{name}.json").write_text(damage.replace("KEY", ran[0].key))
    again = run_sweep(grid, "out")
    assert (again.rows, again.computed) == (first.rows, 1)


def test_a_later_format_is_left_alone(ran, small):
    Path("out/cells").mkdir(parents=True)
    Path("out/cells/grid.json").write_text('{"format": 3}')
    with pytest.raises(UsageError, match="upgrade rl4llm"):
        run_sweep(small, "out")
    assert json.loads(Path("out/cells/grid.json").read_text()) == {"format": 3}


def test_an_interruption_keeps_what_finished(ran, small):
    def advance():
        if len(ran) == 2:
            raise KeyboardInterrupt

    said, grid = [], small | {"estimator": "rloo", "task_seeds": "1..5"}
    with pytest.raises(KeyboardInterrupt):
        run_sweep(grid, "out", progress=lambda total: nullcontext(advance), say=said.append)
    assert said == ["2 of 5 cells are done and kept in out"]
    assert (run_sweep(grid, "out").reused, len(ran)) == (2, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"figure": "reward"}, "unknown figure of compare"),
        ({"workers": 0}, "--workers"),
        *(
            ({"scheduler": address}, "takes an address")
            for address in ("", "local", "inproc://x:1", "a:99999")
        ),
    ],
)
def test_bad_options(small, options, message):
    with pytest.raises(UsageError, match=message):
        run_sweep(small, "out", **options)
    assert not Path("out").exists()


@pytest.mark.parametrize("figure", ['"high"', "[1]", "true", "NaN", "1e999"])
def test_a_cell_with_no_number_for_a_figure_is_computed_again(ran, small, figure):
    first = run_sweep(small | {"estimator": "rloo"}, "out")
    path = Path(f"out/cells/{ran[0].key}.json")
    path.write_text(re.sub(r'"useful_snr": [^,]+', f'"useful_snr": {figure}', path.read_text()))
    again = run_sweep(small | {"estimator": "rloo"}, "out")
    assert (again.rows, again.computed) == (first.rows, 1)


def test_a_folder_of_format_1_opens_and_its_cells_stand_in_for_none(ran):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "sweep-1", "out")
    old = {path: path.read_bytes() for path in Path("out/cells").glob("?" * 32 + ".json")}
    sweep = run_sweep("out/grid.toml", "out")
    assert (sweep.computed, sweep.reused, sweep.changed) == (2, 0, ("the version of rl4llm",))
    assert all(path.read_bytes() == content for path, content in old.items())


def test_a_module_of_a_package_travels(ran, small):
    Path("study/pkg").mkdir(parents=True)
    Path("study/pkg/core.py").write_text("K = 2")
    Path("study/pkg/adv.py").write_text("from .core import K\ndef f(rewards): return K * rewards")
    Path("study/grid.toml").write_text('estimators = ["pkg.adv:f", "pkg/adv.py:f"]\nvocab = 3\nlength = 2')
    rows = run_sweep("study/grid.toml", "out").rows
    assert {row["estimator"]: round(row["scale"], 9) for row in rows} == {"pkg.adv:f": 2, "pkg/adv.py:f": 2}
    Path("study/pkg/core.py").write_text("K = 3")
    assert run_sweep("study/grid.toml", "out").rows[0]["scale"] == pytest.approx(3)


def test_a_sweep_shows_itself(ran, small):
    sweep = run_sweep(small | {"estimators": ["rloo", "grpo(label=Ours)"], "task_seeds": [1, 2]}, "out")
    assert "best in settings" in str(sweep)
    assert ">Ours</td>" in sweep._repr_html_()
    assert sweep.to_pandas().useful_snr.tolist() == column(sweep, "useful_snr")
    assert len(sweep.figure().axes) == 2


def test_group_sizes_are_ranked_per_rollout_and_a_ranking_at_unequal_cost_says_so(ran):
    grid = {"estimator": "rloo", "group_sizes": [2, 8, 64], "task": "steps", "length": 1, "targets": [0]}
    raw, fair = (run_sweep(grid, "out", rank="G", figure=figure) for figure in ("useful_snr", None))
    assert (raw.leaders[0].choice, raw.unequal_cost, fair.unequal_cost) == (64, 1, 0)
    assert "group_size = 64 draws up to 32 times the rollouts of group_size = 2" in str(raw)
    for size in (2, 8, 64):
        assert fair.values[size] == pytest.approx([raw.values[size][0] / size])


def test_dynamic_sampling_wins_at_equal_steps_and_loses_at_equal_rollouts(ran):
    grid = {
        "command": "train",
        "methods": ["dapo", "dapo-dynamic"],
        "beta": 0,
        "seeds": 2,
        "no_variance": True,
    }
    by_steps, by_budget = (run_sweep(grid | how, "out") for how in ({"steps": 100}, {"budget": 3200}))
    assert (by_steps.leaders[0].choice, by_steps.leaders[0].alone, by_steps.unequal_cost) == (
        "dapo-dynamic",
        2,
        2,
    )
    assert (by_budget.leaders[0].choice, by_budget.leaders[0].alone, by_budget.unequal_cost) == ("dapo", 2, 0)


def test_the_stored_sample_of_format_2_opens(ran):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "sweep-2", "out")
    stored = json.loads(Path("out/sweep.json").read_text())
    cells = [Store(Path("out")).load(path.stem) for path in Path("out/cells").glob("?" * 32 + ".json")]
    assert sorted(each.rows[-1]["rollouts"] for each in cells) == [2, 3]
    assert list(run_sweep("out/grid.toml", "out").values) == [each["choice"] for each in stored["summary"]]
