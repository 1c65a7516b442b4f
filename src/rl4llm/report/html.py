"""A document as an offline page: one file, with no script and nothing fetched."""

from functools import cache
from typing import Any

import jinja2

from rl4llm.report.document import Chart, Document, Heading, printable_lines
from rl4llm.report.terminal import pieces

# How many characters of a table fit across a page 1,280 pixels wide, and what a cell's padding takes.
_WIDTH, _PADDING = 130, 3
# A page with this many sections starts with a list of them.
_CONTENTS_FROM = 10


def to_page(document: Document, version: int) -> str:
    """A whole page. `version` is that of the result's stored format."""
    sections = [block for block in document.blocks if isinstance(block, Heading) and block.level == 1]
    contents = sections if len(sections) >= _CONTENTS_FROM else []
    return _template().render(document=document, page=True, version=version, contents=contents)


def to_fragment(document: Document) -> str:
    """The text and tables alone, for a notebook."""
    return _template().render(document=document, page=False, contents=[])


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rl4llm.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_controls,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "pieces": lambda table: pieces(table, _WIDTH, _PADDING),
        "svg": _svg,
    }
    return environment.get_template("document.html")


def _svg(chart: Chart) -> str:
    from rl4llm.report.style import inline_svg  # Matplotlib is slow to import.

    return inline_svg(chart.draw())


def _without_controls(value: Any) -> Any:
    return printable_lines(value) if type(value) is str else value
