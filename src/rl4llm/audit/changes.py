"""What changed between two saved audits."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import read_text
from rl4llm.report.data import FORMAT
from rl4llm.report.document import Document, Paragraph, Table
from rl4llm.report.result import Result

_FIGURES = ("scale", "cosine", "variance", "useful_snr")
_AT_REST = ("reward", "kl_to_ref", "kl_to_optimal")


@dataclass(frozen=True)
class Change:
    """One fact in which two audits differ.

    Attributes:
        what: the fact, such as a setting, a constant or a check.
        before: its value in the first audit; None if only the second has it.
        after: its value in the second; None if only the first has it.
    """

    what: str
    before: str | None
    after: str | None


@dataclass(frozen=True, repr=False)
class Changes(Result):
    """What `--diff` gives.

    Attributes:
        changes: each fact that differs.
    """

    stem = "diff"
    changes: tuple[Change, ...]

    def document(self) -> Document:
        rows = [(change.what, change.before or "-", change.after or "-") for change in self.changes]
        table = Table(("what", "before", "after"), rows, (0, 1, 2))
        return Document("What changed", [table if rows else Paragraph("Nothing changed.")])

    def records(self) -> Iterable[Mapping[str, Any]]:
        return map(asdict, self.changes)

    def to_dict(self) -> dict[str, Any]:
        return {"changes": list(self.records())}

    def write_folder(self, folder: Path) -> list[Path]:
        return [self.write_file(folder / "diff.json")]


def diff(first: str | Path, second: str | Path) -> list[Change]:
    """Compare two files of `rl4llm audit --json`, both with `--all` or both without.

    Args:
        first: the earlier report.
        second: the later one.

    Returns:
        The facts that differ: versions, settings, the identity, its constants and figures, and checks.
    """
    (before, many), (after, also_many) = _facts(Path(first)), _facts(Path(second))
    if many != also_many:
        raise UsageError("only one of these audits was made with --all: compare like with like")
    return [
        Change(what, before.get(what, (None, None))[1], after.get(what, (None, None))[1])
        for what in {**before, **after}
        if before.get(what, (None,))[0] != after.get(what, (None,))[0]
    ]


def _facts(path: Path) -> tuple[dict[str, tuple[str, str]], bool]:
    """For each fact, the text that is compared and the text that is shown."""
    try:
        saved = json.loads(read_text(path))
        if saved["format"] != FORMAT:
            raise UsageError(f"{path} has format {saved['format']!r}, not {FORMAT}: upgrade rl4llm")
        many = "rows" in saved
        reports = {f"{row['label']}: ": row for row in saved["rows"]} if many else {"": saved}
        facts = {
            label + what: (compared, shown or compared)
            for label, report in reports.items()
            for what, compared, shown in _of_report(report)
        }
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{path} is not a saved audit: make one with --json or --out") from None
    return facts, many


def _text(value: Any, digits: int = 6) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_text(item, digits) for item in value)}]"
    return f"{round(value, 12) + 0.0:.{digits}g}" if isinstance(value, float) else str(value)


def _of_report(report: Mapping[str, Any]) -> Iterator[tuple[str, str, str | None]]:
    yield "verdict", str(report["verdict"]), None
    if "error" in report:
        yield "error", str(report["error"]), None
        return
    target = report["target"]
    yield "target", str(target["name"]), None
    yield from ((f"version of {name}", str(x), None) for name, x in target["versions"].items())
    yield from ((f"setting {name}", str(x), None) for name, x in target["settings"].items())
    yield from ((f"key {key['name']}", f"{key['value']} ({key['use']})", None) for key in target["keys"])
    yield from (
        (f"objective {place}", str(x), None) for place, x in enumerate(target.get("objective", ()), 1)
    )
    identity = report["identity"]
    yield "identity", str(identity["summary"]), None
    yield from ((f"constant {name}", _text(x), None) for name, x in identity["constants"].items())
    for row in report["consequences"]["bias"]:
        yield from ((f"{name} on {row['task']}", _text(row[name], 3), None) for name in _FIGURES)
    if rest := report["consequences"]["fixed_point"]:
        yield from ((f"{name} at rest", _text(rest[name], 3), None) for name in _AT_REST)
    for check in report["checks"]:
        # A check that keeps its status has still changed if it now names another KL, say.
        named = [str(x) for x in check["figures"].values() if isinstance(x, str) and x != "moves"]
        compared = " ".join([check["status"], _text(check["size"], 2), *named])
        yield f"check {check['id']}", compared, f"{check['status']}: {check['summary']}"
