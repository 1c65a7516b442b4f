"""Findings about the loss and its gradient."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtri

from rl4llm.diagnose.checks.base import CannotCheckError, Curves, Found, need, some
from rl4llm.diagnose.report.words import TITLES
from rl4llm.report.terminal import figure

_SPIKE = 10
_NEIGHBOURS = 41
# TRL logs NaN for a reward function that skips every response of a step, so its parts are not among these.
_WATCHED = ("loss", "grad_norm", "reward", "kl", "entropy")


def gradient_spike(curves: Curves) -> Iterator[Found]:
    """Ten times the nearby median, and beyond the run's own spread of log-norms."""
    norm = need(curves, "grad_norm", "the gradient's norm", 10)
    # A step whose groups all tie has no gradient but the KL term's, and would make every other step a spike.
    norm = norm.where((norm.values > 0) & ~np.isin(norm.steps, _tied_steps(curves)))
    if len(norm) < 10:
        raise CannotCheckError("needs 10 logged steps with a gradient")
    logs = np.log(norm.values)
    usual = np.median(logs)
    if len(logs) > _NEIGHBOURS:
        usual = np.median(sliding_window_view(np.pad(logs, _NEIGHBOURS // 2, "symmetric"), _NEIGHBOURS), 1)
    excess = logs - usual
    spread = np.quantile(excess, 0.8) / ndtri(0.8)
    spikes = excess > max(np.log(_SPIKE), -ndtri(0.01 / len(logs)) * spread)
    if spikes.any():
        steps, worst = norm.steps[spikes], int(excess.argmax())
        evidence = (
            f"The gradient's norm is {figure(norm.values[worst])} at step {norm.steps[worst]}, "
            f"{figure(np.exp(excess[worst]), digits=3)} times that of the steps around it."
        )
        yield Found(
            steps[0],
            steps[-1],
            "grad_norm",
            f"{evidence} It spikes at {some(steps)}." if len(steps) > 1 else evidence,
            "A lone spike that clipping absorbs does no harm. If the reward or KL moves with it, read that "
            "step's responses, and look for a sampler that differs from the policy.",
        )


def _tied_steps(curves: Curves) -> list[int]:
    ties = (("no_signal_share", 1), ("reward_std", 0))
    return [
        step
        for name, tie in ties
        if name in curves
        for step in curves[name].steps[curves[name].values == tie]
    ]


def non_finite(curves: Curves) -> Iterator[Found]:
    watched = {name: curves[name] for name in _WATCHED if name in curves}
    bad = {name: curve.steps[~np.isfinite(curve.values)] for name, curve in watched.items()}
    bad = dict(
        sorted(((name, steps) for name, steps in bad.items() if len(steps)), key=lambda item: item[1][0])
    )
    if not bad and not {"loss", "grad_norm"} & watched.keys():
        raise CannotCheckError("neither the loss nor the gradient's norm is logged")
    if bad:
        where = "; ".join(f"{TITLES[name]} at {some(steps, 3)}" for name, steps in bad.items())
        yield Found(
            min(steps[0] for steps in bad.values()),
            max(steps[-1] for steps in bad.values()),
            next(iter(bad)),
            f"NaN or infinite: {where}.",
            "In float16 a few early gradients overflow by design. Otherwise look for a batch with every "
            "token masked, a reward of NaN, or a division by a zero spread; `rl4llm audit` tries these on a "
            "loss.",
        )


def loss_note(curves: Curves) -> str | None:
    """Whether a loss of zero is the normal kind."""
    loss = curves["loss"].finite() if "loss" in curves else None
    if loss is None or not len(loss) or (near := np.abs(loss.values) < 1e-3).mean() < 0.3:
        return None
    seen = f"The loss is within 0.001 of zero on {near.sum():,} of {len(loss):,} logged steps."
    reason = "a group's advantages add up to zero, so the loss can be zero while its gradient is not"
    if "grad_norm" not in curves:
        return f"{seen} That alone is normal: {reason}."
    norms = curves["grad_norm"].values
    if (norms > 0).mean() > 0.1:
        return f"{seen} That is normal: {reason} ({(norms > 0).mean():.0%} of steps have one)."
    return f"{seen} Here that is not normal: {1 - (norms > 0).mean():.0%} of steps have no gradient either."
