"""The rows of docs/evidence/faults.md that are about TRL, verl and OpenRLHF."""

import re
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[2] / "docs" / "evidence" / "faults.md"
ROW = re.compile(
    r"^\| \w+ ([\d.]+)(?:, fixed in ([\d.]+))? \|.*rl4llm audit (trl|verl|openrlhf) (.*)` \| `(.*)` \|$", re.M
)


class Fault(NamedTuple):
    version: str
    fixed_in: str
    trainer: str
    overrides: list[str]
    check: str

    def __str__(self):
        return f"{self.trainer}-{self.version}-{self.overrides[-1]}"


def listed():
    rows = ROW.findall(PAGE.read_text(encoding="utf-8"))
    return [Fault(*row[:3], row[3].split(), row[4]) for row in rows]
