"""Runs whose truth is known, for calibrating `rl4llm diagnose`."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy.signal import lfilter


def correlated_noise(rng: np.random.Generator, count: int, decay: float, slow: float = 1.0) -> np.ndarray:
    """Variance 1, of which the share `slow` is a stationary AR(1) process and the rest is white."""
    shocks = rng.normal(size=count) * np.sqrt(1 - decay**2)
    shocks[0] = rng.normal()
    return np.sqrt(slow) * lfilter([1], [1, -decay], shocks) + np.sqrt(1 - slow) * rng.normal(size=count)


def healthy_run(rng: np.random.Generator, count: int) -> dict[str, np.ndarray | list[float | None]]:
    """Every curve of a run that learns and has nothing wrong with it, under TRL's names."""
    time = np.linspace(0, 1, count)
    skill = 0.7 - 0.45 * np.exp(-4 * time)

    def noise(size: float) -> np.ndarray:
        return size * correlated_noise(rng, count, 0.5)

    scores = skill + noise(0.01)
    return {
        "reward": skill + noise(0.04),
        "frac_reward_zero_std": rng.binomial(16, 0.3, count) / 16,
        "completions/mean_length": (200 + 30 * time) * np.exp(noise(0.08)),
        "completions/clipped_ratio": rng.binomial(64, 0.03, count) / 64,
        "entropy": (0.9 - 0.35 * time) * np.exp(noise(0.08)),
        "kl": 0.04 * time * np.exp(noise(0.4)),
        "grad_norm": 0.4 * np.exp(noise(0.4)),
        "loss": noise(0.02),
        "eval_reward": [None if step % 10 else float(score) for step, score in enumerate(scores, 1)],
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
