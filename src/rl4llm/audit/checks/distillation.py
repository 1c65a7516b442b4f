"""A distillation loss must pull the student towards the teacher, along some divergence, and rest there.

The student makes one choice among four tokens. A loss on sampled tokens is averaged as the student
would sample them, so it and a loss on whole distributions are read in the same way.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from rl4llm.audit.checks.registry import check
from rl4llm.audit.findings import Check, Example, Skip, cosine, example, gap, percent
from rl4llm.audit.subject import TOLERANCE, Crash, Subject, remembered
from rl4llm.audit.trials import batches, divergences
from rl4llm.errors import Rl4llmError
from rl4llm.losses.script import Floats, Script
from rl4llm.losses.target import Feature

_PAIRS = np.array(
    [
        [[0.7, 0.1, 0.15, 0.05], [0.1, 0.6, 0.05, 0.25]],
        [[0.2, 0.3, 0.4, 0.1], [0.45, 0.15, 0.1, 0.3]],
        [[0.06, 0.5, 0.14, 0.3], [0.3, 0.2, 0.42, 0.08]],
        [[0.35, 0.25, 0.12, 0.28], [0.05, 0.1, 0.7, 0.15]],
    ]
)
"""A student's chances, then a teacher's."""
_JSD = (
    "The Jensen-Shannon divergence is β KL(teacher‖M) + (1 - β) KL(student‖M) with "
    "M = β teacher + (1 - β) student."
)


@dataclass(frozen=True)
class _Measured:
    scripts: list[Script]
    pushes: Floats
    """The expected gradient, less what it is when the teacher equals the student."""
    at_teacher: Floats
    divergence: divergences.Divergence | None


def _taught(script: Script, table: Floats) -> Script:
    return script.but(extras={"teacher": table})


@remembered
def measured(subject: Subject) -> _Measured:
    subject.need(Feature.TEACHER)
    subject.need_kind("distillation", "loss")
    alone = [subject.one_choice(student) for student, _ in _PAIRS]
    scripts = [_taught(s, batches.choosing(s, pair[1])) for s, pair in zip(alone, _PAIRS, strict=True)]
    at_teacher = np.array([subject.expected_push(script) for script in alone])
    pushes = np.array([subject.expected_push(script) for script in scripts]) - np.nan_to_num(at_teacher)
    students = np.array([script.tables["current"][0, 0] for script in scripts])
    teachers = np.array([script.teacher()[0, 0] for script in scripts])
    return _Measured(scripts, pushes, at_teacher, divergences.identify(students, teachers, pushes))


@check(
    "distillation.divergence",
    "pulls the student towards the teacher and rests there; the check names the divergence",
)
def divergence(subject: Subject) -> Check:
    found = measured(subject)
    script = found.scripts[0]
    shown = example(
        f"a student at {_PAIRS[0, 0].tolist()} and a teacher at {_PAIRS[0, 1].tolist()}",
        script,
        subject.weights(script),
    )
    finding = _no_pull(subject, found, shown) or _restless(subject, found, shown)
    if finding is not None:
        return finding
    named = found.divergence
    if named is None:
        summary = "it pulls the student towards the teacher, along no divergence that the audit knows"
        return Check("pass", summary, figures={"divergence": None})
    figures: dict[str, float | str | None] = {
        "divergence": named.name,
        "temperature": round(named.temperature, 3),
    }
    figures["beta"] = float(f"{named.weights[0]:.3g}") if named.weights else None
    summary, exchanged = f"it follows {named}", f"{_JSD} Here the mixture's two weights are exchanged."
    if named.name == "mismatched-jsd":
        summary = f"it is no Jensen-Shannon divergence: {summary}"
        if _is_exchanged(named):
            return Check("fail", summary, exchanged, None, shown, figures)
        return Check("warn", summary, f"{_JSD} Here the mixture has other weights.", None, shown, figures)
    # The exchange does nothing at β = 0.5, and near 0 or 1 it leaves a skewed KL.
    if named.name.startswith(("jsd", "skew")) and (option := _exchanging_option(subject)) is not None:
        summary += f", and at another {option} no Jensen-Shannon divergence"
        return Check("warn" if named.name == "jsd" else "fail", summary, exchanged, None, shown, figures)
    return Check("pass", summary, figures=figures)


def _is_exchanged(named: divergences.Divergence | None) -> bool:
    return named is not None and named.name == "mismatched-jsd" and abs(sum(named.weights) - 1) < 0.01


def _exchanging_option(subject: Subject) -> str | None:
    for option in subject.target.options():
        for variant in option.variants[:2]:
            with suppress(Crash, Skip, Rl4llmError):
                if _is_exchanged(measured(Subject(variant())).divergence):
                    return option.name
    return None


def _no_pull(subject: Subject, found: _Measured, shown: Example) -> Check | None:
    if not np.isfinite(found.pushes).all():
        if subject.traits.kind == "loss":
            raise Skip("without advantages its gradient is not finite")
        cause = "A log is taken of a log-probability, as by `F.kl_div` without `log_target=True`."
        return Check("fail", "its gradient is not finite", cause, None, shown)
    script = found.scripts[0]
    typical = np.linalg.norm(subject.gradient(script)[0][:, 0], axis=-1).mean()
    if not np.linalg.norm(found.pushes[0]) > 1e-4 * typical + 1e-12:
        if (
            subject.traits.kind == "loss"
            and subject.run(script).loss == subject.run(subject.one_choice(_PAIRS[0, 0])).loss
        ):
            raise Skip("without advantages neither its loss nor its gradient depends on the teacher")
        cause = (
            "The student is detached, the teacher stands where `F.kl_div` wants the student, or the loss is "
            "log student - log teacher of sampled tokens, whose gradient holds no teacher and averages to 0."
        )
        return Check("fail", "its expected gradient does not respond to the teacher", cause, 1.0, shown)
    towards = np.array([np.exp(s.teacher()[0, 0]) - np.exp(s.tables["current"][0, 0]) for s in found.scripts])
    if found.divergence is None and cosine(found.pushes, towards) < 0:
        cause = "The sign is wrong, or the log-ratio is the wrong way round."
        return Check("fail", "it pushes the student away from the teacher", cause, 2.0, shown)
    return None


def _restless(subject: Subject, found: _Measured, shown: Example) -> Check | None:
    """A finding if a student that equals its teacher is moved on, by anything but an entropy bonus."""
    size = float(np.linalg.norm(np.nan_to_num(found.at_teacher)) / np.linalg.norm(found.pushes))
    entropy = np.array([script.entropy_gradients()[0, 0] for script in found.scripts])
    if subject.traits.kind == "loss" or size < TOLERANCE or cosine(found.at_teacher, entropy) > 1 - 1e-6:
        return None
    milder = _taught(found.scripts[0], batches.choosing(found.scripts[0], (_PAIRS[0, 0] + 0.25) / 2))
    if gap(subject.expected_push(milder), found.at_teacher[0]) < 1e-6:
        return Check("pass", "it follows the teacher's likeliest token", figures={"divergence": None})
    summary = f"a student that equals its teacher is still moved, by {percent(size)} of a usual gradient"
    two_tokens = subject.expected_push(subject.one_choice(np.array([0.75, 0.25])))
    if np.linalg.norm(two_tokens) < TOLERANCE * np.linalg.norm(found.pushes[0]):
        cause = "It keeps only the likeliest tokens and does not renormalise them, which may be the design."
        return Check("warn", summary, cause, size, shown)
    return Check(
        "fail" if size > 0.05 else "warn",
        summary,
        "The two are not normalised alike: a temperature or a softmax is applied to one of them only, "
        "or sampled tokens are weighted by their probability once more.",
        size,
        shown,
    )


@check(
    "distillation.alignment",
    "compares student and teacher at the same position",
    kinds=("distillation", "loss"),
    needs=[Feature.TEACHER],
)
def alignment(subject: Subject) -> Check:
    """Move the teacher at one position: if any gradient responds, that position's must."""
    script = subject.batch(1, 2, lengths=((5,),), probability=0.3)
    table = script.teacher().copy()
    table[0, 2] = batches.normalised(
        table[0, 2] + np.linspace(-1, 1, script.vocab) + (np.arange(script.vocab) == script.token_ids[0, 2])
    )
    (before, expected), (after, got) = subject.gradient(script), subject.gradient(_taught(script, table))
    change = np.linalg.norm(after - before, axis=-1)
    if not change.max() > 1e-5 * np.abs(before).max():
        raise Skip("the teacher does not move its gradient")
    if change[0, 2] >= 0.01 * change.max():
        return Check("pass", "the teacher acts on the student at its own position")
    row, token = np.unravel_index(np.argmax(change), change.shape)
    return Check(
        "fail",
        f"the teacher at row 0, token 2 acts on row {row}, token {token}",
        "One model's output is shifted by a position, or reordered, and the other's is not.",
        gap(after, before),
        example("the teacher changed at row 0, token 2", script, got, expected),
    )
