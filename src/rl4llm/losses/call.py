"""Calling a user's function with the inputs that it names, and reading what it returns."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from rl4llm.errors import UsageError, unknown
from rl4llm.losses.inputs import EOS_NAMES, INPUTS, PAD_NAMES, Conventions, Frame, Totals
from rl4llm.losses.precision import Lifted
from rl4llm.losses.script import Floats, Outcome, Script
from rl4llm.losses.target import CannotShow

SAMPLING = ("temperature", "top_k", "top_p")
"""Passed only beside `logits`: elsewhere a temperature is some other option, such as SAPO's."""
_SETTABLE = ("group_size", "temperature")
_REPLACEABLE = (
    *("total_rows", "world_size", "cu_seqlens", "returns", "old_values", "advantage_mask", "trajectory_ids"),
    *("old_logits", "ref_logits", "teacher_logits", "teacher_logprobs"),
    *("turns", "states", "observations", "tokens"),
)
"""Inputs whose place a setting may take, for a function that means something else by the name."""
_DIFFERENTIATED = ("logprobs", "entropies", "logits")


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    settings: Mapping[str, Any]
    conventions: Conventions = field(default_factory=Conventions)

    @classmethod
    def of(cls, function: Any, name: str, settings: Mapping[str, Any]) -> Call:
        if inspect.isclass(function) or not callable(function):
            what = "a class" if inspect.isclass(function) else f"a {type(function).__name__}"
            raise UsageError(f"{name} is {what}: name a function, or an instance that can be called")
        signed = function.forward if isinstance(function, torch.nn.Module) else function
        try:
            every = inspect.signature(signed).parameters.values()
        except (TypeError, ValueError):
            raise UsageError(f"{name} has no signature: wrap it in a function of your own") from None
        named = {p.name: p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        call = cls(function, named, settings)
        call._check(name, any(p.kind is p.VAR_KEYWORD for p in every))
        return call

    def _check(self, name: str, takes_any: bool) -> None:
        for key in self.settings:
            if key in INPUTS and key not in (*_SETTABLE, *_REPLACEABLE):
                raise UsageError(f"the audit supplies {key} itself: leave out --set {key}")
            if key not in self.parameters and not takes_any:
                own = [p for p in self.parameters if p not in INPUTS or p in _SETTABLE]
                raise unknown(f"option of {name},", key, own)
        for key, parameter in self.parameters.items():
            if parameter.default is parameter.empty and key not in (*self.supplied, *self.settings):
                hint = f"Rename it, wrap the function, or pass --set {key}=VALUE."
                raise unknown(f"parameter of {name},", key, INPUTS, hint)
        if not self.names(
            "logprobs", "logits", "rewards", "token_rewards", "values", "advantages", "token_advantages"
        ):
            raise UsageError(
                f"{name} names no logprobs, logits, rewards or values: wrap it in a function whose "
                f"parameters are among {', '.join(INPUTS)}"
            )

    def names(self, *inputs: str) -> bool:
        return any(name in self.parameters and not self._replaced(name) for name in inputs)

    def _replaced(self, name: str) -> bool:
        return name in _REPLACEABLE and name in self.settings

    @property
    def distils(self) -> bool:
        """Whether a teacher is all that it learns from."""
        signals = ("rewards", "token_rewards", "advantages", "token_advantages", "returns")
        return self.names("teacher_logits", "teacher_logprobs") and not self.names(*signals)

    @property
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
        return [name for name in self.parameters if name in known and not self._replaced(name)]

    def given(self, *names: str) -> Any:
        """The user's own value, set or default, of the first of these parameters that has one."""
        for name in names:
            parameter = self.parameters.get(name)
            if name in self.settings:
                return self.settings[name]
            if parameter is not None and parameter.default is not parameter.empty:
                return parameter.default
        return None

    def having(self, **conventions: Any) -> Call:
        return replace(self, conventions=replace(self.conventions, **conventions))

    def inputs(self, script: Script, totals: Totals | None = None) -> dict[str, Any]:
        """The tensors and numbers that the function names. `totals` are the script's own by default."""
        frame = Frame(script, self.conventions, totals or Totals.of(script))
        return {name: frame.value(name) for name in self.supplied}

    def evaluate(self, inputs: Mapping[str, Any]) -> Any:
        """The loss or advantages that the function returns for these inputs and its settings."""
        arguments = {**self.settings, **inputs}
        in_order = [p for p in self.parameters.values() if p.kind is p.POSITIONAL_ONLY]
        placed = [arguments.pop(p.name, p.default) for p in in_order]
        return _first_tensor(self.function(*placed, **arguments))

    def outcome(self, script: Script, ascents: Mapping[str, Floats], loss: float | None = None) -> Outcome:
        """The outcome, from minus the loss's gradient in each differentiated input."""
        frame = Frame(script, self.conventions, Totals.of(script))
        found = {name: frame.restored(name, ascent) for name, ascent in ascents.items()}
        weights = found.get("values" if self.conventions.critic else "logprobs", np.zeros(script.mask.shape))
        direct = Outcome(weights, loss, found.get("entropies"))
        if "logits" not in found:
            return direct
        return Outcome.from_logits(script, found["logits"] + direct.gradient(script), loss)

    def run(self, script: Script) -> Outcome:
        """The whole script, as its layout's ranks and pieces with their losses combined."""
        totals, ranks = Totals.of(script), script.layout.ranks
        if ranks == 1 and not self.conventions.distributed:
            return self._on_one_rank(script, totals)
        # Slow to import, and seldom needed. If a rank imported the first, its group would become the default.
        import torch.distributed.nn.functional  # noqa: F401

        from rl4llm.losses.ranks import on_ranks

        shares = [script.take(rows) for rows in np.array_split(np.arange(script.rows), ranks)]
        try:
            outcomes = on_ranks(ranks, lambda rank: self._on_one_rank(shares[rank], totals))
        except Exception as error:
            spanning = sum(len(np.unique(s.group_ids)) for s in shares) > len(np.unique(script.group_ids))
            if spanning:
                raise CannotShow(f"it raises {type(error).__name__} if a group spans ranks") from error
            raise
        return _joined(outcomes, self.conventions.reduce)

    def _on_one_rank(self, script: Script, totals: Totals) -> Outcome:
        count = script.layout.pieces
        if count == 1:
            return self._piece(script, totals)
        by_group = len(groups := np.unique(script.group_ids)) >= count
        if not by_group and self.names("rewards", "token_rewards"):
            raise CannotShow("its micro-batches would have to split a group")
        keys, labels = (groups, script.group_ids) if by_group else (np.arange(script.rows),) * 2
        pieces = [script.take(np.flatnonzero(np.isin(labels, ids))) for ids in np.array_split(keys, count)]
        return _joined([self._piece(piece, totals) for piece in pieces], self.conventions.accumulate)

    def _piece(self, script: Script, totals: Totals) -> Outcome:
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
                result = self.evaluate(inputs)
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


def conventions_of(call: Call, shifts: Sequence[Any] = ("none", "all", "logits")) -> Iterator[Conventions]:
    """Each way in which the function might want its inputs, the documented one first."""

    def either(open_question: bool) -> tuple[bool, ...]:
        return (False, True) if open_question else (False,)

    own, packed = call.conventions, call.names("cu_seqlens")
    if not call.names("logits"):
        shifts = ("none",)
    choices: dict[str, Sequence[Any]] = {
        "shift": [shift for shift in shifts if not (packed and shift == "logits")],
        "distributed": (True,) if own.distributed else (False, True),
        "float32": (True,) if own.float32 else (False, True),
        "packing": ("flat", "row") if packed else ("none",),
        "whole_teacher": either(call.names("teacher_logprobs") and call.names("logits")),
        "advantages_per_token": either(packed and call.names("advantages")),
        "rewards_per_token": either(call.names("rewards")),
        "total_as_int": either(call.names("total_tokens", "total_rows")),
        "mask": ("float", "bool", "long") if call.names("mask", "advantage_mask") else ("float",),
    }
    for values in itertools.product(*choices.values()):
        yield replace(own, **dict(zip(choices, values, strict=True)))


def working_call(call: Call, script: Script, shifts: Sequence[Any] = ("none", "all", "logits")) -> Call:
    """The call under conventions that the function accepts on this script, or else its first error.

    Of several shifts that run, the first is taken whose gradient is made of the sampled tokens' scores.
    """
    errors: list[BaseException] = []
    working: dict[str, Call] = {}
    for conventions in conventions_of(call, shifts):
        if conventions.shift in working:
            continue
        trial = replace(call, conventions=conventions)
        try:
            outcome = trial.run(script)
        except (Exception, SystemExit) as error:
            errors.append(error)
            continue
        whole, explained = outcome.gradient(script), replace(outcome, logit_gradient=None).gradient(script)
        if np.linalg.norm(whole - explained) <= 1e-3 * np.linalg.norm(whole):
            return trial
        working[conventions.shift] = trial
    if not working:
        raise errors[0]
    return next(iter(working.values()))


def _first_tensor(result: Any) -> Any:
    """The loss or advantages out of a tuple, a mapping or an object that also carries metrics."""
    if isinstance(result, list) and len(result) > 1 and all(map(_is_a_number, result)):
        return torch.tensor([float(item) for item in result], dtype=torch.float64)
    if isinstance(result, tuple | list) and result and not hasattr(result, "loss"):
        result = result[0]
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
