"""The policy of the sequence batcher's `direct` strategy, where a sequence keeps one row of one instance's batches."""

import math
from collections.abc import Callable

from embedded_server.messages import Request
from embedded_server.scheduling.queue import Ticket


class SlotPolicy:
    """Holds at most one ticket for each slot. A ticket's `priority` is its slot."""

    next_deadline = math.inf

    def __init__(self, slots: int, delay: float, min_utilization: float, pad: Callable[[Request], Request]) -> None:
        self._quorum = slots * min_utilization
        self._delay = delay
        self._pad = pad
        self._tickets: dict[int, Ticket[Request]] = {}
        self.wake_at = math.inf
        # Set by `take`. The scheduler clears it once the sequences that just ran have offered their next requests.
        self.paused = False

    def add(self, ticket: Ticket[Request], now: float) -> bool:
        ticket.arrival = now
        self._tickets[ticket.priority] = ticket
        return True

    def take(self, now: float) -> list[Ticket[Request]] | None:
        self.wake_at = math.inf
        if self.paused or not self._tickets:
            return None
        oldest = min(self._tickets.values(), key=lambda ticket: ticket.payload.queued_ns)
        ready = [slot for slot, ticket in self._tickets.items() if ticket.shape_key == oldest.shape_key]
        if len(ready) < self._quorum and now < oldest.arrival + self._delay:
            self.wake_at = oldest.arrival + self._delay
            return None
        self.paused = True
        return [
            self._tickets.pop(slot) if slot in ready else Ticket(self._pad(oldest.payload))
            for slot in range(max(ready) + 1)
        ]

    def expire(self, now: float) -> list[Ticket[Request]]:
        return []

    def remove(self, ticket: Ticket[Request], now: float) -> bool:
        if self._tickets.get(ticket.priority) is not ticket:
            return False
        del self._tickets[ticket.priority]
        return True

    def stop_waiting(self, now: float) -> None:
        self._delay = 0.0
