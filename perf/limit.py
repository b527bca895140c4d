"""Where a few open-loop runs put the rate at which latency reaches its limit.

A queue's latency is close to `floor / (1 - rate / capacity)`, so 1/latency falls in a straight line from 1/floor. Each
run therefore implies that rate, and runs near it are trusted most. How far the runs disagree is the machine's noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from perf.measurement import Measurement
from perf.slo import Objective

LONGEST_STEP = 2.0
_USUAL_SPREAD = 0.05
_RUNS_THAT_THE_USUAL_IS_WORTH = 2
_SHARE_OF_SATURATION = 0.9  # The most that the limit allows of what an overloaded server answered.
_EXTRAPOLATION_ERROR = 0.5  # Of the distance extrapolated.
_ERROR_OF_ONE_REQUEST = 1.5  # It falls with the root of their number, and a queue makes them far from independent.
_OUTLIER = 0.25
_NO_RATE = 1e-6
# The floor of a high percentile, in lone requests: one that finds the instances busy waits out a batch before its own.
_FLOOR_UNBATCHED, _FLOOR_BATCHED = 1.3, 2.2


@dataclass(frozen=True)
class Limit:
    rate: float
    spread: float  # The standard deviation of the logarithm of one run's figure.
    runs: float  # Their effective number.
    undisturbed: float  # By the better half of them. Other work on a machine only ever slows a run.
    sampling_error: float  # From having few requests, as a share of `rate`.

    @property
    def error(self) -> float:
        """The standard error of `rate`, as a share of it."""
        return max(self.spread / math.sqrt(self.runs), self.sampling_error)

    def drawn_to(self, expected: float, doubt: float) -> "Limit":
        """With another estimate, whose standard error is `doubt`. That counts only where the requests were few."""
        weight = self.sampling_error**2 / (self.sampling_error**2 + doubt**2)
        return replace(self, rate=self.rate * (expected / self.rate) ** weight)


def find_limit(
    runs: Sequence[Measurement], objectives: Sequence[Objective], idle_ms: float, latency_share: float = 1.0
) -> Limit:
    """The rate at which latency reaches `latency_share` of the tightest limit. `idle_ms` is that of a lone request.

    With no objectives, the runs are of a saturated server, and the limit is its throughput.
    """
    offered = np.log([max(rate_of(run), _NO_RATE) for run in runs])
    implied = np.log([max(_implied_rate(run, objectives, idle_ms, latency_share), _NO_RATE) for run in runs])
    lengths = np.sqrt([run.elapsed_s for run in runs])  # A machine's speed drifts, so twice as long says less than two.

    def weights_about(limit: float | np.ndarray) -> np.ndarray:
        return np.asarray(lengths / (_USUAL_SPREAD**2 + (_EXTRAPOLATION_ERROR * (offered - limit)) ** 2))

    # Weights by each run's own result would pass over the runs that the machine spoiled, so they only find the region.
    rough = float(np.average(implied, weights=weights_about(implied)))
    weights = weights_about(rough)
    better_half = _mean_of_upper_half(implied, weights)
    implied = np.clip(implied, rough - _OUTLIER, rough + _OUTLIER)
    centre = float(np.average(implied, weights=weights))
    count = float(weights.sum() ** 2 / np.sum(weights**2))
    squares = count * float(np.average((implied - centre) ** 2, weights=weights))
    variance = (_RUNS_THAT_THE_USUAL_IS_WORTH * _USUAL_SPREAD**2 + squares) / (
        _RUNS_THAT_THE_USUAL_IS_WORTH + count - 1
    )
    # Only the result is held to a step: a light run's own figure, if cut short, would drag down the others.
    rate, undisturbed = np.minimum(np.exp([centre, better_half]), LONGEST_STEP * math.exp(offered.max())).tolist()
    samples = float(np.average([max(1, run.samples) for run in runs], weights=weights)) * count
    sampling_error = _ERROR_OF_ONE_REQUEST / math.sqrt(samples) if objectives else 0.0
    return Limit(rate, math.sqrt(variance), count, undisturbed, sampling_error)


def _mean_of_upper_half(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(-values)
    counted = np.diff(np.minimum(np.cumsum(weights[order]), weights.sum() / 2), prepend=0.0)
    return float(np.average(values[order], weights=counted))


def rate_of(run: Measurement) -> float:
    return run.offered_rps or run.throughput_rps


def strain_of(run: Measurement, objectives: Sequence[Objective]) -> float:
    """The largest ratio of a latency to its limit."""
    return max((objective.latency_in(run) or math.inf) / objective.limit_ms for objective in objectives)


def _implied_rate(run: Measurement, objectives: Sequence[Objective], idle_ms: float, latency_share: float) -> float:
    offered = rate_of(run)
    if run.errors or not run.samples:
        return offered / LONGEST_STEP
    if not objectives:
        return offered
    rates = [_SHARE_OF_SATURATION * run.throughput_rps if run.overloaded else offered * LONGEST_STEP**3]
    # A run of few requests seldom meets a long queue. On simulated queues it overstates the limit by about this much.
    flattery = 1.0 if run.stream else 1 + 1 / math.sqrt(run.samples)
    for objective in objectives:
        if latency := objective.latency_in(run):
            limit = objective.limit_ms * latency_share
            nearest = min(latency, limit)
            floor = max(min(idle_ms, 0.9 * nearest), min(idle_ms * _floor_factor(run, objective), 0.55 * nearest))
            rates.append(offered * (1 - floor / limit) / (1 - floor / latency) / flattery)
    return max(min(rates), offered / LONGEST_STEP**3)


def _floor_factor(run: Measurement, objective: Objective) -> float:
    if run.stream or objective.percentile == "p50":
        return 1.0
    batch = max((side.mean_batch_size or 1.0 for side in run.server.values()), default=1.0)
    return _FLOOR_BATCHED - (_FLOOR_BATCHED - _FLOOR_UNBATCHED) / batch
