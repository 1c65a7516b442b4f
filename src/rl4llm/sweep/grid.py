"""Reading and checking a grid. Each of its keys is a flag of the command that it sweeps."""

import difflib
import math
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl4llm.errors import TooLargeError, UsageError, unknown
from rl4llm.estimators.catalogue import BASIC, CATALOGUE
from rl4llm.estimators.kl import kl_term
from rl4llm.options import COMMANDS, OPTIONS, Option
from rl4llm.plumbing import values
from rl4llm.plumbing.disk import read_text
from rl4llm.plumbing.spelling import canonical, parse_settings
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


FORMAT = 1
MAX_BYTES, MAX_CELLS = 5_000_000, 50_000
# The axis of an estimator's own option `lam` is `set_lam`.
SET = "set_"


@dataclass(frozen=True)
class Grid:
    """Every combination of the axes' values is a cell.

    Attributes:
        figure, rank: what "best" is judged by, and the key whose values compete.
        files: data that users' code reads.
        folder: where relative paths are looked for first.
        notes: how anything that could have been meant otherwise was read.
    """

    command: str
    axes: Mapping[str, Sequence[Any]]
    figure: str | None
    rank: str | None
    files: tuple[str, ...]
    folder: Path
    notes: tuple[str, ...]


def read_grid(source: str | Path | Mapping[str, Any]) -> Grid:
    """From a TOML file, or from a mapping with the same keys."""
    if isinstance(source, Mapping):
        return _grid(source, Path())
    path = Path(source).expanduser()
    table = _toml(path)
    try:
        return _grid(table, path.parent)
    except UsageError as error:
        raise type(error)(f"{path}: {error}") from error


