"""From a spelling such as `grpo(eps=0, kl=k3-loss, beta=0.1)` or `file.py:function` to an estimator."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from rl4llm.core.spelling import call, canonical, parse_call
from rl4llm.core.usercode import load_object, names_a_file
from rl4llm.errors import UsageError, unknown
from rl4llm.estimators.catalogue import ALIASES, CATALOGUE
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.functions import INPUTS, Function, parameters_of
from rl4llm.estimators.kl import KL
from rl4llm.estimators.ratios import Ratio, ratio_rule

EstimatorLike: TypeAlias = str | Estimator | Callable[..., Any]

DEFAULT_BETA = 0.5
# The options that every estimator takes.
PIECES = ("aggregation", "ratio", "correction", "kl", "beta", "entropy_bonus", "dynamic", "groups_per_batch")


def estimator(spec: EstimatorLike, /, **options: Any) -> Estimator:
    """An estimator from a catalogue name, `file.py:function`, a function, or another estimator.

    Options are the entry's or function's own, or any of: aggregation, ratio, correction, kl, beta,
    entropy_bonus, dynamic, groups_per_batch. Options written in the spelling win over those passed here.
    """
    name, source, spelled = _resolve(spec)
    own, pieces = _split(source, options)
    return _assemble(name, source, spelled, own, pieces)


def estimators(
    specs: Iterable[EstimatorLike], settings: Mapping[str, Any] | None = None, **pieces: Any
) -> list[Estimator]:
    """Several estimators with the same `pieces`. Each of `settings` goes to those with such an option."""
    settings, resolved = settings or {}, [_resolve(spec) for spec in specs]
    known = {option for _, source, _ in resolved for option in _own_options(source)}
    for option in settings:
        if option not in known and option not in PIECES:
            raise unknown("option for --set,", option, [*sorted(known), *PIECES])
    common = {key: value for key, value in pieces.items() if value is not None}
    # A setting that some function names is meant for it, even if it is also the name of a piece.
    common |= {key: value for key, value in settings.items() if key not in known}
    chosen = [
        _assemble(
            name, source, spelled, {k: v for k, v in settings.items() if k in _own_options(source)}, common
        )
        for name, source, spelled in resolved
    ]
    return _distinctly_named(chosen)


def _resolve(spec: EstimatorLike) -> tuple[str, Any, dict[str, Any]]:
    """The name to show; an Estimator, a catalogue key or a function; and the options in the spelling."""
    if isinstance(spec, Estimator):
        return spec.name, spec, {}
    if not isinstance(spec, str):
        return getattr(spec, "__name__", repr(spec)), spec, {}
    name, spelled = parse_call(spec)
    if names_a_file(name):
        found = load_object(name)
        if not callable(found) and not isinstance(found, Estimator):
            raise UsageError(f"{name} is a {type(found).__name__}: name a function that takes `rewards`")
        return spec, found, spelled
    key = ALIASES.get(canonical(name), canonical(name))
    if key not in CATALOGUE:
        raise unknown(
            "estimator", name, CATALOGUE, "`rl4llm list` shows all; your own is given as file.py:function."
        )
    return spec, key, spelled


def _own_options(source: Any) -> set[str]:
    if isinstance(source, Estimator):
        return set()
    if isinstance(source, str):
        return set(CATALOGUE[source].options)
    return parameters_of(source).keys() - set(INPUTS)


def _split(source: Any, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    own = _own_options(source)
    pieces = {key: value for key, value in options.items() if key in PIECES and key not in own}
    return {key: value for key, value in options.items() if key not in pieces}, pieces


def _assemble(
    name: str, source: Any, spelled: dict[str, Any], own: dict[str, Any], pieces: dict[str, Any]
) -> Estimator:
    spelled_own, spelled_pieces = _split(source, spelled)
    own, pieces = own | spelled_own, pieces | spelled_pieces
    if isinstance(source, Estimator):
        built = call(name, lambda: source, own, PIECES)
    elif isinstance(source, str):
        built = call(source, CATALOGUE[source].build, own, PIECES)
    else:
        built = Estimator(Function(source, name, own))
    if "ratio" in pieces:
        pieces["ratio"] = ratio_rule(pieces["ratio"])
    if "correction" in pieces:
        rule = ratio_rule(pieces["correction"])
        pieces["correction"] = None if type(rule) is Ratio else rule
    if "kl" in pieces or "beta" in pieces:
        pieces["kl"] = _kl(name, built.kl, pieces)
    return replace(built, name=name, **pieces)


def _kl(name: str, existing: KL | None, pieces: dict[str, Any]) -> KL | None:
    kind, beta = pieces.get("kl", existing), pieces.pop("beta", None)
    if isinstance(kind, KL):
        return kind if beta is None else replace(kind, beta=beta)
    if kind not in (None, "none"):
        return KL(canonical(str(kind)), DEFAULT_BETA if beta is None else beta)
    if "kl" not in pieces and beta is not None and KL("k1-reward", beta).beta:
        raise UsageError(
            f"beta weighs a KL term, and {name} has none: choose one, for example --kl k1-reward"
        )
    return None


def _distinctly_named(chosen: list[Estimator]) -> list[Estimator]:
    """The estimators, with a number after any name that is already taken, as by two lambdas."""
    names = [each.name for each in chosen]
    counts = [names[:index].count(name) for index, name in enumerate(names)]
    return [
        replace(each, name=f"{each.name} #{n + 1}") if n else each
        for each, n in zip(chosen, counts, strict=True)
    ]


def as_list(specs: EstimatorLike | Iterable[EstimatorLike]) -> list[EstimatorLike]:
    """One estimator or several as a list, in which a name given twice counts once."""
    several = list(specs) if isinstance(specs, Iterable) and not isinstance(specs, str) else [specs]
    return [each for i, each in enumerate(several) if not (isinstance(each, str) and each in several[:i])]
