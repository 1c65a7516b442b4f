"""From a user's TRL options to a trainer class, the options it is given, and an account of each key."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from rl4llm.errors import UsageError, unknown
from rl4llm.estimators.estimator import Estimator
from rl4llm.losses.target import Key
from rl4llm.plumbing.spelling import parse_value
from rl4llm.trainers import command_line
from rl4llm.trainers.config_values import check_choice, coerce, looks_mistyped, read_yaml, same, show
from rl4llm.trainers.keys import Options, Use
from rl4llm.trainers.request import Request
from rl4llm.trainers.trl import axolotl
from rl4llm.trainers.trl import keys as trl_keys
from rl4llm.trainers.versions import importing, release, versions
from rl4llm.usercode.loading import load_object

FAMILIES = ("GRPO", "RLOO", "DPO")
#: Any config class accepts these on any machine.
ON_CPU = {"use_cpu": True, "bf16": False, "fp16": False, "report_to": [], "output_dir": "unused"}


@dataclass(frozen=True)
class Setup(Options):
    """Its `values` are the user's options that are used or scaled down."""

    family: str
    trainer_class: type
    config_class: type
    arguments: Mapping[str, Any]
    """The user's values for parameters that a subclass adds to its constructor."""
    written: Mapping[str, Any] = dataclasses.field(compare=False)
    """Every option as the user wrote it."""

    @property
    def subclassed(self) -> bool:
        return self.trainer_class is not _stock(self.family, "Trainer")

    @property
    def estimator(self) -> Estimator | None:
        """Of a class from `trl_trainer`."""
        found = getattr(self.trainer_class, "estimator", None)
        return found if isinstance(found, Estimator) else None

    @property
    def masks_truncated(self) -> bool:
        return bool(
            self.get("mask_truncated_completions") or (self.estimator and self.estimator.mask_truncated)
        )

    @property
    def added(self) -> dict[str, Any]:
        """The user's values for options that only their own config class or constructor has."""
        stock = _fields(_stock(self.family, "Config"))
        return {name: value for name, value in {**self.values, **self.arguments}.items() if name not in stock}

    def has(self, name: str) -> bool:
        return name in _fields(self.config_class)

    def get(self, name: str, otherwise: Any = None) -> Any:
        """The user's value, or the installed version's default."""
        given = {**self.values, **self.arguments}
        return given[name] if name in given else self.default(name, otherwise)

    def default(self, name: str, otherwise: Any = None) -> Any:
        return _default(_fields(self.config_class)[name]) if self.has(name) else otherwise

    def __getitem__(self, name: str) -> Any:
        return self.get(name, self.written.get(name))

    def but(self, changes: Mapping[str, Any]) -> Setup:
        arguments = {name: changes.get(name, value) for name, value in self.arguments.items()}
        others = {name: value for name, value in changes.items() if name not in arguments}
        return dataclasses.replace(self, values={**self.values, **others}, arguments=arguments)


def resolve(request: Request) -> Setup:
    config, trainer = request.config, request.trainer
    settings = {name.replace("-", "_"): value for name, value in request.pasted().items()} | dict(
        request.settings
    )
    from_config = _read(config)
    axolotls: tuple[Key, ...] = ()
    if axolotl.recognises(from_config):
        family, from_config, axolotls = axolotl.translate(from_config)
        trainer = trainer or family
    given = {**from_config, **settings}
    if "steps_per_generation" in settings and "generation_batch_size" not in settings:
        given.pop("generation_batch_size", None)
    trainer_class = _trainer_class(trainer, config, given)
    family = _family(trainer_class)
    config_class = _config_class(family, trainer_class, config)
    arguments = _arguments(given, trainer_class, family, config_class)
    given = {name: value for name, value in given.items() if name not in arguments}
    values, keys = _account(given, config_class, family, strict=settings)
    if trainer_class is _stock(family, "Trainer"):  # a subclass may add loss types of its own
        _check_loss_type(values.get("loss_type"), config_class)
    keys += tuple(
        Key(name, show(name, value), "used", "given to the constructor") for name, value in arguments.items()
    )
    return Setup(values, axolotls + keys, family, trainer_class, config_class, arguments, given)


def _arguments(
    given: Mapping[str, Any], trainer_class: type, family: str, config_class: type
) -> dict[str, Any]:
    taken = {*inspect.signature(_stock(family, "Trainer")).parameters, *_fields(config_class)}
    added = set(inspect.signature(trainer_class).parameters) - taken
    return {
        name: parse_value(value) if isinstance(value, str) else value
        for name, value in given.items()
        if name in added
    }


