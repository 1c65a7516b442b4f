"""What dividing by length does to right and to wrong answers."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from rl4llm import Policy, Task, compare, make_task, train
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import along, expectation, tagged
from rl4llm.experiments.common.panels import bars, lines, looks, panels
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import direction, listed, pick
from rl4llm.report.style import colour

METHODS = ("grpo", "dr-grpo", "dapo")
KINDS = ("right", "wrong")
STEPS, SEEDS = 200, 8


def lengths(task: Task, policy: Policy) -> dict[str, float]:
    """The mean length of each kind of answer, as a mean over prompts."""
    right, tokens = task.outcomes[..., 0], task.language.ending_lengths
    return {
        f"length_{kind}": (
            expectation(task, policy, share * tokens) / expectation(task, policy, share)
        ).mean()
        for kind, share in zip(KINDS, (right, 1 - right), strict=True)
    }


def measure() -> Rows:
    task = make_task("eos")
    for row in compare(METHODS, task).rows:
        drifts = {"drift_right": row.length_drift_right, "drift_wrong": row.length_drift_wrong}
        yield {"part": "drift", "method": row.estimator, "prompt": row.prompt, "exact": row.exact, **drifts}
    runs = train(
        METHODS, task, beta=0, steps=STEPS, seeds=SEEDS, records=10, variance=False, keep_policies=True
    ).runs
    for run in runs:
        yield from tagged(along(run, lambda policy: lengths(task, policy)), "training")


def answer(data: Data) -> Iterator[str]:
    for method, rows in data.where(part="drift").by("method").items():
        effects = []
        for kind in KINDS:
            drift = rows.value(f"drift_{kind}", prompt="all")
            alike = [direction(0, each) == direction(0, drift) for each in rows[f"drift_{kind}"][:-1]]
            amount = f"{kind} answers by {Amount(abs(drift))}"
            effect = pick(
                0, drift, f"lengthens {amount}", f"shortens {amount}", f"does not move {kind} answers"
            )
            effects.append(f"{effect} (on {sum(alike)} of {len(alike)} prompts)")
        yield f"At the reference and relative to the true gradient, {method} {listed(effects)}."
    ends = data.where(part="training", step=STEPS)
    for kind in KINDS:
        grpo, unbiased, dapo = (ends.value(f"length_{kind}", method=method) for method in METHODS)
        yield (
            f"After {STEPS} steps, {kind} answers have {grpo} tokens under grpo, "
            f"{pick(unbiased, grpo, 'more than', 'fewer than', 'level with')} the {unbiased} under dr-grpo. "
            f"Under dapo they have {dapo}."
        )


def draw(data: Data) -> Figure:
    with panels(2, 2) as (figure, axes):
        for kind, drift, trained in zip(KINDS, axes[:2], axes[2:], strict=True):
            bars(drift, data.where(part="drift"), "prompt", f"drift_{kind}", "method", looks(METHODS))
            flat = data.where(part="drift", method="dr-grpo")[f"drift_{kind}"]
            # A bar of height 0 would not show.
            drift.plot(flat, "_", color=colour("dr-grpo"), markersize=13, markeredgewidth=2.5)
            drift.set(title=f"Pull on {kind} answers, at the reference", xlabel="prompt")
            drift.set_ylabel("drift in length (tokens a step)")
            lines(trained, data.where(part="training"), "step", f"length_{kind}")
            trained.set(title=f"Length of {kind} answers in training", xlabel="step", ylabel="tokens")
        axes[1].sharey(axes[0])
        axes[0].autoscale()
    return figure


EXPERIMENT = Experiment(
    "Does dividing by length change how long right and wrong answers get?",
    "The eos task with groups of 8. A drift is exact: the change in length beyond the true gradient's, for "
    f"an update scaled to match it. Training is {SEEDS} sampled runs with no KL term. DAPO divides by "
    "the mean length of a large batch.",
    measure,
    answer,
    draw,
)
