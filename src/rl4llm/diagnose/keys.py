"""What the trainers call each figure, in old releases and new."""

import re
from functools import lru_cache

# Our name, and the trainers' names for it. Of two in one log, the earlier is used.
NAMES = {
    "reward": (
        *("reward", "critic/score/mean", "critic/rewards/mean", "reward/mean", "reward_mean", "mean_reward"),
        *("objective/scores", "env/reward_mean", "ppo/mean_scores"),
    ),
    "reward_std": ("reward_std", "reward/std"),
    "reward_max": ("critic/score/max",),
    "reward_min": ("critic/score/min",),
    "no_signal_share": ("frac_reward_zero_std", "probe/no_signal_share"),
    "length": (
        *("completions/mean_length", "completion_length", "mean_completion_length"),
        *("response_length/mean", "response_length"),
    ),
    "truncated": ("completions/clipped_ratio", "clipped_completions_ratio", "response_length/clip_ratio"),
    "entropy": ("entropy", "actor/entropy", "actor/entropy_loss", "policy/entropy_avg", "probe/entropy"),
    "kl": ("kl", "actor/kl_loss", "actor/reward_kl_penalty", "critic/kl"),
    "grad_norm": ("grad_norm", "actor/grad_norm"),
    "loss": ("loss", "actor/pg_loss", "policy_loss", "training_loss"),
    "grad_variance": ("probe/grad_variance",),
}
STEP_NAMES = (
    *("train/global_step", "global_step", "training/global_step", "trainer/global_step"),
    *("global_step/max_steps", "current_steps", "step", "steps", "_step"),
)
PART, PART_STD, EVALUATION = "rewards/", "rewards_std/", "evaluation/"

_KNOWN = {key: (name, rank) for name, keys in NAMES.items() for rank, key in enumerate(keys)}
_PART = re.compile(r"rewards/(.+?)(?:/(mean|std|min|max))?", re.I)
_EVALUATION = re.compile(
    r"eval[_/](reward|rewards/.+(?<!/std))|val-core/(.+?)/(?:acc|reward)/mean@\d+|val/test_score/(.+)", re.I
)
# DPOTrainer's implicit rewards are not a reward function's.
_PREFERENCE = ("chosen", "rejected", "accuracies", "margins")


@lru_cache(maxsize=4096)
def meaning(key: str) -> tuple[str, int] | None:
    """Our name for a logged key and the key's rank among its synonyms, or None for one that is not used."""
    # A notebook's table of a TRL run writes "rewards / format / mean".
    key = re.sub("^train/", "", key.strip().replace(" / ", "/"), flags=re.I)
    if known := _KNOWN.get(key.lower().replace(" ", "_")):
        return known
    if (part := _PART.fullmatch(key)) and part[1] not in _PREFERENCE:
        prefix = {"mean": PART, "std": PART_STD}.get((part[2] or "mean").lower())
        return (prefix + part[1], 0) if prefix else None
    if evaluation := _EVALUATION.fullmatch(key):
        name = evaluation[evaluation.lastindex or 0].removesuffix("/mean").removeprefix(PART)
        return None if name in _PREFERENCE else (EVALUATION + name, 0)
    return None
