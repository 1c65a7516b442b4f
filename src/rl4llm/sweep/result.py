"""What a sweep returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl4llm.plumbing.spelling import parse_call

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Standing:
    """How often one choice is best, over all settings or over those with one value of another axis.

    A *choice* is a value of the ranked axis, and a *setting* is one value of every other axis.

    Attributes:
        estimator: the choice, if it is estimators that are ranked; otherwise None.
        axis, value: None for all settings.
        settings: how many it has a figure in.
        best: in how many of those none is better; `alone` leaves out the ties.
        median: of its figure.
    """

    estimator: str | None
    axis: str | None
    value: Any
    settings: int
    best: int
    alone: int
    median: float | None
    choice: Any

    @property
    def label(self) -> str:
        """The choice as tables and figures show it: an estimator by its `label`, if it was given one."""
        return str(parse_call(self.estimator)[1].get("label", self.choice) if self.estimator else self.choice)

    @property
    def share(self) -> float | None:
        return self.best / self.settings if self.settings else None


@dataclass(frozen=True, eq=False)
class Sweep:
    """The table and its summary. It prints as the command does.

    Attributes:
        judged_by: the name of the figure that says which is best.
        rank: the axis whose values compete.
        rows: one per cell and prompt, in the grid's order. A failed cell has one, with its `error`.
        values: each choice's figure in each setting where it has one.
        cells: how many the grid has. Each is `computed` now, `reused` from an earlier run, or `failed`.
        changed: what differs from the last run in the same folder.
        unequal_cost: in how many settings the choices were ranked although their rollouts differ.
    """

    command: str
    judged_by: str
    rows: tuple[Mapping[str, Any], ...] = field(repr=False)
    summary: tuple[Standing, ...] = field(repr=False)
    values: Mapping[Any, tuple[float, ...]] = field(repr=False)
    cells: int
    computed: int
    reused: int
    failed: int
    changed: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = field(default=(), repr=False)
    rank: str = "estimator"
    unequal_cost: int = 0

    @property
    def complete(self) -> bool:
        return self.computed + self.reused + self.failed == self.cells

    @property
    def leaders(self) -> list[Standing]:
        """The standings over all settings, most often best first."""
        found = (each for each in self.summary if each.axis is None)
        return sorted(found, key=lambda each: (-(each.share or 0), -each.alone, -each.settings))

    def __str__(self) -> str:
        from rl4llm.sweep.report import sweep_summary

        return str(sweep_summary(self))

    def _repr_html_(self) -> str:
        from rl4llm.sweep.report import sweep_summary

        return sweep_summary(self).html()

    def figure(self) -> "Figure":
        """A new matplotlib figure of the standings."""
        from rl4llm.sweep.figure import sweep_figure

        return sweep_figure(self)

    def to_pandas(self) -> Any:
        """`rows` as a pandas.DataFrame."""
        from rl4llm.sweep.report import sweep_frame

        return sweep_frame(self)
