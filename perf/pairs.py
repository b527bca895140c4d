"""What pairs of turns say about how two servers differ.

The baseline and the candidate are measured back to back, so whatever slows the machine for a while slows both, and
their ratio stays. A series of such pairs gives the median ratio: a stall costs one pair, however long it lasts.
Two processes of one model can still differ for as long as they live, by where their memory lies, and no number of
turns evens that out. So each series has new processes, and the bounds allow for the spread between series.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

Pairs = Sequence[tuple[float, float]]  # The baseline's cost, then the candidate's.
FEWEST_PAIRS = 6
# In standard errors. The lower bound fails a change, so it is the stricter.
_BELOW, _ABOVE = 2.5, 2.0
# The spread of the log ratio between pairs of processes, until series show their own. It counts as this many series.
_USUAL_SPREAD, _USUAL_WEIGHT = 0.05, 2
# A median's standard error is 1.86 median absolute deviations over the root of the count. The rest allows for
# judging again after every series.
_MEDIAN_ERROR = 2.2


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


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: tuple[float, float]  # Of about 95%.


def paired_ratio(pairs: Pairs) -> Ratio:
    """From one series, so with the usual spread between processes."""
    middle, error = log_ratio(pairs)
    margin = _ABOVE * math.hypot(error, _USUAL_SPREAD)
    return Ratio(math.exp(middle), (math.exp(middle - margin), math.exp(middle + margin)))


def log_ratio(pairs: Pairs) -> tuple[float, float]:
    """The median over one series, and its standard error, which few pairs would understate."""
    logs = [math.log(candidate / baseline) for baseline, candidate in pairs]
    middle = statistics.median(logs)
    return middle, _MEDIAN_ERROR * statistics.median(abs(each - middle) for each in logs) / math.sqrt(
        max(1, len(logs) - 3)
    )


def compare_series(series: Sequence[Pairs]) -> PairedCosts:
    pairs = [pair for each in series for pair in each]
    costs = [statistics.median(side) for side in zip(*pairs, strict=True)]
    whole = [log_ratio(each) for each in series if len(each) >= FEWEST_PAIRS]
    if not whole:
        return PairedCosts(costs[0], costs[1], math.exp(log_ratio(pairs)[0]), None, None, len(pairs))
    logs, errors = zip(*whole, strict=True)
    noise = statistics.fmean(error**2 for error in errors)
    beyond_noise = statistics.variance(logs) - noise if len(logs) > 1 else 0
    freedom = len(logs) - 1
    between = (_USUAL_WEIGHT * _USUAL_SPREAD**2 + freedom * max(0, beyond_noise)) / (_USUAL_WEIGHT + freedom)
    # A few pairs may agree by luck, so no series is trusted more than the average one.
    weights = [1 / (between + max(noise, error**2)) for error in errors]
    mean, error = statistics.fmean(logs, weights), sum(weights) ** -0.5
    # One unlucky process must never fail a change.
    low = math.exp(mean - _BELOW * error) if len(logs) > 1 else None
    return PairedCosts(costs[0], costs[1], math.exp(mean), low, math.exp(mean + _ABOVE * error), len(pairs))
