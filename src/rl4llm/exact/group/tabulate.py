"""Choosing a table for an advantage, and filling it."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.estimators.advantages import Advantage, GroupAdvantage, Sums
from rl4llm.estimators.batch import Group
from rl4llm.estimators.functions import Function
from rl4llm.exact.group.tables import MAX_CELLS, Counts, Lattice, Orders, Table
from rl4llm.exact.results import NoRoute

# A user's function is called once per row.
MAX_CALLS = 300_000
_PROBES = 512


@dataclass(frozen=True)
class Classes:
    """One prompt's classes, each a (reward, length, *parts) tuple, and its baseline."""

    rows: tuple[tuple[float, ...], ...]
    longest: int
    baseline: float = 0.0


@dataclass(frozen=True, eq=False)
class Filled:
    """A table with its groups and their advantages, (row, entry)."""

    table: Table
    group: Group
    advantages: Array


@lru_cache(maxsize=16)
def tabulate(advantage: Advantage, classes: Classes, sums: Sums | None, size: int) -> Filled:
    """Every group of these classes. `sums` are those that the whole estimator depends on, if it says."""
    count = len(classes.rows)
    if isinstance(advantage, Function):
        return _tabulate_function(advantage, classes, size)
    if sums is not None and Counts.rows(count, size) * count > 20_000:
        try:
            rewards, lengths = np.array(classes.rows).T[:2]
            return fill(advantage, classes, Lattice(rewards, lengths, sums, size))
        except NoRoute:
            pass
    return fill(advantage, classes, Counts(count, size))


def fill(advantage: Advantage, classes: Classes, table: Table) -> Filled:
    """The advantages of a table's groups. For a user's function, the table lists members in order."""
    group = _group(classes, table)
    if isinstance(advantage, GroupAdvantage):
        return Filled(table, group, np.broadcast_to(advantage.of_group(group), table.counts.shape))
    assert isinstance(advantage, Function)
    return Filled(table, group, _call(advantage, classes, table.classes))


def _group(classes: Classes, table: Table) -> Group:
    described = np.array(classes.rows)[table.classes]
    return Group(described[..., 0], described[..., 1], table.counts, table.size, classes.baseline)


def _call(function: Function, classes: Classes, members: Array) -> Array:
    described = np.array(classes.rows)[members]
    inputs = {
        "rewards": described[..., 0],
        "lengths": described[..., 1].astype(int),
        "reward_parts": described[..., 2:] if described.shape[-1] > 2 else described[..., :1],
    }
    results = function.apply(inputs, classes.longest)
    if results.shape[-1] > 1:
        raise NoRoute("the function weighs each token apart")
    return results[..., 0]


def _tabulate_function(function: Function, classes: Classes, size: int) -> Filled:
    count = len(classes.rows)
    rows = Counts.rows(count, size) if function.symmetric else count**size
    if rows > MAX_CALLS or rows * max(count, size) > 5 * MAX_CELLS:
        hint = (
            "" if function.symmetric else "; if order does not matter to it, mark it with @rl4llm.symmetric"
        )
        raise NoRoute(f"the function would be called on more than {MAX_CALLS:,} kinds of group{hint}")
    if function.symmetric:
        table: Table = Counts(count, size)
        members = np.tile(table.classes, rows).repeat(table.counts.ravel()).reshape(rows, size)
    else:
        table = Orders(count, size)
        members = table.classes
    results = _call(function, classes, members)
    rng = np.random.default_rng(0)
    probes = rng.integers(rows, size=_PROBES)
    if not np.array_equal(_call(function, classes, members[probes]), results[probes]):
        raise NoRoute("the function gives different results for the same group")
    if not function.symmetric:
        return Filled(table, _group(classes, table), results)
    advantages = np.zeros(table.counts.shape)
    np.put_along_axis(advantages, members, results, -1)
    shuffled = rng.permuted(members[probes], axis=-1)
    differences = (
        np.take_along_axis(advantages, members, -1) - results,
        np.take_along_axis(advantages[probes], shuffled, -1) - _call(function, classes, shuffled),
    )
    if max(np.abs(difference).max() for difference in differences) > 1e-7 * np.abs(results).max():
        raise UsageError(
            f"{function.name} is marked symmetric but depends on the group's order: remove the mark"
        )
    return Filled(table, _group(classes, table), advantages)
