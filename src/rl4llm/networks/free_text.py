"""A model that answers prompts in free text: its responses, their gradients, and Adam's geometry for them."""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from rl4llm.core.arrays import Array
from rl4llm.errors import UsageError
from rl4llm.networks import loading, missing
from rl4llm.networks.generation import Request, Sampler
from rl4llm.networks.runner import Ids, Runner
from rl4llm.networks.scores import Rollout, Scorer
from rl4llm.networks.sketch import Moments, Scales, Sketcher
from rl4llm.networks.text import Speller, is_a_chat
from rl4llm.plumbing.progress import working

# The responses that estimate Adam's second moments, and the prompts that they are spread over.
MOMENT_RESPONSES, MOMENT_PROMPTS = 32, 16
# What Python, torch and transformers take before any model is loaded.
_LIBRARY_BYTES = 500_000_000


class FreeText:
    """The arguments are those of `rl4llm.draw_pool`. Each of `prompts` comes with its name for messages.

    Attributes:
        prompts: their token ids.
        stop_ids, stop_texts: what ends a response.
        size: how many numbers the model holds.
        rows_at_once: how many responses are sampled together.
    """

    def __init__(
        self,
        model: Any,
        prompts: Sequence[tuple[Any, str]],
        *,
        max_tokens: int,
        temperature: float = 1.0,
        stop: Any = (),
        parameters: Any = None,
        tokenizer: Any = None,
        template_options: Mapping[str, Any] | None = None,
        lora: Mapping[str, Any] | None = None,
        dtype: str | None = None,
        device: Any = None,
        trusted: bool = False,
    ) -> None:
        self.name, self.max_tokens, self.temperature = loading.name_of(model), max_tokens, temperature
        self.speller = Speller(lambda: loading.load_tokenizer(tokenizer, model, trusted), template_options)
        self.prompts = [self._encoded(*each) for each in prompts]
        stops = [stop] if isinstance(stop, str) or not hasattr(stop, "__iter__") else list(stop)
        self.stop_texts = sorted({each for each in stops if isinstance(each, str)})
        if "" in self.stop_texts:
            raise UsageError('a --stop is empty: give the text that ends a response, such as "\\n"')
        self.tokenizer = self.speller.tokenizer if tokenizer is not None or self.stop_texts else None
        with suppress(UsageError):  # Ids need no tokenizer, but rewards can use the text if there is one.
            self.tokenizer = self.speller.tokenizer
        self.stop_ids = {self.speller.token(each) for each in stops if not isinstance(each, str)}

        network = loading.model_of(model, dtype, device, trusted, lora)
        loading.check_model(network, [*self.stop_ids, *map(max, self.prompts)])
        self.stop_ids |= self._own_ends(network, any(is_a_chat(prompt) for prompt, _ in prompts))
        self.runner, longest = Runner(network), max(self.prompts, key=len)
        # Learned positions end there, and rotary ones only get worse.
        if len(longest) + max_tokens - 1 > (
            context := getattr(network.config, "max_position_embeddings", np.inf)
        ):
            self._check_context(len(longest), context)
        self.scorer = Scorer(
            self.runner, loading.chosen_parameters(network, parameters), temperature, longest
        )
        self.sampler = Sampler(self.runner, temperature, max_tokens, self.ended, longest)
        self.sketcher = Sketcher(self.scorer.weights)
        self.size = sum(each.numel() for each in self.runner.parameters.values())
        self.rows_at_once = self.sampler.rows_for(len(longest))

    def _encoded(self, prompt: Any, place: str) -> Ids:
        if isinstance(prompt, str) or is_a_chat(prompt):
            _ = self.speller.tokenizer
        try:
            return self.speller.prompt(prompt, chat=False)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from error

    def _own_ends(self, network: Any, chat: bool) -> set[int]:
        """The ends that TRL stops at, and in a chat the end of a turn."""
        ends: Any = getattr(getattr(network, "generation_config", None), "eos_token_id", None)
        ends = getattr(network.config, "eos_token_id", None) if ends is None else ends
        found = [*np.ravel(ends).tolist(), getattr(self.tokenizer, "eos_token_id", None)]
        return {each for each in (*found, self.speller.turn_end() if chat else None) if each is not None}

    def _check_context(self, prompt: int, context: float) -> None:
        config = self.runner.model.config
        if not any(getattr(config, name, None) for name in ("rope_parameters", "rope_theta", "alibi")):
            raise UsageError(
                f"a prompt of {prompt:,} tokens and --max-tokens {self.max_tokens:,} do not fit the model's "
                f"context of {context:,}: lower the limit, or leave out the longest prompts"
            )

    def about(self) -> dict[str, Any]:
        """The fields of a pool's `Origin` that the model decides."""
        weights = hashlib.sha256()
        for each in self.runner.parameters.values():
            sample = (
                each.detach().flatten()[:: each.numel() // 256 | 1]
                if not each.is_meta
                else each.new_empty(0, device="cpu")
            )
            weights.update(sample.float().cpu().numpy().tobytes())
        return {
            "model": self.name,
            "weights": weights.hexdigest()[:16],
            "chosen": hashlib.sha256(" ".join(self.scorer.weights).encode()).hexdigest()[:16],
            "parameters": self.sketcher.count,
            "precision": self.runner.precision,
            "width": self.sketcher.width,
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "stop": [*sorted(self.stop_ids), *self.stop_texts],
        }

    def ended(self, response: Sequence[int]) -> bool:
        """Whether its last token ends it, given that no earlier one did."""
        if response[-1] in self.stop_ids or not self.stop_texts:
            return response[-1] in self.stop_ids
        # A token holds at least a byte. One more keeps the space that a first token can lose.
        tail = list(response[-max(len(each.encode()) for each in self.stop_texts) - 1 :])
        text = self.speller.tokenizer.decode(tail, clean_up_tokenization_spaces=False)
        return any(each in text for each in self.stop_texts)

    def text(self, response: Sequence[int]) -> str:
        """As a reward sees it: without special tokens."""
        if self.tokenizer is None:
            return " ".join(str(each) for each in response if each not in self.stop_ids)
        return str(self.tokenizer.decode(list(response), skip_special_tokens=True))

    def response_of(self, given: Any, place: str) -> Ids:
        """A response that was generated elsewhere, cut where this sampler would have stopped."""
        if is_a_chat(given):
            given = "".join(str(message.get("content") or "") for message in given)
        if isinstance(given, str):
            end = self.speller.tokenizer.eos_token_id
            ids = (*self.speller.pieces(given), *([] if end is None else [end]))
        else:
            ids = self._encoded(given, f"a generated response to {place}")
        ids = ids[: next((at for at in range(1, len(ids)) if self.ended(ids[:at])), len(ids))][
            : self.max_tokens
        ]
        if not ids or (len(ids) < self.max_tokens and not self.ended(ids)):
            raise UsageError(
                f"a generated response to {place} has {len(ids)} tokens and no stop token, so it neither "
                f"ended nor reached --max-tokens {self.max_tokens}: keep each one's last token, or give the "
                "--stop and --max-tokens that it was generated with"
            )
        loading.check_model(self.runner.model, list(ids))
        return ids

    def sample(self, requests: Sequence[tuple[Ids, Sequence[int], float | None]]) -> list[Ids]:
        """One response for each `Request`."""
        return self.sampler.sample([Request(*each) for each in requests]) if requests else []

    def gradients(self, groups: Sequence[tuple[Ids, Sequence[Ids]]]) -> Iterator[tuple[Array, list[Array]]]:
        """For each prompt and its responses: their sketches, and their tokens' log-probabilities."""
        if rollouts := [Rollout(prompt, each) for prompt, responses in groups for each in responses]:
            (sketches, logprobs), start = self.scorer.sketches(rollouts, self.sketcher), 0
            for _, responses in groups:
                own, start = slice(start, start + len(responses)), start + len(responses)
                yield sketches[own], logprobs[own]

    def use_geometry(self, scales: Scales | None) -> None:
        self.sketcher = Sketcher(self.scorer.weights, scales)

    def estimated_scales(self) -> Scales:
        """Adam's geometry, with the scores' own second moment for v, from responses that are in no pool.

        A batch's gradient is mostly noise, so its second moment is about a constant times this one, whatever
        the rewards and the estimator. The draws are the same for every seed, so that such pools merge.
        """
        prompts = self.prompts[:: -(-len(self.prompts) // MOMENT_PROMPTS)]
        chosen = sorted(prompts[at % len(prompts)] for at in range(MOMENT_RESPONSES))
        moments, model = Moments(self.scorer.weights), self.runner.model
        with working("estimating Adam's second moments"):
            responses = self.sample([(prompt, [at, 3], None) for at, prompt in enumerate(chosen)])
            rollouts = list(map(Rollout, chosen, responses))
            for batch in self.scorer.batches(rollouts):
                self.scorer.run(batch, moments)
        tables = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
        tables.append(getattr(model.get_output_embeddings(), "weight", None))
        names = [
            name for name, weight in self.scorer.weights.items() if any(weight is each for each in tables)
        ]
        return moments.scales(len(rollouts), names, sum(len(each.read) for each in rollouts))

    def scales_of(self, optimizer: Any) -> Scales:
        """Adam's geometry from an optimiser's state, or from its second moments by name."""
        moments, state = Moments(self.scorer.weights), getattr(optimizer, "state", {})
        for name, weight in self.scorer.weights.items():
            found = (
                optimizer.get(name)
                if isinstance(optimizer, Mapping)
                else state.get(weight, {}).get("exp_avg_sq")
            )
            if getattr(found, "shape", None) != weight.shape:
                raise UsageError(
                    f"the optimizer has no second moment of the shape of {name}: give Adam after at least "
                    "one step on these parameters, or a dict of exp_avg_sq by parameter name"
                )
            moments.add(name, torch.as_tensor(found))
        return moments.scales(1)

    def cost(self, count: int, rollouts: int, sampling: bool) -> tuple[float, float]:
        """About the seconds and the bytes that this many responses of full length take, from a trial."""
        prompt = sorted(self.prompts, key=len)[len(self.prompts) // 2]
        size, longest = min(self.max_tokens, 32), max(map(len, self.prompts))
        vocab = len(self.runner.model.get_input_embeddings().weight)
        trial = [Rollout(prompt, (at % vocab,) * size) for at in range(min(rollouts, 8))]
        batch = next(self.scorer.batches(trial))
        start = time.perf_counter()
        self.scorer.sketches(batch, self.sketcher)
        seconds = (
            (time.perf_counter() - start)
            / len(batch)
            * (len(prompt) + self.max_tokens)
            / (len(prompt) + size)
        )
        rows = min(self.rows_at_once, count)
        if sampling:
            seconds += self.max_tokens * self.sampler.step_seconds(prompt, rows) / rows
        full = next(self.scorer.batches([Rollout((0,) * longest, (0,) * self.max_tokens)] * rows))
        passes = len(full) * self.scorer.bytes_for(longest + self.max_tokens, self.max_tokens)
        held = sum(each.nbytes for each in self.runner.parameters.values())
        return count * seconds, _LIBRARY_BYTES + held + max(passes, rows * self.sampler.bytes_for(longest))


def launched(**options: Any) -> Any:
    """Accelerate's state of the processes that it started. It joins them, if they have not yet met."""
    try:
        import accelerate
    except ModuleNotFoundError as error:
        raise missing(error.name) from error
    on_cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() in (
        "1",
        "true",
    )
    return accelerate.PartialState(cpu=on_cpu, **options)