def _account(
    given: Mapping[str, Any], config_class: type, family: str, strict: Collection[str]
) -> tuple[dict[str, Any], tuple[Key, ...]]:
    """The values that go to the trainer, and what became of every key. `strict` ones must exist."""
    fields, loop = _fields(config_class), _loop_options()
    own = set(fields) - set(_fields(import_module("transformers").TrainingArguments))
    added = set(fields) - set(_fields(_stock(family, "Config")))
    known = own | loop
    saved = len(own & set(given)) > len(own) / 2  # a file that a program wrote, with every option in it

    def classify(name: str, value: Any) -> tuple[Use, str]:
        if name in added:
            return "used", ""
        if saved and name == "router_aux_loss_coef" and value is None:
            return "used", "the model's own coefficient, and the table model has no router"
        # Building a config fills in some defaults.
        defaults = (
            (_default(fields[name]), _fresh(family).get(name)) if name in fields and name not in own else ()
        )
        return trl_keys.classify(name, value, own, loop, any(same(value, each) for each in defaults))

    values, keys = {}, []
    for name, value in given.items():
        if name not in known and (name in strict or _is_slip(name, known)):
            raise _unknown(name, config_class, known)
        if name == "top_k" and value is None and name in fields and _default(fields[name]) == 0:
            value = 0  # how earlier releases wrote "off"
        if name in known and name not in trl_keys.SHARDING and classify(name, value)[0] != "irrelevant":
            loose = bool | float | str | None
            empty = value is None and name not in strict
            value = coerce(name, value, _annotation(config_class, name) if name in fields else loose)
            if empty and value is not None:
                raise UsageError(f"{name} has no value in the file: give it one, or remove the line")
        use, note = classify(name, value)
        if name in fields and use in ("used", "scaled down") and name not in trl_keys.SHARDING:
            values[name] = value
        keys.append(Key(name, show(name, value), use, note))
    return values, tuple(keys)


def loss_types(config_class: type) -> list[str]:
    """The loss types that this release documents for the option."""
    field = _fields(config_class).get("loss_type")
    if field is None:
        return []
    text = field.metadata.get("help", "")
    names = field.metadata.get("choices") or [
        *re.findall(r"`?['\"](\w+)['\"]`?(?: \(default\))?:", text),
        *re.findall(r"['\"`](\w+)['\"`]", _first_list(text)),
    ]
    return list(dict.fromkeys(names))


def _first_list(text: str) -> str:
    found = re.search(r"values are:? (.*?)[.:] ", text + " ")
    return found.group(1) if found else ""


def _check_loss_type(value: Any, config_class: type) -> None:
    if value is not None and (choices := loss_types(config_class)):
        for name in value if isinstance(value, list) else [value]:
            check_choice("loss_type", name, choices)


def _read(config: object) -> dict[str, Any]:
    if config is None:
        return {}
    if command_line.is_script(config):
        raise UsageError(f"{config} is a script: for trl give its YAML file, or paste its options after trl")
    if isinstance(config, str | Path):
        return read_yaml(config)
    if isinstance(config, Mapping):
        return dict(config)
    if not any(isinstance(config, _stock(family, "Config")) for family in FAMILIES):
        raise UsageError(
            "config must be a YAML file's path, or a GRPOConfig, RLOOConfig or DPOConfig object, "
            f"not {type(config).__name__}"
        )
    return _changed_options(config)


@cache
def _fresh(family: str) -> dict[str, Any]:
    options: dict[str, Any] = _stock(family, "Config")(**ON_CPU).to_dict()
    return options


def _changed_options(config: Any) -> dict[str, Any]:
    """Building a config fills in derived values, so a fresh one tells what the user really set."""
    fields = _fields(type(config))
    family = next(name for name in FAMILIES if isinstance(config, _stock(name, "Config")))
    fresh = _stock(family, "Config")(**ON_CPU)
    changed = {
        name: value
        for name, field in fields.items()
        if (value := getattr(config, name)) not in (_default(field), getattr(fresh, name, _default(field)))
    }
    if getattr(config, "steps_per_generation", None):
        changed.pop("generation_batch_size", None)
        changed["steps_per_generation"] = config.steps_per_generation
    return changed


def _trainer_class(trainer: str | type | None, config: object, given: Mapping[str, Any]) -> type:
    if isinstance(trainer, type):
        return trainer
    if trainer is None:
        return _stock(_likeliest_family(config, given), "Trainer")
    if not isinstance(trainer, str):
        raise UsageError(
            "trainer must be a class or its name: for a built one, pass type(it) and config=it.args"
        )
    if ":" in trainer or trainer.endswith(".py"):
        loaded = load_object(trainer)
        if not isinstance(loaded, type):
            raise UsageError(f"{trainer} is not a class: --trainer needs a subclass of a TRL trainer")
        return loaded
    family = trainer.upper().removesuffix("TRAINER")
    if family not in FAMILIES:
        raise unknown(
            "trainer", family.lower(), [name.lower() for name in FAMILIES], "Or write file.py:Class."
        )
    return _stock(family, "Trainer")


