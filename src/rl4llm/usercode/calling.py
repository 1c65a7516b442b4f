"""Calling a user's function with the inputs that it names. Whatever goes wrong is one line."""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from rl4llm.errors import UsageError, unknown
from rl4llm.usercode.loading import describe

# What a failing function may raise. Ctrl-C is not its fault.
FAILURES = (Exception, SystemExit)


def is_module(function: object) -> bool:
    """Whether it is a torch module, found without importing torch."""
    return any(each.__module__ == "torch.nn.modules.module" for each in type(function).__mro__)


def _every_parameter(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function.forward if is_module(function) else function).parameters
    except (TypeError, ValueError):
        raise UsageError(
            f"{function!r} is not a Python function, so its inputs have no names: "
            "wrap it in a function of your own"
        ) from None


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A function's named parameters, or those of a torch module's `forward`."""
    every = _every_parameter(function).values()
    return {each.name: each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def takes_any(function: Callable[..., Any]) -> bool:
    """Whether it has `**kwargs`."""
    return any(each.kind is each.VAR_KEYWORD for each in _every_parameter(function).values())


def file_of(function: Any) -> str | None:
    """The file of the code that runs, behind any decorator, `partial`, method or instance."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function) and not hasattr(function, "__wrapped__"):
        function = getattr(type(function), "forward" if is_module(function) else "__call__", None)
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", None)


def failure(error: BaseException, function: Any) -> str:
    """What a function raised, as one line that ends with the line of its file where that happened."""
    return describe(error, file_of(function))


def brief(value: Any) -> str:
    """An input or a result, short enough for a message."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "fiub":
        return f"[{', '.join(f'{each:.4g}' for each in value[:16])}{', ...' if len(value) > 16 else ''}]"
    shown = " ".join(repr(value).split())
    return shown if len(shown) <= 100 else f"{shown[:48]} ... {shown[-47:]}"


def as_numbers(result: Any) -> np.ndarray | None:
    """A result as an array of real numbers, or None if it is no such thing."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.is_tensor(result) and not result.requires_grad:
        result = result.double().cpu() if result.is_floating_point() else result.cpu()
    try:
        array = np.asarray(result)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "fiub" else None


@dataclass(frozen=True, eq=False)
class UserFunction:
    """A function, and what each of its parameters receives. Get one from `bind`.

    Attributes:
        name: how messages call it.
        settings: the user's own values for some parameters.
        wiring: the input that each other parameter receives, if it receives one.
    """

    function: Callable[..., Any]
    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    wiring: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return parameters_of(self.function)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """Those that it asks for, in the order of its parameters."""
        return tuple(dict.fromkeys(self.wiring.values()))

    @cached_property
    def _positional(self) -> list[inspect.Parameter]:
        return [each for each in self.parameters.values() if each.kind is each.POSITIONAL_ONLY]

    def given(self, *names: str) -> Any:
        """The user's own value, set or default, of the first of these parameters that has one."""
        for name in names:
            if name in self.settings:
                return self.settings[name]
            if name in self.parameters and self.parameters[name].default is not inspect.Parameter.empty:
                return self.parameters[name].default
        return None

    def unguarded(self, inputs: Mapping[str, Any]) -> Any:
        """Its result for these inputs, by name. What it raises is passed on as it is."""
        arguments = {**self.settings, **{key: inputs[name] for key, name in self.wiring.items()}}
        placed = [arguments.pop(each.name, each.default) for each in self._positional]
        return self.function(*placed, **arguments)

    def __call__(self, inputs: Mapping[str, Any], context: Callable[[], str] = str) -> Any:
        """Its result for these inputs, by name. They are not copied.

        Args:
            context: gives the end of the message if it fails, such as " for rewards [0, 1]".

        Raises:
            UsageError: "NAME raised ERROR (line N)" and the context.
        """
        try:
            return self.unguarded(inputs)
        except FAILURES as error:
            raise UsageError(f"{self.name} raised {failure(error, self.function)}{context()}") from error


def bind(
    function: Any,
    name: str,
    inputs: Collection[str] | Mapping[str, str],
    settings: Mapping[str, Any] | None = None,
    *,
    replaceable: Collection[str] = (),
    unnamed: Callable[[str, int], str | None] | None = None,
) -> UserFunction:
    """Match a function's parameters with the inputs on offer and the user's settings.

    Args:
        function: anything that can be called; a torch module is read by its `forward`.
        name: how messages call it.
        inputs: the names on offer, or a mapping from each accepted spelling to the input that it means.
        settings: values for other parameters. Any name will do if it has `**kwargs`.
        replaceable: inputs whose place a setting may take.
        unnamed: called with the name and place of a parameter that has no input, setting or default. It gives
            the input to pass, or None for the usual error, or raises a better one.

    Raises:
        UsageError: for a setting that it does not take, or a parameter that nothing supplies.
    """
    if inspect.isclass(function) or not callable(function):
        what = "a class" if inspect.isclass(function) else f"a {type(function).__name__}"
        raise UsageError(f"{name} is {what}: name a function, or an instance that can be called")
    meaning = inputs if isinstance(inputs, Mapping) else {each: each for each in inputs}
    parameters, settings = parameters_of(function), dict(settings or {})
    wiring = {
        key: meaning[key]
        for key in parameters
        if key in meaning and not (key in settings and key in replaceable)
    }
    for key in settings:
        if key in wiring or (key not in parameters and not takes_any(function)):
            raise unknown(f"option of {name},", key, [each for each in parameters if each not in wiring])
    for place, (key, parameter) in enumerate(parameters.items()):
        if key in wiring or key in settings or parameter.default is not parameter.empty:
            continue
        if unnamed is None or (found := unnamed(key, place)) is None:
            hint = f"Rename it, wrap the function, or pass --set {key}=VALUE."
            raise unknown(f"parameter of {name},", key, dict.fromkeys(meaning.values()), hint)
        wiring[key] = found
    return UserFunction(function, name, settings, {key: wiring[key] for key in parameters if key in wiring})
