"""HTTP/1.1 connections: requests in, one at a time, and replies out. It knows nothing of routes or models."""

import asyncio
import io
from collections import deque
from dataclasses import dataclass
from typing import cast

import httptools

from embedded_server.errors import out_of_memory
from embedded_server.frontends.http.exchange import JSON, STATUS_LINES, BodyLimit, Exchange, error_body, status_code
from embedded_server.frontends.http.router import Router
from embedded_server.options import Limits

_MAX_HEAD_BYTES = 64 * 1024
# For the sizes of chunks, and trailers, on top of a hundredth of the body. Each chunk costs a callback.
_MAX_FRAMING_BYTES = 256 * 1024
_LINGER_SECONDS = 5


@dataclass(frozen=True, slots=True)
class _Head:
    """The head of a request that arrived whole, and alone, in one read."""

    text: bytes
    request_size: int
    method: bytes
    url: bytes
    headers: dict[bytes, bytes]

    @classmethod
    def of(cls, exchange: Exchange, data: bytes) -> "_Head | None":
        size = data.find(b"\r\n\r\n") + 4
        is_plain = exchange.keep_alive and not exchange.headers.keys() & {b"transfer-encoding", b"expect"}
        if not is_plain or size + len(exchange.body) != len(data):
            return None
        return cls(data[:size], len(data), exchange.method, exchange.url, exchange.headers)


