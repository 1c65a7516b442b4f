"""`compare`: what estimators optimise and how noisy they are, as rows of figures."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.analyses.beside import as_table
from rl4llm.analyses.positions import views
from rl4llm.analyses.staleness import stale_policies
from rl4llm.core.arrays import Array, dots
from rl4llm.core.network import NetworkPolicy
from rl4llm.core.optimum import optimal_policy
from rl4llm.core.options import known_keywords
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.progress import working
from rl4llm.core.sampler import Sampler
from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.estimators import resolver
from rl4llm.estimators.bound import Bound
from rl4llm.estimators.catalogue import BASIC, CATALOGUE
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.resolver import PIECES, EstimatorLike
from rl4llm.exact.engine import measure, sample_blocks
from rl4llm.exact.figures import COST, HEADLINE, Figures, Truth, figures
from rl4llm.exact.response.base import Setting
from rl4llm.exact.results import NoRoute
from rl4llm.metrics import expected_reward
from rl4llm.tasks.catalogue import make_task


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


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The rows, in the order estimator, group size, prompt, with what they were computed from."""

    rows: tuple[Row, ...]
    task: Task
    policies: Policies
    estimators: tuple[Estimator, ...]
    conditions: str = ""
    left_out: tuple[str, ...] = ()

    def row(self, estimator: str, prompt: int | str = "all", group_size: int | None = None) -> Row:
        """One row; at the first group size unless another is given."""
        for row in self.rows:
            if (row.estimator, row.prompt) == (estimator, prompt) and group_size in (None, row.group_size):
                return row
        raise UsageError(
            f"this comparison has no row for {estimator!r} on prompt {prompt!r} at that group size"
        )

    def __repr__(self) -> str:
        from rl4llm.report.comparison import summarised

        return str(summarised(self))

    def _repr_html_(self) -> str:
        from rl4llm.report.comparison import summarised

        return summarised(self).html()

    def to_pandas(self) -> Any:
        """The rows as a pandas.DataFrame, with the columns of the CSV file."""
        from rl4llm.report.comparison import flat_rows
        from rl4llm.report.summary import data_frame

        return data_frame(flat_rows(self))

    def figure(self) -> Any:
        """A matplotlib figure of each estimator's useful SNR, scale and cosine."""
        from rl4llm.report.comparison_figure import comparison_figure

        return comparison_figure(self)


@known_keywords(PIECES)
def compare(
    estimators: EstimatorLike | Iterable[EstimatorLike] = (),
    task: str | Task = "default",
    *,
    group_size: int | Sequence[int] = 8,
    at: str | Path | Policy | Array | None = "reference",
    staleness: int = 0,
    temperature: float = 1.0,
    top_k: int | None = None,
    sampler_noise: float = 0.0,
    sampler_seed: int = 0,
    samples: int | None = None,
    seed: int = 0,
    by_position: bool = False,
    settings: Mapping[str, Any] | None = None,
    **pieces: Any,
) -> Comparison:
    """Each estimator's bias and noise on each prompt of a task: exact wherever a route exists.

    Args:
        estimators: names, `file.py:function`, functions, torch losses, trainers or estimators. None at all
            gives the basic nine, and "all" the catalogue.
        at: "reference", "optimal:BETA", a saved run, a policy or its logits.
        staleness: samples come from `at`, and the loss is taken this many updates later.
        temperature, top_k: the sampler's.
        sampler_noise, sampler_seed: the deviation and the seed of a fixed error in the sampler's logits.
        samples: also measure by drawing this many groups per prompt.
        by_position: add `positions` to the rows of each estimator that has an exact route.
        settings: options for the estimators or functions that have them, as `--set` passes.
        pieces: options for every estimator, as `rl4llm.estimator` takes them: kl, beta, ratio and so on.
    """
    sizes = list(dict.fromkeys(np.ravel(np.asarray(group_size, dtype=object)).tolist()))
    chosen, cells, left_out = _plan(estimators, sizes, settings, pieces)
    task = make_task(task)
    if by_position:
        _check_positions(task)
    sampling = {
        "temperature": temperature,
        "top_k": top_k,
        "sampler_noise": sampler_noise,
        "sampler_seed": sampler_seed,
    }
    policies = stale_policies(task, policy_at(task, at), updates=staleness, **sampling)  # type: ignore[arg-type]
    setting = Setting(task, policies)
    _check_meaning(pieces, policies)
    for estimator, size in cells if samples is not None else ():
        sample_blocks(Bound(estimator, task, policies), size, samples)
    rates = _pass_rates(setting)
    pass_rates = np.append(rates, task.prompt_weights @ rates)
    truth, rows = Truth(setting), []
    with working("estimators", len(cells)) as advance:
        for estimator, size in cells:
            if (truth.beta, truth.entropy_bonus) != (estimator.beta, estimator.entropy_bonus):
                truth = Truth(setting, estimator.beta, estimator.entropy_bonus)
            found = _rows(truth, estimator, size, pass_rates, samples, seed)
            try:
                rows += _with_positions(found, setting, estimator, size) if by_position else found
            except NoRoute as reason:
                rows += found
                left_out += (str(reason),)
            advance()
    if isinstance(policies.current, NetworkPolicy):
        rows = _beside_a_table(rows, setting, cells, pass_rates, samples, seed)
    conditions = _conditions(at, staleness, Sampler(temperature, top_k, sampler_noise))
    return Comparison(tuple(rows), task, policies, tuple(chosen), conditions, tuple(dict.fromkeys(left_out)))


