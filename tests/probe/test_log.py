from pathlib import Path

import pytest

from rl4llm.errors import UsageError
from rl4llm.probe.log import append_record, read_probe_log

SAMPLE = Path(__file__).parents[1] / "formats" / "probe-1" / "probe.jsonl"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "probe.jsonl"


def test_the_stored_sample_of_format_1_opens():
    log = read_probe_log(SAMPLE)
    assert [m.step for m in log.measurements] == [1, 3, 6, 9]
    first = log.measurements[0]
    assert (first.groups, first.no_signal_share) == (16, 0.6875)
    assert first.groups_needed == pytest.approx(37.09, abs=0.01)
    assert log.measurements[2].groups_needed is None  # Its squared mean is negative.
    assert (log.environment["device"], len(log.progress), log.damaged_lines) == ("CPU (x86_64)", 11, 0)


def test_a_log_cut_anywhere_keeps_every_whole_line(path):
    data = SAMPLE.read_bytes()
    for end in range(0, len(data), 7):
        path.write_bytes(data[:end])
        log = read_probe_log(path)
        whole = [line for line in data.splitlines()[1:] if line in data[:end]]
        assert len(log.progress) + len(log.measurements) == len(whole)
        assert log.damaged_lines <= 1


@pytest.mark.parametrize(
    "line",
    [
        b"\0" * 40,
        b"\xff\xfe{",
        b"[1]",
        b'{"format": 1, "kind": "progres", "step": 40}',
        b'{"format": 1, "kind": "progress", "step": 40.5}',
        b'{"format": 1, "kind": "progress", "step": "x"}',
        b'{"format": 1, "kind": "progress", "step": 40, "reward": [1]}',
        b'{"format": 1, "kind": "start", "step": 0, "environment": 3}',
    ],
)
def test_a_damaged_line_costs_only_itself(path, line):
    path.write_bytes(SAMPLE.read_bytes() + line)
    append_record(path.parent, "progress", {"step": 50, "reward": 0.5})
    log = read_probe_log(path)
    assert (log.damaged_lines, len(log.progress), log.progress[-1].step) == (1, 12, 50)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_saved_again_on_windows_reads_the_same(path, encoding):
    path.write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert read_probe_log(path) == read_probe_log(SAMPLE)


@pytest.mark.parametrize(("resumed_at", "steps"), [(0, []), (4, [1, 3])])
def test_a_new_start_supersedes_later_steps(path, resumed_at, steps):
    path.write_bytes(SAMPLE.read_bytes())
    append_record(path.parent, "start", {"step": resumed_at, "environment": {}})
    assert [m.step for m in read_probe_log(path).measurements] == steps


def test_a_newer_format_is_refused(path):
    path.write_text('{"format": 2, "kind": "start"}\n')
    with pytest.raises(UsageError, match="upgrade rl4llm"):
        read_probe_log(path)
