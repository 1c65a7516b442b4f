"""The one table behind every reader: rows of a log go in, and each run's curves come out."""

from __future__ import annotations

import math
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.columns import CHOSEN, EVALUATION, GUESSED, LOOSE, PART, Meaning, Names, held_out, listed
from rl4llm.diagnose.results import Configuration, Curve
from rl4llm.errors import UsageError

if TYPE_CHECKING:
    from rl4llm.diagnose.responses import Responses

_NUMBER = re.compile(
    r"""\s*['"]?(?:[\w.]+\()?([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?))(?![\w.])""", re.I
)
_MOST_RUNS = 256
# Columns that tell runs apart even if no step repeats; those that never do; and those that tell stages apart.
_RUN = re.compile(r"(run|experiment|exp|trial)([ _-]?(id|name))?|seed", re.I)
_NOT_RUN = re.compile(r"rank|worker|sample|idx|index|prompt|completion|response|input|output|time|date", re.I)
_STAGE = re.compile(r"split|mode|phase|stage|subset|type|kind", re.I)
# A long table has a row for each figure, which one of these columns names.
LONG_NAMES, LONG_VALUE = ("metric", "key", "tag", "variable", "name"), "value"


class NoFiguresError(UsageError):
    """A table that is no run's log. In a folder it is passed over."""


@dataclass
class RunLog:
    """What some files say about one run.

    Attributes:
        label: The run's name, if the files hold several runs.
        curves: The figures, by our names.
        columns: The file's name for each of them, and for the step.
        guessed: The figures whose column has no trainer's name for it.
        unknown: For a figure that was logged but cannot be used, why.
        started: When its first line was written, if the file says.
        notes: What the user should know about how the files were read.
    """

    label: str = ""
    curves: dict[str, Curve] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    guessed: set[str] = field(default_factory=set)
    unknown: dict[str, str] = field(default_factory=dict)
    responses: Responses | None = None
    configuration: Configuration | None = None
    started: float | None = None
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < 20:
            self.notes.append(text)

    def take_in(self, other: RunLog, *, prefer: bool) -> None:
        """Add another's steps. Where both have a step, `prefer` says whether the other's value counts."""
        for name, curve in other.curves.items():
            own = self.curves.setdefault(name, curve)
            if own is not curve:
                self.curves[name] = own.overwritten_by(curve) if prefer else curve.overwritten_by(own)
        self.columns = other.columns | self.columns
        self.unknown = other.unknown | self.unknown
        self.guessed |= other.guessed
        first, second = (other, self) if prefer else (self, other)
        self.responses = first.responses or second.responses
        self.configuration = first.configuration or second.configuration
        self.notes += [note for note in other.notes if note not in self.notes]

    @property
    def first_step(self) -> float:
        """The first step of training. An evaluation may come before it."""
        trained = (curve for name, curve in self.curves.items() if not name.startswith(EVALUATION))
        return min((curve.steps[0] for curve in trained if len(curve)), default=math.inf)

    def __bool__(self) -> bool:
        return any(self.curves.values())


def means_by_step(steps: Array, values: Array) -> Curve:
    """The mean at each step of the values that are not NaN."""
    present = ~np.isnan(values)
    distinct, places = np.unique(steps[present], return_inverse=True)
    return Curve.of(distinct, np.bincount(places, values[present]) / np.bincount(places))


class _Column:
    """A column's filled cells, in twelve bytes each. Without a meaning they are codes of `labels`."""

    __slots__ = ("codes", "labels", "meaning", "rows", "values")

    def __init__(self, meaning: Meaning | None) -> None:
        self.meaning = meaning
        self.rows, self.values = array("i"), array("d")
        self.labels: list[str] = []
        self.codes: dict[object, int] = {}

    def code(self, label: object) -> int | None:
        """Labels that differ only in case, in how a letter is encoded or in a final period are one."""
        plain = unicodedata.normalize("NFKC", str(label)).strip(" .").casefold()
        if not plain:
            return None
        if plain not in self.codes:
            self.codes[plain] = len(self.labels)
            self.labels.append(str(label))
        return self.codes.setdefault(label, self.codes[plain])

    def filled(self, count: int) -> Array:
        """(row,), with NaN in the empty cells."""
        cells = np.full(count, np.nan)
        cells[np.asarray(self.rows)] = self.values
        return cells


