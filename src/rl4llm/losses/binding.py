"""Which input each parameter of a user's loss stands for. `audit` and `compare` both go by these rules.

A parameter may have any usual spelling, and may be a field of a dataclass or a key of a dict. A class's
constructor has parameters too. Nothing here imports torch or runs the user's code.
"""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, is_typeddict

from rl4llm.errors import UsageError
from rl4llm.losses.body import Body
from rl4llm.usercode.calling import is_module

EMPTY: Any = inspect.Parameter.empty
PAD_NAMES = ("pad_id", "pad_token_id", "pad_token", "pad")
EOS_NAMES = ("eos_id", "eos_token_id", "eos_token", "eos")
INPUTS = (
    *("logprobs", "old_logprobs", "ref_logprobs", "sampler_logprobs", "teacher_logprobs", "entropies"),
    *("logits", "old_logits", "ref_logits", "teacher_logits", "token_ids", "tokens", "labels"),
    *("mask", "advantage_mask", "attention_mask", "cu_seqlens"),
    *("rewards", "token_rewards", "advantages", "token_advantages", "values", "old_values", "returns"),
    *("group_ids", "trajectory_ids", "turns", "states", "observations"),
    *("group_size", "total_tokens", "total_rows", "world_size", "prompt_length", "temperature"),
    *("optimizer", "device"),
)
"""What a loss can be given, under our own names."""
SPELLINGS = {
    "mask": r"((action|completion|response|resp|loss|token|assistant|label)s?_)?masks?"
    r"|(eos|valid|gen|train|padding|pad)_masks?",
    "attention_mask": r"(attention|attn)_masks?",
    "advantages": r"((seq|sequence|group|normali[sz]ed)_)?(advantages?|advs?)",
    "token_advantages": r"(per_)?token_(level_)?(advantages?|advs?)",
    "rewards": r"((raw|seq|sequence|outcome|episode)_)?rewards?|scores",
    "token_rewards": r"(per_)?token_(level_)?(rewards?|scores)",
    "entropies": r"((per_)?token_)?entrop(y|ies)",
    "values": r"((new|curr|current|pred|phi|critic)_)?values|v_?preds?|value_preds?",
    "old_values": r"(phi_)?(old|prev)_(values|v_?preds?)|values_old",
    "returns": r"(value_)?(returns|value_targets)",
    "token_ids": r"(input|completion|response|target|token|action)_ids|sequences|responses|actions|ids",
    "labels": r"labels",
    "group_ids": r"(group|prompt)_(id|ids|index|indices|idx)|index|uids?",
    "group_size": r"group_size|(num|n)_(generations|rollouts)|rloo_k|g"
    r"|((num|n)_)?(samples|responses|rollouts|completions|generations)_per_(prompt|question|group)",
    "total_tokens": r"num_items_in_batch|batch_num_tokens|total_response_len"
    r"|(global|total)_((num|valid|loss)_)?(tokens|toks|token_count)",
    "total_rows": r"global_batch_size|(global|total)_((num|valid)_)?(rows|seqs|sequences|samples)",
    "world_size": r"(dp_)?world_size|dp_size|num_processes",
    "cu_seqlens": r"cu_seq_?lens(_q)?",
    "prompt_length": r"prompt_len(gth)?",
    "optimizer": r"optimi[sz]er|optim|opt",
}
"""For each input, the other names that it goes by, after any `batch_` or `mb_`."""
_SCORES = r"log_?probs?|log_?probabilities|logps?|log_?pi|log_p|lps?"
_ROLES = {
    "old_": ("old", "prev", "previous", "proximal", "prox"),
    "ref_": ("ref", "reference", "base"),
    "sampler_": (
        "sampler",
        "sampling",
        "rollout",
        "generation",
        "inference",
        "vllm",
        "behavior",
        "behaviour",
    ),
    "teacher_": ("teacher",),
}
_CURRENT = {"new", "curr", "cur", "current", "policy", "pi", "trainer", "train", "actor", "student", "theta"}
_FILLERS = {"per", "token", "next", "action", "completion", "response", "selected", "model", "lm", "llm"}
_NUMBERS = ("group_size", "total_tokens", "total_rows", "world_size", "prompt_length")
_METHODS = ("forward", "__call__", "compute_loss", "loss", "update", "train_step", "step")
_OF_OTHER_OBJECTS = ("values", "logits", "index", "device", "entropy", "log_prob", "log_probs")
"""Attributes of tensors, distributions and models' outputs, which say nothing of what a batch holds."""


