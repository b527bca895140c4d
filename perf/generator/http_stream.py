"""Reading a stream of tokens that comes as server-sent events."""

import orjson

from perf.clients.events import CUT, EventParser, error_message
from perf.generator.generation import Generation, StreamFormat

_DONE = b"[DONE]"


class HttpStreamReader:
    def __init__(self, generation: Generation, form: StreamFormat) -> None:
        self._generation = generation
        self._format = form
        self._parser = EventParser()

    def feed(self, received: bytes) -> None:
        for event in self._parser.feed(received):
            if event.is_error:
                self._generation.error = error_message(event.data)
            elif event.data == _DONE:
                self._generation.finished = True
            elif event.data:
                self._generation.read(orjson.loads(event.data), self._format)

    def finish(self) -> str | None:
        rest = self._parser.unfinished()
        self._generation.finished |= rest == _DONE
        return None if rest in (b"", _DONE) else CUT
