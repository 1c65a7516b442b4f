"""What the other episodes of a group can add up to, where only a few statistics of theirs matter.

An episode brings a `Pool`: its size, and the count, mean and spread of what it adds to each set. Episodes
that bring the same form a *class*. Pools are added one episode at a time, and equal sums are merged. The
result does not depend on the policy, which only sets the classes' chances.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rl4llm.core.arrays import Array, divide
from rl4llm.estimators.batch import Pool
from rl4llm.exact.results import NoRoute

# Entries of (sum so far, class, set) in one step. All steps together may have a few times as many.
MAX_CELLS = 4_000_000


@dataclass(frozen=True, eq=False)
class Others:
    """Each different sum is a row.

    Attributes:
        steps: `steps[n][row, class]` is the row that n episodes with that row's sum reach with one more.
        pools: each sum of all the episodes, (row, set).
        tokens_before: the size of each sum of all but one.
    """

    steps: list[Array]
    pools: Pool
    tokens_before: Array

    @classmethod
    def of(cls, classes: Pool, episodes: int) -> "Others":
        """For classes of shape (class, set)."""
        pools = before = classes.map(lambda field: np.zeros((1, field.shape[1])))
        steps = []
        for done in range(episodes):
            # The number of sums grows at least in proportion to the episodes, which tells a failure early.
            last = len(pools.count) * classes.count.size * (episodes - 1) / max(done, 1)
            if last > MAX_CELLS or last * episodes > 8 * MAX_CELLS:
                raise NoRoute("the group's turns add up in too many ways")
            before, (pools, step) = pools, _merged(pools[:, None] + classes)
            steps.append(step)
        return cls(steps, pools, before.tokens[:, 0])

    def chances(self, p: Array) -> Iterator[Array]:
        """Of each row, for no episode, for one, and so on up to all."""
        chances: Array = np.ones(1)
        yield chances
        for step in self.steps:
            yield (chances := np.bincount(step.ravel(), np.outer(chances, p).ravel()))

    def expected(self, p: Array, values: Array) -> Array:
        """E[Σ of the episodes' values | row], for one value per class."""
        total: Array = np.zeros(1)
        chances = list(self.chances(p))
        for step, before in zip(self.steps, chances, strict=False):
            total = np.bincount(step.ravel(), (np.outer(total, p) + np.outer(before, p * values)).ravel())
        return divide(total, chances[-1])


def _merged(sums: Pool) -> tuple[Pool, Array]:
    """Sums of shape (row, class, set) without repeats, and the place of each among those."""
    flat = sums.map(lambda field: field.reshape(-1, field.shape[-1]))
    # Sorting by a projection brings equal sums together. Only those that agree in every field are merged.
    rng, fields = np.random.default_rng(0), flat.fields[1:]
    order = np.argsort(
        sum(each @ divide(rng.uniform(1, 2, each.shape[1]), np.abs(each).max(0)) for each in fields)
    )
    tokens, count, mean, squares = (each[order] for each in fields)
    rooms = (0.0, 0.0, 4e-16 * np.abs(mean[1:]) + 1e-13 * np.sqrt(squares[1:]), 1e-13 * squares[1:])
    new = np.zeros(len(order), dtype=bool)
    for each, room in zip((tokens, count, mean, squares), rooms, strict=True):
        new[1:] |= (np.abs(np.diff(each, axis=0)) > room).any(-1)
    new[0] = True
    places = np.empty(len(order), dtype=np.int32)
    places[order] = new.cumsum() - 1
    return flat[order[new]], places.reshape(sums.count.shape[:2])
