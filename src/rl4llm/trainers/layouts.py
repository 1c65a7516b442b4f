"""The ways in which trainers cut up and arrange a batch. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass

from rl4llm.losses.script import Layout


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
