"""`rl4llm compare`."""

from typing import Annotated, Any

from cyclopts import Parameter

from rl4llm.analyses import comparison
from rl4llm.analyses.comparison_report import as_json, print_comparison, write_comparison
from rl4llm.cli.model import Model, model_keywords
from rl4llm.cli.options import (
    OUTPUT,
    Drawn,
    Json,
    announce,
    users_output_aside,
    with_options,
)
from rl4llm.plumbing.disk import names_a_figure, output_place
from rl4llm.plumbing.progress import working

SWITCH = Parameter(group=OUTPUT, show_default=False)


@with_options("compare", comparison.compare)
def compare(
    *estimators: str,
    per_prompt: Annotated[bool, SWITCH] = False,
    by_position: Annotated[bool, SWITCH] = False,
    json: Json = False,
    out: Drawn = None,
    model: Model | None = None,
    **flags: Any,
) -> None:
    """What estimators optimise and how noisy they are.

    Args:
        estimators: Names from `rl4llm list`, with options as in "gae(lam=0.9)"; file.py:function for your
            own; all for the catalogue. The nine basic ones by default.
        per_prompt: Print every figure for every prompt.
        by_position: Add signal and variance by token position.
    """
    place = out and output_place(out)
    given = model_keywords(model, flags)
    with users_output_aside(), working("compare"):
        result = comparison.compare(estimators, by_position=by_position, **given)
    if json:
        print(as_json(result))
    else:
        print_comparison(result, per_prompt=per_prompt)
    if place and names_a_figure(place):
        from rl4llm.analyses.comparison_figure import comparison_figure
        from rl4llm.report.style import save

        announce([save(comparison_figure(result), place)])
    elif place:
        announce(write_comparison(result, place))