def _likeliest_family(config: object, given: Mapping[str, Any]) -> str:
    """A YAML file does not name its trainer: take the one that knows most of it, GRPO on a tie."""

    def fit(family: str) -> tuple[bool, int]:
        config_class = _stock(family, "Config")
        loss = given.get("loss_type")
        loss = loss[0] if isinstance(loss, list) and loss else loss
        known = set(given) & set(_fields(config_class)) - trl_keys.KNOWN_ELSEWHERE - {"loss_type"}
        offers_loss = looks_mistyped(str(loss), loss_types(config_class))  # or is spelt just so
        return isinstance(config, config_class), len(known) + 2 * offers_loss

    return max(FAMILIES, key=fit)


def _family(trainer_class: type) -> str:
    for base in trainer_class.__mro__:
        family = base.__name__.removesuffix("Trainer")
        if family in FAMILIES and base.__module__.startswith("trl."):
            if family == "RLOO" and "num_generations" not in _fields(_stock(family, "Config")):
                raise UsageError(
                    f"RLOOTrainer of trl {versions('trl')['trl']} is not supported: it was "
                    "rewritten in 0.22, so install that release or a later one"
                )
            if family == "RLOO" and release("trl")[:2] == (0, 26):
                raise UsageError(
                    f"RLOOTrainer of trl {versions('trl')['trl']} is not supported: it counts each "
                    "micro-batch twice, and so samples anew before it has used a batch. Install trl==0.27.0"
                )
            return family
    raise UsageError(
        f"{trainer_class.__name__} is not a subclass of TRL's GRPOTrainer, RLOOTrainer or DPOTrainer"
    )


def _config_class(family: str, trainer_class: type, config: object) -> type:
    """A subclass often comes with a config class: in its signature, or alone in its file."""
    stock = _stock(family, "Config")
    if dataclasses.is_dataclass(config):
        if not isinstance(config, stock):
            raise UsageError(
                f"{trainer_class.__name__} needs a {stock.__name__}, not a {type(config).__name__}"
            )
        return type(config)
    names = vars(sys.modules[trainer_class.__module__]) if trainer_class.__module__ in sys.modules else {}
    found = {
        name: kind
        for name, kind in names.items()
        if isinstance(kind, type) and issubclass(kind, stock) and kind is not stock
    }
    argument = inspect.signature(trainer_class).parameters.get("args")
    words = re.findall(r"\w+", str(argument.annotation)) if argument else []
    chosen = [kind for name, kind in found.items() if name in words] or list(found.values())
    return chosen[0] if len(chosen) == 1 else stock


def _unknown(name: str, config_class: type, known: set[str]) -> UsageError:
    owner = f"{config_class.__name__} in trl {versions('trl')['trl']}"
    if owners := _owners(name):
        return UsageError(f"{owner} has no option {name!r}; it belongs to --trainer {owners[0]}Trainer")
    return unknown(f"option of {owner},", name, sorted(known))


def _is_slip(name: str, known: Collection[str]) -> bool:
    return not (_owners(name) or trl_keys.HARMLESS.fullmatch(name)) and looks_mistyped(name, known)


def _owners(name: str) -> list[str]:
    return [family for family in FAMILIES if name in _fields(_stock(family, "Config"))]


def _loop_options() -> set[str]:
    with importing("trl"):
        trl = import_module("trl")
        classes = import_module("transformers").TrainingArguments, trl.ModelConfig, trl.ScriptArguments
    return {name for kind in classes for name in _fields(kind)} | trl_keys.KNOWN_ELSEWHERE


def _stock(family: str, part: str) -> Any:
    with importing("trl"):
        return getattr(import_module("trl"), family + part)


def _fields(config_class: type) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(config_class) if field.init}


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _annotation(config_class: type, name: str) -> Any:
    """One field's type. Asking for all of them fails on imports that transformers only declares."""
    annotation = _fields(config_class)[name].type
    if not isinstance(annotation, str):
        return annotation
    holder = type("Holder", (), {"__annotations__": {name: annotation}})
    module = sys.modules.get(config_class.__module__)
    try:
        return typing.get_type_hints(holder, {**vars(typing), **(vars(module) if module else {})})[name]
    except NameError:
        return Any
