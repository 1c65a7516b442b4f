"""A candidate composition, the batches that it is tried on, and how far it is from the target."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rl4llm.audit.findings import Skip, gap, percent
from rl4llm.audit.identity.extras import LateKl, Penalised
from rl4llm.audit.subject import Crash, Subject
from rl4llm.audit.trials import batches
from rl4llm.estimators.advantages.group import Overlong, Reward
from rl4llm.estimators.advantages.stepwise import OptimalToken, TopEntropy
from rl4llm.estimators.aggregations import aggregation
from rl4llm.estimators.batch import POLICIES, Batch
from rl4llm.estimators.estimator import Estimator
from rl4llm.losses.script import Floats, Outcome, Role, Script
from rl4llm.losses.target import Feature

MATCH = 2e-5
"""The relative error within which two gradients are equal: some hundred float32 roundings."""

AGGREGATIONS = ("token-sum", "response-mean", "batch-mean", "prompt-mean")
"""Without "max-length", which is "token-sum" times a constant that the overall scale takes up."""

BY_WIDTH, BY_LONGEST = "1/padded width", "1/longest response"
SCALINGS: dict[str, Callable[[Script], float]] = {
    "": lambda s: 1.0,
    "rows": lambda s: s.rows,
    "group size": lambda s: s.group_size,
    "groups": lambda s: s.rows / s.group_size,
    BY_WIDTH: lambda s: 1 / s.width,
    BY_LONGEST: lambda s: 1 / s.lengths.max(),
}
"""What an overall factor may grow with: a sum where the catalogue has a mean, or the reverse."""


@dataclass(frozen=True)
class Identity:
    """The estimator that a target computes, fitted piece by piece and confirmed on fresh batches.

    Attributes:
        summary: it, in words.
        matches: spellings for `rl4llm.estimator`; the target is `constants["scale"]` times each. Words after
            a spelling name what the catalogue has no option for. Empty if there is no match.
        nearest: without a match, the nearest composition.
        residual: the fit's largest relative error.
        constants: what was recovered, such as `epsilon`, `clip_range` and `beta`.
        open: what could not be.
        exceptions: extreme batches on which a match breaks down, as it does where code clamps something.
    """

    summary: str
    matches: tuple[str, ...] = ()
    nearest: str | None = None
    residual: float | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    open: tuple[str, ...] = ()
    exceptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Model:
    """An estimator, and how a script is turned into its input and its output into the target's."""

    estimator: Estimator
    scale: float = 1.0
    scaling: str = ""
    given_advantages: bool = False
    only_advantages: bool = False
    one_group: bool = False
    """The whole batch shares one baseline."""
    takes_values: bool = False
    old: Role = "old"
    takes_sampler: bool = False
    late_kl: LateKl | None = None
    kl_apart: str | None = None
    entropy_apart: str | None = None
    """That term's own aggregation, if it has one. Its weight is then free of the overall scale."""
    overlong: Mapping[str, Any] | None = None
    """The options of a cost on long responses, which comes off the rewards first."""
    top_share: float | None = None
    """Only this share of the tokens, those with most entropy, keep their advantage."""
    scores_of: Role = "old"
    """The policy whose squared scores weigh a baseline."""
    notes: tuple[str, ...] = ()

    @property
    def whole(self) -> Estimator:
        """The estimator, with what surrounds its advantage."""
        advantage: Any = self.estimator.advantage
        if self.overlong is not None:
            advantage = Overlong(advantage, **self.overlong)
        if self.late_kl is not None:
            advantage = Penalised(advantage, self.late_kl)
        if self.top_share is not None:
            advantage = TopEntropy(advantage, self.top_share)
        return (
            self.estimator
            if advantage is self.estimator.advantage
            else self.having(advantage=advantage).estimator
        )

    def having(self, **pieces: Any) -> Model:
        return replace(self, estimator=replace(self.estimator, **pieces))

    def predict(self, script: Script) -> Floats:
        """The token weights."""
        estimator, batch, apart = self.whole, self._batch(script), 0.0
        if self.kl_apart is not None:
            penalties = np.broadcast_to(estimator.penalties(batch), batch.mask.shape)
            apart = self.shares(script, self.kl_apart) * penalties.reshape(script.mask.shape)
            estimator = replace(estimator, kl=None)
        weights, _, advantages, _ = estimator.weigh(batch)
        if self.only_advantages:
            weights = advantages * batch.mask
        return self._factor(script) * weights.reshape(script.mask.shape) + apart

    def shares(self, script: Script, apart: str | None = None) -> Floats:
        """Each token's share of the loss, or of a term with this aggregation of its own."""
        estimator = self.estimator if apart is None else Estimator(Reward(), aggregation(apart))
        shares = estimator.weigh(self._batch(script))[1].reshape(script.mask.shape)
        return self._factor(script) * shares if apart is None else shares

    def _factor(self, script: Script) -> float:
        return self.scale * SCALINGS[self.scaling](script)

    def _batch(self, script: Script) -> Batch:
        size = script.rows if self.one_group else script.group_size

        def grouped(array: Any) -> Any:
            return array.reshape(-1, size, *array.shape[1:])

        batch = Batch(
            mask=grouped(script.mask),
            rewards=grouped(script.advantages if self.given_advantages else script.rewards),
            values=grouped(script.token_values()) if self.takes_values else None,
        )
        if self.estimator.mask_truncated:
            cut = script.token_ids[np.arange(script.rows), script.lengths - 1] != script.eos_id
            batch = replace(batch, truncated=grouped(cut))
        if self.top_share is not None:
            batch = replace(batch, entropies=grouped(script.entropies()))
        if isinstance(self.estimator.advantage, OptimalToken):
            table = script.tables[self.old if self.scores_of == "old" else self.scores_of]
            tables = np.stack([table] * len(POLICIES), axis=-2)
            batch = replace(batch, tokens=grouped(script.token_ids), distributions=grouped(tables))
        if not (self.estimator.rules or self.estimator.kl or self.late_kl):
            return batch
        return replace(
            batch,
            logprobs=grouped(script.logprobs()),
            old_logprobs=grouped(script.logprobs(self.old)),
            sampler_logprobs=grouped(script.logprobs("sampler")) if self.takes_sampler else None,
            ref_logprobs=grouped(script.logprobs("ref")),
        )


