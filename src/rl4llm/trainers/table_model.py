"""A causal language model that is only a table of logits, for use inside real TRL trainers.

The gradient of a trainer's loss with respect to the table says what the trainer did to every token,
with no network in between to blur it. Works with transformers 4.51 and 5.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

#: Given the start state's number for each row and the trainer's generation config, the rows' tokens.
Script = Callable[[list[int], Any], Sequence[Sequence[int]]]


class TableConfig(PretrainedConfig):
    """The sizes of a table model."""

    model_type = "rl4llm_table"

    def __init__(self, vocab_size: int = 2, states: int = 1, prompts: int = 1, **kwargs: Any) -> None:
        kwargs.setdefault("tie_word_embeddings", False)
        super().__init__(**kwargs)
        self.vocab_size = self.hidden_size = vocab_size
        self.states = states
        self.prompts = prompts
        self.auto_map: dict[str, str] = {}  # TRL reads it when it reloads the reference from disk


class _Table(nn.Module):
    """The backbone: walks the graph of states and returns each state's logits as its hidden state."""

    next_state: Tensor
    starts: Tensor

    def __init__(self, config: TableConfig) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(config.states, config.vocab_size))
        self.register_buffer("next_state", torch.zeros(config.states, config.vocab_size, dtype=torch.long))
        self.register_buffer("starts", torch.zeros(config.prompts, dtype=torch.long))

    def walk(self, input_ids: Tensor) -> Tensor:
        """The state after each token; -1 before the prompt token and after the response's end."""
        vocab = self.logits.shape[1]
        state = torch.full_like(input_ids[:, 0], -1)
        states = []
        for token in input_ids.T:
            moved = torch.where(state < 0, -1, self.next_state[state, token.clamp(max=vocab - 1)])
            state = torch.where(token >= vocab, self.starts[(token - vocab).clamp(min=0)], moved)
            states.append(state)
        return torch.stack(states, dim=1)

    def forward(self, input_ids: Tensor, **_: Any) -> BaseModelOutputWithPast:
        states = self.walk(input_ids)
        logits: Any = torch.where(states[..., None] < 0, 0.0, self.logits[states])
        return BaseModelOutputWithPast(last_hidden_state=logits)


class TableModel(PreTrainedModel):
    """One row of logits per state of a graph; `table` is the only trained parameter.

    Token ids below `vocab_size` move along the graph; id `vocab_size + k` jumps to prompt k's start.
    Build one with `table_model`. Set `script` to dictate the responses; otherwise they are sampled.
    """

    config_class = TableConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = False

    def __init__(self, config: TableConfig) -> None:
        super().__init__(config)
        # Recent TRL multiplies the backbone's output by lm_head.weight itself: the head is a real identity.
        self.model = _Table(config)
        self.lm_head = nn.Linear(config.vocab_size, config.vocab_size, bias=False)
        self.lm_head.weight = nn.Parameter(torch.eye(config.vocab_size), requires_grad=False)
        self.script: Script | None = None
        self.post_init()
        self.generation_config = GenerationConfig()

    @property
    def table(self) -> nn.Parameter:
        """The logits, states by tokens."""
        return self.model.logits

    def _init_weights(self, module: nn.Module) -> None:
        """Nothing is random."""

    def get_output_embeddings(self) -> nn.Linear:
        return self.lm_head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        num_logits_to_keep: int = 0,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        """As in real models: a count of last positions, under its old name too, or their indices."""
        keep = num_logits_to_keep or logits_to_keep
        hidden = self.model(input_ids).last_hidden_state
        positions = keep if isinstance(keep, Tensor) else slice(-(keep or 0), None)
        return CausalLMOutputWithPast(logits=self.lm_head(hidden[:, positions]))

    @torch.no_grad()
    def generate(self, input_ids: Tensor, *, generation_config: Any, **_: Any) -> Tensor:
        """The prompts followed by their responses, padded on the right."""
        input_ids = input_ids.repeat_interleave(generation_config.num_return_sequences or 1, dim=0)
        if self.script is None:
            return self._sample(input_ids, generation_config)
        prompts = input_ids.max(dim=1).values - self.config.vocab_size
        responses = [
            torch.tensor(list(tokens)) for tokens in self.script(prompts.tolist(), generation_config)
        ]
        padded = nn.utils.rnn.pad_sequence(
            responses, batch_first=True, padding_value=generation_config.pad_token_id
        )
        return torch.cat([input_ids, padded], dim=1)

    def _sample(self, input_ids: Tensor, config: Any) -> Tensor:
        """Sample at the config's temperature until the graph ends; top-k and top-p are not applied."""
        state = self.model.walk(input_ids)[:, -1]
        columns = [input_ids]
        while (state >= 0).any() and len(columns) <= config.max_new_tokens:
            token = torch.multinomial(
                torch.softmax(self.table[state] / (config.temperature or 1.0), dim=1), 1
            )[:, 0]
            columns.append(torch.where(state < 0, config.pad_token_id, token)[:, None])
            state = torch.where(state < 0, -1, self.model.next_state[state, token])
        return torch.cat(columns, dim=1)


def table_model(logits: np.ndarray, next_state: np.ndarray, starts: Sequence[int]) -> TableModel:
    """A float32 model with these logits [state, token], moves [state, token] (-1 ends) and start states.

    With a KL term TRL reloads the reference from `model.config._name_or_path`: call `save_as_reference`.
    """
    # TRL finds a saved model's class through the Auto classes or, in some releases, as an attribute
    # of transformers. That swaps its module object as it loads, so the name goes on the module's type.
    setattr(type(sys.modules["transformers"]), TableModel.__name__, TableModel)
    AutoConfig.register(TableConfig.model_type, TableConfig, exist_ok=True)
    AutoModelForCausalLM.register(TableConfig, TableModel, exist_ok=True)
    model = TableModel(TableConfig(vocab_size=logits.shape[1], states=logits.shape[0], prompts=len(starts)))
    model.table.data.copy_(torch.tensor(logits))
    model.model.next_state.copy_(torch.tensor(next_state))
    model.model.starts.copy_(torch.tensor(starts))
    return model


def save_as_reference(model: TableModel, folder: str) -> None:
    """Save the model where a trainer built afterwards will look for its reference."""
    model.save_pretrained(folder)
    model.config._name_or_path = folder


def table_tokenizer(
    vocab: int, prompts: int, *, eos: int, pad: int, kind: type = PreTrainedTokenizerFast
) -> Any:
    """A tokenizer that reads "<p3>" as prompt 3 and "<t1>" as token 1."""
    words = [f"<t{token}>" for token in range(vocab)] + [f"<p{prompt}>" for prompt in range(prompts)]
    backend = Tokenizer(
        models.WordLevel({word: number for number, word in enumerate(words)}, unk_token=words[pad])
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(">", behavior="merged_with_previous")]
    )
    return kind(
        tokenizer_object=backend,
        eos_token=words[eos],
        pad_token=words[pad],
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )
