"""Each broken loss of examples/losses/bugs.py and its repair, through the audit and through polgrad.

`assert_conforms` compares a loss with a reference that its user picks. Here that is whichever of
`REFERENCES` the repair conforms to. Only gradients are compared, as in the audit.
"""

import inspect
import math
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from polgrad import Aggregation, ClipConfig, PolicyLossConfig, RatioKind, SurrogateKind
from polgrad.testing import assert_conforms

from benchmarks.harness import Result
from rl4llm.audit import AuditReport, audit

Loss = Callable[..., Any]
BUGS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "losses" / "bugs.py"))
KINDS = [name.removesuffix("_fixed") for name in BUGS if name.endswith("_fixed")]
_SURROGATES = (
    (RatioKind.TOKEN, SurrogateKind.REINFORCE, None),
    (RatioKind.TOKEN, SurrogateKind.PG_CLIP, ClipConfig(0.2, 0.2)),
    (RatioKind.TOKEN, SurrogateKind.PG_CLIP, ClipConfig(0.2, 0.28)),
    (RatioKind.SEQUENCE, SurrogateKind.PG_CLIP, ClipConfig(0.2, 0.2)),
    (RatioKind.TOKEN, SurrogateKind.CISPO, ClipConfig(None, 1.0)),
)
_AGGREGATIONS = (Aggregation.TOKEN_MEAN, Aggregation.SEQ_MEAN_TOKEN_MEAN, Aggregation.SEQ_MEAN_TOKEN_SUM)
REFERENCES = [PolicyLossConfig(*pieces, how) for pieces in _SURROGATES for how in _AGGREGATIONS]
_OFFERED = ("logprobs", "old_logprobs", "advantages", "mask", "total_tokens")


def _needs(loss: Loss) -> list[str]:
    return [name for name, p in inspect.signature(loss).parameters.items() if p.default is p.empty]


def _conforms(loss: Loss, reference: PolicyLossConfig) -> bool:
    def adapted(logprobs: Any, old_logprobs: Any, advantages: Any, response_mask: Any) -> Any:
        mask = response_mask.double()
        offered = dict(zip(_OFFERED, (logprobs, old_logprobs, advantages, mask, mask.sum()), strict=True))
        # The examples that take no token mean sum over rows, where polgrad averages.
        rows = 1 if reference.aggregation is Aggregation.TOKEN_MEAN else len(mask)
        return loss(**{name: offered[name] for name in _needs(loss)}) / rows

    try:
        assert_conforms(adapted, reference, loss_rtol=math.inf)
    except AssertionError:
        return False
    return True


def _polgrad(broken: Loss, repair: Loss, times: list[float]) -> str:
    if missing := [name for name in _needs(repair) if name not in _OFFERED]:
        return f"out of its scope: needs {missing[0]}"
    reference = next((each for each in REFERENCES if _conforms(repair, each)), None)
    if reference is None:
        return "no reference fits the repair"
    start = time.perf_counter()
    caught = not _conforms(broken, reference)
    times.append(time.perf_counter() - start)
    return f"{'caught' if caught else 'missed'}; repair passes"


def _audit(loss: Loss, kind: str, times: list[float]) -> AuditReport:
    start = time.perf_counter()
    report = audit(loss, accumulate="sum" if kind == "batch_split" else None)
    times.append(time.perf_counter() - start)
    return report


def run() -> list[Result]:
    results, ours, theirs = [], list[float](), list[float]()
    for kind in KINDS:
        broken, repair = BUGS[kind], BUGS[f"{kind}_fixed"]
        before, after = _audit(broken, kind, ours), _audit(repair, kind, ours)
        found = {check.status for check in before.checks if after.check(check.id).status == "pass"}
        words = {"fail": "caught", "warn": "caught as a warning", "assumes": "listed as an assumption"}
        caught = next((word for status, word in words.items() if status in found), "missed")
        repaired = "passes" if after.verdict in ("clean", "warn") else "FAILS"
        peer = f"polgrad: {_polgrad(broken, repair, theirs)}"
        met = caught != "missed" and repaired == "passes"
        results.append(Result(kind, f"{caught}; repair {repaired}", peer, "caught; repair passes", met))
    timing = Result("median time, in process", f"{median(ours):.2f} s", f"polgrad: {median(theirs):.2f} s")
    return [*results, timing]
