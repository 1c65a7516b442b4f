"""One look for every figure, and one colour for each method wherever it appears."""

import io
import re
import textwrap
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

from rl4llm.plumbing.disk import replacing
from rl4llm.report.document import printable, printable_lines
from rl4llm.report.ticks import ensure_ticks

# The Okabe–Ito colours and Paul Tol's muted ones, both made for colour-blind readers.
PALETTE = (
    "#D55E00", "#56B4E9", "#009E73", "#999933", "#0072B2", "#E69F00", "#CC79A7", "#332288", "#882255",
    "#44AA99", "#117733", "#AA4499", "#CC6677", "#777777",
)  # fmt: skip
MARKERS = "osD^vP<X>*hp"
_DISTINCT = 0.6
# In inches, in a legend: a wide character, the line and gaps beside a label, and a row.
_CHARACTER, _HANDLE, _LINE = 0.075, 0.7, 0.19
_ORDER = (
    "reinforce", "value-baseline", "optimal-baseline", "group-mean", "rloo", "grpo", "dr-grpo", "dapo",
    "maxrl", "reward-to-go", "state-value-baseline", "gae", "exact-advantage", "state-optimal-baseline",
    # The palette repeats from here, for methods that are seldom drawn beside their twin above.
    "gspo", "dpo", "ppo", "ipo", "reinforce++-baseline", "remax", "simpo", "running-mean",
    "rejection-sampling", "distill-on-policy", "distill-off-policy", "pass@k", "actor-critic", "opo",
    "dapo-dynamic", "reinforce++", "cispo", "sapo",
)  # fmt: skip
_SETTINGS: Any = {
    "font.size": 9.5,
    "axes.titlesize": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=PALETTE),
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "lines.markersize": 5,
    # TrueType: journals refuse the default, Type 3.
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    "svg.hashsalt": "rl4llm",
}


def _slot(method: str) -> int:
    name = method.partition("(")[0].strip()
    return _ORDER.index(name) if name in _ORDER else zlib.crc32(name.encode(errors="replace"))


def colour(method: str) -> str:
    """The method's colour, whatever its options. The exact gradient is black."""
    return "#000000" if method == "exact" else PALETTE[_slot(method) % len(PALETTE)]


def _distance(first: str, second: str) -> float:
    """How unlike two colours look, from 0 to 3. The eye is keenest for green."""
    return float(np.sqrt(np.dot((2, 4, 3), np.subtract(to_rgb(first), to_rgb(second)) ** 2)))


def looks(methods: Iterable[str], *, own_colours: bool = False) -> dict[str, dict[str, Any]]:
    """Line properties for the methods of one figure, such that any two can be told apart.

    A method keeps its own colour unless an earlier one looks like it, and then takes the most distinct one
    that is left. Once the palette runs out, those that look alike differ in dash and marker. So do they with
    `own_colours`, which is for panels that share some of their methods.
    """
    result: dict[str, dict[str, Any]] = {}

    def room(shade: str) -> float:
        return min((_distance(shade, look["color"]) for look in result.values()), default=3)

    names = list(dict.fromkeys(methods))
    own = [colour(method) for method in names]
    # Those that are first with their colour choose first.
    for method in sorted(names, key=lambda name: own.index(colour(name)) != names.index(name)):
        shade = colour(method)
        if not own_colours and room(shade) < _DISTINCT:
            shade = max((shade, *PALETTE), key=room)
        alike = [look for look in result.values() if _distance(shade, look["color"]) < _DISTINCT]
        dash = min(("-", "--", ":", "-."), key=_uses(alike, "linestyle"))
        nearest = [look for look in alike if look["linestyle"] == dash]
        markers = sorted(np.roll(list(MARKERS), -_slot(method)), key=_uses(list(result.values()), "marker"))
        result[method] = {
            "color": shade,
            "linestyle": dash,
            "marker": str(min(markers, key=_uses(nearest, "marker"))),
            "label": literal(method),
        }
    return {method: result[method] for method in names}


