"""`rl4llm experiment`."""

import sys
from pathlib import Path

from rl4llm.cli.options import Json, announce
from rl4llm.cli.output import Out, deliver
from rl4llm.errors import UsageError
from rl4llm.experiments import catalogue
from rl4llm.experiments.gallery import Attempt, Gallery, Questions, attempt
from rl4llm.plumbing.progress import working
from rl4llm.plumbing.spelling import canonical
from rl4llm.report.result import FIGURES, destination, names_a_file
from rl4llm.report.terminal import print_document

DEFAULT_FOLDER = "experiments"


def experiment(name: str | None = None, /, *, json: Json = False, out: Out = None) -> int:
    """Run an experiment: a question, an answer, a figure (PNG and SVG) and its data (CSV).

    Without --out or --json, the files go in ./experiments. If one experiment fails the others still run, and
    the exit status is 1.

    Args:
        name: An experiment, or all, which also writes the gallery index.html. Leave it out for the list.
    """
    if name is None:
        deliver(Questions(), json=json, out=out)
        return 0
    everything = canonical(name) == "all"
    names = catalogue.NAMES if everything else (catalogue.known(name),)
    place = None if json and out is None else destination(out or DEFAULT_FOLDER)
    folder = None if place is None or names_a_file(place) else place
    if everything and place and not folder and place.suffix.lower() in FIGURES:
        raise UsageError(
            f"{place} is a name for one figure, and all draws many: give a folder or an .html file"
        )
    attempts: list[Attempt] = []
    gallery = Gallery(attempts, names)
    try:
        for index, each in enumerate(names, 1):
            with working(title := f"[{index}/{len(names)}] {each}"):
                attempts.append(done := attempt(each, folder))
            ending = f"failed: {done.error}" if done.error else f"{done.seconds:.1f} s"
            print(f"{title} ... {ending}", file=sys.stderr)
            if done.outcome and not json:
                print_document(done.outcome.document())
                print()
    finally:
        if everything and place and attempts:
            announce(gallery.save(place))
    if json:
        print(gallery.to_json())
    if not everything:
        _write_one(gallery, place)
    if failed := [each.name for each in attempts if each.error]:
        print(f"error: {len(failed)} of {len(names)} failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def _write_one(gallery: Gallery, place: Path | None) -> None:
    (only,) = gallery.attempts
    if only.files:
        announce(only.files)
    elif place and only.outcome:
        # A JSON file holds what --json prints.
        announce((gallery if place.suffix.lower() == ".json" else only.outcome).save(place))
