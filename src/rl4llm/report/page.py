"""Offline HTML pages: one file each, with no script and nothing fetched."""

from pathlib import Path
from typing import Any

import jinja2

from rl4llm.plumbing.disk import write_text
from rl4llm.report.data import FORMAT
from rl4llm.report.document import printable_lines
from rl4llm.report.terminal import pieces

# How many characters of a table fit across a page 1,280 pixels wide, and what a cell's padding takes.
_WIDTH, _PADDING = 130, 3


def write_page(path: Path, template: str, **values: Any) -> Path:
    return write_text(path, render(template, **values))


def render(template: str, **values: Any) -> str:
    """Fill one of report/templates. Every value is escaped unless the template marks it safe."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rl4llm.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_controls,
    )
    environment.globals["pieces"] = lambda table: pieces(table, _WIDTH, _PADDING)
    return environment.get_template(template).render(format=FORMAT, **values)


def _without_controls(value: Any) -> Any:
    return printable_lines(value) if type(value) is str else value
