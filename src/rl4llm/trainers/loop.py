"""What the verl and OpenRLHF targets share: a real training step, on one rank or several."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self
from unittest import mock

import torch
from tqdm import tqdm

from rl4llm.losses.ranks import on_ranks
from rl4llm.losses.script import Layout, Outcome, Script
from rl4llm.losses.target import CannotShow, Feature, Option, Target
from rl4llm.trainers.dotted import Options
from rl4llm.trainers.layouts import Packing, across
from rl4llm.trainers.rehearsal import silenced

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


def layouts(
    ranks: int, *, accumulates: bool, dynamic: bool, removes_padding: bool, by_piece: bool = False
) -> tuple[Layout, ...]:
    """Each flag says that the user's options ask for it.

    A loss that works `by_piece` picks tokens within each micro-batch, so no split of it is a fault.
    """
    found = (
        *(Layout(count, declared=accumulates or dynamic) for count in (2, 4, 8)),
        *across(ranks, accumulates=accumulates or dynamic),
        Packing(remove_padding=True, ranks=ranks, declared=removes_padding),
        Packing(remove_padding=True, token_budget=0.4, ranks=ranks, declared=dynamic),
    )
    return tuple(replace(layout, declared=False) for layout in found) if by_piece else found


@dataclass(frozen=True)
class Batching:
    """A layout in a trainer's own terms."""

    step_rows: int
    """In one optimiser step, over all ranks."""
    micro_rows: int
    token_budget: int | None
    """Of a micro-batch, if they are filled by tokens."""
    remove_padding: bool

    @classmethod
    def of(cls, script: Script, prompt: int, *, dynamic: bool, remove_padding: bool) -> Batching:
        """`prompt` counts a prompt's tokens. The flags are the user's, which a `Packing` overrides."""
        layout, tokens = script.layout, script.lengths + prompt
        if script.rows % (layout.pieces * layout.ranks):
            raise CannotShow("the trainer cannot cut this batch up in that way")
        share = 1 / layout.pieces if dynamic else None
        if isinstance(layout, Packing):
            share, remove_padding = layout.token_budget, layout.remove_padding
        budget = None
        if share is not None:
            # Ranks hold unequal numbers of tokens, and one piece must mean one on each.
            budget = (
                tokens.sum() if share == 1 else max(tokens.max(), tokens.sum() * share / layout.ranks + 1)
            )
        rows = script.rows // layout.steps
        micro_rows = rows // (layout.micro_batches * layout.ranks)
        return cls(rows, micro_rows, None if budget is None else int(budget), remove_padding)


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