Observed = tuple[Script, Floats]


def scripts(subject: Subject, seed: int, everything: bool = False, stale: bool = False) -> Iterator[Script]:
    """Batches in which group size, prompt count, lengths and reward scale all vary."""
    rng = np.random.default_rng(seed)
    shapes = ((2, 4, 1.0), (3, 2, 10.0), (1, 8, 0.1), (2, 3, 1.0), (2, 8, 1.0))[: 4 + everything]
    for place, (groups, size, unit) in enumerate(shapes):
        size = subject.size(size)
        lengths = rng.integers(2, 10, (groups, size)).tolist()
        rewards = rng.uniform(0.05, 1, (groups, size)) * unit
        if everything and place == 0:
            # Beside a KL cost, a tie at 1 would leave float32 only the cost's first digits.
            tie = np.full(size, 0.0 if subject.has(Feature.REF) else 1.0)
            rewards = np.stack([np.arange(size) % 3 == 0, tie])
        if place == 4:
            rewards = np.stack([np.arange(size) == 1, rng.uniform(-2, 1, size)])
            lengths[0][0] = 12
        script = subject.batch(groups, size, lengths=lengths, rewards=rewards.tolist(), seed=seed + place)
        script = script.but(
            advantages=unit * rng.permutation(np.linspace(-0.7, 1, script.rows)),
            values=unit * batches.noise(script, 0.5, seed),
        )
        if everything:
            script = batches.shifted(script, ref=batches.noise(script, 0.6, seed + place))
        if stale:
            back = batches.noise(script, (0.5, 0.05, 3e-4, 2.0, 0.3)[place], seed + 10 + place)
            mismatch = batches.noise(script, (0.3, 0.02, 0.1, 1.2, 0.3)[place], seed + 20 + place)
            script = batches.shifted(script, old=back, sampler=back + mismatch * subject.has(Feature.SAMPLER))
        yield script
    if stale:
        yield _drifted(subject, seed)


def _drifted(subject: Subject, seed: int) -> Script:
    """The first token of each row keeps a ratio of 1, so only a rule on the whole response can drop it."""
    script = subject.batch(-(-16 // subject.size()), lengths=((4,),), seed=seed)
    falls = np.linspace(1.95, 0.1, script.rows)[:, None] * (np.arange(script.width) > 0)
    return batches.shifted(script, current=-falls, ref=-falls)


def extremes(subject: Subject) -> Iterator[tuple[str, Script]]:
    """Batches that wake the guards which real code has and formulas lack."""
    plain = subject.batch(rewards=((1.0, 0.0, 0.3, 0.1), (0.2, 0.9)))
    yield "with rewards of about 1,000", batches.with_rewards(plain, 1000 * plain.rewards)
    if subject.has(Feature.REF):
        yield "far from the reference", batches.shifted(plain, ref=-np.abs(batches.noise(plain, 15, 1)))
    if subject.slow:
        return
    yield "with one success in a large group", subject.batch(1, 64, rewards=((1.0, *[0.0] * 63),))
    yield "on responses of about 100 tokens", subject.batch(1, 2, lengths=((130, 70),))
    yield "on very likely tokens", subject.batch(probability=0.99)
    yield "on very unlikely tokens", subject.batch(probability=0.002)
    if subject.sees_stale:
        for side, chance in ((1, 0.5), (-1, 0.04)):
            script = subject.batch(lengths=((2,),), probability=chance)
            log_ratios = side * 2.95 * (np.arange(script.width) == 0)
            yield f"at a ratio of about {20**side:g}", batches.with_ratios(script, log_ratios)


def observe(subject: Subject, staged: Iterable[Script], whole: bool = False) -> list[Observed]:
    """The target's weights, with its side terms if `whole`. Batches that it cannot take are left out."""
    seen, problem = [], None
    for script in staged:
        try:
            weights = token_part(subject.run(script)) if whole else subject.signal(script)
        except (Skip, Crash) as error:
            problem = error
            continue
        if subject.traits.kind == "advantage":
            weights = np.where(script.mask, weights, 0.0)
        if np.isfinite(weights).all():
            seen.append((script, weights))
    if not any(weights.any() for _, weights in seen):
        raise problem or Skip("it has no finite, non-zero gradient")
    return seen


def token_part(outcome: Outcome) -> Floats:
    """The token weights, unless they are only what rounding leaves of an entropy term."""
    beside = 0.0 if outcome.entropy_weights is None else np.abs(outcome.entropy_weights).max()
    return np.where(np.abs(outcome.weights).max() < 1e-5 * beside, 0.0, outcome.weights)


def misfit(model: Model, observed: list[Observed]) -> float:
    usable = [(s, w) for s, w in observed if s.group_size >= model.estimator.min_group]
    return max((gap(model.predict(script), weights) for script, weights in usable), default=np.inf)


def no_match(nearest: str, residual: float) -> str:
    return f"no match. The nearest is {nearest}, {percent(residual) if residual < 1 else 'far'} away"


def shortest(value: float, within: float) -> float:
    """The number with the fewest digits that is this close to `value`."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 17))
    return next((x for x in candidates if abs(x - value) <= within), value)
