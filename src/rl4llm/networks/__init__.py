"""Networks as policies: a Hugging Face model, or a small transformer fitted to a task.

torch and transformers are imported only when a network has to run.
"""

import importlib
from types import ModuleType

from rl4llm.errors import UsageError


def needing_torch(module: str) -> ModuleType:
    """A module of this folder that imports the `models` extra."""
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except ModuleNotFoundError as error:
        raise missing(error.name) from error


def missing(package: str | None) -> UsageError:
    return UsageError(f'a network needs {package}: run `pip install ".[models]"` in a clone of rl4llm')
