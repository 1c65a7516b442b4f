"""A user's NumPy function of one group, as an advantage."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError, unknown
from rl4llm.estimators.advantages.base import Advantage, Structure
from rl4llm.estimators.batch import OPTIONAL_INPUTS, Batch, Group
from rl4llm.estimators.inputs import (
    INPUTS,
    LOSS_INPUTS,
    OTHER_NAMES,
    POLICY_INPUTS,
    RATIO_INPUTS,
    RESPONSE_INPUTS,
    file_of,
    is_marked,
    parameters_of,
)
from rl4llm.usercode.loading import describe


@dataclass(frozen=True, eq=False)
class Function(Advantage):
    """Calls `function` once per group, on copies, and checks what it returns."""

    function: Callable[..., Any]
    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    # The input that each parameter receives.
    wiring: dict[str, str] = field(init=False)
    positional: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        parameters = parameters_of(self.function)
        wiring = {name: name for name in parameters if name in INPUTS}
        for name in self.settings:
            if name in wiring or name not in parameters:
                raise unknown(f"option of {self.name},", name, parameters.keys() - wiring.keys())
        for place, (name, parameter) in enumerate(parameters.items()):
            if name in wiring or name in self.settings or parameter.default is not parameter.empty:
                continue
            if name in (*LOSS_INPUTS, *RATIO_INPUTS):
                owner = "a torch loss" if name in LOSS_INPUTS else "a --ratio rule"
                raise UsageError(
                    f"{self.name} takes {name!r}, an input of {owner}, which it is not: "
                    f"name it rewards if that is what it is, or choose from {', '.join(INPUTS)}"
                )
            near = difflib.get_close_matches(name, INPUTS, n=1)
            if (
                place == 0
                and "rewards" not in wiring
                and near in ([], ["rewards"])
                and name not in OTHER_NAMES
            ):
                wiring[name] = "rewards"
                continue
            fix = f"did you mean {near[0]}? Otherwise" if near else f"it can name {', '.join(INPUTS)};"
            raise UsageError(
                f"{self.name} takes {name!r}, which is no input: {fix} pass it with --set {name}=VALUE"
            )
        if not wiring:
            raise UsageError(f"{self.name} takes no input: give it a parameter named rewards")
        positional = (name for name in wiring if parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY)
        object.__setattr__(self, "wiring", wiring)
        object.__setattr__(self, "positional", tuple(positional))

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self.wiring.values())

    @property
    def per_response(self) -> bool:
        """Whether it reads nothing about single tokens."""
        return all(name in RESPONSE_INPUTS for name in self.inputs)

    @cached_property
    def structure(self) -> Structure:
        named, symmetric = set(self.inputs), is_marked(self.function, "symmetric")
        reads = named | {"logprobs"} if named & POLICY_INPUTS.keys() else named
        return Structure(
            reads=OPTIONAL_INPUTS & reads,
            separable=is_marked(self.function, "separable")
            or (symmetric and named <= {"rewards", "lengths"}),
            classes=tuple({"rewards", *named}) if self.per_response else (),
            symmetric=symmetric,
            code=(self.function,),
        )

    def of_group(self, group: Group) -> Array:
        """For groups of shape (group, member). A last axis is added if it weighs each token apart."""
        parts = group.rewards[..., None] if group.parts is None else group.parts
        inputs = {"rewards": group.rewards, "lengths": group.lengths.astype(int), "reward_parts": parts}
        results = self.apply(inputs, group.longest)
        return results if results.shape[-1] > 1 else results[..., 0]

    def __call__(self, batch: Batch) -> Array:
        lead = batch.rewards.ndim - 1
        arrays = {name: _input(batch, name) for name in {*self.inputs, "rewards", "lengths"}}
        groups = {name: array.reshape(-1, *array.shape[lead:]) for name, array in arrays.items()}
        return self.apply(groups, batch.mask.shape[-1]).reshape(*batch.rewards.shape, -1)

    def apply(self, groups: Mapping[str, Array], longest: int) -> Array:
        """The results for inputs of shape (group, member, ...), as (group, member, 1 or `longest`)."""
        rewards, lengths = groups["rewards"], groups["lengths"]
        # One copy for all groups: each call gets a row of its own to edit.
        copies = {parameter: np.array(groups[name]) for parameter, name in self.wiring.items()}
        results = np.zeros((*rewards.shape, 1))
        with np.errstate(all="ignore"):
            for index in range(len(rewards)):
                result = self._one(
                    {parameter: array[index] for parameter, array in copies.items()}, rewards[index]
                )
                if result.shape == rewards.shape[1:]:
                    results[index] = result[:, None]
                    continue
                self._check_per_token(result, lengths[index], longest)
                if results.shape[-1] != longest:
                    results = results.repeat(longest, axis=-1)
                results[index, :, : result.shape[1]] = result
        if results.shape[-1] > 1:
            results[np.arange(longest) >= lengths[..., None]] = 0.0
        broken = ~np.isfinite(results).all((1, 2))
        if broken.any():
            raise UsageError(
                f"{self.name} returned NaN or infinity for rewards {brief(rewards[broken.argmax()])}: "
                "guard its divisions, for example with a small epsilon"
            )
        return results

    def _one(self, inputs: dict[str, Array], rewards: Array) -> Array:
        try:
            result = self.function(*[inputs.pop(name) for name in self.positional], **inputs, **self.settings)
        except (Exception, SystemExit) as error:
            cause = describe(error, file_of(self.function))
            raise UsageError(f"{self.name} raised {cause} for rewards {brief(rewards)}") from error
        try:
            array = np.asarray(result)
        except (ValueError, TypeError, RuntimeError):
            array = np.asarray(None)
        if array.dtype.kind not in "fiub":
            raise UsageError(
                f"{self.name} returned {type(result).__name__}: return one real number per response"
            )
        return array

    def _check_per_token(self, result: Array, lengths: Array, longest: int) -> None:
        size = len(lengths)
        sees_tokens = not self.per_response or "lengths" in self.inputs
        if not sees_tokens or result.shape not in ((size, longest), (size, lengths.max())):
            per_token = (
                f"or {(size, longest)} for one per token"
                if sees_tokens
                else "or name `mask` to return one per token"
            )
            raise UsageError(
                f"{self.name} returned shape {result.shape}: return shape ({size},) "
                f"for one weight per response, {per_token}"
            )


def _input(batch: Batch, name: str) -> Array:
    return batch.logprobs_of(POLICY_INPUTS[name]) if name in POLICY_INPUTS else batch.input(name)


def brief(rewards: Array) -> str:
    shown = ", ".join(f"{reward:.4g}" for reward in rewards[:16])
    return f"[{shown}{', ...' if len(rewards) > 16 else ''}]"
