"""Runs whose truth is known, for calibrating `rl4llm diagnose`."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter


def correlated_noise(rng: np.random.Generator, count: int, decay: float) -> np.ndarray:
    """A stationary AR(1) process of variance 1."""
    shocks = rng.normal(size=count) * np.sqrt(1 - decay**2)
    shocks[0] = rng.normal()
    return lfilter([1], [1, -decay], shocks)


def ramp(time: np.ndarray, first: float, last: float) -> np.ndarray:
    """0 up to `first`, and 1 from `last`."""
    return np.clip((time - first) / (last - first), 0, 1)


def during(time: np.ndarray, first: float, last: float) -> np.ndarray:
    return (time >= first) & (time <= last)


class Fault(NamedTuple):
    """The finding that is due, the shares of the run that it spans, and which level changes how."""

    finding: str
    first: float
    last: float
    level: str
    alter: Callable[[np.ndarray, np.ndarray], np.ndarray]


FAULTS = {
    "the reward falls to a fifth for a quarter of the run": Fault(
        "collapse", 0.5, 0.75, "all", lambda v, t: np.where(during(t, 0.5, 0.75), v / 5, v)
    ),
    "the reward slides to a tenth, and stays": Fault(
        "collapse", 0.73, 1, "all", lambda v, t: v * (1 - 0.9 * ramp(t, 0.7, 0.76))
    ),
    "correctness falls to 2% while the total rises": Fault(
        "collapse", 0.62, 1, "correct", lambda v, t: v + (0.02 - v) * ramp(t, 0.6, 0.65)
    ),
    "a reward never pays": Fault("constant-reward", 0, 1, "format", lambda v, t: 0 * v),
    "95% of groups tie in the last third": Fault(
        "no-signal", 0.67, 1, "tied", lambda v, t: np.where(t >= 0.67, 0.95, v)
    ),
    "responses shrink to a tenth": Fault(
        "length-collapse", 0.55, 0.7, "length", lambda v, t: v * (1 - 0.9 * ramp(t, 0.55, 0.7))
    ),
    "responses triple": Fault(
        "length-growth", 0.33, 0.47, "length", lambda v, t: v * (1 + 2 * ramp(t, 0.33, 0.47))
    ),
    "half are truncated for a fifth of the run": Fault(
        "truncation", 0.4, 0.6, "truncated", lambda v, t: v + 0.5 * during(t, 0.4, 0.6)
    ),
    "entropy falls by 97%": Fault(
        "entropy-collapse", 0.33, 0.43, "entropy", lambda v, t: v * (1 - 0.97 * ramp(t, 0.33, 0.43))
    ),
    "entropy rises by 3 nats": Fault(
        "entropy-growth", 0.6, 0.7, "entropy", lambda v, t: v + 3 * ramp(t, 0.6, 0.7)
    ),
    "the KL runs away to 2": Fault("kl-growth", 0.7, 1, "kl", lambda v, t: v + 2 * ramp(t, 0.67, 1) ** 2),
    "the KL jumps to 0.35 early, and stays": Fault(
        "kl-growth", 0.1, 1, "kl", lambda v, t: v + 0.35 * (t >= 0.1)
    ),
    "one gradient is 40 times the rest": Fault(
        "gradient-spike",
        0.25,
        0.25,
        "grad_norm",
        lambda v, t: v * np.where(np.arange(len(t)) == len(t) // 4, 40, 1),
    ),
    "evaluation slides by 0.3": Fault(
        "evaluation-falls", 0.55, 1, "held out", lambda v, t: v - 0.3 * ramp(t, 0.5, 1)
    ),
    "the last gradients overflow": Fault(
        "non-finite", 0.96, 1, "grad_norm", lambda v, t: np.where(t >= 0.96, np.inf, v)
    ),
}


def made_up_run(
    rng: np.random.Generator,
    count: int,
    fault: Fault | None = None,
    *,
    groups: int = 16,
    evaluations: int = 10,
) -> dict[str, np.ndarray | list[float | None]]:
    """Every curve of a run, under TRL's names, with `groups` groups of 8 a step.

    Without a fault it is healthy: the reward rises, answers shorten by a third, entropy eases and the KL
    creeps. Prompts differ in pass rate and in length, and an evaluation has 500 questions.
    """
    time = np.linspace(0, 1, count)
    skill = 0.7 - 0.45 * np.exp(-4 * time)
    levels = {
        "correct": skill,
        "format": 0.9 - 0.5 * np.exp(-3 * time),
        "held out": skill,
        "tied": 0.3 + 0 * time,
        "length": 300 - 100 * time,
        "truncated": 0.03 + 0 * time,
        "entropy": 0.9 - 0.35 * time,
        "kl": 0.04 * time,
        "grad_norm": 0.4 + 0 * time,
    }
    for name in ("correct", "format") if fault and fault.level == "all" else [fault.level] if fault else ():
        levels[name] = fault.alter(levels[name], time)

    def noisy(name: str, size: float, of_prompts: float = 0.0) -> np.ndarray:
        drawn = of_prompts / np.sqrt(groups) * rng.normal(size=count)
        return levels[name] * np.exp(size * correlated_noise(rng, count, 0.5) + drawn)

    def share(name: str) -> np.ndarray:
        rates = np.clip(noisy(name, 0.03), 1e-9, 0.99)[:, None]
        return rng.binomial(8, rng.beta(2 * rates, 2 - 2 * rates, (count, groups))).mean(1) / 8

    correct, formed = share("correct"), share("format")
    # Where correctness alone falls, the format pays enough to hide it.
    bonus = (skill - levels["correct"]) * bool(fault and fault.level == "correct")
    scores = rng.binomial(500, levels["held out"]) / 500
    evaluated = set(np.linspace(count, 0, evaluations, endpoint=False).round().astype(int) - 1)
    return {
        "reward": correct + 0.2 * formed + bonus,
        "rewards/correct/mean": correct,
        "rewards/format/mean": formed,
        "frac_reward_zero_std": rng.binomial(groups, levels["tied"]) / groups,
        "completions/mean_length": noisy("length", 0.05, 0.4),
        "completions/clipped_ratio": share("truncated"),
        "entropy": noisy("entropy", 0.06, 0.3),
        "kl": noisy("kl", 0.4),
        "grad_norm": noisy("grad_norm", 0.4),
        "loss": 0.02 * correlated_noise(rng, count, 0.5),
        "eval_reward": [float(score) if at in evaluated else None for at, score in enumerate(scores)],
    }


# How pass rates may spread over `count` prompts.
SPREADS = {
    "beta": lambda rng, count: rng.beta(0.6, 0.9, count),
    "unsolvable": lambda rng, count: np.where(rng.random(count) < 0.3, 0, rng.beta(4, 3, count)),
    "two kinds": lambda rng, count: rng.choice([0.05, 0.7], count),
    "all alike": lambda rng, count: np.full(count, 0.2),
}


def history(path: Path, **curves: Iterable[float | None]) -> Path:
    """Write a trainer state with these curves from step 1. None leaves a figure out of its step."""
    rows = [dict(zip(curves, row, strict=True)) for row in zip(*curves.values(), strict=True)]
    logged = [{key: float(value) for key, value in row.items() if value is not None} for row in rows]
    path.write_text(json.dumps({"log_history": [row | {"step": at} for at, row in enumerate(logged, 1)]}))
    return path
