"""What training with the target does: its bias, its variance, and where it comes to rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from rl4llm.analyses.comparison import Row, compare
from rl4llm.analyses.fixed_points import fixed_point
from rl4llm.audit import small_task
from rl4llm.audit.bench import Bench, Crash, batches
from rl4llm.audit.identity import naming
from rl4llm.audit.identity.extras import AbsoluteKl, LateKl
from rl4llm.audit.identity.model import BY_LONGEST, Identity, Model
from rl4llm.audit.results.findings import Skip
from rl4llm.errors import Rl4llmError
from rl4llm.estimators.aggregations import aggregation
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.kl import kl_term
from rl4llm.estimators.ratios.base import NO_RATIO
from rl4llm.losses.target import Feature
from rl4llm.tasks.catalogue import make_task

_LARGEST_GROUP = 16
"""Keeps the exact sums over groups to a second or two."""


# Smaller departures from the true gradient get no words: an angle in radians, and a share of its size.
_ANGLE, _SIZE = 1.4e-3, 1e-5
# A smaller KL is what rounding leaves of 0.
_NO_KL = 1e-12


@dataclass(frozen=True)
class Bias:
    """Against the true gradient, on policy, with the figures that `rl4llm compare` defines.

    Attributes:
        stderr: the figures' standard errors, if they are sampled.
        reason: why any figure is None.
    """

    task: str
    group_size: int
    scale: float | None
    cosine: float | None
    variance: float | None
    useful_snr: float | None
    exact: bool = True
    stderr: Mapping[str, float | None] | None = None
    reason: str | None = None

    @classmethod
    def of(cls, task: str, row: Row, factor: float = 1.0) -> Bias:
        """For `factor` times the row's estimator."""
        sign = float(np.sign(factor))
        powers = {"scale": factor, "cosine": sign, "variance": factor * factor, "useful_snr": sign}
        figures = {name: _times(getattr(row, name), by) for name, by in powers.items()}
        stderr = row.stderr and {name: _times(row.stderr[name], abs(by)) for name, by in powers.items()}
        lost = [name for name in powers if figures[name] is None and getattr(row, name) is not None]
        reason = f"the {lost[0]} is beyond the range of float64" if lost else row.reason
        return cls(task, row.group_size, **figures, exact=row.exact, stderr=stderr, reason=reason)


@dataclass(frozen=True)
class Rest:
    """The fixed point on the default task, as the mean over its prompts."""

    beta: float
    reward: float
    kl_to_ref: float
    kl_to_optimal: float


@dataclass(frozen=True)
class Consequences:
    source: str
    sentences: tuple[str, ...]
    bias: tuple[Bias, ...] = ()
    fixed_point: Rest | None = None


def consequences(bench: Bench, identity: Identity, model: Model | None) -> Consequences:
    try:
        if bench.traits.kind == "pairs":
            found = Consequences("closed form", tuple(_of_pairs(identity)))
        elif model is not None and _summable(model):
            found = _exact(bench, model)
            if not identity.matches and found.source == "exact engine":
                note = "On policy it equals the nearest composition, and these figures are on policy."
                found = replace(found, sentences=(note, *found.sentences))
        else:
            found = _listed(bench)
        return replace(found, sentences=(*found.sentences, *_first_step(bench)))
    except (Skip, Crash) as reason:
        cause = f"it raised {reason}" if isinstance(reason, Crash) else reason
        return Consequences("none", (f"Its bias and variance could not be worked out: {cause}.",))


def _summable(model: Model) -> bool:
    """Whether the engine can sum over the default task's groups for it."""
    separable = replace(model, late_kl=None).whole.advantage.structure.separable
    return separable and model.scaling != BY_LONGEST


