"""The notebook runs, and each of its results shows as a table or a picture."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]


def test_every_cell_shows_a_table_or_one_picture(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    for cell in (each for each in notebook.cells if each.cell_type == "code"):
        (shown,) = (output.data for output in cell.outputs if "data" in output)
        assert "image/png" in shown if "figure()" in cell.source else "<table" in shown["text/html"], (
            cell.source
        )
