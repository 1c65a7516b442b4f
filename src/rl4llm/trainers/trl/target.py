"""TRL's GRPOTrainer, RLOOTrainer and DPOTrainer, or a subclass of one, as an audit target."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl4llm.errors import UsageError, number
from rl4llm.losses.script import Layout, Outcome, Script
from rl4llm.losses.target import CannotShow, Description, Feature, Option, Target, Traits
from rl4llm.trainers.config_values import same, show
from rl4llm.trainers.layouts import across, where_it_ran
from rl4llm.trainers.loop import objection, only_size, tiny_script, unseen
from rl4llm.trainers.request import Request
from rl4llm.trainers.trl.config import Setup, loss_types, resolve
from rl4llm.trainers.versions import importing, release, version_keys, versions

with importing("trl"):
    from rl4llm.trainers.trl.isolation import alone
    from rl4llm.trainers.trl.step import LIGER, Step

MOST_PIECES = 8
_SUBCLASS_HINT = (
    "The audit gives it a table for a model and a dataset with only TRL's own columns: "
    "pass further arguments with --set, or supply the rest in a small subclass"
)
_WHY_NOT = {
    Feature.ADVANTAGES: "the trainer computes its own advantages",
    Feature.JUNK: "the trainer fills its own masked slots",
    Feature.HOLES: "the audit's responses call no tools, so no token inside one is masked",
    Feature.UNEVEN_GROUPS: "TRL's groups all have num_generations responses",
    Feature.VALUES: "the trainer has no critic",
    Feature.MASKED_ROWS: "no row is wholly masked without mask_truncated_completions",
    Feature.SAMPLER: "the sampler's log-probabilities reach the loss only with vLLM's correction on",
    Feature.REF: "beta is 0, so there is no KL term",
}
_OTHER_VALUES: dict[str, tuple[Any, ...]] = {
    "beta": (0.05, 0.3),
    "epsilon": (0.05, 0.6),
    "epsilon_high": (0.05, 0.6),
    "delta": (1.3, 3.0),
    "entropy_coef": (0.0, 0.1),
    "top_entropy_quantile": (0.3, 1.0),
    "scale_rewards": (True, False),
    "importance_sampling_level": ("token", "sequence"),
    "off_policy_mask_threshold": (None, 0.01),
    "sapo_temperature_pos": (0.5, 2.0),
    "sapo_temperature_neg": (0.5, 2.0),
    "normalize_advantages": (True, False),
    "label_smoothing": (0.1, 0.3),
    "ld_alpha": (0.2, 0.8),
    "use_weighting": (True, False),
}
_CLIPPING = ("epsilon", "epsilon_high", "delta", "importance_sampling_level")
_CLIPPED_LOSSES = (None, "grpo", "bnpo", "dr_grpo", "dapo", "luspo")
_ALWAYS_LIVE = (
    *("loss_type", "entropy_coef", "top_entropy_quantile", "scale_rewards", "normalize_advantages"),
    *("ld_alpha", "use_weighting"),
)


class TrlTarget(Target):
    def __init__(
        self, setup: Setup, workdir: Path, sampling: Mapping[str, Any], ranks: int, has_kl: bool
    ) -> None:
        """`sampling` and `has_kl` are as a rehearsal found them."""
        self.has_kl = has_kl = has_kl or bool(setup.get("beta"))
        self.setup, self.workdir, self.sampling, self.ranks = setup, workdir, sampling, ranks
        pairs = setup.family == "DPO"
        sampled_at = float(sampling.get("temperature") or 1.0)
        # If something overrides the option, changing it would hide just that.
        self.follows_temperature = sampled_at == setup.get("temperature") and (
            "temperature" not in (setup.get("generation_kwargs") or {})
        )
        self.traits = Traits(
            features=_features(setup, has_kl),
            kind="pairs" if pairs else "loss",
            trainer=True,
            float32=True,
            seconds_per_call=0.05,
            group_size=2 if pairs else only_size(setup.estimator),
            trained_group_size=setup.get("num_generations"),
            temperature=None if self.follows_temperature else sampled_at,
            trained_temperature=sampled_at,
            top_k=2 if _truncated(sampling) and not _corrects_sampler(setup) else None,
            layouts=_layouts(setup, ranks),
            expects_kl=not pairs and has_kl,
            occurs=dict(_occurs(setup)),
            masks_truncated=setup.masks_truncated,
            why_not=_WHY_NOT,
        )
        self.description = Description(
            name=f"trl {setup.trainer_class.__name__}",
            versions=versions("trl", "transformers", "torch"),
            settings={name: show(name, value) for name, value in {**setup.values, **setup.arguments}.items()},
            keys=setup.keys + version_keys("trl"),
            limits=_limits(setup, ranks),
            objective=(*_objective(setup, sampling), *unseen(setup.estimator)),
        )

    @alone()
    def run(self, script: Script) -> Outcome:
        setup = self.setup
        if self.follows_temperature:
            setup = setup.but({"temperature": script.temperature})
        step = Step(setup, script, self.workdir)
        outcome = step.run()
        if (step.stage.sampling.get("temperature") or 1.0) != script.temperature:
            raise CannotShow(f"the trainer would not sample at temperature {script.temperature:g}")
        return outcome

    def options(self) -> Sequence[Option]:
        return [
            Option(name, [partial(self._but, **{name: value}) for value in others], certain=certain)
            for name, others, certain in toggles(self.setup)
        ]

    def with_kl(self) -> Target | None:
        whole_loss = self.setup.estimator is not None and self.setup.estimator.whole_loss
        return None if Feature.REF in self.traits.features or whole_loss else self._but(beta=0.1)

    def _but(self, **changes: Any) -> TrlTarget:
        return TrlTarget(
            self.setup.but(changes),
            self.workdir,
            self.sampling,
            self.ranks,
            self.has_kl and "beta" not in changes,
        )


@alone()
def load(request: Request, ranks: int, workdir: Path) -> Target:
    setup = _account_for_liger(_account_for_vllm(resolve(request)))
    _check_sizes(setup)
    rehearsed = _rehearse(setup, workdir)
    sampling, setup = rehearsed.stage.sampling, _account_for_dropout(setup, rehearsed.keeps_dropout)
    if _truncated(sampling) and _corrects_sampler(setup):
        note = "with top-k, top-p or min-p, the correction depends on the vLLM release and its flags"
        setup = setup.noting("use_vllm", "not covered", note)
    if len(setup.get("reward_weights") or ()) > 1:
        setup = setup.noting(
            "reward_weights", "used", "the scripted reward is shared among as many functions"
        )
    if setup.get("multi_objective_aggregation", "sum_then_normalize") != "sum_then_normalize":
        note = "run on rewards that move together; how it trades off different rewards is not audited"
        setup = setup.noting("multi_objective_aggregation", "not covered", note)
    if _own_layout(setup) is None:
        note = "neither it nor gradient_accumulation_steps divides the other"
        setup = setup.noting("steps_per_generation", "not covered", note)
    return TrlTarget(setup, workdir, sampling, ranks, bool(rehearsed.beta))


@alone()
def losses(request: Request) -> list[dict[str, object]]:
    setup = resolve(request)
    return [{"loss_type": name, **_needs(name, setup)} for name in loss_types(setup.config_class)] or [{}]


def _needs(loss_type: str, setup: Setup) -> dict[str, object]:
    """What TRL's documentation or its errors demand along with a loss type."""
    if loss_type == "luspo":
        return {"importance_sampling_level": "sequence"}
    if loss_type == "vespo" and _corrects_sampler(setup):
        mode = str(setup.get("vllm_importance_sampling_mode"))
        return {"vllm_importance_sampling_mode": mode.replace("sequence", "token")}
    if loss_type in ("exo_pair", "udpo") and not setup.get("label_smoothing"):
        return {"label_smoothing": 0.1}
    return {}


