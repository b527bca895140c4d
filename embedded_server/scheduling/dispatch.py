"""Drives a batching policy with real threads and a real clock.

The event loop adds tickets. Each instance's thread takes its own next batch, so it never waits for the loop between
batches, and its timed wait is far finer than the loop's millisecond timers. A batch crosses between threads once each
way, however many requests it holds.

For a very small model even that costs more than the batch. So where an instance allows it, a batch of a size that has
been seen to be quick runs on the loop, in the place of an idle thread.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from embedded_server.backends.interface import BatchResult, Instance
from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.messages import Request, Response
from embedded_server.scheduling.queue import Ticket
from embedded_server.scheduling.statistics import FailureReason, Statistics
from embedded_server.scheduling.worker import Worker

_MOST_READING_TURNS = 3
_QUICK_NS = 250_000  # Of inference. About what it takes to wake a thread and to hear back from it.


class Policy(Protocol):
    """See `BatchingPolicy`."""

    wake_at: float

    @property
    def next_deadline(self) -> float: ...
    def add(self, ticket: Ticket[Request], now: float) -> bool: ...
    def take(self, now: float) -> list[Ticket[Request]] | None: ...
    def expire(self, now: float) -> list[Ticket[Request]]: ...
    def remove(self, ticket: Ticket[Request], now: float) -> bool: ...
    def stop_waiting(self, now: float) -> None: ...


@dataclass(slots=True)
class Execution:
    requests: list[Request]
    responses: Sequence[Response | None]
    started_ns: int
    compute_ns: tuple[int, int, int]


def execute(instance: Instance, requests: list[Request]) -> Execution:
    """Run a batch. Whatever goes wrong, each request gets a response."""
    started_ns = time.monotonic_ns()
    try:
        result = instance.execute(requests)
        if len(result.responses) != len(requests):
            raise ServerError(
                ErrorStatus.INTERNAL, f"got {len(result.responses)} responses to {len(requests)} requests"
            )
    except Exception as error:
        # A new error, since the traceback would keep the instance and its tensors alive.
        failure = ServerError.wrap(error)
        result = BatchResult([Response(error=ServerError(failure.status, str(failure))) for _ in requests])
    infer_ns = max(0, time.monotonic_ns() - started_ns - result.input_ns - result.output_ns)
    return Execution(requests, result.responses, started_ns, (result.input_ns, infer_ns, result.output_ns))


def answer(execution: Execution, statistics: Statistics) -> None:
    """Count a finished batch, then respond: a client that asks for statistics next must find itself in them."""
    succeeded = []
    rows = 0
    for request, response in zip(execution.requests, execution.responses, strict=True):
        rows += request.rows
        if not request.queued_ns:
            continue  # Padding for an empty sequence slot.
        request.compute_ns = execution.compute_ns
        if response is None or response.error is None or response.is_returned:  # As Triton counts it.
            succeeded.append(request)
        else:
            statistics.record_failure(
                request, "CANCELED" if response.error.status is ErrorStatus.CANCELLED else "BACKEND"
            )
    statistics.record_execution(rows, execution.compute_ns)
    if succeeded:
        statistics.record_successes(succeeded, execution.started_ns, execution.compute_ns)
    for request, response in zip(execution.requests, execution.responses, strict=True):
        if response is not None:
            request.respond(response)


def reject(request: Request, reason: FailureReason, statistics: Statistics) -> None:
    """Answer a request that was cancelled, or timed out, before it ran."""
    statistics.record_failure(request, reason)
    if reason == "CANCELED":
        request.fail(ServerError(ErrorStatus.CANCELLED, "Cancelled"))
    else:
        request.fail(ServerError(ErrorStatus.UNAVAILABLE, "Request timeout expired"))


class Dispatcher:
    """`_serve` runs on the instances' threads. The public methods and the two callbacks run on the event loop."""

    def __init__(
        self,
        policy: Policy,
        workers: Sequence[Worker],
        on_executed: Callable[[Execution], None],
        on_rejected: Callable[[Request, FailureReason], None],
    ) -> None:
        self._policy = policy
        self._on_executed = on_executed
        self._on_rejected = on_rejected
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._work_arrived = threading.Condition(self._lock)
        self._wake_scheduled = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._closed = False
        self._idle: list[Instance] = []
        self._quick_rows = 0  # Batches of up to this size were quick.
        self._taken: list[Request] = []  # By the loop, which found it too large to run.
        self.pending = 0
        for worker in workers:
            worker.run(self._serve)

    def add(self, ticket: Ticket[Request]) -> bool:
        """False if the queue is full."""
        with self._lock:
            if not self._policy.add(ticket, time.monotonic()):
                return False
            ticket.payload.on_cancel = partial(self._withdraw, ticket)
            self.pending += 1
        self.wake()
        return True

    def wake(self) -> None:
        """Have an idle instance look at the queue, once the loop has read all the requests that are ready now."""
        if not self._wake_scheduled:
            self._wake_scheduled = True
            self._loop.call_soon(self._wake_when_read, 0, _MOST_READING_TURNS)

    def stop_waiting(self) -> None:
        with self._lock:
            self._policy.stop_waiting(time.monotonic())
            self._work_arrived.notify_all()

    def close(self) -> None:
        """Let the workers go once the queue is empty. Nothing may be added after this."""
        self._closed = True
        self.stop_waiting()

    def _wake_when_read(self, seen: int, turns: int) -> None:
        """Waking a thread costs as much as reading a request, so look at the sockets again while they yield more."""
        if turns and self._idle and self.pending > seen:
            self._loop.call_soon(self._wake_when_read, self.pending, turns - 1)
            return
        self._wake_scheduled = False
        with self._lock:
            self._run_quick_batches()
            ran_all = self._quick_rows and not (self.pending or self._taken)
            if self._idle and not ran_all:
                self._work_arrived.notify()
            deadline = self._policy.next_deadline
        if deadline < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = deadline
            self._timer = self._loop.call_later(max(0.001, deadline - time.monotonic()), self._expire)

    def _expire(self) -> None:
        self._timer, self._timer_at = None, math.inf
        with self._lock:
            tickets = self._policy.expire(time.monotonic())
            self.pending -= len(tickets)
        for ticket in tickets:
            self._on_rejected(ticket.payload, "REJECTED")
        self.wake()

    def _withdraw(self, ticket: Ticket[Request]) -> None:
        with self._lock:
            removed = self._policy.remove(ticket, time.monotonic())
            self.pending -= removed
        if removed:
            self._on_rejected(ticket.payload, "CANCELED")
            self.wake()

    def _run_quick_batches(self) -> None:
        """With the lock held, so that the instance's own thread stays idle."""
        if not self._quick_rows:
            return
        instance = next((each for each in self._idle if each.may_run_on_loop), None)
        while instance and (requests := self._take(time.monotonic())):
            if _rows(requests) > self._quick_rows:
                self._taken = requests
                return
            # Not at once: the answers of a thread's last batch may still be on their way, and must come first.
            self._loop.call_soon(self._on_executed, self._execute(instance, requests))

    def _serve(self, instance: Instance) -> None:
        while requests := self._next_batch(instance):
            self._loop.call_soon_threadsafe(self._on_executed, self._execute(instance, requests))
            del requests  # Or an idle instance would hold its last batch's buffers.

    def _execute(self, instance: Instance, requests: list[Request]) -> Execution:
        execution = execute(instance, requests)
        is_quick = instance.may_run_on_loop and execution.compute_ns[1] < _QUICK_NS
        if is_quick and not any(each and each.error for each in execution.responses):
            # Once is proof enough: its cost is fixed, and other work on the machine only ever slows it.
            self._quick_rows = max(self._quick_rows, _rows(requests))
        return execution

    def _next_batch(self, instance: Instance) -> list[Request]:
        with self._lock:
            while not (requests := self._take(now := time.monotonic())) and not self._closed:
                wait = self._policy.wake_at - now
                self._idle.append(instance)
                self._work_arrived.wait(None if wait == math.inf else min(wait, threading.TIMEOUT_MAX))
                self._idle.remove(instance)
            if self.pending and self._idle:
                self._work_arrived.notify()
            return requests

    def _take(self, now: float) -> list[Request]:
        if self._taken:
            requests, self._taken = self._taken, []
            return requests
        requests = [ticket.payload for ticket in self._policy.take(now) or ()]
        for request in requests:
            if request.on_cancel is not None:  # Padding was never added.
                request.on_cancel = None
                self.pending -= 1
        return requests


def _rows(requests: list[Request]) -> int:
    return sum(request.rows for request in requests)
