"""Torch losses as estimators. Importing this adds them to the resolver; torch waits until one is built."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from rl4llm.core.task import Task
from rl4llm.errors import UsageError, flag
from rl4llm.estimators import resolver
from rl4llm.estimators.advantages.base import Advantage
from rl4llm.estimators.advantages.baselines import state_value
from rl4llm.estimators.advantages.group import Reward, Standardised
from rl4llm.estimators.advantages.stepwise import Gae
from rl4llm.estimators.inputs import INPUTS, LOSS_INPUTS, is_marked
from rl4llm.losses.estimator import Loss
from rl4llm.losses.target import Feature, Target
from rl4llm.tasks.catalogue import make_task
from rl4llm.usercode.calling import is_module, parameters_of, takes_any
from rl4llm.usercode.state import untouched


def _recipe(function: Any, name: str, settings: Mapping[str, Any]) -> resolver.Recipe | None:
    if not is_for_torch(function, settings):
        return None
    given = {*INPUTS, "advantages", "token_advantages", "logits", "total_tokens"}
    return resolver.Recipe(
        name,
        partial(of_function, function, name),
        frozenset(parameters_of(function).keys() - given | {"separable"}),
        resolver.WHOLE_LOSS if takes_advantages(function) else resolver.SHARED,
        open_ended=takes_any(function),
    )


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
        with untouched(function), np.errstate(all="ignore"):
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
    loss = Loss(advantage, code=FunctionCode(call, name), separable=declared, name=name)
    return loss.with_span_on(_trial_task())


def of_target(opened: Callable[[], AbstractContextManager[Target]], name: str, separable: object) -> Loss:
    """A target, such as an installed trainer, which `opened` gives for as long as a `with` block lasts."""
    _require_torch(name)
    from rl4llm.losses.target_code import TargetCode

    code = TargetCode(opened, name)
    advantage = Gae(state_value) if Feature.VALUES in code.traits.features else Reward()
    loss = Loss(advantage, code=code, separable=flag("separable", separable), name=name)
    return loss.with_span_on(_trial_task())


@cache
def _trial_task() -> Task:
    """Its lengths and rewards vary within most groups, and from prompt to prompt."""
    return make_task("eos", vocab=3, length=4, targets=[0, 1], concentration=3.0)


def _require_torch(name: str) -> None:
    if sys.modules.get("torch") is None and ("torch" in sys.modules or find_spec("torch") is None):
        raise UsageError(f"{name} is a torch loss, and {resolver.NO_TORCH}")


resolver.FUNCTIONS.append(_recipe)
