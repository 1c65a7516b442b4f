"""A plan's figures, as data. Its JSON holds all of it, so `load_plan` can make the report again."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

from rl4llm.errors import UsageError
from rl4llm.planning.intervals import Interval
from rl4llm.planning.pool import Origin
from rl4llm.planning.report import document
from rl4llm.plumbing.disk import read_text
from rl4llm.report.document import Document
from rl4llm.report.result import Result
from rl4llm.teaching import Solved

WASTED = "wasted-prompts.jsonl"


@dataclass(frozen=True)
class Row:
    """An estimator ĝ on one group of a prompt drawn at random. g is the gradient of the mean total reward.

    Each figure is an `Interval`, or null with a reason.

    Attributes:
        estimator: as it was spelled.
        group_size: responses per prompt.
        groups_per_batch: how many groups share its normalisers: a number, "inf" for the large batch, or null
            where that changes nothing.
        scale: ⟨E ĝ, g⟩/‖g‖², which is 1 for an unbiased estimator.
        cosine: between E ĝ and g.
        variance: E‖ĝ‖² − ‖E ĝ‖², within and between prompts. A step of P prompts has 1/P of it.
        useful_snr: the squared part of E ĝ that lies along g, over the variance.
        drift: for each reward, `length` and `truncated`, ⟨E ĝ, the gradient of its mean⟩. A plain step of η
            changes that mean by η times this. In Adam's geometry that holds up to one positive factor for
            each estimator.
        prompts_per_step: 1/useful_snr: the prompts at which a step's signal is as large as its noise.
        quietest: whether it has the highest useful SNR at its group size.
        against_quietest: its useful SNR over that one's.
        reason: why the first figure that is null is so.
        reasons: the same for each, by its key, as in "cosine" or "drift.length".
    """

    estimator: str
    group_size: int
    groups_per_batch: int | str | None
    scale: Interval | None
    cosine: Interval | None
    variance: Interval | None
    useful_snr: Interval | None
    drift: Mapping[str, Interval | None]
    prompts_per_step: Interval | None
    quietest: bool
    against_quietest: Interval | None
    reason: str | None
    reasons: Mapping[str, str]


@dataclass(frozen=True)
class Signal:
    """Whether the pool shows a true gradient.

    Attributes:
        found: whether ‖g‖² can be told from zero.
        square: ‖g‖²; null if the reward varies on fewer than three prompts.
        varying_prompts: those whose responses do not all have one reward.
        prompts_needed: if none is found, about the pool that would show one of the estimated size; null if
            the estimate is too near zero to say.
        least_prompts_per_step: if none is found, the first row's `prompts_per_step` is at least this.
    """

    found: bool
    square: Interval | None
    varying_prompts: int
    prompts_needed: int | None
    least_prompts_per_step: float | None


@dataclass(frozen=True)
class Reward:
    """One reward's part in the run.

    Attributes:
        name: the function's.
        weight: what it is multiplied by in the total.
        mean: over the pool's responses that it scored, before the weight.
        advantage_share: its part of the pool's advantages r − group mean, as `diagnose` counts it.
        gradient_share: its part of the true gradient, ⟨its weighted gradient, g⟩/‖g‖². The shares add up to
            1, and a reward that the others pull against has a negative one.
    """

    name: str
    weight: float
    mean: float | None
    advantage_share: float | None
    gradient_share: Interval | None


@dataclass(frozen=True)
class WhatIf:
    """The first row under one change.

    Attributes:
        change: in words.
        useful_snr: against the gradient of the changed total reward.
        drift, reasons: as in a row.
    """

    change: str
    useful_snr: Interval | None
    drift: Mapping[str, Interval | None]
    reasons: Mapping[str, str]


@dataclass(frozen=True)
class Split:
    """The first row's estimator at one group size.

    Attributes:
        group_size: responses per prompt.
        useful_snr: of one group.
        rollouts_per_step: group_size/useful_snr: the rollouts at which a step's signal is as large as its
            noise.
        cost: that, over the first row's.
    """

    group_size: int
    useful_snr: Interval | None
    rollouts_per_step: Interval | None
    cost: Interval | None


@dataclass(frozen=True)
class Example:
    """A response from the pool.

    Attributes:
        prompt: as it was given.
        completion: its text, shortened if it is long.
        reward: its total.
    """

    prompt: Any
    completion: str
    reward: float


@dataclass(frozen=True, repr=False)
class Plan(Result):
    """What `rl4llm.plan` returns.

    Attributes:
        pool: what the pool was drawn from.
        prompts, rollouts: its size.
        mean_length: of its responses, in tokens.
        truncated: the share of them that were cut off.
        tied: the share of groups, of the first row's size, whose rewards give no advantage.
        signal: whether there is a true gradient.
        rewards: each reward's part.
        rows: one for each estimator and group size.
        what_ifs: the first row with other reward weights, masking or a shorter limit.
        splits: the first row's estimator at other group sizes.
        main_reward: the reward by which a prompt counts as solved; null for the total.
        wasted: the prompts that every rollout solved, or none; null if the reward has no level that is a
            pass.
        examples: a few of the responses.
        refused: what each estimator that "all" left out would need.
        notes: sentences on what the figures assume.
    """

    stem: ClassVar[str] = "plan"

    pool: Origin
    prompts: int
    rollouts: int
    mean_length: float
    truncated: float
    tied: float
    signal: Signal
    rewards: Sequence[Reward]
    rows: Sequence[Row]
    what_ifs: Sequence[WhatIf]
    splits: Sequence[Split]
    main_reward: str | None
    wasted: Solved | None
    examples: Sequence[Example]
    refused: Mapping[str, str]
    notes: Sequence[str]

    def document(self) -> Document:
        return document(self)

    def to_dict(self) -> dict[str, Any]:
        # Through JSON, since a prompt may hold anything.
        return json.loads(json.dumps(asdict(self), default=str))

    def records(self) -> Iterable[Mapping[str, Any]]:
        """Every row has the same columns: a figure that is null leaves its three empty."""
        blank = dict.fromkeys(each.name for each in fields(Interval))
        figures = [each.name for each in fields(Row) if str(each.type) == "Interval | None"]
        for row in self.to_dict()["rows"]:
            del row["reasons"]
            drift = {name: each or blank for name, each in row["drift"].items()}
            yield row | {name: row[name] or blank for name in figures} | {"drift": drift}

    def write_folder(self, folder: Path) -> list[Path]:
        wasted = [self.write_wasted(folder / WASTED)] if self.wasted else []
        return [*super().write_folder(folder), *wasted]

    def write_wasted(self, path: str | Path) -> Path:
        """Write the prompts that are always or never solved, to filter a dataset by.

        Args:
            path: gets JSON Lines of `{"prompt": ..., "solved": "always" or "never"}`.

        Returns:
            The path.
        """
        return (self.wasted or Solved(0, (), ())).write(Path(path).expanduser())


def load_plan(path: str | Path) -> Plan:
    """Open a plan that was saved as JSON.

    Args:
        path: the file, or the folder that holds plan.json.

    Returns:
        The plan, which can be saved in any other format.
    """
    path = Path(path).expanduser()
    path = path / "plan.json" if path.is_dir() else path
    text = read_text(path)
    try:
        held = json.loads(text)
        if held["format"] > Plan.format_version:
            raise UsageError(f"{path} was written by a later rl4llm (format {held['format']}): upgrade")
        lists = {"rewards": Reward, "rows": Row, "what_ifs": WhatIf, "splits": Split, "examples": Example}
        held |= {key: [_built(kind, each) for each in held[key]] for key, kind in lists.items()}
        held |= {"pool": _built(Origin, held["pool"]), "signal": _built(Signal, held["signal"])}
        if wasted := held["wasted"]:
            held["wasted"] = Solved(wasted["prompts"], tuple(wasted["always"]), tuple(wasted["never"]))
        return Plan(**{each.name: held[each.name] for each in fields(Plan)})
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is not a plan: give the JSON that `rl4llm plan` wrote") from error


def _built(kind: Any, held: Mapping[str, Any]) -> Any:
    def value(declared: str, given: Any) -> Any:
        if declared.startswith("Mapping") and "Interval" in declared:
            return {name: each and Interval(**each) for name, each in given.items()}
        return Interval(**given) if given and "Interval" in declared else given

    return kind(**{each.name: value(str(each.type), held[each.name]) for each in fields(kind)})
