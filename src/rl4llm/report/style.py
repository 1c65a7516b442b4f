"""One look for every figure, and one colour for each method wherever it appears."""

import io
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

from rl4llm.plumbing.disk import replacing
from rl4llm.report.terminal import printable, printable_lines
from rl4llm.report.ticks import ensure_ticks

# The Okabe–Ito colours and Paul Tol's muted ones, both made for colour-blind readers.
PALETTE = (
    "#D55E00", "#56B4E9", "#009E73", "#999933", "#0072B2", "#E69F00", "#CC79A7", "#332288", "#882255",
    "#44AA99", "#117733", "#AA4499", "#CC6677", "#777777",
)  # fmt: skip
MARKERS = "osD^vP<X>*hp"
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


def looks(methods: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Line properties for the methods of one figure. Those that share a colour differ in dash and marker."""
    result: dict[str, dict[str, Any]] = {}
    for method in dict.fromkeys(methods):
        twins = sum(look["color"] == colour(method) for look in result.values())
        result[method] = {
            "color": colour(method),
            "linestyle": ("-", "--", ":", "-.")[twins % 4],
            "marker": MARKERS[(_slot(method) + twins) % len(MARKERS)],
            "label": literal(method),
        }
    return result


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
