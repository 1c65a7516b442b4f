"""Installed trainers as estimators: `trl`, `verl` and `openrlhf`, with the audit's settings as options.

Importing this adds them to the resolver. Torch and the trainer are imported only when one is built.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.estimators import resolver
from rl4llm.estimators.estimator import Estimator
from rl4llm.losses.sandbox import sandbox
from rl4llm.losses.spellings import of_target
from rl4llm.losses.target import Target
from rl4llm.trainers import load_target, trainer_names

# Trainers' names for losses that the catalogue lacks, with the trainer and the settings that run each.
ONLY_IN_A_TRAINER: dict[str, tuple[str, dict[str, Any]]] = {
    "gpg": ("verl", {"adv_estimator": "gpg", "loss_mode": "gpg"}),
    "clip-cov": ("verl", {"adv_estimator": "grpo", "loss_mode": "clip_cov"}),
    "kl-cov": ("verl", {"adv_estimator": "grpo", "loss_mode": "kl_cov"}),
}


def _recipe(name: str, spelling: str) -> resolver.Recipe | None:
    if name == "gdpo":
        raise UsageError(
            "gdpo standardises each of several rewards: write it as a NumPy function of `reward_parts`, as "
            "examples/gdpo.py does, and use it on --task two-rewards"
        )
    kind, implied = ONLY_IN_A_TRAINER.get(name, (name, {}))
    if kind not in trainer_names():
        return None

    def make(options: dict[str, Any]) -> Estimator:
        separable = options.pop("separable", False)
        return of_target(partial(_opened, kind, implied | options), spelling, separable)

    return resolver.Recipe(spelling, make, frozenset({"beta", "separable"}), resolver.SHARED, open_ended=True)


@contextmanager
def _opened(name: str, settings: dict[str, Any]) -> Iterator[Target]:
    """The setting `config` names a file of the trainer's options, and `trainer` one of TRL's trainers."""
    own = dict(settings)
    config, chosen = own.pop("config", None), own.pop("trainer", None)
    with sandbox() as folder:
        yield load_target(name, settings=own, config=config, trainer=chosen, workdir=folder)


resolver.NAMED.append(_recipe)