class Table:
    """Takes the rows of one file in turn, under the file's own names.

    Args:
        name: The file, for messages.
        names: What each column means.
        in_order: Whether rows are in the order written, so that a step back is a resumed run.
        several: Whether the file may hold several runs, told apart by a column.
    """

    def __init__(self, name: str, names: Names, *, in_order: bool, several: bool = False) -> None:
        self.name, self.names = name, names
        #: What every run of the file shares: its notes, configuration and start.
        self.shared = RunLog()
        self.count = 0
        self._in_order, self._several = in_order, several
        self._columns: dict[str, _Column | None] = {}

    def add(self, row: Mapping[str, object]) -> None:
        if self._several and LONG_VALUE in row:
            row = _widened(row)
        columns, at = self._columns, self.count
        for key, value in row.items():
            column = columns[key] if key in columns else self._new(key)
            if column is None or value is None:
                continue
            if column.meaning is not None:
                number = value if type(value) is float else as_number(value)
            elif isinstance(value, str | int | float) and len(column.labels) <= _MOST_RUNS:
                number = column.codes[value] if value in column.codes else column.code(value)
            else:
                number = columns[key] = None
            if number is not None:
                column.rows.append(at)
                column.values.append(number)
        self.count += 1

    def _new(self, key: str) -> _Column | None:
        meant = self.names.meaning(key)
        if meant and meant.figure == "run":
            column: _Column | None = _Column(None)
        else:
            column = _Column(meant) if meant or self._several else None
        if len(self._columns) < 10_000:
            self._columns[key] = column
        return column

    def logs(self, *, numbered: bool = False) -> list[RunLog]:
        """Each run in the file.

        Args:
            numbered: Whether rows are numbered from 1 if no column gives their steps.
        """
        columns = {key: column for key, column in self._columns.items() if column and column.rows}
        meanings = _meanings({key: c.meaning for key, c in columns.items() if c.meaning})
        counters = {key: meanings.pop(key) for key, meant in list(meanings.items()) if meant.figure == "step"}
        if not meanings:
            if others := [key for key in self._columns if key not in counters and key.strip()]:
                raise NoFiguresError(
                    f"no column of {self.name} is named like a reward or another figure of a run. It has "
                    f"{listed(others)}: say which is the reward, as in `--column reward=NAME`"
                )
            return [self.shared]
        if not counters and not numbered:
            raise NoFiguresError(
                f"{self.name} has no column of steps among {listed(self._columns)}: export it with the step "
                "as the x axis, or name one with `--column step=NAME`"
            )
        labels = {key: c for key, c in columns.items() if not c.meaning}
        figures = {key: (np.asarray(columns[key].rows), np.asarray(columns[key].values)) for key in meanings}
        self._set_evaluations_apart(figures, meanings, labels)
        clock = _Clock({key: columns[key].filled(self.count) for key in counters}, counters, self.count)
        if clock.key is None:
            self.shared.note(
                f"Nothing in {self.name} gives each line its step, so its lines are numbered from 1."
            )
        return [
            self._log(label, own, clock, figures, meanings)
            for label, own in self._runs(labels, clock, [rows for rows, _ in figures.values()])
        ]

    def _set_evaluations_apart(
        self,
        figures: dict[str, tuple[Array, Array]],
        meanings: dict[str, Meaning],
        labels: dict[str, _Column],
    ) -> None:
        """A column such as `split` may say that a row is an evaluation's."""
        for key in [key for key in labels if _STAGE.fullmatch(key.strip()) and not self.names.role(key)]:
            stages = {label: code for code, label in enumerate(labels[key].labels) if held_out(label)}
            codes = labels.pop(key).filled(self.count) if stages else None
            for stage, code in stages.items():
                for name, (rows, values) in list(figures.items()):
                    apart = codes[rows] == code  # type: ignore[index]
                    if meanings[name].figure.startswith(EVALUATION):
                        continue
                    figures[name] = rows[~apart], values[~apart]
                    if meanings[name].figure.startswith("reward") and "std" not in meanings[name].figure:
                        figures[f"{name} ({stage})"] = rows[apart], values[apart]
                        meanings[f"{name} ({stage})"] = Meaning(f"{EVALUATION}{name} ({stage})", GUESSED)

    def _runs(self, labels: dict[str, _Column], clock: _Clock, used: list[Array]) -> list[tuple[str, Array]]:
        """Each run's name, and which rows are its."""
        rows = max(used, key=len)
        codes = {key: np.nan_to_num(column.filled(self.count), nan=-1) for key, column in labels.items()}
        varying = [key for key in codes if len(np.unique(codes[key][rows])) > 1]
        keys = [key for key in codes if self.names.role(key) == "run"]
        keys = keys or [key for key in varying if _RUN.fullmatch(key.strip())]

        def repeats(names: Iterable[str]) -> float:
            marks = np.stack([clock.steps[rows], *(codes[key][rows] for key in names)], 1)
            return 1 - len(np.unique(marks, axis=0)) / max(len(rows), 1)

        others = [key for key in varying if key not in keys and not _NOT_RUN.search(key)]
        if others and not any(map(self.names.role, keys)) and (repeated := repeats(keys)) > 0.1:
            # A column of settings has few values, each on many rows.
            sizes = {key: len(labels[key].labels) for key in others}
            few = sorted((key for key in others if 2 * sizes[key] <= len(rows)), key=sizes.__getitem__)[:8]
            tried = (list(each) for size in (1, 2) for each in combinations(few, size))
            keys += next((each for each in tried if repeats([*keys, *each]) < repeated / 4), [])
        if not keys:
            return [("", np.ones(self.count, bool))]
        self.shared.columns["run"] = ", ".join(keys)
        self.shared.guessed.add("run")
        kinds, first, which = np.unique(
            np.stack([codes[key] for key in keys], 1), axis=0, return_index=True, return_inverse=True
        )

        def name(kind: Array) -> str:
            values = (
                labels[key].labels[int(c)] if c >= 0 else "none" for key, c in zip(keys, kind, strict=True)
            )
            named = zip(keys, values, strict=True)
            return ", ".join(
                f"{key} {value}" if as_number(value) is not None else value for key, value in named
            )

        return [(name(kinds[at]), which.ravel() == at) for at in np.argsort(first)]

    def _log(
        self,
        label: str,
        own: Array,
        clock: _Clock,
        figures: dict[str, tuple[Array, Array]],
        meanings: dict[str, Meaning],
    ) -> RunLog:
        log = RunLog(label, started=self.shared.started)
        log.take_in(self.shared, prefer=True)
        trained = np.zeros(self.count, bool)
        for key, (rows, _) in figures.items():
            trained[rows] |= not meanings[key].figure.startswith(EVALUATION)
        steps = clock.of_run(own, trained)
        figures = {key: (r[~np.isnan(steps[r])], v[~np.isnan(steps[r])]) for key, (r, v) in figures.items()}
        repeated = any(len(np.unique(steps[rows])) < len(rows) for rows, _ in figures.values())
        kept = _not_abandoned(steps, trained, log) if self._in_order and repeated else own
        curves = {}
        for key, (rows, values) in figures.items():
            if kept[rows].any():
                curves[key] = self._curve(
                    key, steps[rows[kept[rows]]], values[kept[rows]], meanings[key], log
                )
        _choose(curves, meanings, log, self.name)
        if self._several and not any(name == "reward" or name.startswith(EVALUATION) for name in log.curves):
            others = [key for key in self._columns if self.names.meaning(key) is None and key.strip()]
            if others:
                log.unknown["reward"] = (
                    f"no column is named like a reward (if one of {listed(others)} is, say so with `--column "
                    "reward=NAME`)"
                )
        if clock.key and log:
            log.columns["step"] = clock.key
            log.guessed |= {"step"} if clock.guessed else set()
        return log

    def _curve(self, key: str, steps: Array, values: Array, meant: Meaning, log: RunLog) -> Curve:
        """Steps that mostly have several rows, as from several ranks, get their mean."""
        curve = Curve.of(steps, values)
        last = curve.values[np.searchsorted(curve.steps, steps)]
        differing = len(np.unique(steps[np.isfinite(values) & (values != last)]))
        if differing > max(len(curve) / 2, 2) and (np.diff(steps) == 0).sum() >= differing:
            log.note(
                f"{self.name} has several rows a step, and their mean is taken. If they are different runs, "
                "name the column that tells them apart with `--column run=NAME`."
            )
            return means_by_step(steps, values)
        if differing and meant.figure == "reward":
            log.note(
                f"{self.name} gives some steps several values of {key}, and the last counts. If they are "
                "different runs, add a column `run`."
            )
        return curve


