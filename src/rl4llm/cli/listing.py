"""`rl4llm list`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rl4llm.cli.options import Json
from rl4llm.cli.output import Out, deliver
from rl4llm.estimators import aggregations, catalogue, kl, ratios
from rl4llm.estimators.control import CONTROLS
from rl4llm.methods.catalogue import METHODS
from rl4llm.plumbing.spelling import defaults
from rl4llm.report.document import Block, Document, Heading, Paragraph, Table
from rl4llm.report.result import Result
from rl4llm.tasks.catalogue import TASKS

# Each kind's heading, a sentence under it, and the keys that its table shows.
_SECTIONS = {
    "estimator": (
        "Estimators",
        "Each token's weight. r̄ and σ are the group's, len is the response's length, and L the limit.",
        ("name", "formula", "options", "source"),
    ),
    "kl": (
        "KL terms (--kl)",
        "ℓ = log π − log π_ref per token, and k3 = e^(−ℓ) − 1 + ℓ.",
        ("name", "formula", "follows"),
    ),
    "ratio": (
        "Ratio rules (--ratio)",
        "The advantage's factor at the ratio ρ. An importance weight can also be a --correction.",
        ("name", "formula", "options"),
    ),
    "aggregation": ("Aggregations", "As in rloo(aggregation=response-mean).", ("name", "about")),
    "control": (
        "Controls (--control)",
        "A baseline from the group's other responses, which changes the variance and no mean.",
        ("name", "about", "options"),
    ),
    "task": ("Tasks (--task)", "What an estimator is measured on.", ("name", "about")),
    "method": ("Training methods", "Those that train takes besides the estimators.", ("name", "about")),
}


@dataclass(frozen=True, repr=False)
class Listing(Result):
    """Everything that has a name.

    Attributes:
        rows: one for each name, with its `kind` (estimator, kl, ratio, aggregation, control, task or method)
            and `name`. Where they apply it has a `formula` or an `about`, its `options` with their defaults,
            a `source`, the KL that it `follows`, `notes` on choices that were made, and its `aliases`.
    """

    rows: tuple[dict[str, Any], ...]
    stem = "list"

    @classmethod
    def of_everything(cls) -> "Listing":
        described: dict[str, dict[str, dict[str, Any]]] = {
            "estimator": {
                name: {
                    "formula": each.formula,
                    "options": each.options,
                    "source": each.source,
                    "notes": each.notes,
                }
                for name, each in catalogue.CATALOGUE.items()
            },
            "kl": {name: {"formula": each.about, "follows": each.follows} for name, each in kl.KINDS.items()},
            "ratio": {
                name: {"formula": each.formula, "options": defaults(each.build)}
                for name, each in ratios.RATIOS.items()
            },
            "aggregation": {name: {"about": each.about} for name, each in aggregations.AGGREGATIONS.items()},
            "control": {
                name: {"about": each.about, "options": defaults(each.build)}
                for name, each in CONTROLS.items()
            },
            "task": {name: {"about": each.about} for name, each in TASKS.items()},
            "method": {name: {"about": each.about} for name, each in METHODS.items()},
        }
        for kind, module in (
            ("estimator", catalogue),
            ("kl", kl),
            ("ratio", ratios),
            ("aggregation", aggregations),
        ):
            for name, row in described[kind].items():
                row["aliases"] = [alias for alias, meant in module.ALIASES.items() if meant == name]
        return cls(
            tuple(
                {"kind": kind, "name": name, **row}
                for kind, own in described.items()
                for name, row in own.items()
            )
        )

    def to_dict(self) -> dict[str, Any]:
        return {"rows": list(self.rows)}

    def records(self) -> list[dict[str, str]]:
        return [{key: _text(value) for key, value in row.items()} for row in self.rows]

    def document(self) -> Document:
        blocks: list[Block] = []
        for kind, (title, sentence, keys) in _SECTIONS.items():
            cells = [[_text(row[key]) for key in keys] for row in self.rows if row["kind"] == kind]
            blocks += [Heading(title), Paragraph(sentence, "quiet"), Table(keys, cells, range(len(keys)))]
            if kind == "estimator":
                others = ", ".join(f"{alias} is {meant}" for alias, meant in catalogue.ALIASES.items())
                blocks.append(Paragraph(f"Other names, such as the trainers' own: {others}.", "quiet"))
        return Document("What rl4llm knows by name", blocks)


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{name}={default}" for name, default in value.items()]
    return value if isinstance(value, str) else ", ".join(value)


def listing(*, json: Json = False, out: Out = None) -> None:
    """The estimators with their formulas, and the KL terms, ratio rules, controls, tasks and methods."""
    deliver(Listing.of_everything(), json=json, out=out)
