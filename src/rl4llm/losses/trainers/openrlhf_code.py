"""The parts of the installed OpenRLHF that the audit calls, imported without its GPU packages."""

# ruff: noqa: F401

from __future__ import annotations

import argparse
import runpy
from typing import NoReturn
from unittest import mock

from rl4llm.losses.trainers.stand_ins import stand_ins
from rl4llm.losses.trainers.versions import importing

_UNUSED = ("deepspeed", "flash_attn", "peft", "ray", "vllm", "torchdata", "aiohttp", "bitsandbytes")


class _Parsed(Exception):
    """Carries the parser out of OpenRLHF's script, before that starts any training."""


def _stop(parser: argparse.ArgumentParser) -> NoReturn:
    raise _Parsed(parser)


def _training_parser() -> argparse.ArgumentParser:
    """Its options, defaults and choices exist only inside its training script's main block."""
    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", _stop):
            runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__")
    except _Parsed as stop:
        parser: argparse.ArgumentParser = stop.args[0]
        return parser
    raise ImportError("its training script parsed no arguments")


with importing("openrlhf"), stand_ins("openrlhf", _UNUSED):
    from openrlhf.models import PolicyLoss
    from openrlhf.models.utils import compute_approx_kl
    from openrlhf.trainer.ppo_utils.experience import Experience
    from openrlhf.trainer.ppo_utils.experience_maker import RemoteExperienceMaker
    from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer
    from openrlhf.utils.config import hierarchize
    from openrlhf.utils.loss_utils import iter_grad_accum_global_norm

    PARSER = _training_parser()
