"""Staging a script for a TRL trainer: the model, tokenizer, data, rewards and sampler that play it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from rl4llm.losses.script import Floats, Role, Script
from rl4llm.losses.target import CannotShow
from rl4llm.trainers.table_model import TableModel, table_model, table_tokenizer

#: Each prompt is its group's token and then this ordinary one, which no trainer should train on.
PROMPT_WORD = 0


class Stage:
    """State `row * (width + 1) + t` scores the prompt's last token at t = 0, then the row's tokens."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.groups = np.unique(script.group_ids, return_inverse=True)[1]
        self.prompts = int(self.groups.max()) + 1
        self.tokens = script.token_ids.copy()
        self.lengths = script.lengths.copy()
        # The only wholly masked row that TRL knows is one cut off before its EOS.
        cut = ~script.mask.any(axis=1)
        self.tokens[cut], self.lengths[cut] = PROMPT_WORD, script.width
        self.sampling: dict[str, Any] = {}
        """The sampling options that reached `generate`."""
        self.served: Counter[int] = Counter()
        self._rows = {self._key(self.groups[row], self.response(row)): row for row in range(script.rows)}

    def response(self, row: int) -> list[int]:
        return [int(token) for token in self.tokens[row, : self.lengths[row]]]

    def model(self, role: Role) -> TableModel:
        states = self.script.rows * (self.script.width + 1)
        empty = np.zeros((states, self.script.vocab), dtype=np.int64)
        model = table_model(empty, empty, [0] * self.prompts)
        self.load(model, role)
        model.script = self._generate
        model.dropout = torch.nn.Dropout()  # never called: it shows whether the trainer switches dropout off
        return model

    def load(self, model: TableModel, role: Role) -> None:
        """Give a model the weights of one of the script's policies."""
        logits = np.pad(self.script.logits(role), ((0, 0), (1, 0), (0, 0)))
        model.table.data = torch.tensor(logits.reshape(-1, self.script.vocab), dtype=torch.float32)
        model.model.walk = self._locate  # type: ignore[method-assign, assignment]

    def tokenizer(self) -> Any:
        return table_tokenizer(
            self.script.vocab, self.prompts, eos=self.script.eos_id, pad=self.script.pad_id
        )

    def prompt_dataset(self) -> Dataset:
        return _prompt_dataset(self.prompts)

    def pair_dataset(self) -> Dataset:
        """Without the EOS, which the trainer must add itself."""
        texts = ["".join(f"<t{t}>" for t in self.response(row)[:-1]) for row in range(self.script.rows)]
        prompts = [_prompt(group) for group in range(self.prompts)]
        return Dataset.from_dict({"prompt": prompts, "chosen": texts[::2], "rejected": texts[1::2]})

    def reward_functions(self, weights: Sequence[float]) -> list[Callable[..., list[float | None]]]:
        """One function for each weight, such that their weighted sum is the script's reward."""
        norm = sum(weight**2 for weight in weights)
        return [self._reward_function(weight / norm, k) for k, weight in enumerate(weights)]

    def vllm(self, fields: int) -> Any:
        """A stand-in for TRL's vLLM client whose `generate` returns this many fields."""
        stage = self

        class ScriptedVLLM:
            return_sampling_mask = False

            def __init__(self, **options: Any) -> None:
                stage.sampling = {**options, **(options.get("generation_kwargs") or {})}

            def sync_weights(self) -> None:
                """The script already holds the sampler's policy."""

            def generate(self, prompts: list[list[int]], **_: Any) -> tuple[Any, ...]:
                rows = stage._serve([max(ids) - stage.script.vocab for ids in prompts])
                table = stage.script.tables["sampler"]
                responses = [stage.response(row) for row in rows]
                logprobs = [
                    [[float(table[row, t, token])] for t, token in enumerate(response)]
                    for row, response in zip(rows, responses, strict=True)
                ]
                return (prompts, responses, logprobs, None, None)[:fields]

        return ScriptedVLLM

    def by_row(self, gradient: torch.Tensor) -> tuple[Floats, float]:
        """The table's gradient at the responses, shared among twin rows, and its norm at the prompts."""
        script = self.script
        table = gradient.double().numpy().reshape(script.rows, script.width + 1, script.vocab)
        twin = np.array([self._rows[self._key(self.groups[r], self.response(r))] for r in range(script.rows)])
        total = np.zeros_like(table)
        np.add.at(total, twin, table)
        shared = total[twin] / np.bincount(twin)[twin, None, None]
        return shared[:, 1:], float(np.linalg.norm(shared[:, 0]))

    def _locate(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Each position's state. Trainers shuffle rows, so a row is known by its prompt and tokens."""
        ids, width = input_ids.numpy(), self.script.width
        states = np.full(ids.shape, -1)
        for sequence, out in zip(ids, states, strict=True):
            start = int(sequence.argmax())
            rows = np.flatnonzero(self.groups == sequence[start] - self.script.vocab)
            seen = sequence[start + 2 : start + 2 + width]
            agree = np.cumprod(self.tokens[rows, : len(seen)] == seen, axis=1).sum(axis=1)
            span = min(width + 1, len(sequence) - start)
            out[start : start + span] = rows[agree.argmax()] * (width + 1) + np.arange(span)
        return torch.from_numpy(states)

    def _serve(self, groups: list[int]) -> list[int]:
        rows = []
        for group in groups:
            members = np.flatnonzero(self.groups == group)
            rows.append(int(members[self.served[group] % len(members)]))
            self.served[group] += 1
        return rows

    def _generate(self, groups: list[int], config: Any) -> list[list[int]]:
        self.sampling = vars(config)
        return [self.response(row) for row in self._serve(groups)]

    def _reward_function(self, share: float, number: int) -> Callable[..., list[float | None]]:
        def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float | None]:
            keys = [self._key(_numbers(p)[0], _numbers(c)) for p, c in zip(prompts, completions, strict=True)]
            if not all(key in self._rows for key in keys):
                raise CannotShow("its responses do not come from the model's generate() or from vLLM")
            rows = [self._rows[key] for key in keys]
            return [None if np.isnan(r) else float(share * r) for r in self.script.rewards[rows]]

        reward.__name__ = f"reward_{number}"
        return reward

    def _key(self, group: int, tokens: Sequence[int]) -> tuple[int, ...]:
        """Decoding drops special tokens, so they are no part of a row's key."""
        return (int(group), *(t for t in tokens if t not in (self.script.eos_id, self.script.pad_id)))


@cache
def _prompt_dataset(prompts: int) -> Dataset:
    return Dataset.from_dict({"prompt": [_prompt(group) for group in range(prompts)]})


def _prompt(group: int) -> str:
    return f"<p{group}><t{PROMPT_WORD}>"


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
