"""A diagnosis as an offline page, or as part of a notebook."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl4llm.diagnose.report import words
from rl4llm.diagnose.report.figure import groups_figure, rewards_figure, run_figure
from rl4llm.diagnose.report.results import Difference, RunDiagnosis
from rl4llm.report.page import render, write_page
from rl4llm.report.style import inline_svg


def write_diagnosis(
    path: Path, runs: Sequence[RunDiagnosis], differences: Sequence[Difference], unread: Sequence[str]
) -> Path:
    return write_page(path, "diagnose.html", title="Is it learning?", **_values(runs, differences, unread))


def fragment(runs: Sequence[RunDiagnosis], differences: Sequence[Difference], unread: Sequence[str]) -> str:
    return render("diagnose-runs.html", **_values(runs, differences, unread))


def _values(
    runs: Sequence[RunDiagnosis], differences: Sequence[Difference], unread: Sequence[str]
) -> dict[str, Any]:
    rates = [run.groups.pass_rates if run.groups else None for run in runs]
    return {
        "runs": [
            (run, inline_svg(run_figure(run)), own and inline_svg(groups_figure(own)))
            for run, own in zip(runs, rates, strict=True)
        ],
        "comparisons": words.comparisons(differences),
        "together": sum(bool(run.reward) for run in runs) > 1 and inline_svg(rewards_figure(runs)),
        "unread": unread,
        "words": words,
    }
