"""Right losses, each with a bug that is one edit to its source.

`python -m tests.audit.pairs first` audits a set with default settings and counts the verdicts.
"""

import inspect
import sys
from collections import defaultdict
from dataclasses import dataclass

PAIRS = defaultdict(dict)


@dataclass(frozen=True)
class Pair:
    right: object
    old: str
    new: str
    ordinary: bool

    @property
    def wrong(self):
        source = inspect.getsource(self.right)
        start = min(source.find(word) % len(source) for word in ("\ndef ", "\nclass "))
        assert source[start:].count(self.old) == 1, f"{self.right.__name__} must hold {self.old!r} once"
        names = dict(vars(sys.modules[self.right.__module__]))
        exec(source[start:].replace(self.old, self.new), names)
        return names[self.right.__name__]


def bug(old, new, ordinary=True):
    """`ordinary` is false for a bug that needs an input which only some training has."""

    def mark(right):
        PAIRS[right.__module__.rpartition(".")[2]][right.__name__] = Pair(right, old, new, ordinary)
        return right

    return mark
