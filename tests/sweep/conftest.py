import pytest

from rl4llm.sweep import run
from rl4llm.sweep.cell import run_cell


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small():
    return {"vocab": 3, "length": 2, "targets": [0, 1], "group_size": 3}


@pytest.fixture
def ran(monkeypatch):
    """Cells run in this process, which is quick, and are listed here. No report is drawn."""
    cells = []

    def inline(missing, workers):
        for cell in missing:
            cells.append(cell)
            yield cell, run_cell(cell)

    monkeypatch.setattr(run, "run_locally", inline)
    monkeypatch.setattr(run.Sweep, "write_folder", lambda sweep, folder: [])
    return cells
