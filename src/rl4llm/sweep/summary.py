"""From the cells' outcomes to the table and its ranking."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl4llm.errors import UsageError, unknown
from rl4llm.sweep import ranking
from rl4llm.sweep.cell import Outcome
from rl4llm.sweep.grid import SET, Grid, key_for, tidy
from rl4llm.sweep.plan import Point
from rl4llm.sweep.ranking import FIGURES, Entry
from rl4llm.sweep.result import Sweep

_PER_ROLLOUT = "useful_snr_per_rollout"
_BUDGET = "For equal rollouts, give the grid a budget in place of steps."


@dataclass(frozen=True)
class Contest:
    """The key whose values compete, and the figure that judges them: the user's, if it is `asked`."""

    rank: str
    figure: str
    asked: bool = False

    @classmethod
    def of(cls, grid: Grid, rank: str | None, figure: str | None) -> "Contest":
        """What is given here wins over the grid's."""
        rank = _rank(grid, rank or grid.rank)
        if name := figure or grid.figure:
            if tidy(name) not in FIGURES[grid.command]:
                raise unknown(f"figure of {grid.command},", tidy(name), FIGURES[grid.command])
            return cls(rank, tidy(name), asked=True)
        if grid.command == "compare":
            return cls(rank, "useful_snr" if rank == "estimator" else _fair_figure(rank))
        no_optimum = 0 in grid.axes.get("beta", ()) or (
            grid.command != "train" and "none" in grid.axes.get("kl", ())
        )
        return cls(rank, "reward" if no_optimum else "kl_to_optimal")


def _fair_figure(rank: str) -> str:
    """What ranks at equal rollouts. Larger groups leave a step fewer prompts, which adds noise."""
    return "efficiency" if rank == "group_size" else _PER_ROLLOUT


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
            {**labels, **row, **labels, **_own_batch(row), "error": outcome.error}
            for row in outcome.rows or [{"prompt": "all"}]
        ]
        if outcome.rows and point.labels[contest.rank] is not None:
            last_rows.append((point.labels, outcome.rows[-1]))

    def found(figure: str) -> list[Entry]:
        return [own for labels, row in last_rows if (own := ranking.entry(labels, row, figure))]

    def ranked(figure: str) -> list[Entry]:
        return ranking.ranked(found(figure), grid.command, figure, rank)

    rank, figure, notes = contest.rank, contest.figure, []
    unequal = ranking.unequal_costs(found(figure), figure, rank)
    if unequal and grid.command == "compare" and not contest.asked:
        notes.append(f"The ranking is per rollout, since {_gap(unequal, rank)}.")
        figure, unequal = _fair_figure(rank), []
    if unequal:
        fix = _at_equal_cost(ranked(_fair_figure(rank)), rank) if grid.command == "compare" else _BUDGET
        settings = "1 setting" if len(unequal) == 1 else f"{len(unequal):,} settings"
        notes.append(f"This ranking is at unequal cost in {settings}: {_gap(unequal, rank)}. {fix}")
    elif (rank, figure) == ("group_size", _PER_ROLLOUT):
        cause = "This figure counts no variance between prompts, so it flatters large groups."
        notes.append(f"{cause} {_at_equal_cost(ranked('efficiency'), rank)}")
    entries = found(figure)
    return Sweep(
        grid.command,
        figure,
        tuple(rows),
        ranking.standings(ranked(figure), grid.axes, rank),
        {own: tuple(each.value for each in entries if each.labels[rank] == own) for own in grid.axes[rank]},
        len(points),
        counts["computed"],
        counts["reused"],
        counts["failed"],
        notes=(*notes, *_batches(entries, rank), *grid.notes),
        rank=rank,
        unequal_cost=len(unequal),
        entries=tuple(entries),
    )


def _own_batch(row: Mapping[str, Any]) -> dict[str, Any]:
    """The batch that a row was computed for, which is not always the grid's."""
    return {key: row[key] for key in ("groups_per_batch",) if row.get(key) is not None}


def _batches(entries: Sequence[Entry], rank: str) -> Iterator[str]:
    """Which choices are for another batch than the grid's."""
    names: dict[Any, dict[str, None]] = {}
    for each in entries:
        asked = "inf" if rank == "groups_per_batch" else each.labels.get("groups_per_batch", "inf")
        if each.batch not in (None, asked):
            names.setdefault(each.batch, {})[each.labels["estimator"]] = None
    for batch, own in names.items():
        size = "a large batch" if batch == "inf" else f"a batch of {batch:,} group{'s' * (batch != 1)}"
        yield f"Some figures of {', '.join(own)} are for {size}."
    if names:
        yield (
            "Figures for different batches are never ranked against each other. Each batch is a setting of "
            "its own, in which the estimators that read no batch take part too."
        )


def _name(entry: Entry, rank: str) -> str:
    return entry.labels[rank] if rank == "estimator" else f"{rank} = {entry.labels[rank]}"


def _gap(pairs: Sequence[tuple[Entry, Entry]], rank: str) -> str:
    cheap, dear = min(pairs, key=lambda pair: (pair[0].rollouts or 0) / (pair[1].rollouts or 1))
    if not cheap.rollouts:
        return f"{_name(cheap, rank)} draws no rollouts"
    times = (dear.rollouts or 0) / cheap.rollouts
    return f"{_name(dear, rank)} draws up to {times:.3g} times the rollouts of {_name(cheap, rank)}"


def _at_equal_cost(entries: Sequence[Entry], rank: str) -> str:
    wins = Counter(_name(each, rank) for each in entries if each.best)
    most = max(wins.values(), default=0)
    leaders = [name for name, count in wins.items() if count == most]
    found = f"; then {' or '.join(leaders)} is most often best ({most:,} times)" if wins else ""
    return f"--figure {_fair_figure(rank)} ranks at equal rollouts{found}."
