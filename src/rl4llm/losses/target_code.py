"""Running a `Target`, such as an installed trainer, on the batches of a task.

A target has a vocabulary of its own, tells rows apart by their tokens, and has its own EOS. So at each
position the sampled token trades places with a label. Probabilities and lengths are kept. A response ends in
the target's EOS unless it was cut at the length limit; on a task with no end token, none was.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import Rl4llmError, UsageError
from rl4llm.estimators.batch import POLICIES, Batch
from rl4llm.losses.estimator import Ascent
from rl4llm.losses.script import ROLES, Script
from rl4llm.losses.staging import NEVER
from rl4llm.losses.target import CannotShow, Feature, Target
from rl4llm.usercode.calling import brief
from rl4llm.usercode.loading import describe


class TargetCode:
    function: Callable[..., Any] | None = None
    knows_groups = True

    def __init__(self, opened: Callable[[], AbstractContextManager[Target]], name: str) -> None:
        """`opened` gives the target, ready to run, for as long as a `with` block lasts."""
        self.opened, self.name = opened, name
        with opened() as target:
            self.traits = traits = target.traits
        if traits.kind not in ("loss", "advantage"):
            raise UsageError(
                f"{name} has no policy gradient, as it learns from {traits.kind}: audit it instead"
            )
        self.gives_advantages, self.seconds_per_group = traits.kind == "advantage", traits.seconds_per_call
        self.precision = "float32" if traits.float32 else "float64"
        self.group_size = traits.group_size or 4
        own = {"reference"} if Feature.REF in traits.features else set()
        self.reads = frozenset({"logprobs", "tokens", "distributions", *own})

    def __call__(self, batch: Batch, advantages: Array) -> Ascent:
        assert batch.distributions is not None
        tokens, logits = (
            np.zeros(batch.mask.shape),
            np.zeros((*batch.mask.shape, batch.distributions.shape[-1])),
        )
        with self.opened() as target:
            for index in range(len(batch.mask)):
                script, places = self._script(batch, advantages, index)
                found = self._run(target, script)
                if self.gives_advantages:
                    tokens[index] = found.weights.reshape(tokens.shape[1:])
                    continue
                ascent = np.take_along_axis(script.temperature * found.gradient(script), places, -1)
                logits[index] = ascent.reshape(logits.shape[1:])
                if not np.isfinite(ascent[script.mask]).all():
                    raise UsageError(f"{self.name} has a gradient of NaN for rewards {brief(script.rewards)}")
        return Ascent(tokens, None if self.gives_advantages else logits)

    def _run(self, target: Target, script: Script) -> Any:
        try:
            return target.run(script)
        except CannotShow as error:
            raise UsageError(f"{self.name} cannot be run on this task's groups: {error}") from error
        except Rl4llmError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"{self.name} raised {describe(error)} for rewards {brief(script.rewards)}"
            ) from error

    def _script(self, batch: Batch, advantages: Array, index: int) -> tuple[Script, Array]:
        """One batch, and the place of each of the task's tokens in it, (row, position, token)."""
        assert batch.tokens is not None
        assert batch.distributions is not None

        def rows(array: Array) -> Array:
            return array[index].reshape(-1, *array.shape[3:])

        traits, mask, tokens, every = (
            self.traits,
            rows(batch.mask),
            rows(batch.tokens),
            rows(batch.distributions),
        )
        if mask.shape[1] > (traits.max_length or mask.shape[1]):
            raise UsageError(f"{self.name} takes at most {traits.max_length} tokens: use a shorter --length")
        groups, size = batch.rewards.shape[1:]
        vocab, group_ids = max(traits.vocab, every.shape[-1]), np.arange(groups).repeat(size)
        labels = self._labels(
            np.column_stack([rows(batch.rewards), tokens]), rows(batch.lengths), group_ids, vocab
        )
        cut = np.flatnonzero(batch.cut[index])
        labels[cut, rows(batch.lengths)[cut] - 1] = min({0, 1, 2} - {traits.eos_id, traits.pad_id})
        own, sampled = np.arange(every.shape[-1]), tokens[..., None]
        places = np.where(own == sampled, labels[..., None], np.where(own == labels[..., None], sampled, own))
        places = np.where(mask[..., None], places, own)
        tables = {}
        for role in ROLES:
            tables[role] = np.full((*mask.shape, vocab), NEVER)
            logprobs = every[..., POLICIES.index("reference" if role == "ref" else role), :]
            np.put_along_axis(tables[role], places, logprobs.clip(NEVER), -1)
            tables[role][~mask] = -np.log(vocab)
        script = Script(
            token_ids=labels,
            lengths=rows(batch.lengths),
            mask=mask,
            tables=tables,
            rewards=rows(batch.rewards),
            advantages=rows(advantages)[:, 0],
            group_ids=group_ids,
            values=np.zeros(mask.shape) if batch.values is None else rows(batch.values),
            eos_id=traits.eos_id,
            pad_id=traits.pad_id,
            temperature=traits.temperature or traits.trained_temperature or 1.0,
        )
        return script, places

    def _labels(self, described: Array, lengths: Array, group_ids: Array, vocab: int) -> Array:
        """Tokens that spell each row's number among its group's distinct rows of that length, then EOS."""
        content = np.setdiff1d(np.arange(vocab), [self.traits.eos_id, self.traits.pad_id])
        kinds, width = np.column_stack([group_ids, lengths]), described.shape[1] - 1
        distinct, numbers = np.unique(np.column_stack([kinds, described]), axis=0, return_inverse=True)
        first = (distinct[:, :2] == kinds[:, None]).all(-1).argmax(-1)
        numbers, digits = numbers.ravel() - first, np.zeros((len(lengths), width), dtype=int)
        for position in range(width - 1):
            live = position < lengths - 1
            digits[:, position], numbers = (
                numbers % len(content),
                np.where(live, numbers // len(content), numbers),
            )
        if numbers.any():
            raise UsageError(
                f"{self.name} cannot tell this task's shortest responses apart: use a longer --length"
            )
        last = np.arange(width) - (lengths[:, None] - 1)
        return np.where(
            last < 0, content[digits], np.where(last == 0, self.traits.eos_id, self.traits.pad_id)
        )
