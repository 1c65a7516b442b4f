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
from rl4llm.losses.binding import EMPTY, Binding
from rl4llm.losses.estimator import Loss
from rl4llm.losses.target import Feature, Target
from rl4llm.tasks.catalogue import make_task
from rl4llm.usercode.calling import is_module, parameters_of
from rl4llm.usercode.state import untouched


def _recipe(code: Any, name: str, settings: Mapping[str, Any]) -> resolver.Recipe | None:
    binding = Binding.of(code, name, settings)
    if not _is_for_torch(code, binding, settings):
        return None
    given = {*INPUTS, "advantages", "token_advantages", "logits", "total_tokens"}
    takes_advantages = any(
        slot.input in ("advantages", "token_advantages", "values") for slot in binding.slots
    )
    return resolver.Recipe(
        name,
        partial(_of_function, code, name),
        frozenset({"separable", *(slot.name for slot in binding.slots if slot.key not in given)}),
        resolver.WHOLE_LOSS if takes_advantages else resolver.SHARED,
        open_ended=binding.takes_any,
    )


def _is_for_torch(function: Callable[..., Any], binding: Binding, options: Mapping[str, Any]) -> bool:
    """Whether it takes tensors rather than NumPy arrays. Where its parameters do not say, it is tried."""
    if binding.method or is_module(function):
        return True
    named = parameters_of(function)
    unset = {name for name, each in named.items() if each.default is each.empty} - {*INPUTS, *options}
    differentiable, imported = "logprobs" in named, _imports_torch(function)
    # The inputs that it needs under other spellings, or inside an object, as no NumPy advantage can.
    needed = {slot.input for slot in binding.slots if slot.default is EMPTY} - {*named, None, "rewards"}
    if "logits" in unset or needed & {"logprobs", "logits"}:
        return True
    if unset and needed and (differentiable or imported or len(needed) > 1):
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


def _of_function(function: Callable[..., Any], name: str, options: dict[str, Any]) -> Loss:
    _require_torch(name)
    from rl4llm.losses.call import Call
    from rl4llm.losses.function_code import FunctionCode

    declared = is_marked(function, "separable")
    if "separable" in options and "separable" not in parameters_of(function):
        declared = flag("separable", options.pop("separable"))
    call = Call.of(function, name, options)
    for option in call.settings.keys() & {"group_size", *["temperature"] * call.names("logits")}:
        raise UsageError(f"{name} is given {option} by the engine: leave out --set {option}")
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
