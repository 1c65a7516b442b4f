import io
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.text import Text
from rich.cells import cell_len

from rl4llm.report import style
from rl4llm.report.terminal import Table, as_text


def labelled(axis):
    low, high = sorted(axis.get_view_interval())
    ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
    return {label.get_text() for place, label in ticks if low <= place <= high} - {""}


@settings(max_examples=30)
@given(st.sampled_from(["linear", "log", "symlog"]), st.floats(-12, 12), st.floats(-4, 1.3))
def test_every_axis_has_three_different_labels(scale, start, span):
    with style.canvas(size=(1.2, 1)) as (_, axes):
        axes.plot([10**start, 10 ** (start + 10**span)], [0, 1])
        axes.set_xscale(scale)
    assert min(len(labelled(axes.xaxis)), len(labelled(axes.yaxis))) >= 3


def test_control_characters_reach_no_figure():
    dirty = "a\x1b[0m\x00\x07\udcffb"
    with style.canvas() as (figure, axes):
        axes.bar([dirty], [1], label=dirty)
        axes.set_yticks([1], [dirty])
        axes.legend()
    figure.suptitle(dirty + "\nnext")
    figure.savefig(svg := io.BytesIO(), format="svg")
    ElementTree.fromstring(svg.getvalue())
    assert {text.get_text() for text in figure.findobj(Text)} == {"", "a[0mb", "a[0mb\nnext"}


@pytest.mark.parametrize("width", [50, 80, 120])
def test_a_table_fits_the_terminal_and_keeps_every_figure(width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    names = ("数据/" + "x" * 70 + ".py:f", "rloo\x1b")
    rows = [[name, *(f"{row}.{column:02}±0.1" for column in range(20))] for row, name in enumerate(names)]
    text = as_text(Table(["estimator", *(f"prompt {column}" for column in range(20))], rows))
    assert max(map(cell_len, text.splitlines())) <= width
    assert all(cell in text for row in rows for cell in row[1:])
    assert "\x1b" not in text
