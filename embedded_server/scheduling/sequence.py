"""The sequence batcher. A sequence holds one slot of one instance throughout, and runs one request at a time."""

import asyncio
import heapq
import itertools
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from embedded_server.errors import invalid
from embedded_server.messages import Request, Response, discard
from embedded_server.scheduling.dispatch import Dispatcher, Execution, Policy, answer, reject
from embedded_server.scheduling.ordering import Respond
from embedded_server.scheduling.policy import BatchingPolicy
from embedded_server.scheduling.queue import Ticket
from embedded_server.scheduling.sequence_inputs import SequenceInputs, State
from embedded_server.scheduling.settings import BatchSettings
from embedded_server.scheduling.slots import SlotPolicy
from embedded_server.scheduling.statistics import FailureReason, Statistics
from embedded_server.scheduling.worker import Worker
from repotool.config import ModelConfig, model_config_pb2

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _OpenSequence:
    id: int | str
    waiting: deque[Request] = field(default_factory=deque)
    slot: tuple[int, int] | None = None  # The row, then the instance: so the lowest free slots spread over instances.
    running: Request | None = None  # With the dispatcher, whether or not it has started.
    client_outputs: Sequence[str] = ()
    state: State = field(default_factory=dict)
    timer: asyncio.TimerHandle | None = None  # For the idle limit; in the backlog, for the first request's timeout.

    def stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.timer = None


