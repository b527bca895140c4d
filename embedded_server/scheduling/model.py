"""One version of a model while it takes requests: admission, the cache and the limits, around its scheduler."""

import asyncio
import logging
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.messages import Request, Response, discard
from embedded_server.scheduling.admission import Admission
from embedded_server.scheduling.cache import ResponseCache, request_digest
from embedded_server.scheduling.ordering import Respond, ResponseOrder
from embedded_server.scheduling.scheduler import Scheduler
from embedded_server.scheduling.statistics import Statistics
from repotool.config import ModelConfig

_log = logging.getLogger(__name__)
# What a waiting request costs beyond its tensors, chiefly in gRPC's buffers. It makes the limit bind on tiny requests.
REQUEST_OVERHEAD_BYTES = 16 * 1024


@dataclass(eq=False)
class ServedModel:
    """Used on the event loop only."""

    config: ModelConfig  # Completed.
    version: str
    scheduler: Scheduler
    statistics: Statistics
    max_queued_bytes: int
    cache: ResponseCache | None = None
    load_seconds: float = 0.0
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # By output.

    def __post_init__(self) -> None:
        self.name: str = self.config.name
        self.decoupled: bool = self.config.model_transaction_policy.decoupled
        self.batched: bool = self.config.max_batch_size > 0
        self.admission = Admission(self.config)
        ordered = self.config.dynamic_batching.preserve_ordering
        self._order = ResponseOrder() if ordered or self.config.sequence_batching.oldest.preserve_ordering else None
        self._cache_scope = object()  # A reloaded model must not find its predecessor's answers.
        self._held_bytes = 0
        self._drained = asyncio.Event()
        self._drained.set()

    def submit(self, request: Request) -> None:
        """Either raise ServerError, or see that the request gets exactly one final response, perhaps at once."""
        self.admission.admit(request)
        request.model_version = self.version
        request.size_bytes += REQUEST_OVERHEAD_BYTES
        if not self._held_bytes:
            self._drained.clear()
        elif self._held_bytes + request.size_bytes > self.max_queued_bytes:
            raise ServerError(
                ErrorStatus.UNAVAILABLE,
                f"model '{self.name}' is overloaded: its unanswered requests exceed --max-queued-size "
                f"({self.max_queued_bytes} bytes)",
            )
        self._held_bytes += request.size_bytes
        request.queued_ns = time.monotonic_ns()
        original = respond = request.respond
        if self._order is not None:
            respond = self._order.reserve(respond)
        request.respond = partial(self._deliver, request, respond)
        try:
            if self.cache is None or not self._answer_from_cache(self.cache, request, respond):
                self.scheduler.enqueue(request)
        except ServerError:
            request.respond = original
            if self._order is not None:
                self._order.withdraw_last()
            self._release(request)
            raise

    @property
    def is_busy(self) -> bool:
        return self._held_bytes > 0

    async def drained(self) -> None:
        await self._drained.wait()

    def _deliver(self, request: Request, respond: Respond, response: Response) -> None:
        if response.final:
            request.respond, request.on_cancel = discard, None  # Also breaks the reference cycles.
            self._release(request)
        outputs = response.outputs
        if outputs and tuple(outputs) != request.outputs:
            wanted = {name: outputs[name] for name in request.outputs if name in outputs}
            response = Response(wanted, response.error, response.final, response.parameters)
        try:
            respond(response)
        except Exception:  # The rest of the batch must still be answered.
            _log.exception("A response of model '%s' could not be delivered.", self.name)

    def _release(self, request: Request) -> None:
        self._held_bytes -= request.size_bytes
        if not self._held_bytes:
            self._drained.set()

    def _answer_from_cache(self, cache: ResponseCache, request: Request, respond: Respond) -> bool:
        key = (self._cache_scope, request_digest(request))
        response = cache.get(key)
        lookup_ns = time.monotonic_ns() - request.queued_ns
        if response is None:
            request.respond = partial(self._deliver, request, partial(self._remember, cache, key, lookup_ns, respond))
            return False
        self.statistics.record_cache_hit(lookup_ns)
        request.respond(response)
        return True

    def _remember(
        self, cache: ResponseCache, key: Hashable, lookup_ns: int, respond: Respond, response: Response
    ) -> None:
        if response.error is None:
            started_ns = time.monotonic_ns()
            cache.put(key, response)
            self.statistics.phases["cache_miss"].add(lookup_ns + time.monotonic_ns() - started_ns)
        respond(response)
