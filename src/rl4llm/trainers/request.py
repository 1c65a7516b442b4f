"""What a user asks of a trainer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    """`settings` override `overrides`, which override `config`."""

    settings: Mapping[str, object] = field(default_factory=dict)
    config: object = None
    """A YAML file, a launch script, a mapping or a config object."""
    overrides: Sequence[str] = ()
    """Words from the trainer's own command line."""
    trainer: str | type | None = None
    """Which of TRL's trainers."""