class UnknownNames(UsageError):
    """Some parameters stand for no input. `wrapper` is the source of a function that supplies them."""

    wrapper = ""


def meaning(name: str) -> str | None:
    """The input that a parameter of this name stands for. A model stands for its logits."""
    if name in INPUTS:
        return name
    name = re.sub("^(batch|mb)_(?!num_tokens)", "", name.lower())
    found = next((key for key, pattern in SPELLINGS.items() if re.fullmatch(pattern, name)), None)
    if found is not None:
        return found
    words = set(re.sub(f"(?<![a-z])({_SCORES})(?![a-z])", "logprobs", name).split("_"))
    role = next((prefix for prefix, names in _ROLES.items() if words & set(names)), "")
    what = words - _CURRENT - _FILLERS - set(_ROLES.get(role, ()))
    if _is_a_model(name) and not what:
        what = {"logits"}
    return role + what.pop() if len(what) == 1 and role + min(what) in INPUTS[:10] else None


def _is_a_model(name: str) -> bool:
    return bool(re.search("(^|_)(model|policy|actor)$|^(teacher|student)$", name))


@dataclass(frozen=True)
class Slot:
    """A parameter, a field of a dataclass, a key of a dict or an attribute of a callable object."""

    name: str
    input: str | None = None
    default: Any = EMPTY
    annotation: Any = EMPTY
    positional: bool = False
    holder: Callable[..., Any] | None = None
    """What builds its value from its `parts`, if it holds several things."""
    parts: tuple[Slot, ...] = ()
    shared: bool = False
    """It is in an object that may serve other code too, so this code need not use it."""

    @property
    def key(self) -> str:
        return self.input or self.name

    @property
    def is_model(self) -> bool:
        return self.input is not None and self.input.endswith("logits") and _is_a_model(self.name)


@dataclass(frozen=True)
class Binding:
    """A user's function, class or callable object, and what each of its parameters stands for."""

    code: Any
    method: str | None
    """For a class, the method that is called on an instance."""
    arguments: tuple[Slot, ...]
    own: tuple[Slot, ...]
    """A class's constructor's parameters, or an object's plain attributes."""
    takes_any: bool

    @classmethod
    def of(cls, code: Any, name: str, settings: Collection[str] = ()) -> Binding:
        """A parameter that is named in `settings` is an option, however much its name is like an input's."""
        code, method = _entry(code, name)
        function = getattr(code, method) if method else code.forward if is_module(code) else code
        try:
            every = list(inspect.signature(function).parameters.values())
            built = list(inspect.signature(code).parameters.values()) if method else []
        except (TypeError, ValueError):
            raise UsageError(f"{name} has no signature: wrap it in a function of your own") from None
        if method and inspect.isfunction(inspect.getattr_static(code, method)):
            every = every[1:]
        body = Body(function, code if method else None)
        own = tuple(_slots(built, body, settings)) if method else tuple(_attributes(code))
        found = cls(code, method, tuple(_slots(every, body, settings)), own, False)
        return _settled(replace(found, takes_any=any(each.kind is each.VAR_KEYWORD for each in every)))

    @cached_property
    def slots(self) -> list[Slot]:
        """Every slot that holds one thing."""
        return list(_leaves((*self.arguments, *self.own)))

    @cached_property
    def body(self) -> Body:
        if self.method:
            return Body(getattr(self.code, self.method), self.code)
        return Body(self.code.forward if is_module(self.code) else self.code, None)


def inputs_named(code: Any) -> frozenset[str]:
    """The inputs that this code takes, under our own names."""
    try:
        return frozenset(slot.input for slot in Binding.of(code, "it").slots if slot.input)
    except UsageError:
        return frozenset()


def filled(slots: Collection[Slot], value: Callable[[Slot], Any]) -> dict[str, Any]:
    """Each slot's value by its name, without those for which `value` gives `EMPTY`."""
    found = {
        slot.name: slot.holder(**filled(slot.parts, value)) if slot.holder else value(slot) for slot in slots
    }
    return {name: each for name, each in found.items() if each is not EMPTY}


def _leaves(slots: Collection[Slot]) -> Iterator[Slot]:
    for slot in slots:
        yield from _leaves(slot.parts) if slot.holder else (slot,)


