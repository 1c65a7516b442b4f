"""What a probe's log says about the latest stretch of a run, in figures and in sentences."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from scipy.special import stdtrit

from rl4llm.errors import UsageError
from rl4llm.probe.log import Measurement, ProbeLog, groups_needed, read_probe_log
from rl4llm.report.document import Chart, Document, Paragraph, figure
from rl4llm.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POOLED = 10


@dataclass(frozen=True)
class Pooled:
    """Means over several measurements: one alone is too noisy to divide by.

    Attributes:
        first_step: The step of the first measurement pooled.
        last_step: That of the last.
        measurements: How many there are, from three to ten.
        groups: The groups in a step.
        grad_variance: The variance of one group's gradient.
        grad_variance_stderr: Its standard error, from the spread between measurements.
        grad_squared_mean: The squared norm of the mean gradient.
        grad_squared_mean_stderr: Its standard error.
        groups_needed: The first mean over the second: the groups a step needs for its signal to equal its
            noise. Null unless the squared mean is above zero with 95% confidence, by a one-sided t-test.
    """

    first_step: int
    last_step: int
    measurements: int
    groups: float
    grad_variance: float
    grad_variance_stderr: float
    grad_squared_mean: float
    grad_squared_mean_stderr: float
    groups_needed: float | None


@dataclass(frozen=True, repr=False)
class ProbeSummary(Result):
    """A run as the probe saw it. Its JSON has `kind`, which is "probe", the keys of `log`, and `pooled`.

    Attributes:
        path: The log's file.
        log: Its lines: `environment`, `progress`, `measurements`, `notices` and `damaged_lines`.
    """

    stem = "probe"

    path: str
    log: ProbeLog

    @property
    def pooled(self) -> Pooled | None:
        """The means over the latest ten measurements, if there are three."""
        return pool(self.log.measurements)

    def document(self) -> Document:
        chart = Chart(self._draw, "Reward, gradient variance, entropy, loss, signal and tied groups by step")
        return Document(self.path, [*map(Paragraph, describe(self.log)), chart])

    def to_dict(self) -> dict[str, Any]:
        measured = [asdict(each) | {"groups_needed": each.groups_needed} for each in self.log.measurements]
        pooled = self.pooled and asdict(self.pooled)
        return {"kind": "probe", **asdict(self.log), "measurements": measured, "pooled": pooled}

    def records(self) -> Iterator[dict[str, Any]]:
        """A row for each step: the loop's own figures, and the probe's where it measured."""
        rows = {row["step"]: row for row in self.to_dict()["measurements"]}
        for own in map(asdict, self.log.progress):
            given = {name: value for name, value in own.items() if value is not None}
            rows[own["step"]] = rows.get(own["step"], {}) | given
        return (rows[step] for step in sorted(rows))

    def _draw(self) -> Figure:
        from rl4llm.probe.figure import probe_figure  # Matplotlib is slow to import.

        return probe_figure(self.log)


def summarise(path: Path) -> ProbeSummary:
    """The probe's log as a result, as far as it goes. It raises `UsageError` if no step has finished.

    Args:
        path: A `probe.jsonl`.
    """
    log = read_probe_log(path)
    if not log.progress and not log.measurements:
        cause = "wait for the run's first step"
        if log.notices:
            cause = f"the probe said {log.notices[0]!r}"
        elif log.damaged_lines:
            cause = "its lines are cut off or are not the probe's"
        raise UsageError(f"{path} holds no finished step, so there is nothing to draw: {cause}")
    return ProbeSummary(str(path), log)


def pool(measurements: tuple[Measurement, ...]) -> Pooled | None:
    """The last ten measurements that have gradient figures; None if there are fewer than three."""
    rows = [
        (m.step, m.groups, m.grad_variance, m.grad_squared_mean)
        for m in measurements
        if None not in (m.groups, m.grad_variance, m.grad_squared_mean)
    ][-POOLED:]
    if len(rows) < 3:
        return None
    steps, groups, variances, squared_means = zip(*rows, strict=True)
    count = len(rows)
    variance, signal, error = fmean(variances), fmean(squared_means), stdev(squared_means) / count**0.5
    needed = groups_needed(signal, variance) if signal > stdtrit(count - 1, 0.95) * error else None
    spread = stdev(variances) / count**0.5
    return Pooled(steps[0], steps[-1], count, fmean(groups), variance, spread, signal, error, needed)


def describe(log: ProbeLog) -> list[str]:
    """The sentences that `rl4llm plot` prints for a probe's log."""
    lines = []
    if log.environment:
        lines.append(", ".join(f"{key} {value}" for key, value in log.environment.items()))
    for name, title in (("reward", "Reward"), ("entropy", "Entropy"), ("no_signal_share", "No-signal share")):
        values = list(log.series(name).values())
        if (span := max(1, len(values) // 5)) < len(values):
            early, late = figure(*_mean(values[:span])), figure(*_mean(values[-span:]))
            over = f"first and last {span} of {len(values)} values"
            lines.append(f"{title}: {early} at the start, {late} at the end ({over}).")
    lines += gradient_sentences(log)
    lines += [f"The probe said: {notice}" for notice in log.notices]
    if log.damaged_lines:
        lines.append(f"Lines left out because they are cut off or damaged: {log.damaged_lines}.")
    return lines


def gradient_sentences(log: ProbeLog) -> list[str]:
    """Where the noise comes from, and signal against noise, over the latest measurements."""
    return [*_split(log.measurements), _signal(pool(log.measurements))]


def _split(measurements: tuple[Measurement, ...]) -> list[str]:
    """The share of the variance that is between prompts, as a ratio of means over the latest measurements."""
    rows = [(m.grad_variance_between, m.grad_variance) for m in measurements]
    pairs = [(part, whole) for part, whole in rows if part is not None and whole is not None][-POOLED:]
    if not pairs and pool(measurements):
        return [
            "The variance is not split between and within prompts. That needs groups of four or more with "
            "their mean as the baseline and, in your own loop, `advantages`."
        ]
    if len(pairs) < 3 or (total := fmean(whole for _, whole in pairs)) <= 0:
        return []
    share = fmean(part for part, _ in pairs) / total
    error = stdev(part - share * whole for part, whole in pairs) / total / len(pairs) ** 0.5
    margin = stdtrit(len(pairs) - 1, 0.975) * error
    low, share, high = (min(max(each, 0), 1) for each in (share - margin, share, share + margin))
    advice = "It is too early to say whether rollouts can stand in for prompts."
    if high < 0.5:
        advice = "More rollouts a prompt would help nearly as much as more prompts."
    elif low > 0.5:
        advice = "Add prompts, not rollouts."
    return [
        f"{share:.0%} of the gradient's variance is between prompts (95% interval {low:.0%} to {high:.0%}), "
        "and the rest within one. Twice the prompts would take 50% off a step's noise, and twice the "
        f"rollouts about {(1 - share) / 2:.0%}. {advice}"
    ]


def _mean(values: list[float]) -> tuple[float, float | None]:
    return fmean(values), stdev(values) / len(values) ** 0.5 if len(values) > 2 else None


def _signal(pooled: Pooled | None) -> str:
    if pooled is None:
        return "Fewer than three gradient measurements: too few to compare signal with noise."
    figures = (
        f"Steps {pooled.first_step} to {pooled.last_step}: gradient variance "
        f"{figure(pooled.grad_variance, pooled.grad_variance_stderr)}, squared mean "
        f"{figure(pooled.grad_squared_mean, pooled.grad_squared_mean_stderr)}."
    )
    if not pooled.grad_variance and not pooled.grad_squared_mean:
        return f"{figures} Every group's gradient was zero, so these steps taught nothing."
    if pooled.groups_needed is None:
        return (
            f"{figures} No signal stands out from the noise at {pooled.groups:.0f} groups a step; "
            "a weak one can still add up over many steps, so judge by the reward."
        )
    needed = f"{pooled.groups_needed:,.0f}" if pooled.groups_needed >= 10 else f"{pooled.groups_needed:.2g}"
    return f"{figures} Signal equals noise at about {needed} groups a step; this run has {pooled.groups:.0f}."
