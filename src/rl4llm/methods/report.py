"""Tables, sentences, JSON, the figure and the page of a training run."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4llm.core.network import NetworkPolicy
from rl4llm.methods.recorder import variance_draws
from rl4llm.methods.results import FIGURES, Run, Training
from rl4llm.plumbing.disk import write_text
from rl4llm.report.data import to_json, write_csv
from rl4llm.report.summary import Summary
from rl4llm.report.terminal import Table, figure
from rl4llm.sweep.ranking import EQUAL_COST

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Each curve's column heading and axis label.
LABELS = {
    "reward": ("reward", "expected reward"),
    "gold_reward": ("gold reward", "expected gold reward"),
    "kl_to_optimal": ("KL to π*", "KL(π ‖ π*), nats"),
    "kl_to_ref": ("KL to ref", "KL(π ‖ reference), nats"),
    "entropy": ("entropy", "entropy of a response, nats"),
    "length": ("length", "mean length, tokens"),
    "variance": ("variance", "gradient variance"),
}
_WITH_ERRORS = ("reward", "gold_reward", "kl_to_optimal")
_LOGARITHMIC = ("kl_to_optimal", "variance")
# A logarithmic axis shows this many decades, so that a run which reaches rounding error hides no other.
_DECADES = 6


def _present(training: Training) -> list[str]:
    """The curves that some run has, less the length where every response has the same."""
    names = [name for name in LABELS if any(name in run.curves for run in training.runs)]
    fixed = all(np.ptp(run.curves["length"]) < 1e-9 for run in training.runs)
    return [name for name in names if not (fixed and name == "length")]


def _held_out(training: Training) -> list[int]:
    return np.flatnonzero(training.runs[0].prompt_weights == 0).tolist()


def _cell(run: Run, name: str, prompt: int | None) -> str:
    if name not in run.curves:
        return "-"
    if name == "rollouts":
        return f"{run.final(name, prompt):,.0f}"
    error = run.stderr(name, prompt) if name in _WITH_ERRORS else None
    if name == "variance" and "variance_stderr" in run.curves:
        error = run.stderr(name, prompt) or run.final("variance_stderr", prompt)
    if not np.isfinite(value := run.final(name, prompt)):
        return "overflow"
    if error and np.isnan(error):
        return f"{figure(value)}±?"
    # An offset must not push what training changed out of the digits shown.
    offset = int(np.log10(abs(value))) if name == "reward" and abs(value) >= 100 else 0
    known = int(np.floor(np.log10(abs(value))) - np.floor(np.log10(error))) + 1 if error and value else 0
    return figure(value, error or None, min(max(3, min(known, 4)) + offset, 12))


def training_table(training: Training, *, per_prompt: bool = False) -> Table:
    """Where each method ended. Held-out prompts always get rows of their own."""
    names, held_out, first = _present(training), _held_out(training), training.runs[0]
    prompts = [None, *(range(len(first.prompt_weights)) if per_prompt else held_out)]
    columns = ["method", "KL term", *(["prompt"] if len(prompts) > 1 else [])]
    if training.budget or not training.complete:
        columns.append("step")
    costs = ["rollouts"] if training.budget or _unequal_cost(training) else []
    rows = []
    for run in training.runs:
        for prompt in prompts:
            shown = "all" if prompt is None else f"{prompt}{' (held out)' * (prompt in held_out)}"
            facts = {
                "method": run.method,
                "KL term": run.kl or "-",
                "prompt": shown,
                "step": str(run.steps[-1]),
            }
            rows.append(
                [
                    *(facts[column] for column in columns),
                    *(_cell(run, name, prompt) for name in names + costs),
                ]
            )
    return Table([*columns, *(LABELS[name][0] for name in names), *costs], rows, range(len(columns)))


def training_heading(training: Training) -> str:
    seeds = max(len(run.seeds) for run in training.runs)
    drawn = f"{seeds} seed{'s' * (seeds > 1)}" if any(run.sampled for run in training.runs) else "no sampling"
    decay = "constant" if training.decay == "none" else f"with {training.decay} decay"
    kind = "expected step" if training.expected else "step"
    length = f"{training.steps:,} {kind}{'s' if training.steps > 1 else ''}"
    if training.budget:
        length = f"{training.budget:,} rollouts{' in expected steps' if training.expected else ''}"
    parts = [f"Task {training.task}", length, f"groups of {training.group_size}", drawn]
    parts.append(f"learning rate {training.learning_rate:g} {decay}")
    if training.lag:
        parts.append(f"samples {training.lag:,} step{'s' if training.lag > 1 else ''} old")
    heading = ", ".join([*parts, *training.sampler.conditions])
    network = training.runs[0].reference
    return f"{heading}. It trains {network.about}" if isinstance(network, NetworkPolicy) else heading


def _unequal_cost(training: Training) -> str | None:
    """A sentence, if the methods that drew rollouts drew different numbers."""
    spent = {run.method: run.final("rollouts") for run in training.runs if "rollouts" in run.curves}
    spent = {method: count for method, count in spent.items() if count}
    if training.budget or not training.complete or not spent:
        return None
    least, most = min(spent, key=spent.__getitem__), max(spent, key=spent.__getitem__)
    if spent[most] <= EQUAL_COST * spent[least]:
        return None
    return (
        f"This is at unequal cost: {most} drew {spent[most] / spent[least]:.3g} times the rollouts of "
        f"{least}. --budget gives each the same number."
    )


def _off_policy_notes(training: Training) -> Iterator[str]:
    if not training.lag and training.sampler.faithful:
        return
    if unmoved := [run.method for run in training.runs if run.old is None]:
        yield f"A lag or a sampler changes nothing for {', '.join(unmoved)}: the policy is never sampled."
    if training.lag and (decoupled := [run.method for run in training.runs if run.old == "proximal"]):
        yield (
            f"For {', '.join(decoupled)}, the correction spans the lag too, and a ratio rule only the "
            "updates on one batch."
        )


def _went_astray(run: Run) -> bool:
    if not run.sampled or "kl_to_optimal" not in run.curves:
        return False
    return run.final("kl_to_optimal") > 1.1 * run.curve("kl_to_optimal")[0, 0] + 1e-3


def training_notes(training: Training) -> list[str]:
    """What is needed to read the table."""
    runs, notes = training.runs, []
    if not training.complete:
        notes.append("Training was cut short: each method is shown at its last recorded step.")
    if unequal := _unequal_cost(training):
        notes.append(unequal)
    notes += _off_policy_notes(training)
    betas = {run.beta: [other.method for other in runs if other.beta == run.beta] for run in runs}
    for beta, methods in betas.items():
        scope = f"For {', '.join(methods)}, " if len(betas) > 1 else ""
        meaning = (
            "π* is the policy that maximises reward − β·KL" if beta else "there is no π* to compare with"
        )
        notes.append(f"{scope}β = {beta:g}: {meaning}.")
    if any(run.kl for run in runs):
        notes.append("--kl chooses an estimator's KL term, and --beta 0 trains on the reward alone.")
    if astray := [run.method for run in runs if _went_astray(run)]:
        notes.append(
            f"{', '.join(astray)} ended further from π* than the reference is. Either the update leads "
            "elsewhere, which --expected shows, or noise swamps it: lower --learning-rate or raise "
            "--group-size."
        )
    if repeated := [f"{run.method} {run.epochs}" for run in runs if run.epochs > 1]:
        notes.append(f"Updates per step (epochs): {', '.join(repeated)}.")
    unlike = (run for run in runs if run.sampled and run.responses != training.group_size)
    if drawn := [f"{run.method} {run.responses}" for run in unlike]:
        notes.append(f"Responses per prompt and step: {', '.join(drawn)}.")
    over = "the prompts trained on" if _held_out(training) else "prompts"
    spread = (
        ", then the median over seeds ± its standard error" if any(len(run.seeds) > 1 for run in runs) else ""
    )
    notes.append(f"Figures are exact for the final policy: the mean over {over}{spread}.")
    if any(run.steps[-1] and not run.final("kl_to_optimal") for run in runs if "kl_to_optimal" in run.curves):
        notes.append("A KL of 0 is one too small to tell from rounding.")
    noisy = [run for run in runs if "variance_stderr" in run.curves]
    for draws in sorted({variance_draws(run.responses) for run in noisy}):
        named = ", ".join(run.method for run in noisy if variance_draws(run.responses) == draws)
        notes.append(f"The gradient variance of {named} is sampled, from {draws} gradients a seed.")
    return notes


def training_summary(training: Training, *, per_prompt: bool = False) -> Summary:
    table = training_table(training, per_prompt=per_prompt)
    return Summary(training_heading(training), [table], training_notes(training))


def training_json(training: Training) -> str:
    """`rows` has the medians over seeds at the end; `runs` has each seed's curves over all prompts."""
    rows, runs = [], []
    for run in training.runs:
        facts = {"method": run.method, "kl": run.kl, "beta": run.beta}
        names = [name for name in FIGURES if name in run.curves]
        for prompt in [*range(len(run.prompt_weights)), None]:
            place = {"prompt": "all" if prompt is None else prompt, "step": run.steps[-1]}
            finals = {name: run.final(name, prompt) if name in names else None for name in FIGURES}
            errors = {name: run.stderr(name, prompt) for name in names if name in LABELS}
            rows.append(facts | place | finals | {"stderr": errors if len(run.seeds) > 1 else None})
        facts |= {name: getattr(run, name) for name in ("epochs", "responses", "sampled", "seeds", "steps")}
        runs.append(facts | {"curves": {name: run.curve(name) for name in names}})
    settings = (
        "task",
        "steps",
        "group_size",
        "learning_rate",
        "decay",
        "expected",
        "complete",
        "budget",
        "lag",
    )
    sampler, network = training.sampler, training.runs[0].reference
    return to_json(
        **({"network": network.about.to_dict()} if isinstance(network, NetworkPolicy) else {}),
        **{name: getattr(training, name) for name in settings},
        temperature=sampler.temperature,
        top_k=sampler.top_k,
        sampler_noise=sampler.noise,
        sampler_seed=sampler.seed,
        notes=training_notes(training),
        rows=rows,
        runs=runs,
    )