def _entry(code: Any, name: str) -> tuple[Any, str | None]:
    """The code, and for a class or for `Class.method` the method to call."""
    if inspect.isfunction(code) and code.__code__.co_varnames[:1] == ("self",):
        owner = code.__globals__.get(code.__qualname__.partition(".")[0])
        if inspect.isclass(owner):
            return owner, code.__name__
    if not inspect.isclass(code):
        if not callable(code):
            raise UsageError(f"{name} is a {type(code).__name__}: name a function, a class or a callable")
        return code, None
    theirs = [base for base in code.__mro__[:-1] if base.__module__ != "torch.nn.modules.module"]
    method = next((each for each in _METHODS if any(each in vars(base) for base in theirs)), None)
    if method is None:
        raise UsageError(
            f"{name} is a class with no `forward` or `__call__`: name its method, as {name}.loss"
        )
    return code, method


def _slots(
    parameters: Collection[inspect.Parameter], body: Body, settings: Collection[str]
) -> Iterator[Slot]:
    for each in parameters:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        slot = _slot(each.name, each.default, each.annotation, body, settings)
        if slot.key == slot.name and slot.name not in (*INPUTS, *settings) and slot.default is EMPTY:
            slot = slot if slot.holder else _by_its_keys(slot, body, settings)
        yield replace(slot, positional=each.kind is each.POSITIONAL_ONLY)


def _slot(name: str, default: Any, annotation: Any, body: Body, settings: Collection[str]) -> Slot:
    slot = Slot(name, None, default, annotation)
    kind = body.resolved(annotation) if default is EMPTY else type(default)
    if name not in settings and inspect.isclass(kind) and (fields := _fields(kind, default)) is not None:
        parts = (replace(_slot(*field, body, settings), shared=True) for field in fields)
        methods = (Body(each, kind).words for each in vars(kind).values() if _is_their_method(each))
        read = body.words.union(*methods, getattr(kind, "_fields", ()))
        kept = (each if each.name in read else _unread(each) for each in parts)
        changed: Any = dataclasses.replace
        holder = partial(changed, default) if dataclasses.is_dataclass(default) else kind
        return replace(slot, holder=holder, parts=tuple(kept))
    found = meaning(name)
    if found != name and found != "group_size":
        plain = default is EMPTY or default is None or (found in _NUMBERS and isinstance(default, int))
        found = found if plain and name not in settings else None
    return replace(slot, input=found)


def _is_their_method(member: Any) -> bool:
    """Not one that `dataclass` wrote, which names every field."""
    return inspect.isfunction(member) and (member.__name__ == "__post_init__" or "__" not in member.__name__)


def _unread(field: Slot) -> Slot:
    """A field that the code never reads says nothing of what it computes, and needs no value."""
    return replace(field, input=None, default=None if field.default is EMPTY else field.default)


def _fields(kind: type, default: Any) -> list[tuple[str, Any, Any]] | None:
    """The name, default and annotation of each field of a dataclass, a NamedTuple or a TypedDict."""
    if is_typeddict(kind):
        return [(name, EMPTY, annotation) for name, annotation in kind.__annotations__.items()]
    if not (dataclasses.is_dataclass(kind) or (hasattr(kind, "_fields") and default is EMPTY)):
        return None
    every = inspect.signature(kind).parameters.values()
    if default is not EMPTY:
        return [(each.name, getattr(default, each.name, each.default), each.annotation) for each in every]
    return [(each.name, each.default, each.annotation) for each in every]


def _by_its_keys(slot: Slot, body: Body, settings: Collection[str]) -> Slot:
    """A parameter with no class of its own, as the dict or the object that the code takes it for."""
    keys, attributes = body.read_from(slot.name)
    as_dict = bool(keys) or not attributes - {"get", "items", "keys", "pop"}
    direct = keys if as_dict else attributes
    inputs = {name for name in (body.keys if as_dict else body.attributes) if meaning(name)}
    inputs -= set() if as_dict else set(_OF_OTHER_OBJECTS)
    is_batch = any(map(meaning, direct)) or (not direct and re.search("batch$|data|input|exp", slot.name))
    names = direct | (inputs if is_batch else set())
    if not names or not (is_batch or re.search("conf|cfg|args|opt|param|hp", slot.name)):
        return slot
    optional = body.optional - {name for name in names if meaning(name) or name in settings}
    parts = (_slot(name, EMPTY, EMPTY, body, settings) for name in sorted(names - optional))
    return replace(slot, holder=dict if as_dict else SimpleNamespace, parts=tuple(parts))


