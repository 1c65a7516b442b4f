"""The keys of a grid. Each is a flag of the command that it sweeps."""

import difflib
import re
from dataclasses import replace

from rl4llm.errors import UsageError, unknown
from rl4llm.estimators.kl import kl_term
from rl4llm.options import OPTIONS, Option
from rl4llm.plumbing import values
from rl4llm.tasks.catalogue import TASKS
from rl4llm.usercode.loading import names_a_file


def _task(key: str, value: object) -> str:
    name = values.spelling(key, value)
    if name not in TASKS and not names_a_file(name):
        raise unknown("task", name, TASKS, "Your own is given as file.py:name.")
    return name


def _kl(key: str, value: object) -> str:
    kind = values.name_or_none(key, value)
    return kind if kind == "none" else kl_term(kind, 1.0).kind


# A grid looks names up as it is read, so that a slip does not fail in every cell.
AXES = OPTIONS | {
    "task": replace(OPTIONS["task"], read=_task),
    "kl": replace(OPTIONS["kl"], read=_kl),
    "estimator": Option("estimator", None, str, values.spelling, "What is compared."),
}
# These describe the sweep as a whole.
SINGLE = ("command", "figure", "rank", "files", "set", "format")
_SYNONYMS = {
    "method": "estimator", "training_seed": "seed", "train_seed": "seed", "kl_term": "kl", "kl_kind": "kl",
    "lr": "learning_rate", "g": "group_size", "metric": "figure", "best_by": "figure", "rank_by": "figure",
    "mode": "command", "setting": "set",
}  # fmt: skip
_SPELLINGS = {
    spelling: key
    for name, key in ({key: key for key in (*AXES, *SINGLE)} | _SYNONYMS).items()
    for spelling in (name, f"{name}s", name.removesuffix("s"))
}
_FLAGS = ("out", "scheduler", "workers", "json")


def tidy(written: str) -> str:
    return re.sub(r"[-\s]+", "_", written.strip().lstrip("-").lower())


def key_for(written: str) -> str:
    """The key that is meant, whatever its case or number, with dashes or underscores."""
    name = tidy(written)
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    if name in _FLAGS:
        raise UsageError(f"{written!r} is not a key of a grid: give it on the command line, as --{name}")
    (nearest,) = difflib.get_close_matches(name, _SPELLINGS, n=1, cutoff=0)
    raise UsageError(
        f"unknown key {written!r}: the nearest is {nearest!r}. An estimator's own options go under [set]"
    )
