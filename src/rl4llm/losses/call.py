"""Calling a user's function with the inputs that it names, and reading what it returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch

from rl4llm.errors import UsageError, unknown
from rl4llm.losses.binding import (
    EMPTY,
    EOS_NAMES,
    INPUTS,
    PAD_NAMES,
    Binding,
    Slot,
    UnknownNames,
    filled,
    wrapper,
)
from rl4llm.losses.inputs import Conventions, Frame, Totals
from rl4llm.losses.precision import Lifted
from rl4llm.losses.script import Floats, Outcome, Script
from rl4llm.losses.target import CannotShow
from rl4llm.losses.updates import Trace, Update
from rl4llm.usercode.calling import FAILURES, failure

SAMPLING = ("temperature", "top_k", "top_p")
"""Passed only beside `logits`: elsewhere a temperature is some other option, such as SAPO's."""
_SETTABLE = ("group_size", "temperature")
_REPLACEABLE = (
    *("total_rows", "world_size", "cu_seqlens", "returns", "old_values", "advantage_mask", "trajectory_ids"),
    *("old_logits", "ref_logits", "teacher_logits", "teacher_logprobs"),
    *("turns", "states", "observations", "tokens", "labels", "prompt_length", "device"),
)
"""Inputs whose place a setting may take, for a function that means something else by the name."""
_DIFFERENTIATED = ("logprobs", "entropies", "logits")


