"""One step of the installed OpenRLHF's own trainer as an audit target."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rl4llm.errors import UsageError, number
from rl4llm.losses.script import Outcome, Script
from rl4llm.losses.target import CannotShow, Description, Feature, Option, Target, Traits
from rl4llm.trainers import loop
from rl4llm.trainers.config_values import check_choice, coerce
from rl4llm.trainers.keys import Options
from rl4llm.trainers.layouts import Batching, loop_layouts, where_it_ran
from rl4llm.trainers.loop import LoopTarget, objection, rehearse
from rl4llm.trainers.openrlhf import code, keys
from rl4llm.trainers.openrlhf.keys import AGGREGATION, BETA, ESTIMATOR, GROUP_SIZE, LOSS_TYPE
from rl4llm.trainers.openrlhf.step import on_cpu, step
from rl4llm.trainers.request import Request, gather
from rl4llm.trainers.row_table import RowTable
from rl4llm.trainers.versions import version_keys, versions

ACTIONS = {action.dest: action for action in reversed(code.PARSER._actions) if action.dest != "help"}
DEFAULTS = {name: action.default for name, action in ACTIONS.items()}
_USED = {name for name in ACTIONS if re.fullmatch(keys.USED, name)}
_ARITY = {name: action.nargs for name, action in ACTIONS.items() if isinstance(action.nargs, int)}
#: What its script demands of a run whose models and rewards are scripted.
_SCRIPTED = {
    "actor.model_name_or_path": "table",
    "reward.remote_url": "scripted",
    "vllm.num_engines": 1,
    "vllm.sync_backend": "gloo",
}
#: A value at which the option is sure to act on the audit's batches, if it acts at all.
_DRASTIC: dict[str, Any] = {
    "actor.eps_clip": 0.01,
    "actor.eps_clip_low_high": [0.01, 0.01],
    "actor.dual_clip": 1.01,
    "algo.advantage.is_correction_threshold": [0.0001, 0.0002],
}


class OpenRlhfTarget(LoopTarget):
    def __init__(self, settings: Options, ranks: int) -> None:
        super().__init__(settings, ranks)
        kl = settings[BETA] > 0
        step_rows, micro_rows, nodes, devices = (settings[name] for name in keys.BATCH_SIZES)
        extra = {
            Feature.OLD: True,
            Feature.REF: kl,
            Feature.SAMPLER: _corrects(settings),
            Feature.VALUES: settings[ESTIMATOR] == "gae",
        }
        occurs = {}
        if step_rows > micro_rows * nodes * devices or settings[keys.DYNAMIC]:
            occurs["micro-batches"] = f"a step of {step_rows} responses is cut into micro-batches"
        if settings[keys.PACKING] or settings[keys.DYNAMIC]:
            occurs["packed-rows"] = "its samples are packed"
        if "train.agent_func_path" in settings.given("not covered"):
            occurs["multi-turn"] = "train.agent_func_path is set"
        self.traits = Traits(
            features=loop.FEATURES | {feature for feature, reaches in extra.items() if reaches},
            trainer=True,
            float32=True,
            seconds_per_call=0.025,
            trained_group_size=settings.group_size(GROUP_SIZE),
            temperature=None,
            trained_temperature=settings[keys.TEMPERATURE],
            top_k=2 if settings["rollout.top_p"] < 1 and not _corrects(settings) else None,
            layouts=loop_layouts(
                ranks,
                accumulates="micro-batches" in occurs,
                dynamic=settings[keys.DYNAMIC],
                removes_padding=settings[keys.PACKING] or settings[keys.DYNAMIC],
            ),
            expects_kl=kl,
            occurs=occurs,
            why_not=loop.WHY_NOT,
        )
        shown = [name for name in (ESTIMATOR, LOSS_TYPE, AGGREGATION) if name in ACTIONS]
        self.description = Description(
            name="openrlhf",
            versions=versions("openrlhf", "torch"),
            settings={name: settings[name] for name in shown} | settings.given("used"),
            keys=settings.keys + version_keys("openrlhf"),
            limits=(
                where_it_ran("OpenRLHF", ranks),
                "DeepSpeed did not run: its mean over micro-batches and ranks was taken in its place.",
            ),
        )

    def run(self, script: Script) -> Outcome:
        settings, ranks = self.settings, script.layout.ranks
        tables = [RowTable(script, torch.float32) for _ in range(ranks)]
        batching = Batching.of(
            script, tables[0].digits, dynamic=settings[keys.DYNAMIC], remove_padding=settings[keys.PACKING]
        )
        sizes = {
            GROUP_SIZE: script.group_size,
            keys.TEMPERATURE: script.temperature,
            keys.PACKING: batching.remove_padding,
            keys.DYNAMIC: batching.token_budget is not None,
            "actor.num_gpus_per_node": ranks,
            "rollout.batch_size": script.rows // script.group_size,
            "rollout.micro_batch_size": script.rows // ranks,
            "rollout.max_tokens_per_gpu": tables[0].offset.numel(),
            "train.batch_size": batching.step_rows,
            "train.micro_batch_size": batching.micro_rows,
            "train.max_tokens_per_gpu": batching.token_budget,
        }
        try:
            args = code.arguments({**settings.values, **_SCRIPTED, **sizes})
        except AssertionError as refusal:
            raise CannotShow(f"OpenRLHF refuses this batch: {refusal}") from refusal
        with on_cpu():
            return loop.on_every_rank(script, lambda rank: step(args, tables[rank]))

    def with_kl(self) -> Target | None:
        return None if self.traits.expects_kl else self.but({BETA: 0.1})

    def options(self) -> Sequence[Option]:
        settings, found = self.settings, []
        for name in settings.given("used"):
            asleep = name.startswith("algo.kl.") and not settings[BETA]
            if asleep or not re.fullmatch(keys.OF_THE_LOSS, name) or name in (ESTIMATOR, LOSS_TYPE):
                continue
            if settings.changed(name, DEFAULTS) and settings[name] != 0:
                others = [{name: values[name]} for values in (_DRASTIC, DEFAULTS) if name in values]
                found.append(self.toggle(name, others, certain=False))
        return found


def _corrects(settings: Options) -> bool:
    """Releases before 0.11.2 have a switch where it has a level."""
    level = settings.values.get("algo.advantage.is_correction_level", "off")
    return bool(level != "off" or settings.values.get("algo.advantage.is_correction_enable"))


def resolve(request: Request) -> Options:
    written, accounted = request.written("OpenRLHF", "openrlhf.cli.train_ppo_ray", _ARITY)
    given = gather("OpenRLHF", DEFAULTS, _USED | {GROUP_SIZE}, _renamed(written), _renamed(request.settings))
    options = keys.ACCOUNTS.options(given, DEFAULTS, _USED, _typed)
    number(keys.TEMPERATURE, options[keys.TEMPERATURE], 0, above=True)
    return replace(options, keys=(*accounted, *options.keys))


def _renamed(given: Mapping[str, Any]) -> dict[str, Any]:
    return {keys.ALIASES.get(name.lstrip("-"), name): value for name, value in given.items()}


def _typed(name: str, value: Any) -> Any:
    action = ACTIONS[name]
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


def load(request: Request, ranks: int, workdir: Path) -> Target:
    options = resolve(request)
    if options["rollout.top_p"] < 1 and _corrects(options):
        note = "with top-p, what the sampler reports depends on its release and flags"
        options = options.noting("rollout.top_p", "not covered", note)
    try:
        code.arguments({**options.values, **_SCRIPTED, GROUP_SIZE: options.group_size(GROUP_SIZE) or 2})
    except AssertionError as refusal:
        raise objection("OpenRLHF", refusal) from refusal
    target = OpenRlhfTarget(options, ranks)
    rehearse("OpenRLHF", target)
    return target


def losses(request: Request) -> list[dict[str, object]]:
    """Each advantage estimator, policy loss, aggregation and KL loss, varied one at a time."""
    given = resolve(request).given()
    # The default estimator needs a critic, and the default KL term would blur every row.
    base: dict[str, object] = {} if ESTIMATOR in given else {ESTIMATOR: "group_norm"}
    no_kl: dict[str, object] = {} if BETA in given else {BETA: 0}

    def each(name: str, **others: object) -> list[dict[str, object]]:
        choices = ACTIONS[name].choices if name in ACTIONS else ()
        return [{**base, **others, name: choice} for choice in choices or ()]

    return [
        *each(ESTIMATOR, **no_kl),
        *each(LOSS_TYPE, **no_kl),
        *each(AGGREGATION, **no_kl),
        *each("algo.kl.estimator", **{"algo.kl.use_loss": False}),
        *each("algo.kl.estimator", **{"algo.kl.use_loss": True}),
    ]
