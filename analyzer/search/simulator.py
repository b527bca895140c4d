"""Predicting a config's highest rate from measured batch costs, by driving the server's own batching policy.

Each model is a station with a queue. In an ensemble, a request reaches a station when all that feed it have finished.
"""

import heapq
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from analyzer.question import Question
from analyzer.search.profile import Profile
from analyzer.search.routes import Route
from analyzer.search.setting import Candidate, Tunable
from embedded_server.scheduling.policy import BatchingPolicy
from embedded_server.scheduling.queue import Ticket
from embedded_server.scheduling.settings import BatchSettings
from perf.arrivals import poisson
from perf.generator.messages import Times
from perf.percentiles import percentile

_REQUESTS = 4000
_BISECTIONS = 7
_HIGHEST_WAVE = 0.07


def run_station(
    arrivals: Sequence[float],
    shape_keys: Sequence[Hashable],
    rows: int,
    settings: BatchSettings,
    cost: Callable[[int, float], float],
) -> list[float]:
    """When each request is answered. `arrivals` ascend, and `cost` gives a batch's seconds, by rows and start."""
    policy: BatchingPolicy[int] = BatchingPolicy(settings)
    finished = [math.nan] * len(arrivals)
    busy_until: list[float] = []
    arrived, unanswered = 0, len(arrivals)
    while unanswered:
        next_arrival = arrivals[arrived] if arrived < len(arrivals) else math.inf
        next_free = busy_until[0] if busy_until else math.inf
        now = min(next_arrival, next_free, policy.wake_at if len(busy_until) < settings.instances else math.inf)
        if now == next_arrival:
            policy.add(Ticket(arrived, rows, shape_keys[arrived % len(shape_keys)]), now)
            arrived += 1
        elif now == next_free:
            heapq.heappop(busy_until)
        while len(busy_until) < settings.instances and (batch := policy.take(now)):
            end = now + cost(rows * len(batch), now)
            heapq.heappush(busy_until, end)
            unanswered -= len(batch)
            for ticket in batch:
                finished[ticket.payload] = end
    return finished


@dataclass(frozen=True)
class Simulator:
    question: Question
    tunables: Mapping[str, Tunable]
    routes: Mapping[str, Route]
    shape_keys: Mapping[str, Sequence[Hashable]]  # Of each entry's requests, in the order that they are sent.
    rows: int

    def capacity(self, candidate: Candidate, profile: Profile) -> float:
        """The rate at which the first station is saturated with its best batches."""
        rates = []
        for name in profile.costs.keys() & self._visits.keys():
            settings = self._batch_settings(name, candidate)
            largest = max(settings.preferred) if settings.preferred and not settings.delay else settings.max_rows
            counts = range(1, max(1, largest // self.rows) + 1)
            costs = profile.costs[name].seconds([count * self.rows for count in counts])
            rates.append(settings.instances * float(np.max(np.array(counts) / costs)) / self._visits[name])
        return min(rates, default=profile.peak_rps)

    def strain(self, candidate: Candidate, profile: Profile, rate: float) -> float:
        """The largest ratio of a latency to its limit."""
        if rate >= self.capacity(candidate, profile):
            return math.inf
        arrivals = poisson(rate, _REQUESTS / rate, seed=0)
        draws = np.random.default_rng(1).choice(len(self.routes), len(arrivals), p=list(self.question.shares.values()))
        worst = 0.0
        for index, entry in enumerate(self.question.shares):
            own = arrivals[draws == index]
            latencies = (self._answer_times(entry, own, candidate, profile) - own) * 1e3 + profile.overhead_ms[entry]
            for objective in self.question.objectives:
                if objective.model == entry and len(own):
                    worst = max(worst, percentile(latencies, objective.percentile) / objective.limit_ms)
        return worst

    def highest_rate(self, candidate: Candidate, profile: Profile) -> float:
        """Zero where even a light load misses the objectives."""
        high = self.capacity(candidate, profile)
        if not self.question.objectives:
            return high
        low = 0.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self.strain(candidate, profile, middle) <= 1 else (low, middle)
        return low

    @property
    def _visits(self) -> dict[str, float]:
        """How many times the mean request passes each station."""
        visits: dict[str, float] = {}
        for entry, route in self.routes.items():
            for stop in route:
                visits[stop.model] = visits.get(stop.model, 0.0) + self.question.shares[entry]
        return visits

    def _batch_settings(self, name: str, candidate: Candidate) -> BatchSettings:
        setting = candidate[name]
        instances = self.tunables[name].total_instances(setting)
        if not setting.batching:
            return BatchSettings(instances=instances)
        return BatchSettings(setting.max_batch_size, setting.preferred, setting.delay_us / 1e6, instances)

    def _answer_times(self, entry: str, arrivals: Times, candidate: Candidate, profile: Profile) -> Times:
        done: list[Times] = []
        for stop in self.routes[entry]:
            ready = np.max([arrivals, *(done[index] for index in stop.after)], axis=0)
            if stop.model in profile.costs:
                order = np.argsort(ready, kind="stable")
                settings = self._batch_settings(stop.model, candidate)
                cost = _noisy_cost(profile, stop.model, max(self.rows, settings.max_rows), arrivals)
                ready[order] = run_station(ready[order].tolist(), self.shape_keys[entry], self.rows, settings, cost)
            done.append(ready)
        return np.asarray(np.max(done, axis=0))


def _noisy_cost(profile: Profile, model: str, most_rows: int, arrivals: Times) -> Callable[[int, float], float]:
    """Costs vary from batch to batch, and also in slow waves, through which a queue has time to build up."""
    means: list[float] = profile.costs[model].seconds(range(most_rows + 1)).tolist()
    # The same draws for every config, so that they differ by their settings alone.
    factors = np.random.default_rng(2).lognormal(-(profile.jitter**2) / 2, profile.jitter, len(arrivals)).tolist()
    height, pace = min(profile.jitter, _HIGHEST_WAVE), 2 * math.pi / float(arrivals.max(initial=1e-9))
    return lambda rows, now: means[rows] * float(factors.pop()) * (1 + height * math.sin(pace * now))
