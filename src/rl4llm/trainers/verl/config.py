"""verl's options, read with their defaults and choices from the installed version."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any
from unittest import mock

from rl4llm.errors import UsageError, number
from rl4llm.losses.target import Key
from rl4llm.trainers.command_line import Unresolved
from rl4llm.trainers.config_values import check_choice, coerce, show
from rl4llm.trainers.keys import Options
from rl4llm.trainers.request import Request, flatten, from_file, gather
from rl4llm.trainers.verl import code, keys
from rl4llm.trainers.verl.keys import ACTOR, AGGREGATION, ESTIMATOR, LOSS_MODE
from rl4llm.usercode.loading import describe

_REGISTRIES = (code.core_algos.ADV_ESTIMATOR_REGISTRY, code.core_algos.POLICY_LOSS_REGISTRY)
#: Options that verl reads but leaves out of its file of defaults.
_UNLISTED = {
    "algorithm.gdpo_reward_keys": None,
    "algorithm.gdpo_reward_weights": None,
    "model_engine": "dp",
    **{
        f"{keys.LOSS_CORRECTION}.{field.name}": field.default
        for field in dataclasses.fields(code.RolloutCorrectionConfig)
        if field.name != "_target_"
    },
}


@cache
def _default_tree() -> dict[str, Any]:
    file = Path(code.verl.__file__).parent / "trainer" / "config" / "_generated_ppo_trainer.yaml"
    written = code.OmegaConf.load(file)
    tree: Any = code.OmegaConf.to_container(written, resolve=True)
    # Following a reference is slow, and only the engine's lead to an option that the step reads.
    engine = written.actor_rollout_ref.actor.fsdp_config
    tree["actor_rollout_ref"]["actor"]["fsdp_config"] = code.OmegaConf.to_container(engine)
    return dict(tree)


@cache
def defaults() -> dict[str, Any]:
    return _UNLISTED | flatten(_default_tree())


def tree(values: Mapping[str, Any]) -> Any:
    """verl's configuration with these options, as Hydra would compose it."""
    config = code.OmegaConf.create(_default_tree())
    for name, value in values.items():
        code.OmegaConf.update(config, name, value)
    return config


def instantiate(node: Any) -> Any:
    """A section of verl's own defaults as the dataclass that its `_target_` names."""
    if not isinstance(node, dict):
        return node
    fields = {name: instantiate(value) for name, value in node.items() if name != "_target_"}
    if "_target_" not in node:
        return fields
    module, _, name = node["_target_"].rpartition(".")
    return getattr(import_module(module), name)(**fields)


def choices() -> dict[str, list[str]]:
    kl = [name for name in _compared(code.core_algos.kl_penalty_forward) if name != "full"]  # it only raises
    kl = [*kl, *(f"{name}+" for name in kl)]
    return {
        LOSS_MODE: list(code.core_algos.POLICY_LOSS_REGISTRY),
        ESTIMATOR: list(code.core_algos.ADV_ESTIMATOR_REGISTRY),
        AGGREGATION: _compared(code.core_algos.agg_loss),
        f"{ACTOR}.kl_loss_type": kl,
        "algorithm.kl_penalty": kl,
    }


@cache
def _compared(function: Callable[..., Any]) -> list[str]:
    """The strings that a function compares things with: its modes, where it keeps no registry."""
    tests = [
        node for node in ast.walk(ast.parse(inspect.getsource(function))) if isinstance(node, ast.Compare)
    ]
    constants = [node.value for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)]
    return list(dict.fromkeys(value for value in constants if isinstance(value, str)))


@dataclasses.dataclass(frozen=True)
class VerlOptions(Options):
    """`added` is what the user's `external_lib` put into each of verl's two registries."""

    added: tuple[Mapping[str, Any], ...] = ({}, {})

    @contextmanager
    def registries(self) -> Iterator[None]:
        """With the user's functions registered for now, so that one audit's are not the next one's."""
        with mock.patch.dict(_REGISTRIES[0], self.added[0]), mock.patch.dict(_REGISTRIES[1], self.added[1]):
            yield


