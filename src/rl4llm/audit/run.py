"""Running an audit, from the name of a target to its report."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.audit.checks import CHECKS, run_check
from rl4llm.audit.consequences import Consequences, consequences
from rl4llm.audit.declared import Declared
from rl4llm.audit.findings import Check, Skip
from rl4llm.audit.identity import identify
from rl4llm.audit.identity.model import Identity
from rl4llm.audit.report import AuditReport, AuditRow
from rl4llm.audit.subject import KINDS, Crash, Subject, described, remember_lines, their_line
from rl4llm.audit.untrained import Without, as_designed
from rl4llm.errors import Rl4llmError, UsageError, unknown
from rl4llm.losses.binding import Binding, inputs_named
from rl4llm.losses.sandbox import diverted, sandbox
from rl4llm.losses.target import Target
from rl4llm.options import known_keywords
from rl4llm.plumbing.progress import working
from rl4llm.plumbing.spelling import parse_call
from rl4llm.trainers import TRAINERS, all_settings, load_target, trainer_names
from rl4llm.usercode.loading import load_object, names_a_file
from rl4llm.usercode.state import untouched
from rl4llm.usercode.stubs import stub_hint, stubbed

Auditable = str | Target | Callable[..., Any]
_NAMED_BY = {"critic": "critic.direction", "distillation": "distillation.divergence"}
"""For the kinds that are no policy gradient, the check that says what they are."""
_OF_ONE_BATCH = (
    *("padding.masked", "wrong-tokens", "normaliser.counted", "groups-mixed.order", "groups-mixed.uneven"),
    *("gae", "packing", "misaligned"),
)
"""The checks whose findings show that one whole batch's gradient is no estimator's of the catalogue."""


@known_keywords()
def audit(
    target: Auditable,
    *,
    settings: Mapping[str, Any] | None = None,
    expect: str | Callable[..., Any] | None = None,
    accept: Mapping[str, str] | None = None,
    strict: bool = False,
    has: str | Sequence[str] = (),
    ranks: int | None = None,
    never: str | Sequence[str] = (),
    single_turn: bool = False,
    stub: str | Sequence[str] = (),
    accumulate: str | None = None,
    reduce: str | None = None,
    logits: str | None = None,
    padding: str | None = None,
    pad_id: int | None = None,
    eos_id: int | None = None,
    precision: str | None = None,
    config: object = None,
    trainer: str | type | None = None,
    overrides: Sequence[str] = (),
) -> AuditReport:
    """Identify a loss, work out its consequences, and run every check on it.

    Args:
        target: a torch function, loss class or instance, `"file.py:name"`, a `Target`, or a trainer's name
            such as "trl".
        settings: values for the function's other parameters, or the trainer's options.
        expect: the estimator that it is meant to be, such as "grpo(kl=k3-loss, beta=0.04)". Or your own
            reference, as a function or `"file.py:loss"`, whose gradient it must have.
        accept: for a check's id or family, why what it finds is meant. The verdict then leaves it out.
        strict: every input that is not ruled out occurs, so each assumption becomes a failure.
        has: inputs that you do have, such as "masked-rows". A fault on one of them fails.
        ranks: also run it on this many data-parallel ranks.
        never: inputs that you never have, such as "masked-rows". Findings about them are skipped.
        single_turn: no token inside a response is ever masked.
        stub: modules to stand in for, which the file imports and the loss never calls.
        accumulate: "sum" or "mean": how your loop combines a function's micro-batch losses.
        reduce: "sum" or "mean": how your loop combines the ranks' gradients.
        logits: "same" if a function's `logits[:, t]` score token t, "next" if they score token t+1.
        padding: "left" or "right": where a function's rows are padded.
        pad_id: your tokenizer's pad id, given with `eos_id`.
        eos_id: your tokenizer's EOS id.
        precision: "float64", "float32", "bfloat16" or "float16": in which a function gets its inputs.
        config: a trainer's configuration file, launch script or config object.
        trainer: a TRL trainer's name, your subclass of one, or `"file.py:Class"`.
        overrides: words from a trainer's own command line.

    Returns:
        The verdict, every check's result, the estimator that it is, and that estimator's bias and noise.
    """
    declarations: dict[str, Any] = {
        "expect": expect,
        "ranks": ranks,
        "never": never,
        "single_turn": single_turn,
    }
    declarations |= {"accumulate": accumulate, "reduce": reduce, "logits": logits, "padding": padding}
    declarations |= {"pad_id": pad_id, "eos_id": eos_id, "precision": precision}
    declarations |= {"accept": accept, "strict": strict, "has": has}
    opening = opened(target, settings or {}, stub, config, trainer, overrides, **declarations)
    # Identification takes about as long as all the checks.
    with working("audit"), opening as subject, working("checks", 2 * len(CHECKS)) as advance:
        checks = {}
        # First, so that a spelling with a slip in it is refused at once.
        for name in dict.fromkeys(("expect.estimator", *CHECKS)):
            checks[name] = run_check(subject, name)
            advance()
        identity, found = _what_it_is(subject, checks)
        description = subject.target.description
        description = replace(description, settings={**description.settings, **subject.declared.settings})
        used = {key for x in checks.values() if x.status == "accepted" for key in (x.id, CHECKS[x.id].family)}
        unused = {name: reason for name, reason in subject.declared.accept.items() if name not in used}
        return AuditReport(description, identity, found, tuple(checks[name] for name in CHECKS), unused)


def audit_all(
    name: str,
    *,
    settings: Mapping[str, Any] | None = None,
    config: object = None,
    trainer: str | type | None = None,
    overrides: Sequence[str] = (),
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> list[AuditRow]:
    """Audit every loss that the installed version of a trainer offers.

    Args:
        name: "trl", "verl" or "openrlhf".
        settings: options that every loss gets.
        config: a configuration file, launch script or config object.
        trainer: a TRL trainer's name, or your subclass of one.
        overrides: words from the trainer's own command line.
        progress: called with the number of losses done and the number in all.
        options: as for `audit`.

    Returns:
        A row for each loss, with its report or why it has none.
    """
    if not is_trainer(name):
        raise UsageError(f"--all is for a trainer: choose from {', '.join(TRAINERS)}")
    declared = Declared.of(**{key: value for key, value in options.items() if key != "stub"})
    _check_arguments(name, declared, config, trainer, overrides)
    if declared.expect is not None:
        raise UsageError("--expect names one estimator and --all audits many: leave out one of them")
    _require_torch()
    given = _for_trainer(config, trainer, overrides)
    with sandbox(), stubbed(options.get("stub", ())):
        choices = all_settings(name, settings=settings or {}, **given)
    rows = []
    with working(f"every loss of {name}", len(choices)) as advance:
        for done, choice in enumerate(choices):
            if progress is not None:
                progress(done, len(choices))
            try:
                report = audit(name, settings={**(settings or {}), **choice}, **given, **options)
                rows.append(AuditRow(choice, report))
            except Rl4llmError as error:
                rows.append(AuditRow(choice, None, str(error)))
            advance()
    if not any(row.report for row in rows):
        raise UsageError(rows[0].error if rows else f"{name} offers no loss to audit")
    return rows


def is_trainer(target: Auditable) -> bool:
    return isinstance(target, str) and not names_a_file(target) and target in trainer_names()


@contextmanager
def opened(
    target: Auditable,
    settings: Mapping[str, Any],
    stub: str | Sequence[str] = (),
    config: object = None,
    trainer: str | type | None = None,
    overrides: Sequence[str] = (),
    **declarations: Any,
) -> Iterator[Subject]:
    """The target on a subject, inside the sandbox, and known to run."""
    declared = Declared.of(**declarations)
    _check_arguments(target, declared, config, trainer, overrides)
    if declared.pad_id is None and not is_trainer(target):
        declared = _with_ids(declared, settings)
    with sandbox() as folder:
        _require_torch()
        import torch

        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # the tensors are tiny, and threads only contend
        try:
            with untouched(), stubbed(stub) as loaded:
                # The user's paths are relative to where they are, so loading comes before moving.
                build = _loader(target, settings, declared, _for_trainer(config, trainer, overrides), folder)
                reference = _reference(declared, settings, folder)
                loaded()
                with chdir(folder), _uncompiled(torch):
                    subject = _proven(Subject(build(), declared))
                    subject.reference = reference and _proven(Subject(reference(), declared))
                    yield subject
        finally:
            torch.set_num_threads(threads)


def _what_it_is(subject: Subject, checks: Mapping[str, Check]) -> tuple[Identity, Consequences]:
    if (kind := subject.traits.kind) in _NAMED_BY:
        identity = Identity(summary=f"{KINDS[kind]}: {checks[_NAMED_BY[kind]].summary}")
        return identity, Consequences("none", ("It is no policy gradient, so it has no bias from one.",))
    with np.errstate(all="ignore"):
        designed = as_designed(subject)
        identity, model = identify(designed)
        found = consequences(designed, identity, model if designed is subject else None, as_written=subject)
    return _qualified(identity, designed, checks), found


def _qualified(identity: Identity, designed: Subject, checks: Mapping[str, Check]) -> Identity:
    """An identity is fitted on tidy batches. It is withheld if a check shows the code to part from it."""
    if not identity.matches:
        return identity
    if isinstance(designed.target, Without):
        note = f" with {' and '.join(designed.target.names)} left out"
        matches = tuple(match + note for match in identity.matches)
        identity = replace(identity, matches=matches, summary=f"{identity.summary},{note}")
    # A design that leaves EOS out is named above.
    spared = ("wrong-tokens.sampled-tokens", "wrong-tokens.pad-is-eos") * isinstance(designed.target, Without)
    found = (x for x in checks.values() if x.status in ("fail", "warn", "accepted") and x.id not in spared)
    parting = (x.summary for x in found if x.id.startswith(_OF_ONE_BATCH) and x.size is not None)
    if (reason := designed.traits.no_estimator or next(parting, None)) is None:
        return identity
    summary = f"no match. The nearest is {identity.matches[0]}, but {reason}"
    return replace(identity, summary=summary, matches=(), nearest=identity.matches[0])


def _reference(declared: Declared, settings: Mapping[str, Any], folder: Path) -> Callable[[], Target] | None:
    """The user's own loss that `--expect` names. It gets those of the settings that it has too."""
    from rl4llm.audit.function.loading import function_target

    code, own = declared.expect, dict[str, Any]()
    if code is None or (isinstance(code, str) and not names_a_file(code)):
        return None
    name = code if isinstance(code, str) else getattr(code, "__name__", type(code).__name__)
    if isinstance(code, str):
        spec, own = parse_call(code)
        code = _load(spec, folder)
    names = {slot.name for slot in Binding.of(code, name, settings).slots}
    shared = {key: value for key, value in settings.items() if key in names}
    # What is declared of the logits need not hold for a reference that takes none.
    told = declared if "logits" in inputs_named(code) else replace(declared, logits=None)
    return lambda: function_target(code, name, shared | own, told)


