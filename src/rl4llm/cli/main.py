"""The entry point. A command's module is imported only when it runs."""

import io
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from rl4llm import __version__
from rl4llm.cli.display import showing_progress
from rl4llm.errors import Rl4llmError

COMMANDS = {
    "compare": ("compare:compare", "What estimators optimise and how noisy they are."),
    "list": ("listing:listing", "The estimators, KL terms, ratio rules and tasks."),
    "fixed-point": ("fixed_point:fixed_point", "Where an estimator's expected update comes to rest."),
    "train": ("train:train", "Train on a task, with exact figures along the way."),
    "lab": ("lab:lab", "REINFORCE on a bandit, with and without baselines."),
    "audit": ("audit:audit", "What a real trainer's loss optimises, and whether it has a silent bug."),
    "diagnose": ("diagnose:diagnose", "Whether a real run is learning, from the files that it wrote."),
    "plot": ("plot:plot", "Reward, gradient variance and entropy of a saved run."),
    "experiment": ("experiment:experiment", "Run one of the teaching experiments, or all."),
    "sweep": ("sweep:sweep", "Run a grid of comparisons, trainings or fixed points."),
}


def _app() -> App:
    app = App(
        name="rl4llm",
        help="Exact bias, variance and fixed points of RL estimators for language models.",
        version=__version__,
        default_parameter=Parameter(negative=()),
        help_format="plaintext",
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    for place, (name, (target, about)) in enumerate(COMMANDS.items()):
        app.command(f"rl4llm.cli.{target}", name=name, help=about, sort_key=place)
    return app


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: the command's own, 2 for bad input, 130 for Ctrl-C."""
    try:
        status = _app()(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except (Rl4llmError, CycloptsError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory: use a smaller task, group or number of samples")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has gone, as after `| head`; keep Python's own last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status if isinstance(status, int) else 0


def _fail(message: str) -> int:
    print(f"error: {' '.join(line.strip() for line in message.splitlines())}", file=sys.stderr)
    return 2


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    # Users' code that reads the command line must not find ours there.
    arguments, sys.argv = sys.argv[1:], sys.argv[:1]
    with showing_progress():
        status = run(arguments)
    sys.exit(status)
