"""`rl4llm compare`."""

from typing import Annotated, Any

from cyclopts import Parameter

from rl4llm.analyses import comparison
from rl4llm.cli.options import OUTPUT, Json, users_output_aside, with_options
from rl4llm.cli.output import Out, deliver
from rl4llm.plumbing.progress import working

_Switch = Annotated[bool, Parameter(group=OUTPUT, show_default=False)]


@with_options("compare", comparison.compare)
def compare(
    *estimators: str,
    per_prompt: _Switch = False,
    by_position: _Switch = False,
    json: Json = False,
    out: Out = None,
    **flags: Any,
) -> None:
    """What estimators optimise and how noisy they are.

    Args:
        estimators: Names from `rl4llm list`, with options as in "gae(lam=0.9)"; file.py:function for your
            own; all for the catalogue. The nine basic ones by default.
        per_prompt: Print every figure for every prompt.
        by_position: Add signal and variance by token position.
    """
    with users_output_aside(), working("compare"):
        result = comparison.compare(estimators, per_prompt=per_prompt, by_position=by_position, **flags)
    deliver(result, json=json, out=out)
