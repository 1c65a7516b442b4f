import csv
from dataclasses import replace

import pytest

from rl4llm.experiments import NAMES, catalogue, prompt_weights
from tests.experiments.measured import data

FEW = ("gae", "prompt-weights", "staleness")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def breaking(monkeypatch):
    """`all` is three experiments, and one stage of the second raises."""

    def arrange(stage, error):
        def fail(*_):
            raise error

        monkeypatch.setattr(catalogue, "NAMES", FEW)
        monkeypatch.setattr(prompt_weights, "EXPERIMENT", replace(prompt_weights.EXPERIMENT, **{stage: fail}))

    return arrange


def test_one_experiment_prints_its_answer_and_writes_three_files(cli, tmp_path):
    done = cli("experiment", "Prompt_Weights")
    assert done.status == 0
    assert "How much weight" in done.out
    assert "grpo gives weight 1.86" in done.out
    folder = tmp_path / "experiments"
    assert (folder / "prompt-weights.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in (folder / "prompt-weights.svg").read_text("utf-8")
    with (folder / "prompt-weights.csv").open(newline="") as file:
        assert [float(row["scale"]) for row in csv.DictReader(file)] == list(data("prompt-weights")["scale"])
    assert len(list(folder.iterdir())) == 3


def test_json_alone_writes_nothing(cli, tmp_path):
    result = cli("experiment", "staleness", "--json").json
    (entry,) = result["experiments"]
    assert (result["format"], entry["error"], entry["files"]) == (1, None, [])
    assert len(entry["rows"]) == len(data("staleness").rows)
    assert not list(tmp_path.iterdir())


def test_no_name_lists_them_all(cli):
    listed = NAMES + catalogue.ON_REQUEST
    assert [each["name"] for each in cli("experiment", "--json").json["experiments"]] == list(listed)
    assert cli("experiment").out.count("?") == len(listed) >= 16


def test_bad_input_is_one_line_and_costs_nothing(cli, tmp_path):
    (tmp_path / "taken").write_text("mine")
    for arguments, cause in (
        (["baseline"], "did you mean baselines"),
        (["all", "--out", "taken"], "it is a file"),
    ):
        done = cli("experiment", *arguments)
        assert (done.status, done.err.count("\n")) == (2, 1)
        assert cause in done.err
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


@pytest.mark.parametrize(("stage", "kept"), [("measure", []), ("draw", ["prompt-weights.csv"])])
def test_one_failure_does_not_lose_the_others(cli, tmp_path, breaking, stage, kept):
    breaking(stage, ZeroDivisionError("<b>oops</b>"))
    done = cli("experiment", "all", "--out", "out")
    assert done.status == 1
    assert "[2/3] prompt-weights ... failed: ZeroDivisionError" in done.err
    assert "[3/3] staleness" in done.err
    assert "Traceback" not in done.err
    others = [f"{name}.{kind}" for name in FEW[::2] for kind in ("csv", "png", "svg")]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"index.html", *others, *kept}
    page = (tmp_path / "out" / "index.html").read_text("utf-8")
    assert page.count("<figure") == 2
    assert "&lt;b&gt;oops" in page


def test_ctrl_c_keeps_what_was_done(cli, tmp_path, breaking):
    breaking("measure", KeyboardInterrupt())
    assert cli("experiment", "all", "--out", "out").status == 130
    page = (tmp_path / "out" / "index.html").read_text("utf-8")
    assert page.count("<figure") == 1
    assert "interrupted before prompt-weights, staleness" in page
