"""From a spelling such as `grpo(eps=0, kl=k3-loss, beta=0.1)` or `file.py:function` to an estimator.

Every command comes through here, so an option means the same in all of them. In order of precedence: what
the spelling says, what the command was given, what the estimator already has, and the command's default.

The rooms above add their own spellings to `NAMED` and `FUNCTIONS` when they are imported.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias

from rl4llm.errors import UsageError, unknown
from rl4llm.estimators.advantages.function import Function
from rl4llm.estimators.aggregations import aggregation
from rl4llm.estimators.catalogue import ALIASES, CATALOGUE
from rl4llm.estimators.control import control
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.inputs import INPUTS
from rl4llm.estimators.kl import KL, kl_term
from rl4llm.estimators.ratios import ratio_rule
from rl4llm.estimators.ratios.base import NO_RATIO
from rl4llm.plumbing.spelling import call, canonical, parse_call
from rl4llm.usercode.calling import parameters_of
from rl4llm.usercode.loading import load_object, names_a_file

EstimatorLike: TypeAlias = str | Estimator | Callable[..., Any]

# Of the commands that need a KL term to rest on: `train` and `fixed-point`.
DEFAULT_KL, DEFAULT_BETA = "k1-reward", 0.5
# The options that every estimator takes, those of a composition, and those of a loss that takes advantages.
SHARED = ("aggregation", "kl", "beta", "entropy_bonus", "dynamic", "groups_per_batch", "control")
COMPOSITION, WHOLE_LOSS = (*SHARED, "ratio", "correction", "mask_truncated"), (*SHARED, "advantage")
PIECES = (*COMPOSITION, "advantage")
NO_TORCH = "torch is not installed: run `pip install torch`"


@dataclass(frozen=True)
class Recipe:
    """An estimator before it is given its options.

    Attributes:
        make: builds it from its own options.
        own_options: the names of those. One that is also a piece's name is meant for it.
        pieces: which of PIECES it takes.
        spelled: the options in its spelling.
        open_ended: it may have further options, which only `make` can check.
    """

    name: str
    make: Callable[[dict[str, Any]], Estimator]
    own_options: frozenset[str] = frozenset()
    pieces: tuple[str, ...] = COMPOSITION
    spelled: Mapping[str, Any] = field(default_factory=dict)
    open_ended: bool = False

    @property
    def options(self) -> set[str]:
        return {*self.own_options, *self.pieces}

    def with_options(self, options: Mapping[str, Any]) -> "Recipe":
        """With these added to the spelling's options. A `label` becomes the name."""
        spelled, name = {**options, **self.spelled}, self.name
        if "label" in spelled and "label" not in self.own_options:
            name = str(spelled.pop("label"))
        return replace(self, name=name, spelled=spelled)

    def build(
        self, settings: Mapping[str, Any], pieces: Mapping[str, Any], with_kl: bool = False
    ) -> Estimator:
        """Settings and pieces that it does not take are meant for others, and left out.

        `with_kl` gives it the default KL term, unless it has one or is a whole loss.
        """
        chosen = {key: value for key, value in settings.items() if self.takes(key)} | dict(self.spelled)
        for option in chosen:
            if option in PIECES and option not in self.options:
                raise no_effect(option, [self.name])
            if not self.takes(option):
                raise unknown(f"option of {self.name},", option, [*sorted(self.options), "label"])
        own = {key: value for key, value in chosen.items() if key in self.own_options or key not in PIECES}
        pieces = {key: value for key, value in pieces.items() if key in self.pieces}
        pieces |= {key: value for key, value in chosen.items() if key not in own}
        built = self.make(own)
        built = built if built.name == self.name else replace(built, name=self.name)
        return _with_pieces(built, pieces, with_kl) if pieces or with_kl else built

    def takes(self, option: str) -> bool:
        return option in self.options or (self.open_ended and option not in PIECES)


# Each gives the recipe for a name and the whole spelling, or None if the name is not one of its own.
NAMED: list[Callable[[str, str], Recipe | None]] = []
# The same for a function, its name and its settings. One that none claims is a NumPy advantage.
FUNCTIONS: list[Callable[[Any, str, Mapping[str, Any]], Recipe | None]] = []


