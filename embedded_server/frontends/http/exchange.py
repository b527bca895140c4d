"""One HTTP request and its reply. This is where the server's errors become status codes."""

import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Protocol

import orjson

from embedded_server.errors import ErrorStatus, ServerError

_log = logging.getLogger(__name__)

JSON = b"Content-Type: application/json\r\n"
HEADER_LENGTH = b"inference-header-content-length"
_STATUS_CODES = {
    ErrorStatus.INTERNAL: 500,
    ErrorStatus.NOT_FOUND: 404,
    ErrorStatus.UNAVAILABLE: 503,
    ErrorStatus.UNSUPPORTED: 501,
}
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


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
        self.on_hang_up: Callable[[], None] | None = None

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
        if not isinstance(error, ServerError):
            _log.error("Handling %r failed.", self.url, exc_info=error)
        error = ServerError.wrap(error)
        self.refuse(_STATUS_CODES.get(error.status, 400), str(error))

    def begin_stream(self, headers: bytes) -> None:
        self._connection.write(self, b"%b%bTransfer-Encoding: chunked\r\n\r\n" % (STATUS_LINES[200], headers))

    def stream(self, chunk: bytes) -> None:
        self._connection.write(self, b"%x\r\n%b\r\n" % (len(chunk), chunk))

    def end_stream(self) -> None:
        self._connection.finish(self, b"0\r\n\r\n")
