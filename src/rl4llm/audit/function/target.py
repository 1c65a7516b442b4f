"""A function as a target."""

from __future__ import annotations

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rl4llm.audit.findings import Skip, gap
from rl4llm.audit.function.options import is_a_size, options_of
from rl4llm.audit.function.watching import over_draws
from rl4llm.audit.subject import KINDS, TOLERANCE, Crash, Subject
from rl4llm.audit.trials import batches
from rl4llm.errors import Rl4llmError
from rl4llm.losses.call import Call
from rl4llm.losses.script import Outcome, Script
from rl4llm.losses.target import Description, Feature, Option, Target, Traits
from rl4llm.usercode.state import Snapshot

_OF_A_POLICY = {
    *(Feature.REWARDS, Feature.MISSING_REWARDS, Feature.ADVANTAGES, Feature.TRAJECTORIES, Feature.TEACHER),
    *(Feature.OLD, Feature.REF, Feature.SAMPLER, Feature.LOGITS, Feature.ENTROPIES),
}


@dataclass(frozen=True)
class Habits:
    """What a function does besides computing a loss."""

    cuts: tuple[str, ...] = ()
    """The options that say how it cuts a batch into micro-batches."""
    stateful: bool = False
    """Its calls leave state that reaches the gradient, which is undone after each."""
    draws: bool = False
    """It may draw random numbers."""
    steady: bool = False
    """Each outcome is to be taken over many draws."""


_NONE = Habits()
# Held here because their names are replaced while a function runs over draws.
_SEED_PYTHON, _SEED_NUMPY = random.seed, np.random.seed


class FunctionTarget(Target):
    def __init__(self, call: Call, traits: Traits, description: Description, habits: Habits = _NONE) -> None:
        self.call, self.traits, self.description, self.habits = call, traits, description, habits
        self._start = Snapshot(call.function) if habits.stateful else None

    def run(self, script: Script) -> Outcome:
        if self.habits.steady:
            return over_draws(lambda seed: self._seeded(seed, script), script)
        return self._seeded(self.call.conventions.seed, script)

    def _seeded(self, seed: int, script: Script) -> Outcome:
        call = self.call if seed == self.call.conventions.seed else self.call.having(seed=seed)
        if self.habits.draws:
            _SEED_PYTHON(seed)
            _SEED_NUMPY(seed)
        try:
            return call.run(script)
        finally:
            if self._start is not None:
                self._start.restore()

    def over_draws(self) -> Target | None:
        if not self.habits.draws or self.habits.steady:
            return None
        return self.having(seconds_per_call=0.03).with_habits(steady=True)

    def in_pieces(self, count: int, rows: int) -> dict[str, Target]:
        values = {name: rows // count if is_a_size(name) else count for name in self.habits.cuts}
        return {name: self.calling(self.call.with_settings(**{name: x})) for name, x in values.items()}

    def options(self) -> Sequence[Option]:
        options = options_of(self.call, self.calling)
        if self.traits.kind != "loss" or not self.call.names("values"):
            return options
        return [option for option in options if not self._is_the_critics(option)]

    def _is_the_critics(self, option: Option) -> bool:
        """Whether an option moves the gradient in the values, which the policy's gradient cannot show."""
        critic = self.as_critic()
        script = Subject(critic).batch(3)
        script = batches.shifted(script, old=batches.noise(script, 1.0, 2))
        for variant in option.variants[:3]:
            with suppress(Crash, Skip, Rl4llmError):
                other = variant()
                assert isinstance(other, FunctionTarget)
                moves_policy = gap(Subject(other).weights(script), Subject(self).weights(script)) > 1e-6
                if (
                    not moves_policy
                    and gap(Subject(other.as_critic()).weights(script), Subject(critic).weights(script))
                    > 1e-6
                ):
                    return True
        return False

    def critic(self) -> Target | None:
        """Values that only enter the advantage may have a gradient too, but not one that turns round."""
        if self.traits.kind != "loss" or not self.call.names("values"):
            return None
        subject = Subject(self.as_critic())
        script = subject.batch(3, lengths=((1,),))
        high, low = (subject.weights(script.but(values=script.values + far))[:, 0] for far in (300, -300))
        if self.call.names("returns"):
            return subject.target if gap(high, low) > TOLERANCE else None
        return subject.target if (high * low[0] < 0).all() and (low * high[0] < 0).all() else None

    def as_critic(self) -> FunctionTarget:
        features = self.traits.features - _OF_A_POLICY
        if Feature.OLD_VALUES in features:
            features |= {Feature.OLD}
        why_not = {
            **self.traits.why_not,
            **dict.fromkeys(_OF_A_POLICY, f"it does not apply to {KINDS['critic']}"),
        }
        critic = self.called_with(critic=True)
        return critic.having(kind="critic", features=features, why_not=why_not, logits_guessed=False)

    def having(self, **traits: Any) -> FunctionTarget:
        return FunctionTarget(self.call, replace(self.traits, **traits), self.description, self.habits)

    def with_habits(self, **habits: Any) -> FunctionTarget:
        return FunctionTarget(self.call, self.traits, self.description, replace(self.habits, **habits))

    def with_limit(self, sentence: str) -> FunctionTarget:
        description = replace(self.description, limits=(*self.description.limits, sentence))
        return FunctionTarget(self.call, self.traits, description, self.habits)

    def calling(self, call: Call) -> FunctionTarget:
        return FunctionTarget(call, self.traits, self.description, self.habits)

    def called_with(self, **conventions: Any) -> FunctionTarget:
        return self.calling(self.call.having(**conventions))
