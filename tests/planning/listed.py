"""A tiny model whose responses can all be listed: the exact truth, and pools drawn from the list.

Gradients come from one plain backward pass per response, and the estimators are written out here.
`python -m tests.planning.listed` prints the table of coverage in docs/evidence/plan.md.
"""

import itertools
import sys
from functools import cache

import numpy as np
import torch
import transformers

from rl4llm.core.draws import points
from rl4llm.planning import Pool, plan
from rl4llm.planning.pool import Entry, Origin, Response

END, LIMIT = 0, 3
PROMPTS = [list(each) for each in itertools.product((1, 2, 3), repeat=2)] + [[1], [2], [3]]
RESPONSES = sorted(
    ids
    for size in range(1, LIMIT + 1)
    for ids in itertools.product(range(4), repeat=size)
    if END not in ids[:-1] and (ids[-1] == END or size == LIMIT)
)
LENGTHS, CUT = np.array([len(ids) for ids in RESPONSES]), np.array([ids[-1] != END for ids in RESPONSES])
FIGURES = ("scale", "cosine", "variance", "useful_snr")


def model(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=4,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.25,
        bos_token_id=None,
        eos_token_id=END,
    )
    return transformers.LlamaForCausalLM(config).double().eval()


def slow_score(network, prompt, ids, temperature=1.0):
    """A response's log-probability, and its gradient in all trainable parameters."""
    logits = network(input_ids=torch.tensor([[*prompt, *ids]])).logits[0, -len(ids) - 1 : -1]
    logprob = (logits / temperature).log_softmax(-1)[range(len(ids)), list(ids)].sum()
    chosen = [each for each in network.parameters() if each.requires_grad]
    found = torch.autograd.grad(logprob, chosen, materialize_grads=True)
    return logprob.item(), torch.cat([each.flatten() for each in found]).double().numpy()


@cache
def listing():
    """Chances, (prompt, response), and scores, (prompt, response, parameter)."""
    network = model()
    found = [[slow_score(network, prompt, ids) for ids in RESPONSES] for prompt in PROMPTS]
    return np.exp([[p for p, _ in row] for row in found]), np.array([[s for _, s in row] for row in found])


def correct(prompts, completion_ids, **_):
    return [float(prompt[-1] in ids[:2]) for prompt, ids in zip(prompts, completion_ids, strict=True)]


def rare(prompts, completion_ids, **_):
    return [float(list(ids[:2]) == [p[-1], END]) for p, ids in zip(prompts, completion_ids, strict=True)]


def ended(completion_ids, **_):
    return [0.5 * (ids[-1] == END) for ids in completion_ids]


def coin(completion_ids, **_):
    """It has no signal. `drawn` tosses it, and this is its mean."""
    return [0.5] * len(completion_ids)


@cache
def table(reward):
    return np.array([reward(prompts=[each] * len(RESPONSES), completion_ids=RESPONSES) for each in PROMPTS])


def _standard(r):
    return (r - r.mean(1, keepdims=True)) / (r.std(1, ddof=1, keepdims=True) + 1e-4)


# Each member's weight times G, from rewards, lengths and truncation, (group, member), and the mean length.
FORMULAS = {
    "reinforce": lambda r, n, cut, usual: r,
    "rloo": lambda r, n, cut, usual: (r - r.mean(1, keepdims=True)) * r.shape[1] / (r.shape[1] - 1),
    "grpo": lambda r, n, cut, usual: _standard(r) / n,
    "dapo": lambda r, n, cut, usual: _standard(r) / usual,
    "grpo(mask_truncated=true)": lambda r, n, cut, usual: _standard(r) / n * (1 - cut),
    "dr-grpo(aggregation=batch-mean)": lambda r, n, cut, usual: (r - r.mean(1, keepdims=True)) / usual,
}


def gradient_of(values):
    chances, scores = listing()
    return np.einsum("xy,xyp->p", chances * values, scores) / len(PROMPTS)


def _independent(formula, x, rewards, size, usual):
    """A prompt's mean and mean square, as sums over groups of kinds of response."""
    chances, scores = (each[x] for each in listing())
    kinds, kind = np.unique(np.stack([rewards, LENGTHS, CUT], 1), axis=0, return_inverse=True)
    within = (kind == np.arange(len(kinds))[:, None]) * chances
    mass = within.sum(1)
    means, squares = within @ scores / mass[:, None], within @ (scores**2).sum(1) / mass
    groups = np.array(list(itertools.product(range(len(kinds)), repeat=size)))
    weights, chance = formula(*kinds[groups].transpose(2, 0, 1), usual) / size, mass[groups].prod(1)
    on_kind = np.einsum("gi,gik->gk", weights, np.eye(len(kinds))[groups])
    spread = (weights**2 * (squares - (means**2).sum(1))[groups]).sum(1)
    return chance @ on_kind @ means, chance @ (np.vecdot(on_kind @ means @ means.T, on_kind) + spread)


def _lattice(formula, x, rewards, size, usual):
    """The same over the stretches of the shared offset on which no member changes."""
    chances, scores = (each[x] for each in listing())
    edges = np.unique([0, 1, *(chances.cumsum() * size % 1)])
    groups = chances.cumsum().searchsorted(((edges[1:] + edges[:-1])[:, None] / 2 + np.arange(size)) / size)
    groups = groups.clip(max=len(RESPONSES) - 1)
    weights = formula(rewards[groups], LENGTHS[groups], CUT[groups], usual) / size
    each = np.einsum("gi,gip->gp", weights, scores[groups])
    return np.diff(edges) @ each, np.diff(edges) @ (each**2).sum(1)


