"""Predicting a config's latency from cost tables, by driving the server's own batching policy.

Each model is a station with a queue. In an ensemble, a request reaches a station when all that feed it have finished.
"""

import heapq
import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from analyzer.candidate import Candidate, InstanceLayout
from analyzer.question import Question
from analyzer.tuning.constants import (
    BRIEF,
    CONTENDER,
    IDLE_LOAD,
    LATENCY_MARGIN,
    LEAST_LOAD,
    LIGHT_LOADS,
    SIMULATED_REQUESTS,
    SURPRISE,
    TIE,
)
from analyzer.tuning.cost_table import CostTable
from analyzer.tuning.routes import Route
from embedded_server.scheduling.policy import BatchingPolicy
from embedded_server.scheduling.queue import Ticket
from embedded_server.scheduling.settings import BatchSettings
from perf.arrivals import poisson
from perf.generator.messages import Times
from perf.percentiles import percentile
from perf.slo import Objective

Batches = list[tuple[int, float]]  # The rows and the seconds of each.
_LEAST_STRETCH = 0.1  # Of the median request's cost. A line that was fitted to long ones may pass below zero.


@dataclass(frozen=True)
class Station:
    settings: BatchSettings
    overlapping: Sequence[float]  # Seconds by rows, which instances spend side by side.
    serial: Sequence[float]  # And then one at a time.
    by_length: Sequence[float] = ()  # Seconds by rows that it would add, were the requests twice the median length.
    padding_share: float = 0.0

    def throughput(self, rows: int, length: float = 1.0) -> float:
        """Batches of this size each second, with every instance busy."""
        turn = max(self.serial[rows], (self.overlapping[rows] + self.serial[rows]) / self.settings.instances)
        return 1 / turn / self._stretch(rows, length)

    def _stretch(self, rows: int, length: float) -> float:
        added = self.by_length[rows] * (length - 1) if self.by_length else 0.0
        return max(_LEAST_STRETCH, 1 + added / (self.overlapping[rows] + self.serial[rows])) if added else 1.0

    def passing_time(self, arrivals: Times, rows: int) -> float | None:
        """A request's mean seconds here, where the station is so idle that simulating it would only take time."""
        cost = self.overlapping[rows] + self.serial[rows]
        load = (
            len(arrivals) / self.throughput(rows) / np.ptp(arrivals) if len(arrivals) > 1 and np.ptp(arrivals) else 1.0
        )
        return cost * (1 + load / (2 - 2 * load)) if load < IDLE_LOAD and not self.settings.delay else None

    def run(
        self, arrivals: Sequence[float], shape_keys: Sequence[Hashable], rows: int, lengths: Sequence[float] = ()
    ) -> tuple[list[float], Batches]:
        """When each request is answered, and the batches that ran. `arrivals` ascend, and `lengths` are theirs."""
        policy: BatchingPolicy[int] = BatchingPolicy(self.settings)
        finished, batches = [math.nan] * len(arrivals), []
        busy_until: list[float] = []
        instances, device_free = self.settings.instances, 0.0
        upcoming, arrived, unanswered = [*arrivals, math.inf], 0, len(arrivals)
        tickets = list(map(Ticket, range(len(arrivals)), itertools.repeat(rows), itertools.cycle(shape_keys)))
        while unanswered:
            next_free = busy_until[0] if busy_until else math.inf
            now = min(upcoming[arrived], next_free, policy.wake_at if len(busy_until) < instances else math.inf)
            if now == upcoming[arrived]:
                # While every instance is busy there is nothing to decide, so those arrivals go in without a turn each.
                until = next_free if len(busy_until) == instances else now
                while upcoming[arrived] <= until:
                    policy.add(tickets[arrived], upcoming[arrived])
                    arrived += 1
            elif now == next_free:
                heapq.heappop(busy_until)
            while len(busy_until) < instances and (batch := policy.take(now)):
                size, stretch = rows * len(batch), 1.0
                if lengths:
                    stretch = self._stretch(
                        size, _length_of([lengths[each.payload] for each in batch], self.padding_share)
                    )
                device_free = max(device_free, now + stretch * self.overlapping[size]) + stretch * self.serial[size]
                heapq.heappush(busy_until, device_free)
                batches.append((size, device_free - now))
                unanswered -= len(batch)
                for ticket in batch:
                    finished[ticket.payload] = device_free
        return finished, batches


