"""The long task with turns: its exact figures at 50 turns, and how their cost grows with the graph."""

import rl4llm
from benchmarks.harness import Result, best_time
from rl4llm.estimators.catalogue.turns import ENTRIES
from rl4llm.exact.group.tabulate import tabulate

THREE = ("rloo", "grpo", "turn-reward-to-go")


def _time(turns: int) -> tuple[float, int]:
    """With the task built anew and no table kept, and the number of the graph's moves."""

    def work() -> None:
        tabulate.cache_clear()
        assert all(row.exact for row in rl4llm.compare(THREE, rl4llm.make_task("trail", length=turns)).rows)

    return best_time(work), rl4llm.make_task("trail", length=turns).language.next_state.size


def run() -> list[Result]:
    (short, small), (long, large) = _time(50), _time(500)
    every = best_time(lambda: rl4llm.compare(list(ENTRIES), "tool"), 1, warm_up=False)
    return [
        Result(
            f"{', '.join(THREE)} on trail, 50 turns",
            f"{short * 1e3:.0f} ms",
            target="under 1 s",
            met=short < 1,
        ),
        Result(
            "the same at 500 turns",
            f"{long * 1e3:.0f} ms: {long / short:.1f}x",
            f"the graph: {large / small:.1f}x",
            "no faster than the graph",
            long / short <= large / small,
        ),
        Result(f"the {len(ENTRIES)} methods for turns on tool, G = 8", f"{every:.1f} s"),
    ]