@dataclass(frozen=True)
class Call:
    """A user's loss with its settings, and the way in which it wants its inputs.

    Attributes:
        function: what is called. For a class it is an instance, unless the constructor takes inputs.
        settings: the user's own values for some parameters.
    """

    function: Callable[..., Any]
    binding: Binding
    settings: Mapping[str, Any]
    conventions: Conventions = field(default_factory=Conventions)

    @classmethod
    def of(cls, function: Any, name: str, settings: Mapping[str, Any]) -> Call:
        """Bind a function, a class or a callable object. `name` is how messages call it."""
        binding = Binding.of(function, name, settings)
        keys = {slot.name: slot.key for slot in binding.slots}
        call = cls(binding.code, binding, {keys.get(key, key): value for key, value in settings.items()})
        call._check(name)
        updates = "backward" in binding.body.words or call.has_model or call.names("optimizer")
        try:
            return call.having(backward=updates, maskless=not call.names("mask", "token_ids")).with_settings()
        except UsageError as error:
            raise UsageError(f"{name} {error}") from error.__cause__

    def _check(self, name: str) -> None:
        for key in self.settings:
            if key in INPUTS and key not in (*_SETTABLE, *_REPLACEABLE):
                raise UsageError(f"the audit supplies {key} itself: leave out --set {key}")
            if key not in self.parameters and not self.binding.takes_any:
                own = [p for p in self.parameters if p not in INPUTS or p in _SETTABLE]
                raise unknown(f"option of {name},", key, own)
        known = (*self.supplied, *self.settings)
        missing = [key for key, slot in self.parameters.items() if slot.default is EMPTY and key not in known]
        if missing:
            rest = f"Nor is {' or '.join(missing[1:])} known. " if missing[1:] else ""
            hint = f"{rest}Rename it, wrap the function, or pass --set {missing[0]}=VALUE."
            error = UnknownNames(str(unknown(f"parameter of {name},", missing[0], INPUTS, hint)))
            error.wrapper = wrapper(self.binding, name, missing, self.settings)
            raise error
        if not self.names(
            "logprobs", "logits", "rewards", "token_rewards", "values", "advantages", "token_advantages"
        ):
            raise UsageError(
                f"{name} names no logprobs, logits, rewards or values: wrap it in a function whose "
                f"parameters are among {', '.join(INPUTS)}"
            )
        if self.has_model and not self.names("token_ids"):
            raise UsageError(f"{name} takes a model, and nothing to run it on: add `token_ids`")

    @cached_property
    def parameters(self) -> dict[str, Slot]:
        """By the input that each stands for, or else by its own name."""
        return {slot.key: slot for slot in self.binding.slots}

    @cached_property
    def has_model(self) -> bool:
        return any(slot.is_model for slot in self.binding.slots)

    def with_settings(self, **changes: Any) -> Call:
        """The same code with other values for some options, built afresh if it is a class."""
        call = replace(self, function=self.binding.code, settings={**self.settings, **changes})
        own = filled(self.binding.own, lambda x: call.settings.get(x.key, x.default if x.shared else EMPTY))
        if self.binding.method and not call._built_from_inputs:
            try:
                return replace(call, function=getattr(call.function(**own), self.binding.method))
            except FAILURES as error:
                raise UsageError(f"could not be built: {failure(error, call.function.__init__)}") from error
        if not self.binding.method and own.keys() & call.settings.keys():
            call = replace(call, function=copy.copy(call.function))
            vars(call.function).update(own)
        return call

    @cached_property
    def _built_from_inputs(self) -> bool:
        own = replace(self.binding, arguments=()).slots
        return any(slot.key in self.supplied for slot in own)

    def names(self, *inputs: str) -> bool:
        """Whether it takes any of these. `labels` holds both the token ids and the mask."""
        inputs += ("labels",) if "token_ids" in inputs or "mask" in inputs else ()
        found = (self.parameters[name] for name in inputs if name in self.parameters)
        return any((slot.input or slot.name not in INPUTS) and not self._replaced(slot.key) for slot in found)

    def _replaced(self, name: str) -> bool:
        return name in _REPLACEABLE and name in self.settings

    @property
    def distils(self) -> bool:
        """Whether a teacher is all that it learns from."""
        signals = ("rewards", "token_rewards", "advantages", "token_advantages", "returns")
        return self.names("teacher_logits", "teacher_logprobs") and not self.names(*signals)

    @cached_property
    def supplied(self) -> list[str]:
        """The parameters that scripts fill in."""
        known = [name for name in INPUTS if name != "temperature"]
        # A distillation loss's temperature softens both models, and is no sampler's.
        if self.names("logits") and not self.distils:
            known += SAMPLING
        elif self.given("temperature") is None:
            known.append("temperature")
        if self.names("token_ids"):
            known += [*PAD_NAMES, *EOS_NAMES]
        taken = (name for name, slot in self.parameters.items() if slot.input or name not in INPUTS)
        return [name for name in taken if name in known and not self._replaced(name)]

    def given(self, *names: str) -> Any:
        """The user's own value, set or default, of the first of these parameters that has one."""
        for name in names:
            parameter = self.parameters.get(name)
            if name in self.settings:
                return self.settings[name]
            if parameter is not None and parameter.default is not EMPTY:
                return parameter.default
        return None

    def having(self, **conventions: Any) -> Call:
        return replace(self, conventions=replace(self.conventions, **conventions))

    def inputs(self, script: Script, totals: Totals | None = None) -> dict[str, Any]:
        """The tensors and numbers that the function names. `totals` are the script's own by default."""
        frame = Frame(script, self.conventions, totals or Totals.of(script))
        return {name: frame.value(name) for name in self.supplied}

    def evaluate(self, inputs: Mapping[str, Any], trace: Trace | None = None) -> Any:
        """The loss or advantages that the function gives for these inputs and its settings."""
        if not self.conventions.backward:
            return _first_tensor(self._returned(inputs, None))
        update = Update(inputs, self.conventions.wrapped, trace or Trace(), self.has_model)
        return update.loss(lambda: self._returned(update.inputs, update), _first_tensor)

    def _returned(self, inputs: Mapping[str, Any], update: Update | None) -> Any:
        def value(slot: Slot) -> Any:
            if update is not None and slot.is_model:
                return update.model(slot.key)
            if slot.key in inputs and (slot.input or slot.name not in INPUTS):
                return inputs[slot.key]
            return self.settings.get(slot.key, slot.default if slot.positional or slot.shared else EMPTY)

        binding, function = self.binding, self.function
        if self._built_from_inputs and binding.method is None:
            vars(function := copy.copy(function)).update(filled(binding.own, value))
        elif self._built_from_inputs:
            function = getattr(function(**filled(binding.own, value)), str(binding.method))
        arguments = filled(binding.arguments, value)
        placed = [arguments.pop(slot.name) for slot in binding.arguments if slot.positional]
        extra = {key: x for key, x in self.settings.items() if key not in self.parameters}
        return function(*placed, **arguments, **extra)

    def outcome(self, script: Script, ascents: Mapping[str, Floats], loss: float | None = None) -> Outcome:
        """The outcome, from minus the loss's gradient in each differentiated input."""
        frame = Frame(script, self.conventions, Totals.of(script))
        found = {name: frame.restored(name, ascent) for name, ascent in ascents.items()}
        weights = found.get("values" if self.conventions.critic else "logprobs", np.zeros(script.mask.shape))
        direct = Outcome(weights, loss, found.get("entropies"))
        if "logits" not in found:
            return direct
        return Outcome.from_logits(script, found["logits"] + direct.gradient(script), loss)

    def run(self, script: Script, totals: Totals | None = None, trace: Trace | None = None) -> Outcome:
        """The whole script, as its layout's ranks and pieces with their losses combined.

        Args:
            totals: what it is told of the whole batch; by default, that this script is all of it.
            trace: gets what code that calls `backward` itself does, on one rank in one piece.
        """
        totals, ranks = totals or Totals.of(script), script.layout.ranks
        if ranks == 1 and not self.conventions.distributed:
            return self._on_one_rank(script, totals, trace)
        # Slow to import, and seldom needed. If a rank imported the first, its group would become the default.
        import torch.distributed.nn.functional  # noqa: F401

        from rl4llm.losses.ranks import on_ranks

        shares = [script.take(rows) for rows in np.array_split(np.arange(script.rows), ranks)]
        try:
            outcomes = on_ranks(ranks, lambda rank: self._on_one_rank(shares[rank], totals, trace))
        except Exception as error:
            spanning = sum(len(np.unique(s.group_ids)) for s in shares) > len(np.unique(script.group_ids))
            if spanning:
                raise CannotShow(f"it raises {type(error).__name__} if a group spans ranks") from error
            raise
        return _joined(outcomes, self.conventions.reduce)

    def _on_one_rank(self, script: Script, totals: Totals, trace: Trace | None) -> Outcome:
        count = script.layout.pieces
        if count == 1:
            return self._piece(script, totals, trace)
        by_group = len(groups := np.unique(script.group_ids)) >= count
        if not by_group and self.names("rewards", "token_rewards"):
            raise CannotShow("its micro-batches would have to split a group")
        keys, labels = (groups, script.group_ids) if by_group else (np.arange(script.rows),) * 2
        pieces = [script.take(np.flatnonzero(np.isin(labels, ids))) for ids in np.array_split(keys, count)]
        return _joined([self._piece(piece, totals) for piece in pieces], self.conventions.accumulate)

    def _piece(self, script: Script, totals: Totals, trace: Trace | None = None) -> Outcome:
        if totals.ranks == 1:  # across ranks, an id must keep its meaning
            script = script.but(group_ids=script.group_ids - script.group_ids.min())
        inputs = self.inputs(script, totals)
        trained = ("values",) if self.conventions.critic else _DIFFERENTIATED
        leaves = {name: inputs[name].requires_grad_() for name in trained if name in inputs}
        with torch.enable_grad():
            # Copies, so that code may change its inputs in place as it would a model's output.
            inputs |= {name: leaf.clone() for name, leaf in leaves.items()}
            torch.default_generator.manual_seed(self.conventions.seed)
            with Lifted() if self.conventions.lifted and not script.half else nullcontext():
                result = self.evaluate(inputs, trace)
            if result.numel() != 1:
                return self._advantages(Frame(script, self.conventions, totals), result)
            found = [None] * len(leaves)
            if result.requires_grad and leaves:
                found = torch.autograd.grad(result.sum(), list(leaves.values()), allow_unused=True)
        ascents = {
            name: -(torch.zeros_like(leaf) if g is None else g).double().numpy()
            for (name, leaf), g in zip(leaves.items(), found, strict=True)
        }
        return self.outcome(script, ascents, float(result.detach().sum()))

    def _advantages(self, frame: Frame, result: Any) -> Outcome:
        given = self.names("advantages", "token_advantages") and not self.names(*_DIFFERENTIATED, "values")
        if result.requires_grad or not (given or self.names("rewards", "token_rewards")):
            raise TypeError(f"it returned shape {tuple(result.shape)}: reduce the loss to a scalar")
        script, values = frame.script, result.double().numpy()
        if values.shape in ((script.rows,), (script.rows, 1)):
            return Outcome(values.reshape(-1, 1) * script.mask)
        if values.shape != frame.token_shape:
            raise TypeError(f"it returned shape {values.shape}: give one advantage per row or per token")
        return Outcome(frame.restored("token_advantages", values))


