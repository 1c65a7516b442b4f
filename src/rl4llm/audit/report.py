"""The report of one audit, and of an audit of every loss of a trainer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl4llm.audit import sentences
from rl4llm.audit.consequences import Consequences
from rl4llm.audit.findings import STATUSES, Check
from rl4llm.audit.identity.model import Identity
from rl4llm.errors import unknown
from rl4llm.losses.target import Description
from rl4llm.report.document import Document
from rl4llm.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ("id", "kind", "status", "summary", "size", "cause", "unless", "assumption", "occurs", "reason")


class _Audited(Result):
    stem = "audit"

    def write_folder(self, folder: Path) -> list[Path]:
        return [self.write_file(folder / f"audit.{kind}") for kind in ("json", "html")]


@dataclass(frozen=True, repr=False)
class AuditReport(_Audited):
    """Whether a loss has a bug, which estimator it is, and what follows from that.

    Its JSON also has `verdict`, `counts` and `assumptions`.

    Attributes:
        target: what was audited, and with which settings.
        identity: the estimator that it computes. In JSON, `matched` says whether there is one.
        consequences: its bias, variance and fixed point.
        checks: the result of every check.
        unused_acceptances: the checks and families given to `accept` that found nothing, with their reasons.
    """

    target: Description
    identity: Identity
    consequences: Consequences
    checks: tuple[Check, ...]
    unused_acceptances: Mapping[str, str]

    def check(self, name: str) -> Check:
        """One check's result.

        Args:
            name: its id, such as "clipping.sides".
        """
        found = {check.id: check for check in self.checks}
        if name not in found:
            raise unknown("check", name, found)
        return found[name]

    @property
    def counts(self) -> dict[str, int]:
        """The number of checks with each status."""
        counted = Counter(check.status for check in self.checks)
        return {status: counted[status] for status in STATUSES}

    @property
    def assumptions(self) -> list[str]:
        """What the verdict rests on: the code is wrong on some input unless each of these holds."""
        return list(dict.fromkeys(check.assumption for check in self.checks if check.assumption))

    @property
    def not_covered(self) -> list[str]:
        """The configuration keys that affect the gradient in a way that the audit does not reach."""
        return [key.name for key in self.target.keys if key.use == "not covered"]

    @property
    def verdict(self) -> str:
        """`fail`; else `incomplete` after a crash or with a key not covered; else `warn` or `clean`."""
        if self.counts["fail"]:
            return "fail"
        if self.counts["error"] or self.not_covered or not self.counts["pass"]:
            return "incomplete"
        return "warn" if self.counts["warn"] else "clean"

    def document(self, verbose: bool = False) -> Document:
        """The report as sentences and tables.

        Args:
            verbose: also show what a page folds away: every check, and each warning's batch.
        """
        return Document(f"Audit of {self.target.name}", list(sentences.report(self.to_dict(), verbose)))

    def figure(self) -> Figure:
        """A new matplotlib figure of the checks by kind, beside the first finding's token weights."""
        from rl4llm.audit.figure import audit_figure  # Matplotlib is slow to import.

        return audit_figure(self.to_dict())

    def records(self) -> Iterable[Mapping[str, Any]]:
        return ({name: getattr(check, name) for name in _COLUMNS} for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        return {
            "target": asdict(self.target),
            "verdict": self.verdict,
            "counts": self.counts,
            "assumptions": self.assumptions,
            "unused_acceptances": dict(self.unused_acceptances),
            "identity": {"matched": bool(self.identity.matches), **asdict(self.identity)},
            "consequences": asdict(self.consequences),
            "checks": [{"id": check.id, "kind": check.kind, **asdict(check)} for check in self.checks],
        }


@dataclass(frozen=True)
class AuditRow:
    """One loss of a trainer. In JSON it has its `label`, its `settings` and its report's keys.

    Attributes:
        settings: the options that select it.
        report: its audit, or None if that could not run.
        error: why it could not.
    """

    settings: dict[str, Any]
    report: AuditReport | None
    error: str | None = None

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())

    def to_dict(self) -> dict[str, Any]:
        found = self.report.to_dict() if self.report else {"verdict": "could not run", "error": self.error}
        return {"label": self.label, "settings": self.settings, **found}


@dataclass(frozen=True, repr=False)
class EveryLoss(_Audited):
    """What `--all` gives.

    Attributes:
        rows: one for each loss that the trainer offers.
    """

    rows: tuple[AuditRow, ...]

    def document(self, verbose: bool = False) -> Document:
        name = next(row.report.target.name for row in self.rows if row.report)
        blocks = sentences.every_loss(self.to_dict()["rows"], verbose)
        return Document(f"Audit of every loss of {name}", list(blocks))

    def records(self) -> Iterable[Mapping[str, Any]]:
        table = sentences.all_table(self.to_dict()["rows"])
        return (dict(zip(table.header, row, strict=True)) for row in table.rows)

    def to_dict(self) -> dict[str, Any]:
        return {"rows": [row.to_dict() for row in self.rows]}
