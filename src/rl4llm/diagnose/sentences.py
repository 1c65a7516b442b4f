"""A diagnosis in sentences and tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4llm.diagnose.columns import title_of
from rl4llm.diagnose.readers import readers
from rl4llm.diagnose.results import Advantages, Difference, Estimate, Finding, Groups, PassRates, RunDiagnosis
from rl4llm.diagnose.trend import FEWEST
from rl4llm.report.document import (
    Block,
    Bullets,
    Chart,
    Code,
    Details,
    Heading,
    Paragraph,
    Table,
    Tone,
    figure,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ONE_SEED = (
    "That compares these runs, not their methods: one seed each cannot tell a method from luck, since "
    "another seed of either can end somewhere else. Run several seeds of each."
)
_SHORT = 20
_MOST_CHARTS, _MOST_LEVELS = 12, 20
_BARS = "▁▂▃▄▅▆▇█"
_TONES: dict[str, Tone] = {"rising": "good", "falling": "bad", "unclear": "strong"}


def drawn(name: str, *arguments: Any) -> Figure:
    """A function of figure.py, which is imported only now: matplotlib is slow to import."""
    from rl4llm.diagnose import figure

    return getattr(figure, name)(*arguments)


def run_blocks(run: RunDiagnosis, sketches: bool) -> Iterator[Block]:
    """One run: its verdict, its findings, its levels, its groups, and what was and was not checked."""
    yield Heading(run.path)
    yield Paragraph(source(run), "quiet")
    yield Paragraph(verdict(run), _TONES[run.verdict])
    for at, finding in enumerate(run.findings):
        yield Paragraph(headline(finding), "warn")
        if sketches:
            yield Paragraph(sketch(finding), "quiet")
        elif at < _MOST_CHARTS:
            yield Chart(
                partial(drawn, "finding_figure", run, finding),
                f"{title_of(finding.figure)}, {steps(finding)} shaded",
            )
        if [each.advice for each in run.findings[at + 1 : at + 2]] != [finding.advice]:
            yield Bullets([f"Likely causes: {'; '.join(finding.causes)}.", f"Try: {finding.advice}"])
    yield _levels(run)
    yield from map(Paragraph, run.notes)
    yield Chart(partial(drawn, "run_figure", run), "The run's curves, with the steps of each finding shaded")
    if run.groups:
        yield from _groups(run.groups)
    yield from _coverage(run)
    if run.audit:
        yield Heading("Audit", 2)
        yield from map(Paragraph, run.audit.summary)


def headline(finding: Finding) -> str:
    return f"{finding.id}, {steps(finding)}: {finding.evidence}"


def sketch(finding: Finding) -> str:
    """The finding's curve in one line of text."""
    values, at = np.array(finding.plot["values"]), finding.plot["steps"]
    if not len(values):
        return f"{title_of(finding.figure)}: no finite value"
    heights = (values - values.min()) / (np.ptp(values) or 1) * (len(_BARS) - 1)
    bars = "".join(_BARS[round(height)] for height in heights)
    return (
        f"{bars}  {title_of(finding.figure)} from step {at[0]}, between {figure(values.min())} and "
        f"{figure(values.max())}"
    )


def _levels(run: RunDiagnosis) -> Table:
    def shown(name: str, value: float) -> str:
        if name in ("truncated", "no_signal_share", "tied_at_least", "minor_share"):
            return f"{value:.0%}"
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else figure(value)

    rows = [
        [
            title_of(each.figure),
            run.columns.get(each.figure, ""),
            *(shown(each.figure, v) for v in (each.start, each.end)),
        ]
        for each in run.levels[:_MOST_LEVELS]
    ]
    part = " fifth" * any(each.values >= FEWEST for each in run.levels)
    return Table(("figure", "column", f"first{part}", f"last{part}"), rows, (0, 1))


def source(run: RunDiagnosis) -> str:
    formats = (reader.description.partition(",")[0] for reader in readers() if reader.name in run.formats)
    return f"Steps {run.from_step} to {run.to_step}, from {', '.join(formats)}."


