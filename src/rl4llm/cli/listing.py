"""`rl4llm list`."""

from typing import Any

from rl4llm.cli.options import Json
from rl4llm.estimators.aggregations import AGGREGATIONS
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.estimators.kl import KINDS
from rl4llm.estimators.ratios import RATIOS
from rl4llm.methods.catalogue import METHODS
from rl4llm.plumbing.spelling import defaults
from rl4llm.report.data import to_json
from rl4llm.report.terminal import Table, say, show
from rl4llm.tasks.catalogue import TASKS

_TITLES = {
    "estimator": "Estimators: each token's weight. r̄ and σ are the group's, len the response's, L the limit",
    "kl": "KL terms (--kl), with ℓ = log π − log π_ref per token and k3 = e^(−ℓ) − 1 + ℓ",
    "ratio": "Ratio rules (--ratio; importance weights also --correction): the advantage's factor at ratio ρ",
    "aggregation": "Aggregations, as in rloo(aggregation=response-mean)",
    "task": "Tasks (--task)",
    "method": "Training methods, besides the estimators",
}


def rows() -> list[dict[str, Any]]:
    return [
        *(
            {
                "kind": "estimator",
                "name": name,
                "formula": each.formula,
                "options": each.options,
                "source": each.source,
            }
            for name, each in CATALOGUE.items()
        ),
        *(
            {"kind": "kl", "name": name, "formula": each.about, "follows": each.follows}
            for name, each in KINDS.items()
        ),
        *(
            {"kind": "ratio", "name": name, "formula": formula, "options": defaults(build)}
            for name, (build, formula) in RATIOS.items()
        ),
        *({"kind": "aggregation", "name": name, "about": each.about} for name, each in AGGREGATIONS.items()),
        *({"kind": "task", "name": name, "about": each.about} for name, each in TASKS.items()),
        *({"kind": "method", "name": name, "about": each.about} for name, each in METHODS.items()),
    ]


def _text(value: Any) -> str:
    return (
        ", ".join(f"{name}={default}" for name, default in value.items())
        if isinstance(value, dict)
        else value
    )


def print_listing() -> None:
    every = rows()
    for kind, title in _TITLES.items():
        own = [row for row in every if row["kind"] == kind]
        header = [key for key in own[0] if key != "kind"]
        say(title, "bold")
        show(Table(header, [[_text(row[key]) for key in header] for row in own], range(len(header))))
        say()


def listing(*, json: Json = False) -> None:
    """The estimators with their formulas, and the KL terms, ratio rules, tasks and training methods."""
    if json:
        print(to_json(rows=rows()))
    else:
        print_listing()
