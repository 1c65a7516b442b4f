"""An estimator as a trainer holds it: what it needs, what is refused, and what goes into a checkpoint."""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.estimators.advantages.turns import Gigpo, MtGrpo, VoidFiltered
from rl4llm.estimators.batch import Batch
from rl4llm.estimators.control import Best, Learned, Table
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.learner import Learner
from rl4llm.plumbing.disk import replacing, write_text
from rl4llm.trainers.plugin.torch_loss import TorchLoss, refusal
from rl4llm.usercode import saving
from rl4llm.usercode.state import Snapshot

TABLE_FILE, FUNCTION_FILE = "rl4llm_control.json", "rl4llm_function.npz"
FORMAT_VERSION = 1
_NEVER = {
    "distributions": "the probabilities of the whole vocabulary",
    "sum_pi_squared": "the probabilities of the whole vocabulary",
    "states": "a number for each state of a task",
    "observations": "an environment's observations",
}


class Plugin:
    """An estimator in a trainer, with all that it remembers from one round to the next.

    Attributes:
        loss: the user's torch loss, if the estimator is one.
        reads: the per-token arrays on which the other responses' weights depend. If there are any, a round
            must be shown the whole batch's before each optimiser step.
    """

    def __init__(self, estimator: Estimator, trainer: str) -> None:
        self.estimator = estimator
        self.learner: Learner | None = None
        self.loss = TorchLoss.of(estimator, trainer)
        own = estimator.advantage.structure
        self._check(trainer, {*own.reads, *getattr(estimator.advantage, "inputs", ())})
        self.start = Snapshot(*estimator.structure.code)
        self.reads = set(own.reads) | (self.loss.shared if self.loss else set())
        by_group = any(rule.structure.scope == "group" for rule, _, _ in estimator.rules)
        if estimator.reward_kl or by_group:
            self.reads.add("logprobs")
        self.in_pieces = not by_group and not (self.loss and self.loss.gives_advantages)
        """Whether its ratio rules can be applied to a micro-batch alone."""

    def _check(self, trainer: str, reads: Collection[str]) -> None:
        estimator, advantage = self.estimator, self.estimator.advantage
        try:
            needs_task = advantage.values(None, None) is not None  # type: ignore[arg-type]
        except (AttributeError, TypeError):
            needs_task = True
        if needs_task:
            fix = "use a baseline from the group, such as rloo"
            raise refusal(estimator, trainer, "a critic, an exact baseline or a greedy response", fix)
        if isinstance(advantage, Gigpo | MtGrpo | VoidFiltered):
            raise refusal(estimator, trainer, "an environment's reply to each turn")
        kl = estimator.kl
        reads = {*reads, *(kl.structure.reads if kl else ()), *["distributions"] * bool(kl and kl.on_states)}
        for name in sorted(_NEVER.keys() & reads):
            raise refusal(estimator, trainer, _NEVER[name])
        if isinstance(estimator.control, Best):
            raise refusal(estimator, trainer, "a task's exact moments", "use control=learned")
        if 1 < estimator.groups_per_batch < np.inf:
            raise UsageError(
                f"{trainer} sets the batch: leave groups_per_batch out of {estimator.name}, or give 1"
            )

    @property
    def needs_reference(self) -> bool:
        named = self.loss.names if self.loss else getattr(self.estimator.advantage, "inputs", ())
        return bool(self.estimator.beta and self.estimator.kl) or "ref_logprobs" in named

    @property
    def needs_sampler(self) -> bool:
        named = self.loss.names if self.loss else getattr(self.estimator.advantage, "inputs", ())
        return "sampler_logprobs" in named or any("sampler" in rule[1:] for rule in self.estimator.rules)

    @property
    def differentiates_entropies(self) -> bool:
        return bool(self.estimator.entropy_bonus or (self.loss and "entropies" in self.loss.names))

    def baselines(self, batch: Batch) -> Array | None:
        """A control's b. Its table is for one group size, so a group that has lost a response has none."""
        control, size = self.estimator.control, batch.rewards.shape[-1]
        if isinstance(control, Table) and len(control.values) == size * (1 + (control.length is not None)):
            return control.of_batch(batch, self.estimator.dynamic)
        if self.learner is not None and self.learner.size == size:
            return self.learner.baselines(batch.rewards, batch.lengths)
        return None

    def expect(self, size: int) -> None:
        """Get ready for groups of this size."""
        self.estimator.check_group(size)
        if isinstance(self.estimator.control, Learned) and self.learner is None:
            self.learner = Learner(self.estimator, size)

    def save(self, folder: Path) -> None:
        """Into a checkpoint: the learned table as JSON, and what the user's function remembers."""
        if self.learner is not None:
            saved = {
                "format_version": FORMAT_VERSION,
                "estimator": self.estimator.name,
                "table": vars(self.learner.table()),
                "learner": {name: array.tolist() for name, array in self.learner.state.items()},
            }
            write_text(folder / TABLE_FILE, json.dumps(saved))
        if self.start.remembered:
            with replacing(folder / FUNCTION_FILE) as path, path.open("wb") as file:
                np.savez(file, **saving.encoded(self.start, [self.start.now()]))  # type: ignore[arg-type]

    def load(self, folder: Path) -> None:
        """From a checkpoint. One that was trained without a learned control starts an empty table."""
        try:
            if self.learner is not None and (file := folder / TABLE_FILE).exists():
                saved = json.loads(file.read_bytes())
                if saved["format_version"] > FORMAT_VERSION:
                    raise UsageError(f"{file} is from a later rl4llm: upgrade, or delete it to learn afresh")
                self.learner.load({name: np.array(each, float) for name, each in saved["learner"].items()})
            if self.start.roots and (file := folder / FUNCTION_FILE).exists():
                with np.load(file) as arrays:
                    saving.decoded(self.start, arrays)[0].restore()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"{file} is damaged, or is of other code: delete it to go on without it"
            ) from error
