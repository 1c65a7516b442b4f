"""Naming the divergence between a student and a teacher from its gradient in the student's logits.

With S the student and T the teacher, each softened by a temperature, and M = b T + (1 - b) S, most
losses in use are a KL(T‖M) + (1 - a) KL(S‖M). At a = b that is the generalised Jensen-Shannon
divergence, at a = 1 or 0 a skewed KL. All arrays are pairs x vocabulary.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, softmax

from rl4llm.losses.script import Floats

_MATCH, _EXACT = 1e-3, 1e-8


def _descent(student: Floats, slope: Floats) -> Floats:
    """Minus the gradient in the logits, from a loss's derivative in the student's probabilities."""
    return np.asarray(-student * (slope - (student * slope).sum(-1, keepdims=True)))


def _reverse(s: Floats, t: Floats) -> Floats:
    return _descent(s, np.log(s / t))


def _to_mixture(s: Floats, t: Floats, a: float, b: float) -> Floats:
    m = b * t + (1 - b) * s
    return _descent(s, (1 - a) * np.log(s / m) - (1 - b) * (a * t + (1 - a) * s) / m)


_FAMILIES: dict[str, tuple[int, Callable[..., Floats], str]] = {
    "forward-kl": (0, lambda s, t: t - s, "the forward KL, KL(teacher‖student)"),
    "reverse-kl": (0, _reverse, "the reverse KL, KL(student‖teacher)"),
    "total-variation": (0, lambda s, t: _descent(s, np.sign(s - t)), "the total variation"),
    "squared-logits": (0, lambda s, t: np.log(t / s), "the squared difference of the logits"),
    "jsd": (1, lambda s, t, b: _to_mixture(s, t, b, b), "the Jensen-Shannon divergence with β {0:.3g}"),
    "mixed-kl": (
        1,
        lambda s, t, a: a * (t - s) + (1 - a) * _reverse(s, t),
        "a sum of both KLs, in which the forward one has a share of {0:.3g}",
    ),
    "skew-forward-kl": (
        1,
        lambda s, t, b: _to_mixture(s, t, 1, b),
        "KL(teacher‖M), with {0:.3g} of M the teacher",
    ),
    "skew-reverse-kl": (
        1,
        lambda s, t, b: _to_mixture(s, t, 0, b),
        "KL(student‖M), with {0:.3g} of M the teacher",
    ),
    "mismatched-jsd": (
        2,
        _to_mixture,
        "{0:.3g} of KL(teacher‖M) and the rest of KL(student‖M), with {1:.3g} of M the teacher",
    ),
}
"""Each name's number of weights between 0 and 1, its direction, and its description. Simplest first."""
NAMES = tuple(_FAMILIES)


@dataclass(frozen=True)
class Divergence:
    name: str
    weights: tuple[float, ...]
    temperature: float

    def __str__(self) -> str:
        softened = "" if self.temperature == 1 else f", at temperature {self.temperature:.3g}"
        return _FAMILIES[self.name][2].format(*self.weights) + softened


def identify(students: Floats, teachers: Floats, pushes: Floats) -> Divergence | None:
    """The simplest divergence that fits these directions about as well as any.

    `students` and `teachers` are log-probabilities. A fixed tolerance would not do: a Jensen-Shannon
    divergence with its mixture's weights exchanged is within 0.1% of a skewed KL at β = 0.1.
    """
    fits = []
    for softened, name in itertools.product((False, True), _FAMILIES):
        fits.append(_fitted(name, softened, students, teachers, _unit(pushes)))
        if fits[-1][0] < _EXACT:
            break
    enough = min(_MATCH, max(_EXACT, 10 * min(error for error, _ in fits)))
    return next((found for error, found in fits if error < enough), None)


def _unit(array: Floats) -> Floats:
    return np.asarray(array / np.linalg.norm(array, axis=-1, keepdims=True))


def _fitted(
    name: str, softened: bool, students: Floats, teachers: Floats, pushes: Floats
) -> tuple[float, Divergence]:
    count, direction, _ = _FAMILIES[name]

    def decoded(free: Floats) -> Divergence:
        temperature = float(np.exp(np.clip(free[-1], -2.5, 4))) if softened else 1.0
        return Divergence(name, tuple(expit(np.clip(free[:count], -9, 9)).tolist()), temperature)

    def errors(free: Floats) -> Floats:
        trial = decoded(free)
        s, t = (softmax(x / trial.temperature, axis=-1) for x in (students, teachers))
        return np.nan_to_num(_unit(direction(s, t, *trial.weights)) - pushes, nan=1.0).ravel()

    fits = []
    for start in itertools.product(*[(-1.5, 1.5)] * count, *[(0.5,)] * softened):
        free = least_squares(errors, start, method="lm", max_nfev=150).x if start else np.zeros(0)
        fits.append((float(np.abs(errors(free)).max()), decoded(free)))
    return min(fits, key=lambda fit: fit[0])