def _imported(modules: Any) -> tuple[tuple[Mapping[str, Any], ...], list[str]]:
    """Import `external_lib` as verl would when started in this folder. A path to a file will also do."""
    before, failures = [dict(each) for each in _REGISTRIES], []
    with VerlOptions({}, ()).registries(), mock.patch.object(sys, "path", [os.getcwd(), *sys.path]):
        for name in coerce(keys.EXTERNAL, modules, list[str] | None) or ():
            folder, known = None, set(sys.modules)
            if name.endswith(".py"):
                folder, name = str(Path(name).parent.absolute()), Path(name).stem
            try:
                with mock.patch.object(sys, "path", [*filter(None, [folder]), *sys.path]):
                    invalidate_caches()
                    import_module(name)
            except UsageError:
                raise
            except Exception as error:
                # One that is for the model may need a GPU's packages. The key then stays not covered.
                if not isinstance(error, ImportError):
                    raise UsageError(
                        f"importing {name}, the external_lib, raised {describe(error)}"
                    ) from error
                failures.append(f"The external_lib {name} was not imported ({describe(error)})")
            # The next audit must run it again, to have it register again.
            registering = {getattr(x, "__module__", "") for each in _REGISTRIES for x in each.values()}
            for loaded in ({name} | registering) - known:
                if not loaded.startswith(("rl4llm.", "verl.")):
                    sys.modules.pop(loaded, None)
        added = tuple(
            {name: each for name, each in now.items() if old.get(name) != each}
            for old, now in zip(before, _REGISTRIES, strict=True)
        )
    return added, failures


def resolve(request: Request) -> VerlOptions:
    written, accounted = request.written("verl", "verl.trainer.main_ppo")
    written = _with_base_file(written, accounted)
    used = {name for name in defaults() if re.fullmatch(keys.USED, name)}
    given = gather("verl", defaults(), used | keys.SIZES | {keys.EXTERNAL}, written, request.settings)
    given = _interpolated(given)
    modules = given.get(keys.EXTERNAL)
    added, failures = _imported(None if isinstance(modules, Unresolved) else modules)
    with VerlOptions({}, (), added).registries():
        try:
            options = keys.ACCOUNTS.options(given, defaults(), used, _typed)
        except UsageError as error:
            raise UsageError(". ".join([str(error).rstrip("."), *failures])) if failures else error from None
    if options[ESTIMATOR] in added[0] or options[LOSS_MODE] in added[1]:
        options = options.noting(keys.EXTERNAL, "used", "it was imported, and what it registered ran")
    number(keys.TEMPERATURE, options[keys.TEMPERATURE], 0, above=True)
    return VerlOptions(options.values, (*accounted, *options.keys), added)


def _with_base_file(written: dict[str, Any], accounted: list[Key]) -> dict[str, Any]:
    """Hydra starts from the file that --config-name gives, and that from those under its `defaults`."""
    folder = [written.pop(name) for name in ("config-path", "config-dir", "cp") if name in written]
    names = [str(written.pop(name)) for name in ("config-name", "cn") if name in written]
    for name in list(names):
        file = Path(str(folder[0]) if folder else "", name.removesuffix(".yaml") + ".yaml")
        if folder and file.is_file():
            written = from_file("verl", file) | written
            names.remove(name)
    listed = written.pop("defaults", None)
    if bases := names + (listed if isinstance(listed, list) else [listed] if listed else []):
        if all(str(base).removesuffix(".yaml") in ("ppo_trainer", "_self_") for base in bases):
            accounted.append(Key("defaults", show("defaults", bases), "used", "verl's own defaults"))
        else:
            note = "the files that it names were not read: verl's own defaults were used"
            accounted.append(Key("defaults", show("defaults", bases), "not covered", note))
    return written


def _interpolated(given: Mapping[str, Any]) -> dict[str, Any]:
    """With each `${other.option}` replaced by that option's value, and each mapping spread out."""
    found = dict(given)
    references = [name for name, value in given.items() if isinstance(value, str) and "${" in value]
    plain = {name: v for name, v in given.items() if name in defaults() and not isinstance(v, Unresolved)}
    for name in references:
        try:
            value = code.OmegaConf.select(tree(plain | {name: given[name]}), name)
            found[name] = code.OmegaConf.to_object(value) if code.OmegaConf.is_config(value) else value
        except code.OmegaConfBaseException:
            found[name] = Unresolved(given[name])
    return flatten(found)


def _typed(name: str, value: Any) -> Any:
    default = defaults()[name]
    kind: Any = float | None
    if isinstance(default, bool | str) or name == keys.GROUP_SIZE:
        kind = type(default)
    elif name == "critic.enable":
        kind = bool | None
    elif name in keys.SIZES or name.endswith("top_k"):
        kind = int | None
    elif "gdpo" in name:
        kind = list[str if name.endswith("keys") else float] | None  # type: ignore[misc]
    elif "rollout_correction" in name:
        kind = float | str | None
    if name.endswith("rollout_is"):
        kind = str | None
    if name.endswith("_threshold") and isinstance(value, str) and "_" in value:
        return value  # a lower and an upper bound, and no number with a separator
    value = coerce(name, value, kind)
    if name in choices():
        check_choice(name, value, choices()[name])
    return value
