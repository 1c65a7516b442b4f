"""Which releases of each trainer the adapters are known to drive rightly."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata

from packaging.version import Version

from rl4llm.errors import Rl4llmError, UsageError
from rl4llm.losses.target import Key
from rl4llm.usercode.loading import describe

#: scripts/check-releases.sh runs each. TRL 1.15.0 computes log-probabilities only with Triton, on a GPU.
SUPPORTED = {
    "trl": """
        0.14.0 0.15.0 0.15.1 0.15.2 0.16.0 0.16.1 0.17.0 0.18.0 0.18.1 0.18.2 0.19.0 0.19.1 0.20.0 0.21.0
        0.22.0 0.22.1 0.22.2 0.23.0 0.23.1 0.24.0 0.25.0 0.25.1 0.26.0 0.26.1 0.26.2 0.27.0 0.27.1 0.27.2
        0.28.0 0.29.0 0.29.1 1.0.0 1.1.0 1.2.0 1.3.0 1.4.0 1.5.0 1.5.1 1.6.0 1.7.0 1.7.1 1.8.0 1.9.0 1.9.1
        1.9.2 1.10.0 1.11.0 1.12.0 1.13.0 1.14.0 1.14.1 1.14.2 1.16.0 1.17.1 1.20.0
    """.split(),  # noqa: SIM905
    "verl": ["0.9.0", "0.9.1"],
    "openrlhf": ["0.11.0", "0.11.1", "0.11.2"],
}
INSTALL = {
    "trl": "pip install torch trl==1.20.0",
    "verl": "pip install --no-deps verl==0.9.1 && "
    "pip install torch transformers pandas ray tensordict==0.10.0 omegaconf codetiming",
    "openrlhf": "pip install --no-deps openrlhf==0.11.2 && "
    "pip install torch transformers datasets pylatexenc",
}
# verl 0.9.0 has no checkpoint callback, and so would lose what an estimator learns.
PLUGINS_FROM = {"trl": "1.9.0", "verl": "0.9.1"}
OVERRIDE = "RL4LLM_ANY_VERSION"


def require(name: str) -> None:
    """Refuse, before importing it, a trainer that is missing or that we might misread."""
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        raise UsageError(f"{name} is not installed. Install it with: {INSTALL[name]}") from None
    if not _supported(name) and not _overridden():
        raise UsageError(
            f"{name} {version} is not supported: the audit has not been run on it and could misread it. "
            f"Install {name}=={_nearest(name)}, or set {OVERRIDE}=1 to try anyway, with no clean verdict"
        )


def require_for_plugin(name: str) -> None:
    """A plug-in overrides parts of a trainer that change from one release to the next."""
    require(name)
    if release(name) < Version(PLUGINS_FROM[name]).release:
        raise UsageError(
            f"{name} {metadata.version(name)} is too old to train with an estimator: install "
            f"{name}=={SUPPORTED[name][-1]}"
        )


def version_keys(name: str) -> tuple[Key, ...]:
    """A key that forbids a clean verdict, if the user insisted on an untested release."""
    if _supported(name):
        return ()
    note = "the audit has not been run on this release: findings may be the audit's own mistakes"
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
    except UsageError:
        raise
    except Exception as error:
        cause = str(error).strip().splitlines()[-1:]
        raise UsageError(
            f"{name} {metadata.version(name)} is installed but does not import "
            f"({''.join(cause)}). Install the versions it needs, or run: {INSTALL[name]}"
        ) from error


@contextmanager
def unless_unsupported(name: str) -> Iterator[None]:
    """In a release that the user insisted on, anything may be missing."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Rl4llmError) or _supported(name):
            raise
        raise UsageError(
            f"{name} {metadata.version(name)} cannot be driven ({describe(error)}): "
            f"install {name}=={_nearest(name)}"
        ) from error


def _supported(name: str) -> bool:
    return Version(metadata.version(name)).public in SUPPORTED[name]


def _nearest(name: str) -> str:
    installed = Version(metadata.version(name))
    return next((each for each in SUPPORTED[name] if Version(each) > installed), SUPPORTED[name][-1])


def _overridden() -> bool:
    return os.environ.get(OVERRIDE, "0") not in ("", "0")
