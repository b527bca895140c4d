"""The highest rate within an SLO, from few runs.

A queue's latency is close to `idle / (1 - rate / capacity)`, so 1/latency falls in a straight line from 1/idle. Each
run therefore implies the rate at which the limit is reached, and runs near that rate are trusted most. These estimates
only choose the next rate to offer: the answer is a rate that a run has held.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from perf.arrivals import Schedule, poisson
from perf.measurement import Measurement
from perf.meter import Load, Meter
from perf.percentiles import samples_needed
from perf.slo import Objective, Verdict, has_enough_samples, likely_to_hold, verdict, within_limits

# At the estimated rate, half of all runs miss. A rate to provision from keeps this far below it, and below the limit.
RATE_MARGIN = 0.87
_LATENCY_MARGIN = 0.8
_SHARE_OF_SATURATION = 0.9  # The most that the limit allows of what an overloaded server answered.
_LONGEST_STEP = 2.0
_RUN_NOISE = 0.04
_EXTRAPOLATION_ERROR = 0.6  # Of the distance extrapolated.
_ERROR_AWAY_FROM_LIMIT = 0.2  # Of a run whose latency is a factor of e, or more, from the limit.
_NEAR_LIMIT = 0.75
_BOLDNESS = 0.35
_ABANDON_FACTOR = 8
_SPARE_SAMPLES = 1.25
_STEP_DOWN = 0.88
_WORTH_RAISING = 1.08
_NOISY_MARGIN = 0.93  # On top of the others, once a run has shown that they don't cover this machine's noise.
_FIRST_ATTEMPT_SHARE = 0.55
_SHORTEST_ATTEMPT_SHARE = 0.15


@dataclass
class RateSearch:
    """The open-loop runs of one config, and what they imply. `idle_ms` is the latency of a lone request."""

    meter: Meter
    objectives: Sequence[Objective]
    idle_ms: float
    schedule: Schedule = poisson
    runs: list[Measurement] = field(default_factory=list)

    def probe(self, rate: float, seconds: float, seed: int) -> Measurement:
        """Run for `seconds`, warm-up included, and abandon the run as soon as it is hopeless."""
        limit = max(objective.limit_ms for objective in self.objectives) / 1e3
        warmup = min(seconds / 5, max(0.2, 4 * limit))
        patience = max(0.3, _ABANDON_FACTOR * limit)
        load = Load(seconds - warmup, rate, 0, warmup, seed, self.schedule, max(10.0, 4 * patience), patience)
        self.runs.append(self.meter.measure(load))
        return self.runs[-1]

    def estimate(self, latency_share: float = 1.0) -> float:
        return estimate_rate(self.runs, self.objectives, self.idle_ms, latency_share)

    @property
    def has_reached_limit(self) -> bool:
        """Whether a run has missed, or has come near enough to the limit that its estimate can be trusted."""
        return any(
            not within_limits(run, self.objectives) or _strain(run, self.objectives) >= _NEAR_LIMIT for run in self.runs
        )

    def next_rate(self) -> float:
        """Far below the limit the estimate errs low, since latency is then mostly noise; so step more boldly there."""
        if self.has_reached_limit:
            return self.estimate()
        last = self.runs[-1]
        bold = (last.offered_rps or 0.0) * min(_LONGEST_STEP, _strain(last, self.objectives) ** -_BOLDNESS)
        return max(self.estimate(), bold)

    def safe_rate(self) -> float:
        return min(RATE_MARGIN * self.estimate(), self.estimate(_LATENCY_MARGIN))

    def seconds_for_a_verdict(self, rate: float) -> float:
        """How long a run at this rate must last, warm-up included, to have enough samples."""
        return _SPARE_SAMPLES * max(samples_needed(objective.percentile) for objective in self.objectives) / rate

    def confirm(self, seconds: float, seeds: Iterator[int]) -> Measurement | None:
        """A fresh, long run that met the objectives, at the highest rate that is likely to do so again.

        The best of several noisy probes is flattered, so none of them counts. None if time ran out first.
        """
        deadline = time.monotonic() + seconds
        rate, duration = self.safe_rate(), seconds * _FIRST_ATTEMPT_SHARE
        if duration < self.seconds_for_a_verdict(rate):
            duration = seconds
        held, barely_held, ceiling = None, None, math.inf
        while duration >= seconds * _SHORTEST_ATTEMPT_SHARE:
            run = self.probe(rate, duration, next(seeds))
            if likely_to_hold(run, self.objectives):
                held = run
                rate = min(self.safe_rate(), ceiling)
                if rate < _WORTH_RAISING * (run.offered_rps or 0):
                    break
            elif held or (within_limits(run, self.objectives) and not has_enough_samples(run, self.objectives)):
                break
            else:
                barely_held = run if verdict(run, self.objectives) is Verdict.MET else barely_held
                # This run alone counts too: the machine may have slowed since the earlier ones.
                safe = min(self.safe_rate(), replace(self, runs=[run]).safe_rate())
                margin = 1.0 if within_limits(run, self.objectives) else _NOISY_MARGIN
                rate = ceiling = min(margin * safe, rate * _STEP_DOWN)
            left = deadline - time.monotonic()
            duration = left * _FIRST_ATTEMPT_SHARE if left > seconds / 2 else left
        return held or barely_held


def estimate_rate(
    runs: Sequence[Measurement], objectives: Sequence[Objective], idle_ms: float, latency_share: float = 1.0
) -> float:
    """The rate at which latency reaches `latency_share` of the tightest limit."""
    total = weights = 0.0
    for run in runs:
        offered = run.offered_rps or run.throughput_rps
        implied = _implied_rate(run, offered, objectives, idle_ms, latency_share)
        extrapolation = _EXTRAPOLATION_ERROR * math.log(implied / offered)
        distance = _ERROR_AWAY_FROM_LIMIT * min(1.0, abs(math.log(_strain(run, objectives) / latency_share)))
        weight = run.elapsed_s / (_RUN_NOISE**2 + extrapolation**2 + distance**2)
        total += weight * math.log(implied)
        weights += weight
    # Only the result is held to a step: a light run's own estimate, if cut short, would drag down the others.
    highest = max(run.offered_rps or run.throughput_rps for run in runs)
    return min(math.exp(total / weights), _LONGEST_STEP * highest)


def _strain(run: Measurement, objectives: Sequence[Objective]) -> float:
    """The largest ratio of a latency to its limit."""
    return max((objective.latency_in(run) or math.inf) / objective.limit_ms for objective in objectives)


def _implied_rate(
    run: Measurement, offered: float, objectives: Sequence[Objective], idle_ms: float, latency_share: float
) -> float:
    if run.errors or not run.samples:
        return offered / _LONGEST_STEP
    rates = [_SHARE_OF_SATURATION * run.throughput_rps if run.overloaded else offered * _LONGEST_STEP**3]
    for objective in objectives:
        if latency := objective.latency_in(run):
            limit = objective.limit_ms * latency_share
            idle = min(idle_ms, 0.9 * latency, 0.9 * limit)
            rates.append(offered * (1 - idle / limit) / (1 - idle / latency))
    return max(min(rates), offered / _LONGEST_STEP**3)


def climb_concurrency(
    measure: Callable[[int], Measurement], levels: Sequence[int], limit_ms: float
) -> list[Measurement]:
    """Closed-loop runs at rising concurrency, until latency is too long for a higher one to matter."""
    runs = []
    for concurrency in levels:
        runs.append(run := measure(concurrency))
        if run.errors or (run.latency_ms["p50"] or math.inf) > 0.6 * limit_ms:
            break
    return runs


def find_highest_rate(
    meter: Meter, objectives: Sequence[Objective], schedule: Schedule, seconds: float, seeds: Iterator[int]
) -> tuple[Measurement | None, list[Measurement]]:
    """The run that confirmed the highest rate, if any did, and all the runs. It lasts `seconds`."""
    limit_ms = min(objective.limit_ms for objective in objectives)
    brief = Load(duration=seconds / 10, warmup=seconds / 50)
    levels = [1, 4, 16, 64, 256]
    closed = climb_concurrency(lambda count: meter.measure(replace(brief, concurrency=count)), levels, limit_ms)
    idle_ms = closed[0].latency_ms["p50"]
    if closed[0].errors or idle_ms is None or idle_ms > limit_ms:
        return None, closed
    search = RateSearch(meter, objectives, idle_ms, schedule)
    rate = 0.75 * max(run.throughput_rps for run in closed)
    for _ in range(8):
        run = search.probe(rate, seconds / 3, next(seeds))
        previous, rate = rate, search.next_rate()
        if len(search.runs) >= 3 and (within_limits(run, objectives) and rate < _WORTH_RAISING * previous):
            break
    return search.confirm(seconds / _FIRST_ATTEMPT_SHARE, seeds), closed + search.runs
