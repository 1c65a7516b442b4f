"""An experiment's measurements as one tidy table. Its answer and its figure read nothing else."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rl4llm.core.arrays import Array

Row: TypeAlias = Mapping[str, Any]
Rows: TypeAlias = Iterator[Row]


class Amount(float):
    """A number that prints to three digits, with its standard error if it was sampled."""

    stderr: float | None

    def __new__(cls, value: float, stderr: float | None = None) -> "Amount":
        amount = super().__new__(cls, value)
        amount.stderr = stderr
        return amount

    def __str__(self) -> str:
        if not self.stderr:
            return f"{float(f'{self:.3g}'):,.0f}" if 100 <= abs(self) < 1e6 else f"{self:.3g}"
        # Down to the error's first digit, but no more than four digits of the value.
        places = max(-math.floor(math.log10(max(self.stderr, abs(self) * 1e-3))), 0)
        return f"{self:z,.{places}f} ± {max(self.stderr, 10.0**-places):,.{places}f}"

    def over(self, other: "Amount") -> "Amount":
        """The ratio, with the standard error that it has if the two are independent."""
        error = math.hypot(self.stderr or 0, (other.stderr or 0) * self / other) / abs(other)
        return Amount(self / other, error or None)


@dataclass(frozen=True)
class Data:
    """Rows of one experiment. `part` names a row's table, and a row with a `seed` is one of several draws."""

    rows: tuple[Row, ...]

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Data":
        return cls(tuple({"part": row["part"], "exact": "seed" not in row, **row} for row in rows))

    def where(self, **wanted: Any) -> "Data":
        rows = tuple(row for row in self.rows if all(row.get(key) == wanted[key] for key in wanted))
        if not rows:
            raise LookupError(f"no row has {wanted}")
        return Data(rows)

    def __getitem__(self, column: str) -> Array:
        """A numeric column, with NaN where a figure is undefined."""
        return np.array([row[column] for row in self.rows], dtype=float)

    def by(self, column: str) -> dict[Any, "Data"]:
        """The rows for each value of a column, in order of first appearance."""
        groups: dict[Any, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row[column], []).append(row)
        return {value: Data(tuple(rows)) for value, rows in groups.items()}

    def value(self, column: str, **wanted: Any) -> Amount:
        """One row's figure, or the median over seeds with its standard error (if they are about normal)."""
        found = self.where(**wanted)
        values = found[column]
        if len({row.get("seed") for row in found.rows}) < len(values):
            raise LookupError(f"{wanted} leaves {len(values)} rows that are not one per seed")
        if values.min() == values.max() or len(values) == 1:
            return Amount(values[0])
        return Amount(np.median(values), math.sqrt(math.pi / 2 * values.var(ddof=1) / len(values)))

    def ends(self, column: str, along: str, **wanted: Any) -> tuple[Amount, Amount]:
        """`value` at the first and at the last entry of the column `along`."""
        first, *_, last = self.where(**wanted).by(along).values()
        return first.value(column), last.value(column)

    def curve(self, x: str, y: str) -> tuple[Array, Array]:
        """The distinct x, and `value` of y at each."""
        groups = self.by(x)
        return np.array(list(groups)), np.array([group.value(y) for group in groups.values()])
