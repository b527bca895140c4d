"""The highest rate of streams within an SLO.

Streams last seconds, so a percentile takes minutes where for tensors it takes moments. Runs are therefore sized by the
requests that they need.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from perf.arrivals import Schedule, poisson
from perf.confirmation import confirm_rate
from perf.limit import Limit, find_limit
from perf.measurement import Measurement
from perf.meter import Load
from perf.slo import Metric, Objective, Verdict, verdict, within_limits
from perf.streams.meter import StreamMeter

_INSTANT_S = 1e-3  # A closed loop of this duration sends one wave of requests.
_WAVES = (4, 16, 64, 256)
_WORTH_MORE_STREAMS = 1.3
_FIRST_RATE_SHARE = 0.4
_PROBE_REQUESTS = 40
_PROBE_LATENCIES = 8
_MOST_PROBES = 8
_CLOSE_ENOUGH = 1.15
_DRAINING_LATENCIES = 4
_PATIENCE = 3
_PROBING_SHARE = 0.3


@dataclass
class StreamSearch:
    """The runs of one config, and what they imply."""

    meter: StreamMeter
    seeds: Iterator[int]
    schedule: Schedule = poisson
    timeout: float = 300.0
    waves: list[Measurement] = field(default_factory=list)  # Closed-loop runs, the first of one request at a time.
    runs: list[Measurement] = field(default_factory=list)

    def measure_alone(self) -> bool:
        """Whether requests that have the server to themselves meet the limits."""
        first = self._wave(1, _INSTANT_S)
        self.waves = [first if first.errors else self._wave(1, 2.5 * first.elapsed_s)]
        alone = self.waves[0]
        return not alone.errors and all(self._idle_ms(each) <= each.limit_ms for each in self.meter.objectives)

    def first_rate(self, deadline: float) -> float:
        """A guess, from ever larger waves of requests. It ends where they no longer finish sooner for being many."""
        best = 1 / self._latency_s()
        for size in _WAVES:
            # The next wave may take four times as long as the last.
            if time.monotonic() + 4 * self.waves[-1].elapsed_s > deadline and size > _WAVES[0]:
                break
            self.waves.append(wave := self._wave(size, _INSTANT_S))
            gaps = [each for each in self.meter.objectives if each.metric is Metric.ITL]
            if not within_limits(wave, gaps) or size / wave.elapsed_s < _WORTH_MORE_STREAMS * best:
                break
            best = size / wave.elapsed_s
        return _FIRST_RATE_SHARE * best

    def load(self, rate: float, most_seconds: float, seed: int, requests: float = _PROBE_REQUESTS) -> Load:
        latency = self._latency_s()
        seconds = max(min(max(requests / rate, _PROBE_LATENCIES * latency), most_seconds), 2 * latency, 2 / rate)
        warmup = min(2 * latency, seconds / 5)
        return Load(seconds, rate, 0, warmup, seed, self.schedule, self.timeout, self._patience_s())

    def run(self, load: Load) -> Measurement:
        self.runs.append(self.meter.measure(load))
        return self.runs[-1]

    def approach(self, rate: float, deadline: float) -> None:
        """Probe from `rate` on, until the runs agree on where the limit lies or the time is up."""
        for _ in range(_MOST_PROBES):
            run = self.run(self.load(rate, max(0.0, deadline - time.monotonic()) / 2, next(self.seeds)))
            previous, rate = rate, self.estimate()
            is_close = max(rate / previous, previous / rate) < _CLOSE_ENOUGH
            if (is_close and within_limits(run, self.meter.objectives)) or time.monotonic() + run.elapsed_s > deadline:
                return

    def estimate(self, runs: Sequence[Measurement] = ()) -> float:
        """The rate at which the nearest limit is reached, by `runs` or else by all."""
        return self._limit(runs or self.runs, 1.0).rate

    def confirm(self, deadline: float) -> Measurement | None:
        """A fresh run within the limits. It has the samples that its percentiles need, unless time ran short."""

        def measure(rate: float, seconds: float) -> Measurement:
            return self.run(self.load(rate, seconds - 2 * self._latency_s(), next(self.seeds), requests=math.inf))

        seconds = deadline - time.monotonic() - _DRAINING_LATENCIES * self._latency_s()
        if seconds < _DRAINING_LATENCIES * self._latency_s():
            return None
        return confirm_rate(measure, self.runs, self._limit, self.meter.objectives, seconds)

    def best_probe(self, below: float = math.inf) -> Measurement | None:
        held = [
            run for run in self.runs if within_limits(run, self.meter.objectives) and (run.offered_rps or 0) < below
        ]
        return max(held, key=lambda run: run.offered_rps or 0.0, default=None)

    def _limit(self, runs: Sequence[Measurement], latency_share: float) -> Limit:
        limits = (find_limit(runs, [each], self._idle_ms(each), latency_share) for each in self.meter.objectives)
        return min(limits, key=lambda limit: limit.rate)

    def _wave(self, size: int, seconds: float) -> Measurement:
        return self.meter.measure(Load(seconds, concurrency=size, seed=next(self.seeds), timeout=self.timeout))

    def _idle_ms(self, objective: Objective) -> float:
        return objective.latencies_in(self.waves[0]).latency_ms["p50"] or 0.0

    def _latency_s(self) -> float:
        return (self.waves[0].latency_ms["mean"] or 1e3) / 1e3

    def _patience_s(self) -> float:
        """How long a request may take before the run is hopeless: several times the longest that the SLO allows."""
        limits = {each.metric: each.limit_ms / 1e3 for each in self.meter.objectives}
        tokens = max(ask.max_tokens for ask in self.meter.prompts.requests)
        generating = tokens * limits[Metric.ITL] if Metric.ITL in limits else 10 * self._latency_s()
        return _PATIENCE * limits.get(Metric.LATENCY, limits.get(Metric.TTFT, self._latency_s()) + generating)


def find_stream_rate(search: StreamSearch, seconds: float) -> tuple[Measurement | None, list[Measurement]]:
    """The run that confirmed the highest rate, if any did, and all the runs. It lasts at most about `seconds`."""
    start, held = time.monotonic(), None
    if search.measure_alone():
        probed_by = start + _PROBING_SHARE * seconds
        search.approach(search.first_rate(start + _PROBING_SHARE * seconds / 3), probed_by)
        held = search.confirm(start + seconds)
    is_confirmed = held is not None and verdict(held, search.meter.objectives) is Verdict.MET
    return held if is_confirmed else None, search.waves + search.runs
