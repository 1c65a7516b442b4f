"""A stored cell is reused only while all that it was computed from is unchanged."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rl4llm.sweep import run_sweep
from rl4llm.usercode import dependencies


@pytest.fixture
def lib(tmp_path, monkeypatch):
    """A folder on the path, away from the user's file."""
    for name in ("lib", "own", "data"):
        Path(name).mkdir()
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.setenv("RL4LLM_TEST_K", "2")
    Path("lib/far.py").write_text("from further import K")
    Path("lib/further.py").write_text("K = 2")
    Path("lib/reader.py").write_text("K = int(open('data/k.txt').read())")
    Path("data/k.txt").write_text("2")
    Path("data/other.txt").write_text("")
    return tmp_path / "lib"


def write(name, text):
    return lambda monkeypatch: Path(name).write_text(text)


def shadow(monkeypatch):
    Path("first").mkdir()
    Path("first/far.py").write_text("K = 3")
    monkeypatch.syspath_prepend(Path("first").resolve())


# What stands above the function, the factor in it, a change that makes that 3 in place of 2, and its name.
CHANGES = {
    "module": ("import far", "far.K", write("lib/further.py", "K = 3"), "further.py"),
    "import inside": ("", "__import__('far').K", write("lib/further.py", "K = 3"), "further.py"),
    "import_module": (
        "import importlib", "importlib.import_module('far').K", write("lib/far.py", "K = 3"), "far.py",
    ),
    "another module": ("import far", "far.K", shadow, "where far is imported from"),
    "new module": (
        "try:\n    from optional_extra import K\nexcept ImportError:\n    K = 2", "K",
        write("lib/optional_extra.py", "K = 3"), "where optional_extra is imported from",
    ),
    "data": ("import numpy as np\nK = np.loadtxt('data/k.txt')", "K", write("data/k.txt", "3"), "data/k.txt"),
    "data in a call": (
        "import pathlib", "int(pathlib.Path('data/k.txt').read_text())", write("data/k.txt", "3"),
        "data/k.txt",
    ),
    "a module's data": ("import reader", "reader.K", write("data/k.txt", "3"), "data/k.txt"),
    "new file": ("import os\nK = 2 + os.path.exists('data/flag')", "K", write("data/flag", ""), "data/flag"),
    "folder": ("import glob\nK = len(glob.glob('data/*'))", "K", write("data/new", ""), "what data holds"),
    "variable": (
        "import os\nK = int(os.getenv('RL4LLM_TEST_K'))", "K",
        lambda patch: patch.setenv("RL4LLM_TEST_K", "3"), "the environment variable RL4LLM_TEST_K",
    ),
}  # fmt: skip


def scales(sweep):
    return [round(row["scale"], 9) for row in sweep.rows if row["prompt"] == "all"]


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_computes_again_the_cells_that_used_it_and_says_why(ran, small, lib, monkeypatch, kind):
    above, factor, change, name = CHANGES[kind]
    Path("own/mine.py").write_text(f"{above}\ndef f(rewards): return {factor} * rewards")
    grid, said = small | {"estimators": ["own/mine.py:f", "reinforce"], "task_seeds": [1, 2]}, []
    assert scales(run_sweep(grid, "out")) == [2, 1, 2, 1]
    Path("data/other.txt").write_text("changed")
    Path("lib/unused.py").write_text("")
    assert run_sweep(grid, "out").computed == 0

    change(monkeypatch)
    again = run_sweep(grid, "out", say=said.append)
    assert (scales(again), again.reused) == ([3, 1, 3, 1], 2)
    assert again.changed[0].endswith(name)
    assert f"{name} (2 of 4 cells)" in said[0]
    assert run_sweep(grid, "out").computed == 0


def test_what_a_function_writes_is_no_dependency(ran, small, lib):
    Path("own/mine.py").write_text(
        "import tempfile\nopen('log', 'a').write('x')\nopen('scratch', 'w').write(tempfile.mktemp())\n"
        "open('scratch').read()\ndef f(rewards): return rewards"
    )
    assert [run_sweep(small | {"estimator": "own/mine.py:f"}, "out").reused for _ in range(2)] == [0, 1]


