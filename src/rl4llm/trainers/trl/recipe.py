"""What a TRL YAML file trains with, in the catalogue's terms. TRL itself is not imported."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from rl4llm.errors import number, unknown, whole
from rl4llm.trainers.config_values import check_choice, coerce, looks_mistyped, read_yaml
from rl4llm.trainers.trl import axolotl
from rl4llm.trainers.trl.keys import why_irrelevant

#: The options that are read, each with its type and TRL 1.20's default for GRPOTrainer.
OPTIONS: dict[str, tuple[Any, Any]] = {
    "num_generations": (int, 8),
    "max_completion_length": (int | None, 512),
    "per_device_train_batch_size": (int, 8),
    "gradient_accumulation_steps": (int, 1),
    "temperature": (float, 1.0),
    "top_p": (float | None, 1.0),
    "top_k": (int | None, 0),
    "min_p": (float | None, None),
    "repetition_penalty": (float, 1.0),
    "reward_weights": (list[float] | None, None),
    "mask_truncated_completions": (bool, False),
    "loss_type": (str, "dapo"),
    "scale_rewards": (bool | str, "group"),
    "multi_objective_aggregation": (str, "sum_then_normalize"),
    "beta": (float, 0.0),
    "entropy_coef": (float, 0.0),
    "top_entropy_quantile": (float, 1.0),
    "normalize_advantages": (bool, False),
    "reward_clip_range": (list[float] | None, None),
}
_RLOO_DEFAULTS = {"num_generations": 2, "beta": 0.05}
_AGGREGATIONS = {
    **dict.fromkeys(("grpo", "sapo"), "response-mean"),
    **dict.fromkeys(("dapo", "bnpo", "cispo", "vespo"), "batch-mean"),
    "dr_grpo": "max-length",
    "luspo": "token-sum",
}


@dataclass(frozen=True)
class TrlRecipe:
    """A TRL run's first step, on which the samples are fresh and so no ratio or clip acts.

    Attributes:
        model: `model_name_or_path`, if the file names one.
        estimator: the catalogue's spelling of the policy-gradient term, without `mask_truncated`.
        group_size: `num_generations`.
        prompts_per_step: in one optimiser step of one device. More devices multiply it.
        reward_weights: one for each reward function, or None if all are 1.
        temperature, top_p, top_k, min_p: the sampler's. A `top_k` of 0 keeps every token.
        max_tokens: `max_completion_length`.
        mask_truncated: whether responses that reach that length are left out of the loss.
        beta: the weight of the KL term, which `estimator` leaves out.
        left_out: a sentence for each thing that the run does and `estimator` does not.
        written: every option of the file, such as `system_prompt` and `reward_funcs`.
    """

    model: str | None
    estimator: str
    group_size: int
    prompts_per_step: int
    reward_weights: tuple[float, ...] | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float | None
    max_tokens: int | None
    mask_truncated: bool
    beta: float
    left_out: tuple[str, ...]
    written: Mapping[str, Any] = field(repr=False)


def read_recipe(path: str | Path, trainer: str | None = None) -> TrlRecipe:
    """Read a YAML file for TRL's GRPOTrainer or RLOOTrainer, or an axolotl file.

    Args:
        path: the file. Options that it leaves out have the installed TRL's defaults, or else TRL 1.20's.
        trainer: "GRPO" or "RLOO". By default RLOO if the file has an option that only it takes.
    """
    written = read_yaml(path)
    model = written.get("model_name_or_path") or written.get("base_model")
    if axolotl.recognises(written):
        trainer, written, _ = axolotl.translate(written)
    rloo_only = written.keys() & {"normalize_advantages", "reward_clip_range"}
    family = (trainer or ("RLOO" if rloo_only else "GRPO")).upper().removesuffix("TRAINER")
    check_choice("trainer", family, ("GRPO", "RLOO"))
    values = _values(written, family)
    size = whole("num_generations", values["num_generations"], 2)
    rows = values["per_device_train_batch_size"] * values["gradient_accumulation_steps"]
    weights = values["reward_weights"]
    return TrlRecipe(
        model=None if model is None else str(model),
        estimator="rloo" if family == "RLOO" else _spelling(values),
        group_size=size,
        prompts_per_step=max(1, rows // size),
        reward_weights=None if weights is None else tuple(weights),
        temperature=number("temperature", values["temperature"], 0, above=True),
        top_p=values["top_p"] or 1.0,
        top_k=max(values["top_k"] or 0, 0),
        min_p=values["min_p"],
        max_tokens=values["max_completion_length"],
        mask_truncated=values["mask_truncated_completions"],
        beta=values["beta"],
        left_out=tuple(_left_out(values)),
        written=written,
    )


def _values(written: Mapping[str, Any], family: str) -> dict[str, Any]:
    installed = installed_defaults(family)
    values = {name: default for name, (_, default) in OPTIONS.items()}
    values |= _RLOO_DEFAULTS if family == "RLOO" else {}
    if installed:
        values |= {"loss_type": "grpo"} | {name: installed[name] for name in OPTIONS if name in installed}
    for name, value in written.items():
        if name in OPTIONS:
            values[name] = coerce(name, value, OPTIONS[name][0])
        elif name not in installed and not why_irrelevant(name) and looks_mistyped(name, OPTIONS):
            raise unknown("option of TRL,", name, OPTIONS)
    sampling = coerce("generation_kwargs", written.get("generation_kwargs"), dict | None) or {}
    for name in sampling.keys() & {"temperature", "top_p", "top_k", "min_p"}:
        values[name] = coerce(name, sampling[name], OPTIONS[name][0])
    values["scale_rewards"] = {True: "group", False: "none"}.get(
        values["scale_rewards"], values["scale_rewards"]
    )
    check_choice("scale_rewards", values["scale_rewards"], ("group", "batch", "none"))
    return values


def installed_defaults(family: str) -> dict[str, Any]:
    """The defaults that the installed config class declares, from its source. Importing it takes seconds."""
    spec = PathFinder.find_spec("trl")
    if spec is None or spec.origin is None:
        return {}
    source = Path(spec.origin).parent / "trainer" / f"{family.lower()}_config.py"
    found = {}
    for node in ast.walk(ast.parse(source.read_bytes())) if source.is_file() else ():
        if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Call):
            for keyword in node.value.keywords:
                with suppress(ValueError):
                    if keyword.arg == "default":
                        found[ast.unparse(node.target)] = ast.literal_eval(keyword.value)
    return found


def _spelling(values: Mapping[str, Any]) -> str:
    check_choice("loss_type of GRPOTrainer,", values["loss_type"], _AGGREGATIONS)
    aggregation = _AGGREGATIONS[values["loss_type"]]
    if values["scale_rewards"] != "group":
        name, own = "dr-grpo", "max-length"
    elif aggregation == "batch-mean":
        name, own = "dapo", aggregation
    else:
        name, own = "grpo", "response-mean"
    return name if aggregation == own else f"{name}(aggregation={aggregation})"


def _left_out(values: Mapping[str, Any]) -> Iterator[str]:
    if values["beta"]:
        yield f"The KL term (beta={values['beta']:g}) is left out: it is 0 while the policy is the reference."
    if values["entropy_coef"]:
        yield f"The entropy bonus (entropy_coef={values['entropy_coef']:g}) is left out."
    if values["top_entropy_quantile"] < 1:
        yield "top_entropy_quantile is left out: every token is trained."
    if values["scale_rewards"] == "batch" or values["normalize_advantages"]:
        yield "The division by the batch's standard deviation is left out: it changes only the step's size."
    if values["multi_objective_aggregation"] != "sum_then_normalize":
        yield "multi_objective_aggregation is left out: the rewards are summed, then normalised."
    if values["reward_clip_range"]:
        yield "reward_clip_range is left out: the rewards are not clipped."
    if values["repetition_penalty"] != 1:
        yield "repetition_penalty is left out of the sampling."
    if values["loss_type"] == "bnpo":
        yield "bnpo divides by each micro-batch's tokens, and the estimator by the whole batch's."
