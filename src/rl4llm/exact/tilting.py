"""Drawing more often the rare responses that carry an estimator's variance.

Under importance weights, or where a reward is rare, most of E‖ĝ‖² comes from responses that plain sampling
seldom sees. A sample that misses them is too low and looks too sure. So half of the groups get one member
from a *tilted* policy that favours such responses, and each group counts with the weight

    1 / (1/2 + 1/2 · the mean, over its members and the tilted policies, of tilted(y)/sampler(y)).

That weight is at most 2, and small wherever ‖ĝ‖² is large. The tilts only guess where that is: a poor guess
costs samples, and no guess can bias the result (Hesterberg 1995, defensive importance sampling).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import LOG_ZERO, Array, PerEdge, divide, dots, log_softmax, row_sums
from rl4llm.core.policy import Policy
from rl4llm.core.rollouts import Rollouts, sample
from rl4llm.estimators.advantages.stepwise import reward_steps
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.edges import Edges
from rl4llm.exact.response.paths import Path, edge_moment

# The share of groups with a tilted member.
SHARE = 0.5
# A tilt is used if plain sampling would see fewer than this many of the responses that it favours, and if
# they are at least this many times rarer than under the tilt.
ENOUGH, RARE = 1000, 5.0
# Of what cannot be tilted, a sample must be expected to hold this many of the rare responses.
SIGHTINGS = 12
# Each tilted policy is a table of its own.
MAX_LOGITS = 4_000_000


class Guess(NamedTuple):
    """‖ĝ‖² is guessed to grow as exp(Σ_t tilt)·Σ_t exp(sizes), each given per edge."""

    tilt: PerEdge | None
    sizes: PerEdge | float


def _guesses(bound: BoundEstimator) -> Iterator[Guess]:
    estimator, edges = bound.estimator, Edges(bound.policies)
    yield Guess(None, 0.0)
    # Of users' code nothing is known but what it reads.
    unknown = estimator.whole_loss or "logprobs" in estimator.advantage.structure.reads
    ratios = [(rule.level, tokens.log_ratio) for rule, tokens in estimator.active_rules(edges)]
    if not bound.policies.on_policy and (unknown or estimator.control is not None):
        gap = edges.log_ratio("current", "sampler")
        ratios += [("token", gap), ("sequence", gap)][: 1 + unknown]
    kl = estimator.kl if estimator.beta else None
    if bound.policies.current is not bound.policies.reference and (
        unknown or (kl and kl.structure.exponential)
    ):
        ratios.append(
            ("sequence" if kl and kl.structure.summed else "token", edges.log_ratio("reference", "current"))
        )
    for level, logs in ratios:
        if level == "sequence":
            yield from (Guess(logs, 0.0), Guess(2 * logs, 0.0))
        else:
            yield Guess(None, 2 * logs)


def _tilted(bound: BoundEstimator, guess: Guess, by_reward: bool) -> Policy:
    """The policy that uses each edge as often as do responses drawn in proportion to the guess."""
    task, policies, language = bound.task, bound.policies, bound.task.language
    policy = policies.sampler
    if guess.tilt is not None:
        logits = policy.logprobs + guess.tilt
        ahead = passes.log_backward(language, logits, np.zeros(task.outcomes.shape[:2]))
        policy = Policy.from_logprobs(log_softmax(logits + passes.on_edges(language, ahead)))
    logs = guess.sizes + np.log(policies.current.score_norms)
    sizes = np.exp(np.minimum(logs - (logs + policy.logprobs).max((1, 2), keepdims=True), 600))
    paths, final = [Path(language.per_move(np.nan_to_num(sizes)), past=True)], np.ones((1, 1, 1))
    if by_reward and task.edge_rewards is None:
        rewards = task.over_outcomes(task.outcomes)
        endings = passes.forward(language, policies.sampler.probs)[:, language.n_states :]
        above = task.outcomes - np.take_along_axis(rewards, endings.argmax(-1)[:, None], -1)[..., None]
        final = (above - np.vecdot(endings, task.over_outcomes(above))[:, None, None]) ** 2
    elif by_reward:
        paths.append(Path(reward_steps(task, policies.sampler)[0] ** 2, past=True))
    reach = passes.forward(language, policy.probs)
    flows = np.nan_to_num(policy.probs * edge_moment(task, policy.probs, policy.probs, reach, final, paths))
    totals = row_sums(flows)[..., None]
    probs = np.where(totals > 0, divide(flows, totals), policy.probs)
    return Policy.from_logprobs(np.maximum(np.log(probs), LOG_ZERO))


def _rarity_of_rewards(bound: BoundEstimator, by_luck: bool) -> float:
    """About how many responses it takes to see one of those that carry the reward's variance.

    With `by_luck`, only those count that the environment makes rare, which no policy can bring nearer.
    """
    task, language, sampler = bound.task, bound.task.language, bound.policies.sampler
    if by_luck and task.chances is None and language.chances is None:
        return 1.0
    reach, (steps, _) = passes.forward(language, sampler.probs), reward_steps(task, sampler)
    flows, endings = (
        language.with_chances(passes.flows(language, sampler, reach)),
        reach[:, language.n_states :],
    )
    last = task.outcomes - task.over_outcomes(task.outcomes)[..., None]
    rare = steps - language.per_move(language.per_edge(steps)) if by_luck else steps
    variance = dots(flows, steps**2) + dots(endings, task.over_outcomes(last**2))
    fourth = dots(flows, rare**4) + dots(endings, task.over_outcomes(last**4))
    return float(divide(divide(fourth, variance), variance).max(initial=1.0))


def _unevenness(bound: BoundEstimator) -> float:
    """The log of the largest mean square of a weight: about how many responses it takes to see its mean."""
    language, policies, kl = bound.task.language, bound.policies, bound.estimator.kl
    sampler, gap = policies.sampler.logprobs, Edges(policies).log_ratio
    products = [gap(top, bottom) for rule, top, bottom in bound.estimator.rules if rule.level == "sequence"]
    heavy = kl is not None and kl.beta > 0 and kl.structure.exponential
    if kl is not None and heavy and kl.structure.summed:
        products.append(gap("reference", "current"))
    nothing = np.zeros((bound.task.n_prompts, len(language.ending_lengths)))
    sizes = [passes.log_backward(language, sampler + 2 * logs, nothing)[:, 0].max() for logs in products]
    if heavy:
        reach = passes.log_forward(language, sampler)[:, : language.n_states, None]
        sizes.append((reach + sampler + 2 * gap("reference", "current")).max())
    return max(sizes, default=0.0)


@dataclass(frozen=True, eq=False)
class Tilts:
    """How an estimator's groups are drawn, and what each then counts for. Get one from `of`.

    Attributes:
        policies: the tilted ones; often none.
        log_needed: the log of the responses that it takes to see enough of what no tilt brings nearer.
    """

    bound: BoundEstimator
    policies: tuple[Policy, ...]
    log_needed: float

    @classmethod
    def of(cls, bound: BoundEstimator, responses: int) -> "Tilts":
        """With the tilts that it needs if so many responses are drawn for each prompt."""
        sampler, task, tilts = bound.policies.sampler, bound.task, {}
        drawn, nothing = Edges(bound.policies).mask, np.zeros(task.outcomes.shape[:2])
        fits = sampler.probs.size <= MAX_LOGITS
        with np.errstate(all="ignore"):
            for guess, by_reward in product(_guesses(bound) if fits else (), (False, True)):
                tilted = _tilted(bound, guess, by_reward)
                logs = np.where(drawn, 2 * tilted.logprobs - sampler.logprobs, LOG_ZERO)
                # E[(tilted/sampler)²]: about how many responses it takes to see one that the tilt favours.
                rarity = passes.log_backward(task.language, logs, nothing)[:, 0].max()
                if rarity > np.log(max(responses / ENOUGH, RARE)):
                    tilts[tilted] = rarity
            unseen = [np.log(_rarity_of_rewards(bound, by_luck=fits))]
            if bound.policies.draw != "independent":
                unseen, tilts = [*unseen, *tilts.values()], {}
            sightings = np.log(SIGHTINGS) + max(unseen) if max(unseen) > np.log(RARE) else 0.0
            return cls(bound, tuple(tilts), max(sightings, _unevenness(bound)))

    def doubt(self, size: int, groups: int) -> str | None:
        """Why this many groups would miss the rare ones that carry the answer, if they would."""
        if self.log_needed <= np.log(size * groups):
            return None
        power = (self.log_needed - np.log(size)) / np.log(10)
        needed = f"1e{np.ceil(power):.0f}" if power > 6 else f"{2 ** np.ceil(power * np.log2(10)):.0f}"
        return f"the weights or rewards are so uneven that sampling would need --samples {needed}"

    def drawn(self, groups: int, size: int, rng: np.random.Generator) -> tuple[Rollouts, Array]:
        """Groups of shape (prompt, group, 1, member), and the weight of each, (prompt, group)."""
        bound, rollouts = self.bound, self.bound.drawn(groups, size, rng)
        shape = rollouts.prompts.shape[:2]
        if not self.policies:
            return rollouts, np.ones(shape)
        choice = np.floor(rng.random(shape) / SHARE * len(self.policies))
        for index, policy in enumerate(self.policies):
            prompts, places = np.nonzero(choice == index)
            where = prompts, places, 0, rng.integers(size, size=len(prompts))
            for field, own in zip(
                rollouts.fields, sample(bound.task, policy, prompts, rng).fields, strict=True
            ):
                field[where] = own
        usual = rollouts.gather(bound.policies.sampler.logprobs).sum(-1)
        ratios = [np.exp(rollouts.gather(policy.logprobs).sum(-1) - usual) for policy in self.policies]
        return rollouts, 1 / (1 - SHARE + SHARE * np.mean(ratios, axis=(0, 3, 4)))


def drawn_classes(
    p: Array, groups: int, size: int, responses: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The same for classes with chances p: the members' classes, (group, member), and the groups' weights."""
    members, possible = rng.choice(len(p), (groups, size), p=p / p.sum()), p > 1e-290
    tilted = possible / possible.sum()
    if divide(tilted**2, p).sum() <= max(responses / ENOUGH, RARE):
        return members, np.ones(groups)
    (places,) = np.nonzero(rng.random(groups) < SHARE)
    members[places, rng.integers(size, size=len(places))] = rng.choice(len(p), len(places), p=tilted)
    return members, 1 / (1 - SHARE + SHARE * divide(tilted, p)[members].mean(-1))
