"""A comparison's rows: one estimator's figures on each prompt, as plain numbers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from rl4llm import metrics
from rl4llm.core.arrays import Array, dots
from rl4llm.core.draws import INDEPENDENT
from rl4llm.core.policy import Policy
from rl4llm.estimators.estimator import Estimator
from rl4llm.exact.engine import measure
from rl4llm.exact.figures import COST, HEADLINE, Figures, figures, jackknife_error
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.results import Estimate, Moments, written_out
from rl4llm.exact.truth import Truth
from rl4llm.exact.twin import headroom
from rl4llm.usercode.state import untouched

# The keys that are null, not left out, where they have no value.
_ALWAYS = (*HEADLINE, *COST, "efficiency", "headroom")


@dataclass(frozen=True)
class Row:
    """One estimator on one prompt, or on "all", at one group size and staleness.

    ĝ is the estimator's gradient from one group of G responses. The true gradient g is that of E[r], less
    β·KL(π‖π_ref) and plus the entropy bonus if there are any. Both are taken in the policy's parameters. The
    "all" row is for the mean of one group per prompt, weighted by how often each prompt is trained on.

    A figure is None where it is undefined, with a `reason`. A key that does not apply is None here, and is
    left out of the JSON.

    Attributes:
        estimator: its name.
        prompt: a number from 0, or "all".
        group_size: G.
        pass_rate: E[r], before any reward offset or scale. It is a pass rate only if rewards are 0 or 1.
        scale: ⟨E ĝ, g⟩/‖g‖², which is 1 for an unbiased estimator.
        cosine: between E ĝ and g. Below 1, the estimator pulls somewhere else. One that only reweights
            prompts has 1 on each prompt and less on "all".
        variance: the trace of ĝ's covariance. Tables show variance/scale², which rescaling leaves alone.
        snr: ‖E ĝ‖²/variance. It counts bias as signal, so do not rank by it.
        useful_snr: sign(cosine)·cosine²·snr: the signal along g over the noise.
        exact: whether the figures are finite sums. If not, they are sampled.
        route: the method that gave them, which is the first of these that applies. "moments": a closed form,
            for advantages that ignore the group or are linear in its rewards. "binomial" and "multinomial": a
            sum over how many responses have each reward and length, up to 4 million counts. "convolution":
            the same through a few sums of the group. "ordered classes": your function of rewards and lengths,
            on up to 300,000 kinds of group. "all groups": anything, on a tiny task. "mixes": a torch loss or
            a function of tokens that is marked `separable`, on up to 5,000 mixes of rewards and lengths.
            "lattice groups", "stratified groups" and "strata": for dependent draws. "sampled classes" draws
            only rewards and lengths, and "sampled" draws whole groups, up to 2 billion tokens or 10 hours of
            your loss. ", listed" means that every response was listed. An exact route runs your code for at
            most a minute, by a fixed forecast for each call, so the route never depends on the machine.
        stderr: for a sampled row, the standard error of each figure, by a jackknife over up to 32 blocks.
        samples: for a sampled row, the groups drawn per prompt.
        why_sampled: why no exact method applied.
        exact_if: a change of flags that was tried and makes the row exact, or None if none was found.
        exact_mean: true if only the variance is sampled.
        reason: why a figure is None: a zero gradient, a value that float64 cannot hold or that is lost to
            rounding, or too few samples.
        groups_per_batch: the batch that the figures hold for, if they depend on it: a number, or infinity
            ("inf" in JSON) for the limit of a large batch. The other groups' prompts are drawn independently
            by frequency, and figures stay per group.
        relative_weight: the prompt's scale over the mean scale of the other prompts.
        length_drift_right: how fast the mean length of right answers moves along E ĝ/scale, less how fast it
            moves along g. For rewards of 0 or 1 on a task with an end token.
        length_drift_wrong: the same for wrong answers.
        clipped: the share of tokens on which a bound of the ratio rule is in force.
        kept: the share of groups that dynamic sampling keeps. The other figures are per kept group.
        transfer: where prompts share parameters, how fast this prompt's objective rises under the update of
            all training prompts.
        precision: that of a model or of a torch loss, if not float64.
        parameters: the number of a network's parameters that gradients are taken in.
        fit_kl: how far a fitted network is from the task's reference, in nats.
        table: for a network, the figures of a table of softmaxes with the same distribution.
        sampled: with `samples`, the first five figures measured from that many drawn groups, with their
            `stderr` and `reason`.
        positions: with `by_position`, lists by token position, as `rl4llm.by_position` defines them.
        rollouts: the responses generated for ĝ, with ReMax's greedy one and those that dynamic sampling
            throws away. A baseline that is given exactly costs nothing.
        useful_snr_per_rollout: what estimators of one group size are ranked by.
        rounding: a first-order bound on the relative rounding error of the exact figures. A figure is None if
            the true gradient, mean or variance that it rests on could be off by more than 1e-5 of itself
            (2e-3 in float32), and a quantity within its bound of zero counts as zero. For `scale`, `cosine`
            and `useful_snr` the bound is relative to their values at a cosine of 1. Your own code's
            arithmetic is taken as it is. Rewards that differ by rounding alone, as 0.1 + 0.2 and 0.3 do,
            count as tied.
        turns: as `positions`, by turn.
        efficiency: the useful SNR per rollout of a step whose prompts are drawn at random, so that a step of
            N rollouts has N times this. Group sizes are ranked by it. On one prompt it is
            `useful_snr_per_rollout`.
        between_prompts: on "all", the variance of E ĝ from one prompt to another, which `efficiency` counts.
        headroom: the variance over that of the estimator's quietest twin, which has the same mean and
            subtracts the best baseline that can be read from the other responses' rewards.
        headroom_reason: why `headroom` is None.
        staleness: how many updates old the samples are.
        staleness_kl: KL(π_old‖π) of a whole response, in nats: how far those updates moved the policy.
        draw: "stratified" or "lattice", if the responses of a group are not independent.
        draw_gain: `useful_snr_per_rollout` over that of the same estimator with independent responses.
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
    exact_if: str | None = None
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
    efficiency: float | None = None
    between_prompts: float | None = None
    headroom: float | None = None
    headroom_reason: str | None = None
    staleness: int | None = None
    staleness_kl: float | None = None
    draw: str | None = None
    draw_gain: float | None = None

    def error(self, name: str) -> float:
        """The standard error of the figure of this name; 0 if it is exact or missing."""
        return (self.stderr or {}).get(name) or 0.0

    def to_dict(self) -> dict[str, Any]:
        """The row of `--json`."""
        row = {each.name: getattr(self, each.name) for each in fields(self)}
        if self.groups_per_batch == math.inf:
            row["groups_per_batch"] = "inf"
        return {key: value for key, value in row.items() if value is not None or key in _ALWAYS}


