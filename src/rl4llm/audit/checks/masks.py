"""What is masked must not reach the gradient: padding, wholly masked rows, and NaN under the mask.

Multiplying by the mask, as papers do, is right while masked slots hold ordinary numbers and every row has
a token. So what breaks only otherwise is an assumption, until those inputs are known to occur.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from rl4llm.audit.checks.invariance import drawn_difference, first_difference
from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import SINGLE_TURN, never, word_of
from rl4llm.audit.findings import STATUSES, Check, Skip, example, gap, moved, percent, scale
from rl4llm.audit.subject import LOSSES, TOLERANCE, Crash, Subject
from rl4llm.audit.trials import batches, draws
from rl4llm.losses.script import ROLES, Floats, Script
from rl4llm.losses.target import Feature

_WIDTH_CAUSE = (
    "A mean or a count runs over the padded width, as in `(x * mask).mean()` or "
    "`/ mask.shape[1]`. Divide by the mask's sum, or by a constant if a fixed length is meant."
)
_FAR_APART: tuple[dict[str, float], ...] = (
    {},
    {"current": -15.0, "old": 0.0, "ref": 0.0, "sampler": -15.0},
    {"current": 0.0, "old": -15.0, "ref": -15.0, "sampler": 0.0},
)
"""Log-probabilities of padding that would trip a threshold, yet overflow nothing."""


@check("padding.extra-columns", "ignores how much padding there is")
def extra_columns(subject: Subject) -> Check:
    if not subject.has(Feature.PADDING):
        return _longer_neighbour(subject)
    change = "two more columns of padding"
    widen = partial(batches.padded, columns=2)
    found = first_difference(subject, widen, change) or drawn_difference(subject, widen, change)
    if found is None:
        return Check("pass", f"{change} change nothing")
    return replace(found.failure(f"with {change}", _WIDTH_CAUSE), figures={"scale": found.scale})


def _longer_neighbour(subject: Subject) -> Check:
    """For a target that pads by itself: lengthen another group's longest row, at equal tokens."""
    if not subject.has(Feature.LOGITS) or subject.has(Feature.PACKED):
        subject.need(Feature.PADDING)

    def beside(*others: int) -> tuple[Script, Floats]:
        script = subject.batch(4, lengths=((2, 3), *((n,) for n in others)), width=9, probability=0.3)
        rows = np.flatnonzero(script.group_ids == 0)
        return script.take(rows), subject.weights(script)[rows]

    def apart(a: Floats, b: Floats) -> float:
        return gap(np.sort(a, axis=None), np.sort(b, axis=None))

    (_, expected), (wide, got) = beside(5, 5, 5), beside(5, 8, 2)
    if not expected.any():
        raise Skip("it has no gradient to compare with")
    if (size := apart(got, expected)) <= TOLERANCE:
        return Check("pass", "the padding that a longer row forces on the others changes nothing")
    if size < 5 * apart(beside(8, 8, 2)[1], beside(8, 5, 5)[1]):
        raise Skip("other groups' lengths reach its gradient at any width, through a statistic of the batch")
    shown = example("beside groups of lengths 5, 8 and 2, against 5, 5 and 5", wide, got, expected)
    summary = f"when another group's rows force more padding the gradient {moved(size)}"
    return Check("fail", summary, _WIDTH_CAUSE, size, shown)


@check("padding.masked-values", "ignores what masked slots hold", needs=[Feature.JUNK])
def masked_values(subject: Subject) -> Check:
    cause = (
        "A sum, mean, extreme or normaliser along the row is taken before the mask is applied: look at "
        "sequence log-ratios, KL sums, whitening and the value after a response's last token."
    )
    if subject.has(Feature.VALUES) and not subject.traits.trainer and subject.declared.padding is None:
        cause += " If your rows are padded on the left, say so with --padding left."
    changes, what = [partial(_with_junk, fixed=fixed) for fixed in _FAR_APART], "junk in the masked slots"
    searches = [partial(first_difference, subject, change, what) for change in changes]
    for search in (*searches, partial(drawn_difference, subject, changes[0], what)):
        if (found := search()) is not None:
            return found.failure("with other finite values in masked slots", cause)
    return Check("pass", "what masked slots hold changes nothing")


def _with_junk(script: Script, fixed: dict[str, float]) -> Script:
    rng = np.random.default_rng(5)
    junk = {role: rng.uniform(-4, -0.2, script.mask.shape) for role in (*ROLES, "teacher")}
    names = ("values", "entropies", "token_advantages", "returns", "old_values")
    others = {name: rng.uniform(1, 3, script.mask.shape) for name in names}
    others |= {role: np.full(script.mask.shape, value) for role, value in fixed.items()}
    scrambled = batches.normalised(rng.normal(size=script.tables["current"].shape))
    tables = {r: np.where(script.mask[..., None], t, scrambled) for r, t in script.tables.items()}
    return script.but(junk={**junk, **others}, tables=tables)


