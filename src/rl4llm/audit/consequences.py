"""What training with the target does: its bias, its variance, and where it comes to rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from rl4llm.analyses import verdicts
from rl4llm.analyses.comparison import Comparison, Row, compare
from rl4llm.analyses.fixed_points import fixed_point
from rl4llm.audit import small_task
from rl4llm.audit.findings import Skip
from rl4llm.audit.identity import naming
from rl4llm.audit.identity.extras import AbsoluteKl, LateKl, Rescaled
from rl4llm.audit.identity.model import BY_LONGEST, Identity, Model
from rl4llm.audit.subject import Crash, Subject
from rl4llm.audit.trials import batches
from rl4llm.errors import Rl4llmError
from rl4llm.estimators.advantages.group import Centred
from rl4llm.estimators.aggregations import aggregation
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.kl import kl_term
from rl4llm.estimators.ratios.base import NO_RATIO
from rl4llm.losses.target import Feature
from rl4llm.report.document import figure
from rl4llm.tasks.catalogue import make_task

_LARGEST_GROUP = 16
"""Keeps the exact sums over groups to a second or two."""


# A smaller KL is what rounding leaves of 0.
_NO_KL = 1e-12


@dataclass(frozen=True)
class Bias:
    """Against the true gradient, on policy, with the figures that `rl4llm compare` defines.

    Attributes:
        task: "default", "eos", or "small", a task of four responses on which the code itself was run.
        group_size: the responses in each group.
        scale: how far its expected gradient goes along the true one; 1 if it is unbiased.
        cosine: between its expected gradient and the true one.
        variance: of one group's gradient.
        useful_snr: the squared signal along the true gradient, over the variance.
        exact: whether the figures are exact, and not sampled.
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
    """The fixed point on the default task, as the mean over its prompts.

    Attributes:
        beta: the weight with which its KL term acts there.
        reward: the mean reward at rest.
        kl_to_ref: the KL from there to the reference, in nats.
        kl_to_optimal: the KL to π*, the best policy for that β.
    """

    beta: float
    reward: float
    kl_to_ref: float
    kl_to_optimal: float


@dataclass(frozen=True)
class Consequences:
    """What training with the target does, on policy and in a large batch, with groups of at most 16.

    Attributes:
        source: "exact engine" for an identified loss, "the target itself", "closed form" or "none".
        sentences: the figures in words, and what they assume.
        bias: a row for each task.
        fixed_point: where it comes to rest at its own β, if it has one.
    """

    source: str
    sentences: tuple[str, ...]
    bias: tuple[Bias, ...] = ()
    fixed_point: Rest | None = None


def consequences(
    subject: Subject, identity: Identity, model: Model | None, as_written: Subject | None = None
) -> Consequences:
    """Without a model the code itself is run, `as_written` if the subject is a view of it."""
    try:
        if subject.traits.kind == "pairs":
            found = Consequences("closed form", tuple(_of_pairs(identity)))
        elif model is not None and _summable(model):
            found = _exact(subject, model)
            if not identity.matches and found.source == "exact engine":
                note = "On policy it equals the nearest composition, and these figures are on policy."
                found = replace(found, sentences=(note, *found.sentences))
        else:
            found = _listed(as_written or subject)
        return replace(found, sentences=(*found.sentences, *_first_step(subject)))
    except (Skip, Crash) as reason:
        cause = f"it raised {reason}" if isinstance(reason, Crash) else reason
        return Consequences("none", (f"Its bias and variance could not be worked out: {cause}.",))


def _summable(model: Model) -> bool:
    """Whether the engine can sum over the default task's groups for it."""
    separable = replace(model, late_kl=None).whole.advantage.structure.separable
    return separable and model.scaling != BY_LONGEST


