"""π* against β, best-of-n beside it, and the two directions of KL."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import brentq

from rl4llm import (
    Task,
    best_of_n_logprobs,
    make_task,
    metrics,
    optimal_policy,
    response_logprobs,
    train,
)
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.panels import bars, lines, marks, panels, shades
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import listed, moves, pick, times

BETAS = tuple(sorted({0.5, *np.geomspace(0.02, 20, 46).tolist()}, reverse=True))
DRAWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
REWARDS = {"true": "default", "learned": "reward-model"}
FITS = {"reverse KL": "exact", "forward KL": "distill-off-policy"}
FIT_BETA = 0.1


def best_reward_at(task: Task, prompt: int, kl: float) -> float:
    """The reward of the π* that is this far from the reference: no policy as near earns more."""

    def excess(log_beta: float) -> float:
        return metrics.kl_to_ref(task, optimal_policy(task, np.exp(log_beta)))[prompt] - kl

    log_beta = 20.0 if excess(20) >= 0 else -20.0 if excess(-20) <= 0 else brentq(excess, -20, 20)
    return metrics.expected_reward(task, optimal_policy(task, np.exp(log_beta)))[prompt]


def measure() -> Rows:
    for kind, name in REWARDS.items():
        task = make_task(name)
        for beta in BETAS:
            best = optimal_policy(task, beta)
            rewards, kls = metrics.expected_reward(task, best), metrics.kl_to_ref(task, best)
            for prompt, figures in enumerate(zip(rewards, kls, strict=True)):
                about = {"part": "optimum", "reward_kind": kind, "prompt": prompt, "beta": beta}
                yield about | dict(zip(("reward", "kl_to_ref"), figures, strict=True))
        for n in DRAWS:
            picked = best_of_n_logprobs(task, n)
            reward, kl = metrics.expected_reward(task, picked)[0], metrics.kl_to_ref(task, picked)[0]
            about = {"part": "best-of-n", "reward_kind": kind, "prompt": 0, "n": n}
            gap = best_reward_at(task, 0, kl) - reward
            yield about | {"reward": reward, "kl_to_ref": kl, "kl_bound": np.log(n) - (n - 1) / n, "gap": gap}
    yield from _fits()


def _fits() -> Rows:
    """The log-linear policies nearest to a π* that they cannot express."""
    task = make_task("loglinear", targets=[1])
    target = optimal_policy(task, FIT_BETA)
    runs = train(FITS.values(), task, beta=FIT_BETA, expected=True, steps=600, records=1, variance=False).runs
    wanted = np.exp(response_logprobs(task, target)[0])
    order = np.argsort(-wanted, kind="stable")
    for name, policy in {
        "π*": target,
        **dict(zip(FITS, (run.policy() for run in runs), strict=True)),
    }.items():
        figures = {"reward": metrics.expected_reward(task, policy), "entropy": metrics.entropy(task, policy)}
        figures |= {"reverse": metrics.kl(task, policy, target), "forward": metrics.kl(task, target, policy)}
        yield {"part": "fit", "fit": name} | {key: values[0] for key, values in figures.items()}
        for rank, chance in enumerate(np.exp(response_logprobs(task, policy)[0, order[:10]]), 1):
            yield {"part": "responses", "fit": name, "rank": rank, "probability": chance}


def answer(data: Data) -> Iterator[str]:
    optima = data.where(part="optimum", reward_kind="true")
    reward, kl = (
        [Amount(optima.where(beta=beta)[key].mean()) for beta in (BETAS[0], BETAS[-1], 0.5)]
        for key in ("reward", "kl_to_ref")
    )
    yield (
        f"As β goes from {BETAS[0]:g} to {BETAS[-1]:g}, π*'s mean reward {moves(*reward[:2])} and its KL to "
        f"the reference {moves(*kl[:2])} nats. At β = 0.5 they are {reward[2]} and {kl[2]}."
    )
    for kind, rows in data.where(part="best-of-n").by("reward_kind").items():
        gap = Amount(rows["gap"].max())
        place = f"up to {gap} below the frontier" if gap > 1e-6 else "on the frontier"
        exact, bound = (rows.value(key, n=64) for key in ("kl_to_ref", "kl_bound"))
        yield (
            f"Under the {kind} reward, best-of-n lies {place}. Its KL at n = 64 is "
            f"{exact}, {times(exact, bound)} the usual formula log n − (n − 1)/n."
        )
    fits = data.where(part="fit")
    reverse, forward = (fits.value("entropy", fit=name) for name in FITS)
    yield (
        f"Fitted to a π* of entropy {fits.value('entropy', fit='π*')} nats, the reverse KL gives a policy "
        f"that is {pick(forward, reverse, 'broader than', 'narrower than', 'as broad as')} the forward "
        f"KL's: {reverse} nats against {forward}, with pass rates of "
        f"{listed(map(Amount, fits['reward'][1:]))}."
    )


def draw(data: Data) -> Figure:
    with panels(2, 2) as (figure, (betas, fits, *frontiers)):
        lines(betas, data.where(part="optimum", reward_kind="true"), "beta", "reward", "prompt", "prompt {}")
        betas.set(title="π* against β", xlabel="β", ylabel="pass rate of π*", xscale="log")
        bars(
            fits,
            data.where(part="responses"),
            "rank",
            "probability",
            "fit",
            shades(data.where(part="fit").by("fit")),
        )
        fits.set(title="Fits to a π* that is out of reach", xlabel="response, by its rank under π*")
        fits.set(ylabel="probability", yscale="log", ylim=(1e-3, 1.5))
        look = shades(["π*", "best-of-n"])["best-of-n"]
        for axes, kind in zip(frontiers, REWARDS, strict=True):
            rows = data.where(reward_kind=kind, prompt=0)
            optimum, picked = rows.where(part="optimum"), rows.where(part="best-of-n")
            axes.plot(optimum["kl_to_ref"], optimum["reward"], color="black", label="π* at every β")
            marks(axes, picked["kl_to_ref"], picked["reward"], look, label="best of 1, 2, 4, ..., 256")
            label = "the same at log n − (n − 1)/n"
            marks(axes, picked["kl_bound"], picked["reward"], look, label=label, markerfacecolor="none")
            axes.set(title=f"The frontier under the {kind} reward", xlabel="KL to the reference (nats)")
            axes.set_ylabel("expected reward")
    return figure


EXPERIMENT = Experiment(
    "What does π* look like as β changes, and how near do best-of-n and the two KLs come to it?",
    "Exact, on the default task. Best-of-n is on prompt 0, under the true reward (0 or 1) and a learned "
    "score. The fits follow each KL's exact gradient, for a log-linear policy on that prompt and π* at β = "
    f"{FIT_BETA}.",
    measure,
    answer,
    draw,
)
