"""What every result can do. A feature gives `document` and `to_dict`, and gets every format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import output_folder, write_text
from rl4llm.report.data import flatten, plain, to_json, write_csv
from rl4llm.report.document import Document
from rl4llm.report.markdown import to_markdown
from rl4llm.report.terminal import to_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DOCUMENTS = (".html", ".md", ".tex", ".txt", ".csv", ".json")
FIGURES = (".pdf", ".png", ".svg", ".eps", ".jpg", ".jpeg", ".tif", ".tiff", ".webp")
# Nobody means a folder by these.
_NOT_WRITTEN = (
    ".xlsx", ".xls", ".ods", ".tsv", ".jsonl", ".parquet", ".yaml", ".yml", ".xml", ".doc", ".docx", ".pptx",
    ".htm", ".rst", ".markdown", ".latex", ".gif",
)  # fmt: skip


class Result(ABC):
    """What a command or its function returns. It prints itself, and shows itself in a notebook.

    A dataclass that derives from this one is declared with `repr=False`, to keep that.
    """

    #: The name of its files in a folder, as in compare.html.
    stem: ClassVar[str]
    #: The version of its JSON and CSV files.
    format_version: ClassVar[int] = 1

    @abstractmethod
    def document(self) -> Document:
        """The result as sentences, tables and figures."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The result as plain data, with the keys of its JSON."""

    def records(self) -> Iterable[Mapping[str, Any]]:
        """The rows of its CSV file."""
        return self.to_dict()["rows"]

    def to_json(self) -> str:
        """What `--json` prints: `to_dict`, after the format's version."""
        return to_json(**{"format": self.format_version, **self.to_dict()})

    def to_pandas(self) -> Any:
        """A pandas.DataFrame with the columns of the CSV file."""
        try:
            import pandas
        except ImportError as error:
            raise UsageError("to_pandas needs pandas: pip install pandas") from error
        return pandas.DataFrame([flatten(plain(row)) for row in self.records()])

    def figure(self) -> Figure:
        """Its main figure, as a new matplotlib figure."""
        document = self.document()
        if charts := document.charts():
            return charts[0].draw()
        from rl4llm.report.style import text_figure  # Matplotlib is slow to import.

        return text_figure(to_text(document))

    def save(self, out: str | Path) -> list[Path]:
        """Write it, as `--out` does.

        Args:
            out: a file whose suffix picks the format: .html, .md, .tex, .txt, .csv or .json, or .pdf, .png
                or .svg for the figure. Any other name is a folder, which gets several files.

        Returns:
            The paths written.
        """
        path = destination(out)
        return [self.write_file(path)] if names_a_file(path) else self.write_folder(path)

    def write_folder(self, folder: Path) -> list[Path]:
        """The page, the figure and the data. A result with other files overrides this."""
        return [self.write_file(folder / f"{self.stem}.{kind}") for kind in ("html", "png", "csv", "json")]

    def write_file(self, path: Path) -> Path:
        """One file, in the format of its suffix. Jinja, pylatexenc and matplotlib load only when needed."""
        match path.suffix.lower():
            case ".json":
                return write_text(path, self.to_json() + "\n")
            case ".csv":
                return write_csv(path, self.records(), self.format_version)
            case ".txt":
                return write_text(path, f"{self}\n")
            case ".md":
                return write_text(path, to_markdown(self.document(), self.format_version))
            case ".tex":
                from rl4llm.report.latex import to_latex

                return write_text(path, to_latex(self.document(), self.format_version))
            case ".html":
                from rl4llm.report.html import to_page

                return write_text(path, to_page(self.document(), self.format_version))
        from rl4llm.report.style import save

        return save(self.figure(), path)

    def __repr__(self) -> str:
        return to_text(self.document())

    def _repr_html_(self) -> str:
        from rl4llm.report.html import to_fragment

        return to_fragment(self.document())


def names_a_file(out: Path) -> bool:
    """Whether an `--out` is one file, in the format of its suffix. If not, it is a folder."""
    return out.suffix.lower() in DOCUMENTS + FIGURES and not out.expanduser().is_dir()


def destination(out: str | Path) -> Path:
    """Check an `--out` and make its folder. Call it before long work, so that a bad path costs nothing."""
    path = Path(out).expanduser()
    if path.suffix.lower() in _NOT_WRITTEN and not path.is_dir():
        raise UsageError(
            f"cannot write {path.suffix} files: end the name in {', '.join(DOCUMENTS + FIGURES[:3])}, "
            "or give a folder"
        )
    return output_folder(path.parent) / path.name if names_a_file(path) else output_folder(path)
