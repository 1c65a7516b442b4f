"""An audit's tables, shared by the terminal and the page."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rl4llm.audit.results.findings import STATUSES, Check, Example
from rl4llm.audit.results.report import AuditReport, AuditRow
from rl4llm.losses.target import Description
from rl4llm.report.terminal import Table, figure

_MOST_ROWS = 8
_COUNTED = {"fail": "failed", "error": "crashed", "warn": "warned", "pass": "passed", "skipped": "skipped"}


def text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def about(target: Description) -> str:
    versions = [f"{name} {version}" for name, version in target.versions.items()]
    return ", ".join([*versions, *(f"{key}={value}" for key, value in target.settings.items())])


def constants(report: AuditReport) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {text(x)}" for key, x in report.identity.constants.items())


def verdict(report: AuditReport) -> str:
    counts = ", ".join(f"{count} {_COUNTED[status]}" for status, count in report.counts.items() if count)
    missed = f" Not covered: {', '.join(report.not_covered)}." if report.not_covered else ""
    return f"Verdict: {report.verdict}. Of {len(report.checks)} checks, {counts}.{missed}"


def findings(report: AuditReport) -> list[Check]:
    found = [check for check in report.checks if check.status in ("fail", "error", "warn")]
    return sorted(found, key=lambda check: STATUSES.index(check.status))


def checks_table(checks: Sequence[Check]) -> Table:
    return Table(("status", "check", "result"), [(c.status, c.id, c.summary) for c in checks], (0, 1, 2))


def bias_table(report: AuditReport) -> Table:
    rows = [
        (
            row.task + ("" if row.exact else " (sampled)"),
            str(row.group_size),
            figure(row.scale),
            figure(row.cosine, digits=4),
            figure(row.variance / row.scale**2 if row.scale and row.variance is not None else None),
            figure(row.useful_snr),
        )
        for row in report.consequences.bias
    ]
    return Table(("task", "G", "scale", "cosine", "variance/scale²", "useful SNR"), rows)


def keys_table(target: Description) -> Table:
    order = ("not covered", "scaled down", "used", "irrelevant")
    keys = sorted(target.keys, key=lambda key: order.index(key.use))
    rows = [(key.name, key.value[:60], key.use, key.note) for key in keys]
    return Table(("key", "value", "use", "note"), rows, (0, 1, 2, 3))


def example_table(example: Example) -> Table:
    """A batch's first rows. Weights are minus the loss's derivative in each token's log-probability."""

    def numbers(values: Sequence[float] | None) -> str:
        return " ".join(f"{x:.3g}" for x in values or ())

    columns = {
        "group": [str(row.group) for row in example.rows],
        "reward": ["missing" if math.isnan(row.reward) else f"{row.reward:.7g}" for row in example.rows],
        "mask": ["".join(map(str, row.mask)) for row in example.rows],
        "token weights": [numbers(row.got) for row in example.rows],
        "expected": [numbers(row.expected) for row in example.rows],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    rows = list(zip(*columns.values(), strict=True))
    if len(rows) > _MOST_ROWS:
        rest = ("", "", f"{len(rows) - _MOST_ROWS} more rows", "", "")
        rows = [*rows[:_MOST_ROWS], rest[: len(columns)]]
    return Table(tuple(columns), rows, (2, 3, 4))


def all_table(rows: Sequence[AuditRow]) -> Table:
    cells = []
    for row in rows:
        if row.report is None:
            cells.append((row.label, row.error or "", "", "could not run", ""))
            continue
        found = ", ".join(f"{check.id} ({check.status})" for check in findings(row.report))
        kl = row.report.check("kl-gradient.expected-gradient")
        follows = "" if kl.summary.startswith("it has no KL") else kl.figures.get("kl") or ""
        computes = row.report.identity.summary if row.report.identity.matches else "no match"
        cells.append((row.label, computes, str(follows), row.report.verdict, found))
    return Table(("loss", "what it computes", "KL followed", "verdict", "findings"), cells, range(5))
