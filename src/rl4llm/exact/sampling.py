"""Where no exact route applies: whole groups are drawn, and put through `weigh`."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rl4llm.core import passes
from rl4llm.core.arrays import Array, divide, dots
from rl4llm.core.rollouts import Rollouts, sample
from rl4llm.estimators.batch import Pool
from rl4llm.estimators.bound import BoundEstimator
from rl4llm.estimators.edges import Edges
from rl4llm.exact.group.weighing import CHUNK
from rl4llm.exact.response.geometry import Weights, group_squares, summed_gradient
from rl4llm.exact.results import Draws
from rl4llm.plumbing.progress import working


class Totals(NamedTuple):
    """Per prompt, sums over groups: of ĝ, ‖ĝ‖², kept groups, and their clipped and real tokens."""

    gradient: Array
    square: Array
    kept: Array
    clipped: Array
    tokens: Array

    def plus(self, other: "Totals | None") -> "Totals":
        return self if other is None else Totals(*map(np.add, self, other))


def _totals(bound: BoundEstimator, rollouts: Rollouts, outside: Any) -> Totals:
    """For rollouts of shape (prompt, group, 1, member)."""
    estimator = bound.estimator
    batch = bound.batch(rollouts, outside)
    tokens, shares, advantages, logits = estimator.weigh(batch)
    weights = Weights(tokens, shares, logits)
    squares, gradient = (
        group_squares(bound, rollouts, weights),
        summed_gradient(bound, rollouts, weights),
    )
    kept = estimator.keeps(batch)[..., 0].astype(float)
    clipped = estimator.clipped(batch, np.sign(advantages)).sum((2, 3, 4))
    return Totals(
        gradient,
        squares.sum(-1),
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


def sample_groups(bound: BoundEstimator, size: int, blocks: Array, rng: np.random.Generator) -> Draws:
    """Independent groups for each prompt, in blocks of the given sizes."""
    sums = np.zeros((len(blocks), bound.task.n_prompts, *bound.policies.current.params.shape[1:]))
    rest = []
    with working("Sampling groups", blocks.sum()) as advance:
        for block, groups in enumerate(blocks):
            stock, totals = None if bound.estimator.others_shown else _outside(bound, size, groups, rng), None
            for chunk in _chunks(bound, groups, size):
                rollouts = bound.drawn(len(chunk), size, rng)
                others = stock if stock is None or stock.limit else stock[:, chunk]
                if bound.estimator.others_shown:
                    others = _other_groups(bound, len(chunk), size, rng)
                totals = _totals(bound, rollouts, others).plus(totals)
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


def _outside(bound: BoundEstimator, size: int, groups: int, rng: np.random.Generator) -> Pool | None:
    """The rest of each group's batch, taken from a fresh stock of groups that the block shares."""
    estimator, n_prompts = bound.estimator, bound.task.n_prompts
    if not estimator.spans_batch or estimator.groups_per_batch == 1:
        return None
    limit = estimator.groups_per_batch == np.inf
    needed = 0 if limit else int(estimator.groups_per_batch) - 1
    chunks = _chunks(bound, max(groups, needed, 16), size)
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


def doubt(bound: BoundEstimator, responses: int) -> str | None:
    """Why this many responses would miss the rare, huge weights that carry the answer, if they would."""
    language, policies, kl = bound.task.language, bound.policies, bound.estimator.kl
    sampler, gap = policies.sampler.logprobs, Edges(policies).log_ratio
    products = [gap(top, bottom) for rule, top, bottom in bound.estimator.rules if rule.level == "sequence"]
    heavy = kl is not None and kl.beta > 0 and kl.structure.exponential
    if kl is not None and heavy and kl.structure.summed:
        products.append(gap("reference", "current"))
    nothing = np.zeros((bound.task.n_prompts, len(language.ending_lengths)))
    # The log of each weight's mean square: about how many draws it takes to see its mean.
    sizes = [passes.log_backward(language, sampler + 2 * logs, nothing)[:, 0].max() for logs in products]
    if heavy:
        reach = passes.log_forward(language, sampler)[:, : language.n_states, None]
        sizes.append((reach + sampler + 2 * gap("reference", "current")).max())
    if max(sizes, default=0.0) <= np.log(responses):
        return None
    return (
        f"the weights are so uneven that sampling would need about 1e{max(sizes) / np.log(10):.0f} responses"
    )
