"""The lab's summary, JSON and figures."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4llm.lab import ACTIONS, BASELINES, BATCH, CONTEXTS, LAST_STEPS, Curves, Lab
from rl4llm.plumbing.disk import names_a_figure
from rl4llm.report import terminal
from rl4llm.report.data import to_json, write_csv
from rl4llm.report.summary import Summary, data_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LABELS = dict(zip(BASELINES, ("no baseline", "running mean", "exact value", "optimal"), strict=True))
_SMOOTHING = 15
_WHY_MORE = (
    "The best baseline is the mean reward weighted by ‖∇ log π‖², and once the policy is mostly right nearly "
    "all of that weight is on the rare wrong answers, so it lies near the failing reward, not near the mean. "
    "When failing pays about 0, no baseline is already close to the best one, and subtracting the mean adds "
    "variance."
)
_WHY_LESS = (
    "A reward that every action gets says nothing about which is right, but it still multiplies the noisy "
    "score. A baseline takes it off; the exact and optimal ones do so from the first step."
)


def _rewards(offset: float) -> str:
    return f"{offset:.10g} or {offset + 1:.10g}"


def _times(factor: float | None) -> str:
    return "-" if factor is None else f"{factor:.2f}x"


def _summary(lab: Lab, offset: float) -> list[str]:
    plain, centred = lab.run("none", offset), lab.run("running-mean", offset)
    return [
        f"final reward  (no baseline): {plain.final_reward:.3f}",
        f"final reward  (baseline)   : {centred.final_reward:.3f}",
        f"mean grad-var (no baseline): {plain.variance.mean():.4f}",
        f"mean grad-var (baseline)   : {centred.variance.mean():.4f}",
        f"variance reduction factor  : {_times(lab.reduction(centred))}",
    ]


def _table(lab: Lab, offset: float) -> terminal.Table:
    rows = [
        [
            _LABELS[run.baseline],
            f"{run.final_reward:.3f}",
            f"{run.variance.mean():.4f}",
            f"{run.exact_variance.mean():.4f}",
            _times(lab.reduction(run)),
        ]
        for run in lab.runs
        if run.offset == offset
    ]
    return terminal.Table(
        ["baseline", "final reward", "sampled variance", "exact variance", "reduction"], rows
    )


def _verdict(lab: Lab, offset: float) -> str:
    """What was measured, and the reason that fits it."""
    plain, centred = lab.run("none", offset), lab.run("running-mean", offset)
    factor = lab.reduction(centred)
    if not factor or np.isclose(factor, 1):
        return "The running mean makes no measurable difference here."
    if factor > 1:
        text = f"The running mean gives {factor:.1f} times less variance than no baseline."
        return f"{text} {_WHY_LESS}" if abs(offset) >= 1 else text
    worse = centred.exact_variance > plain.exact_variance
    early = f", though it helps for the first {worse.argmax()} steps" if worse.argmax() > 1 else ""
    text = f"The running mean gives {1 / factor:.1f} times more variance than no baseline{early}."
    return f"{text} {_WHY_MORE}" if abs(offset) < 1 else text


def _setup(lab: Lab) -> str:
    return (
        f"REINFORCE on {CONTEXTS} contexts and {ACTIONS} actions: {lab.steps} steps of {BATCH} samples, "
        f"seed {lab.seed}. Variance is one sample's, averaged over the steps; the final reward is the mean "
        f"of the last {min(LAST_STEPS, lab.steps)} batches."
    )


def lab_summary(lab: Lab) -> Summary:
    tables = {_rewards(offset): _table(lab, offset) for offset in lab.offsets}
    header = ["rewards", *_table(lab, lab.offsets[0]).header]
    rows = [[rewards, *row] for rewards, table in tables.items() for row in table.rows]
    verdicts = [f"Rewards of {_rewards(offset)}. {_verdict(lab, offset)}" for offset in lab.offsets]
    return Summary("The REINFORCE lab", [terminal.Table(header, rows, (0, 1))], verdicts, about=_setup(lab))


def show_lab(lab: Lab) -> None:
    terminal.say(_setup(lab))
    for offset in lab.offsets:
        terminal.say()
        terminal.say(f"Rewards of {_rewards(offset)}, with the running mean as the baseline", "bold")
        print("\n".join(_summary(lab, offset)), end="\n\n")
        terminal.show(_table(lab, offset))
        terminal.say()
        terminal.say(_verdict(lab, offset))
    terminal.say()


def lab_json(lab: Lab) -> str:
    rows = [
        {
            "reward_offset": run.offset,
            "baseline": run.baseline,
            "final_reward": run.final_reward,
            "variance": run.variance.mean(),
            "exact_variance": run.exact_variance.mean(),
            "reduction": lab.reduction(run),
        }
        for run in lab.runs
    ]
    return to_json(steps=lab.steps, seed=lab.seed, rows=rows)


def lab_figure(lab: Lab, offset: float = 0.0) -> "Figure":
    """Reward and gradient variance against the step, with the exact variance over the sampled one."""
    from rl4llm.report.style import canvas, colour

    with canvas(1, 2, size=(11, 4.4)) as (figure, (left, right)):
        for baseline in BASELINES:
            shade = colour("reinforce" if baseline == "none" else baseline)
            _draw(left, right, lab.run(baseline, offset), shade)
        left.set(
            title=f"Reward (bold: mean of {_SMOOTHING} steps)", xlabel="step", ylabel="mean batch reward"
        )
        right.set(
            title="Gradient variance (lines: exact, dots: sampled)",
            xlabel="step",
            ylabel="trace of one sample's covariance",
            yscale="log",
        )
        # A batch in which every answer is right has next to no variance, which would stretch the axis.
        exact = np.concatenate([lab.run(baseline, offset).exact_variance for baseline in BASELINES])
        right.set_ylim(exact[exact > 0].min() / 3, exact.max() * 2.5)
        figure.legend(handles=right.get_legend_handles_labels()[0], loc="outside lower center", ncols=4)
        figure.suptitle(f"REINFORCE on a bandit with rewards of {_rewards(offset)}")
    return figure


def _draw(left: Any, right: Any, run: Curves, shade: str) -> None:
    steps, window = np.arange(len(run.reward)), np.ones(min(_SMOOTHING, len(run.reward)))
    faint = {"color": shade, "alpha": 0.22, "linewidth": 0.6}
    bold = {
        "color": shade,
        "linewidth": 1.8,
        "zorder": 3,
        "ls": "--" if run.baseline == "value-baseline" else "-",
    }
    left.plot(steps, run.reward, **faint)
    # The runs share their draws, so their rewards nearly coincide: each is thinner than the one beneath.
    smooth = (np.convolve(values, window / len(window), "valid") for values in (steps, run.reward))
    left.plot(*smooth, **bold | {"linewidth": 4.0 - 1.0 * BASELINES.index(run.baseline), "ls": "-"})
    right.plot(steps, run.variance, ".", color=shade, alpha=0.35, markersize=4, markeredgewidth=0)
    right.plot(steps, run.exact_variance, **bold, label=_LABELS[run.baseline])


def write_lab(lab: Lab, out: Path, *, with_data: bool) -> list[Path]:
    """reinforce_variance.png for the first offset, one more figure for each other, and the curves as CSV.

    If `out` names a figure, the figures take its name and format, and there is no CSV.
    """
    from rl4llm.report.style import save

    first = out if names_a_figure(out) else out / "reinforce_variance.png"
    suffixes = ["", *(f"_offset_{offset:g}" for offset in lab.offsets[1:])]
    written = [
        save(lab_figure(lab, offset), first.with_stem(first.stem + suffix))
        for offset, suffix in zip(lab.offsets, suffixes, strict=True)
    ]
    if with_data and first != out:
        written.append(write_csv(first.with_suffix(".csv"), _rows(lab)))
    return written


def lab_frame(lab: Lab) -> Any:
    return data_frame(_rows(lab))


def _rows(lab: Lab) -> Iterator[dict[str, Any]]:
    return (
        {"reward_offset": run.offset, "baseline": run.baseline, "step": step}
        | {name: getattr(run, name)[step] for name in ("reward", "variance", "exact_variance")}
        for run in lab.runs
        for step in range(lab.steps)
    )