class _Clock:
    """Each row's step, from the best of the columns that count something."""

    def __init__(self, columns: dict[str, Array], meanings: dict[str, Meaning], count: int) -> None:
        def varies(key: str) -> bool:
            return bool(np.fmax.reduce(columns[key]) > np.fmin.reduce(columns[key]))

        def counts(key: str) -> bool:
            return bool((columns[key] % 1 > 0).mean() < 0.1)

        with np.errstate(invalid="ignore"):
            ranked = sorted(
                columns, key=lambda k: (meanings[k].rank != CHOSEN, not varies(k), meanings[k].rank)
            )
            ranked = [key for key in ranked if counts(key) or meanings[key].rank == CHOSEN]
            self.key = ranked[0] if ranked and counts(ranked[0]) else None
        self.guessed = self.key is not None and not 0 <= meanings[self.key].rank < GUESSED
        self.steps = np.arange(1.0, count + 1) if self.key is None else columns[self.key]
        for key in ranked[1:] if self.key else ():
            # Rows of one file may spell the step differently, as an evaluation's often does.
            agrees = not (np.abs(self.steps - columns[key]) > 0).any()
            if "global_step" in key or (agrees and "step" in key.lower()):
                self.steps = np.where(np.isnan(self.steps), columns[key], self.steps)
        with np.errstate(invalid="ignore"):
            self.steps = np.where(
                (self.steps >= 0) & (self.steps < 2**53) & (self.steps % 1 == 0), self.steps, np.nan
            )
        self._outer = [columns[key] for key in columns if key != self.key and meanings[key].rank > GUESSED]

    def of_run(self, own: Array, trained: Array) -> Array:
        """(row,), and NaN outside the run. An evaluation with no step has that of the row before it."""
        steps = np.where(own, self.steps, np.nan)
        if self.key is None:
            return np.where(own, np.cumsum(own & trained), np.nan)
        rows = np.flatnonzero(~np.isnan(steps) & trained)
        back = np.flatnonzero(np.diff(steps[rows]) < 0)
        before, after = rows[back], rows[back + 1]
        # A count that starts again with each epoch is continued.
        if 0 < len(back) < len(rows) / 2 and any(
            (outer[after] > outer[before]).all() for outer in self._outer
        ):
            jumps = np.zeros(len(steps))
            jumps[after] = steps[before] + (steps[after] == 0)
            steps += np.cumsum(jumps)
        latest = np.maximum.accumulate(np.where(np.isnan(steps), 0, np.arange(len(steps))))
        return np.where(own & ~trained & np.isnan(steps), steps[latest], steps)


