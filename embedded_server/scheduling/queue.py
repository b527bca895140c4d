"""The requests that wait for a batch: by priority, then by arrival, with each level's size limit and timeout."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from embedded_server.scheduling.settings import BatchSettings, QueuePolicy

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Ticket(Generic[T]):
    """All that the policy knows of a request. Only tickets with equal shape keys share a batch."""

    payload: T
    rows: int = 1
    shape_key: Hashable = None
    priority: int = 0
    timeout: float = 0.0  # The request's own, in seconds.
    arrival: float = 0.0  # Set by the policy.


@dataclass(slots=True)
class _Level(Generic[T]):
    policy: QueuePolicy
    # Ordered sets: in an overload, thousands of tickets are cancelled from the middle of a long queue.
    fresh: OrderedDict[Ticket[T], None] = field(default_factory=OrderedDict)
    demoted: OrderedDict[Ticket[T], None] = field(default_factory=OrderedDict)


class TicketQueue(Generic[T]):
    def __init__(self, settings: BatchSettings) -> None:
        self._settings = settings
        self._levels: dict[int, _Level[T]] = {}  # Made on first use, since a config may declare billions.
        self._lanes: list[OrderedDict[Ticket[T], None]] = []  # In the order of service.
        self._deadlines: list[tuple[float, int, Ticket[T]]] = []
        self._timed: set[Ticket[T]] = set()  # Heap entries outside this set are stale.
        self._order = itertools.count()
        self.size = 0

    def push(self, ticket: Ticket[T]) -> bool:
        """False if the ticket's level is full."""
        level = self._level_of(ticket)
        policy = level.policy
        if policy.max_size and len(level.fresh) + len(level.demoted) >= policy.max_size:
            return False
        level.fresh[ticket] = None
        self.size += 1
        if timeout := policy.timeout:
            if policy.allow_timeout_override and 0 < ticket.timeout < timeout:
                timeout = ticket.timeout
            heapq.heappush(self._deadlines, (ticket.arrival + timeout, next(self._order), ticket))
            self._timed.add(ticket)
        return True

    def in_order(self) -> Iterable[Ticket[T]]:
        return self._lanes[0] if self.size == len(self._lanes[0]) else itertools.chain(*self._lanes)

    def pop_into(self, tickets: list[Ticket[T]], count: int) -> None:
        """Move the first `count` tickets to the end of `tickets`."""
        self.size -= count
        for lane in self._lanes:
            while count and lane:
                tickets.append(lane.popitem(False)[0])
                count -= 1
        if self._timed:
            self._timed.difference_update(tickets)

    def remove(self, ticket: Ticket[T]) -> bool:
        level = self._level_of(ticket)
        for lane in (level.fresh, level.demoted):
            if ticket in lane:
                del lane[ticket]
                self._timed.discard(ticket)
                self.size -= 1
                return True
        return False

    def next_deadline(self) -> float:
        deadlines = self._deadlines
        while deadlines and deadlines[0][2] not in self._timed:
            heapq.heappop(deadlines)
        return deadlines[0][0] if deadlines else math.inf

    def expire(self, now: float) -> list[Ticket[T]]:
        """Demote or remove the tickets whose time is up, and return those removed."""
        rejected = []
        while self.next_deadline() <= now:
            ticket = self._deadlines[0][2]
            self._timed.remove(ticket)
            level = self._level_of(ticket)
            del level.fresh[ticket]
            if level.policy.demote_on_timeout:
                level.demoted[ticket] = None
            else:
                self.size -= 1
                rejected.append(ticket)
        return rejected

    def _level_of(self, ticket: Ticket[T]) -> _Level[T]:
        settings = self._settings
        number = ticket.priority if 0 < ticket.priority <= settings.priority_levels else settings.default_priority
        level = self._levels.get(number)
        if level is None:
            level = self._levels[number] = _Level(settings.level_queues.get(number, settings.queue))
            ranked = [self._levels[each] for each in sorted(self._levels)]
            self._lanes = [lane for each in ranked for lane in (each.fresh, each.demoted)]
        return level