def _with_ids(declared: Declared, settings: Mapping[str, Any]) -> Declared:
    """Setting both of a function's ids says as much as declaring them."""
    pad, eos = (settings.get(f"{name}_id", settings.get(f"{name}_token_id")) for name in ("pad", "eos"))
    both = isinstance(pad, int) and isinstance(eos, int)
    return replace(declared, pad_id=pad, eos_id=eos) if both else declared


def _for_trainer(config: object, trainer: object, overrides: Sequence[str]) -> dict[str, Any]:
    return {"config": config, "trainer": trainer, "overrides": tuple(overrides)}


def _uncompiled(torch: Any) -> AbstractContextManager[Any]:
    """Code under `torch.compile` would be compiled again for each shape of batch."""
    in_use = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if in_use else nullcontext()


def _check_arguments(
    target: Auditable, declared: Declared, config: Any, trainer: Any, overrides: Sequence[str]
) -> None:
    known = [*CHECKS, *dict.fromkeys(entry.family for entry in CHECKS.values())]
    for name in declared.accept.keys() - known:
        raise unknown("check or family to accept,", name, known)
    if isinstance(overrides, str):
        raise UsageError("overrides is a list of words: split the text with shlex.split")
    if is_trainer(target):
        if flags := declared.of_a_function:
            raise UsageError(f"flags such as {flags[0]} describe a function: leave them out for {target}")
    elif isinstance(target, str) and not names_a_file(target):
        raise unknown("target", target, trainer_names(), "Your own loss is given as file.py:function.")
    elif config is not None or trainer is not None:
        raise UsageError("--config and --trainer are for a trainer: give a function's options with --set")
    elif overrides:
        raise UsageError(f"cannot read {overrides[0]!r}: give a function's options with --set name=value")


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
    target: Auditable, settings: Mapping[str, Any], declared: Declared, given: dict[str, Any], folder: Path
) -> Callable[[], Target]:
    from rl4llm.audit.function.loading import function_target

    if isinstance(target, str) and is_trainer(target):
        loaded = load_target(target, settings=settings, workdir=folder, ranks=declared.ranks or 1, **given)
        return lambda: loaded
    code = _load(target, folder) if isinstance(target, str) else target
    if isinstance(code, Target):
        if settings or declared.of_a_function:
            raise UsageError(
                "a Target is set up by its own code: leave out --set and the flags for a function"
            )
        return lambda: code
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    return lambda: function_target(code, name, settings, declared)


def _load(spec: str, folder: Path) -> Any:
    remember_lines(str(Path(spec.rpartition(":")[0]).expanduser()))
    try:
        with diverted(folder):
            return load_object(spec)
    except UsageError as error:
        cause = error.__cause__
        if cause is None or isinstance(cause, SyntaxError) or not their_line(cause):
            raise
        what = f"{spec.rpartition(':')[0]} failed to load: {described(cause)}"
        raise UsageError(what + stub_hint(cause)) from cause


def _proven(subject: Subject) -> Subject:
    try:
        subject.run(subject.batch(3))
    except (Crash, Skip) as reason:
        if isinstance(reason.__cause__, Rl4llmError):
            raise reason.__cause__ from None
        raise UsageError(f"{subject.target.description.name} cannot run a plain batch: {reason}") from reason
    return subject
