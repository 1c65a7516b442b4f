"""The target under audit: batches that suit it, and the facts about it that several checks need."""

from __future__ import annotations

import linecache
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rl4llm.audit.declared import Declared
from rl4llm.audit.findings import Skip, gap
from rl4llm.audit.trials import batches
from rl4llm.losses.script import Floats, Outcome, Role, Script
from rl4llm.losses.target import CannotShow, Feature, Target

T = TypeVar("T")
TOLERANCE = 1e-3
"""Far above float32 rounding and guards such as `+ 1e-6`, far below any fault on so small a batch."""

LOSSES = ("loss", "pairs", "critic", "distillation")
"""The kinds of target that return a loss."""
POLICY_GRADIENTS = ("loss", "advantage")
NO_ADVANTAGES = "with zero advantages"

KINDS = {
    "loss": "a policy's loss",
    "advantage": "an advantage function",
    "pairs": "a loss on preference pairs",
    "critic": "a critic's loss",
    "distillation": "a distillation loss",
}
LENGTHS = ((2, 5, 3, 4), (6, 2, 4, 7), (3, 3, 8, 2), (9, 4, 2, 5))


class Crash(Exception):
    """The audited code raised the exception that is this one's cause."""

    def __init__(self, error: BaseException, script: Script) -> None:
        super().__init__(described(error))
        self.script = script


