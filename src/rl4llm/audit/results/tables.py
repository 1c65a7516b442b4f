"""An audit's sentences and tables, shared by the terminal and the page.

They are drawn from a report's JSON form, which is the audit's stable face.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rl4llm.report.terminal import Table, figure

Data = Mapping[str, Any]
MAY_NEVER = "Only with inputs that you may never have"
SETTLED = ("scaled down", "used", "irrelevant")
"""The uses of a configuration key that call for no action."""
_MOST_ROWS, _MOST_TOKENS = 8, 13
_COUNTED = {"fail": "failed", "error": "crashed", "warn": "warned", "pass": "passed", "skipped": "skipped"}
_DESCRIBING = ("expect.estimator", "kl-gradient.expected-gradient", "trajectories.votes")
_OF_A_PART = ("critic.direction", "distillation.divergence")


def text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def about(target: Data) -> str:
    versions = [f"{name} {version}" for name, version in target["versions"].items()]
    return ", ".join([*versions, *(f"{key}={value}" for key, value in target["settings"].items())])


def identity(report: Data) -> list[str]:
    """What it is, then its constants, then what checks have named."""
    found = report["identity"]
    lines = [found["summary"]]
    if found["constants"]:
        constants = ", ".join(f"{key.replace('_', ' ')} {text(x)}" for key, x in found["constants"].items())
        lines.append(f"{'Constants' if found['matches'] else 'Its constants'}: {constants}")
    for check in report["checks"]:
        summary = check["summary"]
        told = summary in lines[0] or summary.startswith("it has no KL")
        if check["id"] in (*_DESCRIBING, *_OF_A_PART) and check["status"] == "pass" and not told:
            lines.append(f"{summary[0].upper()}{summary[1:]}.")
    return lines


def verdict(report: Data) -> str:
    counts = ", ".join(f"{count} {_COUNTED[status]}" for status, count in report["counts"].items() if count)
    keys = [key["name"] for key in report["target"]["keys"] if key["use"] == "not covered"]
    missed = f" Not covered: {', '.join(keys)}." if keys else ""
    return f"Verdict: {report['verdict']}. Of {len(report['checks'])} checks, {counts}.{missed}"


def findings(report: Data) -> list[Data]:
    """Failures, then crashes, then warnings."""
    return [
        check
        for status in ("fail", "error", "warn")
        for check in report["checks"]
        if check["status"] == status
    ]


def is_conditional(check: Data) -> bool:
    """Whether it is a warning about an input that can be ruled out."""
    return check["status"] == "warn" and check["unless"] is not None


def pressing(report: Data) -> list[Data]:
    return [check for check in findings(report) if not is_conditional(check)]


def conditional(report: Data) -> list[Data]:
    return [check for check in findings(report) if is_conditional(check)]


def declaration(checks: Sequence[Data]) -> str:
    """The flags that rule out these findings' inputs, ready to paste."""
    flags = list(dict.fromkeys(check["unless"] for check in checks))
    words = [flag.removeprefix("--never ") for flag in flags if flag.startswith("--never ")]
    others = [flag for flag in flags if not flag.startswith("--never ")]
    return " ".join([*others, f"--never {','.join(words)}"] if words else others)


def checks_table(checks: Sequence[Data]) -> Table:
    return Table(
        ("status", "check", "result"), [(c["status"], c["id"], c["summary"]) for c in checks], (0, 1, 2)
    )


def bias_table(report: Data) -> Table:
    rows = [
        (
            row["task"] + ("" if row["exact"] else " (sampled)"),
            str(row["group_size"]),
            figure(row["scale"]),
            figure(row["cosine"], digits=4),
            figure(
                row["variance"] / row["scale"] ** 2 if row["scale"] and row["variance"] is not None else None
            ),
            figure(row["useful_snr"]),
        )
        for row in report["consequences"]["bias"]
    ]
    return Table(("task", "G", "scale", "cosine", "variance/scale²", "useful SNR"), rows)


def keys_table(keys: Sequence[Data]) -> Table:
    order = ("not covered", "scaled down", "used", "irrelevant")
    ranked = sorted(keys, key=lambda key: order.index(key["use"]) if key["use"] in order else -1)
    rows = [(key["name"], key["value"][:60], key["use"], key["note"]) for key in ranked]
    return Table(("key", "value", "use", "note"), rows, (0, 1, 2, 3))


def example_table(example: Data) -> Table:
    """A batch's first rows. Weights are minus the loss's derivative in each token's log-probability."""

    def cells(values: Sequence[float] | None, gap: str = " ") -> str:
        shown = gap.join(f"{x:.3g}" for x in (values or ())[:_MOST_TOKENS])
        return f"{shown}{gap}…" if len(values or ()) > _MOST_TOKENS else shown

    given = example["rows"]
    columns = {
        "group": [str(row["group"]) for row in given],
        "reward": ["missing" if math.isnan(row["reward"]) else f"{row['reward']:.8g}" for row in given],
        "mask": [cells(row["mask"], "") for row in given],
        "token weights": [cells(row["got"]) for row in given],
        "expected": [cells(row["expected"]) for row in given],
    }
    columns = {title: texts for title, texts in columns.items() if any(texts)}
    rows = list(zip(*columns.values(), strict=True))
    if len(rows) > _MOST_ROWS:
        rest = ("", "", f"{len(rows) - _MOST_ROWS} more rows", "", "")
        rows = [*rows[:_MOST_ROWS], rest[: len(columns)]]
    return Table(tuple(columns), rows, (2, 3, 4))


def all_table(rows: Sequence[Data]) -> Table:
    cells = []
    for row in rows:
        if "error" in row:
            cells.append((row["label"], row["error"] or "", "", "could not run", ""))
            continue
        found = ", ".join(f"{check['id']} ({check['status']})" for check in findings(row))
        kl = next(check for check in row["checks"] if check["id"] == "kl-gradient.expected-gradient")
        follows = "" if kl["summary"].startswith("it has no KL") else kl["figures"].get("kl") or ""
        computes = row["identity"]["summary"] if row["identity"]["matches"] else "no match"
        cells.append((row["label"], computes, str(follows), row["verdict"], found))
    return Table(("loss", "what it computes", "KL followed", "verdict", "findings"), cells, range(5))
