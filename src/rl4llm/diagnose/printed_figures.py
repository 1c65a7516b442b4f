"""Figures in a console log: the dicts that a Trainer prints, and lines of `key=value` or `Key: value`.

Numbers are matched as text, and nothing is evaluated. A Trainer's step is only in the progress bar around its
dict.
"""

import re
from array import array
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from rl4llm.diagnose.columns import EVALUATION, GUESSED, Names, held_out
from rl4llm.diagnose.table import Table, as_number, as_step

# The bars of loading and mapping have a description, which ends in a colon.
_BAR = r"(?P<described>:\s*)?(?<!\d)\d{1,3}%\|[^|]*\|\s*(?P<done>\d{1,15})/(?P<total>\d{1,15})"
_BAR_OR_DICT = re.compile(rf"(?=[:\d{{])(?:{_BAR}|(?P<dict>\{{\s*['\"][^{{}}]*\}}))")
_ITEM = re.compile(r"""['"]([^'"]+)['"]\s*:\s*([^,}]*)""")
_OPENING = re.compile(r"\{\s*(['\"]|$)")
_LONGEST_DICT = 8000
_BARS_KEPT = 8
# Before a dict or a pair, this says that it is not one of the run's steps.
_ASIDE = re.compile(
    r"warn|error|exception|deprecat|config|arguments|\bk?w?args\b|namespace|hyperparam|_states", re.I
)
_STEP = re.compile(
    r"(?<![a-z])(?:step|iter(?:ation)?|update|batch)\s*[\[(#:=]*\s*(\d{1,15})(?![\d.]\d)", re.I
)
_EPOCH = re.compile(r"(?<![a-z])epoch\s*[\[(#:=]*\s*(\d{1,9})(?:/\d+)?(?!\.?\d)", re.I)
_COUNT = re.compile(r"(?<![\w./-])(\d{1,15})\s?/\s?\d{1,15}(?![\w./])")
_LEVEL = re.compile(r"\b(?:INFO|DEBUG|NOTICE)\b(?::\w[\w.]*:)?")
_NAME = r"[A-Za-z_][\w/@.-]*"
_NUMBER = r"(?:[\w.]+\()?[-+−]?(?:[\d.]+(?:,\d+)?(?:e[-+]?\d+)?|nan|inf)(?![\w:])%?"
# A colon that a name could stand before, unlike those of a progress bar's times.
_NAMED = re.compile(r":(?<![\[<]\d\d:)")
_PLAIN_PAIR = re.compile(rf"({_NAME})=(-?\d[\d.]*(?:e[-+]?\d+)?(?<!\.))")
_PAIR = re.compile(
    rf"(?<![\w/@.-])((?:{_NAME} ){{0,3}}?{_NAME})\s*(?:[:=]\s*({_NUMBER})|=([^\s,;|]+))",
    re.I,
)


def printed_pairs(line: str, names: Names) -> dict[str, object]:
    """The figures and labels on a line such as `Epoch 1 (3/120), Reward: 0.2, kl=0.01`."""
    if len(line) > _LONGEST_DICT or ("=" not in line and not _NAMED.search(line)):
        return {}
    row: dict[str, object] = {}
    rest, end = "", 0
    # Most such lines end in plain pairs, which need no search.
    words, plain = line.split(), {}
    while len(words) > 1 and "=" in words[-2] and (pair := _PLAIN_PAIR.fullmatch(words[-1])):
        plain[pair[1]] = as_number(pair[2])
        words.pop()
    line = _LEVEL.sub(",", " ".join(words) if plain else line)
    for found in _PAIR.finditer(line):
        rest, end = f"{rest} {line[end : found.start()]}", found.end()
        key, number, label = found.groups()
        *before, last = key.split()
        if before and (label or _is_step(last, names)) and not names.role(key):
            rest, key = f"{rest} {' '.join(before)}", last
        row[key] = label if number is None else _printed_number(number)
    row.update(reversed(plain.items()))
    if _ASIDE.search(rest) or not any(isinstance(value, float) for value in row.values()):
        return {}
    if held_out(rest):
        row = {
            key if _is_step(key, names) or not names.meaning(key) else f"eval {key}": v
            for key, v in row.items()
        }
    rest += line[end:]
    if epoch := _EPOCH.search(rest):
        row["epoch"], rest = epoch[1], rest.replace(epoch[0], " ")
    if not any(_is_step(key, names) and key.lower() != "epoch" for key in row):
        if step := _STEP.search(rest):
            row["step"] = step[1]
        elif counts := _COUNT.findall(rest):
            row["step"] = counts[-1]
    figures = any(names.meaning(key) and not _is_step(key, names) for key in row)
    return row if figures or (len(row) > 1 and any(_is_step(key, names) for key in row)) else {}


def _is_step(key: str, names: Names) -> bool:
    meant = names.meaning(key)
    return meant is not None and meant.figure == "step"


def _printed_number(text: str) -> float | None:
    """A program prints a comma between thousands, or as its locale's decimal mark."""
    if text[-1].isdigit() and "," not in text and "−" not in text:
        return as_number(text)
    text = text.replace("−", "-").replace(",", "" if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}%?", text) else ".")
    number = as_number(text.rstrip("."))
    return number / 100 if number is not None and text.endswith("%") else number


