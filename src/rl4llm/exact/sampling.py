"""Where no exact route applies: groups are drawn, in independent blocks that give the standard errors.

Whole groups go through `weigh`. For a user's function of a few classes only the classes are drawn, and the
rest stays exact. `tilting` sees to it that the rare groups which carry the variance are among those drawn.
"""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from rl4llm.core.arrays import Array, divide, dots
from rl4llm.core.rollouts import Rollouts, sample
from rl4llm.errors import TooLargeError, whole
from rl4llm.estimators.batch import Pool
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.exact.group.classes import ClassSums, Sorted
from rl4llm.exact.group.linear import large_batch
from rl4llm.exact.group.tables import Orders
from rl4llm.exact.group.tabulate import fill
from rl4llm.exact.group.weighing import CHUNK, seconds_per_group
from rl4llm.exact.response.base import Responses, TaskPolicies
from rl4llm.exact.response.geometry import Weights, group_squares, summed_gradient
from rl4llm.exact.response.graph import Graph
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.results import Draws, Estimate, Moments, NoRoute, resolved
from rl4llm.exact.tilting import Tilts, drawn_classes
from rl4llm.plumbing.progress import working
from rl4llm.usercode.state import untouched

MIN_SAMPLES = 8
MAX_SAMPLED_TOKENS, MAX_SAMPLED_SECONDS = 2_000_000_000, 36_000
# When nobody says how many groups to draw: the tokens drawn, and the seconds that users' code may take.
_BUDGET, _SECONDS = 6_000_000, 20


