"""The results of a diagnosis. Attributes are the JSON's keys, and every interval is a 95% one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Any, Literal

import numpy as np

from rl4llm.core.arrays import Array


@dataclass(frozen=True)
class Curve:
    """One figure of a run: `values` at increasing `steps`."""

    steps: Array
    values: Array

    def __len__(self) -> int:
        return len(self.steps)

    def where(self, kept: Array | slice) -> Curve:
        return Curve(self.steps[kept], self.values[kept])

    def finite(self) -> Curve:
        return self.where(np.isfinite(self.values))


@dataclass(frozen=True)
class Configuration:
    """The options that a run's files hold, and the trainer that they are for."""

    trainer: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Trend:
    """The mean reward in the first and the last fifth of a run. A very short run has no `change`.

    `could_miss` is the size of the largest change, up or down, that the interval holds.
    """

    start: float
    end: float
    values: int
    change: Estimate | None
    could_miss: float | None


@dataclass(frozen=True)
class Finding:
    """Something that went wrong in the steps `from_step` to `to_step`, seen in the curve named `figure`."""

    id: str
    from_step: int
    to_step: int
    figure: str
    evidence: str
    advice: str


@dataclass(frozen=True)
class NotChecked:
    id: str
    reason: str


@dataclass(frozen=True)
class Advantages:
    """Logged advantages against the rewards, over the `groups` that are not all tied."""

    status: Literal["matches", "differs", "undecided"]
    formula: str | None
    estimator: str | None
    groups: int
    groups_differing: int


@dataclass(frozen=True)
class Weighting:
    """The shares of an estimator's expected update that go to hard and to easy prompts."""

    estimator: str
    hard: Estimate
    easy: Estimate


@dataclass(frozen=True)
class Forecast:
    """What the same prompts and policy would give with another group size."""

    group_size: int
    no_signal_share: Estimate
    weights: tuple[Weighting, ...]


@dataclass(frozen=True)
class PassRates:
    """How pass rates spread over the prompts of `groups` groups. Hard is below 1/3, and easy above 2/3.

    `counts[k]` groups had k passes. `binary` is false if responses that do not pass can still differ.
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
    step: int
    prompt: str
    response: str
    reward: float


@dataclass(frozen=True)
class Groups:
    """What the logged groups of rewards show. `no_signal_share` is the share whose rewards all tie."""

    count: int
    group_size: int
    no_signal_share: float
    pass_rates: PassRates | None
    advantages: Advantages | None
    examples: tuple[Example, ...]


@dataclass(frozen=True)
class Audited:
    """The audit of a run's configuration, or in `summary` why there is none."""

    verdict: str | None
    summary: tuple[str, ...]
    report: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class RunDiagnosis:
    """One run. Each kind of finding is in `findings`, in `checked` (not found), or in `not_checked`."""

    path: str
    formats: tuple[str, ...]
    from_step: int
    to_step: int
    verdict: Literal["rising", "falling", "unclear"]
    reward: Trend | None
    findings: tuple[Finding, ...]
    checked: tuple[str, ...]
    not_checked: tuple[NotChecked, ...]
    notes: tuple[str, ...]
    groups: Groups | None
    curves: Mapping[str, Curve]
    configuration: Configuration | None
    audit: Audited | None = None

    def to_dict(self) -> dict[str, Any]:
        """Without the curves, and without the configuration, which can hold tokens and paths."""
        names = [field.name for field in fields(self) if field.name not in ("curves", "configuration")]
        absent = [name for name in ("groups", "audit") if getattr(self, name) is None]
        return {name: _plain(getattr(self, name)) for name in names if name not in absent}


@dataclass(frozen=True)
class Difference:
    """The second run's reward less the first's, over the last fifth of the steps that both have."""

    first: str
    second: str
    differ: bool | None
    difference: Estimate | None
    to_step: int | None


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