def _widened(row: Mapping[str, object]) -> Mapping[str, object]:
    key = next((name for name in LONG_NAMES if isinstance(row.get(name), str)), None)
    if key is None:
        return row
    return {name: cell for name, cell in row.items() if name not in (key, LONG_VALUE)} | {
        str(row[key]): row[LONG_VALUE]
    }


def _not_abandoned(steps: Array, trained: Array, log: RunLog) -> Array:
    """(row,). A run that goes back to a step replaces what it had written from there on."""
    rows = np.flatnonzero(~np.isnan(steps) & trained)
    back = np.flatnonzero(np.diff(steps[rows]) < 0)
    limits = np.full(len(steps) + 1, np.inf)
    if len(back) < max(len(rows) / 4, 2):
        limits[rows[back + 1]] = steps[rows[back + 1]]
        for at in back[:5]:
            before, after = steps[rows[at : at + 2]]
            log.note(f"The run goes back from step {before:.0f} to {after:.0f}; the later lines count.")
    return steps < np.minimum.accumulate(limits[::-1])[::-1][1:]


def _meanings(found: dict[str, Meaning]) -> dict[str, Meaning]:
    """A trainer's log gets no loose guess: of its dozens of figures, those needed have known names."""
    known = {key: meant.figure for key, meant in found.items() if 0 <= meant.rank < GUESSED}
    if not any("/" in key.removeprefix("train/") for key in known):
        return found
    evaluates = any(figure.startswith(EVALUATION) for figure in known.values())

    def doubtful(key: str, meant: Meaning) -> bool:
        spare = (evaluates and meant.figure.startswith(EVALUATION)) or "return" in key.lower()
        return meant.rank >= LOOSE or (meant.rank >= GUESSED and spare)

    return {key: meant for key, meant in found.items() if not doubtful(key, meant)}


