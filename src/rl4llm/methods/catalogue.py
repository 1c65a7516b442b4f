"""From a spelling such as `dpo(online=true)`, `grpo(epochs=4)` or `file.py:function` to a method.

The entries here are the methods that are more than an estimator. Their parameters are their options.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rl4llm.errors import number, unknown, whole
from rl4llm.estimators import resolver
from rl4llm.estimators.advantages.group import Reward
from rl4llm.estimators.advantages.stepwise import Gae
from rl4llm.estimators.estimator import Estimator
from rl4llm.estimators.ratios.base import NO_RATIO, Ratio
from rl4llm.estimators.ratios.trust_regions import Clip
from rl4llm.estimators.resolver import DEFAULT_BETA, DEFAULT_KL, estimator
from rl4llm.methods.ascent import ExactAscent
from rl4llm.methods.critics import RunningMean, StateCritic
from rl4llm.methods.imitation import OffPolicyDistillation, OnPolicyDistillation, RejectionSampling
from rl4llm.methods.method import Context, Method
from rl4llm.methods.policy_gradient import PolicyGradient
from rl4llm.methods.preference import PairLoss, Preference, sigmoid
from rl4llm.options import MAX_EPOCHS
from rl4llm.plumbing.spelling import canonical, parse_call
from rl4llm.usercode.calling import parameters_of

PAIRS_PER_STEP = 128


@dataclass(frozen=True)
class Entry:
    """`build(context, **options)`. One that takes `**pieces` also has every option of an estimator."""

    build: Callable[..., Method]
    about: str
    source: str = ""


def _exact(
    context: Context, beta: float = DEFAULT_BETA, kl: str | None = DEFAULT_KL, entropy_bonus: float = 0.0
) -> Method:
    # Any KL term asked for stands for the true KL here, and `none` for none.
    penalised = estimator(Estimator(Reward()), kl=kl).kl is not None
    return ExactAscent(context, beta if penalised else 0.0, entropy_bonus)


def _running_mean(context: Context, rate: float = 0.1, **pieces: Any) -> Method:
    """The mean starts at 0 and, once it has been used, moves by `rate` towards the step's mean reward."""
    base = Estimator(Reward(), name="running-mean")
    return PolicyGradient(context, estimator(base, **pieces), RunningMean(context, rate))


def _with_critic(name: str, ratio: Ratio, epochs: int) -> Callable[..., Method]:
    def build(context: Context, lam: float = 0.95, critic_rate: float = 0.1, **pieces: Any) -> Method:
        """Each state's value starts at 0 and, once it has been used, moves by `critic_rate` towards the mean
        of its λ-returns. A KL term in the reward is scored once, before the first epoch.
        """
        advantage = Gae(lam=lam)
        built = estimator(Estimator(advantage, ratio=ratio, name=name), **pieces)
        built = replace(built, kl=built.kl and replace(built.kl, frozen=True))
        return PolicyGradient(context, built, StateCritic(context, advantage, critic_rate), epochs)

    return build


def _positive(beta: float) -> float:
    return number("beta of a preference loss", beta, 0, above=True)


def _dpo(
    context: Context,
    beta: float = DEFAULT_BETA,
    online: bool = False,
    pairs: int | None = None,
    batch: int = PAIRS_PER_STEP,
) -> Method:
    """A step takes `batch` pairs per prompt, from the reference or, if `online`, from the current policy. The
    first wins with chance sigmoid(r₁ − r₂). With `pairs=N` the same N pairs are gone through again and again;
    without it none is reused.
    """
    loss = PairLoss(lambda margin: beta * sigmoid(-beta * margin))
    return Preference(context, loss, _positive(beta), online, pairs, batch)


def _ipo(
    context: Context,
    beta: float = DEFAULT_BETA,
    online: bool = False,
    pairs: int | None = None,
    batch: int = PAIRS_PER_STEP,
) -> Method:
    """The paper's τ is β. The pairs are as for `dpo`."""
    loss = PairLoss(lambda margin: 1 / beta - 2 * margin)
    return Preference(context, loss, _positive(beta), online, pairs, batch)


def _simpo(
    context: Context,
    beta: float = DEFAULT_BETA,
    gamma: float = 0.25,
    online: bool = False,
    pairs: int | None = None,
    batch: int = PAIRS_PER_STEP,
) -> Method:
    """The target margin is `gamma`. The pairs are as for `dpo`."""
    target = number("gamma", gamma, 0)
    loss = PairLoss(lambda margin: beta * sigmoid(target - beta * margin), per_token=True)
    return Preference(context, loss, _positive(beta), online, pairs, batch)


