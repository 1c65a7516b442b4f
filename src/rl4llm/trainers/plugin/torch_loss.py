"""A user's torch loss inside a trainer.

The loss is written for a whole batch: it may take a group's mean reward, or divide by all the tokens. So it
is always called on the whole batch, and a micro-batch takes its own rows of the gradient. The other rows'
log-probabilities are not known by then. Most losses give a row the same gradient whatever those are, which is
found by trial, and stand-ins serve. Any other loss is called once a step, on the real ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.estimator import Estimator
from rl4llm.losses.estimator import Loss
from rl4llm.losses.function_code import FunctionCode
from rl4llm.losses.staging import script_of
from rl4llm.usercode import saving
from rl4llm.usercode.calling import FAILURES, failure
from rl4llm.usercode.state import untouched

PER_TOKEN = ("logprobs", "old_logprobs", "sampler_logprobs", "ref_logprobs", "entropies")
#: What a trainer's micro-batch holds by itself, and what comes from the whole round.
OF_A_ROW = (
    *PER_TOKEN,
    "mask",
    "advantage_mask",
    "advantages",
    "token_advantages",
    "total_tokens",
    "total_rows",
)
_OF_A_ROUND = ("rewards", "token_rewards", "group_ids", "group_size", "trajectory_ids", "turns", "world_size")
#: In place of a log-probability that is not known, and of the opposite of an entropy.
_STAND_IN = -1.0


def refusal(
    estimator: Estimator, trainer: str, what: str, fix: str = "choose another estimator"
) -> UsageError:
    return UsageError(f"{estimator.name} needs {what}, which {trainer} cannot supply: {fix}")


class Ascent(NamedTuple):
    """Minus a loss's gradient in each token's log-probability and entropy, and the loss."""

    tokens: Tensor
    entropies: Tensor | None
    value: Tensor


class TorchLoss:
    """A `Loss` whose function a trainer can supply.

    Attributes:
        names: the inputs that it takes.
        shared: those of a `Batch`'s optional inputs that it must be given for all rows at once.
    """

    def __init__(self, code: FunctionCode, size: int) -> None:
        self.call, self.name, self.size = code.call, code.name, size
        self.gives_advantages, self.names = code.gives_advantages, set(code.call.supplied)
        reads = {"logprobs", *self.names & {"entropies"}} if self.names & set(PER_TOKEN) else set()
        with untouched(self.call.function) as before:
            alone = self.gives_advantages or self._rows_are_apart()
            self.keeps_state = before.changed
            try:
                saving.encoded(before, [before.now()] if before.remembered else [])
            except saving.CannotSave as error:
                raise UsageError(f"{self.name} keeps state that a checkpoint cannot hold: {error}") from error
        self.shared = set() if alone and not self.keeps_state and not self.gives_advantages else reads

    @classmethod
    def of(cls, estimator: Estimator, trainer: str) -> TorchLoss | None:
        if not isinstance(estimator, Loss):
            return None
        code = estimator.code
        if not isinstance(code, FunctionCode):
            raise UsageError(f"{estimator.name} is a trainer: train with it directly, or name its loss")
        ways = code.call.conventions
        if ways.distributed or getattr(ways, "backward", False):
            raise UsageError(
                f"{estimator.name} runs its own backward pass or collectives: give the loss of one whole "
                f"batch, which is then cut up for {trainer}"
            )
        if missing := sorted(set(code.call.supplied) - {*OF_A_ROW, *_OF_A_ROUND, "device"}):
            fix = f"write it in terms of {', '.join(PER_TOKEN[:2])}, mask, and rewards or advantages"
            raise refusal(estimator, trainer, " and ".join(missing), fix)
        return cls(code, code.group_size)

    def calls(self, rows: Array, batch: Batch, advantages: Array, share: float) -> list[BoundCall]:
        """One for each of the batches along the leading axis."""
        if advantages.shape[-1] > 1 and "advantages" in self.names:
            raise UsageError(f"{self.name} takes one advantage per response: name token_advantages instead")
        return [
            BoundCall(
                self,
                rows[at].ravel(),
                batch.map(itemgetter((at, None))),
                advantages[at, None],
                share,
            )  # type: ignore[misc]
            for at in range(len(rows))
        ]

    def trial(self, groups: int = 2, width: int = 6) -> tuple[Batch, Array]:
        """A batch in which lengths and rewards vary, and advantages for it."""
        rng, shape = np.random.default_rng(0), (1, groups, self.size)
        lengths = 6 - np.arange(groups * self.size).reshape(shape) ** 2 % 5
        rewards = rng.permuted(np.broadcast_to(np.arange(self.size) % 2.0, shape), axis=-1)
        return Batch(np.arange(width) < lengths[..., None], rewards), rewards[..., None] - rng.random(
            (*shape, 1)
        )

    def trial_scores(self, rows: int, seed: int, scale: float = 1.0, gap: float = 0.1) -> dict[str, Tensor]:
        """Log-probabilities of about this `scale`, under policies that are about `gap` apart."""
        rng = np.random.default_rng(seed)
        level = scale * rng.uniform(0.5, 1.5, (rows, 6))
        scores = {name: -level * np.exp(gap * rng.normal(size=level.shape)) for name in PER_TOKEN}
        return {name: torch.tensor(np.abs(x) if name == "entropies" else x) for name, x in scores.items()}

    def _rows_are_apart(self) -> bool:
        """Whether some rows' gradient stays the same, however likely or stale the other rows' tokens are."""
        batch, advantages = self.trial()
        rows = np.arange(batch.rewards.size)
        call = BoundCall(self, rows, batch, advantages, 1.0, whole=False)
        for seed, scale in enumerate((0.01, 0.3, 1.0, 5.0)):
            mine = rows[rows % 3 == seed % 3]
            own = {name: each[mine] for name, each in self.trial_scores(len(rows), seed, scale).items()}
            alone = call.ascent(own, mine)
            for others in ((1e-3, 0.0), (scale, 0.1), (1.0, 1.0), (30.0, 0.02)):
                scores = self.trial_scores(len(rows), 10 + seed, *others)
                for name, each in scores.items():
                    each[mine] = own[name]
                among = call.ascent(scores, rows)
                if not all(
                    same(a[mine], b[mine])
                    for a, b in zip(alone[:2], among[:2], strict=True)
                    if a is not None and b is not None
                ):
                    return False
        return True


def same(first: Tensor, second: Tensor) -> bool:
    return bool(torch.allclose(first, second, 1e-5, 1e-7 * float(first.abs().max())))


class BoundCall:
    """A loss with one batch's rewards, masks and advantages. Its gradient is multiplied by `share`."""

    def __init__(
        self,
        loss: TorchLoss,
        rows: Array,
        batch: Batch,
        advantages: Array,
        share: float,
        whole: bool | None = None,
    ) -> None:
        self.loss, self.rows, self.share = loss, rows, share
        self.mask = torch.from_numpy(batch.mask.reshape(len(rows), -1))
        self.inputs = loss.call.inputs(script_of(batch, advantages))
        self._found: Ascent | None = None
        if bool(loss.shared) if whole is None else whole:
            given = {name: getattr(batch, name) for name in PER_TOKEN if getattr(batch, name) is not None}
            scores = {name: torch.from_numpy(each.reshape(len(rows), -1)) for name, each in given.items()}
            self._found = self.ascent(scores, np.arange(len(rows)))

    def ascent(self, scores: Mapping[str, Tensor], places: Array) -> Ascent:
        """With these scores in these rows, on their device. The old policy defaults to the current."""
        if self._found is not None:
            return self._found
        like = scores.get("logprobs", torch.zeros((0, 0), dtype=torch.float64))
        dtype = torch.float32 if self.loss.call.conventions.float32 else like.dtype
        self.mask = self.mask.to(like.device)
        self.inputs = {name: _moved(each, dtype, like.device) for name, each in self.inputs.items()}
        known, inputs = dict(scores), dict(self.inputs)
        for name, fallback in (("old", ""), ("sampler", "old_"), ("ref", "")):
            known.setdefault(f"{name}_logprobs", known.get(f"{fallback}logprobs", like))
        for name in self.loss.names & set(PER_TOKEN):
            inputs[name] = self.mask.to(dtype) * (-_STAND_IN if name == "entropies" else _STAND_IN)
            if len(places):
                own = known[name] * self.mask[places, : like.shape[1]]
                inputs[name][places, : like.shape[1]] = own.to(dtype)
        leaves = {name: inputs[name].requires_grad_() for name in ("logprobs", "entropies") if name in inputs}
        if "device" in inputs:
            inputs["device"] = like.device
        with torch.enable_grad():
            # Copies, so that code may change its inputs in place as it would a model's output.
            inputs = {name: each.clone() if torch.is_tensor(each) else each for name, each in inputs.items()}
            try:
                value = self.share * self.loss.call.evaluate(inputs).reshape(())
            except FAILURES as error:
                raise UsageError(
                    f"{self.loss.name} raised {failure(error, self.loss.call.function)}"
                ) from error
            found = {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
            if value.requires_grad:
                slopes = torch.autograd.grad(-value, list(leaves.values()), materialize_grads=True)
                found = dict(zip(leaves, slopes, strict=True))
        tokens = found.get("logprobs", torch.zeros_like(self.mask, dtype=dtype))
        return Ascent(tokens, found.get("entropies"), value.detach())


def _moved(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if not torch.is_tensor(value):
        return value
    return value.to(device, dtype if value.is_floating_point() else value.dtype)