@dataclass(frozen=True, eq=False)
class Cell:
    """One estimator at one group size and staleness: a row for each prompt, then one for all."""

    estimator: Estimator
    rows: tuple[Row, ...]

    @property
    def prompts(self) -> tuple[Row, ...]:
        return self.rows[:-1]

    @property
    def overall(self) -> Row:
        return self.rows[-1]

    def changed(self, changes: Iterable[Mapping[str, Any]]) -> "Cell":
        """With these keys set in each row in turn."""
        return replace(
            self, rows=tuple(replace(row, **own) for row, own in zip(self.rows, changes, strict=True))
        )


@dataclass(frozen=True, eq=False)
class Measurer:
    """Measures estimators under one task and its policies, whose passes they share."""

    setting: TaskPolicies
    samples: int | None
    seed: int
    staleness: int | None = None
    _truths: dict[tuple[float, float], Truth] = field(default_factory=dict, init=False, repr=False)

    def cell(self, estimator: Estimator, size: int) -> Cell:
        cell = self._plain(estimator, size)
        if about := self.setting.policies.current.about:
            same = ("estimator", "prompt", "group_size", "pass_rate", "groups_per_batch", "sampled")
            cell = cell.changed(
                {
                    "parameters": about.parameters,
                    "fit_kl": about.fit_kl,
                    "precision": cell.overall.precision or about.precision,
                    "table": {key: value for key, value in row.to_dict().items() if key not in same},
                }
                for row in self._as_table._plain(estimator, size).rows
            )
        if (draw := self.setting.policies.draw) != INDEPENDENT:
            usual = self._independent._plain(estimator, size, twin=False)
            cell = cell.changed(
                {"draw": draw, **_gain(*pair)} for pair in zip(cell.rows, usual.rows, strict=True)
            )
        if self.staleness is not None:
            policies = self.setting.policies
            moved = self._with_mean(metrics.kl(self.setting.task, policies.old, policies.current))
            cell = cell.changed({"staleness": self.staleness, "staleness_kl": each} for each in moved)
        return cell

    def _truth(self, estimator: Estimator) -> Truth:
        """Only the latest is kept, since on a long task a gradient is large."""
        if (objective := (estimator.beta, estimator.entropy_bonus)) not in self._truths:
            self._truths.clear()
            self._truths[objective] = Truth(self.setting, *objective)
        return self._truths[objective]

    def _plain(self, estimator: Estimator, size: int, twin: bool = True) -> Cell:
        truth, cost = self._truth(estimator), estimator.rollouts(size)
        moments = self._measure(estimator, size, "auto", twin)
        found, settled = figures(truth, moments, cost), moments.estimator or estimator
        _add_efficiency(truth, moments, found)
        room = headroom(truth, estimator, moments, size)
        found.values["headroom"] = np.where(np.isfinite(found.values["variance"]), room.values, np.nan)
        if found.rounding is not None:
            found.values["rounding"] = found.rounding
        entries = _entries(found, list(found.values))
        if self.samples is not None and moments.exact:
            check = figures(truth, self._measure(settled, size, "sampled", twin=False), cost)
            for own, drawn in zip(entries, _entries(check, HEADLINE), strict=True):
                own["sampled"] = drawn | {"samples": self.samples}
        shared: dict[str, Any] = {
            "exact": moments.exact,
            "route": moments.route,
            "samples": int(moments.draws.drawn.sum()) if moments.draws else None,
            "why_sampled": moments.why,
            "exact_mean": moments.exact_mean or None,
            "groups_per_batch": settled.batch,
            "precision": None if moments.precision == "float64" else moments.precision,
        }
        prompts: list[int | str] = [*range(self.setting.task.n_prompts), "all"]
        rows = []
        for prompt, reward, own in zip(prompts, self._mean_rewards, entries, strict=True):
            why = (room.reason or own["reason"]) if own["headroom"] is None else None
            rows.append(Row(estimator.name, prompt, size, reward, headroom_reason=why, **shared, **own))
        return Cell(settled, tuple(rows))

    def _measure(self, estimator: Estimator, size: int, route: str, twin: bool) -> Moments:
        """Users' code that keeps state starts each measurement as it was given."""
        with untouched(*code) if (code := estimator.structure.code) else nullcontext():
            return measure(self.setting, estimator, size, route, self.samples, self.seed, twin)

    def _with_mean(self, per_prompt: Array) -> list[float]:
        return [*per_prompt.tolist(), float(self.setting.task.prompt_weights @ per_prompt)]

    @cached_property
    def _mean_rewards(self) -> list[float]:
        setting = self.setting.compact
        task = setting.task.unshifted or setting.task
        if task.edge_rewards is None and setting.policies.on_policy:
            ends = setting.reach[:, task.language.n_states :]
            return self._with_mean(dots(ends, task.over_outcomes(task.outcomes)))
        return self._with_mean(metrics.expected_reward(task, setting.policies.current))

    @cached_property
    def _independent(self) -> "Measurer":
        policies = replace(self.setting.policies, draw=INDEPENDENT)
        return Measurer(TaskPolicies(self.setting.task, policies), self.samples, self.seed + 1)

    @cached_property
    def _as_table(self) -> "Measurer":
        """The same task and distributions with one softmax per state, so that no parameter is shared."""
        task, policies = self.setting.task, self.setting.policies

        def table(policy: Policy) -> Policy:
            if task.hidden_prompt and (policy.logprobs == policy.logprobs[:1]).all():
                return Policy(policy.logprobs[:1], base=np.zeros(policy.logprobs.shape))
            return Policy.from_logprobs(policy.logprobs)

        tables = policies.map(table)
        return Measurer(
            TaskPolicies(replace(task, reference=tables.reference), tables), self.samples, self.seed
        )