def test_a_cell_that_runs_another_program_is_never_reused(ran, small, lib):
    Path("own/mine.py").write_text(
        "import subprocess\nsubprocess.run(['true'])\ndef f(rewards): return rewards"
    )
    _, again = (run_sweep(small | {"estimator": "own/mine.py:f"}, "out") for _ in range(2))
    assert (again.reused, again.changed) == (0, ("perhaps another program, which your code uses",))


def test_a_file_that_a_compiled_library_reads_counts_if_it_is_named(ran, small, lib):
    Path("own/mine.py").write_text("WEIGHTS = 'data/w.h5'\ndef f(rewards): return rewards")
    for text in "12":
        Path("data/w.h5").write_text(text)
        found = run_sweep(small | {"estimator": "own/mine.py:f"}, "out")
    assert (found.reused, found.changed) == (0, ("data/w.h5",))


def test_an_installed_package_counts_by_its_version_and_its_files(tmp_path, monkeypatch):
    def install(version, digest):
        shutil.rmtree(site := tmp_path / "site-packages", ignore_errors=True)
        (record := site / f"Py_Mine-{version}.dist-info" / "RECORD").parent.mkdir(parents=True)
        record.write_text(f"mine/__init__.py,sha256={digest},5\n../../bin/mine,sha256={tmp_path},9\n")
        return dependencies.fingerprints(["package mine"])

    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    first = install("1.0", "a")
    assert dependencies.changes(first, install("1.0", "a")) == []
    assert dependencies.changes(first, install("1.0", "b")) == ["the installed mine"]
    assert dependencies.changes(first, install("1.1", "a")) == ["the installed mine (1.0, now 1.1)"]


def test_a_cell_records_its_packages_and_one_that_recorded_nothing_is_not_reused(ran, small):
    run_sweep(grid := small | {"estimator": "rloo"}, "out")
    stored = json.loads((path := Path(f"out/cells/{ran[0].key}.json")).read_text())
    path.write_text(
        json.dumps(stored | {"dependencies": stored["dependencies"] | {"package numpy": "1.0 a"}})
    )
    assert run_sweep(grid, "out").changed[0].startswith("the installed numpy (1.0, now 2.")
    path.write_text(json.dumps({key: value for key, value in stored.items() if key != "dependencies"}))
    assert (run_sweep(grid, "out").changed, len(ran)) == (("the version of rl4llm",), 3)


def test_a_worker_with_other_code_computes_nothing(ran, small, monkeypatch):
    monkeypatch.setattr("rl4llm.sweep.plan.own_code", lambda: "edited")
    assert (
        "its worker runs other code of rl4llm"
        in run_sweep(small | {"estimator": "rloo"}, "out").rows[0]["error"]
    )


@pytest.mark.slow
def test_real_workers_notice_the_path_and_rl4llms_own_code(lib, monkeypatch):
    shutil.copytree(dependencies.PACKAGE, "copy/rl4llm")
    monkeypatch.setenv("PYTHONPATH", f"{Path('copy').resolve()}:{lib}")
    Path("own/mine.py").write_text("def f(rewards):\n    import far\n    return far.K * rewards")
    Path("grid.toml").write_text('estimators = ["own/mine.py:f", "rloo"]\nvocab = 3\nlength = 2\nG = [2, 3]')

    def sweep():
        command = [
            sys.executable,
            "-m",
            "rl4llm",
            "sweep",
            "grid.toml",
            "--out",
            "out",
            "--workers",
            "1",
            "--json",
        ]
        found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return found["computed"], found["changed"], round(found["rows"][0]["scale"], 9)

    assert sweep() == (4, [], 2)
    Path("lib/further.py").write_text("K = 3")
    assert sweep() == (2, [str(lib / "further.py")], 3)
    with Path("copy/rl4llm/metrics.py").open("a") as source:
        source.write("# edited\n")
    assert sweep() == (4, ["rl4llm's own code"], 3)
