"""The timed path over gRPC: unary calls whose messages are neither serialized nor parsed here."""

import asyncio
from contextlib import suppress

import grpc

from perf.clients.base import OnAnswer
from perf.clients.grpc_channel import INFER_METHOD, call_metadata, open_channel
from perf.endpoint import Endpoint

_CONNECT_TIMEOUT_S = 5.0


class GrpcSender:
    def __init__(self, endpoint: Endpoint, on_answer: OnAnswer) -> None:
        self._channel = open_channel(grpc.aio, endpoint)
        self._infer = self._channel.unary_unary(INFER_METHOD)
        self._metadata = call_metadata(endpoint) or None
        self._on_answer = on_answer
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def connect(self, expected_in_flight: int) -> None:
        with suppress(TimeoutError):  # The failure comes again at the first request, which is where it is counted.
            await asyncio.wait_for(self._channel.channel_ready(), _CONNECT_TIMEOUT_S)

    def send(self, number: int, payload: bytes) -> None:
        self._calls[number] = asyncio.create_task(self._call(number, payload))

    async def close(self) -> None:
        for task in self._calls.values():
            task.cancel()
        await self._channel.close()

    async def _call(self, number: int, payload: bytes) -> None:
        failure = None
        try:
            await self._infer(payload, metadata=self._metadata)
        except grpc.RpcError as error:
            failure = error.details() or error.code().name
        del self._calls[number]
        self._on_answer(number, failure)
