"""`rl4llm experiment`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rl4llm.cli.options import OUTPUT, Json, announce
from rl4llm.experiments import catalogue, output
from rl4llm.plumbing.disk import output_folder, output_place
from rl4llm.plumbing.progress import working
from rl4llm.plumbing.spelling import canonical

DEFAULT_FOLDER = "experiments"


def experiment(
    name: str | None = None,
    /,
    *,
    json: Json = False,
    out: Annotated[Path | None, Parameter(group=OUTPUT)] = None,
) -> int:
    """Run an experiment: a question, an answer, a figure (PNG and SVG) and its data (CSV).

    Exits with 1 if one fails. The others still run.

    Args:
        name: An experiment, or all, which also writes the gallery index.html. Leave it out for the list.
        out: The folder for the files, or a .pdf, .png or .svg file for the figure alone. Without it they go
            in ./experiments, unless --json is given.
    """
    if name is None:
        print(output.questions_json()) if json else output.show_questions()
        return 0
    everything = canonical(name) == "all"
    names = catalogue.NAMES if everything else (catalogue.known(name),)
    prepare = output_folder if everything else output_place
    folder = None if json and out is None else prepare(out or DEFAULT_FOLDER)
    attempts: list[output.Attempt] = []
    try:
        for place, each in enumerate(names, 1):
            with working(title := f"[{place}/{len(names)}] {each}"):
                attempts.append(done := output.attempt(each, folder))
            ending = f"failed: {done.error}" if done.error else f"{done.seconds:.1f} s"
            print(f"{title} ... {ending}", file=sys.stderr)
            if done.outcome and not json:
                output.show_outcome(done.outcome)
    finally:
        if folder and everything and attempts:
            announce([output.write_gallery(attempts, folder)])
    if json:
        print(output.attempts_json(attempts))
    if not everything and attempts[0].files:
        announce(attempts[0].files)
    if failed := [each.name for each in attempts if each.error]:
        print(f"error: {len(failed)} of {len(names)} failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))
