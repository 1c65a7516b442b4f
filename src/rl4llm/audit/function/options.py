"""A function's own parameters as options to toggle."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CodeType
from typing import Any

from rl4llm.losses.call import Call
from rl4llm.losses.target import Option, Target

_BOOKKEEPING = re.compile(
    r"^_|^(return|log|print|compute|with|collect|track|report)_(?!ratio)|^(log|name|seed|tag|prefix)$"
    r"|verbose|debug|metric|stats|logg|device|dtype|chunk|validat|check|inplace|compile|precision|fp\d|float\d"
    r"|grad_norm|grad_clip|clip_grad|max_norm|^lr$|learning_rate|epoch|shuffle"
)
_CUTS = re.compile(r"micro|accum|mini_?batch|chunk|batch_size|pieces|^mbs?(_|$)")
_LOSS_TERM = re.compile(
    r"beta|kl|clip|eps|coef|entropy|temp|gamma|lam|tau|alpha|cap|weight|norm|scale|std|ratio|delta"
    r"|penalty|bonus|baseline|level|agg|reduction|whiten|cent|loss_type|low|high|threshold|ddof|unbiased"
)
_MANNER = re.compile(
    r"detach|grad|fus|liger|kernel|cache|stab|safe|fast|vector|loop|sync|distrib|parallel|train|eval|cast"
    r"|pack|strict|memory|efficient|expm1|log_space|target_kl|warn|keepdim|^temperature$"
)
"""Options on how the same gradient is computed, or on when to stop."""
_NONSENSE = "no such value"
_MOST_WORDS = 24


def own_parameters(call: Call) -> dict[str, Any]:
    """The plain values, set or default, of the parameters that scripts do not fill in."""
    names = [name for name in (*call.parameters, *call.settings) if name not in call.supplied]
    values = {name: call.given(name) for name in names}
    return {k: v for k, v in values.items() if v is None or isinstance(v, bool | int | float | str)}


def may_cut(call: Call) -> list[str]:
    """The options whose names say that they are about micro-batches."""
    return [name for name, x in own_parameters(call).items() if _CUTS.search(name) and type(x) is int]


def is_a_size(name: str) -> bool:
    """Whether such an option gives a micro-batch's rows, rather than the number of them."""
    return not re.search(r"accum|^(n|num)_|_(count|steps)$|(batches|chunks|pieces)$", name)


def _is_its_own(call: Call, name: str) -> bool:
    """A field that the code never reads is another's, unless it is an upper bound whose lower it reads."""
    if name not in call.parameters or not call.parameters[name].shared or is_read(call, name):
        return True
    twin = re.sub("high(er)?|upper|max", "low", name)
    return name in call.settings or (twin != name and is_read(call, twin))


def options_of(call: Call, target: Callable[[Call], Target]) -> list[Option]:
    left_out = {*may_cut(call), *(name for name in call.parameters if not _is_its_own(call, name))}
    plain = {name: x for name, x in own_parameters(call).items() if name not in left_out}
    values = {name: x for name, x in plain.items() if not _is_bookkeeping(name, x, call)}
    others = {name: _other_values(name, value, call) for name, value in values.items()}

    def with_values(**changes: Any) -> Target:
        return target(call.with_settings(**changes))

    options = []
    for name, value in values.items():
        pairs: list[tuple[dict[str, Any], Any]] = [({}, x) for x in others[name]]
        # One option may wake another, as `beta` does `kl_type`, so each is also tried under the others.
        for key in values if name in call.settings or is_read(call, name) else ():
            gates = others[key][: None if isinstance(values[key], str) else 4] if key != name else []
            pairs += [({key: gate}, x) for gate in gates for x in others[name][:2]]
        variants = [partial(with_values, **gate, **{name: x}) for gate, x in pairs]
        baselines = [partial(with_values, **gate) for gate, _ in pairs]
        options.append(Option(name, variants, baselines, _is_certain(name, value, call), value is None))
    return options


def _is_bookkeeping(name: str, value: Any, call: Call) -> bool:
    return name not in call.settings and bool(_BOOKKEEPING.search(name) or value in ("train", "eval"))


def _is_certain(name: str, value: Any, call: Call) -> bool:
    """Whether an option that moves nothing can only be a fault."""
    if call.names("values") and re.search(r"^(vf|v|value|critic)_|_(vf|value)", name):
        return False  # it may weigh the critic's loss, whose gradient is not the policy's
    if name in call.parameters and call.parameters[name].shared and name not in call.settings:
        return False  # the object may hold it for other code, or for a mode that is off
    if _MANNER.search(name) or _BOOKKEEPING.search(name):
        return False
    # An option that is read may matter only beside an object that the audit cannot vary.
    objects = call.parameters.keys() - {*call.supplied, *own_parameters(call)}
    if is_read(call, name) and any(not _BOOKKEEPING.search(key) for key in objects):
        return False
    if not is_read(call, name) and (isinstance(value, float) or re.search("len|mode", name)):
        return True
    return bool(_LOSS_TERM.search(name)) or isinstance(value, bool) or name in call.settings


def _other_values(name: str, value: Any, call: Call) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, str):
        return [*_choices(name, value, call)[:_MOST_WORDS], _NONSENSE]
    if value is None:
        return [0.3, 2, 1.05]
    if isinstance(value, int):
        return [x for x in dict.fromkeys((2 * value, 1, 0, 2, 3, 1000)) if x != value]
    values = [value / 2, 0.3, 0.0, 1.05, 1e-3, 1e3]
    # With no old policy every ratio is 1, and only a range that leaves out 1 shows that a clip is wired in.
    if not (re.search("clip|eps", name) and call.names("old_logprobs", "sampler_logprobs")):
        values.append(-1.0)
    return [x for x in dict.fromkeys(values) if x != value]


def _choices(name: str, value: str, call: Call) -> list[str]:
    """Other words that the option may take: first from wherever its present value is written."""
    annotation = call.parameters[name].annotation if name in call.parameters else ""
    declared = re.findall(r"['\"](\S+?)['\"]", str(annotation)) if "Literal" in str(annotation) else []
    own, *helpers = list(_word_lists(call.binding.body.function, depth=3)) or [list[str]()]
    lists = [declared, *(words for words in helpers if value in words), own]
    return [word for word in dict.fromkeys(word for words in lists for word in words) if word != value]


def _word_lists(thing: Any, depth: int) -> Iterator[list[str]]:
    """The words written in a function, then in each function or table that it names."""
    if isinstance(thing, Mapping | tuple | list | set | frozenset):
        yield sorted(word for word in thing if isinstance(word, str))
    elif inspect.isfunction(thing):
        yield list(_words(thing.__code__))
        for name in thing.__code__.co_names if depth else ():
            yield from _word_lists(thing.__globals__.get(name), depth - 1)


def _words(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        items = sorted(constant, key=str) if isinstance(constant, tuple | frozenset) else (constant,)
        yield from (item for item in items if isinstance(item, str) and item and " " not in item)


def is_read(call: Call, name: str) -> bool:
    """False only if the function's own code never looks at this parameter."""
    slot, body = call.parameters.get(name), call.binding.body
    if slot is not None and slot.shared:
        return slot.name in body.words
    code, name = getattr(body.function, "__code__", None), slot.name if slot else name
    if code is None or name not in code.co_varnames or name in code.co_cellvars or "locals" in code.co_names:
        return True
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    return any(name in (loaded if isinstance(loaded, tuple) else (loaded,)) for loaded in loads)
