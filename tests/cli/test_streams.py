"""No command loses its files to its output, or its output to its files."""

import errno
import io
import re
import sys
from pathlib import Path

import pytest

from rl4llm.cli.main import run

SMALL = ("--vocab", "3", "--length", "2", "--targets", "0,1")
COMMANDS = {
    "compare.csv": ("compare", "rloo", *SMALL),
    "fixed-point.csv": ("fixed-point", "rloo", *SMALL),
    "run.csv": ("train", "rloo", "--steps", "3", "--seeds", "1", *SMALL),
    "reinforce_variance.csv": ("lab", "--steps", "5", "--reward-offset", "0"),
    "prompt-weights.csv": ("experiment", "prompt-weights"),
    "sweep.csv": ("sweep", "grid.toml", "--workers", "1"),
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("grid.toml").write_text('estimator = "rloo"\nvocab = 3\nlength = 2')


class Failing(io.StringIO):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def write(self, text):
        raise OSError(self.number, "No space left on device")


@pytest.mark.parametrize(
    ("file", "number"), [*((file, errno.EPIPE) for file in COMMANDS), ("compare.csv", errno.ENOSPC)]
)
@pytest.mark.slow
def test_files_are_written_although_nobody_reads(file, number, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Failing(number))
        status = run([*COMMANDS[file], "--out", "out"])
    assert (status, Path("out", file).is_file()) == (141 if number == errno.EPIPE else 2, True)
    assert ("error: cannot write to standard output" in capsys.readouterr().err) == (number == errno.ENOSPC)


@pytest.mark.parametrize("file", COMMANDS)
def test_the_result_is_printed_although_it_cannot_be_saved(cli, file, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if file == "sweep.csv":
        Path("out/sweep.csv").mkdir(parents=True)
    else:
        monkeypatch.setattr("os.replace", full)
    done = cli(*COMMANDS[file], "--out", "out")
    assert (done.status > 0, len(done.out.splitlines()) > 4, "cannot write" in done.err) == (True,) * 3


@pytest.mark.parametrize("file", COMMANDS)
def test_a_figure_for_a_paper(cli, file):
    assert cli(*COMMANDS[file], "--out", "paper/fig.pdf").status == 0
    kinds = set(re.findall(rb"/Subtype /(Type\d)", Path("paper/fig.pdf").read_bytes()))
    assert kinds == {b"Type0"}


def test_a_figures_name_never_becomes_a_folder(cli):
    done = cli("experiment", "all", "--out", "fig.svg")
    assert (done.status, Path("fig.svg").exists()) == (2, False)


def test_fixed_point_fails_when_every_row_does(cli):
    Path("f.py").write_text("def f(rewards, logprobs, mask): return (rewards[:, None] - logprobs) * mask")
    done = cli("fixed-point", "f.py:f", "--kl", "k3-loss")
    assert (done.status, done.out, done.err.count("\n"), "f.py:f: " in done.err) == (2, "", 1, True)