@check("padding.masked-gradient", "does not train the padding", kinds=LOSSES)
def masked_gradient(subject: Subject) -> Check:
    if subject.has(Feature.PACKED):
        subject.need(Feature.PADDING)
    subject.need_weights()
    for script in subject.small_batches():
        for condition, staged in subject.conditions(script):
            staged = _with_junk(staged, {}) if subject.has(Feature.JUNK) else staged
            outcome = subject.run(staged)
            gradient = np.nan_to_num(outcome.gradient(staged))
            leak = float(np.linalg.norm(gradient[~staged.mask]))
            if leak > 1e-6 * np.linalg.norm(gradient):
                size = leak / float(np.linalg.norm(gradient))
                expected = np.where(staged.mask, outcome.weights, 0.0)
                return Check(
                    "fail",
                    f"padding is trained on: it has {percent(size)} of the gradient's norm",
                    "One term of the loss is not multiplied by the mask, or the mask is wrong.",
                    size,
                    example(f"padded rows, {condition}", staged, outcome.weights, expected),
                )
    if not subject.gradient(subject.batch())[0].any():
        raise Skip("it has no gradient anywhere")
    return Check("pass", "no gradient reaches the padding")


Term = Callable[[Script], tuple[Floats, Floats]]
"""One term's whole gradient, and its token weights."""


def _pair(subject: Subject, groups: int = 1) -> tuple[Script, Script]:
    """Groups alone, and followed by as many wholly masked ones, which leaves their advantages be."""
    subject.need_kind("loss", "critic", "distillation")
    subject.need(Feature.MASKED_ROWS)
    both = subject.batch(2 * groups, 2, lengths=((2, 3),))
    kept = both.group_ids < groups
    return both.take(np.flatnonzero(kept)), both.but(mask=both.mask & kept[:, None])


@check("masked-rows.finite", "stays finite beside a wholly masked row", about="masked-rows")
def finite(subject: Subject) -> Check:
    _, both = _pair(subject)
    for condition, script in subject.conditions(both):
        outcome = subject.run(script)
        if not np.isfinite(outcome.gradient(script)).all():
            return Check(
                "assumes",
                "a wholly masked row makes the gradient NaN",
                "A row's sum is divided by its length of 0. Clamp the length to at least 1 if rows "
                "can be masked out, as truncated responses often are.",
                example=example(f"a masked group, {condition}", script, outcome.weights),
            )
    return Check("pass", "the gradient stays finite")


@check(
    "masked-rows.trained",
    "gives a wholly masked row no gradient, though it keeps its advantage",
    about="masked-rows",
)
def trained(subject: Subject) -> Check:
    """A filter that runs after the advantages clears a row's mask, and leaves its advantage."""
    _, both = _pair(subject)
    subject.need_weights()
    gone = ~both.mask.any(1)
    for condition, script in subject.conditions(both):
        if subject.has(Feature.JUNK):
            script = script.but(junk={"token_advantages": script.advantages[:, None] * script.present})
        outcome = subject.run(script)
        gradient = np.nan_to_num(outcome.gradient(script))
        leak, whole = (float(np.linalg.norm(x)) for x in (gradient[gone], gradient))
        if leak > 1e-6 * whole:
            description = f"a group masked out after its advantages were worked out, {condition}"
            return Check(
                "fail",
                f"wholly masked rows are trained on, with {percent(leak / whole)} of the gradient's norm",
                "The loss is not multiplied by the final mask. It trusts a masked row's advantage to be 0, "
                "or uses the mask as it was before rows were filtered.",
                leak / whole,
                example(description, script, outcome.weights, np.where(script.mask, outcome.weights, 0.0)),
            )
    return Check("pass", "a row that is masked out has no gradient, though it keeps its advantage")


@check("masked-rows.counted", "leaves a wholly masked row out of a token mean", about="masked-rows")
def counted(subject: Subject) -> Check:
    def side_terms(script: Script) -> tuple[Floats, Floats]:
        return subject.gradient(batches.shifted(batches.without_signal(script), ref=-0.3))

    def signal(script: Script) -> tuple[Floats, Floats]:
        return subject.signal_gradient(script), subject.signal(script)

    found = [_of_term(subject, signal, "gradient")]
    if subject.has_side_terms:
        with suppress(Skip):
            found.append(_of_term(subject, side_terms, "KL or entropy gradient"))
    return min(found, key=lambda check: STATUSES.index(check.status))


