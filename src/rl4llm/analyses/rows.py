"""A comparison's rows: one estimator's figures on each prompt, as plain numbers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from rl4llm.analyses.beside import as_table
from rl4llm.analyses.positions import views
from rl4llm.core.arrays import Array
from rl4llm.core.network import NetworkPolicy
from rl4llm.estimators.estimator import Estimator
from rl4llm.exact.engine import measure
from rl4llm.exact.figures import COST, HEADLINE, Figures, figures
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.truth import Truth


@dataclass(frozen=True)
class Row:
    """One estimator on one prompt, or on "all", at one group size. docs/compare.md defines each figure.

    A figure is None where it is undefined, with a `reason`, or where it does not apply.
    """

    estimator: str
    prompt: int | str
    group_size: int
    pass_rate: float
    scale: float | None
    cosine: float | None
    variance: float | None
    snr: float | None
    useful_snr: float | None
    exact: bool
    route: str
    stderr: Mapping[str, float | None] | None = None
    samples: int | None = None
    why_sampled: str | None = None
    exact_mean: bool | None = None
    reason: str | None = None
    groups_per_batch: float | None = None
    relative_weight: float | None = None
    length_drift_right: float | None = None
    length_drift_wrong: float | None = None
    clipped: float | None = None
    kept: float | None = None
    transfer: float | None = None
    precision: str | None = None
    parameters: int | None = None
    fit_kl: float | None = None
    table: Mapping[str, Any] | None = None
    sampled: Mapping[str, Any] | None = None
    positions: Mapping[str, Sequence[float]] | None = None
    rollouts: float | None = None
    useful_snr_per_rollout: float | None = None
    rounding: float | None = None
    turns: Mapping[str, Sequence[float]] | None = None

    def to_dict(self) -> dict[str, Any]:
        """The row of `--json`. Keys that do not apply are left out."""
        row = {each.name: getattr(self, each.name) for each in fields(self)}
        if self.groups_per_batch == math.inf:
            row["groups_per_batch"] = "inf"
        return {key: value for key, value in row.items() if value is not None or key in (*HEADLINE, *COST)}


def rows_of(
    truth: Truth, estimator: Estimator, size: int, pass_rates: Array, samples: int | None, seed: int
) -> list[Row]:
    moments = measure(truth.setting, estimator, size, "auto", samples, seed)
    found, check = figures(truth, moments, size), None
    if samples is not None and moments.exact:
        check = figures(truth, measure(truth.setting, estimator, size, "sampled", samples, seed), size)
    rows = []
    for index, prompt in enumerate([*range(len(pass_rates) - 1), "all"]):
        beside = None
        if check is not None:
            beside = {
                **_at(check.values, index, HEADLINE),
                **_sampling(check, index, HEADLINE),
                "samples": samples,
            }
        rows.append(
            Row(
                estimator.name,
                prompt,
                size,
                float(pass_rates[index]),
                exact=moments.exact,
                route=moments.route,
                samples=int(moments.draws.drawn.sum()) if moments.draws else None,
                why_sampled=moments.why,
                exact_mean=moments.exact_mean or None,
                groups_per_batch=estimator.groups_per_batch if estimator.spans_batch else None,
                sampled=beside,
                precision=None if moments.precision == "float64" else moments.precision,
                rounding=None if found.rounding is None else found.rounding.item(index),
                **_at(found.values, index, found.values),
                **_sampling(found, index, found.values),
            )
        )
    return rows


def beside_a_table(
    rows: list[Row],
    setting: TaskPolicies,
    cells: list[tuple[Estimator, int]],
    pass_rates: Array,
    samples: int | None,
    seed: int,
) -> list[Row]:
    """A network's rows with what it is, and with the figures of a table that has the same distribution."""
    assert isinstance(setting.policies.current, NetworkPolicy)
    about, table = setting.policies.current.about, as_table(setting)
    twins = [
        row.to_dict()
        for estimator, size in cells
        for row in rows_of(
            Truth(table, estimator.beta, estimator.entropy_bonus), estimator, size, pass_rates, samples, seed
        )
    ]
    same = ("estimator", "prompt", "group_size", "pass_rate", "groups_per_batch", "sampled")
    return [
        replace(
            row,
            parameters=about.parameters,
            fit_kl=about.fit_kl,
            precision=row.precision or about.precision,
            table={key: value for key, value in twin.items() if key not in same},
        )
        for row, twin in zip(rows, twins, strict=True)
    ]


def with_positions(rows: list[Row], setting: TaskPolicies, estimator: Estimator, size: int) -> list[Row]:
    return [replace(row, **own) for row, own in zip(rows, views(setting, estimator, size), strict=True)]


def _at(arrays: Mapping[str, Array], index: int, names: Iterable[str]) -> dict[str, Any]:
    return {name: each if math.isfinite(each := arrays[name].item(index)) else None for name in names}


def _sampling(found: Figures, index: int, names: Iterable[str]) -> dict[str, Any]:
    """A row's standard errors and reason."""
    errors = None
    if found.errors:
        names = [name for name in names if name in found.errors]
        values, errors = _at(found.values, index, names), _at(found.errors, index, names)
        errors = {name: None if values[name] is None else error for name, error in errors.items()}
    return {"stderr": errors, "reason": found.reasons[index]}
