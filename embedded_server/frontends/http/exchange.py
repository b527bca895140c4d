"""One HTTP request and its reply. This is where the server's errors become status codes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple, Protocol, TypeVar

import orjson

from embedded_server.errors import ErrorStatus, ServerError

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

JSON = b"Content-Type: application/json\r\n"
HEADER_LENGTH = b"inference-header-content-length"
_STATUS_CODES = {
    ErrorStatus.INTERNAL: 500,
    ErrorStatus.NOT_FOUND: 404,
    ErrorStatus.UNAVAILABLE: 503,
    ErrorStatus.UNSUPPORTED: 501,
}
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class BodyLimit(NamedTuple):
    """The largest body that a request may have, and the answer to a larger one."""

    size: int
    code: int
    message: str


def status_code(error: ServerError) -> int:
    return _STATUS_CODES.get(error.status, 400)


def error_body(message: str) -> bytes:
    return orjson.dumps({"error": message.encode(errors="backslashreplace").decode()})


class ResponseWriter(Protocol):
    def write(self, exchange: "Exchange", data: bytes) -> None: ...
    def finish(self, exchange: "Exchange", data: bytes) -> None: ...


class Exchange:
    """One request, and the means to answer it, now or later. Header names are in lower case."""

    __slots__ = ("_connection", "body", "headers", "keep_alive", "method", "on_hang_up", "url")

    def __init__(
        self, connection: ResponseWriter, method: bytes, url: bytes, headers: dict[bytes, bytes], body: bytes
    ) -> None:
        self._connection = connection
        self.method = method
        self.url = url
        self.headers = headers
        self.body = body
        self.keep_alive = True
        self.on_hang_up: Callable[[], object] | None = None

    async def while_connected(self, work: Awaitable[_Result]) -> _Result:
        """The task that awaits this is cancelled if the client hangs up meanwhile."""
        task = asyncio.current_task()
        assert task
        self.on_hang_up = task.cancel
        del task  # With its exception it would make a cycle, and keep the body until the next garbage collection.
        try:
            return await work
        finally:
            self.on_hang_up = None

    def reply(self, code: int, body: bytes = b"", headers: bytes = b"") -> None:
        if not self.keep_alive:
            headers += b"Connection: close\r\n"
        head = b"%b%bContent-Length: %d\r\n\r\n" % (STATUS_LINES[code], headers, len(body))
        self._connection.finish(self, head if self.method == b"HEAD" else head + body)

    def reply_json(self, content: object) -> None:
        self.reply(200, orjson.dumps(content), JSON)

    def refuse(self, code: int, message: str) -> None:
        self.reply(code, error_body(message), JSON)

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, ServerError | MemoryError):
            _log.error("Handling %r failed.", self.url, exc_info=error)
        error = ServerError.wrap(error)
        self.refuse(status_code(error), str(error))

    def begin_stream(self, headers: bytes) -> None:
        self._connection.write(self, b"%b%bTransfer-Encoding: chunked\r\n\r\n" % (STATUS_LINES[200], headers))

    def stream(self, chunk: bytes) -> None:
        self._connection.write(self, b"%x\r\n%b\r\n" % (len(chunk), chunk))

    def end_stream(self) -> None:
        self._connection.finish(self, b"0\r\n\r\n")
