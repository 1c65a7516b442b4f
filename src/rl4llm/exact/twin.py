"""An estimator's quietest twin: the control that `best` names, and `headroom`, the variance over the twin's.

A *twin* is the same estimator less (1/G)·Σ_i b_i·s_i, with s_i the whole score of response i and b_i a
function of the other responses' rewards. Every twin has the estimator's mean. Its variance is a quadratic in
b, which `quadratic` finds, so the quietest is one linear solve.

With rewards of two values, b is a table of G numbers. With more, it has one number for each mix of the
others' rewards or, past 500 mixes, for each total. `best(lengths=true)` also reads the others' total length.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from rl4llm.core.arrays import Array, PerEdge, divide
from rl4llm.estimators.control import Best, Control, Table
from rl4llm.estimators.estimator import Estimator
from rl4llm.exact.group.separable import Separable
from rl4llm.exact.group.weighing import Weighing, seconds_per_group
from rl4llm.exact.quadratic import Lookup, cases_in, crossed
from rl4llm.exact.response.base import TaskPolicies
from rl4llm.exact.response.tallied import Tallied
from rl4llm.exact.results import Moments, NoRoute, Spread, resolved
from rl4llm.exact.truth import Truth

BOUND = (
    "Headroom is an estimator's variance over that of its quietest twin: the same estimator less a baseline "
    "read from the other responses' rewards, which leaves its mean as it is. With rewards of two values, and "
    "among estimators that see only a group's rewards, nothing with the same mean at every pass rate is "
    "quieter than that twin. One that knows the prompt or the tokens, as a critic does, can be."
)
# A twin's variance below this share of the terms that it is the difference of has too few digits.
_RESOLVED = 1e-9
# Nobody has asked for a twin, so it may take at most these seconds of users' code, or these moves of a tally.
_SECONDS, _MOVES = 3.0, 3_000_000


class Headroom(NamedTuple):
    """How many times its quietest twin's variance an estimator has.

    Attributes:
        values: for each prompt, whose twin has a table of its own, and last for all prompts, whose twin is
            `control=best`. NaN where there is none.
        reason: why there is none; None if every entry has one.
    """

    values: Array
    reason: str | None = None


def headroom(truth: Truth, estimator: Estimator, moments: Moments, size: int) -> Headroom:
    """An estimator's variance over that of its quietest twin. `BOUND` says what that bounds.

    Args:
        truth: the task and policies at which it was measured.
        estimator: the one that was measured.
        moments: what `engine.measure` found.
        size: the group size.

    Returns:
        One value for each prompt and one for all, or NaN with a reason.
    """
    if moments.least is None:
        reason = moments.why_no_twin or "the variance is sampled"
        return Headroom(np.full(len(moments.variance) + 1, np.nan), reason)
    values = np.maximum(truth.pooled(moments.variance) / moments.least, 1.0)
    if math.isfinite(values.sum()):
        return Headroom(values)
    reason = "the twin's variance is zero, or lost to rounding"
    return Headroom(np.where(np.isfinite(values), values, np.nan), reason)


def reads_lengths(control: Control | None) -> bool:
    if isinstance(control, Lookup):
        return bool(control.coding.per_token)
    return control.lengths if isinstance(control, Best) else getattr(control, "length", None) is not None


def best_control(setting: TaskPolicies, route: Any, lengths: bool = False) -> Table | Lookup:
    """The control with the least variance over all prompts.

    Args:
        setting: the task and the policies.
        route: an exact one of the estimator without a control.
        lengths: the control also reads the others' total length.

    Returns:
        A `Table` where rewards take two values and lengths are not read, and otherwise a `Lookup`.

    Raises:
        NoRoute: there is no exact solve.
    """
    cases, estimator = cases_in(setting, route.size, lengths), route.responses.estimator
    best, _ = cases.solve(
        crossed(setting, _by_mixes(route, math.inf), cases), setting.task.prompt_weights, estimator.dynamic
    )
    values, levels = tuple(best[-1].tolist()), cases.coding.levels
    if len(levels) == 2 and not lengths:
        return Table(values, *levels)
    return Lookup(cases.coding, tuple(cases.keys.tolist()), values)


class Controlled:
    """The route of an estimator with a control, from that of the estimator without. The mean is the same."""

    def __init__(self, setting: TaskPolicies, route: Any, control: Control) -> None:
        if not isinstance(control, Table | Lookup):
            raise NoRoute("its control declares no structure")
        self.plain, self.responses, self.size, self.name = route, route.responses, route.size, route.name
        self.cases, dynamic = (
            cases_in(setting, self.size, reads_lengths(control)),
            self.responses.estimator.dynamic,
        )
        if isinstance(control, Lookup) and control.coding != self.cases.coding:
            raise NoRoute("its control was solved for other rewards")
        self.crossed, baselines = crossed(setting, route, self.cases), self.cases.baselines(control, dynamic)
        self._square = divide(self.cases.matrix @ baselines @ baselines, self.cases.kept(dynamic))[:, None]
        self.change = self._square - 2 * (self.crossed @ baselines)[:, None]

    @property
    def kept(self) -> Array | None:
        return self.plain.kept

    def mean(self) -> Array:
        return self.plain.mean()

    def token_means(self) -> tuple[PerEdge, PerEdge]:
        return self.plain.token_means()

    def clipped(self) -> Array:
        return self.plain.clipped()

    def magnitude(self) -> Array:
        return self.plain.magnitude()

    def spread(self) -> Spread:
        found = self.plain.spread()
        single = found.single + self.size * self._square
        return found._replace(
            variance=resolved(found.variance + self.change, single / self.size), single=single
        )


class Twin:
    """What the quietest twin would save. It is made before the route's `spread`, which uses up its arrays.

    Raises:
        NoRoute: the theory does not apply, or the solve would take far longer than the estimator's figures.
    """

    def __init__(self, setting: TaskPolicies, route: Any, control: Control | None) -> None:
        plain = route.plain if isinstance(route, Controlled) else route
        estimator, self._weights = plain.responses.estimator, setting.task.prompt_weights
        _check_theory(setting, plain)
        self._change: Array | float = 0.0
        if isinstance(route, Controlled):
            cases, pulls, self._change = route.cases, route.crossed, route.change
        else:
            # Such a route weighs any control too, which only moves the quadratic's origin.
            cases = cases_in(setting, plain.size, reads_lengths(control))
            pulls = crossed(setting, _by_mixes(plain, _SECONDS), cases)
        self._size, self._saved = plain.size, cases.solve(pulls, self._weights, estimator.dynamic)[1]

    def least(self, spread: Spread) -> Array:
        """The twin's variance for each prompt and for all; NaN where it is lost to rounding."""
        each = np.concatenate([spread.variance - self._change, spread.single], axis=1)
        both = np.concatenate([each, self._weights[None] ** 2 @ each])
        least = both[:, 0] - self._saved
        return np.where(least > _RESOLVED / self._size * both[:, 1], least, np.nan)


def _check_theory(setting: TaskPolicies, route: Any) -> None:
    responses, task = route.responses, setting.task
    estimator = responses.estimator
    if not setting.policies.on_policy:
        raise NoRoute("the bound holds only for fresh samples of the policy itself")
    if setting.policies.draw != "independent":
        raise NoRoute(f"the responses of a {setting.policies.draw} group are not independent")
    own = estimator.advantage.structure
    if not (own.classes or own.code or estimator.whole_loss):
        raise NoRoute("the advantage reads more than rewards and lengths, which the bound does not cover")
    moves = setting.policies.current.probs.size * min(task.language.length, 256)
    if task.edge_rewards is not None and moves > _MOVES and not isinstance(responses, Tallied):
        raise NoRoute("adding up the rewards along the way would take long: compare with control=best")


def _by_mixes(route: Any, seconds: float) -> Any:
    """A route that only weighs groups, as the one of those that `crossed` can take."""
    if not isinstance(route, Weighing):
        return route
    mixes = route if isinstance(route, Separable) else Separable(route.responses, route.size)
    if mixes.weighed * seconds_per_group(mixes.estimator) > seconds:
        raise NoRoute("weighing every mix again would take long: compare with control=best")
    return mixes
