"""Running an audit, from the name of a target to its report."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.audit.bench import Bench, Crash
from rl4llm.audit.checks import CHECKS, run_check
from rl4llm.audit.consequences import consequences
from rl4llm.audit.identity import identify
from rl4llm.audit.results.findings import Skip
from rl4llm.audit.results.report import AuditReport, AuditRow
from rl4llm.core.usercode import load_object, names_a_file
from rl4llm.errors import Rl4llmError, UsageError, unknown, whole
from rl4llm.losses.sandbox import sandbox
from rl4llm.losses.target import Target
from rl4llm.losses.trainers import TRAINERS, all_settings, load_target

Auditable = str | Target | Callable[..., Any]


def audit(
    target: Auditable,
    *,
    settings: Mapping[str, Any] | None = None,
    accumulate: str | None = None,
    logits: str | None = None,
    config: object = None,
    trainer: str | type | None = None,
    ranks: int | None = None,
    overrides: Sequence[str] = (),
) -> AuditReport:
    """Identify a loss, work out its consequences, and run every check on it.

    Args:
        target: a torch function, `"file.py:function"`, or "trl", "verl" or "openrlhf".
        settings: values for the function's other parameters, or the trainer's options.
        accumulate: "sum" or "mean": how your loop combines a function's micro-batch losses.
        logits: "same" if a function's `logits[:, t]` score token t, "next" if they score token t+1.
        config: a trainer's YAML file or config object.
        trainer: a TRL trainer's name, your subclass of one, or `"file.py:Class"`.
        ranks: also run it on this many data-parallel ranks.
        overrides: words from a trainer's own command line.
    """
    with opened(target, settings or {}, accumulate, logits, config, trainer, ranks, overrides) as bench:
        checks = tuple(run_check(bench, name) for name in CHECKS)
        with np.errstate(all="ignore"):
            identity, model = identify(bench)
            found = consequences(bench, identity, model)
        return AuditReport(bench.target.description, identity, found, checks)


def audit_all(
    name: str,
    *,
    settings: Mapping[str, Any] | None = None,
    config: object = None,
    trainer: str | type | None = None,
    ranks: int | None = None,
    overrides: Sequence[str] = (),
    progress: Callable[[int, int], None] | None = None,
) -> list[AuditRow]:
    """Audit every loss that the installed version of a trainer offers."""
    if name not in TRAINERS:
        raise UsageError(f"--all is for a trainer: choose from {', '.join(TRAINERS)}")
    _require_torch()
    with sandbox():
        choices = all_settings(name, settings=settings or {}, **given(config, trainer, None, overrides))
    rows = []
    for done, choice in enumerate(choices):
        if progress is not None:
            progress(done, len(choices))
        try:
            report = audit(
                name, settings={**(settings or {}), **choice}, **given(config, trainer, ranks, overrides)
            )
            rows.append(AuditRow(choice, report))
        except Rl4llmError as error:
            rows.append(AuditRow(choice, None, str(error)))
    if not any(row.report for row in rows):
        raise UsageError(rows[0].error if rows else f"{name} offers no loss to audit")
    return rows


@contextmanager
def opened(
    target: Auditable,
    settings: Mapping[str, Any],
    accumulate: str | None = None,
    logits: str | None = None,
    config: object = None,
    trainer: str | type | None = None,
    ranks: int | None = None,
    overrides: Sequence[str] = (),
) -> Iterator[Bench]:
    """The target on a bench, inside the sandbox, and known to run."""
    _check_arguments(target, accumulate, logits, config, trainer)
    if overrides and not (isinstance(target, str) and target in TRAINERS):
        raise UsageError(f"cannot read {overrides[0]!r}: give a function's options with --set name=value")
    for_trainer = given(config, trainer, ranks, overrides)
    with sandbox() as folder:
        _require_torch()
        import torch

        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # the tensors are tiny, and threads only contend
        try:
            with torch.random.fork_rng(devices=[]):
                # The user's paths are relative to where they are, so loading comes before moving.
                build = _loader(target, settings, accumulate, logits, for_trainer, folder)
                with chdir(folder), _uncompiled(torch):
                    yield _proven(Bench(build()))
        finally:
            torch.set_num_threads(threads)


def given(config: object, trainer: object, ranks: int | None, overrides: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {"config": config, "trainer": trainer}
    if ranks is not None:
        found["ranks"] = whole("--ranks", ranks, 1, 8)
    if overrides:
        found["overrides"] = tuple(overrides)
    return found


def _uncompiled(torch: Any) -> AbstractContextManager[Any]:
    """Code under `torch.compile` would be compiled again for each shape of batch."""
    in_use = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if in_use else nullcontext()


def _check_arguments(target: Auditable, accumulate: Any, logits: Any, config: Any, trainer: Any) -> None:
    if isinstance(target, str) and target not in TRAINERS and not names_a_file(target):
        raise unknown("target", target, TRAINERS, "Your own loss is given as file.py:function.")
    if accumulate not in (None, "sum", "mean"):
        raise unknown("--accumulate", str(accumulate), ("sum", "mean"))
    if logits not in (None, "same", "next"):
        raise unknown("--logits", str(logits), ("same", "next"))
    if isinstance(target, str) and target in TRAINERS:
        if accumulate or logits:
            raise UsageError(f"--accumulate and --logits describe a function: leave them out for {target}")
    elif config is not None or trainer is not None:
        raise UsageError("--config and --trainer are for a trainer: give a function's options with --set")


def _require_torch() -> None:
    try:
        found = find_spec("torch") is not None
    except ImportError:
        found = False
    if not found:
        raise UsageError(
            'an audit needs PyTorch: run `pip install torch`, or `pip install ".[audit]"` in a clone'
        )


def _loader(
    target: Auditable,
    settings: Mapping[str, Any],
    accumulate: str | None,
    logits: str | None,
    for_trainer: dict[str, Any],
    folder: Path,
) -> Callable[[], Target]:
    from rl4llm.audit.function.target import function_target

    if isinstance(target, Target):
        return lambda: target
    if isinstance(target, str) and target in TRAINERS:
        loaded = load_target(target, settings=settings, workdir=folder, **for_trainer)
        return lambda: loaded
    function = load_object(target) if isinstance(target, str) else target
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    return lambda: function_target(function, name, settings, accumulate, logits)


def _proven(bench: Bench) -> Bench:
    try:
        bench.run(bench.batch(3))
    except (Crash, Skip) as reason:
        if isinstance(reason.__cause__, Rl4llmError):
            raise reason.__cause__ from None
        raise UsageError(f"{bench.target.description.name} cannot run a plain batch: {reason}") from reason
    return bench
