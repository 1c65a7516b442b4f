"""What a TRL YAML file says about the pool to draw and the loss to judge."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError
from rl4llm.planning.pool import Origin
from rl4llm.trainers.trl.recipe import TrlRecipe, read_recipe
from rl4llm.usercode.loading import describe

# How many prompts of a named dataset are used, unless --max-prompts says otherwise.
SAMPLE = 256
# Each key of TRL's ModelConfig, and the option of LoraConfig that it fills.
_LORA = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_target_modules": "target_modules",
    "lora_modules_to_save": "modules_to_save",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


@dataclass(frozen=True)
class TrlRun:
    """A run as its file describes it. `trust_remote_code` in a file is not taken for a request."""

    recipe: TrlRecipe

    @classmethod
    def read(cls, path: str | Path) -> "TrlRun":
        return cls(read_recipe(path))

    @property
    def estimator(self) -> str:
        """The catalogue's spelling of its loss."""
        spelling = self.recipe.estimator
        if not self.recipe.mask_truncated:
            return spelling
        start = f"{spelling[:-1]}, " if spelling.endswith(")") else f"{spelling}("
        return f"{start}mask_truncated=true)"

    @property
    def drawing(self) -> dict[str, Any]:
        """The keywords of `draw_pool` that it settles."""
        recipe, written = self.recipe, self.recipe.written
        dtype = written.get("dtype") or written.get("torch_dtype")
        found = {
            "model": recipe.model,
            "rewards": list(map(_reward, _several(written.get("reward_funcs")))) or None,
            "max_tokens": recipe.max_tokens,
            "temperature": recipe.temperature,
            "system_prompt": written.get("system_prompt"),
            "chat_template_kwargs": written.get("chat_template_kwargs"),
            "dtype": None if dtype == "auto" else dtype,
            "lora": _lora(written)
            if written.get("use_peft") or written.get("adapter") in ("lora", "qlora")
            else None,
        }
        return {key: value for key, value in found.items() if value is not None}

    @property
    def complete(self) -> bool:
        """Whether it names a model, rewards and prompts."""
        return self.drawing.keys() >= {"model", "rewards"} and bool(self.recipe.written.get("dataset_name"))

    def dataset(self) -> Any:
        """The file or the dataset that it names; None if it names none."""
        written = self.recipe.written
        if not (name := written.get("dataset_name")) or os.path.isfile(name):
            return name
        try:
            import datasets

            split = written.get("dataset_train_split", "train")
            found = datasets.load_dataset(name, written.get("dataset_config"), split=split)
            column = written.get("dataset_prompt_column", "prompt")
            return found if column == "prompt" else found.rename_column(column, "prompt")
        except Exception as error:
            raise UsageError(
                f"cannot load the dataset {name!r} ({describe(error)[:160]}): give its prompts with "
                "--prompts FILE"
            ) from error

    def notes(self, pool: Origin) -> Iterator[str]:
        """What the run does that the plan does not."""
        recipe = self.recipe
        yield from recipe.left_out
        for name in ("temperature", "max_tokens"):
            if (own := getattr(recipe, name)) is not None and own != getattr(pool, name):
                yield f"The pool's {name} is {getattr(pool, name):g}, and the file's is {own:g}."
        cuts = {"top_p": recipe.top_p < 1, "top_k": recipe.top_k > 0, "min_p": bool(recipe.min_p)}
        if used := [name for name, cut in cuts.items() if cut]:
            yield f"The pool is sampled from the whole distribution, without the file's {' and '.join(used)}."
        if (revision := recipe.written.get("model_revision", "main")) != "main":
            yield f"model_revision ({revision}) is not applied. Give --model a folder that holds it."


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list) else [] if given is None else [given]


def _reward(name: Any) -> str:
    """TRL's script takes a name from trl.rewards, or a dotted path."""
    module, _, function = str(name).rpartition(".")
    return str(name) if ":" in str(name) else f"{module or 'trl.rewards'}:{function}"


def _lora(written: Mapping[str, Any]) -> dict[str, Any]:
    options = {"r": 16, "lora_alpha": 32} | {
        option: written[key] for key, option in _LORA.items() if written.get(key) is not None
    }
    every = options.get("target_modules") == ["all-linear"] or written.get("lora_target_linear")
    return options | {"target_modules": "all-linear"} if every else options
