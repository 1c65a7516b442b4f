"""Every loss of the zoo and of examples/losses, by name."""

import runpy
from pathlib import Path

from tests.audit.zoo import broken, broken_batches, broken_terms, reported, right, right_designs  # noqa: F401
from tests.audit.zoo.parts import BROKEN

EXAMPLES = Path(__file__).parents[3] / "examples" / "losses"
__all__ = ["BROKEN", "BUGS", "EXAMPLES", "RIGHT", "TEXTBOOK"]


def _losses(namespace, helpers=()):
    imported = ("defaultdict", "NamedTuple", "dataclass", "partial")
    return {
        name: thing
        for name, thing in namespace.items()
        if callable(thing) and not name.startswith("_") and name not in (*imported, *helpers)
    }


TEXTBOOK = _losses(runpy.run_path(str(EXAMPLES / "textbook.py")), helpers=("normalised", "clipped"))
BUGS = _losses(runpy.run_path(str(EXAMPLES / "bugs.py")))
RIGHT = dict(**_losses(vars(right)), **_losses(vars(right_designs)))
