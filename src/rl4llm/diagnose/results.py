"""The parts of a diagnosis. Attributes are the JSON's keys, and every interval is a 95% one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, Literal

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.teaching import Solved, Teaching

Verdict = Literal["rising", "falling", "unclear"]
# A figure beyond this has overflowed, and its square would too.
_LARGEST = 1e100


@dataclass(frozen=True)
class Curve:
    """One figure of a run.

    Attributes:
        steps: (step,), increasing.
        values: (step,).
    """

    steps: Array
    values: Array

    @classmethod
    def of(cls, steps: Array, values: Array) -> Curve:
        """From values in any order. Of two at one step, the later counts."""
        distinct, last = np.unique(steps[::-1], return_index=True)
        kept = values[::-1][last]
        return cls(
            distinct.astype(np.int64), np.where(np.abs(kept) > _LARGEST, np.copysign(np.inf, kept), kept)
        )

    def __len__(self) -> int:
        return len(self.steps)

    def where(self, kept: Array | slice) -> Curve:
        return Curve(self.steps[kept], self.values[kept])

    def finite(self) -> Curve:
        return self.where(np.isfinite(self.values))

    def at(self, steps: Array) -> Array:
        """Its finite values at other steps, joined by straight lines."""
        own = self.finite()
        return np.interp(steps, own.steps, own.values) if len(own) else np.full(len(steps), np.nan)

    def overwritten_by(self, later: Curve) -> Curve:
        return Curve.of(np.append(self.steps, later.steps), np.append(self.values, later.values))

    def equals(self, other: Curve) -> bool:
        return np.array_equal(self.steps, other.steps) and np.allclose(
            self.values, other.values, equal_nan=True
        )


@dataclass(frozen=True)
class Configuration:
    """The options that a run's files hold.

    Attributes:
        trainer: The trainer that they are for.
        settings: What the user chose, with nested or dotted names.
        resolved: Those and the defaults, if the trainer printed them.
    """

    trainer: str
    settings: Mapping[str, Any]
    resolved: Mapping[str, Any] = field(default_factory=dict)

    def get(self, name: str) -> Any:
        """The option of this dotted name, or None."""
        for options in (self.settings, self.resolved):
            value: Any = options
            for part in [name] if name in options else name.split("."):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                return value
        return None


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval.

    Attributes:
        value: The estimate.
        low: The interval's lower end.
        high: Its upper end.
    """

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Trend:
    """How far a score moved.

    Attributes:
        start: Its mean over the first fifth of the run.
        end: Its mean over the last fifth.
        values: How many steps logged it.
        change: The second less the first. Null under six values.
        could_miss: The size of the largest change, up or down, that the interval holds.
    """

    start: float
    end: float
    values: int
    change: Estimate | None
    could_miss: float | None


@dataclass(frozen=True)
class Level:
    """Where a figure stood, which even a run of one step shows.

    Attributes:
        figure: The curve's name.
        start: Its mean over the first fifth of its finite values, or the first of them.
        end: The same for the last.
        values: How many finite values it has.
    """

    figure: str
    start: float
    end: float
    values: int


@dataclass(frozen=True)
class Finding:
    """Something that went wrong.

    Attributes:
        id: The kind, which is the check's id.
        from_step: The step at which it starts.
        to_step: That at which it ends, or is complete.
        figure: The name of the curve that shows it.
        evidence: What was seen, in a sentence.
        advice: The setting or command to try next.
        causes: The likely causes.
        plot: That curve in at most 60 points, as `steps` and `values`.
    """

    id: str
    from_step: int
    to_step: int
    figure: str
    evidence: str
    advice: str
    causes: tuple[str, ...]
    plot: Mapping[str, list[float]]


@dataclass(frozen=True)
class NotChecked:
    """Something that these files could not have shown.

    Attributes:
        id: The check, or `pass-rates`, `advantages` or `prompts` for those parts of `groups`.
        reason: Why, and what to log.
    """

    id: str
    reason: str


@dataclass(frozen=True)
class Advantages:
    """Logged advantages against the rewards.

    Attributes:
        status: `matches` if a known formula gives them in 98% of groups, `differs` if none does, and
            `undecided` if every group is tied.
        formula: That formula, in words.
        estimator: The entry of the catalogue that has it, if any.
        groups: How many untied groups were compared.
        groups_differing: How many of them the nearest formula misses.
    """

    status: Literal["matches", "differs", "undecided"]
    formula: str | None
    estimator: str | None
    groups: int
    groups_differing: int


@dataclass(frozen=True)
class Weighting:
    """Where an estimator's expected update goes.

    Attributes:
        estimator: Its name.
        hard: The share that goes to prompts with a pass rate below 1/3.
        easy: The share that goes to those above 2/3.
    """

    estimator: str
    hard: Estimate
    easy: Estimate