def _rehearse(setup: Setup, workdir: Path) -> Step:
    """Run one tiny batch, to hear TRL's objections and to see what its sampler is really told."""
    name = setup.trainer_class.__name__
    try:
        with chdir(workdir):
            step = Step(setup, tiny_script(only_size(setup.estimator) or 2), workdir)
            step.run()
    except CannotShow as error:
        raise UsageError(f"{name} cannot be audited: {error}") from error
    except (Exception, SystemExit) as error:
        raise objection(name, error, _SUBCLASS_HINT if setup.subclassed else "") from error
    return step


def _check_sizes(setup: Setup) -> None:
    """The audit replaces these, so TRL would never see a wrong one."""
    least = {"num_generations": 2}
    for key in setup.keys:
        value = setup.values.get(key.name)
        if key.use == "scaled down" and value is not None and value < least.get(key.name, 1):
            raise UsageError(f"{key.name} must be at least {least.get(key.name, 1)}, not {value}")
    rows, steps = setup.values.get("generation_batch_size"), setup.values.get("steps_per_generation")
    # A saved config holds both, and their quotient counts the processes.
    if rows and steps and rows % (steps * setup.get("per_device_train_batch_size")):
        raise UsageError("generation_batch_size and steps_per_generation disagree: drop one")
    number("beta", setup.get("beta", 0.0))
    if not 0 < setup.get("temperature", 1.0) < np.inf:
        raise UsageError("temperature must be above 0: without sampling there is no gradient to audit")
    if setup.get("reward_weights") is not None and not any(setup.get("reward_weights")):
        raise UsageError("reward_weights has no weight but 0, so no reward would reach the loss")


