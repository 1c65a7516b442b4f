"""OpenRLHF's options, read with their defaults and choices from the installed version."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.losses.target import Key
from rl4llm.losses.trainers.config_values import check_choice, coerce, show
from rl4llm.losses.trainers.joined import Options, account, gather
from rl4llm.losses.trainers.openrlhf_code import PARSER

ESTIMATOR = "algo.advantage.estimator"
LOSS_TYPE = "actor.policy_loss_type"
AGGREGATION = "actor.loss_agg_mode"
GROUP_SIZE = "rollout.n_samples_per_prompt"

ACTIONS = {action.dest: action for action in reversed(PARSER._actions) if action.dest != "help"}
_USED = {
    *(name for name in ACTIONS if name.startswith("algo.advantage.")),
    *(f"algo.kl.{name}" for name in ("init_coef", "estimator", "use_loss", "unbiased_gradient")),
    *(f"actor.{name}" for name in ("eps_clip", "eps_clip_low_high", "dual_clip", "entropy_coef")),
    *(LOSS_TYPE, AGGREGATION, "reward.clip_range"),
}
#: A bare `estimator` means the advantage's, as do the flags of releases before the dotted names.
_ALIASES = {
    "estimator": ESTIMATOR,
    "advantage_estimator": ESTIMATOR,
    "init_kl_coef": "algo.kl.init_coef",
    "kl_estimator": "algo.kl.estimator",
    "use_kl_loss": "algo.kl.use_loss",
}
_NOT_COVERED = {
    r"reward\.(overlong_buffer_len|stop_properly_penalty_coef)": (
        "it penalises responses near the length limit, which the audit's never are"
    ),
    r"reward\.normalize_enable": "it rescales a reward model's output; the audit scripts its rewards",
    r"algo\.dynamic_filtering_enable": "dynamic sampling happens in the training loop",
    r"algo\.kl\.target": "the coefficient follows earlier steps; a fixed one was audited",
    r"rollout\.(temperature|top_p)": "sampling and scoring happen in the training loop",
    r"actor\.aux_loss_coef": "a mixture-of-experts loss: the audit has no router",
    r"train\.(agent_func_path|async_enable|partial_rollout_enable)": "it changes how the loop samples",
}
_SCALED = {
    GROUP_SIZE: "groups of several small sizes are run",
    r"(train|rollout)\.((micro_)?batch_size|max_epochs|max_new_tokens|dynamic_batch_enable)|data\.max_len": (
        "the audit's batches are small, and are tried whole and in micro-batches"
    ),
}


def resolve(settings: Mapping[str, object], config: object) -> Options:
    defaults = {name: action.default for name, action in ACTIONS.items()}
    values, keys = dict(defaults), []
    settings = {_ALIASES.get(name.lstrip("-"), name): value for name, value in settings.items()}
    for name, value in gather("OpenRLHF", defaults, _USED | {GROUP_SIZE}, settings, config).items():
        if name in _USED or name == GROUP_SIZE:
            value = values[name] = _typed(ACTIONS[name], value)
        if name in _USED:
            keys.append(Key(name, show(name, value), "used"))
        else:
            keys.append(account(name, value, defaults, _NOT_COVERED, _SCALED))
    return Options(values, tuple(keys))


def _typed(action: argparse.Action, value: Any) -> Any:
    name = action.dest
    kind: Any = bool if action.nargs == 0 else action.type
    if action.choices:
        value = "off" if value is False else value  # YAML reads a bare off as false
        check_choice(name, value, list(action.choices))
        return value
    if action.nargs:
        kind = list[kind]
    value = coerce(name, value, kind | None if action.default is None else kind)
    if isinstance(value, list) and len(value) not in ((1, 2) if action.nargs == "+" else (action.nargs,)):
        raise UsageError(f"{name} takes a low and a high value, such as [0.2,0.28], not {value}")
    return value
