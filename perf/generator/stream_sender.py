"""The timed path of a stream: a task for each, which notes when every chunk arrives."""

import asyncio
import random
import typing

from perf.clients.base import OnAnswer
from perf.endpoint import Endpoint, Protocol
from perf.generator.generation import Generation, Route
from perf.generator.words import freshened


class Transport(typing.Protocol):
    async def connect(self) -> None: ...
    async def close(self) -> None: ...

    async def stream(self, payload: bytes, generation: Generation) -> None:
        """Read the answer into `generation`, and any failure too."""


class StreamSender:
    def __init__(self, endpoint: Endpoint, route: Route, on_answer: OnAnswer) -> None:
        self._route = route
        self._transport = _open_transport(endpoint, route)
        self._on_answer = on_answer
        self._random = random.Random()  # Unseeded, so that a repeated run can't be answered from the last one's cache.
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self.generations: dict[int, Generation] = {}

    async def connect(self, expected_in_flight: int) -> None:
        await self._transport.connect()

    def send(self, number: int, payload: bytes) -> None:
        self._tasks[number] = asyncio.create_task(self._stream(number, payload))

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        await self._transport.close()

    async def _stream(self, number: int, payload: bytes) -> None:
        generation = self.generations[number] = Generation()
        try:
            await self._transport.stream(
                freshened(payload, self._random) if self._route.fresh_prompts else payload, generation
            )
        except (ValueError, TypeError, LookupError, AttributeError):
            generation.error = "a chunk of the stream is not in the form that this API has"
        generation.error = generation.failure(self._route)
        del self._tasks[number]
        self._on_answer(number, generation.error)


def generate_once(endpoint: Endpoint, route: Route, payload: bytes, timeout: float) -> Generation:
    """One stream from this process, outside any run."""

    async def stream() -> Generation:
        answered = asyncio.Event()
        sender = StreamSender(endpoint, route, lambda number, error: answered.set())
        try:
            await sender.connect(1)
            sender.send(0, payload)
            await asyncio.wait_for(answered.wait(), timeout)
        except TimeoutError:
            return Generation(error=f"no whole answer came in {timeout:g} s")
        finally:
            await sender.close()
        return sender.generations[0]

    return asyncio.run(stream())


def _open_transport(endpoint: Endpoint, route: Route) -> Transport:
    if endpoint.protocol is Protocol.GRPC:
        from perf.generator.grpc_stream import GrpcTransport

        return GrpcTransport(endpoint, route)
    from perf.generator.http_stream import HttpTransport

    return HttpTransport(endpoint, route)