def _account_for_vllm(setup: Setup) -> Setup:
    if not setup.get("use_vllm"):
        return setup
    if release("trl") >= (1,):
        return setup.noting("use_vllm", "used", "a scripted sampler stands in for vLLM itself")
    if _corrects_sampler(setup):
        note = "its importance correction is audited only from trl 1.0; it was switched off here"
        return setup.noting("use_vllm", "not covered", note).but({"use_vllm": False})
    return setup.noting("use_vllm", "irrelevant", "in this release it only samples").but({"use_vllm": False})


def _account_for_liger(setup: Setup) -> Setup:
    """Some releases hand the whole loss to Liger. The others use it only inside the model."""
    source = inspect.getsource(import_module(f"trl.trainer.{setup.family.lower()}_trainer"))
    for name in filter(setup.get, LIGER):
        if "LigerFused" not in source or (name == "use_liger_kernel" and release("trl") < (0, 25)):
            setup = setup.noting(name, "used", "in this release it leaves TRL's own loss in place")
        elif find_spec("liger_kernel"):
            setup = setup.noting(name, "used", f"the loss of liger-kernel {version('liger-kernel')} ran")
        else:
            note = "TRL's own loss was audited: for Liger's, run pip install --no-deps liger-kernel"
            setup = setup.noting(name, "not covered", note).but({name: False})
    return setup


def _account_for_dropout(setup: Setup, kept: bool) -> Setup:
    """Dropout enters a token's weight where two passes over it are compared."""
    given, own = setup.written, _own_layout(setup)
    rates = {}
    if not same(given.get("use_peft"), False) and ("lora_dropout" in given or given.get("use_peft")):
        name = "lora_dropout" if "lora_dropout" in given else "use_peft"
        rates[name] = not same(given.get("lora_dropout"), 0)
    if isinstance(inside := given.get("model_init_kwargs"), Mapping):
        rates["model_init_kwargs"] = any(rate for key, rate in inside.items() if "drop" in key)
    compared = setup.family == "RLOO" or setup.get("num_iterations", 1) > 1 or own is None or own.steps > 1
    for name in filter(rates.get, rates):
        if not kept:
            setup = setup.noting(name, "irrelevant", "the trainer switches its dropout off")
        elif compared or _corrects_sampler(setup):
            note = (
                "its dropout stays on while TRL scores tokens, so ratios differ from 1 at unchanged weights "
                "and responses are clipped at random: set disable_dropout=true"
            )
            setup = setup.noting(name, "not covered", note)
    return setup