def _first_tensor(result: Any) -> Any:
    """The loss or advantages out of a tuple, a mapping or an object that also carries metrics."""
    if isinstance(result, list) and len(result) > 1 and all(map(_is_a_number, result)):
        return torch.tensor([float(item) for item in result], dtype=torch.float64)
    if isinstance(result, tuple | list) and result and not hasattr(result, "loss"):
        result = result[0]
    if torch.is_tensor(result):
        return result
    for key in ("loss", "advantages"):
        if isinstance(result, Mapping):
            result = result.get(key, result)
        elif not torch.is_tensor(result):
            result = getattr(result, key, result)
    if isinstance(result, Mapping):
        trained = [x for x in result.values() if torch.is_tensor(x) and x.requires_grad]
        if len(trained) != 1:
            raise TypeError(
                f"it returned {', '.join(map(str, result))}: put the one to minimise under 'loss'"
            )
        return trained[0]
    if isinstance(result, np.ndarray | float):
        return torch.as_tensor(result)
    if not torch.is_tensor(result):
        raise TypeError(f"it returned a {type(result).__name__}, not a tensor")
    return result


def _is_a_number(item: Any) -> bool:
    return isinstance(item, Real) or (torch.is_tensor(item) and item.ndim == 0 and not item.requires_grad)


def _joined(outcomes: Sequence[Outcome], rule: str) -> Outcome:
    """Consecutive rows' outcomes as one. Losses are summed or averaged; advantages stay as they are."""
    factor = 1.0 if rule == "sum" or outcomes[0].loss is None else 1 / len(outcomes)

    def joined(name: str) -> Any:
        parts = [getattr(outcome, name) for outcome in outcomes]
        return None if parts[0] is None else factor * np.concatenate(parts)

    loss = None if outcomes[0].loss is None else factor * sum(each.loss or 0.0 for each in outcomes)
    return Outcome(joined("weights"), loss, joined("entropy_weights"), joined("logit_gradient"))
