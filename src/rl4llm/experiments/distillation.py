"""On-policy distillation against RL, as responses get longer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from matplotlib.figure import Figure

from rl4llm import Task, make_task, optimal_policy, train
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import compared, curves, tagged
from rl4llm.experiments.common.panels import GUIDE, count_axis, looks, marks, panels, shades
from rl4llm.experiments.common.shape import Experiment, Quoted
from rl4llm.experiments.common.words import listed, moves, pick

BETA, STEPS, GROUP, SEEDS = 0.5, 300, 4, 4
METHODS = ("rloo", "distill-on-policy")
LENGTHS = {"default": (2, 4, 6), "chain": (2, 6, 16, 64, 256), "steps": (2, 6, 16, 64, 256)}
# The first is the book's. The others keep one unlucky rate from deciding the comparison.
RATES = (0.05, 0.0125, 0.003)
WAYS = {"usual": f"at learning rate {RATES[0]}", "best": "at each method's best rate"}


def _first_steps(task: Task) -> Rows:
    """Each method's useful SNR at the reference, against the gradient of KL(π ‖ π*) that both are after."""
    taught = replace(task, reference=optimal_policy(task, BETA), outcomes=0 * task.outcomes)
    spellings = {f"rloo(kl=k1-reward, beta={BETA})": task, "reinforce(kl=k2-loss, beta=1)": taught}
    for method, (spelling, each) in zip(METHODS, spellings.items(), strict=True):
        for row in compared([spelling], each, ["useful_snr"], at=task.reference, group_size=GROUP):
            yield {**row, "method": method}


def measure() -> Rows:
    how: dict[str, Any] = {"beta": BETA, "steps": STEPS, "group_size": GROUP, "seeds": SEEDS, "records": 1}
    for name, lengths in LENGTHS.items():
        for length in lengths:
            task = make_task(name, length=length)
            yield from tagged(_first_steps(task), "start", task=name, length=length)
            for rate in RATES:
                for run in train(METHODS, task, learning_rate=rate, variance=False, **how).runs:
                    yield from tagged(
                        curves(run, ["kl_to_optimal"]), "training", task=name, length=length, rate=rate
                    )


def distance(data: Data, task: str, length: int, method: str, way: str) -> Amount:
    """The last KL to π*."""
    rows = data.where(part="training", task=task, length=length, method=method, step=STEPS)
    return min(rows.value("kl_to_optimal", rate=rate) for rate in (RATES if way == "best" else RATES[:1]))


def advantage(data: Data, task: str, length: int, way: str) -> Amount:
    """RLOO's distance over distillation's or, at the "start", distillation's useful SNR over RLOO's."""
    if way == "start":
        rl, taught = (data.value("useful_snr", part=way, task=task, length=length, method=m) for m in METHODS)
        return taught.over(rl)
    rl, taught = (distance(data, task, length, method, way) for method in METHODS)
    return rl.over(taught)


def answer(data: Data) -> Iterator[str]:
    short = [advantage(data, "default", length, "usual") for length in LENGTHS["default"]]
    yield (
        f"On the default task at {listed(LENGTHS['default'])} tokens, distillation's advantage is "
        f"{listed(short)}. From 2 to 6 tokens it "
        f"{pick(short[0], short[-1], 'grows', 'shrinks', 'does not clearly change')}."
    )
    for task in ("chain", "steps"):
        usual, best, start = ([advantage(data, task, n, way) for n in (6, 256)] for way in (*WAYS, "start"))
        began = Amount(data.where(part="training", task=task, length=256, step=0)["kl_to_optimal"][0])
        yield (
            f"On {task} from 6 to 256 tokens, the advantage {moves(*usual)} {WAYS['usual']}, and "
            f"{moves(*best)} {WAYS['best']}. The exact ratio of useful SNRs at the first step "
            f"{moves(*start)}."
        )
        rl, taught = (distance(data, task, 256, method, "best") for method in METHODS)
        yield (
            "At 256 tokens there, RLOO's KL to π* "
            f"{moves(began, distance(data, task, 256, 'rloo', 'usual'))} {WAYS['usual']} and "
            f"{moves(began, rl)} at its best rate. Distillation's {moves(began, taught)}."
        )


def quoted(data: Data) -> Iterator[Quoted]:
    for method, book in zip(METHODS, ("0.03", "0.017"), strict=True):
        yield Quoted(f"KL to π* at 4 tokens, {method}", book, distance(data, "default", 4, method, "usual"))
    for length in LENGTHS["default"]:
        yield Quoted(f"advantage at {length} tokens", "about 2", advantage(data, "default", length, "usual"))


def draw(data: Data) -> Figure:
    with panels(2, 3) as (figure, axes):
        for each, (task, lengths) in zip(axes, LENGTHS.items(), strict=False):
            for method, look in looks(METHODS).items():
                for way, dashes in zip(WAYS, ("-", "--"), strict=True):
                    ends = [distance(data, task, length, method, way) for length in lengths]
                    label = f"{method}, {'best rate' if way == 'best' else f'rate {RATES[0]}'}"
                    marks(each, lengths, ends, look, linestyle=dashes, label=label)
            starts = data.where(part="training", task=task, method="rloo", step=0, rate=RATES[0], seed=0)
            each.plot(lengths, starts["kl_to_optimal"], **GUIDE, label="before training")
            each.set(title=f"End of training on {task}", ylabel="KL to π* (nats)", yscale="log")
            count_axis(each, lengths)
        for each, (way, title) in zip(
            axes[3:], (WAYS | {"start": "at the first step, exact"}).items(), strict=True
        ):
            for task, look in shades(LENGTHS).items():
                gains = [advantage(data, task, length, way) for length in LENGTHS[task]]
                each.errorbar(
                    LENGTHS[task], gains, [gain.stderr or 0 for gain in gains], markersize=4, **look
                )
            each.axhline(2, **GUIDE, label="twofold")
            ratio = (
                "distillation's useful SNR / RLOO's" if way == "start" else "RLOO's KL to π* / distillation's"
            )
            each.set(title=f"Advantage {title}", ylabel=ratio, yscale="log")
            count_axis(each, LENGTHS["chain"])
        for each in axes:
            each.set_xlabel("response length (tokens)")
    return figure


EXPERIMENT = Experiment(
    "Is on-policy distillation about twice as good as RL on short responses, and does its lead grow with "
    "length?",
    f"{SEEDS} sampled runs of {STEPS} steps with groups of {GROUP}, towards π* at β = {BETA}, which is also "
    "the teacher. The advantage is RLOO's last KL to π* over distillation's. A method's best learning rate "
    f"is the best of {listed(RATES)}.",
    measure,
    answer,
    draw,
    quoted,
)