def _corrects_sampler(setup: Setup) -> bool:
    return bool(setup.get("use_vllm") and setup.get("vllm_importance_sampling_correction"))


def _truncated(sampling: Mapping[str, Any]) -> bool:
    top_k, top_p, min_p = (sampling.get(name) for name in ("top_k", "top_p", "min_p"))
    return bool((top_k or 0) > 0 or (top_p or 1) < 1 or min_p)


def _features(setup: Setup, has_kl: bool) -> frozenset[Feature]:
    groups = setup.family != "DPO"
    offered = {
        Feature.LOGITS: True,
        Feature.PAD_IS_EOS: True,
        Feature.PADDING: setup.has("pad_to_multiple_of"),
        Feature.TOKEN_IDS: True,
        Feature.GROUPS: groups,
        Feature.REWARDS: groups,
        Feature.MISSING_REWARDS: groups and release("trl") >= (0, 16),
        Feature.OLD: setup.has("num_iterations"),
        Feature.REF: not groups or has_kl,
        Feature.SAMPLER: _corrects_sampler(setup),
        Feature.MASKED_ROWS: setup.masks_truncated,
    }
    return frozenset(feature for feature, reaches in offered.items() if reaches)


def _occurs(setup: Setup) -> Iterator[tuple[str, str]]:
    """The inputs that this configuration is sure to meet, each with why."""
    accumulated, own = setup.get("gradient_accumulation_steps"), _own_layout(setup)
    if own is not None and own.declared and accumulated > 1:
        yield "micro-batches", f"gradient_accumulation_steps is {accumulated}"
    elif (
        own is not None
        and own.declared
        and _own_loss(setup)
        and "gradient_accumulation_steps" not in setup.values
    ):
        yield "micro-batches", "TRL calls your subclass's loss on each micro-batch whenever it accumulates"
    if setup.masks_truncated:
        yield "masked-rows", "truncated completions are masked"


def _own_loss(setup: Setup) -> bool:
    """Whether a subclass overrides the loss, and so answers for how it is cut up."""
    mine = takewhile(lambda kind: not kind.__module__.startswith("trl."), setup.trainer_class.__mro__)
    return any(vars(kind).keys() & {"compute_loss", "_compute_loss", "training_step"} for kind in mine)


def _objective(setup: Setup, sampling: Mapping[str, Any]) -> Iterator[str]:
    """What changes the objective, and is no part of the estimator that is named."""
    weights = setup.get("reward_weights") or ()
    if any(weight != 1 for weight in weights):
        names = setup.written.get("reward_funcs")
        names = names if isinstance(names, list) and len(names) == len(weights) else [""] * len(weights)
        listed = ", ".join(f"{weight:g} {name}".strip() for weight, name in zip(weights, names, strict=True))
        yield f"The reward is a weighted sum of the reward functions: {listed} (reward_weights)."
    if setup.get("multi_objective_aggregation") == "normalize_then_sum":
        yield "Each reward is standardised in its group before they are summed (multi_objective_aggregation)."
    if bounds := setup.get("reward_clip_range"):
        yield f"Rewards are clipped to between {bounds[0]:g} and {bounds[1]:g} (reward_clip_range)."
    if setup.masks_truncated:
        yield (
            "A response that reaches max_completion_length gets no gradient, though its reward still counts "
            "in its group's baseline (mask_truncated_completions)."
        )
    if (temperature := sampling.get("temperature") or 1) != 1:
        yield f"The policy that is trained is the model at temperature {temperature:g}."
    if _truncated(sampling):
        yield "Responses are sampled from the likeliest tokens only (top_k, top_p or min_p)."