class Connection(asyncio.Protocol):
    """The `on_*` methods are the parser's callbacks."""

    def __init__(self, router: Router, limits: Limits, connections: set["Connection"]) -> None:
        self._router = router
        self._limits = limits
        self._connections = connections
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._body = io.BytesIO()  # Joining chunks would need twice the memory, and hold the event loop.
        self._limit: BodyLimit | None = None  # None while the head is being read.
        self._framing_bytes = 0  # All of the request so far but its body.
        self._current: Exchange | None = None
        self._pipelined: deque[Exchange] = deque()
        self._reading = self._writable = True
        self._refused = False
        self._between_requests = True
        self._requests_begun = 0
        self._last: Exchange | None = None
        # A client repeats its head byte for byte, and comparing it costs far less than parsing it again.
        self._usual: _Head | None = None
        self._has_usual_head = False  # And no more yet: many clients send the head and the body apart.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._pipelined.clear()
        self._body.close()
        del self._parser  # It holds this object, and so its buffers, until the next garbage collection.
        self._hang_up()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._start_pipelined()

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        if (usual := self._usual) and self._between_requests:
            if self._has_usual_head:
                data, self._has_usual_head = usual.text + data, False
            if len(data) == usual.request_size and data.startswith(usual.text):
                self._accept(Exchange(self, usual.method, usual.url, usual.headers, data[len(usual.text) :]))
                return
            if data == usual.text:
                self._has_usual_head = True
                return
        began_cleanly, self._requests_begun = self._between_requests, 0
        self._parse(data)
        exchange, self._last = self._last, None
        if exchange and began_cleanly and self._between_requests and self._requests_begun == 1:
            self._usual = _Head.of(exchange, data)

    def _parse(self, data: bytes) -> None:
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, MemoryError):
                self._refuse(status_code(out_of_memory()), str(out_of_memory()))
            else:
                self._refuse(400, f"the request is not valid HTTP/1.1 ({error}); gRPC has a port of its own")
        if self._limit is None and self._framing_bytes > _MAX_HEAD_BYTES:
            self._refuse(431, f"the request's headers exceed {_MAX_HEAD_BYTES} bytes")
        elif not self._refused and self._framing_bytes > _MAX_FRAMING_BYTES + self._body.tell() // 100:
            self._refuse(400, "the request has too many small chunks, or too long trailers")

    def on_message_begin(self) -> None:
        self._between_requests = False
        self._requests_begun += 1

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._limit is None:  # A trailer must not change what the limit was chosen by.
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        headers = self._headers
        size, largest = int(headers.get(b"content-length", 0)), self._router.request_limit
        limit = self._router.body_limit(self._parser.get_method(), self._url, headers)
        self._limit = limit = largest if max(size, limit.size) > largest.size else limit
        if size > limit.size:
            self._refuse(limit.code, limit.message)
        elif b"expect" in headers and self._current is None and not self._parser.should_upgrade():
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._framing_bytes -= len(chunk)
        if self._refused or self._limit is None:
            return
        if self._body.tell() + len(chunk) > self._limit.size:
            self._refuse(self._limit.code, self._limit.message)
        else:
            self._body.write(chunk)

    def on_message_complete(self) -> None:
        parser = self._parser
        if self._refused or parser.should_upgrade():
            return
        exchange = Exchange(self, parser.get_method(), self._url, self._headers, self._body.getvalue())
        # An HTTP/1.0 client would wait for a Keep-Alive header, or else for the connection to close.
        exchange.keep_alive = parser.should_keep_alive() and parser.get_http_version() != "1.0"
        self._url, self._headers, self._body, self._limit, self._framing_bytes = b"", {}, io.BytesIO(), None, 0
        self._between_requests, self._last = True, exchange
        self._accept(exchange)

    def _accept(self, exchange: Exchange) -> None:
        if self._current is None and self._writable and self._reading:
            self._start(exchange)
            return
        self._pipelined.append(exchange)
        if self._reading:
            self._reading = False
            self._transport.pause_reading()

    def write(self, exchange: Exchange, data: bytes) -> None:
        if exchange is not self._current or self._transport.is_closing():
            return
        if not self._writable and self._transport.get_write_buffer_size() > self._limits.queued_bytes:
            self._transport.abort()  # A stream that its client has stopped reading.
        else:
            self._transport.write(data)

    def finish(self, exchange: Exchange, data: bytes) -> None:
        if exchange is not self._current:
            return
        self.write(exchange, data)
        self._current = exchange.on_hang_up = None
        if not exchange.keep_alive:
            self.close()
        elif self._pipelined:
            asyncio.get_running_loop().call_soon(self._start_pipelined)

    def close(self) -> None:
        """What has been written is still sent."""
        self._transport.close()

    def _start(self, exchange: Exchange) -> None:
        self._current = exchange
        try:
            self._router.handle(exchange)
        except Exception as error:
            exchange.fail(error)

    def _start_pipelined(self) -> None:
        if self._current is not None or not self._writable or self._transport.is_closing():
            return
        if self._pipelined:
            self._start(self._pipelined.popleft())
        if not self._pipelined and not self._reading and not self._transport.is_closing():
            self._reading = True
            self._transport.resume_reading()

    def _hang_up(self) -> None:
        exchange, self._current = self._current, None
        if exchange is not None and exchange.on_hang_up is not None:
            exchange.on_hang_up()
            exchange.on_hang_up = None

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2. The parser then skips the body, so parse again without."""
        if self._headers.pop(b"upgrade", None) is None:
            self._refuse(405, "Method Not Allowed")
            return
        lines = [b"%b %b HTTP/1.1" % (self._parser.get_method(), self._url), *map(b": ".join, self._headers.items())]
        self._parser, self._url, self._headers = httptools.HttpRequestParser(self), b"", {}
        self._limit, self._framing_bytes = None, 0
        self._parse(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, code: int, message: str) -> None:
        """Answer at once, and end the connection."""
        if self._refused or self._transport.is_closing():
            return
        self._refused = True
        self._body = io.BytesIO()
        if self._current is not None or self._pipelined:
            self.close()  # This answer would be taken for that of an earlier request.
            return
        body = error_body(message)
        head = b"%b%bConnection: close\r\nContent-Length: %d\r\n\r\n" % (STATUS_LINES[code], JSON, len(body))
        self._transport.write(head + body)
        # Closing while the client still sends would reset the connection before it has read the answer.
        self._transport.write_eof()
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.close)
