"""`rl4llm fixed-point`."""

from pathlib import Path
from typing import Any

from rl4llm.analyses import fixed_points as rest
from rl4llm.analyses.fixed_points_report import (
    as_json,
    fixed_point_figure,
    print_fixed_points,
    write_fixed_points,
)
from rl4llm.cli.options import Drawn, Json, announce, keywords, users_output_aside, with_options
from rl4llm.errors import UsageError
from rl4llm.plumbing.disk import names_a_figure, output_place
from rl4llm.plumbing.progress import working


@with_options("fixed-point", rest.fixed_point)
def fixed_point(*estimators: str, json: Json = False, out: Drawn = None, **flags: Any) -> None:
    """Where an estimator's expected update comes to rest. The KL term is k1-reward unless --kl is given.

    Exits with 2 if no fixed point was found.

    Args:
        estimators: Names from `rl4llm list`, with options as in "grpo(eps=0)", or file.py:function.
    """
    place = out and output_place(out)
    with users_output_aside(), working("fixed-point"):
        found = rest.fixed_point(estimators, **keywords(flags))
    if json:
        print(as_json(found))
    elif found.policies:
        print_fixed_points(found)
    if place and found.policies:
        announce(_write(found, place))
    if not any(row.converged or row.boundary for row in found.rows):
        causes = dict.fromkeys(f"{row.estimator}: {row.note or 'it did not converge'}" for row in found.rows)
        raise UsageError(f"no fixed point was found. {'; '.join(causes)}")


def _write(found: rest.FixedPoints, place: Path) -> list[Path]:
    from rl4llm.report.style import save

    return (
        [save(fixed_point_figure(found), place)]
        if names_a_figure(place)
        else write_fixed_points(found, place)
    )
