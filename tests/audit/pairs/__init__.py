"""Right losses, each with a bug.

`python -m tests.audit.pairs first` audits a set with default settings and counts the verdicts.
"""

import inspect
import sys
from collections import defaultdict
from dataclasses import dataclass

PAIRS = defaultdict(dict)


@dataclass(frozen=True)
class Pair:
    """`ordinary` is false for a bug that needs an input which only some training has."""

    right: object
    wrong: object
    ordinary: bool = True


def bug(old, new):
    """Marks a right loss whose bug is one edit to its source."""

    def mark(right):
        source = inspect.getsource(right)
        source = source[min(source.find(word) % len(source) for word in ("\ndef ", "\nclass ")) :]
        assert source.count(old) == 1, f"{right.__name__} must hold {old!r} once"
        exec(source.replace(old, new), names := dict(vars(sys.modules[right.__module__])))
        PAIRS["first"][right.__name__] = Pair(right, names[right.__name__])
        return right

    return mark
