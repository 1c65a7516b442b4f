"""What draws the responses, where that is not quite the policy."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.core.policy import Policy
from rl4llm.errors import whole
from rl4llm.options import checked

# Keeps the noise apart from the draws of a run with the same seed.
_NOISE_STREAM = 3


@dataclass(frozen=True)
class Sampler:
    """softmax(top-k((log π + ε) / temperature)) at each state.

    ε has one entry per (prompt, state, token), drawn from N(0, noise²) once, by `seed`. An inference
    engine's logits are likewise the same whenever it is asked, and not quite the trainer's.
    """

    temperature: float = 1.0
    top_k: int | None = None
    noise: float = 0.0
    seed: int = 0

    @classmethod
    def of(cls, vocab: int, temperature: float, top_k: int | None, noise: float, seed: int) -> "Sampler":
        """From a user's options, checked. A top-k of the whole vocabulary is none."""
        if top_k is not None and whole("--top-k", top_k, 1, vocab) == vocab:
            top_k = None
        return cls(
            checked("temperature", temperature) or 1.0,
            checked("top_k", top_k),
            checked("sampler_noise", noise) or 0.0,
            checked("sampler_seed", seed) or 0,
        )

    @property
    def faithful(self) -> bool:
        """Whether it draws from the policy itself."""
        return (self.temperature, self.top_k, self.noise) == (1, None, 0)

    @property
    def conditions(self) -> list[str]:
        """How it differs from the policy, as phrases for a heading."""
        phrases = {
            f"sampled at temperature {self.temperature:g}": self.temperature != 1,
            f"sampled with top-k {self.top_k}": self.top_k is not None,
            f"sampled with noise {self.noise:g} in the logits": self.noise > 0,
        }
        return [phrase for phrase, applies in phrases.items() if applies]

    def __call__(self, policy: Policy) -> Policy:
        if self.noise:
            logits = policy.logits
            policy = Policy(logits + self.noise * _errors(self.seed, logits.shape))
        plain = self.temperature == 1 and self.top_k is None
        return policy if plain else policy.tempered(self.temperature, self.top_k)


@lru_cache(maxsize=1)
def _errors(seed: int, shape: tuple[int, ...]) -> Array:
    return np.random.default_rng([seed, _NOISE_STREAM]).standard_normal(shape)