def _exact(bench: Bench, model: Model) -> Consequences:
    traits = bench.traits
    size = min(traits.trained_group_size or traits.group_size or 8, _LARGEST_GROUP)
    estimator, assumed = _trainable(model)
    size = max(size, estimator.min_group)
    if naming.aggregation_of(model) == "max-length":
        assumed.append("These figures take its divisor for a longest length, and use each task's own.")
    estimator = replace(estimator, aggregation=aggregation(naming.aggregation_of(model)))
    factor = naming.own_scale(model) * (size if model.scaling in ("rows", "group size") else 1)
    plain = replace(estimator, kl=None, entropy_bonus=0.0)
    try:
        rows = {task: compare([plain], task, group_size=size).rows[-1] for task in ("default", "eos")}
    except Rl4llmError:
        return _listed(bench)
    bias = tuple(Bias.of(task, row, factor) for task, row in rows.items())
    about = [_about(each, rows[each.task].rounding) for each in bias]
    rest, resting = _rest(bench, estimator, model, size) if factor > 0 else (None, [])
    return Consequences("exact engine", (*assumed, *about, *resting), bias, rest)


def _times(value: float | None, factor: float) -> float | None:
    if value is None or (value and not 1e-300 < abs(value * factor) < np.inf):
        return None
    return float(value * factor)


def _trainable(model: Model) -> tuple[Estimator, list[str]]:
    """The estimator on policy, with whatever half the target leaves out filled in."""
    estimator = replace(replace(model, late_kl=None).whole, ratio=NO_RATIO, correction=None)
    if model.only_advantages:
        return estimator, ["These figures assume a loss that sums over each response's tokens."]
    if model.given_advantages and estimator.whiten is None:
        name = naming.entry_name(naming.spellings(model, model.estimator.ratio != NO_RATIO)[0])
        estimator = replace(estimator, advantage=CATALOGUE[name].build().advantage)
        return estimator, [f"These figures assume that it is given {name}'s advantages."]
    if model.given_advantages:
        return estimator, ["These figures assume that it is given the rewards as advantages."]
    batched = estimator.spans_batch or model.one_group
    return estimator, ["These figures are for batches of one group."] * batched


def _with_late_kl(estimator: Estimator, late: LateKl, size: int) -> Estimator | None:
    """A catalogue KL term with the same expected update at one length, where there is one."""
    advantage = estimator.advantage
    if estimator.whiten is not None or late.formula != "k1":
        return None
    if not late.to_go:
        return replace(estimator, kl=kl_term("k2-loss", late.beta))
    # In the reward, a linear baseline would scale the KL cost as it does the response's own reward.
    linear = advantage.structure.linear and advantage.structure.linear(size)
    return None if linear is None else replace(estimator, kl=kl_term("k1-reward", late.beta / linear[0]))


def _in_one_aggregation(bench: Bench, estimator: Estimator, model: Model, size: int) -> Estimator:
    """The default task's responses have one length, so a term averaged apart only has another weight."""
    length = make_task("default").language.length
    script = batches.build(bench.traits, [[length] * size], [np.arange(size).tolist()])

    def relative(how: str | None) -> float:
        return float(model.shares(script, how)[0, 0] / model.shares(script)[0, 0])

    kl = estimator.kl and replace(estimator.kl, beta=estimator.beta * relative(model.kl_apart))
    return replace(estimator, kl=kl, entropy_bonus=estimator.entropy_bonus * relative(model.entropy_apart))


