"""Calling reward functions as TRL's GRPOTrainer does, on one prompt's completions at a time."""

import asyncio
import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.networks.text import is_a_chat
from rl4llm.planning.pool import Scores
from rl4llm.usercode.calling import FAILURES, as_numbers, brief, failure, is_module, parameters_of, takes_any
from rl4llm.usercode.loading import load_object

# The keys of a row's `drift` that are not rewards.
MEASURES = ("length", "truncated")
GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
# Columns that TRL keeps from a reward.
_WITHHELD = ("prompt", "completion", "completion_ids")


class RewardError(UsageError):
    """A reward failed on a prompt.

    Attributes:
        pool: the prompts that were drawn before it.
    """

    pool: Any = None


class Rewards:
    """The user's functions, by name. Use it as a context, which closes the loop of any that are async."""

    def __init__(self, given: Any) -> None:
        if isinstance(given, Mapping):
            pairs = [(str(name), _function(each)) for name, each in given.items()]
        else:
            several = (
                given
                if isinstance(given, Iterable) and not isinstance(given, str) and not callable(given)
                else [given]
            )
            pairs = [(_name(function), function) for function in map(_function, several)]
        if not pairs:
            raise UsageError("there is no reward: give a function of completions, as TRL takes")
        self.functions: dict[str, Callable[..., Any]] = {}
        for name, function in pairs:
            name = f"{name} reward" if name in MEASURES else name
            unused = (name if count == 1 else f"{name} #{count}" for count in range(1, len(pairs) + 1))
            self.functions[next(each for each in unused if each not in self.functions)] = function
        # One loop for all calls, since a client is tied to the loop that first used it. It has its own
        # thread, since a notebook's is already running a loop.
        self._thread, self._runner = ThreadPoolExecutor(1), asyncio.Runner()

    def __enter__(self) -> "Rewards":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.submit(self._runner.close)
        self._thread.shutdown(wait=False)

    @property
    def columns(self) -> list[str]:
        """The columns that the functions name."""
        named = (key for function in self.functions.values() for key in parameters_of(function))
        return [key for key in dict.fromkeys(named) if key not in GIVEN]

    def check_columns(self, columns: Iterable[str]) -> None:
        """Refuse a parameter that nothing will supply, before the model is loaded."""
        own = [each for each in columns if each not in _WITHHELD]
        for name, function in self.functions.items():
            for key, parameter in parameters_of(function).items():
                if parameter.default is parameter.empty and key not in (*GIVEN, *own):
                    has = f"the columns {', '.join(own)}" if own else "no other column"
                    raise UsageError(
                        f"the reward {name} takes {key!r}, and the prompts have {has}: add that column, or "
                        f"choose from {', '.join(GIVEN[:3])}, which are lists"
                    )

    def __call__(
        self, row: Mapping[str, Any], place: str, ids: Sequence[Sequence[int]], texts: Sequence[str]
    ) -> Scores:
        """Every reward of these completions of one row's prompt. `place` names it in a message."""
        chat, scores = is_a_chat(row["prompt"]), {}
        for name, function in self.functions.items():
            # Each function gets its own copies, which it may change.
            columns = {key: value for key, value in row.items() if key not in _WITHHELD} | {
                "prompts": row["prompt"]
            }
            inputs: dict[str, Any] = {key: [_copy(value) for _ in ids] for key, value in columns.items()}
            inputs |= {
                "completions": [[{"role": "assistant", "content": text}] if chat else text for text in texts],
                "completion_ids": [list(each) for each in ids],
                "trainer_state": SimpleNamespace(global_step=0, max_steps=1, epoch=0.0, log_history=[]),
                "log_extra": _ignore,
                "log_metric": _ignore,
            }
            if not takes_any(function):
                inputs = {key: inputs[key] for key in parameters_of(function) if key in inputs}
            where = f"on {place}, {brief(row['prompt'])}"
            try:
                result = function(**inputs)
                if inspect.isawaitable(result):
                    result = self._thread.submit(self._runner.run, _awaited(result)).result()
                result = list(result) if inspect.isgenerator(result) or isinstance(result, map) else result
            except FAILURES as error:
                raise RewardError(f"the reward {name} raised {failure(error, function)} {where}") from error
            scores[name] = _checked(result, texts, f"the reward {name} returned", where)
        return scores


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Stands for TRL's logging."""


def _copy(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _function(given: Any) -> Callable[..., Any]:
    found = load_object(given) if isinstance(given, str) else given
    if is_module(found) or inspect.isclass(found) or not callable(found):
        what = (
            "a model"
            if is_module(found)
            else "a class"
            if inspect.isclass(found)
            else f"a {type(found).__name__}"
        )
        raise UsageError(
            f"the reward {given if isinstance(given, str) else _name(found)} is {what}: give a function that "
            "takes completions and returns a number for each"
        )
    return found


def _name(function: Any) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _checked(result: Any, texts: Sequence[str], start: str, where: str) -> list[float | None]:
    sized = (
        hasattr(result, "__len__")
        and getattr(result, "ndim", 1) > 0
        and not isinstance(result, str | Mapping)
    )
    if not sized or len(result) != len(texts):
        what = f"{len(result)} value{'s' * (len(result) != 1)}" if sized else brief(result)
        raise RewardError(
            f"{start} {what} for {len(texts)} completions {where}: return a list with one number for each"
        )
    values: list[float | None] = []
    for value, text in zip(result, texts, strict=True):
        number = None if value is None else as_numbers(value.detach() if hasattr(value, "detach") else value)
        if value is not None and (number is None or number.size != 1 or not math.isfinite(number.item())):
            shown = (
                "NaN"
                if number is not None and number.size == 1 and math.isnan(number.item())
                else brief(value)
            )
            raise RewardError(
                f"{start} {shown} for the completion {brief(text)} {where}: return a finite number, or None "
                "where the reward does not apply"
            )
        values.append(None if number is None else float(number.item()))
    return values
