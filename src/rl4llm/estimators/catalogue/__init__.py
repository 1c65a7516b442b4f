"""The named estimators: the `ENTRIES` of every module in this folder, and their `ALIASES`."""

from rl4llm.estimators.catalogue.entry import Entry
from rl4llm.estimators.piece import collected

CATALOGUE: dict[str, Entry] = collected(__name__, "ENTRIES", first=("standard",))
# What `compare` shows when it is given no estimator.
BASIC = tuple(CATALOGUE)[:9]
ALIASES: dict[str, str] = collected(__name__, "ALIASES", first=())
