"""The exit status, the page, and the result in Python."""

import json
import pickle
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from benchmarks.made_up_runs import history, made_up_run
from rl4llm.diagnose import diagnose
from tests.diagnose import writers

HOSTILE = "<script>alert(1)</script><img src=x>$\\oops$\x1b[2J"


@pytest.fixture
def state(tmp_path):
    curves = made_up_run(np.random.default_rng(0), 100) | {f"rewards/{HOSTILE}": np.zeros(100)}
    return history(tmp_path / "state.json", **curves)


def test_the_status_is_0_unless_nothing_could_be_read(cli, state, tmp_path):
    partly = cli("diagnose", tmp_path / "typo", state, "--json")
    assert (partly.status, partly.json["format"], len(partly.json["runs"])) == (0, 1, 1)
    assert "typo does not exist" in partly.err
    assert "groups" not in partly.json["runs"][0]
    for arguments in ([tmp_path / "typo"], [], [state, "--jsn"], [state, "--group-size", "1"]):
        failed = cli("diagnose", *arguments)
        assert (failed.status, failed.out, failed.err.count("\n")) == (2, "", 1)


def test_a_pickle_is_never_opened(cli, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    (tmp_path / "training_args.bin").write_bytes(pickle.dumps(Trap()))
    assert [cli("diagnose", path).status for path in (tmp_path, tmp_path / "training_args.bin")] == [2, 2]
    assert not (tmp_path / "made").exists()


def test_names_prompts_and_responses_stay_text(cli, state, tmp_path):
    rows = [
        {"input": HOSTILE + str(at // 4), "output": HOSTILE, "score": at % 3 % 2, "step": 1}
        for at in range(160)
    ]
    (tmp_path / "1.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = cli("diagnose", state, tmp_path / "1.jsonl", "--out", tmp_path / "out")
    assert "\x1b" not in done.out
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "out/diagnose.html").read_text(encoding="utf-8"))
    assert tags.count("svg") >= 3
    assert not {"script", "img", "link"} & set(tags)
    assert any(text.startswith(HOSTILE.partition("\x1b")[0]) for text in texts)
    assert json.loads((tmp_path / "out/diagnose.json").read_text())["format"] == 1


def test_the_result_in_python(state):
    result = diagnose(state)
    assert "Reward: rising" in str(result)
    assert "<svg" in result._repr_html_()
    frame = result.to_pandas()
    assert list(frame["reward"]) == list(result.runs[0].curves["reward"].values)
    assert frame["evaluation/reward"].count() == 10
    marked = [panel for panel in result.figure().axes if panel.patches]
    assert [panel.get_title().splitlines()[-1] for panel in marked] == ["constant-reward"]


@pytest.mark.parametrize("suffix", ["md", "tex", "txt", "csv", "json", "svg"])
def test_each_suffix_gives_one_file(cli, state, tmp_path, suffix):
    done = cli("diagnose", state, "--out", tmp_path / f"report.{suffix}")
    assert all(words in done.out for words in ("constant-reward", "▁▁▁", "Likely causes:", "Try: "))
    wanted = "evaluation/reward" if suffix == "csv" else "constant-reward"
    assert wanted in (tmp_path / f"report.{suffix}").read_text(encoding="utf-8")


def assert_holds(fresh, stored):
    """Every stored key is still there, with a value of the same kind."""
    assert type(fresh) is type(stored)
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(fresh[key], value)
    elif isinstance(stored, list) and stored:
        assert_holds(fresh[0], stored[0])


def test_the_json_keeps_every_key_of_format_1(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name in ("first", "second"):
        Path(name).mkdir()
        history(
            Path(name, "state.json"),
            reward=np.arange(40) / 50 + rng.normal(0, 0.02, 40),
            **{"rewards/format": [0] * 40},
        )
    scores = 1.0 * (rng.random((50, 4)) < rng.random((50, 1)))
    advantages = (scores - scores.mean(1, keepdims=True)).ravel()
    writers.completions(
        Path("first"), 40, [f"p{at // 4}" for at in range(200)], score=scores.ravel(), advantage=advantages
    )
    cli("diagnose", "first", "second", "missing", "--out", "out")
    stored = json.loads(
        (Path(__file__).parents[1] / "formats" / "diagnose-1.json").read_text(encoding="utf-8")
    )
    fresh = json.loads(Path("out/diagnose.json").read_text(encoding="utf-8"))
    assert_holds(fresh, stored)
    assert fresh["runs"][0]["groups"]["no_signal_share"] == stored["runs"][0]["groups"]["no_signal_share"]
