"""Exact routes for stratified and lattice groups, which `rl4llm.core.draws` defines.

Every response is listed, with the interval of points that pick it (`intervals`). From there:

- `listed` weighs every group that can be drawn. A lattice has at most as many groups as responses.
- `strata` sums over stratified groups without listing them, since their members are still independent.
"""

from rl4llm.core.draws import STRATIFIED
from rl4llm.exact.draws.listed import DrawnGroups
from rl4llm.exact.draws.strata import LinearStrata, StrataMixes
from rl4llm.exact.group.weighing import Weighing
from rl4llm.exact.response.listed import Listed
from rl4llm.exact.results import NoRoute, Random


def dependent_route(responses: Listed, size: int) -> Weighing:
    """The first route that applies to groups of this size under the policies' `draw`. May raise NoRoute."""
    if responses.policies.draw != STRATIFIED:
        return DrawnGroups(responses, size)
    reasons = []
    for route in (StrataMixes, LinearStrata, DrawnGroups):
        try:
            return route(responses, size)
        except Random:
            raise
        except NoRoute as reason:
            reasons.append(reason.with_traceback(None))
    raise reasons[0]
