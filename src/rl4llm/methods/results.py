"""What training returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policy
from rl4llm.core.sampler import Sampler
from rl4llm.core.task import Task
from rl4llm.errors import UsageError, unknown, whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES = (
    "reward", "gold_reward", "entropy", "kl_to_ref", "kl_to_optimal", "length", "variance", "variance_stderr",
    "rollouts",
)  # fmt: skip


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One method's training, for each of its seeds.

    Attributes:
        kl: the KL term that was trained with, if there was an explicit one.
        beta: that of the π* in `kl_to_optimal`; 0 if there is no such curve.
        sampled: False where the updates were exact. There is then one run, whatever the seeds.
        steps: the steps at which figures were recorded.
        curves: by name, (seed, record, prompt). All are exact for the policy at that step, except
            `variance` (of one group's gradient) where `variance_stderr` is there and not 0.
            `rollouts` counts those drawn so far.
        responses: how many a step draws per prompt.
        reference: where training started.
        params: (seed, record, ...) the parameters at every record, or at the last alone.
        old: the policy that a ratio rule compared with, "lagged" or "proximal"; None if it drew on policy.
        state: what it takes to go on, if the run is unfinished.
        origin: a digest of the user's files behind the method.
    """

    method: str
    kl: str | None
    beta: float
    epochs: int
    responses: int
    sampled: bool
    seeds: tuple[int, ...]
    steps: Array
    curves: Mapping[str, Array]
    prompt_weights: Array
    reference: Policy
    params: Array
    old: str | None = None
    state: Mapping[str, Array] | None = None
    origin: str = ""

    def __repr__(self) -> str:
        return f"Run({self.method!r}, {len(self.seeds)} seeds, {self.steps[-1]} steps)"

    def curve(self, name: str, prompt: int | None = None) -> Array:
        """(seed, record), on one prompt or as the mean over prompts by their share of training.

        The variance over all prompts is that of the mean of one group per prompt, and rollouts add up.
        """
        if name not in self.curves:
            raise unknown(f"curve of {self.method},", name, self.curves)
        values, weights = self.curves[name], self.prompt_weights
        if prompt is not None:
            return values[..., whole("prompt", prompt, 0, len(weights) - 1)]
        if name == "rollouts":
            return values.sum(-1)
        if name == "variance_stderr":
            known = np.sqrt(np.nansum((values * weights**2) ** 2, axis=-1))
            return np.where((known == 0) & np.isnan(values).any(-1), np.nan, known)
        return (values * (weights**2 if name == "variance" else weights)).sum(-1)

    def band(self, name: str, prompt: int | None = None) -> tuple[Array, Array, Array]:
        """The lower quartile, the median and the upper quartile over seeds, at each record."""
        low, median, high = np.quantile(self.curve(name, prompt), [0.25, 0.5, 0.75], axis=0)
        return low, median, high

    def final(self, name: str, prompt: int | None = None) -> float:
        """The median over seeds at the last step."""
        return float(self.band(name, prompt)[1][-1])

    def stderr(self, name: str, prompt: int | None = None) -> float | None:
        """The standard error of `final`, if the seeds' results are about normal; None with one seed."""
        ends = self.curve(name, prompt)[:, -1]
        return float(np.sqrt(np.pi / 2 * ends.var(ddof=1) / len(ends))) if len(ends) > 1 else None

    def policy(self, seed: int | None = None, step: int | None = None) -> Policy:
        """By default the first seed's, at the last step."""
        if self.sampled and seed is not None and seed not in self.seeds:
            raise UsageError(f"{self.method} has no seed {seed}: it has {_some(list(self.seeds))}")
        kept = self.steps[-self.params.shape[1] :].tolist()
        if step is not None and step not in kept:
            raise UsageError(
                f"{self.method} kept no policy at step {step}, only at {_some(kept)}: "
                "train with --keep-policies for one at every record"
            )
        index = self.seeds.index(seed) if self.sampled and seed is not None else 0
        return self.reference.with_params(self.params[index, -1 if step is None else kept.index(step)])

    def rows(self, every_step: bool = False) -> list[dict[str, Any]]:
        """One per seed and prompt, "all" included, at the last step or at every record."""
        prompts = [*range(len(self.prompt_weights)), None]
        names = [name for name in FIGURES if name in self.curves]
        curves = {prompt: {name: self.curve(name, prompt).tolist() for name in names} for prompt in prompts}
        return [
            {
                "method": self.method,
                "seed": seed if self.sampled else None,
                "step": int(self.steps[record]),
                "prompt": "all" if prompt is None else prompt,
                **{name: curve[index][record] for name, curve in curves[prompt].items()},
            }
            for index, seed in enumerate(self.seeds)
            for record in (range(len(self.steps)) if every_step else [-1])
            for prompt in prompts
        ]


@dataclass(frozen=True, eq=False)
class Training:
    """Runs of several methods under the same settings. Index it by a method's name or place.

    Attributes:
        task: the task's name.
        signature: tells the task from others of that name; see `signature_of`.
        complete: False if it was cut short, by Ctrl-C or an error.
        steps: with a `budget` of rollouts, the most that any method took.
        request: all the options, as JSON, which a resumed training must repeat.
    """

    task: str
    signature: tuple[float, ...]
    steps: int
    group_size: int
    learning_rate: float
    decay: str
    expected: bool
    runs: tuple[Run, ...]
    complete: bool = True
    budget: int | None = None
    lag: int = 0
    sampler: Sampler = field(default_factory=Sampler)
    request: str = field(default="{}", repr=False)

    def __str__(self) -> str:
        from rl4llm.methods.report import training_summary

        return str(training_summary(self))

    def _repr_html_(self) -> str:
        from rl4llm.methods.report import training_summary

        return training_summary(self).html()

    def to_pandas(self) -> Any:
        """A pandas.DataFrame with a row per method, seed, record and prompt."""
        from rl4llm.report.summary import data_frame

        return data_frame(self.rows(every_step=True))

    def figure(self) -> "Figure":
        """A new matplotlib figure of the curves."""
        from rl4llm.methods.report import training_figure

        return training_figure(self)

    def __getitem__(self, method: str | int) -> Run:
        if isinstance(method, int):
            return self.runs[method]
        runs = {run.method.replace(" ", ""): run for run in self.runs}
        if method.replace(" ", "") not in runs:
            raise unknown("method in this run,", method, runs)
        return runs[method.replace(" ", "")]

    def rows(self, every_step: bool = False) -> list[dict[str, Any]]:
        """A tidy table: one row per method, seed and prompt, at the last step or at every record."""
        return [row for run in self.runs for row in run.rows(every_step)]


def signature_of(task: Task) -> tuple[float, ...]:
    """A few numbers, equal up to rounding only for tasks with the same language, reference and true reward.

    A shifted reward, a proxy for it or a held-out prompt does not make another task.
    """
    true = task.gold or task.unshifted or task
    along = np.zeros(1) if true.edge_rewards is None else true.edge_rewards
    tables = (task.language.next_state, task.reference.probs, true.over_outcomes(true.outcomes), along)
    mixed = (float((np.ravel(table) * (2 + np.cos(np.arange(table.size)))).sum()) for table in tables)
    return (*map(float, task.reference.probs.shape), *mixed)


def _some(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers if len(numbers) <= 8 else [*numbers[:3], "...", numbers[-1]]))