def training_figure(training: Training, names: Sequence[str] | None = None) -> "Figure":
    """One panel per curve: the median over seeds, in a band between the quartiles."""
    from rl4llm.report.style import canvas, looks

    names = [name for name in names or LABELS if name in _present(training)]
    held_out = [("reward", prompt) for prompt in _held_out(training)[:3] if "reward" in names]
    panels: list[tuple[str, int | None]] = [*((name, None) for name in names), *held_out]
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows, styles = -(-len(panels) // columns), looks(run.method for run in training.runs)
    legend_columns = max(1, min(len(styles), 40 * columns // (8 + max(map(len, styles)))))
    size = (4.0 * columns + 0.4, 3.0 * rows + 0.5 + 0.2 * -(-len(styles) // legend_columns))
    with canvas(rows, columns, size=size, squeeze=False) as (drawing, grid):
        for axes, (name, prompt) in zip(grid.flat, panels, strict=False):
            _panel(axes, training, name, prompt, styles)
        for axes in grid.flat[len(panels) :]:
            axes.remove()
        lines = {line.get_label(): line for axes in drawing.axes for line in axes.lines}
        drawing.legend(handles=list(lines.values()), loc="outside lower center", ncols=legend_columns)
        banded = any(len(run.seeds) > 1 for run in training.runs)
        drawing.suptitle(
            training_heading(training) + ("\nmedian and quartiles over seeds" if banded else ""),
            fontsize=10,
            parse_math=False,
            wrap=True,
        )
    return drawing


def _price(training: Training) -> int:
    return training.group_size * int(np.count_nonzero(training.runs[0].prompt_weights))


def _panel(axes: Any, training: Training, name: str, prompt: int | None, styles: dict[str, Any]) -> None:
    bands = {run: run.band(name, prompt) for run in training.runs if name in run.curves}
    top = max(np.max(high, initial=0, where=np.isfinite(high)) for _, _, high in bands.values())
    logarithmic = name in _LOGARITHMIC and top > 0
    for run, (low, median, high) in bands.items():
        if logarithmic and not high.any():
            continue
        style, along = styles[run.method], run.steps
        if training.budget:
            # A method that draws nothing is shown against what its steps would have bought.
            along = run.band("rollouts")[1] if run.final("rollouts") else along * _price(training)
        axes.fill_between(along, low, high, color=style["color"], alpha=0.18, linewidth=0)
        axes.plot(along, median, **style, markevery=max(1, len(run.steps) // 5), markersize=4, linewidth=1.3)
    if logarithmic:
        axes.set_yscale("log")
        if axes.get_ylim()[0] < top / 10**_DECADES:
            axes.set_ylim(top / 10**_DECADES, 2 * top)
    axes.set(
        xlabel="rollouts" if training.budget else "step",
        ylabel=LABELS[name][1] if prompt is None else f"reward on held-out prompt {prompt}",
    )


def write_training_report(training: Training, saved: Path) -> list[Path]:
    """The curves as CSV and JSON, the figure and the page, beside the saved run and under its name."""
    from rl4llm.report.page import write_page
    from rl4llm.report.style import inline_svg, save

    drawing = training_figure(training)
    return [
        write_csv(saved.with_suffix(".csv"), training.rows(every_step=True)),
        write_text(saved.with_suffix(".json"), training_json(training)),
        save(drawing, saved.with_suffix(".png")),
        write_page(
            saved.with_suffix(".html"),
            "training.html",
            title=f"Training on {training.task}",
            heading=training_heading(training),
            table=training_table(training),
            per_prompt=training_table(training, per_prompt=True),
            notes=training_notes(training),
            svg=inline_svg(drawing),
        ),
    ]
