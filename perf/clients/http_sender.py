"""The timed path over HTTP: keep-alive connections, one request on each, and a new one whenever all are busy."""

import asyncio
import zlib
from collections.abc import Callable
from typing import cast

import httptools

from perf.clients.base import UNREACHABLE, OnAnswer, OnData
from perf.clients.events import CUT, error_message
from perf.clients.http_answers import GZIP_OR_DEFLATE
from perf.clients.http_client import error_text
from perf.endpoint import Endpoint

# Below the 5 s after which uvicorn closes an idle connection, so that no stream is sent into a closing one.
_STREAM_KEEP_ALIVE_S = 2.0


class HttpSender:
    def __init__(self, endpoint: Endpoint, on_answer: OnAnswer, on_data: OnData | None = None) -> None:
        self._endpoint = endpoint
        self._tls = endpoint.tls.context() if endpoint.tls else None
        self._opening: set[asyncio.Task[None]] = set()
        self._on_data = on_data
        self.on_answer = on_answer
        self.idle: list[_Http1Connection] = []
        self.open: set[_Http1Connection] = set()

    async def connect(self, expected_in_flight: int) -> None:
        opened = await asyncio.gather(*(self._open() for _ in range(expected_in_flight)), return_exceptions=True)
        # A failure here comes again at the first request, which is where it is counted.
        self.idle += [connection for connection in opened if connection in self.open]

    def send(self, number: int, payload: bytes, keep: bytearray | None = None) -> None:
        if self.idle:
            self.idle.pop().send(number, payload, keep)
            return
        task = asyncio.create_task(self._open_and_send(number, payload, keep))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    async def close(self) -> None:
        for task in self._opening:
            task.cancel()
        for connection in list(self.open):
            connection.drop()

    async def _open(self) -> "_Http1Connection":
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: _StreamConnection(self, self._on_data) if self._on_data else _Http1Connection(self),
            self._endpoint.host,
            self._endpoint.port,
            ssl=self._tls,
        )
        return connection

    async def _open_and_send(self, number: int, payload: bytes, keep: bytearray | None) -> None:
        try:
            connection = await self._open()
        except OSError as error:
            self.on_answer(number, f"{UNREACHABLE}: {error}")
        else:
            connection.send(number, payload, keep)


class _Http1Connection(asyncio.Protocol):
    _CUT = "the server closed the connection"

    def __init__(self, sender: HttpSender) -> None:
        self._sender = sender
        self._parser = httptools.HttpResponseParser(self)
        self._number: int | None = None
        self._error_body = b""
        self._keep: bytearray | None = None
        self._headers: dict[bytes, bytes] = {}
        self._has_body = False

    def send(self, number: int, payload: bytes, keep: bytearray | None) -> None:
        self._number, self._keep, self._headers, self._has_body = number, keep, {}, False
        if self._transport.is_closing():
            self.connection_lost(None)
        else:
            self._transport.write(payload)

    def drop(self) -> None:
        self._number = None
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._sender.open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._sender.open.discard(self)
        if self in self._sender.idle:
            self._sender.idle.remove(self)
        # An answer with neither of these headers ends with its connection.
        is_whole = self._has_body and not (exc or self._headers.keys() & {b"content-length", b"transfer-encoding"})
        self._answer(self._error(self._parser.get_status_code(), self._error_body) if is_whole else self._CUT)

    def data_received(self, data: bytes) -> None:
        if self._keep is not None:
            self._keep += data
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._answer("the answer is not HTTP/1.1")
            self._transport.abort()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self._has_body = True
        if self._parser.get_status_code() != 200:
            self._error_body += body

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            return
        error = self._error(status, self._error_body)
        self._error_body = b""
        if self._parser.should_keep_alive():
            self._sender.idle.append(self)
        else:
            self._transport.close()
        self._answer(error)

    def _error(self, status: int, body: bytes) -> str | None:
        return None if status == 200 else error_text(status, body)

    def _answer(self, error: str | None) -> None:
        number, self._number = self._number, None
        if number is not None:
            self._sender.on_answer(number, error)


class _StreamConnection(_Http1Connection):
    """Passes on each piece of an answer as it comes."""

    _CUT = CUT

    def __init__(self, sender: HttpSender, on_data: OnData) -> None:
        super().__init__(sender)
        self._on_data = on_data
        self._is_streaming = False
        self._decode: Callable[[bytes], bytes] = bytes
        self._expiry: asyncio.TimerHandle | None = None

    def send(self, number: int, payload: bytes, keep: bytearray | None) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._is_streaming = False
        super().send(number, payload, keep)

    def on_headers_complete(self) -> None:
        is_json = self._headers.get(b"content-type", b"").lower().partition(b";")[0].strip() == b"application/json"
        self._is_streaming = self._parser.get_status_code() == 200 and not is_json
        is_compressed = self._headers.get(b"content-encoding", b"identity") != b"identity"
        self._decode = zlib.decompressobj(GZIP_OR_DEFLATE).decompress if is_compressed else bytes

    def on_body(self, body: bytes) -> None:
        self._has_body, body = True, self._decode(body)
        if not self._is_streaming:
            self._error_body += body
        elif self._number is not None:
            self._on_data(self._number, body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._number is None:
            self._expiry = asyncio.get_running_loop().call_later(_STREAM_KEEP_ALIVE_S, self._expire)

    def _expire(self) -> None:
        if self in self._sender.idle:
            self._sender.idle.remove(self)
            self._transport.close()

    def _error(self, status: int, body: bytes) -> str | None:
        if self._is_streaming:
            return None
        if status == 200 and b'"error"' not in body:
            return "the server answered in one piece, and not in a stream"
        return f"HTTP {status}: {error_message(body)}"
