"""The handlers on grpcio's binding of the gRPC core, the layer beneath both `grpc.server` and `grpc.aio`.

Those two accept one call at a time, each through several hand-overs between threads, which costs far more than all the
rest of a request. Here many accepts are outstanding, and the event loop handles whatever has completed in one go.
HTTP/2, flow control, compression and deadlines remain the core's work.

The binding is not a public interface. If a grpcio release changes it, `--grpc-transport aio` still works.

Every operation is started with a callback as its tag. One thread waits for the first completion. The loop runs its tag,
and takes the rest itself: a thread that took each would trade the interpreter's lock with it several times in a call.
"""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

from grpc._cython import cygrpc

from embedded_server.errors import ErrorStatus, ServerError
from embedded_server.frontends.grpc.handlers import STREAM_METHOD, Cancel, UnaryHandler, unary_handlers
from embedded_server.frontends.grpc.stream import InferenceStream
from embedded_server.frontends.grpc.transport import ERRORS_END_STREAM, channel_options, status_of
from embedded_server.frontends.service import Service
from embedded_server.options import ListenAddress

_log = logging.getLogger(__name__)
_OUTSTANDING_ACCEPTS = 128
_NO_FLAGS = 0
_NO_WAITING = 0.0  # A deadline that has passed.
_TURN_SECONDS = 0.005  # Then HTTP and the batchers get theirs.


def _status(error: ServerError | None) -> Any:
    if error is None:
        return cygrpc.SendStatusFromServerOperation(None, cygrpc.StatusCode.ok, b"", _NO_FLAGS)
    code, details = status_of(error)
    return cygrpc.SendStatusFromServerOperation(None, code.value[0], details.encode(), _NO_FLAGS)


class CoreTransport:
    def __init__(self, service: Service, endpoint: ListenAddress) -> None:
        """Raises OSError if the port can't be had."""
        self._service = service
        self._handlers = {path.encode(): handler for path, handler in unary_handlers(service).items()}
        self._loop = asyncio.get_running_loop()
        self._drained = threading.Lock()  # Held while the loop takes completions.
        self._streams: set[asyncio.Task[None]] = set()
        self._stopping = False
        self._stopped = asyncio.Event()
        self._queue = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(channel_options(service.limits)), False)
        self._server.register_completion_queue(self._queue)
        if not self._server.add_http2_port(str(endpoint).encode()):
            raise OSError("gRPC could not bind it")
        self._server.start()
        for _ in range(_OUTSTANDING_ACCEPTS):
            self._server.request_call(self._queue, self._queue, self._on_call)
        threading.Thread(target=self._wait_for_completions, name="grpc", daemon=True).start()

    async def stop(self, grace: float) -> None:
        self._stopping = True
        self._server.shutdown(self._queue, lambda event: self._stopped.set())
        for _ in range(2):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), grace)
                return
            self._server.cancel_all_calls()

    def _wait_for_completions(self) -> None:
        while self._drained.acquire() and not self._stopped.is_set():
            self._loop.call_soon_threadsafe(self._handle_completions, self._poll(None))

    def _poll(self, deadline: float | None) -> Any:
        while True:
            try:
                return self._queue.poll(deadline)
            except MemoryError:  # The binding doesn't say for which call, so that one waits for its deadline.
                _log.error("A gRPC request was dropped for lack of memory. Lower --max-request-size.")

    def _handle_completions(self, event: Any) -> None:
        turn_ends = time.monotonic() + _TURN_SECONDS
        while event.completion_type != cygrpc.CompletionType.queue_timeout:
            if time.monotonic() > turn_ends:
                self._loop.call_soon(self._handle_completions, event)
                return
            try:
                if event.tag is not None:
                    event.tag(event)
            except Exception:
                _log.exception("Handling a gRPC call failed.")
            event = self._poll(_NO_WAITING)
        self._drained.release()

    def _on_call(self, event: Any) -> None:
        if not self._stopping:
            self._server.request_call(self._queue, self._queue, self._on_call)
        if not event.success:
            return
        method = event.call_details.method
        if handler := self._handlers.get(method):
            _UnaryCall(event.call, handler)
        elif method == STREAM_METHOD.encode():
            stream = InferenceStream(self._service, ERRORS_END_STREAM in event.invocation_metadata)
            task = asyncio.create_task(_run_stream(event.call, stream))
            self._streams.add(task)
            task.add_done_callback(self._streams.discard)
        else:
            missing = ServerError(
                ErrorStatus.UNSUPPORTED, f"the embedded server has no {method.decode(errors='replace')}"
            )
            _UnaryCall(event.call, lambda data, reply: reply(missing))


class _UnaryCall:
    """Kept alive by the tags of its operations."""

    __slots__ = ("_call", "_cancel", "_closed", "_handler")

    def __init__(self, call: Any, handler: UnaryHandler) -> None:
        self._call = call
        self._handler = handler
        self._cancel: Cancel | None = None
        self._closed = False
        call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS),), self._on_close)
        call.start_server_batch((cygrpc.ReceiveMessageOperation(_NO_FLAGS),), self._on_message)

    def _on_message(self, event: Any) -> None:
        data = event.batch_operations[0].message()
        if data is None:
            self._reply(ServerError(ErrorStatus.UNSUPPORTED, "the call must carry exactly one request"))
        elif not self._closed:
            self._cancel = self._handler(data, self._reply)

    def _on_close(self, event: Any) -> None:
        cancel, self._cancel, self._closed = self._cancel, None, True
        if cancel and self._call:  # It ended before its reply: the client cancelled, left, or ran out of time.
            cancel()
        self._call = None

    def _reply(self, outcome: bytes | ServerError) -> None:
        call, self._call = self._call, None
        if call is None:
            return
        headers = cygrpc.SendInitialMetadataOperation(None, _NO_FLAGS)
        if isinstance(outcome, bytes):
            call.start_server_batch((headers, cygrpc.SendMessageOperation(outcome, _NO_FLAGS), _status(None)), None)
        else:
            call.start_server_batch((headers, _status(outcome)), None)


async def _perform(call: Any, operation: Any) -> Any:
    """The operation, once it has completed or failed."""
    done = asyncio.Event()
    call.start_server_batch((operation,), lambda event: done.set())
    await done.wait()
    return operation


async def _messages(call: Any) -> AsyncIterator[bytes]:
    while (data := (await _perform(call, cygrpc.ReceiveMessageOperation(_NO_FLAGS))).message()) is not None:
        yield data


async def _run_stream(call: Any, stream: InferenceStream) -> None:
    call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(_NO_FLAGS),), lambda event: stream.end())
    call.start_server_batch((cygrpc.SendInitialMetadataOperation(None, _NO_FLAGS),), None)
    try:
        async with aclosing(stream.run(_messages(call))) as responses:
            async for response in responses:
                await _perform(call, cygrpc.SendMessageOperation(response, _NO_FLAGS))
    except ServerError as error:
        call.start_server_batch((_status(error),), None)
    else:
        call.start_server_batch((_status(None),), None)
