"""The highest rate within an SLO, from few runs. Estimates choose what to offer: the answer is a rate that held."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from perf.arrivals import Schedule, poisson
from perf.confirmation import ATTEMPT_SHARE, confirm_rate
from perf.limit import LONGEST_STEP, Limit, find_limit, rate_of, strain_of
from perf.measurement import Measurement
from perf.meter import Load, Meter
from perf.slo import Objective, has_enough_samples, within_limits

SIMULATOR_ERROR = 0.15
_NEAR_LIMIT = 0.6
_BOLDNESS, _BOLDNESS_NEAR_LIMIT = 0.35, 0.27
_AFTER_A_MISS = 0.96
_ABANDON_FACTOR = 8
_CLOSE_ENOUGH = 1.08


@dataclass
class RateSearch:
    """The open-loop runs of one config, and what they imply. `idle_ms` is the latency of a lone request."""

    meter: Meter
    objectives: Sequence[Objective]
    idle_ms: float
    schedule: Schedule = poisson
    runs: list[Measurement] = field(default_factory=list)
    simulated_rate: float | None = None  # Guides the choice of rates for a slow model, whose runs hold few requests.

    def probe(self, rate: float, seconds: float, seed: int) -> Measurement:
        """Run for `seconds`, warm-up included, and abandon the run as soon as it is hopeless."""
        limit = max(objective.limit_ms for objective in self.objectives) / 1e3
        warmup = min(seconds / 5, max(0.2, 4 * limit))
        patience = max(0.3, _ABANDON_FACTOR * limit)
        load = Load(seconds - warmup, rate, 0, warmup, seed, self.schedule, max(10.0, 4 * patience), patience)
        self.runs.append(self.meter.measure(load))
        return self.runs[-1]

    def estimate(self) -> float:
        return self._limit(self.runs, 1.0).rate

    @property
    def has_reached_limit(self) -> bool:
        """Whether a run has missed, or has come near enough to the limit that its estimate can be trusted."""
        objectives = self.objectives
        return any(not within_limits(run, objectives) or strain_of(run, objectives) >= _NEAR_LIMIT for run in self.runs)

    def next_rate(self) -> float:
        """Up after a run that held, and down after a miss, so that the runs come to lie on both sides of the limit.

        From one side alone, the estimate would rest on an assumed slope, and err low for a config that bends gently.
        """
        last = self.runs[-1]
        if not within_limits(last, self.objectives):
            return _AFTER_A_MISS * self.estimate()
        boldness = _BOLDNESS_NEAR_LIMIT if self.has_reached_limit else _BOLDNESS
        return max(self.estimate(), rate_of(last) * min(LONGEST_STEP, strain_of(last, self.objectives) ** -boldness))

    def confirm(self, seconds: float, seeds: Iterator[int]) -> Measurement | None:
        """A fresh, long run that met the objectives. None if time ran out first."""
        held = confirm_rate(
            lambda rate, length: self.probe(rate, length, next(seeds)), self.runs, self._limit, self.objectives, seconds
        )
        return held if held and has_enough_samples(held, self.objectives) else None

    def _limit(self, runs: Sequence[Measurement], latency_share: float) -> Limit:
        limit = find_limit(runs, self.objectives, self.idle_ms, latency_share)
        return limit.drawn_to(self.simulated_rate, SIMULATOR_ERROR) if self.simulated_rate else limit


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
        if len(search.runs) >= 3 and (within_limits(run, objectives) and rate < _CLOSE_ENOUGH * previous):
            break
    return search.confirm(seconds / ATTEMPT_SHARE, seeds), closed + search.runs