def _uses(looks: list[dict[str, Any]], name: str) -> Callable[[str], int]:
    return [look[name] for look in looks].count


def legend_below(figure: Figure) -> None:
    """One legend for all the axes, under them, in as many columns as fit. The figure grows to hold it."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if not entries:
        return
    width, height = figure.get_size_inches()
    characters = int((width - _HANDLE) / _CHARACTER)
    labels = [textwrap.fill(label, characters) for label in entries]
    longest = max(len(line) for label in labels for line in label.splitlines() or [""])
    columns = min(max(int(width / (longest * _CHARACTER + _HANDLE)), 1), len(labels))
    lines = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    figure.set_size_inches(width, height + _LINE * lines)
    figure.legend(entries.values(), labels, loc="outside lower center", ncols=columns)


def literal(text: str) -> str:
    """Users' text as a label: no control character, no mathtext, and no leading underscore to hide it."""
    text = printable(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


class _Drawing(Figure):
    """Keeps the house style wherever it is drawn or saved, by us or by a user."""

    def tidy(self) -> None:
        for axis in (axis for axes in self.axes for axis in (axes.xaxis, axes.yaxis)):
            ensure_ticks(axis)
            # Names on an axis are written afresh at each drawing, by its formatter.
            if any(printable_lines(label.get_text()) != label.get_text() for label in axis.get_ticklabels()):
                axis.set_major_formatter(_stripping(axis.get_major_formatter()))
        for text in self.findobj(Text):
            text.set_text(printable_lines(text.get_text()))

    def draw(self, renderer: Any) -> None:
        self.tidy()
        super().draw(renderer)

    def savefig(self, *args: Any, **options: Any) -> None:
        with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        """For a notebook that has not imported pyplot."""
        self.savefig(picture := io.BytesIO(), format="png", dpi=100)
        return picture.getvalue()


def _stripping(names: Callable[..., str]) -> Callable[..., str]:
    return lambda x, place: printable_lines(names(x, place))


@contextmanager
def canvas(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] | None = None, **options: Any
) -> Iterator[tuple[Figure, Any]]:
    """A figure and its axes in the house style. Draw inside the block; no display is needed."""
    with matplotlib.rc_context(_SETTINGS):
        figure = _Drawing(figsize=size or (4.4 * columns + 0.6, 3.5 * rows), layout="constrained")
        yield figure, figure.subplots(rows, columns, **options)
        figure.tidy()


def _write(figure: Figure, target: Any, kind: str) -> None:
    undated: Any = {"svg": {"metadata": {"Date": None}}, "pdf": {"metadata": {"CreationDate": None}}}
    figure.savefig(target, format=kind, dpi=140, **undated.get(kind, {}))


def save(figure: Figure, path: Path) -> Path:
    """In the format of the path's ending."""
    with replacing(path) as temporary:
        _write(figure, temporary, path.suffix[1:].lower())
    return path


def inline_svg(figure: Figure) -> str:
    """The figure as an <svg> element for a page."""
    text = io.StringIO()
    _write(figure, text, "svg")
    return re.sub(
        r"<metadata>.*?</metadata>", "", text.getvalue()[text.getvalue().index("<svg") :], flags=re.S
    )


def text_figure(text: str) -> Figure:
    """A picture of some text, for a result that has no figure of its own."""
    lines = [piece for line in text.splitlines() for piece in textwrap.wrap(line, 150) or [""]]
    lines = lines if len(lines) <= 300 else [*lines[:300], f"... and {len(lines) - 300:,} more lines"]
    with canvas(size=(0.4 + 0.068 * max(map(len, lines)), 0.4 + 0.145 * len(lines))) as (figure, axes):
        axes.axis("off")
        axes.text(0, 1, "\n".join(lines), family="monospace", size=8, va="top", parse_math=False)
    return figure