def _rest(bench: Bench, estimator: Estimator, model: Model, size: int) -> tuple[Rest | None, list[str]]:
    own = model.late_kl.beta if model.late_kl else estimator.beta
    if model.late_kl is not None:
        if (twin := _with_late_kl(estimator, model.late_kl, size)) is None or not model.late_kl.beta:
            return None, ["The exact engine has no fixed point for a KL term placed as this one is."]
        estimator = twin
    if isinstance(estimator.kl, AbsoluteKl):
        return None, ["The exact engine has no fixed point for a KL term of this form."]
    if not estimator.beta and _feels_the_reference(bench):
        return None, ["Its KL term is too small to measure, so its fixed point is not known."]
    if not estimator.beta:
        return None, ["It has no KL term, so nothing holds it near the reference."]
    estimator = _in_one_aggregation(bench, estimator, model, size)
    try:
        row = fixed_point([estimator], "default", group_size=size).rows[-1]
    except Rl4llmError as reason:
        return None, [f"Its fixed point could not be worked out: {reason}."]
    at = f"At its own β of {own:g}"
    at += "" if np.isclose(own, estimator.beta) else f", which acts there as {estimator.beta:.3g},"
    if row.boundary:
        return None, [f"{at} nothing holds it: on the default task it runs on until tokens are ruled out."]
    if not row.converged or row.reward is None or row.kl_to_ref is None or row.kl_to_optimal is None:
        return None, [f"{at} its fixed point is not known: {row.note}."]
    to_ref, to_optimal = (each if each > _NO_KL else 0.0 for each in (row.kl_to_ref, row.kl_to_optimal))
    rest = Rest(estimator.beta, row.reward, to_ref, to_optimal)
    where = "at π*" if to_optimal <= min(1e-6, 1e-4 * to_ref) else f"{rest.kl_to_optimal:.2g} nats from π*"
    away = f"{to_ref:.3g}" if to_ref else f"under {_NO_KL:g}"
    return rest, [
        f"{at} it rests {where}, the best policy for that β, on the default "
        f"task: reward {rest.reward:.3g}, {away} nats from the reference."
    ]


def _feels_the_reference(bench: Bench) -> bool:
    if not bench.has(Feature.REF):
        return False
    quiet = batches.without_signal(bench.batch())
    moved = batches.shifted(quiet, ref=batches.noise(quiet, 0.5, 1))
    return not np.array_equal(bench.weights(moved), bench.weights(quiet), equal_nan=True)


def _listed(bench: Bench) -> Consequences:
    row, how = small_task.measured(bench)
    bias = Bias.of("small", row)
    return Consequences("the target itself", (how, _about(bias, row.rounding)), (bias,))


def _about(bias: Bias, rounding: float | None) -> str:
    """`rounding` bounds the figures' relative error."""
    where = f"On the {bias.task} task" + (", where lengths vary," if bias.task != "default" else "")
    if bias.scale == 0 and bias.cosine is None and bias.exact:
        return f"{where} its expected gradient is 0."
    if bias.scale is None or bias.cosine is None:
        return f"{where} its direction is not known: {bias.reason}."
    if bias.stderr is not None:
        scale, cosine = (
            f"{getattr(bias, key):.3f} ± {bias.stderr[key] or 0:.1g}" for key in ("scale", "cosine")
        )
        return (
            f"{where} sampling gives it a cosine of {cosine} with the true gradient, and a scale of {scale}."
        )
    angle = np.arccos(np.clip(bias.cosine, -1, 1))
    if angle > max(_ANGLE, 10 * (rounding or 0.0)):
        return f"{where} its expected gradient points {np.degrees(angle):.3g}° away from the true one."
    if abs(bias.scale - 1) < max(_SIZE, rounding or 0.0):
        return f"{where} it is unbiased."
    return f"{where} it follows the true gradient, scaled by {bias.scale:.3g}."


def _first_step(bench: Bench) -> Iterator[str]:
    if bench.traits.kind != "loss":
        return
    outcome = bench.run(bench.batch(lengths=((3,),)))
    size = float(np.abs(outcome.weights).sum())
    if outcome.loss is None or not size > 0:
        return
    if abs(outcome.loss) < 1e-5 * size:
        yield "Its loss is 0 at the first step while its gradient is not: that is normal."
    yield "The loss's value is no measure of progress, and may rise as it learns: watch the reward."


def _of_pairs(identity: Identity) -> Iterator[str]:
    if not identity.matches:
        yield "It is no known preference loss, and a loss on pairs has no policy gradient to be biased from."
    elif identity.matches[0].startswith("dpo(") and identity.matches[0].endswith(")"):
        beta = identity.constants["beta"]
        yield f"With Bradley–Terry labels on enough pairs it rests at π* for β = {beta:g}."
    else:
        yield "Unlike DPO's, its optimum under Bradley–Terry labels is in general not π*."