def _of_term(subject: Subject, term: Term, name: str) -> Check:
    alone, both = _pair(subject)
    (before, expected), (after, got) = term(alone), term(both)
    if not np.isfinite(after).all() or not before.any():
        raise Skip("it has no finite, non-zero gradient to compare with")
    size = gap(after[: alone.rows], before)
    if size <= TOLERANCE:
        return Check("pass", "wholly masked rows change nothing")
    shown = example("a masked group added", both, got, np.pad(expected, ((0, alone.rows), (0, 0))))
    figures = {"scale": scale(after[: alone.rows], before)}
    summary = f"with half the rows wholly masked the others' {name} {moved(size)}"
    if _takes_token_mean(subject, term) and not _is_batch_statistic(subject, term):
        cause = (
            "The token mean's denominator counts masked rows, for example by clamping each row's "
            "length to 1 or by counting tokens before rows are masked out."
        )
        return Check("fail", summary, cause, size, shown, figures)
    if subject.coupled and not subject.traits.trainer:
        cause = "Masked rows count in a statistic of the batch, such as the deviation that whitening takes."
        meant = subject.occurs("masked-rows") and not subject.declared.strict
        return Check("warn" if meant else "assumes", summary, cause, size, shown, figures)
    summary = f"masked rows count in a mean over rows or in a statistic, by design: {summary}"
    return Check("pass", summary, figures=figures)


def _takes_token_mean(subject: Subject, term: Term) -> bool:
    """Whether a group's weights fall as one over the batch's tokens when others' responses grow."""
    # The last group holds the width, for a target that pads by itself.
    short, long = (
        subject.batch(5, 2, lengths=((2,), (n,), (n,), (n,), (8,)), width=9, probability=0.3) for n in (2, 8)
    )
    first = short.group_ids == 0
    before, after = (float(np.linalg.norm(term(script)[0][first])) for script in (short, long))
    return after < 0.6 * before


