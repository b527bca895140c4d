"""The process's end of the event channel."""

import itertools
import os
import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from embedded_server.backends.python.channel import Channel, Message
from embedded_server.backends.python.stub.errors import TritonModelException
from embedded_server.errors import ServerError
from repotool.tensors.wire import Array


class ServerLink:
    def __init__(self, channel: Channel, model_dir: str) -> None:
        self.model_dir = model_dir
        self.cancelled: set[int] = set()
        self._channel = channel
        self._open: set[int] = set()
        self._newest_token = -1
        self._call_ids = itertools.count()
        self._replies: dict[int, SimpleQueue[Message]] = {}
        self._postponed: SimpleQueue[Message] = SimpleQueue()
        for work in (self._listen, self._send_postponed):
            threading.Thread(target=work, daemon=True).start()

    def send(self, kind: str, body: Any, tensors: Sequence[Mapping[str, Array]] = ()) -> None:
        self._channel.send(Message(kind, body, tensors))

    def send_later(self, kind: str, body: Any, tensors: Sequence[Mapping[str, Array]] = ()) -> None:
        """For `__del__`, which may interrupt a thread that is in the middle of sending."""
        self._postponed.put(Message(kind, body, tensors))

    def request(
        self, kind: str, body: Any, tensors: Sequence[Mapping[str, Array]] = ()
    ) -> tuple[int, SimpleQueue[Message]]:
        """Send a message that is answered. Returns its id, and where the replies will arrive."""
        call_id = next(self._call_ids)
        replies = self._replies[call_id] = SimpleQueue()
        self.send(kind, (call_id, body), tensors)
        return call_id, replies

    def call(self, function: str, *arguments: Any) -> Any:
        """Call one of the server's `Services`, and wait for its result."""
        _, replies = self.request("call", (function, arguments))
        result = replies.get().body
        if isinstance(result, ServerError):
            raise TritonModelException(result.cause)
        return result

    def requests_opened(self, tokens: range) -> None:
        self._open.update(tokens)
        self._newest_token = tokens[-1]

    def request_closed(self, token: int) -> None:
        self._open.discard(token)
        self.cancelled.discard(token)

    def _listen(self) -> None:
        with suppress(ConnectionError):
            while True:
                self._handle(self._channel.receive())
        exit_with_children()

    def _handle(self, message: Message) -> None:
        if message.kind == "cancel":
            # It may overtake its request, which comes by the other channel, or arrive after the last response.
            if message.body > self._newest_token or message.body in self._open:
                self.cancelled.add(message.body)
            return
        call_id, last, result = message.body
        replies = self._replies.pop(call_id) if last else self._replies[call_id]
        replies.put(message._replace(body=result))

    def _send_postponed(self) -> None:
        with suppress(ConnectionError):
            while True:
                self._channel.send(self._postponed.get())


def exit_with_children() -> None:
    """The server has gone. This process leads a group, which holds whatever the model started."""
    os.killpg(os.getpid(), signal.SIGKILL)


_link: ServerLink | None = None


def connect(channel: Channel, model_dir: str) -> None:
    global _link
    _link = ServerLink(channel, model_dir)


def link() -> ServerLink:
    """One for the process, because a model reaches the server through the plain functions of a module."""
    if _link is None:
        raise TritonModelException("This can be used only in the process in which the server runs the model.")
    return _link
