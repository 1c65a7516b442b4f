"""One step of the installed verl's own trainer as an audit target."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from rl4llm.errors import UsageError
from rl4llm.losses.script import Outcome, Script
from rl4llm.losses.target import CannotShow, Description, Feature, Option, Target, Traits
from rl4llm.trainers import loop
from rl4llm.trainers.keys import Options
from rl4llm.trainers.layouts import Batching, loop_layouts, where_it_ran
from rl4llm.trainers.loop import LoopTarget, only_size, rehearse, unseen, withheld
from rl4llm.trainers.plugin.verl import registered
from rl4llm.trainers.request import Request
from rl4llm.trainers.row_table import RowTable
from rl4llm.trainers.verl import code, config, keys, steps
from rl4llm.trainers.verl.keys import (
    ACTOR,
    AGGREGATION,
    CORRECTION,
    ESTIMATOR,
    LOSS_MODE,
    POLICY_LOSS,
    ROLLOUT,
    USE_V1,
)
from rl4llm.trainers.verl.workers import Workers, on_cpu
from rl4llm.trainers.versions import version_keys, versions

#: The step prints nothing, compiles nothing and stays in full precision.
_STILL = {
    "trainer.logger": [],
    "trainer.resume_mode": "disable",
    "trainer.val_before_train": False,
    f"{ACTOR}.strategy": "fsdp2",
    f"{ACTOR}.ppo_micro_batch_size": None,
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 1,
    f"{ACTOR}.fsdp_config.use_torch_compile": False,
    f"{ACTOR}.fsdp_config.mixed_precision": {"param_dtype": "fp32"},
    f"{ACTOR}.fsdp_config.wrap_policy.transformer_layer_cls_to_wrap": ["Identity"],
}
#: Estimators whose inputs the default trainer never fetches, with what each needs in the deprecated one.
_LEGACY_ONLY: dict[str, dict[str, object]] = {
    "gdpo": {"gdpo_reward_keys": ["score"]},
    "remax": {},
    "optimal_token_baseline": {"calculate_sum_pi_squared": True},
    "tir_optimal_token_baseline": {"calculate_sum_pi_squared": True},
}
#: A value at which the option is sure to act on the audit's batches, if it acts at all.
_DRASTIC: dict[str, Any] = {
    "clip_ratio": 0.01,
    "clip_ratio_low": 0.01,
    "clip_ratio_high": 0.01,
    "clip_ratio_c": 1.01,
    "kl_loss_type": "abs",
    "kl_penalty": "abs",
    "dro_beta": 1.0,
    "clip_cov_ratio": 0.5,
    "clip_cov_lb": -100.0,
    "clip_cov_ub": -100.0,
    "kl_cov_ratio": 0.5,
    "rollout_is_threshold": 0.5,
    "rollout_rs_threshold": 1e-6,
}
#: Options that sleep, by design, while a switch is off.
_SWITCHES = {
    r".*\.kl_loss_(coef|type)": f"{ACTOR}.use_kl_loss",
    r"algorithm\.(kl_penalty|kl_ctrl\.kl_coef)": "algorithm.use_kl_in_reward",
    r".*\.(use_kl_loss|kl_loss_type)": f"{ACTOR}.kl_loss_coef",
    r"algorithm\.(use_kl_in_reward|kl_penalty)": "algorithm.kl_ctrl.kl_coef",
    rf"{CORRECTION}\.rollout_is_.*": f"{CORRECTION}.rollout_is",
    rf"{CORRECTION}\.rollout_rs_.*": f"{CORRECTION}.rollout_rs",
}


class VerlTarget(LoopTarget):
    settings: config.VerlOptions

    def __init__(self, settings: config.VerlOptions, ranks: int) -> None:
        super().__init__(settings, ranks)
        with settings.registries():
            self.plugin = registered(settings[ESTIMATOR])
            if self.plugin is None and registered(settings[LOSS_MODE]):
                raise UsageError(f"{settings[LOSS_MODE]} is half selected: set {ESTIMATOR} to it too")
        estimator = self.plugin.estimator if self.plugin else None
        by_piece = settings[LOSS_MODE] in ("clip_cov", "kl_cov")
        occurs = dict(_occurs(settings))
        bypass = settings[f"{CORRECTION}.bypass_mode"]
        kl = bool(
            (settings[f"{ACTOR}.use_kl_loss"] and settings[f"{ACTOR}.kl_loss_coef"])
            or (settings["algorithm.use_kl_in_reward"] and settings["algorithm.kl_ctrl.kl_coef"])
        )
        extra = {
            Feature.UNEVEN_GROUPS: settings[USE_V1],
            Feature.OLD: not bypass and not (self.plugin and self.plugin.fresh_only),
            Feature.REF: kl,
            Feature.SAMPLER: bypass or _corrects(settings),
            Feature.VALUES: settings[ESTIMATOR] == "gae",
        }
        features = loop.FEATURES | {feature for feature, reaches in extra.items() if reaches}
        self.traits = Traits(
            features=features.difference(withheld(estimator)),
            trainer=True,
            float32=True,  # a few of its estimators round to it
            seconds_per_call=0.07,
            group_size=only_size(estimator),
            occurs={} if by_piece else occurs,
            trained_group_size=settings.group_size(keys.GROUP_SIZE),
            temperature=None,
            trained_temperature=settings[keys.TEMPERATURE],
            top_k=2 if _truncates(settings) and not extra[Feature.SAMPLER] else None,
            layouts=loop_layouts(
                ranks,
                accumulates="micro-batches" in occurs,
                dynamic=settings[keys.DYNAMIC],
                removes_padding=settings[keys.REMOVE_PADDING],
                by_piece=by_piece,
            ),
            expects_kl=kl,
            why_not=loop.WHY_NOT | withheld(estimator),
        )
        self.description = Description(
            name="verl",
            versions=versions("verl", "torch"),
            settings={name: settings[name] for name in (ESTIMATOR, LOSS_MODE, AGGREGATION)}
            | settings.given("used"),
            keys=settings.keys + version_keys("verl"),
            limits=(where_it_ran("verl", ranks),),
            objective=unseen(estimator),
        )

    @cached_property
    def _configs(self) -> tuple[Any, Any]:
        """The driver's configuration, and the actor's dataclass as a worker builds it at its start."""
        settings, defaults = self.settings, config.defaults()
        values = {
            name: value
            for name, value in settings.values.items()
            if value != defaults[name] or name in settings.given("used")
        }
        if not settings[USE_V1] and settings[keys.SCALE_FACTOR] is None:
            # The deprecated trainer pads every batch to this width, by which the loss then divides.
            values[keys.SCALE_FACTOR] = settings[keys.MAX_LENGTH]
        tree = config.tree(values | _STILL)
        actor = tree.actor_rollout_ref.actor
        code.OmegaConf.resolve(actor)
        return tree, config.instantiate(code.OmegaConf.to_container(actor))

    def run(self, script: Script) -> Outcome:
        (tree, actor), v1 = self._configs, self.settings[USE_V1]
        # FSDP and this one estimator refuse float64.
        single = script.layout.ranks > 1 or self.settings[ESTIMATOR] == "tir_optimal_token_baseline"
        dtype = torch.float32 if single or script.float32 else torch.float64
        tables = [RowTable(script, dtype) for _ in range(script.layout.ranks)]
        batching = Batching.of(
            script,
            tables[0].digits,
            dynamic=self.settings[keys.DYNAMIC],
            remove_padding=self.settings[keys.REMOVE_PADDING],
        )
        # The default trainer finds groups by their ids, and reads their size only to count rows.
        size = 1 if v1 else script.group_size
        worker = tree.actor_rollout_ref
        worker.rollout.n, worker.rollout.temperature = size, script.temperature
        worker.actor.ppo_mini_batch_size = tree.critic.ppo_mini_batch_size = batching.step_rows // size

        tree.data.train_batch_size = script.rows // size
        if self.plugin is not None and self.plugin.fresh_only and (script.stale or script.layout.steps > 1):
            raise CannotShow("under verl this estimator runs only with one update for each batch")

        def step(rank: int) -> Outcome:
            if self.plugin is not None:
                self.plugin.restart()
            workers = Workers(tables[rank], actor, batching)
            (steps.default_step if v1 else steps.deprecated_step)(tree, workers)
            return workers.outcome()

        with self.settings.registries(), on_cpu(), steps.without_cluster(), steps.without_flash_attention():
            return loop.on_every_rank(script, step)

    def with_kl(self) -> Target | None:
        if self.traits.expects_kl:
            return None
        return self.but({f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.1})

    def options(self) -> Sequence[Option]:
        return list(self._toggles())

    def _toggles(self) -> Iterator[Option]:
        settings, defaults, given = self.settings, config.defaults(), self.settings.given("used")
        for name in given:
            if not re.fullmatch(keys.OF_THE_LOSS, name) or name in (ESTIMATOR, LOSS_MODE):
                continue
            switches = [switch for pattern, switch in _SWITCHES.items() if re.fullmatch(pattern, name)]
            asleep = any(switch in given and not settings[switch] for switch in switches)
            if asleep or not settings.changed(name, defaults) or (switches and not settings[name]):
                continue
            section, _, leaf = name.rpartition(".")
            others = [{name: defaults[name]}]
            if leaf in _DRASTIC:
                others.insert(0, {name: _DRASTIC[leaf]})
            if leaf == "rollout_rs":
                others.insert(0, {name: "token_k1", f"{section}.rollout_rs_threshold": "0.99_1.01"})
            yield self.toggle(name, others, certain=leaf in ("rollout_is", "rollout_rs", "loss_type"))


def _occurs(settings: Options) -> Iterator[tuple[str, str]]:
    """The inputs that this configuration is sure to meet, each with why."""
    given = settings.given()
    for name in keys.MICRO_BATCH:
        if given.get(name, "null") != "null":
            yield "micro-batches", f"{name.rpartition('.')[2]} is {given[name]}"
    if settings[keys.DYNAMIC]:
        for word in ("micro-batches", "uneven-micro-batches", "packed-rows"):
            yield word, "use_dynamic_bsz is on"
    if f"{ROLLOUT}.multi_turn.enable" in settings.given("not covered"):
        yield "multi-turn", "multi_turn.enable is on"


def _corrects(settings: Options) -> bool:
    asked = settings[f"{CORRECTION}.rollout_is"] or settings[f"{CORRECTION}.rollout_rs"]
    return bool(asked and settings[f"{ROLLOUT}.calculate_log_probs"])


def _truncates(settings: Options) -> bool:
    return bool((settings[f"{ROLLOUT}.top_k"] or 0) > 0 or (settings[f"{ROLLOUT}.top_p"] or 1) < 1)


def _not_covered(settings: Options) -> Iterator[tuple[str, str]]:
    """Options that are followed at some values and not at others."""
    if settings[ESTIMATOR] == "remax":
        yield ESTIMATOR, "its baseline is the reward of a greedy response; 0 stood in"
    if len(settings["algorithm.gdpo_reward_keys"] or ()) > 1:
        yield "algorithm.gdpo_reward_keys", "the rewards move together, so their trade-off is not seen"
    if _truncates(settings) and (_corrects(settings) or settings[f"{CORRECTION}.bypass_mode"]):
        name = f"{ROLLOUT}.top_k" if (settings[f"{ROLLOUT}.top_k"] or 0) > 0 else f"{ROLLOUT}.top_p"
        yield name, "with top-k or top-p, what the sampler reports depends on its release and flags"
    for name, value in settings.given("scaled down").items():
        if name.endswith(".strategy") and value not in ("fsdp", "fsdp2"):
            yield name, "only the FSDP engine is run"


def load(request: Request, ranks: int, workdir: Path) -> Target:
    options = config.resolve(request)
    for name, note in list(_not_covered(options)):
        options = options.noting(name, "not covered", note)
    target, hint = VerlTarget(options, ranks), ""
    if options[USE_V1] and options[ESTIMATOR] in _LEGACY_ONLY:
        hint = f"Its default trainer never fetches this estimator's inputs: set {USE_V1}=false"
    rehearse("verl", target, hint)
    return target


def losses(request: Request) -> list[dict[str, object]]:
    """Each policy loss, advantage estimator, aggregation and KL loss, varied one at a time."""
    options = config.resolve(request)
    with options.registries():
        choices = config.choices()
        plugins = [name for name in choices[LOSS_MODE] if registered(name)]
    choices = {key: [name for name in names if name not in plugins] for key, names in choices.items()}
    # verl's default estimator needs a critic, and would hide what the losses do.
    base: dict[str, object] = {} if ESTIMATOR in options.given() else {"adv_estimator": "grpo"}
    needs: dict[str, dict[str, object]] = {
        "dro": {"dro_beta": options[f"{POLICY_LOSS}.dro_beta"] or 0.1},
        "seq-mean-token-sum-norm": {
            "loss_scale_factor": options[keys.SCALE_FACTOR] or options[keys.MAX_LENGTH]
        },
        **{name: {"use_v1": False, **more} for name, more in _LEGACY_ONLY.items()},
    }
    kl = [
        name
        for name in choices[f"{ACTOR}.kl_loss_type"]
        if (name[0] == "k" and name[1].isdigit()) or name == "abs"
    ]
    plugged: list[dict[str, object]] = [{"adv_estimator": name, "loss_mode": name} for name in plugins]
    return [
        *plugged,
        *({**base, "loss_mode": name, **needs.get(name, {})} for name in choices[LOSS_MODE]),
        *({**base, "adv_estimator": name, **needs.get(name, {})} for name in choices[ESTIMATOR]),
        *({**base, "loss_agg_mode": name, **needs.get(name, {})} for name in choices[AGGREGATION]),
        *({**base, "use_kl_loss": True, "kl_loss_type": name} for name in kl),
    ]