def _pass_rates(setting: Setting) -> Array:
    task, policies = setting.task.unshifted or setting.task, setting.policies
    if task.edge_rewards is None and policies.on_policy:
        return dots(setting.reach[:, task.language.n_states :], task.over_outcomes(task.outcomes))
    return expected_reward(task, policies.current)


def _plan(
    estimators: Any, sizes: list[int], settings: Mapping[str, Any] | None, pieces: Mapping[str, Any]
) -> tuple[list[Estimator], list[tuple[Estimator, int]], tuple[str, ...]]:
    """The estimators, the (estimator, G) cells to compute, and those of a default set that G rules out."""
    specs = resolver.as_list(estimators)
    expanded = [each for spec in specs for each in (CATALOGUE if spec == "all" else [spec])] or list(BASIC)
    chosen = resolver.estimators(resolver.as_list(expanded), settings, pieces)
    if not sizes:
        raise UsageError("give at least one group size")
    cells, left_out = [], []
    for estimator in chosen:
        for size in sizes:
            if (
                "all" in specs
                and estimator.name not in specs
                and isinstance(size, int)
                and 0 < size < estimator.min_group
            ):
                left_out.append(f"{estimator.name} needs G ≥ {estimator.min_group}")
                continue
            estimator.check_group(size)
            cells.append((estimator, size))
    return chosen, cells, tuple(dict.fromkeys(left_out))


def _check_meaning(pieces: Mapping[str, Any], policies: Policies) -> None:
    if pieces.get("correction") not in (None, "none") and policies.old is policies.sampler:
        raise UsageError(
            "--correction weighs the old policy against the sampler, and here they are the same: "
            "add --temperature, --top-k or --sampler-noise, or use --ratio for stale samples"
        )


def policy_at(task: Task, at: str | Path | Policy | Array | None) -> Policy:
    """The policy that `--at` names."""
    if not isinstance(at, str | Path):
        return task.policy(at)
    kind, _, beta = str(at).partition(":")
    if at == "reference":
        return task.reference
    if kind == "optimal":
        if not task.expresses_optimum:
            raise UsageError(
                f"the shared parameters of {task.name} cannot express π*: use --at with a saved run"
            )
        try:
            weight = float(beta)
        except ValueError:
            raise UsageError(f"--at {at} needs a number: write it as optimal:0.5") from None
        return optimal_policy(task, weight)
    if not Path(kind).expanduser().exists() and not Path(at).expanduser().exists():
        raise UsageError(
            f"--at takes reference, optimal:BETA or the path of a saved run, and there is no {str(at)!r}"
        )
    from rl4llm.files.runs import saved_policy

    return saved_policy(at, task)


def _conditions(at: object, staleness: int, sampler: Sampler) -> str:
    parts = ["at the reference policy" if at is None or str(at) == "reference" else "at the given policy"]
    if isinstance(at, str | Path) and at != "reference":
        parts = [f"at {at}"]
    if staleness:
        parts.append(f"samples {staleness} update{'s' * (staleness > 1)} old")
    return ", ".join([*parts, *sampler.conditions])


def _rows(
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


def _beside_a_table(
    rows: list[Row],
    setting: Setting,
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
        for row in _rows(
            Truth(table, estimator.beta, estimator.entropy_bonus), estimator, size, pass_rates, samples, seed
        )
    ]
    own = {"parameters": about.parameters, "fit_kl": about.fit_kl}
    same = ("estimator", "prompt", "group_size", "pass_rate", "groups_per_batch", "sampled")
    return [
        replace(
            row,
            **own,
            precision=row.precision or about.precision,
            table={key: value for key, value in twin.items() if key not in same},
        )
        for row, twin in zip(rows, twins, strict=True)
    ]


def _check_positions(task: Task) -> None:
    """Refuse before the work what would be refused for every estimator."""
    if Setting(task, Policies.fresh(task.reference, task.reference)).row_positions is None:
        raise UsageError(f"the parameters of {task.name} belong to no one position: leave out --by-position")


def _with_positions(rows: list[Row], setting: Setting, estimator: Estimator, size: int) -> list[Row]:
    return [replace(row, **own) for row, own in zip(rows, views(setting, estimator, size), strict=True)]


def _at(arrays: Mapping[str, Array], index: int, names: Iterable[str]) -> dict[str, Any]:
    picked = {name: arrays[name].item(index) for name in names}
    return {name: value if math.isfinite(value) else None for name, value in picked.items()}


def _sampling(found: Figures, index: int, names: Iterable[str]) -> dict[str, Any]:
    """A row's standard errors and reason."""
    errors = None
    if found.errors:
        names = [name for name in names if name in found.errors]
        values, errors = _at(found.values, index, names), _at(found.errors, index, names)
        errors = {name: None if values[name] is None else error for name, error in errors.items()}
    return {"stderr": errors, "reason": found.reasons[index]}
