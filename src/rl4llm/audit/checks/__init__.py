"""The checks, and how what one finds becomes its status. Every module in this folder is picked up."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules

import numpy as np

from rl4llm.audit.checks.registry import ENTRIES, FAMILIES, Entry
from rl4llm.audit.declared import never, word_of
from rl4llm.audit.findings import FINDINGS, Check, Skip, example, percent
from rl4llm.audit.subject import Crash, Subject
from rl4llm.audit.trials.draws import has_holes
from rl4llm.audit.untrained import as_designed
from rl4llm.losses.script import Script
from rl4llm.losses.target import INPUTS

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

CHECKS: dict[str, Entry] = {
    entry.id: entry for entry in sorted(ENTRIES, key=lambda x: [*FAMILIES, x.family].index(x.family))
}
"""Every check by its id, in the report's order."""
_BEYOND_NOISE = 5


def run_check(subject: Subject, name: str) -> Check:
    """One check's result, in the light of what the user has declared and accepted."""
    entry, declared = CHECKS[name], subject.declared
    about = entry.about and never(entry.about)
    result = Check("skipped", "", unless=about) if about in declared.flags else _found(subject, entry)
    if result.status in FINDINGS:
        result = replace(result, unless=result.unless or about)
    if result.unless in declared.flags:
        result = Check("skipped", f"{result.unless} rules this out")
    if result.status == "assumes":
        word = word_of(str(result.unless))
        if (evidence := subject.occurs(word)) is None:
            result = replace(result, assumption=INPUTS[word])
        else:
            result = replace(result, status="fail", occurs=evidence)
    if result.status in FINDINGS and (reason := declared.reason_for(name)) is not None:
        result = replace(result, status="accepted", reason=reason, assumption=None)
    return replace(result, id=name, kind=entry.kind)


def _found(subject: Subject, entry: Entry) -> Check:
    """With a fixed seed, code that draws at random seems to care for order. So it is tried over draws."""
    subject = subject if entry.as_written else as_designed(subject)
    result = _attempt(subject, entry)
    unless = result.unless or (entry.about and never(entry.about))
    idle = result.status == "assumes" and not subject.occurs(word_of(str(unless)))
    if result.status not in FINDINGS or idle or (target := subject.target.over_draws()) is None:
        return result
    steady = Subject(target, subject.declared)
    steady.reference = subject.reference
    result = _attempt(steady, entry)
    if result.status in FINDINGS and result.size is not None and result.size < _BEYOND_NOISE * steady.noise:
        return Check(
            "skipped", f"its gradient is random, and the noise of {percent(steady.noise)} hides this"
        )
    return result


def _attempt(subject: Subject, entry: Entry) -> Check:
    try:
        with np.errstate(all="ignore"):
            return entry.run(subject)
    except Skip as reason:
        return Check("skipped", str(reason))
    except Crash as crash:
        shown = example("the batch on which it crashed", crash.script, np.zeros((crash.script.rows, 0)))
        if (word := _unusual(crash.script)) is None:
            return Check("error", f"it raised {crash}", example=shown)
        return Check("assumes", f"it raised {crash}", example=shown, unless=never(word))


def _unusual(script: Script) -> str | None:
    """An input in this batch that code may rightly refuse."""
    found = {
        "non-finite": any(not (np.abs(junk) < 100).all() for junk in script.junk.values()),
        "missing-rewards": np.isnan(script.rewards).any(),
        "masked-rows": not script.mask.any(1).all(),
        "uneven-groups": np.ptp(np.bincount(script.group_ids)) > 0,
        "multi-turn": has_holes(script),
    }
    return next((word for word, present in found.items() if present), None)
