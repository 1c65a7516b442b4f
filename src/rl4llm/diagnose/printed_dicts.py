"""The dicts that a transformers Trainer prints. Their step is only in the progress bar around them."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from rl4llm.diagnose.keys import meaning
from rl4llm.diagnose.table import RunLog, as_number, step_of

# The bars of loading and mapping have a description, which ends in a colon.
_BAR = r"(?P<described>:\s*)?(?<!\d)\d{1,3}%\|[^|]*\|\s*(?P<done>\d{1,15})/(?P<total>\d{1,15})"
_BAR_OR_DICT = re.compile(rf"{_BAR}|(?P<dict>\{{\s*['\"][^{{}}]*\}})")
_PAIR = re.compile(r"""['"]([^'"]+)['"]\s*:\s*([^,}]*)""")
_OPENING = re.compile(r"\{\s*(['\"]|$)")
_LONGEST_DICT = 8000
_BARS_KEPT = 8


@dataclass(slots=True)
class _Row:
    """`before` and `after` hold the nearest count of each bar, by the bar's total."""

    figures: dict[str, float | None]
    step: int | None
    epoch: float | None
    before: dict[int, int]
    after: dict[int, int] = field(default_factory=dict)

    @property
    def aside(self) -> bool:
        """Whether it is an evaluation's or the probe's, which come between the trainer's regular lines."""
        return all(key.startswith(("eval", "probe/")) for key in self.figures)

    def count(self, total: int, redrawn: bool) -> int | None:
        first, second = (self.after, self.before) if redrawn else (self.before, self.after)
        return first.get(total, second.get(total))


class PrintedDicts:
    """Takes a log's lines in turn. Numbers are matched as text: nothing is evaluated."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        self._bars: dict[int, int] = {}
        self._open = ""
        self._keys: dict[str, str] = {}

    def take(self, line: str) -> None:
        # A terminal may have wrapped a dict over several lines.
        text, self._open = self._open + line, ""
        opened = text.rfind("{")
        if opened > text.rfind("}") and len(text) - opened < _LONGEST_DICT and _OPENING.match(text, opened):
            text, self._open = text[:opened], text[opened:].rstrip("\n")
        if "%|" not in text and "}" not in text:
            return
        for found in _BAR_OR_DICT.finditer(text):
            if found["dict"]:
                self._take_dict(dict(_PAIR.findall(found["dict"])))
            elif not found["described"] or text[: found.start()].strip().lower().endswith("training"):
                self._take_bar(int(found["done"]), int(found["total"]))

    def _take_bar(self, done: int, total: int) -> None:
        self._bars.pop(total, None)
        self._bars[total] = done
        if len(self._bars) > _BARS_KEPT:
            del self._bars[next(iter(self._bars))]
        if self._rows:
            self._rows[-1].after.setdefault(total, done)

    def _take_dict(self, pairs: dict[str, str]) -> None:
        """A dict without a step, an epoch or a loss is someone else's, such as a completion's."""
        figures = {self._keys.setdefault(k, k): as_number(v) for k, v in pairs.items() if meaning(k)}
        step, epoch = step_of(pairs), as_number(pairs.get("epoch"))
        if figures and (step is not None or epoch is not None or "loss" in figures):
            self._rows.append(_Row(figures, step, epoch, dict(self._bars)))

    def put_into(self, log: RunLog, name: str) -> None:
        trained = [row for row in self._rows if not row.aside]
        from_bar, bar = _bar_steps(trained)
        steps = _named_steps(trained) or from_bar
        if trained and not steps:
            log.note(f"No progress bar in {name} gives each line its step, so its lines are numbered from 1.")
        following, step = iter(steps or _counted_steps(trained)), 0
        for row in self._rows:
            step = ((bar and row.count(*bar)) or step) if row.aside else next(following)
            log.append(step if row.step is None else row.step, row.figures)
        if self._rows and self._open:
            log.note(f"{name} is cut off in its last line of figures, which is left out.")


def _named_steps(rows: list[_Row]) -> list[int]:
    steps = [row.step for row in rows if row.step is not None]
    return steps if len(steps) == len(rows) else []


def _bar_steps(rows: list[_Row]) -> tuple[list[int], tuple[int, bool] | None]:
    """The steps, and the bar that advances most evenly: not evaluation's, and not one drawn late.

    A quick step does not redraw the bar before its dict, but the bar is always redrawn after. In a pasted
    log only one of the two survives.
    """
    totals = Counter(total for row in rows for total in row.before | row.after)
    best: list[int] = []
    most, bar = -1.0, None
    for total, _ in totals.most_common(_BARS_KEPT):
        for redrawn in (False, True):
            counts = [row.count(total, redrawn) for row in rows]
            gaps = [b - a for a, b in pairwise(counts) if a is not None and b is not None and b > a]
            if None in counts[1:] or counts[-1] is None or len(gaps) < 0.8 * (len(rows) - 1) - 1:
                continue
            gap, even = Counter(gaps).most_common(1)[0] if gaps else (1, 0)
            if even > most and (gaps or len(rows) == 1):
                steps = [count for count in counts if count is not None]
                # A log may start between a bar and its dict, so that the first bar seen is the second's.
                if len(steps) < len(rows) or (len(steps) > 1 and steps[0] == steps[1]):
                    steps = steps[len(steps) - len(rows) + 1 :]
                    steps.insert(0, max(steps[0] - gap, 0))
                best, most, bar = steps, even, (total, redrawn)
    return best, bar


def _counted_steps(rows: list[_Row]) -> list[int]:
    """1, 2, 3 and so on, going back where the epoch does: there the run was resumed."""
    epochs: list[float] = []
    steps = []
    for row in rows:
        epoch = row.epoch or 0.0
        if row.epoch is not None and epochs and epoch < epochs[-1]:
            while epochs and epochs[-1] >= epoch:
                epochs.pop()
        epochs.append(epoch)
        steps.append(len(epochs))
    return steps