def _add_efficiency(truth: Truth, moments: Moments, found: Figures) -> None:
    """`efficiency` and `between_prompts`: the figures of one group whose prompt is drawn at random."""
    task, values, errors = truth.setting.task, found.values, found.errors
    trained = task.prompt_weights > 0
    weights = task.prompt_weights[trained]

    def spread(estimate: Estimate) -> tuple[float, float]:
        """The variance of such a group between prompts, and in all."""
        between = (weights * (1 - weights)) @ estimate.signal[trained]
        if truth.setting.policies.current.shares_prompts:
            squares = truth.dot(*[written_out(estimate.mean)] * 2)
            between -= squares[-1] - weights**2 @ squares[:-1][trained]
        return between, between + weights @ estimate.variance[trained]

    with np.errstate(all="ignore"):
        cost, (between, total) = weights @ values["rollouts"][:-1][trained], spread(moments.estimate())
        overall = values["useful_snr"][-1] * (values["variance"][-1] / total) / cost
        known = np.isfinite(overall) and np.isfinite(cost)
        values["efficiency"] = np.append(values["useful_snr_per_rollout"][:-1], overall if known else np.nan)
        values["between_prompts"] = np.append(
            np.full(len(trained), np.nan), max(between, 0) if known else np.nan
        )
        if moments.draws is None:
            return
        replicas = []
        for estimate in moments.draws.jackknife():
            along, (between, total) = (
                truth.dot(written_out(estimate.mean), truth.gradient)[-1],
                spread(estimate),
            )
            replicas.append((between, along * abs(along) / truth.square[-1] / total / cost))
        of_between, of_overall = jackknife_error(np.array(replicas))
        of_cost = overall * np.linalg.norm(weights * errors["rollouts"][:-1][trained]) / cost
        errors["efficiency"] = np.append(errors["useful_snr_per_rollout"][:-1], np.hypot(of_overall, of_cost))
        errors["between_prompts"] = np.full(len(trained) + 1, of_between)


