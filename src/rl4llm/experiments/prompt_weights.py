"""The weight W(p) in E ĝ = W(p)·∇p that each estimator gives a prompt of pass rate p."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import binom

from rl4llm import make_task
from rl4llm.experiments.common.data import Data, Rows
from rl4llm.experiments.common.measuring import at_pass_rate, compared
from rl4llm.experiments.common.panels import GUIDE, looks, marks, panels, shades
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import times

GROUP, K = 8, 4
RATES = (0.01, 0.02, 0.05, *(step / 10 for step in range(1, 10)), 0.95, 0.98, 0.99)
# GRPO's closed form is for a population standard deviation, with no epsilon and no 1/length.
SPELLINGS = {
    "rloo": "rloo",
    "group-mean": "group-mean",
    "grpo": "grpo(ddof=0, eps=0, aggregation=token-sum)",
    "maxrl": "maxrl",
    "pass@k": f"pass@k(k={K})",
}


def closed_form(method: str, p: float, size: int) -> float:
    q, right = 1 - p, np.arange(size + 1)
    return {
        "rloo": 1.0,
        "group-mean": (size - 1) / size,
        "grpo": binom.pmf(right, size, p) @ np.sqrt(right * (size - right)) / (size * p * q),
        "maxrl": (1 - q ** (size - 1)) / p,
        "pass@k": K * q ** (K - 1),
    }[method]


def measure() -> Rows:
    task = make_task("default", targets=[1])
    for rate in RATES:
        policy = at_pass_rate(task, rate)
        for method, spelling in SPELLINGS.items():
            sizes = [2, GROUP, 64, 512] if method == "grpo" else GROUP
            for row in compared([spelling], task, ["scale", "cosine"], at=policy, group_size=sizes):
                formula = closed_form(method, rate, row["group_size"])
                yield {"part": "weights", **row, "method": method, "pass_rate": rate, "closed_form": formula}


def answer(data: Data) -> Iterator[str]:
    for method, rows in data.where(group_size=GROUP).by("method").items():
        hard, even, easy = (rows.value("scale", pass_rate=rate) for rate in (0.05, 0.5, 0.95))
        yield (
            f"{method} gives weight {even} to a prompt of pass rate 0.5. The weight at 0.05 is "
            f"{times(hard, even)} that, and the weight at 0.95 is {times(easy, even)} it."
        )
    yield (
        f"The measured weights differ from the closed forms by at most "
        f"{np.abs(data['scale'] / data['closed_form'] - 1).max():.0e} of their size, and the cosine with the "
        f"true gradient on a prompt is never below {data['cosine'].min():.6f}."
    )


def draw(data: Data) -> Figure:
    fine = np.linspace(RATES[0], RATES[-1], 197)
    with panels(1, 2) as (figure, (methods, sizes)):
        series = [(methods, method, GROUP, look) for method, look in looks(SPELLINGS).items()]
        by_size = shades(data.where(method="grpo").by("group_size"), "groups of {}")
        for axes, method, size, look in series + [(sizes, "grpo", *each) for each in by_size.items()]:
            axes.plot(fine, [closed_form(method, rate, size) for rate in fine], color=look["color"])
            measured = data.where(method=method, group_size=size)
            marks(axes, measured["pass_rate"], measured["scale"], look, markersize=4)
        sizes.plot(fine, 1 / np.sqrt(fine * (1 - fine)), **GUIDE, label="limit, 1/√(p(1 − p))")
        methods.set(title=f"Groups of {GROUP}: measured (marks) and closed form")
        sizes.set(title="GRPO as the group grows")
        for axes in (methods, sizes):
            axes.set(xlabel="pass rate p", ylabel="weight W(p)")
    return figure


EXPERIMENT = Experiment(
    "How much weight does each estimator give a prompt, given its pass rate?",
    "Exact, on one prompt of the default task tilted to each pass rate. The weight is the expected update "
    f"over the true gradient. GRPO has no 1/length or epsilon here, and ddof 0; pass@k has k = {K}.",
    measure,
    answer,
    draw,
)
