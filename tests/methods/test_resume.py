"""A run that is stopped and resumed is the unbroken one, bit for bit."""

import itertools
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rl4llm
from rl4llm.errors import UsageError
from rl4llm.files.runs import load_training, save_training
from rl4llm.methods import session, train

SMALL = rl4llm.make_task("eos", vocab=3, length=3, targets=[0, 1])


def assert_same(one, other):
    assert (one.complete, one.steps) == (True, other.steps)
    np.testing.assert_equal(one.rows(every_step=True), other.rows(every_step=True))
    for first, second in zip(one.runs, other.runs, strict=True):
        np.testing.assert_array_equal(first.params, second.params)


def stopped(methods, folder, after, **options):
    calls = itertools.count(1)

    def progress(_):
        if next(calls) == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(methods, SMALL, progress=progress, rescue=lambda part: save_training(part, folder), **options)
    return load_training(folder)


@pytest.mark.parametrize("seconds", [0, 100])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("ppo", {"steps": 12, "lag": 3, "sampler_noise": 0.2, "keep_policies": True}),
        ("running-mean", {"steps": 12, "expected": True, "lag": 2}),
        ("dapo-dynamic", {"budget": 500, "beta": 0}),
        ("dpo(pairs=300)", {"steps": 12}),
        ("dapo(control=learned)", {"steps": 12, "draw": "lattice", "variance": False}),
        ("reinforce(control=best)", {"steps": 12, "beta": 0, "variance": False}),
    ],
)
def test_from_python(method, options, seconds, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "SAVE_SECONDS", seconds)
    monkeypatch.setattr(session, "SAVE_SHARE", 0)
    methods, options = ["rloo", method], options | {"seeds": 2, "records": 3}
    whole = train(methods, SMALL, **options)
    part = stopped(methods, tmp_path, 4, **options)
    part = stopped(methods, tmp_path, whole[0].steps[-1] + 5, resume=part, **options)
    assert (part[0].state, part[1].state["counts"][0] > 0) == (None, seconds == 0)
    assert_same(train(methods, SMALL, resume=part, **options), whole)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"steps": 9}, "steps"),
        ({"kl": "k3-loss"}, "kl"),
        ({"task": SMALL.shifted(1, 1)}, "task"),
        ({"seeds": [1]}, "seeds"),
    ],
)
def test_another_command_is_refused(change, named, tmp_path):
    part = stopped("rloo", tmp_path, 2, steps=8, seeds=1)
    with pytest.raises(UsageError, match=f"differs in {named}"):
        train("rloo", **{"task": SMALL, "steps": 8, "seeds": 1, "resume": part} | change)


def test_a_method_whose_file_was_edited_starts_again(tmp_path):
    path, options = tmp_path / "f.py", {"steps": 6, "seeds": 1}
    path.write_text("def f(rewards): return rewards")
    part = stopped([f"{path}:f", "rloo"], tmp_path, 8, **options)
    path.write_text("def f(rewards): return -rewards")
    assert_same(*(train([f"{path}:f", "rloo"], SMALL, resume=each, **options) for each in (part, None)))


@pytest.mark.parametrize(("how", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_after_a_signal(cli, how, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f.py").write_text(
        "import os, time\n"
        "def f(rewards):\n"
        "    while not os.path.exists('gate'):\n"
        "        print('waiting', flush=True)\n"
        "        time.sleep(0.1)\n"
        "    return rewards\n"
    )
    command = ["train", "rloo", "f.py:f", "--steps", "9", "--seeds", "2", "--no-variance", "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "rl4llm", *command, "--out", "out"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert any(b"waiting" in line for line in process.stderr)
        process.send_signal(how)
        process.communicate(timeout=120)
    assert (process.returncode, load_training("out")["rloo"].steps[-1]) == (status, 9)
    Path("gate").touch()
    assert cli(*command, "--out", "out", "--resume").json == cli(*command).json
    assert ([path.name for path in Path("out").glob("*.npz")], load_training("out").complete) == (
        ["run.npz"],
        True,
    )


def test_the_stored_sample_of_format_2_goes_on_to_an_unbroken_runs_end():
    part = load_training(Path(__file__).parents[1] / "formats" / "run-2.npz")
    assert (part.complete, part.budget, part.lag, part.sampler.noise) == (False, 48, 2, 0.2)
    assert [(run.steps[-1], run.state is None) for run in part.runs] == [(6, True), (3, False)]
    task = rl4llm.make_task(vocab=2, length=2, targets=[0, 1])
    options = {"budget": 48, "group_size": 4, "lag": 2, "sampler_noise": 0.2, "seeds": 2, "records": 3}
    resumed, whole = (train(["rloo", "ppo"], task, resume=each, **options) for each in (part, None))
    np.testing.assert_allclose(resumed["ppo"].params, whole["ppo"].params, atol=1e-6)
