"""What comes of leaving a tool's replies in the loss.

A task gives replies no logits, so here the model gets some: a forecast of the tool's reply after each call.
As in a language model, it can also have one bias per token that all its softmaxes share.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from rl4llm import Policy, make_task
from rl4llm.core.adam import Adam
from rl4llm.core.arrays import Array, dots
from rl4llm.core.rollouts import Rollouts, listing
from rl4llm.experiments.common.data import Amount, Data, Rows
from rl4llm.experiments.common.panels import lines, panels
from rl4llm.experiments.common.shape import Experiment
from rl4llm.experiments.common.words import moves, times
from rl4llm.tasks.agents import ANSWER, CALL, FAILURE

STEPS, EVERY = 300, 10


class Treatment(NamedTuple):
    """`spelling` gives the tokens of a failure and of a result, where there is a shared bias."""

    trained: bool
    spelling: tuple[int, int] | None = None
    writes_replies: bool = False


TREATMENTS = {
    "masked": Treatment(False),
    "unmasked": Treatment(True),
    "the model writes the reply": Treatment(True, writes_replies=True),
    "masked, shared bias": Treatment(False, (ANSWER, CALL)),
    "unmasked, a result spelled as a call": Treatment(True, (ANSWER, CALL)),
    "unmasked, a failure spelled as a call": Treatment(True, (CALL, ANSWER)),
}


@dataclass(frozen=True)
class Model:
    """Per prompt: a change to each of the reference's logits, to the tool's own odds, and the shared bias."""

    every: Rollouts
    treatment: Treatment

    def split(self, params: Array) -> tuple[Policy, Policy]:
        """The policy, and the forecast of (failure, result) after a call from each state."""
        task, spelling = self.every.task, self.treatment.spelling
        own, replies, bias = params[:, 1:, :3], params[:, 1:, 3:], params[:, :1, :3]
        replies = replies + np.log([FAILURE, 1 - FAILURE]) + (bias[..., list(spelling)] if spelling else 0.0)
        return Policy(task.reference.logits + own + bias), Policy(replies)

    @property
    def replied(self) -> Array:
        """The calls whose reply the model goes on to read."""
        every = self.every
        return (every.responses == CALL) & (every.turns < every.turns.max(-1, keepdims=True))

    def chances(self, params: Array, imagined: bool) -> Array:
        every, (policy, forecast) = self.every, self.split(params)
        if not imagined:
            return every.probs(policy)
        odds = (forecast.probs / [FAILURE, 1 - FAILURE])[
            every.prompts[..., None], every.states, every.branches
        ]
        return every.probs(policy) * np.where(self.replied, odds, 1.0).prod(-1)

    def gradient(self, params: Array, weights: Array) -> Array:
        """Σ weights·(the score of all that is trained on), over the episodes."""
        every, (policy, forecast), result = self.every, self.split(params), np.zeros(params.shape)
        result[:, 1:, :3] = policy.score(every.scatter(weights[..., None]))
        if self.treatment.trained:
            counts = [
                every.scatter(weights[..., None] * (self.replied & (every.branches == reply)))[..., CALL]
                for reply in range(2)
            ]
            result[:, 1:, 3:] = forecast.score(np.stack(counts, axis=-1))
        if spelling := self.treatment.spelling:
            result[:, 0, :3] = result[:, 1:, :3].sum(1)
            result[:, 0, list(spelling)] += result[:, 1:, 3:].sum(1)
        return result

    def update(self, params: Array) -> Array:
        """RLOO's expected update."""
        chances, rewards = self.chances(params, self.treatment.writes_replies), self.every.rewards
        return self.gradient(params, chances * (rewards - dots(chances, rewards)[:, None]))

    def figures(self, params: Array) -> dict[str, float]:
        every, real = self.every, self.chances(params, imagined=False)
        calls = every.scatter(real[..., None] * self.replied)[..., CALL]
        return {
            "reward": float(dots(real, every.rewards).mean()),
            "seen_reward": float(
                dots(self.chances(params, self.treatment.writes_replies), every.rewards).mean()
            ),
            "calls": float(dots(real, (every.responses == CALL).sum(-1)).mean()),
            "forecast": float((calls * self.split(params)[1].probs[..., 1]).sum() / calls.sum()),
        }


def start(every: Rollouts) -> Array:
    return np.zeros((every.task.n_prompts, 1 + every.task.language.n_states, 5))


def measure() -> Rows:
    every = listing(make_task("tool"))
    for name, treatment in TREATMENTS.items():
        model, params, adam = Model(every, treatment), start(every), Adam()
        for step in range(STEPS + 1):
            if step % EVERY == 0:
                part = "shared" if treatment.spelling else "apart"
                yield {"part": part, "treatment": name, "step": step, **model.figures(params)}
            params = adam.step(params, model.update(params))


def answer(data: Data) -> Iterator[str]:
    def end(column: str, treatment: str) -> Amount:
        return data.value(column, treatment=treatment, step=STEPS)

    masked, unmasked, writing, shared, *spellings = TREATMENTS
    right, forecast = end("reward", masked), data.ends("forecast", "step", treatment=unmasked)
    yield (
        "Where replies have parameters of their own, training on them gives a reward "
        f"{times(end('reward', unmasked), right)} the masked loss's {right}. The model's forecast that a "
        f"call succeeds {moves(*forecast)}, while the tool's chance stays at {1 - FAILURE:g}."
    )
    for name in spellings:
        yield (
            f"With a shared bias and {name.partition(', ')[2]}, the number of calls ends "
            f"{times(end('calls', name), end('calls', shared))} the masked loss's, and the reward at "
            f"{end('reward', name)} against {end('reward', shared)}."
        )
    yield (
        "If the reply is posed as a token of the policy's, training reports a reward of "
        f"{end('seen_reward', writing)}. With the real tool that policy earns {end('reward', writing)}."
    )


def draw(data: Data) -> Figure:
    labels = {
        "reward": "reward with the real tool",
        "calls": "tool calls",
        "forecast": "forecast that a call succeeds",
    }
    with panels(2, 3) as (figure, axes):
        for index, (part, title) in enumerate({"apart": "Own parameters", "shared": "A shared bias"}.items()):
            for each, (column, label) in zip(axes[3 * index :], labels.items(), strict=False):
                lines(each, data.where(part=part), "step", column, "treatment")
                each.set(title=f"{title}: {column}", xlabel="step", ylabel=label)
    return figure


EXPERIMENT = Experiment(
    "What does training on the environment's tokens do?",
    f"{STEPS} Adam steps along RLOO's exact expected update on tool, with no KL term. The model also "
    "forecasts the tool's reply, and starts with the true odds. An unmasked loss weights a reply's "
    "log-probability by the episode's advantage. In the second row all softmaxes share one bias per token, "
    "so it matters which token spells a reply.",
    measure,
    answer,
    draw,
)
