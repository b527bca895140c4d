"""The highest rate within an SLO, for tensors and for token streams: approach the limit, then confirm a rate under it.

Estimates only choose what to offer. The answer is a rate that held in a fresh run.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from perf.measurement import Measurement
from perf.meter import Load
from perf.percentiles import samples_needed
from perf.slo import Metric, Objective, has_enough_samples, likely_to_hold, strain_of, within_limits

HEADROOM = 0.10  # At the limit half of all runs miss. This far under it, nine in ten hold on a steady server.
_LONGEST_STEP = 2.0  # A run says little about rates that are further than this from its own.
_CLOSE_ENOUGH = 1.1  # A run this near to the estimate leaves nothing for another to add.
_CLEAR_STEP = 1.2  # Rates that are this far apart differ by more than the noise of short runs.
_MOST_PROBES = 6
_NEAREST_RUNS = 3  # The fewest whose median survives one that a stall has spoiled.
_PATIENCE = 3  # A request that waits this many times what the SLO allows shows that a run is hopeless.
_STALL_S = 0.5  # Unless it is shorter than this, which a busy machine can cause by itself.
_SPARE_SAMPLES = 1.3  # The warm-up takes up to a fifth of a run.

Measure = Callable[[float, float], Measurement]  # Is given a rate, and seconds.


@dataclass(frozen=True)
class LatencyScale:
    """What sizes every run: the SLO, and a run of requests that each had the server to themselves."""

    objectives: Sequence[Objective]
    idle: Measurement

    @property
    def idle_s(self) -> float:
        return (self.idle.latency_ms["p50"] or 0.0) / 1e3

    @property
    def is_reachable(self) -> bool:
        return all(self._floor(objective) < 1 for objective in self.objectives)

    @property
    def allowed_s(self) -> float:
        """How long a whole request may take. Without a limit on that, some times what it takes alone."""
        limits = {each.metric: each.limit_ms / 1e3 for each in sorted(self.objectives, key=lambda each: each.limit_ms)}
        tokens = self.idle.stream and self.idle.stream.mean_output_tokens
        generating = tokens * limits[Metric.ITL] if tokens and Metric.ITL in limits else 5 * self.idle_s
        return limits.get(Metric.LATENCY, limits.get(Metric.TTFT, 0.0) + generating)

    def open_loop(self, rate: float, seconds: float, template: Load) -> Load:
        """A run of `seconds`, warm-up included, that is abandoned as soon as it is hopeless."""
        seconds = max(seconds, 1 / rate)
        warmup = min(seconds / 5, 4 * self.allowed_s)
        patience = max(_PATIENCE * self.allowed_s, _STALL_S, seconds / 15)  # A stall of 5% can't spoil a p95.
        timeout = max(template.timeout, _PATIENCE * patience)
        return replace(
            template, duration=seconds - warmup, rate=rate, warmup=warmup, timeout=timeout, abandon_after=patience
        )

    def seconds_for_a_verdict(self, rate: float) -> float:
        """A percentile needs its samples from each model that has a limit, and a queue needs time to build up."""
        needed = [samples_needed(each.percentile) / self._share(each.model) for each in self.objectives]
        return max(_SPARE_SAMPLES * max(needed, default=samples_needed("p95")) / rate, 10 * self.idle_s)

    def implied_limit(self, run: Measurement, lighter: Measurement | None = None) -> float:
        """A queue's latency is near `floor / (1 - rate / capacity)`, so 1/latency falls in a line as the rate rises.

        A `lighter` run gives that line a second point. A lone request's latency is a worse one: it waited for no batch.
        """
        if run.errors or not run.samples:
            return run.rate / _LONGEST_STEP
        if not self.objectives:
            return run.throughput_rps
        limits = [(1 - HEADROOM) * run.throughput_rps if run.overloaded else _LONGEST_STEP * run.rate]
        for objective in self.objectives:
            strain, floor = strain_of(run, [objective]), self._floor(objective)
            if lighter and not _is_close(lighter.rate, run.rate) and not lighter.errors:
                share, light = lighter.rate / run.rate, min(strain, strain_of(lighter, [objective]))
                floor = max(floor, (1 - share) / (1 / light - share / strain))
            floor = min(floor, (1 - HEADROOM) * min(1.0, strain))
            limits.append(run.rate * (1 - floor) / (1 - floor / strain))
        return min(limits)

    def nearest_limits(self, runs: Sequence[Measurement]) -> list[float]:
        """What the runs that came nearest to the limit imply, since the others must extrapolate further."""
        lightest = min(runs, key=lambda run: run.rate)
        held = max((run.rate for run in runs if within_limits(run, self.objectives)), default=0.0)
        implied = [(self.implied_limit(run, lightest), run.rate) for run in runs if _CLEAR_STEP * run.rate > held]
        limits = sorted(implied, key=lambda pair: abs(math.log(max(pair[0], 1e-9) / pair[1])))[:_NEAREST_RUNS]
        return [limit for limit, rate in limits if _is_close(limit, rate, _CLOSE_ENOUGH**3)] or [limits[0][0]]

    def estimate_limit(self, runs: Sequence[Measurement]) -> float:
        if all(run.rate * _LONGEST_STEP <= self.implied_limit(run) for run in runs):
            return _LONGEST_STEP * max(run.rate for run in runs)
        return statistics.median(self.nearest_limits(runs))

    def next_rate(self, runs: Sequence[Measurement]) -> float:
        """Until a run has missed, a clear step higher: where batches grow with the load, latency can be nearly flat."""
        all_held = all(within_limits(run, self.objectives) for run in runs)
        return max(self.estimate_limit(runs), _CLEAR_STEP * max(run.rate for run in runs) if all_held else 0.0)

    def _floor(self, objective: Objective) -> float:
        return (objective.latencies_in(self.idle).latency_ms["p50"] or 0.0) / objective.limit_ms

    def _share(self, model: str) -> float:
        return max(1, self.idle.by_model[model].samples) / max(1, self.idle.samples)


def _is_close(one: float, other: float, factor: float = _CLOSE_ENOUGH) -> bool:
    return one < factor * other and other < factor * one


def measure_idle(measure: Callable[[Load], Measurement], template: Load) -> Measurement:
    """One request at a time. The first run pays for what the server does only once."""
    alone = replace(template, duration=0.1, warmup=0.0, concurrency=1)
    first = measure(alone)
    return first if first.errors else measure(replace(alone, duration=max(0.2, 2.5 * first.elapsed_s)))


def first_rate(measure: Callable[[int], Measurement], scale: LatencyScale, has_time: Callable[[], bool]) -> float:
    """A safe guess, from closed loops at rising concurrency, for as long as more requests at once go faster."""
    best = scale.idle.throughput_rps
    for concurrency in (4, 16, 64, 256):
        run = measure(concurrency)
        if run.errors or run.throughput_rps < _CLEAR_STEP * best:
            break
        best = run.throughput_rps
        if strain_of(run, scale.objectives) > 1 or not has_time():
            break
    return best / _LONGEST_STEP


def approach(probe: Callable[[float], float], rate: float, has_time: Callable[[], bool]) -> None:
    """Probe until a run lies near the limit. `probe` makes a run at a rate, and returns the new estimate."""
    for _ in range(_MOST_PROBES):
        limit = probe(rate)
        if not limit or _is_close(limit, rate) or not has_time():
            return
        rate = limit


def confirm(
    measure: Measure,
    rate: float,
    scale: LatencyScale,
    implied_limit: Callable[[Measurement], float],
    length: float,
    seconds_left: Callable[[], float],
) -> list[Measurement]:
    """Fresh runs of about `length`, at falling rates until one holds. The last is the one that decides."""
    runs: list[Measurement] = []
    while True:
        shortest = max(scale.seconds_for_a_verdict(rate), length / 4)
        left = seconds_left()
        if left < (shortest if runs else 2 / rate):
            return runs
        runs.append(run := measure(rate, min(left, max(shortest, min(length, left / 2)))))
        # A pass that may be luck is tried again a little lower, but only with time to spare for that one to miss.
        is_final = likely_to_hold(run, scale.objectives) or seconds_left() < 3 * shortest
        if _held(run, scale.objectives) and (is_final or not has_enough_samples(run, scale.objectives)):
            return runs
        rate = max(rate / _LONGEST_STEP, min((1 - HEADROOM) * implied_limit(run), (1 - HEADROOM / 2) * rate))


def is_confirmed(runs: Sequence[Measurement], objectives: Sequence[Objective]) -> bool:
    return bool(runs) and _held(runs[-1], objectives) and has_enough_samples(runs[-1], objectives)


def _held(run: Measurement, objectives: Sequence[Objective]) -> bool:
    return within_limits(run, objectives) and not run.drift_ms


def find_highest_rate(
    measure: Callable[[Load], Measurement],
    objectives: Sequence[Objective],
    template: Load,
    budget_s: float,
    seeds: Iterator[int],
    clock: Callable[[], float] = time.monotonic,
) -> tuple[Measurement | None, list[Measurement]]:
    """The run that confirmed the highest rate, if any did, and all the runs. It takes at most about `budget_s`."""
    started, length = clock(), min(template.duration, budget_s / 4)
    scale = LatencyScale(objectives, measure_idle(measure, template))
    closed: list[Measurement] = [scale.idle]
    runs: list[Measurement] = []
    if scale.idle.errors or not scale.is_reachable:
        return None, closed

    def closed_loop(concurrency: int) -> Measurement:
        closed.append(measure(replace(template, duration=scale.idle.duration_s, warmup=0.0, concurrency=concurrency)))
        return closed[-1]

    def open_loop(rate: float, seconds: float) -> Measurement:
        runs.append(measure(scale.open_loop(rate, seconds, replace(template, seed=next(seeds)))))
        return runs[-1]

    def probe(rate: float) -> float:
        open_loop(rate, min(length / 3, 5 * scale.seconds_for_a_verdict(rate)))
        return scale.next_rate(runs)

    def seconds_left() -> float:
        return started + budget_s - clock() - scale.idle_s

    approach(
        probe,
        first_rate(closed_loop, scale, lambda: seconds_left() > 0.9 * budget_s),
        lambda: seconds_left() > 0.6 * budget_s,
    )
    rate = (1 - HEADROOM) * scale.estimate_limit(runs)
    attempts = confirm(open_loop, rate, scale, scale.implied_limit, length, seconds_left)
    return attempts[-1] if is_confirmed(attempts, objectives) else None, closed + runs
