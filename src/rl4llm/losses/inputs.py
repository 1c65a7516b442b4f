"""A script as the tensors that a user's function names, laid out in the way that it wants them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from rl4llm.losses.binding import EOS_NAMES, PAD_NAMES
from rl4llm.losses.script import Bools, Floats, Script

IGNORED = -100
"""What `labels` holds where there is nothing to train."""
_UNNORMALISED = 2.0
"""Added to log-probabilities to make logits, as a model's are not normalised."""

_ARRAYS: dict[str, Callable[[Script], Any]] = {
    "logprobs": lambda s: s.logprobs("current"),
    "old_logprobs": lambda s: s.logprobs("old"),
    "ref_logprobs": lambda s: s.logprobs("ref"),
    "sampler_logprobs": lambda s: s.logprobs("sampler"),
    "entropies": Script.entropies,
    "mask": lambda s: s.mask,
    "advantage_mask": lambda s: np.where(s.mask.any(1, keepdims=True), s.mask, s.present),
    "token_advantages": Script.token_advantages,
    "token_rewards": Script.token_rewards,
    "values": Script.token_values,
    "old_values": Script.old_values,
    "returns": Script.returns,
    "rewards": lambda s: s.rewards,
    "advantages": lambda s: s.advantages,
    "group_ids": lambda s: s.group_ids,
    "trajectory_ids": Script.trajectory_ids,
    "logits": lambda s: s.logits() + _UNNORMALISED,
    "old_logits": lambda s: s.logits("old") + _UNNORMALISED,
    "ref_logits": lambda s: s.logits("ref") + _UNNORMALISED,
    "teacher_logits": lambda s: s.teacher() * s.temperature + _UNNORMALISED,
    "teacher_logprobs": Script.teacher_logprobs,
    "token_ids": lambda s: s.token_ids,
    "labels": lambda s: np.where(s.mask, s.token_ids, IGNORED),
    "attention_mask": lambda s: s.present,
    "tokens": lambda s: s.token_ids,
    "turns": Script.turns,
    "states": Script.turns,
    "observations": Script.turns,
}
_WHOLE = ("group_ids", "trajectory_ids", "token_ids", "tokens", "labels", "turns", "states", "observations")
_FROM_A_MODEL = ("logprobs", "logits", "values", "entropies", "rewards")


@dataclass(frozen=True)
class Conventions:
    """How a function wants its inputs, where that cannot be told from their names."""

    mask: Literal["float", "bool", "long"] = "float"
    total_as_int: bool = False
    rewards_per_token: bool = False
    shift: Literal["none", "all", "logits", "masks"] = "none"
    """Whether logits at t score token t+1, with a prompt token put before all per-token inputs,
    before the token ids alone, or before those and the masks."""
    accumulate: Literal["sum", "mean"] = "mean"
    seed: int = 0
    advantages: Literal["rows", "column", "tokens"] = "rows"
    """The shape of `advantages`: rows, rows x 1, or rows x tokens."""
    group_ids: Literal["tensor", "array"] = "tensor"
    """Code that keys a dict by them needs an array: each entry of a tensor is a key of its own."""
    inverted: bool = False
    """Its `padding_mask` is 1 on the padding."""
    maskless: bool = False
    """It takes no mask and no token ids, so per-token advantages must be 0 wherever a token is masked."""
    backward: bool = False
    """It calls `backward` itself."""
    wrapped: bool = False
    """It reads a model's `.logits`."""
    whole_teacher: bool = False
    """`teacher_logprobs` covers the vocabulary, not just the sampled tokens."""
    packing: Literal["none", "flat", "row"] = "none"
    """Whether the rows are laid end to end: as a vector of tokens, or as a batch of one row."""
    padding: Literal["right", "left"] = "right"
    ids: tuple[int, int] | None = None
    """The user's pad and EOS ids, where they stand in for the script's."""
    float32: bool = False
    half: str | None = None
    """The half precision in which a model's outputs and the rewards come, when a script asks for `half`."""
    lifted: bool = False
    """Its casts to half precision are run as casts to float32, unless a script asks for `half`."""
    distributed: bool = False
    """It needs a process group even on one rank."""
    reduce: Literal["sum", "mean"] = "mean"
    """How the ranks' gradients are combined."""
    critic: bool = False
    """The gradient is taken in `values`, not in the policy."""


@dataclass(frozen=True)
class Totals:
    """What a piece of a batch is told about the whole."""

    tokens: int
    rows: int
    group_size: int
    ranks: int

    @classmethod
    def of(cls, script: Script) -> Totals:
        size = script.group_size
        if "trajectory_ids" in script.extras:
            size = len(np.unique(script.trajectory_ids()[:size]))
        return cls(int(script.mask.sum()), script.rows, size, script.layout.ranks)


