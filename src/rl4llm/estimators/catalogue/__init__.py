"""The named estimators: the `ENTRIES` of every module in this folder, and their `ALIASES`.

An alias stands for an entry's name, or for a spelling with some of its pieces replaced. Baselines and critics
are those of the current policy, with any KL term in the reward included.
"""

from dataclasses import replace

from rl4llm.estimators.catalogue.entry import Entry
from rl4llm.estimators.piece import collected, modules_of
from rl4llm.plumbing.spelling import canonical, name_of

CATALOGUE: dict[str, Entry] = {
    name: replace(entry, family=(module.__doc__ or "").partition("\n")[0])
    for module in modules_of(__name__, first=("standard",))
    for name, entry in getattr(module, "ENTRIES", {}).items()
}
# What `compare` shows when it is given no estimator.
BASIC = tuple(CATALOGUE)[:9]
ALIASES: dict[str, str] = collected(__name__, "ALIASES", first=())


def entry_name(name: str) -> str | None:
    """The entry that a name or an alias is built on, or None."""
    key = name_of(ALIASES.get(canonical(name), canonical(name)))
    return key if key in CATALOGUE else None
