"""What pairs of turns say about a slowdown.

The baseline and the candidate are measured back to back, so whatever slows the machine for a while slows both, and
their ratio stays. The interval for the median ratio comes from the sign test, which assumes nothing about the noise:
a stall that hits one turn costs one pair, however long it lasts.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# The chance that a bound is wrong. The lower one fails a change, so it is the stricter.
_LOWER_RISK = 0.005
_UPPER_RISK = 0.02
# The votes of several series add up until they reach one of these.
VOTES_TO_FAIL = 3
VOTES_TO_PASS = -2


@dataclass(frozen=True)
class PairedCosts:
    """Of a cost, such as milliseconds for a request. A bound is None until there are enough pairs."""

    baseline: float
    candidate: float
    ratio: float
    low: float | None
    high: float | None
    pairs: int

    def exceeds(self, slowdown: float) -> bool:
        return self.low is not None and self.low > 1 + slowdown

    def is_within(self, slowdown: float) -> bool:
        return self.high is not None and self.high <= 1 + slowdown


def compare_pairs(pairs: Sequence[tuple[float, float]]) -> PairedCosts:
    """Each pair has the baseline's cost, then the candidate's."""
    ratios = sorted(candidate / baseline for baseline, candidate in pairs)
    from_bottom, from_top = (_depth(len(ratios), risk) for risk in (_LOWER_RISK, _UPPER_RISK))
    return PairedCosts(
        baseline=statistics.median(pair[0] for pair in pairs),
        candidate=statistics.median(pair[1] for pair in pairs),
        ratio=statistics.median(ratios),
        low=ratios[from_bottom - 1] if from_bottom else None,
        high=ratios[-from_top] if from_top else None,
        pairs=len(pairs),
    )


def vote(series: Sequence[PairedCosts], slowdown: float) -> int:
    """Of one series, from each of its costs: 1 for slower, -1 for not, -2 for not by a wide margin, or 0."""
    if any(each.exceeds(slowdown) for each in series):
        return 1
    if not all(each.is_within(slowdown) for each in series):
        return 0
    return -2 if all(each.ratio <= 1 + slowdown / 2 for each in series) else -1


def _depth(count: int, risk: float) -> int:
    """The greatest k for which the k-th smallest of `count` values exceeds the true median with at most this risk."""
    depth, ways = 0, 1
    while ways / 2**count <= risk:
        depth += 1
        ways += math.comb(count, depth)
    return depth