def verdict(run: RunDiagnosis) -> str:
    trend = run.reward or run.evaluation
    if trend is None:
        return "Reward: unclear. These files hold no finite reward."
    subject = "Reward" if run.reward else "No training reward is logged. Evaluation"
    levels = f"{figure(trend.start)} to {figure(trend.end)}"
    if trend.values == 1:
        return f"{subject}: unclear. It is {figure(trend.end)} at the only logged step."
    if trend.change is None or (run.verdict != "unclear" and trend.change.low <= 0 <= trend.change.high):
        if run.verdict != "unclear":
            return (
                f"{subject}: {run.verdict}. It goes from {levels}, more than chance would on 100 questions."
            )
        return f"{subject}: unclear. It goes from {levels}, but {trend.values} logged is too short to judge."
    change = trend.change
    seen = f"It goes from {levels} between the first and the last fifth, a change of {_signed(change)}."
    if run.verdict != "unclear":
        return f"{subject}: {run.verdict}. {seen}"
    if not trend.could_miss:
        return f"{subject}: unclear. It stays at {figure(trend.end)}, with no noise to hide a change."
    short = (
        f" The run is too short to judge, with {trend.values} logged steps." if trend.values < _SHORT else ""
    )
    missed = (
        f"A rise of up to {_two(change.high)} or a fall of up to {_two(-change.low)} could have been missed."
    )
    return f"{subject}: unclear.{short} {seen} {missed}"


def steps(finding: Finding) -> str:
    if finding.from_step == finding.to_step:
        return f"step {finding.from_step}"
    return f"steps {finding.from_step} to {finding.to_step}"


def _coverage(run: RunDiagnosis) -> Iterator[Block]:
    """What was looked for and not found, and what could not be looked for."""
    reasons = defaultdict(list)
    for each in run.not_checked:
        reasons[each.reason].append(each.id)
    yield Heading("Checks", 2)
    if run.checked:
        yield Paragraph(f"Checked and not found: {', '.join(run.checked)}.")
    if reasons:
        yield Paragraph("Not checked, since these files could not have shown it:")
        yield Bullets([f"{', '.join(names)}: {reason}" for reason, names in reasons.items()])


def _groups(found: Groups) -> Iterator[Block]:
    yield Heading("Groups", 2)
    taught = found.teaching
    masked = f" With masked responses, {taught.no_signal:.1%} give no gradient." * (
        taught.no_signal != taught.tied
    )
    yield Paragraph(
        f"Of {found.count:,} logged groups of {found.group_size}, {taught.tied:.1%} are tied.{masked}"
    )
    if found.advantages and found.advantages.status != "undecided":
        yield Paragraph(_advantages(found.advantages))
    if prompts := found.prompts:
        listed = " `--out FOLDER` lists them in wasted-prompts.jsonl." * bool(prompts.always or prompts.never)
        yield Paragraph(
            f"Of {prompts.prompts:,} prompts, {len(prompts.always):,} were always solved and "
            f"{len(prompts.never):,} never.{listed}"
        )
    if len(taught.rewards) > 1:
        rows = [
            [
                each.name + " (main)" * (each.name == taught.main),
                f"{each.weight:.3g}",
                figure(each.mean),
                "-" if each.share is None else f"{each.share:.0%}",
                f"{each.varies:.0%}",
                f"{each.alone:.0%}",
            ]
            for each in taught.rewards
        ]
        yield Table(
            (
                "reward",
                "weight",
                "mean",
                "share of advantages",
                "groups where it differs",
                "where only it does",
            ),
            rows,
        )
    if rates := found.pass_rates:
        yield Paragraph(
            f"A pass is {rates.passing}. In steps {rates.from_step} to {rates.to_step} the pass rate is "
            f"{percent(rates.mean)}, with a standard deviation over prompts of {percent(rates.std)}; "
            f"{percent(rates.hard)} of prompts are hard (under 1/3) and {percent(rates.easy)} easy (over "
            "2/3)."
        )
        others = " Only passing counts here, so other rewards can break some of these ties." * (
            not rates.binary
        )
        yield Paragraph(
            "With other group sizes, the tied groups and each estimator's share of the update would be as "
            f"below. Brackets are 95% intervals.{others}"
        )
        yield forecast_table(rates)
        yield Chart(
            partial(drawn, "groups_figure", rates), "Groups by their passes, and tied groups by group size"
        )
    if examples := found.examples:
        shown = [
            block
            for each in examples
            for block in (Paragraph(f"Reward {each.reward:.4g}"), Code(each.response))
        ]
        yield Details(
            f"Responses to one prompt of step {examples[0].step}", [Code(examples[0].prompt), *shown]
        )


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