def estimator(spec: EstimatorLike, /, **options: Any) -> Estimator:
    """Build an estimator.

    Args:
        spec: a spelling such as `"grpo(eps=0)"`, `"file.py:function"` or `"trl(loss_type=dapo)"`; a NumPy
            advantage or a torch loss; or another estimator. Names ignore case, and `_` stands for `-`.
        **options: the entry's or the function's own, or any of these. Those in the spelling win.

            - `label`: a name to show in tables and figures.
            - `aggregation`: how a response's token terms become its loss, such as `"batch-mean"`.
            - `ratio`: the rule on π/π_old, such as `"clip(high=0.28)"`, or a NumPy function.
            - `correction`: an importance weight on π_old/sampler.
            - `kl`, `beta`: a KL term such as `"k3-loss"`, and its weight.
            - `entropy_bonus`: the weight on each visited position's entropy over the vocabulary.
            - `dynamic`: draw a group again while its rewards are all equal.
            - `groups_per_batch`: how many groups share the batch's normalisers; by default `"inf"`, the
              limit of a large batch.
            - `control`: `"best"`, `"learned"` or a table of G numbers, to subtract a baseline that is read
              from the group's other responses.
            - `mask_truncated`: give no weight to a response that is cut at the length limit.
            - `advantage`: for a torch loss that takes advantages, a name or a NumPy function.

    Returns:
        The estimator, which every function that takes a spelling also takes.
    """
    return resolve(spec, options).with_options(options).build({}, {})


def estimators(
    specs: Iterable[EstimatorLike],
    settings: Mapping[str, Any] | None = None,
    pieces: Mapping[str, Any] | None = None,
    with_kl: bool = False,
) -> list[Estimator]:
    """Several estimators. Each of `settings` and `pieces` goes to those that have such an option."""
    recipes = distinctly_named([resolve(spec, settings) for spec in specs])
    pieces = {key: value for key, value in (pieces or {}).items() if value is not None}
    return [
        each.build(own, pieces, with_kl)
        for each, own in zip(recipes, shared_out(recipes, settings or {}, pieces), strict=True)
    ]


