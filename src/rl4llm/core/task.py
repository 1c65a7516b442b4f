"""A task: a language, a reference policy and rewards, for each of a few prompts."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rl4llm.core.arrays import LOG_ZERO, Array, PerEdge, PerEnding
from rl4llm.core.language import MAX_RESPONSES, Language
from rl4llm.core.policy import Policy
from rl4llm.errors import UsageError, number, whole


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """Build one with `make_task`, `custom_task`, `finite_state_task` or `multi_turn_task`.

    A response's reward is the sum of `edge_rewards` along it, plus one outcome drawn where it ends.

    Attributes:
        name: what tables call it.
        language: its states and tokens: `.vocab`, `.length`, `.n_states` and `.eos`.
        reference: the policy that training starts from, and that KL terms measure against.
        outcomes: the rewards paid at the end, (prompt, ending, outcome).
        chances: the probability of each outcome; None when there is one.
        edge_rewards: rewards along the way, (prompt, state, move), or None.
        parts: several rewards that sum to `outcomes`, (prompt, ending, outcome, part), or None.
        frequencies: how often each prompt is trained on, 0 for one that is held out; None when equal.
        unshifted: this task before `shifted`, or None.
        gold: the task with the true reward, where this one's is a proxy; otherwise None.
        hidden_prompt: whether the prompt is the environment's secret, which no policy can see.
    """

    name: str
    language: Language
    reference: Policy
    outcomes: Array
    chances: Array | None = None
    edge_rewards: Array | None = None
    parts: Array | None = None
    frequencies: Array | None = None
    unshifted: "Task | None" = None
    gold: "Task | None" = None
    hidden_prompt: bool = False

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {self.n_prompts} prompts, {self.language!r})"

    @property
    def n_prompts(self) -> int:
        """How many prompts it has."""
        return len(self.outcomes)

    @property
    def n_turns(self) -> int:
        """The most that an episode can have."""
        return 1 if self.language.turns is None else self.language.turns.count

    @property
    def expresses_optimum(self) -> bool:
        """Whether the parameters can give π*: there is a softmax for each state that the policy can see."""
        return self.reference.tabular or (self.hidden_prompt and self.reference.rows is None)

    @property
    def optimum_is_tilted(self) -> bool:
        """Whether π* ∝ π_ref·exp(r/β), as it is where the policy knows what each of its tokens leads to."""
        return self.language.chances is None and not self.hidden_prompt

    @cached_property
    def prompt_weights(self) -> Array:
        """The share of training that each prompt gets."""
        weights = np.ones(self.n_prompts) if self.frequencies is None else self.frequencies
        return weights / weights.sum()

    @cached_property
    def mean_edge_rewards(self) -> PerEdge | None:
        """What each token is expected to be paid along the way."""
        return None if self.edge_rewards is None else self.language.per_edge(self.edge_rewards)

    @property
    def ref_logits(self) -> PerEdge:
        """A copy of the reference's logits, (prompt, state, token)."""
        return np.array(self.reference.logits)

    def responses(self, limit: int = MAX_RESPONSES) -> Array:
        """Every response as a row of tokens, padded with -1.

        Args:
            limit: a task with more responses than this is refused.

        Returns:
            (response, position). Those that end sooner come first, and then they go by token.
        """
        return self.language.responses(limit)

    def over_outcomes(self, values: Array) -> PerEnding:
        """The mean over outcomes of a (prompt, ending, outcome) array."""
        return values[..., 0] if self.chances is None else (values * self.chances).sum(-1)

    def policy(self, at: Policy | Array | None = None) -> Policy:
        """A policy of this task, checked.

        Args:
            at: a `Policy`, logits of shape (prompt, state, token), or None.

        Returns:
            The reference for None, a `Policy` as it is, or else the table with these logits.
        """
        if at is None or at is self.reference:
            return self.reference
        shape = (self.n_prompts, self.language.n_states, self.language.vocab)
        logits = at.logits if isinstance(at, Policy) else np.asarray(at, dtype=float)
        if logits.shape != shape:
            raise UsageError(
                f"logits for {self.name} have shape (prompt, state, token) = {shape}, not {logits.shape}"
            )
        if not (np.isfinite(logits).all() or np.isfinite(logits.max(-1)).all()):
            raise UsageError("logits hold NaN or +inf, or rule out every token of a state: make them finite")
        return at if isinstance(at, Policy) else Policy(np.maximum(logits, LOG_ZERO))

    def shifted(self, offset: float = 0.0, scale: float = 1.0) -> "Task":
        """The task with reward scale·r + offset.

        Args:
            offset: paid at the end. Of several rewards, it joins the first.
            scale: multiplies every reward.

        Returns:
            A new task. Its pass rates are still those of r.
        """
        offset = number("--reward-offset", offset, -1e9, 1e9)
        scale = number("--reward-scale", scale, -1e9, 1e9)
        if (offset, scale) == (0, 1):
            return self
        if 0 < abs(scale) < 1e-9 * max(abs(offset), 1e-21):
            raise UsageError(
                f"--reward-scale {scale:g} would be lost to rounding: raise it, or lower the offset"
            )
        parts = None if self.parts is None else scale * self.parts + offset * np.eye(self.parts.shape[-1])[0]
        return replace(
            self,
            outcomes=scale * self.outcomes + offset,
            edge_rewards=None if self.edge_rewards is None else scale * self.edge_rewards,
            parts=parts,
            unshifted=self.unshifted or self,
        )

    def paying(self, edge_rewards: PerEdge) -> "Task":
        """The task with these rewards along the way added to its own."""
        if not edge_rewards.any():
            return self
        own = 0.0 if self.edge_rewards is None else self.edge_rewards
        return replace(self, edge_rewards=own + self.language.per_move(edge_rewards))

    def holding_out(self, *prompts: int) -> "Task":
        """The task with these prompts measured but never trained on.

        Args:
            *prompts: their numbers, from 0.

        Returns:
            A new task, whose row for all prompts leaves them out.
        """
        frequencies = self.prompt_weights.copy()
        for prompt in prompts:
            frequencies[whole("--held-out", prompt, 0, self.n_prompts - 1)] = 0.0
        if not frequencies.any():
            raise UsageError("--held-out leaves no prompt to train on: hold out fewer")
        return replace(self, frequencies=frequencies)