def sample_blocks(bound: BoundEstimator, size: int, samples: int | None) -> Array:
    """How many groups to draw per prompt in each of the blocks that give the standard errors."""
    weighed = bound.task.n_prompts * (1 + bound.estimator.others_shown)
    tokens = weighed * size * bound.task.language.length
    seconds = max(weighed * seconds_per_group(bound.estimator) * bool(bound.estimator.whole_loss), 1e-9)
    most = int(min(MAX_SAMPLED_TOKENS // tokens, MAX_SAMPLED_SECONDS / seconds))
    if samples is None:
        samples = min(max(_BUDGET // tokens, 128), max(int(_SECONDS / seconds), 32), 16_384)
    elif whole("--samples", samples, MIN_SAMPLES) > most:
        raise TooLargeError(
            f"--samples {samples:,} would draw more than {MAX_SAMPLED_TOKENS:,} tokens or take more than "
            f"{MAX_SAMPLED_SECONDS // 3600} hours, the limits: use at most {most:,}"
        )
    # Each block keeps a gradient of its own.
    count = min(max(30_000_000 // bound.policies.current.probs.size, 8), 32, samples)
    return samples // count + (np.arange(count) < samples % count)


def sampled(
    setting: TaskPolicies,
    bound: BoundEstimator,
    size: int,
    samples: int | None,
    seed: int,
    by_class: bool = False,
) -> Moments:
    """The moments from so many groups of each prompt. With `by_class`, of classes alone if that serves."""
    blocks = sample_blocks(bound, size, samples)
    rng, found, name, doubted = np.random.default_rng(whole("--seed", seed, 0)), None, "sampled classes", None
    by_class = by_class and bound.policies.draw == "independent"
    with untouched(*bound.estimator.structure.code):
        if by_class and bound.estimator.advantage.structure.code and not bound.estimator.structure.opaque:
            with suppress(NoRoute):
                found = sample_classes(Graph(setting, bound), size, blocks, rng)
        if found is None:
            tilts = Tilts.of(bound, size * int(blocks.sum()))
            found, name = sample_groups(setting, tilts, size, blocks, rng), "sampled"
            doubted = tilts.doubt(size, int(blocks.sum()))
    mean, signal, variance = found.estimate()
    return Moments(
        mean,
        variance,
        signal,
        name,
        found,
        found.clipped.mean(0),
        np.minimum(found.kept.sum(0) / blocks.sum(), 1.0),
        doubt=doubted,
    )


@dataclass(frozen=True, eq=False)
class AroundMean(Draws):
    """Draws of which only the distance from the exact `mean` is used."""

    mean: Array
    mean_is_known = True

    def estimate(self, without: int | None = None) -> Estimate:
        use, signal = np.arange(len(self.sums)) != without, dots(self.mean, self.mean)
        count = self.kept[use].sum(0)
        second, along = self.squares[use].sum(0) / count, dots(self.sums[use].sum(0), self.mean) / count
        return Estimate(self.mean, signal, resolved(second - 2 * along + signal, second))


def with_known_mean(drawn: Moments, mean: Array) -> Moments:
    """An exact mean beside a sampled variance."""
    assert drawn.draws is not None
    draws = AroundMean(**{each.name: getattr(drawn.draws, each.name) for each in fields(Draws)}, mean=mean)
    _, signal, variance = draws.estimate()
    return replace(
        drawn, _mean=mean, signal=signal, variance=variance, route="exact mean, sampled variance", draws=draws
    )


class Totals(NamedTuple):
    """Per prompt, sums over groups: of ĝ, ‖ĝ‖², kept groups, and their clipped and real tokens."""

    gradient: Array
    square: Array
    kept: Array
    clipped: Array
    tokens: Array

    def plus(self, other: "Totals | None") -> "Totals":
        return self if other is None else Totals(*map(np.add, self, other))


def _totals(bound: BoundEstimator, rollouts: Rollouts, counts: Array, outside: Any) -> Totals:
    """For rollouts of shape (prompt, group, 1, member), whose groups count so much each."""
    estimator = bound.estimator
    batch = bound.batch(rollouts, outside)
    tokens, shares, advantages, logits = estimator.weigh(batch)
    weights, kept = Weights(tokens, shares, logits), counts * estimator.keeps(batch)[..., 0]
    clipped = estimator.clipped(batch, np.sign(advantages)).sum((2, 3, 4))
    return Totals(
        summed_gradient(bound, rollouts, weights.times(counts[..., None, None, None])),
        dots(counts, group_squares(bound, rollouts, weights)),
        kept.sum(-1),
        dots(kept, clipped),
        dots(kept, batch.lengths.sum((2, 3))),
    )


def _chunks(bound: BoundEstimator, groups: int, size: int) -> list[Array]:
    language = bound.task.language
    entries = (
        bound.task.n_prompts
        * groups
        * size
        * language.length
        * language.vocab
        * (1 + bound.estimator.others_shown)
    )
    return np.array_split(np.arange(groups), min(groups, -(-entries // CHUNK)))


def sample_groups(
    setting: TaskPolicies, tilts: Tilts, size: int, blocks: Array, rng: np.random.Generator
) -> Draws:
    """Independent groups for each prompt, in blocks of the given sizes."""
    bound, rest = tilts.bound, []
    sums = np.zeros((len(blocks), bound.task.n_prompts, *bound.policies.current.params.shape[1:]))
    limit, shown = _limit(setting, bound, size), bound.estimator.others_shown
    with working("Sampling groups", blocks.sum()) as advance:
        for block, groups in enumerate(blocks):
            stock, totals = None if shown else limit or _outside(bound, size, groups, rng), None
            for chunk in _chunks(bound, groups, size):
                rollouts, counts = tilts.drawn(len(chunk), size, rng)
                others = stock if stock is None or stock.limit else stock[:, chunk]
                if shown:
                    others = _other_groups(bound, len(chunk), size, rng)
                totals = _totals(bound, rollouts, counts, others).plus(totals)
                advance(len(chunk))
            assert totals is not None
            sums[block] = totals.gradient
            rest.append((totals.square, totals.kept, divide(totals.clipped, totals.tokens)))
    squares, kept, clipped = np.moveaxis(np.array(rest), 1, 0)
    return Draws(sums, squares, kept, clipped, blocks)


def _other_groups(bound: BoundEstimator, groups: int, size: int, rng: np.random.Generator) -> Any:
    task = bound.task
    prompts = rng.choice(
        task.n_prompts, (task.n_prompts, groups, bound.estimator.others_shown, 1), p=task.prompt_weights
    )
    return bound.estimator.pool(
        bound.batch(sample(task, bound.policies.sampler, prompts.repeat(size, -1), rng, bound.policies.draw))
    )


def _limit(setting: TaskPolicies, bound: BoundEstimator, size: int) -> Pool | None:
    """The rest of a large batch, exactly; None if it has no effect, or must be drawn."""
    estimator, language = bound.estimator.without_control, bound.task.language
    if not estimator.spans_batch or estimator.groups_per_batch < np.inf or estimator.others_shown:
        return None
    if (
        estimator.dynamic
        or estimator.mask_truncated
        or (estimator.structure.opaque and not estimator.whole_loss)
    ):
        return None
    if estimator.whiten is not None:
        for backend in (Graph, Listed):
            with suppress(NoRoute):
                return large_batch(backend(setting, replace(bound, estimator=estimator)), size)
        return None
    sizes = setting.reach[:, language.n_states :] @ language.ending_lengths
    if estimator.aggregation.structure.by_rows:
        opens = language.positions == 0 if language.turns is None else language.turns.opens
        sizes = setting.reach[:, : language.n_states] @ opens
    none = np.zeros(1)
    return Pool(np.ones(1), bound.task.prompt_weights[None] @ sizes, none, none, none, limit=True)


def _outside(bound: BoundEstimator, size: int, groups: int, rng: np.random.Generator) -> Pool | None:
    """The rest of each group's batch, taken from a fresh stock of groups that the block shares."""
    estimator, n_prompts = bound.estimator, bound.task.n_prompts
    if not estimator.spans_batch or estimator.groups_per_batch == 1:
        return None
    limit = estimator.groups_per_batch == np.inf
    needed = 0 if limit else int(estimator.groups_per_batch) - 1
    chunks = _chunks(bound, max(groups, needed, 16 + 48 * limit), size)
    pools = [estimator.pool(bound.batch(bound.drawn(len(chunk), size, rng))).fields for chunk in chunks]
    responses, tokens, count, mean, squares = (
        np.concatenate(each, axis=1) for each in zip(*pools, strict=True)
    )
    stock = Pool(responses, tokens, count, mean, squares)
    usable = responses[..., 0, 0, 0] > 0
    stocked = usable.sum(-1)
    frequencies = bound.task.prompt_weights * (stocked > 0)
    if not frequencies.any():
        return None
    if limit:
        return replace(
            stock.total(divide(frequencies, stocked)[:, None, None, None, None], (0, 1)), limit=True
        )
    usable_first, total = np.argsort(~usable, axis=-1, kind="stable"), None
    for step in range(needed):
        prompts = rng.choice(n_prompts, (n_prompts, groups), p=frequencies / frequencies.sum())
        total = stock[prompts, usable_first[prompts, (np.arange(groups) + step) % stocked[prompts]]] + total
    return total


def sample_classes(responses: Responses[Any], size: int, blocks: Array, rng: np.random.Generator) -> Draws:
    """Draw only each group's classes, and stay exact within them: far less noise than drawing responses."""
    estimator, cases = responses.estimator, Sorted(responses)
    if cases.count > 64 or (estimator.spans_batch and 1 < estimator.groups_per_batch < np.inf):
        raise NoRoute("too many classes")
    sums, squares, kept, clipped = [], [], [], []
    for groups in blocks:
        orders = (
            Orders(len(p), size, *drawn_classes(p, groups, size, size * blocks.sum(), rng))
            for p in cases.chances
        )
        tables = [fill(estimator.advantage, *each) for each in zip(cases.classes, orders, strict=True)]
        route = ClassSums(responses, size, (cases, tables))
        mean, second, _ = route.raw_moments()
        kept.append(groups * (np.ones(len(mean)) if route.kept is None else route.kept))
        sums.append(kept[-1][:, None, None] * mean)
        squares.append(kept[-1] * second[:, 0])
        clipped.append(
            route.clipped() if estimator.rules and not responses.policies.on_policy else np.zeros(len(mean))
        )
    return Draws(np.array(sums), np.array(squares), np.array(kept), np.array(clipped), blocks)
