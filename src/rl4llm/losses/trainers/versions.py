"""Which releases of each trainer the adapters are known to drive rightly."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from rl4llm.errors import UsageError
from rl4llm.losses.target import Key

#: TRL 1.15.0 computes log-probabilities only with Triton, on a GPU.
SUPPORTED = {"trl": ">=0.14,<1.21,!=1.15.0", "verl": ">=0.9,<0.10", "openrlhf": ">=0.11,<0.12"}
INSTALL = {
    "trl": "pip install torch 'trl<1.21'",
    "verl": "pip install --no-deps verl==0.9.1 && "
    "pip install torch transformers pandas ray tensordict==0.10.0 omegaconf codetiming",
    "openrlhf": "pip install --no-deps openrlhf==0.11.2 && "
    "pip install torch transformers datasets pylatexenc",
}
OVERRIDE = "RL4LLM_ANY_VERSION"


def require(name: str) -> None:
    """Refuse, before importing it, a trainer that is missing or that we might misread."""
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        raise UsageError(f"{name} is not installed. Install it with: {INSTALL[name]}") from None
    if not _supported(name) and not _overridden():
        raise UsageError(
            f"{name} {version} is not supported: the audit is tested with {name}{SUPPORTED[name]} "
            f"and could misread another release. Install one of those, or set {OVERRIDE}=1 to try "
            "anyway, with no clean verdict"
        )


def version_keys(name: str) -> tuple[Key, ...]:
    """A key that forbids a clean verdict, if the user insisted on an untested release."""
    if _supported(name):
        return ()
    note = f"only {name}{SUPPORTED[name]} is tested: findings may be the audit's own mistakes"
    return (Key(f"{name} version", metadata.version(name), "not covered", note),)


def versions(*names: str) -> dict[str, str]:
    return {name: metadata.version(name) for name in names}


@cache
def release(name: str) -> tuple[int, ...]:
    return Version(metadata.version(name)).release


@contextmanager
def importing(name: str) -> Iterator[None]:
    """Turn a broken installation into one line. Lazy importers raise all sorts of errors."""
    try:
        yield
    except (ImportError, RuntimeError, AttributeError, ValueError) as error:
        cause = str(error).strip().splitlines()[-1:]
        raise UsageError(
            f"{name} {metadata.version(name)} is installed but does not import "
            f"({''.join(cause)}). Install the versions it needs, or run: {INSTALL[name]}"
        ) from error


def _supported(name: str) -> bool:
    return Version(metadata.version(name)).base_version in SpecifierSet(SUPPORTED[name])


def _overridden() -> bool:
    return os.environ.get(OVERRIDE, "0") not in ("", "0")
