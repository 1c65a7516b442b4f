"""Stratified and lattice groups from a language model. `rl4llm.core.draws` defines them."""

import numpy as np
import torch
from transformers import LogitsProcessor

from rl4llm.core.arrays import Array
from rl4llm.core.draws import LATTICE, points, rescaled
from rl4llm.errors import UsageError
from rl4llm.options import checked

__all__ = ["GroupSampler"]


def pick_tokens(logits: torch.Tensor, point: Array, rng: np.random.Generator) -> tuple[torch.Tensor, Array]:
    """One step of sampling, on the logits' own device.

    Args:
        logits: the sampler's, after any temperature and truncation, (row, token).
        point: each row's, (row,): from `rl4llm.core.draws.points`, or from the step before.
        rng: the source of fresh bits.

    Returns:
        Each row's token, (row,), and its point for the next step.
    """
    device = logits.device
    # Apple's GPUs have no float64.
    logits = logits.detach().to("cpu" if device.type == "mps" else device)
    ends = logits.softmax(-1, dtype=torch.float64).cumsum(-1)
    if not ends[:, -1].isfinite().all():
        raise UsageError(
            "a row of logits holds NaN or rules out every token, so nothing can be drawn from it"
        )
    bounds = torch.nn.functional.pad(ends / ends[:, -1:], (1, 0))
    above = torch.searchsorted(bounds, torch.as_tensor(point, device=bounds.device)[:, None], right=True)
    low, high = bounds.gather(1, torch.cat([above - 1, above], 1)).T.cpu().numpy()
    return (above[:, 0] - 1).to(device), rescaled(point, low, high, rng.random(len(point)))


class GroupSampler(LogitsProcessor):
    """A Hugging Face logits processor that draws each group stratified or on a lattice.

    Every `group_size` consecutive rows are one group, as `num_return_sequences` and TRL lay them out. Each
    response alone follows the model, at any length. One processor serves any number of calls of `generate`.

    It chooses the token and rules out all others, so put it last among your processors. `generate` applies
    its own temperature, top-k and top-p only afterwards, when they have no effect: give the temperature here,
    and put a `TopKLogitsWarper` or the like before it. Beam search and assisted decoding are not supported.

    Args:
        group_size: the responses per prompt.
        draw: "lattice", "stratified" or "independent".
        temperature: divides the logits.
        seed: of the draws. Unless given it comes from torch's generator, so `torch.manual_seed` fixes it.

    Example:
        sampler = GroupSampler(8, "stratified", temperature=0.9)
        model.generate(**prompts, do_sample=True, num_return_sequences=8, logits_processor=[sampler])
    """

    def __init__(
        self, group_size: int, draw: str = LATTICE, *, temperature: float = 1.0, seed: int | None = None
    ) -> None:
        self.group_size, self.draw = checked("group_size", group_size), checked("draw", draw)
        self.temperature = checked("temperature", temperature)
        self._rng = np.random.default_rng(
            int(torch.randint(2**62, ())) if seed is None else checked("seed", seed)
        )
        self._point = np.zeros(0)
        self._seen: torch.Tensor | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        if self._seen is None or not torch.equal(input_ids[:, :-1], self._seen.to(input_ids.device)):
            self._point = self._start(input_ids)
        self._seen = input_ids
        tokens, self._point = pick_tokens(scores / self.temperature, self._point, self._rng)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def _start(self, prompts: torch.Tensor) -> Array:
        size = self.group_size
        if len(prompts) % size or not torch.equal(prompts, prompts[::size].repeat_interleave(size, 0)):
            raise UsageError(
                f"these {len(prompts)} rows are not groups of {size} with one prompt each: pass "
                f"num_return_sequences={size}, or repeat each prompt {size} times in a row"
            )
        return points(self.draw, (len(prompts) // size, size), self._rng).ravel()
