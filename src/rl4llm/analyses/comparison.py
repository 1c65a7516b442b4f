"""`compare`: what estimators optimise and how noisy they are."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl4llm.analyses.comparison_report import comparison_document
from rl4llm.analyses.conditions import Conditions
from rl4llm.analyses.exactness import change_for_exactness
from rl4llm.analyses.positions import views
from rl4llm.analyses.rows import Cell, Measurer, Row
from rl4llm.analyses.staleness import check_updates
from rl4llm.core.arrays import Array
from rl4llm.core.draws import INDEPENDENT
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.estimators import resolver
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.catalogue import BASIC, CATALOGUE
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.resolver import PIECES, EstimatorLike
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.results import NoRoute
from rl4llm.exact.sampling import sample_blocks
from rl4llm.options import takes_options
from rl4llm.plumbing.progress import working
from rl4llm.plumbing.values import listed
from rl4llm.report.document import Document
from rl4llm.report.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """What `compare` returns. Its JSON is `{"format": 1, "rows": [...]}`.

    In the CSV file nested keys are joined, as in `stderr_scale`, and `positions` and `turns` are left out.

    Attributes:
        rows: a `Row` for each estimator, group size, staleness and prompt, in that order.
        task: what they were measured on.
        policies: the policies that the loss saw, at the first staleness.
        estimators: those that were compared.
    """

    cells: tuple[Cell, ...]
    task: Task
    policies: Policies
    estimators: tuple[Estimator, ...]
    conditions: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    per_prompt: bool = False

    stem = "compare"

    @property
    def rows(self) -> tuple[Row, ...]:
        return tuple(row for cell in self.cells for row in cell.rows)

    def row(
        self,
        estimator: str,
        prompt: int | str = "all",
        group_size: int | None = None,
        staleness: int | None = None,
    ) -> Row:
        """One row.

        Args:
            estimator: its name, as it was given.
            prompt: a number from 0, or "all".
            group_size: the first that was compared, unless given.
            staleness: likewise.
        """
        for row in self.rows:
            same = group_size in (None, row.group_size) and staleness in (None, row.staleness or 0)
            if same and (row.estimator, row.prompt) == (estimator, prompt):
                return row
        raise UsageError(
            f"this comparison has no row for {estimator!r} on prompt {prompt!r} at that group size and "
            "staleness"
        )

    def document(self) -> Document:
        return comparison_document(self)

    def to_dict(self) -> dict[str, Any]:
        return {"rows": [row.to_dict() for row in self.rows]}

    def records(self) -> list[dict[str, Any]]:
        return [replace(row, positions=None, turns=None).to_dict() for row in self.rows]


@takes_options("compare", None, PIECES)
def compare(
    estimators: EstimatorLike | Iterable[EstimatorLike] = (),
    task: str | Task = "default",
    *,
    group_size: int | Sequence[int] | str = 8,
    at: str | Path | Policy | Array | None = "reference",
    staleness: int | Sequence[int] | str = 0,
    draw: str = INDEPENDENT,
    temperature: float = 1.0,
    top_k: int | None = None,
    sampler_noise: float = 0.0,
    sampler_seed: int = 0,
    samples: int | None = None,
    seed: int = 0,
    per_prompt: bool = False,
    by_position: bool = False,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Comparison:
    """Each estimator's bias and noise on each prompt of a task: exact where possible, and else sampled.

    Every flag of `rl4llm compare` is a keyword here, and takes the flag's text as well as a Python value.

    Args:
        estimators: one or several: names such as "grpo(eps=0)", "file.py:function", NumPy functions, torch
            losses, trainers or estimators. None at all gives the basic nine, and "all" the catalogue.
        task: a name from `rl4llm list`, "file.py:name", or a `Task`.
        at: the policy to measure at: "reference", "optimal:BETA", the path of a saved run, a `Policy`, or
            logits of shape (prompt, state, token).
        per_prompt: print every figure for every prompt. The rows hold them either way.
        by_position: add `positions` to the rows of each estimator whose figures are exact.
        settings: options for the estimators or functions that have them, as `--set` passes.

    Returns:
        The rows, which print as a table with sentences. `.save(path)` writes them in any format.
    """
    pieces = {key: options.pop(key) for key in PIECES if key in options}
    chosen, wanted, left_out = _plan(estimators, listed(group_size), settings, pieces)
    sampler = {"temperature": temperature, "top_k": top_k, "sampler_noise": sampler_noise}
    conditions = Conditions(task, options, at, sampler | {"sampler_seed": sampler_seed}, draw)
    task, lags = conditions.build_task(), listed(staleness)
    check_updates(task, max(lags))
    lagged = [conditions.setting(task, lags[0])]
    _check(lagged[0], wanted, pieces, samples, by_position)
    lagged += [conditions.setting(task, lag) for lag in lags[1:]]
    cells = {}
    with working("estimators", len(wanted) * len(lags)) as advance:
        for lag, setting in zip(lags, lagged, strict=True):
            measurer = Measurer(setting, samples, seed, lag if any(lags) else None)
            for index, (estimator, size) in enumerate(wanted):
                cell = measurer.cell(estimator, size)
                if not cell.overall.exact:
                    change = change_for_exactness(conditions, setting, lag, estimator, size, cell.overall)
                    cell = cell.changed([{"exact_if": change}] * len(cell.rows))
                try:
                    cell = cell.changed(views(setting, cell.estimator, size)) if by_position else cell
                except NoRoute as reason:
                    left_out.append(str(reason))
                cells[index, lag] = cell
                advance()
    return Comparison(
        tuple(cells[index, lag] for index in range(len(wanted)) for lag in lags),
        task,
        lagged[0].policies,
        tuple(chosen),
        tuple(conditions.phrases()),
        tuple(dict.fromkeys(left_out)),
        bool(per_prompt),
    )


def _plan(
    estimators: Any, sizes: Sequence[int], settings: Mapping[str, Any] | None, pieces: Mapping[str, Any]
) -> tuple[list[Estimator], list[tuple[Estimator, int]], list[str]]:
    """The estimators, the (estimator, G) pairs to measure, and those of the catalogue that G rules out."""
    specs = resolver.as_list(estimators)
    expanded = [each for spec in specs for each in (CATALOGUE if spec == "all" else [spec])] or list(BASIC)
    chosen = resolver.estimators(resolver.as_list(expanded), settings, pieces)
    wanted, left_out = [], []
    for estimator in chosen:
        for size in sizes:
            if "all" in specs and estimator.name not in specs and size < estimator.min_group:
                left_out.append(f"{estimator.name} needs G ≥ {estimator.min_group}")
                continue
            estimator.check_group(size)
            wanted.append((estimator, size))
    return chosen, wanted, left_out


def _check(
    setting: TaskPolicies,
    wanted: list[tuple[Estimator, int]],
    pieces: Mapping[str, Any],
    samples: int | None,
    by_position: bool,
) -> None:
    """Refuse before the work what has no meaning, or would be refused later."""
    task, policies = setting.task, setting.policies
    if by_position and setting.row_positions is None:
        raise UsageError(f"the parameters of {task.name} belong to no one position: leave out --by-position")
    if pieces.get("correction") not in (None, "none") and policies.old is policies.sampler:
        raise UsageError(
            "--correction weighs the old policy against the sampler, and here they are the same: "
            "add --temperature, --top-k or --sampler-noise, or use --ratio for stale samples"
        )
    for estimator, size in wanted if samples is not None else ():
        sample_blocks(BoundEstimator(estimator, task, policies), size, samples)
