"""Triton's dynamic batcher, without a clock, a thread or any I/O. The server and the simulator both drive it.

A driver says three things, each with the time in seconds, which must never run backwards:

    add(ticket, now)   a request has arrived
    take(now)          an instance is idle: has the policy a batch for it?
    expire(now)        time has passed: which requests have timed out?

While an instance is idle, the driver calls `take` after each `add` and again at `wake_at`. While all are busy it needs
no timer but for `next_deadline`: decisions that fell due meanwhile are replayed, at their own times, on the next call.

Invariants:

- Every ticket that `add` accepts leaves exactly once: by `take`, `expire` or `remove`.
- A batch holds at most `max_rows` rows, all of one shape key. Requests are never split, and never overtaken in a level.
- `take` returns nothing only if every queued ticket is younger than the delay.

Like Triton, the policy forms up to two batches for each instance ahead of time. The newest stays *open*, and goes on
growing, until it is sealed or started. So the batches that a busy server runs depend on when requests arrived, not only
on what is queued when an instance frees up. Priorities, timeouts and queue limits turn this prefetching off.

With a delay and inputs of fixed shape, Triton's batcher sleeps beside the open batch until enough is queued for the
next preferred size, or a batch starts. Later arrivals then miss that batch, so a short delay can cost a batch's time.

It differs from Triton in being punctual: Triton notices a timeout up to a second late, and without prefetching can
leave a backlog waiting for its half-second fallback timer.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic

from embedded_server.scheduling.queue import T, Ticket, TicketQueue
from embedded_server.scheduling.settings import BatchSettings

_PREFETCHED_PER_INSTANCE = 2
_LONGEST_SLEEP_S = 0.5


@dataclass(slots=True, eq=False)
class _Batch(Generic[T]):
    tickets: list[Ticket[T]]
    shape_key: Hashable
    rows: int = 0
    mergeable: bool = True  # Triton never merges a batch that another shape cut short.


class BatchingPolicy(Generic[T]):
    def __init__(self, settings: BatchSettings) -> None:
        self._max_rows = settings.max_rows
        self._preferred = frozenset(settings.preferred or (settings.max_rows,))
        self._largest = max(self._preferred)
        self._delay = settings.delay
        self._slots = _PREFETCHED_PER_INSTANCE * settings.instances if settings.prefetches else 0
        self._queue: TicketQueue[T] = TicketQueue(settings)
        self._formed: deque[_Batch[T]] = deque()
        self._open: _Batch[T] | None = None
        self._rejected: list[Ticket[T]] = []
        # While `wake_at` is finite, the whole queue is held back for more company: these rows, of this shape.
        self._held_rows = 0
        self._held_key: Hashable = None
        self.wake_at = math.inf
        self._sleeps = settings.fixed_shapes and bool(self._delay and self._slots)
        # While `_asleep_until` is finite, arrivals stay queued until `_held_rows` reaches `_waking_rows`.
        self._waking_rows = 0
        self._asleep_until = math.inf

    def add(self, ticket: Ticket[T], now: float) -> bool:
        """False if the queue is full, and the ticket is refused."""
        ticket.arrival = now
        if not self._max_rows:
            return self._queue.push(ticket)
        if not self._slots:
            self._rejected += self._queue.expire(now)
            return self._queue.push(ticket)
        if self.wake_at <= now or self._asleep_until <= now:
            self._catch_up(now)
        if self._open and not (self._queue.size or self._sleeps) and self._grow(self._open, ticket):
            return True
        self._queue.push(ticket)
        rows = self._held_rows + ticket.rows
        holding = self.wake_at != math.inf and ticket.shape_key == self._held_key
        if self._asleep_until != math.inf and rows < self._waking_rows:
            self._held_rows = rows
        elif holding and rows < self._largest and rows not in self._preferred:
            self._held_rows = rows  # Another scan would decide the same.
        else:
            self._form(now, self._slots)
        return True

    def take(self, now: float) -> list[Ticket[T]] | None:
        """The next batch for an idle instance. If there is none, ask again after an `add`, or at `wake_at`."""
        if not self._max_rows:
            alone: list[Ticket[T]] = []
            self._queue.pop_into(alone, min(1, self._queue.size))
            return alone or None
        if not self._slots:
            self._rejected += self._queue.expire(now)
            self._form(now, 1)
        elif self.wake_at <= now or self._asleep_until <= now:
            self._catch_up(now)
        if not self._formed:
            return None
        batch = self._formed.popleft()
        if batch is self._open:
            self._seal()
        if self._delay and batch.mergeable:
            self._merge_overdue(batch, now)
        if self._queue.size:
            self._form(now, self._slots)
        return batch.tickets

    @property
    def next_deadline(self) -> float:
        """When `expire` may next have something to return."""
        return -math.inf if self._rejected else self._queue.next_deadline()

    def expire(self, now: float) -> list[Ticket[T]]:
        """The tickets that have been rejected for a timeout since the last call."""
        rejected = self._rejected + self._queue.expire(now)
        self._rejected = []
        return rejected

    def remove(self, ticket: Ticket[T], now: float) -> bool:
        """Withdraw a cancelled ticket. False if it has already left."""
        if self._slots:
            self._catch_up(now)
        if not self._queue.remove(ticket):
            batch = next((batch for batch in self._formed if ticket in batch.tickets), None)
            if batch is None:
                return False
            batch.tickets.remove(ticket)
            batch.rows -= ticket.rows
            if not batch.tickets:
                self._formed.remove(batch)
                if batch is self._open:
                    self._seal()
        self._form(now, self._slots)
        return True

    def stop_waiting(self, now: float) -> None:
        """No more tickets are expected, so hold none back."""
        self._delay, self._sleeps = 0.0, False
        self._form(now, self._slots)

    def _grow(self, batch: _Batch[T], ticket: Ticket[T]) -> bool:
        """A short cut for a busy server's commonest case, in which `_decide` would append the ticket and no more."""
        rows, preferred = batch.rows + ticket.rows, self._preferred
        if rows >= self._largest or rows in preferred or batch.rows in preferred:
            return False
        if ticket.shape_key != batch.shape_key or len(self._formed) >= self._slots:
            return False
        batch.tickets.append(ticket)
        batch.rows = rows
        return True

    def _catch_up(self, now: float) -> None:
        while (due := min(self.wake_at, self._asleep_until)) <= now:
            self._form(due, self._slots)

    def _seal(self) -> None:
        self._open, self._waking_rows, self._asleep_until = None, 0, math.inf

    def _form(self, now: float, slots: int) -> None:
        self.wake_at = self._asleep_until = math.inf
        while self._queue.size and len(self._formed) < slots and self._decide(now):
            pass
        if self._sleeps and self._open and not self._queue.size:
            self._asleep_until, self._held_rows = now + _LONGEST_SLEEP_S, 0

    def _decide(self, now: float) -> bool:
        """Scan the queue once. Either move some of it into a batch, or seal the open one, or wait and return False."""
        batch = self._open
        rows = open_rows = batch.rows if batch else 0
        key = batch.shape_key if batch else None
        count = cut = cut_rows = 0
        oldest = math.inf
        blocked = overshot = other_shape = False
        for ticket in self._queue.in_order():
            if not rows:
                key = ticket.shape_key
            else:
                if not cut and rows + ticket.rows > self._largest:
                    cut, cut_rows, overshot = count, rows, True
                if rows + ticket.rows > self._max_rows:
                    blocked = True
                    break
                if ticket.shape_key != key:
                    blocked = other_shape = True
                    break
            rows += ticket.rows
            count += 1  # noqa: SIM113 - counts the tickets admitted, not those seen.
            if ticket.arrival < oldest:
                oldest = ticket.arrival
            if rows in self._preferred:
                cut, cut_rows = count, rows

        due = oldest + self._delay
        if cut and not (self._delay and now >= due):
            count, rows, seal = cut, cut_rows, overshot or not self._delay
        elif blocked or rows >= self._largest:
            seal = True
        elif now >= due:
            seal = False
        else:
            self._waking_rows = min(size for size in self._preferred if size > rows) - open_rows
            if not open_rows or open_rows in self._preferred:
                self.wake_at, self._held_rows, self._held_key = due, rows, key
                return False
            seal = False

        if batch is None:
            batch = _Batch([], key)
            self._formed.append(batch)
        self._queue.pop_into(batch.tickets, count)
        batch.rows = rows
        if other_shape:
            batch.mergeable = False
        self._open = batch
        if seal:
            self._seal()
        return True

    def _merge_overdue(self, batch: _Batch[T], now: float) -> None:
        while self._formed:
            following = self._formed[0]
            if not following.mergeable or now <= following.tickets[0].arrival + self._delay:
                return
            if following is self._open:
                self._seal()  # Triton seals it even if it then turns out not to fit.
            if batch.rows + following.rows > self._max_rows or following.shape_key != batch.shape_key:
                return
            batch.tickets += self._formed.popleft().tickets
            batch.rows += following.rows