def truth(name, rewards, size, draw="independent"):
    """A row's figures, with its drifts under the keys "drift.NAME"."""
    total, usual = sum(map(table, rewards)), (listing()[0] @ LENGTHS).mean()
    moments = _independent if draw == "independent" else _lattice
    found = [moments(FORMULAS[name], x, total[x], size, usual) for x in range(len(PROMPTS))]
    mean, g = np.mean([each for each, _ in found], 0), gradient_of(total)
    variance = np.mean([square for _, square in found]) - mean @ mean
    measures = {each.__name__: table(each) for each in rewards} | {"length": LENGTHS, "truncated": CUT}
    return {
        "scale": mean @ g / (g @ g),
        "cosine": mean @ g / np.linalg.norm(g) / np.linalg.norm(mean),
        "variance": variance,
        "useful_snr": np.sign(mean @ g) * (mean @ g) ** 2 / (g @ g) / variance,
    } | {f"drift.{key}": mean @ gradient_of(values) for key, values in measures.items()}


def drawn(rewards, prompts, rollouts, seed, draw="independent", size=None):
    """A pool of prompts drawn at random, with responses picked from the list in place of the model."""
    (chances, scores), rng, entries = listing(), np.random.default_rng(seed), []
    for place, x in enumerate(rng.integers(len(PROMPTS), size=prompts)):
        shape = (rollouts // size, size) if size else (rollouts,)
        picked = (
            chances[x].cumsum().searchsorted(points(draw, shape, rng).ravel()).clip(max=len(RESPONSES) - 1)
        )
        paid = {
            each.__name__: (rng.random(rollouts).round() if each is coin else table(each)[x, picked]).tolist()
            for each in rewards
        }
        responses = [
            Response(list(RESPONSES[y]), "", bool(CUT[y]), [-1.0] * LENGTHS[y], 1.0, f"{seed}-{at}")
            for at, y in enumerate(picked)
        ]
        entries.append(
            Entry(f"{x:x}-{place}", PROMPTS[x], responses, paid, {}, scores[x, picked].astype("f4"))
        )
    count = scores.shape[-1]
    origin = Origin("tiny", "0", "0", count, "float64", "plain", count, 1.0, LIMIT, [END], draw, size, False)
    return Pool(origin, entries, None, [seed])


def intervals(row):
    return {name: getattr(row, name) for name in FIGURES} | {f"drift.{k}": v for k, v in row.drift.items()}


def coverage(rewards, prompts, rollouts, pools, names=tuple(FORMULAS), size=4, draw="independent"):
    """For each (estimator, figure): the share of pools that give it, the share of those whose interval holds
    the truth, and the median width over the spread that 95% of the estimates have.
    """
    together = None if draw == "independent" else size
    plans = [
        plan(names, drawn(rewards, prompts, rollouts, seed, draw, together), size) for seed in range(pools)
    ]
    found = {}
    for at, name in enumerate(names):
        for key, exact in truth(name, rewards, size, draw).items():
            given = [each for each in (intervals(one.rows[at])[key] for one in plans) if each]
            value, low, high = (
                np.array([(each.value, each.low, each.high) for each in given]).reshape(-1, 3).T
            )
            covered = ((low <= exact + 1e-12) & (exact - 1e-12 <= high)).mean() if given else np.nan
            width = np.median(high - low) / (3.92 * value.std() + 1e-4 * abs(exact)) if given else np.nan
            found[name, key] = len(given) / pools, covered, width
    return found


def claims(prompts, rollouts, pools):
    """Under a reward with no signal, the share of pools that claim one, and of drifts that claim a sign."""
    plans = [plan(["rloo", "grpo"], drawn([coin], prompts, rollouts, seed), 4) for seed in range(pools)]
    signs = [bool(each.sign) for one in plans for row in one.rows for each in row.drift.values() if each]
    return np.mean([each.signal.found for each in plans]), np.mean(signs)


CASES = {
    "two rewards, 64 × 16": ((correct, ended), 64, 16, "independent"),
    "two rewards, 16 × 8": ((correct, ended), 16, 8, "independent"),
    "one strong reward, 16 × 8": ((ended,), 16, 8, "independent"),
    "a rare reward, 64 × 16": ((rare,), 64, 16, "independent"),
    "lattice groups, 64 × 8": ((correct, ended), 64, 8, "lattice"),
}

if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 100
    print("pools that give the figure, coverage among those (and the least of any estimator), width")
    for case, (paid, prompts, rollouts, draw) in CASES.items():
        found = coverage(paid, prompts, rollouts, count, draw=draw)
        for figure in (*FIGURES, "drift"):
            own = [each for (_, key), each in found.items() if key.startswith(figure)]
            given, covered, width = np.array(own).T
            shown = "never given"
            if given.any():
                shown = f"{given.mean():.0%}, {np.nansum(given * covered) / given.sum():.1%} "
                shown += f"({np.nanmin(covered):.0%}), {np.nanmedian(width):.2f}"
            print(f"{case}, {figure}: {shown}", flush=True)
    for prompts, rollouts in ((64, 16), (8, 8)):
        pools, signs = claims(prompts, rollouts, count)
        print(f"no signal, {prompts} × {rollouts}: claimed in {pools:.1%} of pools and {signs:.1%} of drifts")
