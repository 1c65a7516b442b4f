"""`rl4llm compare`."""

from typing import Annotated

from cyclopts import Group, Parameter

from rl4llm.analyses import comparison
from rl4llm.cli.options import (
    OUTPUT,
    Json,
    LossFlags,
    Out,
    TaskFlags,
    announce,
    users_output_aside,
    whole_numbers,
)
from rl4llm.core.disk import output_folder
from rl4llm.core.progress import working
from rl4llm.report.comparison import as_json, print_comparison, write_comparison

SAMPLER = Parameter(group=Group("Stale samples", sort_key=3))
SWITCH = Parameter(group=OUTPUT, show_default=False)


def compare(
    *estimators: str,
    group_size: Annotated[str, Parameter(allow_leading_hyphen=True)] = "8",
    at: str = "reference",
    samples: int | None = None,
    seed: int = 0,
    task: TaskFlags | None = None,
    loss: LossFlags | None = None,
    staleness: Annotated[int, SAMPLER] = 0,
    temperature: Annotated[float, SAMPLER] = 1.0,
    top_k: Annotated[int | None, SAMPLER] = None,
    per_prompt: Annotated[bool, SWITCH] = False,
    by_position: Annotated[bool, SWITCH] = False,
    json: Json = False,
    out: Out = None,
) -> None:
    """What estimators optimise and how noisy they are.

    Args:
        estimators: Names from `rl4llm list`, with options as in "gae(lam=0.9)"; file.py:function for your
            own; all for the catalogue. The nine basic ones by default.
        group_size: Responses per prompt: one size, or several as in 2,8,64.
        at: The policy: reference, optimal:BETA, or the path of a run saved by `rl4llm train --out`.
        samples: Also measure by drawing this many groups per prompt.
        seed: Of anything sampled.
        staleness: Sample from the --at policy, and take the loss this many updates later.
        temperature: The sampler's; the loss scores tokens at 1.
        top_k: The sampler keeps only this many tokens.
        per_prompt: Print every figure for every prompt.
        by_position: Add signal and variance by token position.
    """
    loss, folder = loss or LossFlags(), out and output_folder(out)
    with users_output_aside(), working("compare"):
        result = comparison.compare(
            estimators,
            (task or TaskFlags()).build(),
            group_size=whole_numbers("--group-size", group_size),
            at=at,
            staleness=staleness,
            temperature=temperature,
            top_k=top_k,
            samples=samples,
            seed=seed,
            by_position=by_position,
            settings=loss.settings(),
            **loss.pieces(),
        )
    if json:
        print(as_json(result))
    else:
        print_comparison(result, per_prompt=per_prompt)
    if folder:
        announce(write_comparison(result, folder))
