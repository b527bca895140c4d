"""The process that reads large requests.

A parser holds the interpreter's lock until it is done, and can need thirty times its input in memory. A thread would
therefore spare the other clients neither. The process starts with the first large request, and ends with the server.
"""

import asyncio
import gc
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from embedded_server.errors import ErrorStatus, ServerError, out_of_memory
from repotool.processes import child_environment

_Result = TypeVar("_Result")


class Reader:
    def __init__(self, max_queued_bytes: int) -> None:
        self._max_queued_bytes = max_queued_bytes
        self._queued_bytes = 0
        self._thread = ThreadPoolExecutor(1, "reader")
        self._process: subprocess.Popen[bytes] | None = None

    async def read(self, function: Callable[..., _Result], data: bytes, *arguments: Any) -> _Result:
        """`function(data, *arguments)`, whose result must be quick to unpickle: arrays, and few other objects."""
        if self._queued_bytes and self._queued_bytes + len(data) > self._max_queued_bytes:
            raise ServerError(
                ErrorStatus.UNAVAILABLE,
                f"the large requests that wait to be read exceed --max-queued-size ({self._max_queued_bytes} bytes)",
            )
        self._queued_bytes += len(data)
        try:
            outcome = await asyncio.wrap_future(self._thread.submit(self._ask, (function, data, *arguments)))
        finally:
            self._queued_bytes -= len(data)
        if isinstance(outcome, ServerError):
            # A new one, since raising one that this frame holds would keep `data` until the next garbage collection.
            raise ServerError(outcome.status, outcome.cause)
        return outcome  # type: ignore[no-any-return]

    def _ask(self, call: tuple[Any, ...]) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is for the server, which then drains.
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump(call, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError, MemoryError):
            with suppress(OSError), process:
                process.kill()
            return out_of_memory()


def _answer() -> None:
    function, *arguments = pickle.load(sys.stdin.buffer)
    try:
        outcome = function(*arguments)
    except Exception as error:
        outcome = ServerError.wrap(error).with_traceback(None)
    pickle.dump(outcome, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    gc.disable()  # Collections would take most of the time of a request with millions of lists.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError, MemoryError):
        while True:
            _answer()
            gc.collect(0)