class Subject:
    """Everything that a check may do to a target."""

    def __init__(self, target: Target, declared: Declared | None = None) -> None:
        self.target = target
        self.declared = declared or Declared()
        self.traits = self.declared.narrowed(target.traits)
        self.calls = 0
        self.noise = 0.0
        """The largest of any outcome so far."""
        self.policy: Subject | None = None
        """For a critic that is trained in one loss with a policy, that policy."""
        self.reference: Subject | None = None
        """The user's own loss that `--expect` names."""
        self.measured: dict[object, Any] = {}
        self.slow = self.traits.seconds_per_call > 0.02
        self.shortest = 2 if self.traits.trainer else 1

    def has(self, *features: Feature) -> bool:
        """Whether the target can be shown any of these."""
        return any(feature in self.traits.features for feature in features)

    def occurs(self, word: str) -> str | None:
        """Why one of the inputs that only some training has is known to occur in this one, if it is."""
        return self.traits.occurs.get(word) or self.declared.evidence(word)

    @property
    def follows_rewards(self) -> bool:
        """Whether it is a policy gradient or a part of one, so that no rewards should mean no push."""
        return self.traits.kind in ("loss", "advantage")

    @property
    def sees_stale(self) -> bool:
        """Whether it is a loss that can be shown samples from an earlier policy."""
        return self.traits.kind == "loss" and self.has(Feature.OLD, Feature.SAMPLER)

    def need(self, *features: Feature) -> None:
        """Skip the check unless the target can be shown one of these."""
        if not self.has(*features):
            first = features[0]
            raise Skip(self.traits.why_not.get(first, f"it is not given {first.value}"))

    def need_kind(self, *kinds: str) -> None:
        if self.traits.kind not in kinds:
            raise Skip(f"it does not apply to {KINDS[self.traits.kind]}")

    def need_weights(self) -> None:
        """Skip a check that reads token weights, if the gradient is not made of tokens' scores."""
        if self.misread > TOLERANCE:
            raise Skip("its log-probabilities are not the sampled tokens', so it has no token weights")

    def run(self, script: Script) -> Outcome:
        self.calls += 1
        try:
            outcome = self.target.run(script)
        except CannotShow as reason:
            raise Skip(str(reason)) from reason
        except (Exception, SystemExit) as error:
            raise Crash(error, script) from error
        self.noise = max(self.noise, outcome.noise)
        return outcome

    def weights(self, script: Script) -> Floats:
        """The weights of the tokens inside the mask, and 0 elsewhere."""
        return np.where(script.mask, self.run(script).weights, 0.0)

    def gradient(self, script: Script) -> tuple[Floats, Floats]:
        """The whole gradient inside the mask, entropy terms included, and the token weights."""
        outcome = self.run(script)
        whole = np.where(script.mask[..., None], outcome.gradient(script), 0.0)
        return whole, np.where(script.mask, outcome.weights, 0.0)

    def signal(self, script: Script) -> Floats:
        """The token weights that the advantages cause, without any side term."""
        weights = self.weights(script)
        if self._quietest[1] > 1e-5 and self.has(Feature.REWARDS, Feature.ADVANTAGES):
            weights = weights - self.weights(batches.without_signal(script))
        return weights

    def size(self, wanted: int = 4) -> int:
        return self.traits.group_size or wanted

    def batch(
        self,
        groups: int = 2,
        size: int = 4,
        *,
        lengths: Sequence[Sequence[int]] = LENGTHS,
        rewards: Sequence[Sequence[float]] = ((1.0, 0.0),),
        seed: int = 0,
        width: int | None = None,
        probability: float | None = None,
    ) -> Script:
        """Groups whose lengths and rewards repeat the given patterns, to fit the target."""
        size = self.size(size)
        longest = self.traits.max_length or 10**6
        if self.traits.kind == "pairs":
            rewards = ((1.0, 0.0),)
        fitted = [
            np.clip(np.resize(lengths[g % len(lengths)], size), self.shortest, longest).tolist()
            for g in range(groups)
        ]
        paid = [np.resize(rewards[g % len(rewards)], size).tolist() for g in range(groups)]
        return batches.build(self.traits, fitted, paid, seed=seed, width=width, probability=probability)

    def small_batches(self) -> Iterator[Script]:
        """The smallest batch that can show anything, then a general one."""
        yield self.batch(1, 2, lengths=((2, 3),))
        yield self.batch(2, 4, rewards=((1.0, 0.0, 0.25, 0.0), (0.0, 1.0, 1.0, 0.5)), seed=1)

    def one_choice(self, chances: Floats) -> Script:
        """Rows of one free token, then EOS, with no rewards. Each choice comes equally often."""
        count, size = len(chances), self.size(len(chances))
        script = batches.without_signal(self.batch(count // math.gcd(count, size), size, lengths=((2,),)))
        tokens = script.token_ids.copy()
        tokens[:, 0] = np.resize(batches.content_ids(self.traits)[:count], script.rows)
        script = script.but(token_ids=tokens)
        script = batches.with_tables(script, batches.choosing(script, chances))
        return (
            script.but(extras={"teacher": script.tables["current"]}) if self.has(Feature.TEACHER) else script
        )

    def expected_push(self, script: Script) -> Floats:
        """For a script of `one_choice`: the expected gradient in the logits of that choice."""
        first = script.token_ids[:, 0]
        chances = np.exp(script.logprobs()[:, 0]) / np.bincount(first)[first]
        return np.asarray(chances @ self.gradient(script)[0][:, 0])

    def conditions(self, script: Script, stale: bool = True) -> Iterator[tuple[str, Script]]:
        """The script under each condition that wakes another term of a loss.

        A KL or entropy term can be a thousandth of the gradient, so it is also seen on its own.
        """
        if self.has(Feature.VALUES):
            script = script.but(values=batches.noise(script, 0.5, 4))
        script = batches.shifted(script, ref=batches.noise(script, 0.5, 1))
        yield "on policy", script
        if stale and self.has(Feature.OLD, Feature.SAMPLER):
            back = batches.noise(script, 0.15, 2)
            late = batches.shifted(script, old=back, sampler=back + batches.noise(script, 0.1, 3))
            yield "with stale samples", late
        if self.has_side_terms:
            yield NO_ADVANTAGES, batches.without_signal(script)

    @cached_property
    def has_side_terms(self) -> bool:
        """Whether anything, such as a KL or entropy term, gives a gradient without advantages."""
        if not self.follows_rewards:
            return False
        script = batches.without_signal(self.batch())
        gradient, _ = self.gradient(batches.shifted(script, ref=batches.noise(script, 0.5, 1)))
        # What float32 leaves of a term that is 0 differs from one layout to the next.
        dust = 1e-8 * np.abs(np.nan_to_num(self.weights(self.batch()))).max() if self.traits.float32 else 0.0
        return bool(np.isfinite(gradient).all() and np.abs(gradient).max() > max(1e-12, dust))

    @cached_property
    def takes_float32(self) -> bool:
        """Code written for the float64 that it is normally given may refuse anything else."""
        if self.declared.precision == "float64":
            return False
        try:
            self.run(self.batch().but(float32=True))
        except Crash:
            return False
        return True

    @property
    def anchor(self) -> Role:
        """The policy that the reference must equal for the KL term to vanish."""
        return self._quietest[0]

    @cached_property
    def _quietest(self) -> tuple[Role, float]:
        if not self.follows_rewards:
            return "current", 0.0
        script = self.batch()
        typical = max(float(np.linalg.norm(self.weights(script))), 1e-12)
        ratios = batches.noise(script, 0.1, 2) * self.has(Feature.OLD, Feature.SAMPLER)
        left: dict[Role, float] = {}
        anchors: tuple[Role, ...] = ("current", "old")
        for anchor in anchors:
            quiet = batches.with_ratios(batches.without_signal(script), ratios, anchor)
            left[anchor] = float(np.linalg.norm(np.nan_to_num(self.weights(quiet)))) / typical
        best: Role = "old" if left["old"] < 1e-5 < left["current"] else "current"
        return best, left[best]

    @cached_property
    def coupled(self) -> bool:
        """Whether one group's rewards reach another's gradient, as under a batch-level baseline."""
        if not self.follows_rewards:
            return False
        script = self.batch()
        first = script.group_ids == 0
        other = batches.with_rewards(script, np.where(first, script.rewards, 3 * script.rewards + 0.5))
        other = other.but(advantages=np.where(first, other.advantages, other.advantages + 0.5))
        return gap(self.weights(other)[first], self.weights(script)[first]) > TOLERANCE

    @cached_property
    def misread(self) -> float:
        """The share of the advantages' gradient that lies along no sampled token's score."""
        by_tokens = self.has(Feature.LOGITS) and self.traits.kind != "distillation"
        return self.misreading(self.batch()) if by_tokens else 0.0

    def misreading(self, script: Script) -> float:
        gradient = self.signal_gradient(script)
        scores = script.scores()
        along = (gradient * scores).sum(-1) / (scores**2).sum(-1)
        return gap(along[..., None] * scores, gradient) if np.isfinite(gradient).all() else 0.0

    def signal_gradient(self, script: Script) -> Floats:
        """The gradient that the advantages cause, inside the mask."""
        gradient, _ = self.gradient(script)
        if self.has_side_terms and self.has(Feature.REWARDS, Feature.ADVANTAGES):
            gradient = gradient - self.gradient(batches.without_signal(script))[0]
        return gradient


def remembered(measure: Callable[[Subject], T]) -> Callable[[Subject], T]:
    """Take a measurement once for each subject, however many checks ask for it."""

    @wraps(measure)
    def once(subject: Subject) -> T:
        if measure not in subject.measured:
            subject.measured[measure] = measure(subject)
        return subject.measured[measure]

    return once


_NOT_THEIRS = {"rl4llm", "torch", "numpy", "scipy", *sys.stdlib_module_names}


def described(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300] if lines else ''}".rstrip(": ") + their_line(error)


def their_line(error: BaseException) -> str:
    """The deepest line that is not torch's, Python's or the audit's, to follow a message. Else nothing."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THEIRS:
            continue
        file = frame.f_code.co_filename
        code = linecache.getline(file, number, frame.f_globals).strip()
        return f" (line {number}) in {Path(file).name}" + (f", at `{code[:160]}`" if code else "")
    return ""


def remember_lines(file: str) -> None:
    """Read a file's lines while its relative path still leads to it."""
    linecache.cache.pop(file, None)
    linecache.getlines(file)
