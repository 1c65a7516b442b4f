"""Ratio rules: what multiplies a token's advantage when the sample came from another policy.

For a sampled token, p is its probability now, o that under the old policy, and ρ = p/o. The importance
weights, `prime-rl` and `vespo` take the sampler's probability for o, unless a correction covers that stretch.
Any importance weight can be that correction. It multiplies the advantage's term, and not a rule's penalty.

A rule on each token's own ratio is exact at any length, and so are `sequence` and `kimi`. The others are
exact where the responses can be listed, and sampled elsewhere.

`base` has the interface. The named rules are the `RULES` of every module in this folder, and their other
names its `ALIASES`.
"""

from functools import lru_cache
from typing import Any

from rl4llm.errors import UsageError, unknown
from rl4llm.estimators.piece import collected
from rl4llm.estimators.ratios.base import Ratio, Rule
from rl4llm.estimators.ratios.function import RatioFunction
from rl4llm.estimators.ratios.sequences import OffPolicyMask
from rl4llm.plumbing.spelling import call, canonical, parse_call
from rl4llm.usercode.loading import load_object, names_a_file

RATIOS: dict[str, Rule] = collected(__name__, "RULES", first=("importance", "trust_regions")) | {
    # It takes another rule's spelling, which only this module can read.
    "off-policy-mask": Rule(
        lambda delta=0.5, rule="clip": OffPolicyMask(delta, ratio_rule(rule)),
        "rule's, or 0 if A < 0 and the mean of −log ρ exceeds delta",
    )
}
ALIASES: dict[str, str] = collected(__name__, "ALIASES", first=())


def ratio_rule(spec: Any) -> Ratio:
    """A rule from a spelling such as `clip(high=0.28)` or `file.py:function`, or from a function."""
    if spec is not None and not isinstance(spec, str):
        return _own(spec, getattr(spec, "__name__", repr(spec)), {})
    name, options = parse_call(spec or "none")
    return _own(load_object(name), name, options) if names_a_file(name) else _named(spec or "none")


def _own(found: Any, name: str, options: dict[str, Any]) -> Ratio:
    if isinstance(found, Ratio):
        return call(name, lambda: found, options)
    if isinstance(found, type) and issubclass(found, Ratio):
        return call(name, found, options)
    if not callable(found):
        raise UsageError(f"a ratio rule is a name such as clip(high=0.28), or a function, not {found!r}")
    return RatioFunction.of(found, name, options)


@lru_cache
def _named(spec: str) -> Ratio:
    name, options = parse_call(spec)
    if (key := ALIASES.get(canonical(name), canonical(name))) not in RATIOS:
        raise unknown("ratio rule", name, RATIOS, "Your own is given as file.py:function.")
    return call(name, RATIOS[key].build, options)
