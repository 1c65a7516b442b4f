"""The keys of a grid. Each is a flag of the command that it sweeps."""

import difflib
import re
from dataclasses import dataclass

from rl4llm.core.spelling import canonical
from rl4llm.core.usercode import names_a_file
from rl4llm.errors import UsageError, unknown
from rl4llm.estimators.estimator import MAX_GROUP
from rl4llm.estimators.kl import KL
from rl4llm.estimators.ratios import ratio_rule
from rl4llm.methods.lookup import MAX_EPOCHS
from rl4llm.methods.loop import DECAYS, MAX_RECORDS, MAX_STEPS
from rl4llm.sweep import values
from rl4llm.sweep.values import Reader, integer, real
from rl4llm.tasks.catalogue import TASKS

COMMANDS = ("compare", "train", "fixed-point")
_COMPARE, _TRAIN = ("compare",), ("train",)


@dataclass(frozen=True)
class Axis:
    """A key that takes one value or several. With `ranges`, they can be written "1..20" or "2,8,64"."""

    read: Reader
    commands: tuple[str, ...] = COMMANDS
    ranges: bool = False


def _spelling(key: str, value: object) -> str:
    spelled = values.text(key, value)
    name, bracket, options = spelled.partition("(")
    return spelled if names_a_file(spelled) else canonical(name.strip()) + bracket + options


def _task(key: str, value: object) -> str:
    name = _spelling(key, value)
    if name not in TASKS and not names_a_file(name):
        raise unknown("task", name, TASKS, "Your own is given as file.py:name.")
    return name


def _kl(key: str, value: object) -> str:
    kind = "none" if value is None or value is False or value == "" else _spelling(key, value)
    return kind if kind == "none" else KL(kind, 1.0).kind


def _ratio(key: str, value: object) -> str:
    ratio_rule(spelled := _spelling(key, value))
    return spelled


def _decay(key: str, value: object) -> str:
    if (name := _spelling(key, value)) not in DECAYS:
        raise unknown("decay", name, DECAYS)
    return name


TASK_AXES = {
    "task": Axis(_task),
    "task_seed": Axis(integer(0), ranges=True),
    "vocab": Axis(integer(2), ranges=True),
    "length": Axis(integer(1), ranges=True),
    "targets": Axis(values.prompts),
    "concentration": Axis(real(0, above=True)),
    "held_out": Axis(values.prompts),
    "reward_offset": Axis(real()),
    "reward_scale": Axis(real()),
}
# In the order of the table's columns. The last changes fastest down its rows.
AXES = TASK_AXES | {
    "group_size": Axis(integer(1, MAX_GROUP), ranges=True),
    "kl": Axis(_kl),
    "beta": Axis(real(0)),
    "entropy_bonus": Axis(real()),
    "ratio": Axis(_ratio),
    "correction": Axis(_ratio, _COMPARE),
    "groups_per_batch": Axis(values.batch_groups, ranges=True),
    "at": Axis(values.text, _COMPARE),
    "staleness": Axis(integer(0), _COMPARE, ranges=True),
    "temperature": Axis(real(0, above=True), _COMPARE),
    "top_k": Axis(integer(1), _COMPARE, ranges=True),
    "samples": Axis(integer(1), _COMPARE),
    "steps": Axis(integer(1, MAX_STEPS), _TRAIN),
    "learning_rate": Axis(real(0, above=True), _TRAIN),
    "decay": Axis(_decay, _TRAIN),
    "epochs": Axis(integer(1, MAX_EPOCHS), _TRAIN, ranges=True),
    "expected": Axis(values.switch, _TRAIN),
    "records": Axis(integer(1, MAX_RECORDS), _TRAIN),
    "no_variance": Axis(values.switch, _TRAIN),
    "seed": Axis(integer(0), _COMPARE + _TRAIN, ranges=True),
    "estimator": Axis(_spelling),
}
# These describe the sweep as a whole.
SINGLE = ("command", "figure", "files", "set", "format")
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