def _layouts(setup: Setup, ranks: int) -> tuple[Layout, ...]:
    own = _own_layout(setup)
    layouts = [own] if own is not None and own.pieces > 1 else []
    if own is not None and 1 < own.rounds < own.pieces:
        layouts.append(Layout(own.pieces // own.rounds, declared=own.declared))
    tried = {replace(layout, declared=False) for layout in layouts}
    on_ranks = across(ranks, accumulates=own is not None and own.declared and own.micro_batches > 1)
    if "aot" in str(setup.get("loss_type")):  # it sorts the pairs that each rank has
        on_ranks = tuple(replace(layout, declared=False) for layout in on_ranks)
    return (*layouts, *(Layout(count) for count in (2, 4, 8) if Layout(count) not in tried), *on_ranks)


def _own_layout(setup: Setup) -> Layout | None:
    """The user's way of cutting up a batch, shrunk to a few pieces."""
    accumulated = setup.get("gradient_accumulation_steps")
    sampled = setup.get("steps_per_generation")
    if not sampled:
        rows = setup.get("generation_batch_size")
        sampled = max(1, rows // setup.get("per_device_train_batch_size")) if rows else accumulated
    # A statistic of each micro-batch, or of each round of sampling, rightly changes with its size.
    by_piece = setup.get("top_entropy_quantile", 1) < 1 or "aot" in str(setup.get("loss_type"))
    by_round = (
        (setup.estimator is not None and setup.estimator.spans_batch)
        or setup.get("scale_rewards") == "batch"
        or setup.get("normalize_advantages")
        or setup.get("multi_objective_aggregation") == "normalize_then_sum"
    )
    if sampled % accumulated == 0:
        steps = min(sampled // accumulated, MOST_PIECES // min(accumulated, 2))
        return Layout(min(accumulated, MOST_PIECES // steps), steps, declared=not by_piece)
    if accumulated % sampled:
        return None
    rounds = min(accumulated // sampled, MOST_PIECES // min(sampled, 2))
    pieces = rounds * min(sampled, MOST_PIECES // rounds)
    return Layout(pieces, declared=not (by_piece or by_round), rounds=rounds)


class Toggle(NamedTuple):
    name: str
    others: list[Any]
    certain: bool


def toggles(setup: Setup) -> Iterator[Toggle]:
    """A dead option fails only if the user changed it and their loss type has a use for it."""
    for name, others in _candidates(setup).items() if setup.estimator is None else ():
        value = setup.get(name)
        changed, live = value != setup.default(name), _live(name, setup)
        # Overriding code often drops these two, which a later run may well switch on.
        watched = name in setup.values or (setup.subclassed and name in ("beta", "epsilon"))
        if changed or (live and watched):
            yield Toggle(name, [other for other in others if other != value], changed and live)
    for name, value in setup.added.items():
        if isinstance(value, bool | int | float):
            yield Toggle(name, [not value] if isinstance(value, bool) else [2 * value or 1, 0], False)


def _candidates(setup: Setup) -> dict[str, tuple[Any, ...]]:
    found = {name: others for name, others in _OTHER_VALUES.items() if setup.has(name)}
    if setup.subclassed and setup.has("loss_type"):
        names = ("sigmoid", "ipo") if setup.family == "DPO" else ("grpo", "dr_grpo")
        listed = isinstance(setup.get("loss_type"), list)
        found["loss_type"] = tuple([name] if listed else name for name in names)
    return found


def _live(name: str, setup: Setup) -> bool:
    if name in _CLIPPING:
        return setup.get("loss_type") in _CLIPPED_LOSSES
    return name in _ALWAYS_LIVE or (name == "beta" and setup.family != "DPO")


def _limits(setup: Setup, ranks: int) -> tuple[str, ...]:
    limits = [where_it_ran("TRL", ranks)]
    if setup.subclassed:
        limits.append(
            "Only the first steps of training ran: a coefficient on a schedule has its first value."
        )
    own = _own_layout(setup)
    if setup.get("num_iterations") == 1 and own is not None and own.steps == 1:
        limits.append(
            "This configuration learns from each batch once, so its ratios to the old policy are 1 "
            "and nothing is clipped. Clipping was measured with num_iterations=2."
        )
    return tuple(limits)
