"""Choosing a table for an advantage, and filling it."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.estimators.advantages.base import Advantage, Sums
from rl4llm.estimators.batch import Group
from rl4llm.exact.group.tables import MAX_CELLS, Counts, Orders, Table, lattice
from rl4llm.exact.results import NoRoute, Random
from rl4llm.plumbing.progress import working
from rl4llm.usercode.state import untouched

# A user's function is called once per row.
MAX_CALLS = 300_000
_PROBES, _BLOCK = 512, 4096
# Up to this many rows, it is called twice on each to see that it is not random.
_TWICE = 20_000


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
    if not advantage.structure.counted:
        return _by_members(advantage, classes, size)
    if sums is not None and Counts.rows(count, size) * count > 20_000:
        try:
            rewards, lengths = np.array(classes.rows).T[:2]
            return fill(advantage, classes, lattice(rewards, lengths, sums, size))
        except NoRoute:
            pass
    return fill(advantage, classes, Counts(count, size))


def fill(advantage: Advantage, classes: Classes, table: Table) -> Filled:
    """The advantages of a table's groups. Unless the advantage is `counted`, the table lists members."""
    group = _group(classes, table.classes, table.counts, table.size)
    return Filled(table, group, np.broadcast_to(_of_group(advantage, group), table.counts.shape))


def _group(classes: Classes, entries: Array, counts: Array, size: int) -> Group:
    described = np.array(classes.rows)[entries]
    parts = described[..., 2:] if described.shape[-1] > 2 else None
    return Group(described[..., 0], described[..., 1], counts, size, classes.baseline, parts, classes.longest)


def _of_group(advantage: Advantage, group: Group) -> Array:
    results = advantage.of_group(group)
    if results.ndim > 2:
        raise NoRoute("the function weighs each token apart")
    return results


def _call(advantage: Advantage, classes: Classes, members: Array) -> Array:
    results = np.empty(members.shape)
    with working("Calling the function on each kind of group", len(members)) as advance:
        for start in range(0, len(members), _BLOCK):
            block = members[start : start + _BLOCK]
            results[start : start + _BLOCK] = _of_group(
                advantage, _group(classes, block, np.ones(1), members.shape[1])
            )
            advance(len(block))
    return results


def _by_members(advantage: Advantage, classes: Classes, size: int) -> Filled:
    """For an advantage that must be shown every member of a group."""
    count, symmetric = len(classes.rows), advantage.structure.symmetric
    rows = Counts.rows(count, size) if symmetric else count**size
    if rows > MAX_CALLS or rows * max(count, size) > 5 * MAX_CELLS:
        hint = "" if symmetric else "; if order does not matter to it, mark it with @rl4llm.symmetric"
        raise NoRoute(f"the function would be called on more than {MAX_CALLS:,} kinds of group{hint}")
    if symmetric:
        table: Table = Counts(count, size)
        members = np.tile(table.classes, rows).repeat(table.counts.ravel()).reshape(rows, size)
    else:
        table = Orders(count, size)
        members = table.classes
    rng = np.random.default_rng(0)
    probes = rng.integers(rows, size=_PROBES)
    # Code that breaks ties by chance does so on the groups with the most responses alike.
    alike = (members == np.sort(members)[:, size // 2, None]).sum(-1)
    again = np.arange(rows) if rows <= _TWICE else np.append(probes, np.argsort(-alike)[:_PROBES])
    with untouched(*advantage.structure.code) as before:
        results = _call(advantage, classes, members)
        if before.changed or not np.array_equal(_call(advantage, classes, members[again]), results[again]):
            raise Random
    group = _group(classes, table.classes, table.counts, size)
    if not symmetric:
        return Filled(table, group, results)
    advantages = np.zeros(table.counts.shape)
    np.put_along_axis(advantages, members, results, -1)
    shuffled = rng.permuted(members[probes], axis=-1)
    differences = (
        np.take_along_axis(advantages, members, -1) - results,
        np.take_along_axis(advantages[probes], shuffled, -1) - _call(advantage, classes, shuffled),
    )
    if max(np.abs(difference).max() for difference in differences) > 1e-7 * np.abs(results).max():
        name = getattr(advantage, "name", type(advantage).__name__)
        raise UsageError(f"{name} is marked symmetric but depends on the group's order: remove the mark")
    return Filled(table, group, advantages)
