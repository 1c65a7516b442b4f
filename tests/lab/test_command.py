import csv

import pytest


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_summary_and_figure(cli, tmp_path):
    result = cli("lab")
    assert result.status == 0
    for line in (
        "final reward  (no baseline): 0.975",
        "final reward  (baseline)   : 0.976",
        "mean grad-var (no baseline): 0.0271",
        "mean grad-var (baseline)   : 0.0949",
        "variance reduction factor  : 0.29x",
        "3.5 times more variance",
        "Rewards of 8 or 9",
        "41.6 times less variance",
    ):
        assert line in result.out
    assert (tmp_path / "reinforce_variance.png").read_bytes().startswith(b"\x89PNG")


def test_json_alone_writes_nothing(cli, tmp_path):
    rows = cli("lab", "--reward-offset", -3, "--steps", 20, "--json").json["rows"]
    assert [row["reward_offset"] for row in rows] == [-3] * 4
    assert rows[0]["variance"] > 10 * rows[2]["variance"]
    assert not list(tmp_path.iterdir())


def test_one_step_into_a_folder(cli, tmp_path):
    assert cli("lab", "--steps", 1, "--reward-offset", 2, "--out", "here").status == 0
    with (tmp_path / "here" / "reinforce_variance.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 4