def _choose(curves: dict[str, Curve], meanings: dict[str, Meaning], log: RunLog, name: str) -> None:
    """Give each figure its best column. Columns that are equally likely and differ are not chosen between."""
    rivals: dict[str, list[str]] = defaultdict(list)
    for key in sorted(curves, key=lambda key: meanings[key].rank):
        rivals[meanings[key].figure].append(key)
    if "reward" not in rivals:
        parts = [
            key for key in curves if meanings[key].figure.startswith(PART) and meanings[key].rank >= GUESSED
        ]
        for key in parts:
            del rivals[meanings[key].figure]
        rivals |= {"reward": parts} if parts else {}
    for figure, keys in rivals.items():
        best = [key for key in keys if meanings[key].rank == meanings[keys[0]].rank]
        best = best if meanings[keys[0]].figure == figure else keys
        first, guessed = curves[best[0]], meanings[best[0]].rank >= GUESSED
        if guessed and not all(first.equals(curves[key]) for key in best[1:]):
            doubt = f"could be {' or '.join(best[:12])}: say which with `--column {figure}={best[0]}`"
            if figure == "reward":
                raise UsageError(f"the reward in {name} {doubt}")
            log.unknown[figure] = f"its column {doubt}"
            continue
        for key in best:
            log.take_in(RunLog(curves={figure: curves[key]}), prefer=True)
        log.columns[figure] = best[0]
        if guessed or meanings[best[0]].rank == CHOSEN:
            log.guessed.add(figure)
        # A score or an accuracy beside the reward is watched as a part of it.
        for key in keys[len(best) :] if figure == "reward" else ():
            if meanings[key].rank >= GUESSED and not first.equals(curves[key]):
                log.curves[PART + key], log.columns[PART + key] = curves[key], key
                log.guessed.add(PART + key)


def as_number(value: object) -> float | None:
    """A logged value as a float: a number, or its print, such as `'0.5'` or `np.float64(0.5)`."""
    if isinstance(value, float):
        return value
    if type(value) is str:
        try:
            return float(value)
        except ValueError:
            pass
    if type(value) is int and abs(value) < 2**63:
        return float(value)
    if isinstance(value, int | str) and not isinstance(value, bool) and (found := _NUMBER.match(str(value))):
        return float(found[1])
    return None


def as_step(value: Any) -> int | None:
    number = as_number(value)
    return int(number) if number is not None and 0 <= number < 2**53 and number == int(number) else None
