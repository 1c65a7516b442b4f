"""An audit's sentences and tables.

They are drawn from a report's JSON form, which is the audit's stable face.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rl4llm.audit.declared import word_of
from rl4llm.report.document import (
    Block,
    Bullets,
    Details,
    Heading,
    Paragraph,
    Table,
    Tone,
    figure,
    unfolded,
)

Data = Mapping[str, Any]
_MOST_ROWS, _MOST_TOKENS = 8, 13
_COUNTED = {
    "fail": "failed",
    "error": "crashed",
    "warn": "warned",
    "assumes": "made an assumption",
    "accepted": "accepted",
    "pass": "passed",
    "skipped": "skipped",
}
_TONES: dict[str, Tone] = {
    "fail": "bad",
    "error": "bad",
    "incomplete": "warn",
    "warn": "warn",
    "clean": "good",
}
_DESCRIBING = ("expect.estimator", "kl-gradient.expected-gradient", "trajectories.votes")
_OF_A_PART = ("critic.direction", "distillation.divergence")


def report(data: Data, verbose: bool) -> Iterator[Block]:
    """The verdict, what is wrong, what is assumed, what the loss is, and where that leads."""
    target, checks = data["target"], data["checks"]
    assumed = [check for check in checks if check["status"] == "assumes"]
    yield Paragraph(verdict(data), _TONES[data["verdict"]])
    yield Paragraph(about(target), "quiet")
    for check in findings(data):
        yield from _finding(check, with_batch=verbose or check["status"] != "warn")
    if assumed:
        yield Heading("The verdict assumes that")
        yield Bullets([_assumption(each, assumed) for each in data["assumptions"]])
        yield Paragraph("If one is untrue, pass its flag and the finding fails. --strict passes them all.")
    accepted = [f"{x['id']}: {x['summary']}. Your reason: {x['reason']}" for x in checks if x["reason"]]
    accepted += [
        f"{name} no longer matches any finding, so this acceptance is unused. Your reason was: {why}"
        for name, why in data["unused_acceptances"].items()
    ]
    yield from _section("Accepted", Bullets(accepted)) if accepted else ()
    yield from _section("Identity", *map(Paragraph, identity(data)))
    yield from _section("Consequences", Bullets(data["consequences"]["sentences"]))
    if keys := [key for key in target["keys"] if key["use"] == "not covered"]:
        yield from _section("Configuration", keys_table(keys))
    yield from _section("Not covered", Bullets(target["limits"])) if target["limits"] else ()
    folded = list(_details(data, assumed, verbose))
    yield from unfolded(folded) if verbose else folded


def _section(title: str, *blocks: Block) -> tuple[Block, ...]:
    return Heading(title), *blocks


def _assumption(assumption: str, assumed: Sequence[Data]) -> str:
    unless = next(check["unless"] for check in assumed if check["assumption"] == assumption)
    return f"{assumption} (else --has {word_of(unless)})"


def _finding(check: Data, with_batch: bool) -> Iterator[Block]:
    yield Heading(f"{check['status'].upper()} {check['id']}: {check['summary']}", 2)
    if check["cause"]:
        yield Paragraph(f"Likely cause: {check['cause']}")
    if check["occurs"]:
        yield Paragraph(f"This input occurs: {check['occurs']}.")
    if check["unless"] and not (check["occurs"] or "").startswith("you passed --has"):
        yield Paragraph(f"If you never have this input, say so with {check['unless']}.")
    if with_batch and check["example"] is not None:
        yield Paragraph(f"Seen on: {check['example']['description']}")
        yield example_table(check["example"])


def _details(data: Data, assumed: Sequence[Data], verbose: bool) -> Iterator[Details]:
    warned = [] if verbose else [check for check in findings(data) if check["status"] == "warn"]
    if mild := [block for check in (*warned, *assumed) for block in _finding(check, with_batch=True)]:
        yield Details("The batch behind each warning and assumption", mild)
    if data["identity"]["open"]:
        yield Details("What its identity leaves open", [Bullets(data["identity"]["open"])])
    if data["consequences"]["bias"]:
        yield Details("Bias and noise", [bias_table(data)])
    if data["target"]["keys"]:
        yield Details("Every key of the configuration", [keys_table(data["target"]["keys"])])
    yield Details(f"All {len(data['checks'])} checks", [checks_table(data["checks"])])


def every_loss(rows: Sequence[Data], verbose: bool) -> Iterator[Block]:
    reports = [row for row in rows if "error" not in row]
    target = reports[0]["target"]
    yield Paragraph(", ".join(f"{name} {version}" for name, version in target["versions"].items()), "quiet")
    yield all_table(rows)
    yield Bullets(
        [*target["limits"], "Audit one row with --set for its constants, consequences and examples."]
    )
    for row in reports:
        if verbose:
            yield from _section(row["label"], checks_table(row["checks"]))
        else:
            yield Details(row["label"], list(report(row, verbose=True)))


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
    lines = [found["summary"], *report["target"]["objective"]]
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
    for name in given[0]["inputs"]:
        columns[name] = [cells(row["inputs"][name]) for row in given]
    columns = {title: texts for title, texts in columns.items() if any(texts)}
    rows = list(zip(*columns.values(), strict=True))
    if len(rows) > _MOST_ROWS:
        rest = ("", "", f"{len(rows) - _MOST_ROWS} more rows", *[""] * len(columns))
        rows = [*rows[:_MOST_ROWS], rest[: len(columns)]]
    return Table(tuple(columns), rows, range(2, len(columns)))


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