def _is_batch_statistic(subject: Subject, term: Term) -> bool:
    """Whether the change fades in a large batch whose masked rows have the same rewards as the rest."""
    if not subject.coupled:
        return False
    alone, both = _pair(subject, -(-16 // subject.size(2)))
    return subject.traits.trainer or gap(term(both)[0][: alone.rows], term(alone)[0]) < 0.1


Trials = dict[str, dict[str, float]]
"""For each trial's name, what the masked slots of which arrays hold."""
_NAN_CAUSE = (
    "The mask is applied by multiplying, or after exp(), and 0 times NaN or infinity is NaN, in the "
    "backward pass too. Replace masked inputs first: `torch.where(mask > 0, log_ratio, 0.0)`."
)


@check("non-finite.nan-under-mask", "survives NaN under the mask", about="non-finite")
def nan(subject: Subject) -> Check:
    return _survives(subject, _nans(subject), "NaN under the mask changes nothing")


def _nans(subject: Subject) -> Trials:
    subject.need(Feature.JUNK)
    takes = {
        "old_logprobs": ("old", Feature.OLD),
        "ref_logprobs": ("ref", Feature.REF),
        "sampler_logprobs": ("sampler", Feature.SAMPLER),
        "values": ("values", Feature.VALUES),
        "old_values": ("old_values", Feature.OLD_VALUES),
        "returns": ("returns", Feature.RETURNS),
        "teacher_logprobs": ("teacher", Feature.TEACHER),
    }
    trials = {f"NaN in {name}": {key: np.nan} for name, (key, f) in takes.items() if subject.has(f)}
    if subject.traits.kind != "advantage" and not subject.has(Feature.LOGITS):
        rest = ("current", "entropies", "token_advantages")
        trials["NaN in logprobs, entropies or token_advantages"] = dict.fromkeys(rest, np.nan)
    return trials


@check(
    "non-finite.overflow-under-mask",
    "survives a huge log-ratio under the mask",
    needs=[Feature.JUNK, (Feature.OLD, Feature.REF, Feature.SAMPLER)],
    about="non-finite",
)
def overflow(subject: Subject) -> Check:
    return _survives(subject, _overflows(subject), "huge log-ratios under the mask change nothing")


def _overflows(subject: Subject) -> Trials:
    """exp(200) overflows float32, in which models train; exp(800) stands in for it in float64."""
    trials: Trials = {}
    for size in (200, 800):
        trials[f"a log-ratio of {size} to the old policy"] = {"old": -size, "sampler": -size}
        trials[f"a log-ratio of {size} to the sampler"] = {"sampler": -size}
        trials[f"a log-ratio of {size} to the reference"] = {"ref": -size}
        if not subject.has(Feature.LOGITS):
            trials[f"a log-ratio of -{size}"] = {"current": -size}
    return trials


@check("non-finite.loss-value", "has a finite value wherever its gradient is finite", kinds=LOSSES)
def loss_value(subject: Subject) -> Check:
    """The value is what a run logs, and what a guard against NaN looks at before it skips a step."""
    plain = _script(subject)
    if subject.run(plain).loss is None:
        raise Skip("it reports no loss")
    staged: list[tuple[str, Script, str | None]] = [("an ordinary batch", plain, None)]
    if subject.has(Feature.JUNK) and never("non-finite") not in subject.declared.flags:
        trials = _nans(subject) | _overflows(subject)
        staged += [(f"{k} under the mask", _with(plain, x), never("non-finite")) for k, x in trials.items()]
    if subject.has(Feature.MASKED_ROWS) and subject.traits.kind != "pairs":
        both = subject.batch(2, 2, lengths=((2, 3),))
        emptied = both.but(mask=both.mask & (both.group_ids == 0)[:, None])
        staged.append(("a wholly masked row", emptied, never("masked-rows")))
    staged = [each for each in staged if each[2] not in subject.declared.flags]
    staged.sort(key=lambda each: each[2] is not None and subject.occurs(word_of(each[2])) is None)
    for name, script, unless in staged:
        with suppress(Crash, Skip):  # the checks of the gradient report those
            outcome = subject.run(script)
            if not np.isfinite(outcome.loss or 0.0) and np.isfinite(outcome.gradient(script)).all():
                summary = f"{name} makes the loss {outcome.loss}, though its gradient is finite"
                cause = (
                    "A masked slot or a detached term enters the value: 0 times NaN is NaN. The logs are "
                    "then useless, and a guard against NaN skips the step. Select with `torch.where`."
                )
                return Check(
                    "assumes" if unless else "fail",
                    summary,
                    cause,
                    None,
                    example(name, script, outcome.weights),
                    unless=unless,
                )
    return Check("pass", "its value is finite wherever its gradient is")


@check("non-finite.drawn-batches", "has a finite gradient on finite inputs, such as a response of one token")
def drawn_batches(subject: Subject) -> Check:
    """Tied rewards and wholly masked rows have checks of their own, and are left out."""
    if subject.traits.trainer:
        raise Skip("a trainer's steps are too slow to search")

    def overflows(drawn: Script) -> Check | None:
        script = drawn
        if subject.traits.kind != "pairs":
            script = batches.with_rewards(drawn, np.linspace(1, 0, drawn.rows))
        gradient, weights = subject.gradient(script)
        if np.isfinite(gradient).all() or not script.mask.any(1).all():
            return None
        cause = (
            "A deviation is taken over one token, a root or a log meets 0, or a long response's "
            "log-ratios overflow when summed."
        )
        shown = example(draws.describe(script), script, weights)
        unless = SINGLE_TURN if draws.has_holes(script) else None
        return Check(
            "assumes" if unless else "warn",
            "finite inputs make the gradient NaN",
            cause,
            None,
            shown,
            unless=unless,
        )

    return draws.search(subject, overflows) or Check("pass", "its gradient is finite on every drawn batch")


def _script(subject: Subject) -> Script:
    small = next(subject.small_batches())
    if subject.has(Feature.PACKED) and subject.has(Feature.HOLES):
        small = batches.holed(small, (0,))
    return next(subject.conditions(small))[1].but(float32=subject.takes_float32)


def _with(script: Script, values: dict[str, float]) -> Script:
    return script.but(junk={name: np.full(script.mask.shape, x) for name, x in values.items()})


def _survives(subject: Subject, trials: Trials, passed: str) -> Check:
    if not trials:
        raise Skip("it is given nothing that has masked slots")
    script = _script(subject)
    before, expected = subject.gradient(script)
    if not np.isfinite(before).all():
        raise Skip("its gradient is not finite to begin with")
    for name, values in trials.items():
        staged = _with(script, values)
        outcome = subject.run(staged)
        gradient = outcome.gradient(staged)
        if subject.traits.kind == "advantage":  # a loss masks what it returns for padding
            gradient = np.where(script.mask[..., None], gradient, 0.0)
        if not np.isfinite(gradient).all():
            shown = example(f"{name} under the mask", staged, outcome.weights, expected)
            return Check("assumes", f"{name} under the mask makes the gradient NaN", _NAN_CAUSE, None, shown)
        if (size := gap(gradient[script.mask], before[script.mask])) > 1e-3:
            shown = example(f"{name} under the mask", staged, outcome.weights, expected)
            cause = "Masked slots enter a sum along the row or over the batch."
            return Check("assumes", f"{name} under the mask changes the gradient", cause, size, shown)
    return Check("pass", passed)
