"""`compare`: what estimators optimise and how noisy they are, as rows of figures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.analyses.rows import Row, beside_a_table, rows_of, with_positions
from rl4llm.analyses.staleness import stale_policies
from rl4llm.core.arrays import Array, dots
from rl4llm.core.network import NetworkPolicy
from rl4llm.core.optimum import optimal_policy
from rl4llm.core.policy import Policies, Policy
from rl4llm.core.sampler import Sampler
from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.estimators import resolver
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.catalogue import BASIC, CATALOGUE
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.resolver import PIECES, EstimatorLike
from rl4llm.exact.engine import sample_blocks
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.results import NoRoute
from rl4llm.exact.truth import Truth
from rl4llm.metrics import expected_reward
from rl4llm.options import takes_options
from rl4llm.plumbing.progress import working
from rl4llm.tasks.catalogue import make_task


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
        from rl4llm.analyses.comparison_report import summarised

        return str(summarised(self))

    def _repr_html_(self) -> str:
        from rl4llm.analyses.comparison_report import summarised

        return summarised(self).html()

    def to_pandas(self) -> Any:
        """The rows as a pandas.DataFrame, with the columns of the CSV file."""
        from rl4llm.analyses.comparison_report import flat_rows
        from rl4llm.report.summary import data_frame

        return data_frame(flat_rows(self))

    def figure(self) -> Any:
        """A matplotlib figure of each estimator's useful SNR, scale and cosine."""
        from rl4llm.analyses.comparison_figure import comparison_figure

        return comparison_figure(self)


@takes_options("compare", make_task, PIECES)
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
        **pieces: options for every estimator, as `rl4llm.estimator` takes them: kl, beta, ratio and so on.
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
    policies = stale_policies(
        task, policy_at(task, at), updates=(staleness := np.ravel(staleness).item(0)), **sampling
    )  # type: ignore[arg-type]
    setting = TaskPolicies(task, policies)
    _check_meaning(pieces, policies)
    for estimator, size in cells if samples is not None else ():
        sample_blocks(BoundEstimator(estimator, task, policies), size, samples)
    rates = _pass_rates(setting)
    pass_rates = np.append(rates, task.prompt_weights @ rates)
    truth, rows = Truth(setting), []
    with working("estimators", len(cells)) as advance:
        for estimator, size in cells:
            if (truth.beta, truth.entropy_bonus) != (estimator.beta, estimator.entropy_bonus):
                truth = Truth(setting, estimator.beta, estimator.entropy_bonus)
            found = rows_of(truth, estimator, size, pass_rates, samples, seed)
            try:
                rows += with_positions(found, setting, estimator, size) if by_position else found
            except NoRoute as reason:
                rows += found
                left_out += (str(reason),)
            advance()
    if isinstance(policies.current, NetworkPolicy):
        rows = beside_a_table(rows, setting, cells, pass_rates, samples, seed)
    conditions = _conditions(at, staleness, Sampler(temperature, top_k, sampler_noise))
    return Comparison(tuple(rows), task, policies, tuple(chosen), conditions, tuple(dict.fromkeys(left_out)))


def _pass_rates(setting: TaskPolicies) -> Array:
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


def _check_positions(task: Task) -> None:
    """Refuse before the work what would be refused for every estimator."""
    if TaskPolicies(task, Policies.fresh(task.reference, task.reference)).row_positions is None:
        raise UsageError(f"the parameters of {task.name} belong to no one position: leave out --by-position")
