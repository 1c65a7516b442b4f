"""The protocol between what is audited and the checks.

A target runs scripted batches and declares which of their features reach its code. Checks know
nothing else about it: not its name, its version or its configuration.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from rl4llm.losses.script import Layout, Outcome, Script


class Feature(Enum):
    """A part of a script that a target can be shown. The value reads as "it is not given ..."."""

    REWARDS = "rewards"
    ADVANTAGES = "ready-made advantages"
    GROUPS = "its groups"
    TOKEN_IDS = "token ids"
    OLD = "an old policy"
    REF = "a reference policy"
    SAMPLER = "the sampler's log-probabilities"
    LOGITS = "logits"
    VALUES = "a critic's values"
    PADDING = "extra padding columns"
    JUNK = "arbitrary values in masked slots"
    MASKED_ROWS = "wholly masked rows"
    HOLES = "masked tokens inside a response"
    PAD_IS_EOS = "a pad id equal to the EOS id"
    UNEVEN_GROUPS = "groups of different sizes"
    MISSING_REWARDS = "missing rewards"
    SHORT_GROUP = "a last group that is short of the group size"
    TRAJECTORIES = "trajectories split into rows"
    PACKED = "packed rows"
    ENTROPIES = "entropies"
    TEACHER = "a teacher"
    RETURNS = "a critic's returns"
    OLD_VALUES = "a critic's old values"


INPUTS = {
    "micro-batches": "a batch is never split into micro-batches",
    "uneven-micro-batches": "every micro-batch has as many responses as the others",
    "several-steps": "one round of sampling feeds exactly one optimiser step",
    "packed-rows": "responses are padded, not packed, and micro-batches are not filled by tokens",
    "masked-rows": "no response is wholly masked, as mask_truncated_completions or a filter would do",
    "multi-turn": "no token inside a response is masked, as a tool's output would be",
    "non-finite": "masked slots hold ordinary numbers: no NaN, and no log-ratio that overflows",
    "missing-rewards": "every response has a reward: none is NaN or None",
    "near-ties": "rewards in a group are equal or at least 0.0001 apart",
    "lone-responses": "every prompt has at least two responses",
    "uneven-groups": "all groups have the same size",
    "split-groups": "each group stays on one rank",
    "stale-samples": "each batch is used for one step, by the weights that sampled it",
    "sampler-mismatch": "the sampler's probabilities are the trainer's",
    "truncated-sampling": "sampling uses no top-k, top-p or min-p",
    "other-temperatures": "you sample at the temperature that the code scores at",
    "pad-is-eos": "your pad and EOS ids differ",
    "aligned-logits": "its logits are a model's raw output, in which position t scores token t + 1",
    "kl-term": "the KL term stays switched off",
}
"""The inputs that only some training has, each with what a verdict assumes if it is not known to occur.

These are the words of `--has`, `--never` and `Traits.occurs`.
"""


@dataclass(frozen=True)
class Loop:
    """What code that calls `backward` itself does with one batch."""

    splits: bool
    """It cuts the batch into micro-batches."""
    partial_steps: bool
    """It takes several optimiser steps, each on a part of the batch."""
    keeps_gradient: bool
    """It steps the optimiser and never clears the gradient."""


@dataclass(frozen=True)
class Traits:
    """What a target can be shown, and what it claims about itself."""

    features: frozenset[Feature]
    kind: Literal["loss", "advantage", "pairs", "critic", "distillation"] = "loss"
    """A "pairs" target gets groups of two, the preferred response first."""
    trainer: bool = False
    """General-purpose code, where handling an odd input is no sign that the user will meet it."""
    float32: bool = False
    half: bool = False
    """It trains in half precision, but rounds to that only for a script that asks for `half`."""
    seconds_per_call: float = 0.001
    """Including any set-up for a new batch shape. Above 0.02 the audit uses fewer batches."""
    group_size: int | None = None
    """The only group size that it accepts, if there is just one."""
    trained_group_size: int | None = None
    """The group size that the user trains with, at which consequences are worked out."""
    max_length: int | None = None
    """The longest response that it accepts. Checks need 12."""
    temperature: float | None = 1.0
    """At which it samples. None if it follows `Script.temperature`."""
    trained_temperature: float | None = None
    """The user's own, for a target that follows the script. A fault at any other only warns."""
    top_k: int | None = None
    """Set if its sampler drops unlikely tokens in any way. Scripts then come with `top_k`."""
    layouts: tuple[Layout, ...] = ()
    """The ways, besides one piece, in which it can cut up a batch."""
    expects_kl: bool = False
    """It was asked for a KL term, so ignoring the reference is a fault."""
    expects_clip: bool = False
    """It has a clip range, so a ratio that is never clipped is a fault."""
    ignores_rewards: bool = False
    """It takes rewards, yet what it learns from is the policy itself."""
    over_packs: Literal["", "mean of rows", "unread"] = ""
    """What suggests that it takes a pack for one response: its code averages over rows, of which a pack is
    one, or never reads the boundaries."""
    loop: Loop | None = None
    no_estimator: str | None = None
    """Why it is no estimator of the catalogue, whatever single batches show."""
    has_model: bool = False
    """It runs a causal model itself, and the user did not say which token its logits score."""
    ids_differ: bool = False
    """Its code names a pad id and an EOS id, and they differ."""
    temperature_guessed: bool = False
    """Its `temperature` is a constant found in its code, which the user did not declare."""
    logits_guessed: bool = False
    """It takes a model's unshifted output, which the user did not declare."""
    vocab: int = 12
    eos_id: int = 11
    pad_id: int = 10
    why_not: Mapping[Feature, str] = field(default_factory=dict)
    """For a feature that it lacks, the reason that a skipped check gives."""
    occurs: Mapping[str, str] = field(default_factory=dict)
    """The `INPUTS` that its configuration or code shows to occur, each with the evidence, as in
    `{"masked-rows": "mask_truncated_completions is on"}`. A fault on one of them fails."""
    masks_truncated: bool = False
    """It masks out responses that are cut off at the length limit, though no script can show that."""


