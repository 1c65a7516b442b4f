"""An independent brute force: every ordered group, each loss as its paper writes it, and torch's autograd.

It reads a task's tables and shares no arithmetic with the library.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

from rl4llm import custom_task, finite_state_task, make_task
from rl4llm.core.policy import Policies, Policy
from rl4llm.variants import loglinear_task

torch = pytest.importorskip("torch")

KINDS = ("binary", "eos", "levels", "real", "machine", "dense", "random", "loglinear", "shared", "tied")


def random_task(kind, seed):
    """Two prompts and at most nine responses."""
    rng = np.random.default_rng(seed)
    if kind == "machine":
        return make_task("chain-eos", vocab=3, length=2, targets=[0, 1], seed=seed)
    if kind == "dense":
        pay, ahead = rng.normal(size=(2, 3, 2, 2)), rng.integers(2, size=(2, 3, 2, 2))
        probs = rng.dirichlet([2, 2], size=(2, 3, 2))
        return finite_state_task(
            lambda x, t, s, a: (int(ahead[x, t, s, a]), pay[x, t, s, a]),
            reference=lambda x, t, s: probs[x, t, s],
            vocab=2,
            length=3,
            prompts=2,
        )
    draw = {"real": rng.normal, "levels": lambda: rng.choice([0, 0.5, 2])}.get(kind, lambda: rng.integers(2))
    shape = {"vocab": 2, "length": 3} if kind in ("binary", "tied") else {"vocab": 3, "length": 2, "eos": 2}
    if kind == "random":
        shape = {"vocab": 2, "length": 3, "eos": 1}
    every = [(x, y) for x in range(2) for n in range(4) for y in itertools.product(range(3), repeat=n)]
    pays, probs = {key: draw() for key in every}, {key: rng.dirichlet([2] * shape["vocab"]) for key in every}
    task = custom_task(
        lambda x, y: pays[x, tuple(y)], reference=lambda x, y: probs[x, tuple(y)], prompts=2, **shape
    )
    task = replace(task, frequencies=np.array([2.0, 1.0]))
    if kind == "random":
        chances = rng.dirichlet([1, 1], size=task.outcomes.shape[:2])
        return replace(task, outcomes=np.broadcast_to([0.0, 1.0], chances.shape).copy(), chances=chances)
    if kind == "tied":
        rows = np.arange(task.language.n_states) % 2
        return replace(task, reference=Policy(rng.normal(size=(2, 2, 2)), rows))
    return loglinear_task(task, share_prompts=kind == "shared") if kind in ("loglinear", "shared") else task


def nudged(policy, rng, size=0.5):
    return policy.with_params(policy.params + rng.normal(0, size, policy.params.shape))


def random_policies(task, seed, stale=False, tempered=False):
    rng = np.random.default_rng([seed, 1])
    current = nudged(task.reference, rng)
    old = nudged(current, rng) if stale else current
    return Policies(current, old, old.tempered(1.6) if tempered else old, task.reference)


def _log_softmax(policy):
    return torch.tensor(np.array(policy.logits)).log_softmax(-1)


@dataclass
class Cases:
    """Every (prompt, response, outcome), one per row."""

    prompts: torch.Tensor
    states: torch.Tensor
    tokens: torch.Tensor
    mask: torch.Tensor
    paid: torch.Tensor
    luck: torch.Tensor

    def at(self, table):
        return table[self.prompts[:, None], self.states, self.tokens] * self.mask

    def chance(self, logprobs):
        return self.luck * self.at(logprobs).sum(-1).exp()


def cases_of(task):
    language, rows = task.language, []
    endings = {tuple(edge): i for i, edge in enumerate(np.argwhere(language.next_state[0] < 0))}

    def walk(x, state, path):
        for token in range(language.vocab):
            pay = 0.0 if task.edge_rewards is None else task.edge_rewards[x, state, token]
            after = language.next_state[x % len(language.next_state), state, token]
            if after >= 0:
                walk(x, after, [*path, (state, token, 1, pay)])
                continue
            for outcome, final in enumerate(task.outcomes[x, endings[state, token]]):
                steps = [*path, (state, token, 1, pay + final)]
                steps += [(0, 0, 0, 0)] * (language.length - len(steps))
                luck = 1.0 if task.chances is None else task.chances[x, endings[state, token], outcome]
                rows.append((x, *zip(*steps, strict=True), luck))

    for prompt in range(task.n_prompts):
        walk(prompt, 0, [])
    types = [torch.long] * 3 + [torch.float64] * 3
    return Cases(*(torch.tensor(c, dtype=t) for c, t in zip(zip(*rows, strict=True), types, strict=True)))


def true_gradient(task, policy, beta=0.0, entropy_bonus=0.0):
    cases, logits = cases_of(task), torch.tensor(np.array(policy.logits), requires_grad=True)
    logprobs = logits.log_softmax(-1)
    own, ref = (cases.at(table).sum(-1) for table in (logprobs, _log_softmax(task.reference)))
    (
        cases.chance(logprobs) * (cases.paid.sum(-1) - beta * (own - ref) - entropy_bonus * own)
    ).sum().backward()
    rows = _rows(task, policy)
    return (
        torch.zeros(task.n_prompts, *policy.params.shape[1:]).double().index_add(1, rows, logits.grad).numpy()
    )


def _rows(task, policy):
    return torch.arange(task.language.n_states) if policy.rows is None else torch.tensor(policy.rows)


def _to_go(paid):
    return paid.flip(-1).cumsum(-1).flip(-1)


def _k3(gap):
    return (-gap).exp() - 1 + gap


def _given(keys, weights, values):
    """The weighted mean of `values` over the entries with the same key."""
    top, bottom = (torch.bincount(keys.ravel(), each.ravel()) for each in (weights * values, weights))
    return (top / bottom.clamp(min=1e-300))[keys]


def _per_case(name, options, task, cases, paid, logprobs, rows):
    """The advantages that ignore the group, (case, token), or None."""
    chance, to_go, total = cases.chance(logprobs)[:, None] * cases.mask, _to_go(paid), paid.sum(-1, True)
    probs = logprobs.exp()[cases.prompts[:, None], cases.states]
    scores = torch.eye(task.language.vocab)[cases.tokens] - probs
    energy, read = (scores**2).sum(-1), rows[cases.states]
    overlaps = scores @ scores.mT * (read[:, :, None] == read[:, None]) * cases.mask[:, None]
    prompt = cases.prompts[:, None].expand_as(paid)
    state = prompt * task.language.n_states + cases.states
    value = _given(state, chance, to_go) * cases.mask
    if name == "gae":
        errors = np.random.default_rng(0).normal(0, options.get("noise", 0), logprobs.shape[:2])
        critic = value + torch.tensor(errors).ravel()[state] * cases.mask
        delta = paid + torch.cat([critic[:, 1:], 0 * total], -1) - critic
        lag = torch.arange(paid.shape[1])[:, None] - torch.arange(paid.shape[1])
        return delta @ (options.get("lam", 0.95) ** lag.double().abs() * (lag >= 0))
    greedy = ((cases.tokens == probs.argmax(-1)) | (cases.mask == 0)).all(-1) * cases.luck
    return {
        "reinforce": total,
        "value-baseline": total - value[:, :1],
        "optimal-baseline": total - _given(prompt, chance * energy, total),
        "parameter-optimal-baseline": total - _given(prompt, chance * overlaps.sum(-1), total),
        "remax": total - _given(cases.prompts, greedy, total[:, 0])[:, None],
        "reward-to-go": to_go,
        "reinforce++": to_go,
        "optimal-token-baseline": to_go,
        "state-value-baseline": to_go - value,
        "state-optimal-baseline": to_go - _given(state, chance * energy, to_go),
        "exact-advantage": _given(state * task.language.vocab + cases.tokens, chance, to_go) - value,
    }.get(name)


def _per_group(name, options, r, lengths, longest):
    """The advantages from rewards and lengths of shape (..., member)."""
    if name == "dapo-overlong":
        free = longest - options.get("buffer", longest / 5)
        r = r + torch.where(lengths <= free, 0, (free - lengths) / (longest - free))
    size, mean = r.shape[-1], r.mean(-1, True)
    centred = (r[..., None] - r[..., None, :]).mean(-1)
    if callable(name):
        pairs = zip(r.reshape(-1, size).numpy(), lengths.reshape(-1, size).long().numpy(), strict=True)
        return torch.tensor(np.array([name(a.copy(), b.copy()) for a, b in pairs], float)).reshape(r.shape)
    if name in ACROSS_GROUPS or name == "leave-one-out-optimal":
        return r
    if name == "vl-norm":
        weights = lengths ** -options.get("alpha", 1.0)
        return _per_group("grpo", options, r, lengths, longest) * weights / weights.sum(-1, True) * size
    if name == "rloo":
        return r - (r.sum(-1, True) - r) / (size - 1)
    if name in ("group-mean", "dr-grpo", "reinforce++-baseline", "prime-rl", "kimi"):
        return centred
    if name == "grpo-passk":
        best, second = r.topk(2).values.split(1, -1)
        return (r == best) * (best - second) / (r.std(-1, keepdim=True) + 1e-4)
    if name == "leave-one-out-deviation":
        others = r[..., [[j for j in range(size) if j != i] for i in range(size)]]
        tied = others.amax(-1) == others.amin(-1)
        return (r - others.mean(-1)) / (torch.where(tied, 1, others.std(-1) + 1e-6) if size > 2 else 1)
    if name == "maxrl":
        return torch.where(mean != 0, centred / mean, 0)
    if name == "opo":
        return ((r[..., None] - r[..., None, :]) * lengths[..., None, :]).sum(-1) / lengths.sum(-1, True)
    if name == "pass@k":
        k = options["k"]
        gains = [
            [
                (r[..., i] - r[..., list(rest)].amax(-1)).clamp(min=0)
                for rest in itertools.combinations(set(range(size)) - {i}, k - 1)
            ]
            for i in range(size)
        ]
        return k * torch.stack([torch.stack(each).mean(0) for each in gains], -1)
    assert name in STANDARDISED, f"{name} has no oracle"
    return centred / (r.std(-1, keepdim=True, correction=options.get("ddof", 1)) + options.get("eps", 1e-4))


def _less_token_baseline(to_go, mask, probs, tokens):
    """Arrays are (batch, group, member, token), and `probs` also covers the vocabulary."""
    chosen = probs.gather(-1, tokens[..., None])[..., 0]
    energy = ((1 - 2 * chosen + (probs**2).sum(-1)) * mask).cumsum(-1) * mask
    baseline = (to_go * energy).sum(2, True) / (energy.sum(2, True) + 1e-8)
    return to_go - torch.where(mask.sum(2, True) == 1, 0, baseline)


def _less_optimal_of_others(rewards, mask, probs, tokens):
    energy = (((torch.eye(probs.shape[-1])[tokens] - probs) ** 2).sum(-1) * mask).sum(-1, True)
    others = 1 - torch.eye(mask.shape[2]).double()
    return rewards - others @ (energy * rewards) / (others @ energy)


def _most_uncertain(entropy, mask, share, population):
    """`population` has every entropy and how often it occurs, for a large batch."""
    if population is None:
        least = torch.where(mask > 0, entropy, torch.nan).flatten(1).nanquantile(1 - share, dim=-1)
        return entropy >= least[:, None, None, None] - 1e-13
    every, often = population
    below = (often * (every <= every[:, None])).sum(-1) / often.sum()
    return entropy >= every[below >= 1 - share].min() - 1e-13


def _less_shrunk_baseline(name, rewards, rest, weights, groups):
    """For each batch's first group. `rest` are the other groups' rewards, each counting with its weight."""
    means, size = rest.mean(-1), rewards.shape[-1]
    level = (weights * means).sum(-1, True)
    if name == "other-prompts":
        return rewards - level
    errors = (weights * ((rest - means[..., None]) ** 2).sum(-1)).sum(-1, True) / (size * (size - 1))
    spread = (weights * (means - level) ** 2).sum(-1, True)
    share = (1 - 1 / groups) * errors / (errors + spread).clamp(min=1e-300)
    return rewards - (1 - share) * (rewards.sum(-1, True) - rewards) / (size - 1) - share * level


def _control(table, rewards, every, dynamic):
    """b for rewards of shape (..., member), from a table whose knots span `every` reward."""
    size = rewards.shape[-1]
    others = rewards[..., [[j for j in range(size) if j != i] for i in range(size)]]
    found = torch.tensor(
        np.interp(others.mean(-1).numpy(), np.linspace(float(every.min()), float(every.max()), size), table)
    )
    return found * (others.amax(-1) > others.amin(-1)) if dynamic else found


def _whole(log_ratio):
    return log_ratio.sum(-1, True)


def _ppo(ratio, advantage, low, high):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def _dppo(g, a, lp, distance, low, high, cap):
    now, before = lp.exp(), (lp - g).exp()
    far = distance(before, now) > torch.where(a > 0, high, low)
    return a * g.exp().clamp(max=cap).detach() * lp * ~(far & ((now > before) == (a > 0)))


def _total_variation(before, now):
    return (now - before).abs()


def _binary_kl(before, now):
    return before * (before / now).log() + (1 - before) * ((1 - before + 1e-8) / (1 - now + 1e-8)).log()


def _prime_rl(g, a, lp, low, high, tau):
    moved = lp.exp() - (lp - g).exp()
    return a * g.exp() * torch.where(a > 0, moved <= high, moved >= -low) - tau * g**2


def _vespo(g, a, lp):
    ratio = _whole(g).exp().detach()
    return a * lp * torch.where(a >= 0, ratio**2 * (3 - 3 * ratio).exp(), ratio**3 * (2 - 2 * ratio).exp())


def _gmpo(g, a, n, low, high):
    """The gradient of a·exp(mean l), in a form that also takes an advantage per token."""
    up, down = g.clamp(max=high), g.clamp(min=-low)
    up, down = ((_whole(each).detach() / n).exp() * each for each in (up, down))
    return a * torch.where(a > 0, up, down)


def _geometric_mask(g, a, n, floor, cap):
    geometric = (_whole(g) / n).exp()
    return a * g.exp() * (floor <= geometric) * (geometric <= cap)


# What each rule maximises per token, from the log-ratio g, the advantage a, log π and the length n.
SURROGATES = {
    "none": lambda g, a, lp, n: a * lp,
    "token": lambda g, a, lp, n: a * g.exp(),
    "sequence": lambda g, a, lp, n: a * _whole(g).exp().detach() * lp,
    "truncated(cap=1.3)": lambda g, a, lp, n: a * g.exp().clamp(max=1.3).detach() * lp,
    "truncated(cap=1.3, level=sequence)": lambda g, a, lp, n: (
        a * _whole(g).exp().clamp(max=1.3).detach() * lp
    ),
    "masked(cap=1.3, floor=0.8)": lambda g, a, lp, n: a * g.exp() * ((g.exp() - 1.05).abs() <= 0.25),
    "rejection(cap=1.3, floor=0.8)": lambda g, a, lp, n: a * lp * ((g.exp() - 1.05).abs() <= 0.25),
    "clip": lambda g, a, lp, n: _ppo(g.exp(), a, 0.2, 0.2),
    "clip(high=0.28)": lambda g, a, lp, n: _ppo(g.exp(), a, 0.2, 0.28),
    "dual-clip(dual=1.5)": lambda g, a, lp, n: torch.where(
        a < 0, torch.maximum(_ppo(g.exp(), a, 0.2, 0.2), 1.5 * a), _ppo(g.exp(), a, 0.2, 0.2)
    ),
    "gspo": lambda g, a, lp, n: _ppo(((_whole(g) / n).detach() + lp - lp.detach()).exp(), a, 3e-4, 4e-4),
    "cispo": lambda g, a, lp, n: a * g.exp().clamp(max=5).detach() * lp,
    "cispo(cap=1.2)": lambda g, a, lp, n: a * g.exp().clamp(max=1.2).detach() * lp,
    "sapo": lambda g, a, lp, n: (lambda tau: a * torch.sigmoid(tau * (g.exp() - 1)) * 4 / tau)(
        torch.where(a > 0, torch.tensor(1.0).double(), torch.tensor(1.05, dtype=torch.float64))
    ),
    "dppo-tv": lambda g, a, lp, n: _dppo(g, a, lp, _total_variation, 0.15, 0.15, 1e4),
    "dppo-tv(low=0.05, high=0.1, cap=1.3)": lambda g, a, lp, n: _dppo(
        g, a, lp, _total_variation, 0.05, 0.1, 1.3
    ),
    "dppo-kl": lambda g, a, lp, n: _dppo(g, a, lp, _binary_kl, 0.05, 0.05, 1e4),
    "dppo-kl(low=0.01, high=0.03)": lambda g, a, lp, n: _dppo(g, a, lp, _binary_kl, 0.01, 0.03, 1e4),
    "prime-rl": lambda g, a, lp, n: _prime_rl(g, a, lp, 0.2, 0.2, 1e-3),
    "prime-rl(low=0.05, high=0.1, tau=0.3)": lambda g, a, lp, n: _prime_rl(g, a, lp, 0.05, 0.1, 0.3),
    "quadratic-penalty": lambda g, a, lp, n: a * lp - 0.1 * g**2 / 2,
    "kimi": lambda g, a, lp, n: a * lp - 0.1 * _whole(g) ** 2 / 2 / n,
    "vespo": lambda g, a, lp, n: _vespo(g, a, lp),
    "gmpo": lambda g, a, lp, n: _gmpo(g, a, n, 0.4, 0.4),
    "gmpo(low=0.1, high=0.2)": lambda g, a, lp, n: _gmpo(g, a, n, 0.1, 0.2),
    "geometric-mask": lambda g, a, lp, n: _geometric_mask(g, a, n, 0.999, 1.002),
    "geometric-mask(floor=0.8, cap=1.1)": lambda g, a, lp, n: _geometric_mask(g, a, n, 0.8, 1.1),
    "off-policy-mask": lambda g, a, lp, n: _ppo(g.exp(), a, 0.2, 0.2),
    "off-policy-mask(delta=0.1, rule=cispo(cap=1.2))": lambda g, a, lp, n: (
        a * g.exp().clamp(max=1.2).detach() * lp
    ),
}
# The rules that also drop a response with a < 0 that is this far from the sampler.
DELTAS = {"off-policy-mask": 0.5, "off-policy-mask(delta=0.1, rule=cispo(cap=1.2))": 0.1}
# The rules that reach back to the sampler, unless there is a correction.
TO_THE_SAMPLER = (
    "token",
    "sequence",
    "truncated",
    "masked",
    "rejection",
    "geometric-mask",
    "prime-rl",
    "vespo",
)
STANDARDISED = (
    "grpo", "gspo", "sapo", "dapo", "dapo-dynamic", "cispo", "dppo-tv", "dppo-kl", "off-policy-mask",
    "geometric-mask", "vespo", "gmpo", "quadratic-penalty", "top-entropy", "dapo-overlong",
)  # fmt: skip
ACROSS_GROUPS = ("other-prompts", "james-stein")
DEFAULTS = {
    "vl-norm": ("max-length", "clip"),
    "grpo": ("response-mean", "clip"),
    "gspo": ("response-mean", "gspo"),
    "sapo": ("response-mean", "sapo"),
    "dr-grpo": ("max-length", "clip"),
    "dapo": ("batch-mean", "clip(high=0.28)"),
    "dapo-dynamic": ("batch-mean", "clip(high=0.28)"),
    "cispo": ("batch-mean", "cispo"),
    "reinforce++": ("batch-mean", "clip"),
    "reinforce++-baseline": ("batch-mean", "clip"),
    "dppo-tv": ("batch-mean", "dppo-tv"),
    "dppo-kl": ("batch-mean", "dppo-kl"),
    "prime-rl": ("batch-mean", "prime-rl"),
    "off-policy-mask": ("batch-mean", "off-policy-mask"),
    "geometric-mask": ("batch-mean", "clip"),
    "vespo": ("batch-mean", "vespo"),
    "gmpo": ("response-mean", "gmpo"),
    "quadratic-penalty": ("batch-mean", "quadratic-penalty"),
    "kimi": ("token-sum", "kimi"),
    "optimal-token-baseline": ("batch-mean", "clip"),
    "leave-one-out-deviation": ("batch-mean", "clip"),
    "grpo-passk": ("batch-mean", "clip"),
    "top-entropy": ("batch-mean", "clip(high=0.28)"),
    "dapo-overlong": ("batch-mean", "clip(high=0.28)"),
}


def brute_force(task, name, size, policies, **options):
    """Each prompt's mean and variance of ĝ. `name` may be a function of rewards and lengths."""
    cases = cases_of(task)
    chance, groups = cases.chance(_log_softmax(policies.sampler)), []
    for prompt in range(task.n_prompts):
        members = torch.tensor(list(itertools.product(np.flatnonzero(cases.prompts == prompt), repeat=size)))
        weights = chance[members].prod(-1)
        if name == "dapo-dynamic":
            rewards = cases.paid.sum(-1)[members]
            weights = weights * (rewards.amax(-1) > rewards.amin(-1))
        groups.append((members, weights / weights.sum().clamp(min=1e-300)))
    anyone = torch.cat([members for members, _ in groups])
    how_often = torch.cat([each * f for (_, each), f in zip(groups, task.prompt_weights, strict=True)])
    how_often, means, variances = how_often / how_often.sum().clamp(min=1e-300), [], []
    large = options.get("groups_per_batch", math.inf) == math.inf
    for members, weights in groups:
        batches = members[:, None]
        for _ in range(0 if large else options["groups_per_batch"] - 1):
            extra = anyone.repeat(len(batches), 1)[:, None]
            batches = torch.cat([batches.repeat_interleave(len(anyone), 0), extra], 1)
            weights = torch.outer(weights, how_often).ravel()
        gradients = _gradients(task, name, options, policies, cases, batches, large and (anyone, how_often))
        means.append(torch.tensordot(weights, gradients, 1))
        variances.append(weights @ ((gradients - means[-1]) ** 2).sum((1, 2)))
    return torch.stack(means).numpy(), torch.stack(variances).numpy()