def shared_out(
    recipes: Sequence[Any], settings: Mapping[str, Any], pieces: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The settings for each recipe, once every option is known to be of use to some recipe."""
    known = {option for each in recipes for option in each.options}
    for option in (*settings, *pieces):
        if any(each.takes(option) for each in recipes):
            continue
        if option in PIECES:
            raise no_effect(option, [each.name for each in recipes])
        raise unknown("option for --set,", option, sorted(known))
    # A setting that some recipe names is meant for it, even if it is also the name of a piece.
    named = {option for each in recipes for option in each.own_options}
    return [
        {key: value for key, value in settings.items() if key in each.own_options or key not in named}
        for each in recipes
    ]


def no_effect(option: str, names: Sequence[str]) -> UsageError:
    why = ", as it is for a torch loss that takes advantages" if option == "advantage" else ""
    return UsageError(
        f"--{option.replace('_', '-')} has no effect on {' or '.join(names)}{why}: leave it out"
    )


def resolve(
    spec: EstimatorLike, settings: Mapping[str, Any] | None = None, others: Iterable[str] = ()
) -> Recipe:
    """The recipe for a spelling, a function or an estimator.

    Args:
        settings: those that it may be given, since a function is tried out with them.
        others: further names that the caller knows, for the message if there is no such estimator.
    """
    settings = dict(settings or {})
    if not isinstance(spec, str):
        return _of_object(
            spec, getattr(spec, "name" if isinstance(spec, Estimator) else "__name__", repr(spec)), settings
        )
    name, spelled = parse_call(spec)
    if (meant := ALIASES.get(canonical(name))) is not None:
        name, implied = parse_call(meant)
    else:
        implied = {}
    key, found = canonical(name), None
    if names_a_file(name):
        found = _of_object(_loaded(name), spec, settings | spelled)
    elif key in CATALOGUE:
        found = _of_entry(key, spec, implied)
    else:
        found = next(filter(None, (spelling(key, spec) for spelling in NAMED)), None)
    if found is None:
        hint = "`rl4llm list` shows all; your own is given as file.py:function."
        known = [*others, *CATALOGUE]
        raise unknown("estimator" if len(known) == len(CATALOGUE) else "method", name, known, hint)
    return found.with_options(spelled)


def _of_entry(key: str, name: str, implied: Mapping[str, Any]) -> Recipe:
    """`implied` are the pieces in which a trainer's name differs from the entry."""
    entry = CATALOGUE[key]

    def make(own: dict[str, Any]) -> Estimator:
        built = call(key, entry.build, own) if own else _plain(key)
        return _with_pieces(built, dict(implied), False) if implied else built

    return Recipe(name, make, frozenset(entry.options))


@cache
def _plain(key: str) -> Estimator:
    return replace(CATALOGUE[key].build(), name=key)


def _loaded(spec: str) -> Any:
    try:
        return load_object(spec)
    except UsageError as error:
        if isinstance(cause := error.__cause__, ImportError) and (cause.name or "").split(".")[0] == "torch":
            raise UsageError(f"{spec} imports torch, and {NO_TORCH}") from error
        raise


def _of_object(found: Any, name: str, settings: Mapping[str, Any]) -> Recipe:
    if isinstance(found, Estimator):
        return Recipe(name, lambda own: found, pieces=WHOLE_LOSS if found.whole_loss else COMPOSITION)
    if not callable(found):
        raise UsageError(f"{name} is a {type(found).__name__}: name a function that takes `rewards`")
    if claimed := next(filter(None, (spelling(found, name, settings) for spelling in FUNCTIONS)), None):
        return claimed
    options = frozenset(parameters_of(found).keys() - set(INPUTS))
    return Recipe(name, lambda own: Estimator(Function.of(found, name, own)), options)


def _with_pieces(built: Estimator, pieces: dict[str, Any], with_kl: bool) -> Estimator:
    if "aggregation" in pieces:
        pieces["aggregation"] = aggregation(pieces["aggregation"])
    if "advantage" in pieces:
        source = estimator(pieces["advantage"])
        if source.whole_loss:
            raise UsageError(
                f"--advantage takes a name or a NumPy function, and {source.name} is a whole loss"
            )
        pieces |= {"advantage": source.advantage, "whiten": source.whiten}
    if "control" in pieces:
        pieces["control"] = control(pieces["control"])
    if "ratio" in pieces:
        pieces["ratio"] = ratio_rule(pieces["ratio"])
    if "correction" in pieces:
        rule = ratio_rule(pieces["correction"])
        pieces["correction"] = None if rule == NO_RATIO else rule
    beta, asked = pieces.pop("beta", None), "kl" in pieces
    usual = DEFAULT_KL if with_kl and not built.whole_loss else None
    pieces["kl"] = _kl(pieces["kl"] if asked else built.kl or usual, beta)
    built = replace(built, **pieces)
    if built.whole_loss:
        return built.measured_against(DEFAULT_BETA if beta is None and with_kl else beta)
    if not (built.kl or asked) and beta is not None and kl_term(DEFAULT_KL, beta).beta:
        raise UsageError(
            f"beta weighs a KL term, and {built.name} has none: choose one, for example --kl k1-reward"
        )
    return built


def _kl(kind: Any, beta: float | None) -> KL | None:
    if isinstance(kind, KL):
        return kind if beta is None else replace(kind, beta=beta)
    if kind in (None, "none"):
        return None
    return kl_term(canonical(str(kind)), DEFAULT_BETA if beta is None else beta)


def distinctly_named(recipes: list[Any]) -> list[Any]:
    """The recipes, with a number after any name that is already taken, as by two lambdas."""
    names = [each.name for each in recipes]
    counts = [names[:index].count(name) for index, name in enumerate(names)]
    return [
        replace(each, name=f"{each.name} #{n + 1}") if n else each
        for each, n in zip(recipes, counts, strict=True)
    ]


def as_list(specs: EstimatorLike | Iterable[EstimatorLike]) -> list[EstimatorLike]:
    """One estimator or several as a list, in which a name given twice counts once."""
    several = list(specs) if isinstance(specs, Iterable) and not isinstance(specs, str) else [specs]
    return [each for i, each in enumerate(several) if not (isinstance(each, str) and each in several[:i])]
