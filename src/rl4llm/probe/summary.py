"""What a probe's log says about the latest stretch of a run, in figures and in sentences."""

from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

from rl4llm.probe.log import Measurement, ProbeLog
from rl4llm.report.terminal import figure

POOLED = 10


@dataclass(frozen=True)
class Pooled:
    """Means over several measurements: one alone is too noisy to divide by.

    `groups_needed` is the ratio of the means, and None unless the squared mean is above zero with
    95% confidence (a one-sided t-test on its spread between measurements).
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
    needed = variance / signal if signal > stdtrit(count - 1, 0.95) * error else None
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
