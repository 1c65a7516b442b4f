"""What the verl and OpenRLHF targets share: dotted options, and our join of advantage and loss."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rl4llm.errors import UsageError, unknown, whole
from rl4llm.losses.script import Layout, Outcome, Script
from rl4llm.losses.target import Feature, Key, Option, Target
from rl4llm.losses.trainers.config_values import looks_mistyped, read_yaml, show

FEATURES = frozenset(
    {
        Feature.REWARDS,
        Feature.GROUPS,
        Feature.OLD,
        Feature.PADDING,
        Feature.JUNK,
        Feature.MASKED_ROWS,
        Feature.HOLES,
    }
)
WHY_NOT = {
    Feature.LOGITS: "the training loop, which turns logits into log-probabilities, is not covered",
    Feature.PAD_IS_EOS: "the training loop, which builds the mask, is not covered",
    Feature.TOKEN_IDS: "the training loop, which builds the mask, is not covered",
    Feature.ADVANTAGES: "its own advantage function is audited along with its loss",
    Feature.MISSING_REWARDS: "it has no notion of a missing reward",
    Feature.REF: "no KL term is switched on",
    Feature.SAMPLER: "no correction for the sampler is switched on",
    Feature.VALUES: "this advantage estimator uses no critic",
}


def layouts(declared: bool) -> tuple[Layout, ...]:
    """`declared` says that the user's options ask for micro-batches."""
    return tuple(Layout(count, declared=declared) for count in (2, 4, 8))


def loop_limit(trainer: str) -> str:
    return (
        f"{trainer}'s training loop is not covered: the audit calls its installed advantage and loss "
        "functions and joins them itself. Sampling, log-probabilities, masks, the critic's training "
        "and sums across devices did not run."
    )


@dataclass(frozen=True)
class Options:
    """Every option by its dotted name, and which of them the user gave."""

    values: Mapping[str, Any]
    keys: tuple[Key, ...]

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def given(self, use: str | None = None) -> dict[str, str]:
        return {key.name: key.value for key in self.keys if use in (None, key.use)}

    def group_size(self, name: str) -> int | None:
        """The user's own, as the defaults of 1 say nothing about how they train."""
        return whole(name, self[name], 1) if name in self.given() else None

    def under(self, prefix: str) -> dict[str, Any]:
        """The options directly under a section."""
        names = {
            name: name.removeprefix(prefix + ".") for name in self.values if name.startswith(prefix + ".")
        }
        return {short: self.values[name] for name, short in names.items() if "." not in short}

    def but(self, changes: Mapping[str, Any]) -> Options:
        return replace(self, values={**self.values, **changes})


def flatten(tree: Mapping[Any, Any], prefix: str = "", depth: int = 12) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping) and value and depth:
            flat.update(flatten(value, f"{prefix}{name}.", depth - 1))
        elif name != "_target_":
            flat[f"{prefix}{name}"] = value
    return flat


def gather(
    owner: str, known: Collection[str], used: Collection[str], settings: Mapping[str, object], config: object
) -> dict[str, Any]:
    """The user's options under their full names. A file, or Hydra's `+name`, may add unknown ones."""
    if isinstance(config, str | Path):
        config = read_yaml(config)
    if not isinstance(config, Mapping | None):
        raise UsageError(
            f"config for {owner} must be a YAML file's path or a mapping, not {type(config).__name__}"
        )

    def full_name(name: str, may_be_new: bool) -> str:
        new = not _endings(name, known) and not looks_mistyped(name.rpartition(".")[2], _leaves(used))
        return name.lstrip("+") if new and may_be_new else _full_name(owner, name, known, used)

    given = {full_name(name, True): value for name, value in flatten(config or {}).items()}
    return given | {full_name(name, name.startswith("+")): value for name, value in settings.items()}


def _endings(name: str, names: Collection[str]) -> list[str]:
    name = name.lstrip("+-")
    return [name] if name in names else [full for full in names if full.endswith("." + name)]


