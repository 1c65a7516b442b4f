"""What the user says about their training, so that the audit need not guess or warn."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from rl4llm.errors import UsageError, flag, unknown, whole
from rl4llm.losses.target import Feature, Traits
from rl4llm.plumbing.spelling import canonical

SINGLE_TURN = "--single-turn"
NEVER = {
    "masked-rows": Feature.MASKED_ROWS,
    "non-finite": None,
    "missing-rewards": Feature.MISSING_REWARDS,
    "near-ties": None,
    "lone-responses": None,
    "uneven-groups": Feature.UNEVEN_GROUPS,
    "split-groups": None,
    "micro-batches": None,
    "stale-samples": None,
    "sampler-mismatch": None,
    "other-temperatures": None,
    "pad-is-eos": Feature.PAD_IS_EOS,
    "kl-term": None,
}
"""The inputs that can be ruled out, each with the feature that batches then go without."""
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
    return f"--never {word}"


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
    expect: str | None = None

    @classmethod
    def of(cls, never: Any = (), **given: Any) -> Declared:
        """Checked. `never` is words, or one text of them with commas between."""
        texts = [never] if isinstance(never, str) else never or ()
        words = (canonical(word) for text in texts for word in str(text).replace(",", " ").split())
        declared = cls(never=tuple(dict.fromkeys(words)), **given)
        declared._check()
        return declared

    def _check(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise unknown(f"--{name}", str(getattr(self, name)), choices)
        for word in self.never:
            if word not in NEVER:
                raise unknown("input for --never,", word, NEVER)
        flag(SINGLE_TURN, self.single_turn)
        if self.ranks is not None:
            whole("--ranks", self.ranks, 1, _MOST_RANKS)
        if (self.pad_id is None) != (self.eos_id is None):
            raise UsageError("--pad-id and --eos-id go together: give both, even if they are equal")
        if self.pad_id is not None:
            whole("--pad-id", self.pad_id, -(2**31), 2**31)
            whole("--eos-id", self.eos_id, 0, 2**31)
        if self.reduce is not None and self.ranks is None:
            raise UsageError("--reduce says how ranks are combined: add --ranks 2")
        if self.expect is not None and not (isinstance(self.expect, str) and self.expect.strip()):
            raise UsageError('--expect takes an estimator as text, such as "grpo(kl=k3-loss, beta=0.04)"')

    @property
    def flags(self) -> frozenset[str]:
        """What is ruled out, as findings spell it in `unless`."""
        found = {never(word) for word in self.never}
        if self.pad_id != self.eos_id:
            found.add(never("pad-is-eos"))
        return frozenset({*found, SINGLE_TURN} if self.single_turn else found)

    @property
    def of_a_function(self) -> list[str]:
        """The flags given that mean nothing for a trainer, which says these things itself."""
        return [f"--{canonical(name)}" for name in _OF_A_FUNCTION if getattr(self, name) is not None]

    @property
    def settings(self) -> dict[str, str]:
        """For the report, so that a clean verdict shows what it rests on."""
        given = {
            name: value for name, value in vars(self).items() if value is not None and value is not False
        }
        shown = {name: ",".join(x) if name == "never" else str(x) for name, x in given.items()}
        return {name: text for name, text in shown.items() if text}

    def narrowed(self, traits: Traits) -> Traits:
        """The traits without the features that the user never has."""
        gone = {
            feature: never(word) for word, feature in NEVER.items() if feature and never(word) in self.flags
        }
        if self.single_turn:
            gone[Feature.HOLES] = SINGLE_TURN
            if Feature.PACKED in traits.features:
                gone[Feature.JUNK] = SINGLE_TURN
        reasons = {feature: f"{declaration} rules this out" for feature, declaration in gone.items()}
        if self.pad_id != self.eos_id:
            reasons[Feature.PAD_IS_EOS] = "your pad and EOS ids differ"
        return replace(traits, features=traits.features - gone.keys(), why_not={**traits.why_not, **reasons})
