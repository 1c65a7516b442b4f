"""A plan as answers in sentences, then tables and a figure."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rl4llm.planning.intervals import MIN_PROMPTS, Interval
from rl4llm.report.document import Block, Chart, Code, Details, Document, Heading, Paragraph, Table, figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rl4llm.planning.result import Plan, Row

# The most rivals that a sentence names.
_NAMED = 4


def document(plan: Plan) -> Document:
    origin = plan.pool
    draw = "" if origin.draw == "independent" else f", drawn as {origin.draw} groups of {origin.group_size}"
    about = (
        f"{plan.prompts:,} prompts × {plan.rollouts} rollouts of up to {origin.max_tokens:,} tokens at "
        f"temperature {origin.temperature:g}{draw}. Gradients are in {origin.parameters:,} parameters, in "
        f"{origin.precision}, multiplied as {'Adam' if origin.geometry == 'adam' else 'plain SGD'} would. "
        "Every figure is an estimate at this checkpoint, and brackets hold its 95% interval."
    )
    sections = {
        "Is there a signal?": _signal(plan),
        "What will the first steps teach?": _teaching(plan),
        "Which estimator is quietest?": _quietest(plan),
        "More prompts, or more rollouts of each?": _splits(plan),
        "Which prompts are wasted?": _wasted(plan),
        "Tables": _tables(plan),
    }
    blocks: list[Block] = [Paragraph(about, "quiet"), *(Paragraph(note, "warn") for note in plan.notes)]
    for heading, own in sections.items():
        blocks += [Heading(heading), *own]
    return Document(f"Plan for {origin.model}", blocks)


def _subject(row: Row) -> str:
    return f"{row.estimator} with groups of {row.group_size}"


def _listed(words: Sequence[str]) -> str:
    return " and ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)


def _shown(found: Interval | None, signed: bool = False) -> str:
    if found is None:
        return "-"
    # Enough digits to tell the ends apart, and at least two.
    spread = (found.high - found.low) / max(abs(found.low), abs(found.high), 1e-300)
    digits = 2 if spread > 0.15 else 3
    value, low, high = (_number(each, digits) for each in (found.value, found.low, found.high))
    return f"{'+' * (signed and found.value > 0)}{value}" + ("" if low == high else f" [{low}, {high}]")


def _number(value: float, digits: int = 2) -> str:
    return (
        f"{float(f'{value:.{digits}g}'):,.0f}"
        if 10 ** (digits - 1) <= abs(value) < 1e7
        else figure(value, digits=digits)
    )


def _count(found: Interval) -> str:
    value, low, high = (
        _number(math.ceil(each)).removesuffix(".0") for each in (found.value, found.low, found.high)
    )
    return value if low == high else f"{value} [{low}, {high}]"


def _percent(found: Interval | None) -> str:
    if found is None:
        return "-"
    value, low, high = (f"{round(100 * each)}%" for each in (found.value, found.low, found.high))
    return value if low == high else f"{value} [{low}, {high}]"


def _signal(plan: Plan) -> Iterator[Block]:
    signal, row = plan.signal, plan.rows[0]
    tied = f"In {plan.tied:.0%} of groups the rewards give no advantage."
    if signal.found and row.prompts_per_step:
        count = _count(row.prompts_per_step)
        yield Paragraph(
            f"Yes. Under {_subject(row)}, a step needs about {count} prompt{'s' * (count != '1')} to point "
            f"the right way, that is, for its signal to be as large as its noise. {tied}",
            "good",
        )
    elif signal.found:
        against = row.useful_snr is not None and row.useful_snr.sign < 0
        verdict = "moves against it" if against else "cannot be shown to follow it"
        yield Paragraph(
            f"The reward has a gradient, but {_subject(row)} {verdict}. {tied}", "bad" if against else "warn"
        )
    elif plan.prompts < MIN_PROMPTS:
        yield Paragraph(
            f"This pool is too small to tell: {row.reason}. Try 32 prompts or more. If these are all of your "
            "data, list each several times.",
            "warn",
        )
    elif not signal.varying_prompts:
        rollouts = plan.prompts * plan.rollouts
        yield Paragraph(
            "None in this pool: on every prompt all responses got the same reward, so there is no advantage "
            f"to learn from. An outcome that {rollouts:,} rollouts never showed may still come in up to 1 of "
            f"{max(rollouts // 3, 1):,}. Check the reward on a few completions, then try easier or harder "
            "prompts, a longer limit, or a pool four times as large.",
            "bad",
        )
    else:
        text = (
            "This pool cannot tell: the gradient of the reward is within its error of zero. The reward "
            f"differs between responses on {signal.varying_prompts:,} of {plan.prompts:,} prompts. "
        )
        if signal.prompts_needed:
            text += f"If the estimate holds, about {signal.prompts_needed:,} prompts would show it."
        else:
            text += f"There may be none. Try {4 * plan.prompts:,} prompts, which at least halves the error."
        if signal.least_prompts_per_step and signal.least_prompts_per_step >= 2:
            text += (
                f" Under {_subject(row)}, a step would need at least {int(signal.least_prompts_per_step):,} "
                "prompts for its signal to be as large as its noise."
            )
        yield Paragraph(text, "warn")


def _moves(name: str, sign: int) -> str:
    up, down = {
        "length": ("responses grow longer", "responses get shorter"),
        "truncated": ("more responses are cut off", "fewer responses are cut off"),
    }.get(name, (f"{name} rises", f"{name} falls"))
    return up if sign > 0 else down


def _signs(drift: Mapping[str, Interval | None]) -> dict[str, int]:
    return {name: each.sign if each else 0 for name, each in drift.items()}


def _noun(name: str) -> str:
    return {"length": "the length", "truncated": "the share cut off"}.get(name, name)


def _teaching(plan: Plan) -> Iterator[Block]:
    row, signs = plan.rows[0], _signs(plan.rows[0].drift)
    falling = [each.name for each in plan.rewards if signs[each.name] * each.weight < 0]
    now = (
        f"Responses now have {plan.mean_length:,.1f} tokens on average, and {plan.truncated:.0%} are cut off."
    )
    if clear := [_moves(name, sign) for name, sign in signs.items() if sign]:
        yield Paragraph(f"Under {_subject(row)}, {_listed(clear)}. {now}", "strong")
    else:
        yield Paragraph(f"No change under {_subject(row)} is beyond its error. {now}")
    if falling:
        yield Paragraph(
            f"The run pays for {_listed(falling)}, yet its first steps move the other way.", "bad"
        )
    for name, found in row.drift.items():
        if found is None:
            yield Paragraph(
                f"Nothing can be said of {_noun(name)}: {row.reasons.get(f'drift.{name}')}.", "quiet"
            )
        elif not found.sign:
            factor = (0.75 * (found.high - found.low) / found.value) ** 2 if found.value else math.inf
            needed = _number(min(max(factor, 2), 100) * plan.prompts, 1)
            more = f"about {needed} prompts would settle it if the estimate holds"
            yield Paragraph(
                f"The pool is too small to tell which way {_noun(name)} goes; "
                f"{more if factor <= 100 else 'it may not move at all'}.",
                "quiet",
            )
    shares = [
        (each.gradient_share, each.name) for each in plan.rewards if each.gradient_share and each.weight
    ]
    if len(shares) > 1:
        share, name = max(shares, key=lambda pair: pair[0].value)
        minor = plan.main_reward not in (None, name) and share.low > 0.5
        text = f"{name} supplies {_percent(share)} of the gradient"
        yield Paragraph(
            f"{text}, so it does more of the teaching than {plan.main_reward}." if minor else f"{text}.",
            "warn" if minor else "",
        )
    yield from _what_ifs(plan, signs)


def _what_ifs(plan: Plan, signs: Mapping[str, int]) -> Iterator[Block]:
    same = []
    for each in plan.what_ifs:
        own = _signs(each.drift)
        changed = [_moves(name, sign) for name, sign in own.items() if sign and sign != signs[name]]
        lost = [_noun(name) for name, sign in own.items() if signs[name] and not sign]
        changed += [f"the direction of {_listed(lost)} is no longer clear"] if lost else []
        if changed:
            yield Paragraph(f"What if: {each.change}? Then {'; '.join(changed)}.")
        else:
            same.append(each.change)
    if same and any(signs.values()):
        yield Paragraph(f"No direction changes in these cases: {'; '.join(same)}.")
    if any("(rewards assumed)" in each.change for each in plan.what_ifs):
        basis = "the mean of those that are cut off now" if plan.truncated else "the least that any earns now"
        yield Paragraph(
            f"At the shorter limit, a response that is newly cut off is assumed to earn {basis}. Draw the "
            "pool with --shorter N to score them instead.",
            "quiet",
        )


def _quietest(plan: Plan) -> Iterator[Block]:
    for size in dict.fromkeys(row.group_size for row in plan.rows):
        rows = [row for row in plan.rows if row.group_size == size]
        best = next((row for row in rows if row.quietest), None)
        if len(rows) == 1:
            yield Paragraph(f"Only {_subject(rows[0])} was asked for. Name other estimators to compare them.")
        elif best is None:
            yield Paragraph(
                f"With groups of {size} this pool cannot tell, since no estimator shows a useful signal."
            )
        else:
            yield Paragraph(_ranking(best, [row for row in rows if row is not best]))
    if plan.refused:
        yield Paragraph(f"Left out, as they need more than a pool holds: {', '.join(plan.refused)}.", "quiet")


def _ranking(best: Row, others: Sequence[Row]) -> str:
    ratios = [(row.estimator, row.against_quietest) for row in others if row.against_quietest]
    ratios.sort(key=lambda pair: -pair[1].value)
    level = [name for name, ratio in ratios if ratio.high >= 1]
    behind = [f"{name} has {_percent(ratio)} of it" for name, ratio in ratios if ratio.high < 1]
    text = f"With groups of {best.group_size}, {best.estimator} has the highest useful SNR, "
    text += f"{_shown(best.useful_snr)}."
    if level:
        text += f" Its lead over {_listed(_few(level))} is within the error."
    if behind:
        text += f" {'The' if level else 'All the'} others are noisier, beyond the error: "
        text += f"{_listed(_few(behind))}."
    if best.cosine and best.cosine.high < 0.95:
        text += f" It does not follow the reward's own gradient: its cosine is {_shown(best.cosine)}."
    return text


def _few(words: Sequence[str]) -> Sequence[str]:
    return words if len(words) <= _NAMED + 1 else [*words[:_NAMED], f"{len(words) - _NAMED} more"]


def _splits(plan: Plan) -> Iterator[Block]:
    row = plan.rows[0]
    costs = [
        (each.group_size, each.cost)
        for each in plan.splits
        if each.cost and each.group_size != row.group_size
    ]
    if len(plan.splits) == 1:
        yield Paragraph("This pool and estimator allow no other group size, so there is nothing to compare.")
    elif not costs or not row.prompts_per_step:
        yield Paragraph("That cannot be judged until the pool shows a useful signal.")
    else:
        words = [f"{_shown(cost)} times as many in groups of {size}" for size, cost in costs]
        yield Paragraph(
            f"For a step as accurate as one in groups of {row.group_size}, {row.estimator} needs, in "
            f"rollouts, {_listed(words)}. That holds at this checkpoint only: the best split changes as a "
            "run goes on, and a prompt has a cost of its own."
        )


def _wasted(plan: Plan) -> Iterator[Block]:
    if plan.wasted is None:
        yield Paragraph("The reward has no level that counts as solved, so no prompt is listed.")
        return
    always, never, by = (
        len(plan.wasted.always),
        len(plan.wasted.never),
        plan.main_reward or "the total reward",
    )
    text = f"By {by}, {always:,} of {plan.wasted.prompts:,} prompts were always solved, and {never:,} never."
    if always or never:
        text += (
            " --out with a folder, or --wasted FILE, lists them. With "
            f"{plan.rollouts} rollouts, a prompt that was never solved may still have a pass rate of up to "
            f"{1 - 0.05 ** (1 / plan.rollouts):.0%}."
        )
    yield Paragraph(text)


def _tables(plan: Plan) -> Iterator[Block]:
    names, first = list(plan.rows[0].drift), plan.rows[0]
    several = len({row.group_size for row in plan.rows}) > 1
    labels = [f"{row.estimator}, G = {row.group_size}" if several else row.estimator for row in plan.rows]
    rows = list(zip(labels, plan.rows, strict=True))
    yield Paragraph(
        "One group's update against the true gradient: its length along it (scale), its direction (cosine), "
        "its noise (variance), and the squared signal along it over that noise (useful SNR).",
        "quiet",
    )
    yield Table(
        ["estimator", "scale", "cosine", "variance", "useful SNR"],
        [[label, *map(_shown, (row.scale, row.cosine, row.variance, row.useful_snr))] for label, row in rows],
    )
    for reason in dict.fromkeys(
        why for row in plan.rows for key, why in row.reasons.items() if "." not in key
    ):
        yield Paragraph(f"A dash: {reason}.", "quiet")
    yield Paragraph(
        "Drift: how fast the mean update changes each quantity. Sizes compare along a row, or between two "
        "rows "
        f'of one estimator. The rows that start with "if" are for {first.estimator}.',
        "quiet",
    )
    drifts = [
        *((label, row.drift) for label, row in rows),
        *((f"if {each.change}", each.drift) for each in plan.what_ifs),
    ]
    yield Table(
        ["drift of", *names],
        [[label, *(_shown(drift[name], True) for name in names)] for label, drift in drifts],
    )
    yield Table(
        ["reward", "weight", "mean", "share of the advantages", "share of the gradient"],
        [
            [
                each.name,
                f"{each.weight:g}",
                figure(each.mean),
                "-" if each.advantage_share is None else f"{each.advantage_share:.0%}",
                _percent(each.gradient_share),
            ]
            for each in plan.rewards
        ],
    )
    yield Chart(lambda: _drawn(plan, labels), "Each estimator's useful SNR and drifts, with 95% intervals")
    splits = [
        [str(each.group_size), *map(_shown, (each.useful_snr, each.rollouts_per_step, each.cost))]
        for each in plan.splits
    ]
    yield Details(
        f"Group sizes and what-ifs for {first.estimator}",
        [
            Table(["group size", "useful SNR", "rollouts a step needs", "relative cost"], splits, ()),
            Table(["if", "useful SNR"], [[each.change, _shown(each.useful_snr)] for each in plan.what_ifs]),
        ],
    )
    shown: list[Block] = []
    for each in plan.examples:
        shown += [
            Paragraph(f"Reward {each.reward:g}, for: {_prompt_text(each.prompt)}"),
            Code(each.completion or " "),
        ]
    yield Details("The best and worst responses to a few prompts", shown)


def _prompt_text(prompt: Any) -> str:
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], Mapping):
        prompt = prompt[-1].get("content")
    text = prompt if isinstance(prompt, str) else json.dumps(prompt, default=str)
    return text if len(text) <= 300 else f"... {text[-300:]}"


def _drawn(plan: Plan, labels: Sequence[str]) -> Figure:
    from rl4llm.planning.figure import plan_figure  # Matplotlib is slow to import.

    return plan_figure(plan, labels)