@dataclass(frozen=True)
class Frame:
    """Turns a script's arrays, padded on the right, into a function's, and gradients back again."""

    script: Script
    conventions: Conventions
    totals: Totals

    def value(self, name: str) -> Any:
        script, conventions, totals = self.script, self.conventions, self.totals
        pad_id, eos_id = self._ids
        scalars = {
            "group_size": totals.group_size,
            "world_size": totals.ranks,
            "temperature": script.temperature,
            "top_k": script.top_k or script.vocab,
            "top_p": 1.0,
            "prompt_length": int(conventions.shift != "none"),
            "device": "cpu",
            "optimizer": None,
            **dict.fromkeys(PAD_NAMES, pad_id),
            **dict.fromkeys(EOS_NAMES, eos_id),
        }
        if name in scalars:
            return scalars[name]
        if name in ("total_tokens", "total_rows"):
            total = totals.tokens if name == "total_tokens" else totals.rows
            return total if conventions.total_as_int else torch.tensor(total, dtype=self._dtype(name))
        if name == "cu_seqlens":
            return torch.tensor(np.r_[0, np.cumsum(self._packed.sum(1))], dtype=torch.int32)
        array = self._placed(name)
        if name == "group_ids" and conventions.group_ids == "array":
            return array.copy()
        if name == "advantages" and conventions.advantages == "column":
            array = array[:, None]
        elif name == "mask" and conventions.inverted:
            array = ~array
        return torch.tensor(np.ascontiguousarray(array), dtype=self._dtype(name))

    def restored(self, name: str, array: Floats) -> Floats:
        """An array laid out as the input of this name, in the script's layout."""
        script, conventions = self.script, self.conventions
        if conventions.packing != "none":
            tokens = array[0] if conventions.packing == "row" else array
            array = np.zeros((*self._packed.shape, *tokens.shape[1:]))
            array[self._packed] = tokens
        if name == "logits" and conventions.shift != "none":
            array = array[:, :-1]
        elif conventions.shift == "all":
            array = array[:, 1:]
        return self._rolled(array, -script.lengths) if conventions.padding == "left" else array

    @property
    def token_shape(self) -> tuple[int, ...]:
        """Of an input with one number for each token."""
        return self._placed("mask").shape

    def _dtype(self, name: str) -> torch.dtype:
        script, conventions = self.script, self.conventions
        if name in _WHOLE:
            return torch.long
        if name.endswith("mask") and conventions.mask != "float":
            return torch.bool if conventions.mask == "bool" else torch.long
        if script.half and conventions.half and name.endswith(_FROM_A_MODEL):
            return torch.bfloat16 if conventions.half == "bfloat16" else torch.float16
        return torch.float32 if script.float32 or conventions.float32 else torch.float64

    def _array(self, name: str) -> Any:
        script, conventions = self.script, self.conventions
        if conventions.maskless and name.endswith("advantages"):
            script = script.but(junk={})
        if name == "rewards" and conventions.rewards_per_token:
            return script.token_rewards()
        if name == "advantages" and conventions.advantages == "tokens":
            return script.token_advantages()
        if name == "teacher_logprobs" and conventions.whole_teacher:
            return script.teacher()
        if name == "old_values" and not conventions.critic and name not in script.extras:
            # Advantages are built from these, and must not move with the policy's ratios.
            return script.with_junk(name, script.values * script.mask)
        return script.extras[name] if name in script.extras else _ARRAYS[name](script)

    def _placed(self, name: str) -> Any:
        array, conventions = self._array(name), self.conventions
        if array.ndim == 1:
            return array
        if conventions.padding == "left":
            array = self._rolled(array, self.script.lengths)
        array = self._shifted(name, array)
        if name in ("token_ids", "labels") and conventions.ids is not None:
            array = np.where(array == IGNORED, IGNORED, self._users_ids(*self._ids)[array.clip(0)])
        if conventions.packing == "none":
            return array
        return array[self._packed][None] if conventions.packing == "row" else array[self._packed]

    def _shifted(self, name: str, array: Any) -> Any:
        shift = self.conventions.shift
        if shift == "none":
            return array
        if array.ndim == 3:
            return np.concatenate([array, array[:, -1:]], axis=1)
        if name == "token_ids":
            prompt = min({0, 1, 2} - {self.script.pad_id, self.script.eos_id})
            return np.pad(array, ((0, 0), (1, 0)), constant_values=prompt)
        if name in ("labels", "attention_mask"):
            return np.pad(array, ((0, 0), (1, 0)), constant_values=IGNORED if name == "labels" else True)
        prompted = shift == "all" or (shift == "masks" and name.endswith("mask"))
        before = -1.0 if name.endswith("logprobs") else 0
        return np.pad(array, ((0, 0), (1, 0)), constant_values=before) if prompted else array

    def _rolled(self, array: Any, steps: Any) -> Any:
        columns = (np.arange(self.script.width) + steps[:, None]) % self.script.width
        return array[np.arange(self.script.rows)[:, None], columns]

    @property
    def _ids(self) -> tuple[int, int]:
        """The pad and EOS ids that the function sees. They differ wherever the script's do."""
        pad_id, eos_id = self.conventions.ids or (self.script.pad_id, self.script.eos_id)
        return pad_id + (pad_id == eos_id and self.script.pad_id != self.script.eos_id), eos_id

    def _users_ids(self, pad_id: int, eos_id: int) -> Any:
        ids = np.arange(self.script.vocab)
        ids[self.script.pad_id], ids[self.script.eos_id] = pad_id, eos_id
        return ids

    @cached_property
    def _packed(self) -> Bools:
        """The slots that a pack holds: each response, after its prompt token if it has one."""
        prompt = int(self.conventions.shift == "all")
        return np.arange(self.script.width + prompt) < self.script.lengths[:, None] + prompt
