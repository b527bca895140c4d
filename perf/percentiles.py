"""Percentiles of latencies in order of arrival, with intervals that allow for the correlation in a queue.

One slow batch delays many requests, so they are far from independent. The intervals come from sectioning: the run is
cut into a few long blocks, and the spread of the blocks' percentiles gives the error of the whole run's.
"""

import math

import numpy as np

from perf.generator.messages import Times

QUANTILES = {"p50": 0.50, "p90": 0.90, "p95": 0.95, "p99": 0.99}
_SAMPLES_BEYOND = 10
_BLOCKS = 6
# Student's t for the blocks' degrees of freedom, by the interval's confidence.
_STUDENT_T = {0.80: 1.476, 0.95: 2.571}
_TREND_BLOCKS = 8
_TREND_CORRELATION = 0.85
_GROWTH_PER_SECOND = 0.004
# A share of the run's time, and how many times its median must differ from that of the run's other end. A short
# stretch needs more, since it may be one long queue.
_DRIFTS = ((0.25, 2.0), (0.1, 5.0))
_FEWEST_IN_A_STRETCH = 4
_LEAST_DRIFT_MS = 1.0


def samples_needed(name: str) -> int:
    """A percentile says little until several samples lie beyond it."""
    return round(_SAMPLES_BEYOND / (1 - QUANTILES[name]))


def percentile(latencies: Times, name: str) -> float:
    return float(np.quantile(latencies, QUANTILES[name]))


def interval(latencies: Times, name: str, confidence: float = 0.95) -> tuple[float, float] | None:
    """None where there are too few samples."""
    if len(latencies) < samples_needed(name):
        return None
    centre = math.log(percentile(latencies, name))
    blocks = np.log([percentile(block, name) for block in np.array_split(latencies, _BLOCKS)])
    error = math.sqrt(float(np.sum((blocks - centre) ** 2)) / (_BLOCKS * (_BLOCKS - 1)))
    margin = _STUDENT_T[confidence] * error
    # A run that happens to miss the rare long queues has a low percentile and also a low spread. So the upper side
    # gets a second-order term, which vanishes as runs lengthen. The rarer the percentile, the more it can miss.
    rarity = max(1.0, math.sqrt((1 - QUANTILES["p95"]) / (1 - QUANTILES[name])))
    return math.exp(centre - margin), math.exp(centre + margin * (1 + rarity * min(2 * margin, 1.0)))


def is_growing(due: Times, latencies: Times) -> bool:
    """Whether latency climbs steadily through the run, as it does when requests come faster than they leave."""
    if len(latencies) < 4 * _TREND_BLOCKS:
        return False
    moments = np.array([block.mean() for block in np.array_split(due, _TREND_BLOCKS)])
    medians = np.array([np.median(block) for block in np.array_split(latencies, _TREND_BLOCKS)])
    rise, span = medians[-2:].mean() - medians[:2].mean(), moments[-2:].mean() - moments[:2].mean()
    if span <= 0 or rise < max(medians[:2].mean(), _GROWTH_PER_SECOND * span):
        return False
    return bool(np.corrcoef(moments, medians)[0, 1] > _TREND_CORRELATION)


def drift(due: Times, milliseconds: Times) -> tuple[float, float] | None:
    """The median latency early and late in the run, if they are so far apart that it has no one distribution.

    Unlike `is_growing`, this sees a fall as well as a rise, and a step as well as a slope.
    """
    for share, factor in _DRIFTS if len(due) else ():
        span = share * (due[-1] - due[0])
        early, late = milliseconds[due <= due[0] + span], milliseconds[due >= due[-1] - span]
        if min(len(early), len(late)) < _FEWEST_IN_A_STRETCH:
            continue
        low, high = sorted((early, late), key=np.median)
        is_apart = np.quantile(high, 0.1) > np.quantile(low, 0.9)
        if is_apart and np.median(high) > max(factor * np.median(low), np.median(low) + _LEAST_DRIFT_MS):
            return float(np.median(early)), float(np.median(late))
    return None
