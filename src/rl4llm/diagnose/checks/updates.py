"""Findings about the loss and its gradient."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import ndtri

from rl4llm.diagnose.checks.base import CannotCheckError, Found, Logged, check, some
from rl4llm.diagnose.columns import TITLES
from rl4llm.diagnose.results import Curve
from rl4llm.report.document import figure

_SPIKE = 10
_NEIGHBOURS = 41
# TRL logs NaN for a reward function that skips every response of a step, so its parts are not among these.
_WATCHED = ("loss", "grad_norm", "reward", "kl", "entropy")


@check(
    "gradient-spike",
    70,
    causes=(
        "a token that the sampler drew and the trainer finds very unlikely, so that a ratio or the KL term "
        "blows up",
        "a batch with very few unmasked tokens, or an outlying reward",
    ),
    advice="A lone spike that clipping absorbs (max_grad_norm in TRL, grad_clip in verl) does no harm. If "
    "the reward or KL moves with it, read that step's responses, and run `rl4llm diagnose --audit`.",
    peaks=True,
)
def gradient_spike(logged: Logged) -> Iterator[Found]:
    """A gradient's norm is ten times the median around it, and beyond the run's own spread."""
    norm = logged.need("grad_norm", 10)
    norm = norm.where(norm.values > 0)
    # A step whose groups all tie has no gradient but the KL term's, and would make every other step a spike.
    untied = ~np.isin(norm.steps, _tied_steps(logged.curves))
    if untied.sum() < 10:
        raise CannotCheckError("needs 10 logged steps with a gradient (run longer)")
    logs = np.log(norm.values[untied])
    usual = np.full(len(logs), np.median(logs))
    if len(logs) > _NEIGHBOURS:
        usual = median_filter(logs, _NEIGHBOURS)
    excess = np.log(norm.values) - np.interp(norm.steps, norm.steps[untied], usual)
    spread = np.quantile(excess[untied], 0.8) / ndtri(0.8)
    bar = max(np.log(_SPIKE), -ndtri(0.01 / len(logs)) * spread)
    spikes = excess > bar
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
        )
    elif bar > np.log(_SPIKE**2):
        raise CannotCheckError(
            f"the gradient's norm varies so widely that only a spike of {np.exp(min(bar, 30)):,.0f} times "
            "would show (use larger batches)"
        )
    elif excess.max() > np.log(2 * _SPIKE):
        raise CannotCheckError(
            f"the gradient's norm is {np.exp(excess.max()):.0f} times the usual at step "
            f"{norm.steps[excess.argmax()]}, but it varies widely throughout (use larger batches)"
        )
    logged.need_to_the_end("grad_norm")


def _tied_steps(curves: Mapping[str, Curve]) -> list[int]:
    ties = (("no_signal_share", 1), ("tied_at_least", 1), ("reward_std", 0))
    return [
        step
        for name, tie in ties
        if name in curves
        for step in curves[name].steps[curves[name].values == tie]
    ]


@check(
    "non-finite",
    90,
    causes=(
        "float16, in which a few early gradients overflow by design",
        "a batch with every token masked, a reward of NaN, or a division by a zero spread",
    ),
    advice="Use bfloat16 if you can. `rl4llm audit --strict` tries those batches on a loss or a trainer.",
)
def non_finite(logged: Logged) -> Iterator[Found]:
    """The loss, the gradient's norm, the reward, the KL or the entropy is NaN or infinite."""
    watched = {name: logged.curves[name] for name in _WATCHED if name in logged.curves}
    bad = {name: curve.steps[~np.isfinite(curve.values)] for name, curve in watched.items()}
    bad = dict(
        sorted(((name, steps) for name, steps in bad.items() if len(steps)), key=lambda item: item[1][0])
    )
    if not bad and not {"loss", "grad_norm"} & watched.keys():
        raise CannotCheckError(
            "neither the loss nor the gradient's norm is logged (log `loss` and `grad_norm`)"
        )
    if not bad and "non-finite" in logged.unknown:
        raise CannotCheckError(logged.unknown["non-finite"])
    if bad:
        where = "; ".join(f"{TITLES[name]} at {some(steps, 3)}" for name, steps in bad.items())
        yield Found(
            min(steps[0] for steps in bad.values()),
            max(steps[-1] for steps in bad.values()),
            next(iter(bad)),
            f"NaN or infinite: {where}.",
        )


def loss_note(curves: Mapping[str, Curve]) -> str | None:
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
