"""Trainers' figures that do not mean what their names say: put right, or set aside with the reason."""

from __future__ import annotations

import numpy as np

from rl4llm.diagnose.results import Curve
from rl4llm.diagnose.table import RunLog

# No vocabulary has e¹³ tokens, so no entropy per token is this high.
_MOST_NATS = 13.0
# Responses that all have one length below this are alike, and not cut off.
_SHORTEST_LIMIT = 32
_AGGREGATED = ("actor/entropy", "actor/entropy_loss", "actor/kl_loss")
_ACTOR = "actor_rollout_ref.actor."


def settle(log: RunLog) -> None:
    """Make each of a run's curves mean what the checks take it to mean."""
    _tied_share(log)
    _verls_truncation(log)
    _verls_aggregation(log)
    _shares(log)
    if not {"loss", "grad_norm"} & log.columns.keys() and "loss" in log.curves:
        log.unknown["non-finite"] = "the probe's log leaves out what is not finite; the trainer's own has it"


def _option(log: RunLog, name: str) -> object:
    return log.configuration.get(name) if log.configuration else None


def _tied_share(log: RunLog) -> None:
    """TRL's `frac_reward_zero_std` is of whatever spread it computes, which need not be a group's.

    With `scale_rewards="batch"` or `normalize_then_sum` it is the batch's, so the share is 0 or 1. In
    RLOOTrainer it includes the KL penalty, so the share is near 0. It is then only a lower bound, kept as
    `tied_at_least`.
    """
    logged = log.curves.pop("zero_std_share", None)
    if logged is None:
        return
    column = log.columns.pop("zero_std_share", "frac_reward_zero_std")
    if doubt := _why_not_ties(log, logged.finite()):
        log.curves["tied_at_least"], log.columns["tied_at_least"] = logged, column
        log.unknown["no_signal_share"] = (
            f"{doubt}, frac_reward_zero_std does not count tied groups; log_completions=True or the probe "
            "does"
        )
    elif len(logged) >= len(log.curves.get("no_signal_share", ())):
        log.curves["no_signal_share"], log.columns["no_signal_share"] = logged, column


def _why_not_ties(log: RunLog, share: Curve) -> str | None:
    if log.configuration and log.configuration.trainer == "trl":
        settings = log.configuration.settings
        if settings.get("scale_rewards") == "batch":
            return 'with scale_rewards="batch"'
        if settings.get("multi_objective_aggregation") == "normalize_then_sum":
            return "with normalize_then_sum"
        rloo = "normalize_advantages" in settings or not {"loss_type", "scale_rewards"} & settings.keys()
        return "with RLOOTrainer's KL penalty" if rloo and settings.get("beta") else None
    # GRPOTrainer's estimate of the KL is never negative.
    if "kl" in log.curves and (log.curves["kl"].values < -1e-4).any():
        return "the KL is at times negative, as in RLOOTrainer, and with its KL penalty"
    between = ((share.values > 0) & (share.values < 1)).sum()
    if between <= max(2, len(share) / 10) and between < len(share) / 2:
        return (
            "the logged share is 0 or 1 nearly throughout, as it is under scale_rewards=batch or "
            "RLOOTrainer's KL penalty, and with those"
        )
    return None


def _verls_truncation(log: RunLog) -> None:
    """verl's `response_length/clip_ratio` is the share of responses as wide as the padded batch.

    A batch may be padded only to its longest response, so the share counts only where that width is the
    limit. If the files do not give the limit, the greatest length in the run is taken for it.
    """
    longest, length = log.curves.pop("longest", None), log.curves.get("length")
    log.columns.pop("longest", None)
    if (
        not log.columns.get("truncated", "").endswith("response_length/clip_ratio")
        or "truncated" not in log.curves
    ):
        return
    share, limit = log.curves["truncated"], _option(log, "data.max_response_length")
    if longest is not None:
        widths = longest.at(share.steps)
    elif length is not None:
        # The mean length is at least the share times the width.
        widths = 1.02 * length.at(share.steps) / np.maximum(share.values, 1e-9)
    else:
        widths = np.full(len(share), np.inf)
    if not isinstance(limit, int | float):
        limit = max((each.finite().values.max(initial=0) for each in (longest, length) if each), default=None)
        if longest is None and share.values.any():
            log.note(
                "verl's response_length/clip_ratio is the share of responses as long as their batch's "
                "longest. It is taken for the truncated share; response_length/max or the launch command "
                "would confirm that."
            )
        if limit is not None and limit < _SHORTEST_LIMIT and share.values.any():
            del log.curves["truncated"]
            log.unknown["truncated"] = (
                f"no response is over {limit:.0f} tokens, and verl's clip_ratio counts those as long as the "
                "longest; a log with the launch command gives the limit"
            )
            return
    if limit is not None and (short := (widths < limit) & (share.values > 0)).any():
        log.curves["truncated"] = Curve(share.steps, np.where(short, 0.0, share.values))
        log.note(
            f"On {short.sum():,} steps verl's response_length/clip_ratio counts responses that are the "
            f"batch's longest but shorter than {limit:,.0f} tokens. They are not taken as truncated."
        )


def _verls_aggregation(log: RunLog) -> None:
    """verl's `actor/entropy` and `actor/kl_loss` follow `loss_agg_mode`, so they can be sums over tokens."""
    names = [
        name for name in ("entropy", "kl") if log.columns.get(name) in _AGGREGATED and name in log.curves
    ]
    if not names:
        return
    mode = _option(log, _ACTOR + "loss_agg_mode")
    because = f"loss_agg_mode is {mode}"
    entropy = log.curves["entropy"].finite().values if "entropy" in names else np.zeros(0)
    if mode is None and (entropy > _MOST_NATS).any():
        mode, because = (
            "seq-mean-token-sum",
            f"its entropy reaches {entropy.max():,.0f}, more than a token can have",
        )
    if mode in (None, "token-mean", "seq-mean-token-mean"):
        return
    divisor: object = 1 if mode == "seq-mean-token-sum" else None
    if mode == "seq-mean-token-sum-norm":
        divisor = _option(log, _ACTOR + "loss_scale_factor") or _option(log, "data.max_response_length")
    for name in names:
        curve = log.curves.pop(name)
        if isinstance(divisor, int | float) and "length" in log.curves:
            tokens = np.maximum(log.curves["length"].at(curve.steps), 1)
            log.curves[name] = Curve(curve.steps, curve.values * divisor / tokens)
            log.note(
                f"verl's {log.columns[name]} is a sum over tokens here ({because}), and is converted to a "
                "mean."
            )
        else:
            log.unknown[name] = (
                f"verl's {log.columns[name]} is a sum over tokens ({because}), and the files do not say over "
                "how many"
            )


def _shares(log: RunLog) -> None:
    """A user's column may hold percentages, or counts."""
    for name in ("truncated", "no_signal_share"):
        if name in log.curves and log.curves[name].finite().values.max(initial=0) > 1.001:
            curve, column = log.curves.pop(name), log.columns.get(name, name)
            if any(word in column.lower() for word in ("pct", "percent", "%")):
                log.curves[name] = Curve(curve.steps, curve.values / 100)
            else:
                log.unknown[name] = f"{column} goes above 1, so it is no share; log one between 0 and 1"
