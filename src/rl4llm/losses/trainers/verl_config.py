"""verl's options, read with their defaults and choices from the installed version."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from rl4llm.losses.target import Key
from rl4llm.losses.trainers.config_values import check_choice, coerce, read_yaml, show
from rl4llm.losses.trainers.joined import Options, account, flatten, gather
from rl4llm.losses.trainers.versions import importing

with importing("verl"):
    import verl
    from verl.trainer.ppo import core_algos

ACTOR = "actor_rollout_ref.actor"
POLICY_LOSS = f"{ACTOR}.policy_loss"
CORRECTION = "algorithm.rollout_correction"
ESTIMATOR = "algorithm.adv_estimator"
LOSS_MODE = f"{POLICY_LOSS}.loss_mode"
AGGREGATION = f"{ACTOR}.loss_agg_mode"
GROUP_SIZE = "actor_rollout_ref.rollout.n"
MICRO_BATCHING = [
    f"{ACTOR}.{name}" for name in ("ppo_micro_batch_size", "ppo_micro_batch_size_per_gpu", "use_dynamic_bsz")
]

ACTOR_OPTIONS = (
    *("clip_ratio", "clip_ratio_low", "clip_ratio_high", "clip_ratio_c", "tau_pos", "tau_neg"),
    *("loss_agg_mode", "loss_scale_factor", "entropy_coeff", "use_kl_loss", "kl_loss_coef", "kl_loss_type"),
)
ALGORITHM_OPTIONS = (
    *("adv_estimator", "gamma", "lam", "norm_adv_by_std_in_grpo"),
    *("use_kl_in_reward", "kl_penalty", "kl_ctrl.kl_coef"),
)
#: Options that verl reads but leaves out of its file of defaults.
_UNLISTED = {"algorithm.gdpo_reward_keys": None, "algorithm.gdpo_reward_weights": None, "defaults": None}
_NOT_COVERED = {
    r"algorithm\.gdpo_reward_.*": "the audit has one reward, so how several are traded off is not seen",
    r"algorithm\.filter_groups\.enable": "dynamic sampling happens in the training loop",
    r"algorithm\.use_pf_ppo": "it resamples the batch at random",
    r"algorithm\.kl_ctrl\.type": "the coefficient follows earlier steps; a fixed one was audited",
    r"actor_rollout_ref\.rollout\.(temperature|top_k|top_p|do_sample|ignore_eos)": (
        "sampling and scoring happen in the training loop"
    ),
    r"actor_rollout_ref\.rollout\.multi_turn\.enable": "tool turns are masked in the training loop",
    r"actor_rollout_ref\.(model|rollout)\.mtp\.enable.*|distillation\.enabled": "it adds a loss of its own",
    r"defaults": "the files that it names were not read: verl's own defaults were used",
}
_SCALED = {
    GROUP_SIZE: "groups of several small sizes are run",
    rf"data\.(train_batch_size|max_response_length)|{ACTOR}\.(ppo_.*|use_dynamic_bsz)": (
        "the audit's batches are small, and are tried whole and in micro-batches"
    ),
}


@cache
def defaults() -> dict[str, Any]:
    file = Path(verl.__file__).parent / "trainer" / "config" / "_generated_ppo_trainer.yaml"
    listed = flatten(read_yaml(file))
    # YAML reads 1e-6 as text.
    return _UNLISTED | {
        name: coerce(name, v, float | str) if _is_exponent(v) else v for name, v in listed.items()
    }


def _is_exponent(value: Any) -> bool:
    return isinstance(value, str) and value[:1].isdigit()


@cache
def choices() -> dict[str, list[str]]:
    kl = [name for name in _compared(core_algos.kl_penalty_forward) if name != "full"]  # it only raises
    kl += [f"{name}+" for name in kl]
    return {
        LOSS_MODE: list(core_algos.POLICY_LOSS_REGISTRY),
        ESTIMATOR: list(core_algos.ADV_ESTIMATOR_REGISTRY),
        AGGREGATION: _compared(core_algos.agg_loss),
        f"{ACTOR}.kl_loss_type": kl,
        "algorithm.kl_penalty": kl,
    }


def _compared(function: Callable[..., Any]) -> list[str]:
    """The strings that a function compares things with: its modes, where it keeps no registry."""
    tests = [
        node for node in ast.walk(ast.parse(inspect.getsource(function))) if isinstance(node, ast.Compare)
    ]
    constants = [node.value for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)]
    return list(dict.fromkeys(value for value in constants if isinstance(value, str)))


def resolve(settings: Mapping[str, object], config: object) -> Options:
    values, keys = dict(defaults()), []
    used = {f"{ACTOR}.{name}" for name in ACTOR_OPTIONS} | {f"algorithm.{name}" for name in ALGORITHM_OPTIONS}
    used |= {name for name in values if name.startswith((POLICY_LOSS, CORRECTION))}
    for name, value in gather(
        "verl", defaults(), used | {GROUP_SIZE, *MICRO_BATCHING}, settings, config
    ).items():
        if name in used or name == GROUP_SIZE:
            value = values[name] = coerce(name, value, _kind(name))
        if name in choices():
            check_choice(name, value, choices()[name])
        if name == "defaults" and value == ["ppo_trainer", "_self_"]:
            keys.append(Key(name, show(name, value), "used", "verl's own defaults"))
        elif name.startswith("hydra."):
            keys.append(Key(name, show(name, value), "irrelevant", "where Hydra looks and writes"))
        elif name in used:
            keys.append(Key(name, show(name, value), "used"))
        else:
            keys.append(account(name, value, defaults(), _NOT_COVERED, _SCALED))
    return Options(values, tuple(keys))


def _kind(name: str) -> Any:
    default = defaults()[name]
    if name == GROUP_SIZE or isinstance(default, bool | str):
        return type(default)
    return float | str | None if name.startswith(CORRECTION) else float | None
