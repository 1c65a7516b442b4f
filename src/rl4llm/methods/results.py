"""What training returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policy
from rl4llm.core.sampler import Sampler
from rl4llm.core.task import Task
from rl4llm.errors import UsageError, unknown, whole
from rl4llm.methods import archive
from rl4llm.methods.report import LABELS, training_document, training_notes
from rl4llm.report.data import plain
from rl4llm.report.document import Document
from rl4llm.report.result import Result

FIGURES = (
    "reward", "gold_reward", "entropy", "kl_to_ref", "kl_to_optimal", "length", "variance", "variance_stderr",
    "rollouts",
)  # fmt: skip
_TRAINING_KEYS = (
    "task", "steps", "group_size", "learning_rate", "decay", "expected", "complete", "budget", "lag", "draw",
)  # fmt: skip
_RUN_KEYS = ("epochs", "responses", "sampled", "seeds", "steps", "keeps_state", "control", "draw")


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One method's training, for each of its seeds.

    Its curves, which are also the figures in the JSON and CSV files, are all exact for the policy at that
    step, except a variance that has a standard error:

    - `reward`: E[r]. `gold_reward` is the true reward, on a task whose `reward` is a proxy.
    - `kl_to_ref`, `kl_to_optimal`: KL(π‖reference) and KL(π‖π*) of a whole response. β = 0 has no π*.
    - `entropy`, `length`: a response's entropy in nats, and its mean number of tokens.
    - `variance`: the trace of the covariance of one step's gradient.
    - `variance_stderr`: there where `variance` is sampled, for want of a quick exact route. If all the draws
      agree it is unknown: None in `rows`, `final` and the files, and NaN in an array.
    - `rollouts`: how many have been drawn so far.

    A KL is summed from terms that cannot cancel, and is 0 once rounding could reach its third digit. So is a
    reward below 1e-12 of the terms that it is made of. A variance whose third digit is in doubt is 0 if it is
    surely below 1e-18, and is otherwise sampled.

    Attributes:
        method: its spelling or label.
        kl: the KL term that was trained with, if there was an explicit one.
        beta: that of the π* in `kl_to_optimal`; 0 if there is no such curve.
        epochs: updates on each step's responses.
        responses: how many a step draws per prompt.
        sampled: False where the updates were exact. There is then one run, whatever the seeds.
        seeds: those of the runs.
        steps: the steps at which figures were recorded, (record,).
        curves: by name, (seed, record, prompt).
        prompt_weights: each prompt's share of training, (prompt,).
        reference: the policy where training started.
        params: (seed, record, ...) the parameters at every record, or at the last alone.
        old: the policy that a ratio rule compared with, "lagged" or "proximal"; None if it drew on policy.
        state: what it takes to go on, if the run is unfinished.
        origin: a digest of the user's code behind the method.
        groups_per_batch: the batch that its normalisers spanned: a count, or `math.inf` ("inf" in JSON) for
            the large batch. None if it has no such normaliser.
        keeps_state: whether the user's code was seen to keep state or draw random numbers.
        control: each seed's table at the end, (seed, entry), for a sampled method with `control=`.
        draw: how its groups were drawn. A method that has no groups draws independently.
        notes: where it was not trained as asked, and why. They are among the training's `notes`.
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
    groups_per_batch: float | None = None
    keeps_state: bool = False
    control: Array | None = None
    draw: str = "independent"
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"Run({self.method!r}, {len(self.seeds)} seeds, {self.steps[-1]} steps)"

    def curve(self, name: str, prompt: int | None = None) -> Array:
        """One figure along the run.

        Args:
            name: a key of `curves`.
            prompt: its number. By default the mean over prompts by their share of training; the variance
                is then that of the mean of one group per prompt, and rollouts add up.

        Returns:
            An array of shape (seed, record).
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
        """The lower quartile, the median and the upper quartile over seeds, each of shape (record,).

        Args:
            name, prompt: as for `curve`.
        """
        low, median, high = np.quantile(self.curve(name, prompt), [0.25, 0.5, 0.75], axis=0)
        return low, median, high

    def final(self, name: str, prompt: int | None = None) -> Any:
        """The median over seeds at the last step: a float, or None for a `variance_stderr` that is unknown.

        Args:
            name, prompt: as for `curve`.
        """
        median = float(self.band(name, prompt)[1][-1])
        return None if name == "variance_stderr" and math.isnan(median) else median

    def stderr(self, name: str, prompt: int | None = None) -> float | None:
        """The standard error of `final`, if the seeds' results are about normal; None with one seed.

        Args:
            name, prompt: as for `curve`.
        """
        ends = self.curve(name, prompt)[:, -1]
        return float(np.sqrt(np.pi / 2 * ends.var(ddof=1) / len(ends))) if len(ends) > 1 else None

    def policy(self, seed: int | None = None, step: int | None = None) -> Policy:
        """A policy of the run, for `compare(at=...)` or `rl4llm.metrics`.

        Args:
            seed: whose; the first seed's by default.
            step: the last by default. Any other needs `keep_policies`, and must be a recorded one.
        """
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
        """A row per seed and prompt, "all" included: `method`, `seed`, `step`, `prompt` and the figures.

        Args:
            every_step: at every record, not only the last.
        """
        prompts = [*range(len(self.prompt_weights)), None]
        names = [name for name in FIGURES if name in self.curves]
        curves = {prompt: {name: plain(self.curve(name, prompt)) for name in names} for prompt in prompts}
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


