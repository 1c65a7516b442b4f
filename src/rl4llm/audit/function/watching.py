"""What a function's gradient cannot show, seen in the torch operations that it runs."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rl4llm.losses.script import Outcome, Script

DRAWS = re.compile(
    r"rand(n|int|perm|om|range)?(_like)?_?|multinomial|bernoulli_?|dropout|(normal|uniform|exponential)_?"
    r"|choices?|shuffle|permutation|r?sample|default_rng|gumbel_softmax"
)
"""The names of what draws random numbers, in torch, NumPy and Python."""
_UNCHANGED, _ENOUGH, _MOST = 10, 24, 96
"""Draws: that show there is no noise, with nothing new that show all has been seen, and at the very most."""


class Operations(TorchFunctionMode):
    """Watches one call.

    Attributes:
        clips: it clamps something that has a gradient to a range such as a ratio's.
        mean_of_one: it sums along an axis that holds every token, and averages that one result as if each
            response had given one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.clips = self.mean_of_one = False
        self._per_row: list[tuple[torch.Tensor, bool]] = []
        """What was summed along a row, and whether it has been divided since."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if not (isinstance(result, torch.Tensor) and result.requires_grad and args):
            return result
        rest = (*args[1:], *(kwargs or {}).values())
        if name.startswith(("clamp", "clip")):
            self.clips |= any(isinstance(x, Real) and 0.05 < abs(float(x)) < 3 and x != 1 for x in rest)
        if result.numel() != 1:
            return result
        earlier = [divided for each, divided in self._per_row if any(each is x for x in args)]
        lone = isinstance(args[0], torch.Tensor) and args[0].ndim > 0 and args[0].numel() == 1
        if (name == "mean" and (earlier or lone)) or (name == "sum" and any(earlier)):
            self.mean_of_one = True
        elif earlier:
            self._per_row.append((result, any(earlier) or "div" in name))
        elif (
            name in ("sum", "mean")
            and args[0].numel() > 1
            and any(x in (-1, 1) for x in rest if type(x) is int)
        ):
            self._per_row.append((result, name == "mean"))
        return result


class _Unseeded(TorchFunctionMode):
    """Makes torch draw from its global generator, whatever generator the code passes."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return func(*args, **{key: x for key, x in (kwargs or {}).items() if key != "generator"})


def _ignoring(result: Any, *_: Any, **__: Any) -> Any:
    return result


@contextmanager
def _without_own_seeds() -> Iterator[None]:
    """Code that seeds itself alike on every call is as random as any: it only never shows it."""
    generator, dice = np.random.default_rng(0), random.Random(0)
    with ExitStack() as stack:
        for module, name, result in (
            (torch, "manual_seed", torch.default_generator),
            *((module, "seed", None) for module in (np.random, random)),
            (np.random, "default_rng", generator),
            (random, "Random", dice),
        ):
            stack.enter_context(mock.patch.object(module, name, partial(_ignoring, result)))
        stack.enter_context(_Unseeded())
        yield


def over_draws(run: Callable[[int], Outcome], script: Script) -> Outcome:
    """The outcome without its noise. `run` takes a seed.

    Where chance only drops or keeps each token, as in Clip-Cov, that is the outcome with all of them kept,
    and it is exact. Otherwise it is the mean over draws, with its standard error.
    """
    outcomes: list[Outcome] = []
    sizes = np.zeros((0, *script.mask.shape))
    since = 0
    with _without_own_seeds():
        while len(outcomes) < _MOST and since < (_UNCHANGED if since == len(outcomes) - 1 else _ENOUGH):
            outcomes.append(run(len(outcomes)))
            size = np.linalg.norm(outcomes[-1].gradient(script), axis=-1)
            if not np.isfinite(size).all():
                return outcomes[-1]
            since = since + 1 if (np.abs(sizes - size) <= 1e-5 * size + 1e-12).any(0).all() else 0
            sizes = np.concatenate([sizes, size[None]])
    two_valued = (
        np.isclose(sizes, sizes.max(0), 1e-5, 1e-12) | np.isclose(sizes, sizes.min(0), 1e-5, 1e-12)
    ).all()
    kept = (sizes.argmax(0), *np.indices(script.mask.shape))

    def joined(name: str) -> Any:
        parts = [getattr(each, name) for each in outcomes]
        return None if parts[0] is None else np.array(parts)[kept] if two_valued else np.mean(parts, axis=0)

    parts = {name: joined(name) for name in ("weights", "entropy_weights", "logit_gradient")}
    found = replace(outcomes[0], **parts)
    if two_valued:
        return found
    spread = np.linalg.norm(np.std([each.gradient(script) for each in outcomes], axis=0))
    size = max(float(np.linalg.norm(found.gradient(script))), 1e-300)
    return replace(found, noise=float(spread / np.sqrt(len(outcomes)) / size))
