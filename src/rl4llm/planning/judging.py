"""`plan`: the questions that are put to a pool."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.errors import UsageError, number, unknown, whole
from rl4llm.estimators import resolver
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.resolver import EstimatorLike
from rl4llm.planning.estimates import Estimate, Products, Target, Truth, quietest
from rl4llm.planning.intervals import Blocks, Interval
from rl4llm.planning.pool import Pool, pool_of
from rl4llm.planning.result import Example, Plan, Reward, Row, Signal, Split, WhatIf
from rl4llm.planning.weights import NeedsMore, View, check_served, weighed
from rl4llm.plumbing.progress import working
from rl4llm.teaching import Solved, main_reward, passes, solved, teaching

DEFAULT_ESTIMATORS = ("grpo", "dr-grpo", "dapo", "rloo", "reinforce")
DEFAULT_GROUP = 8
# The rewards that are each left out in turn, and the characters of a completion that a report keeps.
_MOST_DROPPED, _SHOWN = 6, 600


def plan(
    estimators: EstimatorLike | Iterable[EstimatorLike] | None,
    pool: Pool | str | Path,
    group_size: int | Sequence[int] | None = None,
    *,
    reward_weights: Sequence[float] | Mapping[str, float] | None = None,
    mask_truncated: bool | None = None,
    groups_per_batch: float | str | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Plan:
    """What the first steps of a run will learn, and how noisy they are, with no more work on the model.

    Every figure is an estimate with a 95% interval, for one group of a prompt drawn at random from the data
    that the pool's prompts came from. It is first order, at this checkpoint, on fresh samples. A KL term is
    taken against this checkpoint, where it is 0.

    Args:
        estimators: one or several names from the catalogue, "file.py:function", NumPy advantages or torch
            losses; "all" for each entry that a pool can serve; or None for five usual ones. The first is the
            subject of the what-ifs and the splits. One that needs a critic, entropies or a weight for each
            token is refused. A `control=` of best or learned is fitted on half of the prompts, and judged on
            the other half, both ways round.
        pool: from `rl4llm.draw_pool`, or its folder.
        group_size: responses per prompt, up to the pool's rollouts: one size or several. The default is 8.
        reward_weights: one for each reward in order, or some by name. The default is 1.
        mask_truncated: give responses that were cut off no gradient, in every estimator.
        groups_per_batch: how many groups share a normaliser such as DAPO's mean length. The default is the
            large batch, for which the whole pool stands.
        settings: options of the estimators or of your functions, as `--set` gives them.
        seed: of the choice of groups among each prompt's responses.

    Returns:
        The figures, and the report that they make.
    """
    pool, seed = pool_of(pool), whole("--seed", seed, 0)
    if not len(pool):
        raise UsageError("the pool holds no prompts yet: repeat the command that was drawing it")
    sizes = group_sizes(group_size, pool.rollouts, pool.origin.group_size)
    view = View(pool, pool.rewards, weights_of(reward_weights, list(pool.rewards)), pool.origin.max_tokens)
    pieces = {"mask_truncated": mask_truncated, "groups_per_batch": groups_per_batch}
    chosen, optional = estimators_of(estimators, sizes, settings, pieces)
    study = _Study(Products(pool, Blocks(len(pool))), seed)
    truth, cases, refused = Truth(study.products, view), [], {}
    with working("weighing the groups", len(chosen)) as advance:
        for estimator in chosen:
            try:
                cases += [study.case(estimator, truth, size) for size in sizes if size >= estimator.min_group]
            except NeedsMore as error:
                if estimator.name not in optional:
                    raise
                refused[estimator.name] = error.need
            advance()
    first = cases[0]
    splits, what_ifs = study.splits(first), list(study.what_ifs(first))
    parts = {
        name: study.products.pair(view.gradient_of(view.weighted(name)), truth.total.weights)
        for name in view.parts
    }
    uniform = np.full(view.total.shape, 1 / pool.rollouts)
    mean_score = study.products.pair(uniform, uniform)
    study.products.compute()

    blocks = study.products.blocks
    shares = {name: truth.total.share_of(part) for name, part in parts.items()}
    rewards, tied = _rewards(first, shares)
    main = main_reward(view.parts, view.weights)
    return Plan(
        pool=pool.origin,
        prompts=len(pool),
        rollouts=pool.rollouts,
        mean_length=float(view.lengths.mean()),
        truncated=float(view.truncated.mean()),
        tied=tied,
        signal=_signal(truth.total, first),
        rewards=rewards,
        rows=[_row(each, cases) for each in cases],
        what_ifs=[_what_if(*each) for each in what_ifs],
        splits=[_split(each, first) for each in splits],
        main_reward=main,
        wasted=_wasted(view, main),
        examples=_examples(view),
        refused=refused,
        notes=list(_notes(view, cases, blocks.interval(mean_score, squared=True))),
    )


def group_sizes(given: Any, rollouts: int, drawn_together: int | None) -> list[int]:
    """The group sizes to judge, once they are known to fit a pool."""
    if given is None:
        return [drawn_together or min(DEFAULT_GROUP, rollouts)]
    sizes = list(dict.fromkeys(whole("--group-size", each, 1) for each in np.ravel(given).tolist()))
    if not sizes:
        raise UsageError("--group-size is empty: give one size, or several")
    if max(sizes) > rollouts:
        raise UsageError(
            f"a group of {max(sizes)} cannot be made from {rollouts} rollouts of each prompt: lower "
            f"--group-size, or draw the pool with --rollouts {max(sizes)} or more"
        )
    if drawn_together and sizes != [drawn_together]:
        raise UsageError(
            f"this pool was drawn in dependent groups of {drawn_together}, and only a whole one is a fair "
            f"group: use --group-size {drawn_together}, or draw independently"
        )
    return sizes


def weights_of(given: Any, names: Sequence[str]) -> dict[str, float]:
    """Each reward's weight, by its name."""
    if not isinstance(given, Mapping):
        listed = [1.0] * len(names) if given is None else np.ravel(given).tolist()
        if len(listed) != len(names):
            raise UsageError(
                f"there are {len(listed)} reward weights for the rewards {', '.join(names)}: give one for "
                "each"
            )
        given = dict(zip(names, listed, strict=True))
    for name in given.keys() - set(names):
        raise unknown("reward", str(name), names)
    return {name: number(f"the weight of {name}", given.get(name, 1.0)) for name in names}