def _roles(policies):
    return policies.current, policies.old, policies.sampler, policies.reference


def _gradients(task, name, options, policies, cases, batches, large):
    """ĝ of the first group of each batch; `batches` holds cases as (batch, group, member).

    For a `large` batch, that holds every group and its chance, and the batch's statistics are theirs.
    """
    current, old, sampler, ref = (_log_softmax(each) for each in _roles(policies))
    kl, beta = options.get("kl"), options.get("beta", 0.0)
    aggregation, rule = DEFAULTS.get(name, ("token-sum", "none"))
    aggregation, rule = options.get("aggregation", aggregation), options.get("ratio", rule)
    gap = cases.at(current) - cases.at(ref)
    paid = cases.paid - beta * {"k1-reward": gap, "k3-reward": _k3(gap)}.get(kl, 0.0)
    mask, trained = cases.mask[batches], cases.mask
    lengths = mask.sum(-1, True)
    if options.get("mask_truncated") and task.language.eos is not None:
        trained = trained * ((cases.tokens == task.language.eos) * cases.mask).sum(-1, True)
    by_case = _per_case(name, options, task, cases, paid, current, _rows(task, policies.current))

    def advantages(of):
        if by_case is not None:
            return by_case[of]
        return _per_group(name, options, paid.sum(-1)[of], cases.mask.sum(-1)[of], mask.shape[-1])[..., None]

    def over_the_batch(values):
        """The sum of values(advantages) over the batch's trained tokens; in a large one, per group."""
        of = large[0][:, None] if large else batches
        sums = (values(advantages(of)) * trained[of]).sum((1, 2, 3), True)
        return large[1] @ sums.ravel() if large else sums

    advantage, tokens = advantages(batches), over_the_batch(lambda _: 1).clamp(min=1e-300)
    if name in ("reinforce++", "reinforce++-baseline"):
        mean = over_the_batch(lambda a: a) / tokens
        squares = over_the_batch(lambda a: (a - mean) ** 2)
        advantage = (advantage - mean) / (
            squares / (tokens if large else (tokens - 1).clamp(min=1)) + 1e-8
        ).sqrt()
    if name in ACROSS_GROUPS:
        rewards, groups = paid.sum(-1), math.inf if large else batches.shape[1]
        rest = (rewards[large[0]], large[1]) if large else (rewards[batches[:, 1:]], 1 / max(groups - 1, 1))
        advantage = _less_shrunk_baseline(name, rewards[batches[:, 0]], *rest, groups)[:, None, :, None]

    where = cases.prompts[batches][..., None], cases.states[batches]
    logits = current[where].requires_grad_()
    everything = logits.log_softmax(-1)
    entropy = -(everything.exp() * everything).sum(-1)
    if name == "optimal-token-baseline":
        advantage = _less_token_baseline(advantage, mask, old[where].exp(), cases.tokens[batches])
    if name == "leave-one-out-optimal":
        advantage = _less_optimal_of_others(advantage, mask, current[where].exp(), cases.tokens[batches])
    if name == "top-entropy":
        every = -(current.exp() * current).sum(-1)[cases.prompts[:, None], cases.states]
        often = (torch.tensor(task.prompt_weights)[cases.prompts] * cases.chance(sampler))[
            :, None
        ] * cases.mask
        population = (every[often > 0], often[often > 0]) if large else None
        advantage = advantage * _most_uncertain(entropy.detach(), mask, options.get("share", 0.2), population)
    lp = everything.gather(-1, cases.tokens[batches][..., None])[..., 0] * mask
    old_lp, sampler_lp, ref_lp = (cases.at(table)[batches] for table in (old, sampler, ref))
    correction = options.get("correction", name if name == "geometric-mask" else None)
    behind = sampler_lp if rule.startswith(TO_THE_SAMPLER) and not correction else old_lp
    if correction:
        advantage = advantage * SURROGATES[correction](old_lp - sampler_lp, 1.0, 1.0, lengths)
    if rule in DELTAS:
        advantage = advantage * ((advantage >= 0) | (_whole(sampler_lp - lp) / lengths <= DELTAS[rule]))
    objective = SURROGATES[rule](lp - behind, advantage, lp, lengths)
    gap, whole_kl = lp - ref_lp, (everything.exp() * (everything - ref[where])).sum(-1) * mask
    penalties = {
        "k1-loss": gap,
        "k2-loss": gap**2 / 2,
        "k3-loss": _k3(gap),
        "k3-ratio-loss": _k3(gap) * (lp - old_lp).exp(),
        "k3-sequence-loss": _k3(_whole(gap)) / lengths,
        "full-loss": whole_kl,
        # A token also answers for the KL at every position that it leads to.
        "rao-blackwell": whole_kl + (lp * (_to_go(whole_kl) - whole_kl).detach()),
    }
    objective = objective - beta * penalties.get(kl, 0.0) + options.get("entropy_bonus", 0.0) * entropy
    divisor = {
        "token-sum": 1,
        "response-mean": lengths,
        "row-mean": lengths,
        "episode-vote": lengths,
        "max-length": mask.shape[-1],
        "prompt-mean": trained[batches].sum(-1, True).mean(2, True).clamp(min=1e-300),
        "batch-mean": tokens / batches.shape[1] / batches.shape[2],
    }[aggregation]
    objective = objective * trained[batches] / divisor
    if "control" in options:
        rewards = cases.paid.sum(-1)
        baselines = _control(options["control"], rewards[batches], rewards, name == "dapo-dynamic")
        objective = objective - baselines[..., None] * (lp - sampler_lp).exp() * mask
    objective[:, 0].sum(-1).mean(-1).sum().backward()
    rows = _rows(task, policies.current)[cases.states[batches[:, 0]]].flatten(1)
    reads = torch.eye(policies.current.params.shape[1]).double()[rows]
    return reads.transpose(1, 2) @ logits.grad[:, 0].flatten(1, 2)
