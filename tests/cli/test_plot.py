import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from rl4llm.probe.figure import probe_figure
from rl4llm.probe.log import append_record, read_probe_log

SAMPLE = Path(__file__).parents[1] / "formats" / "probe-1"


@pytest.fixture
def run_dir(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "run"))


def test_the_panels_hold_the_logged_figures():
    log = read_probe_log(SAMPLE / "probe.jsonl")
    reward, variance, entropy = (list(panel.lines[0].get_ydata()) for panel in probe_figure(log).axes[:3])
    assert reward == [row.reward for row in log.progress]
    assert variance == [row.grad_variance for row in log.measurements]
    assert entropy == [row.entropy for row in log.progress]


@pytest.mark.slow
def test_plot_works_without_torch(run_dir):
    code = "import sys; sys.modules['torch'] = None; from rl4llm.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", code, "plot", run_dir], check=True, capture_output=True)
    assert (run_dir / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_log_cut_mid_line_is_drawn_as_far_as_it_goes(cli, run_dir, tmp_path):
    log = run_dir / "probe.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    result = cli("plot", run_dir, "--json", "--out", tmp_path / "new" / "figure.svg").json
    assert (len(result["progress"]), len(result["measurements"]), result["damaged_lines"]) == (10, 4, 1)
    assert "<svg" in Path(result["figure"]).read_text()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("variances", [[None], [0.0], [0.0, 0.0, 0.0], [2.0, 0.0, 1e-9]], ids=str)
def test_runs_with_little_to_show_are_drawn(cli, tmp_path, variances):
    for step, value in enumerate(variances, 1):
        row = {"step": step, "groups": 2, "grad_variance": value, "grad_squared_mean": value}
        append_record(tmp_path, "measurement", row)
    assert cli("plot", tmp_path).status == 0
    assert (tmp_path / "plot.png").exists()


def test_text_from_the_log_stays_text(cli, run_dir):
    append_record(run_dir, "start", {"step": 99, "environment": {"device": r"$\oops$ [/b]" + "\0"}})
    append_record(run_dir, "notice", {"text": "\x1b[2J[red]"})
    out = cli("plot", run_dir, "--out", run_dir / "plot.svg").out
    assert ElementTree.parse(run_dir / "plot.svg").getroot().tag.endswith("svg")
    assert r"$\oops$ [/b]" in out
    assert "said: [2J[red]" in out


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "holds no run"), ("", "no finished step"), ('{"format": 1, "ki', "cut off")],
)
def test_a_folder_with_nothing_to_draw_gets_one_line(cli, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "probe.jsonl").write_text(content)
    result = cli("plot", tmp_path)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


def test_a_missing_folder_is_named_and_not_created(cli, tmp_path):
    assert "does not exist" in cli("plot", tmp_path / "typo").err
    assert not (tmp_path / "typo").exists()


TRAIN = ("train", "rloo", "grpo", "--steps", 6, "--seeds", 2, "--records", 3)


def test_a_run_of_train_is_drawn(cli, tmp_path):
    trained = cli(*TRAIN, "--json", "--out", tmp_path).json
    result = cli("plot", tmp_path, "--json", "--out", tmp_path / "figure.svg").json
    assert (result["kind"], result["runs"]) == ("train", trained["runs"])
    drawn = Path(result["figure"]).read_text()
    assert all(
        label in drawn for label in ("expected reward", "gradient variance", "entropy", "rloo", "grpo")
    )

    shutil.copy(SAMPLE / "probe.jsonl", tmp_path)
    assert "two kinds of run" in cli("plot", tmp_path).err
    assert "grpo: reward" in cli("plot", tmp_path / "run.npz").out

    (tmp_path / "run.npz").write_bytes((tmp_path / "run.npz").read_bytes()[:-50])
    cut = cli("plot", tmp_path / "run.npz")
    assert (cut.status, cut.err.count("\n")) == (2, 1)
    assert "damaged" in cut.err


@pytest.mark.slow
def test_a_run_of_train_without_variance_says_so(cli, tmp_path):
    cli(*TRAIN, "--no-variance", "--out", tmp_path)
    assert "No gradient variance was recorded for rloo, grpo." in cli("plot", tmp_path).out
