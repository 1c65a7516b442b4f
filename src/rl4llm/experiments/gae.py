"""GAE's bias against its variance."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from rl4llm import make_task, moments, true_gradient
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.panels import lines, panels
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import listed, moves

LAMBDAS = (0.0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 1.0)
ERRORS = (0.0, 0.03, 0.1, 0.3)
CRITICS = 5
GROUPS = 256


def measure() -> Rows:
    task = make_task("chain", length=16)
    truth = true_gradient(task)
    size = (truth**2).sum()
    for error in ERRORS:
        for seed in range(CRITICS if error else 1):
            for lam in LAMBDAS:
                found = moments(task, f"gae(lam={lam}, noise={error}, seed={seed})", route="exact")
                bias, variance = ((found.mean - truth) ** 2).sum() / size, found.variance.sum() / size
                yield {
                    "part": "gae",
                    "critic_error": error,
                    **({"seed": seed} if error else {}),
                    "lam": lam,
                    "bias_squared": bias,
                    "variance": variance,
                    "mean_squared_error": bias + variance / GROUPS,
                }


def best_lambda(data: Data, error: float) -> float:
    lambdas, errors = data.where(critic_error=error).curve("lam", "mean_squared_error")
    return lambdas[errors.argmin()]


def answer(data: Data) -> Iterator[str]:
    for error, critic in ((0.0, "the exact critic"), (ERRORS[2], f"a critic that is off by {ERRORS[2]}")):
        bias, variance = (data.ends(key, "lam", critic_error=error) for key in ("bias_squared", "variance"))
        start, end = (each if each > 1e-20 else Amount(0) for each in bias)
        yield (
            f"With {critic}, as λ goes from 0 to 1 the squared bias {moves(start, end)} and the variance "
            f"{moves(*variance)}."
        )
    best = [Amount(best_lambda(data, error)) for error in ERRORS]
    yield (
        f"For a batch of {GROUPS} groups, the λ with the least squared error {moves(best[0], best[-1])} as "
        f"the critic gets worse: it is {listed(best)} at errors of {listed(map(Amount, ERRORS))}."
    )


def draw(data: Data) -> Figure:
    columns = {
        "bias_squared": ("Bias", "‖E ĝ − g‖² / ‖g‖²", "linear"),
        "variance": ("Variance of one group", "variance / ‖g‖²", "log"),
        "mean_squared_error": (f"Error of a batch of {GROUPS} groups", "mean squared error / ‖g‖²", "log"),
    }
    with panels(1, 3) as (figure, axes):
        for each, (column, (title, label, scale)) in zip(axes, columns.items(), strict=True):
            lines(each, data, "lam", column, "critic_error", "critic's error {:g}")
            each.set(title=title, xlabel="λ", ylabel=label, yscale=scale)
    return figure


EXPERIMENT = Experiment(
    "How does GAE trade bias for variance as λ and the critic's error change?",
    "Groups of 8 on chain at 16 tokens, relative to the true gradient's squared norm. The critic is the true "
    f"value plus frozen Gaussian noise at each state. Figures are exact for each of {CRITICS} such critics.",
    measure,
    answer,
    draw,
)