def _attributes(code: Any) -> Iterator[Slot]:
    if inspect.isroutine(code) or isinstance(code, partial):
        return
    for name, value in getattr(code, "__dict__", {}).items():
        if isinstance(value, bool | int | float | str) and not name.startswith("_") and name != "training":
            yield Slot(name, None, value, shared=True)


def _settled(binding: Binding) -> Binding:
    """With the names whose meaning depends on the others around them read in that light."""
    slots = binding.slots
    changes: dict[int, str | None] = {}

    def named(what: str) -> list[Slot]:
        return [slot for slot in slots if changes.get(id(slot), slot.input) == what]

    # Beside `new_logprobs`, or in a batch beside a parameter, plain log-probabilities are the stored ones.
    for now, before in (("logprobs", "old_logprobs"), ("values", "old_values")):
        rivals = sorted(named(now), key=lambda x: (not _CURRENT & set(x.name.split("_")), x.name != now))
        rivals.sort(key=lambda slot: slot not in binding.arguments and len(rivals) > 1)
        stored = now == "logprobs" and any(slot.is_model for slot in named("logits"))
        for slot in rivals[not stored :]:
            changes[id(slot)] = None if named(before) else before
    if len(named("old_logprobs")) == 2 and any("prox" in slot.name for slot in named("old_logprobs")):
        changes |= {id(x): "sampler_logprobs" for x in named("old_logprobs") if "prox" not in x.name}
    if named("sampler_logprobs") and not named("old_logprobs"):
        changes |= {id(x): "old_logprobs" for x in named("sampler_logprobs") if "behav" in x.name}
    if named("mask"):
        changes |= {id(slot): "token_ids" for slot in named("labels")}
    elif not named("labels"):
        changes |= {id(slot): "mask" for slot in named("attention_mask")}
    for slot in slots:
        twin = slot.input != slot.name and any(each.name == slot.input for each in slots)
        if twin and slot.default is not EMPTY:
            changes[id(slot)] = None

    def settled(slot: Slot) -> Slot:
        return replace(slot, input=changes.get(id(slot), slot.input), parts=tuple(map(settled, slot.parts)))

    return replace(
        binding, arguments=tuple(map(settled, binding.arguments)), own=tuple(map(settled, binding.own))
    )


def wrapper(binding: Binding, name: str, unknown: Collection[str], settings: Mapping[str, Any]) -> str:
    """The source of a function that calls this code, with a line to edit for each name that is not known."""
    file, _, called = name.rpartition(":")
    module = re.sub(r"\.py$", "", re.split(r"[/\\]", file)[-1])
    needed = [slot for slot in binding.slots if slot.input or slot.name in (*unknown, *settings)]
    classes = []

    def text(slot: Slot) -> str:
        if slot.holder is None:
            return slot.name if slot.is_model else slot.input or repr(settings.get(slot.name, ...))
        kind = getattr(slot.holder, "__name__", type(slot.default).__name__)
        classes.append(kind)
        return f"{kind}({', '.join(listed(slot.parts))})"

    def listed(slots: Collection[Slot]) -> list[str]:
        used = (slot for slot in slots if slot in needed or (slot.holder and slot.default is EMPTY))
        return [
            f"{slot.name}=" * (not slot.positional) + text(slot).replace("Ellipsis", "...") for slot in used
        ]

    theirs = called.partition(".")[0] if binding.method else called
    entry = f"{theirs}({', '.join(listed(binding.own))}).{binding.method}" if binding.method else called
    lines = [f"        {each}," + "  # edit" * ("..." in each) for each in listed(binding.arguments)]
    inputs = dict.fromkeys(slot.name if slot.is_model else slot.input for slot in needed if slot.input)
    imported = [
        called.partition(".")[0],
        *(each for each in classes if each not in ("dict", "SimpleNamespace")),
    ]
    head = ["from types import SimpleNamespace"] * ("SimpleNamespace" in classes)
    head += [f"from {module} import {', '.join(dict.fromkeys(imported))}"] * bool(module)
    start = [
        f"def wrapped({', '.join(inputs or ('logprobs', 'mask', 'advantages'))}):",
        f"    return {entry}(",
    ]
    return "\n".join([*head, *[""] * bool(head), *start, *lines, "    )"])
