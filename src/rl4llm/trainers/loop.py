"""What the trainers' targets share: a real training step on one rank or several, and its rehearsal."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self
from unittest import mock

import numpy as np
import torch
from tqdm import tqdm

from rl4llm.errors import UsageError
from rl4llm.estimators.advantages.group import Overlong
from rl4llm.estimators.advantages.turns import TurnGae
from rl4llm.estimators.control import Learned, Table
from rl4llm.estimators.estimator import Estimator
from rl4llm.losses.ranks import on_ranks
from rl4llm.losses.script import ROLES, Outcome, Script
from rl4llm.losses.target import Feature, Option, Target, Traits
from rl4llm.trainers.keys import Options
from rl4llm.usercode.loading import describe

FEATURES = frozenset({Feature.REWARDS, Feature.GROUPS, Feature.LOGITS, Feature.MASKED_ROWS, Feature.HOLES})
WHY_NOT = {
    Feature.JUNK: "the trainer fills its own masked slots",
    Feature.PADDING: "the trainer does its own padding",
    Feature.PAD_IS_EOS: "its sampler, which the audit scripts, builds the mask",
    Feature.TOKEN_IDS: "its sampler, which the audit scripts, builds the mask",
    Feature.ADVANTAGES: "the trainer computes its own advantages",
    Feature.MISSING_REWARDS: "it has no notion of a missing reward",
    Feature.UNEVEN_GROUPS: "its groups all have the same size",
    Feature.REF: "no KL term is switched on",
    Feature.OLD: "its ratios are to the sampler, with no old policy between",
    Feature.SAMPLER: "no correction for the sampler is switched on",
    Feature.VALUES: "this advantage estimator uses no critic",
}


class LoopTarget(Target):
    def __init__(self, settings: Options, ranks: int) -> None:
        self.settings, self.ranks = settings, ranks

    @abstractmethod
    def run(self, script: Script) -> Outcome: ...

    def but(self, changes: Mapping[str, Any]) -> Self:
        return type(self)(self.settings.but(changes), self.ranks)

    def toggle(self, name: str, others: Sequence[Mapping[str, Any]], certain: bool) -> Option:
        """`others` are changes to the options, one of which should move the gradient."""
        return Option(name, [partial(self.but, changes) for changes in others], certain=certain)


def on_every_rank(script: Script, step: Callable[[int], Outcome]) -> Outcome:
    """Each rank runs the whole step, driver included, and trains on its own share of the batch."""
    uncompiled = torch.compiler.set_stance("force_eager")  # or each shape of batch is compiled anew
    with uncompiled, silenced(), _no_progress_bars(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for shuffles, and losses that drop tokens at random
        return on_ranks(script.layout.ranks, step)[0]


def _no_progress_bars() -> AbstractContextManager[Any]:
    """Nor the thread that tqdm would start to watch them."""
    start = tqdm.__init__

    def hidden(bar: Any, *args: Any, **options: Any) -> None:
        start(bar, *args, **options | {"disable": True})

    return mock.patch.multiple(tqdm, __init__=hidden, monitor_interval=0)


def only_size(estimator: Estimator | None) -> int | None:
    """The size of the audit's groups for a plugged-in estimator, if it cannot take every size from 2 up."""
    if estimator is not None and isinstance(table := estimator.control, Table):
        return len(table.values) // (1 + (table.length is not None))
    return estimator.min_group if estimator is not None and estimator.min_group > 2 else None


def _weighs_turns(estimator: Estimator) -> bool:
    advantage = estimator.advantage
    discounts = isinstance(advantage, TurnGae) and advantage.gamma * advantage.lam < 1
    return bool(discounts or advantage.structure.contrasted or estimator.aggregation.structure.by_rows)


def withheld(estimator: Estimator | None) -> dict[Feature, str]:
    """The inputs on which a plugged-in estimator rightly parts from what the checks expect, each with why."""
    found = {}
    if only_size(estimator):
        found[Feature.UNEVEN_GROUPS] = "its estimator does not take groups of every size"
    if estimator is not None and _weighs_turns(estimator):
        found[Feature.HOLES] = "to its estimator, masked tokens inside a response end a turn"
    return found


def unseen(estimator: Estimator | None) -> tuple[str, ...]:
    """What a plugged-in estimator does that the audit's short runs cannot bring out."""
    said = []
    if estimator is not None and isinstance(estimator.advantage, Overlong):
        said.append(
            f"{estimator.name} also penalises responses near the length limit. The audit's responses are "
            "short, so it sees that only under a short limit, such as 40."
        )
    if estimator is not None and _weighs_turns(estimator):
        said.append(f"{estimator.name} is a method for turns, and the audit gives it responses of one turn.")
    if estimator is not None and isinstance(estimator.control, Learned):
        said.append(f"{estimator.name} also learns a baseline, which is still 0 in the audit's single step.")
    return tuple(said)


def rehearse(name: str, target: Target, hint: str = "") -> None:
    try:
        target.run(tiny_script(target.traits.group_size or 2))
    except Exception as error:
        raise objection(name, error, hint) from error


@contextmanager
def silenced() -> Iterator[None]:
    """A logger made before the audit holds the real stderr, and would repeat itself for every batch."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def objection(name: str, error: BaseException, hint: str = "") -> UsageError:
    if isinstance(error, UsageError):
        return error
    cause = f"{name} cannot run with this configuration: {describe(error)}"
    return UsageError(f"{cause.rstrip('.')}. {hint}" if hint else cause)


def tiny_script(size: int = 2) -> Script:
    vocab, eos = Traits.vocab, Traits.eos_id
    return Script(
        token_ids=np.array([[row // 9, 1 + row % 9, eos] for row in range(size)]),
        lengths=np.full(size, 3),
        mask=np.ones((size, 3), dtype=bool),
        tables=dict.fromkeys(ROLES, np.full((size, 3, vocab), -np.log(vocab))),
        rewards=np.resize([1.0, 0.0], size),
        advantages=np.zeros(size),
        group_ids=np.zeros(size, dtype=np.int64),
        values=np.zeros((size, 3)),
        eos_id=eos,
        pad_id=Traits.pad_id,
    )
