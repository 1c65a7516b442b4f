"""An independent brute force for environments: every episode by recursion, and every group by its members.

It calls an environment's own functions, reads no table of the library's, and writes each method as its paper
does. Its parameters are in another order, so gradients are compared by what no order changes.
"""

import itertools
import math
import statistics
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

import rl4llm
from rl4llm.core.policy import Policies


def seeded(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


@dataclass(frozen=True)
class Turn:
    """`steps` are the (state, token) pairs of the policy's message. `chance` is that of the reply."""

    seen: object
    steps: tuple
    reward: float
    chance: float
    void: bool = False
    reply: object = None


@dataclass(frozen=True)
class World:
    """A random environment. Policies are named, and each name has its own random probabilities."""

    seed: int
    vocab: int = 2
    turn_length: int = 1
    turns: int = 2
    end_of_turn: int | None = None
    rewards: tuple = (0.0, 1.0, -0.25)
    outcomes: int = 2
    prompts: int = 2
    hidden: bool = False

    def respond(self, prompt, history):
        rng = seeded(self.seed, prompt, history)
        replies = [(), (0,), (1,), (1, 0)]
        return [
            (chance, replies[rng.integers(4)], self.pay(rng), bool(rng.random() < 0.35))
            for chance in rng.dirichlet([2] * rng.integers(1, self.outcomes + 1))
        ]

    def pay(self, rng):
        return float(rng.choice(self.rewards) if self.rewards else rng.normal())

    def probs(self, policy, prompt, state):
        return _probs(self.seed, policy, 0 if self.hidden else prompt, state, self.vocab)

    def task(self, policy="reference"):
        return rl4llm.multi_turn_task(
            self.respond,
            vocab=self.vocab,
            turn_length=self.turn_length,
            turns=self.turns,
            prompts=self.prompts,
            end_of_turn=self.end_of_turn,
            reference=lambda prompt, *state: self.probs(policy, prompt, state),
            hidden_prompt=self.hidden,
        )

    def messages(self, prefix=()):
        for token in range(self.vocab):
            longer = (*prefix, token)
            over = token == self.end_of_turn or len(longer) == self.turn_length
            yield from [longer] if over else self.messages(longer)

    def episodes(self, prompt, history=()):
        for message in self.messages():
            steps = tuple(((history, message[:n]), token) for n, token in enumerate(message))
            for chance, reply, reward, done in self.respond(prompt, (*history, message)):
                turn = Turn(
                    history[-1] if history else None, steps, reward, chance, not (reply or done), reply
                )
                if done or len(history) // 2 + 1 == self.turns:
                    yield (turn,)
                else:
                    yield from ((turn, *rest) for rest in self.episodes(prompt, (*history, message, reply)))


@dataclass(frozen=True)
class Machine(World):
    """The same as a finite-state task, in which different histories meet again."""

    shared: bool = False

    def step(self, prompt, position, state, token):
        rng = seeded(self.seed, prompt, position, state, token)
        return [
            (chance, int(rng.integers(2)), self.pay(rng), bool(rng.random() < 0.3))
            for chance in rng.dirichlet([2] * rng.integers(1, self.outcomes + 1))
        ]

    def key(self, position, state):
        return state if self.shared else (position, state)

    def task(self, policy="reference"):
        return rl4llm.finite_state_task(
            self.step,
            vocab=self.vocab,
            length=self.turns,
            prompts=self.prompts,
            reference=lambda prompt, *place: self.probs(policy, prompt, self.key(*place)),
            share_positions=self.shared,
        )

    def episodes(self, prompt, position=0, state=0):
        for token in range(self.vocab):
            for chance, after, reward, done in self.step(prompt, position, state, token):
                turn = Turn(state, ((self.key(position, state), token),), reward, chance, reply=after)
                if done or position + 1 == self.turns:
                    yield (turn,)
                else:
                    yield from ((turn, *rest) for rest in self.episodes(prompt, position + 1, after))


@cache
def _probs(seed, policy, prompt, state, vocab):
    logits = seeded(seed, prompt, state).normal(0, 0.6, vocab)
    logits += seeded(seed, policy, prompt, state).normal(0, 0.35, vocab)
    return np.exp(logits) / np.exp(logits).sum()


def policies(world, current="reference", old=None):
    """The task, and the library's policies of these names."""
    task = world.task()
    new = task.reference if current == "reference" else world.task(current).reference
    before = new if old is None else world.task(old).reference
    return task, Policies(new, before, before, task.reference)


def steps_of(episode):
    return [step for turn in episode for step in turn.steps]


def total(episode):
    return math.fsum(turn.reward for turn in episode)


def to_go(episode, k, gamma):
    return math.fsum(gamma**j * turn.reward for j, turn in enumerate(episode[k:]))


def centred(x, among, eps=None):
    return x - statistics.fmean(among)


def z(x, among, eps=1e-4):
    if max(among) - min(among) < 1e-12:
        return 0.0
    mean = statistics.fmean(among)
    return (x - mean) / (math.sqrt(sum((each - mean) ** 2 for each in among) / (len(among) - 1)) + eps)


def rows(group):
    return sum(map(len, group))


def outcome(group, own, k):
    return z(total(own), [total(each) for each in group])


def over_rows(group, own, k):
    return z(total(own), [total(each) for each in group for _ in each])


def split(group, own, k):
    return z(total(own) / len(own), [total(each) / len(each) for each in group for _ in each])


def turn_sample(gamma):
    return lambda group, own, k: z(
        to_go(own, k, gamma), [to_go(each, j, gamma) for each in group for j in range(len(each))]
    )


def mt_grpo(weight):
    def advantage(group, own, k):
        results = [j for j, turn in enumerate(own[:-1]) if not turn.void]
        if not results:
            return outcome(group, own, k)
        last = z(own[-1].reward, [each[-1].reward for each in group])
        return last + weight * (k <= results[0]) * z(total(own[:-1]), [total(each[:-1]) for each in group])

    return advantage


def gigpo(gamma, weight, norm, per_turn):
    def advantage(group, own, k):
        totals = [total(each) for each in group for _ in range(len(each) if per_turn else 1)]
        alike = [
            to_go(each, j, gamma) for each in group for j, turn in enumerate(each) if turn.seen == own[k].seen
        ]
        return norm(total(own), totals, 1e-6) + weight * norm(to_go(own, k, gamma), alike, 1e-6)

    return advantage


def rloo(group, own, k):
    return centred(total(own), list(map(total, group))) * len(group) / (len(group) - 1)


def token_sum(group, own, k, others=()):
    return 1.0


def response_mean(group, own, k, others=()):
    return 1 / len(steps_of(own))


def token_mean(group, own, k, others=()):
    return len(group + others) / sum(len(steps_of(each)) for each in group + others)


def row_mean(group, own, k, others=()):
    return len(group + others) / rows(group + others) / len(own[k].steps)


def rollout_mean(group, own, k, others=()):
    return len(group + others) / rows(group + others) / len(steps_of(own))


@dataclass(frozen=True)
class Method:
    """Token t of turn k weighs share·(advantage·ratio + penalty). `clip` is PPO's range, if it has one.

    A `critic` of (γ, λ) replaces the advantage with turn-level GAE's.
    """

    advantage: object = None
    share: object = token_sum
    clip: tuple | None = (0.8, 1.2)
    critic: tuple | None = None
    k3_loss: float = 0.0
    k1_reward: float = 0.0


METHODS = {
    "reinforce": Method(lambda group, own, k: total(own), clip=None),
    "rloo": Method(rloo, clip=None),
    "rloo(aggregation=response-mean)": Method(rloo, response_mean, None),
    "grpo": Method(outcome, response_mean),
    "dapo": Method(outcome, token_mean, (0.8, 1.28)),
    "reward-to-go": Method(lambda group, own, k: to_go(own, k, 1), clip=None),
    "turn-outcome": Method(outcome),
    "turn-reward-to-go": Method(lambda group, own, k: to_go(own, k, 1), clip=None),
    "turn-reward-to-go(gamma=0.6)": Method(lambda group, own, k: to_go(own, k, 0.6), clip=None),
    "turn-gae": Method(critic=(1.0, 0.95), clip=None),
    "turn-gae(gamma=0.8, lam=0.5, aggregation=response-mean)": Method(None, response_mean, None, (0.8, 0.5)),
    "turn-sample": Method(turn_sample(0.4)),
    "turn-sample(gamma=1, aggregation=row-mean)": Method(turn_sample(1), row_mean),
    "mt-grpo": Method(mt_grpo(1.0)),
    "mt-grpo(weight=0.5, aggregation=response-mean)": Method(mt_grpo(0.5), response_mean),
    "gigpo": Method(gigpo(0.95, 1.0, centred, False)),
    "gigpo(norm=std, gamma=0.7, weight=2)": Method(gigpo(0.7, 2.0, z, False)),
    "gigpo-code": Method(gigpo(0.95, 1.0, centred, True)),
    "gigpo-code(norm=std, aggregation=batch-mean)": Method(gigpo(0.95, 1.0, z, True), token_mean),
    "rows-copy": Method(outcome, row_mean),
    "rows-stats": Method(over_rows, row_mean),
    "rows-vote": Method(outcome, rollout_mean),
    "rows-split": Method(split, response_mean),
    "void-filter": Method(lambda group, own, k: outcome(group, own, k) * (not any(t.void for t in own))),
}


@dataclass
class Prompt:
    """One prompt's episodes under named policies."""

    world: World
    prompt: int
    current: str = "reference"
    old: str | None = None
    places: dict = field(default_factory=dict)

    def __post_init__(self):
        self.old = self.old or self.current
        self.episodes = list(self.world.episodes(self.prompt))
        for prompt in range(self.world.prompts):
            for state, _ in itertools.chain(*map(steps_of, self.world.episodes(prompt))):
                self.places.setdefault(state, len(self.places))

    def p(self, policy, step):
        return self.world.probs(policy, self.prompt, step[0])[step[1]]

    def chance(self, turns, policy):
        return math.prod(t.chance for t in turns) * math.prod(self.p(policy, s) for s in steps_of(turns))

    def gap(self, step):
        return math.log(self.p(self.current, step) / self.p("reference", step))

    def score(self, step):
        score = np.zeros((len(self.places), self.world.vocab))
        score[self.places[step[0]]] = np.eye(self.world.vocab)[step[1]]
        score[self.places[step[0]]] -= self.world.probs(self.current, self.prompt, step[0])
        return score.ravel()

    def expect(self, of):
        return sum(self.chance(each, self.current) * of(each) for each in self.episodes)

    def gradient(self, beta=0.0):
        return self.expect(
            lambda each: (
                (total(each) - beta * sum(map(self.gap, steps_of(each))))
                * sum(map(self.score, steps_of(each)))
            )
        )

    def value(self, so_far, gamma):
        """The reward to come after these turns, which are the very objects that episodes have."""
        n = len(so_far)
        rests = [each[n:] for each in self.episodes if all(map(lambda a, b: a is b, each, so_far))]
        return sum(self.chance(rest, self.current) * to_go(rest, 0, gamma) for rest in rests)

    def gae(self, own, k, gamma, lam):
        errors = (
            own[j].reward + gamma * self.value(own[: j + 1], gamma) - self.value(own[:j], gamma)
            for j in range(k, len(own))
        )
        return sum((gamma * lam) ** j * error for j, error in enumerate(errors))

    def weighted(self, method, group, own, others=()):
        """(turn, weight, step) for each of a member's tokens."""
        for k, turn in enumerate(own):
            advantage = self.gae(own, k, *method.critic) if method.critic else method.advantage(group, own, k)
            for step in turn.steps:
                ratio = self.p(self.current, step) / self.p(self.old, step) if method.clip else 1.0
                if method.clip and (ratio > method.clip[1] if advantage > 0 else ratio < method.clip[0]):
                    ratio = 0.0
                weight = advantage * ratio + method.k3_loss * math.expm1(-self.gap(step))
                yield k, weight * method.share(group, own, k, others), step

    def penalised(self, episode, beta):
        if not beta:
            return episode
        return tuple(replace(t, reward=t.reward - beta * sum(map(self.gap, t.steps))) for t in episode)

    def groups(self, size):
        chances = [self.chance(each, self.old) for each in self.episodes]
        for members in itertools.combinations_with_replacement(range(len(chances)), size):
            ways = math.factorial(size) / math.prod(map(math.factorial, Counter(members).values()))
            yield ways * math.prod(chances[i] for i in members), tuple(self.episodes[i] for i in members)

    def moments(self, method, size, others=((1.0, ()),)):
        """E ĝ, and the variance of each parameter's entry. `others` is what the rest of a batch can be."""
        mean = square = 0.0
        score = cache(self.score)
        for (chance, group), (odds, rest) in itertools.product(self.groups(size), others):
            group = tuple(self.penalised(each, method.k1_reward) for each in group)
            terms = (
                w * score(step) for own in group for _, w, step in self.weighted(method, group, own, rest)
            )
            estimate = sum(terms) / size
            mean, square = mean + chance * odds * estimate, square + chance * odds * estimate**2
        return mean, square - mean**2


def in_a_large_batch(method, world, **named):
    """The method with what it reads of the batch replaced by means over all episodes of all prompts."""
    prompts = [Prompt(world, x, **named) for x in range(world.prompts)]

    def mean(of):
        return statistics.fmean(sum(p.chance(each, p.old) * of(each) for each in p.episodes) for p in prompts)

    tokens, turns = mean(lambda each: len(steps_of(each))), mean(len)
    shares = {
        token_mean: lambda group, own, k, others: 1 / tokens,
        row_mean: lambda group, own, k, others: 1 / turns / len(own[k].steps),
        rollout_mean: lambda group, own, k, others: 1 / turns / len(steps_of(own)),
    }
    if method.advantage is split:
        middle = mean(total) / turns
        spread = math.sqrt(mean(lambda each: len(each) * (total(each) / len(each) - middle) ** 2) / turns)
        return replace(method, advantage=lambda _, own, k: (total(own) / len(own) - middle) / (spread + 1e-4))
    return replace(method, share=shares.get(method.share, method.share))


def assert_alike(found, expected, tolerance=1e-10):
    """Two gradients whose parameters are in different orders, and may differ in how many are 0."""
    width = max(np.size(found), np.size(expected))
    found, expected = (np.sort(np.pad(np.ravel(g), (0, width - np.size(g)))) for g in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1e-3))