def _toml(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UsageError(f'{path} is too large to be a grid: write long runs of numbers as "1..1000"')
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise UsageError(
            f"{path} is not valid TOML: {error}, in {line.strip()[:80]!r}. {_fix(line)}"
        ) from error


def _fix(line: str) -> str:
    for pattern, fix in (
        ("```", "Remove the Markdown fence"),
        ("[“”‘’„]", "Use straight quotes"),
        ("[\xa0\u200b\u202f\ufeff]", "Retype the line: it holds an invisible character"),
        (r"\\", "Write paths with /, or in single quotes"),
        (r"\b(True|False|TRUE|FALSE)\b", "Write true and false in lower case"),
        (r"=\s*-?\d+,\d", "Write a number with a point, and several in [ ]"),
        (r"[=\[,]\s*-?\.\d", "Write .5 as 0.5"),
    ):
        if re.search(pattern, line):
            return fix
    return 'Give each key once, as in estimators = ["rloo", "grpo"], with text in quotes'


def _entries(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The keys and values. They may stand under [grid] or [sweep], or under the command's name."""
    for written, value in table.items():
        section = canonical(tidy(str(written)))
        if isinstance(value, Mapping) and section in ("grid", "sweep", *COMMANDS):
            yield from [("command", section)] * (section in COMMANDS)
            yield from _entries(value)
        else:
            yield str(written), value


def _grid(table: Mapping[str, Any], folder: Path) -> Grid:
    given: dict[str, tuple[str, Any]] = {}
    for written, value in _entries(table):
        key = key_for(written)
        if key in given and (given[key] != (written, value) or key != "command"):
            raise UsageError(f"{given[key][0]!r} and {written!r} are the same key: keep one")
        given[key] = written, value
    if not given:
        raise UsageError('the grid is empty: start with a line such as estimators = ["rloo", "grpo"]')
    if "format" in given and values.unquoted(*given["format"]) != FORMAT:
        raise UsageError(f"this version reads grids of format {FORMAT}: upgrade rl4llm, or leave out format")
    command = canonical(_one(given, "command") or "compare").replace(" ", "-")
    if command not in COMMANDS:
        raise unknown("command", command, COMMANDS)
    axes = _axes(given, command)
    size = math.prod(map(len, axes.values())) * (max(axes.get("records", [0])) + 1)
    counted = " × ".join(f"{len(each):,} {key}" for key, each in axes.items() if len(each) > 1)
    _check_count(size, counted + ", with each record counted as one," * ("records" in axes))
    written, files = given.get("files", ("files", []))
    paths = tuple(values.text(written, each) for each in values.listed(files))
    return Grid(command, axes, _one(given, "figure"), _one(given, "rank"), paths, folder, _notes(given, axes))


def _one(given: Mapping[str, tuple[str, Any]], key: str) -> str | None:
    if key not in given:
        return None
    written, value = given[key]
    if len(values.listed(value)) != 1:
        raise UsageError(f"a sweep has one {key}, and {written} is {value!r}: write a grid for each")
    return values.text(written, values.listed(value)[0])


def _axes(given: Mapping[str, tuple[str, Any]], command: str) -> dict[str, Sequence[Any]]:
    axes: dict[str, Sequence[Any]] = {"task": ["default"], "task_seed": [None], "group_size": [8]}
    if command != "fixed-point":
        axes |= {"estimator": BASIC} if command == "compare" else {"seed": [0]}
    for key, (written, value) in given.items():
        if key not in AXES:
            continue
        commands = ("train",) if tidy(written).startswith("train") else AXES[key].commands
        if command not in commands:
            raise UsageError(
                f'{written} is not an option of {command}: leave it out, or write command = "{commands[-1]}"'
            )
        if key == "seed" and _is_count(written, value):
            value = range(values.integer(1)(written, value))
        # A list of numbers is one value for these, so several take a list of lists.
        if key in ("targets", "held_out") and not any(map(_is_several, values.listed(value))):
            value = [value]
        axes[key] = _values(written, value, AXES[key].read, AXES[key].ranges)
    if "estimator" not in axes:
        raise UsageError(f'{command} needs estimators: add a line such as estimators = ["rloo", "grpo"]')
    named = (name for each in axes["estimator"] for name in (CATALOGUE if each == "all" else [each]))
    ordered = {key: axes[key] for key in AXES if key in axes and key != "estimator"}
    return ordered | _settings(*given.get("set", ("set", {}))) | {"estimator": list(dict.fromkeys(named))}


def _is_several(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, str) and "," in value)


def _is_count(written: str, value: Any) -> bool:
    """Whether it is a plural with one bare number, as in `seeds = 8`."""
    bare = not isinstance(value, list | tuple | range) and len(values.spread(written, value)) == 1
    return bare and tidy(written).endswith("s") and ".." not in str(value)


def _values(written: str, value: Any, read: values.Reader, ranges: bool = False) -> list[Any]:
    found: list[Any] = []
    _check_count(len(values.listed(value)), written)
    for each in values.listed(value):
        several = values.spread(written, each) if ranges else [each]
        _check_count(len(found) + len(several), written)
        found += [read(written, one) for one in several]
    if not found:
        raise UsageError(f"{written} is an empty list: give it a value, or leave it out")
    return list(dict.fromkeys(found))


def _check_count(count: int, what: str) -> None:
    if count > MAX_CELLS:
        raise TooLargeError(
            f"{what} makes {count:,} cells, and the limit is {MAX_CELLS:,}: split it, or use fewer values"
        )


def _settings(written: str, value: Any) -> dict[str, Sequence[Any]]:
    """A table, or name=value pairs as on the command line."""
    if not isinstance(value, Mapping):
        value = parse_settings(values.text(written, pair) for pair in values.listed(value))
    return {
        SET + name.replace("-", "_"): _values(name, value[name], values.setting) for name in sorted(value)
    }


def _notes(given: Mapping[str, tuple[str, Any]], axes: Mapping[str, Sequence[Any]]) -> tuple[str, ...]:
    if "task_seed" not in given or not _is_count(*given["task_seed"]) or (seed := axes["task_seed"][0]) < 2:
        return ()
    return (f'{given["task_seed"][0]} = {seed} is the one seed {seed}; for that many, write "1..{seed}".',)
