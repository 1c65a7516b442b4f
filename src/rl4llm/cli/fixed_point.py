"""`rl4llm fixed-point`."""

from typing import Any

from rl4llm.analyses import fixed_points as rest
from rl4llm.cli.options import Json, Out, announce, keywords, users_output_aside, with_options
from rl4llm.core.disk import output_folder
from rl4llm.core.progress import working
from rl4llm.report.fixed_points import as_json, print_fixed_points, write_fixed_points


@with_options("fixed-point", rest.fixed_point)
def fixed_point(*estimators: str, json: Json = False, out: Out = None, **flags: Any) -> None:
    """Where an estimator's expected update comes to rest. The KL term is k1-reward unless --kl is given.

    Args:
        estimators: Names from `rl4llm list`, with options as in "grpo(eps=0)", or file.py:function.
    """
    folder = out and output_folder(out)
    with users_output_aside(), working("fixed-point"):
        found = rest.fixed_point(estimators, **keywords(flags))
    if json:
        print(as_json(found))
    else:
        print_fixed_points(found)
    if folder:
        announce(write_fixed_points(found, folder))