def _rejection_sampling(
    context: Context, beta: float = DEFAULT_BETA, online: bool = False, groups: int = 4
) -> Method:
    """A step draws `groups` times the group size. Those kept from the reference are exact draws of π*, unless
    an environment replies by chance, when lucky episodes are kept too. If `online`, the current policy
    proposes, so the tilt compounds and nothing holds it near the reference.
    """
    return RejectionSampling(context, beta, online, groups)


def _distill_on_policy(context: Context, beta: float = DEFAULT_BETA, to_go: bool = False) -> Method:
    """With `to_go` a token answers for those after it too, which gives the whole gradient of −KL(π‖π*)."""
    return OnPolicyDistillation(context, beta, to_go)


METHODS = {
    "exact": Entry(_exact, "ascent on the true gradient of E[r] − β·KL, with no sampling"),
    "running-mean": Entry(
        _running_mean, "REINFORCE less a running mean of the prompt's reward", "Williams 1992"
    ),
    "actor-critic": Entry(
        _with_critic("actor-critic", NO_RATIO, 1), "GAE with a learned critic", "arXiv:1506.02438"
    ),
    "ppo": Entry(
        _with_critic("ppo", Clip(), 4),
        "actor-critic with the ratio clipped to 1 ± 0.2, for 4 epochs",
        "arXiv:1707.06347",
    ),
    "dpo": Entry(_dpo, "logistic loss on a pair's margin in β·log π/π_ref", "arXiv:2305.18290"),
    "ipo": Entry(_ipo, "squared loss that pulls a pair's margin to 1/(2β)", "arXiv:2310.12036"),
    "simpo": Entry(
        _simpo, "dpo on log π per token, with a target margin and no reference", "arXiv:2405.14734"
    ),
    "rejection-sampling": Entry(
        _rejection_sampling,
        "fine-tune on the samples kept with chance exp((r − best)/β)",
    ),
    "distill-on-policy": Entry(
        _distill_on_policy,
        "own samples, each token weighted by log π* − log π",
    ),
    "distill-off-policy": Entry(
        lambda context, beta=DEFAULT_BETA: OffPolicyDistillation(context, beta), "fine-tune on samples of π*"
    ),
}


@dataclass(frozen=True)
class Recipe:
    """A method before it meets a task: an entry or an estimator's recipe, and its spelled options."""

    name: str
    source: Entry | resolver.Recipe
    spelled: Mapping[str, Any]

    @property
    def own_options(self) -> set[str]:
        if isinstance(self.source, Entry):
            return set(parameters_of(self.source.build)) - {"context"}
        return set(self.source.own_options)

    @property
    def pieces(self) -> tuple[str, ...]:
        if isinstance(self.source, Entry):
            return resolver.COMPOSITION if inspect.getfullargspec(self.source.build).varkw else ()
        return self.source.pieces

    @property
    def options(self) -> set[str]:
        return {*self.own_options, "epochs", *self.pieces}

    @property
    def open_ended(self) -> bool:
        return not isinstance(self.source, Entry) and self.source.open_ended

    def takes(self, option: str) -> bool:
        return option in self.options or (self.open_ended and option not in resolver.PIECES)

    def build(self, context: Context, settings: Mapping[str, Any], pieces: Mapping[str, Any]) -> Method:
        """Settings and pieces that the method does not take are meant for others, and left out."""
        chosen = {key: value for key, value in settings.items() if self.takes(key)} | dict(self.spelled)
        if "epochs" in chosen and "epochs" not in self.own_options:
            context = replace(context, epochs=whole("epochs", chosen.pop("epochs"), 1, MAX_EPOCHS))
        if not isinstance(self.source, Entry):
            source = replace(self.source, name=self.name, spelled=chosen)
            return PolicyGradient(context, source.build({}, pieces, with_kl=True))
        for option in chosen.keys() - self.options:
            raise unknown(f"option of {self.name},", option, sorted(self.options))
        usual = {"kl": resolver.DEFAULT_KL} if self.pieces else {}
        pieces = {key: value for key, value in pieces.items() if key in self.options}
        return self.source.build(context, **usual | pieces | chosen)


def recipe(spec: resolver.EstimatorLike, settings: Mapping[str, Any] | None = None) -> Recipe:
    if isinstance(spec, str):
        name, spelled = parse_call(spec)
        if canonical(name) in METHODS:
            return Recipe(str(spelled.pop("label", spec)), METHODS[canonical(name)], spelled)
    found = resolver.resolve(spec, settings, METHODS)
    return Recipe(found.name, found, found.spelled)