class SequenceScheduler:
    def __init__(
        self, config: ModelConfig, inputs: SequenceInputs, workers: Sequence[Worker], statistics: Statistics
    ) -> None:
        batching = config.sequence_batching
        self._model = config.name
        self._inputs = inputs
        self._statistics = statistics
        self._idle_limit = batching.max_sequence_idle_microseconds / 1e6
        self._loop = asyncio.get_running_loop()
        self._open: dict[int | str, _OpenSequence] = {}  # Those that may get more requests.
        self._seated: set[_OpenSequence] = set()
        self._backlog: dict[_OpenSequence, None] = {}  # An ordered set.
        self._running: dict[Request, _OpenSequence] = {}
        self._hurried = self._closing = False
        # Each request to an iterative model is a sequence by itself, under an id that no client is likely to use.
        self._own_ids = itertools.count(2**62) if batching.iterative_sequence else None
        rows = max(1, config.max_batch_size)
        slots = max(1, batching.oldest.max_candidate_sequences) if batching.HasField("oldest") else rows
        self._free = [(row, instance) for row in range(slots) for instance in range(len(workers))]
        self._dispatchers: list[Dispatcher] = []
        for worker in workers:
            policy = self._new_policy(batching, rows)
            on_executed = partial(self._on_executed, policy, len(self._dispatchers))
            self._dispatchers.append(Dispatcher(policy, [worker], on_executed, self._on_rejected))

    @property
    def pending(self) -> int:
        waiting = sum(len(sequence.waiting) for sequence in (*self._seated, *self._backlog))
        return waiting + sum(dispatcher.pending for dispatcher in self._dispatchers)

    def enqueue(self, request: Request) -> None:
        if self._own_ids and not request.sequence_id:
            request.sequence_id = self._inputs.as_id(next(self._own_ids))
            request.sequence_start = request.sequence_end = True
        self._check(request)
        sequence = self._open.get(request.sequence_id)
        if sequence is None:
            sequence = self._open[request.sequence_id] = _OpenSequence(request.sequence_id)
            self._backlog[sequence] = None
            if request.timeout_us and not self._free:
                sequence.timer = self._loop.call_later(request.timeout_us / 1e6, self._abort, sequence, "REJECTED")
        elif request.sequence_start:
            _log.warning("Sequence %s of model '%s' starts again before it has ended.", sequence.id, self._model)
        if request.sequence_end:
            del self._open[sequence.id]
        request.on_cancel = partial(self._abort, sequence, "CANCELED")
        sequence.waiting.append(request)
        if sequence.slot is None:
            self._seat_backlog()
        else:
            self._advance(sequence)
        if self._hurried:
            self._advance_all()

    def stop_waiting(self) -> None:
        self._hurried = True
        for dispatcher in self._dispatchers:
            dispatcher.stop_waiting()
        self._advance_all()

    def close(self) -> None:
        self._closing = True
        self._open.clear()
        self.stop_waiting()
        self._seat_backlog()

    def _new_policy(self, batching: model_config_pb2.ModelSequenceBatching, rows: int) -> Policy:
        if batching.HasField("oldest"):
            oldest = batching.oldest
            delay = oldest.max_queue_delay_microseconds / 1e6
            return BatchingPolicy[Request](BatchSettings(rows, tuple(oldest.preferred_batch_size), delay))
        direct = batching.direct
        delay = direct.max_queue_delay_microseconds / 1e6
        return SlotPolicy(rows, delay, direct.minimum_slot_utilization, self._inputs.padding)

    def _check(self, request: Request) -> None:
        if request.rows > 1:
            raise invalid(
                f"inference request to model '{self._model}' must specify batch-size 1 "
                "due to requirements of sequence batcher"
            )
        if not request.sequence_id:
            raise invalid(
                f"inference request to model '{self._model}' must specify a non-zero or non-empty correlation ID"
            )
        self._inputs.check_id(request.sequence_id)
        if not request.sequence_start and request.sequence_id not in self._open:
            raise invalid(
                f"inference request for sequence {request.sequence_id} to model '{self._model}' "
                "must specify the START flag on the first request of the sequence"
            )

    def _seat_backlog(self) -> None:
        while self._free and self._backlog:
            sequence = next(iter(self._backlog))
            del self._backlog[sequence]
            sequence.slot = heapq.heappop(self._free)
            self._seated.add(sequence)
            self._advance(sequence)
        if self._closing and not self._seated:
            for dispatcher in self._dispatchers:
                dispatcher.close()

    def _advance_all(self) -> None:
        for sequence in list(self._seated):
            self._advance(sequence)

    def _advance(self, sequence: _OpenSequence) -> None:
        """Offer the sequence's next request to its instance; or, if it has none, wait for one or end."""
        if sequence.running or sequence.slot is None:
            return
        sequence.stop_timer()
        if sequence.waiting:
            request = sequence.running = sequence.waiting.popleft()
            self._running[request] = sequence
            if request.sequence_start:
                sequence.state = {}
            sequence.client_outputs = request.outputs
            self._inputs.attach(request, sequence.state)
            row, instance = sequence.slot
            self._dispatchers[instance].add(Ticket(request, 1, request.shape_key, priority=row))
        elif self._open.get(sequence.id) is sequence:
            # In a drain an ensemble under way may still continue it, so it goes early only if its slot is needed.
            limit = 0 if self._hurried and self._backlog else self._idle_limit
            sequence.timer = self._loop.call_later(limit, self._abort, sequence, "REJECTED")
        else:
            heapq.heappush(self._free, sequence.slot)
            sequence.slot = None
            self._seated.remove(sequence)
            self._seat_backlog()

    def _abort(self, sequence: _OpenSequence, reason: FailureReason) -> None:
        """End a sequence early. A request that is already with its instance is left to finish."""
        sequence.stop_timer()
        if self._open.get(sequence.id) is sequence:
            del self._open[sequence.id]
        self._backlog.pop(sequence, None)
        dropped, sequence.waiting = sequence.waiting, deque()
        for request in dropped:
            reject(request, reason, self._statistics)
        self._advance(sequence)

    def _on_executed(self, policy: Policy, instance: int, execution: Execution) -> None:
        ran = []
        for request, response in zip(execution.requests, execution.responses, strict=True):
            if sequence := self._running.pop(request, None):
                ran.append((sequence, request))
                request.outputs = sequence.client_outputs
                if response is not None:
                    sequence.state.update(self._inputs.next_state(response.outputs))
        answer(execution, self._statistics)
        for sequence, request in ran:
            if self._own_ids and request.respond is not discard:  # The backend is still iterating on it.
                request.respond = partial(self._on_late_response, sequence, request, request.respond)
            else:
                self._on_finished(sequence, request)
        if isinstance(policy, SlotPolicy):
            policy.paused = False
            self._dispatchers[instance].wake()

    def _on_late_response(
        self, sequence: _OpenSequence, request: Request, respond: Respond, response: Response
    ) -> None:
        respond(response)
        if response.final:
            self._on_finished(sequence, request)

    def _on_finished(self, sequence: _OpenSequence, request: Request) -> None:
        sequence.running = None
        if request.cancelled:  # The client cannot know whether this step took effect.
            self._abort(sequence, "CANCELED")
        else:
            self._advance(sequence)

    def _on_rejected(self, request: Request, reason: FailureReason) -> None:
        sequence = self._running.pop(request)
        reject(request, reason, self._statistics)
        sequence.running = None
        self._abort(sequence, reason)
