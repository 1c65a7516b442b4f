"""The parts of the installed OpenRLHF that the audit calls, imported without its GPU and cluster packages."""

# ruff: noqa: F401

from __future__ import annotations

import argparse
import ast
import inspect
from collections.abc import Mapping
from copy import deepcopy
from types import CodeType, SimpleNamespace
from typing import Any

from rl4llm.trainers import row_table
from rl4llm.trainers.versions import importing
from rl4llm.usercode.stubs import stubbed_for

_UNUSED = ("deepspeed", "flash_attn", "peft", "ray", "vllm", "torchdata", "aiohttp", "bitsandbytes")
#: Ray, where every actor is an object in this process, and flash-attn's indexing, where there is no GPU.
_SUPPLIED = {
    "ray": SimpleNamespace(
        remote=lambda kind=None, **_: kind or (lambda kind: kind),
        get=lambda value: value,
        put=lambda value: value,
    ),
    "flash_attn.bert_padding": row_table,
}

with importing("openrlhf"), stubbed_for("openrlhf", _UNUSED, _SUPPLIED):
    from openrlhf.cli import train_ppo_ray
    from openrlhf.trainer.ppo_trainer import BasePPOTrainer
    from openrlhf.trainer.ppo_utils.samples_generator import SamplesGenerator
    from openrlhf.trainer.ray import ppo_actor
    from openrlhf.trainer.ray.launcher import RayActorGroup, ReferenceModelActor
    from openrlhf.utils.config import hierarchize
    from openrlhf.utils.deepspeed import DeepspeedStrategy

    _MAIN = ast.parse(inspect.getsource(train_ppo_ray)).body[-1].body  # type: ignore[attr-defined]
    _PARSE = ["parse_args" in ast.unparse(statement) for statement in _MAIN].index(True)


def _compiled(statements: list[ast.stmt]) -> CodeType:
    kept = [statement for statement in statements if not isinstance(statement, ast.ImportFrom)]
    return compile(ast.Module(kept, []), train_ppo_ray.__file__, "exec")


def _parser() -> argparse.ArgumentParser:
    """Its options, defaults and choices exist only inside its training script's main block."""
    names = dict(vars(train_ppo_ray))
    exec(_compiled(_MAIN[:_PARSE]), names)
    parser: argparse.ArgumentParser = names["parser"]
    return parser


PARSER = _parser()
_VALIDATION = _compiled(_MAIN[_PARSE + 1 :])


def arguments(values: Mapping[str, Any]) -> Any:
    """The options as its script hands them to `train`, once it has checked them and filled them in."""
    names = {
        "args": argparse.Namespace(**deepcopy(dict(values))),
        "hierarchize": hierarchize,
        **dict.fromkeys(("train", "print"), lambda _: None),
    }
    exec(_VALIDATION, names)
    return names["args"]
