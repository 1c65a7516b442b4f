"""A diagnosis in sentences and tables."""

from collections import defaultdict
from collections.abc import Sequence

from rl4llm.diagnose.report.results import Advantages, Difference, Estimate, Finding, PassRates, RunDiagnosis
from rl4llm.report.terminal import Table, figure

TITLES = {
    "reward": "reward",
    "no_signal_share": "share of tied groups",
    "length": "response length (tokens)",
    "characters": "response length (characters)",
    "truncated": "share truncated",
    "entropy": "entropy",
    "kl": "KL to the reference",
    "grad_norm": "gradient norm",
    "grad_variance": "gradient variance",
    "loss": "loss",
}
ONE_SEED = (
    "That compares these runs, not their methods: one seed each cannot tell a method from luck, since "
    "another seed of either can end somewhere else. Run several seeds of each."
)
_SHORT = 20


def source(run: RunDiagnosis) -> str:
    return f"Steps {run.from_step} to {run.to_step}, read as {', '.join(run.formats)}."


def verdict(run: RunDiagnosis) -> str:
    trend = run.reward
    if trend is None:
        return "Reward: unclear. These files hold no finite training reward."
    levels = f"{figure(trend.start)} to {figure(trend.end)}"
    if trend.change is None:
        return f"Reward: unclear. It goes from {levels}, but {trend.values} logged is too short to judge."
    change = trend.change
    seen = f"It goes from {levels} between the first and the last fifth, a change of {_signed(change)}."
    if run.verdict != "unclear":
        return f"Reward: {run.verdict}. {seen}"
    if not trend.could_miss:
        return f"Reward: unclear. It stays at {figure(trend.end)}, with no noise to hide a change."
    short = (
        f" The run is too short to judge, with {trend.values} logged steps." if trend.values < _SHORT else ""
    )
    missed = (
        f"A rise of up to {_two(change.high)} or a fall of up to {_two(-change.low)} could have been missed."
    )
    return f"Reward: unclear.{short} {seen} {missed}"


def steps(finding: Finding) -> str:
    if finding.from_step == finding.to_step:
        return f"step {finding.from_step}"
    return f"steps {finding.from_step} to {finding.to_step}"


def coverage(run: RunDiagnosis) -> list[str]:
    """What was looked for and not found, and what could not be looked for."""
    reasons = defaultdict(list)
    for each in run.not_checked:
        reasons[each.reason].append(each.id)
    lines = [f"Checked and not found: {', '.join(run.checked)}."] if run.checked else []
    if reasons:
        listed = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in reasons.items())
        lines.append(f"Not checked. {listed}.")
    return lines


def groups(run: RunDiagnosis) -> list[str]:
    if run.groups is None:
        return []
    found = run.groups
    lines = [f"Of {found.count:,} logged groups of {found.group_size}, {found.no_signal_share:.1%} are tied."]
    if found.advantages and found.advantages.status != "undecided":
        lines.append(_advantages(found.advantages))
    if rates := found.pass_rates:
        lines.append(
            f"A pass is {rates.passing}. In steps {rates.from_step} to {rates.to_step} the pass rate is "
            f"{percent(rates.mean)}, with a standard deviation over prompts of {percent(rates.std)}; "
            f"{percent(rates.hard)} of prompts are hard (under 1/3) and {percent(rates.easy)} easy (over "
            "2/3)."
        )
        lines.append(
            "With other group sizes, the tied groups and each estimator's share of the update would be as "
            "below. Brackets are 95% intervals."
        )
        if not rates.binary:
            lines[-1] += " Only passing counts here, so other rewards can break some of these ties."
    return lines


def forecast_table(rates: PassRates) -> Table:
    rows = []
    for forecast in rates.forecasts:
        start = [str(forecast.group_size), percent(forecast.no_signal_share)]
        for weight in forecast.weights:
            rows.append([*start, weight.estimator, percent(weight.hard), percent(weight.easy)])
            start = ["", ""]
        if not forecast.weights:
            rows.append([*start, "", "", ""])
    return Table(("group", "tied", "estimator", "on hard prompts", "on easy prompts"), rows, (2,))


def _advantages(found: Advantages) -> str:
    if found.status == "matches":
        name = f", as in {found.estimator}" if found.estimator else ""
        fitting = f"{found.groups - found.groups_differing:,} of {found.groups:,}"
        return f"The logged advantages are {found.formula}{name}: {fitting} untied groups fit."
    return (
        f"No known formula gives the logged advantages from these rewards: the nearest misses "
        f"{found.groups_differing:,} of {found.groups:,} untied groups. A reward may be unlogged or shaped, "
        "the formula may be your own, or rewards and responses may be out of step."
    )


def comparisons(differences: Sequence[Difference]) -> list[str]:
    lines = []
    for each in differences:
        pair = f"{each.second} against {each.first}"
        if each.difference is None:
            lines.append(f"{pair}: too few steps with a reward in common to compare.")
        else:
            found = "the runs differ" if each.differ else "no clear difference"
            lines.append(
                f"{pair}: {found}. Over the last fifth of their common steps, up to step {each.to_step}, "
                f"the reward differs by {_signed(each.difference)}."
            )
    return [*lines, ONE_SEED] if lines else []


def percent(share: Estimate) -> str:
    return f"{share.value:.0%} [{100 * share.low:.0f}, {100 * share.high:.0f}]"


def _signed(change: Estimate) -> str:
    return f"{change.value:+.3g} (95% interval {change.low:+.3g} to {change.high:+.3g})"


def _two(value: float) -> str:
    return figure(value, digits=2)
