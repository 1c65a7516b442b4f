"""Every figure has labelled axes, each method in its own colour, and no text on other text."""

from itertools import combinations

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import same_color

from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.experiments import catalogue
from rl4llm.experiments.common.panels import panels
from rl4llm.methods.catalogue import METHODS
from rl4llm.report.style import colour
from tests.experiments.measured import EVERY, data


def texts(axes):
    for axis, limits in ((axes.xaxis, axes.get_xlim()), (axes.yaxis, axes.get_ylim())):
        yield axis.label
        ticks = axis.get_major_ticks() + axis.get_minor_ticks()
        yield from (tick.label1 for tick in ticks if min(limits) <= tick.get_loc() <= max(limits))
    yield from axes.texts
    yield axes._left_title


def faults(figure):
    FigureCanvasAgg(figure).draw()
    legends = figure.legends + [axes.get_legend() for axes in figure.axes if axes.get_legend()]
    written = [text for axes in figure.axes for text in texts(axes) if text.get_visible() and text.get_text()]
    boxes = [(str(each), each.get_window_extent()) for each in written + legends]
    for (one, first), (other, second) in combinations(boxes, 2):
        if first.padded(-0.5).overlaps(second):
            yield f"{one} is on {other}"
    for name, box in boxes:
        if not all(figure.bbox.padded(1).contains(*corner) for corner in box.corners()):
            yield f"{name} is cut off"
    for axes in figure.axes:
        if not (axes.get_xlabel() and axes.get_ylabel() and axes.has_data()):
            yield "unlabelled or empty axes"
        if any(legend.get_window_extent().overlaps(axes.bbox) for legend in legends):
            yield "a legend is on the data"
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            if (method := label.replace(",", "(").partition("(")[0]) in CATALOGUE | METHODS:
                drawn = handle.get_color() if hasattr(handle, "get_color") else handle[0].get_facecolor()
                if not same_color(drawn, colour(method)):
                    yield f"{method} is in another colour"


@pytest.mark.parametrize("name", EVERY)
def test_figure(name):
    assert list(faults(catalogue.find(name).draw(data(name)))) == []


def test_a_bad_figure_is_caught():
    with panels(1, 2) as (figure, (axes, _)):
        axes.plot([0, 1], label="rloo", color="red")
        axes.text(0.5, 0.5, "one")
        axes.text(0.5, 0.5, "two")
    axes.legend(loc="center left")
    found = " ".join(faults(figure))
    for fault in ("'one') is on", "unlabelled", "legend is on the data", "rloo is in another colour"):
        assert fault in found