def estimators_of(
    specs: Any, sizes: Sequence[int], settings: Mapping[str, Any] | None, pieces: Mapping[str, Any]
) -> tuple[list[Estimator], set[str]]:
    """The estimators, and the names of those that only "all" asked for. The others are checked."""
    listed = resolver.as_list(() if specs is None else specs) or list(DEFAULT_ESTIMATORS)
    named = [each for each in listed if not (isinstance(each, str) and each == "all")]
    # The first row is the report's subject, so "all" starts with the usual ones.
    rest = [name for name in dict.fromkeys([*DEFAULT_ESTIMATORS, *CATALOGUE]) if name not in named]
    optional = rest if len(named) < len(listed) else []
    chosen = resolver.estimators([*named, *optional], settings, pieces)
    for estimator in chosen[: len(named)]:
        check_served(estimator)
        for size in sizes:
            estimator.check_group(size)
    return chosen, set(optional)


@dataclass(frozen=True)
class _Case:
    estimator: Estimator
    size: int
    estimate: Estimate


@dataclass(frozen=True)
class _Study:
    """Collects cases. Their figures can be read once the products have been computed."""

    products: Products
    seed: int

    def case(self, estimator: Estimator, truth: Truth, size: int) -> _Case:
        weighing = weighed(estimator, truth.view, size, self.products.blocks, self.seed)
        return _Case(estimator, size, Estimate(self.products, truth, weighing))

    def splits(self, first: _Case) -> list[_Case]:
        """At each power of two that the pool and the estimator allow."""
        pool, found = self.products.pool, [first]
        sizes = {2**power for power in range(1, pool.rollouts.bit_length())} | {pool.rollouts}
        for size in () if pool.origin.group_size else sizes - {first.size}:
            with suppress(UsageError):  # A user's function or table may be written for one size.
                first.estimator.check_group(size)
                found.append(self.case(first.estimator, first.estimate.truth, size))
        return sorted(found, key=lambda each: each.size)

    def what_ifs(self, first: _Case) -> Iterator[tuple[str, _Case]]:
        estimator, truth = first.estimator, first.estimate.truth
        view, changes = truth.view, []
        used = [name for name, weight in view.weights.items() if weight]
        for name in used[:_MOST_DROPPED] if len(used) > 1 else ():
            for words, weight in (
                ("without {}", 0.0),
                ("{} at a quarter of its weight", view.weights[name] / 4),
            ):
                weights = {**view.weights, name: weight}
                changes.append((words.format(name), estimator, replace(view, weights=weights)))
        if view.truncated.any():
            words = "truncated responses " + ("not masked" if estimator.mask_truncated else "masked")
            changes.append((words, replace(estimator, mask_truncated=not estimator.mask_truncated), view))
        for limit in view.pool.shorter or [min(view.limit, int(view.lengths.max())) // 2]:
            if limit:
                words = f"a limit of {limit:,} token{'s' * (limit > 1)}"
                changes.append(
                    (words + " (rewards assumed)" * (not view.pool.shorter), estimator, view.shortened(limit))
                )
        for words, changed, seen in changes:
            with suppress(
                UsageError
            ):  # A user's function need not be defined for rewards that it never gets.
                yield (
                    words,
                    self.case(changed, truth if seen is view else Truth(self.products, seen), first.size),
                )


def _row(case: _Case, cases: Sequence[_Case]) -> Row:
    figures, groups = case.estimate.figures, case.estimate.weighing.groups
    # Rows for different batches are not ranked against each other.
    batch = next((each.estimate.weighing.groups for each in cases if each.estimate.weighing.groups), None)
    ranked = [
        each.estimate
        for each in cases
        if each.size == case.size and each.estimate.weighing.groups in (None, batch)
    ]
    best, snr = quietest(ranked), figures.values["useful_snr"]
    return Row(
        estimator=case.estimator.name,
        group_size=case.size,
        groups_per_batch=None if groups is None else "inf" if groups == math.inf else int(groups),
        **figures.values,
        drift=figures.drift,
        prompts_per_step=Interval(1 / snr.value, 1 / snr.high, 1 / snr.low) if snr and snr.sign > 0 else None,
        quietest=best is case.estimate,
        against_quietest=case.estimate.over(best) if best and case.estimate in ranked else None,
        reason=next(iter(figures.reasons.values()), None),
        reasons=figures.reasons,
    )


def _what_if(change: str, case: _Case) -> WhatIf:
    figures = case.estimate.figures
    return WhatIf(change, figures.values["useful_snr"], figures.drift, figures.reasons)


def _split(case: _Case, first: _Case) -> Split:
    snr, size = case.estimate.figures.values["useful_snr"], case.size
    needed = Interval(size / snr.value, size / snr.high, size / snr.low) if snr and snr.sign > 0 else None
    return Split(size, snr, needed, first.estimate.over(case.estimate, size / first.size))


def _signal(total: Target, first: _Case) -> Signal:
    size, prompts, needed = total.size, len(total.weights), None
    if not total.found and size is not None and size.value > 0:
        # Errors fall at least as fast as 1/√prompts. Half as much again makes success likely, not even odds.
        factor = max((1.5 * (size.value - size.low) / size.value) ** 2, 2)
        needed = int(float(f"{prompts * factor:.1g}")) if factor <= 100 else None
    least = None if total.found else first.estimate.least_prompts()
    return Signal(total.found, size and size.within(0), total.varying, needed, least)


def _rewards(first: _Case, shares: Mapping[str, Interval | None]) -> tuple[list[Reward], float]:
    """Each reward's part, and the share of groups that give no gradient, at the first row's size."""
    view, size = first.estimate.truth.view, max(first.size, 2)

    def grouped(values: Any) -> Any:
        return values[:, : view.pool.rollouts // size * size].reshape(-1, size)

    masked = grouped(view.truncated) if first.estimator.mask_truncated else None
    taught = teaching({name: grouped(each) for name, each in view.parts.items()}, view.weights, masked=masked)
    means = {
        name: None if np.isnan(each).all() else float(np.nanmean(each)) for name, each in view.parts.items()
    }
    rewards = [
        Reward(each.name, each.weight, means[each.name], each.share, shares.get(each.name))
        for each in taught.rewards
    ]
    return rewards, taught.no_signal


def _wasted(view: View, main: str | None) -> Solved | None:
    passed = passes(view.total if main is None else view.parts[main])
    if passed is None:
        return None
    # A prompt that is listed twice is judged on all of its responses.
    places: dict[str, int] = {}
    which = np.array(
        [places.setdefault(each.name.partition("-")[0], len(places)) for each in view.pool.entries]
    )
    return solved(
        [view.pool.entries[at].prompt for at in np.unique(which, return_index=True)[1]], passed[0], which
    )


def _examples(view: View) -> list[Example]:
    """The best and the worst response to the three prompts whose rewards are furthest apart."""
    totals, found = view.total, []
    spreads = np.fmax.reduce(totals, 1) - np.fmin.reduce(totals, 1)
    for prompt in np.argsort(-spreads, kind="stable")[: min(3, int(np.isfinite(spreads).sum()))]:
        for at in dict.fromkeys((np.nanargmax(totals[prompt]), np.nanargmin(totals[prompt]))):
            text = view.pool.responses[prompt][at].text
            shown = text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} [...] {text[-_SHOWN // 2 :]}"
            found.append(Example(view.pool.entries[prompt].prompt, shown, float(totals[prompt, at])))
    return found


def _notes(view: View, cases: Sequence[_Case], mean_score: Interval | None) -> Iterator[str]:
    if view.pool.origin.generated and mean_score and mean_score.sign > 0:
        yield (
            "The generated responses do not look like this model's own at this temperature: their gradients "
            "do not average to zero. Top-p or top-k, another checkpoint or chat template, or text that was "
            "tokenised afresh can each do that. Every figure then carries the same bias."
        )
    if unscored := int(np.isnan(view.total).sum()):
        yield (
            f"{unscored:,} responses got None from every reward. They get no gradient and, as in TRL, do not "
            "move their group's baseline. A group's standard deviation counts them at its mean."
        )
    if any(each.estimator.beta for each in cases):
        yield "A KL term is taken against this checkpoint, so its mean gradient is 0 here."
    if any(each.estimator.dynamic for each in cases):
        yield "Under dynamic sampling a row describes a group that is drawn, so discarded ones count as cost."
    if len({each.estimate.weighing.groups for each in cases} - {None}) > 1:
        yield "Some rows are for other batch sizes than the first, so they are not ranked."
