"""Runs whose truth is known, for calibrating `rl4llm diagnose`."""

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
