"""One batch, three small transformers and a critic, to put through a trainer with no part of the audit."""

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from rl4llm.losses.script import Script

VOCAB, EOS, PAD, SIZE = 12, 11, 10, 4
TEMPERATURE = 0.7
PROMPTS = [[3, 1, 4]] * SIZE + [[5, 9]] * SIZE
RESPONSES = [[1, EOS], [2, 7, 7, 3, 6, EOS], [3, 1, EOS], [4, 4, 5, EOS]]
RESPONSES += [[1, 2, 3, 4, 5, 6, 7, EOS], [2, EOS], [3, 8, 2, 1, EOS], [4, 9, EOS]]
#: The second response has two tokens that a tool wrote.
MASKS = [[int(not (row == 1 and t in (2, 3))) for t in range(len(y))] for row, y in enumerate(RESPONSES)]
REWARDS = [1.0, 0.0, 0.25, 0.5, 0.0, 1.0, 1.0, 0.1]
VALUES = np.random.default_rng(0).uniform(-0.5, 0.5, (8, 8))
ROLES = {"current": 0.0, "old": 0.02, "sampler": 0.04, "ref": 0.05}


def network(role):
    """The current policy, with noise on its weights for the other roles."""
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=EOS,
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        torch.manual_seed(list(ROLES).index(role))
        for weights in model.parameters():
            weights += ROLES[role] * torch.randn_like(weights)
    return model


def _logits(model):
    """Rows x tokens x vocabulary, each row scored by itself."""
    rows = [
        model(torch.tensor([x + y])).logits[0, len(x) - 1 : -1]
        for x, y in zip(PROMPTS, RESPONSES, strict=True)
    ]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def _padded(rows, value):
    return np.array([row + [value] * (8 - len(row)) for row in rows])


SCRIPT = Script(
    token_ids=_padded(RESPONSES, PAD),
    lengths=np.array([len(y) for y in RESPONSES]),
    mask=_padded(MASKS, 0) > 0,
    tables={
        role: (_logits(network(role)).detach().double() / TEMPERATURE).log_softmax(-1).numpy()
        for role in ROLES
    },
    rewards=np.array(REWARDS),
    advantages=np.zeros(8),
    group_ids=np.arange(8) // SIZE,
    values=VALUES,
    eos_id=EOS,
    pad_id=PAD,
    temperature=TEMPERATURE,
)
SAMPLED = [
    (SCRIPT.logprobs("sampler") * SCRIPT.mask)[row, : len(y)].tolist() for row, y in enumerate(RESPONSES)
]


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients]).double().numpy()


def audited_gradient(target, layout):
    """The gradient in the network's weights that the audit's account of each token amounts to."""
    model, script = network("current"), SCRIPT.but(layout=layout)
    ascent = torch.tensor(target.run(script).gradient(script)).float()
    return flat(torch.autograd.grad(-(_logits(model) * ascent).sum(), list(model.parameters())))
