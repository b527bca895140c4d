"""One process that runs a `model.py`, as the server sees it."""

import logging
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import embedded_server
from embedded_server.backends.gpu_state import CHOOSING_GPUS
from embedded_server.backends.interface import Host
from embedded_server.backends.python.channel import Channel, Message
from embedded_server.backends.python.services import Services
from repotool.errors import RepotoolError

_log = logging.getLogger(__name__)

_EXIT_GRACE_S = 2.0
# The path is appended, so that a model's own environment keeps its own numpy.
_BOOTSTRAP = (
    f"import sys; sys.path.append({str(Path(embedded_server.__file__).parents[1])!r}); "
    "from embedded_server.backends.python.stub.main import main; main()"
)


@dataclass(frozen=True)
class StubCommand:
    name: str
    interpreter: str
    version_folder: Path
    file: Path


class ModelProcess:
    """Linux ends the process with the *thread* that made it, so that thread must stay to call `finish`."""

    def __init__(self, program: StubCommand, host: Host | None, on_response: Callable[[Message], None]) -> None:
        self._program = program
        self._on_response = on_response
        self._outbox: SimpleQueue[Message | None] = SimpleQueue()
        self._services = Services(program.name, host, self.post)
        (batches, their_batches), (events, their_events) = socket.socketpair(), socket.socketpair()
        self.batches, self._events = Channel(batches), Channel(events)
        with their_batches, their_events, CHOOSING_GPUS:  # The process inherits CUDA_VISIBLE_DEVICES.
            descriptors = [their_batches.fileno(), their_events.fileno()]
            arguments = [*descriptors, program.version_folder, program.file]
            self._process = subprocess.Popen(
                [program.interpreter, "-P", "-u", "-c", _BOOTSTRAP, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the server, which then drains through this process.
            )
        self._watcher = self._start(self._watch)
        self._reader = self._start(self._read_events)
        self._writer = self._start(self._write_events)

    def post(self, message: Message) -> None:
        """Send on the event channel, without blocking: the event loop calls this."""
        self._outbox.put(message)

    def cancel(self, token: int) -> None:
        self.post(Message("cancel", token))

    def call(self, kind: str, body: Any = None) -> Any:
        """The answer to `complete`, `initialize` or `finalize`."""
        try:
            self.batches.send(Message(kind, body))
            answer = self.batches.receive()
        except ConnectionError:
            cause = f"The process that runs {self._program.file} {self.exit_reason()} while it loaded."
            raise RepotoolError(cause) from None
        if answer.kind == "failed":
            raise RepotoolError(answer.body)
        return answer.body

    def exit_reason(self) -> str:
        """How it ended, for a process that has ended or has closed its channel."""
        self.stop()
        status = self._process.returncode
        return f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited ({status})"

    def stop(self, grace_s: float = _EXIT_GRACE_S) -> None:
        """A model's threads can keep its interpreter from exiting."""
        self._watcher.join(grace_s)
        self._process.kill()
        self._watcher.join()
        self._reader.join()  # What it sent before it ended is handled first.

    def finish(self) -> None:
        """Wait until the process has ended and all that it sent has been handled."""
        for thread in (self._watcher, self._reader, self._writer):
            thread.join()
        self._services.close()
        self._events.close()

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=work, name=f"{self._program.name}{work.__name__}", daemon=True)
        thread.start()
        return thread

    def _watch(self) -> None:
        self._process.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # Whatever the model started.
        self.batches.shut_down()
        self._events.shut_down()
        self._outbox.put(None)

    def _read_events(self) -> None:
        try:
            while True:
                message = self._events.receive()
                (self._on_response if message.kind == "response" else self._services.handle)(message)
        except ConnectionError:
            pass
        except Exception:
            _log.exception("%s sent a message that could not be handled", self._program.name)
            self._process.kill()

    def _write_events(self) -> None:
        with suppress(ConnectionError):
            while (message := self._outbox.get()) is not None:
                self._events.send(message)
