"""The report of one audit."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rl4llm.audit.consequences import Consequences
from rl4llm.audit.identity.model import Identity
from rl4llm.audit.results.findings import STATUSES, Check
from rl4llm.audit.results.text import audit_fragment, audit_text
from rl4llm.errors import unknown
from rl4llm.losses.target import Description
from rl4llm.report.summary import data_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ("id", "kind", "status", "summary", "size", "cause", "unless")


@dataclass(frozen=True, repr=False)
class AuditReport:
    """Which estimator a target is, what follows from that, and the result of every check."""

    target: Description
    identity: Identity
    consequences: Consequences
    checks: tuple[Check, ...]

    def __repr__(self) -> str:
        return audit_text(self.to_dict())

    def _repr_html_(self) -> str:
        return audit_fragment(self.to_dict())

    def to_pandas(self) -> Any:
        """A pandas.DataFrame with a row for each check."""
        return data_frame({name: getattr(check, name) for name in _COLUMNS} for check in self.checks)

    def figure(self) -> Figure:
        """A new matplotlib figure of the checks by kind, beside the first finding's token weights."""
        from rl4llm.audit.results.figure import audit_figure

        return audit_figure(self.to_dict())

    def check(self, name: str) -> Check:
        found = {check.id: check for check in self.checks}
        if name not in found:
            raise unknown("check", name, found)
        return found[name]

    @property
    def counts(self) -> dict[str, int]:
        counted = Counter(check.status for check in self.checks)
        return {status: counted[status] for status in STATUSES}

    @property
    def not_covered(self) -> list[str]:
        """The configuration keys that affect the gradient in a way that the audit does not reach."""
        return [key.name for key in self.target.keys if key.use == "not covered"]

    @property
    def verdict(self) -> str:
        """ "fail"; else "incomplete" after a crash or with a key not covered; else "warn" or "clean"."""
        if self.counts["fail"]:
            return "fail"
        if self.counts["error"] or self.not_covered or not self.counts["pass"]:
            return "incomplete"
        return "warn" if self.counts["warn"] else "clean"

    def to_dict(self) -> dict[str, Any]:
        checks = [{"id": check.id, "kind": check.kind, **asdict(check)} for check in self.checks]
        return {
            "target": asdict(self.target),
            "verdict": self.verdict,
            "counts": self.counts,
            "identity": {"matched": bool(self.identity.matches), **asdict(self.identity)},
            "consequences": asdict(self.consequences),
            "checks": checks,
        }


@dataclass(frozen=True)
class AuditRow:
    """One loss of a trainer: the settings that select it, and its report or why there is none."""

    settings: dict[str, Any]
    report: AuditReport | None
    error: str | None = None

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())

    def to_dict(self) -> dict[str, Any]:
        found = self.report.to_dict() if self.report else {"verdict": "could not run", "error": self.error}
        return {"label": self.label, "settings": self.settings, **found}
