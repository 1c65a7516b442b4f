import sys
import time
from collections import Counter
from importlib import import_module

from rl4llm import Rl4llmError
from rl4llm.audit import audit
from tests.audit.pairs import PAIRS

chosen, *names = sys.argv[1:]
import_module(f"tests.audit.pairs.{chosen}")
counts = {"right": Counter(), "bug": Counter(), "bug on rare input": Counter()}
for name, pair in PAIRS[chosen].items():
    if names and name not in names:
        continue
    for side, code in (("right", pair.right), ("bug" if pair.ordinary else "bug on rare input", pair.wrong)):
        start = time.process_time()
        try:
            report = audit(code)
            found = [f"{c.id}={c.status}" for c in report.checks if c.status in ("fail", "warn", "error")]
            verdict, details = report.verdict, " ".join(found)
        except Rl4llmError as error:
            verdict, details = "refused", str(error).partition("\n")[0][:150]
        counts[side][verdict] += 1
        print(f"{name} ({side}): {verdict}, {time.process_time() - start:.1f} s. {details}", flush=True)
for side, verdicts in counts.items():
    print(f"{side}: {dict(verdicts)}")
