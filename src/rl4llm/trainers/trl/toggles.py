"""Which TRL options the audit changes to see that they are heeded, and when ignoring one is a fault."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from rl4llm.trainers.trl.config import Setup

_OTHER_VALUES: dict[str, tuple[Any, ...]] = {
    "beta": (0.05, 0.3),
    "epsilon": (0.05, 0.6),
    "epsilon_high": (0.05, 0.6),
    "delta": (1.3, 3.0),
    "entropy_coef": (0.0, 0.1),
    "top_entropy_quantile": (0.3, 1.0),
    "scale_rewards": (True, False),
    "importance_sampling_level": ("token", "sequence"),
    "off_policy_mask_threshold": (None, 0.01),
    "sapo_temperature_pos": (0.5, 2.0),
    "sapo_temperature_neg": (0.5, 2.0),
    "normalize_advantages": (True, False),
    "label_smoothing": (0.1, 0.3),
    "ld_alpha": (0.2, 0.8),
    "use_weighting": (True, False),
}
_CLIPPING = ("epsilon", "epsilon_high", "delta", "importance_sampling_level")
_CLIPPED_LOSSES = (None, "grpo", "bnpo", "dr_grpo", "dapo", "luspo")
_ALWAYS_LIVE = (
    *("loss_type", "entropy_coef", "top_entropy_quantile", "scale_rewards", "normalize_advantages"),
    *("ld_alpha", "use_weighting"),
)


class Toggle(NamedTuple):
    name: str
    others: list[Any]
    certain: bool


def toggles(setup: Setup) -> Iterator[Toggle]:
    """A dead option fails only if the user changed it and their loss type has a use for it."""
    for name, others in _candidates(setup).items():
        value = setup.get(name)
        changed, live = value != setup.default(name), _live(name, setup)
        # Overriding code often drops these two, which a later run may well switch on.
        watched = name in setup.values or (setup.subclassed and name in ("beta", "epsilon"))
        if changed or (live and watched):
            yield Toggle(name, [other for other in others if other != value], changed and live)
    for name, value in setup.added.items():
        if isinstance(value, bool | int | float):
            yield Toggle(name, [not value] if isinstance(value, bool) else [2 * value or 1, 0], False)


def _candidates(setup: Setup) -> dict[str, tuple[Any, ...]]:
    found = {name: others for name, others in _OTHER_VALUES.items() if setup.has(name)}
    if setup.subclassed and setup.has("loss_type"):
        names = ("sigmoid", "ipo") if setup.family == "DPO" else ("grpo", "dr_grpo")
        listed = isinstance(setup.get("loss_type"), list)
        found["loss_type"] = tuple([name] if listed else name for name in names)
    return found


def _live(name: str, setup: Setup) -> bool:
    if name in _CLIPPING:
        return setup.get("loss_type") in _CLIPPED_LOSSES
    return name in _ALWAYS_LIVE or (name == "beta" and setup.family != "DPO")
