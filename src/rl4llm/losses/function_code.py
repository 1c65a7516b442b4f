"""Running a user's torch loss on many batches at once."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.estimators.batch import Batch
from rl4llm.losses.binding import EOS_NAMES, PAD_NAMES
from rl4llm.losses.call import Call
from rl4llm.losses.conventions import working_call
from rl4llm.losses.estimator import Ascent
from rl4llm.losses.precision import Lifted
from rl4llm.losses.script import Outcome, Script
from rl4llm.losses.staging import script_of, trial_script, variations
from rl4llm.usercode.calling import brief, failure
from rl4llm.usercode.state import untouched

# What a group is forecast to take: where torch.vmap can run the loss, where it is called batch by batch,
# and where it also runs its own backward pass.
_MAPPED, _LOOPED, _UPDATED = 2e-5, 4e-4, 3e-3
_DIFFERENTIATED = ("logprobs", "entropies", "logits")
# A sum this small beside the largest entry is rounding.
_ROUNDING = {"float64": 1e-9, "float32": 1e-6}
# How many calls' graphs are kept for one backward pass.
_BLOCK = 64
# What a batch must hold for a function that names one of these.
_READS = {
    "distributions": ("logits", "old_logits", "ref_logits", "entropies"),
    "tokens": ("logits", "old_logits", "ref_logits", "entropies", "token_ids", "tokens", *EOS_NAMES),
    "states": ("states",),
    "reference": ("ref_logprobs", "ref_logits"),
}


class FunctionCode:
    """Trial runs find how the function wants its inputs, and the fastest sound way to run it.

    Batches run together under `torch.vmap` where they can. Code that branches on a tensor, calls `.item()`,
    draws random numbers or keeps state is run batch by batch, which is slower. A loss that computes in
    float32 anywhere has that precision, and casts to half precision run as float32.
    """

    @np.errstate(all="ignore")
    def __init__(self, call: Call, name: str) -> None:
        if call.names("teacher_logits", "teacher_logprobs"):
            raise UsageError(f"{name} needs a teacher, which these tasks lack: `rl4llm audit` can check it")
        self.name, self.call = name, call
        self.function: Callable[..., Any] | None = call.function
        self.reads = frozenset({"logprobs", *(read for read, names in _READS.items() if call.names(*names))})
        self._mapped = False
        self.knows_groups = call.names("group_size", "group_ids", "advantages", "token_advantages")
        with untouched(call.function):
            self._try()

    def _try(self) -> None:
        trial, other = self._working()
        self.group_size = trial.rows
        with _Narrow() as narrow:
            found = self._one_by_one(trial, 1)
            self.gives_advantages = found.loss is None
            moves = [self._moves(each) for each in variations(trial, other)]
        if not self.gives_advantages and not any(moves):
            raise UsageError(
                f"{self.name} has no gradient in logprobs, entropies or logits: "
                "look for a detach(), an item() or torch.no_grad() on the way to the loss"
            )
        self.call = self.call.having(lifted=bool(narrow.found - {torch.float32}))
        self.precision = "float32" if narrow.found else "float64"
        self._mapped = self._can_be_mapped(trial, other)
        slow = _UPDATED if self.call.conventions.backward else _LOOPED
        self.seconds_per_group = _MAPPED if self._mapped else slow

    def _working(self) -> tuple[Script, Script]:
        """Two trial batches of a size that it accepts, once `call` has conventions that it accepts."""
        first = None
        for size in (4, 8, 2, 16, 3, 5, 6, 32, 64):
            trial, other = (trial_script(size, seed) for seed in (0, 1))
            try:
                with torch.random.fork_rng(devices=()):
                    self.call = working_call(self.call, trial)
                return trial, other
            except (Exception, SystemExit) as error:
                first = first or error
        assert first is not None
        raise UsageError(f"{self.name} raised {failure(first, self.function)}") from first

    def _moves(self, trial: Script) -> bool:
        """A failure is no fault here, since the task may have no such group."""
        with suppress(UsageError):
            return bool(self._run(trial, 1).gradient(trial).any())
        return False

    @property
    def _stackable(self) -> bool:
        """Whether each batch's inputs are a slice of those of all batches together."""
        ways = self.call.conventions
        apart = ways.distributed or ways.backward or ways.packing != "none" or ways.group_ids == "array"
        return not (apart or self.gives_advantages)

    def _can_be_mapped(self, trial: Script, other: Script) -> bool:
        """A function with state might keep vmap's tensors, so only one with none, and no dice, gets them."""
        if not self._stackable or self.call.conventions.total_as_int:
            return False
        with untouched(self.call.function) as before:
            first, _, again = (self._run(each, 1).gradient(each) for each in (trial, other, trial))
            if before.changed or not np.array_equal(first, again):
                return False
        with suppress(Exception):
            mapped = self._stacked(trial, 1, mapped=True).gradient(trial)
            return bool(np.allclose(mapped, first, 1e-5, 1e-9 * np.abs(first).max()))
        return False

    @np.errstate(all="ignore")
    def __call__(self, batch: Batch, advantages: Array) -> Ascent:
        per_response = self.call.names("advantages") and self.call.conventions.advantages != "tokens"
        if advantages.shape[-1] > 1 and per_response:
            raise UsageError(
                f"{self.name} takes one advantage per response, and this --advantage gives one per token: "
                "name token_advantages, or choose another"
            )
        script = script_of(batch, advantages, self.call.names(*PAD_NAMES))
        found = self._run(script, len(batch.mask))
        tokens, logits = found.weights, None
        if found.logit_gradient is not None:
            tokens, logits = np.zeros(tokens.shape), found.logit_gradient
            # A loss that ignores a shift of the logits has a gradient that sums to zero.
            if np.abs(logits.sum(-1)).max() <= _ROUNDING[self.precision] * np.abs(logits).max():
                logits = _summing_to_zero(logits, script.tables["current"])
        elif found.entropy_weights is not None:
            logits = replace(found, weights=np.zeros(tokens.shape)).gradient(script)
            logits = _summing_to_zero(logits, script.tables["current"])
        if logits is not None and batch.distributions is not None:
            logits = logits[..., : batch.distributions.shape[-1]]
        finite = np.isfinite(tokens) if logits is None else np.isfinite(tokens + logits.sum(-1))
        by_batch = (finite | ~script.mask).reshape(len(batch.mask), -1)
        self._require(np.asarray(by_batch.all(-1)), "has a gradient of", script)
        return Ascent(
            tokens.reshape(batch.mask.shape),
            None if logits is None else logits.reshape(*batch.mask.shape, -1),
        )

    def _require(self, finite: Array, verb: str, script: Script) -> None:
        """`finite` has one entry for each of the script's batches."""
        if not finite.all():
            rewards = script.rewards.reshape(len(finite), -1)[finite.argmin()]
            raise UsageError(
                f"{self.name} {verb} NaN or infinity for rewards {brief(rewards)}: "
                "guard its divisions and logarithms, for example with a small epsilon"
            )

    def _run(self, script: Script, batches: int) -> Outcome:
        try:
            if self._stackable:
                if self._mapped:
                    with suppress(RuntimeError):  # A branch that the trial did not take may not be mappable.
                        return self._stacked(script, batches, mapped=True)
                return self._stacked(script, batches, mapped=False)
            return self._one_by_one(script, batches)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"{self.name} raised {failure(error, self.function)}") from error

    def _one_by_one(self, script: Script, batches: int) -> Outcome:
        """Each call is seeded from torch's generator, which moves on only if the function drew from it."""
        found, drew = [], False
        with torch.random.fork_rng(devices=()):
            seeds = torch.randint(2**31, (batches,)).tolist()
            for seed, rows in zip(seeds, np.arange(script.rows).reshape(batches, -1), strict=True):
                found.append(self.call.having(seed=seed).run(script.take(rows)))
                drew |= not torch.get_rng_state().equal(torch.Generator().manual_seed(seed).get_state())
        if drew:
            torch.randint(2**31, (batches,))
        self._require(np.isfinite([each.loss or 0.0 for each in found]), "returned", script)
        weights, entropies, logits = (
            None
            if getattr(found[0], name) is None
            else np.concatenate([getattr(each, name) for each in found])
            for name in ("weights", "entropy_weights", "logit_gradient")
        )
        return Outcome(np.asarray(weights), found[0].loss, entropies, logits)

    def _stacked(self, script: Script, batches: int, mapped: bool) -> Outcome:
        """The batches' losses have no input in common, so one backward pass through their sum serves all."""
        rows = script.rows // batches
        first, every = self.call.inputs(script.take(np.arange(rows))), self.call.inputs(script)
        stacked = {
            name: each.reshape(batches, rows, *each.shape[1:])
            for name, each in every.items()
            if torch.is_tensor(each) and each.ndim
        }
        if "group_ids" in stacked:
            stacked["group_ids"] = first["group_ids"].expand(batches, rows)
        if "trajectory_ids" in stacked:
            stacked["trajectory_ids"] = first["trajectory_ids"].expand(batches, rows)
        totals = script.mask.reshape(batches, -1).sum(-1)
        if "total_tokens" in first and torch.is_tensor(first["total_tokens"]):
            stacked["total_tokens"] = torch.tensor(totals).to(first["total_tokens"].dtype)

        def loss(inputs: Mapping[str, Any]) -> Any:
            # Copies, so that code may change its inputs in place as it would a model's output.
            given = {
                name: each.clone() if torch.is_tensor(each) else each
                for name, each in (first | dict(inputs)).items()
            }
            value = self.call.evaluate(given)
            return value.reshape(()) if value.ndim else value

        ascents: dict[str, list[Any]] = {name: [] for name in _DIFFERENTIATED if name in stacked}
        values, step = [], batches if mapped else _BLOCK
        with torch.enable_grad(), Lifted() if self.call.conventions.lifted else nullcontext():
            for start in range(0, batches, step):
                block = {name: each[start : start + step].detach() for name, each in stacked.items()}
                leaves = [block[name].requires_grad_() for name in ascents]
                if mapped:
                    losses = torch.vmap(loss)(block)
                else:
                    columns = {name: each.unbind() for name, each in block.items()}
                    if "total_tokens" in first and "total_tokens" not in block:
                        columns["total_tokens"] = totals[start : start + step].tolist()
                    each_batch = zip(*columns.values(), strict=True)
                    losses = torch.stack([loss(dict(zip(columns, each, strict=True))) for each in each_batch])
                found = [None] * len(leaves)
                if losses.requires_grad and leaves:
                    found = torch.autograd.grad(losses.sum(), leaves, allow_unused=True)
                for parts, leaf, gradient in zip(ascents.values(), leaves, found, strict=True):
                    parts.append(torch.zeros_like(leaf) if gradient is None else -gradient)
                values.append(losses.detach())
        self._require(torch.cat(values).isfinite().numpy(), "returned", script)
        arrays = {name: torch.cat(parts).flatten(0, 1).double().numpy() for name, parts in ascents.items()}
        return self.call.outcome(script, arrays, float(values[0][0]))


class _Narrow(TorchFunctionMode):
    """Collects the precisions below float64 in which arrays of fractions are held. A mask is none."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        narrow = torch.is_tensor(result) and result.dtype in (torch.float32, torch.bfloat16, torch.float16)
        if narrow and result.ndim and (result != result.round()).any():
            self.found.add(result.dtype)
        return result


def _summing_to_zero(gradient: Array, logprobs: Array) -> Array:
    """The likeliest token's entry as minus the others' sum, which keeps the digits that 1 − π rounds away."""
    top = logprobs.argmax(-1)[..., None]
    np.put_along_axis(gradient, top, 0.0, -1)
    np.put_along_axis(gradient, top, -gradient.sum(-1, keepdims=True), -1)
    return gradient
