import io
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from rich.cells import cell_len
from scipy.spatial.distance import pdist

from rl4llm.report import style
from rl4llm.report.document import Table
from rl4llm.report.terminal import as_text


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


def test_variants_of_one_method_get_colours_that_can_be_told_apart():
    names = ["rloo", "rloo(ratio=clip)", "rloo(ratio=token)", "grpo", "dapo", "mine.py:loss"]
    found = style.looks(names)
    assert list(found) == names
    assert [found[name]["color"] for name in ("rloo", "grpo")] == [style.colour("rloo"), style.colour("grpo")]
    colours = np.array([to_rgb(look["color"]) for look in found.values()])
    assert pdist(colours).min() > 0.2
    many = style.looks(f"gae(lam={n})" for n in range(30)).values()
    assert len({(look["color"], look["linestyle"], look["marker"]) for look in many}) == 30


@pytest.mark.parametrize(("count", "length"), [(3, 5), (20, 12), (6, 45), (2, 200)])
def test_a_legend_fits_its_figure_and_covers_no_axes(count, length):
    with style.canvas() as (figure, axes):
        for n in range(count):
            axes.plot([0, 1], [n, 1], label=f"{n}{'estimator(a=1)' * 20}"[:length])
        style.legend_below(figure)
    figure.draw_without_rendering()
    box = figure.legends[0].get_window_extent()
    assert (box.x0 >= 0, box.x1 <= figure.bbox.x1, box.y0 >= 0) == (True, True, True)
    assert box.y1 < axes.get_window_extent().y0
