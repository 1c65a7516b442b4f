"""Flags that several commands share."""

import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from rl4llm.core.spelling import parse_settings, parse_value
from rl4llm.core.task import Task
from rl4llm.errors import UsageError
from rl4llm.tasks.catalogue import make_task

OUTPUT = Group("Output", sort_key=9)
Json = Annotated[bool, Parameter(help="Print only JSON.", group=OUTPUT, show_default=False)]
Out = Annotated[Path | None, Parameter(help="Also write files into this folder.", group=OUTPUT)]


def whole_numbers(flag: str, text: str) -> list[int]:
    """A list such as `2,8,64`."""
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"{flag} takes whole numbers separated by commas, not {text!r}") from None


def announce(paths: Sequence[Path]) -> None:
    """Say what was written, on standard error so that JSON stays alone."""
    sys.stdout.flush()
    print(f"wrote {', '.join(map(str, paths))}", file=sys.stderr)


def users_output_aside() -> AbstractContextManager[Any]:
    """While users' code runs, what it prints goes to standard error and so stays out of the JSON."""
    return redirect_stdout(sys.stderr)


@Parameter(name="*", group=Group("Task", sort_key=1))
@dataclass(frozen=True)
class TaskFlags:
    """
    Args:
        task: A name from `rl4llm list`, or file.py:name.
        vocab: The number of tokens.
        length: The longest response.
        targets: One target per prompt, as in 1,2,0,0.
        task_seed: The seed of the reference policy.
        concentration: Low values give a more opinionated reference.
        held_out: Prompts that are measured but not trained on, as in 2,3.
        reward_offset: Added to every reward.
        reward_scale: Multiplies every reward, before the offset.
    """

    task: str = "default"
    vocab: int | None = None
    length: int | None = None
    targets: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    task_seed: int | None = None
    concentration: float | None = None
    held_out: str | None = None
    reward_offset: float = 0.0
    reward_scale: float = 1.0

    def options(self) -> dict[str, Any]:
        """The keyword arguments of `make_task`."""
        return {
            "vocab": self.vocab,
            "length": self.length,
            "targets": None if self.targets is None else whole_numbers("--targets", self.targets),
            "seed": self.task_seed,
            "concentration": self.concentration,
            "held_out": [] if self.held_out is None else whole_numbers("--held-out", self.held_out),
            "reward_offset": self.reward_offset,
            "reward_scale": self.reward_scale,
        }

    def build(self) -> Task:
        return make_task(self.task, **self.options())


@Parameter(name="*", group=Group("Loss", sort_key=2))
@dataclass(frozen=True)
class LossFlags:
    """
    Args:
        kl: A KL term from `rl4llm list`, such as k1-reward or k3-loss.
        beta: The weight of the KL term; 0.5 unless given.
        entropy_bonus: The weight of each position's entropy.
        ratio: A ratio rule from `rl4llm list`, such as "clip(high=0.28)", in place of the estimator's own.
        correction: An importance weight between the old policy and the sampler, such as "truncated(cap=2)".
        groups_per_batch: How many groups share a batch's normalisers, or inf for the large-batch limit.
        set: name=value for an option of an estimator or of your function. May be repeated.
    """

    kl: str | None = None
    beta: float | None = None
    entropy_bonus: float | None = None
    ratio: str | None = None
    correction: str | None = None
    groups_per_batch: str | None = None
    set: Annotated[list[str] | None, Parameter(json_list=False)] = None

    def settings(self) -> dict[str, Any]:
        return parse_settings(self.set or [])

    def pieces(self) -> dict[str, Any]:
        """The options that were given, as `rl4llm.estimator` takes them."""
        groups = self.groups_per_batch
        given = {
            "kl": self.kl,
            "beta": self.beta,
            "entropy_bonus": self.entropy_bonus,
            "ratio": self.ratio,
            "correction": self.correction,
            "groups_per_batch": math.inf
            if groups == "∞"
            else None
            if groups is None
            else parse_value(groups),
        }
        return {name: value for name, value in given.items() if value is not None}
