"""Tiny random models, and their scores the slow way: one backward pass for each token of each response."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rl4llm

TOKENS, END, PROMPTS = [3, 4], 5, [[1, 3, 7], [2, 9]]
_SIZES = {"vocab_size": 25, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
_MLP = {**_SIZES, "intermediate_size": 12, "num_key_value_heads": 1, "initializer_range": 0.3}
_IDS = {"bos_token_id": 0, "eos_token_id": 0}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**_SIZES, **_IDS, initializer_range=0.3, resid_pdrop=0.5),
    "llama": lambda: transformers.LlamaConfig(**_MLP, attention_dropout=0.5),
    "qwen2": lambda: transformers.Qwen2Config(**_MLP, tie_word_embeddings=True),
    "neox": lambda: transformers.GPTNeoXConfig(**_SIZES, intermediate_size=12, initializer_range=0.3),
    "opt": lambda: transformers.OPTConfig(**_SIZES, ffn_dim=12, word_embed_proj_dim=4, init_std=0.3),
    "gemma2": lambda: transformers.Gemma2Config(**_MLP, head_dim=4, sliding_window=2),
    "mixtral": lambda: transformers.MixtralConfig(
        **_MLP, num_local_experts=3, experts_implementation="eager"
    ),
    "mamba": lambda: transformers.MambaConfig(
        vocab_size=25, hidden_size=8, num_hidden_layers=1, state_size=2
    ),
}


def tiny_model(kind, dtype=torch.float64):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).to(dtype)


def tiny_tokenizer():
    """One token for each character."""
    vocab = {text: index for index, text in enumerate(["<e>", *"0123456789+=\n ABCD)-:?,", "<u>"])}
    inner = Tokenizer(models.WordLevel(vocab, unk_token="<u>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    template = "{% for m in messages %}?{{ m.content }}{% endfor %}{% if add_generation_prompt %}:{% endif %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<e>", unk_token="<u>", chat_template=template
    )


def reward(prompt, ids):
    return float(sum(ids) % 3 == prompt)


def tiny_task(model, **options):
    given = {"tokens": TOKENS, "end": END, "length": 3, "reward": reward} | options
    return rl4llm.model_task(model, given.pop("prompts", PROMPTS), **given)


def slow_scores(model, task, chosen=None):
    """Each token's log-probability, (prompt, response, position), and its gradient on a further axis."""
    allowed, responses = [*TOKENS, END], task.responses()
    chosen = chosen or [each for each in model.parameters() if each.requires_grad]
    logprobs = np.zeros((len(PROMPTS), *responses.shape))
    scores = np.zeros((*logprobs.shape, sum(each.numel() for each in chosen)))
    model.eval()
    for x, prompt in enumerate(PROMPTS):
        for y, row in enumerate(responses):
            row = row[row >= 0]
            ids = torch.tensor([prompt + [allowed[token] for token in row]])
            logits = model(input_ids=ids).logits[0, -len(row) - 1 : -1, allowed]
            for t, logprob in enumerate(logits.log_softmax(-1)[range(len(row)), row]):
                found = torch.autograd.grad(logprob, chosen, retain_graph=True, materialize_grads=True)
                logprobs[x, y, t], scores[x, y, t] = logprob.item(), torch.cat([g.flatten() for g in found])
    return logprobs, scores
