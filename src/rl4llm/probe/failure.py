"""Why the probe stops."""

import logging

from rl4llm.errors import Rl4llmError

logger = logging.getLogger("rl4llm.probe")


class CannotMeasureError(Rl4llmError):
    """A set-up in which the probe's figures would be wrong. It never reaches the training loop."""


class AllStopError(CannotMeasureError):
    """A failure that every rank has heard of."""


def cause_of(error: Exception) -> str:
    """One line for a notice."""
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, CannotMeasureError):
        return cause
    logger.debug("the probe's failure in full", exc_info=error)
    return f"{type(error).__name__}: {cause}"