@dataclass(frozen=True)
class Option:
    """An option that must matter, and the same target with other values of it.

    It is live if any variant's gradient differs from its baseline's on any probing batch.
    """

    name: str
    variants: Sequence[Callable[[], Target]]
    baselines: Sequence[Callable[[], Target]] = ()
    """One for each variant, where another option must be on first. By default, the target."""
    certain: bool = True
    """If false, the option may have nothing to do with the gradient, and a dead one only warns."""
    unset: bool = False
    """It is None. If numbers do nothing for it, it may be an input without which other options sleep."""


@dataclass(frozen=True)
class Key:
    """What became of one key of the user's configuration.

    Attributes:
        name: the key.
        value: its value, as text.
        use: "used", "scaled down", "irrelevant", or "not covered", which forbids a clean verdict.
        note: why.
    """

    name: str
    value: str
    use: Literal["used", "scaled down", "irrelevant", "not covered"]
    note: str = ""


@dataclass(frozen=True)
class Description:
    """What the report says about the target.

    Attributes:
        name: what it is called.
        versions: of the packages that it ran with.
        settings: its options and the user's declarations, as text. `<mask>` says what a parameter was
            taken for.
        keys: what became of each key of a trainer's configuration.
        limits: sentences on what the audit does not reach, such as a trainer's own training loop.
        objective: sentences on settings that change the objective before the loss sees it, such as reward
            weights.
    """

    name: str
    versions: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)
    keys: tuple[Key, ...] = ()
    limits: tuple[str, ...] = ()
    objective: tuple[str, ...] = ()


class CannotShow(Exception):
    """Raised by `Target.run` for a script that it cannot stage. The check is skipped, with why."""


class Target(ABC):
    """Loss code that can be run on scripted batches. Subclass it for code that is no function.

    Pass an instance to `audit`, or name it as `file.py:name`.

    Attributes:
        traits: which parts of a script reach the code. Checks that need any other are skipped.
        description: what the report says about it.

    Example:
        >>> from rl4llm.audit import Description, Feature, Outcome, Target, Traits, audit
        >>> class Reinforce(Target):
        ...     traits, description = Traits(frozenset({Feature.REWARDS})), Description("my trainer")
        ...     def run(self, script):
        ...         return Outcome(script.rewards[:, None] * script.mask / script.rows)
        >>> audit(Reinforce()).identity.matches
        ('reinforce',)
    """

    traits: Traits
    description: Description

    @abstractmethod
    def run(self, script: Script) -> Outcome:
        """Run the code on one batch. Any exception but `CannotShow` counts as a crash of that code.

        Args:
            script: the batch, as NumPy arrays.

        Returns:
            Minus the loss's derivative in each token's log-probability, rows x tokens.
        """

    def options(self) -> Sequence[Option]:
        return ()

    def with_kl(self) -> Target | None:
        """If its KL term is switched off, the same target with it on, for the KL checks alone."""
        return None

    def critic(self) -> Target | None:
        """If its loss also trains a critic, that part as a target of kind "critic"."""
        return None

    def over_draws(self) -> Target | None:
        """If it may draw random numbers, the same target with their noise taken out."""
        return None

    def in_pieces(self, count: int, rows: int) -> Mapping[str, Target]:
        """If it cuts batches up itself: for each option that says how, the target set to cut so.

        Args:
            count: the number of micro-batches.
            rows: the responses in all of them together.
        """
        return {}
