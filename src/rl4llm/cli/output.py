"""How every command ends: it prints its result, and writes what `--out` asks for."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rl4llm.cli.options import OUTPUT, announce
from rl4llm.report.document import Document
from rl4llm.report.result import Result, destination
from rl4llm.report.terminal import print_document


def _check(kind: type, out: Path | None) -> None:
    if out is not None:
        destination(out)


#: The flag is checked as it is parsed, so a bad path is refused before any work.
Out = Annotated[
    Path | None,
    Parameter(
        help="Also write the result. The suffix picks the format: .html, .md, .tex, .txt, .csv or .json, or "
        ".pdf, .png or .svg for the figure. Any other name is a folder, which gets several files.",
        group=OUTPUT,
        validator=_check,
    ),
]


def deliver(result: Result, *, json: bool, out: Path | None, shown: Document | None = None) -> None:
    """Print the result or its JSON, then write `out`. `shown` is printed in place of the usual document."""
    if json:
        print(result.to_json())
    else:
        print_document(shown or result.document())
    if out is not None:
        announce(result.save(out))
