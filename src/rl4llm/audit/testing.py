"""The audit in a trainer's own test suite: one pytest item for each check."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import pytest

from rl4llm.audit.checks import CHECKS
from rl4llm.audit.findings import Check
from rl4llm.audit.report import AuditReport
from rl4llm.audit.run import Auditable, audit, is_trainer
from rl4llm.audit.sentences import example_table
from rl4llm.errors import Rl4llmError, UsageError, unknown

__all__ = ["AuditWarning", "parametrize_with_checks"]


class AuditWarning(UserWarning):
    """A check warned. `-W error::rl4llm.audit.testing.AuditWarning` makes that a failure."""


def parametrize_with_checks(
    target: Auditable, *, expected_failures: Mapping[str, str] | None = None, **options: Any
) -> pytest.MarkDecorator:
    """Decorates a test that takes `check` and calls it. The audit runs once, when the first item does.

    An item fails if its check fails or crashes. A warning is an `AuditWarning`. An assumption passes, unless
    `strict=True` or `has=` makes it a failure, and so does a finding that `accept=` names.

    Args:
        target: as for `rl4llm.audit.audit`.
        expected_failures: a reason for each check that is known to find something. These are strict: once
            such a check passes, is skipped or crashes, its item fails.
        options: as for `rl4llm.audit.audit`.
    """
    known = dict(expected_failures or {})
    for name, reason in known.items():
        if name not in CHECKS:
            raise unknown("check", name, CHECKS)
        if not isinstance(reason, str) or not reason.strip():
            raise UsageError(f"the expected failure of {name} has no reason: give one as its value")

    @cache
    def result() -> AuditReport | Rl4llmError:
        try:
            return audit(target, **options)
        except Rl4llmError as error:
            return error

    def item(name: str) -> Any:
        marks = (
            [pytest.mark.xfail(reason=known[name], strict=True, raises=AssertionError)]
            if name in known
            else []
        )
        return pytest.param(partial(_assert_passes, result, name, name in known), id=name, marks=marks)

    items = [item(name) for name in CHECKS]
    if options.get("accept"):
        items.append(pytest.param(partial(_assert_used, result), id="acceptances.used"))
    if is_trainer(target):
        items.append(pytest.param(partial(_assert_covered, result), id="configuration.covered"))
    return pytest.mark.parametrize("check", items)


def _report(result: Callable[[], AuditReport | Rl4llmError]) -> AuditReport:
    report = result()
    if isinstance(report, Rl4llmError):
        pytest.fail(f"the audit could not run: {report}", pytrace=False)
    return report


def _assert_covered(result: Callable[[], AuditReport | Rl4llmError]) -> None:
    if missed := _report(result).not_covered:
        message = f"these keys affect the gradient but are not covered: {', '.join(missed)}"
        warnings.warn(message, AuditWarning, stacklevel=1)


def _assert_used(result: Callable[[], AuditReport | Rl4llmError]) -> None:
    if unused := _report(result).unused_acceptances:
        warnings.warn(f"no finding is left to accept for {', '.join(unused)}", AuditWarning, stacklevel=1)


def _assert_passes(result: Callable[[], AuditReport | Rl4llmError], name: str, expected: bool) -> None:
    __tracebackhide__ = True
    check = _report(result).check(name)
    if check.status == "error" or (check.status == "skipped" and expected):
        pytest.fail(f"{check.status}: {_message(check)}", pytrace=False)
    if check.status == "skipped":
        pytest.skip(check.summary)
    if check.status == "fail" or (check.status in ("warn", "assumes") and expected):
        raise AssertionError(_message(check))
    if check.status == "warn":
        warnings.warn(f"{name}: {check.summary}", AuditWarning, stacklevel=1)


def _message(check: Check) -> str:
    lines = [f"{check.id}: {check.summary}", *([f"Likely cause: {check.cause}"] if check.cause else [])]
    if check.unless is not None:
        lines.append(f"If you never have this input, declare that, as {check.unless} does.")
    if check.example is not None:
        table = example_table(asdict(check.example))
        lines += [f"Seen on: {check.example.description}", *map(" | ".join, [table.header, *table.rows])]
    return "\n".join(lines)
