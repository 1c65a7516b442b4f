"""From the cells' outcomes to the table and its ranking."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl4llm.errors import UsageError, unknown
from rl4llm.sweep import ranking
from rl4llm.sweep.cell import Outcome
from rl4llm.sweep.grid import SET, Grid
from rl4llm.sweep.keys import key_for, tidy
from rl4llm.sweep.plan import Point
from rl4llm.sweep.ranking import FIGURES, Entry
from rl4llm.sweep.result import Sweep

_PER_ROLLOUT = "useful_snr_per_rollout"
_BUDGET = "For equal rollouts, give the grid a budget in place of steps."


@dataclass(frozen=True)
class Contest:
    """The key whose values compete, and the figure that judges them."""

    rank: str
    figure: str

    @classmethod
    def of(cls, grid: Grid, rank: str | None, figure: str | None) -> "Contest":
        """What is given here wins over the grid's."""
        rank = _rank(grid, rank or grid.rank)
        if name := figure or grid.figure:
            if tidy(name) not in FIGURES[grid.command]:
                raise unknown(f"figure of {grid.command},", tidy(name), FIGURES[grid.command])
            return cls(rank, tidy(name))
        if grid.command == "compare":
            return cls(rank, "useful_snr" if rank == "estimator" else _PER_ROLLOUT)
        no_optimum = 0 in grid.axes.get("beta", ()) or (
            grid.command != "train" and "none" in grid.axes.get("kl", ())
        )
        return cls(rank, "reward" if no_optimum else "kl_to_optimal")


def _rank(grid: Grid, written: str | None) -> str:
    if written is None:
        return "estimator"
    varied = [key for key, values in grid.axes.items() if len(values) > 1 or key == "estimator"]
    own = next((key for key in (written, SET + written) if key in varied), None)
    try:
        key = own or key_for(written)
    except UsageError:
        raise unknown("key to rank,", written, varied) from None
    if key not in varied:
        raise UsageError(f"the grid does not vary {key}, so there is nothing to rank: give it several values")
    return key


def gathered(
    grid: Grid,
    points: Sequence[Point],
    outcomes: Mapping[str, Outcome],
    reused: Collection[str],
    contest: Contest,
) -> Sweep:
    rows: list[dict[str, Any]] = []
    counts: Counter[str] = Counter()
    last_rows = []
    # In training, `length` is a figure.
    renamed = {"length": "max_length"} if grid.command == "train" else {}
    for point in points:
        if (outcome := outcomes.get(point.cell.key)) is None:
            continue
        counts["failed" if outcome.error else "reused" if point.cell.key in reused else "computed"] += 1
        # The labels come first among the columns, and also win over a row's own value of the same name.
        labels = {renamed.get(key, key): value for key, value in point.labels.items()}
        rows += [
            {**labels, **row, **labels, "error": outcome.error} for row in outcome.rows or [{"prompt": "all"}]
        ]
        if outcome.rows and point.labels[contest.rank] is not None:
            last_rows.append((point.labels, outcome.rows[-1]))

    def ranked(figure: str) -> list[Entry]:
        found = filter(None, (ranking.entry(labels, row, figure) for labels, row in last_rows))
        return ranking.ranked(found, grid.command, figure, contest.rank)

    entries, rank = ranked(contest.figure), contest.rank
    notes = list(grid.notes)
    if unequal := ranking.unequal_costs(entries, contest.figure, rank):
        fix = _per_rollout(ranked(_PER_ROLLOUT), rank) if grid.command == "compare" else _BUDGET
        notes.insert(0, f"{_unequal_cost(unequal, rank)} {fix}")
    return Sweep(
        grid.command,
        contest.figure,
        tuple(rows),
        ranking.standings(entries, grid.axes, rank),
        {own: tuple(each.value for each in entries if each.labels[rank] == own) for own in grid.axes[rank]},
        len(points),
        counts["computed"],
        counts["reused"],
        counts["failed"],
        notes=tuple(notes),
        rank=rank,
        unequal_cost=len(unequal),
    )


def _name(entry: Entry, rank: str) -> str:
    return entry.labels[rank] if rank == "estimator" else f"{rank} = {entry.labels[rank]}"


def _unequal_cost(pairs: Sequence[tuple[Entry, Entry]], rank: str) -> str:
    cheap, dear = min(pairs, key=lambda pair: (pair[0].rollouts or 0) / (pair[1].rollouts or 1))
    settings = "1 setting" if len(pairs) == 1 else f"{len(pairs):,} settings"
    gap = (
        f"{_name(dear, rank)} draws up to {(dear.rollouts or 0) / cheap.rollouts:.3g} times the rollouts of "
        f"{_name(cheap, rank)}"
        if cheap.rollouts
        else f"{_name(cheap, rank)} draws no rollouts"
    )
    return f"This ranking is at unequal cost in {settings}: {gap}."


def _per_rollout(entries: Sequence[Entry], rank: str) -> str:
    wins = Counter(_name(each, rank) for each in entries if each.best)
    most = max(wins.values(), default=0)
    leaders = [name for name, count in wins.items() if count == most]
    found = f"; then {' or '.join(leaders)} is most often best ({most:,} times)" if wins else ""
    return f"--figure {_PER_ROLLOUT} ranks at equal rollouts{found}."
