"""`make bench`: every target beside its baseline. `make bench ARGS="engine training"` runs some."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import Result
from rl4llm.report.document import Table
from rl4llm.report.terminal import show
from rl4llm.sweep.local import ONE_THREAD

# probe_gpu needs a GPU, and is run by hand.
_NOT_RUN = ("__main__", "harness", "baselines", "branching_loss", "loopback", "made_up_runs", "probe_gpu")
NAMES = [
    each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.name not in _NOT_RUN
]


def _measure(name: str) -> list[Result]:
    """In a process of its own, so that one benchmark's imports and memory do not slow the next."""
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--child", name],
        stdout=subprocess.PIPE,
        text=True,
        env=ONE_THREAD | os.environ,
    )
    if done.returncode:
        return [Result(name, "crashed", met=False)]
    return [Result(**fields) for fields in json.loads(done.stdout.splitlines()[-1])]


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--child"]:
        results = importlib.import_module(f"benchmarks.{arguments[1]}").run()
        print("\n" + json.dumps([asdict(result) for result in results], default=bool))
        return 0
    if unknown := set(arguments) - set(NAMES):
        sys.exit(f"no benchmark {', '.join(unknown)}: choose from {', '.join(NAMES)}")
    missed = 0
    for name in arguments or NAMES:
        print(f"\n{name}", flush=True)
        results = _measure(name)
        verdicts = {True: "met", False: "MISSED", None: ""}
        rows = [
            [each.name, each.measured, each.baseline, each.target, verdicts[each.met]] for each in results
        ]
        show(Table(["what", "measured", "baseline", "target", ""], rows, range(5)))
        missed += sum(each.met is False for each in results)
    print(f"\n{missed} missed")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
