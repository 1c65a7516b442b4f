"""The ways in which trainers cut up and arrange a batch. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rl4llm.losses.script import Layout, Script
from rl4llm.losses.target import CannotShow


@dataclass(frozen=True)
class Packing(Layout):
    """A layout that overrides how the user's options arrange the rows of a micro-batch."""

    remove_padding: bool = False
    """A micro-batch's rows are joined end to end."""
    token_budget: float | None = None
    """Micro-batches are filled up to this share of a rank's tokens, rather than to a count of rows."""


def across(ranks: int, *, accumulates: bool) -> tuple[Layout, ...]:
    """The layouts that `--ranks` adds. `accumulates` says that the user asks for micro-batches."""
    if ranks == 1:
        return ()
    return Layout(ranks=ranks, declared=True), Layout(2, ranks=ranks, declared=accumulates)


def where_it_ran(trainer: str, ranks: int) -> str:
    where = "one CPU rank: --ranks 2 adds the sums across devices" if ranks == 1 else f"{ranks} CPU ranks"
    return f"{trainer}'s own step ran, from scripted rollouts to the gradient, on {where}."


def loop_layouts(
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
