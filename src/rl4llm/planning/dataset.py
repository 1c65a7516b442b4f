"""Prompts in the shapes that people hold them, and responses that were generated elsewhere."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from rl4llm.errors import TooLargeError, UsageError, whole
from rl4llm.files.prompts import read_dataset

MAX_PROMPTS = 100_000


class Row(NamedTuple):
    """A prompt among its columns.

    Attributes:
        place: names it in a message.
        generated: its responses from elsewhere, if there are any.
    """

    cells: dict[str, Any]
    place: str
    generated: Any = None


def rows_of(prompts: Any, used: Sequence[str], generated: Any, most: int | None, seed: int) -> list[Row]:
    """The rows in their own order, each with every column.

    Args:
        prompts, generated: as `draw_pool` takes them.
        used: the columns that the rewards name.
        most: how many to keep, at random. A larger number keeps those of a smaller one.
        seed: of that choice.
    """
    places: Sequence[str] = ()
    if isinstance(prompts, str | os.PathLike):
        if not os.path.exists(os.path.expanduser(prompts)):
            raise UsageError(
                f"there is no file {os.fspath(prompts)[:80]!r}: give a file, or a list of prompts"
            )
        places, prompts = zip(*read_dataset(os.fspath(prompts), used), strict=True)
    records = _records(prompts, most if most is None else whole("--max-prompts", most, 1))
    if not len(records):
        raise UsageError("there are no prompts: give at least one")
    if generated is not None and not isinstance(generated, str):
        generated = list(generated)
        if len(generated) != len(records):
            raise UsageError(
                f"generated has {len(generated):,} entries for {len(records):,} prompts: give one list of "
                "responses for each prompt"
            )
    kept = np.sort(np.random.default_rng(seed).permutation(len(records))[:most]).tolist()
    if len(kept) > MAX_PROMPTS:
        raise TooLargeError(f"a pool holds at most {MAX_PROMPTS:,} prompts: sample some with --max-prompts")
    rows = []
    for index in kept:
        record, place = records[index], places[index] if places else f"prompt {index + 1}"
        cells = dict(record) if isinstance(record, Mapping) else {"prompt": record}
        if cells.get("prompt") is None:
            raise UsageError(
                f'{place} has no "prompt" (it has {", ".join(map(str, cells))}): rename a column'
            )
        cells["prompt"] = _plain(cells["prompt"])
        if isinstance(generated, str) and generated not in cells:
            raise UsageError(f"{place} has no column {generated!r} of generated responses: check its name")
        own = cells.pop(generated) if isinstance(generated, str) else generated and generated[index]
        rows.append(Row(cells, place, own))
    columns = dict.fromkeys(key for row in rows for key in row.cells)
    return [row._replace(cells=columns | row.cells) for row in rows]


def _plain(prompt: Any) -> Any:
    """With lists and ints for arrays, tensors and their numbers."""
    if isinstance(prompt, list | tuple):
        return list(map(_plain, prompt))
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def _records(prompts: Any, most: int | None) -> Any:
    """Something that has a length, and gives a prompt or a row for each index."""
    if hasattr(prompts, "iloc"):
        return prompts.to_dict("records") if prompts.ndim == 2 else list(prompts)
    if isinstance(prompts, Mapping):
        if "prompt" not in prompts or isinstance(prompts["prompt"], str):
            raise UsageError(
                f'prompts has the keys {", ".join(map(str, prompts))} and no list under "prompt": give one '
                'split, as in dataset["train"], or a list for each column'
            )
        if len({len(each) if hasattr(each, "__len__") else -1 for each in prompts.values()}) > 1:
            raise UsageError("the columns of prompts differ in length: give each one value for each prompt")
        return [dict(zip(prompts, cells, strict=True)) for cells in zip(*prompts.values(), strict=True)]
    if hasattr(prompts, "__len__") and hasattr(prompts, "__getitem__"):
        return prompts
    if not isinstance(prompts, Iterable):
        raise UsageError(
            f'prompts must be a list, as in ["7+8="], or a dataset, not a {type(prompts).__name__}'
        )
    # A stream may have no end.
    return list(islice(prompts, most or MAX_PROMPTS + 1))


def generated_responses(row: Row) -> list[Any]:
    """Each of a row's responses from elsewhere, as text or as ids. vLLM's `RequestOutput` is unwrapped."""
    given = getattr(row.generated, "outputs", row.generated)
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise UsageError(
            f"{row.place} has a {type(given).__name__} for its generated responses: give a list of them, "
            "each a list of token ids or a text"
        )
    return [getattr(each, "token_ids", each) for each in given]
