"""The entry point. A command's module is imported only when it runs."""

import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

from cyclopts import App, CycloptsError, Group, Parameter

from rl4llm import __version__
from rl4llm.cli.display import showing_progress
from rl4llm.cli.streams import Forgiving, Stopped, stop_on_signals
from rl4llm.errors import Rl4llmError

# Under the help's headings, one for each kind of user.
COMMANDS = {
    "Before your run": {
        "plan": ("plan:plan", "What a run will learn, on your model, your prompts and your rewards."),
    },
    "To learn what a baseline, a KL term or a clip does": {
        "lab": ("lab:lab", "REINFORCE on a bandit, with and without baselines."),
        "experiment": ("experiment:experiment", "Run one of the teaching experiments, or all."),
        "list": ("listing:listing", "The estimators, KL terms, ratio rules and tasks."),
    },
    "To try a new loss": {
        "compare": ("compare:compare", "What estimators optimise and how noisy they are."),
        "fixed-point": ("fixed_point:fixed_point", "Where an estimator's expected update comes to rest."),
        "train": ("train:train", "Train on a task, with exact figures along the way."),
        "sweep": ("sweep:sweep", "Run a grid of comparisons, trainings or fixed points."),
    },
    "To check a trainer that you maintain": {
        "audit": ("audit:audit", "What a real trainer's loss optimises, and whether it has a silent bug."),
    },
    "To find out what is wrong with a run": {
        "diagnose": ("diagnose:diagnose", "Whether a real run is learning, from the files that it wrote."),
        "plot": ("plot:plot", "Reward, gradient variance and entropy of a saved run."),
    },
}


def command_line(chosen: str | None) -> App:
    """The chosen command's help is its own docstring. The others get a line, and stay unimported."""
    app = App(
        name="rl4llm",
        help="Exact bias, variance and fixed points of RL estimators for language models.",
        version=__version__,
        default_parameter=Parameter(negative=()),
        help_format="markdown",
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    for place, (user, commands) in enumerate(COMMANDS.items()):
        group = Group(user, sort_key=place)
        for order, (name, (target, about)) in enumerate(commands.items()):
            line = None if name == chosen else about
            app.command(f"rl4llm.cli.{target}", name=name, help=line, group=group, sort_key=order)
    app["--help"].group = app["--version"].group = Group("Help", sort_key=len(COMMANDS))
    return app


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: the command's own, 2 for bad input, 130 for Ctrl-C.

    A command whose output cannot be written still finishes, and writes its files.
    """
    out, err = Forgiving(sys.stdout), Forgiving(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):  # type: ignore[type-var]
        status = _status(sys.argv[1:] if arguments is None else arguments)
        out.flush()
        if status > 1 or out.error is None:
            return status
        if isinstance(out.error, BrokenPipeError):
            return 141
        return _fail(f"cannot write to standard output: {out.error.strerror}. Send it elsewhere")


def _status(arguments: Sequence[str]) -> int:
    try:
        status = command_line(next(iter(arguments), None))(arguments, exit_on_error=False, print_error=False)
    except (Rl4llmError, CycloptsError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory: use a smaller task, group or number of samples")
    except KeyboardInterrupt as cause:
        print("interrupted", file=sys.stderr)
        return cause.status if isinstance(cause, Stopped) else 130
    return status if isinstance(status, int) else 0


def _fail(message: str) -> int:
    sys.stdout.flush()
    print(f"error: {' '.join(line.strip() for line in message.splitlines())}", file=sys.stderr)
    return 2


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    # Users' code that reads the command line must not find ours there.
    arguments, sys.argv = sys.argv[1:], sys.argv[:1]
    stop_on_signals()
    with showing_progress():
        status = run(arguments)
    sys.exit(status)
