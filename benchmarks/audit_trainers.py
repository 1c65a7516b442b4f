"""One configuration of each trainer, on one rank and on two, from starting the command to its report."""

from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import Result, command_time

EXAMPLES = Path(__file__).parents[1] / "examples"
#: For each trainer, the import that any use of it costs, and a configuration with a KL term.
TRAINERS = {
    "trl": ("from trl import GRPOTrainer", ("--config", str(EXAMPLES / "grpo_recipe.yaml"))),
    "verl": ("import rl4llm.trainers.verl.code", ("--config", str(EXAMPLES / "verl_grpo.sh"))),
    "openrlhf": ("import rl4llm.trainers.openrlhf.code", ()),
}
LIMITS = {1: 60, 2: 120}


def run() -> list[Result]:
    results = []
    for name, (statement, arguments) in TRAINERS.items():
        if not find_spec(name):
            results.append(Result(f"audit {name}", "not installed"))
            continue
        baseline = f"{command_time('-c', statement):.1f} s to import it"
        for ranks, limit in LIMITS.items():
            more = ("--ranks", str(ranks)) if ranks > 1 else ()
            seconds = command_time("-m", "rl4llm", "audit", name, *arguments, *more)
            what = " ".join(["audit", name, *more])
            results.append(Result(what, f"{seconds:.1f} s", baseline, f"under {limit} s", seconds < limit))
    return results
