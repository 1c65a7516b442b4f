"""Torch losses and installed trainers, for the resolver. Torch is imported only when one is built."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from rl4llm.errors import UsageError, flag
from rl4llm.estimators.advantages.base import Advantage
from rl4llm.estimators.advantages.baselines import state_value
from rl4llm.estimators.advantages.group import Reward, Standardised
from rl4llm.estimators.advantages.stepwise import Gae
from rl4llm.estimators.inputs import INPUTS, LOSS_INPUTS, is_marked, is_module, parameters_of
from rl4llm.losses.estimator import Loss

NO_TORCH = "torch is not installed: run `pip install torch`"


def is_for_torch(function: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    """Whether it takes tensors rather than NumPy arrays. Where its parameters do not say, it is tried."""
    named = parameters_of(function)
    unset = {name for name, each in named.items() if each.default is each.empty} - {*INPUTS, *options}
    differentiable, imported = "logprobs" in named, _imports_torch(function)
    if is_module(function) or "logits" in unset:
        return True
    if unset & set(LOSS_INPUTS):
        return differentiable or (imported and len(named) > 1)
    if unset or not (differentiable or imported):
        return differentiable and imported
    rewards, tokens = np.arange(8) % 2.0, np.ones((8, 3))
    arrays = {
        "rewards": rewards,
        "lengths": np.full(8, 3),
        "reward_parts": rewards[:, None],
        "mask": tokens > 0,
    }
    whole = dict.fromkeys(("tokens", "turns", "states", "observations"), np.zeros((8, 3), dtype=int))
    inputs = {name: (arrays | whole).get(name, -tokens).copy() for name in named if name in INPUTS}
    try:
        with np.errstate(all="ignore"):
            result = function(
                **inputs, **{name: options[name] for name in options.keys() & named.keys() - inputs.keys()}
            )
    except (Exception, SystemExit) as error:
        return isinstance(error, AttributeError | TypeError) or (differentiable and imported)
    return (
        differentiable
        and (isinstance(result, tuple | Mapping) or getattr(result, "ndim", 0) == 0)
        and not isinstance(result, list)
    )


def _imports_torch(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial):
        function = function.func
    found = getattr(function, "__globals__", {}).values()
    return any(isinstance(each, ModuleType) and each.__name__.split(".")[0] == "torch" for each in found)


def takes_advantages(function: Callable[..., Any]) -> bool:
    return not parameters_of(function).keys().isdisjoint(("advantages", "token_advantages", "values"))


def takes_any(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


def of_function(function: Callable[..., Any], name: str, options: dict[str, Any]) -> Loss:
    _require_torch(name)
    from rl4llm.losses.call import Call
    from rl4llm.losses.function_code import FunctionCode

    declared = is_marked(function, "separable")
    if "separable" in options and "separable" not in parameters_of(function):
        declared = flag("separable", options.pop("separable"))
    for option in options.keys() & set(LOSS_INPUTS) & {"group_size", "total_tokens", "temperature"}:
        if option != "temperature" or "logits" in parameters_of(function):
            raise UsageError(f"{name} is given {option} by the engine: leave out --set {option}")
    call = Call.of(function, name, options)
    advantage: Advantage = Reward()
    if call.names("advantages", "token_advantages"):
        advantage = Standardised()
    elif call.names("values"):
        advantage = Gae(state_value)
    return Loss(advantage, code=FunctionCode(call, name), separable=declared)


def of_trainer(kind: str, name: str, options: dict[str, Any]) -> Loss:
    _require_torch(name)
    from rl4llm.losses.target import Feature
    from rl4llm.losses.target_code import TargetCode, trainer

    declared = flag("separable", options.pop("separable", False))
    code = TargetCode(partial(trainer, kind, options), name)
    critic = Feature.VALUES in code.traits.features
    return Loss(Gae(state_value) if critic else Reward(), code=code, separable=declared)


def _require_torch(name: str) -> None:
    if sys.modules.get("torch") is None and ("torch" in sys.modules or find_spec("torch") is None):
        raise UsageError(f"{name} is a torch loss, and {NO_TORCH}")
