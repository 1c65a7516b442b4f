"""`rl4llm fixed-point`."""

from typing import Any

from rl4llm.analyses import fixed_points
from rl4llm.cli.options import Json, users_output_aside, with_options
from rl4llm.cli.output import Out, deliver
from rl4llm.errors import UsageError
from rl4llm.plumbing.progress import working


@with_options("fixed-point", fixed_points.fixed_point)
def fixed_point(*estimators: str, json: Json = False, out: Out = None, **flags: Any) -> None:
    """Where training with an estimator ends, without noise. The KL term is k1-reward unless --kl is given.

    Exits with 2 if no fixed point was found.

    Args:
        estimators: Names from `rl4llm list`, with options as in "grpo(eps=0)", or file.py:function.
    """
    with users_output_aside(), working("fixed-point"):
        found = fixed_points.fixed_point(estimators, **flags)
    if json or found.policies:
        deliver(found, json=json, out=out if found.policies else None)
    if not any(row.converged or row.boundary for row in found.rows):
        causes = dict.fromkeys(f"{row.estimator}: {row.note or 'it did not converge'}" for row in found.rows)
        raise UsageError(f"no fixed point was found. {'; '.join(causes)}")
