"""The table of checks, and the decorator that makes an entry in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps

from rl4llm.audit.findings import Check
from rl4llm.audit.subject import Subject
from rl4llm.losses.target import Feature

Run = Callable[[Subject], Check]
FAMILIES = {
    "batch-split": "batch split",
    "normaliser": "the wrong count",
    "padding": "padding enters",
    "masked-rows": "masked rows count",
    "non-finite": "non-finite values in masked slots",
    "wrong-tokens": "wrong tokens trained",
    "misaligned": "log-probs misaligned",
    "groups-mixed": "groups mixed",
    "ties": "ties and gaps",
    "kl-gradient": "KL gradient",
    "sampler": "sampler and scorer differ",
    "stop-gradient": "stop-gradient",
    "clipping": "clipping",
    "option-dropped": "option dropped",
    "gae": "GAE through masked tokens",
    "entropy": "entropy term",
    "trajectories": "one trajectory as several rows",
    "packing": "packed rows run together",
    "critic": "the critic's loss",
    "distillation": "a teacher's logits",
    "precision": "precision",
    "ranks": "ranks and packing",
    "collectives": "ranks and packing",
    "expect": "not what the author meant",
}
"""The kind of bug that each family looks for, in the report's order. Any other comes last, by its name."""


@dataclass(frozen=True)
class Entry:
    """One check.

    Attributes:
        id: `family.name`, which never changes.
        right: what a right loss does, to follow the words "A right loss".
        about: the word of `losses.target.INPUTS` for the input that the whole check is about, if any.
        as_written: it sees the code as it is. The others see it without the tokens that it never trains.
    """

    id: str
    right: str
    run: Run
    about: str | None
    as_written: bool

    @property
    def family(self) -> str:
        return self.id.partition(".")[0]

    @property
    def kind(self) -> str:
        return FAMILIES.get(self.family, self.family)


ENTRIES: list[Entry] = []


def check(
    id: str,
    right: str,
    *,
    kinds: Sequence[str] = (),
    needs: Sequence[Feature | tuple[Feature, ...]] = (),
    weights: bool = False,
    about: str | None = None,
    as_written: bool = False,
) -> Callable[[Run], Run]:
    """Makes a check of a function in this folder that takes a `Subject` and returns a `Check`.

    A check whose needs are not met is skipped, with the reason.

    Args:
        id: `family.name`.
        right: what a right loss does, for the reference.
        kinds: the kinds of target that it applies to; by default all.
        needs: the features that the target must take. Of those in a tuple, any one will do.
        weights: it reads token weights, so the gradient must be made of the sampled tokens' scores.
        about: the input that it is wholly about, so that `--never` with this word skips it.
        as_written: show it the code as it is, even if that leaves some tokens untrained.
    """

    def register(function: Run) -> Run:
        @wraps(function)
        def run(subject: Subject) -> Check:
            if kinds:
                subject.need_kind(*kinds)
            for need in needs:
                subject.need(*need if isinstance(need, tuple) else (need,))
            if weights:
                subject.need_weights()
            return function(subject)

        ENTRIES.append(Entry(id, right, run, about, as_written))
        return run

    return register