def _length_of(batch: Sequence[float], padding_share: float) -> float:
    """The length at which a batch of equals would cost as much."""
    return padding_share * max(batch) + (1 - padding_share) * sum(batch) / len(batch)


@dataclass(frozen=True)
class Traffic:
    """What the simulator must know of the requests, and of the way that they take."""

    routes: Mapping[str, Route]
    shape_keys: Mapping[str, Sequence[int]]  # Of each model's requests, in the order that they are sent.
    rows: int
    copies: Mapping[str, int]  # Of each model's instances: one for each group, and for each of its GPUs.
    fixed_shapes: Collection[str] = ()  # The models that have them.
    # Against the median, where a model's requests differ: of each, and of the short and the long one that are timed.
    lengths: Mapping[str, Sequence[float]] = field(default_factory=dict)
    timed_lengths: Mapping[str, tuple[float, float]] = field(default_factory=dict)


@dataclass
class Simulator:
    """Methods take a `slowness`, by which every cost is multiplied."""

    question: Question
    traffic: Traffic
    tables: Sequence[CostTable]
    overhead_ms: float  # The latency that is neither queueing nor a batch's cost.
    requests: float = SIMULATED_REQUESTS  # Of one simulation at the limit.
    # What each request adds to its batch under load, by placements. Requests of many rows don't show it: it is the
    # front end's work, a backend's loop over requests, and competition for cores.
    request_ms: dict[tuple[InstanceLayout, ...], float] = field(default_factory=dict)
    _limits: dict[tuple[Candidate, float], dict[float, float]] = field(default_factory=dict)  # By slowness.
    _strains: dict[Hashable, float] = field(default_factory=dict)
    _backlog_lengths: dict[tuple[str, int, float], float] = field(default_factory=dict)

    @property
    def visits(self) -> dict[str, float]:
        """How many times the mean request passes each station."""
        visits: dict[str, float] = {}
        for entry, route in self.traffic.routes.items():
            for visit in route:
                visits[visit.model] = visits.get(visit.model, 0.0) + self.question.shares[entry]
        return visits

    @cached_property
    def _heaviest(self) -> set[str]:
        """Of each route. It bears the added cost of a request, which must be counted once."""
        costs = {each.model: min(each.batch_ms.values()) for each in reversed(self.tables)}
        return {
            max((visit.model for visit in route), key=lambda name: costs.get(name, 0.0))
            for route in self.traffic.routes.values()
        }

    def table(self, model: str, threads: int | None) -> CostTable | None:
        return next((each for each in self.tables if (each.model, each.threads) == (model, threads)), None)

    def covers(self, candidate: Candidate) -> bool:
        return all(self.table(name, candidate.settings[name].threads) for name in self.visits)

    def added_ms(self, candidate: Candidate) -> float:
        """Placements that have not been measured get the benefit of the doubt."""
        return self.request_ms.get(candidate.placements, min(self.request_ms.values(), default=0.0))

    def capacities(self, candidate: Candidate, slowness: float = 1.0) -> dict[str, float]:
        """The rate at which each station works off a backlog. Above it, a queue that a burst has built never drains."""
        rows, capacities = self.traffic.rows, {}
        for name, visits in self.visits.items():
            requests = max(1, candidate.settings[name].backlog_batch // rows)
            station = self._station(name, candidate, slowness)
            length = self._backlog_length(name, requests, station.padding_share) if station.by_length else 1.0
            capacities[name] = requests * station.throughput(requests * rows, length) / visits
        return capacities

    def _backlog_length(self, name: str, requests: int, padding_share: float) -> float:
        """Of the mean batch of this many requests. Those of unlike shapes share none, so they bring no padding."""
        if (key := (name, requests, padding_share)) not in self._backlog_lengths:
            lengths = np.resize(self.traffic.lengths[name], (SIMULATED_REQUESTS // requests + 1, requests))
            share = padding_share if len(set(self.traffic.shape_keys[name])) == 1 else 0.0
            self._backlog_lengths[key] = float(share * lengths.max(axis=1).mean() + (1 - share) * lengths.mean())
        return self._backlog_lengths[key]

    def capacity(self, candidate: Candidate, slowness: float = 1.0) -> float:
        return min(self.capacities(candidate, slowness).values())

    def replay(
        self, candidate: Candidate, arrivals: Times, warmup: float, slowness: float = 1.0
    ) -> tuple[float, dict[str, Batches]]:
        """The largest ratio of a latency to its limit, or with no SLO the p95 in milliseconds; and the batches."""
        shares = self.question.shares
        draws = np.random.default_rng(0).choice(len(shares), len(arrivals), p=list(shares.values()))
        worst, batches = 0.0, dict[str, Batches]()
        for index, entry in enumerate(shares):
            own, done = arrivals[draws == index], list[Times]()
            for visit in self.traffic.routes[entry]:
                ready = np.max([own, *(done[position] for position in visit.after)], axis=0)
                order = np.argsort(ready, kind="stable")
                station = self._station(visit.model, candidate, slowness)
                if visit.model not in self._heaviest and (passing := station.passing_time(ready, self.traffic.rows)):
                    batches.setdefault(visit.model, []).append((self.traffic.rows, passing))
                    done.append(ready + passing)
                    continue
                keys = np.take(self.traffic.shape_keys[visit.model], order, mode="wrap").tolist()
                lengths = (
                    np.take(self.traffic.lengths[visit.model], order, mode="wrap").tolist() if station.by_length else ()
                )
                ready[order], ran = station.run(ready[order].tolist(), keys, self.traffic.rows, lengths)
                batches.setdefault(visit.model, []).extend(ran)
                done.append(ready)
            latencies = (np.max(done, axis=0) - own)[own >= warmup] * 1e3 + self.overhead_ms
            for objective in self.question.objectives or [Objective(entry, "p95", 1.0)]:
                if objective.model == entry and len(latencies):
                    worst = max(worst, percentile(latencies, objective.percentile) / objective.limit_ms)
        return worst, batches

    def strain(
        self, candidate: Candidate, rate: float, slowness: float = 1.0, *, briefly: bool = False, load: float = 1.0
    ) -> float:
        """As `replay` gives it, on arrivals that are the same for every config. Infinite above the capacity.

        It is taken at the share `load` of the rate. Queues are shorter there, so fewer requests tell as much.
        """
        key = candidate, self.added_ms(candidate), rate, slowness, briefly, load
        if key not in self._strains:
            if load * rate >= self.capacity(candidate, slowness):
                return math.inf
            seconds = self.requests * max(load, BRIEF) * (BRIEF if briefly else 1) / (load * rate)
            self._strains[key] = self.replay(candidate, poisson(load * rate, seconds, seed=0), seconds / 20, slowness)[
                0
            ]
        return self._strains[key]

    def holds_up_to(self, candidate: Candidate, rate: float, slowness: float = 1.0) -> bool:
        """Whether the SLO is met at this rate, and at lower ones."""
        return not self._first_miss(candidate, rate, slowness) and self._meets(candidate, rate, slowness)

    def limit(self, candidate: Candidate, slowness: float = 1.0) -> float:
        """The rate up to which the SLO is met, or zero. With no SLO, the throughput of a saturated server."""
        if not self.question.objectives:
            return self.capacity(candidate, slowness)
        known, slowness = self._limits.setdefault((candidate, self.added_ms(candidate)), {}), round(slowness, 2) or 0.01
        if slowness not in known:
            nearest = min(known, key=lambda each: abs(each - slowness), default=math.inf)
            if abs(nearest - slowness) < SURPRISE and known[nearest] < CONTENDER * self._highest:
                return known[nearest] * nearest / slowness  # It has no chance, so roughly will do.
            known[slowness] = self._find_limit(candidate, slowness)
        return known[slowness]

    @property
    def _highest(self) -> float:
        """Of the limits that were found on the table as it is now calibrated."""
        current = (known for (each, added), known in self._limits.items() if added == self.added_ms(each))
        return max((min(known.values(), default=0.0) for known in current), default=0.0)

    def _find_limit(self, candidate: Candidate, slowness: float) -> float:
        capacity = self.capacity(candidate, slowness)
        low, high = 0.0, capacity
        while high - low > TIE / 2 * high:
            middle = (low + high) / 2 if low else 0.75 * high
            if middle < LEAST_LOAD * capacity:
                return 0.0
            low, high = (middle, high) if self._meets(candidate, middle, slowness) else (low, middle)
        step = TIE
        while low > LEAST_LOAD * capacity:
            if not (missed := self._first_miss(candidate, low, slowness)):
                return low
            low, step = min(missed / LIGHT_LOADS[-1], low / (1 + step)), 1.5 * step
        return 0.0

    def _first_miss(self, candidate: Candidate, limit: float, slowness: float) -> float | None:
        waits = any(each.delay_us or each.preferred for each in candidate.settings.values())
        is_monotonic = not waits and not any(table.fast_sizes for table in self.tables)
        loads = LIGHT_LOADS[-1:] if is_monotonic else LIGHT_LOADS
        missed = next((load * limit for load in loads if not self._meets(candidate, limit, slowness, load)), None)
        heavy = LIGHT_LOADS[-1] * limit
        return missed or (None if is_monotonic or self._recovers(candidate, heavy, slowness) else heavy)

    def _recovers(self, candidate: Candidate, rate: float, slowness: float) -> bool:
        """From a stall. Its backlog can lock a batcher into slow sizes, which keep that backlog up."""
        stall = min(each.limit_ms for each in self.question.objectives) / 1e3
        seconds = max(BRIEF * self.requests / rate, 2 * stall / (1 - LIGHT_LOADS[-1]) + stall)
        if seconds * rate > SIMULATED_REQUESTS:
            stall, seconds = stall * SIMULATED_REQUESTS / rate / seconds, SIMULATED_REQUESTS / rate
        return all(
            self.replay(candidate, np.maximum(poisson(rate, seconds, seed), stall), 0.6 * seconds, slowness)[0]
            < 1 / CONTENDER
            for seed in range(3)
        )

    def _meets(self, candidate: Candidate, rate: float, slowness: float, load: float = 1.0) -> bool:
        """A brief simulation decides, unless it comes close at a rate that may be the winner's."""
        most = LATENCY_MARGIN if load < 1 else 1.0
        strain = self.strain(candidate, rate, slowness, briefly=True, load=load)
        if CONTENDER < strain / most < 1 / CONTENDER and load * rate > CONTENDER * self._highest:
            strain = self.strain(candidate, rate, slowness, load=load)
        return strain <= most

    def _station(self, name: str, candidate: Candidate, slowness: float) -> Station:
        setting, rows = candidate.settings[name], self.traffic.rows
        table, instances = self.table(name, setting.threads), setting.instances * self.traffic.copies[name]
        assert table is not None
        most, added_ms = max(rows, setting.max_batch_size), self.added_ms(candidate) if name in self._heaviest else 0.0
        overlapping = np.array(table.overlaps(instances, most))
        serial = np.array(table.costs(most)) - overlapping + np.arange(most + 1) / rows * added_ms
        settings = BatchSettings(instances=instances)
        if setting.batching:
            delay, fixed = setting.delay_us / 1e6, name in self.traffic.fixed_shapes
            settings = BatchSettings(setting.max_batch_size, setting.preferred, delay, instances, fixed_shapes=fixed)
        varies = table.length_share and name in self.traffic.lengths
        by_length = np.multiply(table.costs(most), table.length_shares(most)) if varies else np.empty(0)
        side_by_side, in_turn, added = ((part * slowness / 1e3).tolist() for part in (overlapping, serial, by_length))
        return Station(settings, side_by_side, in_turn, added, table.padding_share or 0.0)
