"""Audit every catalogue entry as a plug-in of TRL and of verl, with accumulation and on two ranks.

    python -m tests.trainers.audit_plugins              # all of them
    python -m tests.trainers.audit_plugins verl rloo    # one trainer, and only these entries

A line says what the audit named and what it found. The exit status is 1 if any check failed, or if the audit
did not name the entry, or one with the same weights.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import rl4llm
from rl4llm.audit import audit
from rl4llm.errors import UsageError
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.catalogue import CATALOGUE
from rl4llm.trainers.plugin import register_verl, trl_trainer

LIMIT = 40


def arguments(trainer: str, entry: str) -> dict[str, Any]:
    """For `audit`. Raises `UsageError` if the trainer cannot supply what the entry needs."""
    to_sampler = any("sampler" in rule[1:] for rule in rl4llm.estimator(entry).rules)

    def short(limit: str) -> dict[str, int]:
        """The audit's responses reach an overlong penalty only under a short limit."""
        return {limit: LIMIT} if entry == "dapo-overlong" else {}

    if trainer == "trl":
        settings = {"gradient_accumulation_steps": 2, "use_vllm": to_sampler}
        settings |= short("max_completion_length")
        return {"trainer": trl_trainer(entry), "settings": settings}
    settings = {"ppo_micro_batch_size_per_gpu": 2} | ({"bypass_mode": True} if to_sampler else {})
    return {"overrides": register_verl(entry), "settings": settings | short("max_response_length")}


def batches() -> Iterator[Batch]:
    """Stale responses of one turn and unequal lengths, with rewards of two values and of many."""
    rng, shape = np.random.default_rng(0), (6, 4, LIMIT)
    for rewards in (rng.integers(2, size=shape[:2]).astype(float), rng.random(shape[:2])):
        mask, current = (
            np.arange(LIMIT) < rng.integers(1, LIMIT + 1, (*shape[:2], 1)),
            -rng.uniform(0.5, 3, shape),
        )
        old = current + rng.normal(size=shape) * rng.choice([1e-4, 0.03, 0.2], (*shape[:2], 1))
        yield Batch(mask, rewards, logprobs=current, old_logprobs=old, entropies=rng.random(shape))


def alike(named: str, asked: str) -> bool:
    """Several entries are one estimator on responses of one turn, and the audit names the plainest."""
    try:
        pairs = [
            [rl4llm.estimator(each).weigh(batch).tokens for each in (named, asked)] for batch in batches()
        ]
    except UsageError:
        return False
    return all(np.allclose(first, second, 1e-3, 1e-6) for first, second in pairs)


def line(trainer: str, entry: str) -> tuple[str, bool]:
    try:
        given = arguments(trainer, entry)
    except UsageError as refusal:
        return f"refused: {refusal}", True
    report = audit(trainer, ranks=2, **given)
    matches = list(report.identity.matches)
    same = next((each for each in matches if each == entry), None) or next(
        (each for each in matches if alike(each, entry)), None
    )
    found = [
        f"{each.id} ({each.status})" for each in report.checks if each.status in ("fail", "error", "warn")
    ]
    right = not any(each.status in ("fail", "error") for each in report.checks) and same
    named = same or f"NOT NAMED ({report.identity.summary})"
    return f"{named}; {report.verdict}; {', '.join(found)}", bool(right)


def main(words: list[str]) -> int:
    status = 0
    for trainer in words[:1] or ("trl", "verl"):
        for entry in words[1:] or CATALOGUE:
            text, right = line(trainer, entry)
            print(f"{trainer} {entry}: {text}", flush=True)
            status |= not right
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
