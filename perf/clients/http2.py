"""The client's side of one HTTP/2 connection (RFC 9113), for many requests that differ only in their bodies.

grpcio costs about 200 microseconds a request, which is more than a small model does, and on a shared machine comes out
of the server's cores. Here the request's headers are encoded once. Neither side keeps a table of headers, so a block of
the server's always means the same, and is decoded once too. Answers' bodies are passed on, kept or dropped.
"""

import asyncio
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

import hpack

from perf.clients.base import OnData

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">IBI")  # Length and type in one word, flags, stream.
_SETTING = struct.Struct(">HI")
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW_UPDATE, _CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
_TABLE_SIZE, _ENABLE_PUSH, _MOST_STREAMS, _STREAM_WINDOW, _LARGEST_FRAME = 1, 2, 3, 4, 5
_MOST = 2**31 - 1
_DEFAULTS = {_MOST_STREAMS: _MOST, _STREAM_WINDOW: 65_535, _LARGEST_FRAME: 16_384}
_OUR_SETTINGS = {_TABLE_SIZE: 0, _ENABLE_PUSH: 0, _STREAM_WINDOW: _MOST, _LARGEST_FRAME: 1 << 20}


@dataclass(slots=True)
class Http2Stream:
    """A request, and what became of it."""

    number: int
    body: bytes
    keep: bytearray | None = None  # For the answer's body.
    sent: int = 0
    granted: int = 0  # Bytes that may be sent beyond the stream's first window.
    headers: Mapping[str, str] | None = None  # The answer's, with its trailers.
    has_data: bool = False
    failure: str | None = None
    is_untouched: bool = False  # The server wound the connection down before it came to this request.


def encode_headers(headers: Sequence[tuple[str, str]]) -> bytes:
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*each) for each in headers], huffman=False)


@lru_cache(maxsize=256)
def _decode_headers(block: bytes) -> Mapping[str, str]:
    fields = hpack.Decoder().decode(block, raw=True)
    return {name.decode(errors="replace"): value.decode(errors="replace") for name, value, *_ in fields}


def _unpadded(payload: bytes) -> bytes:
    return payload[1 : len(payload) - payload[0]]


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


