"""Installed trainers as audit targets. Importing this package imports no trainer, nor torch."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

from rl4llm.errors import Rl4llmError, UsageError, unknown
from rl4llm.losses.target import Target
from rl4llm.trainers.request import Request
from rl4llm.trainers.versions import require, unless_unsupported
from rl4llm.usercode.loading import describe

TRAINERS = ("trl", "verl", "openrlhf")
ENTRY_POINTS = "rl4llm.trainers"


def trainer_names() -> tuple[str, ...]:
    """The built-in trainers, then those whose adapters other packages have registered."""
    return tuple(dict.fromkeys([*TRAINERS, *sorted(metadata.entry_points(group=ENTRY_POINTS).names)]))


def load_target(
    name: str,
    *,
    settings: Mapping[str, object],
    config: object = None,
    trainer: str | type | None = None,
    overrides: Sequence[str] = (),
    ranks: int = 1,
    workdir: Path,
) -> Target:
    """The installed trainer, set up from `config`, then `overrides`, then `settings`."""
    request = _request(name, settings, config, overrides, trainer)
    if name not in TRAINERS:
        return _registered(name, request, ranks, workdir)
    with _adapter(name) as adapter:
        target: Target = adapter.load(request, ranks, workdir)
    return target


def all_settings(
    name: str,
    *,
    settings: Mapping[str, object],
    config: object = None,
    trainer: str | type | None = None,
    overrides: Sequence[str] = (),
) -> list[dict[str, object]]:
    """The further settings that select each loss that the installed version offers."""
    request = _request(name, settings, config, overrides, trainer)
    if name not in TRAINERS:
        raise UsageError(f"--all is for {', '.join(TRAINERS)}: choose {name}'s loss with --set")
    with _adapter(name) as adapter:
        rows: list[dict[str, object]] = adapter.losses(request)
    return rows


def _request(
    name: str,
    settings: Mapping[str, object],
    config: object,
    overrides: Sequence[str],
    trainer: str | type | None,
) -> Request:
    if name not in TRAINERS and name not in trainer_names():
        raise unknown("trainer", name, trainer_names())
    if trainer is not None and name != "trl":
        raise UsageError(f"--trainer picks a TRL trainer; choose {name}'s loss with --set")
    return Request(settings, config, overrides, trainer)


@contextmanager
def _adapter(name: str) -> Iterator[ModuleType]:
    require(name)
    with unless_unsupported(name):
        yield import_module(f"{__name__}.{name}.target")


def _registered(name: str, request: Request, ranks: int, workdir: Path) -> Target:
    """An adapter is called with those of the four keywords that it names."""
    entry = metadata.entry_points(group=ENTRY_POINTS)[name]
    settings = {**request.pasted(), **request.settings}
    offered = {"settings": settings, "config": request.config, "ranks": ranks, "workdir": workdir}
    given = {"settings": bool(settings), "config": request.config is not None, "ranks": ranks > 1}
    try:
        load = entry.load()
        parameters = inspect.signature(load).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        taken = {key: value for key, value in offered.items() if takes_any or key in parameters}
        if dropped := [key for key in given if given[key] and key not in taken]:
            raise UsageError(f"the adapter {entry.value} takes no {dropped[0]}: audit {name} without")
        target = load(**taken)
    except Rl4llmError:
        raise
    except Exception as error:
        raise UsageError(f"the adapter {entry.value} for {name} failed: {describe(error)}") from error
    if not isinstance(target, Target):
        raise UsageError(f"the adapter {entry.value} must return a Target, not {type(target).__name__}")
    return target
