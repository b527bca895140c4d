"""Server-sent events, which both `generate_stream` and the OpenAI API answer in, and the errors of those APIs."""

from collections.abc import Iterator
from typing import NamedTuple

import orjson

CUT = "the stream was cut before its end"


class ServerSentEvent(NamedTuple):
    data: bytes
    is_error: bool


class EventParser:
    def __init__(self) -> None:
        self._rest = b""
        self._data: list[bytes] = []
        self._is_error = False

    def feed(self, received: bytes) -> Iterator[ServerSentEvent]:
        *lines, self._rest = (self._rest + received).split(b"\n")
        for line in lines:
            field, _, value = line.rstrip(b"\r").partition(b":")
            if field in (b"data", b"error"):  # llama.cpp has sent errors in a field of their own.
                self._data.append(value.strip())
            self._is_error |= field == b"error" or (field == b"event" and value.strip() == b"error")
            if self._data and not line.strip():
                event = ServerSentEvent(b"\n".join(self._data), self._is_error)
                self._data, self._is_error = [], False
                yield event

    def unfinished(self) -> bytes:
        """What has come of an event that no empty line has ended."""
        return b"".join([*self._data, self._rest.removeprefix(b"data:").strip()])


def error_message(error: object) -> str:
    """From any of the forms in which these servers report an error, parsed or not."""
    if isinstance(error, bytes):
        text = error.decode(errors="replace")
        try:
            error = orjson.loads(text)
        except ValueError:
            error = text
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return " ".join(str(error).split())[:300]
