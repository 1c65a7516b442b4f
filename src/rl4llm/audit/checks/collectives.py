"""A rank with nothing to learn from must still join every collective that the others call."""

from __future__ import annotations

from rl4llm.audit.bench import Bench, Crash, batches
from rl4llm.audit.bench.declared import never
from rl4llm.audit.checks import ranks
from rl4llm.audit.results.findings import Check, Skip, Status, example
from rl4llm.losses.script import Script
from rl4llm.losses.target import Feature

KIND = ranks.KIND


def idle_rank(bench: Bench) -> Check:
    layouts = [layout for layout in bench.traits.layouts if layout.ranks > 1 and layout.pieces == 1]
    if not layouts:
        raise Skip("it ran on one rank: add --ranks 2")
    if bench.traits.trainer:
        raise Skip("a trainer deals out the rows itself")
    whole = bench.batch(layouts[0].ranks)
    idle = whole.group_ids == 0
    staged: list[tuple[str, Script, Status, str | None]] = [
        ("rewards all tie", batches.with_rewards(whole, whole.rewards * ~idle), "fail", None)
    ]
    if bench.has(Feature.MASKED_ROWS):
        emptied = whole.but(mask=whole.mask & ~idle[:, None])
        staged.append(("rows are all masked", emptied, "warn", never("masked-rows")))
    for what, script, status, unless in staged:
        weights = bench.weights(script)
        try:
            bench.run(script.but(layout=layouts[0]))
        except Crash as crash:
            cause = "A rank returns early or takes another branch. Run the same code, and multiply by 0."
            shown = example("as one rank weighs it; of several, the first holds group 0", script, weights)
            return Check(status, f"when one rank's {what}: {crash}", cause, example=shown, unless=unless)
    return Check("pass", "a rank with nothing to learn from holds up no other")


CHECKS = {"collectives.idle-rank": idle_rank}
