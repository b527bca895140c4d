"""The timed path over gRPC: calls on one connection, and on another whenever the server allows no more."""

import asyncio
from collections import deque
from urllib.parse import unquote, urlsplit

from perf.clients.base import UNREACHABLE, OnAnswer, OnData
from perf.clients.http2 import Http2Connection, Http2Stream, encode_headers
from perf.endpoint import Endpoint

_SERVICE = "/inference.GRPCInferenceService"
_CONNECT_TIMEOUT_S = 5.0


class GrpcSender:
    def __init__(self, endpoint: Endpoint, on_answer: OnAnswer, on_data: OnData | None = None) -> None:
        self._endpoint = endpoint
        self._on_answer = on_answer
        self._on_data = on_data
        self._tls = endpoint.tls.context() if endpoint.tls else None
        if self._tls:
            self._tls.set_alpn_protocols(["h2"])
        self._headers = encode_headers(
            [
                (":method", "POST"),
                (":scheme", "https" if endpoint.tls else "http"),
                (":path", f"{_SERVICE}/ModelStreamInfer" if on_data else f"{_SERVICE}/ModelInfer"),
                (":authority", endpoint.authority),
                ("content-type", "application/grpc"),
                ("te", "trailers"),
                *endpoint.grpc_metadata,
            ]
        )
        self._connections: list[Http2Connection] = []
        self._waiting: deque[Http2Stream] = deque()
        self._opening: asyncio.Task[None] | None = None

    async def connect(self, expected_in_flight: int) -> None:
        await self._open()  # A failure here comes again at the first request, which is where it is counted.

    def send(self, number: int, payload: bytes, keep: bytearray | None = None) -> None:
        body = len(payload).to_bytes(5) + payload  # The first byte: not compressed.
        self._waiting.append(Http2Stream(number, body, keep))
        self._send_waiting()

    async def close(self) -> None:
        if self._opening:
            self._opening.cancel()
        for connection in self._connections:
            connection.drop()

    def _send_waiting(self) -> None:
        for connection in self._connections:
            while self._waiting and connection.has_room:
                connection.send(self._waiting.popleft())
        if self._waiting and not self._opening:
            self._opening = asyncio.create_task(self._open_for_waiting())

    async def _open_for_waiting(self) -> None:
        failure = await self._open()
        self._opening = None
        for _ in range(len(self._waiting) if failure else 0):
            self._on_answer(self._waiting.popleft().number, f"{UNREACHABLE}: {failure}")
        self._send_waiting()

    async def _open(self) -> str | None:
        """Returns the reason, if it fails."""
        connection, endpoint = Http2Connection(self._headers, self._on_end, self._on_data), self._endpoint
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                loop = asyncio.get_running_loop()
                name = urlsplit(f"//{endpoint.authority}").hostname if self._tls else None  # As grpcio has it.
                await loop.create_connection(
                    lambda: connection, endpoint.host, endpoint.port, ssl=self._tls, server_hostname=name
                )
                failure = await connection.ready
        except OSError as error:
            return str(error) or f"no answer in {_CONNECT_TIMEOUT_S:g} s"
        self._connections = [each for each in (*self._connections, connection) if not each.is_spent]
        return failure or (None if connection.has_room else "the server takes no requests")

    def _on_end(self, exchange: Http2Stream) -> None:
        if exchange.is_untouched:  # Proxies renew connections every so many requests. The clock keeps running.
            self._waiting.append(Http2Stream(exchange.number, exchange.body, exchange.keep))
            self._send_waiting()
        else:
            self._on_answer(exchange.number, exchange.failure or _error_in(exchange))


def _error_in(exchange: Http2Stream) -> str | None:
    headers = exchange.headers or {}
    status = headers.get("grpc-status")
    if status == "0":
        return None if exchange.has_data else "the answer has no message"
    if status is None:
        return f"HTTP {headers.get(':status')}, with no gRPC status"
    return unquote(headers.get("grpc-message", "")) or f"gRPC status {status}"
