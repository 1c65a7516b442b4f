"""A task small enough to put every group through a trainer, with its true gradients from autograd.

It shares nothing with the audit's checks or the exact engine, so it can vouch for both.
"""

import itertools

import numpy as np
import torch

from rl4llm.losses.script import Layout, Script

VOCAB, EOS, PAD = 12, 11, 10
RESPONSES = [(1, EOS), (2, EOS), (1, 1, EOS), (1, 2, EOS), (2, 1, EOS), (2, 2, EOS)]
REWARDS = np.array([1.0, 0.0, 0.0, 1.0, 0.5, 0.0])
STATES = [(), (1,), (2,), (1, 1), (1, 2), (2, 1), (2, 2)]


def random_policy(seed):
    """Log-probabilities by state. Tokens that lead to no listed response are all but impossible."""
    rng, logits = np.random.default_rng(seed), np.full((len(STATES), VOCAB), -30.0)
    for response in RESPONSES:
        for t, token in enumerate(response):
            logits[STATES.index(response[:t]), token] = rng.normal(0, 0.7)
    return torch.tensor(logits).log_softmax(-1).numpy()


POLICY, REFERENCE = random_policy(0), random_policy(1)


def response_logprobs(table):
    return torch.stack(
        [sum(table[STATES.index(y[:t])][token] for t, token in enumerate(y)) for y in RESPONSES]
    )


def gradient_of(objective):
    """`objective` takes the policy's log-probabilities by state."""
    logits = torch.tensor(POLICY, requires_grad=True)
    return torch.autograd.grad(objective(logits.log_softmax(-1)), logits)[0].numpy()


def true_gradient():
    return gradient_of(lambda table: response_logprobs(table).exp() @ torch.tensor(REWARDS))


def kl_gradient(kind):
    """The descent direction of a KL term. Per-token ones hold the visits to each state fixed."""
    reference = torch.tensor(REFERENCE)
    visits = torch.tensor(
        [np.exp(sum(POLICY[STATES.index(s[:t])][x] for t, x in enumerate(s))) for s in STATES]
    )

    def kl(table):
        if kind == "sequence":
            logprobs = response_logprobs(table)
            return logprobs.exp() @ (logprobs - response_logprobs(reference))
        p, q = {"reverse": (table, reference), "forward": (reference, table)}[kind]
        return visits @ (p.exp() * (p - q)).sum(-1)

    return -gradient_of(kl)


def script_of(groups, rewards=REWARDS, reference=POLICY, **more):
    """`groups` holds lists of indices into RESPONSES. Also returns each position's state."""
    chosen = np.ravel(groups)
    tokens, states = np.full((len(chosen), 3), PAD), np.zeros((len(chosen), 3), dtype=int)
    for row, response in enumerate(RESPONSES[index] for index in chosen):
        tokens[row, : len(response)] = response
        states[row, : len(response)] = [STATES.index(response[:t]) for t in range(len(response))]
    script = Script(
        token_ids=tokens,
        lengths=(tokens != PAD).sum(1),
        mask=tokens != PAD,
        tables={**dict.fromkeys(("current", "old", "sampler"), POLICY[states]), "ref": reference[states]},
        rewards=rewards[chosen],
        advantages=np.zeros(len(chosen)),
        group_ids=np.repeat(np.arange(len(groups)), len(groups[0])),
        values=np.zeros(tokens.shape),
        eos_id=EOS,
        pad_id=PAD,
        **more,
    )
    return script, states


def table_gradient(target, groups, weights=None, **options):
    script, states = script_of(groups, **options)
    ascent = target.run(script).gradient(script)
    if weights is not None:
        ascent = ascent * np.repeat(weights, len(groups[0]))[:, None, None]
    total = np.zeros_like(POLICY)
    np.add.at(total, states, ascent)
    return total


def expected_gradient(target, group_size=2, **options):
    """Over every group, in one batch: right for a loss that averages groups and does not couple them."""
    groups = list(itertools.product(range(len(RESPONSES)), repeat=group_size))
    probabilities = response_logprobs(torch.tensor(POLICY)).exp().numpy()
    return table_gradient(target, groups, probabilities[np.array(groups)].prod(1) * len(groups), **options)


def expected_kl_gradient(target):
    return expected_gradient(target, rewards=np.zeros(len(RESPONSES)), reference=REFERENCE)


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def moved_by_split(target, layout: Layout):
    groups = np.random.default_rng(0).integers(len(RESPONSES), size=(8, 2))
    return distance(table_gradient(target, groups, layout=layout), table_gradient(target, groups))
