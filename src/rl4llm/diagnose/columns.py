"""Which column of a log holds which figure: by a trainer's name for it, by its words, or as the user says."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from rl4llm.errors import UsageError, unknown

# Our name, and the trainers' names for it. Of two in one log, the earlier is used.
NAMES = {
    "step": (
        *("global_step", "training/global_step", "trainer/global_step", "eval/global_step"),
        *("global_step/max_steps", "current_steps", "step", "steps", "_step"),
    ),
    "reward": (
        *("reward", "critic/score/mean", "critic/rewards/mean", "rollout/reward_mean", "rollout/raw_reward"),
        *("reward/mean", "reward_mean", "mean_reward", "objective/scores", "env/reward_mean"),
        *("ppo/mean_scores", "env/all/reward/total", "reward/avg_raw_reward"),
    ),
    "reward_std": ("group_reward_std", "reward_std", "reward/std", "rollout/reward_std"),
    "reward_max": ("critic/score/max",),
    "reward_min": ("critic/score/min",),
    "no_signal_share": ("no_signal_share", "probe/no_signal_share"),
    # TRL's. It is the share of tied groups only under some settings: see conventions.py.
    "zero_std_share": ("frac_reward_zero_std",),
    "length": (
        *("completions/mean_length", "completion_length", "mean_completion_length", "response_length/mean"),
        *("rollout/response_length_mean", "response_length", "rollout/response_lengths"),
    ),
    "longest": ("response_length/max",),
    "truncated": (
        *("completions/clipped_ratio", "clipped_completions_ratio", "response_length/clip_ratio"),
        *("rollout/truncated_rate", "rollout/truncated", "truncated", "response_clip_ratio"),
    ),
    "entropy": (
        *("entropy", "actor/entropy", "actor/entropy_loss", "policy/entropy_avg", "probe/entropy"),
        "entropy_loss",
    ),
    "kl": ("kl", "actor/kl_loss", "actor/reward_kl_penalty", "critic/kl"),
    "grad_norm": ("grad_norm", "actor/grad_norm", "actor_grad_norm"),
    "loss": ("loss", "actor/pg_loss", "policy_loss", "training_loss", "act_loss"),
    "grad_variance": ("probe/grad_variance",),
}
#: The figures that a report shows, in its order.
TITLES = {
    "reward": "reward",
    "no_signal_share": "share of tied groups",
    "tied_at_least": "share of tied groups, at least",
    "minor_share": "minor rewards' share of the advantages",
    "length": "response length (tokens)",
    "characters": "response length (characters)",
    "truncated": "share truncated",
    "entropy": "entropy",
    "kl": "KL to the reference",
    "grad_norm": "gradient norm",
    "grad_variance": "gradient variance",
    "loss": "loss",
}
PART, PART_STD, EVALUATION = "rewards/", "rewards_std/", "evaluation/"
#: What `--column` can name. `main` is the reward that a run is for, among those of logged responses.
ROLES = (
    *("step", "run", "reward", "evaluation", "component", "main", "length", "truncated", "entropy", "kl"),
    *("grad_norm", "loss", "no_signal_share"),
)
# Ranks: the user's choice, then a trainer's name, then a guess from plain words, then one from odd ones.
CHOSEN, GUESSED, LOOSE = -1, 100, 200

_KNOWN = {key: (name, rank) for name, keys in NAMES.items() for rank, key in enumerate(keys)}
_PART = re.compile(r"rewards/(.+?)(?:/(mean|std|min|max))?", re.I)
_EVALUATION = re.compile(
    r"eval[_/](reward|rewards/.+(?<!/std))|val-core/(.+?)/(?:acc|reward)/mean@\d+|val/test_score/(.+)"
    r"|(?:eval/)?eval_(.+)_pass1",
    re.I,
)
_WORD = re.compile(r"[A-Z]{2,}(?![a-z])|[A-Z]?[a-z]+|\d+|[A-Z]")


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# DPOTrainer's implicit rewards are not a reward function's.
_PREFERENCE = _set("chosen rejected accuracies margins")
_PLAIN = _set(
    "train training trainer mean avg average env all episode episodes episodic ep rollout rollouts batch "
    "metrics stats charts policy actor optim objective per step of the global current overall value"
)
_HELD_OUT = _set("eval evaluation val valid validation test heldout holdout dev")
# Another statistic than the mean, a setting, or a time.
_OTHER = _PREFERENCE | _set(
    "std stdev stddev sd var variance stderr sem se ci err min max p q quantile count num n time timing ms "
    "sec seconds runtime coef coeff coefficient beta lr weight scale target threshold limit best worst maj "
    "cumulative cum hist histogram aux advantage advantages adv zero perf delta diff"
)
# By how surely each is the training reward.
_SCORES = (
    _set("reward rewards rew rwd"),
    _set("score scores"),
    _set("return returns"),
    _set("accuracy acc correct correctness success pass solved solve em"),
)
_COUNTERS = (
    _set("step steps"),
    _set("iteration iterations iter itr it"),
    _set("update updates"),
    _set("batch round timestep timesteps"),
    _set("episode"),
    _set("epoch"),
)
_OF_COUNTERS = _set(
    "global train training trainer optimizer optim opt current progress rollout eval num n no number idx "
    "index id policy grad gradient rl ppo grpo"
)
# For each other figure: the words that name it, those that may go with them, and those that rule it out.
_FIGURES = {
    "truncated": (
        _set("truncated truncation trunc overlong"),
        _set("rate ratio frac fraction share pct percent response responses completion completions"),
        _set("prompt prompts importance is len length"),
    ),
    "no_signal_share": (_set("tied ties"), _set("rate ratio frac fraction share groups group"), _set("")),
    "characters": (_set("chars characters"), _set("response completion len length output"), _set("prompt")),
    "length": (
        _set("len length lengths tokens toks"),
        _set(
            "response responses resp completion completions output out gen generation generated answer token"
        ),
        _set("prompt input in context seqlen total terminated aborted penalty clip ratio second s ob seen"),
    ),
    "entropy": (_set("entropy ent"), _set("token nats"), _set("cross bonus loss")),
    "kl": (
        _set("kl kld"),
        _set("div divergence ref reference to base token"),
        _set("ppo approx approxkl old vllm corr sample sampler clip ctl"),
    ),
    "grad_norm": (_set("grad gradient gnorm gradnorm"), _set("norm"), _set("critic value accum clip steps")),
    "loss": (_set("loss"), _set("pg total"), _set("critic value vf kl entropy lm")),
}


class Meaning(NamedTuple):
    """The figure that a column holds. Of several columns for one figure, that of least `rank` is taken."""

    figure: str
    rank: int


class Names:
    """Gives columns their meanings, and remembers which were seen.

    Args:
        chosen: The user's choices, as `{"reward": "NAME"}` or `["reward=NAME"]`.
    """

    def __init__(self, chosen: Mapping[str, str] | Iterable[str] | str | None = None) -> None:
        self._roles: dict[str, str] = {}
        self._seen: dict[str, Meaning | None] = {}
        for role, name in _pairs(chosen or ()):
            role = role.strip().lower().replace("-", "_")
            if role not in ROLES:
                raise unknown("role for --column", role, ROLES)
            if role in self._roles.values() and role not in ("evaluation", "component", "run"):
                raise UsageError(f"--column names two columns for {role}: give one")
            self._roles[name.strip().lower()] = role

    def meaning(self, key: str) -> Meaning | None:
        """None for a column that no check uses."""
        if key not in self._seen:
            if len(self._seen) > 100_000:
                return None
            role = self.role(key)
            prefix = {"evaluation": EVALUATION, "component": PART}.get(role or "")
            chosen = role and Meaning(prefix + key.strip() if prefix else role, CHOSEN)
            self._seen[key] = chosen if chosen and role != "main" else meaning(key)
        return self._seen[key]

    def role(self, key: str) -> str | None:
        """What the user chose this column for, if anything. A chart's `train/` need not be typed."""
        name = key.strip().lower()
        return self._roles.get(name) or self._roles.get(name.removeprefix("train/"))

    def main(self, rewards: Iterable[str]) -> str | None:
        """Which of logged responses' rewards the user named as the one that the run is for."""
        named = {key: self.role(key) for key in rewards}
        for key in named:
            self.meaning(key)
        return next((key for key, role in named.items() if role in ("main", "reward")), None)

    def check_all_found(self) -> None:
        """After reading: a choice that matched no column of any file is a mistake."""
        seen = {
            name for key in self._seen for name in (key.strip().lower(), key.lower().removeprefix("train/"))
        }
        for name in self._roles:
            if name not in seen and self._seen:
                raise UsageError(
                    f"--column {self._roles[name]}={name}: no column has that name. There are "
                    f"{listed(self._seen)}"
                )


