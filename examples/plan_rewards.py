"""Two reward functions as TRL takes them, for `rl4llm plan` on examples/plan_sums.csv."""

import re


def correct(completions, answer, **kwargs):
    """1 if the last number in the completion is the answer."""
    return [
        float(re.findall(r"\d+", text)[-1:] == [right])
        for text, right in zip(completions, answer, strict=True)
    ]


def brief(completion_ids, **kwargs):
    """A reward for manner: 1 if the completion has fewer than eight tokens."""
    return [float(len(ids) < 8) for ids in completion_ids]
