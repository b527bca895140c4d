"""The timed path of a stream of tokens: the protocol's own sender, with a note of when every chunk arrives."""

import asyncio
import random
import typing
from collections.abc import Callable

from perf.clients import open_sender
from perf.clients.base import OnAnswer
from perf.endpoint import Endpoint, Protocol
from perf.generator.generation import Generation, StreamFormat
from perf.generator.http_stream import HttpStreamReader
from perf.generator.words import freshened


class StreamReader(typing.Protocol):
    """Reads one answer into its `Generation`."""

    def feed(self, received: bytes) -> None: ...

    def finish(self) -> str | None:
        """The error, if the answer ended where it should not have."""


TIMED_OUT = "no whole answer came in"


class StreamSender:
    def __init__(self, endpoint: Endpoint, form: StreamFormat, on_answer: OnAnswer) -> None:
        self._format = form
        self._on_answer = on_answer
        self._sender = open_sender(endpoint, self._on_end, self._on_data)
        self._new_reader: Callable[[Generation, StreamFormat], StreamReader] = HttpStreamReader
        if endpoint.protocol is Protocol.GRPC:
            from perf.generator.grpc_stream import GrpcStreamReader  # Slow to load.

            self._new_reader = GrpcStreamReader
        self._random = random.Random()  # Unseeded, so that a repeated run can't be answered from the last one's cache.
        self._readers: dict[int, StreamReader] = {}
        self.generations: dict[int, Generation] = {}

    async def connect(self, expected_in_flight: int) -> None:
        # Over HTTP, streams open their own: an idle connection can hold one of a small server's few threads.
        await self._sender.connect(0)

    def send(self, number: int, payload: bytes, keep: bytearray | None = None) -> None:
        generation = self.generations[number] = Generation()
        self._readers[number] = self._new_reader(generation, self._format)
        self._sender.send(number, freshened(payload, self._random) if self._format.fresh_prompts else payload)

    async def close(self) -> None:
        await self._sender.close()

    def _on_data(self, number: int, received: bytes) -> None:
        try:
            self._readers[number].feed(received)
        except (ValueError, TypeError, LookupError, AttributeError):
            generation = self.generations[number]
            generation.error = generation.error or "a chunk of the stream is not in the form that this API has"

    def _on_end(self, number: int, error: str | None) -> None:
        generation, cut = self.generations[number], self._readers.pop(number).finish()
        generation.error = generation.error or error or cut or generation.failure(self._format)
        self._on_answer(number, generation.error)


def generate_once(endpoint: Endpoint, form: StreamFormat, payload: bytes, timeout: float) -> Generation:
    """One stream from this process, outside any run."""

    async def stream() -> Generation:
        answered = asyncio.Event()
        sender = StreamSender(endpoint, form, lambda number, error: answered.set())
        try:
            sender.send(0, payload)
            await asyncio.wait_for(answered.wait(), timeout)
        except TimeoutError:
            return Generation(error=f"{TIMED_OUT} {timeout:g} s")
        finally:
            await sender.close()
        return sender.generations[0]

    return asyncio.run(stream())
