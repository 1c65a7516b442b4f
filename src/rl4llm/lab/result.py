"""`run_lab`, and its result in sentences, tables and figures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4llm.errors import number, whole
from rl4llm.lab.bandit import ACTIONS, BASELINES, BATCH, CONTEXTS, LAST_STEPS, Curves, reinforce
from rl4llm.options import known_keywords
from rl4llm.plumbing.progress import working
from rl4llm.report.document import Block, Chart, Code, Document, Heading, Paragraph, Table
from rl4llm.report.result import FIGURES, Result, destination, names_a_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STEPS, OFFSETS = 400, (0.0, 8.0)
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


@dataclass(frozen=True, eq=False, repr=False)
class Lab(Result):
    """Every baseline at every reward offset, all from the same random draws.

    Its JSON has `steps`, `seed` and `rows`. A row has `reward_offset`, `baseline`, `final_reward`, the means
    over the steps of `variance` and `exact_variance`, and `reduction`. Its CSV has a row for every step.

    Attributes:
        steps: how many batches each run trained on.
        seed: that of the draws.
        offsets: what was added to the rewards.
        runs: the `Curves` of each offset and baseline.
    """

    stem = "reinforce_variance"

    steps: int
    seed: int
    offsets: tuple[float, ...]
    runs: tuple[Curves, ...]

    def run(self, baseline: str, offset: float = 0.0) -> Curves:
        """The run with this baseline and reward offset."""
        return {(run.baseline, run.offset): run for run in self.runs}[baseline, offset]

    def reduction(self, run: Curves) -> float | None:
        """The sampled variance with no baseline over this run's; None if this run's is 0."""
        own = float(run.variance.mean())
        return float(self.run("none", run.offset).variance.mean()) / own if own else None

    def document(self) -> Document:
        blocks: list[Block] = [Paragraph(_setup(self))]
        for offset in self.offsets:
            blocks += [
                Heading(f"Rewards of {_rewards(offset)}, with the running mean as the baseline"),
                Code("\n".join(_summary(self, offset))),
                _table(self, offset),
                Paragraph(_verdict(self, offset)),
                Chart(partial(_figure, self, offset), "Reward and gradient variance against the step"),
            ]
        return Document("The REINFORCE lab", blocks)

    def to_dict(self) -> dict[str, Any]:
        rows = [
            {
                "reward_offset": run.offset,
                "baseline": run.baseline,
                "final_reward": run.final_reward,
                "variance": float(run.variance.mean()),
                "exact_variance": float(run.exact_variance.mean()),
                "reduction": self.reduction(run),
            }
            for run in self.runs
        ]
        return {"steps": self.steps, "seed": self.seed, "rows": rows}

    def records(self) -> Iterator[dict[str, Any]]:
        return (
            {"reward_offset": run.offset, "baseline": run.baseline, "step": step}
            | {name: getattr(run, name)[step] for name in ("reward", "variance", "exact_variance")}
            for run in self.runs
            for step in range(self.steps)
        )

    def figure(self, offset: float | None = None) -> Figure:
        """A new matplotlib figure of the runs at one reward offset, by default the first."""
        return _figure(self, self.offsets[0] if offset is None else offset)

    def save(self, out: str | Path) -> list[Path]:
        path = destination(out)
        drawn = names_a_file(path) and path.suffix.lower() in FIGURES
        return self._write_figures(path) if drawn else super().save(path)

    def write_folder(self, folder: Path) -> list[Path]:
        return [
            *self._write_figures(folder / f"{self.stem}.png"),
            self.write_file(folder / f"{self.stem}.csv"),
        ]

    def _write_figures(self, first: Path) -> list[Path]:
        """The first offset's figure takes the name as it is, and each other's adds its offset."""
        from rl4llm.report.style import save

        suffixes = ["", *(f"_offset_{offset:g}" for offset in self.offsets[1:])]
        return [
            save(self.figure(offset), first.with_stem(first.stem + suffix))
            for offset, suffix in zip(self.offsets, suffixes, strict=True)
        ]


@known_keywords()
def run_lab(offsets: Sequence[float] = OFFSETS, *, steps: int = STEPS, seed: int = 0) -> Lab:
    """Train REINFORCE on a bandit with each of four baselines, and measure the gradient's variance.

    The bandit has 4 contexts and 5 actions, and one softmax per context that starts uniform. Each step is
    plain gradient ascent at a rate of 0.5 on the mean of 32 samples.

    Args:
        offsets: each is added to the rewards of 0 or 1 in a set of runs of its own.
        steps: how many batches to train on, at most 100,000.
        seed: that of the random draws, which all runs share.

    Returns:
        The curves of every run.
    """
    steps, seed = whole("--steps", steps, 1, 100_000), whole("--seed", seed, 0)
    chosen = tuple(dict.fromkeys(number("--reward-offset", offset, -1e6, 1e6) for offset in offsets))
    with working("training", len(chosen) * len(BASELINES) * steps) as advance:
        runs = tuple(reinforce(each, offset, steps, seed, advance) for offset in chosen for each in BASELINES)
    return Lab(steps, seed, chosen, runs)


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


def _table(lab: Lab, offset: float) -> Table:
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
    return Table(["baseline", "final reward", "sampled variance", "exact variance", "reduction"], rows)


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


def _figure(lab: Lab, offset: float) -> Figure:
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