def _pairs(chosen: Mapping[str, str] | Iterable[str] | str) -> list[tuple[str, str]]:
    if isinstance(chosen, Mapping):
        return [(str(role), str(name)) for role, name in chosen.items()]
    pairs = [str(each).partition("=")[::2] for each in ([chosen] if isinstance(chosen, str) else chosen)]
    for role, name in pairs:
        if not name.strip():
            raise UsageError(f"--column takes a role and a column, as in reward=NAME, and not {role!r}")
    return pairs


def listed(names: Iterable[str], most: int = 12) -> str:
    """Columns as a message names them."""
    shown = [name[:60] for name in names if name.strip()]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def title_of(figure: str) -> str:
    """A curve's name in words."""
    return TITLES.get(figure) or figure.replace(PART, "reward: ", 1).replace(EVALUATION, "evaluation: ", 1)


def words_of(key: str) -> list[str]:
    """`AvgResponse_len` as avg, response and len."""
    return [word.lower() for word in _WORD.findall(key)]


def held_out(key: str) -> bool:
    """Whether a name is that of an evaluation."""
    return not _HELD_OUT.isdisjoint(words_of(key))


@lru_cache(maxsize=4096)
def meaning(key: str) -> Meaning | None:
    """What a column's name alone says that it holds."""
    # A notebook's table of a TRL run writes "rewards / format / mean".
    key = re.sub("^train/", "", key.strip().replace(" / ", "/"), flags=re.I)
    if known := _KNOWN.get(key.lower().replace(" ", "_")):
        return Meaning(*known)
    if part := _PART.fullmatch(key):
        prefix = {"mean": PART, "std": PART_STD}.get((part[2] or "mean").lower())
        if part[1].lower() not in ("mean", "avg", "total", "std", "min", "max"):
            return Meaning(prefix + part[1], 0) if prefix and part[1] not in _PREFERENCE else None
    if evaluation := _EVALUATION.fullmatch(key):
        name = evaluation[evaluation.lastindex or 0].removesuffix("/mean").removeprefix(PART)
        return None if name in _PREFERENCE else Meaning(EVALUATION + name, 0)
    return _guess(key) if len(key) <= 80 and not key.endswith(("__MIN", "__MAX")) else None


