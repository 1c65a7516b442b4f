"""A KL term's expected gradient must respond to the reference, and be that of some KL.

The policy here writes two free tokens and stops: four responses of one length, so that every way
of aggregating is a constant factor and the expectation is a sum of four terms.
"""

from __future__ import annotations

import itertools
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from rl4llm.audit.checks.registry import check
from rl4llm.audit.declared import never
from rl4llm.audit.findings import Check, Skip, cosine, example, gap, percent, scale
from rl4llm.audit.subject import POLICY_GRADIENTS, Crash, Subject
from rl4llm.audit.trials import batches
from rl4llm.errors import Rl4llmError
from rl4llm.losses.script import Floats, Ints, Script
from rl4llm.losses.target import Feature

_MATCH = 2e-3
_NAMES = {
    "per-token reverse": "KL(π‖ref) at each token, ignoring its effect on later ones",
    "per-token forward": "KL(ref‖π) at each token",
    "sequence reverse": "KL(π‖ref) of whole responses",
    "sequence forward": "KL(ref‖π) of whole responses",
}
_REFERENCES = np.array([[0.3, 0.72, 0.35], [0.68, 0.27, 0.6], [0.38, 0.3, 0.76], [0.7, 0.66, 0.31]])
"""For each prompt, the chance of token a at the start, after a, and after b."""