@dataclass(frozen=True, eq=False, repr=False)
class Training(Result):
    """Runs of several methods under the same settings. Index it by a method's name or place.

    Its JSON has the settings below and the sampler's, `network` for a network, `notes`, and two lists. `rows`
    has each method's final medians over seeds, per prompt and for "all": `method`, `kl`, `beta`, `prompt`,
    `step`, the figures of `Run`, and in `stderr` their standard errors over seeds. `runs` has each method's
    settings and `curves` over all prompts, (seed, record). The CSV has a row per method, seed, record and
    prompt.

    Attributes:
        task: the task's name.
        signature: tells the task from others of that name.
        steps: how many were asked for; with a `budget`, the most that any method took.
        group_size, learning_rate, decay, expected, budget, lag, draw: as `train` was given them.
        runs: one `Run` for each method.
        complete: False if it was cut short, by Ctrl-C or an error.
        sampler: its `temperature`, `top_k`, `noise` and `seed`.
        request: all the options, as JSON, which a resumed training must repeat.
    """

    stem = "run"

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
    request: str = "{}"
    draw: str = "independent"

    @property
    def held_out(self) -> list[int]:
        """The prompts that were measured but not trained on."""
        return np.flatnonzero(self.runs[0].prompt_weights == 0).tolist()

    def document(self, per_prompt: bool = False) -> Document:
        """Where each method ended, how to read that, and the curves.

        Args:
            per_prompt: show each prompt's figures in the main table.
        """
        return training_document(self, per_prompt)

    def to_dict(self) -> dict[str, Any]:
        rows, runs = [], []
        for run in self.runs:
            facts: dict[str, Any] = {"method": run.method, "kl": run.kl, "beta": run.beta}
            if batch := run.groups_per_batch:
                facts["groups_per_batch"] = "inf" if batch == math.inf else batch
            names = [name for name in FIGURES if name in run.curves]
            for prompt in [*range(len(run.prompt_weights)), None]:
                place = {"prompt": "all" if prompt is None else prompt, "step": run.steps[-1]}
                finals = {name: run.final(name, prompt) if name in names else None for name in FIGURES}
                errors = {name: run.stderr(name, prompt) for name in names if name in LABELS}
                rows.append(facts | place | finals | {"stderr": errors if len(run.seeds) > 1 else None})
            facts |= {name: getattr(run, name) for name in _RUN_KEYS}
            runs.append(facts | {"curves": {name: run.curve(name) for name in names}})
        sampler, network = self.sampler, self.runs[0].reference.about
        return plain(
            {
                **({"network": network.to_dict()} if network else {}),
                **{name: getattr(self, name) for name in _TRAINING_KEYS},
                "temperature": sampler.temperature,
                "top_k": sampler.top_k,
                "sampler_noise": sampler.noise,
                "sampler_seed": sampler.seed,
                "notes": training_notes(self),
                "rows": rows,
                "runs": runs,
            }
        )

    def records(self) -> list[dict[str, Any]]:
        return self.rows(every_step=True)

    def write_folder(self, folder: Path) -> list[Path]:
        """The run itself as run.npz or, if that is taken, run-2.npz and so on, and its report beside it."""
        saved = archive.write_new(self, folder)
        return [saved, *self.write_beside(saved)]

    def write_beside(self, saved: Path) -> list[Path]:
        """The curves as CSV and JSON, the figure and the page, under the name of the saved run."""
        return [self.write_file(saved.with_suffix(suffix)) for suffix in (".csv", ".json", ".png", ".html")]

    def __getitem__(self, method: str | int) -> Run:
        if isinstance(method, int):
            return self.runs[method]
        runs = {run.method.replace(" ", ""): run for run in self.runs}
        if method.replace(" ", "") not in runs:
            raise unknown("method in this run,", method, runs)
        return runs[method.replace(" ", "")]

    def rows(self, every_step: bool = False) -> list[dict[str, Any]]:
        """A tidy table: one row per method, seed and prompt, as `Run.rows` gives them.

        Args:
            every_step: at every record, not only the last.
        """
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
