"""From a grid to its cells. Whatever would fail in every cell of an estimator is refused here, at once."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl4llm.errors import Rl4llmError, UsageError, unknown
from rl4llm.estimators import resolver
from rl4llm.estimators.ratios import ratio_rule
from rl4llm.methods.catalogue import METHODS, recipe
from rl4llm.plumbing.spelling import parse_call
from rl4llm.sweep.attachments import Attachment, attach, locate, unpacked
from rl4llm.sweep.cell import Cell, explain
from rl4llm.sweep.grid import SET, Grid
from rl4llm.tasks.catalogue import TASKS
from rl4llm.usercode.dependencies import own_code
from rl4llm.usercode.loading import load_object, names_a_file

_ON_POLICY = {"lag": 0, "temperature": 1, "top_k": None, "sampler_noise": 0}


@dataclass(frozen=True)
class Point:
    """One value of each axis. Points that differ only in what their estimator ignores share a cell."""

    labels: Mapping[str, Any]
    cell: Cell


def plan(grid: Grid) -> list[Point]:
    data = [locate(name, grid.folder) for name in grid.files]
    attached = {
        (key, value): files
        for key, values in grid.axes.items()
        for value in values
        if (files := attach(key, value, grid.folder, data))
    }
    sent = {name for files in attached.values() for each in files for name in each.contents}
    for name, path in zip(grid.files, data, strict=True):
        if not any(path.as_posix().endswith(f"/{own}") for own in sent):
            raise UsageError(f"{name} is not beside a .py file of the grid: move it there, or below there")
    settings = {key.removeprefix(SET): own[0] for key, own in grid.axes.items() if key.startswith(SET)}
    takes = {
        (key, value): _checked(grid.command, key, value, attached.get((key, value), []), settings)
        for key in ("task", "advantage", "ratio", "correction", "estimator")
        for value in grid.axes.get(key, ())
    }
    known = set().union(*takes.values())
    for name in (name for name in settings if name not in known):
        raise unknown("option under [set],", name, sorted(known))
    if "advantage" in grid.axes and "advantage" not in known:
        raise resolver.no_effect("advantage", grid.axes["estimator"])
    sweeps_samplers = any(len(grid.axes.get(key, ())) > 1 for key in _ON_POLICY)
    code = own_code()
    points: dict[tuple[Any, ...], Point] = {}
    for combination in itertools.product(*grid.axes.values()):
        labels = _without_idle(grid.command, dict(zip(grid.axes, combination, strict=True)))
        own = takes["estimator", labels["estimator"]]
        options = {key: value for key, value in labels.items() if value is not None and _applies(key, own)}
        if sweeps_samplers and all(labels.get(key, same) == same for key, same in _ON_POLICY.items()):
            # With nothing to correct, every correction gives the one result.
            options.pop("correction", None)
        needs = {key: attached[key, value] for key, value in options.items() if (key, value) in attached}
        points.setdefault(tuple(labels.values()), Point(labels, Cell(grid.command, options, needs, code)))
    return list(points.values())


def _checked(
    command: str, key: str, value: str, files: Sequence[Attachment], settings: Mapping[str, Any]
) -> set[str]:
    """The options that an estimator takes, once it is known to exist; none for a task or a piece."""
    with unpacked({key: files}) as here:
        spec = here.moved(key, value)
        try:
            if key == "estimator":
                return _options(command, spec, settings)
            if key in ("ratio", "correction"):
                ratio_rule(spec)
            elif key == "advantage":
                resolver.estimator(spec)
            elif names_a_file(spec):
                load_object(spec)
        except Rl4llmError as error:
            raise UsageError(explain(error, here)) from error
    return set()


def _options(command: str, spec: str, settings: Mapping[str, Any]) -> set[str]:
    found = recipe(spec, settings)
    if command != "train" and not names_a_file(spec):
        if parse_call(spec)[0] in METHODS:
            raise UsageError(f'{spec} is a training method, not an estimator: write command = "train"')
        if not found.open_ended:
            resolver.estimator(spec, kl="k1-reward")
    options = found.options if command == "train" else found.own_options | set(found.pieces)
    for option in found.spelled.keys() - options:
        if option == "epochs" or not found.takes(option):
            raise unknown(f"option of {spec},", option, sorted(options))
    # A trainer's options are known only once it is loaded, which is left to the workers.
    return options | set(settings) if found.open_ended else options


def _applies(key: str, takes: set[str]) -> bool:
    return key.removeprefix(SET) in takes if key.startswith(SET) or key in resolver.PIECES else True


def _without_idle(command: str, labels: dict[str, Any]) -> dict[str, Any]:
    """None for what changes nothing for any estimator, so that one setting is not counted many times."""
    ignored = TASKS[labels["task"]].ignores if labels["task"] in TASKS else ()
    idle = ["task_seed" if name == "seed" else name for name in ignored]
    if labels.get("kl") == "none" and command != "train":
        idle.append("beta")
    if labels.get("expected"):
        idle.append("seed")
    if not labels.get("sampler_noise"):
        idle.append("sampler_seed")
    return {key: None if key in idle else value for key, value in labels.items()}
