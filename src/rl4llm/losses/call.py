"""Calling a user's function with the inputs that it names, and reading what it returns."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch

from rl4llm.errors import UsageError, unknown
from rl4llm.losses.script import Floats, Outcome, Script

INPUTS = (
    "logprobs",
    "old_logprobs",
    "ref_logprobs",
    "sampler_logprobs",
    "entropies",
    "mask",
    "token_advantages",
    "token_rewards",
    "values",
    "rewards",
    "advantages",
    "group_ids",
    "group_size",
    "total_tokens",
    "logits",
    "token_ids",
    "temperature",
    "turns",
    "states",
    "observations",
    "tokens",
)
PAD_NAMES = ("pad_id", "pad_token_id", "pad_token", "pad")
EOS_NAMES = ("eos_id", "eos_token_id", "eos_token", "eos")
SAMPLING = ("temperature", "top_k", "top_p")
"""Passed only beside `logits`: elsewhere a temperature is some other option, such as SAPO's."""
_SETTABLE = ("group_size", "temperature")
_WHOLE = ("_ids", "turns", "states", "observations", "tokens")
_DIFFERENTIATED = ("logprobs", "entropies", "logits")


@dataclass(frozen=True)
class Conventions:
    """How a function wants its inputs, where that cannot be told from their names."""

    mask: Literal["float", "bool", "long"] = "float"
    total_as_int: bool = False
    rewards_per_token: bool = False
    shift: Literal["none", "all", "logits"] = "none"
    """Whether logits at t score token t+1, with a prompt token put before all per-token inputs,
    or before `logits` and `token_ids` alone."""
    accumulate: Literal["sum", "mean"] = "mean"
    seed: int = 0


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
            if key in INPUTS and key not in _SETTABLE:
                raise UsageError(f"the audit supplies {key} itself: leave out --set {key}")
            if key not in self.parameters and not takes_any:
                own = [p for p in self.parameters if p not in INPUTS or p in _SETTABLE]
                raise unknown(f"option of {name},", key, own)
        for key, parameter in self.parameters.items():
            if parameter.default is parameter.empty and key not in (*self.supplied, *self.settings):
                hint = f"Rename it, wrap the function, or pass --set {key}=VALUE."
                raise unknown(f"parameter of {name},", key, INPUTS, hint)
        if not self.names("logprobs", "logits", "rewards", "token_rewards"):
            raise UsageError(
                f"{name} names no logprobs, logits or rewards: wrap it in a function whose "
                f"parameters are among {', '.join(INPUTS)}"
            )

    def names(self, *inputs: str) -> bool:
        return any(name in self.parameters for name in inputs)

    @property
    def supplied(self) -> list[str]:
        """The parameters that scripts fill in."""
        known = [name for name in INPUTS if name != "temperature"]
        if self.names("logits"):
            known += SAMPLING
        elif self.given("temperature") is None:
            known.append("temperature")
        if self.names("token_ids"):
            known += [*PAD_NAMES, *EOS_NAMES]
        return [name for name in self.parameters if name in known]

    def given(self, *names: str) -> Any:
        """The user's own value, set or default, of the first of these parameters that has one."""
        for name in names:
            parameter = self.parameters.get(name)
            if name in self.settings:
                return self.settings[name]
            if parameter is not None and parameter.default is not parameter.empty:
                return parameter.default
        return None

    def run(self, script: Script) -> Outcome:
        """The whole script, as its layout's pieces with their losses accumulated."""
        count = script.layout.pieces
        if count == 1:
            return self._piece(script, int(script.mask.sum()))
        groups = np.array_split(np.unique(script.group_ids), count)
        pieces = [script.take(np.flatnonzero(np.isin(script.group_ids, ids))) for ids in groups]
        outcomes = [self._piece(piece, int(script.mask.sum())) for piece in pieces]
        factor = 1.0 if self.conventions.accumulate == "sum" else 1 / count

        def joined(name: str) -> Any:
            parts = [getattr(outcome, name) for outcome in outcomes]
            return None if parts[0] is None else factor * np.concatenate(parts)

        loss = factor * sum(outcome.loss or 0.0 for outcome in outcomes)
        return Outcome(joined("weights"), loss, joined("entropy_weights"), joined("logit_gradient"))

    def _piece(self, script: Script, total_tokens: int) -> Outcome:
        inputs = {name: self._input(name, script, total_tokens) for name in self.supplied}
        leaves = {name: inputs[name].requires_grad_() for name in _DIFFERENTIATED if name in inputs}
        with torch.enable_grad():
            # Copies, so that code may change its inputs in place as it would a model's output.
            arguments = {**self.settings, **inputs, **{k: leaf.clone() for k, leaf in leaves.items()}}
            torch.default_generator.manual_seed(self.conventions.seed)
            result = _first_tensor(self._call(arguments))
            if result.numel() != 1:
                return _advantages(script, result, self)
            found = [None] * len(leaves)
            if result.requires_grad and leaves:
                found = torch.autograd.grad(result.sum(), list(leaves.values()), allow_unused=True)
        ascents = {
            name: self._unshifted(name, -(torch.zeros_like(leaf) if g is None else g).double().numpy())
            for (name, leaf), g in zip(leaves.items(), found, strict=True)
        }
        return _outcome(script, ascents, float(result.detach().sum()))

    def _call(self, arguments: dict[str, Any]) -> Any:
        in_order = [p for p in self.parameters.values() if p.kind is p.POSITIONAL_ONLY]
        return self.function(*[arguments.pop(p.name, p.default) for p in in_order], **arguments)

    def _input(self, name: str, script: Script, total_tokens: int) -> Any:
        if name in script.extras:
            return torch.tensor(np.ascontiguousarray(self._shifted(name, script.extras[name], script)))
        real = torch.float32 if script.float32 else torch.float64
        scalars = {
            "group_size": script.group_size,
            "temperature": script.temperature,
            "top_k": script.top_k or script.vocab,
            "top_p": 1.0,
            **dict.fromkeys(PAD_NAMES, script.pad_id),
            **dict.fromkeys(EOS_NAMES, script.eos_id),
        }
        if name in scalars:
            return scalars[name]
        if name == "total_tokens":
            as_int = self.conventions.total_as_int
            return total_tokens if as_int else torch.tensor(total_tokens, dtype=real)
        if name == "rewards" and self.conventions.rewards_per_token:
            name = "token_rewards"
        array = np.ascontiguousarray(self._shifted(name, _ARRAYS[name](script), script))
        if name == "mask":
            kind = {"float": real, "bool": torch.bool, "long": torch.long}[self.conventions.mask]
            return torch.tensor(array).to(kind)
        return torch.tensor(
            array, dtype=torch.long if array.dtype.kind == "i" and name.endswith(_WHOLE) else real
        )

    def _shifted(self, name: str, array: Any, script: Script) -> Any:
        shift = self.conventions.shift
        if shift == "none" or array.ndim == 1:
            return array
        if name == "logits":
            return np.concatenate([array, array[:, -1:]], axis=1)
        if name == "token_ids":
            prompt = min({0, 1, 2} - {script.pad_id, script.eos_id})
            return np.pad(array, ((0, 0), (1, 0)), constant_values=prompt)
        before = -1.0 if name.endswith("logprobs") else 0
        return np.pad(array, ((0, 0), (1, 0)), constant_values=before) if shift == "all" else array

    def _unshifted(self, name: str, array: Floats) -> Floats:
        if name == "logits":
            return array if self.conventions.shift == "none" else array[:, :-1]
        return array[:, 1:] if self.conventions.shift == "all" else array


