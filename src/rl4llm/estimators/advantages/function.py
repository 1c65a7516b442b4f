"""A user's NumPy function of one group, as an advantage."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.estimators.advantages.base import Advantage, Structure
from rl4llm.estimators.batch import OPTIONAL_INPUTS, Batch, Group
from rl4llm.estimators.inputs import (
    INPUTS,
    LOSS_INPUTS,
    OTHER_NAMES,
    POLICY_INPUTS,
    RATIO_INPUTS,
    RESPONSE_INPUTS,
    is_marked,
)
from rl4llm.usercode.calling import UserFunction, as_numbers, bind, brief, parameters_of


@dataclass(frozen=True, eq=False)
class Function(Advantage):
    """Calls a function once per group, on copies, and checks what it returns. Get one from `Function.of`."""

    user: UserFunction

    @classmethod
    def of(cls, function: Callable[..., Any], name: str, settings: Mapping[str, Any]) -> "Function":
        """A first parameter whose name means nothing else, such as `r`, gets the rewards."""

        def unnamed(parameter: str, place: int) -> str:
            if parameter in (*LOSS_INPUTS, *RATIO_INPUTS):
                owner = "a torch loss" if parameter in LOSS_INPUTS else "a --ratio rule"
                raise UsageError(
                    f"{name} takes {parameter!r}, an input of {owner}, which it is not: "
                    f"name it rewards if that is what it is, or choose from {', '.join(INPUTS)}"
                )
            near = difflib.get_close_matches(parameter, INPUTS, n=1)
            free = "rewards" not in parameters_of(function) and parameter not in OTHER_NAMES
            if place == 0 and free and near in ([], ["rewards"]):
                return "rewards"
            fix = f"did you mean {near[0]}? Otherwise" if near else f"it can name {', '.join(INPUTS)};"
            raise UsageError(
                f"{name} takes {parameter!r}, which is no input: {fix} pass it with --set {parameter}=VALUE"
            )

        user = bind(function, name, INPUTS, settings, unnamed=unnamed)
        if not user.inputs:
            raise UsageError(f"{name} takes no input: give it a parameter named rewards")
        return cls(user)

    @property
    def function(self) -> Callable[..., Any]:
        return self.user.function

    @property
    def name(self) -> str:
        return self.user.name

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.user.inputs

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
        copies = {name: np.array(groups[name]) for name in self.inputs}
        results = np.zeros((*rewards.shape, 1))
        with np.errstate(all="ignore"):
            for index in range(len(rewards)):
                result = self._one({name: array[index] for name, array in copies.items()}, rewards[index])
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
        result = self.user(inputs, lambda: f" for rewards {brief(rewards)}")
        if (array := as_numbers(result)) is None:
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