@dataclass(slots=True)
class _Row:
    """`before` and `after` hold the nearest count of each bar, by the bar's total.

    A row is `aside` if it is an evaluation's or the probe's, which come between the trainer's regular lines.
    """

    keys: tuple[str, ...]
    values: "array[float]"
    aside: bool
    step: int | None
    epoch: float | None
    before: dict[int, int]
    after: dict[int, int] = field(default_factory=dict)

    def count(self, total: int, redrawn: bool) -> int | None:
        first, second = (self.after, self.before) if redrawn else (self.before, self.after)
        return first.get(total, second.get(total))


class PrintedDicts:
    """Takes a log's lines in turn."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._rows: list[_Row] = []
        self._bars: dict[int, int] = {}
        self._open = ""
        # For each set of keys that was printed: those of figures, and that of the step.
        self._kinds: dict[tuple[str, ...], tuple[tuple[str, ...], str | None]] = {}

    def take(self, line: str) -> bool:
        """Whether the line holds a dict, or part of one."""
        # A terminal may have wrapped a dict over several lines.
        text, self._open = self._open + line, ""
        opened = text.rfind("{")
        if opened > text.rfind("}") and len(text) - opened < _LONGEST_DICT and _OPENING.match(text, opened):
            text, self._open = text[:opened], text[opened:].rstrip("\n")
        taken = bool(self._open)
        for found in _BAR_OR_DICT.finditer(text) if "%|" in text or "}" in text else ():
            if found["dict"]:
                taken, before = True, text[: found.start()]
                if not _ASIDE.search(before):
                    self._take_dict(dict(_ITEM.findall(found["dict"])), _STEP.search(before))
            elif not found["described"] or text[: found.start()].strip().lower().endswith("training"):
                self._take_bar(int(found["done"]), int(found["total"]))
        return taken

    def _take_bar(self, done: int, total: int) -> None:
        self._bars.pop(total, None)
        self._bars[total] = done
        if len(self._bars) > _BARS_KEPT:
            del self._bars[next(iter(self._bars))]
        if self._rows:
            self._rows[-1].after.setdefault(total, done)

    def _take_dict(self, items: dict[str, str], announced: re.Match[str] | None) -> None:
        """A dict without a step, an epoch or a loss is someone else's, such as a completion's."""
        keys, counter = self._kind(tuple(items))
        step = as_step(items[counter]) if counter else as_step(announced[1]) if announced else None
        epoch = as_number(items.get("epoch"))
        if "train_runtime" in items or (step is None and epoch is None and "loss" not in items):
            return
        try:
            values = array("d", [float(items[key].strip("'")) for key in keys])
        except ValueError:
            numbers = {key: number for key in keys if (number := as_number(items[key])) is not None}
            keys, values = tuple(numbers), array("d", numbers.values())
        if keys:
            aside = all(key.startswith("probe/") or self._evaluates(key) for key in keys)
            self._rows.append(_Row(keys, values, aside, step, epoch, dict(self._bars)))

    def _evaluates(self, key: str) -> bool:
        meant = self._names.meaning(key)
        return meant is not None and meant.figure.startswith(EVALUATION)

    def _kind(self, keys: tuple[str, ...]) -> tuple[tuple[str, ...], str | None]:
        if keys not in self._kinds:
            meanings = {key: meant for key in keys if (meant := self._names.meaning(key))}
            # An epoch is too coarse to be the step.
            counters = {
                k: m.rank for k, m in meanings.items() if m.figure == "step" and m.rank <= GUESSED + 2
            }
            figures = tuple(key for key, meant in meanings.items() if meant.figure not in ("step", "run"))
            self._kinds[keys] = figures, min(counters, key=counters.__getitem__, default=None)
        return self._kinds[keys]

    def put_into(self, table: Table) -> None:
        rows = _without_strays(self._rows)
        trained = [row for row in rows if not row.aside]
        from_bar, bar = _bar_steps(trained)
        steps = _named_steps(trained) or from_bar
        if trained and not steps:
            table.shared.note(
                f"No progress bar in {table.name} gives each line its step, so its lines are numbered from 1."
            )
        following, step = iter(steps or _counted_steps(trained)), 0
        for row in rows:
            step = ((bar and row.count(*bar)) or step + (not trained)) if row.aside else next(following)
            figures = dict(zip(row.keys, row.values, strict=True))
            table.add({"step": float(step if row.step is None else row.step), **figures})
        if rows and self._open:
            table.shared.note(f"{table.name} is cut off in its last line of figures, which is left out.")


def _without_strays(rows: list[_Row]) -> list[_Row]:
    """A rare dict with at most half of the usual figures was printed by something else."""
    kinds = Counter(row.keys for row in rows if not row.aside)
    usual, count = kinds.most_common(1)[0] if kinds else ((), 0)
    strays = {keys for keys, seen in kinds.items() if 5 * seen <= count and 2 * len(keys) <= len(usual)}
    return [row for row in rows if row.aside or row.step is not None or row.keys not in strays]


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
