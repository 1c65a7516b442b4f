"""A function as a target."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rl4llm.audit.bench import KINDS, TOLERANCE, Bench, Crash, batches
from rl4llm.audit.function.options import options_of
from rl4llm.audit.results.findings import Skip, gap
from rl4llm.losses.call import Call
from rl4llm.losses.script import Outcome, Script
from rl4llm.losses.target import Description, Feature, Option, Target, Traits

_OF_A_POLICY = {
    *(Feature.REWARDS, Feature.MISSING_REWARDS, Feature.ADVANTAGES, Feature.TRAJECTORIES, Feature.TEACHER),
    *(Feature.OLD, Feature.REF, Feature.SAMPLER, Feature.LOGITS, Feature.ENTROPIES),
}


class FunctionTarget(Target):
    def __init__(self, call: Call, traits: Traits, description: Description) -> None:
        self.call, self.traits, self.description = call, traits, description

    def run(self, script: Script) -> Outcome:
        return self.call.run(script)

    def options(self) -> Sequence[Option]:
        options = options_of(self.call, lambda call: FunctionTarget(call, self.traits, self.description))
        if self.traits.kind != "loss" or not self.call.names("values"):
            return options
        return [option for option in options if not self._is_the_critics(option)]

    def _is_the_critics(self, option: Option) -> bool:
        """Whether an option moves the gradient in the values, which the policy's gradient cannot show."""
        critic = self.as_critic()
        script = Bench(critic).batch(3)
        script = batches.shifted(script, old=batches.noise(script, 1.0, 2))
        for variant in option.variants[:3]:
            other = variant()
            with suppress(Crash, Skip):
                assert isinstance(other, FunctionTarget)
                moves_policy = gap(Bench(other).weights(script), Bench(self).weights(script)) > 1e-6
                if (
                    not moves_policy
                    and gap(Bench(other.as_critic()).weights(script), Bench(critic).weights(script)) > 1e-6
                ):
                    return True
        return False

    def critic(self) -> Target | None:
        """Values that only enter the advantage may have a gradient too, but not one that turns round."""
        if self.traits.kind != "loss" or not self.call.names("values"):
            return None
        bench = Bench(self.as_critic())
        script = bench.batch(3, lengths=((1,),))
        high, low = (bench.weights(script.but(values=script.values + far))[:, 0] for far in (300, -300))
        if self.call.names("returns"):
            return bench.target if gap(high, low) > TOLERANCE else None
        return bench.target if (high * low[0] < 0).all() and (low * high[0] < 0).all() else None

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
        return FunctionTarget(self.call, replace(self.traits, **traits), self.description)

    def called_with(self, **conventions: Any) -> FunctionTarget:
        return FunctionTarget(self.call.having(**conventions), self.traits, self.description)
