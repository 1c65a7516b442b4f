"""What the user says about their training, so that the audit need not guess or assume."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rl4llm.errors import UsageError, flag, unknown, whole
from rl4llm.losses.target import INPUTS, Feature, Traits
from rl4llm.plumbing.spelling import canonical

SINGLE_TURN = "--single-turn"
_OWN_FLAGS = {"multi-turn": SINGLE_TURN, "aligned-logits": "--logits next"}
_FEATURES = {
    "masked-rows": Feature.MASKED_ROWS,
    "multi-turn": Feature.HOLES,
    "missing-rewards": Feature.MISSING_REWARDS,
    "uneven-groups": Feature.UNEVEN_GROUPS,
    "pad-is-eos": Feature.PAD_IS_EOS,
}
"""What batches go without, once an input is ruled out."""
_CHOICES = {
    "accumulate": ("sum", "mean"),
    "reduce": ("sum", "mean"),
    "logits": ("same", "next"),
    "padding": ("left", "right"),
    "precision": ("float64", "float32", "bfloat16", "float16"),
}
_OF_A_FUNCTION = (*_CHOICES, "pad_id", "eos_id")
_MOST_RANKS = 8


def never(word: str) -> str:
    """The flag that rules out one of `INPUTS`."""
    return _OWN_FLAGS.get(word, f"--never {word}")


def word_of(declaration: str) -> str:
    """The input that a flag rules out."""
    return next(word for word in INPUTS if never(word) == declaration)


def _words(given: Any) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else given or ()
    return tuple(dict.fromkeys(canonical(x) for text in texts for x in str(text).replace(",", " ").split()))


@dataclass(frozen=True)
class Declared:
    """The options of `audit` that describe the loop around the code. None is "not said"."""

    accumulate: Any = None
    reduce: Any = None
    logits: Any = None
    padding: Any = None
    precision: str | None = None
    pad_id: int | None = None
    eos_id: int | None = None
    ranks: int | None = None
    single_turn: bool = False
    never: tuple[str, ...] = ()
    has: tuple[str, ...] = ()
    strict: bool = False
    expect: Any = None
    accept: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, never: Any = (), has: Any = (), accept: Any = None, **given: Any) -> Declared:
        """Checked. `never` and `has` are words, or one text of them with commas between."""
        if not isinstance(accept or {}, Mapping):
            raise UsageError('accept maps a check to its reason, as in {"wrong-tokens": "EOS is left out"}')
        reasons = {canonical(str(name).strip()): reason for name, reason in (accept or {}).items()}
        declared = cls(never=_words(never), has=_words(has), accept=reasons, **given)
        declared._check()
        return declared

    def _check(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise unknown(f"--{name}", str(getattr(self, name)), choices)
        for name in ("never", "has"):
            for word in getattr(self, name):
                if word not in INPUTS:
                    raise unknown(f"input for --{name},", word, INPUTS)
        flag(SINGLE_TURN, self.single_turn)
        flag("--strict", self.strict)
        for word in self.has:
            if never(word) in self.flags:
                raise UsageError(f"--has {word} contradicts {never(word)}: leave out one of them")
        for name, reason in self.accept.items():
            if not isinstance(reason, str) or not reason.strip():
                raise UsageError(f'accepting {name} needs a reason: write --accept "{name}=why it is meant"')
        if self.ranks is not None:
            whole("--ranks", self.ranks, 1, _MOST_RANKS)
        if (self.pad_id is None) != (self.eos_id is None):
            raise UsageError("--pad-id and --eos-id go together: give both, even if they are equal")
        if self.pad_id is not None:
            whole("--pad-id", self.pad_id, -(2**31), 2**31)
            whole("--eos-id", self.eos_id, 0, 2**31)
        if self.reduce is not None and self.ranks is None:
            raise UsageError("--reduce says how ranks are combined: add --ranks 2")
        spelled = isinstance(self.expect, str) and self.expect.strip()
        if not (self.expect is None or spelled or callable(self.expect)):
            raise UsageError('--expect takes file.py:loss or an estimator, as "grpo(kl=k3-loss, beta=0.04)"')

    @property
    def flags(self) -> frozenset[str]:
        """What is ruled out, as findings spell it in `unless`."""
        words = [
            *self.never,
            *["pad-is-eos"] * (self.pad_id != self.eos_id),
            *["multi-turn"] * self.single_turn,
        ]
        return frozenset(map(never, words))

    def evidence(self, word: str) -> str | None:
        """The declaration by which this input occurs."""
        if word in self.has:
            return f"you passed --has {word}"
        if word == "micro-batches" and self.accumulate is not None:
            return f"you passed --accumulate {self.accumulate}"
        return "you passed --strict" if self.strict else None

    def reason_for(self, check: str) -> str | None:
        """Why the user accepts what this check finds, if they do."""
        return self.accept.get(check, self.accept.get(check.partition(".")[0]))

    @property
    def of_a_function(self) -> list[str]:
        """The flags given that mean nothing for a trainer, which says these things itself."""
        return [f"--{canonical(name)}" for name in _OF_A_FUNCTION if getattr(self, name) is not None]

    @property
    def settings(self) -> dict[str, str]:
        """For the report, so that a clean verdict shows what it rests on."""
        given = {name: x for name, x in vars(self).items() if x is not None and x is not False}
        shown = {
            name: ",".join(x) if isinstance(x, tuple | Mapping) else getattr(x, "__name__", str(x))
            for name, x in given.items()
        }
        return {name: text for name, text in shown.items() if text}

    def narrowed(self, traits: Traits) -> Traits:
        """The traits without the features that the user never has."""
        gone = {feature: never(word) for word, feature in _FEATURES.items() if never(word) in self.flags}
        if Feature.HOLES in gone and Feature.PACKED in traits.features:
            gone[Feature.JUNK] = SINGLE_TURN
        reasons = {feature: f"{declaration} rules this out" for feature, declaration in gone.items()}
        if self.pad_id != self.eos_id:
            reasons[Feature.PAD_IS_EOS] = "your pad and EOS ids differ"
        return replace(traits, features=traits.features - gone.keys(), why_not={**traits.why_not, **reasons})