_ARRAYS: dict[str, Callable[[Script], Any]] = {
    "logprobs": lambda s: s.logprobs("current"),
    "old_logprobs": lambda s: s.logprobs("old"),
    "ref_logprobs": lambda s: s.logprobs("ref"),
    "sampler_logprobs": lambda s: s.logprobs("sampler"),
    "entropies": Script.entropies,
    "mask": lambda s: s.mask,
    "token_advantages": Script.token_advantages,
    "token_rewards": Script.token_rewards,
    "values": Script.token_values,
    "rewards": lambda s: s.rewards,
    "advantages": lambda s: s.advantages,
    "group_ids": lambda s: s.group_ids - s.group_ids.min(),
    "logits": lambda s: s.logits() + 2.0,  # a model's logits are not normalised
    "token_ids": lambda s: s.token_ids,
    "tokens": lambda s: s.token_ids,
    "turns": Script.turns,
    "states": Script.turns,
    "observations": Script.turns,
}


def conventions_of(call: Call, shifts: Sequence[Any] = ("none", "all", "logits")) -> Iterator[Conventions]:
    """Each way in which the function might want its inputs, the documented one first."""
    masks: Any = ("float", "bool", "long") if call.names("mask") else ("float",)
    totals = (False, True) if call.names("total_tokens") else (False,)
    per_token = (False, True) if call.names("rewards") else (False,)
    shifts = shifts if call.names("logits") else ("none",)
    for shift, spread, total, mask in itertools.product(shifts, per_token, totals, masks):
        yield replace(call.conventions, mask=mask, total_as_int=total, rewards_per_token=spread, shift=shift)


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
    if isinstance(result, tuple | list) and result and not hasattr(result, "loss"):
        result = result[0]
    for key in ("loss", "advantages"):
        if isinstance(result, Mapping):
            result = result.get(key, result)
        elif not torch.is_tensor(result):
            result = getattr(result, key, result)
    if isinstance(result, np.ndarray | float):
        return torch.as_tensor(result)
    if not torch.is_tensor(result):
        raise TypeError(f"it returned a {type(result).__name__}, not a tensor")
    return result


def _advantages(script: Script, result: Any, call: Call) -> Outcome:
    if result.requires_grad or not call.names("rewards", "token_rewards"):
        raise TypeError(f"it returned shape {tuple(result.shape)}: reduce the loss to a scalar")
    values = result.double().numpy()
    if values.shape in ((script.rows,), (script.rows, 1)):
        return Outcome(values.reshape(-1, 1) * script.mask)
    if values.shape != script.mask.shape:
        raise TypeError(f"it returned shape {values.shape}: give one advantage per row or per token")
    return Outcome(values)


def _outcome(script: Script, ascents: dict[str, Floats], loss: float) -> Outcome:
    weights = ascents.get("logprobs", np.zeros(script.mask.shape))
    direct = Outcome(weights, loss, ascents.get("entropies"))
    if "logits" not in ascents:
        return direct
    return Outcome.from_logits(script, ascents["logits"] + direct.gradient(script), loss)