@dataclass(frozen=True)
class _Language:
    script: Script
    prompts: Ints
    responses: Ints

    def expected(self, gradient: Floats) -> Floats:
        """Prompts x 3: the expected gradient in each state's logit for a over b."""
        script = self.script
        a, b = script.token_ids[:, :2].min(), script.token_ids[:, :2].max()
        chance = np.exp(script.logprobs()[:, :2].sum(1))
        push = chance[:, None] * (gradient[:, :2, a] - gradient[:, :2, b])
        total = np.zeros(_REFERENCES.shape)
        np.add.at(total[:, 0], self.prompts, push[:, 0])
        np.add.at(total, (self.prompts, 1 + self.responses // 2), push[:, 1])
        return total

    def named(self) -> dict[str, Floats]:
        """The token weights whose expectation is minus each KL's gradient."""
        token = (self.script.logprobs() - self.script.logprobs("ref")) * self.script.mask
        whole = token.sum(1, keepdims=True) * self.script.mask
        forms = (-token, np.expm1(-token), -whole, np.expm1(-whole))
        return dict(zip(_NAMES, forms, strict=True))


def _language(subject: Subject, policy: tuple[float, float, float]) -> _Language:
    """Groups in which every response, and every pair of responses, comes equally often."""
    size = subject.size(4)
    extras = itertools.combinations(range(4), size % 4)
    groups = [[*range(4)] * (size // 4) + list(extra) for extra in extras]
    prompts = np.repeat(np.arange(len(_REFERENCES)), len(groups) * size)
    responses = np.tile(np.concatenate(groups), len(_REFERENCES))
    script = batches.without_signal(subject.batch(len(prompts) // size, size, lengths=((3,),)))
    pair = batches.content_ids(subject.traits)[:2]
    tokens = script.token_ids.copy()
    tokens[:, 0], tokens[:, 1] = pair[responses // 2], pair[responses % 2]

    def table(chances: Floats) -> Floats:
        found = np.full(script.tables["current"].shape, batches.IMPOSSIBLE)
        found[:, 2:, script.eos_id] = 0.0
        of_a = np.stack([chances[prompts, 0], chances[prompts, 1 + responses // 2]], axis=1)
        found[:, :2, pair[0]], found[:, :2, pair[1]] = np.log(of_a), np.log1p(-of_a)
        return batches.normalised(found)

    current = table(np.broadcast_to(policy, _REFERENCES.shape))
    script = batches.with_tables(script.but(token_ids=tokens), current, ref=table(_REFERENCES))
    return _Language(script, prompts, responses)


def _at_reference(script: Script) -> Script:
    return batches.with_tables(script, script.tables["current"])


def _kl_part(subject: Subject, script: Script) -> Floats:
    return subject.gradient(script)[0] - subject.gradient(_at_reference(script))[0]


def _token_weights(script: Script, gradient: Floats) -> Floats:
    scores = script.scores()
    free = np.arange(script.width) < 2
    return np.asarray(free * (gradient * scores).sum(-1) / np.maximum((scores**2).sum(-1), 1e-9))


@check(
    "kl-gradient.expected-gradient",
    "follows the gradient of some KL, which the check names",
    kinds=POLICY_GRADIENTS,
)
def expected_gradient(subject: Subject) -> Check:
    if not subject.has(Feature.REF) and (sibling := subject.target.with_kl()) is not None:
        found = expected_gradient(Subject(sibling))
        status = "assumes" if found.status in ("fail", "warn") else found.status
        summary = f"it has no KL term; with one switched on, {found.summary}"
        return replace(
            found, status=status, summary=summary, unless=never("kl-term") if status == "assumes" else None
        )
    subject.need(Feature.REF)
    subject.need_weights()
    language = _language(subject, (0.5, 0.5, 0.5))
    part = _kl_part(subject, language.script)
    if not np.isfinite(part).all() or not np.abs(part).max() > 1e-12:
        language = _with_rewards(language)  # groups that tie may be filtered out, or give 0/0
        part = _kl_part(subject, language.script)
    if not np.isfinite(part).all():
        raise Skip("its gradient is not finite")
    if not np.abs(part).max() > 1e-12:
        return _unresponsive(subject, language.script)
    verdict = _judge(language, part)
    if verdict.status != "fail" and _rows_independent(subject, language, part):
        # Under a uniform policy a stray factor of π(token) would be constant and pass unseen.
        skewed = _language(subject, (0.45, 0.56, 0.4))
        skewed = _with_rewards(skewed) if language.script.rewards.any() else skewed
        verdict = _judge(skewed, _kl_part(subject, skewed.script))
        if verdict.status == "warn" and _depends_on_probability(subject):
            summary = "its pull shrinks with a token's probability, as no divergence's does"
            cause = "Sampling already weights each token by π, and the term does so again, as F.kl_div would."
            verdict = replace(verdict, status="fail", summary=summary, cause=cause)
    if verdict.status == "fail" and not subject.has(Feature.REWARDS, Feature.ADVANTAGES):
        raise Skip("with no rewards or advantages, what the reference does need not be a KL term")
    return verdict


def _depends_on_probability(subject: Subject) -> bool:
    """Whether the same log-ratio pulls much less on an unlikely token."""
    pulls = []
    for chance in (0.5, 0.05):
        script = batches.without_signal(subject.batch(1, 2, lengths=((2,),), probability=chance))
        pulls.append(subject.weights(batches.shifted(script, ref=-0.3)) - subject.weights(script))
    return bool(pulls[0].any()) and abs(scale(pulls[1], pulls[0])) < 0.3


def _with_rewards(language: _Language) -> _Language:
    rewards = np.array([1.0, 0.0, 0.3, 0.7])[language.responses]
    return replace(language, script=batches.with_rewards(language.script, rewards))


def _rows_independent(subject: Subject, language: _Language, part: Floats) -> bool:
    """Whether a row's KL gradient ignores the other rows, as it does when KL is in the loss."""
    script, kept = language.script, (language.responses == 0) & (language.prompts == 0)
    ref = np.where(kept[:, None, None], script.tables["ref"], script.tables["current"])
    alone = _kl_part(subject, script.but(tables={**script.tables, "ref": ref}))
    return gap(alone[kept], part[kept]) < _MATCH


def _unresponsive(subject: Subject, script: Script) -> Check:
    first = script.take(np.flatnonzero(script.group_ids == 0))
    outcome, other = subject.run(first), subject.run(_at_reference(first))
    shown = example("two references give these same weights", first, outcome.weights)
    summary = "the gradient does not respond to the reference"
    if outcome.loss is not None and other.loss is not None and abs(outcome.loss - other.loss) > 1e-9:
        cause = (
            "The KL term is detached, or it is k1 = log π - log ref used as a loss, whose gradient "
            "holds no reference and averages to 0. Put k1 in the reward, or use k2 or k3."
        )
        return Check("fail", f"{summary}, though the loss does", cause, 1.0, shown)
    if (switch := None if subject.traits.trainer else _switch(subject)) is not None:
        raise Skip(f"its KL term is switched off by {switch}")
    if subject.traits.expects_kl:
        cause = "The KL term that was asked for is dropped, cancels out, or is taken to another policy."
        return Check("fail", summary, cause, 1.0, shown)
    if subject.traits.trainer:
        raise Skip("neither its loss nor its gradient depends on the reference")
    cause = "It takes the reference, perhaps only for its logs, and has no KL term that acts."
    return Check("warn", summary, cause, 1.0, shown, unless=never("kl-term"))


def _switch(subject: Subject) -> str | None:
    """An option at another value of which the reference matters."""
    script = subject.batch()
    script = batches.shifted(script, ref=batches.noise(script, 0.5, 1))
    for option in subject.target.options():
        for variant in option.variants:
            with suppress(Crash, Rl4llmError):
                if np.abs(_kl_part(Subject(variant()), script)).max() > 1e-12:
                    return option.name
    return None


def _judge(language: _Language, part: Floats) -> Check:
    script, found = language.script, language.expected(part)
    forms = language.named()
    named = {n: language.expected(w[..., None] * script.scores()) for n, w in forms.items()}
    misfit = {name: _misfit(found, [direction]) for name, direction in named.items()}
    nearest = min(misfit, key=lambda name: misfit[name])
    if misfit[nearest] < _MATCH:
        summary = f"it follows the {nearest} KL: {_NAMES[nearest]}"
        return Check("pass", summary, figures={"kl": nearest})
    if _misfit(found, [named["per-token reverse"], named["sequence reverse"]]) < _MATCH:
        summary = "it follows the reverse KL, with a token's effect on later ones discounted"
        return Check("pass", summary, figures={"kl": "discounted reverse"})
    nearest = max(named, key=lambda name: cosine(found, named[name]))
    weights = _token_weights(script, part)
    rows = np.flatnonzero(script.group_ids == 0)
    like = forms[nearest] * scale(weights, forms[nearest])
    description = f"the KL term's weights on four responses, against the {nearest} KL's"
    shown = example(description, script.take(rows), weights[rows], like[rows])
    size = gap(scale(found, named[nearest]) * named[nearest], found)
    figures = {"kl": None, "nearest": nearest, "cosine": cosine(found, named[nearest])}
    if figures["cosine"] < -0.5:  # type: ignore[operator]
        cause = "The KL term's sign is wrong, or its log-ratio is the wrong way round."
        return Check("fail", "it pushes the policy away from the reference", cause, size, shown, figures)
    backwards = -np.expm1(-forms["per-token reverse"])
    if cosine(weights, backwards) > 1 - 1e-8:
        summary = "it is k3 with its log-ratio the wrong way round, which estimates no KL"
        cause = "k3 is `exp(d) - d - 1` with `d = ref_logprobs - logprobs`."
        return Check("fail", summary, cause, size, shown, figures)
    if _is_divergence(language, weights):
        summary = f"it pulls towards the reference along no KL; the nearest is the {nearest}"
        cause = "The penalty is another divergence, or a clamp, a normaliser or a row's mean reshapes it."
        return Check("warn", summary, cause, size, shown, figures)
    summary = f"its expected gradient is that of no KL: {percent(size)} off the {nearest} one"
    cause = (
        "A right estimate of the KL's value need not have the KL's gradient. Look for k2 or k3 in "
        "the reward, a ratio of the wrong level on the KL term, or an extra factor of π."
    )
    return Check("fail", summary, cause, size, shown, figures)


def _misfit(found: Floats, directions: list[Floats]) -> float:
    """The worst prompt's distance from a positive mix, as a group's normaliser rescales each."""
    worst = 0.0
    for prompt, target in enumerate(found):
        basis = np.stack([direction[prompt] for direction in directions], axis=1)
        size = float(np.linalg.norm(target))
        worst = max(worst, nnls(basis, target / size)[1] if size > 0 else 1.0)
    return worst


def _is_divergence(language: _Language, weights: Floats) -> bool:
    """Whether the weight only falls as the token's log-ratio, or a sum of the response's, rises."""
    forms = language.named()
    slack = 1e-4 * np.abs(weights).max()

    def rises_with(pull: Floats, rows: Ints) -> bool:
        x, y = pull[rows, :2].ravel(), weights[rows, :2].ravel()
        return bool(((y[:, None] <= y + slack) | (x[:, None] > x + 1e-9)).all())

    def mixes_log_ratios(rows: Ints) -> bool:
        pulls, found = (x[rows, :2] - x[rows, :2].mean(0) for x in (forms["per-token reverse"], weights))
        return all(nnls(pulls, column)[1] <= slack for column in found.T)

    groups = language.script.group_ids
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    pulls = (forms["per-token reverse"], forms["sequence reverse"])
    if any(all(rises_with(pull, rows) for rows in members) for pull in pulls):
        return True
    if all(mixes_log_ratios(rows) for rows in members):
        return True
    return bool(language.script.rewards.any())  # mixed with rewards, its shape cannot be read
