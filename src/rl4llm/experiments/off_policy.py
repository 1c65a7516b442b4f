"""Training on samples from an earlier policy, or from a sampler with other logits, under each ratio rule."""

from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from rl4llm import make_task, train
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.measuring import curves, tagged
from rl4llm.experiments.common.panels import GUIDE, panels, shades
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import listed, pick
from rl4llm.plumbing.progress import working

STEPS, SEEDS = 150, 5
# A rule holds up if it keeps this percentage of what training on policy gains.
HOLDS = 90
TASKS: dict[str, dict[str, Any]] = {
    "chain": {"length": 16},
    "chain-eos": {"length": 32, "share_positions": True},
    "loglinear-shared": {},
}
TITLES = dict(zip(TASKS, ("A table", "Shared positions", "Shared by prompts"), strict=True))
LEVELS: dict[str, tuple[float, ...]] = {"lag": (16, 64), "sampler_noise": (0.3, 1)}
# The rules that see the sampler, then those that see only the old policy.
WEIGHTS = (
    "none", "token", "sequence", "truncated", "masked", "geometric-mask", "off-policy-mask", "prime-rl",
    "vespo",
)  # fmt: skip
REGIONS = ("clip", "gspo", "cispo", "sapo", "dppo-tv", "dppo-kl", "gmpo", "quadratic-penalty", "kimi")
RULES = {"lag": WEIGHTS + REGIONS, "sampler_noise": WEIGHTS}
# Its own bounds are meant for thousands of tokens, and would drop nearly every response here.
OPTIONS = {"geometric-mask": "(floor=0.9, cap=1.1)"}
UNCORRECTED = "no ratio"
_NAMES = {"lag": "a lag of {}", "sampler_noise": "noise of {}"}


def measure() -> Rows:
    how: dict[str, Any] = {"beta": 0, "steps": STEPS, "seeds": SEEDS, "records": 1, "variance": False}
    trials = [(cause, level, rule) for cause in LEVELS for level in LEVELS[cause] for rule in RULES[cause]]
    with working("runs", len(TASKS) * len(trials)) as advance:
        for name, options in TASKS.items():
            task = make_task(name, **options)
            yield from tagged(curves(train("rloo", task, **how)[0], ["reward"]), "on policy", task=name)
            for cause, level, rule in trials:
                off: dict[str, Any] = {cause: level}
                run = train(f"rloo(ratio={rule}{OPTIONS.get(rule, '')})", task, **how, **off)[0]
                ends = (row for row in curves(run, ["reward"]) if row["step"])
                shown = UNCORRECTED if rule == "none" else rule
                yield from tagged(ends, cause, task=name, rule=shown, level=level)
                advance()


def kept(data: Data, task: str, cause: str, level: float) -> dict[str, Amount]:
    """Each rule's gain in reward as a percentage of the gain on policy, the largest first."""
    start, end = data.ends("reward", "step", part="on policy", task=task)
    rules = data.where(part=cause, task=task, level=level).by("rule")
    rewards = {rule: rows.value("reward") for rule, rows in rules.items()}
    gain = Amount((end - start) / 100, (end.stderr or 0) / 100)
    shares = {rule: Amount(own - start, own.stderr).over(gain) for rule, own in rewards.items()}
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))


def answer(data: Data) -> Iterator[str]:
    for task in TASKS:
        start, end = data.ends("reward", "step", part="on policy", task=task)
        yield f"On {task}, training on policy takes the reward from {start} to {end}."
        for cause, levels in LEVELS.items():
            shares = kept(data, task, cause, levels[-1])
            holding = [rule for rule, share in shares.items() if share >= HOLDS]
            worst = (f"{rule} ({shares[rule]})" for rule in list(shares)[:-4:-1])
            best = next(rule for rule in shares if rule != UNCORRECTED)
            beside = pick(shares[best], shares[UNCORRECTED], "above", "below", "level with")
            yield (
                f"With {_NAMES[cause].format(levels[-1])}, {len(holding)} of {len(shares)} rules keep "
                f"{HOLDS}% of that gain. The least, in percent: {listed(worst)}. With no ratio the share "
                f"({shares[UNCORRECTED]}) is {beside} that of the best correction, {best} ({shares[best]})."
            )


def draw(data: Data) -> Figure:
    with panels(2, 3) as (figure, axes):
        places = [(cause, task) for cause in LEVELS for task in TASKS]
        for each, (cause, task) in zip(axes, places, strict=True):
            rows = data.where(part=cause, task=task)
            levels = rows.by("level")
            for level, look in shades(levels, _NAMES[cause]).items():
                ends = {rule: own.value("reward") for rule, own in levels[level].by("rule").items()}
                errors = [end.stderr or 0 for end in ends.values()]
                look["linestyle"] = ""
                each.errorbar(list(ends.values()), list(ends), xerr=errors, **look)
            each.axvline(
                data.value("reward", part="on policy", task=task, step=STEPS),
                label="trained on policy",
                **GUIDE,
            )
            each.invert_yaxis()
            each.tick_params("y", labelsize=8)
            each.locator_params("x", nbins=5)
            each.set(title=TITLES[task], xlabel=f"reward after {STEPS} steps", ylabel="rule")
    return figure


EXPERIMENT = Experiment(
    "Which corrections hold up as samples lag behind the policy, and as the sampler's logits go wrong?",
    f"{SEEDS} sampled runs of {STEPS} steps, with RLOO's advantages, groups of 8 and no KL term. Rules have "
    "their defaults, but for the geometric mask's bounds of 0.9 and 1.1. The tasks are chain at 16 tokens, a "
    "table; chain-eos at up to 32, with shared positions; and loglinear-shared, whose 4 tokens have "
    "parameters that the prompts share. Noise is the standard deviation of a fixed error in the sampler's "
    "logits. A rule that sees only the old policy does nothing about it, and is left out there.",
    measure,
    answer,
    draw,
)
