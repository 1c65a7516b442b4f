"""Findings about what the policy writes: its length, its entropy and its distance from the reference."""

from collections.abc import Iterator

import numpy as np

from rl4llm.core.arrays import Array
from rl4llm.diagnose.checks.base import Curves, Found, high_stretch, need, windowed
from rl4llm.diagnose.trend import change, ramp
from rl4llm.report.terminal import figure

_FEWEST = 10
_LONGER = 1.5
_TRUNCATED = 0.2
_ENTROPY_LEFT = 0.25
# Nats a token: a KL that matters if it grew suddenly, and one that matters however it grew.
_NOTABLE_KL, _LARGE_KL = 0.1, 0.5


def length_growth(curves: Curves) -> Iterator[Found]:
    name, unit = (
        ("characters",) * 2 if "characters" in curves and "length" not in curves else ("length", "tokens")
    )
    length = need(curves, name, "the responses' length", _FEWEST)
    # Length often falls at first, and may come back down at the end.
    smooth = windowed(length.values, width := max(3, len(length) // 10))
    top = int(np.argmax(smooth - np.minimum.accumulate(smooth)))
    for part in (length, length.where(slice(int(smooth[: top + 1].argmin()), top + width))):
        if len(part) < _FEWEST:
            continue
        grown = ramp(part.values)
        if grown.after >= _LONGER * grown.before and _clearly_rises(part.values):
            before = part.values[: max(grown.first + 1, 3)][-width:].mean()
            after = part.values[min(grown.last, len(part) - 3) :][:width].mean()
            yield Found(
                part.steps[grown.first],
                part.steps[grown.last],
                name,
                f"Responses grow from {before:,.0f} to {after:,.0f} {unit}.",
                "Read the longest. Longer reasoning that raises evaluation is fine. If they repeat "
                "themselves, use a loss that does not divide by a response's own length (Dr. GRPO, DAPO) or "
                "a length penalty.",
            )
            return


def truncation(curves: Curves) -> Iterator[Found]:
    share = need(curves, "truncated", "the share of truncated responses", 3)
    width = min(max(10, len(share) // 20), len(share))
    flagged = windowed(share.values, width) >= _TRUNCATED
    # With a few responses a step, some window is high by chance.
    noise = np.diff(share.values).std() / np.sqrt(2 * width)
    if (windowed(share.values, width) - 3 * noise >= _TRUNCATED).any() or share.values.mean() >= _TRUNCATED:
        stretch = high_stretch(share.values, flagged | (flagged.sum() == 0), _TRUNCATED / 2)
        inside = share.where(stretch)
        usual = np.median(windowed(inside.values, min(width, len(inside))))
        evidence = f"{usual:.0%} of responses hit the length limit"
        if stretch.start >= 3:
            evidence += f", against {share.values[: stretch.start].mean():.0%} before"
        yield Found(
            inside.steps[0],
            inside.steps[-1],
            "truncated",
            f"{evidence}.",
            "Check that the policy emits the end token and that generation stops on it. Then raise the "
            "limit, or mask or penalise truncated responses.",
        )


def entropy_collapse(curves: Curves) -> Iterator[Found]:
    entropy = need(curves, "entropy", "entropy", _FEWEST)
    width = max(3, len(entropy) // 20)
    smooth = windowed(entropy.values, width)
    top = int(smooth.argmax())
    high, low = smooth[top], smooth[-1]
    # A steep start is averaged away in a window.
    if top == 0 and (np.diff(entropy.values[:4]) < 0).all():
        high = entropy.values[0]
    falling = entropy.where(slice(top, None))
    if not 0 <= low < _ENTROPY_LEFT * high:
        return
    logs = -np.log(np.maximum(entropy.values, high / 1000))
    if _clearly_rises(logs) or (len(falling) >= _FEWEST and _clearly_rises(logs[top:])):
        first = top + int(np.flatnonzero(smooth[top:] >= 0.9 * smooth[top])[-1])
        last = top + int(np.argmax(smooth[top:] <= low + 0.03 * (high - low))) + width // 2
        yield Found(
            entropy.steps[first if high == smooth[top] else 0],
            entropy.steps[max(first, last)],
            "entropy",
            f"Entropy falls from {figure(high, digits=2)} to {figure(low, digits=2)} nats a token.",
            "If the reward has stalled, the policy has stopped exploring: try a higher upper clip, an "
            "entropy bonus, a KL term or a lower learning rate. If the prompts are solved, it is expected.",
        )


def kl_growth(curves: Curves) -> Iterator[Found]:
    """KL grows in every run, and its single steps are wild: so medians, and more than steady growth."""
    kl = need(curves, "kl", "the KL to the reference", _FEWEST)
    blocks = np.array_split(kl.values, min(len(kl) // 3, 20))
    medians = np.array([np.median(block) for block in blocks])
    top = int(medians.argmax())
    if top == 0 or medians[top] < _NOTABLE_KL:
        return
    # The median of steady growth is half of its end.
    usual = np.median(medians[:top])
    sudden = medians[top] >= 5 * usual and top >= 3
    if not sudden and not (medians[top] >= _LARGE_KL and medians[top] >= 3 * medians[0]):
        return
    edges = np.cumsum([0, *map(len, blocks)])
    before = usual if sudden else medians[0]
    low = medians <= before + 0.05 * (medians[top] - before)
    first = edges[np.flatnonzero(low[:top])[-1] + 1] - 1
    last = edges[top + int(np.argmax(np.append(low[top:], True)))] - 1
    yield Found(
        kl.steps[first],
        kl.steps[last],
        "kl",
        f"The KL to the reference grows from {figure(before, digits=2)} to {figure(medians[top], digits=2)} "
        "nats a token.",
        "Read a few responses for gibberish or a trick on the reward. Raise β or lower the learning rate; "
        "`rl4llm audit` says which KL the loss really penalises.",
    )


def _clearly_rises(values: Array) -> bool:
    moved = change(values)
    return moved.error.tail(moved.size) < 0.01
