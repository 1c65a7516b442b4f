"""Losses on preference pairs, each a function of the margin Δ = log-ratio(chosen) − log-ratio(other)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit

from rl4llm.audit.findings import gap, scale
from rl4llm.audit.identity.model import MATCH, Identity, Observed, no_match, observe, shortest
from rl4llm.audit.subject import Subject
from rl4llm.audit.trials import batches
from rl4llm.losses.script import Floats, Script

# Minus each loss's derivative in Δ, from β and the label smoothing.
_PULLS: dict[str, Callable[[Floats, float, float], Floats]] = {
    "dpo": lambda margin, beta, _: beta * expit(-beta * margin),
    "ipo": lambda margin, beta, _: 1 / beta - 2 * margin,
    "hinge": lambda margin, beta, _: np.where(beta * margin < 1, beta, 0.0),
    "dpo with label smoothing": lambda margin, beta, share: beta * (expit(-beta * margin) - share),
}
NAMES = ("dpo", "ipo", "hinge")


def _predict(script: Script, name: str, per_token: bool, beta: float, smoothing: float) -> Floats:
    shares = script.mask / (script.mask.sum(1, keepdims=True) if per_token else 1)
    ratios = ((script.logprobs() - script.logprobs("ref")) * shares).sum(1)
    pull = _PULLS[name](ratios[::2] - ratios[1::2], beta, smoothing)
    return np.asarray(np.stack([pull, -pull], axis=1).reshape(-1, 1) * shares / len(pull))


def _observed(subject: Subject, seed: int) -> list[Observed]:
    staged = []
    for place, (pairs, spread) in enumerate(((4, 0.5), (2, 2.0), (8, 6.0))):
        lengths = np.random.default_rng(seed + place).integers(2, 12, (pairs, 2)).tolist()
        script = subject.batch(pairs, 2, lengths=lengths, seed=seed + place)
        staged.append(batches.shifted(script, ref=-np.abs(batches.noise(script, spread, seed + place))))
    return observe(subject, staged, whole=True)


def _fit(observed: list[Observed], name: str, per_token: bool) -> tuple[float, float, float]:
    """β, the smoothing, and the overall factor."""
    target = np.concatenate([weights.ravel() for _, weights in observed])

    def predicted(x: Floats) -> Floats:
        return np.concatenate([_predict(s, name, per_token, np.exp(x[0]), x[1]).ravel() for s, _ in observed])

    def errors(x: Floats) -> Floats:
        return (predicted(x) * scale(target, predicted(x)) - target) / np.linalg.norm(target)

    if name == "hinge":  # flat in β but for the factor, which is therefore taken to be 1
        script, weights = observed[0]
        unit = np.abs(_predict(script, name, per_token, 1e-9, 0.0)) / 1e-9
        beta = float(np.max(np.abs(weights[script.mask]) / unit[script.mask]))
        return shortest(beta, 1e-5 * beta), 0, 1
    fits = [least_squares(errors, [start, 0.0], bounds=([-12, -1], [6, 1]), gtol=1e-14) for start in (-3, 0)]
    x = min(fits, key=lambda found: found.cost).x
    beta, smoothing = float(np.exp(x[0])), round(float(x[1]), 4)
    beta = shortest(beta, 2e-5 * beta)
    factor = scale(target, predicted(np.array([np.log(beta), smoothing])))
    return beta, smoothing, shortest(factor, 2e-5 * abs(factor))


def identify(subject: Subject) -> Identity:
    observed, fresh = _observed(subject, 0), _observed(subject, 100)
    found = []
    for name in _PULLS:
        for per_token in (False, True):
            beta, smoothing, factor = _fit(observed, name, per_token)
            residual = max(
                gap(factor * _predict(s, name, per_token, beta, smoothing), w) for s, w in observed + fresh
            )
            constants = {"scale": factor, "beta": beta}
            constants |= {"label_smoothing": smoothing} if "smoothing" in name else {}
            spelling = f"{name}(beta={beta:.6g})" + " on log-ratios per token" * per_token
            if residual <= MATCH:
                times = "" if factor == 1 else f"{factor:.4g} times "
                return Identity(times + spelling, (spelling,), None, residual, constants)
            found.append((residual, spelling))
    residual, nearest = min(found)
    nearest = nearest if residual < 0.1 else nearest.partition("(")[0]  # such a β would mean nothing
    return Identity(no_match(nearest, residual), (), nearest, residual)
