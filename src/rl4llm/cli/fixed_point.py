"""`rl4llm fixed-point`."""

from rl4llm.analyses import fixed_points as rest
from rl4llm.cli.options import Json, LossFlags, Out, TaskFlags, announce, users_output_aside
from rl4llm.core.disk import output_folder
from rl4llm.core.progress import working
from rl4llm.report.fixed_points import as_json, print_fixed_points, write_fixed_points


def fixed_point(
    *estimators: str,
    group_size: int = 8,
    task: TaskFlags | None = None,
    loss: LossFlags | None = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """Where an estimator's expected update comes to rest. The KL term is k1-reward unless --kl is given.

    Args:
        estimators: Names from `rl4llm list`, with options as in "grpo(eps=0)", or file.py:function.
        group_size: Responses per prompt.
    """
    loss, folder = loss or LossFlags(), out and output_folder(out)
    with users_output_aside(), working("fixed-point"):
        found = rest.fixed_point(
            estimators,
            (task or TaskFlags()).build(),
            group_size=group_size,
            settings=loss.settings(),
            **loss.pieces(),
        )
    if json:
        print(as_json(found))
    else:
        print_fixed_points(found)
    if folder:
        announce(write_fixed_points(found, folder))
