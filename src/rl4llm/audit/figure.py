"""An audit as a picture: its checks by kind, and the batch of its first finding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rl4llm.report.style import canvas, literal

Data = Mapping[str, Any]
_COLOURS = {
    "fail": "#D55E00",
    "error": "#882255",
    "warn": "#E69F00",
    "assumes": "#56B4E9",
    "accepted": "#0072B2",
    "pass": "#009E73",
    "skipped": "#dddddd",
}


def audit_figure(report: Data) -> Figure:
    compared = (x for status in _COLOURS for x in report["checks"] if x["status"] == status and x["example"])
    shown = next((check for check in compared if check["example"]["rows"][0]["expected"]), None)
    with canvas(1, 2 if shown else 1, size=(11 if shown else 6, 5.2), squeeze=False) as (figure, axes):
        figure.suptitle(literal(f"Audit of {report['target']['name']}: {report['verdict']}"))
        _statuses(axes[0, 0], report)
        if shown:
            _weights(axes[0, 1], shown)
    return figure


def _statuses(axes: Any, report: Data) -> None:
    counted = Counter((check["kind"], check["status"]) for check in report["checks"])
    kinds = list(dict.fromkeys(kind for kind, _ in counted))
    left = np.zeros(len(kinds))
    for status, colour in _COLOURS.items():
        if any(counts := [counted[kind, status] for kind in kinds]):
            axes.barh(kinds, counts, left=left, color=colour, label=status)
            left += counts
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("checks")
    axes.legend(loc="lower right")


def _weights(axes: Any, check: Data) -> None:
    rows = check["example"]["rows"]
    got, expected = (np.concatenate([row[name] for row in rows]) for name in ("got", "expected"))
    slots, finite = np.arange(len(got)), np.isfinite(got)
    axes.bar(slots, expected, color="#bbbbbb", label="expected")
    axes.plot(slots[finite], got[finite], "o", color=_COLOURS[check["status"]], label="found")
    if not finite.all():
        axes.plot(slots[~finite], 0 * slots[~finite], "x", color="black", label="not finite")
    for start in slots[:: len(rows[0]["got"])][1:]:
        axes.axvline(start - 0.5, color="#777777", linewidth=0.8)
    axes.grid(False, axis="x")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title=check["id"], xlabel="token, one row after another", ylabel="token weight")
    axes.legend()
