"""A training run in sentences and tables."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rl4llm.report.document import Chart, Details, Document, Paragraph, Table, figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rl4llm.methods.results import Run, Training

# Each curve's column heading.
LABELS = {
    "reward": "reward",
    "gold_reward": "gold reward",
    "kl_to_optimal": "KL to π*",
    "kl_to_ref": "KL to ref",
    "entropy": "entropy",
    "length": "length",
    "variance": "variance",
}
# Costs within this factor are equal.
EQUAL_COST = 1.01
_WITH_ERRORS = ("reward", "gold_reward", "kl_to_optimal")


def training_document(training: Training, per_prompt: bool) -> Document:
    table, notes = training_table(training, per_prompt=per_prompt), map(Paragraph, training_notes(training))
    more = [] if per_prompt else [Details("Each prompt", [training_table(training, per_prompt=True)])]
    return Document(
        training_heading(training), [table, *notes, training_chart(training, list(LABELS)), *more]
    )


def training_chart(training: Training, names: Sequence[str]) -> Chart:
    """Those of these curves that the runs have."""
    shown = [name for name in names if name in _present(training)]

    def draw() -> Figure:
        from rl4llm.methods.figure import training_figure  # Matplotlib is slow to import.

        return training_figure(training, training_heading(training), shown)

    return Chart(draw, f"Each method's {', '.join(LABELS[name] for name in shown)} along the run")


def _present(training: Training) -> list[str]:
    """The curves that some run has, less the length where every response has the same."""
    names = [name for name in LABELS if any(name in run.curves for run in training.runs)]
    fixed = all(np.ptp(run.curves["length"]) < 1e-9 for run in training.runs)
    return [name for name in names if not (fixed and name == "length")]


def _cell(run: Run, name: str, prompt: int | None) -> str:
    if name not in run.curves:
        return "-"
    if name == "rollouts":
        return f"{run.final(name, prompt):,.0f}"
    error = run.stderr(name, prompt) if name in _WITH_ERRORS else None
    if name == "variance" and "variance_stderr" in run.curves:
        error = run.stderr(name, prompt) or float(run.band("variance_stderr", prompt)[1][-1])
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
    names, held_out, first = _present(training), training.held_out, training.runs[0]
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
    return Table([*columns, *(LABELS[name] for name in names), *costs], rows, range(len(columns)))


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
    if training.draw != "independent":
        parts.append(f"{training.draw} draws")
    heading, network = ", ".join([*parts, *training.sampler.conditions]), training.runs[0].reference.about
    return f"{heading}. It trains {network}" if network else heading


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


def _batch_notes(training: Training) -> Iterator[str]:
    batches = dict.fromkeys(run.groups_per_batch for run in training.runs if run.groups_per_batch)
    for batch in batches:
        named = ", ".join(run.method for run in training.runs if run.groups_per_batch == batch)
        size = "a large batch" if batch == math.inf else f"a batch of {batch:,} group{'s' * (batch > 1)}"
        yield f"For {named}, a batch's statistics are those of {size}."
    if len(batches) > 1:
        yield "Methods with different batches do not compare: give all the same --groups-per-batch."


def _draw_notes(training: Training) -> Iterator[str]:
    if training.draw == "independent":
        return
    if spread := [run.method for run in training.runs if run.draw == training.draw]:
        yield (
            f"The responses of a {training.draw} group depend on each other, so a baseline that is read from "
            f"them is biased. `rl4llm compare --draw {training.draw}` shows by how much."
        )
    if plain := [run.method for run in training.runs if run.method not in spread]:
        yield f"--draw changes nothing for {', '.join(plain)}: it has no groups."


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
    notes += [*_batch_notes(training), *_draw_notes(training), *_off_policy_notes(training)]
    notes += [f"{run.method} {note}" for run in runs for note in run.notes]
    if keeping := [run.method for run in runs if run.keeps_state]:
        notes.append(
            f"{', '.join(keeping)} keeps state or draws random numbers. Each seed had a copy of its own, "
            "which measuring left alone."
        )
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
    unlike = (
        run
        for run in runs
        if run.sampled and not run.groups_per_batch and run.responses != training.group_size
    )
    if drawn := [f"{run.method} {run.responses}" for run in unlike]:
        notes.append(f"Responses per prompt and step: {', '.join(drawn)}.")
    over = "the prompts trained on" if training.held_out else "prompts"
    spread = (
        ", then the median over seeds ± its standard error" if any(len(run.seeds) > 1 for run in runs) else ""
    )
    notes.append(f"Figures are exact for the final policy: the mean over {over}{spread}.")
    if any(run.steps[-1] and not run.final("kl_to_optimal") for run in runs if "kl_to_optimal" in run.curves):
        notes.append("A KL of 0 is one too small to tell from rounding.")
    if noisy := [run.method for run in runs if "variance_stderr" in run.curves]:
        notes.append(f"The gradient variance of {', '.join(noisy)} is sampled.")
    return notes
