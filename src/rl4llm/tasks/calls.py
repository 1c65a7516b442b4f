"""Calling the functions that define a user's task. A failure, a bad result or chance names its cause."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from rl4llm.core.arrays import LOG_ZERO, Array
from rl4llm.errors import UsageError
from rl4llm.usercode.calling import FAILURES, brief, failure
from rl4llm.usercode.chance import Dice, fresh_entropy

T = TypeVar("T")
MAX_OUTCOMES = 10_000
# Calls are confirmed in batches of the first size. The first few are also repeated at once.
_BATCH, _REPEATED = 20_000, 500
_ADDRESS = re.compile(r" at 0x\w+")
_DECLARE = {
    "reward": "return its mean, or list the outcomes with their chances through rl4llm.multi_turn_task",
    "step": "return every outcome instead, as a list of (chance, state, reward)",
    "respond": "return every outcome instead, as a list of (chance, reply, reward, done)",
    "reference": "return the probabilities themselves, from a generator seeded inside it if need be",
}


class BadResult(Exception):
    """What is wrong with a result, as the rest of a sentence that starts with the call."""


class Checked(Generic[T]):
    """A user's function whose results go through `read`. Call `confirm` after the last call.

    Every call is made again later, while the random generators are watched. A function that fills a cache
    from a generator, or seeds one from its arguments, moves nothing the second time and passes.
    """

    def __init__(self, role: str, function: Callable[..., Any], read: Callable[[Any], T]) -> None:
        if not callable(function):
            raise UsageError(f"{role} must be a function, not {type(function).__name__}")
        self.role, self.function, self.read = role, function, read
        self._made: list[tuple[tuple[Any, ...], T]] = []
        self._count = 0
        self._built_in = getattr(function, "__module__", None) == "rl4llm.tasks.agents"

    def __call__(self, *args: Any) -> T:
        result = self._once(args)
        if self._built_in:
            return result
        self._count += 1
        if self._count <= _REPEATED and not _same(self._once(args), result):
            raise self._random(args)
        self._made.append((args, result))
        if len(self._made) >= _BATCH:
            self.confirm()
        return result

    def _once(self, args: tuple[Any, ...]) -> T:
        try:
            return self.read(self.function(*args))
        except BadResult as problem:
            raise UsageError(f"{self._shown(args)} {problem}") from None
        except FAILURES as error:
            raise UsageError(f"{self._shown(args)} failed: {failure(error, self.function)}") from error

    def confirm(self) -> None:
        """Refuse the function if any call since the last time was random."""
        calls, self._made = self._made, []
        if not self._draws(calls):
            return
        while len(calls) > 1:
            first, second = calls[: len(calls) // 2], calls[len(calls) // 2 :]
            calls = first if self._draws(first) else second
        raise self._random(calls[0][0])

    def _draws(self, calls: Sequence[tuple[tuple[Any, ...], T]]) -> bool:
        dice = Dice(self.function)
        with fresh_entropy() as asked:
            for args, result in calls:
                if not _same(self._once(args), result):
                    raise self._random(args)
        return bool(asked) or dice.rolled

    def _random(self, args: tuple[Any, ...]) -> UsageError:
        return UsageError(
            f"{self._shown(args)} is random, and an exact sum would freeze one draw: {_DECLARE[self.role]}"
        )

    def _shown(self, args: tuple[Any, ...]) -> str:
        return f"{self.role}{brief(args)}"


def _same(left: Any, right: Any) -> bool:
    """Equal, or alike but for the addresses of states whose class has no `__eq__`."""
    return left == right or _ADDRESS.sub("", repr(left)) == _ADDRESS.sub("", repr(right))


def finite(value: Any) -> float:
    if value is None or not math.isfinite(number := float(value)):
        raise BadResult("returned None, NaN or infinity: return finite numbers")
    return number


def numbers(result: Any) -> tuple[float, ...]:
    """One number or several."""
    array = np.asarray(result, dtype=float)
    if array.ndim > 1 or not array.size:
        raise BadResult(f"returned shape {array.shape}: return one number, or a flat list of them")
    return tuple(map(finite, array.ravel().tolist()))


def outcomes(result: Any, form: str, sizes: tuple[int, ...]) -> list[tuple[Any, ...]]:
    """Those with a chance above 0 of a list of (chance, ...) tuples, with the chances adding to exactly 1."""
    try:
        listed = [tuple(each) for each in islice(result, MAX_OUTCOMES + 1)]
    except TypeError:
        if isinstance(result, Iterator):
            raise
        listed = []
    if not listed or any(len(each) not in sizes for each in listed):
        raise BadResult(f"returned {brief(result)}: return {form}")
    if len(listed) > MAX_OUTCOMES:
        raise BadResult(
            f"returned more than {MAX_OUTCOMES:,} outcomes, the limit: merge those that are alike"
        )
    chances = [finite(each[0]) for each in listed]
    total = math.fsum(chances)
    if min(chances) < 0:
        raise BadResult(f"returned a chance of {min(chances):g}: chances run from 0 to 1")
    if abs(total - 1) > 1e-6:
        raise BadResult(f"returned chances that add to {total:.7g}, not 1: list every outcome once")
    return [(chance / total, *each[1:]) for chance, each in zip(chances, listed, strict=True) if chance]


class Reference:
    """A user's `reference`, or a uniform one for None."""

    def __init__(self, function: Callable[..., Any] | None, vocab: int) -> None:
        self.vocab = vocab
        self._checked = None if function is None else Checked("reference", function, self._read)

    def _read(self, result: Any) -> tuple[float, ...]:
        probs = numbers(result)
        if len(probs) != self.vocab or min(probs) < 0 or abs(sum(probs) - 1) > 1e-6:
            raise BadResult(f"must return {self.vocab} probabilities that sum to 1, not {brief(list(probs))}")
        return probs

    def __call__(self, *args: Any) -> Sequence[float]:
        """The probabilities, up to a factor."""
        return (1.0,) * self.vocab if self._checked is None else self._checked(*args)

    def logits(self, probs: Any) -> Array:
        """Of what the calls returned, once it is known that none was random."""
        if self._checked is not None:
            self._checked.confirm()
        probs = np.asarray(probs)
        return np.log(probs, out=np.full(probs.shape, LOG_ZERO), where=probs > 0)