class Http2Connection(asyncio.Protocol):
    """`ready` gets None once the server's settings have come, or else why they didn't."""

    def __init__(self, headers: bytes, on_end: Callable[[Http2Stream], None], on_data: OnData | None) -> None:
        self.ready: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._is_closing = False
        self._headers = headers
        self._on_end = on_end
        self._on_body = on_data
        self._settings = dict(_DEFAULTS)
        self._window = _DEFAULTS[_STREAM_WINDOW]
        self._received = 0
        self._next_stream = 1
        self._open: dict[int, Http2Stream] = {}
        self._uploading: dict[int, Http2Stream] = {}
        self._buffer = bytearray()
        self._block = b""
        self._block_ends_stream = False

    @property
    def has_room(self) -> bool:
        return not self._is_closing and len(self._open) < self._settings[_MOST_STREAMS]

    @property
    def is_spent(self) -> bool:
        return self._is_closing and not self._open

    def send(self, exchange: Http2Stream) -> None:
        stream = self._next_stream
        self._next_stream += 2
        self._open[stream] = self._uploading[stream] = exchange
        self._upload(_frame(_HEADERS, _END_HEADERS, stream, self._headers))

    def drop(self) -> None:
        self._open.clear()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        settings = b"".join(_SETTING.pack(*each) for each in _OUR_SETTINGS.items())
        self._transport.write(_PREFACE + _frame(_SETTINGS, 0, 0, settings))
        self._grant(_MOST - _DEFAULTS[_STREAM_WINDOW])

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("the server closed the connection")

    def data_received(self, data: bytes) -> None:
        buffer, start = self._buffer, 0
        buffer += data
        try:
            while len(buffer) - start >= _FRAME.size:
                word, flags, stream = _FRAME.unpack_from(buffer, start)
                kind, end = word & 0xFF, start + _FRAME.size + (word >> 8)
                if kind != _SETTINGS and not self.ready.done():
                    raise ValueError("the settings come first")
                if end > len(buffer):
                    break
                self._on_frame(kind, flags, stream & _MOST, bytes(buffer[start + _FRAME.size : end]))
                start = end
        except (ValueError, IndexError, struct.error, hpack.HPACKError):
            self._fail("the answer is not HTTP/2")
            self._transport.abort()
        del buffer[:start]

    def _on_frame(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _DATA:
            self._on_data(flags, stream, payload)
        elif kind in (_HEADERS, _CONTINUATION):
            self._on_headers(kind, flags, stream, payload)
        elif kind == _WINDOW_UPDATE:
            if not stream:
                self._window += int.from_bytes(payload) & _MOST
            elif stream in self._uploading:
                self._uploading[stream].granted += int.from_bytes(payload) & _MOST
            self._upload()
        elif kind == _SETTINGS and not flags & _ACK:
            self._settings.update(_SETTING.iter_unpack(payload))
            self._upload(_frame(_SETTINGS, _ACK, 0, b""))
            if not self.ready.done():
                self.ready.set_result(None)
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, payload))
        elif kind == _RESET:
            self._uploading.pop(stream, None)
            self._end(stream, f"the server reset the stream, with HTTP/2 error {int.from_bytes(payload)}")
        elif kind == _GO_AWAY:
            self._on_go_away(*struct.unpack_from(">II", payload))

    def _on_data(self, flags: int, stream: int, payload: bytes) -> None:
        self._received += len(payload)
        if self._received > _MOST // 2:
            self._grant(self._received)
            self._received = 0
        if payload and (exchange := self._open.get(stream)):
            exchange.has_data = True
            if exchange.keep is not None:
                exchange.keep += _unpadded(payload) if flags & _PADDED else payload
            if self._on_body:
                self._on_body(exchange.number, _unpadded(payload) if flags & _PADDED else payload)
        if flags & _END_STREAM:
            self._end(stream)

    def _on_headers(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _HEADERS:
            if flags & _PADDED:
                payload = _unpadded(payload)
            self._block = payload[5:] if flags & _PRIORITY else payload
            self._block_ends_stream = bool(flags & _END_STREAM)
        else:
            self._block += payload
        if flags & _END_HEADERS and (exchange := self._open.get(stream)):
            exchange.headers = {**(exchange.headers or {}), **_decode_headers(self._block)}
            if self._block_ends_stream:
                self._end(stream)

    def _on_go_away(self, last_stream: int, error: int) -> None:
        self._is_closing = True
        for stream in [each for each in self._open if each > last_stream & _MOST]:
            self._open[stream].is_untouched = bool(last_stream) and not error
            self._end(stream, f"the server turned the connection away, with HTTP/2 error {error}")

    def _upload(self, first: bytes = b"") -> None:
        """Send, after `first`, as much of the bodies as the windows allow."""
        frames, finished = [first], []
        for stream, exchange in self._uploading.items():
            body, most = exchange.body, self._settings[_STREAM_WINDOW] + exchange.granted
            end = min(len(body), most, exchange.sent + self._window)
            while exchange.sent < end:
                part = body[exchange.sent : min(end, exchange.sent + self._settings[_LARGEST_FRAME])]
                exchange.sent += len(part)
                self._window -= len(part)
                frames.append(_frame(_DATA, _END_STREAM if exchange.sent == len(body) else 0, stream, part))
            if exchange.sent == len(body):
                finished.append(stream)
            if not self._window:
                break
        for stream in finished:
            del self._uploading[stream]
        self._write(b"".join(frames))

    def _grant(self, size: int) -> None:
        self._write(_frame(_WINDOW_UPDATE, 0, 0, size.to_bytes(4)))

    def _write(self, data: bytes) -> None:
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def _end(self, stream: int, failure: str | None = None) -> None:
        if self._uploading.pop(stream, None):  # Answered early: the stream would stay open, and hold its place.
            self._write(_frame(_RESET, 0, stream, bytes(4)))
        if exchange := self._open.pop(stream, None):
            exchange.failure = failure
            self._on_end(exchange)
        if self.is_spent:
            self._transport.close()

    def _fail(self, reason: str) -> None:
        self._is_closing = True
        if not self.ready.done():
            self.ready.set_result(reason)
        self._uploading.clear()
        for stream in list(self._open):
            self._end(stream, reason)
