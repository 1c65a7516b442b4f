"""Installed trainers as audit targets. Importing this package imports no trainer, nor torch."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType

from rl4llm.errors import UsageError
from rl4llm.losses.target import Target
from rl4llm.losses.trainers.versions import require

TRAINERS = ("trl", "verl", "openrlhf")


def load_target(
    name: str,
    *,
    settings: Mapping[str, object],
    config: object = None,
    trainer: str | type | None = None,
    workdir: Path,
) -> Target:
    """The installed trainer, set up from `config` (a YAML file or a config object), then `settings`."""
    target: Target = _adapter(name, trainer).load(settings, config, trainer, workdir)
    return target


def all_settings(
    name: str,
    *,
    settings: Mapping[str, object],
    config: object = None,
    trainer: str | type | None = None,
) -> list[dict[str, object]]:
    """The further settings that select each loss that the installed version offers."""
    rows: list[dict[str, object]] = _adapter(name, trainer).losses(settings, config, trainer)
    return rows


def _adapter(name: str, trainer: object) -> ModuleType:
    if trainer is not None and name != "trl":
        raise UsageError(f"--trainer picks a TRL trainer; choose {name}'s loss with --set")
    require(name)
    return import_module(f"{__name__}.{name}_target")
