"""The experiments by name. Each lives in the module of that name, which is imported when it is needed."""

import importlib
import pkgutil
from pathlib import Path

from rl4llm.errors import unknown
from rl4llm.experiments.common.data import Data
from rl4llm.experiments.common.shape import Experiment, Outcome, conclude
from rl4llm.plumbing.spelling import canonical

# The order of teaching. Any other module here is an experiment too, and comes after these.
_ORDER = (
    "baselines", "credit", "gae", "group-size", "prompt-weights", "length-bias", "frontier", "kl-estimators",
    "staleness", "off-policy", "all-methods", "over-optimisation", "dpo-displacement", "calibration",
    "pass-at-k", "long-responses", "distillation", "turn-bias", "turn-horizon", "environment-tokens",
)  # fmt: skip
_FOUND = {module.name.replace("_", "-") for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
# These download a model and take minutes, so `all` leaves them out.
ON_REQUEST = ("carry-over", "headroom")
NAMES = (*_ORDER, *sorted(_FOUND - {*_ORDER, *ON_REQUEST, "catalogue", "common", "gallery"}))
_ALIASES = {"over-optimization": "over-optimisation", "pass@k": "pass-at-k"}


def known(name: str) -> str:
    """The name as `NAMES` spells it."""
    key = _ALIASES.get(canonical(name), canonical(name))
    if key not in NAMES + ON_REQUEST:
        raise unknown("experiment", name, NAMES + ON_REQUEST, "`rl4llm experiment` lists them.")
    return key


def find(name: str) -> Experiment:
    return importlib.import_module(f"rl4llm.experiments.{known(name).replace('-', '_')}").EXPERIMENT


def measure(name: str) -> Data:
    return Data.of(find(name).measure())


def run(name: str) -> Outcome:
    """Run one experiment. Seeds are fixed, and nothing is written.

    Args:
        name: one of `NAMES`, or one that `rl4llm experiment` lists as not part of all.

    Returns:
        Its question, answer and data.
    """
    return conclude(known(name), find(name), measure(name))