def _gain(row: Row, usual: Row) -> dict[str, Any]:
    """`draw_gain`, with a standard error if either row is sampled."""
    name, own, other = "useful_snr_per_rollout", row.useful_snr_per_rollout, usual.useful_snr_per_rollout
    if own is None or other is None or other <= 0:
        return {}
    gain: dict[str, Any] = {"draw_gain": own / other}
    if not (row.exact and usual.exact):
        error = math.hypot(row.error(name), own / other * usual.error(name)) / other
        gain["stderr"] = {**(row.stderr or {}), "draw_gain": error}
    return gain


def _by_row(arrays: Mapping[str, Array], names: Sequence[str]) -> list[dict[str, Any]]:
    """These arrays' entries for each row, with None for any that is not finite."""
    table = np.array([arrays[name] for name in names])
    cells = table.astype(object)
    cells[~np.isfinite(table)] = None
    return [dict(zip(names, row, strict=True)) for row in cells.T.tolist()]


def _entries(found: Figures, names: Sequence[str]) -> list[dict[str, Any]]:
    """These figures of each row, with its `stderr` and `reason`."""
    rows, sampled = _by_row(found.values, names), [name for name in names if name in found.errors]
    for row, errors in zip(rows, _by_row(found.errors, sampled) if sampled else (), strict=False):
        row["stderr"] = {name: None if row[name] is None else error for name, error in errors.items()}
    return [row | {"reason": reason} for row, reason in zip(rows, found.reasons, strict=True)]