def _exact(subject: Subject, model: Model) -> Consequences:
    traits = subject.traits
    size = min(traits.trained_group_size or traits.group_size or 8, _LARGEST_GROUP)
    # In a large batch, the share of rewards that are not 0 is a constant: the task's pass rate.
    rescaled = isinstance(model.estimator.advantage, Rescaled)
    estimator, assumed = _trainable(model.having(advantage=Centred()) if rescaled else model)
    size = max(size, estimator.min_group)
    if naming.aggregation_of(model) == "max-length":
        assumed.append("These figures take its divisor for a longest length, and use each task's own.")
    estimator = replace(estimator, aggregation=aggregation(naming.aggregation_of(model)))
    factor = naming.own_scale(model) * (size if model.scaling in ("rows", "group size") else 1)
    plain = replace(estimator, kl=None, entropy_bonus=0.0)
    try:
        compared = {task: compare([plain], task, group_size=size) for task in ("default", "eos")}
    except Rl4llmError:
        return _listed(subject)
    factors = {
        task: factor / each.rows[-1].pass_rate if rescaled else factor for task, each in compared.items()
    }
    bias = tuple(Bias.of(task, each.rows[-1], factors[task]) for task, each in compared.items())
    about = [_about(each, compared[each.task], factors[each.task]) for each in bias]
    rest, resting = _rest(subject, estimator, model, size) if factor > 0 else (None, [])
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
    if model.one_group:
        return _over_the_batch(estimator), []
    return estimator, []


def _over_the_batch(estimator: Estimator) -> Estimator:
    """A baseline that the whole batch shares is, in a large one, the mean over all prompts."""
    return replace(estimator, advantage=CATALOGUE["other-prompts"].build().advantage)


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


def _in_one_aggregation(subject: Subject, estimator: Estimator, model: Model, size: int) -> Estimator:
    """The default task's responses have one length, so a term averaged apart only has another weight."""
    length = make_task("default").language.length
    script = batches.build(subject.traits, [[length] * size], [np.arange(size).tolist()])

    def relative(how: str | None) -> float:
        return float(model.shares(script, how)[0, 0] / model.shares(script)[0, 0])

    kl = estimator.kl and replace(estimator.kl, beta=estimator.beta * relative(model.kl_apart))
    return replace(estimator, kl=kl, entropy_bonus=estimator.entropy_bonus * relative(model.entropy_apart))


def _rest(subject: Subject, estimator: Estimator, model: Model, size: int) -> tuple[Rest | None, list[str]]:
    own = model.late_kl.beta if model.late_kl else estimator.beta
    if model.late_kl is not None:
        if (twin := _with_late_kl(estimator, model.late_kl, size)) is None or not model.late_kl.beta:
            return None, ["The exact engine has no fixed point for a KL term placed as this one is."]
        estimator = twin
    if isinstance(estimator.kl, AbsoluteKl):
        return None, ["The exact engine has no fixed point for a KL term of this form."]
    if not estimator.beta and _feels_the_reference(subject):
        return None, ["Its KL term is too small to measure, so its fixed point is not known."]
    if not estimator.beta:
        return None, ["It has no KL term, so nothing holds it near the reference."]
    if isinstance(model.estimator.advantage, Rescaled):
        return None, ["The exact engine has no fixed point for a divisor that moves with the pass rate."]
    estimator = _in_one_aggregation(subject, estimator, model, size)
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


def _feels_the_reference(subject: Subject) -> bool:
    if not subject.has(Feature.REF):
        return False
    quiet = batches.without_signal(subject.batch())
    moved = batches.shifted(quiet, ref=batches.noise(quiet, 0.5, 1))
    return not np.array_equal(subject.weights(moved), subject.weights(quiet), equal_nan=True)


def _listed(subject: Subject) -> Consequences:
    compared, how = small_task.measured(subject)
    bias = Bias.of("small", compared.rows[-1])
    return Consequences("the target itself", (how, _about(bias, compared)), (bias,))


def _about(bias: Bias, compared: Comparison, factor: float = 1.0) -> str:
    """In the words and figures that `compare` gives for `factor` times this estimator."""
    where = f"On the {bias.task} task" + ", where lengths vary" * (bias.task != "default")
    if bias.scale is None or (bias.cosine is None and bias.scale):
        return f"{where}, its direction is not known: {bias.reason}."

    def times(row: Row) -> Row:
        scaled = Bias.of(bias.task, row, factor)
        stderr = row.stderr and {**row.stderr, **(scaled.stderr or {})}
        return replace(row, scale=scaled.scale, cosine=scaled.cosine, stderr=stderr)

    cell = compared.cells[-1]
    words = verdicts.bias(replace(cell, rows=tuple(map(times, cell.rows))))
    errors = bias.stderr or {}
    scale, cosine = figure(bias.scale, errors.get("scale")), figure(bias.cosine, errors.get("cosine"), 4)
    return f"{where}: {words}. Over all prompts, scale {scale} and cosine {cosine}."


def _first_step(subject: Subject) -> Iterator[str]:
    if subject.traits.kind != "loss":
        return
    outcome = subject.run(subject.batch(lengths=((3,),)))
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