def _leaves(names: Collection[str]) -> list[str]:
    return [name.rpartition(".")[2] for name in names]


def _full_name(owner: str, name: str, known: Collection[str], used: Collection[str]) -> str:
    """The end of a name is enough, if it is the end of just one option, or of just one used one."""
    found = _endings(name, known)
    found = [full for full in found if full in used] or found
    if len(found) > 1:
        raise UsageError(f"{name!r} could be {' or '.join(found[:4])}: write more of its name")
    if found:
        return found[0]
    tails = {".".join(full.split(".")[-1 - name.count(".") :]) for full in known}
    raise unknown(f"option of {owner},", name, sorted(tails))


def account(
    name: str,
    value: Any,
    defaults: Mapping[str, Any],
    not_covered: Mapping[str, str],
    scaled: Mapping[str, str],
) -> Key:
    """The account of a key that the audit does not use. The tables map patterns to reasons."""
    shown = show(name, value)
    if name not in defaults:
        return Key(
            name, shown, "not covered", "not among the installed version's options, so its effect is unknown"
        )
    for pattern, note in not_covered.items():
        if re.fullmatch(pattern, name):
            if _same(value, defaults[name]):
                return Key(name, shown, "irrelevant", "at its default, which leaves the gradient alone")
            return Key(name, shown, "not covered", note)
    for pattern, note in scaled.items():
        if re.fullmatch(pattern, name):
            return Key(name, shown, "scaled down", note)
    return Key(name, shown, "irrelevant", "belongs to the training loop around the loss")


def _same(value: Any, default: Any) -> bool:
    try:
        return float(value) == float(default)
    except (TypeError, ValueError):
        return str(value).lower().replace("null", "none") == str(default).lower()


@dataclass(frozen=True)
class Tensors:
    """A script as a trainer holds it. Only `current` and `entropies` carry a gradient."""

    current: Tensor
    entropies: Tensor
    old: Tensor
    ref: Tensor
    sampler: Tensor
    values: Tensor
    mask: Tensor

    @classmethod
    def of(cls, script: Script) -> Tensors:
        tensor = partial(torch.tensor, dtype=torch.float32 if script.float32 else torch.float64)
        return cls(
            current=tensor(script.logprobs(), requires_grad=True),
            entropies=tensor(script.entropies(), requires_grad=True),
            old=tensor(script.logprobs("old")),
            ref=tensor(script.logprobs("ref")),
            sampler=tensor(script.logprobs("sampler")),
            values=tensor(script.token_values()),
            mask=torch.tensor(script.mask),
        )


class JoinedTarget(Target):
    #: Other values of options that, once the user has set them, should change the gradient.
    other_values: Mapping[str, tuple[Any, ...]]

    def __init__(self, settings: Options) -> None:
        self.settings = settings

    @abstractmethod
    def loss(self, script: Script, tensors: Tensors, pieces: list[slice]) -> Tensor:
        """The loss of one optimiser step that accumulates these micro-batches."""

    def run(self, script: Script) -> Outcome:
        tensors = Tensors.of(script)
        edges = np.linspace(0, script.rows, script.layout.micro_batches + 1).astype(int).tolist()
        with torch.random.fork_rng(devices=[]):  # some losses drop tokens at random
            torch.default_generator.manual_seed(0)
            loss = self.loss(script, tensors, list(map(slice, edges, edges[1:])))
        gradients = torch.autograd.grad(loss, [tensors.current, tensors.entropies], materialize_grads=True)
        weights, entropy_weights = (-gradient.double().numpy() for gradient in gradients)
        return Outcome(weights, loss.item(), entropy_weights)

    def options(self) -> Sequence[Option]:
        return [
            Option(
                name,
                [partial(self.but, {name: value}) for value in others if value != self.settings[name]],
                certain=False,  # most apply to only some losses
            )
            for name, others in self.other_values.items()
            if name in self.settings.given()
        ]

    def but(self, changes: Mapping[str, Any]) -> Self:
        return type(self)(self.settings.but(changes))