def _guess(key: str) -> Meaning | None:
    words = set(words_of(key))
    for tier, counters in enumerate(_COUNTERS):
        if words & counters and words <= counters | _OF_COUNTERS:
            return Meaning("step", GUESSED + tier)
    rest = words - _PLAIN
    if rest - _SCORES[0] in ({"std"}, {"stdev"}) and rest & _SCORES[0]:
        return Meaning("reward_std", GUESSED)
    if rest & _FIGURES["length"][0] and not rest & _SCORES[0]:
        rest -= {"num", "n"}
    if rest & _OTHER or (words & {"mean", "avg"} and "median" in words):
        return None
    for tier, scores in enumerate(_SCORES):
        if rest & scores and not (tier and rest & {"token", "len", "length", "loss", "critic", "filtering"}):
            if rest & _HELD_OUT:
                return Meaning(EVALUATION + key, GUESSED)
            if rest <= scores | {"total", "rate"}:
                return Meaning("reward", GUESSED + tier)
            return Meaning(PART + key, LOOSE if tier else GUESSED)
    for figure, (naming, beside, against) in _FIGURES.items():
        if rest & naming and not rest & (against | _HELD_OUT):
            # Tokens alone are as often a running total.
            if rest <= {"tokens", "toks"} or (figure == "grad_norm" and rest <= {"grad", "gradient"}):
                return None
            return Meaning(figure, GUESSED if rest <= naming | beside else LOOSE)
    return None
