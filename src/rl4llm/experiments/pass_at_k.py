"""pass@1 against pass@k, when one distribution has to serve several tasks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from matplotlib.figure import Figure

from rl4llm import Policy, Task, make_task, metrics, train
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.panels import bars, count_axis, line, looks, panels
from rl4llm.experiments.common.shape import Experiment, Quoted
from rl4llm.experiments.common.words import direction, listed, moves

KS = tuple(2**power for power in range(9))
METHODS = ("rloo", "maxrl", "pass@k")
# The book's schedule: a constant learning rate, which goes on sharpening the policy.
STEPS, GROUP, SEEDS = 1500, 16, 5


def _rows(task: Task, at: Policy | None, **about: Any) -> Rows:
    for k in KS:
        chance = task.prompt_weights @ metrics.pass_at_k(task, at, k)
        yield {"part": "pass@k", **about, "k": k, "pass_at_k": chance}
    for prompt, rate in enumerate(metrics.expected_reward(task, at)):
        yield {"part": "tasks", **about, "share": task.prompt_weights[prompt], "pass_rate": rate}


def measure() -> Rows:
    shared = make_task("shared-policy")
    apart = replace(shared, reference=Policy(shared.ref_logits))
    how: dict[str, Any] = {"steps": STEPS, "group_size": GROUP, "seeds": SEEDS, "decay": "none", "beta": 0}
    for name, task, methods in (("shared", shared, METHODS), ("separate", apart, METHODS[:1])):
        yield from _rows(task, None, policy=name, method="reference")
        for run in train(methods, task, records=1, variance=False, **how).runs:
            for seed in run.seeds:
                yield from _rows(task, run.policy(seed), policy=name, method=run.method, seed=seed)


def change(data: Data, policy: str, method: str, k: int) -> tuple[Amount, Amount]:
    rows = data.where(part="pass@k", policy=policy, k=k)
    return rows.value("pass_at_k", method="reference"), rows.value("pass_at_k", method=method)


def answer(data: Data) -> Iterator[str]:
    for policy, method in (*(("shared", method) for method in METHODS), ("separate", "rloo")):
        first, last = (change(data, policy, method, k) for k in (1, KS[-1]))
        which = "the shared policy" if policy == "shared" else "a separate policy for each task"
        yield f"With {method} on {which}, pass@1 {moves(*first)} and pass@{KS[-1]} {moves(*last)}."
    behind = [k for k in KS if direction(*change(data, "shared", "rloo", k)) < 0]
    yield f"On the shared policy, RLOO is below the reference at k = {listed(behind)}."


def quoted(data: Data) -> Iterator[Quoted]:
    for k, book in ((1, ("0.20", "0.40")), (256, ("1.0", "0.42"))):
        for when, figure, ours in zip(
            ("before", "after"), book, change(data, "shared", "rloo", k), strict=True
        ):
            yield Quoted(f"pass@{k} {when} RLOO", figure, ours)


def draw(data: Data) -> Figure:
    styles = looks(METHODS) | {"reference": {"color": "#777777", "marker": "x", "label": "reference"}}
    with panels(1, 3) as (figure, (shared, tasks, separate)):
        for axes, policy in ((shared, "shared"), (separate, "separate")):
            for method, rows in data.where(part="pass@k", policy=policy).by("method").items():
                line(axes, rows, "k", "pass_at_k", styles[method])
            count_axis(axes, KS)
            axes.set(xlabel="k", ylabel="pass@k, weighted by task share", ylim=(0, 1.04))
        shared.set_title("One policy for five tasks")
        separate.set_title("A policy for each task")
        bars(tasks, data.where(part="tasks", policy="shared"), "share", "pass_rate", "method", styles)
        tasks.set(title="The shared policy, task by task", xlabel="the task's share of training")
        tasks.set_ylabel("pass rate")
    return figure


EXPERIMENT = Experiment(
    "Can training raise pass@1 and lower pass@k?",
    f"Five tasks that want different answers from one distribution. {SEEDS} sampled runs of {STEPS:,} "
    f"steps, with groups of {GROUP}, a constant learning rate and no KL term. The pass@k estimator trains "
    "for k = 4.",
    measure,
    answer,
    draw,
    quoted,
)
