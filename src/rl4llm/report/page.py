"""Offline HTML pages: one file each, with no script and nothing fetched."""

from pathlib import Path
from typing import Any

import jinja2

from rl4llm.core.disk import write_text
from rl4llm.report.data import FORMAT


def write_page(path: Path, template: str, **values: Any) -> Path:
    """Fill one of report/templates. Every value is escaped unless the template marks it safe."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rl4llm.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return write_text(path, environment.get_template(template).render(format=FORMAT, **values))