@dataclass(frozen=True)
class Forecast:
    """What the same prompts and policy would give with another group size. It is not what that size trains.

    Attributes:
        group_size: The size.
        no_signal_share: The share of groups in which all pass or all fail.
        weights: For each estimator asked for.
    """

    group_size: int
    no_signal_share: Estimate
    weights: tuple[Weighting, ...]


@dataclass(frozen=True)
class PassRates:
    """How pass rates spread over the prompts of the latest 5,000 groups or so.

    Attributes:
        passing: What counts as a pass: the higher of two rewards; else the higher of a two-valued reward
            named for correctness; else the highest reward. Rewards with no such level get no pass rates.
        binary: False if responses that do not pass can still differ in reward.
        from_step: The step of the first group used.
        to_step: That of the last.
        groups: How many were used.
        counts: Entry k is the number of groups with k passes.
        mean: The mean pass rate.
        std: Its standard deviation over prompts.
        hard: The share of prompts with a pass rate below 1/3.
        easy: The share above 2/3.
        forecasts: For each group size.
    """

    passing: str
    binary: bool
    from_step: int
    to_step: int
    groups: int
    counts: tuple[int, ...]
    mean: Estimate
    std: Estimate
    hard: Estimate
    easy: Estimate
    forecasts: tuple[Forecast, ...]


@dataclass(frozen=True)
class Example:
    """A logged response. Long texts lose their middle.

    Attributes:
        step: Its step.
        prompt: The prompt.
        response: The response.
        reward: Its total reward.
    """

    step: int
    prompt: str
    response: str
    reward: float


@dataclass(frozen=True)
class Groups:
    """What the logged groups of rewards show.

    Attributes:
        count: How many there are.
        group_size: The commonest size.
        no_signal_share: The share that give no gradient: they tie, or the responses with an advantage are
            masked.
        pass_rates: The spread of prompts' pass rates, and forecasts from it.
        advantages: The formula of the logged advantages. Null if none are logged.
        examples: A few responses to one prompt of the last step.
        teaching: Each reward's share of the advantages.
        prompts: Those that were always or never solved, over all logged steps.
    """

    count: int
    group_size: int
    no_signal_share: float
    pass_rates: PassRates | None
    advantages: Advantages | None
    examples: tuple[Example, ...]
    teaching: Teaching
    prompts: Solved | None


@dataclass(frozen=True)
class Audited:
    """The audit of a run's configuration.

    Attributes:
        verdict: The audit's, or null if there was none.
        summary: Its main sentences, or why there was none.
        report: The audit's own JSON.
    """

    verdict: str | None
    summary: tuple[str, ...]
    report: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class RunDiagnosis:
    """One run. Each check is in `findings`, in `checked` or in `not_checked`.

    Attributes:
        path: What was read, and the run's name if that holds several.
        formats: The formats of its files.
        from_step: The first logged step.
        to_step: The last.
        verdict: Whether the reward's level is `rising` or `falling` over these steps, or that is `unclear`. A
            run that logged no training reward is judged by its evaluations.
        reward: The training reward's trend. Null if none was logged.
        evaluation: The trend that the verdict is on if `reward` is null: that of the evaluations' mean.
        findings: What was found.
        checked: The ids of what could have been seen, and was not.
        not_checked: What could not have been seen.
        notes: Sentences on how the files were read.
        columns: The column that was taken for each figure, for the `step` and for the `run`.
        levels: Each figure at the start and at the end.
        groups: Only where responses were logged.
        curves: Each figure by step. It is not in the JSON.
        configuration: The run's options. They can hold tokens and paths, so they are not in the JSON.
        audit: Only with `--audit`.
    """

    path: str
    formats: tuple[str, ...]
    from_step: int
    to_step: int
    verdict: Verdict
    reward: Trend | None
    evaluation: Trend | None
    findings: tuple[Finding, ...]
    checked: tuple[str, ...]
    not_checked: tuple[NotChecked, ...]
    notes: tuple[str, ...]
    columns: Mapping[str, str]
    levels: tuple[Level, ...]
    groups: Groups | None
    curves: Mapping[str, Curve]
    configuration: Configuration | None
    audit: Audited | None = None

    def to_dict(self) -> dict[str, Any]:
        """The run's JSON."""
        names = [each.name for each in fields(self) if each.name not in ("curves", "configuration")]
        absent = [name for name in ("groups", "audit") if getattr(self, name) is None]
        return {name: _plain(getattr(self, name)) for name in names if name not in absent}


@dataclass(frozen=True)
class Difference:
    """Two runs compared, over the last fifth of the steps that both have.

    Attributes:
        first: One run's `path`.
        second: The other's.
        differ: Whether the interval excludes zero. Null with under six steps in common.
        difference: The second's reward less the first's.
        to_step: The last step that both have.
    """

    first: str
    second: str
    differ: bool | None
    difference: Estimate | None
    to_step: int | None


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
